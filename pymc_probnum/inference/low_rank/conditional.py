"""Laplace's approximation of the many unknowns, given the few hyperparameters."""

from dataclasses import dataclass, replace

import numpy as np

from pymc_probnum.inference.lbfgs import Density

from .lanczos import max_rank
from .newton import Differences, KrylovSystem, NoDensityError, Place, climbed
from .precision import LowRankPrecision

# Lengths and slopes are in standard deviations.
_SLOPE, _AIM = 0.1, 0.02
_ERROR, _ERROR_AIM = 0.1, 0.05  # as a share of a precision, in any direction
_PASSES = 3  # with each kind of difference
# A long difference sees past the roughness that an adaptive solver leaves, but blurs a curve.
_DIFFERENCES = [(1e-4, False), (1e-2, True), (0.3, True)]
_SMALL = 200  # unknowns, for which the rank may as well be full
_WIDEST = 100  # a scale, beside the value: a vague prior would leave no digits for the posterior
_SIGNS, _GROUPS, _PROBES = 8, 64, 4


@dataclass(frozen=True)
class ConditionalFit:
    """A Gaussian for the entries that are not held. The others have scales of 0.

    Attributes:
        place: Its mode.
        precision: Minus the Hessian there.
        trouble: Why those cannot be trusted, if they cannot.
    """

    place: Place
    precision: LowRankPrecision
    trouble: str | None = None


class Conditionals:
    """Fits at any values of the entries `held`.

    Args:
        density: The log-posterior.
        prior: The log-prior, whose curvature scales each entry.
    """

    def __init__(self, density: Density, prior: Density, held: np.ndarray) -> None:
        self.held, self._prior, self._rng = held, prior, np.random.default_rng(0)
        self._is_small = len(held) <= _SMALL
        self._kinds = [Differences(density, *kind) for kind in _DIFFERENCES[self._is_small :]]

    @property
    def differences(self) -> Differences:
        return self._kinds[0]

    def scales(self, x: np.ndarray, which: np.ndarray) -> np.ndarray:
        """The prior's sds along the entries `which`, from its Hessian's diagonal.

        Random signs find that exactly if the entries are independent.
        """
        signs = np.random.default_rng(0).choice([-1e-5, 1e-5], (_SIGNS, len(x)))
        steps, gradient = signs * np.maximum(abs(x), 1e-2), self._prior(x)[1]
        changes = [gradient - self._prior(x + step * which)[1] for step in steps]
        curvatures = np.mean(changes / steps, axis=0)
        scales = np.where(curvatures > 0, curvatures, 1) ** -0.5
        if self._is_small or which.sum() <= _SMALL:
            scales = np.minimum(scales, _WIDEST * np.maximum(abs(x), 1))
        return scales * which

    def fit(
        self, x: np.ndarray, guess: LowRankPrecision | None, is_checked: bool
    ) -> ConditionalFit:
        """From `x` and a `guess`, until no precision is off by more than a tenth.

        If it `is_checked`, a second search from other random directions has confirmed that.
        """
        place = self.differences.at(x)
        if place.logp == -np.inf:
            raise NoDensityError
        guess = self._rescaled(guess, place.x)
        while True:
            for _ in range(_PASSES):
                place = climbed(self.differences, place, guess, _AIM)
                hessian, guess = self.differences.hessian(place), self._rescaled(guess, place.x)
                guess, ratios = guess.fitted(hessian, _ERROR_AIM, self._rng)
                trouble = self._trouble(place, guess, ratios, _ERROR if is_checked else np.inf)
                if not trouble or self._is_crowded(guess):
                    return ConditionalFit(place, guess, trouble)
            if len(self._kinds) == 1:
                return ConditionalFit(place, guess, trouble)
            del self._kinds[0]

    def _rescaled(self, guess: LowRankPrecision | None, x: np.ndarray) -> LowRankPrecision:
        scales = self.scales(x, ~self.held)
        if guess is None:
            return LowRankPrecision.diagonal(scales)
        is_same = self._is_small or np.allclose(scales, guess.scales, rtol=0.005, atol=0)
        return guess if is_same else replace(guess, scales=scales)

    def _is_crowded(self, precision: LowRankPrecision) -> bool:
        return (~self.held).sum() > len(precision.values) > 0.95 * max_rank(len(self.held)) and (
            max_rank(len(self.held)) < len(self.held)
        )

    def _trouble(
        self, place: Place, precision: LowRankPrecision, ratios: np.ndarray, tolerance: float
    ) -> str | None:
        if self._is_crowded(precision):
            return (
                f"The posterior differs from independent priors in over {len(precision.values)} "
                "directions, which is the limit. Write a correlated prior as a function of "
                "independent variables, as MaternField does, or use fewer data."
            )
        if (slope := np.linalg.norm(precision.slopes(place.gradient))) > _SLOPE:
            return (
                f"Newton's method stopped {slope:.2g} sd short of a mode. The density may have a "
                "kink, or no bound, or be greatest where a solve fails. Try other `initvals`."
            )
        if ratios.min() <= 0:
            return (
                "The search ended at a saddle, or on a flat ridge, and not at a mode. Try other "
                "`initvals`, or give every variable a proper prior."
            )
        if (error := abs(ratios - 1).max()) > tolerance:
            return (
                f"Two estimates of the curvature differ by {error:.0%}, so the gradient is rough. "
                "Tighten the solver's tolerance, or smooth any kink in the model."
            )
        return None

    def tangents(self, fit: ConditionalFit, moves: np.ndarray) -> np.ndarray:
        """`moves` of the held entries, about an sd long, with those that they cause in the mode."""
        precision, hessian = fit.precision, self.differences.hessian(fit.place)
        for _ in range(2):  # the first differences cross the ridge, so they are less accurate
            pulls = precision.slopes(-hessian(moves))
            systems = [KrylovSystem(precision.whitened(hessian), x, 1e-2, 0) for x in pulls]
            moves = moves + precision.offsets(np.array([x.solution() for x in systems]))
        return moves

    def volume_gradient(self, fit: ConditionalFit) -> np.ndarray:
        """That of `-log det(H) / 2`: half the Laplacian of the gradient, in standard deviations.

        Random signs let many directions share a difference, and a few stand for all that the
        data barely inform.
        """
        precision, rng = fit.precision, np.random.default_rng(0)
        vectors, n_free = precision.vectors, int((~self.held).sum())
        if n_free <= _GROUPS:
            directions = np.eye(len(self.held))[~self.held]
        else:
            signed = vectors * rng.choice([-1, 1], (len(vectors), 1))
            groups = [signed[k::_GROUPS].sum(axis=0) for k in range(min(_GROUPS, len(vectors)))]
            rest = np.random.default_rng(1).choice([-1, 1], (_PROBES, len(self.held))) * ~self.held
            rest = rest - rest @ vectors.T @ vectors
            rest *= np.sqrt((n_free - len(vectors)) / ((rest**2).sum() + 1e-300))
            directions = np.vstack([*groups, rest])
        total = np.zeros(len(self.held))
        for direction, offset in zip(directions, precision.offsets(directions), strict=True):
            step = np.sqrt(self.differences.step) / (1 + direction @ direction) ** 0.25
            ends = [self.differences.at(fit.place.x + sign * step * offset) for sign in (1, -1)]
            if ends[0].logp + ends[1].logp == -np.inf:
                raise NoDensityError
            total += (ends[0].gradient + ends[1].gradient - 2 * fit.place.gradient) / step**2
        return total / 2
