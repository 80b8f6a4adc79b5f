"""A PEtab problem as a PyMC model."""

import math
from collections import Counter
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pymc_probnum.ode.methods import Auto, Method

from .files import read_problem
from .formula import call
from .problem import PetabProblem
from .simulation import Simulation
from .variables import measured_variable, parameter_variable
from .worksheet import Cells

DEFAULT_METHOD = Auto()


def from_petab(problem: Any, *, method: Method = DEFAULT_METHOD) -> pm.Model:
    """The posterior of a PEtab problem, of version 1 or 2, with an SBML model.

    Each estimated parameter is a scalar free variable named by its id, on its `parameterScale`,
    and starts at its nominal value. `measurement` is the observed variable, and `simulation` the
    observables' values. Both follow the measurement table along the dim `row`.

    Args:
        problem: The path of the problem's YAML file, a `petab.v1.Problem` or a `petab.v2.Problem`.
        method: How to solve the model's equations.

    Raises:
        NotImplementedError: For a feature that is not supported, which it names.
    """
    problem = read_problem(problem)
    for name in sorted(problem.estimated.keys() & {"chain", "draw"}):
        raise ValueError(
            f"The parameter {name} has the name of a dimension of every fit, which would leave it "
            "out. Give it another id."
        )
    row, simulation, measurement = (
        _unused(name, problem) for name in ("row", "simulation", "measurement")
    )
    with pm.Model(coords={row: _labels(problem)}, model=None) as model:
        variables = [parameter_variable(*item) for item in problem.estimated.items()]
        parameters = pt.stack(variables) if variables else pt.zeros(0)
        value, centre, width = predictions(problem, parameters, method)
        pm.Deterministic(simulation, value, dims=row)
        observables = [problem.observables[x.observable] for x in problem.measurements]
        measured_variable(
            measurement,
            centre,
            width,
            is_log=np.array([x.scale != "lin" for x in observables]),
            is_laplace=np.array([x.is_laplace for x in observables]),
            observed=problem.column("value"),
            dims=row,
        )
    return model


def predictions(
    problem: PetabProblem, parameters: TensorVariable, method: Method
) -> list[TensorVariable]:
    """Each measurement's simulated value, and the centre and width of its noise.

    Where that noise is on a logarithmic scale, these two are in natural logarithms.
    """
    simulation = Simulation(problem, parameters, method)
    cells = np.zeros((3, len(problem.measurements)), int)
    for name, rows in problem.rows_by("observable").items():
        for whole, part in zip(cells, _observed(simulation, name, rows), strict=True):
            whole[rows] = part
    return simulation.sheet.tensors(*cells)


def _observed(simulation: Simulation, name: str, rows: np.ndarray) -> list[Cells]:
    problem, sheet, model_values = simulation.problem, simulation.sheet, simulation.at(rows)
    observable = problem.observables[name]
    overrides = np.array([sum(problem.measurements[i].overrides, ()) for i in rows], object)
    filled = {}
    for placeholder, column in zip(sum(observable.placeholders, ()), overrides.T, strict=True):
        cells = {x: np.broadcast_to(model_values(x), rows.shape) for x in dict.fromkeys(column)}
        filled[placeholder] = np.array([cells[x][i] for i, x in enumerate(column)])
    taken = {*filled, *problem.network.initial, *problem.network.rules}
    others = {key: x.formula for key, x in problem.observables.items() if key not in taken}
    value = sheet.evaluator(lambda x: filled[x] if x in filled else model_values(x), others)
    noise = sheet.evaluator(lambda x: value(observable.formula if x == name else x))
    centre = observable.formula if observable.scale == "lin" else call("log", observable.formula)
    width = call("multiply", observable.noise, math.log(10) if observable.scale == "log10" else 1.0)
    return [value(observable.formula), value(centre), noise(width)]


def _unused(name: str, problem: PetabProblem) -> str:
    return _unused(f"{name}_", problem) if name in problem.estimated else name


def _labels(problem: PetabProblem) -> list[str]:
    """Such as "pErk, control, t=5", and for its replicate "pErk, control, t=5 (2)"."""
    labels, seen = [], Counter[str]()
    for x in problem.measurements:
        label = ", ".join(filter(None, [x.observable, x.experiment, f"t={x.time:g}"]))
        seen[label] += 1
        labels.append(label if seen[label] == 1 else f"{label} ({seen[label]})")
    return labels
