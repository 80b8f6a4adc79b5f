"""Where the climbs so far have ended."""

from collections.abc import Callable
from itertools import compress

import numpy as np
from scipy.special import softmax

from .climb import ROUGH, Climber, Peak
from .lbfgs import Optimum
from .weighing import measured_mass

_MAJOR = 1e-2  # a smaller share of the mass is not worth telling of
_MAX_DEPTH = 20  # a peak this far below the heaviest, in log mass, holds none
_MISFIT = 0.25  # by how much Laplace's log mass may be off, for each entry; in a hierarchy, by 1
_MAX_WEIGHED = 8  # of a hierarchy's peaks
_UNMEASURED = 1.0  # an error of a log mass
_VALLEY = 1  # chains cross a shallower dip freely, so it does not part two modes
_BETWEEN = (0.5, 0.25, 0.75, 0.1, 0.9)
_BENDS = 2  # times that a path between two optima is halved, so as to follow a ridge
_NEAREST = 3  # of the known peaks, are looked at for a way across
_HIGHER = 0.5


class Census:
    """The distinct peaks, heaviest first."""

    def __init__(self, climber: Climber) -> None:
        self._climber, self._is_count = climber, climber.entries.is_count
        self._measured: list[Peak] = []

    @property
    def peaks(self) -> list[Peak]:
        """Those that might hold mass."""
        return [x for x in self._measured if x.log_mass >= self._measured[0].log_mass - _MAX_DEPTH]

    @property
    def masses(self) -> np.ndarray:
        return softmax([peak.log_mass for peak in self.peaks]) if self._measured else np.zeros(0)

    @property
    def major(self) -> list[Peak]:
        """The heaviest, and any others whose share of the mass may matter, given its error."""
        if not self._measured:
            return []
        best, *others = self.peaks
        errors = np.hypot([x.mass_error for x in others], best.mass_error)
        return [best, *compress(others, self.masses[1:] >= _MAJOR * np.exp(-2 * errors))]

    def holding(self, x: np.ndarray) -> Peak | None:
        """The peak that `x` is on top of, if any."""
        for peak in self._measured:
            if peak.distances(x) < 1 and np.array_equal(x[self._is_count], peak.x[self._is_count]):
                return peak
        return None

    def add(self, optimum: Optimum) -> Peak | None:
        """The peak to which a climb's end belongs, known or new. None if it is too low."""
        # A lower peak may be a wider one, along every entry.
        depth = _MAX_DEPTH + len(optimum.x)
        if not optimum.logp > (self._measured[0].logp - depth if self._measured else -np.inf):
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
            self._measured.remove(known)
            peak.n_climbs = known.n_climbs
        self._measured.append(peak)
        self._sort()
        return peak

    def weigh(self, has_time: Callable[[], bool]) -> None:
        """Measure the masses of rivals. Where that fails, Laplace's stands, with a wide error."""
        size, top = len(self._is_count), self._measured[0]
        is_nested = self._climber.is_hierarchy or self._climber.entries.is_scale.any()
        least = top.log_mass + np.log(_MAJOR) - size * (1 if is_nested else _MISFIT)
        rivals = [x for x in self._measured if x.log_mass > least]
        if len(rivals) < 2 or top.axes.ndim == 1:
            return
        rough = max(ROUGH, _MISFIT * size / 2)
        for i, peak in enumerate(rivals):
            if not is_nested or (i < _MAX_WEIGHED and has_time()):
                peak.log_mass, peak.mass_error = measured_mass(self._climber, peak)
            else:
                peak.mass_error = rough
            if peak.mass_error > _UNMEASURED:
                peak.log_mass, peak.mass_error = peak.laplace_log_mass, rough
        self._sort()

    def _sort(self) -> None:
        self._measured.sort(key=lambda peak: -peak.log_mass)

    def _joined_to(self, optimum: Optimum) -> Peak | None:
        if peak := self.holding(optimum.x):
            return peak
        alike = [peak for peak in self._measured if abs(peak.logp - optimum.logp) < _MAX_DEPTH]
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
