"""Reads the tables of PEtab's version 2."""

import math
from collections.abc import Mapping
from typing import Any

from pymc_probnum.petab.formula import Formula
from pymc_probnum.petab.network import Network
from pymc_probnum.petab.priors import ParameterPrior, on_scale
from pymc_probnum.petab.problem import (
    Measurement,
    Observable,
    Period,
    PetabProblem,
    require_spelling,
    require_unique,
)

from .mathematics import from_table

_OF_VERSION_1 = {
    "observableTransformation",
    "objectivePriorType",
    "simulationConditionId",
    "preequilibrationConditionId",
}


def read_version2(problem: Any, network: Network) -> PetabProblem:
    """From a `petab.v2.Problem`."""
    _check_tables(problem)
    conditions = {x.id: x.changes for x in problem.conditions}
    experiments = {x.id: _periods(x, conditions) for x in problem.experiments}
    # Conditions that no experiment uses still make their parameters known.
    spare = {
        f"<{name}>": [Period(0.0, _changes(changes, f"The condition {name}"))]
        for name, changes in conditions.items()
    }
    return PetabProblem(
        network=network,
        estimated={x.id: _prior(x) for x in problem.parameters if x.estimate},
        fixed={x.id: float(x.nominal_value) for x in problem.parameters if not x.estimate},
        experiments={"": [Period(0.0, {})], **experiments, **spare},
        observables={x.id: _observable(x) for x in problem.observables},
        measurements=[_measurement(x) for x in problem.measurements],
    )


def _check_tables(problem: Any) -> None:
    for table in ("parameter", "observable", "condition", "experiment"):
        require_unique((x.id for x in getattr(problem, f"{table}s")), f"The {table} table")
    for table in ("parameter", "observable", "measurement"):
        rows = getattr(problem, f"{table}s")
        extra = {column for row in rows for column in row.model_extra or ()}
        standard = [x.alias for row in rows[:1] for x in type(row).model_fields.values()]
        require_spelling(sorted(extra), standard, table)
        for column in sorted(extra & _OF_VERSION_1):
            if any(
                (x := row.model_extra.get(column)) == x and x not in (None, "", "lin")
                for row in rows
            ):
                raise ValueError(
                    f"The {table} table has the column {column}, which belongs to version 1 of "
                    "PEtab. Convert the problem with petab.v2.petab1to2."
                )


def _periods(experiment: Any, conditions: Mapping[str, Any]) -> list[Period]:
    periods = []
    for start in sorted({x.time for x in experiment.periods}):
        place = f"At time {start:g}, the experiment {experiment.id}"
        names = [name for x in experiment.periods if x.time == start for name in x.condition_ids]
        for name in names:
            if name not in conditions:
                raise ValueError(f"{place} has the condition {name!r}, which is not defined.")
        changes = [x for name in names for x in conditions[name]]
        periods.append(Period(start, _changes(changes, place)))
    if all(period.start == -math.inf for period in periods):
        periods.append(Period(0.0, {}))
    return periods


def _changes(changes: list[Any], place: str) -> dict[str, Formula]:
    require_unique((x.target_id for x in changes), place)
    return {
        x.target_id: from_table(x.target_value, f"The targetValue of {x.target_id}")
        for x in changes
    }


def _prior(x: Any) -> ParameterPrior:
    prefix, _, family = str(x.prior_distribution or "uniform").rpartition("-")
    parameters = tuple(x.prior_parameters)
    if (prefix, family) == ("log", "uniform"):  # its parameters alone are not logarithms
        parameters = tuple(on_scale(value, "log") for value in parameters)
    return ParameterPrior.of(
        x.id,
        family=family,
        parameters=parameters,
        prior_scale=prefix or "lin",
        scale="lin",
        bounds=(x.lb, x.ub),
        nominal=math.nan if x.nominal_value is None else x.nominal_value,
    )


def _observable(x: Any) -> Observable:
    prefix, _, family = str(x.noise_distribution).rpartition("-")
    return Observable(
        formula=from_table(x.formula, f"The formula of {x.id}"),
        noise=from_table(x.noise_formula, f"The noise formula of {x.id}"),
        scale=prefix or "lin",
        is_laplace=family == "laplace",
        placeholders=(
            tuple(y.name for y in x.observable_placeholders),
            tuple(y.name for y in x.noise_placeholders),
        ),
    )


def _measurement(x: Any) -> Measurement:
    overrides = (
        tuple(from_table(y, "An entry of observableParameters") for y in x.observable_parameters),
        tuple(from_table(y, "An entry of noiseParameters") for y in x.noise_parameters),
    )
    return Measurement(x.observable_id, x.experiment_id or "", x.time, x.measurement, overrides)
