"""SciPy's L-BFGS, for a log-density that is -inf wherever a solve fails."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize

type Density = Callable[[np.ndarray], tuple[float, np.ndarray]]  # the value and the gradient

_MEMORY = 20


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
