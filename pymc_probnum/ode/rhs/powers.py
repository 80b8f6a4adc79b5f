"""Gives powers, roots and Hill terms finite derivatives where their argument is zero.

A state that starts at zero has no sensitivity yet, but `0 * inf` is NaN. So at zero itself the
derivative counts as zero. The singularity beside it is integrable, and the steps resolve it.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor import scalar as ps
from pytensor.gradient import disconnected_grad
from pytensor.graph import Apply, Constant, Variable
from pytensor.tensor import TensorVariable

from .graph import SATURATING, Moving, operation, rebuilt

_TINY = 1e-100  # below it, a second derivative could overflow
_HUGE = 1e150  # above it, a square overflows


@dataclass(frozen=True)
class Regularised:
    """A right-hand side that is safe to differentiate.

    Attributes:
        is_singular: Whether it has a power whose slope can be infinite.
        can_run_out: Whether the state is under such a power.
        excused: Where a negative base was taken for zero. A step must not end in such a place.
    """

    derivative: TensorVariable
    is_singular: bool
    can_run_out: bool
    excused: list[TensorVariable]


def regularised(
    derivative: TensorVariable, t: Variable, z: Variable, excuses_stages: bool
) -> Regularised:
    """With `excuses_stages`, a state that dips below zero inside a step does not spoil it."""
    moving, with_state, excused = Moving(t, z), Moving(z), []
    # A branch that is not taken may lie outside the domain for good.
    switches = [node for node in moving.nodes(derivative) if isinstance(operation(node), ps.Switch)]
    in_branches = set(moving.nodes(*(x for node in switches for x in node.inputs[1:])))

    def rule(node: Apply, inputs: list[Any]) -> Any:
        op = operation(node)
        if not moving.among(inputs):
            return None
        if _is_fractional(node) and inputs[0] in moving:
            base, exponent = inputs if isinstance(op, ps.Pow) else (*inputs, pt.constant(0.5))
            is_excused = excuses_stages and base in with_state and node not in in_branches
            if is_excused:
                excused.append((base < 0) & pt.neq(exponent, pt.floor(exponent)))
            return _power(base, exponent, outside=0.0 if is_excused else np.nan)
        if isinstance(op, (ps.TrueDiv, ps.Reciprocal, ps.Exp, *SATURATING)):
            # These make a finite number of an infinite one, as in 1 / (1 + (K / c)**n) at c = 0.
            *others, x = inputs
            if any(_has_pole(inner, moving) for inner in moving.nodes(node.inputs[-1])):
                return node.op(*others, pt.switch(abs(x) > _HUGE, disconnected_grad(x), x))
        return None

    bases = [node.inputs[0] for node in moving.nodes(derivative) if _is_fractional(node)]
    can_run_out = bool(with_state.among(bases))
    return Regularised(rebuilt([derivative], rule)[0], bool(bases), can_run_out, excused)


def _is_fractional(node: Apply) -> bool:
    if isinstance(operation(node), ps.Pow):
        exponent = node.inputs[1]
        return not isinstance(exponent, Constant) or bool(np.any(exponent.data % 1))
    return isinstance(operation(node), ps.Sqrt)


def _has_pole(node: Apply, moving: Moving) -> bool:
    op = operation(node)
    if isinstance(op, ps.Pow):
        exponent = node.inputs[1]
        return not isinstance(exponent, Constant) or bool(np.any(exponent.data < 0))
    if isinstance(op, ps.TrueDiv | ps.Reciprocal):
        return node.inputs[-1] in moving
    return isinstance(op, ps.Log | ps.Log2 | ps.Log10)


def _power(base: TensorVariable, exponent: TensorVariable, outside: float) -> TensorVariable:
    """`outside` is the value for a negative base, unless the exponent is whole."""
    is_zero = abs(base) < _TINY
    at_zero = pt.switch(exponent < 0, np.inf, pt.eq(exponent, 0).astype("float64"))
    if isinstance(exponent, Constant) and np.all(exponent.data % 1):
        is_flat = base < _TINY
        flat = pt.switch(is_zero, at_zero, outside)
        return pt.switch(is_flat, flat, pt.switch(is_flat, 1.0, base) ** exponent)
    # The logarithm serves the derivatives too, so this is quicker than `pow`.
    size = pt.exp(exponent * pt.log(abs(pt.switch(is_zero, 1.0, base))))
    parity = exponent - 2 * pt.floor(exponent / 2)
    negative = pt.switch(pt.eq(parity, 0), 1.0, pt.switch(pt.eq(parity, 1), -1.0, outside))
    at_zero = pt.switch(pt.eq(exponent, 1), base, at_zero)
    return pt.switch(is_zero, at_zero, pt.switch(base < 0, negative, 1.0) * size)
