"""Bounds on a graph's variables over part of a step, by interval arithmetic."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor import scalar as ps
from pytensor.graph import Apply, Variable
from pytensor.tensor import TensorVariable
from pytensor.tensor.math import Dot, Max, Min

from .graph import ADDITIVE, Moving, Substitution, operation

type Interval = tuple[Any, Any]

_RISING = (
    *(ps.Exp, ps.Exp2, ps.Expm1, ps.Softplus, ps.Sinh, ps.ArcSinh, ps.Log1p),
    *(ps.Sigmoid, ps.Tanh, ps.ArcTan, ps.Erf, ps.Maximum, ps.Minimum, Max, Min),
)
_RISING_FROM_ZERO = (ps.Sqrt, ps.Log, ps.Log2, ps.Log10)
_EVEN = (ps.Abs, ps.Sqr, ps.Cosh)
_CURVED = (*_RISING, *_RISING_FROM_ZERO, *_EVEN, ps.Erfc, ps.Sin, ps.Cos, ps.Pow, ps.Reciprocal)


def larger(*entries: Any) -> TensorVariable:
    """`maximum`, without the cost of passing on a NaN."""
    return reduce(lambda a, b: pt.switch(a < b, b, a), entries)


def smaller(*entries: Any) -> TensorVariable:
    return reduce(lambda a, b: pt.switch(b < a, b, a), entries)


def abs_bounds(interval: Interval) -> Interval:
    low, high = interval
    return larger(low, -high, 0.0), larger(-low, high)


class Enclosure:
    """For a curve within the hull of `points`, each of which has a value for each of `roots`.

    What is linear in the roots lies between its values at those points. That is where the bounds
    begin, so `x - y` is as narrow as it should be when `x` and `y` move together.
    """

    def __init__(self, roots: Sequence[Variable], points: Sequence[Sequence[Variable]]) -> None:
        self.moving = Moving(*roots)
        self._points = [Substitution(dict(zip(roots, x, strict=True))) for x in points]
        self._bounds: dict[Variable, Interval] = {}

    def at_ends(self, var: TensorVariable) -> list[TensorVariable]:
        return [self._points[0](var), self._points[-1](var)]

    def bounds(self, var: TensorVariable) -> Interval:
        if var not in self.moving:
            return var, var
        if var not in self._bounds:
            is_curved = any(map(self._is_curved, self.moving.nodes(var)))
            found = self._through(var.owner) if is_curved else None
            if found is None:  # exact if it is linear; of an unknown function, a sample
                values = [at_point(var) for at_point in self._points]
                found = smaller(*values), larger(*values)
            self._bounds[var] = found
        return self._bounds[var]

    def _is_curved(self, node: Apply) -> bool:
        op, moving = operation(node), self.moving.among(node.inputs)
        if isinstance(op, ps.Mul):
            return len(moving) > 1
        return 1 in moving if isinstance(op, ps.TrueDiv) else isinstance(op, _CURVED)

    def _through(self, node: Apply) -> Interval | None:
        op, intervals = operation(node), [self.bounds(var) for var in node.inputs]
        lows, highs = zip(*intervals, strict=True)
        if isinstance(op, (*ADDITIVE, *_RISING)):
            return node.op(*lows), node.op(*highs)
        if isinstance(op, _RISING_FROM_ZERO):
            return node.op(larger(lows[0], 0.0)), node.op(*highs)
        if isinstance(op, ps.Neg | ps.Erfc):
            return node.op(*highs), node.op(*lows)
        if isinstance(op, _EVEN):
            least, most = abs_bounds(intervals[0])
            return node.op(least), node.op(most)
        if isinstance(op, ps.Sub):
            return lows[0] - highs[1], highs[0] - lows[1]
        if isinstance(op, ps.Mul):
            return _products(node, intervals)
        if isinstance(op, ps.Reciprocal):
            return _reciprocal(intervals[0])
        if isinstance(op, ps.TrueDiv):
            return _product(intervals[0], _reciprocal(intervals[1]))
        if isinstance(op, ps.Pow):
            return _power(*intervals)
        if isinstance(op, ps.Sin | ps.Cos):
            return _wave(node, *intervals[0])
        return _dot(node, *intervals) if isinstance(op, Dot) else None


def _corners(function: Any, a: Interval, b: Interval) -> Interval:
    values = [function(x, y) for x in dict.fromkeys(a) for y in dict.fromkeys(b)]
    return smaller(*values), larger(*values)


def _product(a: Interval, b: Interval) -> Interval:
    return _corners(pt.mul, a, b)


def _products(node: Apply, intervals: list[Interval]) -> Interval:
    """A factor that is written twice is a square, which cannot be negative."""
    factors = []
    for var, interval in dict(zip(node.inputs, intervals, strict=True)).items():
        times = pt.constant(float(node.inputs.count(var)))
        factors.append(interval if times.data == 1 else _power(interval, (times, times)))
    return reduce(_product, factors)


def _reciprocal(interval: Interval) -> Interval:
    low, high = interval
    if low is high:
        return (1 / low,) * 2
    has_pole = (low < 0) & (high > 0)
    lowest = pt.switch(has_pole | pt.eq(high, 0), -np.inf, 1 / high)
    return lowest, pt.switch(has_pole | pt.eq(low, 0), np.inf, 1 / low)


def _power(base: Interval, exponent: Interval) -> Interval:
    """The extremes lie at the base's ends, or where it passes zero."""
    (low, high), is_whole = base, pt.eq(exponent[0], pt.floor(exponent[0]))
    low = pt.switch(is_whole, low, larger(low, 0.0))
    at_ends = _corners(pt.pow, (low, high), exponent)
    at_zero = pt.switch(exponent[0] < 0, np.inf, 0.0)
    passes_zero = (low < 0) & (high > 0)
    inside = pt.switch(passes_zero, at_zero, at_ends[0])
    # An odd negative power falls without bound as its base rises to zero.
    falls = (exponent[0] < 0) & pt.eq(exponent[0] % 2, 1) & (low < 0) & (high >= 0)
    return pt.switch(falls, -np.inf, smaller(at_ends[0], inside)), larger(at_ends[1], inside)


