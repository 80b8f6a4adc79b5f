"""Sorts the experiments' periods into stages, each of which is solved as one batch."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from .formula import TIME, Call, Formula, call, name_finder
from .network import Network
from .problem import Period, PetabProblem
from .worksheet import Cells

type Values = Callable[[Formula], Cells]

MAX_STAGES, MAX_VALUES = 100, 5_000_000


@dataclass(eq=False)
class PeriodRun:
    """One period of one experiment, and those after it that only add to states.

    Attributes:
        doses: What those add, by their times.
        end: When the next run takes over, if one does.
        rows: The measurements that fall in it.
        values: The cell of each constant and state, at its start.
        last_state: The cells of the state at its end.
    """

    experiment: str
    period: Period
    before: "PeriodRun | None"
    doses: dict[float, Mapping[str, Formula]] = field(default_factory=dict)
    end: float | None = None
    rows: np.ndarray = field(init=False)
    values: Values = field(init=False)
    last_state: np.ndarray = field(init=False)

    @property
    def is_steady(self) -> bool:
        return self.period.start == -math.inf

    @property
    def start(self) -> float:
        return 0.0 if self.is_steady else self.period.start

    @property
    def description(self) -> str:
        part = "pre-equilibration" if self.is_steady else f"period from t = {self.start:g}"
        return f"The {part} of the experiment {self.experiment!r}"


def stages_of(problem: PetabProblem, network: Network) -> list[list[PeriodRun]]:
    """The pre-equilibrations, then each experiment's first run, and so on."""
    stages, times = defaultdict(list), problem.column("time")
    for name, rows in problem.rows_by("experiment").items():
        periods = [x for x in problem.experiments[name] if x.start <= times[rows].max()]
        runs = _runs(name, periods, network)
        own = np.searchsorted([run.period.start for run in runs], times[rows], "right") - 1
        for i, run in enumerate(runs):
            run.rows = rows[own == i]
            stages[i - runs[0].is_steady].append(run)
    if len(stages) > MAX_STAGES:
        raise ValueError(
            f"An experiment has {len(stages)} periods that do more than add to states, but the "
            f"limit is {MAX_STAGES}. Write repeated changes as events of the model."
        )
    if (n_values := sum(map(len, stages.values())) * len(network.initial)) > MAX_VALUES:
        raise ValueError(
            f"The problem's periods and variables make {n_values:,} pairs, but the limit is "
            f"{MAX_VALUES:,}. Keep the measurements of fewer experiments."
        )
    return [stages[i] for i in sorted(stages)]


def _runs(experiment: str, periods: list[Period], network: Network) -> list[PeriodRun]:
    runs = [PeriodRun(experiment, periods[0], None)]
    for period in periods[1:]:
        last = runs[-1]
        if not last.is_steady and (doses := _doses(period, network)) is not None:
            last.doses[period.start] = doses
        else:
            last.end = math.inf if last.is_steady else period.start
            runs.append(PeriodRun(experiment, period, last))
    return runs


def _doses(period: Period, network: Network) -> dict[str, Formula] | None:
    """What the period adds to states, if that is all it does. The solver can do that as it goes."""
    if network.events or network.rules.keys() != network.start_rules.keys():
        return None  # a dose could set off an event, or change the size of a compartment
    doses, names_in = {}, name_finder(network.rules)
    for name, value in period.changes.items():
        terms = [*value.operands] if isinstance(value, Call) and value.operation == "add" else []
        if name not in network.derivatives or name not in terms:
            return None
        terms.remove(name)
        doses[name] = call("add", *terms)
        if not names_in(doses[name]).isdisjoint([TIME, *network.derivatives]):
            return None
    return doses
