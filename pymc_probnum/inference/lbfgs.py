"""L-BFGS for a log-density that may be -inf, as it is wherever a solve fails."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

type Density = Callable[[np.ndarray], tuple[float, np.ndarray]]  # the value and the gradient
type _History = deque[tuple[np.ndarray, np.ndarray]]  # steps, and the gradient's fall over each

_MEMORY = 20
_MAX_BACKTRACKS = 30
_ARMIJO = 1e-4  # the share of its first-order rise that a step must achieve
# Bounds on the Newton decrement g' H^-1 g: twice the rise that is left.
_TOLERANCE = 1e-6
_STALLED_TOLERANCE = 1e-2


def with_data(function: Any, *data: np.ndarray) -> Density:
    """`function` with its further inputs fixed, giving -inf wherever it or its gradient fails."""

    def density(x: np.ndarray) -> tuple[float, np.ndarray]:
        logp, gradient = function(x, *data)
        return (float(logp) if np.isfinite(logp + gradient.sum()) else -np.inf), gradient

    return density


@dataclass(frozen=True)
class Optimum:
    """Where an optimiser ended. `converged` says whether the gradient vanished there."""

    x: np.ndarray
    logp: float
    converged: bool


@np.errstate(all="ignore")
def lbfgs(
    density: Density, x: np.ndarray, axes: np.ndarray, max_step: float, max_iterations: int = 200
) -> Optimum:
    """Maximise, with a backtracking line search that also retreats from points of no density.

    `axes` is a guess at a square root of the covariance, as a matrix or its diagonal. Steps and
    slopes are measured along its columns, and no step is longer than `max_step` along any.
    """
    times = np.dot if axes.ndim == 2 else np.multiply
    logp, gradient = density(x)
    if logp == -np.inf:
        return Optimum(x, logp, False)
    slope = times(gradient, axes)
    history: _History = deque(maxlen=_MEMORY)
    for _ in range(max_iterations):
        step = _newton_step(slope, history)
        decrement = slope @ step
        if decrement < _TOLERANCE:
            return Optimum(x, logp, True)
        step = step * min(1, max_step / abs(step).max())
        for _ in range(_MAX_BACKTRACKS):
            trial = x + times(axes, step)
            trial_logp, gradient = density(trial)
            rise, linear_rise = trial_logp - logp, slope @ step
            if rise > _ARMIJO * linear_rise:
                break
            # The top of the parabola through the two values and the slope.
            step = step * np.clip(linear_rise / (2 * (linear_rise - rise)), 0.1, 0.5)
        else:
            return Optimum(x, logp, decrement < _STALLED_TOLERANCE)
        trial_slope = times(gradient, axes)
        fall = slope - trial_slope
        if step @ fall > 0:
            history.append((step, fall))
        x, logp, slope = trial, trial_logp, trial_slope
    return Optimum(x, logp, False)


def _newton_step(slope: np.ndarray, history: _History) -> np.ndarray:
    """The two-loop recursion: the estimated covariance, times `slope`."""
    direction, weights = slope, []
    for step, fall in reversed(history):
        weights.append(step @ direction / (step @ fall))
        direction = direction - weights[-1] * fall
    if history:
        step, fall = history[-1]
        direction = direction * (step @ fall / (fall @ fall))
    for (step, fall), weight in zip(history, reversed(weights), strict=True):
        direction = direction + step * (weight - fall @ direction / (step @ fall))
    return direction
