"""From a PyMC model to its Laplace approximation, as a DataTree."""

import logging
import math
import warnings
from collections.abc import Mapping
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import xarray as xr
from arviz import dict_to_dataset
from pymc.backends.arviz import (
    coords_and_dims_for_inferencedata,
    find_constants,
    find_observations,
)
from pymc.initial_point import make_initial_point_fn
from pymc.util import get_random_generator
from pytensor.gradient import NullTypeGradError
from pytensor.graph import Variable

from pymc_probnum.black_box import has_black_box
from pymc_probnum.inference.lbfgs import with_data
from pymc_probnum.inference.start import find_start, why_not_finite
from pymc_probnum.inference.surface import Surface, stage_input
from pymc_probnum.model_graph.coordinates import Coordinates, is_discrete
from pymc_probnum.model_graph.evaluate import batched
from pymc_probnum.model_graph.log_density import compile_gradient, log_densities, total

from .conditional import Conditionals
from .gaussian import RidgeGaussian
from .marginal import approximation
from .newton import NoDensityError

_log = logging.getLogger("pymc.probnum")

_SEARCHED = 50  # unknowns, up to which find_start looks for the heaviest mode
# A hyperparameter has at most this many entries, and this share of the largest variable's.
_HYPER_SIZE, _HYPER_SHARE = 10, 0.25


class LowRankFit(NamedTuple):
    gaussian: RidgeGaussian
    trouble: str | None
    n_gradients: int


def fit_laplace(
    draws: int = 1000,
    *,
    model: pm.Model | None = None,
    initvals: Mapping[Any, Any] | None = None,
    random_seed: Any = None,
    mode: Any = None,
) -> xr.DataTree:
    """Draw from a Gaussian that is fitted at the posterior's mode, however many the unknowns.

    Its precision is the prior's, corrected in the directions that the data inform. It takes as
    many of those as leave no sd off by 5%, so the cost follows the data, not the mesh. Only first
    derivatives are needed. Bounded variables are Gaussian on the scales on which NUTS moves.

    Beside a large variable, small ones such as a noise sd or a length scale are hyperparameters.
    They are fitted with the rest integrated out, since the joint mode would misplace them.

    It warns if it has not converged. It checks neither the solver's error, nor how far the
    posterior is from a Gaussian: for exact draws, go on with `LaplaceNUTS`.

    Args:
        draws: How many, in one chain.
        model: By default the model in context. Write a field as a function of independent
            variables, as `MaternField` does.
        initvals: Where to start. By default, that is the model's initial point, or with up to 50
            unknowns, what `find_start` finds.
        random_seed: Fixes the draws. The fit itself is always the same.
        mode: PyTensor's mode for the log-density.

    Returns:
        What `pm.sample` would, but with a group `laplace` in place of `sample_stats`. That holds
        the `mode` and the `sd` of each unconstrained entry, and the Hessian's `eigenvalues` and
        `eigenvectors`. The `attrs` hold `converged` (1 or 0), a `message` and `n_gradients`.
    """
    if not (isinstance(draws, Integral) and int(draws) >= 1):
        raise ValueError(
            f"`draws` is {draws!r}, but must be a whole number from 1. Give a model as `model=`."
        )
    model = pm.modelcontext(model)
    _require_smooth(model)
    coordinates = Coordinates(model, model.free_RVs)
    if initvals is None and coordinates.size <= _SEARCHED:
        initvals = find_start(model, mode=mode)["initvals"]
    gaussian, trouble, n_gradients = low_rank_fit(coordinates, initvals, mode)

    fit = _as_tree(coordinates, gaussian.draws(int(draws), get_random_generator(random_seed)))
    fit["laplace"] = gaussian.to_dataset().assign_coords(variable=("entry", owners(coordinates)))
    message = f"Converged at rank {len(gaussian.precision.values)}, in {n_gradients:,} gradients."
    if trouble:
        message = f"Not converged. {trouble}"
        warnings.warn(f"fit_laplace: {message}", stacklevel=2)
    else:
        _log.info(message)
    fit.attrs |= {"converged": int(not trouble), "message": message, "n_gradients": n_gradients}
    return fit


def low_rank_fit(coordinates: Coordinates, initvals: Any, mode: Any = None) -> LowRankFit:
    """The approximation over `coordinates`, which hold all of their model's free variables."""
    model, terms, n_gradients = coordinates.model, log_densities(coordinates.model), 0
    try:
        function = compile_gradient(coordinates, total(terms, list(terms)), [], mode)
    except (NotImplementedError, NullTypeGradError) as error:
        raise ValueError("fit_laplace needs a gradient, but this model has none.") from error

    def counted(x: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal n_gradients
        n_gradients += 1
        return function(np.ascontiguousarray(x))

    point = make_initial_point_fn(model=model, overrides=initvals)(0)
    x = np.concatenate([*map(np.ravel, point.values())]).astype(float)
    prior = Surface(coordinates, total(terms, model.free_RVs), [stage_input()], mode).near(x)
    held = coordinates.mask(hyperparameters(coordinates))
    conditionals = Conditionals(with_data(counted), prior, held)
    with np.errstate(all="ignore"):
        if with_data(counted)(x)[0] == -np.inf:
            raise ValueError(
                "The log-density or its gradient is not finite where fit_laplace starts; pass "
                f"other `initvals`. {why_not_finite(coordinates, x)}"
            )
        try:
            return LowRankFit(*approximation(conditionals, x), n_gradients)
        except NoDensityError:
            raise ValueError(
                "fit_laplace climbed to the edge of a region where the density is zero, or a "
                "solve fails, and no Gaussian fits there. Bound the priors to exclude it."
            ) from None


def hyperparameters(coordinates: Coordinates) -> list[Variable]:
    sizes = {rv: math.prod(shape) for rv, shape in coordinates.shapes.items()}
    limit = min(_HYPER_SIZE, _HYPER_SHARE * max(sizes.values()))
    return [rv for rv, size in sizes.items() if size <= limit]


def owners(coordinates: Coordinates) -> np.ndarray:
    """The name of the variable to which each entry belongs."""
    sizes = [math.prod(shape) for shape in coordinates.shapes.values()]
    return np.repeat([rv.name for rv in coordinates.variables], sizes)


def _require_smooth(model: pm.Model) -> None:
    if not model.free_RVs:
        raise ValueError("The model has no free variable, so there is nothing to fit.")
    if discrete := [rv.name for rv in model.free_RVs if is_discrete(rv)]:
        raise ValueError(
            f"A Gaussian needs continuous variables, but {discrete} are discrete. Sum them out, "
            "fix them with pm.do, or use pmp.sample."
        )
    if has_black_box(model.basic_RVs + model.potentials):
        raise ValueError("fit_laplace needs a gradient, but a black box has none. Use pmp.sample.")


def _as_tree(coordinates: Coordinates, points: np.ndarray) -> xr.DataTree:
    model, vector = coordinates.model, coordinates.vector
    variables = model.free_RVs + model.deterministics
    values = batched(model, coordinates.of_vector(variables), [vector])({vector: points})
    coords, dims = coords_and_dims_for_inferencedata(model)
    draws = {var.name: x[None] for var, x in zip(variables, values, strict=True)}
    groups = {"posterior": dict_to_dataset(draws, coords=coords, dims=dims)}
    data = {"observed_data": find_observations(model), "constant_data": find_constants(model)}
    for name, arrays in data.items():
        if arrays:
            groups[name] = dict_to_dataset(arrays, coords=coords, dims=dims, sample_dims=[])
    return xr.DataTree.from_dict(groups)
