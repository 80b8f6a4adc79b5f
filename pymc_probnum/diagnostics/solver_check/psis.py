"""Pareto-smoothed importance weights, and whether they can be trusted."""

from dataclasses import dataclass

import numpy as np
from arviz_stats.base import array_stats

MAX_PARETO_K = 0.7
# The least efficiency that is usable, with a light tail and with a heavy one.
_MIN_EFFICIENCY, _MIN_HEAVY_EFFICIENCY = 0.05, 0.5
_MIN_FINITE = 20
_FLAT_TAIL = 0.95  # if the whole tail is above this share of the largest, no weight stands out
_EVEN = 0.95  # nor does any at this efficiency


@dataclass(frozen=True)
class ImportanceWeights:
    """Weights that sum to 1, and their tail's shape `k`."""

    values: np.ndarray
    k: float
    log_ratios: np.ndarray

    @property
    def efficiency(self) -> float:
        """The effective sample size, as a share of the draws.

        Smoothing can hide the one draw at which a solver stepped over something, so that counts
        as it was.
        """
        if not np.isfinite(largest := self.log_ratios.max()):
            return 0.0
        return min(_efficiency(self.values), _efficiency(np.exp(self.log_ratios - largest)))

    @property
    def usable(self) -> bool:
        # Where the weights are nearly equal, k describes a tail too small to matter.
        needed = _MIN_EFFICIENCY if self.k < MAX_PARETO_K else _MIN_HEAVY_EFFICIENCY
        return self.efficiency > needed


@np.errstate(all="ignore")
def smoothed(log_ratios: np.ndarray) -> ImportanceWeights:
    """ArviZ's weights, also for ratios that have no tail to fit."""
    n_draws = len(log_ratios)
    if np.isfinite(log_ratios).sum() < _MIN_FINITE:
        only_best = np.arange(n_draws) == np.argmax(log_ratios)
        return ImportanceWeights(only_best.astype(float), np.inf, log_ratios)
    ratios = np.exp(log_ratios - log_ratios.max())
    n_tail = int(min(n_draws / 5, 3 * np.sqrt(n_draws)))
    if np.sort(ratios)[-n_tail] > _FLAT_TAIL or _efficiency(ratios) > _EVEN:
        return ImportanceWeights(ratios / ratios.sum(), 0.0, log_ratios)
    # ArviZ takes a log-likelihood, which is minus the log-ratio of leaving it out.
    log_weights, k = array_stats.psislw(-log_ratios)
    return ImportanceWeights(np.exp(log_weights), float(np.nan_to_num(k, nan=np.inf)), log_ratios)


def _efficiency(weights: np.ndarray) -> float:
    return float(weights.mean() ** 2 / (weights**2).mean())
