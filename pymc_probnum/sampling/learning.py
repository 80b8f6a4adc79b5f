"""Accurate solves at a posterior's draws: the test of a level, and the data for its regression."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from pytensor.graph import Apply

from pymc_probnum.diagnostics.solver_check import Reference
from pymc_probnum.model_graph.log_density import informed_variables, log_densities, total
from pymc_probnum.model_graph.swap import solution_by

from .level import Level
from .modes import Modes
from .progress import Progress
from .space import OfPoints, Space

# A gap is the sd of the log-weights, which bounds any mean's shift in sds. Among many parameters
# it is shared out, so more of it is harmless; the check has the last word.
_GAP, WIDEST_GAP = 0.1, 0.6
_NEAR = 3.0  # with a smaller gap, the draws lie about where the accurate posterior does
_GAIN = 0.8  # learning has stalled when a round leaves more than this share of the gap
_TESTS, _MIN_PILOT, _ROUNDS = 20, 60, 12
MIN_SOLVES, MAX_SOLVES = 2 * _TESTS, 2000
_BATCH = 64  # the budget is looked at this often
_STALE = 3.0  # in sds of the log-density, below that of the latest draws


class Solved(NamedTuple):
    """The accurate log-density and solutions, each with a row for each of `points`."""

    points: np.ndarray
    logp: np.ndarray
    solutions: list[np.ndarray]

    def __add__(self, other: "Solved") -> "Solved":  # type: ignore[override]
        return Solved(
            np.concatenate([self.points, other.points]),
            np.concatenate([self.logp, other.logp]),
            [*map(np.concatenate, zip(self.solutions, other.solutions, strict=True))],
        )

    def near(self, latest: "Solved") -> "Solved":
        """Without the solves that the posterior has left behind, on its way to `latest`."""
        heights = latest.logp[np.isfinite(latest.logp)]
        low, middle = np.quantile(heights, [0.16, 0.5]) if len(heights) else (0, 0)
        kept = self.logp >= middle - _STALE * (middle - low)
        return Solved(self.points[kept], self.logp[kept], [x[kept] for x in self.solutions])

    def log_weights(self, level: Level) -> np.ndarray:
        """Those that would turn draws of `level` into draws of the accurate posterior."""
        with np.errstate(invalid="ignore"):
            ratios = self.logp - level.logp(self.points)
        return ratios[np.isfinite(ratios)]

    def gap(self, level: Level) -> float:
        """The sd of the log-weights. To first order, no mean is off by more posterior sds."""
        weights = self.log_weights(level)
        return float(weights.std(ddof=1)) if len(weights) > len(self.points) / 2 + 1 else np.inf

    def teach(self, level: Level) -> None:
        for solve, accurate in zip(level.solves.values(), self.solutions, strict=True):
            solve.learn(self.points, accurate)


class AccurateSolver:
    """Solves with the members of a reference's sequence.

    Attributes:
        tolerance: The gap that is taken to be harmless.
    """

    def __init__(
        self, space: Space, reference: Reference, marks: Sequence[Apply], progress: Progress
    ) -> None:
        self._space, self._reference, self._marks = space, reference, marks
        self.progress, self.tolerance = (
            progress,
            min(_GAP * space.coordinates.size**0.25, WIDEST_GAP),
        )
        self._function = cache(self._build)

    def _build(self, member: int) -> OfPoints:
        model, swap = self._space.model, self._reference.at(member)
        terms = log_densities(model, swap)
        keys = informed_variables(model, terms) + model.observed_RVs + model.potentials
        return self._space.function(
            [total(terms, keys), *(solution_by(swap, x) for x in self._marks)], remote=True
        )

    def __call__(self, member: int, points: np.ndarray) -> Solved:
        batches = []
        for start in range(0, len(points), _BATCH):
            self.progress.require_time()
            logp, *solutions = self._function(member)(batch := points[start : start + _BATCH])
            batches.append(Solved(batch, np.where(np.isfinite(logp), logp, -np.inf), solutions))
        return sum(batches[1:], batches[0])

    def first_member(self, points: np.ndarray) -> int:
        """Enough to lead a posterior that is far off. Converging there would ask too much."""
        self._reference.adapt(self._space.draws(points))
        return 1

    def converged_member(self, points: np.ndarray) -> int:
        self.progress.require_time()
        self._reference.converge(self._space.draws(points), **self.progress.as_keywords())
        return self._reference.level

    def gap_among(self, level: Level, candidates: np.ndarray) -> float:
        """The gap at the likeliest of these points, which need only lie about the posterior."""
        points = candidates[np.argsort(-level.logp(candidates))[: len(candidates) // 2]]
        return self(self.converged_member(points), points).gap(level)


class Learner:
    """Teaches a level its error in one mode, by turns of a pilot chain and accurate solves.

    Args:
        pilot: Gives so many draws of the level as it now is, starting from among these points.

    Attributes:
        points: The latest draws.
        solved: The accurate solves that the level was last taught.
    """

    def __init__(
        self,
        level: Level,
        solver: AccurateSolver,
        pilot: Callable[[int, np.ndarray], np.ndarray],
        modes: Modes,
        mode: Any,
        max_solves: int = MAX_SOLVES,
    ) -> None:
        self._level, self._solver, self._pilot = level, solver, pilot
        self.points, self._n_left = modes.starts(mode), max_solves
        level.follow(modes.draws(mode))
        self._n_parameters = max(solve.x.type.shape[0] for solve in level.solves.values())
        self._member, self._is_converged = 0, False
        self.solved: Solved | None = None

    def until(self, tolerance: float) -> float:
        """Learn until the gap is this small, or stops shrinking. Gives the last that was seen."""
        self._is_converged, best, stalls = False, np.inf, 0
        for rounds_left in reversed(range(_ROUNDS)):
            n_known = len(self.solved.points) if self.solved else 0
            # The tests of this round and of the next are lessons too.
            n_more = min(max(self._n_parameters, n_known - _TESTS), self._n_left - 2 * _TESTS)
            self.points = self._pilot(max(n_more + _TESTS, _MIN_PILOT), self.points)
            is_test = spaced(len(self.points), _TESTS)
            self._tests = self._tested(self.points[is_test])
            gap = self._tests.gap(self._level)
            self._solver.progress.say(
                f"After {n_known} accurate solves, the error could move a mean by {gap:.2g} sd."
            )
            stalls, best = stalls + (gap > _GAIN * best), min(gap, best)
            if gap <= tolerance or stalls == 2 or n_more < 0 or not rounds_left:
                break
            rest, fresh = self.points[~is_test], self._tests
            if n_more:
                fresh += self._solver(self._member, rest[spaced(len(rest), n_more)])
            self._n_left -= len(fresh.points)
            self._learn(fresh, has_stalled=stalls > 0)
        return gap

    def learn_last_tests(self) -> None:
        self._learn(self._tests)

    def _tested(self, points: np.ndarray) -> Solved:
        self._member = self._member or self._solver.first_member(points)
        fresh = self._solver(self._member, points)
        if not self._is_converged and fresh.gap(self._level) < _NEAR:
            member, self._is_converged = self._solver.converged_member(points), True
            if member != self._member:
                self._member, self.solved = member, None
                return self._solver(member, points)
        return fresh

    def _learn(self, fresh: Solved, has_stalled: bool = False) -> None:
        self.solved = self.solved.near(fresh) + fresh if self.solved else fresh
        self._level.follow(self.points, closer=has_stalled)
        self.solved.teach(self._level)


def spaced(length: int, n: int) -> np.ndarray:
    """A mask of the `n` draws that lie furthest apart in a chain."""
    return np.isin(np.arange(length), np.linspace(0, length - 1, n).round())
