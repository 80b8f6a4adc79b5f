"""The ODE forward model."""

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import ancestors, vectorize_graph
from pytensor.tensor import TensorVariable

from pymc_probnum.compiler.capture import capture
from pymc_probnum.forward import ForwardModel, Observe
from pymc_probnum.inputs import as_tensor, current_shape, current_value, is_fixed
from pymc_probnum.noise import Noise
from pymc_probnum.noise.process import DEFAULT_MEMORY, Process

from . import ensemble  # noqa: F401 (registers a rewrite)
from .methods import Adaptive, FixedStep, Method, Tsit5
from .ops import Integrate
from .program import NoiseGraph, Program
from .queue import Queue
from .report import SolveReport, explain
from .timetable import Timetable, as_members, as_vector, gather_jumps
from .tracing import as_argument, state_length, trace_field, trace_noise, trace_observe

MAX_STATES, MAX_IMPLICIT_STATES, MAX_FILTER_STATES = 1_000_000, 4_000, 200
_LARGEST_TAPE = 4_000_000  # doubles: about the most that malloc reuses; past it, checkpoints serve
_DEFAULT_METHOD = Tsit5()


class ODE(ForwardModel):
    """The initial value problem `y' = rhs(t, y, *args)`, `y(t0) = y0`, observed at `times`.

    `solve()` has shape `(len(times), *y0.shape)`. Every numeric argument may be a PyMC variable
    or `pm.Data`, and has a gradient.

    Args:
        rhs: As in SciPy's `solve_ivp`, written with operators, `pt.*` or `pm.math.*`. It may
            close over variables of the model.
        y0: The initial state, of any shape.
        times: The output times, in any order, none before `t0`.
        args: Further arguments for `rhs`.
        t0: The time at which `y0` holds.
        method: How to step.
        breakpoints: Times at which a step must end, because `rhs` is not smooth there. Switches
            such as `t < 2` and `floor(t)` are found without them.
        jumps: `(times, increments)`, added to the state. An output at such a time holds the
            value after the jump.
    """

    def __init__(
        self,
        rhs: Callable[..., Any],
        y0: Any,
        times: Any,
        *,
        args: Any = (),
        t0: Any = 0.0,
        method: Method = _DEFAULT_METHOD,
        breakpoints: Any = (),
        jumps: Any = None,
    ) -> None:
        arguments, y0 = [*map(as_argument, _as_tuple(args))], as_tensor(y0, "y0")
        shape = current_shape(y0)
        self.state_shape = (state_length(rhs, arguments),) if shape is None else shape
        times, t0 = as_vector(times, "times"), as_tensor(t0, "t0")
        if t0.ndim:
            raise ValueError(f"`t0` has shape {t0.type.shape}, but must be one number.")
        self._timetable = Timetable(t0, times, pt.zeros_like(times), None)
        self._set_up(rhs, y0, arguments, {}, method, breakpoints, jumps)

    @classmethod
    def batch(
        cls,
        rhs: Callable[..., Any],
        y0: Any,
        times: Any,
        *,
        subject: Any,
        args: Any = (),
        shared: Any = (),
        t0: Any = 0.0,
        method: Method = _DEFAULT_METHOD,
        breakpoints: Any = (),
        jumps: Any = None,
    ) -> Self:
        """Many subjects in long format, solved by one Op. Each has its own solver noise.

        `rhs(t, y, *args, *shared)` sees one subject, and `solve()` has one row for each time.

        Args:
            rhs: As for one subject.
            y0: The initial states, with a leading subject axis.
            times: Each row's time.
            subject: Each row's subject, numbered from 0.
            args: Arguments with a leading subject axis.
            shared: Arguments that are the same for all.
            t0: One time for all, or one each.
            method: How to step.
            breakpoints: A vector for all, or a matrix with a row for each subject.
            jumps: `(times, increments, subject)`, or `(times, increments)` for every subject.
        """
        self, y0, t0 = cls.__new__(cls), as_tensor(y0, "y0"), as_tensor(t0, "t0")
        shape = current_shape(y0) or y0.type.shape
        if not shape or None in shape[1:]:
            raise ValueError(f"`y0` has shape {shape}, but (n_subjects, *state_shape) is needed.")
        self.state_shape, times = shape[1:], as_vector(times, "times")
        members = as_members(subject, "subject", times, shape[0])
        self._timetable = Timetable(t0, times, members, y0.shape[0])
        if t0.ndim:
            _per_subject(t0, "t0", shape[0])
        own = dict(_per_subject(x, f"args[{i}]", shape[0]) for i, x in enumerate(_as_tuple(args)))
        arguments = [*own, *map(as_argument, _as_tuple(shared))]
        self._set_up(rhs, y0, arguments, own, method, breakpoints, jumps)
        return self

    def _set_up(
        self,
        rhs: Callable[..., Any],
        y0: TensorVariable,
        arguments: list[Any],
        per_subject: dict[TensorVariable, TensorVariable],
        method: Method,
        breakpoints: Any,
        jumps: Any,
    ) -> None:
        self.method = _checked(method, self._n_states)
        if is_fixed(y0) and not self._is_batch and not np.isfinite(known := current_value(y0)).all():
            raise ValueError(f"`y0` is {known}, but every entry must be finite.")
        doses, self._jumps = gather_jumps(jumps, breakpoints, y0, self.state_shape)
        self._timetable.check(method, doses)
        self._moving_breakpoints = not is_fixed(as_tensor(breakpoints, "breakpoints"))
        field = trace_field(rhs, self.state_shape, arguments)
        self._field, self._y0, self._fitted_span = field.graph, y0, None
        self._parameters: dict[str, TensorVariable] = {}
        self._per_member = {"y0"} if self._is_batch else set()
        self._per_member |= {"t0"} if self._timetable.t0.ndim else set()
        for i, parameter in enumerate(field.parameters):
            if own := {x: per_subject[x] for x in ancestors([parameter]) if x in per_subject}:
                parameter = vectorize_graph(parameter, own)
                self._per_member.add(f"field{i}")
            self._parameters[f"field{i}"] = parameter

    def __repr__(self) -> str:
        return f"ODE(state_shape={self.state_shape}, method={self.method})"

    @property
    def times(self) -> TensorVariable:
        return self._timetable.times

    @property
    def _n_states(self) -> int:
        return math.prod(self.state_shape)

    @property
    def _is_batch(self) -> bool:
        return self._timetable.n_members is not None

    def with_method(self, method: Method) -> Self:
        """The same problem, solved by another method."""
        other = copy.copy(self)
        other.method = _checked(method, self._n_states)
        self._timetable.check(method, None)
        return other

    def refined(self) -> Self:
        return self.with_method(self.method.refined())

    def solution(self) -> TensorVariable:
        return self._integrate(self._timetable, {})[0]

    def status(self) -> TensorVariable:
        """0 if the solve succeeds and a positive code if not; for a batch, one for each subject."""
        return self._integrate(self._timetable, {})[1][..., 0].astype("int64")

    def diagnose(self, point: Mapping[str, Any] | None = None) -> SolveReport | list[SolveReport]:
        """Solve once, and say whether that failed, at what time, and why.

        Args:
            point: A value for each variable that the ODE depends on, by name, such as one draw of
                a posterior. By default, the point from which sampling starts.

        Returns:
            A report, or for a batch a list with one for each subject.
        """
        report = current_value(self._integrate(self._timetable, {})[1], point)
        if report is None:
            raise ValueError("The ODE depends on an input that has no value; give it in `point`.")
        if self._is_batch:
            return [explain(row, self.method) for row in report]
        return explain(report, self.method)

    def _integrate(
        self, rows: Timetable, inputs: dict[str, TensorVariable], **randomisation: Any
    ) -> list[TensorVariable]:
        """The rows and the report of one program, with further `inputs` by name."""
        given = {"y0": self._y0, "t0": rows.t0, "times": rows.times}
        given["rows"] = Queue()(rows.times, rows.members)
        if (jumps := self._jumps) is not None:
            given |= {"jump_times": jumps.times, "increments": jumps.increments}
            given["jumps"] = Queue()(jumps.times, jumps.members)
        given |= self._parameters | inputs
        own_noise = {
            name for name in ("knots", "span", "memory") if name in inputs and inputs[name].ndim
        }
        program = Program(
            method=self.method,
            field=self._field,
            state_shape=self.state_shape,
            names=tuple(given),
            per_member=frozenset(self._per_member | (own_noise if self._is_batch else set())),
            between=rows.may_fall_between(self.method),
            tape_size=self._tape_size(randomisation.get("observe") and randomisation["noise"].size),
            trusts_breakpoints=self._moving_breakpoints,
            **randomisation,
        )
        return Integrate(program)(*given.values())

    def _tape_size(self, filtered_noise: int | None) -> int:
        """Room for a generous guess at the number of records. Pages never written cost nothing."""
        n, m = self._n_states, filtered_noise or 0
        record = 6 + n * (4 if n > 12 else 20 + n) + (m and (n + m) * (n + m + 1))
        n_records = _LARGEST_TAPE
        if isinstance(self.method, FixedStep) and self._timetable.is_fixed and not self._is_batch:
            n_rows = self.times.type.shape[0] or n_records
            n_records = (
                2 * ((self._timetable.n_cells(self.method) or n_records) + n * n_rows) + 1000
            )
        elif isinstance(self.method, Adaptive) and not self._is_batch:
            n_records = self.method.max_steps // 4
        return max(min(n_records * record, _LARGEST_TAPE), 8 * record)

    # Randomisation.

    def _fixed_method(self) -> FixedStep:
        if not isinstance(self.method, FixedStep):
            suggestion = "ImplicitEuler" if self.method.is_implicit else "RK4"
            raise ValueError(
                f"Solver noise needs a fixed grid, but this ODE uses {self.method}. Pass "
                f"method=pmp.{suggestion}(step=...), or keep the adaptive method and use solve()."
            )
        return self.method

    def fitted_to(self, data: TensorVariable) -> Self:
        if self._fitted_span is not None:
            return self
        other = copy.copy(self)
        other._fitted_span = self._timetable.span(
            ~pt.isnan(data).reshape((data.shape[0], -1)).all(1)
        )
        return other

    @cached_property
    def _whole_span(self) -> TensorVariable:
        return self._timetable.span()

    @property
    def _span(self) -> TensorVariable:
        return self._whole_span if self._fitted_span is None else self._fitted_span

    def _memory(self, noise: Noise) -> TensorVariable:
        """The correlation time, as a share of the span."""
        if noise.correlation_time is None:
            return pt.constant(DEFAULT_MEMORY, dtype="float64")
        time = as_tensor(noise.correlation_time, "correlation_time")
        if time.ndim:
            raise ValueError("`correlation_time` must be one number.")
        return pt.minimum(time / self._span, 1e100)

    def _process(self, noise: Noise, forecasts: bool = False) -> Process:
        method = self._fixed_method()
        extended = forecasts or not self._timetable.is_fixed or self._has_trailing_gap
        if not noise.independent:
            memory = current_value(self._memory(noise))
            return Process.correlated(DEFAULT_MEMORY if memory is None else memory.min(), extended)
        if (n_cells := self._timetable.n_cells(method)) is None:
            raise ValueError("Independent noise needs `times` with a value: an array or pm.Data.")
        return Process(n_cells, True, extended)

    @property
    def _has_trailing_gap(self) -> bool:
        spans = [current_value(span) for span in (self._span, self._whole_span)]
        return spans[0] is None or not np.array_equal(*spans)  # type: ignore[arg-type]

    def _noise_inputs(
        self, noise: Noise, process: Process | None, normals: TensorVariable | None
    ) -> tuple[NoiseGraph, dict[str, TensorVariable]]:
        traced = trace_noise(noise, self._fixed_method().order, self._n_states)
        inputs = {f"noise{i}": parameter for i, parameter in enumerate(traced.parameters)}
        inputs["span"] = self._span
        if not noise.independent:
            inputs["memory"] = self._memory(noise)
        if process is not None:
            inputs["knots"] = process.at_knots(normals, inputs.get("memory"))
        return NoiseGraph(traced.graph, noise.limit, process), inputs

    def noise_shape(self, noise: Noise) -> tuple[int, ...]:
        return self._shape_of(self._process(noise), noise)

    def _shape_of(self, process: Process, noise: Noise) -> tuple[int, ...]:
        members = (current_shape(self._y0) or ())[:1] if self._is_batch else ()
        return (*members, process.n_knots, noise.size(self._n_states))

    def perturbed(self, noise: Noise, normals: TensorVariable) -> TensorVariable:
        graph, inputs = self._noise_inputs(noise, self._process(noise), normals)
        return self._integrate(self._timetable, inputs, noise=graph)[0]

    # The filter.

    def measured(self, solution: TensorVariable, observe: Observe | None) -> TensorVariable:
        if observe is None:
            return solution
        state, measured = trace_observe(observe, self.state_shape)
        rows = pt.specify_shape(
            solution.reshape((solution.shape[0], -1)), (solution.type.shape[0], self._n_states)
        )
        return vectorize_graph(measured, {state: rows})

    def _filter(
        self,
        noise: tuple[NoiseGraph, dict[str, TensorVariable]],
        observe: Observe | None,
        rows: Timetable,
        columns: dict[str, TensorVariable],
        smooth: bool = False,
    ) -> TensorVariable:
        if self._n_states > MAX_FILTER_STATES:
            raise ValueError(
                f"This ODE has {self._n_states} states, but InflatedNormal's cost grows with their "
                f"cube and its limit is {MAX_FILTER_STATES}. Use RandomSolution instead."
            )
        state, measured = trace_observe(observe, self.state_shape)
        traced = capture(
            [state], [pt.specify_shape(measured.ravel(), math.prod(measured.type.shape))]
        )
        inputs = columns | noise[1] | {f"observe{i}": x for i, x in enumerate(traced.parameters)}
        return self._integrate(rows, inputs, noise=noise[0], observe=traced.graph, smooth=smooth)[0]

    def _width(self, observe: Observe | None) -> int:
        return math.prod(trace_observe(observe, self.state_shape)[1].type.shape)

    def marginal_logp(
        self, noise: Noise, data: TensorVariable, sigma: TensorVariable, observe: Observe | None
    ) -> TensorVariable:
        rows, columns = _entries(self._timetable, data, sigma, np.arange(self._width(observe)))
        terms = self._filter(self._noise_inputs(noise, None, None), observe, rows, columns)
        terms = pt.switch(pt.isnan(terms), -np.inf, terms).reshape(data.shape)
        return pt.switch(pt.isnan(data), 0.0, terms)

    def conditioned(
        self,
        noise: Noise,
        data: TensorVariable,
        sigma: TensorVariable,
        observe: Observe | None,
        times: Any = None,
    ) -> TensorVariable:
        # Matheron's rule: draw the noise and the measurement errors from the prior, and smooth.
        asked, width = self._timetable if times is None else self._at(times), self._width(observe)
        process = self._process(noise, forecasts=times is not None)
        normals = pt.random.normal(size=self._shape_of(process, noise), dtype="float64")
        blurred = data + sigma * pt.random.normal(size=data.shape, dtype="float64")
        tilts = pt.zeros((asked.times.shape[0], self._n_states), "float64").copy()
        rows, columns = _entries(self._timetable, blurred, sigma, np.arange(width))
        probes, more = _entries(
            asked, tilts, pt.ones_like(tilts), width + np.arange(self._n_states)
        )
        both = replace(
            rows,
            times=pt.concatenate([rows.times, probes.times]),
            members=pt.concatenate([rows.members, probes.members]),
        )
        columns = {name: pt.concatenate([columns[name], more[name]]) for name in columns}
        values = self._filter(
            self._noise_inputs(noise, process, normals), observe, both, columns, True
        )
        logp, filtered = values[: data.size], values[data.size :].reshape(tilts.shape)
        total = pt.switch(pt.isnan(data).ravel(), 0.0, logp).sum()
        return (filtered + pt.grad(total, tilts)).reshape((-1, *self.state_shape))

    def _at(self, times: Any) -> Timetable:
        if not self._is_batch:
            times = as_vector(times, "times")
            asked = replace(self._timetable, times=times, members=pt.zeros_like(times))
        elif isinstance(times, tuple) and len(times) == 2:
            vector = as_vector(times[0], "times")
            members = as_members(
                times[1], "subject", vector, (current_shape(self._y0) or (None,))[0]
            )
            asked = replace(self._timetable, times=vector, members=members)
        else:
            raise TypeError("For a batch, `times` must be a tuple (times, subject).")
        asked.check(self.method, None)
        return asked


