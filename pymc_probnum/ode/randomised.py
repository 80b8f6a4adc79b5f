"""An initial value problem with solver noise: sampled, integrated out, or conditioned on data."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.tensor import TensorVariable

from pymc_probnum.compiler.capture import Captured
from pymc_probnum.forward import Observe, SigmaFunction
from pymc_probnum.inputs import as_tensor, current_value, frozen, random_variables, with_whole_data
from pymc_probnum.noise import Noise
from pymc_probnum.noise.process import DEFAULT_MEMORY, Process
from pymc_probnum.ode.methods.controls import FixedGrid
from pymc_probnum.ode.methods.named import Adaptive, FixedStep
from pymc_probnum.per_row import RowFunction

from .checks import checked
from .definition import Definition, Inputs
from .program import NoiseGraph, ObserveGraph
from .schedule import NO_SUBJECT, Schedule
from .secants import MAX_RANK, Secants
from .status import STATUS, STEPS
from .steady import SteadyRows
from .tracing import in_float64, trace_noise, trace_observe

MAX_FILTER_STATES = 200  # past these, secants are quicker
_LONGEST_MEMORY = 1e100  # in spans; it stays finite where all data lie at t0
_FEWEST_CELLS = 16  # in a span
_MOST_SPANS = 64  # outputs that lie further on make the cells wider
_ROUNDING = 1e-9  # of a span
_PAST_THE_NOISE = (
    "A time lies past the last one for which this stochastic equation has noise variables. Build "
    "the model with the forecast's times, or use pmp.sample_solution. If the times are random "
    "variables, let them start at more than half of their largest value."
)


@dataclass(frozen=True)
class Randomised:
    """`span` runs from each subject's start to its last data, and sets the noise's time scale.

    A density follows the span as the data change. Sampled noise keeps the span that it was built
    with, so that a fit's noise variables mean the same in a forecast.
    """

    problem: Definition
    noise: Noise
    span: TensorVariable

    def __post_init__(self) -> None:
        if (equation := self.problem.equation).has_mass:
            other = "" if equation.constraints else ", or pass a fixed-step method"
            raise ValueError(
                f"This ODE's `mass` is {'singular' if equation.constraints else 'large'}, so it "
                f"takes no solver noise. Use solve() with pmp.sample{other}."
            )
        if self.noise.is_diffusion and not isinstance(method := self.problem.method, FixedStep):
            suggestion = "ImplicitEuler" if method.formula.is_implicit else "Euler"
            raise ValueError(
                f"This noise makes the equation stochastic, and {method} cannot tell how short the "
                f"steps of that must be. Pass method=pmp.{suggestion}(step=...)."
            )
        if self.noise.is_diffusion and self.noise.correlation_time is None:
            raise ValueError(
                "This noise makes the equation stochastic, so its `correlation_time` cannot be "
                "None, which follows the span of the data. Pass a time."
            )

    @cached_property
    def _traced(self) -> Captured:
        return trace_noise(self.noise, self.problem.method.order, self.problem.n_states)

    @cached_property
    def _solved(self) -> Definition:
        """The problem, as it is solved under this noise."""
        method = self.problem.method
        if isinstance(method, Adaptive) and self.noise.splitting is not None:
            return replace(self.problem, method=method.split())
        return self.problem

    @cached_property
    def _cells_per_span(self) -> int:
        """For an adaptive method, whose steps move with the parameters and cannot hold the noise.

        Noise that is sized by the grid gets cells as long as today's steps are on average.
        """
        if not NoiseGraph(self._traced.graph, None, None).reads_cell:
            return _FEWEST_CELLS
        report = current_value(self.problem.integrate()[1])
        if report is None or report[..., STATUS].any():
            raise ValueError(
                f"{type(self.noise).__name__} is sized by the steps that {self.problem.method} "
                "takes where sampling starts, but the solve fails there or lacks an input. See "
                "diagnose(), or pass a fixed-step method."
            )
        return max(int(report[..., STEPS].max()), _FEWEST_CELLS)

    def _n_cells(self, rows: Schedule) -> int | None:
        """How many cells `rows` touch today, if that is known."""
        if rows.today is None:
            return None
        if isinstance(self.problem.method, FixedStep):
            return self.problem.method.control.n_cells(*rows.today)
        cells = current_value(rows.whole_span / self._as_built._cell(rows))
        return None if cells is None else max(math.ceil(cells.max() - 1e-9), 1)

    def _cell(self, rows: Schedule) -> TensorVariable:
        """The cells' width under an adaptive method."""
        span = pt.maximum(self.span, rows.span(pt.constant(True)) / _MOST_SPANS)
        return disconnected_grad(span) / self._cells_per_span

    @property
    def _memory(self) -> TensorVariable:
        """The correlation time, as a share of the span."""
        if self.noise.correlation_time is None:
            return pt.constant(DEFAULT_MEMORY, dtype="float64")
        time = as_tensor(self.noise.correlation_time, "correlation_time")
        if time.ndim:
            raise ValueError("`correlation_time` must be one number.")
        return pt.minimum(time / self.span, _LONGEST_MEMORY)

    @cached_property
    def _as_built(self) -> Self:
        return replace(self, span=frozen(self.span))

    def _sampling(self, rows: Schedule) -> Self:
        """With the span that sampled noise keeps. A stochastic equation's holds all `rows`."""
        if not self.noise.is_diffusion:
            return self._as_built
        return replace(self, span=frozen(_room(rows) * rows.whole_span.max()))

    def process(self, rows: Schedule | None = None, forecasts: bool = False) -> Process:
        """For `rows` that include the problem's own, and by default are those."""
        own = self.problem.schedule
        built = self._sampling(rows := rows or own)
        # Rows can lie past the span if times may change, or if the last rows have no data. The
        # knots there are too far apart for noise that is part of the equation.
        is_within = not forecasts and own.is_fixed and built.span.equals(own.whole_span)
        extended = not (is_within or self.noise.is_diffusion)
        if not self.noise.independent:
            memory = current_value(built._memory)
            return Process.correlated(DEFAULT_MEMORY if memory is None else memory.min(), extended)
        if (n_cells := self._n_cells(rows) or self._n_cells(own)) is None:
            raise ValueError("Independent noise needs `times` with a value: an array or pm.Data.")
        return Process(n_cells * (_room(rows) if self.noise.is_diffusion else 1), True, extended)

    def _reaches(self, process: Process, rows: Schedule) -> TensorVariable:
        """Whether no row lies past the last knot of a process that is not extended."""
        starts, reach = rows.by_row(rows.t0), rows.by_row(self.span)
        grid = self.problem.method.control
        if process.independent and isinstance(grid, FixedGrid):
            reach = grid.reach(process.intervals, starts)
        is_past = rows.times - starts > reach * (1 + _ROUNDING)
        return ~(is_past & pt.neq(rows.subjects, NO_SUBJECT)).any()

    def shape(self, process: Process) -> tuple[int, ...]:
        """That of the standard normal variables behind `process`."""
        subjects = (self.problem.n_subjects or 0,) if self.problem.is_batch else ()
        return (*subjects, process.n_knots, self.noise.size(self.problem.n_states))

    def _noise(
        self,
        process: Process | None = None,
        normals: TensorVariable | None = None,
        rows: Schedule | None = None,
    ) -> tuple[NoiseGraph, Inputs]:
        traced = self._traced
        inputs: dict[str, Any] = {"noise": traced.parameters, "span": self.span}
        if not isinstance(self.problem.method, FixedStep):
            inputs["cell"] = self._cell(rows or self.problem.schedule)
        if not self.noise.independent:
            inputs["memory"] = self._memory
        if process is not None:
            inputs["knots"] = process.at_knots(normals, inputs.get("memory"))
            if self.noise.is_diffusion:
                is_reached = self._reaches(process, rows or self.problem.schedule)
                inputs["span"] = checked(self.span, is_reached, _PAST_THE_NOISE)
        return NoiseGraph(traced.graph, self.noise.limit, process), inputs

    def perturbed(self, normals: TensorVariable) -> TensorVariable:
        graph, inputs = self._sampling(self.problem.schedule)._noise(self.process(), normals)
        return self.problem.solve(self._solved.integrate(inputs=inputs, noise=graph))[0]

    def report(self) -> TensorVariable:
        """That of the solve with the noise at zero."""
        graph, inputs = self._noise()
        return self._solved.integrate(inputs=inputs, noise=graph)[1]

    @property
    def _is_filtered(self) -> bool:
        return self.problem.n_states <= MAX_FILTER_STATES

    def _secants(self, process: Process) -> Secants:
        def solve(normals: TensorVariable, rows: Schedule) -> TensorVariable:
            graph, inputs = self._noise(process, normals, rows)
            return self._solved.integrate(rows, inputs, graph)[0]

        n_states = self.problem.n_states
        secants = Secants(self.problem, solve, (process.n_knots, self.noise.size(n_states)))
        if secants.rank > MAX_RANK:
            raise ValueError(
                f"This {type(self.noise).__name__} has {secants.rank:,} random variables, but for "
                f"more than {MAX_FILTER_STATES} states (here {n_states:,}) InflatedNormal takes at "
                f"most {MAX_RANK:,}. Use the default noise, or RandomSolution."
            )
        return secants

    @property
    def _secants_for_data(self) -> Secants:
        """Correlated noise needs no knots past the data, as the span follows those."""
        process = replace(self, span=self.problem.schedule.whole_span).process()
        return self._secants(process if process.independent else replace(process, extended=False))

    def _filter(
        self, noise: tuple[NoiseGraph, Inputs], entries: "_Readings", smooth: bool = False
    ) -> TensorVariable:
        graph, inputs = noise
        inputs = {**entries.columns, **inputs, "observe": entries.parameters}
        return self._solved.integrate(entries.rows, inputs, graph, entries.observe, smooth)[0]

    def _entries(
        self, data: TensorVariable, sigma: TensorVariable | SigmaFunction, observe: Observe | None
    ) -> "_Readings":
        function, factor = (sigma, pt.ones_like(data)) if callable(sigma) else (None, sigma)
        traced, per_row = trace_observe(observe, function, self.problem.state_shape)
        components = np.arange(traced.graph.outputs[0].type.shape[0])
        rows, columns = _by_entry(self.problem.schedule, data, factor, components, per_row)
        return _Readings(rows, columns, ObserveGraph(traced.graph), traced.parameters)

    def sigma_given(
        self, data: TensorVariable, sigma: SigmaFunction, observe: Observe | None
    ) -> TensorVariable:
        """`sigma` of each entry's prediction from the data before it."""
        if self._is_filtered:
            entries = self._entries(data, sigma, observe)
            entries = replace(entries, observe=replace(entries.observe, reads_sigma=True))
            found = self._filter(self._noise(), entries).reshape(data.shape)
        else:
            found = self._secants_for_data.sigma_given(data, sigma, observe)
        if (steady := self.problem.steady) is None:
            return found
        return steady.merged(self._steady_law(steady, data, sigma, observe)[1], found)

    @in_float64
    def _steady_law(
        self,
        steady: SteadyRows,
        data: TensorVariable,
        sigma: TensorVariable | SigmaFunction,
        observe: Observe | None,
    ) -> tuple[TensorVariable, TensorVariable]:
        """The mean and sd of the data, in the rows at infinity. Those have no solver noise."""
        states = self.problem.settle(steady)[0]
        # The other rows are NaN, which would reach the gradient through `observe`.
        states = steady.merged(states, pt.ones_like(states))
        mean = self.problem.measured(states, observe)
        sd = RowFunction.of(sigma)(mean) if callable(sigma) else sigma
        return mean.reshape(data.shape), sd

    def marginal_logp(
        self,
        data: TensorVariable,
        sigma: TensorVariable | SigmaFunction,
        observe: Observe | None,
        smooth: bool = False,
    ) -> TensorVariable:
        if self._is_filtered:
            terms = self._filter(self._noise(), self._entries(data, sigma, observe), smooth)
        else:
            terms = self._secants_for_data.log_terms(data, sigma, observe)
        terms = terms.reshape(data.shape)
        if (steady := self.problem.steady) is not None:
            mean, sd = self._steady_law(steady, data, sigma, observe)
            misfit = pt.switch(pt.isnan(data), 0.0, data - mean) / sd
            terms = steady.merged(-(misfit**2 + np.log(2 * np.pi)) / 2 - pt.log(sd), terms)
        terms = pt.switch(pt.isnan(terms), -np.inf, terms)
        return pt.switch(pt.isnan(data), 0.0, terms)

    def conditioned(
        self, data: TensorVariable, sigma: TensorVariable, observe: Observe | None, asked: Schedule
    ) -> TensorVariable:
        """Matheron's rule: draw the noise and the measurement errors from the prior, and smooth.

        Multiplying the state's density at an asked time by `exp(tilt . z)` moves its mean by
        `P tilt`. So the smoothed state is the filtered one plus `d log p(later data) / d tilt`.
        """
        own, n_states = self.problem.schedule, self.problem.n_states
        rows = own.joined(asked)
        process, built = self.process(rows, forecasts=asked is not own), self._sampling(rows)
        if not self._is_filtered:
            return built._secants(process).conditioned(data, sigma, observe, asked)
        rng = pt.random.shared_rng(seed=None)
        rng, normals = rng.normal(size=self.shape(process), dtype="float64")
        blurred = data + sigma * rng.normal(size=data.shape, dtype="float64")[1]
        tilts = pt.zeros((asked.times.shape[0], n_states), "float64").copy()
        entries = self._entries(blurred, sigma, observe).with_probes(asked, tilts)
        values = self._filter(built._noise(process, normals, rows), entries, smooth=True)
        logp, filtered = values[: data.size], values[data.size :].reshape(tilts.shape)
        total = pt.switch(pt.eq(entries.rows.subjects[: data.size], NO_SUBJECT), 0.0, logp).sum()
        return (filtered + pt.grad(total, tilts)).reshape((-1, *self.problem.state_shape))


