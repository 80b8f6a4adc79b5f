"""Time-dependent diffusion as a forward model."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
import pytensor
import pytensor.tensor as pt
import skfem
from pytensor.graph import Constant, vectorize_graph
from pytensor.tensor import TensorVariable

from pymc_probnum.forward import Observe
from pymc_probnum.inputs import as_array, as_tensor, is_symbolic
from pymc_probnum.noise import LocalErrorNoise, Noise, Step
from pymc_probnum.noise.low_rank import LowRankGaussian, require_room
from pymc_probnum.noise.mesh import RandomMesh
from pymc_probnum.noise.outputs import (
    one_scale,
    pooled,
    richardson,
    smooth_root,
)
from pymc_probnum.noise.process import DEFAULT_MEMORY, MAX_INTERVALS, Process
from pymc_probnum.ode.methods import FixedStep, ImplicitEuler, ImplicitMidpoint

from .coefficient import Coefficient
from .equation import Equation
from .mesh_error import mesh_error
from .model import FiniteElementModel
from .space import require_basis
from .theta_method import Stepper, TimeGrid

# Each knot of the noise costs a solve, so there are fewer than for an ODE.
KNOTS_PER_MEMORY = 2
STEP_REMAINDER = 0.1  # what the estimate of the steps' error misses, as a share of it
REFINED_GAIN = 16  # how many times smaller that error is in `refined()`


class Heat(FiniteElementModel):
    """`m du/dt - div(a grad u) + c u = f`: finite elements in space, implicit steps in time.

    The solution has a row for each time and a column for each output. All steps share one
    factorisation, and so does the gradient. The source and the boundary values may be functions
    `(x, t)`, where `t` is a column of times.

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
        self.grid = TimeGrid(self.t0, h, steps, self.method.order)
        self._stepper = Stepper(self.equation, self.capacity, self.initial, self.grid)
        self._solution = self._outputs(self._stepper.states)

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

    def __repr__(self) -> str:
        basis = self.basis
        return f"Heat({basis.nelems} x {type(basis.elem).__name__}, {self.method})"

    def field(self) -> TensorVariable:
        """`u` at `basis.doflocs`, with a row for each time. It shares its solve with `solve`."""
        return self._fields(self.equation)

    def _fields(self, equation: Equation) -> TensorVariable:
        stepper = self._stepper
        if equation is not self.equation:
            stepper = Stepper(equation, self.capacity, self.initial, self.grid)
        return self.grid.interpolated(stepper.states, self.times)

    def _outputs(self, states: TensorVariable, grid: TimeGrid | None = None) -> TensorVariable:
        return self.equation.observed((grid or self.grid).interpolated(states, self.times))

    def measured(self, solution: TensorVariable, observe: Observe | None) -> TensorVariable:
        if observe is None:
            return solution
        row = pt.tensor(dtype="float64", shape=self._solution.type.shape[1:])
        return vectorize_graph(pt.as_tensor(observe(row)), {row: solution})

    def fitted_to(self, data: TensorVariable) -> Self:
        if not isinstance(data, Constant):
            return self
        has_data = ~np.isnan(data.data.reshape(len(self.times), -1)).all(axis=1)
        if np.array_equal(self.times[has_data], self.data_times):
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
        rest = self._rest(noise)
        return (int(np.prod(self._knots_shape(noise))) + (rest.rank + rest.size if rest else 0),)

    def perturbed(self, noise: Noise, normals: TensorVariable) -> TensorVariable:
        rest, n = self._rest(noise), int(np.prod(self._knots_shape(noise)))
        return self._shift(noise, normals[:n]) + (rest.at(normals[n:]) if rest else self._solution)

    def _randomise(self, noise: Noise) -> LowRankGaussian:
        n, shape = int(np.prod(self._knots_shape(noise))), self._solution.type.shape
        size = int(np.prod(shape))
        require_room(min(n, size) * max(n, self.grid.steps * self.basis.N))
        normals = pt.tensor(dtype="float64", shape=(n,))
        shift = self._shift(noise, normals)
        # The shift is affine in the normals. Its matrix is found by columns or by rows, whichever
        # are fewer.
        if n <= size:
            shifts = vectorize_graph(shift, {normals: pt.constant(np.eye(n + 1, n))})
            mean, loadings = shifts[-1], shifts[:-1] - shifts[-1]
        else:
            seed = shift.type()
            row = pytensor.grad(None, normals, known_grads={shift: seed})
            seeds = pt.constant(np.eye(size).reshape(size, *shape))
            mean, rows = vectorize_graph(
                [shift, row], {normals: pt.zeros(n, "float64"), seed: seeds}
            )
            loadings = rows.T.reshape((n, *shape))
        loadings = pt.specify_shape(loadings, (n, *shape))
        if rest := self._rest(noise):
            return LowRankGaussian(
                mean + rest.mean, pt.join(0, loadings, rest.loadings), rest.spread
            )
        return LowRankGaussian(mean + self._solution, loadings, pt.zeros_like(self._solution))

    @property
    def _span(self) -> float:
        return max(self.data_times.max(initial=self.t0) - self.t0, self.grid.h)

    def _outputs_per_window(self) -> np.ndarray:
        """How many measurements are so close to each time that they share its remainder."""
        reach, times = DEFAULT_MEMORY * self._span / 2 * (1 - 1e-9), np.sort(self.data_times)
        first, last = np.searchsorted(times, [self.times - reach, self.times + reach])
        return np.maximum(last - first, 1)[:, None]

    def _process(self, noise: Noise) -> tuple[Process, float, TensorVariable]:
        """The noise's process, the time that its knots cover, and its correlation time."""
        if isinstance(noise, RandomMesh) or type(noise).length is not Noise.length:
            raise self.unsupported(noise, "LocalErrorNoise or AdditiveNoise")
        duration, span = self.grid.steps * self.grid.h, self._span
        if noise.independent:
            return Process(self.grid.steps, True, False), duration, pt.constant(0.0)
        given = noise.correlation_time
        memory = DEFAULT_MEMORY * span if given is None or is_symbolic(given) else float(given)
        spacing = max(min(memory, DEFAULT_MEMORY * span) / KNOTS_PER_MEMORY, self.grid.h)
        intervals = int(np.ceil(duration / spacing - 1e-9))
        if intervals > MAX_INTERVALS:
            raise ValueError(
                f"The noise needs {intervals:,} knots, but the limit is {MAX_INTERVALS:,}. Pass a "
                "longer `correlation_time`, or 0 for independent noise."
            )
        memory = as_tensor(memory if given is None else given, "correlation_time")
        return Process(intervals, False, False), intervals * spacing, memory

    def _knots_shape(self, noise: Noise) -> tuple[int, int]:
        return self._process(noise)[0].n_knots, noise.size(int(self.basis.N))

    def _step_errors(self) -> tuple[TensorVariable, TensorVariable]:
        """The steps' error at the nodes and in the outputs, from a run with half the step."""
        if "errors" not in self._built:
            finer, order = self.grid.halved(), self.grid.order
            states = Stepper(self.equation, self.capacity, self.initial, finer).states
            self._built["errors"] = (
                richardson(self._stepper.states, states[::2], order),
                richardson(self._solution, self._outputs(states, finer), order),
            )
        return self._built["errors"]

    def _shift(self, noise: Noise, normals: TensorVariable) -> TensorVariable:
        """How the outputs change when the noise is added after every step."""
        (process, extent, memory), grid = self._process(noise), self.grid
        knots = process.at_knots(normals.reshape(self._knots_shape(noise)), memory / extent)
        cells = np.arange(grid.steps, dtype=float)
        knot, left, right = process.locate(
            pt.constant(cells), pt.constant((cells + 0.5) * grid.h / extent)
        )
        knot = knot.astype("int64")
        zetas = left[:, None] * knots[knot] + right[:, None] * knots[knot + 1]

        t, h = pt.dscalar(), pt.constant(grid.h, dtype="float64")
        state, error = (pt.tensor(dtype="float64", shape=(int(self.basis.N),)) for _ in range(2))
        zeta = pt.tensor(dtype="float64", shape=self._knots_shape(noise)[1:])
        along_the_path = {
            t: pt.constant(grid.nodes[:-1]),
            state: self._stepper.states[:-1],
            error: self._stepper.local_errors(self._step_errors()[0]),
            zeta: zetas,
        }
        kick = noise.increment(Step(t, h, h, state, error, grid.order), zeta)
        kicks = pt.broadcast_to(vectorize_graph(kick, along_the_path), (grid.steps, self.basis.N))
        return self._outputs(self._stepper.response(kicks))

    def _rest(self, noise: Noise) -> LowRankGaussian | None:
        """The outputs, with those parts of `LocalErrorNoise` that are not added step by step."""
        if not isinstance(noise, LocalErrorNoise):
            return None
        if ("rest", noise) not in self._built:
            at_nodes, error = self._step_errors()
            between_nodes = error - self._outputs(at_nodes)
            variance = STEP_REMAINDER**2 * pooled(error, axis=1) * self.equation.computed
            variance += between_nodes**2
            rest = LowRankGaussian.independent(self._solution, pt.zeros_like(self._solution))
            if self.randomise_mesh:
                rest = mesh_error(self.equation, self._fields, noise)
            spread = smooth_root(rest.spread**2 + one_scale(noise) ** 2 * variance)
            self._built["rest", noise] = replace(
                rest, spread=spread * np.sqrt(self._outputs_per_window())
            )
        return self._built["rest", noise]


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
