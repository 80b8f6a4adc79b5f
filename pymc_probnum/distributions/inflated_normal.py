"""Gaussian data, with the solver's noise integrated out."""

from types import MethodType
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pymc.distributions.shape_utils import convert_dims
from pymc.printing import str_for_dist
from pytensor.graph import Constant
from pytensor.tensor import TensorVariable

from pymc_probnum.forward import Observe, Randomisable
from pymc_probnum.inputs import as_tensor, current_shape, current_value
from pymc_probnum.noise import Noise

from .forward_rv import DEFAULT_NOISE, as_size, require_kinds
from .inflated_rv import random_variable
from .observation import Observation


class InflatedNormal:
    """Gaussian observations of a forward model, with the solver's error integrated out.

    A PyMC distribution. It adds no free variables, and its log-density has one term for each
    entry of the data: the density of that entry given those before it.

    Args:
        name: The variable's name in the model.
        forward: An `ODE` with a fixed-step method, or another forward model.
        sigma: The measurements' standard deviation: one number, one for each measured quantity,
            one for each time, or one for each entry. May be a random variable.
        noise: The randomisation.
        observe: Maps a state to what is measured, such as `lambda z: z[0]` or `pt.log`.
        observed: The data. NaN, None and masked entries are left out of the likelihood.
        dims: Names for the data's dimensions.
        shape: As for any distribution, but never needed: the shape follows the forward model's.
        initval: Where sampling starts, if the variable is not observed.
    """

    def __new__(
        cls,
        name: str,
        forward: Randomisable,
        *,
        sigma: Any,
        noise: Noise = DEFAULT_NOISE,
        observe: Observe | None = None,
        observed: Any = None,
        dims: Any = None,
        shape: Any = None,
        initval: Any = None,
    ) -> TensorVariable:
        require_kinds(forward, noise)
        model, dims = pm.modelcontext(None), convert_dims(dims)
        if observed is not None:
            if isinstance(observed, xr.DataArray) and set(observed.dims) == set(dims or ()):
                observed = observed.transpose(*dims)
            mean = forward.measured(forward.solution(), observe)
            observed = _as_data(observed, mean)
            today = current_value(observed)
            forward = forward.fitted_to(as_tensor(today, "observed"))
        rv = cls.dist(forward, sigma=sigma, noise=noise, observe=observe, shape=shape)
        rv = model.register_rv(rv, name, observed=observed, dims=dims, initval=initval)
        rv.str_repr = MethodType(str_for_dist, rv)
        return rv

    @classmethod
    def dist(
        cls,
        forward: Randomisable,
        *,
        sigma: Any,
        noise: Noise = DEFAULT_NOISE,
        observe: Observe | None = None,
        size: Any = None,
        shape: Any = None,
    ) -> TensorVariable:
        """The distribution outside any model, for `pm.draw` and `pm.logp`."""
        require_kinds(forward, noise)
        mean = forward.measured(forward.solution(), observe)
        size = as_size(size) or as_size(shape)[: -mean.ndim or None]
        return random_variable(Observation(forward, noise, _as_sigma(sigma, mean), observe), size)


def _as_data(observed: Any, mean: TensorVariable) -> TensorVariable:
    """The data, shaped like their mean up to axes of length 1."""
    data = observed if isinstance(observed, TensorVariable) else as_tensor(observed, "observed")
    given, needed = current_shape(data), current_shape(mean)
    if given is not None and needed is not None and given != needed:
        same_entries = [n for n in given if n != 1] == [n for n in needed if n != 1]
        if not (same_entries and isinstance(data, Constant)):
            raise ValueError(
                f"`observed` has shape {given}, but the model measures {needed}. Give one row for "
                "each time or point, or say what is measured, as in observe=lambda z: z[0]."
            )
        data = pt.constant(data.data.reshape(needed))
    if isinstance(data, Constant) and np.isinf(data.data).any():
        raise ValueError("`observed` holds an infinite value; mark missing entries with NaN.")
    return data


def _as_sigma(sigma: Any, mean: TensorVariable) -> TensorVariable:
    """`sigma` as a tensor that broadcasts against the data."""
    sigma = as_tensor(sigma, "sigma")
    if isinstance(sigma, Constant) and (sigma.data <= 0).any():
        raise ValueError(f"`sigma` must be positive, but its smallest entry is {sigma.data.min()}.")
    if sigma.ndim == 0 or (given := current_shape(sigma)) is None:
        return sigma
    if (needed := current_shape(mean)) is None:
        return sigma
    if len(given) <= len(needed):
        if all(n in (1, m) for n, m in zip(given[::-1], needed[::-1], strict=False)):
            return pt.specify_broadcastable(sigma, *(i for i, n in enumerate(given) if n == 1))
        if given == needed[:1]:
            return pt.shape_padright(sigma, len(needed) - 1)
    raise ValueError(
        f"`sigma` has shape {given}, but the data have {needed}. Pass one number, or an array of "
        f"shape {needed[1:]}, {needed[:1]} or {needed}."
    )
