"""Reads the tables of PEtab's version 1."""

import math
from collections.abc import Mapping
from functools import cache
from typing import Any

import pandas as pd

from pymc_probnum.petab.formula import Formula, name_finder
from pymc_probnum.petab.network import Network
from pymc_probnum.petab.priors import SCALES, ParameterPrior
from pymc_probnum.petab.problem import (
    Measurement,
    Observable,
    Period,
    PetabProblem,
    require_spelling,
    require_unique,
)

from .mathematics import from_table

# The columns that each table must have, and those that it may.
_COLUMNS = {
    "measurement": (
        ("observableId", "simulationConditionId", "time", "measurement"),
        ("preequilibrationConditionId", "observableParameters", "noiseParameters"),
    ),
    "observable": (
        ("observableId", "observableFormula", "noiseFormula"),
        ("observableTransformation", "noiseDistribution"),
    ),
    "parameter": (
        ("parameterId", "parameterScale", "estimate"),
        (
            "lowerBound",
            "upperBound",
            "nominalValue",
            "objectivePriorType",
            "objectivePriorParameters",
        ),
    ),
    "condition": (("conditionId",), ()),
}
_PRIORS = {
    f"{prefix}{family.title() if prefix else family}": (family, scale)
    for prefix, scale in (("", "lin"), ("log", "log"), ("parameterScale", None))
    for family in ("uniform", "normal", "laplace")
    if (prefix, family) != ("log", "uniform")
}


class _TableRow:
    """Its cells by column, with None for an empty one, and errors that say where they are."""

    def __init__(self, cells: Mapping[str, Any], place: str) -> None:
        stripped = {key: x.strip() if isinstance(x, str) else x for key, x in cells.items()}
        self.cells = {key: x for key, x in stripped.items() if not (pd.isna(x) or x == "")}
        self.place = place

    def _wrong(self, column: str, needed: str) -> ValueError:
        found = f"{self.cells[column]!r} as" if column in self.cells else "no"
        return ValueError(f"{self.place} has {found} {column}, but {needed} is needed.")

    def name(self, column: str) -> str:
        if column not in self.cells:
            raise self._wrong(column, "an id")
        return str(self.cells[column])

    def number(self, column: str, default: Any = None) -> float:
        try:
            return float(self.cells.get(column, default))
        except (TypeError, ValueError):
            raise self._wrong(column, "a number") from None

    def numbers(self, column: str) -> tuple[float, ...]:
        try:
            return (
                tuple(map(float, str(self.cells[column]).split(";")))
                if column in self.cells
                else ()
            )
        except ValueError:
            raise self._wrong(column, "a list of numbers with ; between them") from None

    def choice(self, column: str, options: Any, default: Any = None) -> Any:
        if (value := self.cells.get(column, default)) not in options:
            raise self._wrong(column, f"one of {', '.join(map(str, options))}")
        return value

    def formula(self, column: str) -> Formula:
        return self._read(self.cells.get(column), column)

    def formulas(self, column: str) -> tuple[Formula, ...]:
        if not isinstance(cell := self.cells.get(column), str):
            return () if cell is None else (float(cell),)
        return tuple(self._read(part, column) for part in cell.split(";"))

    def _read(self, cell: Any, column: str) -> Formula:
        try:
            return _parsed(cell)
        except ValueError:
            return from_table(cell, f"In {self.place.lower()}, {column}")


@cache
def _parsed(cell: Any) -> Formula:
    """Most cells recur, and most are numbers."""
    try:
        return float(cell)
    except (TypeError, ValueError):
        return from_table(cell, "A cell")