def _wave(node: Apply, low: Any, high: Any) -> Interval:
    """Of a sine or a cosine."""
    crest = np.pi / 2 if isinstance(operation(node), ps.Sin) else 0.0

    def holds(phase: float) -> TensorVariable:
        return pt.ceil((low - phase) / (2 * np.pi)) <= (high - phase) / (2 * np.pi)

    ends = node.op(low), node.op(high)
    lowest = pt.switch(holds(crest + np.pi), -1.0, smaller(*ends))
    return lowest, pt.switch(holds(crest), 1.0, larger(*ends))


def _dot(node: Apply, a: Interval, b: Interval) -> Interval:
    """By centres and radii."""
    (x, dx), (y, dy) = (((low + high) / 2, (high - low) / 2) for low, high in (a, b))
    centre, radius = node.op(x, y), node.op(abs(x) + dx, dy) + node.op(dx, abs(y))
    return centre - radius, centre + radius


class Magnitude:
    """The size of the terms that cancel in a variable, to which its rounding is proportional."""

    def __init__(self, moving: Moving) -> None:
        self._moving, self._known = moving, dict[Variable, TensorVariable]()

    def __call__(self, var: TensorVariable) -> TensorVariable:
        if var not in self._known:
            is_computed = var.owner is not None and var in self._moving
            self._known[var] = self._through(var.owner, var) if is_computed else abs(var)
        return self._known[var]

    def _through(self, node: Apply, var: TensorVariable) -> TensorVariable:
        op = operation(node)
        if isinstance(op, ps.Add | ps.Sub | ps.Neg):
            return pt.add(0.0, *map(self, node.inputs))
        if isinstance(op, ps.Mul | Dot):
            return node.op(*map(self, node.inputs))
        if isinstance(op, ADDITIVE):
            return abs(node.op(*(self(x) if x in self._moving else x for x in node.inputs)))
        if isinstance(op, ps.TrueDiv):
            return self(node.inputs[0]) / abs(node.inputs[1])
        if isinstance(op, ps.Sin | ps.Cos):
            return abs(var) + self(node.inputs[0])
        return abs(var) + 1 if isinstance(op, ps.Log) else abs(var)
