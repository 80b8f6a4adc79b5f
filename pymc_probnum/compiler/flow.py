"""Branches, loops and mutable variables in generated code."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from .ir import (
    FLAG,
    INDEX,
    REAL,
    Routine,
    Unsupported,
    Value,
    active,
    allocate,
    call,
    flag,
    index,
    is_number,
    is_wide,
    kind_of,
    load,
    real,
    store,
    typed,
)

# Left alone, LLVM unrolls a short loop before it has tried to vectorise it.
_VECTORISE_FIRST = (
    '!{!"llvm.loop.unroll.disable"}, '
    '!{!"llvm.loop.vectorize.followup_all", !{!"llvm.loop.isvectorized", i32 1}}'
)
_AS_WRITTEN = '!{!"llvm.loop.unroll.disable"}, !{!"llvm.loop.isvectorized", i32 1}'


class Variable:
    """A mutable scalar, of the kind of its first value."""

    def __init__(self, value: Any, wide: bool = False) -> None:
        self.kind, self.wide = kind_of(value), wide or is_wide(value)
        self.pointer = allocate(active().module.lanes if self.wide else 1)
        self.value = value

    @property
    def value(self) -> Any:
        return load(self.pointer, self.kind, self.wide)

    @value.setter
    def value(self, value: Any) -> None:
        convert = {REAL: real, INDEX: index, FLAG: flag}.get(self.kind, lambda pointer: pointer)
        store(self.pointer, convert(value), self.wide)


@contextmanager
def _scope() -> Iterator[Routine]:
    """What a block computes or allocates cannot be used after it."""
    routine = active()
    n_known, in_use = len(routine.known), routine.scratch_in_use
    yield routine
    while len(routine.known) > n_known:
        routine.known.popitem()
    routine.scratch_in_use = in_use


def _branch(condition: Any, taken: str, otherwise: str, resume_at: str) -> None:
    if is_wide(condition):
        raise Unsupported("a branch that differs between lanes")
    operand = typed(flag(condition))
    active().lines += [f"br {operand}, label %{taken}, label %{otherwise}", f"{resume_at}:"]


def rarely(condition: Any) -> Any:
    """`condition`, with a hint that keeps the branch it guards out of the way of the usual one."""
    if not isinstance(condition, Value):
        return condition
    return call(FLAG, "llvm.expect.i1", condition, False, pure=True)


@contextmanager
def when(condition: Any) -> Iterator[None]:
    """The block runs only if `condition` holds."""
    with _scope() as routine:
        body, end = routine.label(), routine.label()
        _branch(condition, body, end, resume_at=body)
        yield
        routine.lines += [f"br label %{end}", f"{end}:"]


@contextmanager
def loop(hints: str = "") -> Iterator[Callable[[Any], None]]:
    """The block repeats. It is given a function that leaves the loop if its argument holds."""
    with _scope() as routine:
        start, end = routine.label(), routine.label()
        routine.has_loops = True
        routine.lines += [f"br label %{start}", f"{start}:"]

        def leave_if(condition: Any) -> None:
            onward = routine.label()
            _branch(condition, end, onward, resume_at=onward)

        yield leave_if
        routine.lines += [f"br label %{start}{hints}", f"{end}:"]


def count(stop: Any, start: Any = 0, hints: str = _VECTORISE_FIRST) -> Iterator[Any]:
    """`for i in count(n)` writes its body once, inside a loop."""
    if is_number(stop, 1) and is_number(start, 0):
        yield 0
        return
    routine, counter = active(), Variable(start)
    declarations = routine.module.declarations
    name = f"!{len(declarations)}"
    declarations[name] = f"{name} = distinct !{{{name}, {hints}}}"
    cost_before = routine.cost
    with loop(f", !llvm.loop {name}") as leave_if:
        i = counter.value
        leave_if(i >= stop)
        yield i
        counter.value = i + 1
    if not isinstance(passes := stop - start, Value):
        routine.hidden_cost += (routine.cost - cost_before) * max(int(passes) - 1, 0)


def walk(stop: Any, start: Any = 0) -> Iterator[Any]:
    """`count`, for a loop that it would not pay LLVM to vectorise or unroll."""
    return count(stop, start, _AS_WRITTEN)


def finish(result: Any) -> None:
    """Return from the routine."""
    routine = active()
    routine.lines += [f"ret {typed(index(result))}", f"{routine.label()}:"]
