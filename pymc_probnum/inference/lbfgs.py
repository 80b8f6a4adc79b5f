"""SciPy's L-BFGS, for a log-density that is -inf wherever a solve fails."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize

type Density = Callable[[np.ndarray], tuple[float, np.ndarray]]  # the value and the gradient

_MEMORY = 20
# Walls are looked for this far off, in scales, along the steepest entries that are not yet level.
_PROBE, _MAX_PROBES, _LEVEL = 1e-3, 20, 0.1


def with_data(function: Any, *data: np.ndarray) -> Density:
    """`function` with its further inputs fixed, giving -inf wherever it or its gradient fails."""

    def density(x: np.ndarray) -> tuple[float, np.ndarray]:
        logp, gradient = function(x, *data)
        return (float(logp) if np.isfinite(logp + gradient.sum()) else -np.inf), gradient

    return density


class Optimum(NamedTuple):
    x: np.ndarray
    logp: float


def lbfgs(density: Density, x: np.ndarray, axes: np.ndarray, max_iterations: int = 200) -> Optimum:
    """The highest point found from `x`.

    `axes` is a guess at a square root of the covariance, as a matrix or its diagonal. Nothing moves
    along an axis of length 0.
    """
    times = np.dot if axes.ndim == 2 else np.multiply
    best = Optimum(x, density(x)[0])
    if best.logp == -np.inf:
        return best
    # SciPy stops at an infinite value, but steps back from one that is worse than the start.
    penalty = 1 + abs(best.logp) - best.logp

    def objective(offset: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal best
        logp, gradient = density(point := x + times(axes, offset))
        if logp == -np.inf:
            return penalty, np.zeros_like(offset)
        if logp > best.logp:
            best = Optimum(point, logp)
        return -logp, -times(gradient, axes)

    options = {"maxiter": max_iterations, "maxcor": _MEMORY}
    optimize.minimize(objective, np.zeros_like(x), jac=True, method="L-BFGS-B", options=options)
    return best


def along_walls(
    density: Density, x: np.ndarray, scales: np.ndarray, max_iterations: int = 200
) -> Optimum:
    """`lbfgs`, which goes on in the other entries when some meet a region of no density."""
    optimum = lbfgs(density, x, scales, max_iterations)
    logp, gradient = density(optimum.x)
    if logp == -np.inf:
        return optimum
    blocked = np.zeros(len(x), bool)
    slopes = abs(gradient * scales)
    for i in np.argsort(-slopes)[:_MAX_PROBES]:
        if slopes[i] > _LEVEL:
            probe = optimum.x.copy()
            probe[i] += _PROBE * scales[i] * np.sign(gradient[i])
            blocked[i] = density(probe)[0] == -np.inf
    if not blocked.any():
        return optimum
    return along_walls(density, optimum.x, scales * ~blocked, max_iterations)
