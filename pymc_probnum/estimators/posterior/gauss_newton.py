"""The posterior's modes, in normal scores z, where the prior is N(0, I)."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pymc_probnum.estimators.priors import Priors
from pymc_probnum.estimators.sparse_grid.criteria import ArrayMap

STEP = 1e-4  # for differences: large enough to rise above an adaptive solver's jitter
LENGTHS = np.array([1.0, 0.4, 0.1, 0.01])
MAX_MODES = 16


class Mode(NamedTuple):
    z: np.ndarray
    precision: np.ndarray
    residuals: np.ndarray
    jacobian: np.ndarray  # of the residuals, one row a parameter
    energy: float  # minus the log density

    @property
    def log_mass(self) -> float:
        return -self.energy - np.linalg.slogdet(self.precision)[1] / 2

    def distance(self, z: np.ndarray) -> float:
        return float(np.sqrt((z - self.z) @ self.precision @ (z - self.z)))

    def informed(self) -> np.ndarray:
        """Parameters that, once pinned down, leave the rest close to their priors."""
        precision = self.precision.copy()
        chosen: list[int] = []
        while True:
            information = np.diag(precision) + 4 * self.z**2
            information[chosen] = 0
            j = int(information.argmax())
            if information[j] < 3:
                return np.array(sorted(chosen), np.int64)
            chosen.append(j)
            precision -= np.outer(precision[j], precision[j] / precision[j, j])


def energies(residuals: np.ndarray, z: np.ndarray) -> np.ndarray:
    return ((residuals**2).sum(axis=-1) + (z**2).sum(axis=-1)) / 2


def find_modes(
    residuals: ArrayMap, priors: Priors, starts: np.ndarray, affordable: Callable[[int], bool]
) -> list[Mode]:
    """Gauss-Newton from all `starts` at once. The modes that hold any mass come heaviest first."""

    def at(z: np.ndarray) -> np.ndarray:
        return residuals(priors.from_normal(z.reshape(-1, dim))).reshape(*z.shape[:-1], -1)

    z, dim = starts, priors.dim
    stencil = STEP * np.eye(dim + 1, dim, k=-1)
    found: list[Mode] = []
    for remaining in range(60, -1, -1):
        if not len(z) or not affordable(len(z) * (dim + 1 + len(LENGTHS))):
            break
        around = at(z[:, None] + stencil)
        r, jacobian = around[:, 0], (around[:, 1:] - around[:, :1]) / STEP
        precision = jacobian @ jacobian.mT + np.eye(dim) * (1 + _bending(priors, z))[:, None]
        precision *= 1 + 1e-13 * np.eye(dim)  # stays definite however small the noise
        gradient = (jacobian @ r[..., None])[..., 0] + z
        step = -np.linalg.solve(precision, gradient[..., None])[..., 0]
        settled = -(step * gradient).sum(axis=1) < 1e-3
        step /= np.maximum(np.abs(step).max(axis=1, keepdims=True), 1)
        trials = np.clip(z[:, None] + LENGTHS[:, None] * step[:, None], -20, 20)
        before, after = energies(r, z), energies(at(trials), trials)
        settled |= (after.min(axis=1) > before - 1e-4) | (remaining == 0)
        moving: list[Mode] = []
        onward = []
        for i in np.argsort(before):
            mode = Mode(z[i], precision[i], r[i], jacobian[i], before[i])
            twins = (m for m in found + moving if m.energy <= mode.energy + 0.5)
            if any(twin.distance(mode.z) < 1 for twin in twins):
                continue
            if settled[i]:
                found.append(mode)
            else:
                moving.append(mode)
                onward.append(trials[i, after[i].argmin()])
        z = np.array(onward)
    return heaviest(found)


def heaviest(modes: list[Mode]) -> list[Mode]:
    kept: list[Mode] = []
    for mode in sorted(modes, key=lambda mode: -mode.log_mass):
        if kept and mode.log_mass < kept[0].log_mass - 35:
            break
        if all(other.distance(mode.z) >= 1 for other in kept):
            kept.append(mode)
    return kept[:MAX_MODES]


def _bending(priors: Priors, z: np.ndarray) -> np.ndarray:
    """Curvature that comes from the map to normal scores, when data push against a bound."""
    low, middle, high = (priors.from_normal(z + shift) for shift in (-0.01, 0.0, 0.01))
    return np.maximum(-z * 200 * (high - 2 * middle + low) / np.maximum(high - low, 1e-14), 0)
