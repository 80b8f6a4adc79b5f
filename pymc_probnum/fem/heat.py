"""Time-dependent diffusion as a forward model."""

from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import pytensor.tensor as pt
import skfem
from pytensor.graph import Constant
from pytensor.tensor import TensorVariable

from pymc_probnum.coercion import as_array
from pymc_probnum.forward import Evaluate, Observe
from pymc_probnum.inputs import is_symbolic
from pymc_probnum.noise import LocalErrorNoise, Noise
from pymc_probnum.noise.low_rank import LowRankGaussian, require_room
from pymc_probnum.noise.mesh import RandomMesh
from pymc_probnum.noise.process import DEFAULT_MEMORY
from pymc_probnum.ode.methods import FixedStep, ImplicitEuler, ImplicitMidpoint
from pymc_probnum.output_noise import is_correction, one_scale, richardson
from pymc_probnum.per_row import RowFunction
from pymc_probnum.prior_draws import Sample
from pymc_probnum.remainder import pooled, smooth_root

from .adaptive.jumps import Term
from .adaptive.level import Discretisation, Problem, Time
from .adaptive.switches import switches
from .assembly import Assembler
from .coefficient import Coefficient
from .equation import Equation
from .extrapolation import Extrapolation
from .mesh_error import mesh_error
from .model import FiniteElementModel
from .space import require_basis
from .step_noise import StepNoise
from .theta_method import Stepper, TimeGrid

STEP_REMAINDER = 0.1  # what the estimate of the steps' error misses, as a share of it
SCANNED_TIMES = 12  # at which a source is searched for jumps in space
REFINED_GAIN = 16  # how many times smaller that error is in `refined()`


