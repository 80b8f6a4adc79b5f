"""The ODE forward model."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Self

import pytensor.tensor as pt
from pytensor.graph import ancestors, vectorize_graph
from pytensor.tensor import TensorVariable

from pymc_probnum.forward import (
    Evaluate,
    ForwardModel,
    Observe,
    Randomisable,
    SigmaFunction,
    require_level,
)
from pymc_probnum.inputs import as_tensor, current_shape, value_at
from pymc_probnum.noise import Noise
from pymc_probnum.ode.methods import Auto, FixedStep, Method

from .definition import Definition, require_finite_start, require_method
from .diagnosis import diagnosed
from .event import Event
from .mass import as_mass
from .program import EquationGraph, parameter_name
from .randomised import Randomised
from .schedule import (
    Schedule,
    as_accumulators,
    as_subjects,
    as_vector,
    gather_jumps,
    with_subjects_checked,
)
from .status import STATUS, SolveReport
from .steady import SteadyRows, split_off_steady
from .table.definition import define_table
from .tracing import as_argument, as_tuple, in_float64, stand_in, state_length, trace_equation

_DEFAULT_METHOD = Auto()


class ODE(Randomisable):
    """The initial value problem `y' = rhs(t, y, *args)`, `y(t0) = y0`, observed at `times`.

    `solve()` has shape `(len(times), *y0.shape)`. Every numeric argument may be a PyMC variable
    or `pm.Data`, and has a gradient.

    Args:
        rhs: As in SciPy's `solve_ivp`, written with operators, `pt.*` or `pm.math.*`. It may
            close over variables of the model.
        y0: The initial state, of any shape.
        times: The output times, in any order, none before `t0`. At `np.inf` stands the steady
            state that is reached from `y0`.
        args: Further arguments for `rhs`.
        t0: The time at which `y0` holds.
        method: How to step. By default a solve is adaptive, and copes with stiffness.
        breakpoints: Times at which a step must end. Switches, corners and pulses in `rhs` are found
            without them.
        jumps: `(times, increments)`, added to the state. An output at such a time holds the
            value after the jump.
        events: Resets of the state, each set off when a condition crosses zero.
        accumulators: The positions of entries that restart from 0 after each output time, such as
            the day's new cases. An output then holds what has built up since the one before.
        mass: `M` in `M y' = rhs`: a matrix, dense or sparse, or its diagonal. If it is singular,
            the equation has algebraic constraints, whose index must be 1. The entries of `y0` that
            those determine are only guesses.
    """

    look_ahead = 3  # whose steps are at most a 32,768th of the span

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
        events: Event | Sequence[Event] = (),
        accumulators: Any = (),
        mass: Any = None,
    ) -> None:
        arguments, y0 = [*map(as_argument, as_tuple(args))], as_tensor(y0, "y0")
        if (shape := current_shape(y0)) is None:
            shape = (state_length(rhs, arguments),)
        require_finite_start(y0)
        times, t0 = as_vector(times, "times"), as_tensor(t0, "t0")
        if t0.ndim:
            raise ValueError(f"`t0` has shape {t0.type.shape}, but must be one number.")
        schedule = Schedule(t0, times, pt.zeros_like(times), None)
        require_method(method, math.prod(shape))
        equation = trace_equation(rhs, events, shape, arguments, as_mass(mass, shape, method))
        self._define(equation, y0, shape, schedule, {}, method, breakpoints, jumps, accumulators)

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
        events: Event | Sequence[Event] = (),
        accumulators: Any = (),
        mass: Any = None,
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
            events: As for one subject. Their functions take the same arguments as `rhs`.
            accumulators: As for one subject. They restart at that subject's own times.
            mass: As for one subject, and the same for all.
        """
        self, y0, t0 = cls.__new__(cls), as_tensor(y0, "y0"), as_tensor(t0, "t0")
        shape = current_shape(y0) or y0.type.shape
        if not shape or None in shape[1:]:
            raise ValueError(f"`y0` has shape {shape}, but (n_subjects, *state_shape) is needed.")
        times = as_vector(times, "times")
        subjects = as_subjects(subject, "subject", times, shape[0])
        schedule = Schedule(t0, times, subjects, pt.as_tensor(y0.type.shape[0] or y0.shape[0]))
        if t0.ndim:
            stand_in(t0, "t0", shape[0])
        own = dict(stand_in(x, f"args[{i}]", shape[0]) for i, x in enumerate(as_tuple(args)))
        arguments = [*own, *map(as_argument, as_tuple(shared))]
        require_method(method, math.prod(shape[1:]))
        mass = as_mass(mass, shape[1:], method)
        equation = trace_equation(rhs, events, shape[1:], arguments, mass)
        self._define(
            equation, y0, shape[1:], schedule, own, method, breakpoints, jumps, accumulators
        )
        return self

    @classmethod
    def from_table(
        cls,
        rhs: Callable[..., Any],
        table: Any,
        y0: Any,
        *,
        args: Any = (),
        shared: Any = (),
        covariates: Any = (),
        lag: Mapping[int, Any] | None = None,
        bioavailability: Mapping[int, Any] | None = None,
        rate: Mapping[int, Any] | None = None,
        duration: Mapping[int, Any] | None = None,
        carry: Literal["forward", "backward"] = "forward",
        unsteady: Sequence[int] = (),
        method: Method = _DEFAULT_METHOD,
        events: Event | Sequence[Event] = (),
    ) -> Self:
        """A batch from a NONMEM-style event table. `solve()` has one row for each of its rows.

        Subjects are in order of first appearance, and compartments are numbered from 1.

        Args:
            rhs: `rhs(t, y, *args, *shared, *covariates)` sees one subject, and no infusions.
            table: With `time`, and any of `id`, `evid`, `amt`, `cmt`, `rate`, `ii`, `addl`, `ss`.
            y0: The state at a subject's first row and after a reset: one for all, or one each.
            args: Arguments with a leading subject axis.
            shared: Arguments that are the same for all.
            covariates: Each a column's name, or a value for each row.
            lag: By compartment: a number, one for each subject or row, or a column's name.
            bioavailability: Likewise. It scales the amount.
            rate: Likewise, for the doses whose `rate` is -1.
            duration: Likewise, for those whose `rate` is -2.
            carry: Whether a row's covariates hold after it or, as in NONMEM, before it.
            unsteady: Compartments that have no steady state, such as an AUC.
            method: How to step.
            events: As for one subject. Their functions take the same arguments as `rhs`.
        """
        self = cls.__new__(cls)
        arguments = [as_tuple(x) for x in (args, shared, covariates)]
        modelled = dict(lag=lag, bioavailability=bioavailability, rate=rate, duration=duration)
        problem = define_table(rhs, table, y0, arguments, modelled, carry, unsteady, method, events)
        self._hold(problem, problem.schedule.times)
        return self

    def _define(
        self,
        equation: tuple[EquationGraph, list[TensorVariable]],
        y0: TensorVariable,
        shape: tuple[int, ...],
        schedule: Schedule,
        stand_ins: dict[TensorVariable, TensorVariable],
        method: Method,
        breakpoints: Any,
        jumps: Any,
        accumulators: Any,
    ) -> None:
        """`stand_ins` maps what `rhs` saw of one subject to the values of all."""
        doses, stops = gather_jumps(jumps, breakpoints, y0, shape)
        times = schedule.times
        if y0.ndim > len(shape):
            y0 = with_subjects_checked(y0, schedule.subjects, "subject")
            if doses is not None and len(jumps) == 3:
                y0 = with_subjects_checked(y0, doses.subjects, "jumps")
        schedule, steady = split_off_steady(schedule)
        schedule.check(method.control, doses)
        graph, parameters = equation
        per_subject = {"y0"} if y0.ndim > len(shape) else set()
        per_subject |= {"t0"} if schedule.t0.ndim else set()
        for i, parameter in enumerate(parameters):
            if own := {x: stand_ins[x] for x in ancestors([parameter]) if x in stand_ins}:
                parameters[i] = vectorize_graph(parameter, own)
                per_subject.add(parameter_name(i))
        problem = Definition(
            method=method,
            equation=graph,
            parameters=parameters,
            y0=y0,
            state_shape=shape,
            per_subject=frozenset(per_subject),
            schedule=schedule,
            jumps=stops,
            accumulators=as_accumulators(accumulators, math.prod(shape)),
            steady=steady,
        )
        self._hold(problem, times)

    def _hold(self, problem: Definition, times: TensorVariable) -> None:
        self._problem, self._times = problem, times
        self._fitted_span: TensorVariable | None = None
        # Whether each noise that it was given splits steps. A set, so that its copies add to it.
        self._splits: set[bool] = set()

    def __repr__(self) -> str:
        return f"ODE(state_shape={self.state_shape}, method={self.method})"

    @property
    def method(self) -> Method:
        return self._problem.method

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self._problem.state_shape

    @property
    def times(self) -> TensorVariable:
        return self._times

    def with_method(self, method: Method) -> Self:
        """The same problem, solved by another method."""
        require_method(method, self._problem.n_states)
        self._problem.schedule.check(method.control)
        other = copy.copy(self)
        other._problem = replace(self._problem, method=method)
        return other

    def with_step(self, step: float) -> ForwardModel:
        if not isinstance(self.method, FixedStep):
            return super().with_step(step)
        return self.with_method(type(self.method)(step=step))

    def output_times(self) -> TensorVariable:
        return self.times

    def refined(self) -> Self:
        return self.with_method(self.method.refined())

    def finer(self, evaluate: Evaluate) -> Self:
        method = self.method.finer()
        return self if method is self.method else self.with_method(method)

    def at_level(self, level: int) -> Self:
        method = self.method
        for _ in range(require_level(level)):
            method = method.halved()
        return self.with_method(method)

    def solution(self) -> TensorVariable:
        return self._problem.solve()[0]

    def status(self) -> TensorVariable:
        """0 if the solve succeeds and a positive code if not; for a batch, one for each subject."""
        return self._problem.solve()[1][..., STATUS].astype("int64")

    def diagnose(self, point: Mapping[str, Any] | None = None) -> SolveReport | list[SolveReport]:
        """Solve once, and say whether that failed, at what time, and why.

        Once the ODE has been given the default noise, this solves under that too. If the step is
        too long for it, the report names one that works.

        Args:
            point: A value for each variable that the ODE depends on, by name, such as one draw of
                a posterior. By default, the point from which sampling starts.

        Returns:
            A report, or for a batch a list with one for each subject.
        """
        reports = diagnosed(self._problem, partial(value_at, point), any(self._splits))
        return reports if self._problem.is_batch else reports[0]

    def failure(self, evaluate: Evaluate) -> str | None:
        for i, report in enumerate(diagnosed(self._problem, evaluate, any(self._splits))):
            if not report.ok:
                return (
                    f"{self.subject_name(i)}: {report}" if self._problem.is_batch else str(report)
                )
        return None

    def subject_name(self, subject: int) -> str:
        """What the reason for a failure calls one subject of a batch."""
        return f"Subject {subject}"

    def fitted_to(self, data: TensorVariable) -> Self:
        other, has_data = copy.copy(self), ~pt.isnan(data).all(range(1, data.ndim))
        other._fitted_span = self._problem.schedule.span(has_data)
        return other

    def _with(self, noise: Noise) -> Randomised:
        span = self._problem.schedule.whole_span if self._fitted_span is None else self._fitted_span
        randomised = Randomised(self._problem, noise, span)
        self._splits.add(noise.splitting is not None)
        return randomised

    def noise_shape(self, noise: Noise) -> tuple[int, ...]:
        randomised = self._with(noise)
        return randomised.shape(randomised.process())

    def perturbed(self, noise: Noise, normals: TensorVariable) -> TensorVariable:
        return self._with(noise).perturbed(normals)

    @in_float64
    def measured(self, solution: TensorVariable, observe: Observe | None) -> TensorVariable:
        return self._problem.measured(solution, observe)

    def marginal_logp(
        self, noise: Noise, data: TensorVariable, sigma: TensorVariable, observe: Observe | None
    ) -> TensorVariable:
        return self._with(noise).marginal_logp(data, sigma, observe)

    def linearised_logp(
        self, noise: Noise, data: TensorVariable, sigma: TensorVariable, observe: Observe | None
    ) -> TensorVariable:
        return self._with(noise).marginal_logp(data, sigma, observe, smooth=True)

    def heteroscedastic_logp(
        self, noise: Noise, data: TensorVariable, sigma: SigmaFunction, observe: Observe | None
    ) -> TensorVariable:
        return self._with(noise).marginal_logp(data, sigma, observe)

    def sigma_given(
        self, noise: Noise, data: TensorVariable, sigma: SigmaFunction, observe: Observe | None
    ) -> TensorVariable:
        return self._with(noise).sigma_given(data, sigma, observe)

    def conditioned(
        self,
        noise: Noise,
        data: TensorVariable,
        sigma: TensorVariable,
        observe: Observe | None,
        times: Any = None,
    ) -> TensorVariable:
        own = self._problem.schedule, self._problem.steady
        asked, steady = own if times is None else self._at(times)
        path = self._with(noise).conditioned(data, sigma, observe, asked)
        return path if steady is None else steady.merged(self._problem.settle(steady)[0], path)

    def _at(self, times: Any) -> tuple[Schedule, SteadyRows | None]:
        if not self._problem.is_batch:
            vector = as_vector(times, "times")
            asked = replace(self._problem.schedule, times=vector, subjects=pt.zeros_like(vector))
        elif isinstance(times, tuple) and len(times) == 2:
            asked = self._problem.rows_at(as_vector(times[0], "times"), times[1])
        else:
            raise TypeError("For a batch, `times` must be a tuple (times, subject).")
        asked, steady = split_off_steady(asked)
        asked.check(self.method.control)
        return asked, steady
