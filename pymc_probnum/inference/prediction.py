"""After an `InflatedNormal` fit: the solution given the data, forecasts, and held-out densities."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pytensor.tensor import TensorVariable

from pymc_probnum.coercion import as_array
from pymc_probnum.distributions import Observation
from pymc_probnum.forward import unlabelled
from pymc_probnum.inputs import current_shape, current_value
from pymc_probnum.model_graph.labels import axes_of, posterior_of
from pymc_probnum.model_graph.minibatch import refuse_minibatch
from pymc_probnum.model_graph.posterior import aligned_posterior, at_posterior
from pymc_probnum.model_graph.swap import inflated_variables, reconnected


def sample_solution(
    idata: xr.DataTree,
    model: pm.Model | None = None,
    *,
    times: Any = None,
    per_row: Any = None,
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
        per_row: The values of those rows, in the form that the `InflatedNormal` was given.
        var_name: Which `InflatedNormal`, if the model has several.
        random_seed: Fixes the draws.
        mode: PyTensor's mode.

    Returns:
        A tree for `idata.update`. Its group `solution` holds the whole state, and `predictions`
        new measurements of it, unless the times are new and those need what only the data's rows
        have: an array of `sigma`, or a `per_row` that is not given here.
    """
    model = pm.modelcontext(model)
    candidates = [rv for rv in _observed_inflated(model) if var_name in (None, rv.name)]
    if len(candidates) != 1:
        names = [rv.name for rv in _observed_inflated(model)]
        raise ValueError(f"`var_name` is {var_name!r}, but must be one of {names}.")
    (rv,) = candidates
    data = _data(model, rv)
    seen = rv.owner.op.law.near(data)
    replicates = (current_shape(data) or ())[: data.ndim - seen.mean.ndim]
    each = [_given(seen, data[i] if i else data, times, per_row) for i in np.ndindex(replicates)]
    outputs = {group: _arranged([x[group] for x in each], replicates) for group in each[0]}
    graphs = reconnected(outputs.values(), rv.owner)
    drawn = at_posterior(model, graphs, idata, random_seed=random_seed, mode=mode)
    groups, row = {}, len(replicates)
    for group, values in zip(outputs, drawn, strict=True):
        dims, coords = axes_of(model, rv, values.ndim - 2)
        if group == "solution" and seen.observe is not None:  # shares only the data's rows
            dims[row + 1 :] = [f"state_dim_{i}" for i in range(len(dims) - row - 1)]
            coords = {dim: x for dim, x in coords.items() if dim in dims}
        if times is not None:
            coords.pop(dims[row], None)
            dims[row], labels = _rows(times)
            coords |= labels
        groups[group] = _dataset(idata, rv, values, dims, coords)
    return xr.DataTree.from_dict(groups)


def _given(
    seen: Observation, data: TensorVariable, times: Any, per_row: Any
) -> dict[str, TensorVariable]:
    """A solution given one replicate's data, and measurements of it if enough is known of them."""
    forward = seen.forward.fitted_to(data)
    path = forward.conditioned(seen.noise, data, seen.sigma_given(data), seen.observe, times)
    if per_row is not None:
        seen = seen.with_row_values(per_row, path)
    lacks_values = per_row is None and seen.varies_by_row
    if times is not None and (lacks_values or _has_rows(seen.sigma, data)):
        return {"solution": path}
    measured = forward.measured(path, seen.observe)
    return {"solution": path, "predictions": pm.Normal.dist(measured, seen.sigma_at(measured))}


def _has_rows(sigma: Any, data: TensorVariable) -> bool:
    return not callable(sigma) and sigma.ndim == data.ndim and sigma.type.shape[0] != 1


def _arranged(parts: list[TensorVariable], replicates: tuple[int, ...]) -> TensorVariable:
    return pt.split_dims(pt.stack(parts), replicates, axis=0) if replicates else parts[0]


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
    its other entries. Other variables get PyMC's terms.

    Unlike `pm.compute_log_likelihood`, this takes data with missing entries. The rest are then
    listed along one dimension, `{name}_entry`.

    Returns:
        `idata` itself.
    """
    model = pm.modelcontext(model)
    inflated = _observed_inflated(model)
    refuse_minibatch(model, "leaving one out")
    observed = {rv.owner: _data(model, rv) for rv in inflated}
    terms = [
        reconnected([node.op.law.near(data).held_out_logp(data)], node)[0]
        for node, data in observed.items()
    ]
    datasets = []
    for rv, values in zip(inflated, at_posterior(model, terms, idata, mode=mode), strict=True):
        dims, coords = axes_of(model, rv, rv.ndim)
        dataset = _dataset(idata, rv, values, dims, coords)
        if (gaps := np.isnan(np.asarray(current_value(_data(model, rv))))).any():
            entry = f"{rv.name}_entry"
            listed = dataset.stack({entry: dims}).reset_index(entry).isel({entry: ~gaps.ravel()})
            dataset = listed.rename({dim: f"{entry}_{dim}" for dim in dims})
        datasets.append(dataset)
    if others := [rv.name for rv in model.observed_RVs if rv not in inflated]:
        datasets.append(_pymc_terms(idata, model, others))
    idata["log_likelihood"] = xr.merge(datasets, compat="no_conflicts", join="exact")
    return idata


def _pymc_terms(idata: xr.DataTree, model: pm.Model, names: list[str]) -> xr.Dataset:
    fit = xr.DataTree.from_dict({"posterior": aligned_posterior(model, idata)})
    # PyMC copies the model, which it refuses to do for one with an `initval`.
    initvals, model.rvs_to_initial_values = model.rvs_to_initial_values, {}
    try:
        return pm.compute_log_likelihood(
            fit, var_names=names, model=model, extend_inferencedata=False, progressbar=False
        )
    finally:
        model.rvs_to_initial_values = initvals


def _observed_inflated(model: pm.Model) -> list[TensorVariable]:
    found = [rv for rv in inflated_variables(model) if rv in model.observed_RVs]
    if not found:
        raise ValueError(
            "The model has no observed InflatedNormal, outside a mixture or the like. For those, "
            "solve() and RandomSolution, use pm.sample_posterior_predictive and "
            "pm.compute_log_likelihood."
        )
    return found


def _data(model: pm.Model, rv: TensorVariable) -> TensorVariable:
    return unlabelled(model.rvs_to_values[rv]).astype("float64")


def _dataset(
    idata: xr.DataTree, rv: TensorVariable, values: np.ndarray, dims: list[str], coords: dict
) -> xr.Dataset:
    posterior = posterior_of(idata)
    numbered = {dim: np.arange(n) for dim, n in zip(dims, values.shape[2:], strict=True)}
    coords = numbered | coords | {dim: posterior[dim] for dim in ("chain", "draw")}
    return xr.Dataset({rv.name: (("chain", "draw", *dims), values)}, coords)
