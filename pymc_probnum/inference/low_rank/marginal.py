"""The hyperparameters' own mode and curvature, with all other unknowns integrated out.

The joint mode would mislead. There a field fits the noise, so the noise's sd runs to zero, and an
amplitude grows so that its weights can shrink. Laplace's volume factor restores the balance.
"""

from dataclasses import dataclass

import numpy as np

from .conditional import ConditionalFit, Conditionals
from .gaussian import RidgeGaussian
from .newton import NoDensityError

_SLOPE = 0.15  # in standard deviations
_MAX_STEPS, _ROUNDS = 40, 4
_SLACK = 1.0  # in log-density, which the rough volumes leave uncertain
_GROWTH = 1.5  # of the longest step, which begins as one sd of the prior


@dataclass(frozen=True)
class _Station:
    """A point on the ridge. Its `tangents` and `slope` are per unit of each hyperparameter."""

    fit: ConditionalFit
    tangents: np.ndarray
    slope: np.ndarray

    @property
    def height(self) -> float:
        return self.fit.place.logp + self.fit.precision.log_volume


def approximation(conditionals: Conditionals, x: np.ndarray) -> tuple[RidgeGaussian, str | None]:
    """The one that is reached from `x`, and what is wrong with it, if anything."""
    if conditionals.held.any():
        return _RidgeClimb(conditionals, x).approximation()
    fit = conditionals.fit(x, None, is_checked=True)
    empty = np.empty((0, len(x))), np.empty((0, 0, len(x)))
    return RidgeGaussian(fit.place.x, fit.precision, *empty), fit.trouble


class _RidgeClimb:
    """A quasi-Newton climb, in which a unit of each hyperparameter is an sd of its prior."""

    def __init__(self, conditionals: Conditionals, x: np.ndarray) -> None:
        self._conditionals, held = conditionals, np.flatnonzero(conditionals.held)
        self._units = np.zeros((len(held), len(x)))
        self._units[range(len(held)), held] = conditionals.scales(x, conditionals.held)[held]
        self._hessian = np.eye(len(held))
        self._here = self._station(conditionals.fit(x, None, is_checked=False), self._units)
        products = conditionals.differences.hessian(self._here.fit.place)(self._here.tangents)
        self._hessian = _positive(products @ self._here.tangents.T, least=1)

    def approximation(self) -> tuple[RidgeGaussian, str | None]:
        for _ in range(_ROUNDS):
            self._climb()
            axes = self._axes
            bends, is_concave = self._measure(axes)
            if is_level := np.linalg.norm(self._axes @ self._here.slope) < 2 * _SLOPE:
                break
        here, last = self._here, np.linalg.solve(self._hessian, self._here.slope) * is_level
        x = here.fit.place.x + last @ here.tangents
        fit = self._conditionals.fit(x, here.fit.precision, is_checked=True)
        tangents = self._conditionals.tangents(fit, self._axes @ here.tangents)
        bends = np.einsum("ai,bj,ijn->abn", self._axes, self._axes, bends, optimize=True)
        trouble = (
            "No mode of the hyperparameters was found: the data may not bound them, as when a "
            "noise sd could as well be zero. Narrow their priors, or fix them."
        )
        gaussian = RidgeGaussian(fit.place.x, fit.precision, tangents, bends)
        return gaussian, fit.trouble or (None if is_level and is_concave else trouble)

    @property
    def _axes(self) -> np.ndarray:
        """Rows that are one standard deviation long, by the latest Hessian."""
        values, vectors = np.linalg.eigh(self._hessian)
        return (vectors / np.sqrt(values)).T

    def _station(self, fit: ConditionalFit, guess: np.ndarray) -> _Station:
        axes = self._axes
        tangents = np.linalg.solve(axes, self._conditionals.tangents(fit, axes @ guess))
        gradient = fit.place.gradient + self._conditionals.volume_gradient(fit)
        return _Station(fit, tangents, tangents @ gradient)

    def _moved(self, step: np.ndarray) -> _Station | None:
        here, conditionals = self._here, self._conditionals
        # A long step along the tangent may leave the ridge further behind than none would.
        starts = [here.fit.place.x + step @ moves for moves in (here.tangents, self._units)]
        start = max(starts, key=lambda x: conditionals.differences.at(x).logp)
        try:
            fit = conditionals.fit(start, here.fit.precision, is_checked=False)
            return None if fit.trouble else self._station(fit, here.tangents)
        except NoDensityError:
            return None

    def _climb(self) -> None:
        radius = 1.0
        for _ in range(_MAX_STEPS):
            here = self._here
            if np.linalg.norm(self._axes @ here.slope) < _SLOPE:
                return
            step = _within(self._hessian, here.slope, radius)
            if step @ here.slope < _SLOPE**2 / 10:
                return
            there, length = self._moved(step), float(np.linalg.norm(step))
            if there is not None:
                self._hessian = _bfgs(self._hessian, step, here.slope - there.slope)
            if there is None or not (there.height > here.height - _SLACK or here.fit.trouble):
                radius = length / 3
            elif there.slope @ step < -(here.slope @ step) / 4:  # well past the top
                self._here, radius = there, length / 2
            else:
                self._here, radius = there, max(radius, _GROWTH * length)

    def _measure(self, axes: np.ndarray) -> tuple[np.ndarray, bool]:
        """Sets the Hessian by differences. Returns the ridge's bends, and whether it is concave."""
        here, falls, turns = self._here, [], []
        for axis in axes:
            ends = [self._moved(sign * axis) for sign in (1, -1)]
            ahead, behind = (end or here for end in ends)
            span = max(len(ends) - ends.count(None), 1)
            falls.append((behind.slope - ahead.slope) / span)
            turns.append((ahead.tangents - behind.tangents) / span)
        hessian = np.linalg.solve(axes, falls)
        bends = np.tensordot(np.linalg.inv(axes), turns, 1)
        self._hessian = _positive(hessian, least=1e-2)
        is_concave = np.linalg.eigvalsh(hessian + hessian.T)[0] > 0
        return (bends + bends.swapaxes(0, 1)) / 2, bool(is_concave)


def _positive(matrix: np.ndarray, least: float) -> np.ndarray:
    values, vectors = np.linalg.eigh((matrix + matrix.T) / 2)
    return vectors * abs(values).clip(least) @ vectors.T


def _within(hessian: np.ndarray, slope: np.ndarray, radius: float) -> np.ndarray:
    """Newton's step, damped until it is no longer than `radius`."""
    step, damping = np.linalg.solve(hessian, slope), 1e-3 * np.linalg.norm(slope) / radius
    while np.linalg.norm(step) > radius:
        step, damping = (
            np.linalg.solve(hessian + damping * np.eye(len(slope)), slope),
            1.2 * damping,
        )
    return step


def _bfgs(hessian: np.ndarray, step: np.ndarray, fall: np.ndarray) -> np.ndarray:
    """The update for a `fall` in slope over a `step`, with Powell's damping to keep it positive."""
    expected = hessian @ step
    if (ratio := step @ fall / (step @ expected)) < 0.2:
        fall = expected + 0.8 / (1 - ratio) * (fall - expected)
    gained, lost = (np.outer(x, x) / (step @ x) for x in (fall, expected))
    return hessian + gained - lost
