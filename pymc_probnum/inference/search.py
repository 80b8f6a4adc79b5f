"""Which climbs to make, and when there have been enough."""

from collections.abc import Iterator, Sequence
from itertools import count, cycle

import numpy as np

from .census import Census
from .climb import Climber, Peak
from .entries import Entries
from .surface import POSTERIOR, Surface
from .tempering import Stage

# A better mode, even half as easy to reach, would by then have been missed (2/3)**8 = 4% of the
# time. The probes and the hops lower that.
_AGREEMENTS = 8
_LEAST_AGREEMENTS = 3  # that confirm a mode when the budget ends
_PLATEAU_AGREEMENTS = 50
# Shares of the starts that may lead to an unseen mode: the aim, and the most that confirms several.
_UNSEEN, _MOST_UNSEEN = 0.02, 0.05
_UNINFORMED = 0.5  # a width, as a share of the prior's
_PROBED_ENTRIES, _TAIL = 4, 2.5
_SCREENED, _SCREENING = 4, Stage(1, 10)
_PATIENCE, _MAX_FAILURES = 16, 320  # starts in a row at which the density is not finite
_HOP_SOURCES = 4
_SHORT_STRIDE = 0.03  # of the prior's width; a longer first step would leap out of a narrow mode

_SCHEDULES = [
    [Stage(*stage) for stage in schedule]
    for schedule in (
        [(1, 100), (1, 10)],
        [],
        [(0.1, 3), (0.2, 3), (0.4, 3), (0.7, 3)],
        [],
        [(0.15, 30), (0.3, 30), (0.6, 30), (1, 10)],
        [],
        # Wider noise hands a climb to the prior, whose own mode may lie in a minor basin.
        [(0.2, 1), (0.4, 1), (0.7, 1)],
    )
]


