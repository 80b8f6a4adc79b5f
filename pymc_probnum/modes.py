"""Modes of a density, ranked by their mass. Free of PyMC, since the estimators share it."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import softmax


@dataclass(frozen=True, eq=False)
class Mode:
    """A local maximum `x` of a log-density, with the value and minus the Hessian there."""

    x: np.ndarray
    logp: float
    precision: np.ndarray

    @cached_property
    def log_mass(self) -> float:
        """By Laplace's method, up to a constant that depends on the dimension alone."""
        return self.logp - np.linalg.slogdet(self.precision)[1] / 2

    def distances(self, points: np.ndarray) -> np.ndarray:
        """How far away each point is, in this mode's standard deviations."""
        offsets = points - self.x
        return np.sqrt(np.abs(((offsets @ self.precision) * offsets).sum(axis=-1)))


def mass_shares(modes: Iterable[Mode]) -> np.ndarray:
    return softmax([mode.log_mass for mode in modes])


def heaviest[M: Mode](modes: Iterable[M], depth: float) -> list[M]:
    """The distinct modes whose log mass is within `depth` of the greatest, heaviest first."""
    kept: list[M] = []
    for mode in sorted(modes, key=lambda mode: -mode.log_mass):
        if kept and mode.log_mass < kept[0].log_mass - depth:
            break
        if all(other.distances(mode.x) >= 1 for other in kept):
            kept.append(mode)
    return kept
