"""An initial value problem with solver noise: sampled, integrated out, or conditioned on data."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pymc_probnum.compiler.capture import capture
from pymc_probnum.forward import Observe
from pymc_probnum.inputs import as_tensor, current_value, frozen
from pymc_probnum.noise import Noise
from pymc_probnum.noise.process import DEFAULT_MEMORY, Process
from pymc_probnum.ode.methods import FixedStep

from .definition import Definition, Inputs
from .program import NoiseGraph
from .schedule import NO_SUBJECT, Schedule
from .tracing import trace_noise, trace_observe

MAX_FILTER_STATES = 200
_LONGEST_MEMORY = 1e100  # in spans; it stays finite where all data lie at t0


@dataclass(frozen=True)
class Randomised:
    """`span` runs from each subject's start to its last data, and sets the noise's time scale.

    A density follows the span as the data change. Sampled noise keeps the span that it was built
    with, so that a fit's noise variables mean the same in a forecast.
    """

    problem: Definition
    noise: Noise
    span: TensorVariable

    @property
    def method(self) -> FixedStep:
        method = self.problem.method
        if not isinstance(method, FixedStep):
            suggestion = "ImplicitEuler" if method.formula.is_implicit else "RK4"
            raise ValueError(
                f"Solver noise needs a fixed grid, but this ODE uses {method}. Pass "
                f"method=pmp.{suggestion}(step=...), or keep the adaptive method and use solve()."
            )
        return method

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

    def process(self, forecasts: bool = False) -> Process:
        method, schedule, built = self.method, self.problem.schedule, self._as_built
        # Rows can lie past the span if times may change, or if the last rows have no data.
        extended = forecasts or not (schedule.is_fixed and built.span.equals(schedule.whole_span))
        if not self.noise.independent:
            memory = current_value(built._memory)
            return Process.correlated(DEFAULT_MEMORY if memory is None else memory.min(), extended)
        if schedule.today is None:
            raise ValueError("Independent noise needs `times` with a value: an array or pm.Data.")
        return Process(method.control.n_cells(*schedule.today), True, extended)

    def shape(self, process: Process) -> tuple[int, ...]:
        """That of the standard normal variables behind `process`."""
        subjects = (self.problem.n_subjects or 0,) if self.problem.is_batch else ()
        return (*subjects, process.n_knots, self.noise.size(self.problem.n_states))

    def _noise(
        self, process: Process | None = None, normals: TensorVariable | None = None
    ) -> tuple[NoiseGraph, Inputs]:
        traced = trace_noise(self.noise, self.method.order, self.problem.n_states)
        inputs: dict[str, Any] = {"noise": traced.parameters, "span": self.span}
        if not self.noise.independent:
            inputs["memory"] = self._memory
        if process is not None:
            inputs["knots"] = process.at_knots(normals, inputs.get("memory"))
        return NoiseGraph(traced.graph, self.noise.limit, process), inputs

    def perturbed(self, normals: TensorVariable) -> TensorVariable:
        graph, inputs = self._as_built._noise(self.process(), normals)
        return self.problem.integrate(inputs=inputs, noise=graph)[0]

    def _filter(
        self,
        noise: tuple[NoiseGraph, Inputs],
        observe: Observe | None,
        rows: Schedule,
        columns: Inputs,
        smooth: bool,
    ) -> TensorVariable:
        if self.problem.n_states > MAX_FILTER_STATES:
            raise ValueError(
                f"This ODE has {self.problem.n_states} states, but InflatedNormal's cost grows "
                f"with their cube and its limit is {MAX_FILTER_STATES}. Use RandomSolution instead."
            )
        state, measured = trace_observe(observe, self.problem.state_shape)
        width = math.prod(measured.type.shape)
        traced = capture([state], [pt.specify_shape(measured.ravel(), width)])
        noise_graph, inputs = noise
        inputs = {**columns, **inputs, "observe": traced.parameters}
        return self.problem.integrate(rows, inputs, noise_graph, traced.graph, smooth)[0]

    def _width(self, observe: Observe | None) -> int:
        return math.prod(trace_observe(observe, self.problem.state_shape)[1].type.shape)

    def marginal_logp(
        self,
        data: TensorVariable,
        sigma: TensorVariable,
        observe: Observe | None,
        smooth: bool = False,
    ) -> TensorVariable:
        rows, columns = _entries(
            self.problem.schedule, data, sigma, np.arange(self._width(observe))
        )
        terms = self._filter(self._noise(), observe, rows, columns, smooth)
        terms = pt.switch(pt.isnan(terms), -np.inf, terms).reshape(data.shape)
        return pt.switch(pt.isnan(data), 0.0, terms)

    def conditioned(
        self, data: TensorVariable, sigma: TensorVariable, observe: Observe | None, asked: Schedule
    ) -> TensorVariable:
        """Matheron's rule: draw the noise and the measurement errors from the prior, and smooth.

        Multiplying the state's density at an asked time by `exp(tilt . z)` moves its mean by
        `P tilt`. So the smoothed state is the filtered one plus `d log p(later data) / d tilt`.
        """
        own, width, n_states = self.problem.schedule, self._width(observe), self.problem.n_states
        process = self.process(forecasts=asked is not own)
        rng = pt.random.shared_rng(seed=None)
        rng, normals = rng.normal(size=self.shape(process), dtype="float64")
        blurred = data + sigma * rng.normal(size=data.shape, dtype="float64")[1]
        tilts = pt.zeros((asked.times.shape[0], n_states), "float64").copy()
        rows, columns = _entries(own, blurred, sigma, np.arange(width))
        probes, more = _entries(asked, tilts, pt.ones_like(tilts), width + np.arange(n_states))
        both = replace(rows.joined(probes), forecast=asked)
        columns = {name: pt.concatenate([columns[name], more[name]]) for name in columns}
        noise = self._as_built._noise(process, normals)
        values = self._filter(noise, observe, both, columns, smooth=True)
        logp, filtered = values[: data.size], values[data.size :].reshape(tilts.shape)
        total = pt.switch(pt.isnan(data).ravel(), 0.0, logp).sum()
        return (filtered + pt.grad(total, tilts)).reshape((-1, *self.problem.state_shape))


def _entries(
    rows: Schedule, data: TensorVariable, sigma: TensorVariable, components: np.ndarray
) -> tuple[Schedule, Inputs]:
    """One row for each entry of the data. A missing entry belongs to no subject."""
    shape = (rows.times.shape[0], len(components))
    times, subjects, component = (
        pt.broadcast_to(x, shape).ravel()
        for x in (rows.times[:, None], rows.subjects[:, None], components.astype(float))
    )
    entries = replace(
        rows, times=times, subjects=pt.switch(pt.isnan(data.ravel()), NO_SUBJECT, subjects)
    )
    return entries, {"data": data.ravel(), "sigma": sigma.ravel(), "component": component}
