"""Refines a level until its measured error meets a target."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from pymc_probnum.prior_draws import Sample
from pymc_probnum.remainder import USUALLY, is_usually_small, size

from .level import Errors, Level
from .simplices import Simplices

MAX_ROUNDS = 20
MARKED_SHARE = 0.7  # of the error, whose vertices are refined in a round
MAX_DIVE = 8  # halvings of the edges at one vertex in a round
MIN_STREAK = 3  # rounds for which a vertex must be the worst about it, to count as a corner
MAX_SUBSTEPS = 64


@dataclass(frozen=True)
class Budget:
    """Where refinement ends, though the target is not met.

    Attributes:
        unknowns: Of a level.
        values: Its unknowns times its steps in time.
        shortest: Edges are not halved below this share of the coordinates.
    """

    unknowns: float
    values: float
    shortest: float

    def allows(self, level: Level) -> bool:
        unknowns, steps = level.unknowns(1), level.problem.time.steps * level.substeps
        fits = unknowns <= self.unknowns and unknowns * steps <= self.values
        return fits and level.substeps <= MAX_SUBSTEPS


@dataclass(frozen=True, eq=False)
class Refined:
    """A level, its errors, and the vertices at which the solution was found to be singular."""

    level: Level
    errors: Errors
    corners: np.ndarray


def refined(
    level: Level, sample: Sample, target: Callable[[Errors], np.ndarray], budget: Budget
) -> Refined:
    """`target` gives the size of error that is allowed at each parameter point."""
    weights, streaks, corners = level.problem.weights, np.zeros(0, int), np.zeros(0, int)
    errors, chords_matter = level.errors(sample, locate=True), True
    for _ in range(MAX_ROUNDS if len(errors.outputs) else 0):
        simplices, allowed = level.simplices, target(errors)
        in_space, in_time = (size(x, weights) / allowed for x in (errors.in_space, errors.in_time))
        shares = errors.shares * level.can_halve(budget.shortest)
        in_space *= shares.sum(axis=1)
        if is_usually_small(np.hypot(in_space, in_time)):
            break
        worst = np.quantile([in_space, in_time], USUALLY, axis=1)
        needs_mesh, needs_steps = (worst >= min(0.7, worst.max())).tolist()
        candidates = [replace(level, substeps=2 * level.substeps)] * needs_steps
        if needs_mesh and chords_matter and len(level.followed_closely.simplices) > len(simplices):
            # Shorter chords along a curved jump are far cheaper than smaller elements there.
            candidates, before = (
                [level.followed_closely, *candidates],
                size(errors.in_space, weights),
            )
        elif needs_mesh:
            # No parameter point may outweigh the others, however badly it is resolved.
            indicators = np.minimum(in_space, 1) ** 2 @ (shares / (shares.sum(1)[:, None] + 1e-300))
            marked, streaks = _marked(level, indicators, streaks)
            corners = np.union1d(corners, np.flatnonzero(streaks >= MIN_STREAK))
            finer = level.on(_halved(level, marked, streaks, budget.shortest))
            both = [replace(finer, substeps=2 * level.substeps)] * needs_steps
            candidates = [*both, finer, *candidates]
        following = next(filter(budget.allows, candidates), None)
        if following is None or not len((found := following.errors(sample, True)).outputs):
            break
        if following is level.followed_closely:
            chords_matter = np.median(size(found.in_space, weights)) < np.median(before) / 2
        level, errors = following, found
    return Refined(level, errors, corners)


def _marked(
    level: Level, indicators: np.ndarray, streaks: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The fewest vertices that hold most of the error, and for how many rounds each has peaked."""
    order = np.argsort(-indicators, kind="stable")
    marked = order[
        : np.searchsorted(indicators[order].cumsum(), MARKED_SHARE * indicators.sum()) + 1
    ]
    around = level.simplices.at_vertices(indicators[level.simplices.edges].max(axis=0))
    streaks = np.pad(streaks, (0, len(indicators) - len(streaks)))
    streaks[marked] = (streaks[marked] + 1) * (indicators >= around)[marked]
    return marked, streaks


def _halved(level: Level, marked: np.ndarray, streaks: np.ndarray, shortest: float) -> Simplices:
    """A vertex that stays the worst after halving is singular, so it is halved ever more often."""
    dives = np.clip(2 ** np.maximum(streaks[marked] - 1, 0), 1, MAX_DIVE)
    simplices = level.simplices
    for depth in range(dives.max()):
        simplices = simplices.halved_at(marked[dives > depth], shortest)
    return simplices
