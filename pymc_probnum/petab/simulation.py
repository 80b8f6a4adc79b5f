"""Runs a problem's experiments. All first periods are one batch, and so are all second ones."""

import math
from collections import ChainMap, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from pytensor.tensor import TensorVariable

from pymc_probnum.ode.methods import Method
from pymc_probnum.ode.model import ODE

from .equation import NetworkEquation, armed_from
from .events import EventSystem
from .formula import TIME, Evaluator, Formula, all_of, call, negation
from .priors import unscaled
from .problem import Period, PetabProblem
from .worksheet import Cells, Worksheet

type Values = Callable[[Formula], Cells]

_INSTANT = 2.0**-32  # of the problem's longest time
MAX_PERIODS, MAX_VALUES = 100, 5_000_000


@dataclass(eq=False)
class PeriodRun:
    """One period of one experiment.

    Attributes:
        end: When the next period takes over, if one does.
        rows: The measurements that fall in it.
        values: The cell of each constant and state, at its start.
        last_state: The cells of the state at its end.
    """

    experiment: str
    period: Period
    end: float | None
    rows: np.ndarray
    before: "PeriodRun | None"
    values: Values = field(init=False)
    last_state: np.ndarray = field(init=False)

    @property
    def start(self) -> float:
        return self.period.start if self.period.start > -math.inf else 0.0


class Simulation:
    """The model's values at each measurement, as cells of a worksheet.

    Args:
        problem: Any.
        parameters: The estimated parameters on their scales, as a vector.
        method: For the solver.
    """

    def __init__(self, problem: PetabProblem, parameters: TensorVariable, method: Method) -> None:
        self.problem, self.network, self.method = problem, problem.network, method
        self.sheet, self.times = Worksheet(), problem.column("time")
        self._positions = {name: i for i, name in enumerate(self.network.derivatives)}
        scaled = {name: f"<scaled {name}>" for name in problem.estimated}
        cells = self.sheet.read(parameters, (len(scaled),)).tolist()
        self._scaled = dict(zip(scaled.values(), cells, strict=True))
        self._initial: dict[str, Formula] = {
            **self.network.start_rules,
            **{name: x for name, x in self.network.initial.items() if x is not None},
            **problem.fixed,
            **{name: unscaled(scaled[name], x.scale) for name, x in problem.estimated.items()},
        }
        stages = self._stages()
        self._runs = [run for stage in stages for run in stage]
        self._run_of_row = np.zeros(len(self.times), int)
        for i, run in enumerate(self._runs):
            self._run_of_row[run.rows] = i
        moments = np.abs([*self.times, *(run.start for run in self._runs)])
        self._events = EventSystem(
            self.network, _INSTANT * (moments[moments < math.inf].max() or 1)
        )
        self._equation = NetworkEquation(self.network, self._events, self._numbers())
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

    def _stages(self) -> list[list[PeriodRun]]:
        """The pre-equilibrations, then the first periods, and so on."""
        stages, rows_of = defaultdict(list), defaultdict(list)
        for row, measurement in enumerate(self.problem.measurements):
            rows_of[measurement.experiment].append(row)
        for name, listed in rows_of.items():
            rows, run = np.array(listed), None
            periods = [
                x for x in self.problem.experiments[name] if x.start <= self.times[rows].max()
            ]
            own = np.searchsorted([x.start for x in periods], self.times[rows], "right") - 1
            is_steady = periods[0].start == -math.inf
            ends: list[float | None] = [*(x.start for x in periods[1:]), None]
            for i, (period, end) in enumerate(zip(periods, ends, strict=True)):
                end = math.inf if period.start == -math.inf else end
                stages[i - is_steady].append(
                    run := PeriodRun(name, period, end, rows[own == i], run)
                )
        n_values = sum(map(len, stages.values())) * len(self.network.initial)
        if len(stages) > MAX_PERIODS:
            raise ValueError(
                f"An experiment has {len(stages)} periods, but the limit is {MAX_PERIODS}. Write "
                "repeated changes as events of the model."
            )
        if n_values > MAX_VALUES:
            raise ValueError(
                f"The problem's periods and variables make {n_values:,} pairs, but the limit is "
                f"{MAX_VALUES:,}. Keep the measurements of fewer experiments."
            )
        return [stages[i] for i in sorted(stages)]

    def _numbers(self) -> dict[str, float]:
        """The constants that neither a parameter's value nor a condition can change."""
        targets = self.problem.targets
        folded = Evaluator(definitions={k: x for k, x in self._initial.items() if k not in targets})
        constants = self._initial.keys() - self._positions.keys() - self.network.rules.keys()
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
        due = [all_of(x.trigger, negation(_was_true(i))) for i, x in enumerate(events)]
        soon = call("add", TIME, self._events.instant)
        past = call("subtract", TIME, self._events.instant)
        armed = {armed_from(i): call("where", x.trigger, past, soon) for i, x in enumerate(events)}
        return self._events.after(due), armed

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

    def _solve(self, runs: Sequence[PeriodRun]) -> None:
        """Periods that start alike are one subject, whatever else their conditions say."""
        equation, asked = self._equation, []
        subjects: dict[tuple[float, tuple[int, ...]], int] = {}
        for run in runs:
            run.values = self._started(run)
            cells = tuple(map(run.values, [*equation.states, *equation.constants]))
            subject = subjects.setdefault((run.start, cells), len(subjects))
            times = [*self.times[run.rows], *([] if run.end is None else [self._last_time(run)])]
            asked.append(np.column_stack([np.full(len(times), subject), times]))
        if not (n_states := len(equation.states)):
            return
        rows, row_of = np.unique(np.concatenate(asked), axis=0, return_inverse=True)
        starts, values = map(np.array, zip(*subjects, strict=True))
        y0, constants = np.hsplit(values, [n_states])
        y0, *args = self.sheet.tensors(y0, *[constants] * bool(constants.size))
        batch = ODE.batch(
            equation.rhs,
            y0,
            rows[:, 1],
            subject=rows[:, 0].astype(int),
            args=args,
            t0=starts,
            method=self.method,
            events=equation.events,
        )
        solved = self.sheet.read(batch.solve(), (len(rows), n_states))[row_of]
        for run, own in zip(
            runs, np.split(solved, np.cumsum([*map(len, asked)])[:-1]), strict=True
        ):
            self._states[run.rows], run.last_state = own[: len(run.rows)], own[-1]


def _was_true(position: int) -> str:
    return f"<trigger {position} was true>"
