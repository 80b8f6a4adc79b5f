"""Elementary functions of `Value`s."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from .ir import (
    FLAG,
    REAL,
    Value,
    active,
    call,
    emit,
    instruction,
    is_wide,
    real,
    select,
    text,
    typed,
)


def intrinsic(name: str, *operands: Any) -> Value:
    wide = any(map(is_wide, operands))
    suffix = f"v{active().module.lanes}f64" if wide else "f64"
    alike = [Value(text(real(x), wide), REAL, wide) for x in operands]
    return call(REAL, f"llvm.{name}.{suffix}", *alike, pure=True, wide=wide)


def lanes_of(x: Any) -> list[Value]:
    vector = typed(real(x), True)
    return [emit(REAL, f"extractelement {vector}, i32 {i}") for i in range(active().module.lanes)]


def in_lanes(entries: Sequence[Value]) -> Value:
    vector = Value("zeroinitializer", REAL, wide=True)
    for lane, entry in enumerate(entries):
        vector = emit(REAL, f"insertelement {typed(vector)}, {typed(entry)}, i32 {lane}", True)
    return vector


def c_library(name: str, *operands: Any) -> Value:
    if not any(map(is_wide, operands)):
        return call(REAL, name, *map(real, operands), pure=True)
    return in_lanes([c_library(name, *x) for x in zip(*map(lanes_of, operands), strict=True)])


absolute, floor, sqrt = (partial(intrinsic, name) for name in ("fabs", "floor", "sqrt"))
maximum, minimum = partial(intrinsic, "maximum"), partial(intrinsic, "minimum")


def larger(a: Any, b: Any) -> Any:
    """A faster `maximum`, which passes on a NaN only from `a`."""
    return select(a < b, b, a)


def smaller(a: Any, b: Any) -> Any:
    return select(b < a, b, a)


def fast_maximum(a: Any, b: Any) -> Value:
    """The maximum of two numbers that are not NaN, in a form that LLVM vectorises."""
    is_larger = instruction(FLAG, "fcmp nnan nsz ogt {t} {0}, {1}", real(a), real(b))
    choices = ", ".join(typed(real(x), is_larger.wide) for x in (a, b))
    return emit(REAL, f"select nnan nsz {typed(is_larger)}, {choices}", is_larger.wide)


def is_finite(x: Any) -> Any:
    return absolute(x) < math.inf


def exactly(opcode: str, a: Any, b: Any) -> Value:
    """One rounded operation, which LLVM may not regroup with its neighbours."""
    return instruction(REAL, opcode + " {t} {0}, {1}", real(a), real(b))
