"""Time-dependent diffusion as a forward model."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pytensor.tensor as pt
import skfem
from pytensor.tensor import TensorVariable

from pymc_probnum.noise import LocalErrorNoise, Noise
from pymc_probnum.noise.low_rank import LowRankGaussian, require_room
from pymc_probnum.noise.mesh import RandomMesh
from pymc_probnum.noise.process import DEFAULT_MEMORY
from pymc_probnum.ode.methods import FixedStep
from pymc_probnum.output_noise import is_correction, one_scale, richardson
from pymc_probnum.remainder.sizes import pooled, smooth_root

from .adaptive.jumps import Term
from .arguments import FORCING, as_experiments
from .assembly import Assembler
from .coefficient import Coefficient, functions
from .domain_terms import over_domain
from .equation import Equation
from .evolving import EvolvingModel
from .mesh_error import mesh_error
from .space import require_basis
from .step_noise import StepNoise
from .theta_method import Stepper, ThetaMethod
from .time_grid import TimeGrid

STEP_REMAINDER = 0.1  # what the estimate of the steps' error misses, as a share of it


class Heat(EvolvingModel):
    """`m du/dt - div(a grad u) + c u = f`: finite elements in space, implicit steps in time.

    The solution has a row for each time and a column for each output; with `experiments` it is
    `(time, experiment, output)`. Any term but `initial` may be a function `(x, t)`, where `t` is a
    column of times. No term may depend on the solution. Equal steps share one factorisation, unless
    a coefficient changes in time.

    Args:
        basis: A continuous scalar Lagrange basis.
        initial: `u` at `t0`: a scalar, one value for each degree of freedom, or a function of
            `x`. On a Dirichlet boundary the prescribed value replaces it.
        times: When `u` is observed, in any order.
        method: `ImplicitEuler` or `ImplicitMidpoint`, with a `step` or a `grid` of nodes.
        t0: The initial time.
        capacity: The heat capacity or storage coefficient `m`.
        randomise_mesh: Whether `LocalErrorNoise` models the mesh's error as well as the steps'.
        **terms: `coefficient`, `source`, `points` and the other arguments of `Diffusion`. An
            experiment may also have its own `initial`.
    """

    def __init__(
        self,
        basis: skfem.CellBasis,
        *,
        initial: Any,
        times: Any,
        method: FixedStep,
        t0: float = 0.0,
        capacity: Any = 1.0,
        randomise_mesh: bool = True,
        **terms: Any,
    ) -> None:
        self._read_times(times, method, t0, randomise_mesh)
        require_basis(basis)
        self.initials = [Coefficient("initial", initial, basis.N, "node")]
        if terms.get("experiments") is not None:
            given = [*map(dict, as_experiments(terms["experiments"], (*FORCING, "initial")))]
            self.initials = [
                Coefficient("initial", own.pop("initial"), basis.N, "node")
                if "initial" in own
                else self.initials[0]
                for own in given
            ]
            terms["experiments"] = given
        self.capacity = over_domain("capacity", capacity, basis, positive=True)
        super().__init__(basis, **terms)

    def _solved(self) -> TensorVariable:
        self._stepper = Stepper(self.equation, self.capacity, self.initials, self.method, self.grid)
        return super()._solved()

    def _states(
        self, equation: Equation, method: ThetaMethod, grid: TimeGrid, projects: bool
    ) -> TensorVariable:
        if equation is self.equation and grid is self.grid:
            return self._stepper.states
        return Stepper(equation, self.capacity, self.initials, method, grid, projects).states

    def _trial_solve(self) -> TensorVariable:
        loads = pt.constant(np.ones((self.grid.steps, 1, self.basis.N)))
        return self._stepper.left.solve(self.equation.system, loads)

    def _coefficients(self) -> list[Coefficient]:
        return [*super()._coefficients(), self.capacity]

    def _term_times(self) -> np.ndarray:
        return self.grid.stages(self.method.theta)

    def _spreading(self, equation: Equation) -> TensorVariable:
        times = self._scanned_times
        mass = Assembler(equation.space).mass(self.capacity, times)
        return pt.atleast_2d(mass + self._usual_step * equation.operator(times=times)).mean(axis=0)

    def _terms(self) -> list[Term]:
        terms = functions(*self._coefficients(), *(x.source for x in self.equation.each))
        in_time: list[Term] = [partial(term.at, times=self._scanned_times) for term in terms]
        return in_time + [term.at for term in functions(*self.initials)]

    def _outputs(self, states: TensorVariable, grid: TimeGrid | None = None) -> TensorVariable:
        return self.equation.observed((grid or self.grid).interpolated(states, self.times))

    def _adds_at_steps(self, noise: Noise) -> bool:
        return not is_correction(noise)

    def noise_shape(self, noise: Noise) -> tuple[int, ...]:
        if is_correction(noise):
            return super().noise_shape(noise)
        n, rest = self._step_noise(noise).n_normals, self._rest(noise)
        return (n + rest.rank + rest.size if rest else n,)

    def perturbed(self, noise: Noise, normals: TensorVariable) -> TensorVariable:
        if is_correction(noise):
            return super().perturbed(noise, normals)
        steps, rest = self._step_noise(noise), self._rest(noise)
        shift = self._outputs(steps.response(normals[: steps.n_normals]))
        return shift + (rest.at(normals[steps.n_normals :]) if rest else self._solution)

    def _randomise(self, noise: Noise) -> LowRankGaussian:
        steps = self._step_noise(noise)
        n, size = steps.n_normals, int(np.prod(self._solution.type.shape))
        require_room(min(n, size) * max(n, self.grid.steps * self._stepper.size))
        shift = LowRankGaussian.affine(lambda z: self._outputs(steps.linearised_response(z)), n)
        if rest := self._rest(noise):
            loadings = pt.concatenate([shift.loadings, rest.loadings])
            return LowRankGaussian(shift.mean + rest.mean, loadings, rest.spread)
        return replace(shift, mean=shift.mean + self._solution)

    def _outputs_per_window(self) -> np.ndarray:
        """How many measurements are so close to each time that they share its remainder."""
        reach, times = DEFAULT_MEMORY * self._span / 2 * (1 - 1e-9), np.sort(self.data_times)
        first, last = np.searchsorted(times, [self.times - reach, self.times + reach])
        return np.maximum(last - first, 1).reshape(-1, *[1] * (self._solution.ndim - 1))

    def _step_errors(self) -> tuple[TensorVariable, TensorVariable]:
        """The steps' error at the nodes and in the outputs, from a run with half the step."""

        def estimate() -> tuple[TensorVariable, TensorVariable]:
            finer, order = self.grid.split(2), self.method.order
            states = self._states(self.equation, self.method, finer, False)
            return (
                richardson(self._stepper.states, states[::2], order),
                richardson(self._solution, self._outputs(states, finer), order),
            )

        return self._once("step errors", estimate)

    def _step_noise(self, noise: Noise) -> StepNoise:
        if isinstance(noise, RandomMesh) or type(noise).length is not Noise.length:
            raise self.unsupported(noise, "LocalErrorNoise or AdditiveNoise")
        return self._once(
            ("step noise", noise),
            lambda: StepNoise(noise, self._stepper, self._step_errors()[0], self._span),
        )

    def _rest(self, noise: Noise) -> LowRankGaussian | None:
        """The outputs, with those parts of the noise that are not added step by step."""
        if not isinstance(noise, LocalErrorNoise):
            return None
        return self._once(("rest", noise), lambda: self._mesh_error_and_remainder(noise))

    def _mesh_error_and_remainder(self, noise: LocalErrorNoise) -> LowRankGaussian:
        at_nodes, error = self._step_errors()
        between_nodes = error - self._outputs(at_nodes)
        variance = STEP_REMAINDER**2 * pooled(error, error.ndim - 1) * self.equation.computed
        variance += between_nodes**2
        if self.randomise_mesh:
            outputs = mesh_error(self.equation, self._fields, noise)
        else:
            outputs = LowRankGaussian.independent(self._solution, pt.zeros_like(self._solution))
        spread = smooth_root(outputs.spread**2 + one_scale(noise) ** 2 * variance)
        return replace(outputs, spread=spread * np.sqrt(self._outputs_per_window()))
