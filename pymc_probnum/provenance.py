"""Tells draws of the equation's own posterior from those of a coarse solver's.

A fit's `attrs` say so, but a list of points or a table has none. So the draws are also signed: the
last 12 bits of each are set to one pattern, which moves it by under 1e-12 of itself.
"""

from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
import xarray as xr

_ATTRIBUTE = "solver_error"
_BITS, _SIGNATURE = np.uint64(0xFFF), np.uint64(0xA5C)
_HARMLESS = 1e-4  # of an entry's sd

type Origin = Literal["exact", "plain", "unknown"]


def signed(posterior: xr.Dataset, names: Iterable[str]) -> xr.Dataset:
    """`posterior`, with these variables known for exact wherever their values are copied to."""
    arrays = {name: posterior[name] for name in names if name in posterior}
    return posterior.assign({name: _signed(x) for name, x in arrays.items()})


def _signed(draws: xr.DataArray) -> xr.DataArray:
    draws = draws.assign_attrs({_ATTRIBUTE: "removed"})
    if draws.dtype != np.float64:
        return draws
    new = draws.copy(data=(draws.to_numpy().view(np.uint64) & ~_BITS | _SIGNATURE).view(np.float64))
    # A draw that is a round number may lie on a bound.
    is_harmless = abs(new - draws) < _HARMLESS * draws.std(["chain", "draw"])
    return new.where(is_harmless & (draws != draws.astype(np.float32)), draws)


def origin(draws: xr.Dataset) -> Origin:
    """Whether they are a converged solver's, or a plain sampler's, or do not say."""
    if "verdict" in draws.attrs and "solver" in draws.attrs:
        return "exact"
    if any(_ATTRIBUTE in x.attrs or _is_signed(x.to_numpy()) for x in draws.data_vars.values()):
        return "exact"
    return "plain" if "inference_library" in draws.attrs else "unknown"


def _is_signed(values: Any) -> bool:
    if values.dtype != np.float64 or not values.size:
        return False
    return bool(np.mean(values.view(np.uint64) & _BITS == _SIGNATURE) > 1 / 2)
