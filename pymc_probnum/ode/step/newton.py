"""The equation of an implicit stage, solved by Newton's method."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pytensor.graph import Apply, Variable

from pymc_probnum.compiler import arrays, flow, ir
from pymc_probnum.compiler.arrays import Array, elementwise
from pymc_probnum.compiler.functions import Function, like, shaped
from pymc_probnum.compiler.lowering import GeneratedOp
from pymc_probnum.compiler.scalars import absolute, is_finite
from pymc_probnum.linalg import dense_lu

from .resolvent import Resolvent

_NEWTON_ITERATIONS = 50
_NEWTON_TOLERANCE = 1e-7  # on the last correction, which leaves an error of about its square


class ImplicitStage(GeneratedOp):
    """The solution of `z = base + weight * function(t, z)`, or NaN if Newton's method fails.

    It is differentiated by the implicit function theorem, not through the iterations.
    """

    __props__ = ("function",)

    def __init__(self, function: Function) -> None:
        self.function = function

    def make_node(self, t: Any, base: Any, weight: Any, *parameters: Variable) -> Apply:
        state = like(self.function.inputs[1])
        inputs = [shaped(t, ()), shaped(base, state.type.shape), shaped(weight, ()), *parameters]
        return Apply(self, inputs, [state])

    def pullback(self, inputs: list, outputs: list, cotangents: list) -> list[Variable]:
        (t, _, weight, *parameters), (z,) = inputs, outputs
        point = (t, z, *parameters)
        adjoint = Resolvent(self.function, point, weight).transposed(cotangents[0])
        t_bar, _, *parameters_bar = self.function.adjoint(*point, weight * adjoint)
        return [t_bar, adjoint, (adjoint * self.function(*point)).sum(), *parameters_bar]

    def lower(self, arguments: Sequence[Array], used: Sequence[bool]) -> list[Array]:
        t, base, weight, *parameters = map(arrays.snapshot, arguments)
        (n,) = base.shape
        z, previous = arrays.copied(base), arrays.copied(np.zeros(n))
        converged = flow.Variable(False, wide=z.lanes is not None)
        iterations = flow.Variable(0)
        with flow.loop() as leave_if:
            point = (t, arrays.snapshot(z), *parameters)
            slope, jacobian = (
                self.function.evaluate(*point),
                self.function.jacobian(1).evaluate(*point),
            )
            matrix = elementwise(lambda i, w, j: i - w * j, np.eye(n), weight, jacobian)
            residual = elementwise(lambda b, x, w, f: b - x + w * f, base, z, weight, slope)
            change = arrays.snapshot(dense_lu.solve(*dense_lu.factor(matrix), residual))

            # An entry near zero inherits rounding from the rest; allow for more if we stall.
            size = arrays.total(elementwise(absolute, point[1]))
            floor = size * ir.select(iterations.value < 8, 1e-14 / n, 1e-9 / n) + 1e-300
            excess = elementwise(
                lambda dx, x: ir.negate(absolute(dx) <= _NEWTON_TOLERANCE * absolute(x) + floor),
                change,
                point[1],
            )
            converged.value = ir.compare("eq", arrays.total(excess), 0.0)

            # If the last correction left the function's domain, take half of it back.
            total = arrays.total(change)
            lost = ir.compare("ne", total, total)
            move = elementwise(lambda dx, last: ir.select(lost, -last / 2, dx), change, previous)
            arrays.assign(z, move, accumulate=True)
            kept = elementwise(lambda dx, last: ir.select(lost, last / 2, dx), change, previous)
            arrays.assign(previous, kept)
            iterations.value += 1
            is_open = ir.in_any_lane(~converged.value & is_finite(arrays.total(base)))
            leave_if(~is_open | (iterations.value >= _NEWTON_ITERATIONS))
        solved = converged.value
        return [elementwise(lambda x: ir.select(solved, x, np.nan), z)]
