"""Gaussian data, with the solver's noise integrated out."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.shape_utils import convert_dims, convert_shape
from pytensor.graph import Constant, Variable
from pytensor.graph.traversal import explicit_graph_inputs
from pytensor.tensor import TensorVariable

from pymc_probnum.alignment import Labelling, aligned
from pymc_probnum.forward import Randomisable
from pymc_probnum.inputs import (
    as_tensor,
    current_shape,
    current_value,
    minibatches,
    random_variables,
)
from pymc_probnum.noise import Noise

from .forward_rv import DEFAULT_NOISE, Size, known_length, replicates, require_kinds
from .inflated_rv import InflatedNormalRV
from .observation import Observation
from .row_values import (
    bound_observe,
    bound_sigma,
    in_row_order,
    takes_values,
    values_taken,
    without_labels,
)


class InflatedNormal(pm.Continuous):
    """Gaussian observations of a forward model, with the solver's error integrated out.

    A multivariate PyMC distribution, which adds no free variables. Its log-density has one term
    for each entry of the data: the density of that entry given those before it.

    Args:
        name: The variable's name in the model.
        forward: An `ODE`, or another forward model.
        sigma: The measurements' standard deviation: one number, one for each measured quantity,
            one for each time, or one for each entry. May be a random variable. Or a function of
            one row's prediction, such as `lambda mu: pt.sqrt(a**2 + (b * mu) ** 2)`.
        noise: The randomisation.
        observe: Maps a state to what is measured, such as `lambda z: z[0]` or `pt.log`.
        per_row: Values with an entry for each row, which `observe` and `sigma` may take as further
            arguments: `observe=lambda z, v: z[1] / v, per_row=volume[subject]`. Give one, a tuple,
            or a dict or DataFrame, from which each function gets those that it names.
        observed: The data. NaN, None and masked entries are left out of the likelihood.
        dims: Names for the data's dimensions. Labelled arguments are aligned with them.
        size: The lengths of further axes in front, which hold replicates with independent noise.
        shape: Those lengths, and then the shape of what the forward model measures.
        **options: As for any distribution, such as `initval`.
    """

    rv_type = InflatedNormalRV

    def __new__(
        cls,
        name: str,
        forward: Randomisable,
        *,
        sigma: Any,
        noise: Noise = DEFAULT_NOISE,
        observe: Callable[..., Any] | None = None,
        per_row: Any = None,
        observed: Any = None,
        dims: Any = None,
        size: Any = None,
        shape: Any = None,
        **options: Any,
    ) -> TensorVariable:
        require_kinds(forward, noise)
        per_row, dims = values_taken(per_row, observe, sigma), convert_dims(dims)
        ndim = _data_ndim(observed, dims or convert_shape(shape))
        bound = bound_observe(observe, without_labels(per_row), forward, ndim)
        mean = forward.measured(forward.solution(), bound)
        if minibatches(mean) or options.get("total_size") is not None:
            raise ValueError(
                "InflatedNormal cannot take a minibatch: the solver's error ties its entries "
                "together, so scaling up a few would be overconfident. Give a RandomSolution to "
                "pm.Normal instead."
            )
        size = replicates(mean, size, shape, dims)
        labelling = _labelling(forward, dims or (), len(size))
        sigma, per_row = aligned(sigma, "sigma", labelling), in_row_order(per_row, labelling)
        if takes_values(observe, per_row):
            bound = bound_observe(observe, per_row, forward)  # now in the rows' order
        if observed is not None:
            observed = aligned(observed, "observed", labelling)
            observed = _as_data(observed, mean, size)
            if not size:
                forward = forward.fitted_to(as_tensor(current_value(observed), "observed"))
            law = _law(forward, noise, sigma, bound, per_row)
            if callable(sigma):
                _require_spread(law, observed)
            forward = law.near(observed).forward
        options |= {"sigma": sigma, "noise": noise, "size": size}
        options |= {"observe": bound, "per_row": per_row if takes_values(sigma, per_row) else None}
        return super().__new__(cls, name, forward, observed=observed, dims=dims, **options)

    @classmethod
    def dist(
        cls,
        forward: Randomisable,
        *,
        sigma: Any,
        noise: Noise = DEFAULT_NOISE,
        observe: Callable[..., Any] | None = None,
        per_row: Any = None,
        size: Any = None,
        shape: Any = None,
        rng: Variable | None = None,
    ) -> TensorVariable:
        """The distribution outside any model, for `pm.draw`, `pm.logp` and `pm.Mixture`."""
        require_kinds(forward, noise)
        per_row = values_taken(per_row, observe, sigma)
        ndim = _data_ndim(None, convert_shape(shape))
        law = _law(forward, noise, sigma, bound_observe(observe, per_row, forward, ndim), per_row)
        return InflatedNormalRV.build(law, replicates(law.mean, size, shape), rng)


def _law(
    forward: Randomisable, noise: Noise, sigma: Any, observe: Any, per_row: Any
) -> Observation:
    mean = forward.measured(forward.solution(), observe)
    sigma = bound_sigma(sigma, per_row, mean) if callable(sigma) else _as_sigma(sigma, mean)
    if callable(sigma) or random_variables(sigma) or list(explicit_graph_inputs([sigma])):
        forward = forward.for_unknown_sigma()
    return Observation(forward, noise, sigma, observe)


def _data_ndim(observed: Any, shape: Any) -> int | None:
    if observed is None:
        return None if shape is None else len(shape)
    return observed.ndim if hasattr(observed, "ndim") else np.array(observed, object).ndim


def _require_spread(law: Observation, data: TensorVariable) -> None:
    """Proportional error gives no density where the prediction is 0, as it is before a dose."""
    if (shape := current_shape(law.mean)) is None:
        return
    # Trying a prediction of 0 first spares most models a solve.
    for mean in (pt.constant(np.zeros(shape)), law.mean):
        with np.errstate(all="ignore"):
            is_exact = current_value(pt.eq(law.sigma_at(mean), 0) & ~pt.isnan(data))
        if is_exact is None or not is_exact.any():
            return
        first = np.argwhere(is_exact)[0].tolist()
    raise ValueError(
        f"`sigma` is 0 for the datum at {first} where sampling starts, but must be positive. Add a "
        "constant part, as in lambda mu: pt.sqrt(a**2 + (b * mu) ** 2), mark such data as missing "
        "with NaN, or give the parameters another `initval`."
    )


def _labelling(forward: Randomisable, dims: Sequence[str], n_leading: int) -> Labelling:
    times = forward.output_times()
    return Labelling(
        model=pm.modelcontext(None).root,
        dims=dims,
        rows=dims[n_leading] if n_leading < len(dims) else None,
        times=None if times is None else current_value(times),
    )


def _as_data(observed: Any, mean: TensorVariable, size: Size) -> TensorVariable:
    """The data, shaped like their mean up to axes of length 1."""
    data = observed if isinstance(observed, TensorVariable) else as_tensor(observed, "observed")
    given, one = current_shape(data), current_shape(mean)
    needed = None if one is None else (*map(known_length, size), *one)
    if given is not None and needed is not None and given != needed:
        same_entries = [n for n in given if n != 1] == [n for n in needed if n != 1]
        if not (same_entries and isinstance(data, Constant)):
            raise ValueError(
                f"`observed` has shape {given}, but the model measures {needed}. Give one row for "
                "each time or point, or say what is measured, as in observe=lambda z: z[0]. "
                "Values that differ by row reach `observe` through `per_row`."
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
