"""An unnormalised posterior, through the forward map itself or through a stand-in for it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from pymc_probnum.estimators.evaluations import Budget
from pymc_probnum.estimators.likelihood import Likelihood
from pymc_probnum.estimators.priors import Priors

type PairMap = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]

NO_FIT = 1e30  # such a residual means no likelihood at all, and a larger one could overflow


@dataclass(frozen=True)
class Posterior:
    """Call it on reference coordinates for the log-likelihood and the quantity of interest.

    Attributes:
        quantities: The number of entries in the quantity.
        split: Maps the values of the user's functions to whitened residuals and the quantity.
        evaluate: Maps reference coordinates to the same pair.
    """

    priors: Priors
    likelihood: Likelihood
    quantities: int
    split: PairMap
    evaluate: PairMap

    @classmethod
    def exact(cls, budget: Budget, likelihood: Likelihood) -> "Posterior":
        """Each point costs a solve. Where the map cannot be solved there is no likelihood."""

        def split(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            outputs, quantity = budget.solves.unpack(values)
            if likelihood.scaled:
                quantity = np.hstack([quantity, np.zeros((len(values), len(likelihood.scaled)))])
            return np.clip(likelihood.residuals(outputs), -NO_FIT, NO_FIT), quantity

        @np.errstate(all="ignore")
        def evaluate(t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return without_failures(*split(budget(t, strict=False)))

        quantities = math.prod(budget.solves.shapes[-1]) + len(likelihood.scaled)
        return cls(budget.solves.priors, likelihood, quantities, split, evaluate)

    def through(self, evaluate: PairMap) -> "Posterior":
        return replace(self, evaluate=evaluate)

    def __call__(self, t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.likelihood.marginal(*self.evaluate(t))

    def residuals(self, z: np.ndarray) -> np.ndarray:
        """At normal scores of shape `(..., dim)`."""
        t = self.priors.from_normal(z.reshape(-1, self.priors.dim))
        return self.evaluate(t)[0].reshape(*z.shape[:-1], -1)

    def logp(self, z: np.ndarray, residuals: np.ndarray | None = None) -> np.ndarray:
        """The log-density of the normal scores, whose prior is N(0, I)."""
        residuals = self.residuals(z) if residuals is None else residuals
        return self.likelihood.log(residuals) - (z**2).sum(axis=-1) / 2


def without_failures(residuals: np.ndarray, quantity: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Give no likelihood to a point whose values are not finite, or nearly overflow."""
    if np.abs(residuals).max(initial=0) < NO_FIT and np.isfinite(quantity).all():
        return residuals, quantity
    good = (np.abs(residuals) < NO_FIT).all(axis=1) & np.isfinite(quantity).all(axis=1)
    return np.where(good[:, None], residuals, NO_FIT), np.where(good[:, None], quantity, 0.0)
