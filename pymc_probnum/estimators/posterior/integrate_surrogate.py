"""Posterior integrals of a model that costs little to evaluate: an interpolant."""

from collections.abc import Callable, Iterator
from itertools import islice, pairwise

import numpy as np
from scipy.special import gammainccinv

from pymc_probnum.estimators.priors import Priors
from pymc_probnum.estimators.sparse_grid.criteria import Model, Pilot, RatioCriterion, Tolerances
from pymc_probnum.estimators.sparse_grid.refinement import (
    OUT_OF_BUDGET,
    TINY,
    AdaptiveGrid,
    Outcome,
)

from . import subdivision, trapezoid
from .gauss_newton import Mode, energies, find_modes
from .laplace_coordinates import arrangements
from .qmc_importance import MixtureProposal, prior_draws, sample

WIDTHS = (1.15, 4.0)
CAUTION = 3.0  # rules fitted to a posterior converge less evenly than the prior's
TOO_IRREGULAR = (
    "the posterior is too thin, curved or cut off by the priors' bounds to integrate this precisely"
)


def search(model: Model, priors: Priors) -> list[Mode]:
    """The modes reached from the prior's centre and from the best of many prior draws."""
    z = prior_draws(priors.dim, 1024)
    order = np.argsort(energies(model(priors.from_normal(z))[0], z))
    starts = np.vstack([np.zeros(priors.dim), z[order[: np.clip(256 // priors.dim, 1, 64)]]])
    return find_modes(lambda t: model(t)[0], priors, starts, lambda _: True)


def survey(model: Model, priors: Priors, modes: list[Mode]) -> Pilot:
    return sample(model, MixtureProposal(priors, modes, WIDTHS), 128)


def integrate(
    model: Model,
    priors: Priors,
    modes: list[Mode],
    pilot: Pilot,
    tolerances: Tolerances,
    effort: int,
) -> Outcome:
    """Try one method after another, each on about `effort` points, until one is precise enough."""

    def judged(value: np.ndarray, error: np.ndarray) -> Outcome:
        return Outcome(value, error, tolerances(value, pilot.spread), "")

    def estimates() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        race = _race(arrangements(model, priors, modes), pilot, tolerances, effort)
        yield from islice(race, int(len(modes) == 1))
        if 2 < priors.dim <= trapezoid.MAX_DIMENSION and len(modes) == 1:
            yield from _on_lattices(model, priors, modes[0], pilot.spread, unit, effort)
        if priors.dim <= subdivision.MAX_DIMENSION:
            reach = 9 + max(np.abs(mode.z).max() for mode in modes)
            yield from subdivision.halvings(model, priors, reach, 20 * effort)
        yield from race
        mixture, count = MixtureProposal(priors, modes, WIDTHS), 1024
        # Sampling gains at most a factor of the number of points, so it may have no chance.
        hopeful = (pilot.error * 128 * mixture.width / effort < best.error).any()
        while hopeful and count * mixture.width <= 2 * effort:
            yield sample(model, mixture, count)[:2]
            count *= 8

    best = judged(pilot.value, pilot.error)
    unit = np.maximum(best.tolerance, 1e-14 * pilot.spread) + TINY
    for value, error in estimates():
        # A grid can settle on part of the posterior. Sampling would have seen the rest.
        agrees = (np.abs(value - pilot.value) <= 3 * pilot.error + error + unit).all()
        if agrees and (
            judged(value, error).met or (error / unit).max() < (best.error / unit).max()
        ):
            best = judged(value, error)
        if best.met:
            return best
    return best._replace(problem=TOO_IRREGULAR)


def _on_lattices(
    model: Model, priors: Priors, mode: Mode, spread: np.ndarray, unit: np.ndarray, effort: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    # What a Gaussian would lose to the cut, with room for tails that are heavier and farther out.
    lost = np.clip((unit / (spread + TINY)).min() / 3, 1e-14, 1e-3)
    depth = gammainccinv(priors.dim / 2 + 1, lost / 10)
    for coarse, fine in pairwise(trapezoid.refinements(model, priors, mode, depth, 3 * effort)):
        # One output's change can be small by luck, so each answers for the largest.
        change = (np.abs(fine - coarse) / (spread + unit)).max()
        yield fine, (change + lost) * spread + 1e-15 * np.abs(fine)


def _race(
    builders: list[Callable[[], AdaptiveGrid]], pilot: Pilot, tolerances: Tolerances, effort: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Advance sparse grids in several frames by turns, dropping those that lag."""
    criterion = RatioCriterion(
        lambda values: (values[:, :1], values[:, 1:]),
        lambda value, spread: tolerances(value, spread) / CAUTION,
    )
    runs: dict[int, AdaptiveGrid] = {}
    alive, allowance = list(range(len(builders))), 2000 + 100 * min(pilot.draws.shape[1], 100)
    bar = 100 * pilot.error[0]  # a grid must soon beat sampling
    while alive and effort > 0:
        lag = {}
        for i in alive:
            if i not in runs:
                runs[i] = builders[i]()
            with np.errstate(over="ignore", invalid="ignore"):
                outcome = runs[i].advance(criterion, allowance)
            effort -= allowance
            if outcome.error[0] < 0.1:
                # A grid that gave up has not passed the checks that make its error trustworthy.
                yield outcome.value, outcome.error * CAUTION * (3 if outcome.problem else 1)
            if outcome.problem == OUT_OF_BUDGET and outcome.error[0] < bar:
                lag[i] = outcome.error[0]
        alive = sorted(lag, key=lag.__getitem__)[:2]
        alive = [i for i in alive if lag[i] <= 30 * lag[alive[0]]]
        allowance, bar = 3 * allowance, bar / 30
