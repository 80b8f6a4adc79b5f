"""A forward model at one draw, and why its solve fails there, in its own words."""

import numpy as np
import pymc as pm
from pytensor.graph import Apply
from pytensor.tensor import TensorVariable

from pymc_probnum.forward import Evaluate
from pymc_probnum.inputs import current_value

from .evaluate import Draws, one_by_one
from .log_density import BatchedDensity
from .rewrite import free_parents, substituted, with_inputs


def failure_reason(density: BatchedDensity, draw: Draws) -> str:
    """The first reason that one of the density's forward models gives, at the first row."""
    for node in density.marks:
        (solution,) = one_by_one(density.model, node.inputs[:1])(draw, 1)[0]
        batch = solution.shape[: solution.ndim - node.op.ndim]
        failed = ~np.isfinite(solution).reshape(*batch, -1).all(axis=-1)
        if not failed.any():
            continue
        member = np.unravel_index(np.argmax(failed), batch)
        if reason := node.op.forward.failure(evaluator(density.model, node, draw, member)):
            return reason
    return "A forward model, or its error model, gave a result that is not finite."


def evaluator(model: pm.Model, mark: Apply, draw: Draws, member: tuple | None = None) -> Evaluate:
    """Gives the tensors of a mark's forward model, at the first row of `draw`.

    Of a vectorised mark it takes that `member`, by default the first.
    """
    member = member or (0,) * (mark.outputs[0].ndim - mark.op.ndim)
    parents, bound = free_parents(model, mark.inputs[1:]), {}
    inputs, graphs = with_inputs(model, parents, mark.inputs[1:])
    values = (np.array(draw[rv][0], rv.dtype) for rv in parents)
    constants = {x: x.type.make_constant(value) for x, value in zip(inputs, values, strict=True)}
    for parameter, x in zip(mark.op.parameters, substituted(graphs, constants), strict=True):
        for index in member[len(member) - (x.ndim - parameter.ndim) :] if member else ():
            x = x[index % x.shape[0]]  # an axis of length 1 is broadcast
        bound[parameter] = parameter.type.filter_variable(x)

    def evaluate(x: TensorVariable) -> np.ndarray:
        with np.errstate(all="ignore"):  # as a decorator it would not pickle, for an executor
            return np.asarray(current_value(substituted([x], bound)[0]))

    return evaluate
