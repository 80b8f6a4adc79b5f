"""Writes LLVM IR. Arithmetic on a `Value` appends to the routine that is being written.

Constants are plain Python numbers and fold as they meet. A product with a constant zero is zero
even if the other factor is not finite, which is what makes sparse Jacobians cheap.
"""

import math
import operator
import struct
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partialmethod
from typing import Any

import numpy as np

REAL, INDEX, FLAG, POINTER = "double", "i64", "i1", "ptr"
INT32 = "i32"  # only for C's `int`; it takes no arithmetic

CACHE_LINE = 8  # in doubles
_MAX_ON_STACK = 64  # doubles in each lane; LLVM can keep an array on the stack in registers
_COST_OF_CALL = 50  # of a function such as `pow`, in instructions

# The freedoms that PyTensor gives Numba. Not "nnan" or "ninf": failures travel as NaN.
_FAST = "reassoc contract nsz arcp"


class Unsupported(Exception):
    """This graph has no direct translation; the caller takes a slower route."""


@dataclass
class Module:
    """Routines that are compiled together.

    Attributes:
        lanes: How many independent problems a wide value holds, one in each vector lane.
        longest_small: The length up to which a vector's entries each take a register.
        externals: The tables and functions that the code refers to, by symbol.
        memo: Routines already written, by whatever their authors key them with.
    """

    lanes: int = 1
    longest_small: int = 12
    routines: list["Routine"] = field(default_factory=list)
    declarations: dict[str, str] = field(default_factory=dict)
    externals: dict[str, Any] = field(default_factory=dict)
    memo: dict[Any, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return "\n".join([*self.declarations.values(), *map(str, self.routines)])


_ACTIVE: ContextVar["Routine"] = ContextVar("routine")
active = _ACTIVE.get


class Routine:
    """One function, written inside a `with` block. It takes pointers and returns an integer.

    Attributes:
        work: The first argument. It points to scratch memory, of which `scratch` doubles are used.
        context: A pointer that every call hands on. An exported routine may set it.
        stays_apart: Whether LLVM is forbidden to copy it into its callers.
        hidden_cost: Roughly how many instructions run beyond those in `lines`, in loops and calls.
    """

    def __init__(
        self, module: Module, n_arguments: int, export_as: str = "", stays_apart: bool = False
    ) -> None:
        self.module, self.stays_apart = module, stays_apart
        self.name = export_as or f"routine{len(module.routines)}"
        self.linkage = "" if export_as else "internal"
        self.work, *self.arguments = (Value(f"%a{i}", POINTER) for i in range(n_arguments + 1))
        self.context = NULL if export_as else Value("%context", POINTER)
        self.stack: list[str] = []
        self.lines: list[str] = []
        self.known: dict[str, Value] = {}  # pure instructions so far, so that each is written once
        self.scratch = self.scratch_in_use = self.hidden_cost = 0
        self.has_loops = False
        self._labels = 0

    def __enter__(self) -> "Routine":
        self.module.routines.append(self)
        self._token = _ACTIVE.set(self)
        return self

    def __exit__(self, *error: Any) -> None:
        _ACTIVE.reset(self._token)
        if error[0] is not None:
            self.lines.clear()

    def __str__(self) -> str:
        pointers = [self.work, *self.arguments, *([self.context] if self.linkage else [])]
        arguments = ", ".join(f"ptr noalias {pointer.name}" for pointer in pointers)
        attributes = "nounwind noinline" if self.stays_apart else "nounwind"
        head = f"define {self.linkage} i64 @{self.name}({arguments}) {attributes} {{"
        cost = f"@{self.name}.cost = private constant i64 {self.cost}"
        return "\n".join([cost, head, *self.stack, *self.lines, "ret i64 0", "}"])

    @property
    def cost(self) -> int:
        """Roughly how many instructions run, if each loop of unknown length runs once."""
        return len(self.lines) + self.hidden_cost

    def final_cost(self) -> "Value":
        """What `cost` will be when the routine has been written."""
        return load(Value(f"@{self.name}.cost", POINTER), INDEX)

    def __call__(self, *pointers: "Value") -> "Value":
        caller = active()
        caller.scratch = max(caller.scratch, caller.scratch_in_use + self.scratch)
        caller.has_loops |= self.has_loops
        return self.call_with(offset(caller.work, caller.scratch_in_use), *pointers)

    def call_with(self, work: "Value", *pointers: "Value") -> "Value":
        active().hidden_cost += self.cost
        arguments = ", ".join(map(typed, [work, *pointers, active().context]))
        return emit(INDEX, f"call i64 @{self.name}({arguments})", pure=False)

    def label(self) -> str:
        self._labels += 1
        return f"b{self._labels}"


class Value:
    """The result of an instruction."""

    __slots__ = ("kind", "masked", "name", "wide")

    def __init__(self, name: str, kind: str, wide: bool = False) -> None:
        self.name, self.kind, self.wide = name, kind, wide
        self.masked: tuple[Any, Any, Any] | None = None  # a selection that can give a zero

    def __bool__(self) -> bool:
        raise TypeError("A Value is not known until the code runs; use `when` or `select`.")

    def __add__(self, other: Any) -> Any:
        if is_number(other, 0):
            return self
        total = _arithmetic("add", self, other)
        if self.masked and is_masked(other):  # as where two untaken branches share a term
            return select(may_be_nonzero(self) | may_be_nonzero(other), total, 0.0)
        return total

    def __sub__(self, other: Any) -> Any:
        return self if is_number(other, 0) else _arithmetic("sub", self, other)

    def __rsub__(self, other: Any) -> Any:
        return _arithmetic("sub", other, self)

    def __neg__(self) -> Any:
        return self * -1

    def __mul__(self, other: Any) -> Any:
        if is_number(other, 0) or is_number(other, 1):
            return self if other else other
        if self.masked:
            return self._in_branches(lambda x: x * other)
        return other * self if is_masked(other) else _arithmetic("mul", self, other)

    def __truediv__(self, other: Any) -> Any:
        if self.masked:
            return self._in_branches(lambda x: divide(x, other))
        return _arithmetic("div", real(self), other)

    def __rtruediv__(self, other: Any) -> Any:
        return 0.0 if is_number(other, 0) else _arithmetic("div", other, real(self))

    def _in_branches(self, scale: Callable[[Any], Any]) -> Any:
        """select(c, x, 0) * y is select(c, x * y, 0), so that zero times inf or NaN is zero.

        The gradient of a switch is then zero on the branch not taken, whatever that branch holds.
        """
        assert self.masked is not None
        condition, *branches = self.masked
        return select(condition, *(0.0 if is_number(x, 0) else scale(x) for x in branches))

    def _compare(self, name: str, other: Any) -> Any:
        return compare(name, self, other)

    def _logic(self, name: str, other: Any) -> Any:
        if not isinstance(other, Value):
            return self if bool(other) == (name == "and") else bool(other)
        return instruction(FLAG, name + " {t} {0}, {1}", flag(self), flag(other))

    def __invert__(self) -> "Value":
        return instruction(FLAG, "xor {t} {0}, {1}", flag(self), True)

    __radd__, __rmul__ = __add__, __mul__
    __lt__, __le__ = partialmethod(_compare, "lt"), partialmethod(_compare, "le")
    __gt__, __ge__ = partialmethod(_compare, "gt"), partialmethod(_compare, "ge")
    __and__ = __rand__ = partialmethod(_logic, "and")
    __or__ = __ror__ = partialmethod(_logic, "or")


NULL = Value("null", POINTER)


def is_number(x: Any, number: float) -> bool:
    return not isinstance(x, Value) and x == number


def may_be_nonzero(x: Any) -> Any:
    if not is_masked(x):
        return not is_number(x, 0)
    condition, a, b = x.masked
    return (flag(condition) & may_be_nonzero(a)) | (~flag(condition) & may_be_nonzero(b))


def is_masked(x: Any) -> bool:
    return isinstance(x, Value) and x.masked is not None


def kind_of(x: Any) -> str:
    if isinstance(x, Value):
        return x.kind
    if isinstance(x, bool | np.bool_):
        return FLAG
    return INDEX if isinstance(x, int | np.integer) else REAL


def is_wide(x: Any) -> bool:
    return isinstance(x, Value) and x.wide


def type_name(kind: str, wide: bool) -> str:
    return f"<{active().module.lanes} x {kind}>" if wide else kind


def text(x: Any, wide: bool = False) -> str:
    """`x` as an operand, copied to every lane if it must be wide."""
    kind = kind_of(x)
    if wide and not is_wide(x):
        vector = type_name(kind, True)
        first = emit(kind, f"insertelement {vector} poison, {typed(x)}, i32 0", True).name
        mask = f"{type_name('i32', True)} zeroinitializer"
        return emit(kind, f"shufflevector {vector} {first}, {vector} poison, {mask}", True).name
    if isinstance(x, Value):
        return x.name
    return "0x" + struct.pack(">d", x).hex().upper() if kind == REAL else str(int(x))


def typed(x: Any, wide: bool = False) -> str:
    return f"{type_name(kind_of(x), wide or is_wide(x))} {text(x, wide)}"


def emit(kind: str, source: str, wide: bool = False, pure: bool = True) -> Value:
    routine = active()
    if pure and source in routine.known:
        return routine.known[source]
    value = Value(f"%v{len(routine.lines)}", kind, wide)
    routine.lines.append(f"{value.name} = {source}")
    if pure:
        routine.known[source] = value
    return value


def instruction(kind: str, template: str, *operands: Any) -> Value:
    """Fill in `template`, where {t} is the first operand's type and {r} the result's."""
    wide = any(map(is_wide, operands))
    types = {"t": type_name(kind_of(operands[0]), wide), "r": type_name(kind, wide)}
    return emit(kind, template.format(*(text(x, wide) for x in operands), **types), wide)


def real(x: Any) -> Any:
    if not isinstance(x, Value):
        return float(x)
    if x.kind == REAL:
        return x
    return instruction(REAL, ("uitofp" if x.kind == FLAG else "sitofp") + " {t} {0} to {r}", x)


def index(x: Any) -> Any:
    if not isinstance(x, Value):
        return int(x)
    if x.wide:
        raise Unsupported("an index that differs between lanes")
    if x.kind == INDEX:
        return x
    return instruction(INDEX, ("zext" if x.kind == FLAG else "fptosi") + " {t} {0} to {r}", x)


def flag(x: Any) -> Any:
    return x if kind_of(x) == FLAG else compare("ne", x, 0)


def _alike(a: Any, b: Any) -> tuple[Any, Any]:
    return (a, b) if kind_of(a) == kind_of(b) == INDEX else (real(a), real(b))


def _arithmetic(name: str, a: Any, b: Any) -> Value:
    a, b = _alike(a, b)
    opcode = f"{name} nsw" if kind_of(a) == INDEX else f"f{name} {_FAST}"
    return instruction(kind_of(a), opcode + " {t} {0}, {1}", a, b)


def divide(a: Any, b: Any) -> Any:
    """`a / b`, but two numbers give inf or NaN where Python would raise."""
    if isinstance(a, Value) or isinstance(b, Value):
        return a / b
    with np.errstate(all="ignore"):
        return float(np.divide(a, b))


def compare(name: str, a: Any, b: Any) -> Any:
    if not (isinstance(a, Value) or isinstance(b, Value)):
        return bool(getattr(operator, name)(a, b))
    a, b = _alike(a, b)
    if kind_of(a) == INDEX:
        opcode = f"icmp {name}" if name in ("eq", "ne") else f"icmp s{name}"
    else:
        opcode = "fcmp une" if name == "ne" else f"fcmp o{name}"
    return instruction(FLAG, opcode + " {t} {0}, {1}", a, b)


def negate(condition: Any) -> Any:
    return ~condition if isinstance(condition, Value) else not condition


def select(condition: Any, a: Any, b: Any) -> Any:
    if not isinstance(condition, Value):
        return a if condition else b
    if a is b or (not isinstance(b, Value) and is_number(a, b)):
        return a
    a, b = _alike(a, b)
    wide = any(map(is_wide, (condition, a, b)))
    operands = f"{typed(flag(condition))}, {typed(a, wide)}, {typed(b, wide)}"
    result = emit(kind_of(a), f"select {operands}", wide)
    if result.kind == REAL and any(is_number(x, 0) or is_masked(x) for x in (a, b)):
        result.masked = (condition, a, b)
    return result


def call(kind: str, name: str, *operands: Any, pure: bool = False, wide: bool = False) -> Any:
    """Call a function of the C library, an LLVM intrinsic, or one of the module's externals."""
    result = type_name(kind, wide)
    types = ", ".join(type_name(kind_of(x), is_wide(x)) for x in operands)
    promise = "speculatable willreturn memory(none)" if pure else ""
    active().module.declarations[name] = f"declare {result} @{name}({types}) nounwind {promise}"
    active().hidden_cost += _COST_OF_CALL
    source = f"call {result} @{name}({', '.join(map(typed, operands))})"
    return active().lines.append(source) if kind == "void" else emit(kind, source, wide, pure)


def in_any_lane(condition: Any) -> Any:
    if not is_wide(condition):
        return condition
    return call(FLAG, f"llvm.vector.reduce.or.v{active().module.lanes}i1", condition, pure=True)


def offset(pointer: Value, doubles: Any) -> Value:
    if is_number(doubles, 0):
        return pointer
    return emit(POINTER, f"getelementptr inbounds double, {typed(pointer)}, {typed(doubles)}")


def load(pointer: Value, kind: str = REAL, wide: bool = False) -> Value:
    return emit(kind, f"load {type_name(kind, wide)}, {typed(pointer)}, align 8", wide, pure=False)


def store(pointer: Value, x: Any, wide: bool = False) -> None:
    if is_wide(x) and not wide:
        raise Unsupported("a value that differs between lanes, where one is shared")
    operand = typed(x, wide)
    active().lines.append(f"store {operand}, {typed(pointer)}, align 8")


def allocate(doubles: int) -> Value:
    """Memory that lasts until the enclosing branch, loop or routine ends."""
    routine = active()
    if doubles <= _MAX_ON_STACK * routine.module.lanes:
        pointer = Value(f"%s{len(routine.stack)}", POINTER)
        routine.stack.append(f"{pointer.name} = alloca [{doubles} x double], align 8")
        return pointer
    pointer = offset(routine.work, routine.scratch_in_use)
    routine.scratch_in_use += math.ceil(doubles / CACHE_LINE) * CACHE_LINE
    routine.scratch = max(routine.scratch, routine.scratch_in_use)
    return pointer
