"""Turns a right-hand side that jumps and bends into a smooth one, of `t`, the state and *modes*.

Each comparison, rounding, table search and corner is a *staircase* of some *level*: `y > c` is one
of `y - c`, and `floor(t)` one of `t`. Its mode says which stair the level is on. A step holds the
modes fixed, and is valid for as long as every level stays between its stair's two bounds.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor import scalar as ps
from pytensor.graph import Apply, Constant, Variable
from pytensor.tensor import TensorVariable
from pytensor.tensor.extra_ops import SearchsortedOp

from pymc_probnum.compiler.functions import placeholder, shaped

from .expansion import COMPARISONS, MAX_CORNERS, ROUNDINGS, expanded
from .graph import SATURATING, Moving, operation, rebuilt, shape_of

_LOGARITHMS = (ps.Log, ps.Log2, ps.Log10)
_LEAST = 1e-300


class Staircase(ABC):
    """`mode` stands for the stair in the smooth graph, and has the shape of `level`."""

    def __init__(self, level: TensorVariable) -> None:
        self.level = shaped(level, shape_of(level))
        self.mode = placeholder(*self.level.type.shape)

    @abstractmethod
    def stair(self) -> TensorVariable:
        """The mode that the level has."""

    @abstractmethod
    def bounds(self) -> tuple[Any, Any]:
        """The lowest and highest level that `mode` allows."""


class SignStaircase(Staircase):
    """Three stairs: below zero, at it, and above it."""

    def stair(self) -> TensorVariable:
        return pt.sign(self.level)

    def bounds(self) -> tuple[Any, Any]:
        return pt.switch(self.mode < 0, -np.inf, 0.0), pt.switch(self.mode > 0, np.inf, 0.0)


class EventStaircase(SignStaircase):
    """An event's condition has crossed as soon as it touches zero."""

    def bounds(self) -> tuple[Any, Any]:
        low, high = super().bounds()
        return pt.switch(self.mode > 0, _LEAST, low), pt.switch(self.mode < 0, -_LEAST, high)


class RoundingStaircase(Staircase):
    def __init__(self, level: TensorVariable, node: Apply) -> None:
        super().__init__(level)
        self.node = node

    def stair(self) -> TensorVariable:
        return self.node.op(self.level)

    def bounds(self) -> tuple[Any, Any]:
        below, above = {
            ps.Floor: (0, 1),
            ps.Ceil: (1, 0),
            ps.Trunc: (self.mode <= 0, self.mode >= 0),
        }.get(type(operation(self.node)), (0.5, 0.5))
        return self.mode - below, self.mode + above


class QuotientStaircase(Staircase):
    """Of `a // b`, which near a whole number is not the floor of the rounded quotient."""

    def __init__(self, a: TensorVariable, b: TensorVariable) -> None:
        super().__init__(a / b)
        self.quotient = a // b

    def stair(self) -> TensorVariable:
        return self.quotient

    def bounds(self) -> tuple[Any, Any]:
        return self.mode, self.mode + 1


class TableStaircase(Staircase):
    """A stair between each two knots of a sorted table."""

    def __init__(self, level: TensorVariable, knots: TensorVariable, side: str) -> None:
        super().__init__(level)
        self.knots, self.side = knots.ravel(), side

    def stair(self) -> TensorVariable:
        found = pt.searchsorted(self.knots, self.level.ravel(), self.side)
        return found.reshape(self.level.type.shape)

    def bounds(self) -> tuple[Any, Any]:
        place, n = self.mode.astype("int64"), self.knots.shape[0]
        low = pt.switch(place > 0, self.knots[pt.maximum(place - 1, 0)], -np.inf)
        return low, pt.switch(place < n, self.knots[pt.minimum(place, n - 1)], np.inf)


@dataclass(frozen=True)
class Piecewise:
    """A right-hand side with its modes held.

    Attributes:
        staircases: Each after those whose modes its level reads.
        events: Those of the events' conditions, which come last.
        smooth: The right-hand side, continued smoothly past the bounds.
        steppable: The same, but the true function wherever the continuation has no value.
    """

    staircases: list[Staircase]
    events: list[EventStaircase]
    smooth: TensorVariable
    steppable: TensorVariable


def piecewise(
    t: Variable, z: Variable, derivative: TensorVariable, conditions: Sequence[TensorVariable]
) -> Piecewise:
    freezer = _Freezer(Moving(t, z))
    derivative, *conditions = expanded([derivative, *conditions], freezer.moving)
    smooth, *levels = rebuilt([derivative, *conditions], freezer.smooth)
    (steppable,) = rebuilt([derivative], freezer.steppable)
    events = [EventStaircase(level) for level in levels]
    return Piecewise([*freezer.staircases.values(), *events], events, smooth, steppable)


