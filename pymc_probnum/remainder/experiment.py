"""Where a solver's error is measured: about the parameters that explain the data, if there are any.

The error changes its shape with the parameters, so one that is measured elsewhere in the prior says
little about the posterior.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from pytensor.graph import Variable
from pytensor.tensor import TensorVariable

from .draws import Draws
from .prior import Prior
from .sizes import signal

DRAWS = 24
REACH = 0.03  # how far a draw moves the predictions along each axis, as a share of their spread
POOR_FIT = 0.25  # a misfit past which the search may have failed, so half the draws are the prior's
CLOSE_ENOUGH = 1e-3  # a misfit
SCREENED, MAX_STARTS, MAX_STEPS = 48, 4, 30
SLOPES_PER_STEP = 24  # over all starts, but for the first
DIFFERENCE, DISTINCT = 1e-3, 0.03  # in the prior's normal coordinates
DAMPINGS = 0, *np.logspace(-6, 1, 8)  # as shares of the largest curvature

type Residuals = Callable[[np.ndarray, int], np.ndarray]  # from the arguments of `Prior.at`


@dataclass(frozen=True, eq=False)
class ObservedData:
    """Data, with NaN in their gaps; one over their `sigma`; and their mean, given a solution."""

    values: np.ndarray
    precisions: np.ndarray
    predict: Callable[[TensorVariable], TensorVariable]

    @cached_property
    def weights(self) -> np.ndarray:
        """They turn residuals into shares of the data's spread. All are 0 for a placeholder."""
        weights = np.where(np.isfinite(self.values), self.precisions, 0)
        values = np.nan_to_num(self.values, posinf=0, neginf=0)
        varies = len(np.unique(values[weights > 0])) > 1
        return weights / signal(values, weights) if varies else 0 * weights

    @property
    def noise(self) -> float:
        """`sigma`, as a share of the data's spread."""
        return float((self.weights / self.precisions).max())


class _BestFit(NamedTuple):
    """A local minimum of the cost. `like` is the pool's draw that lends it its whole numbers."""

    cost: float
    at: np.ndarray
    like: int
    residuals: np.ndarray
    slopes: np.ndarray

    @property
    def misfit(self) -> float:
        return _rms(self.residuals)


