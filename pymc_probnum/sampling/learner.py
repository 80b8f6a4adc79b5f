"""Teaches a level its error, by turns of a pilot chain and finer solves at its draws."""

from collections.abc import Callable

import numpy as np
from scipy.spatial.distance import cdist

from pymc_probnum.diagnostics.solver_check.moment_matching import whitened

from .accurate import AccurateSolver, Solved, spaced
from .level import CorrectedSolve, Level
from .regression import regress

_NEAR = 3.0  # with a smaller gap, the draws lie about where the accurate posterior does
_GAIN = 0.8  # learning has stalled when a round leaves more than this share of the gap
_TESTS, _MIN_PILOT, _ROUNDS = 20, 60, 12
_SURROGATE_PILOT = 600  # its draws cost no solves
MIN_SOLVES, MAX_SOLVES = 2 * _TESTS, 2000
_STALE = 3.0  # in sds of the log-density, below that of the latest draws


class Learner:
    """For one mode.

    Most lessons come from an early member of the reference's sequence, which is cheap and has
    most of the error. The converged member makes the tests, and a second regression on those
    carries the lessons the rest of the way.

    Args:
        pilot: Gives so many draws of the level as it now is, starting from among these points.
        member: Which member gives most of the lessons. It must be finer than the level.
        max_solves: At how many points to solve, at most.

    Attributes:
        points: The latest draws.
    """

    def __init__(
        self,
        level: Level,
        solver: AccurateSolver,
        pilot: Callable[[int, np.ndarray], np.ndarray],
        member: int = 1,
        max_solves: int = MAX_SOLVES,
    ) -> None:
        self._level, self._solver, self._pilot = level, solver, pilot
        self._rough_member, self._max_solves, self._n_solved = member, max_solves, 0
        self._n_parameters = max(solve.x.type.shape[0] for solve in level.solves.values())
        self._member, self._is_converged = member, False
        self._rough: Solved | None = None  # by `_rough_member`
        self._exact: Solved | None = None  # by `_member`, if that is another
        self._exact_misses: dict[CorrectedSolve, np.ndarray] = {}

    def begin(self, starts: np.ndarray, draws: np.ndarray, are_accurate: bool) -> None:
        """If `draws` lie about the accurate posterior, learn there before any chain can leave."""
        self._level.follow(draws)
        self.points = draws
        if are_accurate:
            self._solver.adapt(draws)
            size = min(2 * self._n_parameters + _TESTS, self._max_solves - _TESTS)
            self._study(draws[spaced(len(draws), size)])
            self._teach()
        self.points = starts

    def until(self, tolerance: float, enough: float = 0) -> float:
        """Learn until the gap is this small, or stops shrinking. Gives the last that was seen.

        A gap of `enough` will do if the round that led to it did not halve it.
        """
        self._is_converged, best, stalls = False, np.inf, 0
        for rounds_left in reversed(range(_ROUNDS)):
            n_known = len(self._rough.points) if self._rough else 0
            n_left = self._max_solves - self._n_solved - 2 * _TESTS  # this round's and the next's
            n_more = min(max(self._n_parameters, n_known - _TESTS), n_left)
            least = _SURROGATE_PILOT if self._level.has_surrogate else _MIN_PILOT
            self.points = self._pilot(max(n_more + _TESTS, least), self.points)
            is_test, member = spaced(len(self.points), _TESTS), self._member
            gap = self._test(self.points[is_test])
            self._solver.progress.say(
                f"Learnt from {self._n_solved} solves, the error could move a mean by {gap:.2g} sd."
            )
            self._n_solved += _TESTS
            if self._member != member:  # gaps to different members cannot be compared
                best, stalls = np.inf, 0
            if best / 2 < gap <= enough:
                break
            stalls, best = stalls + (gap > _GAIN * best), min(gap, best)
            is_hopeless = stalls and gap > _NEAR and n_known > 2 * self._n_parameters + 2 * _TESTS
            if gap <= tolerance or stalls == 2 or is_hopeless or n_more < 0 or not rounds_left:
                break
            self._study(self._lessons(is_test, n_more))
            self._teach(has_stalled=stalls > 0)
        return gap

    def _lessons(self, is_test: np.ndarray, n: int) -> np.ndarray:
        """From a long pilot, those of its tails, where a regression would otherwise be far off."""
        if self._level.has_surrogate:
            return self.points[_farthest(whitened(self.points)[0], is_test, n)]
        rest = self.points[~is_test]
        return rest[spaced(len(rest), n)]

    def _test(self, points: np.ndarray) -> float:
        """The gap at these points, whose solves become lessons."""
        if self._rough is None:
            self._solver.adapt(points)
        rough = self._solver(self._rough_member, points)
        self._rough, gap = rough + self._recent(self._rough), rough.gap(self._level)
        if not self._is_converged and (gap < _NEAR or self._exact):
            self._converge(points)
        return gap if self._member == self._rough_member else self._exact_gap(points)

    def _converge(self, points: np.ndarray) -> None:
        self._is_converged = True
        member = max(self._solver.converged_member(points), self._rough_member)
        if member != self._member:
            self._member, self._exact, self._exact_misses = member, None, {}

    def _exact_gap(self, points: np.ndarray) -> float:
        exact = self._solver(self._member, points)
        self._exact = exact + self._recent(self._exact)
        return exact.gap(self._level)

    def finish(self) -> None:
        """Learn from the last tests too, and from the converged member if none has been used."""
        if not self._is_converged:
            self._converge(points := self.points[spaced(len(self.points), _TESTS)])
            if self._member != self._rough_member:
                self._exact_gap(points)
        self._teach()

    def _recent(self, solved: Solved | None) -> Solved | None:
        """Without the solves that the posterior has left behind."""
        if solved is None:
            return None
        low, middle = np.quantile(self._level.logp(self.points[:_MIN_PILOT]), [0.16, 0.5])
        return solved.rows(self._level.logp(solved.points) >= middle - _STALE * (middle - low))

    def _study(self, points: np.ndarray) -> None:
        if not len(points):
            return
        self._n_solved += len(points)
        self._rough = self._solver(self._rough_member, points) + self._rough
        if self._exact and any(
            _is_larger(x, solve.misses) for solve, x in self._exact_misses.items()
        ):
            self._exact = (
                self._solver(self._member, points[: len(self._exact.points)]) + self._exact
            )

    def _teach(self, has_stalled: bool = False) -> None:
        """Regress the level's error on all that has been solved near its posterior."""
        assert self._rough is not None
        self._level.follow(self.points, closer=has_stalled)
        paired = self._exact and self._solver(self._rough_member, self._exact.points)
        for i, solve in enumerate(self._level.solves.values()):
            lessons = self._rough.solutions[i]
            if self._exact and paired:
                x = solve.parameters_at(self._exact.points)
                rest, misses = regress(x, paired.solutions[i], self._exact.solutions[i])
                lessons = rest.corrected(solve.parameters_at(self._rough.points), lessons)
                self._exact_misses[solve] = misses
            solve.learn(self._rough.points, lessons)

    def misses(self, solve: CorrectedSolve) -> np.ndarray:
        """Rows that are distributed as what is left of this solve's error."""
        return solve.misses + np.resize(self._exact_misses.get(solve, 0.0), solve.misses.shape)


def _farthest(points: np.ndarray, is_known: np.ndarray, n: int) -> list[int]:
    """The indices of `n` points, each as far as can be from the known ones and those before it."""
    distances, chosen = cdist(points, points[is_known]).min(axis=1), list[int]()
    for _ in range(n):
        chosen.append(int(distances.argmax()))
        distances = np.minimum(distances, np.linalg.norm(points - points[chosen[-1]], axis=1))
    return chosen


def _is_larger(misses: np.ndarray, others: np.ndarray) -> bool:
    """In most of the outputs."""
    return bool(((misses**2).mean(axis=0) > (others**2).mean(axis=0)).mean() > 1 / 2)
