"""The likelihood of some data, as a function of their whitened residuals."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import chdtri

from .unknown_noise import ScalePosterior, ScaleTable, log_gaussian

POOR_FIT = 0.005  # the chance that a sound model's misfit is called poor


class ScaledResiduals(NamedTuple):
    """The residuals that share one unknown noise level."""

    columns: slice
    scatter: float  # the part of their sum of squares that no parameter changes
    table: ScaleTable
    places: list[int]  # in the quantity, of the table's moments

    def squares(self, residuals: np.ndarray) -> np.ndarray:
        return (residuals[..., self.columns] ** 2).sum(axis=-1) + self.scatter

    def scale(self, residuals: np.ndarray) -> ScalePosterior:
        return self.table(self.squares(residuals))


@dataclass(frozen=True)
class Likelihood:
    """log p(data | outputs) = constant - |r[known]|^2 / 2 + the sum of log m(S) over `scaled`.

    Here r = residuals(outputs), and m integrates an unknown noise level out. The quantity of
    interest ends with one more entry for each such level.
    """

    residuals: Callable[[np.ndarray], np.ndarray]
    constant: float
    known: int  # the number of leading residuals whose noise is known
    scaled: tuple[ScaledResiduals, ...] = ()

    def log(self, residuals: np.ndarray) -> np.ndarray:
        """Less the constant."""
        total = self._log_known(residuals)
        for group in self.scaled:
            total = total + group.table.log_likelihood(group.squares(residuals))
        return total

    def marginal(
        self, residuals: np.ndarray, quantity: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """`log`, and the quantity with the means of the noise levels' terms added."""
        total = self._log_known(residuals)
        for group in self.scaled:
            scale, quantity = group.scale(residuals), quantity.copy()
            quantity[:, group.places] += scale.moments
            total += scale.log_likelihood
        return total, quantity

    def conditional(
        self, residuals: np.ndarray, quantity: np.ndarray, moments: list[np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """As `marginal`, but given each noise level and its terms at every point."""
        total, quantity = self._log_known(residuals), quantity.copy()
        for group, values in zip(self.scaled, moments, strict=True):
            quantity[:, group.places] += values
            total += log_gaussian(group.squares(residuals), group.table.count, values[:, 0])
        return total, quantity

    def weights(self, residuals: np.ndarray) -> np.ndarray:
        """The w for which the gradient of `log` is -w^2 r: one over the likely noise level."""
        weights = np.ones(residuals.shape)
        for group in self.scaled:
            weights[..., group.columns] = np.sqrt(group.scale(residuals).precision)[..., None]
        return weights

    def widened(self, squares: np.ndarray) -> "Likelihood":
        """With these added to each unknown level's sum of squares."""
        pairs = zip(self.scaled, squares, strict=True)
        return replace(self, scaled=tuple(g._replace(scatter=g.scatter + s) for g, s in pairs))

    def fits_poorly(self, residuals: np.ndarray, z: np.ndarray) -> bool:
        """Whether a mode at normal scores `z` explains the data too badly to be taken on trust.

        In a linear model, the sum of squares of the residuals and z is chi-squared there.
        """
        misfit, count = z @ z - 2 * self._log_known(residuals), self.known
        for group in self.scaled:
            misfit += group.squares(residuals) * group.scale(residuals).precision
            count += group.table.count
        return bool(misfit > largest_misfit(count))

    def _log_known(self, residuals: np.ndarray) -> np.ndarray:
        return -(residuals[..., : self.known] ** 2).sum(axis=-1) / 2


def largest_misfit(count: int, chance: float = POOR_FIT) -> float:
    return float(chdtri(count, chance))
