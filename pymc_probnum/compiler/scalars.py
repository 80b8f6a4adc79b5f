"""PyTensor's scalar operations on `Value`s. Integers and booleans are held as doubles."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import batched
from typing import Any

import numpy as np
from pytensor import scalar as ps
from pytensor.tensor.math import MulWithoutZeros

from .ir import (
    FLAG,
    INDEX,
    REAL,
    Unsupported,
    Value,
    active,
    call,
    compare,
    emit,
    flag,
    index,
    instruction,
    is_wide,
    negate,
    real,
    select,
    text,
    typed,
)

_BIAS = 1023 - 0.043  # that of a double's exponent, less the mean error of a straight line
_LOG2_HEAD, _LOG2_TAIL = 0.6931471803691238, 1.9082149292705877e-10  # twos * head is exact


def intrinsic(name: str, *operands: Any) -> Value:
    wide = any(map(is_wide, operands))
    suffix = f"v{active().module.lanes}f64" if wide else "f64"
    alike = [Value(text(real(x), wide), REAL, wide) for x in operands]
    return call(REAL, f"llvm.{name}.{suffix}", *alike, pure=True, wide=wide)


def _lanes_of(x: Any) -> list[Value]:
    vector = typed(real(x), True)
    return [emit(REAL, f"extractelement {vector}, i32 {i}") for i in range(active().module.lanes)]


def _in_lanes(entries: Sequence[Value]) -> Value:
    vector = Value("zeroinitializer", REAL, wide=True)
    for lane, entry in enumerate(entries):
        vector = emit(REAL, f"insertelement {typed(vector)}, {typed(entry)}, i32 {lane}", True)
    return vector


def _c_library(name: str, *operands: Any) -> Value:
    if not any(map(is_wide, operands)):
        return call(REAL, name, *map(real, operands), pure=True)
    return _in_lanes([_c_library(name, *x) for x in zip(*map(_lanes_of, operands), strict=True)])


absolute, floor, sqrt = (partial(intrinsic, name) for name in ("fabs", "floor", "sqrt"))
maximum, minimum = partial(intrinsic, "maximum"), partial(intrinsic, "minimum")
_log1p = partial(_c_library, "log1p")


def larger(a: Any, b: Any) -> Any:
    """A faster `maximum`, which passes on a NaN only from `a`."""
    return select(a < b, b, a)


def smaller(a: Any, b: Any) -> Any:
    return select(b < a, b, a)


def fast_maximum(a: Any, b: Any) -> Value:
    """The maximum of two numbers that are not NaN, in a form that LLVM vectorises."""
    is_larger = instruction(FLAG, "fcmp nnan nsz ogt {t} {0}, {1}", real(a), real(b))
    return emit(REAL, f"select nnan nsz {typed(is_larger)}, {typed(real(a))}, {typed(real(b))}")


def rough_log2(x: Any) -> Value:
    """The logarithm to within 0.05, read off the bits of `x`: ten times as fast as the real one."""
    return real(_bits(real(x))) * 2.0**-52 - _BIAS


def rough_exp2(x: Any) -> Value:
    """The inverse of `rough_log2`, for `x` within 1000 of zero."""
    return instruction(REAL, "bitcast {t} {0} to {r}", index(x * 2.0**52 + _BIAS * 2.0**52))


def exp(x: Any) -> Any:
    if is_wide(x):
        return vector_exp(x)
    key, known = f"exp {text(real(x))}", active().known
    return known[key] if key in known else intrinsic("exp", x)


def prepare_exponentials(arguments: Sequence[Value]) -> None:
    """Compute several exponentials in one vector, where `exp` will find them."""
    routine = active()
    pending = {f"exp {text(x)}": x for x in map(real, arguments)}
    pending = {key: x for key, x in pending.items() if key not in routine.known}
    if routine.module.lanes > 1 or len(pending) < 3:
        return
    for keys in batched(pending, 8):
        routine.module.lanes = 4 if len(keys) <= 4 else 8
        results = _lanes_of(vector_exp(_in_lanes([pending[key] for key in keys])))
        routine.known.update(zip(keys, results, strict=False))
        routine.module.lanes = 1


def _expm1(x: Any) -> Any:
    """Shares `exp(x)` with its derivative, and is several times as fast as the C library's."""
    series = reduce(lambda tail, k: 1 + x / k * tail, range(10, 1, -1), 1.0)
    return select(absolute(x) < 0.125, x * series, exp(x) - 1)


def vector_exp(x: Any) -> Any:
    """Within two units in the last place. Slower than the C library's, but it vectorises."""
    fma = partial(intrinsic, "fmuladd")
    x = smaller(larger(real(x), -746.0), 710.0)
    twos = intrinsic("rint", x * (1 / math.log(2)))
    r = fma(twos, -_LOG2_TAIL, fma(twos, -_LOG2_HEAD, x))
    terms: list[Any] = [1 / math.factorial(k) for k in range(2, 14)]
    step = r
    while len(terms) > 1:  # Estrin's scheme: a shallower chain than Horner's
        terms = [fma(p[1], step, p[0]) if p[1:] else p[0] for p in batched(terms, 2)]
        step = step * step
    series = fma(fma(terms[0], r, 1.0), r, 1.0)
    # Two factors, so that the result can overflow and underflow as it should.
    half = floor(twos * 0.5)
    return _exact_product(_exact_product(series, _two_to(half)), _two_to(twos - half))


