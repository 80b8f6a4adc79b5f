"""Hellinger and Kullback-Leibler distances between posteriors."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from scipy import linalg, special, stats

from pymc_probnum.coercion import as_array
from pymc_probnum.model_graph.labels import in_order, posterior_of

_MOST_DRAWS = 4000  # of each sample, where every pair of draws is visited


@dataclass(frozen=True, eq=False)
class Gaussian:
    """A normal distribution. Frozen `scipy.stats` normals are accepted wherever this is."""

    mean: np.ndarray
    cov: np.ndarray

    def __post_init__(self) -> None:
        mean, cov = as_array(self.mean, "mean").ravel(), np.atleast_2d(as_array(self.cov, "cov"))
        if cov.shape != (len(mean),) * 2:
            raise ValueError(f"`cov` has shape {cov.shape}, but `mean` has {len(mean)} entries.")
        object.__setattr__(self, "mean", mean)
        object.__setattr__(self, "cov", cov)

    @property
    def sd(self) -> np.ndarray:
        return np.sqrt(np.diag(self.cov).clip(0))


@dataclass(frozen=True, eq=False)
class GridDensity:
    """A log-density, up to a constant, at the points of a grid of any dimension.

    Attributes:
        logp: Its values.
        weights: The points' quadrature weights, if they are not all equal.
    """

    logp: Any
    weights: Any = 1.0

    def log_masses(self) -> np.ndarray:
        masses = as_array(self.logp, "logp") + np.log(as_array(self.weights, "weights"))
        if not np.isfinite(total := special.logsumexp(masses)):
            raise ValueError("`logp` must be finite somewhere, and nowhere NaN or +inf.")
        return masses - total


def hellinger(p: Any, q: Any, *, var_names: Any = None, gaussian: bool = True) -> float:
    """The Hellinger distance, `sqrt(1 - integral of sqrt(p q))`: 0 if equal, 1 if disjoint.

    Args:
        p: A `Gaussian`, a `GridDensity`, a fit, or an array with one row for each draw.
        q: Likewise. A grid can only be compared with the same grid.
        var_names: For fits, the variables to compare jointly; by default all that both have.
        gaussian: Whether draws are summarised by their mean and covariance. If not, kernel
            density estimates are compared, which suits up to about three dimensions.
    """
    p, q = _comparable(p, q, var_names, gaussian)
    if isinstance(p, GridDensity):
        gaps = np.exp(p.log_masses() / 2) - np.exp(q.log_masses() / 2)
        return float(np.sqrt((gaps**2).sum() / 2))
    if isinstance(p, Gaussian):
        shift, ratios = _whitened(p, q)
        # Written so that nearly equal distributions lose nothing to cancellation.
        spread = np.log1p((ratios - 1) ** 2 / (4 * ratios))
        return float(np.sqrt(-np.expm1(-(spread + shift**2 / (1 + ratios)).sum() / 4)))
    overlap = np.mean(1 / np.cosh(np.concatenate(_log_ratios(p, q)).clip(-1e3, 1e3) / 2))
    return float(np.sqrt(1 - overlap))


def kl_divergence(p: Any, q: Any, *, var_names: Any = None, gaussian: bool = True) -> float:
    """The Kullback-Leibler divergence, `E_p[log p - log q]`. Takes what `hellinger` takes."""
    p, q = _comparable(p, q, var_names, gaussian)
    if isinstance(p, GridDensity):
        own, other = p.log_masses(), q.log_masses()
        held = own > -np.inf
        if (other[held] == -np.inf).any():
            return np.inf
        return max(float(np.exp(own[held]) @ (own[held] - other[held])), 0.0)
    if isinstance(p, Gaussian):
        shift, ratios = _whitened(p, q)
        return float((shift**2 + (ratios - 1 - np.log(ratios))).sum() / 2)
    return max(float(_log_ratios(p, q)[0].mean()), 0.0)


def _whitened(p: Gaussian, q: Gaussian) -> tuple[np.ndarray, np.ndarray]:
    """p's mean and variances, on axes where q is standard and p is uncorrelated."""
    try:
        ratios, axes = linalg.eigh(p.cov, q.cov)
    except linalg.LinAlgError:
        ratios = np.zeros(1)
    if ratios.min() <= 1e-14 * ratios.max():
        raise ValueError(
            "A covariance is singular: a variable is constant or a function of the others, or "
            "there are fewer draws than variables. Choose the variables with `var_names`."
        )
    return axes.T @ (p.mean - q.mean), ratios


