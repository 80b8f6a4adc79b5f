"""Importance sampling from one posterior to another that may lie many deviations away."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import linalg

# The log-density at some points, given also the index of the draw from which each was moved.
type Target = Callable[[np.ndarray, np.ndarray], np.ndarray]

_MOST_MOVES, _LARGEST_FIT = 30, 1000


@dataclass(frozen=True)
class Weights:
    """Pareto-smoothed importance weights that sum to 1, and their tail's shape `k`."""

    values: np.ndarray
    k: float

    @property
    def efficiency(self) -> float:
        """The effective sample size, as a share of the draws."""
        return float(1 / (self.values**2).sum() / len(self.values))

    @property
    def usable(self) -> bool:
        # Where the weights are nearly equal, k describes a tail too small to matter.
        return self.efficiency > (0.05 if self.k < 0.7 else 0.5)


@np.errstate(all="ignore")
def smoothed(log_ratios: np.ndarray) -> Weights:
    """Vehtari et al.'s weights: the largest are replaced by quantiles of a fitted Pareto tail.

    ArviZ's version loads JAX, wherever that is installed, which takes longer than a whole check.
    """
    n_draws = len(log_ratios)
    if np.isfinite(log_ratios).sum() < 25:
        return Weights(np.eye(1, n_draws, np.argmax(log_ratios))[0], np.inf)
    weights, k = np.exp(log_ratios - log_ratios.max()), 0.0
    n_tail = int(min(n_draws / 5, 3 * np.sqrt(n_draws)))
    threshold, *tail = np.argsort(weights)[-n_tail - 1 :]
    if weights[threshold] < 0.95:  # otherwise no weight stands out
        k, scale = _pareto_fit(weights[tail] - weights[threshold])
        if np.isfinite(k * scale):
            above = 1 - (np.arange(n_tail) + 0.5) / n_tail
            excess = scale * np.expm1(-k * np.log(above)) / k
            weights[tail] = np.minimum(weights[threshold] + excess, 1)
    return Weights(weights / weights.sum(), k if np.isfinite(k) else np.inf)


def _pareto_fit(excess: np.ndarray) -> tuple[float, float]:
    """Zhang and Stephens's estimate of shape and scale, from sorted values above a threshold."""
    n, m = len(excess), 30 + int(np.sqrt(len(excess)))
    quartile = excess[int(n / 4 + 0.5) - 1]
    rates = (np.sqrt(m / (np.arange(m) + 0.5)) - 1) / (3 * quartile) - 1 / excess[-1]
    shapes = np.log1p(np.outer(rates, excess)).mean(axis=1)
    profile = n * (np.log(rates / shapes) - shapes)
    rate = rates @ (masses := np.exp(profile - profile.max())) / masses.sum()
    shape = np.log1p(rate * excess).mean()
    return float((n * shape + 5) / (n + 10)), shape / rate  # with a prior of 10 values at k = 0.5


def whitened(points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`normals`, `centre` and `root`, such that `points = centre + normals @ root`."""
    n_draws, size = points.shape
    centre, sd = points.mean(axis=0), points.std(axis=0).clip(1e-150)
    scaled = (points - centre) / sd
    # With few draws for each dimension, the smallest eigenvalues are underestimates.
    ridge = (size / n_draws) ** 2 if 4 * size > n_draws else 1e-13
    root = linalg.cholesky((scaled.T @ scaled / n_draws + ridge * np.eye(size)) / (1 + ridge))
    return linalg.solve_triangular(root, scaled.T, trans="T").T, centre, root * sd


def moved(
    target: Target,
    normals: np.ndarray,
    centre: np.ndarray,
    root: np.ndarray,
    source: Callable[[np.ndarray], np.ndarray],
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """The `centre` and `root` that carry a sample closest to `target`, by Newton's method.

    An affine map changes a density by a constant, so `source`, the log-density of the draws with
    given indices, stays valid as they move. Slope and curvature come from a quadratic fitted to
    the log-ratio of the densities. That needs no gradient, and is free of Monte Carlo error once
    the two agree.
    """
    n_draws, size = normals.shape
    which = rng.permutation(n_draws)[: min((size + 1) * (size + 2) * 2 // 3 + 60, _LARGEST_FIT)]
    normals, base = normals[which], source(which)
    ratios = target(centre + normals @ root, which) - base
    regression = _QuadraticRegression(normals)
    for _ in range(_MOST_MOVES):
        held = np.isfinite(ratios)
        if held.mean() < 0.5 or (spread := ratios[held].std()) < 0.2:
            break
        slope, curvature = regression(np.where(held, ratios, ratios[held].min()))
        precisions, axes = linalg.eigh(np.eye(size) - curvature)
        precisions = np.abs(precisions).clip(0.4)
        step = axes @ (slope @ axes / precisions)
        for share in (1, 0.4, 0.15, 0.05, 0.01):
            scales = precisions ** (-share / 2)
            new_centre, new_root = centre + share * step @ root, (axes * scales) @ axes.T @ root
            new = target(new_centre + normals @ new_root, which) - base
            if (both := held & np.isfinite(new)).mean() < 0.5:
                continue
            gains = new[both] - ratios[both] + np.log(scales).sum()
            gain, doubt = gains.mean(), 3 * gains.std() / np.sqrt(len(gains)) + 0.1
            # A long step that falls well short of its promise may have reached another mode.
            if gain + doubt + size < 0.7 * share * (1 - share / 2) * (slope @ step):
                continue
            # The gain is the fall in Kullback-Leibler divergence. Near the target that drowns in
            # sampling error, and the ratios' spread is the better guide.
            if (nearer := gain > doubt) or new[both].std() < spread:
                break
        else:
            break
        centre, root, ratios = new_centre, new_root, new
        if not nearer and new[both].std() > 0.8 * spread:
            break
    return centre, root


class _QuadraticRegression:
    """Kernel ridge regression, whose cost does not depend on the number of coefficients."""

    def __init__(self, points: np.ndarray) -> None:
        self.points = points
        products = points @ points.T / points.shape[1]
        self.spectrum, self.axes = linalg.eigh(1000 + 100 * products + products**2, driver="evd")

    def __call__(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The gradient and Hessian at 0, with the ridge that best predicts a value left out."""
        inverses = 1 / (self.spectrum[:, None] + np.logspace(-4, 2, 13))
        candidates = self.axes @ (inverses * ((values - values.mean()) @ self.axes)[:, None])
        errors = candidates / (self.axes**2 @ inverses)
        weights = candidates[:, np.argmin((errors**2).sum(axis=0))]
        size = self.points.shape[1]
        hessian = 2 * (self.points.T * weights) @ self.points / size**2
        return 100 * weights @ self.points / size, hessian
