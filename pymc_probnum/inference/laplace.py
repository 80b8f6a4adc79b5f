"""A Gaussian fitted at a mode of a log-density."""

from typing import NamedTuple

import numpy as np

from .lbfgs import Density, Effort, Optimum, lbfgs

# Lengths and slopes are in standard deviations.
_MAX_ROUGH_STEP = 3
_SLOPE_TOLERANCE, _ROUGH_SLOPE_TOLERANCE = 0.05, 0.2
_ROUNDS, _ROUGH_ROUNDS = 5, 8
_MAX_ROUGH_FALL = 10  # in log-density, from the highest point found


class Laplace(NamedTuple):
    """A Gaussian about `x`, whose covariance is `axes @ axes.T`."""

    x: np.ndarray
    logp: float
    axes: np.ndarray
    converged: bool


def principal_axes(
    density: Density, x: np.ndarray, axes: np.ndarray, difference: float = 1e-3
) -> tuple[np.ndarray, bool]:
    """A square root of Laplace's covariance at `x`, and whether the density is concave there.

    Differences the gradient over `difference` times `axes`, an earlier guess at that root.
    """
    slopes = [density(x - d)[1] - density(x + d)[1] for d in difference * axes.T]
    precision = np.array(slopes) @ axes / (2 * difference)
    if not np.isfinite(precision).all():
        return axes, False
    values, vectors = np.linalg.eigh((precision + precision.T) / 2)
    return axes @ vectors / np.sqrt(abs(values).clip(1e-14)), bool(values[0] > 0)


def laplace(density: Density, x: np.ndarray) -> Laplace:
    """Laplace's approximation at the mode that is reached from `x`."""
    axes, _ = principal_axes(density, x, np.diag(1e-3 * abs(x) + 1e-5))
    for _ in range(_ROUNDS):
        top = lbfgs(density, x, axes, Effort(60))
        x = top.x
        axes, is_concave = principal_axes(density, x, axes)
        if is_concave and np.linalg.norm(density(x)[1] @ axes) < _SLOPE_TOLERANCE:
            return Laplace(x, top.logp, axes, True)
    return _rough_laplace(density, top, axes)


def _rough_laplace(density: Density, top: Optimum, axes: np.ndarray) -> Laplace:
    """Newton's method on gradients taken a whole standard deviation apart.

    An adaptive solver or a kink can leave a density rough, but such slopes still show its bulk.
    """
    x = top.x
    for _ in range(_ROUGH_ROUNDS):
        axes, is_concave = principal_axes(density, x, axes, difference=1)
        slope = np.mean([density(x + d)[1] for d in (*axes.T, *-axes.T)], axis=0) @ axes
        length = np.linalg.norm(slope)
        x = x + axes @ slope / max(1, length / _MAX_ROUGH_STEP)
        logp = density(x)[0]
        if not logp > top.logp - _MAX_ROUGH_FALL:
            break
        if is_concave and length < _ROUGH_SLOPE_TOLERANCE:
            return Laplace(x, logp, axes, True)
    return Laplace(top.x, top.logp, axes, False)
