"""Moves draws of one posterior onto another that may lie many deviations away."""

from collections.abc import Callable
from itertools import takewhile

import numpy as np
from scipy import linalg

# The log-density at some points, given also the index of the draw from which each was moved.
type Target = Callable[[np.ndarray, np.ndarray], np.ndarray]
# Likewise, and given the root, the gradient of the log-ratio in the normals.
type Slopes = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]

_MAX_MOVES = 30
_MAX_REGRESSION_DRAWS, _MAX_GRADIENT_DRAWS = 1000, 200
_STEP_SHARES = (1, 0.4, 0.15, 0.05, 0.01)
_MIN_FINITE_SHARE = 0.5
_MIN_PRECISION = 0.4  # so one move widens the draws by 1.6 at most
_MIN_PROMISE_KEPT = 0.7
# On the sd of the log-ratios: below this the two densities agree, and by this it must shrink.
_MATCHED_SPREAD, _STALLED_SPREAD_RATIO = 0.2, 0.8


def whitened(points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`normals`, `centre` and `root`, such that `points = centre + normals @ root`."""
    n_draws, size = points.shape
    centre, sd = points.mean(axis=0), points.std(axis=0).clip(1e-150)
    scaled = (points - centre) / sd
    # With few draws for each dimension, the smallest eigenvalues are underestimates.
    ridge = (size / n_draws) ** 2 if 4 * size > n_draws else 1e-13
    root = linalg.cholesky((scaled.T @ scaled / n_draws + ridge * np.eye(size)) / (1 + ridge))
    return linalg.solve_triangular(root, scaled.T, trans="T").T, centre, root * sd


def root_by_scores(points: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """A root of the covariance `S` with `S cov(scores) S = cov(points)`.

    For a Gaussian it is exact once there are more draws than dimensions, where the draws' own
    covariance is still far off.
    """
    n_draws, size = points.shape
    sd = points.std(axis=0).clip(1e-150)
    ridge = (1e-8 if n_draws > size + 1 else 0.1) * np.eye(size)
    lower = linalg.cholesky(np.cov((points / sd).T) + ridge, lower=True)
    spectrum, axes = linalg.eigh(lower.T @ (np.cov((scores * sd).T) + ridge) @ lower)
    return (lower @ axes * spectrum.clip(1e-12) ** -0.25).T * sd


def moved(
    target: Target,
    normals: np.ndarray,
    centre: np.ndarray,
    root: np.ndarray,
    source: Callable[[np.ndarray], np.ndarray],
    order: np.ndarray,
    slopes: Slopes | None = None,
    can_go_on: Callable[[], bool] = lambda: True,
) -> tuple[np.ndarray, np.ndarray]:
    """The `centre` and `root` that carry a sample closest to `target`, by Newton's method.

    An affine map changes a density by a constant, so `source`, the log-density of the draws with
    given indices, stays valid as they move. Slope and curvature come from a quadratic fitted to
    the log-ratio of the densities. That needs no gradient, and is free of Monte Carlo error once
    the two agree. In many dimensions it needs too many draws, and `slopes` are fitted instead.
    The first draws in `order` are fitted. No move is tried unless it `can_go_on`.
    """
    size = normals.shape[1]
    n_coefficients = (size + 1) * (size + 2) // 2
    n_fitted = min(n_coefficients * 4 // 3 + 60, _MAX_REGRESSION_DRAWS)
    if slopes is not None:
        n_fitted = min(2 * size + 40, _MAX_GRADIENT_DRAWS)
    which = order[:n_fitted]
    normals, base = normals[which], source(which)
    ratios = target(centre + normals @ root, which) - base
    regression = _QuadraticRegression(normals)
    for _ in range(_MAX_MOVES):
        finite = np.isfinite(ratios)
        if finite.mean() < _MIN_FINITE_SHARE or (spread := ratios[finite].std()) < _MATCHED_SPREAD:
            break
        # On these axes the source is N(0, I), so the target's precision is I - curvature.
        if slopes is None:
            slope, curvature = regression(np.where(finite, ratios, ratios[finite].min()))
        else:
            slope, curvature = _fit_slopes(normals, slopes(centre + normals @ root, which, root))
        precisions, axes = linalg.eigh(np.eye(size) - curvature)
        precisions = np.abs(precisions).clip(_MIN_PRECISION)
        step = axes @ (slope @ axes / precisions)
        for share in takewhile(lambda _: can_go_on(), _STEP_SHARES):
            scales = precisions ** (-share / 2)
            new_centre, new_root = centre + share * step @ root, (axes * scales) @ axes.T @ root
            new = target(new_centre + normals @ new_root, which) - base
            both = finite & np.isfinite(new)
            if both.mean() < _MIN_FINITE_SHARE:
                continue
            # The mean gain is the fall in Kullback-Leibler divergence from the target.
            gains = new[both] - ratios[both] + np.log(scales).sum()
            gain, margin = gains.mean(), 3 * gains.std() / np.sqrt(len(gains)) + 0.1
            # A long step that falls well short of the quadratic's rise may be in another mode.
            promise = share * (1 - share / 2) * (slope @ step)
            if gain + margin + size < _MIN_PROMISE_KEPT * promise:
                continue
            # Near the target the gain drowns in sampling error, and the spread is the better guide.
            is_nearer, new_spread = gain > margin, new[both].std()
            if is_nearer or new_spread < spread:
                break
        else:
            break
        centre, root, ratios = new_centre, new_root, new
        if not is_nearer and new_spread > _STALLED_SPREAD_RATIO * spread:
            break
    return centre, root


def _fit_slopes(points: np.ndarray, slopes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The gradient and Hessian at 0, which is shrunk towards a multiple of the identity."""
    size, finite = points.shape[1], np.isfinite(slopes).all(axis=1)
    if finite.mean() < _MIN_FINITE_SHARE:
        return np.zeros(size), np.zeros((size, size))
    points, slopes = points[finite], slopes[finite]
    x, y = points - points.mean(axis=0), slopes - slopes.mean(axis=0)
    multiple, ridge = (x * y).sum() / (x * x).sum(), 0.1 * size * min(size / len(x), 1) ** 2
    rest = x.T @ linalg.solve(x @ x.T + ridge * np.eye(len(x)), y - multiple * x, assume_a="pos")
    hessian = multiple * np.eye(size) + (rest + rest.T) / 2
    return slopes.mean(axis=0) - points.mean(axis=0) @ hessian, hessian


class _QuadraticRegression:
    """Kernel ridge regression, whose cost does not depend on the number of coefficients.

    The kernel is `CONSTANT + LINEAR p + p^2`, with `p = x . y / size`: curvature is shrunk most.
    """

    CONSTANT, LINEAR = 1000, 100
    RIDGES = np.logspace(-4, 2, 13)

    def __init__(self, points: np.ndarray) -> None:
        self.points = points
        products = points @ points.T / points.shape[1]
        kernel = self.CONSTANT + self.LINEAR * products + products**2
        self.spectrum, self.axes = linalg.eigh(kernel, driver="evd")

    def __call__(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The gradient and Hessian at 0, with the ridge that best predicts a value left out."""
        # With G = (kernel + ridge I)^-1, the weights are G y, and y[i] left out is missed by
        # (G y)[i] / G[i, i]. Each ridge has a column.
        inverses = 1 / (self.spectrum[:, None] + self.RIDGES)
        candidates = self.axes @ (inverses * ((values - values.mean()) @ self.axes)[:, None])
        errors = candidates / (self.axes**2 @ inverses)
        weights = candidates[:, np.argmin((errors**2).sum(axis=0))]
        size = self.points.shape[1]
        hessian = 2 * (self.points.T * weights) @ self.points / size**2
        return self.LINEAR * weights @ self.points / size, hessian
