"""Accurate solves at a posterior's draws: the test of a level, and the data for its regression."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from pytensor.graph import Apply

from pymc_probnum.black_box import has_black_box
from pymc_probnum.diagnostics.solver_check import Reference
from pymc_probnum.model_graph.log_density import informed_variables, log_densities, total
from pymc_probnum.model_graph.swap import solution_by

from .level import Level
from .progress import Progress
from .space import OfPoints, PointLayout

# A gap is the sd of the log-weights, which bounds any mean's shift in sds. Among many parameters
# it is shared out, so more of it is harmless; the check has the last word.
_GAP, WIDEST_GAP = 0.1, 0.6


class Solved(NamedTuple):
    """The accurate log-density and flat solutions, each with a row for each of `points`."""

    points: np.ndarray
    logp: np.ndarray
    solutions: list[np.ndarray]

    def __add__(self, other: "Solved | None") -> "Solved":  # type: ignore[override]
        if other is None:
            return self
        return Solved(
            np.concatenate([self.points, other.points]),
            np.concatenate([self.logp, other.logp]),
            [*map(np.concatenate, zip(self.solutions, other.solutions, strict=True))],
        )

    def rows(self, which: np.ndarray) -> "Solved":
        return Solved(self.points[which], self.logp[which], [x[which] for x in self.solutions])

    def log_weights(self, level: Level) -> np.ndarray:
        """Those that would turn draws of `level` into draws of the accurate posterior."""
        with np.errstate(invalid="ignore"):
            ratios = self.logp - level.logp(self.points)
        return ratios[np.isfinite(ratios)]

    def gap(self, level: Level) -> float:
        """The sd of the log-weights. To first order, no mean is off by more posterior sds."""
        weights = self.log_weights(level)
        return float(weights.std(ddof=1)) if len(weights) > len(self.points) / 2 + 1 else np.inf


class AccurateSolver:
    """Solves with the members of a reference's sequence.

    Attributes:
        tolerance: The gap that is taken to be harmless.
        worth_checking: The gap at which a check will do, if learning has become slow.
    """

    def __init__(
        self, space: PointLayout, reference: Reference, marks: Sequence[Apply], progress: Progress
    ) -> None:
        self._space, self.reference, self._marks = space, reference, marks
        self.progress = progress
        self.tolerance = min(_GAP * space.coordinates.size**0.25, WIDEST_GAP)
        self.worth_checking = 2 * self.tolerance
        if has_black_box(mark.outputs[0] for mark in marks):
            self.tolerance /= 2  # another round costs far fewer solves than a close check
        self._function = cache(self._build)

    def _build(self, member: int) -> OfPoints:
        model, swap = self._space.model, self.reference.at(member)
        terms = log_densities(model, swap)
        keys = informed_variables(model, terms) + model.observed_RVs + model.potentials
        return self._space.function(
            [total(terms, keys), *(solution_by(swap, x).ravel() for x in self._marks)], remote=True
        )

    def __call__(self, member: int, points: np.ndarray) -> Solved:
        logp, *solutions = self._function(member)(points)
        return Solved(points, np.where(np.isfinite(logp), logp, -np.inf), solutions)

    def logp(self, member: int, points: np.ndarray) -> np.ndarray:
        """The log-density alone, by the function that the reference's own tests use."""
        return self.reference.density_at(member)(self._space.draws(points))[0]

    def adapt(self, points: np.ndarray) -> None:
        """Members that are built from now on suit these draws."""
        self.reference.adapt(self._space.draws(points))

    def converged_member(self, points: np.ndarray) -> int:
        self.progress.require_time()
        self.adapt(points)
        self.reference.converge(self._space.draws(points), **self.progress.as_keywords())
        return self.reference.level

    def gap_among(self, level: Level, candidates: np.ndarray) -> float:
        """The gap at the likeliest of these points, which need only lie about the posterior."""
        # The model's own density is the reference's first, so it need not be built again.
        logp = self.logp(0, candidates) if level.is_own else level.logp(candidates)
        points = candidates[np.argsort(-logp)[: len(candidates) // 2]]
        member = self.converged_member(points)
        if level.is_own and self.reference.errors[0] < self.tolerance / 2:
            return self.reference.errors[0]
        return self(member, points).gap(level)

    def is_own_adequate(self, points: np.ndarray) -> bool:
        """At these draws. The first finer member rules most solvers out, with no need of more."""
        draws = self._space.draws(points)
        if not self.reference.gap(self.logp(0, points), draws) < self.tolerance:
            return False
        self.converged_member(points)
        return self.reference.converged and self.reference.errors[0] < self.tolerance


def spaced(length: int, n: int) -> np.ndarray:
    """A mask of the `n` draws that lie furthest apart in a chain."""
    return np.isin(np.arange(length), np.linspace(0, length - 1, n).round())
