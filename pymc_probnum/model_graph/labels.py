"""Names for the entries of a posterior's variables."""

import itertools

import numpy as np
import pandas as pd
import xarray as xr


def entry_names(variable: xr.DataArray) -> list[str]:
    """`a`, or `k[north, 0]` and so on, in the order of the flattened variable."""
    dims = [dim for dim in variable.dims if dim not in ("chain", "draw")]
    entries = itertools.product(*(variable[dim].to_numpy() for dim in dims))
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
