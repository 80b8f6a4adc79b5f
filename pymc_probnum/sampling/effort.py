"""How much care chains are run with, and what to try when they are in trouble."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

_LONG_TUNE, _THINNING = 1000, 4


@dataclass(frozen=True)
class ChainEffort:
    """Settings that hold unless the user gave their own. None is the sampler's default."""

    is_low_rank: bool = False
    target_accept: float | None = None
    tune: int | None = None
    thinning: int = 1

    @classmethod
    def first(cls, is_field: bool) -> Self:
        """Data fix a few combinations of a field's parameters, which no diagonal metric follows.

        A low-rank one takes steps so long that the posterior's curvature makes them diverge.
        """
        return cls(True, 0.9) if is_field else cls()

    def suited_to(self, pilot: np.ndarray) -> Self:
        """Thinned if the pilot's draws are correlated, since a learnt level's cost little."""
        offsets = pilot - pilot.mean(axis=0)
        lagged = (offsets[1:] * offsets[:-1]).sum(axis=0) / ((offsets**2).sum(axis=0) + 1e-300)
        correlation = np.quantile(lagged, 0.9)
        memory = (1 + correlation) / (1 - correlation)  # draws for each independent one
        return replace(self, thinning=int(np.clip(round(memory), 1, _THINNING)))

    def raised(self, trouble: str) -> Self | None:
        """For that kind of trouble; None if nothing is left to try."""
        if trouble in ("slow", "disagreeing") and self.tune is None:
            return replace(self, thinning=_THINNING * self.thinning, tune=_LONG_TUNE)
        if trouble == "diverging" and (self.target_accept or 0) < 0.97:
            return replace(self, target_accept=0.97)
        return replace(self, is_low_rank=False) if self.is_low_rank else None
