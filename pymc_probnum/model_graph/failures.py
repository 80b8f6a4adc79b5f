"""Why a solve failed at one draw, in the words of its forward model."""

from functools import partial

import numpy as np
import pymc as pm
from pytensor.tensor import TensorVariable

from pymc_probnum.inputs import current_value

from .evaluate import Draws, one_by_one
from .log_density import BatchedDensity
from .rewrite import substituted
from .swap import Swap


def failure_reason(model: pm.Model, swap: Swap, draw: Draws) -> str:
    """The first reason that a swapped forward model gives, at the first row of `draw`."""
    for node in BatchedDensity(model, swap).marks:
        solution, *values = (x[0] for x in one_by_one(model, node.inputs)(draw, 1))
        batch = solution.shape[: solution.ndim - node.op.ndim]
        failed = ~np.isfinite(solution).reshape(*batch, -1).all(axis=-1)
        if not failed.any():
            continue
        member, constants = np.unravel_index(np.argmax(failed), batch), {}
        for parameter, value in zip(node.op.parameters, values, strict=True):
            core = value.shape[value.ndim - parameter.ndim :]
            own = np.broadcast_to(value, batch + core)[member]
            constants[parameter] = parameter.type.make_constant(np.array(own))

        if reason := node.op.forward.failure(partial(_value, constants)):
            return reason
    return "A forward model, or its error model, gave a result that is not finite."


def _value(constants: dict, x: TensorVariable) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.asarray(current_value(substituted([x], constants)[0]))
