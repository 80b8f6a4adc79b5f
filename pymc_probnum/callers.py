"""Which of PyMC's functions is at work, where PyMC has no hook that would say."""

import traceback
from typing import Any, NamedTuple

# The functions that compute from a fit's draws, and the local variable in which each holds them.
_READERS = {
    ("pymc.sampling.forward", "sample_posterior_predictive"): "trace",
    ("pymc.sampling.deterministic", "compute_deterministics"): "dataset",
    ("pymc.stats.log_density", "compute_log_density"): "posterior",
}
REFINER = "pymc_probnum.sampling.predictions"


class Reading(NamedTuple):
    model: Any
    posterior: Any
    sample_dims: Any


def reading_of_exact_fit() -> Reading | None:
    """If the caller is computing from the draws of `pmp.sample`, what it was given."""
    for frame, _ in traceback.walk_stack(None):
        module = frame.f_globals.get("__name__")
        if module == REFINER:  # which compiles graphs of its own
            return None
        if name := _READERS.get((str(module), frame.f_code.co_name)):
            given = frame.f_locals
            if {"solver", "verdict"} <= set(getattr(given.get(name), "attrs", ())):
                return Reading(given["model"], given[name], given["sample_dims"])
    return None
