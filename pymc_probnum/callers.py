"""Who is calling: the user's line, or which of PyMC's functions, where no hook would say."""

import os
import traceback
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np
import xarray as xr

from pymc_probnum.provenance import origin

# The functions that compute from a fit's draws, and the local variable in which each holds them.
_READERS = {
    ("pymc.sampling.forward", "sample_posterior_predictive"): "trace",
    ("pymc.sampling.deterministic", "compute_deterministics"): "dataset",
    ("pymc.stats.log_density", "compute_log_density"): "posterior",
}
REFINER = "pymc_probnum.sampling.predictions"

# The forward models of which this process has seen an exact fit.
exactly_fitted: WeakSet = WeakSet()


def warn(message: str) -> None:
    """At the line that called into this package, however deep the cause lies."""
    warnings.warn(message, skip_file_prefixes=(f"{Path(__file__).parent}{os.sep}",))


class Reading(NamedTuple):
    """`is_guess` if the draws do not say where they are from, and are only taken for exact."""

    model: Any
    posterior: xr.Dataset
    sample_dims: Any
    is_guess: bool


def reading_of_exact_fit(forwards: Iterable[Any]) -> Reading | None:
    """If the caller is computing from the draws of `pmp.sample`, what it was given."""
    for frame, _ in traceback.walk_stack(None):
        module = frame.f_globals.get("__name__")
        if module == REFINER:  # which compiles graphs of its own
            return None
        if name := _READERS.get((str(module), frame.f_code.co_name)):
            given = frame.f_locals
            posterior, dims = _as_dataset(given[name], given["sample_dims"])
            found = origin(posterior)
            if found == "exact" or (found == "unknown" and not exactly_fitted.isdisjoint(forwards)):
                return Reading(given["model"], posterior, dims, found == "unknown")
            return None
    return None


def _as_dataset(draws: Any, dims: Any) -> tuple[xr.Dataset, Any]:
    if isinstance(draws, xr.DataTree):
        return draws.to_dataset(), dims
    if isinstance(draws, xr.Dataset):
        return draws, dims
    if not isinstance(draws, list):  # a MultiTrace, which only pm.sample makes
        return xr.Dataset(attrs={"inference_library": "pymc"}), dims
    columns = {name: np.array([point[name] for point in draws]) for name in draws[0]}
    variables = {
        name: (["point", *(f"{name}_dim_{i}" for i in range(x.ndim - 1))], x)
        for name, x in columns.items()
    }
    return xr.Dataset(variables), ["point"]
