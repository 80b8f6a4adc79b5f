"""The study itself: its settings, and the variables that it fits and judges."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from itertools import chain
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pytensor.graph import Variable
from rich.progress import track

from pymc_probnum.diagnostics.compare import require_probability
from pymc_probnum.model_graph.coordinates import Coordinates, is_discrete
from pymc_probnum.model_graph.labels import variable_labels
from pymc_probnum.model_graph.log_density import Terms, informed_variables, log_densities
from pymc_probnum.model_graph.minibatch import refuse_minibatch
from pymc_probnum.model_graph.rewrite import free_parents
from pymc_probnum.model_graph.stochastic import refuse_diffusion
from pymc_probnum.model_graph.swap import Swap, marks, solver_noise
from pymc_probnum.workers import PerThread, checked_executor

from .refit import Refit, Task
from .report import CoverageStudy
from .simulation import simulated_datasets

MAX_PARAMETERS = 2000
MIN_DRAWS = 100
_CHUNK = 10  # data sets in one task


def coverage_study(
    model: pm.Model | None = None,
    truth: Mapping[str, Any] | None = None,
    *,
    n_datasets: int = 200,
    prob: float = 0.95,
    var_names: Sequence[str] | None = None,
    draws: int | None = None,
    reference: Swap | None = None,
    executor: Executor | None = None,
    progressbar: bool = True,
    random_seed: Any = None,
    mode: Any = None,
) -> CoverageStudy:
    """Simulate data with an accurate solver, refit the model to each set, and count the misses.

    The model is compiled once. Its own data give only the shapes and the missing entries. Each
    fit starts at the truth, so this judges the posterior there, not the search for it.

    Args:
        model: By default the model in context.
        truth: Values of free variables, by name. The others are drawn from the prior each time.
        n_datasets: How many data sets to simulate and fit.
        prob: The probability of the intervals, which are equal-tailed, and of the joint region,
            an ellipsoid on the unconstrained scale.
        var_names: The free variables to judge; by default all but the solver's noise.
        draws: If given, each fit is one chain of NUTS with this many draws, instead of Laplace's
            approximation.
        reference: From a forward model to the one that simulates; by default it is refined twice.
        executor: Any `concurrent.futures` executor, or Dask's `client.get_executor()`.
        progressbar: Whether to show progress.
        random_seed: Fixes the result, whatever the executor.
        mode: PyTensor's mode for the log-density.
    """
    model, executor = pm.modelcontext(model), checked_executor(executor)
    _require_settings(model, n_datasets, prob, draws)
    data = {rv: model.rvs_to_values[rv].type() for rv in model.observed_RVs}
    terms = log_densities(model, data=data)
    coordinates = Coordinates(model, _fitted_variables(model, terms))
    if coordinates.size > MAX_PARAMETERS:
        raise ValueError(
            f"The model has {coordinates.size} free numbers, but each fit forms their covariance "
            f"and the limit is {MAX_PARAMETERS}. Study a model with fewer subjects."
        )
    noise = solver_noise(model)
    judged = [rv for rv in coordinates.variables if rv not in noise]
    if var_names is not None:
        names = [var_names] if isinstance(var_names, str) else var_names
        judged = _named(coordinates, names, "var_names")
    given = {} if truth is None else dict(truth)
    known = dict.fromkeys(noise, 0)
    known |= zip(_named(coordinates, given, "truth"), given.values(), strict=True)

    rng = np.random.default_rng(random_seed)
    reference = reference or (lambda forward: forward.refined().refined())
    starts, datasets = simulated_datasets(coordinates, reference, known, n_datasets, rng)
    refit = Refit(coordinates, terms, list(data.values()), judged, prob, draws, mode)
    tasks = list(zip(starts, datasets, rng.integers(2**31, size=n_datasets), strict=True))
    fits = _fit_all(refit, tasks, executor)
    rows = list(track(fits, "Refitting", len(tasks), disable=not progressbar))
    columns = {name: np.array([row[name] for row in rows]) for name in rows[0]}
    variables = {name: (("dataset", "parameter")[: x.ndim], x) for name, x in columns.items()}
    labels = [label for rv in judged for label in variable_labels(model, rv)]
    return CoverageStudy(xr.Dataset(variables, coords={"parameter": labels}), prob)


def _require_settings(model: pm.Model, n_datasets: int, prob: float, draws: int | None) -> None:
    if not model.observed_RVs or not marks(model):
        raise ValueError(
            "coverage_study simulates the model's observed variables from its forward models, so "
            "it needs one of each. A Potential, or a CustomDist with only a log-density, cannot be "
            "simulated."
        )
    refuse_minibatch(model, "simulating a data set")
    refuse_diffusion(model, "coverage_study")
    require_probability(prob)
    if n_datasets < 1:
        raise ValueError(f"`n_datasets` is {n_datasets}, but must be at least 1.")
    if draws is not None and draws < MIN_DRAWS:
        raise ValueError(f"`draws` is {draws}, but an interval needs at least {MIN_DRAWS}.")


def _fitted_variables(model: pm.Model, terms: Terms) -> list[Variable]:
    """The free variables, less the discrete ones that drop out, such as imputed counts."""
    informed = informed_variables(model, terms)
    if discrete := [rv.name for rv in informed if is_discrete(rv)]:
        raise ValueError(
            f"The data depend on the discrete variables {discrete}, but coverage_study follows "
            "gradients and judges ellipsoids. Sum them out, as pm.Mixture does, or fix them with "
            "pm.do."
        )
    fitted: list[Variable] = []
    for rv in model.free_RVs:
        if not is_discrete(rv) and set(free_parents(model, [terms[rv]])) <= {
            rv,
            *informed,
            *fitted,
        }:
            fitted.append(rv)
    if not fitted:
        raise ValueError("The model has no continuous free variable, so it has no interval.")
    return fitted


def _named(coordinates: Coordinates, names: Any, argument: str) -> list[Variable]:
    free = {rv.name: rv for rv in coordinates.variables}
    if unknown := [name for name in names if name not in free]:
        raise ValueError(f"`{argument}` names {unknown}, but the free variables are {list(free)}.")
    return [free[name] for name in names]


def _fit_all(refit: Refit, tasks: list[Task], executor: Executor | None) -> Iterator[dict]:
    if executor is None:
        return map(refit, tasks)
    # Not every executor's `map` takes a chunk size, and each task carries the compiled density.
    chunks = [tasks[i : i + _CHUNK] for i in range(0, len(tasks), _CHUNK)]
    return chain.from_iterable(executor.map(PerThread(refit.each), chunks))