def _entries(
    rows: Timetable, data: TensorVariable, sigma: TensorVariable, components: np.ndarray
) -> tuple[Timetable, dict[str, TensorVariable]]:
    """One row for each entry of the data. A missing entry belongs to no member."""
    shape = (rows.times.shape[0], len(components))
    times, members, component = (
        pt.broadcast_to(x, shape).ravel()
        for x in (rows.times[:, None], rows.members[:, None], components.astype(float))
    )
    entries = replace(rows, times=times, members=pt.switch(pt.isnan(data.ravel()), -1.0, members))
    return entries, {"data": data.ravel(), "sigma": sigma.ravel(), "component": component}


def _as_tuple(args: Any) -> tuple[Any, ...]:
    if isinstance(args, Mapping):
        raise TypeError(
            "`args` is a mapping, but a tuple is needed: args=(a, b), or args=(mapping,)."
        )
    return tuple(args) if isinstance(args, tuple | list) else (args,)


def _per_subject(
    value: Any, name: str, n_subjects: int | None
) -> tuple[TensorVariable, TensorVariable]:
    """A stand-in for one subject's value, and all the values."""
    values = as_argument(value)
    values = values if isinstance(values, TensorVariable) else as_tensor(values, name)
    shape = current_shape(values) or values.type.shape
    if not shape or (None not in (shape[0], n_subjects) and shape[0] != n_subjects):
        raise ValueError(
            f"`{name}` has shape {shape}, but needs a leading axis of {n_subjects} subjects, like "
            "`y0`. Pass what all subjects have in common as `shared`."
        )
    return pt.tensor(dtype=values.dtype, shape=shape[1:]), values


def _checked(method: Any, n_states: int) -> Method:
    if not isinstance(method, Method):
        raise TypeError(
            f"`method` is {method!r}, but a method object is needed, such as pmp.Tsit5(), "
            "pmp.Rosenbrock() or pmp.RK4(step=0.1)."
        )
    limit = MAX_IMPLICIT_STATES if method.is_implicit else MAX_STATES
    if not 0 < n_states <= limit:
        advice = " An explicit method, or pmp.Heat, takes more." * (n_states > limit < MAX_STATES)
        raise ValueError(f"`y0` has {n_states} states, but {method} takes 1 to {limit:,}.{advice}")
    for name in ("rtol", "atol") if isinstance(method, Adaptive) else ():
        if np.size(getattr(method, name)) not in (1, n_states):
            raise ValueError(f"`{name}` must be one number, or one for each of {n_states} states.")
    return method
