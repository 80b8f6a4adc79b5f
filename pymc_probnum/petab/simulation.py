"""Runs a problem's experiments, one batch for each stage."""

import math
from collections import ChainMap
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
from pytensor.tensor import TensorVariable

from pymc_probnum.ode.methods import Method
from pymc_probnum.ode.model import ODE

from .equation import NetworkEquation, armed_from
from .events import EventSystem
from .formula import TIME, Evaluator, Formula, call
from .periods import PeriodRun, Values, stages_of
from .priors import unscaled
from .problem import PetabProblem
from .worksheet import Cells, Worksheet

_INSTANT = 2.0**-37  # of the problem's longest time: eight times what the solver can tell apart


class ExperimentBatch(ODE):
    """A batch whose failures name the experiment."""

    names: Sequence[str]

    def subject_name(self, subject: int) -> str:
        return self.names[subject]


class Simulation:
    """The model's values at each measurement, as cells of a worksheet.

    Args:
        problem: Any.
        parameters: The estimated parameters on their scales, as a vector.
        method: For the solver.
    """

    def __init__(self, problem: PetabProblem, parameters: TensorVariable, method: Method) -> None:
        self.problem, self.method = problem, method
        self.network = problem.network.reduced_to(problem.formulas())
        self.sheet, self.times = Worksheet(), problem.column("time")
        scaled = {name: f"<scaled {name}>" for name in problem.estimated}
        cells = self.sheet.read(parameters, (len(scaled),)).tolist()
        self._scaled = dict(zip(scaled.values(), cells, strict=True))
        self._initial: dict[str, Formula] = {
            **self.network.start_rules,
            **{name: x for name, x in self.network.initial.items() if x is not None},
            **problem.fixed,
            **{name: unscaled(scaled[name], x.scale) for name, x in problem.estimated.items()},
        }
        stages = stages_of(problem, self.network)
        self._runs = [run for stage in stages for run in stage]
        self._run_of_row = np.zeros(len(self.times), int)
        for i, run in enumerate(self._runs):
            self._run_of_row[run.rows] = i
        moments = np.abs([*self.times, *(run.start for run in self._runs)])
        self._events = EventSystem(
            self.network, _INSTANT * (moments[moments < math.inf].max() or 1)
        )
        self._equation = NetworkEquation(self.network, self._events, self._numbers())
        self._positions = {name: i for i, name in enumerate(self._equation.states)}
        self._states = np.zeros((len(self.times), len(self._positions)), int)
        for stage in stages:
            self._solve(stage)

    def at(self, rows: np.ndarray) -> Values:
        """The cells of any formula of the model's names, at these measurements."""
        runs, run_of_row = np.unique(self._run_of_row[rows], return_inverse=True)

        def given(name: str) -> Cells:
            if name == TIME:
                return np.array([*map(self.sheet.number, self.times[rows].tolist())])
            if name in self._positions:
                return self._states[rows, self._positions[name]]
            cells = [self._runs[i].values(name) for i in runs]
            return cells[0] if len(set(cells)) == 1 else np.array(cells)[run_of_row]

        return self.sheet.evaluator(given, self.network.rules)

    def _numbers(self) -> dict[str, float]:
        """The constants that neither a parameter's value nor a condition can change."""
        targets = self.problem.targets
        folded = Evaluator(definitions={k: x for k, x in self._initial.items() if k not in targets})
        constants = self._initial.keys() - {*self.network.derivatives, *self.network.rules}
        return {name: x for name in constants if isinstance(x := folded(name), float)}

    # A period's start.

    def _initialised(self, run: PeriodRun) -> Values:
        """The model's initial values, where a condition takes the place of those that it sets."""

        def given(name: str) -> Cells:
            if name == TIME:
                return self.sheet.number(run.start)
            if name not in self._scaled:
                raise ValueError(
                    f"{name} has no value in the experiment {run.experiment!r}. Give it one in the "
                    "model, the parameter table or the condition."
                )
            return self._scaled[name]

        return self.sheet.evaluator(given, ChainMap(dict(run.period.changes), self._initial))

    def _at_end(self, run: PeriodRun, time: float) -> Values:
        def given(name: str) -> Cells:
            if name in self._positions:
                return int(run.last_state[self._positions[name]])
            return self.sheet.number(time) if name == TIME else run.values(name)

        return self.sheet.evaluator(given, self.network.rules)

    def _continued(self, run: PeriodRun, before: PeriodRun) -> Values:
        """The values that the period before left, with the condition's changes."""
        old, changes = self._at_end(before, run.start), run.period.changes
        fresh = self._initialised(run) if run.period.resets_constants else old

        def given(name: str) -> Cells:
            if name in changes:
                return fresh(changes[name])
            return old(name) if name in self.network.lasting else fresh(name)

        return self.sheet.evaluator(given, self.network.start_rules)

    def _last_time(self, run: PeriodRun) -> float:
        """A condition comes before the events of the same moment, so a period ends just earlier."""
        assert run.end is not None
        return max(run.end - self._events.instant * bool(self._events.events), run.start)

    @cached_property
    def _start_formulas(self) -> tuple[Mapping[str, Formula], Mapping[str, Formula]]:
        """The states after the events that a period's start sets off, and when each is armed."""
        events = self._events.events
        soon = call("add", TIME, self._events.instant)
        past = call("subtract", TIME, self._events.instant)
        armed = {armed_from(i): call("where", x.trigger, past, soon) for i, x in enumerate(events)}
        return self._events.at_start([*map(_was_true, range(len(events)))]), armed

    def _started(self, run: PeriodRun) -> Values:
        before, events = run.before, self._events.events
        values = self._initialised(run) if before is None else self._continued(run, before)
        if not events:
            return values
        if before is None:
            flags = [self.sheet.number(float(x.starts_true)) for x in events]
        else:
            flags = [
                *map(self._at_end(before, self._last_time(before)), (x.trigger for x in events))
            ]
        was_true = {_was_true(i): cell for i, cell in enumerate(flags)}
        changed, armed = self._start_formulas
        prior = self.sheet.evaluator(lambda x: was_true[x] if x in was_true else values(x))
        return self.sheet.evaluator(lambda x: prior(changed.get(x, x)), armed)

    # The solves.

    def _subject(self, run: PeriodRun) -> tuple:
        """Its start, and the cells of its state, constants and doses."""
        states, values = self._equation.states, run.values
        amounts = self.sheet.evaluator(values, self.network.rules)
        doses = [(t, *(amounts(x.get(name, 0.0)) for name in states)) for t, x in run.doses.items()]
        return (
            run.start,
            (*map(values, states),),
            (*map(values, self._equation.constants),),
            (*doses,),
        )

    def _solve(self, runs: Sequence[PeriodRun]) -> None:
        """Runs that agree in all that the solver reads are one subject."""
        subjects: dict[tuple, int] = {}
        asked, names = [], {}
        for run in runs:
            run.values = self._started(run)
            subject = subjects.setdefault(self._subject(run), len(subjects))
            names[subject] = run.description
            times = [*self.times[run.rows], *([] if run.end is None else [self._last_time(run)])]
            asked.append(np.column_stack([np.full(len(times), subject), times]))
        if not self._positions:
            return
        rows, row_of = np.unique(np.concatenate(asked), axis=0, return_inverse=True)
        batch = self._batch([*subjects], rows)
        batch.names = [names[i] for i in range(len(subjects))]
        solved = self.sheet.read(batch.solve(), (len(rows), len(self._positions)))[row_of]
        parts = np.split(solved, np.cumsum([*map(len, asked)])[:-1])
        for run, own in zip(runs, parts, strict=True):
            self._states[run.rows], run.last_state = own[: len(run.rows)], own[-1]

    def _batch(self, subjects: Sequence[tuple], rows: np.ndarray) -> ExperimentBatch:
        starts, states, constants, own_doses = zip(*subjects, strict=True)
        doses = np.array([(i, *dose) for i, own in enumerate(own_doses) for dose in own], ndmin=2)
        cells = np.array(states), np.array(constants), doses[:, 2:]
        y0, constants, increments = self.sheet.tensors(*cells)
        return ExperimentBatch.batch(
            self._equation.rhs,
            y0,
            rows[:, 1],
            subject=rows[:, 0],
            args=[constants] if self._equation.constants else [],
            t0=starts,
            method=self.method,
            jumps=(doses[:, 1], increments, doses[:, 0]) if doses.size else None,
            events=self._equation.events,
        )


def _was_true(position: int) -> str:
    return f"<trigger {position} was true>"
