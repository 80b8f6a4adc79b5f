"""The gradient through a switch that the state triggers, such as `y > level`.

An adaptive method crosses such a switch with a tiny step, whose own derivative is the identity.
What that leaves out is that the time of the crossing moves: the saltation term.
"""

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.graph.replace import graph_replace
from pytensor.tensor import TensorVariable

from pymc_probnum.compiler.functions import Function, placeholder, shaped
from pymc_probnum.inputs import current_shape
from pymc_probnum.ode.methods.base import stage_time
from pymc_probnum.ode.step.vector_field import VectorField

from .time_switches import thresholds


def _split(function: Function) -> tuple[Function, Function, Function] | None:
    """The switches' arguments, their outcomes, and the function with given outcomes."""
    (t, y, *_), (output,) = function.inputs, function.outputs
    if not (nodes := thresholds(t, y, output)):
        return None
    ones = {var: pt.ones(var.type.shape) for var in function.inputs}
    shapes = [current_shape(graph_replace(node.out, ones, strict=False)) or () for node in nodes]
    ends = np.cumsum([0, *(np.prod(shape, dtype=int) for shape in shapes)])
    outcomes = placeholder(ends[-1])
    given = {
        node.out: outcomes[start:stop].reshape(shape).astype(node.out.dtype)
        for node, shape, start, stop in zip(nodes, shapes, ends, ends[1:], strict=False)
    }

    def joined(parts: list[TensorVariable]) -> Function:
        vector = pt.concatenate([part.astype("float64").ravel() for part in parts])
        return Function(function.inputs, [shaped(vector, outcomes.type.shape)])

    return (
        joined([pt.sub(*node.inputs) if node.nin == 2 else node.inputs[0] for node in nodes]),
        joined([node.out for node in nodes]),
        Function([outcomes, *function.inputs], [graph_replace(output, given, strict=False)]),
    )


def with_saltation(
    f: VectorField, t: TensorVariable, h: TensorVariable, z: TensorVariable, result: TensorVariable
) -> TensorVariable:
    """`result`, plus a term that is zero but has the derivative that the step lacks."""
    if (parts := _split(f.function)) is None:
        return result
    (levels, outcomes, forced), p = parts, f.parameters
    first, last = (stage_time(t, h, 0), z), (stage_time(t, h, 1), result)
    before, after = outcomes(*first, *p), outcomes(*last, *p)
    change = levels(*last, *p) - levels(*first, *p)
    crossed = pt.neq(before, after)
    shares = pt.switch(crossed, -levels(*first, *p) / change, 0)
    share = shares.sum() / crossed.sum()
    point = (t + share * h, z + share * (result - z), *p)
    slope = forced(before, *point)
    weights = disconnected_grad(pt.switch(crossed, pt.sign(change), 0))
    by_t, by_z, *_ = levels.adjoint(*point, weights)
    speed = by_t + (by_z * slope).sum()
    # Crossings far apart within one step are mere kinks, or the step would have been shorter.
    is_jump = (
        crossed.any() & (pt.switch(crossed, abs(shares - share), 0).max() < 1e-3) & (speed > 0)
    )
    gain = disconnected_grad(pt.switch(is_jump, (forced(after, *point) - slope) / speed, 0))
    level = (weights * levels(*first, *p)).sum()
    return result + gain * (level - disconnected_grad(level))