def _two_to(whole: Value) -> Value:
    shifted = instruction(REAL, "fadd {t} {0}, {1}", whole, 2.0**52 + 1023)
    bits = instruction(INDEX, "shl {t} {0}, {1}", _bits(shifted), 52)
    return instruction(REAL, "bitcast {t} {0} to {r}", bits)


def _bits(x: Value) -> Value:
    return instruction(INDEX, "bitcast {t} {0} to {r}", x)


def _exact_product(a: Value, b: Value) -> Value:
    return instruction(REAL, "fmul {t} {0}, {1}", a, b)


def is_finite(x: Any) -> Any:
    return absolute(x) < math.inf


def power(x: Any, exponent: Any) -> Any:
    if isinstance(exponent, Value) or abs(exponent) > 16 or (2 * exponent) % 1:
        return intrinsic("pow", x, exponent)
    if exponent < 0:
        return _divide(1.0, power(x, -exponent))
    if exponent < 2:
        return (x if exponent >= 1 else 1.0) * (sqrt(x) if exponent % 1 else 1.0)
    return power(x * x, exponent // 2) * power(x, exponent % 2)


def _divide(a: Any, b: Any) -> Any:
    if isinstance(a, Value) or isinstance(b, Value):
        return a / b
    with np.errstate(all="ignore"):
        return float(np.divide(a, b))


def _floor_divide(a: Any, b: Any) -> Value:
    # An exact division: a product with the reciprocal can fall just short of a whole number.
    return floor(instruction(REAL, "fdiv {t} {0}, {1}", real(a), real(b)))


_RULES: dict[type, Callable[..., Any]] = {
    ps.Add: lambda *terms: reduce(operator.add, terms),
    ps.Mul: lambda *factors: reduce(operator.mul, factors),
    ps.Sub: operator.sub,
    ps.Neg: operator.neg,
    ps.TrueDiv: _divide,
    ps.Reciprocal: partial(_divide, 1.0),
    ps.IntDiv: _floor_divide,
    ps.Mod: lambda a, b: a - b * _floor_divide(a, b),
    ps.Pow: power,
    ps.Sqr: lambda x: x * x,
    ps.Identity: lambda x: x,
    ps.Second: lambda _, x: x,
    ps.Switch: select,
    ps.Maximum: lambda *entries: reduce(maximum, entries),
    ps.Minimum: lambda *entries: reduce(minimum, entries),
    ps.Clip: lambda x, low, high: select(x < low, low, select(x > high, high, x)),
    ps.Sign: lambda x: select(x > 0, 1.0, select(x < 0, -1.0, x)),
    ps.IsNan: lambda x: compare("ne", x, x),
    ps.IsInf: lambda x: compare("eq", absolute(x), math.inf),
    ps.AND: lambda *flags: reduce(operator.and_, map(flag, flags)),
    ps.OR: lambda *flags: reduce(operator.or_, map(flag, flags)),
    ps.XOR: partial(compare, "ne"),
    ps.Invert: negate,
    ps.Expm1: _expm1,
    ps.Sigmoid: lambda x: 1 / (1 + exp(-x)),
    ps.Softplus: lambda x: larger(x, 0.0) + _log1p(exp(-absolute(x))),
    ps.NEQ: partial(compare, "ne"),
    MulWithoutZeros: lambda a, b: select(a, a, 1.0) * select(b, b, 1.0),
}
for _name in ("LT", "LE", "GT", "GE", "EQ"):
    _RULES[getattr(ps, _name)] = partial(compare, _name.lower())
for _name in (
    "Sqrt",
    "Exp2",
    "Log",
    "Log2",
    "Log10",
    "Sin",
    "Cos",
    "Floor",
    "Ceil",
    "Trunc",
):
    _RULES[getattr(ps, _name)] = partial(intrinsic, _name.lower())
for _name in ("Tan", "Sinh", "Cosh", "Tanh", "Log1p", "Erf", "Erfc"):
    _RULES[getattr(ps, _name)] = partial(_c_library, _name.lower())
for _name in ("Sin", "Cos", "Tan", "Tan2", "Sinh", "Cosh", "Tanh"):
    _RULES[getattr(ps, "Arc" + _name)] = partial(_c_library, "a" + _name.lower())
_RULES[ps.Abs], _RULES[ps.Exp] = absolute, exp
_RULES[ps.RoundHalfToEven] = partial(intrinsic, "rint")
_RULES[ps.RoundHalfAwayFromZero] = partial(intrinsic, "round")


def scalar_rule(op: ps.ScalarOp, dtype: str) -> Callable[..., Any]:
    """The function that computes `op`, whose result has the given dtype."""
    kind = np.dtype(dtype).kind
    if isinstance(op, ps.Cast) and kind != "c":
        return {"b": flag, "f": real}.get(kind, partial(intrinsic, "trunc"))
    is_bitwise = isinstance(op, ps.UnaryBitOp | ps.BinaryBitOp) and kind != "b"
    if type(op) not in _RULES or is_bitwise or kind == "c":
        raise Unsupported(str(op))
    if isinstance(op, ps.Add) and kind == "b":
        return _RULES[ps.OR]
    return _RULES[type(op)]
