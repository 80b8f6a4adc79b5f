"""A fit's draws, read as values of a model's variables."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pytensor.graph import Variable

from pymc_probnum.forward import unlabelled
from pymc_probnum.inputs import current_shape

from .evaluate import Draws, one_by_one
from .labels import in_order, posterior_of, stacked
from .rewrite import free_parents


def aligned_posterior(model: pm.Model, idata: Any) -> xr.Dataset:
    """A fit's draws, with their axes and labels in the model's order, should they have left it."""
    posterior = in_order(posterior_of(idata), model.coords)
    for name, dims in model.named_vars_to_dims.items():
        if name in posterior and set(posterior[name].dims) == {"chain", "draw", *dims}:
            posterior = posterior.assign({name: posterior[name].transpose("chain", "draw", *dims)})
    return posterior


def draws_of(posterior: xr.Dataset, variables: Sequence[Variable]) -> Draws:
    if missing := [rv.name for rv in variables if rv.name not in posterior]:
        raise ValueError(
            f"The posterior has no draws of {', '.join(missing)}. Pass the model that was "
            "sampled, and leave no free variable out of `var_names`."
        )
    draws = {rv: stacked(posterior[rv.name]) for rv in variables}
    for rv, values in draws.items():
        if values.shape[1:] != (needed := current_shape(unlabelled(rv))):
            raise ValueError(
                f"The draws of {rv.name} have shape {values.shape[1:]}, but the model's variable "
                f"has {needed}. Pass the model that was sampled, with the data that it had then."
            )
    return draws


def at_posterior(
    model: pm.Model, outputs: Sequence[Variable], idata: Any, *, random_seed: Any = None, mode: Any
) -> list[np.ndarray]:
    """Each output at each of a fit's draws, with leading axes (chain, draw)."""
    posterior = aligned_posterior(model, idata)
    draws = draws_of(posterior, free_parents(model, outputs))
    n_chains, n_draws = posterior.sizes["chain"], posterior.sizes["draw"]
    evaluate = one_by_one(model, outputs, random_seed=random_seed, mode=mode)
    return [x.reshape(n_chains, n_draws, *x.shape[1:]) for x in evaluate(draws, n_chains * n_draws)]