def _room(rows: Schedule) -> int:
    """For how many of today's spans a stochastic equation gets noise. Sampling may move times."""
    return 2 if any(random_variables(with_whole_data(x)) for x in (rows.t0, rows.times)) else 1


@dataclass(frozen=True)
class _Readings:
    """What the filter reads: a row for each measured number, its inputs, and how to predict it."""

    rows: Schedule
    columns: dict[str, Any]
    observe: ObserveGraph
    parameters: list[TensorVariable]

    def with_probes(self, asked: Schedule, tilts: TensorVariable) -> Self:
        """These, and then a row for each entry of the state at each asked time."""
        graph = self.observe.graph
        (n_states,), (width,) = graph.inputs[0].type.shape, graph.outputs[0].type.shape
        # A probe reads no values of its own, but those that it is given must be valid.
        per_row = [pt.full_like(asked.times, column[0]) for column in self.columns["per_row"]]
        components = width + np.arange(n_states)
        probes, more = _by_entry(asked, tilts, pt.ones_like(tilts), components, per_row)
        pairs = zip(self.columns["per_row"], more.pop("per_row"), strict=True)
        columns = {name: pt.concatenate([self.columns[name], x]) for name, x in more.items()}
        columns["per_row"] = [*map(pt.concatenate, pairs)]
        return replace(
            self, rows=replace(self.rows.joined(probes), forecast=asked), columns=columns
        )


def _by_entry(
    rows: Schedule,
    data: TensorVariable,
    sigma: TensorVariable,
    components: np.ndarray,
    per_row: list[TensorVariable],
) -> tuple[Schedule, dict[str, Any]]:
    """One row for each entry of the data. A missing entry belongs to no subject."""
    shape = (rows.times.shape[0], len(components))
    times, subjects, *per_row = (
        pt.broadcast_to(x[:, None], shape).ravel() for x in (rows.times, rows.subjects, *per_row)
    )
    component = pt.broadcast_to(components.astype(float), shape).ravel()
    entries = replace(
        rows, times=times, subjects=pt.switch(pt.isnan(data.ravel()), NO_SUBJECT, subjects)
    )
    if rows.ranks is not None:
        entries = replace(entries, ranks=pt.broadcast_to(rows.ranks[:, None], shape).ravel())
    columns = {"data": data.ravel(), "sigma": sigma.ravel(), "component": component}
    return entries, columns | {"per_row": per_row}
