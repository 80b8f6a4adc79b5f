"""The centred `LocalErrorNoise` on a mesh: a reference solve, and what that is seen to miss."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from pymc_probnum.noise.low_rank import LowRankGaussian
from pymc_probnum.prior_draws import DRAWS, PriorDraws
from pymc_probnum.remainder import (
    Remainder,
    allowed,
    allowed_of_steps,
    assumed,
    multiples,
    require_resolved,
)

from .jumps import SEARCHED_DRAWS
from .level import MAX_DEGREE, Discretisation, Errors, Problem
from .refinement import Refined, RefinementLimit, excess, refined

# By dimension: the unknowns to which a mesh may be refined, and those of all checks together.
MAX_UNKNOWNS = {1: 4_000, 2: 12_000, 3: 8_000}
CHECKED_UNKNOWNS = {1: 4_000_000, 2: 800_000, 3: 120_000}
MAX_GROWTH = 2  # of a mesh that is large already
MAX_VALUES, CHECKED_VALUES = 2_000_000, 100_000_000  # the same, times the steps in time
MIN_DRAWS, ADAPTED_DRAWS = 3, 16
TIGHTER = 4  # a mesh or a step that needs refining is made as good as a smooth problem's
SHORTEST_EDGE = 1e-6  # as a share of the domain
# The change from this many more halvings at the corners is two thirds of what is left after them,
# at a chequerboard of contrast 100.
CORNER_DIVE, CORNER_SHARE = 3, 2.0


def estimate(problem: Problem, draws: PriorDraws, sigma_is_unknown: bool) -> LowRankGaussian:
    """The exact outputs, `(row, output)`."""
    if len(infinite := problem.infinite_outputs):
        raise ValueError(
            f"Output {infinite[0]} lies on a point source, where the exact solution is infinite, "
            "so its error has no size. Pass `points` that keep off the sources, such as at a "
            "well's radius."
        )
    level = problem.first_level(draws.first(SEARCHED_DRAWS))
    level = replace(level, shortest=max(SHORTEST_EDGE, 2**CORNER_DIVE * level.shortest))
    if (errors := _checked(level, draws)) is None:
        return assumed(level.outputs, level.change, axis=1)

    found, budget = Refined(level, errors, np.zeros(0, int)), _budget(level)
    if (is_poor := excess(level, errors, partial(_allowed, problem, (1, 1))) > 1).any():
        target = partial(_allowed, problem, np.where(is_poor, TIGHTER, 1))
        found = refined(level, draws.first(min(_affordable(level), ADAPTED_DRAWS)), target, budget)
        found = replace(found, errors=_checked(found.level, draws) or found.errors)
    outputs, _, missed = found.errors.summary
    require_resolved(outputs, missed, problem.weights, "Use a finer mesh or a shorter step.")
    remainder, gaussian = _measured(found, draws, sigma_is_unknown)
    while remainder.is_loud and found.level.degree < MAX_DEGREE:
        level = replace(found.level.followed_closely, gain=found.level.gain + 1)
        if not budget.allows(level) or (errors := _checked(level, draws)) is None:
            break
        found = replace(found, level=level, errors=errors)
        remainder, gaussian = _measured(found, draws, sigma_is_unknown)
    return gaussian


def _allowed(problem: Problem, tighter: Any, errors: Errors) -> tuple[np.ndarray, np.ndarray]:
    # From a higher degree, one more gains less, even where the solution is smooth.
    share = problem.equation.space.degree / tighter[0]
    in_space = allowed(errors.outputs, share * errors.change, problem.weights)
    return in_space, allowed_of_steps(errors.outputs, errors.change / tighter[1], problem.weights)


def _checked(level: Discretisation, draws: PriorDraws) -> Errors | None:
    """None if the level is too large to check, or cannot be solved at any draw."""
    if not draws.points or _affordable(level) < MIN_DRAWS:
        return None
    errors = level.errors(draws.first(_affordable(level)))
    return errors if len(errors.outputs) else None


def _measured(
    found: Refined, draws: PriorDraws, sigma_is_unknown: bool
) -> tuple[Remainder, LowRankGaussian]:
    level, errors, weights = found.level, found.errors, found.level.problem.weights
    if not len(found.corners):
        remainder = Remainder.measured(*errors.summary, weights, sigma_is_unknown)
        return remainder, remainder.about(level.outputs, level.change)
    # A higher degree gains little at a strong singularity, so the check all but misses what is
    # left there. Further halvings show that, at the parameters in hand.
    deeper = replace(level, shortest=0).halved_at(found.corners, CORNER_DIVE).outputs
    direction = CORNER_SHARE * (deeper - level.outputs)
    seen = np.nan_to_num(draws.first(len(errors.kept))([direction])[0][errors.kept])
    outputs, change, missed = errors.summary
    missed = missed - multiples(missed, seen, weights).clip(-1, 1)[:, None, None] * seen
    remainder = Remainder.measured(outputs, change, missed, weights, sigma_is_unknown)
    return remainder, remainder.about(deeper, level.change).with_loading(direction)


def _affordable(level: Discretisation) -> int:
    """At how many draws the level can be checked."""
    unknowns, steps = level.unknowns(1), max(level.problem.time.steps * level.substeps, 1)
    return level.can_be_checked * min(
        DRAWS, CHECKED_UNKNOWNS[level.problem.dim] // unknowns, CHECKED_VALUES // (unknowns * steps)
    )


def _budget(level: Discretisation) -> RefinementLimit:
    unknowns = MAX_GROWTH * level.unknowns()
    values = max(MAX_VALUES, unknowns * level.problem.time.steps)
    return RefinementLimit(max(MAX_UNKNOWNS[level.problem.dim], unknowns), values)
