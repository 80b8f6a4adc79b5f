"""Keeps a smooth pulse from hiding between the stages of a step.

Whatever its formula, a pulse needs some elementary function whose argument sweeps through the
range where that function acts. Each such function therefore limits how far its argument may move
in one step: far enough to cost nothing elsewhere, and so little that the stages see the pulse.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor import scalar as ps
from pytensor.graph import Apply, Constant, Variable
from pytensor.tensor import TensorVariable
from pytensor.tensor.math import Dot

from .enclosure import Enclosure, abs_bounds, larger, smaller
from .gates import Gates
from .graph import SATURATING, Moving, operation

_TURNING = (ps.Sqr, ps.Pow, ps.Abs, ps.Cosh, ps.Sin, ps.Cos)
_UNDERFLOW, _SATURATED = -745.0, 40.0  # the arguments past which exp and tanh are constant
_STEEP_POWER = 4


def swept_share(
    derivative: TensorVariable, z: Variable, parameters: Sequence[Variable], enclosure: Enclosure
) -> TensorVariable | None:
    """The farthest that any argument moves, as a share of its limit; None if none has a limit."""
    measure = partial(_share, with_state=Moving(z))
    return _largest(measure, derivative, parameters, enclosure)


def hidden_height(
    derivative: TensorVariable, parameters: Sequence[Variable], enclosure: Enclosure
) -> TensorVariable | None:
    """The most e-folds by which a pulse can top its values at both ends; half a wave counts as one.

    Unlike `swept_share`, this is small for a ramp or an onset, however steep.
    """
    return _largest(_height, derivative, parameters, enclosure)


def _largest(
    measure: Callable[[Apply, Enclosure], Any],
    derivative: TensorVariable,
    parameters: Sequence[Variable],
    enclosure: Enclosure,
) -> TensorVariable | None:
    """Over the functions that are switched on, and without NaN."""
    gates, known = Gates(derivative, enclosure.moving, parameters), []
    for node in enclosure.moving.nodes(derivative):
        if (x := measure(node, enclosure)) is not None:
            is_open = gates.is_open(node.out)
            known.append(pt.switch(x > 0 if is_open is True else is_open & (x > 0), x, 0.0).max())
    return larger(*known) if known else None


def _turns(var: Variable, moving: Moving) -> bool:
    """Whether `var` can rise and fall while time and the state move one way."""
    return any(
        isinstance(operation(node), _TURNING)
        or (isinstance(operation(node), ps.Mul | Dot) and len(moving.among(node.inputs)) > 1)
        for node in moving.nodes(var)
    )


def _share(node: Apply, enclosure: Enclosure, with_state: Moving) -> Any:
    op, moving, x = operation(node), enclosure.moving, node.inputs[0]
    if isinstance(op, ps.Sin | ps.Cos):
        low, high = enclosure.bounds(x)
        return (high - low) / 2
    if isinstance(op, (*SATURATING, ps.Softplus)):
        return _saturating(*enclosure.bounds(x))
    if isinstance(op, ps.Pow) and x not in moving:
        return _exponential(*enclosure.bounds(pt.log(x) * node.inputs[1]))
    if isinstance(op, ps.Exp | ps.Expm1 | ps.Exp2) and (x not in with_state or _turns(x, moving)):
        return _exponential(*enclosure.bounds(x))
    if isinstance(op, ps.TrueDiv | ps.Reciprocal) and _turns(node.inputs[-1], moving):
        least, most = abs_bounds(enclosure.bounds(node.inputs[-1]))
        return pt.switch(least > 0, pt.log(most / least), 0.0)
    if isinstance(op, ps.Pow) and _is_steep(node.inputs[1]) and _turns(x, moving):
        return _hidden_peak(x, enclosure.bounds(node.inputs[1])[1], enclosure)
    return None


def _height(node: Apply, enclosure: Enclosure) -> Any:
    op, moving, x = operation(node), enclosure.moving, node.inputs[0]
    if isinstance(op, ps.Sin | ps.Cos):
        low, high = enclosure.bounds(x)
        return (high - low) / np.pi
    if isinstance(op, ps.Exp | ps.Expm1 | ps.Exp2) and _turns(x, moving):
        high = enclosure.bounds(x)[1]
        is_seen = (high > -_SATURATED) & (high < np.inf)
        return pt.switch(is_seen, high - larger(*enclosure.at_ends(x)), 0.0)
    if isinstance(op, ps.TrueDiv | ps.Reciprocal) and _turns(node.inputs[-1], moving):
        return 2 * _hidden_peak(node.inputs[-1], pt.constant(-1.0), enclosure)
    if isinstance(op, ps.Pow) and _is_steep(node.inputs[1]) and _turns(x, moving):
        return 2 * _hidden_peak(x, enclosure.bounds(node.inputs[1])[1], enclosure)
    return None


def _saturating(low: Any, high: Any) -> TensorVariable:
    """Close in on the turn by steps that shrink in proportion, and cross it 2 units at a time."""
    is_bounded = (low > -np.inf) | (high < np.inf)
    low, high = (smaller(larger(x, -_SATURATED), _SATURATED) for x in (low, high))
    return pt.switch(is_bounded, (high - low) / (2 + abs_bounds((low, high))[0]), 0.0)


def _exponential(low: Any, high: Any) -> TensorVariable:
    """Four e-folds a step, and more where the exponential is tiny all through."""
    width = high - larger(low, _UNDERFLOW)
    return pt.switch(high < np.inf, width / (4 + larger(-high, 0.0) / 4), 0.0)


def _is_steep(exponent: Variable) -> bool:
    if not isinstance(exponent, Constant):
        return True
    return bool(np.any((exponent.data < 0) | (exponent.data > _STEEP_POWER)))


def _hidden_peak(base: TensorVariable, exponent: Any, enclosure: Enclosure) -> TensorVariable:
    """Half the e-folds by which the power can exceed its values at the step's ends."""
    least, most = abs_bounds(enclosure.bounds(base))
    ends = [abs(x) for x in enclosure.at_ends(base)]
    above = exponent * (1 - larger(*ends) / most)
    below = pt.switch(least > 0, -exponent * pt.log(smaller(*ends) / least), 0.0)
    return pt.switch(exponent > 0, above, below) / 2
