"""A sequence of ever finer levels, adapted at one parameter point, that converges."""

from dataclasses import dataclass, replace

import numpy as np

from pymc_probnum.remainder.draws import Sample
from pymc_probnum.remainder.sizes import size

from .level import MAX_DEGREE, Discretisation, Errors, Problem
from .refinement import RefinementLimit, refined

GAIN = 3  # how many times smaller each member's measured error is
FIRST_GAIN = 10  # the first member's, against one order lower
ROUNDING = 1e-11  # as a share of the outputs
LONG_EDGE = 0.75  # of the longest; such edges are halved if the order cannot be raised
FIRST_SHORTEST = 1e-7  # leaves later members room to show that a strong corner converges
CORNER_HALVINGS = 6  # halvings, which gain a factor of 2.8 at a chequerboard of contrast 100
MAX_UNKNOWNS = {1: 200_000, 2: 80_000, 3: 10_000}  # by dimension; the check has more
MAX_VALUES = 3_000_000
UNCHECKED_GROWTH = 4  # a member may be this many times larger than those that are checked


@dataclass(frozen=True, eq=False)
class Member:
    """A level, the size of its measured error, and its singular vertices."""

    level: Discretisation
    error: float
    corners: np.ndarray
    is_last: bool = False  # whether much of the error lies where rounding allows no smaller edge

    @classmethod
    def first(cls, problem: Problem, sample: Sample) -> "Member":
        level = problem.first_level(sample)
        shallow = replace(level, shortest=max(level.shortest, FIRST_SHORTEST))
        found = cls(level, np.inf, np.zeros(0, int))._adapted(shallow, sample)
        return cls(replace(found.level, shortest=level.shortest), found.error, found.corners)

    def following(self, sample: Sample) -> "Member":
        """The next member, or this one if that would be too large or no better.

        Whatever is measured, the edges at corners are shortened, and either the order is raised or
        the longest edges and the steps are shortened. So the sequence converges where the
        measurement is blind.
        """
        if self.is_last:
            return self
        level = replace(self.level, jumps=replace(self.level.jumps, sample=sample))
        level = level.followed_closely.halved_at(self.corners, CORNER_HALVINGS)
        higher = replace(level, gain=level.gain + 1)
        # A degree that cannot be checked ends adaptation, and takes much memory for each element.
        is_small_and_smooth = _budget(higher).allows(higher) and not len(self.corners)
        if higher.degree <= MAX_DEGREE and (higher.can_be_checked or is_small_and_smooth):
            level = higher
        else:
            lengths = level.simplices.lengths
            longest = np.flatnonzero(lengths > LONG_EDGE * lengths.max())
            level = level.on(level.simplices.bisected(longest))
            level = replace(level, substeps=level.substeps * (2 if level.problem.time.steps else 1))
        return (
            self._adapted(level, sample) if _budget(level, UNCHECKED_GROWTH).allows(level) else self
        )

    def _adapted(self, level: Discretisation, sample: Sample) -> "Member":
        weights, budget = level.problem.weights, _budget(level)
        if not (budget.allows(level) and level.can_be_checked):
            return Member(level, self.error / GAIN, self.corners)

        def target(errors: Errors) -> tuple[np.ndarray, np.ndarray]:
            allowed = np.array([self.error / GAIN])
            if self.error == np.inf:
                allowed = size(errors.change, weights) / FIRST_GAIN
            allowed = np.maximum(allowed, ROUNDING * size(errors.outputs, weights))
            return allowed, allowed

        found = refined(level, sample, target, budget)
        errors = size(found.errors.missed, weights)
        corners = np.union1d(self.corners, found.corners)
        if not len(errors):
            return Member(found.level, self.error, corners)
        is_last = found.errors.shares[0] @ found.level.can_halve < 1 / 2
        return Member(found.level, errors[0], corners, bool(is_last and found.errors.shares.any()))


def _budget(level: Discretisation, growth: int = 1) -> RefinementLimit:
    return RefinementLimit(growth * MAX_UNKNOWNS[level.problem.dim], growth * MAX_VALUES)
