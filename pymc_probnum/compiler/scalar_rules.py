"""PyTensor's scalar operations on `Value`s.

Every dtype is held as a double. So float32 is not rounded, and integers do not overflow:
`100 * (t < 1) + 100 * (t < 2)` is 200, though PyTensor types it as int8.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from pytensor import scalar as ps
from pytensor.tensor.math import MulWithoutZeros

from . import flow
from .fast_math import exp, expm1
from .ir import Unsupported, Value, compare, divide, flag, in_any_lane, negate, real, select
from .scalars import (
    absolute,
    c_library,
    exactly,
    floor,
    intrinsic,
    is_finite,
    larger,
    maximum,
    minimum,
    sqrt,
)

_MAX_UNROLLED_POWER = 16
_MAX_WHOLE = 2.0**52  # below it, doubles lie closer together than whole numbers


def power(x: Any, exponent: Any) -> Any:
    if isinstance(exponent, Value) or abs(exponent) > _MAX_UNROLLED_POWER or (2 * exponent) % 1:
        return intrinsic("pow", x, exponent)
    if exponent == 0.5:
        return sqrt(x)
    result = _whole_power(x, int(abs(exponent)))
    if exponent % 1:  # as `pow` does, ignore the sign of -inf, and of -0 in a divisor
        result = select(compare("eq", x, -math.inf), math.inf, result * sqrt(x))
        result = result if exponent > 0 else absolute(result)
    return result if exponent >= 0 else divide(1.0, result)


def _whole_power(x: Any, n: int) -> Any:
    if n < 2:
        return x if n else 1.0
    return _whole_power(x * x, n // 2) * _whole_power(x, n % 2)


def _divmod(a: Any, b: Any) -> tuple[Value, Value]:
    """NumPy's `a // b` and `a % b`: a = q b + r exactly, where r has the sign of b."""
    ratio = exactly("fdiv", a, b)
    q = flow.Variable(floor(ratio))
    r = flow.Variable(intrinsic("fma", -q.value, b, a))  # one rounding, of a number that fits
    is_usual = (absolute(ratio) < _MAX_WHOLE) & is_finite(b)
    with flow.when(flow.rarely(in_any_lane(~is_usual))):
        r.value = c_library("fmod", a, b)
        whole = intrinsic("rint", exactly("fdiv", exactly("fsub", a, r.value), b))
        q.value = select(compare("eq", b, 0), ratio, whole)
    # Rounding can lift the ratio to the next whole number: 1 / 0.1 is 10, but 1 // 0.1 is 9.
    is_over = ((r.value < 0) & (b > 0)) | ((r.value > 0) & (b < 0))
    return (
        select(is_over, exactly("fsub", q.value, 1), q.value),
        select(is_over, exactly("fadd", r.value, b), r.value),
    )


def _log1mexp(x: Any) -> Any:
    near_zero = intrinsic("log", -c_library("expm1", x))
    return select(x < -math.log(2), c_library("log1p", -exp(x)), near_zero)


def _product_of_nonzeros(a: Any, b: Any) -> Any:
    return select(a, select(b, a * b, a), b)


_RULES: dict[type, Callable[..., Any]] = {
    ps.Add: lambda *terms: reduce(operator.add, terms),
    ps.Mul: lambda *factors: reduce(operator.mul, factors),
    ps.Sub: operator.sub,
    ps.Neg: operator.neg,
    ps.TrueDiv: divide,
    ps.Reciprocal: partial(divide, 1.0),
    ps.IntDiv: lambda a, b: _divmod(a, b)[0],
    ps.Mod: lambda a, b: _divmod(a, b)[1],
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
    ps.Expm1: expm1,
    ps.Sigmoid: lambda x: 1 / (1 + exp(-x)),
    ps.Softplus: lambda x: larger(x, 0.0) + c_library("log1p", exp(-absolute(x))),
    ps.Log1mexp: _log1mexp,
    ps.NEQ: partial(compare, "ne"),
    MulWithoutZeros: _product_of_nonzeros,
}
for _name in ("LT", "LE", "GT", "GE", "EQ"):
    _RULES[getattr(ps, _name)] = partial(compare, _name.lower())
for _name in ("Sqrt", "Exp2", "Log", "Log2", "Log10", "Sin", "Cos", "Floor", "Ceil", "Trunc"):
    _RULES[getattr(ps, _name)] = partial(intrinsic, _name.lower())
for _name in ("Tan", "Sinh", "Cosh", "Tanh", "Log1p", "Erf", "Erfc"):
    _RULES[getattr(ps, _name)] = partial(c_library, _name.lower())
for _name in ("Sin", "Cos", "Tan", "Tan2", "Sinh", "Cosh", "Tanh"):
    _RULES[getattr(ps, "Arc" + _name)] = partial(c_library, "a" + _name.lower())
_RULES[ps.Abs], _RULES[ps.Exp] = absolute, exp
_RULES[ps.RoundHalfToEven] = partial(intrinsic, "rint")
_RULES[ps.RoundHalfAwayFromZero] = partial(intrinsic, "round")


# Where integers differ: division by zero gives zero, and a negative power is an error.
_INTEGER_RULES: dict[type, Callable[..., Any]] = {
    ps.IntDiv: lambda a, b: select(b, _divmod(a, b)[0], 0.0),
    ps.Mod: lambda a, b: select(b, _divmod(a, b)[1], 0.0),
    ps.Pow: lambda x, n: select(n < 0, math.nan, power(x, n)),
}
_MAY_GIVE_NEGATIVE_ZERO = (ps.Cast, ps.Neg, ps.Mul, ps.IntDiv, ps.Mod)


def _cast(source: np.dtype, target: np.dtype) -> Callable[[Any], Any]:
    if target.kind in "bf":
        return flag if target.kind == "b" else real
    if source.kind == "f":
        return partial(intrinsic, "trunc")
    if np.can_cast(source, target) or target.itemsize == 8:
        return real
    lowest, period = float(np.iinfo(target).min), 2.0 ** np.iinfo(target).bits
    return lambda x: lowest + _divmod(x - lowest, period)[1]


def _without_negative_zero(x: Any) -> Any:
    """A whole number has the sign of x + 1/2. LLVM would drop the usual x + 0."""
    if not isinstance(x, Value):
        return x + 0.0
    return x if x.masked else intrinsic("copysign", x, x + 0.5)


def has_rule(op: ps.ScalarOp) -> bool:
    return isinstance(op, ps.Cast) or type(op) in _RULES


def scalar_rule(op: ps.ScalarOp, inputs: Sequence[str], output: str) -> Callable[..., Any]:
    """The function that computes `op`, given the dtypes of its inputs and output."""
    kind = np.dtype(output).kind
    is_bitwise = isinstance(op, ps.UnaryBitOp | ps.BinaryBitOp) and kind != "b"
    if kind == "c" or is_bitwise or not has_rule(op):
        raise Unsupported(str(op))
    if isinstance(op, ps.Cast):
        rule = _cast(np.dtype(inputs[0]), np.dtype(output))
    elif isinstance(op, ps.Add) and kind == "b":
        rule = _RULES[ps.OR]
    else:
        rule = (_RULES | _INTEGER_RULES if kind != "f" else _RULES)[type(op)]
    if kind in "iu" and isinstance(op, _MAY_GIVE_NEGATIVE_ZERO):
        return lambda *operands: _without_negative_zero(rule(*operands))
    return rule
