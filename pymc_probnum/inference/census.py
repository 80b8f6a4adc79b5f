"""Where the climbs so far have ended."""

import numpy as np
from scipy.special import softmax

from .climb import Climber, Peak
from .lbfgs import Optimum

# A smaller share of the mass is not worth telling of. A hierarchy's can be off fiftyfold.
_MAJOR, _ROUGH_MAJOR = 1e-2, 1e-4
_MAX_DEPTH = 20  # an optimum this far below the heaviest, in log-density, holds no mass
_VALLEY = 1  # chains cross a shallower dip freely, so it does not part two modes
_BETWEEN = (0.5, 0.25, 0.75, 0.1, 0.9)
_BENDS = 2  # times that a path between two optima is halved, so as to follow a ridge
_NEAREST = 3  # of the known peaks, are looked at for a way across
_HIGHER = 0.5


class Census:
    """The distinct peaks that might hold mass, heaviest first."""

    def __init__(self, climber: Climber) -> None:
        self._climber, self._is_count = climber, climber.entries.is_count
        self.peaks: list[Peak] = []

    @property
    def masses(self) -> np.ndarray:
        return softmax([peak.log_mass for peak in self.peaks]) if self.peaks else np.zeros(0)

    @property
    def major(self) -> list[Peak]:
        """The heaviest, and any others with a share of the mass that matters."""
        least = _ROUGH_MAJOR if self._climber.is_hierarchy else _MAJOR
        return self.peaks[: max(1, int(sum(self.masses >= least)))]

    def holding(self, x: np.ndarray) -> Peak | None:
        """The peak that `x` is on top of, if any."""
        for peak in self.peaks:
            if peak.distances(x) < 1 and np.array_equal(x[self._is_count], peak.x[self._is_count]):
                return peak
        return None

    def add(self, optimum: Optimum) -> Peak | None:
        """The peak to which a climb's end belongs, known or new. None if it is too low."""
        floor = self.peaks[0].logp - _MAX_DEPTH if self.peaks else -np.inf
        if not optimum.logp > floor:
            return None
        known = self._joined_to(optimum)
        if known and optimum.logp < known.logp + _HIGHER:
            return known
        peak = self._climber.peak(optimum)
        if known := known or (self.holding(peak.x) if peak.x is not optimum.x else None):
            # A hierarchy only gets higher by collapsing, so there the mass decides.
            by_mass = self._climber.is_hierarchy
            if peak.log_mass < known.log_mass if by_mass else peak.logp < known.logp:
                return known
            self.peaks.remove(known)
            peak.n_climbs = known.n_climbs
        self.peaks = sorted([*self.peaks, peak], key=lambda peak: -peak.log_mass)
        self.peaks = [x for x in self.peaks if x.logp > self.peaks[0].logp - _MAX_DEPTH]
        return peak

    def _joined_to(self, optimum: Optimum) -> Peak | None:
        if peak := self.holding(optimum.x):
            return peak
        alike = [peak for peak in self.peaks if abs(peak.logp - optimum.logp) < _MAX_DEPTH]
        nearest = sorted(alike, key=lambda peak: float(peak.distances(optimum.x)))[:_NEAREST]
        for peak in nearest:
            if self._has_ridge(peak.x, optimum.x, min(peak.logp, optimum.logp) - _VALLEY):
                return peak
        return None

    def _has_ridge(self, a: np.ndarray, b: np.ndarray, floor: float, bends: int = _BENDS) -> bool:
        """Whether a path joins two points above `floor`.

        Where the data fix only a product of parameters, say, it curves away from the straight one.
        """
        points = a + np.outer(_BETWEEN, b - a)
        points[:, self._is_count] = points[:, self._is_count].round()
        if all(self._climber.surface.height(x) >= floor for x in points):
            return True
        middle = self._climber.across(points[0], b - a)
        if not middle.logp >= floor:
            return False
        return not bends or all(self._has_ridge(end, middle.x, floor, bends - 1) for end in (a, b))
