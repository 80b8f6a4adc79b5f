"""An unnormalised posterior, through the forward map itself or through a stand-in for it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from pymc_probnum.estimators.evaluations import Budget
from pymc_probnum.estimators.measurements import Likelihood
from pymc_probnum.estimators.priors import Priors

type PairMap = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]

NO_FIT = 1e30  # such a residual means no likelihood at all, and a larger one could overflow


@dataclass(frozen=True)
class Posterior:
    """Call it on reference coordinates for the log-likelihood and the quantity of interest.

    Attributes:
        split: Maps the values of the user's functions to whitened residuals and the quantity.
        evaluate: Maps reference coordinates to the same pair.
    """

    priors: Priors
    split: PairMap
    evaluate: PairMap

    @classmethod
    def exact(cls, budget: Budget, likelihood: Likelihood) -> "Posterior":
        """Each point costs a solve. Where the map cannot be solved there is no likelihood."""

        def split(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            outputs, quantity = budget.solves.unpack(values)
            return np.clip(likelihood.residuals(outputs), -NO_FIT, NO_FIT), quantity

        def evaluate(t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            values = budget(t, strict=False)
            failed = ~np.isfinite(values).all(axis=1, keepdims=True)
            residuals, quantity = split(np.where(failed, 0.0, values))
            return np.where(failed, NO_FIT, residuals), quantity

        return cls(budget.solves.priors, split, evaluate)

    def through(self, evaluate: PairMap) -> "Posterior":
        return replace(self, evaluate=evaluate)

    def __call__(self, t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        residuals, quantity = self.evaluate(t)
        return self.log_likelihood(residuals), quantity

    def log_likelihood(self, residuals: np.ndarray) -> np.ndarray:
        return -(residuals**2).sum(axis=-1) / 2

    def residuals(self, z: np.ndarray) -> np.ndarray:
        """At normal scores of shape `(..., dim)`."""
        t = self.priors.from_normal(z.reshape(-1, self.priors.dim))
        return self.evaluate(t)[0].reshape(*z.shape[:-1], -1)

    def logp(self, z: np.ndarray, residuals: np.ndarray | None = None) -> np.ndarray:
        """The log-density of the normal scores, whose prior is N(0, I)."""
        residuals = self.residuals(z) if residuals is None else residuals
        return self.log_likelihood(residuals) - (z**2).sum(axis=-1) / 2