class Heat(FiniteElementModel):
    """`m du/dt - div(a grad u) + c u = f`: finite elements in space, implicit steps in time.

    The solution has a row for each time and a column for each output. All steps share one
    factorisation, and so does the gradient. The source and the boundary values may be functions
    `(x, t)`, where `t` is a column of times. No term may depend on the solution.

    Args:
        basis: A continuous scalar Lagrange basis.
        initial: `u` at `t0`: a scalar, one value for each degree of freedom, or a function of
            `x`. On a Dirichlet boundary the prescribed value replaces it.
        times: When `u` is observed, in any order.
        method: `ImplicitEuler(step=h)` or `ImplicitMidpoint(step=h)`.
        t0: The initial time.
        capacity: The heat capacity or storage coefficient `m`.
        randomise_mesh: Whether `LocalErrorNoise` models the mesh's error as well as the steps'.
        **terms: `coefficient`, `source`, `points` and the other arguments of `Diffusion`.
    """

    _extrapolation: Extrapolation | None = None  # takes the place of `method` in a `finer` model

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
        if not isinstance(method, ImplicitEuler | ImplicitMidpoint) or method.step is None:
            raise TypeError(
                f"`method` is {method!r}, but the heat equation is stiff and is factorised once. "
                "Use ImplicitEuler(step=h) or ImplicitMidpoint(step=h)."
            )
        require_basis(basis)
        self.initial = Coefficient("initial", initial, basis.N, "node")
        self.capacity = Coefficient("capacity", capacity, basis.nelems, positive=True)
        self.method, self.randomise_mesh = method, randomise_mesh
        self.t0 = _as_times(t0, "t0", -np.inf).item()
        self.times = _as_times(times, "times", self.t0)
        self.data_times = self.times
        super().__init__(basis, **terms)

    def _discretise(self) -> None:
        h = self.method.step
        steps = max(int(np.ceil(np.round((self.times.max() - self.t0) / h, 9))), 1)
        self.grid = TimeGrid(self.t0, h, steps)
        self._stepper = self._stepper_for(self.equation, self.grid)
        self._solution = self.equation.observed(self._fields(self.equation))

    def _stepper_for(self, equation: Equation, grid: TimeGrid) -> Stepper:
        return Stepper(equation, self.capacity, self.initial, self.method, grid)

    def _refined(self) -> Self:
        step = self.method.step / REFINED_GAIN ** (1 / self.method.order)
        return self._with(equation=self.equation.enriched, method=replace(self.method, step=step))

    def _at_level(self, level: int) -> Self:
        method = replace(self.method, step=self.method.step / 2**level)
        return self._with(equation=self.equation.at_level(level), method=method)

    def with_step(self, step: float) -> Self:
        return self._with(method=replace(self.method, step=step))

    def output_times(self) -> TensorVariable:
        return pt.constant(self.times)

    def _matrix(self) -> TensorVariable:
        return self._stepper.left

    def _coefficients(self) -> list[Coefficient]:
        return [*super()._coefficients(), self.capacity]

    def __repr__(self) -> str:
        basis = self.basis
        return f"Heat({basis.nelems} x {type(basis.elem).__name__}, {self.method})"

    def field(self) -> TensorVariable:
        """`u` at `basis.doflocs`, with a row for each time. It shares its solve with `solve`."""
        return self._whole_field()

    def _fields(self, equation: Equation) -> TensorVariable:
        if self._extrapolation:
            return self._extrapolated(equation, self._extrapolation)
        stepper = self._stepper
        if equation is not self.equation:
            stepper = self._stepper_for(equation, self.grid)
        return self.grid.interpolated(stepper.states, self.times)

    def _extrapolated(self, equation: Equation, scheme: Extrapolation) -> TensorVariable:
        return scheme.fields(equation, self.capacity, self.initial, self.grid, self.times)

    def _scheme(self, jumps: tuple[float, ...], gain: int, substeps: int) -> Extrapolation:
        return Extrapolation(self.method.order + gain, substeps, self.randomise_mesh, jumps)

    def _spreading(self, equation: Equation) -> TensorVariable:
        """The matrix of one step that is half as long as the usual time to a measurement."""
        length = max(np.median(self.data_times - self.t0) / 2, self.grid.h)
        return Assembler(equation.space).mass(self.capacity) + length * equation.operator()

    def _problem(self, sample: Sample) -> Problem:
        equation, has_data = self.equation, np.isin(self.times, self.data_times)
        terms = *self._coefficients(), self.initial
        functions: list[Term] = [term.at for term in terms if term.function]
        if equation.source.function:
            times = self.t0 + self._span * (np.arange(SCANNED_TIMES) + 0.5) / SCANNED_TIMES
            functions.append(partial(equation.source.at, times=times))
        steps = int(np.ceil(np.round(self._span / self.grid.h, 9)))
        scheme = partial(self._scheme, switches(equation, self.grid, sample))
        time = Time(has_data, steps, scheme)
        return Problem(
            equation, self._extrapolated, self._spreading, functions, time, self.randomise_mesh
        )

    def _on(self, level: Discretisation) -> dict[str, Any]:
        scheme = level.problem.time.scheme(level.gain, level.substeps)
        return super()._on(level) | {"_extrapolation": scheme}

    def finer(self, evaluate: Evaluate) -> Self:
        # The sequence must converge in space too, whatever the noise models.
        model = self if self.randomise_mesh else self._with(randomise_mesh=True)
        return FiniteElementModel.finer(model, evaluate)

    def _outputs(self, states: TensorVariable, grid: TimeGrid | None = None) -> TensorVariable:
        return self.equation.observed((grid or self.grid).interpolated(states, self.times))

    def measured(self, solution: TensorVariable, observe: Observe | None) -> TensorVariable:
        if observe is None:
            return solution
        rows = pt.specify_shape(solution, (None, *self._solution.type.shape[1:]))
        return RowFunction.of(observe)(rows)

    def fitted_to(self, data: TensorVariable) -> Self:
        if not isinstance(data, Constant):
            return self
        has_data = ~np.isnan(data.data.reshape(len(self.times), -1)).all(axis=1)
        if not has_data.any() or np.array_equal(self.times[has_data], self.data_times):
            return self
        fitted = self._copy()
        fitted.data_times = self.times[has_data]
        return fitted

    def conditioned(
        self,
        noise: Noise,
        data: TensorVariable,
        sigma: TensorVariable,
        observe: Observe | None,
        times: Any = None,
    ) -> TensorVariable:
        if times is None:
            return super().conditioned(noise, data, sigma, observe)
        n, times = len(self.times), _as_times(times, "times", self.t0)
        longer = self._with(times=np.r_[self.times, np.setdiff1d(times, self.times)])
        rows = np.argmax(times[:, None] == longer.times, axis=1)
        outputs = longer.randomised(noise)
        return outputs.draw_given(data, sigma, lambda x: self.measured(x[:n], observe))[rows]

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
        require_room(min(n, size) * max(n, self.grid.steps * self.basis.N))
        shift = LowRankGaussian.affine(lambda z: self._outputs(steps.linearised_response(z)), n)
        if rest := self._rest(noise):
            loadings = pt.concatenate([shift.loadings, rest.loadings])
            return LowRankGaussian(shift.mean + rest.mean, loadings, rest.spread)
        return replace(shift, mean=shift.mean + self._solution)

    @property
    def _span(self) -> float:
        return max(self.data_times.max(initial=self.t0) - self.t0, self.grid.h)

    def _outputs_per_window(self) -> np.ndarray:
        """How many measurements are so close to each time that they share its remainder."""
        reach, times = DEFAULT_MEMORY * self._span / 2 * (1 - 1e-9), np.sort(self.data_times)
        first, last = np.searchsorted(times, [self.times - reach, self.times + reach])
        return np.maximum(last - first, 1)[:, None]

    def _step_errors(self) -> tuple[TensorVariable, TensorVariable]:
        """The steps' error at the nodes and in the outputs, from a run with half the step."""

        def estimate() -> tuple[TensorVariable, TensorVariable]:
            finer, order = self.grid.split(2), self.method.order
            states = self._stepper_for(self.equation, finer).states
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
        variance = STEP_REMAINDER**2 * pooled(error, axis=1) * self.equation.computed
        variance += between_nodes**2
        if self.randomise_mesh:
            outputs = mesh_error(self.equation, self._fields, noise)
        else:
            outputs = LowRankGaussian.independent(self._solution, pt.zeros_like(self._solution))
        spread = smooth_root(outputs.spread**2 + one_scale(noise) ** 2 * variance)
        return replace(outputs, spread=spread * np.sqrt(self._outputs_per_window()))


def _as_times(value: Any, name: str, t0: float) -> np.ndarray:
    if is_symbolic(value):
        raise TypeError(
            f"`{name}` is a tensor, but fixed numbers are needed. To predict at other times, build "
            "a second Heat from the same variables."
        )
    times = np.atleast_1d(as_array(value, name))
    if times.ndim != 1 or not times.size or not np.isfinite(times).all():
        raise ValueError(f"`{name}` is {times}, but must be a vector of finite numbers.")
    if times.min() < t0:
        raise ValueError(f"`{name}` starts at {times.min()}, before t0 = {t0}. Pass an earlier t0.")
    return times
