"""After an `InflatedNormal` fit: the solution given the data, forecasts, and held-out densities."""

from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pymc.backends.arviz import coords_and_dims_for_inferencedata
from pytensor.tensor import TensorVariable

from pymc_probnum.distributions import Observation
from pymc_probnum.inputs import as_array, current_value
from pymc_probnum.model_graph.swap import at_draws, inflated_variables, posterior_of, reconnected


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
    graphs = dict(zip(outputs, reconnected([*outputs.values()], rv), strict=True))
    groups = {}
    for group, values in at_draws(model, graphs, idata, random_seed=random_seed, mode=mode).items():
        is_measured = group == "predictions" or seen.observe is None
        dims, coords = _axes(model, rv, values.ndim - 2, is_measured)
        if times is not None:
            coords.pop(dims[0], None)
            labels = zip(("time", "subject"), times if _is_pair(times) else [times], strict=False)
            dims[0] = "row" if _is_pair(times) else "time"
            coords |= {name: (dims[0], as_array(x, name).ravel()) for name, x in labels}
        groups[group] = _dataset(idata, rv, values, dims, coords)
    return xr.DataTree.from_dict(groups)


def _is_pair(times: Any) -> bool:
    return isinstance(times, tuple) and len(times) == 2 and np.ndim(times[0]) > 0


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
    terms = {rv.name: reconnected(_given_the_rest(*_observation(model, rv)), rv) for rv in inflated}
    values, datasets = at_draws(model, terms, idata, mode=mode), []
    for rv in inflated:
        dims, coords = _axes(model, rv, rv.ndim, is_measured=True)
        dataset = _dataset(idata, rv, values[rv.name], dims, coords)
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
    seen, data = rv.owner.op.observation, model.rvs_to_values[rv].astype("float64")
    seen = replace(seen, forward=seen.forward.fitted_to(data))
    return seen, data, pt.broadcast_to(seen.sigma, data.shape)


def _axes(
    model: pm.Model, rv: TensorVariable, ndim: int, is_measured: bool
) -> tuple[list[str], dict[str, Any]]:
    """Dimensions and coordinates. A state not measured whole shares only the data's rows."""
    coords, named = coords_and_dims_for_inferencedata(model)
    given = [*named.get(rv.name, ()), *[None] * ndim]
    dims = [given[i] or f"{rv.name}_dim_{i}" for i in range(ndim)]
    if not is_measured:
        dims[1:] = [f"state_dim_{i}" for i in range(ndim - 1)]
    return dims, {dim: coords[dim] for dim in dims if dim in coords}


def _dataset(
    idata: xr.DataTree, rv: TensorVariable, values: np.ndarray, dims: list[str], coords: dict
) -> xr.Dataset:
    posterior = posterior_of(idata)
    numbered = {dim: np.arange(n) for dim, n in zip(dims, values.shape[2:], strict=True)}
    coords = numbered | coords | {dim: posterior[dim] for dim in ("chain", "draw")}
    return xr.Dataset({rv.name: (("chain", "draw", *dims), values)}, coords)
