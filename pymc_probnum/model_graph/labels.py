"""The dimensions and labels of a model's variables, and of a fit's."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from pymc.backends.arviz import coords_and_dims_for_inferencedata
from pytensor.graph import Variable

from pymc_probnum.coercion import as_array
from pymc_probnum.forward import unlabelled
from pymc_probnum.inputs import current_shape


def posterior_of(idata: Any) -> xr.Dataset:
    """The draws in a fit's `posterior` group, or in a Dataset that is given itself."""
    if isinstance(idata, xr.Dataset):
        return idata
    if not isinstance(idata, xr.DataTree):
        raise TypeError(f"`idata` is a {type(idata).__name__}; pass what pm.sample returned.")
    if "posterior" in idata.children:
        return idata["posterior"].to_dataset()
    if {"chain", "draw"} <= set(idata.dims):
        return idata.to_dataset()
    raise ValueError(f"`idata` has no posterior group, only {list(idata.children)}.")


def in_order(data: xr.Dataset, coords: Mapping[Any, Any]) -> xr.Dataset:
    """`data`, reordered along each dimension that has the labels of `coords` in another order."""
    for dim, labels in coords.items():
        if labels is None or dim not in data.indexes or not data.indexes[dim].is_unique:
            continue
        places = data.indexes[dim].get_indexer(pd.Index(list(labels)))
        if np.array_equal(np.sort(places), np.arange(data.sizes[dim])):
            data = data.isel({dim: places})
    return data


def axes_of(model: pm.Model, var: Variable, ndim: int) -> tuple[list[str], dict[str, Any]]:
    """Names for the first `ndim` axes of `var`, as in a fit, and the labels of those with any."""
    coords, named = coords_and_dims_for_inferencedata(model)
    given = dict(enumerate(named.get(var.name, ())))
    dims = [given.get(i) or f"{var.name}_dim_{i}" for i in range(ndim)]
    return dims, {dim: coords[dim] for dim in dims if dim in coords}


def template(model: pm.Model, var: Variable) -> xr.DataArray:
    """Zeros with the name, the shape and the labels of one of the model's variables."""
    dims, coords = axes_of(model, var, var.ndim)
    return xr.DataArray(np.zeros(current_shape(unlabelled(var)) or ()), coords, dims, var.name)


def variable_labels(model: pm.Model, var: Variable) -> list[str]:
    """The names that a fit's tables give to the entries of `var`."""
    return entry_names(template(model, var))


def labelled_like(like: xr.DataArray, value: Any, name: str) -> xr.DataArray:
    """A user's `value`, aligned with `like`: by its labels if it has them. Gaps are NaN."""
    if isinstance(value, pd.Series | pd.DataFrame) and value.ndim == like.ndim:
        for axis, dim in enumerate(like.dims):
            value = _reindexed(value, axis, like.get_index(dim), name)
    elif isinstance(value, xr.DataArray) and set(value.dims) == set(like.dims):
        value = value.reindex_like(like).transpose(*like.dims)
    array = as_array(value, name)
    if array.ndim and array.shape != like.shape and not array.size == like.size == 1:
        raise ValueError(f"`{name}` has shape {array.shape}, but the variable has {like.shape}.")
    return like.copy(data=np.resize(array, like.shape))


def _reindexed(value: Any, axis: int, labels: pd.Index, name: str) -> Any:
    own = value.axes[axis]
    known = own.isin(labels)
    if own.equals(labels) or not known.any():
        return value
    if known.all():
        return value.reindex(labels, axis=axis)
    if isinstance(own, pd.RangeIndex):  # pandas' default, which says nothing
        return value
    raise ValueError(f"`{name}` has the labels {list(own[~known])}, but the variable has not.")


def entry_names(variable: xr.DataArray) -> list[str]:
    """`a`, or `k[north, 0]` and so on, in the order of the flattened variable."""
    dims = [dim for dim in variable.dims if dim not in ("chain", "draw")]
    # Labels that repeat, such as the times of replicates, would give two entries one name.
    axes = [variable.get_index(dim) for dim in dims]
    entries = itertools.product(*(x.to_numpy() if x.is_unique else range(len(x)) for x in axes))
    return [
        f"{variable.name}[{', '.join(map(str, x))}]" if x else str(variable.name) for x in entries
    ]


def stacked(variable: xr.DataArray) -> np.ndarray:
    """The draws of all chains along one leading axis."""
    values = variable.transpose("chain", "draw", ...).to_numpy()
    return values.reshape(-1, *values.shape[2:])


def columns(posterior: xr.Dataset) -> pd.DataFrame:
    """A row for each draw, and a column for each entry of each variable."""
    variables = list(posterior.data_vars.values())
    n_draws = posterior.sizes["chain"] * posterior.sizes["draw"]
    return pd.DataFrame(
        np.hstack([stacked(x).reshape(n_draws, -1) for x in variables]).astype(float),
        columns=[name for x in variables for name in entry_names(x)],
    )


def entries(values: xr.Dataset) -> pd.Series:
    """One value for each entry of each variable, named as `columns` names them."""
    return pd.Series(
        {
            name: value
            for variable in values.data_vars.values()
            for name, value in zip(entry_names(variable), variable.to_numpy().flat, strict=True)
        },
        dtype=float,
    )
