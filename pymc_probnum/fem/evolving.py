"""What the finite element models that evolve in time share, whatever their equation."""

from abc import abstractmethod
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Constant
from pytensor.tensor import TensorVariable

from pymc_probnum.coercion import as_array
from pymc_probnum.forward import Evaluate, Observe
from pymc_probnum.inputs import is_symbolic
from pymc_probnum.noise import Noise
from pymc_probnum.ode.methods import FixedStep, ImplicitEuler, ImplicitMidpoint
from pymc_probnum.per_row import RowFunction
from pymc_probnum.remainder.draws import Sample

from .adaptive.jumps import Term
from .adaptive.level import Discretisation, Problem, Time
from .adaptive.switches import switches, timed_terms
from .equation import Equation, as_rows
from .extrapolation import Extrapolation
from .model import FiniteElementModel
from .theta_method import ThetaMethod
from .time_grid import TimeGrid

SCANNED_TIMES = 12  # at which a term is searched for jumps in space
REFINED_GAIN = 16  # how many times smaller the steps' error is in `refined()`


class EvolvingModel(FiniteElementModel):
    """Implicit steps on a grid, observed at `times`. A subclass gives the states on any grid.

    It calls `_read_times`, and sets `equation`, before `_discretise`.
    """

    _extrapolation: Extrapolation | None = None  # takes the place of `method` in a `finer` model

    def _read_times(self, times: Any, method: FixedStep, t0: float, randomise_mesh: bool) -> None:
        if not isinstance(method, ImplicitEuler | ImplicitMidpoint):
            raise TypeError(
                f"`method` is {method!r}, but the equation is stiff. Use ImplicitEuler or "
                "ImplicitMidpoint, with a `step` or a `grid`."
            )
        self.method, self.randomise_mesh = method, randomise_mesh
        self.t0 = _as_times(t0, "t0", -np.inf).item()
        self.times = _as_times(times, "times", self.t0)
        self.data_times = self.times

    @abstractmethod
    def _states(
        self, equation: Equation, method: ThetaMethod, grid: TimeGrid, projects: bool
    ) -> TensorVariable:
        """The field at every node of `grid`: `(node, ..., degree of freedom)`, of static shape.

        Only the rule of `method` counts, not its steps. If it `projects`, the initial field enters
        by its integrals, not by its nodal values.
        """

    @abstractmethod
    def _spreading(self, equation: Equation) -> TensorVariable:
        """The matrix of one step of length `_usual_step`, by which a local error spreads."""

    @abstractmethod
    def _terms(self) -> list[Term]:
        """The functions of `x` that may jump, with a row for each of `_scanned_times`."""

    def _timed_terms(self) -> list[Term]:
        """The functions of the time since `t0` that may jump."""
        return timed_terms(self.equation, self.t0, self._coefficients())

    def _discretise(self) -> None:
        self.grid = TimeGrid.of(self.method, self.t0, self.times.max(), int(self.basis.N))
        self._solution = self._solved()

    def _solved(self) -> TensorVariable:
        return self.equation.observed(self._fields(self.equation))

    def _fields(self, equation: Equation) -> TensorVariable:
        """The field at `times`."""
        return self._by_scheme(equation, self._extrapolation)

    def _by_scheme(self, equation: Equation, scheme: Extrapolation | None) -> TensorVariable:
        if scheme:
            return scheme.fields(partial(self._states, equation), self.grid, self.times)
        states = self._states(equation, self.method, self.grid, False)
        return self.grid.interpolated(states, self.times)

    def _split(self, parts: int) -> ThetaMethod:
        """The method, with each step divided into equal parts."""
        if self.method.step is not None:
            return replace(self.method, step=self.method.step / parts)
        whole = TimeGrid.of(self.method, self.t0, self.method.grid[-1], int(self.basis.N))
        return replace(self.method, grid=whole.split(parts).nodes)

    def _refined(self) -> Self:
        method = self._split(round(REFINED_GAIN ** (1 / self.method.order)))
        return self._with(equation=self.equation.enriched, method=method)

    def _at_level(self, level: int) -> Self:
        return self._with(equation=self.equation.at_level(level), method=self._split(2**level))

    def with_step(self, step: float) -> Self:
        return self._with(method=replace(self.method, step=step, grid=None))

    def output_times(self) -> TensorVariable:
        return pt.constant(self.times)

    def __repr__(self) -> str:
        basis = self.basis
        return f"{self._name}({basis.nelems} x {type(basis.elem).__name__}, {self.method})"

    def field(self) -> TensorVariable:
        """`u` at `basis.doflocs`, with a row for each time. It shares its solve with `solve`."""
        return self._whole_field()

    @property
    def _span(self) -> float:
        """The time from the start to the last data."""
        return max(self.data_times.max(initial=self.t0) - self.t0, self.grid.lengths[0])

    @property
    def _usual_step(self) -> float:
        """Half the usual time to a measurement."""
        return max(np.median(self.data_times - self.t0) / 2, self.grid.lengths[0])

    @property
    def _scanned_times(self) -> np.ndarray:
        return self.t0 + self._span * (np.arange(SCANNED_TIMES) + 0.5) / SCANNED_TIMES

    def _scheme(self, jumps: tuple[float, ...], gain: int, substeps: int) -> Extrapolation:
        return Extrapolation(self.method.order + gain, substeps, self.randomise_mesh, jumps)

    def _rows(self, equation: Equation, scheme: Extrapolation) -> TensorVariable:
        """The fields, with all axes but the last flattened."""
        return as_rows(self._by_scheme(equation, scheme))

    def _problem(self, sample: Sample) -> Problem:
        outputs = len(self.times) * self.equation.readout.shape[0]
        rows_per_time = int(np.prod(self._solution.type.shape)) // outputs
        has_data = np.repeat(np.isin(self.times, self.data_times), rows_per_time)
        steps = self.grid.steps_until(self.t0 + self._span)
        jumps, substeps = switches(self._timed_terms(), self.grid, sample)
        time = Time(has_data, steps, partial(self._scheme, jumps), substeps)
        return Problem(
            self.equation, self._rows, self._spreading, self._terms(), time, self.randomise_mesh
        )

    def _on(self, level: Discretisation) -> dict[str, Any]:
        scheme = level.problem.time.scheme(level.gain, level.substeps)
        return super()._on(level) | {"_extrapolation": scheme}

    def finer(self, evaluate: Evaluate) -> Self:
        # The sequence must converge in space too, whatever the noise models.
        model = self if self.randomise_mesh else self._with(randomise_mesh=True)
        return FiniteElementModel.finer(model, evaluate)

    def measured(self, solution: TensorVariable, observe: Observe | None) -> TensorVariable:
        if observe is None:
            return solution
        rows = pt.specify_shape(solution, (None, *self._solution.type.shape[1:]))
        return RowFunction.of(observe)(rows)

    def _predicted(self, observe: Observe | None, outputs: TensorVariable) -> TensorVariable:
        # A copy that also predicts at other times has those after the data's.
        return self.measured(outputs[: len(self.times)], observe)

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
        outputs = longer.randomised(noise, data)
        return outputs.draw_given(data, sigma, lambda x: self.measured(x[:n], observe))[rows]


def _as_times(value: Any, name: str, t0: float) -> np.ndarray:
    if is_symbolic(value):
        raise TypeError(
            f"`{name}` is a tensor, but fixed numbers are needed. To predict at other times, build "
            "a second model from the same variables."
        )
    times = np.atleast_1d(as_array(value, name))
    if times.ndim != 1 or not times.size or not np.isfinite(times).all():
        raise ValueError(f"`{name}` is {times}, but must be a vector of finite numbers.")
    if times.min() < t0:
        raise ValueError(f"`{name}` starts at {times.min()}, before t0 = {t0}. Pass an earlier t0.")
    return times
