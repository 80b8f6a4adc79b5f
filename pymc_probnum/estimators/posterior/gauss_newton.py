"""Descent to the posterior's modes, in normal scores z, where the prior is N(0, I)."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pymc_probnum.estimators.priors import Priors
from pymc_probnum.modes import Mode, heaviest

from .density import Posterior

STEP = 1e-4  # for differences: large enough to rise above an adaptive solver's jitter
LENGTHS = np.array([1.0, 0.4, 0.1, 0.01])  # of the line search
MAX_ITERATIONS = 60
MAX_MODES = 16
DEPTH = 35  # a mode whose log mass is this far below the best is below rounding
INFORMED = 3  # a posterior precision, where the prior's is 1


@dataclass(frozen=True, eq=False)
class LinearisedMode(Mode):
    """A mode `x` in normal scores, where the precision is I + J J'."""

    residuals: np.ndarray
    jacobian: np.ndarray  # J, of the residuals: one row a parameter

    def informed(self) -> np.ndarray:
        """Parameters that, once pinned down, leave the rest close to their priors."""
        precision = self.precision.copy()
        chosen: list[int] = []
        while True:
            information = np.diag(precision) + 4 * self.x**2  # narrowed, or moved
            information[chosen] = 0
            j = int(information.argmax())
            if information[j] < INFORMED:
                return np.array(sorted(chosen), np.int64)
            chosen.append(j)
            precision -= np.outer(precision[j], precision[j] / precision[j, j])


def descend(
    posterior: Posterior, starts: np.ndarray, affordable: Callable[[int], bool]
) -> list[LinearisedMode]:
    """Gauss-Newton from all `starts` at once. The modes that hold any mass come heaviest first."""
    z, priors, dim = starts, posterior.priors, posterior.priors.dim
    stencil = STEP * np.eye(dim + 1, dim, k=-1)
    found: list[LinearisedMode] = []
    for remaining in range(MAX_ITERATIONS, -1, -1):
        if not len(z) or not affordable(len(z) * (dim + 1 + len(LENGTHS))):
            break
        around = posterior.residuals(z[:, None] + stencil)
        r, jacobian = around[:, 0], (around[:, 1:] - around[:, :1]) / STEP
        precision = jacobian @ jacobian.mT + np.eye(dim) * (1 + _bending(priors, z))[:, None]
        precision *= 1 + 1e-13 * np.eye(dim)  # stays definite however small the noise
        gradient = (jacobian @ r[..., None])[..., 0] + z
        step = -np.linalg.solve(precision, gradient[..., None])[..., 0]
        settled = -(step * gradient).sum(axis=1) < 1e-3
        step /= np.maximum(np.abs(step).max(axis=1, keepdims=True), 1)
        trials = np.clip(z[:, None] + LENGTHS[:, None] * step[:, None], -20, 20)
        before, after = posterior.logp(z, r), posterior.logp(trials)
        settled |= (after.max(axis=1) < before + 1e-4) | (remaining == 0)
        moving: list[LinearisedMode] = []
        onward = []
        for i in np.argsort(-before):
            mode = LinearisedMode(z[i], before[i], precision[i], r[i], jacobian[i])
            twins = (other for other in found + moving if other.logp >= mode.logp - 0.5)
            if any(twin.distance(mode.x) < 1 for twin in twins):
                continue
            if settled[i]:
                found.append(mode)
            else:
                moving.append(mode)
                onward.append(trials[i, after[i].argmax()])
        z = np.array(onward)
    return heaviest(found, DEPTH)[:MAX_MODES]


def _bending(priors: Priors, z: np.ndarray) -> np.ndarray:
    """-z t''(z) / t'(z): the curvature that Gauss-Newton misses when data push against a bound."""
    h = 0.01
    low, middle, high = (priors.from_normal(z + shift) for shift in (-h, 0.0, h))
    return np.maximum(-z * (2 / h) * (high - 2 * middle + low) / np.maximum(high - low, 1e-14), 0)
