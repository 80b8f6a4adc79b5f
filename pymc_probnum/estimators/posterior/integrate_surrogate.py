"""Integrals of a posterior that costs little to evaluate: that of an interpolant."""

from collections.abc import Callable, Iterator
from itertools import islice, pairwise

import numpy as np
from scipy.special import gammainccinv

from pymc_probnum.estimators.sparse_grid.refinement import AdaptiveGrid
from pymc_probnum.estimators.stopping import TINY, Outcome, StopReason

from . import subdivision, trapezoid
from .criteria import LOOSEST_LOG_EVIDENCE, RatioCriterion, Tolerances
from .density import Posterior
from .gauss_newton import LinearisedMode
from .laplace_coordinates import fitted_grids
from .qmc_importance import PILOT_SIZE, MixtureProposal, Pilot, sample

type Estimates = Iterator[tuple[np.ndarray, np.ndarray]]  # values and their errors

CAUTION = 3.0  # rules fitted to a posterior converge less evenly than the prior's
GROWTH = 3  # of each grid's allowance, from one turn to the next
GAIN = 30  # the fall in error that a turn must bring, and the lead at which a grid is dropped
FINALISTS = 2


def integrate(
    posterior: Posterior,
    modes: list[LinearisedMode],
    pilot: Pilot,
    tolerances: Tolerances,
    effort: int,
) -> Outcome:
    """Try one method after another, each on about `effort` points, until one is precise enough."""
    dim = posterior.priors.dim

    def judged(value: np.ndarray, error: np.ndarray) -> Outcome:
        tolerance = tolerances(value, pilot.spread)
        met = (error <= tolerance).all()
        status = StopReason.CONVERGED if met else StopReason.TOO_IRREGULAR
        return Outcome(value, error, tolerance, status)

    def estimates() -> Estimates:
        grids = _race(fitted_grids(posterior, modes), pilot, tolerances, effort)
        if len(modes) == 1:
            yield from islice(grids, 1)
            if 2 < dim <= trapezoid.MAX_DIMENSION:
                yield from _on_lattices(posterior, modes[0], pilot.spread, unit, effort)
        if dim <= subdivision.MAX_DIMENSION:
            radius = 9 + max(np.abs(mode.x).max() for mode in modes)
            yield from subdivision.halvings(posterior, radius, 20 * effort)
        yield from grids
        proposal, count = MixtureProposal(posterior.priors, modes), 8 * PILOT_SIZE
        # Sampling gains at most a factor of the number of points, so it may have no chance.
        hopeful = (pilot.error * PILOT_SIZE * proposal.width / effort < best.error).any()
        while hopeful and count * proposal.width <= 2 * effort:
            yield sample(posterior, proposal, count)[:2]
            count *= 8

    best = judged(pilot.value, pilot.error)
    unit = np.maximum(best.tolerance, 1e-14 * pilot.spread) + TINY
    for value, error in estimates():
        # A grid can settle on part of the posterior. Sampling would have seen the rest.
        agrees = (np.abs(value - pilot.value) <= 3 * pilot.error + error + unit).all()
        outcome = judged(value, error)
        if agrees and (outcome.converged or (error / unit).max() < (best.error / unit).max()):
            best = outcome
        if best.converged:
            break
    return best


def _on_lattices(
    posterior: Posterior, mode: LinearisedMode, spread: np.ndarray, unit: np.ndarray, effort: int
) -> Estimates:
    # A Gaussian has the mass Q(dim / 2, depth) below that depth in log density. One more degree
    # of freedom and a factor of 10 leave room for tails that are heavier and farther out.
    lost = np.clip((unit / (spread + TINY)).min() / 3, 1e-14, 1e-3)
    depth = gammainccinv(posterior.priors.dim / 2 + 1, lost / 10)
    for coarse, fine in pairwise(trapezoid.refinements(posterior, mode, depth, 3 * effort)):
        # error[i] = spread[i] max_j |fine[j] - coarse[j]| / spread[j], since the change in any
        # one output can be small by luck.
        change = (np.abs(fine - coarse) / (spread + unit)).max()
        yield fine, (change + lost) * spread + 1e-15 * np.abs(fine)


def _race(
    builders: list[Callable[[], AdaptiveGrid]], pilot: Pilot, tolerances: Tolerances, effort: int
) -> Estimates:
    """Advance sparse grids in several frames by turns, dropping those that fall behind."""
    criterion = RatioCriterion(
        lambda values: (values[:, :1], values[:, 1:]),
        lambda value, spread: tolerances(value, spread) / CAUTION,
    )
    runs: dict[int, AdaptiveGrid] = {}
    alive, allowance = list(range(len(builders))), 2000 + 100 * min(pilot.draws.shape[1], 100)
    bar = 100 * pilot.error[0]  # a grid must soon beat sampling
    while alive and effort > 0:
        errors = {}
        for i in alive:
            if i not in runs:
                runs[i] = builders[i]()
            with np.errstate(over="ignore", invalid="ignore"):
                outcome = runs[i].advance(criterion, allowance)
            effort -= allowance
            if outcome.error[0] < LOOSEST_LOG_EVIDENCE:
                # A grid that gave up has not passed the checks that make its error trustworthy.
                yield outcome.value, outcome.error * CAUTION * (1 if outcome.converged else 3)
            if outcome.status is StopReason.OUT_OF_BUDGET and outcome.error[0] < bar:
                errors[i] = outcome.error[0]
        alive = sorted(errors, key=errors.__getitem__)[:FINALISTS]
        alive = [i for i in alive if errors[i] <= GAIN * errors[alive[0]]]
        allowance, bar = GROWTH * allowance, bar / GAIN