def _rows(frame: pd.DataFrame | None, table: str) -> list[_TableRow]:
    if frame is None:
        raise ValueError(f"The problem has no {table} table.")
    frame = frame.reset_index(drop=frame.index.name is None)
    required, optional = _COLUMNS[table]
    require_spelling(frame.columns, (*required, *optional), table)
    if missing := [name for name in required if name not in frame.columns]:
        raise ValueError(
            f"The {table} table has the columns {[*frame.columns]}, but lacks {missing[0]}. "
            "Columns are named in the first line, with tabs between them."
        )
    rows = [
        _TableRow(cells, f"Row {i} of the {table} table")
        for i, cells in enumerate(frame.to_dict("records"), 1)
    ]
    rows = [row for row in rows if row.cells]
    if table != "measurement":
        require_unique((row.name(required[0]) for row in rows), f"The {table} table")
    return rows


def read_version1(problem: Any, network: Network) -> PetabProblem:
    """From a `petab.v1.Problem`."""
    estimated, fixed = {}, {}
    for row in _rows(problem.parameter_df, "parameter"):
        if row.choice("estimate", (0, 1)):
            estimated[row.name("parameterId")] = _prior(row)
        else:
            fixed[row.name("parameterId")] = row.number("nominalValue")
    observables = {
        row.name("observableId"): _observable(row)
        for row in _rows(problem.observable_df, "observable")
    }
    conditions = {
        row.name("conditionId"): _changes(row) for row in _rows(problem.condition_df, "condition")
    }
    experiments = {name: [Period(0.0, changes)] for name, changes in conditions.items()}
    measurements = []
    for row in _rows(problem.measurement_df, "measurement"):
        experiment = _condition(row, "simulationConditionId", conditions)
        if "preequilibrationConditionId" in row.cells:
            first, second = _condition(row, "preequilibrationConditionId", conditions), experiment
            experiments[experiment := f"{first}:{second}"] = [
                Period(-math.inf, conditions[first]),
                Period(0.0, conditions[second], resets_constants=True),
            ]
        measurements.append(
            Measurement(
                observable=row.name("observableId"),
                experiment=experiment,
                time=row.number("time"),
                value=row.number("measurement"),
                overrides=(row.formulas("observableParameters"), row.formulas("noiseParameters")),
            )
        )
    return PetabProblem(network, estimated, fixed, experiments, observables, measurements)


def _condition(row: _TableRow, column: str, conditions: Mapping[str, Any]) -> str:
    if (name := row.name(column)) not in conditions:
        raise ValueError(f"{row.place} has the condition {name!r}, which is not defined.")
    return name


def _changes(row: _TableRow) -> dict[str, Formula]:
    changes = {x: row.formula(x) for x in row.cells if x not in ("conditionId", "conditionName")}
    return {name: value for name, value in changes.items() if value == value}  # NaN changes nothing


def _prior(row: _TableRow) -> ParameterPrior:
    scale = row.choice("parameterScale", SCALES)
    family, prior_scale = _PRIORS[
        row.choice("objectivePriorType", _PRIORS, "parameterScaleUniform")
    ]
    return ParameterPrior.of(
        row.name("parameterId"),
        family=family,
        parameters=row.numbers("objectivePriorParameters"),
        prior_scale=prior_scale or scale,
        scale=scale,
        bounds=(row.number("lowerBound"), row.number("upperBound")),
        nominal=row.number("nominalValue", math.nan),
    )


def _observable(row: _TableRow) -> Observable:
    formula, noise = row.formula("observableFormula"), row.formula("noiseFormula")
    names = name_finder()(formula) | name_finder()(noise)

    def placeholders(kind: str) -> tuple[str, ...]:
        found: list[str] = []
        while (name := f"{kind}Parameter{len(found) + 1}_{row.name('observableId')}") in names:
            found.append(name)
        return tuple(found)

    return Observable(
        formula=formula,
        noise=noise,
        scale=row.choice("observableTransformation", SCALES, "lin"),
        is_laplace=row.choice("noiseDistribution", ("normal", "laplace"), "normal") == "laplace",
        placeholders=(placeholders("observable"), placeholders("noise")),
    )
