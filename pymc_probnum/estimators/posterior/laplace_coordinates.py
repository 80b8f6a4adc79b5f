"""Coordinates in which a concentrated posterior looks like a product measure."""

import numpy as np

from pymc_probnum.estimators.leja import normal_rule
from pymc_probnum.estimators.priors import Priors
from pymc_probnum.estimators.sparse_grid.criteria import ArrayMap

from .gauss_newton import LinearisedMode


class LaplaceFrame:
    """Coordinates u centred on a mode. Parameters the data leave alone keep their own.

        z[informed] = m(u[others]) + width L u[informed]

    Here m is their conditional mode and L L' their conditional covariance, by Laplace's method.
    m is linearised, unless `residuals` is given to follow it.
    """

    def __init__(
        self,
        priors: Priors,
        mode: LinearisedMode,
        informed: np.ndarray,
        width: float = 1.0,
        residuals: ArrayMap | None = None,
    ) -> None:
        self.priors, self.mode, self.informed, self.residuals = priors, mode, informed, residuals
        self.covariance = np.linalg.inv(mode.precision[np.ix_(informed, informed)])
        self.factor = width * np.linalg.cholesky(self.covariance)
        low, self.origin, high = priors.from_normal(mode.x + np.array([[-0.01], [0], [0.01]]))
        self.slope = -self.covariance @ mode.precision[informed] * 0.02 / (high - low + 1e-300)
        self.slope[:, informed] = 0
        self.centre = self.origin.copy()
        self.centre[informed] = 0
        self.rules = list(priors.rules)
        for j in informed:
            self.rules[j] = normal_rule()

    def to_prior(self, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The priors' reference coordinates, and the log density of the prior over the frame's."""
        own = u[:, self.informed]
        z = self._conditional_mode(u) + own @ self.factor.T
        logs = ((own**2).sum(axis=1) - (z**2).sum(axis=1)) / 2 + np.log(np.diag(self.factor)).sum()
        return self._with_scores(u, z), logs

    def from_prior(self, t: np.ndarray) -> np.ndarray:
        u = t.copy()
        for j in self.informed:
            u[:, j] = self.priors.marginals[j].to_normal(t[:, j])
        shifted = u[:, self.informed] - self._conditional_mode(t)
        u[:, self.informed] = shifted @ np.linalg.inv(self.factor).T
        return u

    def _conditional_mode(self, t: np.ndarray) -> np.ndarray:
        z = self.mode.x[self.informed] + (t - self.origin) @ self.slope.T
        if self.residuals is not None:
            # A fixed number of steps keeps the map smooth. Any shift leaves the integral exact.
            for _ in range(6):
                residuals = self.residuals(self._with_scores(t, z))
                step = (residuals @ self.mode.jacobian[self.informed].T + z) @ self.covariance
                z = z - np.clip(step, -3, 3)
        return z

    def _with_scores(self, t: np.ndarray, z: np.ndarray) -> np.ndarray:
        t = t.copy()
        for j, scores in zip(self.informed, z.T, strict=True):
            t[:, j] = self.priors.marginals[j].from_normal(scores)
        return t
