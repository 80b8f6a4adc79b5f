"""One posterior from a run of chains in each of its modes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from scipy.optimize import brentq
from scipy.special import expit, logsumexp, softmax

from pymc_probnum.model_graph.coordinates import Coordinates, is_discrete

from .accurate import AccurateSolver, spaced
from .level import Level
from .modes import Modes

_PROPOSALS, _TESTS = 1000, 20
_MAX_ERROR = 0.1  # of a log mass; between two equal modes it moves the mean by 0.07 sd
_MIN_OWN = 0.25  # the share of each chain that must stay in its mode
_SHRINKAGE = 1e-3  # of correlations, so that few draws still give a Gaussian


class Run(NamedTuple):
    """Reliable chains that began in `mode`, and what their level had learnt then."""

    mode: Any
    fit: xr.DataTree
    points: np.ndarray
    learnt: list[np.ndarray]


def mixed(
    runs: Sequence[Run],
    modes: Modes,
    level: Level,
    solver: AccurateSolver | None,
    rng: np.random.Generator,
) -> tuple[xr.DataTree, bool, str]:
    """The fit, whether its weights can be trusted, and a sentence about them.

    Each point belongs to the nearest mode, so nothing is counted twice if a chain has strayed.
    """
    shape = tuple(runs[0].fit["posterior"].sizes[dim] for dim in ("chain", "draw"))
    centres = [run.mode for run in runs]
    usable = [
        (modes.nearest(centres, run.points[:, modes.columns]) == i).reshape(shape)
        for i, run in enumerate(runs)
    ]
    if (
        any(map(is_discrete, modes.variables))
        or min(x.mean(axis=1).min() for x in usable) < _MIN_OWN
    ):
        return runs[0].fit, False, _UNWEIGHED.format(shares=_listed(x.mass for x in centres))
    coordinates = Coordinates(level.space.model, modes.variables)
    log_jacobian = level.space.function([coordinates.log_jacobian], coordinates)

    def weighed(index: int, run: Run) -> tuple[float, float]:
        own = run.points[usable[index].ravel()]

        def logp(x: np.ndarray) -> np.ndarray:
            points = np.tile(own[0], (len(x), 1))
            points[:, modes.columns] = x
            heights = level.logp(points) + log_jacobian(x)[0]
            return np.where(modes.nearest(centres, x) == index, heights, -np.inf)

        level.restore(run.learnt)
        mass, error = log_mass(own[:, modes.columns], logp, rng)
        if solver is None:
            return mass, error
        # An error that is constant within each mode passes their checks, but moves their masses.
        tests = own[spaced(len(own), _TESTS)]
        ratios = solver(solver.converged_member(tests), tests).log_weights(level)
        offset = logsumexp(ratios) - np.log(len(ratios))
        level.record_density(run.fit, offset)
        return mass + offset, np.hypot(error, ratios.std() / np.sqrt(len(ratios)))

    log_masses, errors = np.array([weighed(*pair) for pair in enumerate(runs)]).T
    masses = softmax(log_masses)
    fit = interleaved([run.fit for run in runs], usable, masses, rng)
    if not errors.max() < _MAX_ERROR:
        return fit, False, _UNSURE.format(shares=_listed(masses), error=errors.max())
    return fit, True, _WEIGHED.format(shares=_listed(masses))


def _listed(masses: Any) -> str:
    return ", ".join(f"{mass:.0%}" for mass in masses)


_WEIGHED = (
    "The posterior has separate modes with {shares} of the mass. Each was sampled and checked by "
    'itself, and sample_stats["mode"] says which a draw is from.'
)
_UNSURE = (
    "The posterior has separate modes with about {shares} of the mass, but those shares are "
    "uncertain by {error:.0%} of themselves. Take more draws, or rule a mode out by the priors."
)
_UNWEIGHED = (
    "The posterior has separate modes with roughly {shares} of the mass, which could not be "
    "weighed, so these are draws of the first alone. Rule the others out by the priors, or sum "
    "out any discrete variable."
)


def log_mass(
    points: np.ndarray, logp: Callable[[np.ndarray], np.ndarray], rng: np.random.Generator
) -> tuple[float, float]:
    """The log of the integral of `exp(logp)`, whose draws are `points`, and its standard error.

    By Meng and Wong's bridge to a Gaussian, which is fitted to half of the draws.
    """
    fitted, held_out = np.array_split(rng.permutation(points), 2)
    held_out = held_out[:_PROPOSALS]
    covariance = np.atleast_2d(np.cov(fitted.T))
    root = np.linalg.cholesky(covariance + _SHRINKAGE * np.diag(np.diag(covariance)))
    centre = fitted.mean(axis=0)
    proposed = centre + rng.standard_normal(held_out.shape) @ root.T

    def log_ratios(x: np.ndarray) -> np.ndarray:
        squares = (np.linalg.solve(root, (x - centre).T) ** 2).sum(axis=0)
        return logp(x) + squares / 2 + np.log(np.sqrt(2 * np.pi) * np.diag(root)).sum()

    own, other = log_ratios(held_out), log_ratios(proposed)
    if not np.isfinite(other).any():
        return float(np.median(own)), np.inf
    finite = np.r_[own, other][np.isfinite(np.r_[own, other])]
    estimate = brentq(
        lambda z: expit(z - own).sum() - expit(other - z).sum(),
        finite.min() - 20,
        finite.max() + 20,
    )
    terms = expit(estimate - own), expit(other - estimate)
    return estimate, float(np.sqrt(sum(x.var() / x.mean() ** 2 / len(x) for x in terms)))


def interleaved(
    fits: Sequence[xr.DataTree],
    usable: Sequence[np.ndarray],
    masses: np.ndarray,
    rng: np.random.Generator,
) -> xr.DataTree:
    """A fit like the first, in which each chain draws from each of `fits` in proportion to mass.

    `usable` says which draws of each fit, with axes (chain, draw), lie in its own mode.
    """
    n_chains, n_draws = usable[0].shape
    shares = (np.arange(n_chains * n_draws) + rng.random()) / (n_chains * n_draws)
    modes = np.searchsorted(np.cumsum(masses), shares).clip(max=len(fits) - 1)
    modes = rng.permuted(modes.reshape(n_draws, n_chains).T, axis=1)
    picks = np.zeros_like(modes)
    for mode, is_usable in enumerate(usable):
        for chain, is_taken in enumerate(modes == mode):
            own = np.flatnonzero(is_usable[chain])
            picks[chain, is_taken] = np.resize(own, is_taken.sum())
    place = {"chain": np.arange(n_chains)[:, None] + 0 * modes, "mode": modes, "draw": picks}
    mixed = fits[0].copy()
    for name, group in fits[0].children.items():
        if {"chain", "draw"} <= set(group.dims) and not name.startswith("warmup_"):
            parts = [fit[name].to_dataset().drop_vars(["chain", "draw"]) for fit in fits]
            stack = xr.concat(parts, "_mode", data_vars="all").rename(chain="_chain", draw="_draw")
            picked = stack.isel(
                {f"_{dim}": xr.Variable(("chain", "draw"), x) for dim, x in place.items()}
            )
            mixed[name] = picked.assign_coords(chain=group["chain"], draw=group["draw"])
    mixed["sample_stats"]["mode"] = xr.DataArray(modes, dims=("chain", "draw"))
    return mixed
