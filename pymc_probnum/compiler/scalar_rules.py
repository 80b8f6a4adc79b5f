"""PyTensor's scalar operations on `Value`s. Integers and booleans are held as doubles."""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
from pytensor import scalar as ps
from pytensor.tensor.math import MulWithoutZeros

from .fast_math import exp, expm1
from .ir import REAL, Unsupported, Value, compare, divide, flag, instruction, negate, real, select
from .scalars import absolute, c_library, floor, intrinsic, larger, maximum, minimum, sqrt


def power(x: Any, exponent: Any) -> Any:
    if isinstance(exponent, Value) or abs(exponent) > 16 or (2 * exponent) % 1:
        return intrinsic("pow", x, exponent)
    if exponent < 0:
        return divide(1.0, power(x, -exponent))
    if exponent < 2:
        return (x if exponent >= 1 else 1.0) * (sqrt(x) if exponent % 1 else 1.0)
    return power(x * x, exponent // 2) * power(x, exponent % 2)


def _floor_divide(a: Any, b: Any) -> Value:
    # An exact division: a product with the reciprocal can fall just short of a whole number.
    return floor(instruction(REAL, "fdiv {t} {0}, {1}", real(a), real(b)))


_RULES: dict[type, Callable[..., Any]] = {
    ps.Add: lambda *terms: reduce(operator.add, terms),
    ps.Mul: lambda *factors: reduce(operator.mul, factors),
    ps.Sub: operator.sub,
    ps.Neg: operator.neg,
    ps.TrueDiv: divide,
    ps.Reciprocal: partial(divide, 1.0),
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
    ps.Expm1: expm1,
    ps.Sigmoid: lambda x: 1 / (1 + exp(-x)),
    ps.Softplus: lambda x: larger(x, 0.0) + c_library("log1p", exp(-absolute(x))),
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
    _RULES[getattr(ps, _name)] = partial(c_library, _name.lower())
for _name in ("Sin", "Cos", "Tan", "Tan2", "Sinh", "Cosh", "Tanh"):
    _RULES[getattr(ps, "Arc" + _name)] = partial(c_library, "a" + _name.lower())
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
