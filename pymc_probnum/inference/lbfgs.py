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


class Effort(NamedTuple):
    """When a climb ends.

    Attributes:
        max_iterations: After this many steps,
        slope: or where no axis is steeper than this,
        has_arrived: or at a point that passes this test.
    """

    max_iterations: int = 200
    slope: float = 1e-5
    has_arrived: Callable[[np.ndarray], bool] = lambda x: False


def along(axes: np.ndarray, offset: np.ndarray) -> np.ndarray:
    """The step that goes `offset` along each of `axes`, which is a matrix or its diagonal."""
    return axes @ offset if axes.ndim == 2 else axes * offset


def tethered(density: Density, anchor: np.ndarray, stiffness: np.ndarray) -> Density:
    """`density` times a Gaussian about `anchor`, whose diagonal precision is `stiffness`."""

    def product(x: np.ndarray) -> tuple[float, np.ndarray]:
        (logp, gradient), pull = density(x), stiffness * (anchor - x)
        return logp - pull @ (anchor - x) / 2, gradient + pull

    return product


def lbfgs(density: Density, x: np.ndarray, axes: np.ndarray, effort: Effort) -> Optimum:
    """The highest point found from `x`.

    `axes` is a guess at a square root of the covariance, as a matrix or its diagonal. Nothing moves
    along an axis of length 0.
    """
    first = density(x)
    best = Optimum(x, first[0])
    if best.logp == -np.inf:
        return best
    # SciPy stops at an infinite value, but steps back from one that is worse than the start.
    penalty = 1 + abs(best.logp) - best.logp

    def objective(offset: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal best
        point = x + along(axes, offset)
        logp, gradient = density(point) if offset.any() else first
        if logp == -np.inf:
            return penalty, np.zeros_like(offset)
        if logp > best.logp:
            best = Optimum(point, logp)
        return -logp, -along(axes.T, gradient)

    def stop_on_arrival(_: np.ndarray) -> None:
        if effort.has_arrived(best.x):
            raise StopIteration

    optimize.minimize(
        objective,
        np.zeros(axes.shape[-1]),
        jac=True,
        method="L-BFGS-B",
        callback=stop_on_arrival,
        options={"maxiter": effort.max_iterations, "gtol": effort.slope, "maxcor": _MEMORY},
    )
    return best


def along_walls(density: Density, x: np.ndarray, scales: np.ndarray, effort: Effort) -> Optimum:
    """`lbfgs`, which goes on in the other entries when some meet a region of no density."""
    met_wall = False

    def watched(x: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal met_wall
        logp, gradient = density(x)
        met_wall |= logp == -np.inf
        return logp, gradient

    optimum = lbfgs(watched, x, scales, effort)
    if not met_wall or optimum.logp == -np.inf or effort.has_arrived(optimum.x):
        return optimum
    gradient = density(optimum.x)[1]
    blocked = np.zeros(len(x), bool)
    slopes = abs(gradient * scales)
    for i in np.argsort(-slopes)[:_MAX_PROBES]:
        if slopes[i] > _LEVEL:
            probe = optimum.x.copy()
            probe[i] += _PROBE * scales[i] * np.sign(gradient[i])
            blocked[i] = density(probe)[0] == -np.inf
    if not blocked.any():
        return optimum
    return along_walls(density, optimum.x, scales * ~blocked, effort)