@dataclass(eq=False)
class Experiment:
    """A solution, and what is known of its use.

    Attributes:
        settings: Values that stand in for today's `pm.Data`.
        fits: The best ones to the data, when draws were last asked for.
    """

    solution: TensorVariable
    data: ObservedData | None
    sigma_is_unknown: bool
    settings: Mapping[Variable, Variable] = field(default_factory=dict)
    fits: list[_BestFit] = field(default_factory=list)

    @cached_property
    def prior(self) -> Prior:
        outputs = self.solution if self.data is None else self.data.predict(self.solution)
        return Prior(outputs, self.settings)

    @property
    def reach(self) -> float:
        """How much the data may change, as a share of their spread, and be held by these draws."""
        return 1.5 * max(REACH, *(min(fit.misfit, POOR_FIT) for fit in self.fits), 0)

    def draws(self, outputs: TensorVariable, n: int = DRAWS) -> Draws:
        """Up to `n` new ones. `outputs` is the best version of the solution that is at hand."""
        if self.data is None or not self.data.weights.any() or not self.prior.coordinates.size:
            return self.prior.draws_all_over(n)
        residuals = self._residuals(self.data, outputs)
        found = [_descended(residuals, fit.at, fit.like) for fit in self.fits]
        # After a refinement the fits need only be corrected, unless they then miss the data.
        expected = 2 * (CLOSE_ENOUGH if self.sigma_is_unknown else self.data.noise)
        if not any(fit and fit.misfit < expected + CLOSE_ENOUGH for fit in found):
            found += [_descended(residuals, *start) for start in self._starts(residuals, n)]
        self.fits = fits = _best([fit for fit in found if fit])
        if not fits:
            return self.prior.draws(n)
        rows = [self._about(fits[k % len(fits)], residuals) for k in range(n)]
        if not (are_near := fits[0].misfit <= POOR_FIT):
            others = self.prior.rows(n // 2)
            rows[1 : 2 * len(others) : 2] = others
        noise = fits[0].misfit if self.sigma_is_unknown else min(fits[0].misfit, self.data.noise)
        return replace(self.prior.as_draws(rows), noise=noise, are_near=are_near)

    def _residuals(self, data: ObservedData, outputs: TensorVariable) -> Residuals:
        prior, is_present = self.prior, data.weights > 0
        predict = prior.as_draws([]).function([data.predict(outputs)])

        @np.errstate(all="ignore")
        def residuals(coordinates: np.ndarray, like: int) -> np.ndarray:
            (mean,) = predict(prior.point(prior.at(coordinates, like)))
            return ((mean - data.values) * data.weights)[is_present]

        return residuals

    def _starts(self, residuals: Residuals, n: int) -> list[tuple[np.ndarray, int]]:
        """The best of the prior's centre and some draws. A large problem, with few, has fewer."""
        points = self.prior.coordinates[: SCREENED * n // DRAWS].copy()
        points[0], points[1::2] = 0, self.prior.widening * points[1::2]
        costs = [_cost(residuals(at, k), at) for k, at in enumerate(points)]
        count = np.clip(min(SLOPES_PER_STEP // points.shape[1], MAX_STARTS * n // DRAWS), 1, None)
        return [(points[k], int(k)) for k in np.argsort(costs)[:count]]

    def _about(self, fit: _BestFit, residuals: Residuals) -> np.ndarray:
        """A draw from Laplace's approximation, for data so noisy that it holds the posterior."""
        reach = max(REACH, fit.misfit)
        precision = _precision(fit.slopes, len(fit.residuals) * reach**2)
        normals = self.prior.rng.standard_normal(len(fit.at))
        step = np.linalg.solve(np.linalg.cholesky(precision).T, normals)
        # Where the data say little, a long step can leave the region in which that is so.
        for _ in range(MAX_STEPS):
            moved = _rms(residuals(fit.at + step, fit.like) - fit.residuals)
            if moved <= 2 * _rms(fit.slopes @ step) + reach:
                break
            step /= 2
        return self.prior.at(fit.at + step, fit.like)


@np.errstate(over="ignore")
def _rms(x: np.ndarray) -> float:
    return float(np.sqrt(np.mean(x**2)))


def _best(fits: list[_BestFit]) -> list[_BestFit]:
    """The distinct ones that explain the data about as well as the first."""
    kept: list[_BestFit] = []
    for fit in sorted(fits, key=lambda fit: fit.cost):
        is_new = all(_rms(fit.at - other.at) > DISTINCT for other in kept)
        if not kept or (is_new and fit.misfit < 1.5 * kept[0].misfit + REACH / 3):
            kept.append(fit)
    return kept[:MAX_STARTS]


def _cost(residuals: np.ndarray, at: np.ndarray) -> float:
    """The negative log-posterior, with the data's noise as large as the misfit."""
    cost = len(residuals) * np.log(np.hypot(_rms(residuals), CLOSE_ENOUGH)) + at @ at / 2
    return cost if np.isfinite(cost) else np.inf


def _precision(slopes: np.ndarray, variance: float) -> np.ndarray:
    curvature = slopes.T @ slopes / variance
    return curvature + (1 + 1e-12 * np.trace(curvature)) * np.eye(len(curvature))


def _descended(residuals: Residuals, at: np.ndarray, like: int) -> _BestFit | None:
    """By Levenberg and Marquardt's method, with differences, since there may be no gradient."""
    fit, axes = None, np.eye(len(at))
    for _ in range(MAX_STEPS):
        if (cost := _cost(found := residuals(at, like), at)) == np.inf:
            break
        moved = np.transpose([residuals(at + DIFFERENCE * axis, like) - found for axis in axes])
        variance = _rms(found) ** 2 + CLOSE_ENOUGH**2
        slopes = np.where(np.abs(moved) < 1e30 * variance**0.5, moved / DIFFERENCE, 0)
        fit = _BestFit(cost, at, like, found, slopes)
        precision, gradient = _precision(slopes, variance), slopes.T @ found / variance + at
        if gradient @ np.linalg.solve(precision, gradient) < 1:
            break
        for damping in DAMPINGS:
            step = np.linalg.solve(precision + damping * precision.max() * axes, gradient)
            if _cost(residuals(at - step, like), at - step) < cost:
                at = at - step
                break
        else:
            break
    return fit
