"""The centred `LocalErrorNoise` on a mesh: a reference solve, and what that is seen to miss."""

import numpy as np

from pymc_probnum.noise.low_rank import LowRankGaussian
from pymc_probnum.prior_draws import DRAWS, PriorDraws
from pymc_probnum.remainder import (
    Remainder,
    allowed,
    assumed,
    is_asymptotic,
    multiples,
    require_resolved,
)

from .jumps import SEARCHED_DRAWS
from .level import Errors, Level, Problem
from .refinement import Budget, refined

# By dimension: the unknowns to which a mesh may be refined, and those of all checks together.
MAX_UNKNOWNS = {1: 4_000, 2: 12_000, 3: 8_000}
CHECKED_UNKNOWNS = {1: 4_000_000, 2: 800_000, 3: 120_000}
MAX_GROWTH = 2  # of a mesh that is large already
MAX_VALUES, CHECKED_VALUES = 2_000_000, 100_000_000  # the same, times the steps in time
MIN_DRAWS = 3
TIGHTER = 4  # a mesh that needs refining is refined until it is as good as a smooth problem's
SHORTEST_EDGE = 1e-6  # as a share of the coordinates
# The change from this many more halvings at the corners is two thirds of what is left after them,
# at a chequerboard of contrast 100.
CORNER_DIVE, CORNER_SHARE = 3, 2.0


def estimate(problem: Problem, draws: PriorDraws) -> LowRankGaussian:
    """The exact outputs, `(row, output)`."""
    if len(infinite := problem.infinite_outputs):
        raise ValueError(
            f"Output {infinite[0]} lies on a point source, where the exact solution is infinite, "
            "so its error has no size. Pass `points` that keep off the sources, such as at a "
            "well's radius."
        )
    level = problem.first_level(draws.first(SEARCHED_DRAWS))
    if not draws.points or _affordable(level) < MIN_DRAWS:
        return assumed(level.outputs, level.change, axis=1)

    def target(errors: Errors) -> np.ndarray:
        return allowed(errors.outputs, errors.change / TIGHTER, problem.weights)

    errors, corners = level.errors(draws.first(_affordable(level))), np.zeros(0, int)
    if len(errors.outputs) and not is_asymptotic(*errors.summary, problem.weights):
        found = refined(level, draws.first(_affordable(level)), target, _budget(level))
        level, errors, corners = found.level, found.errors, found.corners
    if not len(errors.outputs):
        return assumed(level.outputs, level.change, axis=1)
    outputs, change, missed = errors.summary
    require_resolved(outputs, missed, problem.weights, "Use a finer mesh or a shorter step.")
    if not len(corners):
        return Remainder.measured(*errors.summary, problem.weights).about(
            level.outputs, level.change
        )

    # A higher degree gains little at a strong singularity, so the check all but misses what is
    # left there. Further halvings show that, at the parameters in hand.
    deeper = level.dived(corners, CORNER_DIVE).outputs
    direction = CORNER_SHARE * (deeper - level.outputs)
    (seen,) = draws.first(len(errors.kept))([direction])
    seen = np.nan_to_num(seen[errors.kept])
    missed = missed - multiples(missed, seen, problem.weights).clip(-1, 1)[:, None, None] * seen
    rest = Remainder.measured(outputs, change, missed, problem.weights).about(deeper, level.change)
    return rest.with_loading(direction)


def _affordable(level: Level) -> int:
    """At how many draws the level can be checked."""
    unknowns, steps = level.unknowns(2), max(level.problem.time.steps * level.substeps, 1)
    return min(
        DRAWS, CHECKED_UNKNOWNS[level.problem.dim] // unknowns, CHECKED_VALUES // (unknowns * steps)
    )


def _budget(level: Level) -> Budget:
    unknowns = MAX_GROWTH * level.unknowns(1)
    values = max(MAX_VALUES, unknowns * level.problem.time.steps)
    return Budget(max(MAX_UNKNOWNS[level.problem.dim], unknowns), values, SHORTEST_EDGE)