def _log_ratios(p: np.ndarray, q: np.ndarray) -> list[np.ndarray]:
    """`log p - log q` at draws of each, from density estimates fitted to the other draws."""
    samples = [x[np.random.default_rng(0).permutation(len(x))[:_MOST_DRAWS]] for x in (p, q)]
    fitted, held_out = zip(*(np.array_split(x, 2) for x in samples), strict=True)
    own, other = (stats.gaussian_kde(x.T) for x in fitted)
    n = min(map(len, held_out))
    return [own.logpdf(x[:n].T) - other.logpdf(x[:n].T) for x in held_out]


def _comparable(p: Any, q: Any, var_names: Any, gaussian: bool) -> tuple[Any, Any]:
    """Two grids, two Gaussians or two matrices of draws, of one size."""
    if isinstance(p, GridDensity) or isinstance(q, GridDensity):
        if type(p) is not type(q) or np.shape(p.logp) != np.shape(q.logp):
            raise ValueError("A GridDensity can only be compared with another on the same grid.")
        return p, q
    p, q = (posterior_of(x) if isinstance(x, xr.DataTree) else x for x in (p, q))
    fits = [x for x in (p, q) if isinstance(x, xr.Dataset)]
    if all(isinstance(x, xr.Dataset | xr.DataArray) for x in (p, q)):
        q = in_order(q, p.indexes)
    if var_names is None and fits:
        var_names = [name for name in fits[0].data_vars if name in fits[-1].data_vars]
    names = [var_names] if isinstance(var_names, str) else var_names
    pair = [_gaussian_or_draws(x, names) for x in (p, _transposed_like(q, p))]
    sizes = [len(x.mean) if isinstance(x, Gaussian) else x.shape[1] for x in pair]
    if sizes[0] != sizes[1]:
        raise ValueError(f"`p` has {sizes[0]} dimensions but `q` has {sizes[1]}; they must agree.")
    if gaussian or any(isinstance(x, Gaussian) for x in pair):
        pair = [x if isinstance(x, Gaussian) else Gaussian(x.mean(0), np.cov(x.T)) for x in pair]
    return pair[0], pair[1]


def _transposed_like(q: Any, p: Any) -> Any:
    """With the dims of each variable in the order that they have in `p`."""
    if isinstance(p, xr.Dataset) and isinstance(q, xr.Dataset):
        return q.assign({name: _transposed_like(x, p.get(name)) for name, x in q.items()})
    are_labelled = isinstance(p, xr.DataArray) and isinstance(q, xr.DataArray)
    return q.transpose(*p.dims) if are_labelled and set(p.dims) == set(q.dims) else q


def _gaussian_or_draws(x: Any, names: Any) -> Any:
    if isinstance(x, Gaussian):
        return x
    if hasattr(x, "cov_object"):
        return Gaussian(x.mean, x.cov)
    if isinstance(getattr(x, "dist", None), type(stats.norm)):
        return Gaussian(x.mean(), x.var())
    if isinstance(x, xr.Dataset):
        if not names or not set(names) <= set(x.data_vars):
            raise ValueError(f"`var_names` is {names}, but a fit holds {list(x.data_vars)}.")
        return np.hstack([_gaussian_or_draws(x[name], None) for name in names])
    if isinstance(x, xr.DataArray) and {"chain", "draw"} <= set(x.dims):
        x = x.stack(sample=("chain", "draw")).transpose("sample", ...)
    draws = as_array(x, "draws")
    if draws.ndim == 0 or len(draws) < 4 or not np.isfinite(draws).all():
        raise ValueError(
            f"Draws of shape {draws.shape} arrived; at least 4 finite rows are needed."
        )
    return draws.reshape(len(draws), -1)
