"""A sequence of ever finer levels, adapted at one parameter point, that converges."""

from dataclasses import dataclass, replace

import numpy as np

from pymc_probnum.prior_draws import Sample
from pymc_probnum.remainder import size

from .level import Errors, Level, Problem
from .refinement import Budget, refined
from .simplices import SHORTEST_EDGE

GAIN = 3  # how many times smaller each member's measured error is
FIRST_GAIN = 10  # the first member's, against one order lower
ROUNDING = 1e-11  # as a share of the outputs
WIDEST_SHRINKS = 0.75
CORNER_DIVE = 6  # halvings, which gain a factor of 2.8 at a chequerboard of contrast 100
MAX_UNKNOWNS = {1: 200_000, 2: 200_000, 3: 40_000}  # by dimension; the check has more
MAX_VALUES = 10_000_000


@dataclass(frozen=True, eq=False)
class Member:
    """A level, the size of its measured error, and its singular vertices."""

    level: Level
    error: float
    corners: np.ndarray
    is_last: bool = False  # whether much of the error lies where rounding allows no smaller edge

    @classmethod
    def first(cls, problem: Problem, sample: Sample) -> "Member":
        level, none = problem.first_level(sample), np.zeros(0, int)
        return cls(level, np.inf, none)._adapted(level, sample)

    def following(self, sample: Sample) -> "Member":
        """The next member, or this one if that would be too large or no better.

        Whatever is measured, the longest edges, those at corners and the steps are all shortened,
        so the sequence converges where the measurement is blind.
        """
        if self.is_last:
            return self
        level = replace(self.level, jumps=replace(self.level.jumps, sample=sample))
        if level.problem.refines_mesh:
            simplices = level.simplices
            is_long = simplices.lengths > WIDEST_SHRINKS * simplices.lengths.max()
            level = level.on(simplices.bisected(np.flatnonzero(is_long))).dived(
                self.corners, CORNER_DIVE
            )
        if level.problem.time.steps:
            level = replace(level, substeps=2 * level.substeps)
        return self._adapted(level, sample) if _budget(level).allows(level) else self

    def _adapted(self, level: Level, sample: Sample) -> "Member":
        weights, budget = level.problem.weights, _budget(level)
        if not budget.allows(level):
            return Member(level, self.error, self.corners)

        def target(errors: Errors) -> np.ndarray:
            allowed = self.error / GAIN
            if self.error == np.inf:
                allowed = size(errors.change, weights) / FIRST_GAIN
            return np.maximum(allowed, ROUNDING * size(errors.outputs, weights) + 1e-300)

        found = refined(level, sample, target, budget)
        errors = size(found.errors.in_space + found.errors.in_time, weights)
        corners = np.union1d(self.corners, found.corners)
        if not len(errors):
            return Member(found.level, self.error, corners)
        is_last = found.errors.shares[0] @ found.level.can_halve(SHORTEST_EDGE) < 1 / 2
        return Member(found.level, errors[0], corners, bool(is_last and found.errors.shares.any()))


def _budget(level: Level) -> Budget:
    return Budget(MAX_UNKNOWNS[level.problem.dim], MAX_VALUES, SHORTEST_EDGE)
