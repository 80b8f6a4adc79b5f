"""Refines a level until its measured error meets a target."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from pymc_probnum.remainder.draws import Sample
from pymc_probnum.remainder.sizes import size

from .level import Discretisation, Errors

MAX_ROUNDS = 20
PATIENCE = 4  # rounds in which the error must fall
MARKED_SHARE = 0.7  # of the error, whose vertices are refined in a round
MAX_HALVINGS = 8  # halvings of the edges at one vertex in a round
MIN_STREAK = 3  # rounds for which a vertex must be the worst about it, to count as a corner
MAX_SUBSTEPS = 64
# The share of the parameter points at which a mesh must meet its target, since a corner may be
# singular at only a few. Steps must meet theirs at half.
USUALLY = 0.9


@dataclass(frozen=True)
class RefinementLimit:
    """Where refinement ends, though the target is not met.

    Attributes:
        unknowns: Of a level.
        values: Its unknowns times its steps in time.
    """

    unknowns: float
    values: float

    def allows(self, level: Discretisation) -> bool:
        unknowns, steps = level.unknowns(), level.problem.time.steps * level.substeps
        fits = unknowns <= self.unknowns and unknowns * steps <= self.values
        return fits and level.substeps <= MAX_SUBSTEPS


@dataclass(frozen=True, eq=False)
class Refined:
    """A level, its errors, and the vertices at which the solution was found to be singular."""

    level: Discretisation
    errors: Errors
    corners: np.ndarray


# From a level's errors to the sizes that are allowed in space and in time, at each point.
type Target = Callable[[Errors], tuple[np.ndarray, np.ndarray]]


def excess(level: Discretisation, errors: Errors, target: Target) -> np.ndarray:
    """How many times too large the errors in space and in time are."""
    in_space, in_time = _excess_at_points(level, errors, target)
    return np.array([np.quantile(in_space, USUALLY), np.median(in_time)])


def _excess_at_points(level: Discretisation, errors: Errors, target: Target) -> np.ndarray:
    """It leaves out what arises where the edges cannot be halved."""
    sizes = [size(x, level.problem.weights) for x in (errors.in_space, errors.in_time)]
    sizes[0] *= 1 - errors.shares @ ~level.can_halve
    return np.divide(sizes, target(errors))


def refined(
    level: Discretisation, sample: Sample, target: Target, budget: RefinementLimit
) -> Refined:
    weights, streaks, corners = level.problem.weights, np.zeros(0, int), np.zeros(0, int)
    errors, history, tries_chords = level.errors(sample, locate=True), [], True
    for _ in range(MAX_ROUNDS if len(errors.outputs) else 0):
        history.append(np.median(size(errors.missed, weights)))
        needs_mesh, needs_steps = excess(level, errors, target) > 1
        if len(history) - np.argmin(history) > PATIENCE:
            break
        meshes = [level]
        if (
            needs_mesh
            and tries_chords
            and len(level.followed_closely.simplices) > len(level.simplices)
        ):
            # Shorter chords along a curved jump are far cheaper than smaller elements there.
            meshes.insert(0, level.followed_closely)
        elif needs_mesh:
            marked, streaks = _marked(level, _indicators(level, errors, target), streaks)
            corners = np.union1d(corners, np.flatnonzero(streaks >= MIN_STREAK))
            # A vertex that stays the worst is singular, so it is halved ever more often.
            halvings = np.minimum(2 ** (streaks[marked] - 1).clip(0), MAX_HALVINGS)
            meshes.insert(0, level.halved_at(marked, halvings))
        steps = [2 * level.substeps, level.substeps] if needs_steps else [level.substeps]
        candidates = [replace(mesh, substeps=count) for mesh in meshes for count in steps]
        following = next(filter(budget.allows, candidates[:-1]), None)
        if following is None or not len((found := following.errors(sample, True)).outputs):
            break
        if following.simplices is level.followed_closely.simplices and needs_mesh:
            before, after = (np.median(size(x.in_space, weights)) for x in (errors, found))
            tries_chords = after < before / 2
        level, errors = following, found
    return Refined(level, errors, corners)


def _indicators(level: Discretisation, errors: Errors, target: Target) -> np.ndarray:
    """Of each vertex. No parameter point outweighs the others, however badly it is resolved."""
    shares = errors.shares * level.can_halve
    urgency = np.minimum(_excess_at_points(level, errors, target)[0], 1) ** 2
    return urgency @ (shares / (shares.sum(axis=1, keepdims=True) + 1e-300))


def _marked(
    level: Discretisation, indicators: np.ndarray, streaks: np.ndarray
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
