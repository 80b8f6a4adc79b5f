"""Whether a step is too long for its error estimate.

The estimate is a series in `h` times the rates at which things change, so it fails as such a
product nears 1. Several products are joined by summing their eighth powers, which is smooth and
close to taking the largest.
"""

from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.tensor import TensorVariable

from pymc_probnum.ode.methods.formula import Formula, LocalError, stage_time

from .equation import HybridEquation
from .resolvent import linear_system
from .vector_field import VectorField

POWER = 8
_HOPELESS = 2.0  # times the formula's `splits_from`
_JACOBIAN_UP_TO = 16  # states
_TINY = 1e-150

# An error counts for nothing below these shares of the step's change and of the state.
_BESIDE_CHANGE, _BESIDE_STATE = 0.005, 1e-10
_LARGE_CHANGE = 0.1  # of the state
_ERROR_WEIGHT = 2.5  # a first-order error over the change is half the step times a rate
_SWEPT_SHARE = 0.4  # of what an adaptive step may sweep, which need only notice a pulse

# The forcing is read at these shares of the step, most of which the stages read too.
_SHARES = (0, 0.25, 0.5, 1)
_FORCING_WEIGHT = 1 / 3  # Simpson's rule bears a frequency three times what an eigenvalue may be


class Difficulty(NamedTuple):
    """Both are eighth powers, and reach 1 at their threshold.

    Attributes:
        excess: From 1 on, the step should be split.
        hopelessness: From 1 on, a step that cannot be split again must fail.
    """

    excess: TensorVariable
    hopelessness: TensorVariable


def difficulty(
    formula: Formula,
    equation: HybridEquation,
    f: VectorField,
    t: TensorVariable,
    h: TensorVariable,
    z: TensorVariable,
    result: TensorVariable,
    error: LocalError,
) -> Difficulty:
    assert formula.splits_from is not None
    ends = [(stage_time(t, h, 0), z), (stage_time(t, h, 1), result)]
    change = _squared(result - z)
    size = _squared(error.estimate) + _BESIDE_CHANGE**2 * change + _BESIDE_STATE**2 * _squared(z)

    def beside_error(vector: TensorVariable) -> TensorVariable:
        return (_squared(vector) / (size + _TINY)) ** (POWER // 2)

    if formula.damps_stiffness:
        # A fast oscillation is damped away, and its estimate with it.
        fatal = pt.maximum(-(h**2) * _loops(f, *ends[0]).sum() / 2, 0) ** (POWER // 2)
        # Otherwise only what is in motion counts: a stiff part at rest has no share in these.
        harmless = beside_error(error.next_term / 0.75) + beside_error(error.bend)
        # The estimate is linear in the error, so that must be small beside the step's motion.
        motion = change + _LARGE_CHANGE**2 * _squared(z) + _TINY
        harmless += (_squared(_ERROR_WEIGHT * error.estimate) / motion) ** (POWER // 2)
    elif z.type.shape[0] <= _JACOBIAN_UP_TO:
        fatal, harmless = sum((h**4 * (_loops(f, *end) ** 2).sum()) ** 2 for end in ends), 0
    else:
        pulled = f.function.adjoint(*ends[0], *f.parameters, error.estimate, return_list=True)[1]
        fatal, harmless = beside_error(h * pulled) + beside_error(error.next_term), 0

    # A rate may be singular where little happens, as 1 / t is at the start.
    moves = change > _LARGE_CHANGE**2 * _squared(z)
    limit = formula.splits_from**POWER
    excess = (fatal + harmless + _forcing(f, t, h, z)) / limit
    hopelessness = fatal / (_HOPELESS**POWER * limit)
    if formula.damps_stiffness:
        # Growth that is faster than the step comes out as decay, against the state's own slope.
        slope = f(*ends[0])
        is_against = (slope * (result - z)).sum() < -pt.sqrt(change * _squared(slope)) / 2
        hopelessness = pt.switch(is_against, np.inf, hopelessness)
    hopelessness = pt.switch(moves, hopelessness, 0.0)

    # No stage need see a narrow pulse, but interval arithmetic does.
    line = [t, z, *f.parameters, t + h, result]
    if swept := equation.swept_share(2):
        excess += disconnected_grad(swept(*line) / _SWEPT_SHARE) ** POWER
    if hidden := equation.hidden_height(2):
        hopelessness += hidden(*line) ** POWER
    return Difficulty(excess, disconnected_grad(hopelessness))


def _squared(vector: TensorVariable) -> TensorVariable:
    return (vector**2).sum()


def _loops(f: VectorField, t: TensorVariable, z: TensorVariable) -> TensorVariable:
    """`J_ij J_ji`. These sum to the squared eigenvalues, and have none of the states' units."""
    system = linear_system(f.function, None)
    jacobian = system.jacobian(t, z, *f.parameters)
    return jacobian * system.transposed(jacobian)


def _forcing(f: VectorField, t: TensorVariable, h: TensorVariable, z: TensorVariable) -> object:
    """For the right-hand side's own dependence on time, from the cubic through four values.

    With derivatives `d` in units of the step, a sinusoid has `d3 / d1 = -(h omega)**2`. The second
    derivative keeps the ratio finite where the first vanishes.
    """
    if not f.function.reads(0):
        return 0
    first, *later = (f(stage_time(t, h, share), z) for share in _SHARES)
    taylor = np.vander(np.array(_SHARES) - 0.5, increasing=True) / [1, 1, 2, 6]
    d1, d2, d3 = (
        sum(weight * (value - first) for weight, value in zip(row[1:], later, strict=True))
        for row in np.linalg.inv(taylor)[1:].tolist()
    )
    ratios = d3**2 / (d1**2 + (d2 / 3) ** 2 + (1e-6 * first) ** 2 + _TINY)
    return ((_FORCING_WEIGHT**4 * ratios) ** 2).sum()