class Search:
    """Climbs of three kinds.

    - *Fresh*, from a draw of the prior. These are independent, so their agreement is evidence.
    - *Hops*, from a good optimum with some entries drawn again. Where fresh climbs disagree, a
      better optimum often differs from a known one in only a few entries.
    - *Probes*, from the best mode with one entry held in its prior's tail until the others have
      adapted. They find a twin, such as that of flip-flop kinetics, to which few draws lead.

    Once they agree, fresh climbs go on in search of a narrow mode. Those go straight up from a draw
    as it comes, since screening and tempering favour the broad ones.
    """

    def __init__(self, surface: Surface, entries: Entries) -> None:
        self._surface, self._entries, self._schedules = surface, entries, cycle(_SCHEDULES)
        self.n_climbs = self._n_fresh = 0
        self._begin()

    def _begin(self) -> None:
        self._climber = Climber(self._surface, self._entries)
        self.census = Census(self._climber)
        self._optima: dict[int, np.ndarray] = {}  # by their height, rounded
        self._probed: list[Peak] = []

    def climbs(self, sweep: float, is_endless: bool) -> Iterator[None]:
        """Pauses after each climb. Unless it is endless, stops once there is no doubt left.

        `sweep` is the share of the surface's allowance to spend on looking for a narrow mode.
        """
        for start in self._starts():
            if self._is_settled:
                self.climb(self._climber.approach(start, []), stride=_SHORT_STRIDE)
            else:
                self.climb(self._climber.approach(start, next(self._schedules)))
            self._n_fresh += 1
            yield
            if self._is_rugged and self._n_fresh > _LEAST_AGREEMENTS and not self._is_settled:
                self._hop()
                yield
            if self._is_agreed(_AGREEMENTS) and (best := self.census.peaks[0]) not in self._probed:
                self._probed.append(best)
                for start in self._probes(best):
                    self.climb(start, best)
                    yield
            if self._is_settled and self._has_swept(sweep) and not is_endless:
                return

    def follow(self, earlier: Sequence[Peak], points: Sequence[np.ndarray]) -> None:
        """Climb only from `points` and a like posterior's modes, which pass on their counts."""
        for mode in earlier:
            self.climb(mode.x, worth=mode.n_climbs)
        for x in points:
            self.climb(x)

    def climb(
        self, x: np.ndarray, source: Peak | None = None, worth: int = 1, stride: float = 1
    ) -> None:
        """A climb that only falls back on the peak that it left is no evidence for that peak."""
        census = self.census
        guide = census.peaks[0] if census.peaks else None
        optimum = self._climber.summit(x, guide, lambda x: census.holding(x) is not None, stride)
        if self._entries.notice_collapse(optimum.x):
            self._begin()
            return self.climb(x, worth=worth)
        peak = census.add(optimum)
        if peak is None or peak is not source:
            self.n_climbs += worth
            if peak is not None:
                peak.n_climbs += worth
        if (top := peak or optimum).logp > -np.inf:
            self._optima.setdefault(round(top.logp), top.x)

    @property
    def optima(self) -> np.ndarray:
        """Where the climbs ended, however low, highest first."""
        return np.array([self._optima[level] for level in sorted(self._optima, reverse=True)])

    @property
    def unseen(self) -> float:
        """A bound on the share of starts that lead to a mode with mass which has not been found.

        A share of 3 / n is missed by n starts 5% of the time. As in Good and Turing's estimate,
        each such mode that was reached only once stands for another.
        """
        n_single = sum(peak.n_climbs <= 1 for peak in self.census.major)
        return min((3 + n_single) / max(self._n_fresh, 1), 1)

    @property
    def is_confirmed(self) -> bool:
        is_covered = len(self.census.peaks) == 1 or self.unseen <= _MOST_UNSEEN
        return is_covered and self._is_agreed(_LEAST_AGREEMENTS)

    @property
    def _is_settled(self) -> bool:
        return self._is_agreed(_AGREEMENTS) and self.census.peaks[0] in self._probed

    def _has_swept(self, sweep: float) -> bool:
        allowance = sweep * self._surface.allowances[self._is_rugged]
        is_spent = len(self.census.peaks) == 1 and self._surface.n_evaluations > allowance
        return is_spent or self.unseen <= _UNSEEN

    def _is_agreed(self, needed: int) -> bool:
        if not (major := self.census.major):
            return False
        if self._is_plateau(major[0]):
            needed = _PLATEAU_AGREEMENTS * needed // _AGREEMENTS
        counts = [peak.n_climbs for peak in major]
        if len(major) > 2:  # beyond a pair of twins, modes come in families
            needed *= len(major)
        # Where several modes with mass were seen only once, others like them have not been seen.
        return sum(counts) >= needed and counts[0] > 1 and counts.count(1) <= 1

    def _is_plateau(self, peak: Peak) -> bool:
        """Whether the data say nothing here of the forward model, as when it has saturated.

        Climbs agree on such a mode because they find no slope, however good another mode is.
        """
        matters = ~(self._entries.is_nuisance | self._entries.is_count)
        is_wide = peak.widths > _UNINFORMED * self._entries.scales
        return bool(self._entries.is_nuisance.any() and matters.any() and is_wide[matters].all())

    @property
    def _is_rugged(self) -> bool:
        return len(self._optima) > 1

    def _starts(self) -> Iterator[np.ndarray]:
        """The initial point, then draws of the prior at which the density is finite."""
        entries, height = self._entries, self._surface.height
        n_failures = 0
        for i in count(self._n_fresh):
            # The best points crowd into the broadest mode, so every other start is taken as drawn.
            drawn = [entries.draw() for _ in range(1 if i % 2 or self._is_settled else _SCREENED)]
            points = np.where(
                self._climber.is_spread, entries.initial, drawn if i else [entries.initial]
            )
            if self.census.peaks and (halvings := n_failures // _PATIENCE):
                # Where nearly all of the prior fails, come as far out from a mode as works.
                top = self.census.peaks[0].x
                points = top + (points - top) * ~entries.is_count / 2**halvings
            heights = [height(x, POSTERIOR if self._is_settled else _SCREENING) for x in points]
            n_failures = n_failures + len(points) if max(heights) == -np.inf else 0
            if not n_failures:
                yield points[np.argmax(heights)]
            elif n_failures >= _MAX_FAILURES:
                return

    def _hop(self) -> None:
        rng = self._entries.rng
        x = rng.choice(self.optima[:_HOP_SOURCES])
        movable = np.flatnonzero(~(self._entries.is_nuisance | self._climber.is_spread))
        chosen = rng.choice(movable, min(rng.geometric(0.5), len(movable)), replace=False)
        start = x.copy()
        start[chosen] = self._entries.draw()[chosen]
        self.climb(self._climber.approach(start, []), self.census.holding(x))

    def _probes(self, peak: Peak) -> Iterator[np.ndarray]:
        """Both tails of the entries that the data pin down best, those of populations first."""
        entries = self._entries
        order = np.lexsort([peak.widths / entries.scales, entries.is_lower, entries.is_nuisance])
        order = order[~(entries.is_count | self._climber.is_spread)[order]][:_PROBED_ENTRIES]
        for i in order:
            x, centre, scale = peak.x[i], entries.centres[i], entries.scales[i]
            for value in (
                min(centre - _TAIL * scale, x - scale),
                max(centre + _TAIL * scale, x + scale),
            ):
                yield self._climber.around(peak.x, i, value)
