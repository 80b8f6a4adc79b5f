"""A PEtab problem in terms that both versions of the format share, and the checks on it."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from .formula import TIME, Formula, name_finder
from .network import Network
from .priors import ParameterPrior


@dataclass(frozen=True)
class Period:
    """From `start` on, these variables have these values. A start of -inf pre-equilibrates.

    Attributes:
        resets_constants: Whether the constants that it leaves out go back to the model's values,
            as in version 1, or stay as the period before left them.
    """

    start: float
    changes: Mapping[str, Formula]
    resets_constants: bool = False


@dataclass(frozen=True)
class Observable:
    """What is measured, and how well.

    Attributes:
        noise: The standard deviation or Laplace scale, on `scale`.
        scale: "lin", "log" or "log10".
        placeholders: The names that each measurement fills in: the formula's, and the noise's.
    """

    formula: Formula
    noise: Formula
    scale: str
    is_laplace: bool
    placeholders: tuple[tuple[str, ...], tuple[str, ...]]


@dataclass(frozen=True)
class Measurement:
    observable: str
    experiment: str
    time: float
    value: float
    overrides: tuple[tuple[Formula, ...], tuple[Formula, ...]]


@dataclass(frozen=True)
class PetabProblem:
    """The model and the tables.

    Attributes:
        estimated: The prior of each parameter that is estimated.
        fixed: The value of each other one in the parameter table.
        experiments: Each one's periods, in order.
    """

    network: Network
    estimated: Mapping[str, ParameterPrior]
    fixed: Mapping[str, float]
    experiments: Mapping[str, Sequence[Period]]
    observables: Mapping[str, Observable]
    measurements: Sequence[Measurement]

    def checked(self) -> Self:
        """This problem, if its parts fit together."""
        if not self.measurements:
            raise ValueError("The problem has no measurements.")
        for row, measurement in enumerate(self.measurements, 1):
            self._check_measurement(measurement, f"Row {row} of the measurement table")
        self._check_names()
        return self

    @property
    def targets(self) -> set[str]:
        """The names that conditions set."""
        return {name for x in self.experiments.values() for period in x for name in period.changes}

    def _check_measurement(self, x: Measurement, place: str) -> None:
        if x.observable not in self.observables:
            raise ValueError(f"{place} has the observable {x.observable!r}, which is not defined.")
        if x.experiment not in self.experiments:
            raise ValueError(f"{place} has the experiment {x.experiment!r}, which is not defined.")
        observable = self.observables[x.observable]
        if not math.isfinite(x.value):
            raise ValueError(f"{place} has the measurement {x.value}. Fill it in, or drop the row.")
        if observable.scale != "lin" and x.value <= 0:
            raise ValueError(
                f"{place} has the measurement {x.value:g}, but the noise of {x.observable} is on a "
                "logarithmic scale, so it must be positive."
            )
        placeholders, overrides = (sum(y, ()) for y in (observable.placeholders, x.overrides))
        filled: dict[Formula, Formula] = dict(zip(placeholders, overrides, strict=False))
        noise = filled.get(observable.noise, observable.noise)
        if isinstance(noise, float) and not 0 < noise < math.inf:
            raise ValueError(
                f"{place}: the noise of {x.observable} is {noise:g}, but must be positive."
            )
        start = next(y.start for y in self.experiments[x.experiment] if y.start > -math.inf)
        if not x.time >= start:
            raise ValueError(
                f"{place} has the time {x.time}, but its experiment starts at {start}."
            )
        columns = ("observableParameters", "noiseParameters")
        for column, given, needed in zip(
            columns, x.overrides, observable.placeholders, strict=True
        ):
            if len(given) != len(needed):
                raise ValueError(
                    f"{place} has {len(given)} {column}, but {x.observable} takes {len(needed)}."
                )

    def _check_names(self) -> None:
        network, names_in, targets = self.network, name_finder(), self.targets
        parameters = {*self.estimated, *self.fixed}
        known = {TIME, *network.initial, *network.rules, *parameters, *targets}
        used = set(network.initial)

        def check(formula: Formula, place: str, local: Iterable[str] = ()) -> None:
            used.update(names_in(formula))
            for name in sorted(names_in(formula).difference(local) - known):
                raise ValueError(
                    f"{place} uses {name}, which is in neither the model nor the parameter table."
                )

        for name, x in self.observables.items():
            local = [*x.placeholders[0], *x.placeholders[1], *self.observables]
            check(x.formula, f"The formula of {name}", local)
            check(x.noise, f"The noise formula of {name}", local)
        for formula in {z for x in self.measurements for y in x.overrides for z in y}:
            check(formula, "The measurement table")
        for name, periods in self.experiments.items():
            for formula in (x for period in periods for x in period.changes.values()):
                check(formula, f"A condition of {name}")
        for table, names in (("parameter", parameters), ("condition", targets)):
            for name in sorted(names - network.initial.keys()):
                if name in network.rules:
                    raise ValueError(
                        f"The {table} table sets {name}, but so does a rule of the model."
                    )
                if name not in used:
                    raise ValueError(
                        f"The {table} table sets {name}, but neither the model nor any formula "
                        "uses it. Check its spelling, or remove it."
                    )
        for name in sorted(parameters & targets):
            raise ValueError(f"Both the parameter table and a condition set {name}. Remove one.")

    def formulas(self) -> set[Formula]:
        """All those that are read during or after a solve."""
        observables = [(x.formula, x.noise) for x in self.observables.values()]
        overrides = {y for x in self.measurements for y in x.overrides}
        changes = [y.changes.values() for x in self.experiments.values() for y in x[1:]]
        return {x for group in (*observables, *overrides, *changes) for x in group}

    def rows_by(self, field: str) -> dict[str, np.ndarray]:
        """The positions of the measurements of each "observable", or of each "experiment"."""
        rows = defaultdict(list)
        for row, measurement in enumerate(self.measurements):
            rows[getattr(measurement, field)].append(row)
        return {name: np.array(own) for name, own in rows.items()}

    def column(self, field: str) -> np.ndarray:
        """That field of each measurement."""
        return np.array([getattr(x, field) for x in self.measurements])


def require_unique(ids: Iterable[str], table: str) -> None:
    for name, count in Counter(ids).items():
        if count > 1:
            raise ValueError(f"{table} has {name} {count} times, but once is needed.")


def require_spelling(columns: Any, standard: Any, table: str) -> None:
    """A table may have further columns, so one that is nearly a standard one would be ignored."""

    def essence(name: Any) -> str:
        return re.sub(r"\.\d+$|[^a-z]", "", str(name).lower()).removesuffix("s")

    meant = {essence(name): name for name in standard}
    for column in columns:
        if column not in standard and essence(column) in meant:
            raise ValueError(
                f"The {table} table has the column {column!r}. Is that {meant[essence(column)]}? "
                "It must be spelt just so, and stand once."
            )
