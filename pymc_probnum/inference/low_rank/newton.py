"""Newton's method with no matrix: the Hessian's products are differences of the gradient."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh_tridiagonal

from pymc_probnum.inference.lbfgs import Density

from .lanczos import Product, lanczos
from .precision import LowRankPrecision

_MAX_STEPS, _MAX_RETREATS, _MAX_SHORTENINGS = 100, 20, 4
_FORCING = 0.1  # the share of the gradient that a step may leave


class NoDensityError(ArithmeticError):
    """A solve fails however near the point of interest."""


class Place(NamedTuple):
    x: np.ndarray
    logp: float
    gradient: np.ndarray


@dataclass(frozen=True)
class Differences:
    """Of a gradient, over `step` standard deviations: on one side of a point, or on both."""

    density: Density
    step: float
    is_central: bool

    def at(self, x: np.ndarray) -> Place:
        return Place(x, *self.density(x))

    def hessian(self, place: Place) -> Product:
        """Products with minus the Hessian, for rows that are about one standard deviation long."""

        def product(row: np.ndarray) -> np.ndarray:
            for step in self.step / 10.0 ** np.arange(_MAX_SHORTENINGS):
                ahead = self.at(place.x + step * row)
                behind = self.at(place.x - step * row) if self.is_central else place
                if np.isfinite(ahead.logp + behind.logp):
                    return (behind.gradient - ahead.gradient) / (step * (1 + self.is_central))
            raise NoDensityError

        return lambda rows: np.array([*map(product, rows)]).reshape(rows.shape)


class KrylovSystem:
    """`(H + damping) s = slope`, in the smallest Krylov space that leaves a share `forcing`.

    `H` is whitened, and its eigenvalues count as positive, so that `s` always leads uphill.
    """

    def __init__(self, hessian: Product, slope: np.ndarray, forcing: float, damping: float) -> None:
        allowed = forcing * np.linalg.norm(slope)
        spaces = lanczos(hessian, slope[None], np.random.default_rng(0))
        for self._basis, matrix, remainder in spaces:
            values, self._rotation = eigh_tridiagonal(np.diag(matrix), np.diag(matrix, 1))
            self._values = abs(values).clip(1e-8)
            self._slopes = self._rotation[0] * (self._basis[0] @ slope)
            last = self._rotation[-1] @ (self._slopes / (self._values + damping))
            if abs(last) * np.linalg.norm(remainder) <= allowed:
                break

    def solution(self, damping: float = 0) -> np.ndarray:
        return self._rotation @ (self._slopes / (self._values + damping)) @ self._basis

    def gain(self, damping: float = 0) -> float:
        """The rise in log-density that the solution promises."""
        step = self._slopes / (self._values + damping)
        return float(step @ (self._slopes - self._values * step / 2))


def climbed(
    differences: Differences, place: Place, precision: LowRankPrecision, tolerance: float
) -> Place:
    """The mode, to `tolerance` standard deviations, or the highest place found on the way.

    Steps are damped as by Levenberg and Marquardt, in the metric of `precision`.
    """
    damping = 0.0
    for _ in range(_MAX_STEPS):
        if np.linalg.norm(slope := precision.slopes(place.gradient)) < tolerance:
            break
        hessian = precision.whitened(differences.hessian(place))
        system = KrylovSystem(hessian, slope, _FORCING, damping)
        for _ in range(_MAX_RETREATS):
            step, promised = system.solution(damping), system.gain(damping)
            trial = differences.at(place.x + precision.offsets(step))
            gained = _rise(place, trial)
            if gained > promised / 4:
                damping /= 10 if gained > promised * 3 / 4 else 1
            else:  # a pull that about halves the step
                damping = max(4 * damping, 2 * promised / (step @ step))
            if gained > 0:
                break
        else:
            break
        place = trial
        if system.gain() < tolerance**2 / 20:
            break
    return place


def _rise(start: Place, end: Place) -> float:
    """Over a short step, slopes measure it better than values that a solver has left rough."""
    rise = end.logp - start.logp
    if not abs(rise) < 1e-3:
        return rise
    return float((start.gradient + end.gradient) @ (end.x - start.x) / 2)
