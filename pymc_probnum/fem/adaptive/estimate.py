"""The centred `LocalErrorNoise` on a mesh: a reference solve, and what that is seen to miss."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from pymc_probnum.remainder.draws import Draws, Sample
from pymc_probnum.remainder.estimate import CheckedSolve
from pymc_probnum.remainder.experiment import DRAWS, Experiment
from pymc_probnum.remainder.sizes import (
    LARGEST_IN_SPACE,
    LARGEST_IN_TIME,
    LARGEST_NEAR_DATA,
    allowed,
    multiples,
    pooled,
    size,
)

from .jumps import SEARCHED_DRAWS
from .level import MAX_DEGREE, Discretisation, Errors, Problem
from .refinement import MAX_SUBSTEPS, RefinementLimit, excess, refined

# By dimension, in unknowns: how far a mesh is refined, all checks together, and the largest check.
MAX_UNKNOWNS = {1: 4_000, 2: 12_000, 3: 8_000}
CHECKED_UNKNOWNS = {1: 4_000_000, 2: 800_000, 3: 120_000}
LARGEST_CHECK = {1: 5_000_000, 2: 2_000_000, 3: 150_000}
MAX_GROWTH = 2  # of a mesh that is large already
MAX_VALUES, CHECKED_VALUES = 2_000_000, 100_000_000  # the first two, times the steps in time
MIN_DRAWS, ADAPTED_DRAWS = 4, 12
ROUNDS = 4  # of refinement, each at new draws
TIGHTER = 4  # a mesh or a step that needs refining is made as good as a smooth problem's
SHORTEST_EDGE = 1e-6  # as a share of the domain
# The change from this many more halvings at the corners is two thirds of what is left after them,
# at a chequerboard of contrast 100.
CORNER_HALVINGS, CORNER_SHARE = 3, 2.0
CHECK_ERROR = 0.15  # the check's own error, as a share of what it finds, if no deeper one shows it


def estimate(problem_at: Callable[[Sample], Problem], experiment: Experiment) -> CheckedSolve:
    searched = experiment.prior.draws(SEARCHED_DRAWS)
    problem = problem_at(searched)
    _require_finite_outputs(problem, experiment)
    level = _first_level(problem, searched)
    budget, corners, tighter = _budget(level), np.zeros(0, int), np.ones(2)
    draws, errors = _checked(level, experiment)
    # A mesh suits the draws that it was refined at, so it is always judged at new ones.
    for _ in range(ROUNDS):
        usual = partial(_allowed, problem, draws, (1, 1))
        if not (is_poor := excess(level, errors, usual) > 1).any():
            break
        tighter[is_poor] = TIGHTER
        target = partial(_allowed, problem, draws, tighter)
        found = refined(level, draws.first(ADAPTED_DRAWS), target, budget)
        if found.level is level:
            break
        level, corners = found.level, np.union1d(corners, found.corners)
        draws, errors = _checked(level, experiment)
        if excess(level, found.errors, usual).max() > 1:  # it has gone as far as it can
            break
    best = _measured(level, corners, draws, errors, experiment)
    while not best.is_predictable and level.degree < MAX_DEGREE:
        level = replace(level.followed_closely, gain=level.gain + 1)
        if not (budget.allows(level) and level.can_be_checked):
            break
        best = _measured(level, corners, *_checked(level, experiment), experiment)
    return best.resolved("Use a finer mesh or a shorter step.")


def _require_finite_outputs(problem: Problem, experiment: Experiment) -> None:
    is_infinite, data = problem.infinite_outputs, experiment.data
    # When wells take turns to pump, each is a sensor in all experiments but its own.
    if problem.equation.batch and data is not None and data.values.size == is_infinite.size:
        is_infinite = is_infinite & ~np.isnan(data.values).reshape(is_infinite.shape)
    if is_infinite.any():
        raise ValueError(
            f"Output {is_infinite.nonzero()[1][0]} lies on a point source, where the exact "
            "solution is infinite, so its error has no size. Pass `points` that keep off the "
            "sources, such as at a well's radius. With `experiments`, InflatedNormal also takes "
            "NaN data there."
        )


def _first_level(problem: Problem, searched: Draws) -> Discretisation:
    if problem.time.substeps > MAX_SUBSTEPS:
        raise ValueError(
            "A source or a boundary value has a pulse that is far shorter than the step, so that "
            f"no solve would feel it. Make the step {problem.time.substeps} times shorter."
        )
    level = problem.first_level(searched)
    if not level.can_be_checked or level.unknowns(1) > LARGEST_CHECK[problem.dim]:
        raise ValueError(
            f"To measure this mesh's error takes a solve of degree {level.degree + 1} with about "
            f"{level.unknowns(1):,} unknowns, but the limit is {LARGEST_CHECK[problem.dim]:,}, and "
            f"degree {MAX_DEGREE} in 3-D. Use a coarser mesh, which the noise refines where it "
            "must; or use solve(), and judge the fit with check_solver."
        )
    return replace(level, shortest=max(SHORTEST_EDGE, 2**CORNER_HALVINGS * level.shortest))


def _allowed(
    problem: Problem, draws: Draws, tighter: Any, errors: Errors
) -> tuple[np.ndarray, np.ndarray]:
    # From a higher degree, one more gains less, even where the solution is smooth.
    shares = np.array([problem.equation.space.degree, 1]) / tighter
    bounds = LARGEST_NEAR_DATA if draws.are_near else LARGEST_IN_SPACE, LARGEST_IN_TIME
    largest = np.maximum(bounds, draws.noise / 2)
    in_space, in_time = (
        allowed(errors.outputs, share * errors.change, problem.weights, most)
        for share, most in zip(shares, largest, strict=True)
    )
    return in_space, in_time


def _checked(level: Discretisation, experiment: Experiment) -> tuple[Draws, Errors]:
    """New draws at which the level can be solved, and its errors there."""
    outputs = level.problem.arranged(experiment.solution.type.shape, level.outputs)
    draws = experiment.draws(outputs, int(np.clip(_affordable(level, 1), MIN_DRAWS, DRAWS)))
    errors = level.errors(draws)
    if not errors.kept.any():
        raise ValueError(
            "The solver's error cannot be measured: a more accurate solve fails at all the "
            "parameters that were tried. Check that every term is finite, and `coefficient` "
            "positive, all over the domain; and bound the contrast in `coefficient`."
        )
    return draws.where(errors.kept), errors


def _measured(
    level: Discretisation, corners: np.ndarray, draws: Draws, errors: Errors, experiment: Experiment
) -> CheckedSolve:
    outputs, missed, weights, unchecked = level.outputs, errors.missed, level.problem.weights, []
    if (check_change := _deeper(level, draws, errors)) is None:
        # Pooled, since the check's own error does not vanish at a sensor where the level's does.
        check_error = np.sqrt(pooled(CHECK_ERROR * errors.in_space * weights, -1))
        check_error /= np.where(weights > 0, weights, np.inf)
    else:
        missed, check_error = missed + check_change, np.zeros_like(missed)
    if len(corners):
        # A higher degree gains little at a strong singularity, so the check all but misses what is
        # left there. Further halvings show that, at the parameters in hand.
        outputs = replace(level, shortest=0).halved_at(corners, CORNER_HALVINGS).outputs
        unchecked = [CORNER_SHARE * (outputs - level.outputs)]
        seen = np.nan_to_num(draws(unchecked)[0])
        missed = _without(seen, missed, weights)
        check_change = None if check_change is None else _without(seen, check_change, weights)
    shaped = partial(level.problem.arranged, experiment.solution.type.shape)
    return CheckedSolve(
        shaped(outputs),
        [*map(shaped, level.changes)],
        shaped(weights),
        draws,
        shaped(missed),
        experiment.sigma_is_unknown,
        [*map(shaped, unchecked)],
        check_change if check_change is None else shaped(check_change),
        shaped(check_error),
    )


def _deeper(level: Discretisation, draws: Draws, errors: Errors) -> np.ndarray | None:
    """What a check of one more order adds: on a coarse mesh, up to a third of what this one finds.

    If that is dear, a few draws stand for the others, in proportion to their errors.
    """
    affordable = _affordable(level, 2) // 2
    if affordable < MIN_DRAWS or not replace(level, gain=level.gain + 1).can_be_checked:
        return None
    n = len(draws.points if affordable >= DRAWS else draws.points[:MIN_DRAWS])
    deeper = level.errors(draws.first(n), depth=2)
    if not deeper.kept.all():
        return None
    sizes, like = size(errors.missed, level.problem.weights), np.arange(len(draws.points)) % n
    return (deeper.missed - errors.missed[:n])[like] * (sizes / sizes[like])[:, None, None]


def _without(direction: np.ndarray, errors: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """What is left of each draw's errors by a multiple of at most 1 of its direction."""
    return errors - multiples(errors, direction, weights).clip(-1, 1)[:, None, None] * direction


def _affordable(level: Discretisation, depth: int) -> int:
    """At how many draws the level can be checked."""
    unknowns, steps = level.unknowns(depth), max(level.problem.time.steps * level.substeps, 1)
    return min(CHECKED_UNKNOWNS[level.problem.dim], CHECKED_VALUES // steps) // unknowns


def _budget(level: Discretisation) -> RefinementLimit:
    dim, unknowns = level.problem.dim, MAX_GROWTH * level.unknowns()
    # No level may outgrow its check.
    unknowns = min(unknowns, LARGEST_CHECK[dim] * level.unknowns() // level.unknowns(1))
    values = max(MAX_VALUES, unknowns * level.problem.time.steps)
    return RefinementLimit(max(MAX_UNKNOWNS[dim], unknowns), values)
