"""After an `InflatedNormal` fit: the solution given the data, forecasts, and held-out densities."""

from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pytensor.tensor import TensorVariable

from pymc_probnum.coercion import as_array
from pymc_probnum.distributions import Observation
from pymc_probnum.forward import unlabelled
from pymc_probnum.inputs import current_value
from pymc_probnum.model_graph.labels import axes_of, posterior_of
from pymc_probnum.model_graph.minibatch import has_minibatch
from pymc_probnum.model_graph.posterior import at_posterior
from pymc_probnum.model_graph.swap import inflated_variables, reconnected


def sample_solution(
    idata: xr.DataTree,
    model: pm.Model | None = None,
    *,
    times: Any = None,
    var_name: str | None = None,
    random_seed: Any = None,
    mode: Any = None,
) -> xr.DataTree:
    """One draw of the solution, given the data, for each draw of the parameters.

    `pm.sample_posterior_predictive` draws the solver's noise afresh. Here it is conditioned on the
    data, so the paths pass by them, and forecasts continue from there.

    Args:
        idata: The fit.
        model: By default the model in context.
        times: Where to give the solution, within the data's span or past it; by default at the
            data. For a batch, `(times, subject)`.
        var_name: Which `InflatedNormal`, if the model has several.
        random_seed: Fixes the draws.
        mode: PyTensor's mode.

    Returns:
        A tree for `idata.update`. Its group `solution` holds the whole state, and `predictions`
        new measurements of it, unless `sigma` differs by time and the times are new.
    """
    model = pm.modelcontext(model)
    candidates = [rv for rv in _observed_inflated(model) if var_name in (None, rv.name)]
    if len(candidates) != 1:
        names = [rv.name for rv in _observed_inflated(model)]
        raise ValueError(f"`var_name` is {var_name!r}, but must be one of {names}.")
    (rv,) = candidates
    seen, data, sigma = _observation(model, rv)
    path = seen.forward.conditioned(seen.noise, data, sigma, seen.observe, times)
    outputs = {"solution": path}
    if times is None or seen.sigma.ndim < data.ndim or seen.sigma.type.shape[0] == 1:
        outputs["predictions"] = pm.Normal.dist(
            seen.forward.measured(path, seen.observe), seen.sigma
        )
    graphs = reconnected(outputs.values(), rv.owner)
    drawn = at_posterior(model, graphs, idata, random_seed=random_seed, mode=mode)
    groups = {}
    for group, values in zip(outputs, drawn, strict=True):
        dims, coords = axes_of(model, rv, values.ndim - 2)
        if group == "solution" and seen.observe is not None:  # shares only the data's rows
            dims[1:] = [f"state_dim_{i}" for i in range(len(dims) - 1)]
            coords = {dim: x for dim, x in coords.items() if dim in dims}
        if times is not None:
            coords.pop(dims[0], None)
            dims[0], labels = _rows(times)
            coords |= labels
        groups[group] = _dataset(idata, rv, values, dims, coords)
    return xr.DataTree.from_dict(groups)


def _rows(times: Any) -> tuple[str, dict[str, Any]]:
    """The dimension along which new times lie, and its labels."""
    if isinstance(times, tuple) and len(times) == 2 and np.ndim(times[0]) > 0:
        dim, labels = "row", {"time": times[0], "subject": times[1]}
    else:
        dim, labels = "time", {"time": times}
    return dim, {name: (dim, as_array(x, name).ravel()) for name, x in labels.items()}


def compute_log_likelihood(
    idata: xr.DataTree, model: pm.Model | None = None, *, mode: Any = None
) -> xr.DataTree:
    """Add the `log_likelihood` group with which `az.loo` leaves out one measurement at a time.

    For an `InflatedNormal`, each term is the density of one entry given the parameters and all
    its other entries. `pm.compute_log_likelihood` gives it only those before, which sum to the
    joint density but are not what `az.loo` assumes. Other variables get PyMC's terms.

    If entries are missing, the rest are listed along one dimension, `{name}_entry`.

    Returns:
        `idata` itself.
    """
    model = pm.modelcontext(model)
    inflated = _observed_inflated(model)
    terms = [
        reconnected([_given_the_rest(*_observation(model, rv))], rv.owner)[0] for rv in inflated
    ]
    datasets = []
    for rv, values in zip(inflated, at_posterior(model, terms, idata, mode=mode), strict=True):
        dims, coords = axes_of(model, rv, rv.ndim)
        dataset = _dataset(idata, rv, values, dims, coords)
        if (gaps := np.isnan(np.asarray(current_value(model.rvs_to_values[rv])))).any():
            entry = f"{rv.name}_entry"
            listed = dataset.stack({entry: dims}).reset_index(entry).isel({entry: ~gaps.ravel()})
            dataset = listed.rename({dim: f"{entry}_{dim}" for dim in dims})
        datasets.append(dataset)
    if others := [rv.name for rv in model.observed_RVs if rv not in inflated]:
        options = {"model": model, "extend_inferencedata": False, "progressbar": False}
        datasets.append(pm.compute_log_likelihood(idata, var_names=others, **options))
    idata["log_likelihood"] = xr.merge(datasets, compat="no_conflicts", join="exact")
    return idata


def _given_the_rest(
    seen: Observation, data: TensorVariable, sigma: TensorVariable
) -> TensorVariable:
    """Every leave-one-out density of a Gaussian, from one gradient of its log-density.

    With precision P, the gradient in the data is g = -P (data - mean), and that in an entry's
    `sigma` is sigma (g^2 - P_ii).
    """
    data, sigma = data.copy(), sigma.copy()
    logp = seen.forward.linearised_logp(seen.noise, data, sigma, seen.observe).sum()
    score, by_sigma = pt.grad(logp, [data, sigma])
    precision = score**2 - by_sigma / sigma
    return (pt.log(precision / (2 * np.pi)) - score**2 / precision) / 2


def _observed_inflated(model: pm.Model) -> list[TensorVariable]:
    if has_minibatch(model.observed_RVs + [model.rvs_to_values[rv] for rv in model.observed_RVs]):
        raise ValueError(
            "The model sees random rows of its data, through pm.Minibatch, but this needs them "
            "all. Build the model again with the whole data, and pass that with the same fit."
        )
    found = [rv for rv in inflated_variables(model) if rv in model.observed_RVs]
    if not found:
        raise ValueError(
            "The model has no observed InflatedNormal. For solve() and RandomSolution, use "
            "pm.sample_posterior_predictive and pm.compute_log_likelihood."
        )
    return found


def _observation(
    model: pm.Model, rv: TensorVariable
) -> tuple[Observation, TensorVariable, TensorVariable]:
    """What `rv` observes, its data, and a `sigma` for each entry."""
    seen, data = rv.owner.op.observation, unlabelled(model.rvs_to_values[rv]).astype("float64")
    seen = replace(seen, forward=seen.forward.fitted_to(data))
    return seen, data, pt.broadcast_to(seen.sigma, data.shape)


def _dataset(
    idata: xr.DataTree, rv: TensorVariable, values: np.ndarray, dims: list[str], coords: dict
) -> xr.Dataset:
    posterior = posterior_of(idata)
    numbered = {dim: np.arange(n) for dim, n in zip(dims, values.shape[2:], strict=True)}
    coords = numbered | coords | {dim: posterior[dim] for dim in ("chain", "draw")}
    return xr.Dataset({rv.name: (("chain", "draw", *dims), values)}, coords)