class _Freezer:
    """The rules that put a mode in place of each staircase."""

    def __init__(self, moving: Moving) -> None:
        self.moving = moving
        # By the old variables, so that `y > c`, `c >= y` and `maximum(y, c)` share one mode.
        self.staircases: dict[Any, Staircase] = {}

    def _mode(self, key: Any, make: Any) -> TensorVariable:
        if key not in self.staircases:
            self.staircases[key] = make()
        return self.staircases[key].mode

    def _sign(self, node: Apply, inputs: list[Any]) -> TensorVariable:
        """The mode for the sign of the node's one input, or of the first less the second."""
        a, b = (None if _is_zero(x) else x for x in [*node.inputs, None][:2])
        if (b, a) in self.staircases:
            return -self.staircases[b, a].mode
        level = inputs[0] if b is None else inputs[0].astype("float64") - inputs[1]
        return self._mode((a, b), partial(SignStaircase, level))

    def smooth(self, node: Apply, inputs: list[Any]) -> Any:
        if not self.moving.among(inputs):
            return None
        op, x = operation(node), inputs[0]
        if isinstance(op, COMPARISONS):
            return node.op(self._sign(node, inputs), 0)
        if isinstance(op, ps.Sign):
            return self._sign(node, inputs)
        if isinstance(op, ROUNDINGS):
            return self._mode((op, *node.inputs), partial(RoundingStaircase, x, node))
        if isinstance(op, ps.IntDiv):
            return self._mode((op, *node.inputs), partial(QuotientStaircase, *inputs))
        if isinstance(op, SearchsortedOp) and len(inputs) == 2 and all(x.broadcastable[:-1]):
            return self._mode(node, partial(TableStaircase, inputs[1], x, op.side))
        if isinstance(op, ps.Abs | ps.Maximum | ps.Minimum):
            return self._corner(node, inputs)
        if isinstance(op, ps.ArcTan2):
            # Turned a quarter, so that the branch cut lies in the other half plane.
            side = _side(self._mode(node, partial(SignStaircase, x)))
            return side * (pt.arctan2(-inputs[1], side * x) + np.pi / 2)
        if isinstance(op, SATURATING):
            return self._pole(node, x)
        return None

    def _corner(self, node: Apply, inputs: list[Any]) -> Any:
        if math.prod(shape_of(node.out)) > MAX_CORNERS:
            return None
        sign = self._sign(node, inputs)
        if isinstance(operation(node), ps.Abs):
            return _side(sign) * inputs[0]
        first, second = inputs
        lead = sign if isinstance(operation(node), ps.Maximum) else -sign
        # A tie goes to the side that moves, so that `maximum(y, 0)` has a slope at y = 0.
        if first in self.moving:
            return pt.switch(lead < 0, second, first)
        return pt.switch(lead > 0, first, second)

    def _pole(self, node: Apply, x: TensorVariable) -> Any:
        """A saturating function jumps where its argument passes through infinity."""
        numerator, denominator = self._as_fraction(x)
        if denominator not in self.moving:
            return None
        side = _side(self._mode(node, partial(SignStaircase, denominator)))
        if isinstance(operation(node), ps.ArcTan):
            return pt.arctan2(side * numerator, side * denominator)
        return node.op(side * numerator / abs(denominator))

    def _as_fraction(self, x: TensorVariable) -> tuple[Any, Any]:
        op = operation(x.owner) if x.owner and x in self.moving else None
        if isinstance(op, ps.Tan):
            return pt.sin(x.owner.inputs[0]), pt.cos(x.owner.inputs[0])
        if not isinstance(op, ps.Mul | ps.TrueDiv | ps.Reciprocal | ps.Neg):
            return x, pt.ones((), "float64")
        tops, bottoms = map(list, zip(*map(self._as_fraction, x.owner.inputs), strict=True))
        if isinstance(op, ps.TrueDiv | ps.Reciprocal):
            tops[-1], bottoms[-1] = bottoms[-1], tops[-1]
        return pt.mul(-1 if isinstance(op, ps.Neg) else 1, *tops), pt.mul(1, *bottoms)

    def steppable(self, node: Apply, inputs: list[Any]) -> Any:
        """A step looks a little past each bound, where `sqrt(maximum(y, 0))` must not be NaN."""
        old, new = node.inputs[:1], inputs[:1]
        if old != new and self.moving.among(new) and (outside := _outside(node, *new)) is not None:
            return node.op(pt.switch(outside, *old, *new), *inputs[1:])
        if isinstance(operation(node), ps.Switch) and old != new:
            branches = self.moving.nodes(*inputs[1:])
            if any(_outside(inner, inner.inputs[0]) is not None for inner in branches):
                has_no_value = pt.isnan(node.op(*inputs))
                return node.op(pt.switch(has_no_value, *old, *new), *inputs[1:])
        return self.smooth(node, inputs)


def _is_zero(var: Variable | None) -> bool:
    return isinstance(var, Constant) and var.data.size == 1 and not var.data.any()


def _side(sign: TensorVariable) -> TensorVariable:
    return pt.switch(sign < 0, -1.0, 1.0)


def _outside(node: Apply, x: TensorVariable) -> TensorVariable | None:
    """Whether `x` lies outside the domain of the node's function, or None if nothing does."""
    op = operation(node)
    if isinstance(op, ps.Pow):
        exponent = node.inputs[1]
        if isinstance(exponent, Constant):
            return (x < 0) if np.any(exponent.data % 1) else None
        return (x < 0) & pt.neq(exponent, pt.floor(exponent))
    if isinstance(op, (ps.Sqrt, *_LOGARITHMS)):
        return x < 0
    if isinstance(op, ps.ArcSin | ps.ArcCos | ps.ArcTanh):
        return abs(x) > 1
    return x < -1 if isinstance(op, ps.Log1p) else None
