"""The equation of an implicit stage, solved by Newton's method."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pytensor.graph import Apply, Variable

from pymc_probnum.compiler import arrays, flow, ir
from pymc_probnum.compiler.arrays import Array, elementwise
from pymc_probnum.compiler.functions import Function, like, shaped
from pymc_probnum.compiler.lowering import GeneratedOp
from pymc_probnum.compiler.scalars import absolute, is_finite, smaller

from .resolvent import Resolvent, linear_system

_NEWTON_ITERATIONS = 50
_NEWTON_TOLERANCE = 1e-7  # on the last correction, which leaves an error of about its square
# A constraint may start from a poor guess, and an iteration takes only 1 off an exponent.
_CONSTRAINT_ITERATIONS = 1000
_STRICT_ITERATIONS = 30  # until then, a small state is not measured against the large ones
# After that many, a constraint's misfit may grow by `_DETOUR` in a step, to round a valley's bend.
_MONOTONE_ITERATIONS, _DETOUR = 100, 1e3


class ImplicitStage(GeneratedOp):
    """The solution of `M (z - base) = weight * function(t, z)`, or NaN if Newton's method fails.

    `M` is the identity unless `mass` gives its product with a state. The solution is
    differentiated by the implicit function theorem, not through the iterations.
    """

    __props__ = ("function", "mass")

    def __init__(self, function: Function, mass: Function | None = None) -> None:
        self.function, self.mass = function, mass

    def make_node(self, t: Any, base: Any, weight: Any, *parameters: Variable) -> Apply:
        state = like(self.function.inputs[1])
        inputs = [shaped(t, ()), shaped(base, state.type.shape), shaped(weight, ()), *parameters]
        return Apply(self, inputs, [state])

    def pullback(self, inputs: list, outputs: list, cotangents: list) -> list[Variable]:
        (t, base, weight, *parameters), (z,) = inputs, outputs
        point = (t, z, *parameters)
        adjoint = Resolvent(self.function, point, weight, self.mass).transposed(cotangents[0])
        t_bar, _, *parameters_bar = self.function.adjoint(*point, weight * adjoint)
        base_bar = adjoint
        if self.mass is not None:
            _, base_bar, *of_mass = self.mass.adjoint(t, base - z, *parameters, adjoint)
            parameters_bar = [a + b for a, b in zip(parameters_bar, of_mass, strict=True)]
        return [t_bar, base_bar, (adjoint * self.function(*point)).sum(), *parameters_bar]

    def lower(self, arguments: Sequence[Array], used: Sequence[bool]) -> list[Array]:
        t, base, weight, *parameters = map(arrays.snapshot, arguments)
        (n,), system = base.shape, linear_system(self.function, self.mass)
        z, previous = arrays.copied(base), arrays.copied(np.zeros(n))
        converged = flow.Variable(False, wide=z.lanes is not None)
        iterations, last_misfit = flow.Variable(0), flow.Variable(np.inf)
        with flow.loop() as leave_if:
            point = (t, arrays.snapshot(z), *parameters)
            slope, jacobian = self.function.evaluate(*point), system.jacobian.evaluate(*point)
            inertia, lag = system.identity, elementwise(lambda b, x: b - x, base, z)
            if self.mass is not None and system.inertia is not None:
                inertia = system.inertia.evaluate(*point)
                lag = self.mass.evaluate(t, lag, *parameters)
            matrix = elementwise(lambda i, w, j: i - w * j, inertia, weight, jacobian)
            residual = elementwise(lambda x, w, f: x + w * f, lag, weight, slope)
            factors = system.factor.lower([matrix], [True, True])
            change = arrays.snapshot(system.solve().lower([*factors, residual], [True])[0])

            # An entry near zero inherits rounding from the rest; allow for more if we stall.
            size = _norm(point[1])
            if self.mass is not None:  # an iterate that has run wild excuses nothing
                size = ir.select(_norm(base) > 0, smaller(size, 1e3 * _norm(base)), size)
            floor = size * ir.select(iterations.value < 8, 1e-14 / n, 1e-9 / n)
            converged.value = is_close = _is_within(change, point[1], _NEWTON_TOLERANCE, floor)

            # If the last correction left the function's domain, take half of it back.
            total = arrays.total(change)
            lost = ir.compare("ne", total, total)
            if self.mass is not None:
                # Likewise if it overshot: a constraint's solution may be far from the guess.
                growth = ir.select(iterations.value < _MONOTONE_ITERATIONS, 1.0, _DETOUR)
                lost |= ~is_close & ~((misfit := _norm(residual)) <= growth * last_misfit.value)
                last_misfit.value = ir.select(lost, last_misfit.value, misfit)
                is_exact = _is_within(change, point[1], _NEWTON_TOLERANCE)
                converged.value = is_exact | (is_close & (iterations.value >= _STRICT_ITERATIONS))
            move = elementwise(lambda dx, last: ir.select(lost, -last / 2, dx), change, previous)
            arrays.assign(z, move, accumulate=True)
            kept = elementwise(lambda dx, last: ir.select(lost, last / 2, dx), change, previous)
            arrays.assign(previous, kept)
            iterations.value += 1
            is_open, most = ~converged.value & is_finite(arrays.total(base)), _NEWTON_ITERATIONS
            if self.mass is not None:
                is_open, most = is_open & ~_is_within(previous, z, 1e-17), _CONSTRAINT_ITERATIONS
            leave_if(~ir.in_any_lane(is_open) | (iterations.value >= most))
        solved = converged.value
        return [elementwise(lambda x: ir.select(solved, x, np.nan), z)]


def _norm(x: Array) -> Any:
    return arrays.total(elementwise(absolute, x))


def _is_within(change: Array, z: Array, share: float, floor: Any = 0.0) -> Any:
    floor = floor + 1e-300
    excess = elementwise(
        lambda dx, x: ir.negate(absolute(dx) <= share * absolute(x) + floor), change, z
    )
    return ir.compare("eq", arrays.total(excess), 0.0)
