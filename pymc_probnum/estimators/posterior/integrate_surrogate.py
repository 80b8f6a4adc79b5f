"""Integrals of a posterior that costs little to evaluate: that of an interpolant."""

from collections.abc import Iterator
from functools import partial
from itertools import chain, islice, pairwise

import numpy as np
from scipy.special import gammainccinv, logsumexp, softmax

from pymc_probnum.estimators.sparse_grid.refinement import AdaptiveGrid
from pymc_probnum.estimators.stopping import TINY, Approximation, StopReason

from . import subdivision, trapezoid
from .criteria import LOOSEST_LOG_EVIDENCE, RatioCriterion, Tolerances
from .density import NO_FIT, Posterior
from .fitted_grids import GridBuilders, along_axes, fitted_grids
from .gauss_newton import LinearisedMode
from .mode_search import FoundModes, quantity_range, unseen_error
from .qmc_importance import MixtureProposal, Pilot, sample
from .tempering import UNSEEN_BY_PARTICLES, temper

type Estimates = Iterator[tuple[np.ndarray, np.ndarray]]  # values and their errors

CAUTION = 3.0  # rules fitted to a posterior converge less evenly than the prior's
GROWTH = 3  # of each grid's allowance, from one turn to the next
GAIN = 30  # the fall in error that a turn must bring, and the lead at which a grid is dropped
SLOWEST_RATE = 0.9  # the most that is assumed for one change of a rule over the one before
SEPARATION = 12  # of two modes that are integrated one by one, in their standard deviations
LARGEST_SURPRISE = 5.0  # in the log evidence


class Integration:
    """Tries one method after another, each on about `effort` points, until one is precise."""

    def __init__(
        self,
        posterior: Posterior,
        found: FoundModes,
        pilot: Pilot,
        tolerances: Tolerances,
        effort: int,
    ) -> None:
        self.posterior, self.found, self.pilot = posterior, found, pilot
        self.tolerances, self.effort = tolerances, effort
        self.unit = np.maximum(tolerances(pilot.value, pilot.spread), 1e-14 * pilot.spread) + TINY
        self.unseen = unseen_error(posterior, found.modes, found.unseen)
        # Otherwise the pilot may have missed part of the posterior, and its error with it.
        self.trusts_pilot = pilot.is_efficient and (self.unseen <= pilot.error).all()
        error = pilot.error + (self.unseen if self.trusts_pilot else np.inf)
        self.best = self._judged(pilot.value, error)

    def run(self) -> Approximation:
        for value, error in () if self.best.converged else self._estimates():
            outcome = self._judged(value, error)
            better = (error / self.unit).max() < (self.best.error / self.unit).max()
            if (outcome.converged or better) and self._agrees(value, error):
                self.best = outcome
            if self.best.converged:
                break
        return self.best

    def _estimates(self) -> Estimates:
        mode, *others = self.found.modes
        # A fitted grid lays an informed axis out in full, so it sees all modes along a single one.
        informed = {j for each in self.found.modes for j in each.informed()}
        builders = along_axes(self.posterior, mode) if len(informed) <= 1 else []
        grids = self._race(
            builders if others else fitted_grids(self.posterior, mode), self.tolerances
        )
        quickest = self.by_mode() if others else chain(islice(grids, 1), self.lattices())
        if self.unseen[0] < LOOSEST_LOG_EVIDENCE:
            yield from ((value, error + self.unseen) for value, error in quickest)
        yield from self.cells()
        yield from ((value, error + self.unseen) for value, error in grids)
        yield from self.samples()

    def _judged(self, value: np.ndarray, error: np.ndarray) -> Approximation:
        tolerance = self.tolerances(value, self.pilot.spread)
        if (error <= tolerance).all():
            return Approximation(value, error, tolerance, StopReason.CONVERGED)
        if (self.unseen > tolerance).any():
            return Approximation(value, error, tolerance, StopReason.UNSEEN_MODES)
        return Approximation(value, error, tolerance, StopReason.TOO_IRREGULAR)

    def _agrees(self, value: np.ndarray, error: np.ndarray) -> bool:
        """A method can settle on part of the posterior, where the pilot has seen more."""
        change = value - self.pilot.value
        slack = 3 * self.pilot.error + error + self.unit
        # Sampling overestimates the evidence by a factor k with a chance below 1 / k. And much more
        # mass than it saw lies where the interpolant has not been checked.
        if abs(change[0]) > error[0] + LARGEST_SURPRISE:
            return False
        return bool((np.abs(change) <= slack).all() or (not self.trusts_pilot and change[0] > 0))

    def _race(self, builders: GridBuilders, tolerances: Tolerances) -> Estimates:
        """Advance sparse grids in several frames by turns, dropping those that fall behind."""
        criterion = RatioCriterion(
            lambda values: (values[:, :1], values[:, 1:]),
            lambda value, spread: tolerances(value, spread) / CAUTION,
        )
        runs: dict[int, AdaptiveGrid] = {}
        alive, effort = list(range(len(builders))), self.effort
        allowance = 2000 + 100 * min(self.posterior.priors.dim, 100)
        bar = 100 * min(self.pilot.error[0], LOOSEST_LOG_EVIDENCE)  # a grid must soon beat sampling
        while alive and effort > 0:
            errors = {}
            for i in alive:
                with np.errstate(over="ignore", invalid="ignore"):
                    if i not in runs:
                        runs[i] = builders[i]()
                        runs[i].probe()  # first, so that they check every turn's result
                    outcome = runs[i].advance(criterion, allowance)
                effort -= allowance
                if outcome.error[0] < LOOSEST_LOG_EVIDENCE:
                    yield outcome.value, outcome.error * CAUTION
                if outcome.status is StopReason.OUT_OF_BUDGET and outcome.error[0] < bar:
                    errors[i] = outcome.error[0]
            alive = sorted(errors, key=errors.__getitem__)
            alive = [i for i in alive if errors[i] <= GAIN * errors[alive[0]]]
            allowance, bar = GROWTH * allowance, bar / GAIN

    def by_mode(self) -> Estimates:
        """Integrate modes that lie far apart one by one, each on a sparse grid of its own."""
        modes, shares = self.found.modes, self.found.shares
        centres = np.array([mode.x for mode in modes])
        gaps = [np.partition(mode.distances(centres), 1)[1] for mode in modes]
        if min(gaps) < SEPARATION:
            return
        # An error in a mode's log mass moves a mean by as much times the mode's distance from it.
        distances = np.r_[1, quantity_range(self.posterior, modes)]
        tolerance = np.r_[(self.unit / (distances + TINY)).min(), self.unit[1:]] / 3
        values, errors = [], []
        for mode, gap, share in zip(modes, gaps, shares, strict=True):
            own = tolerance / (np.sqrt(share) * np.sqrt(shares).sum())
            own[0] = min(own[0], LOOSEST_LOG_EVIDENCE)
            builders = fitted_grids(_near(self.posterior, mode, gap / 2), mode)
            results = self._race(builders, partial(_fixed, own))
            result = next((each for each in results if (each[1] <= own).all()), None)
            if result is None:
                return
            values.append(result[0])
            errors.append(result[1])
        value, error = np.array(values), np.array(errors)
        weights = softmax(value[:, 0])
        mean = weights @ value[:, 1:]
        error[:, 1:] += error[:, :1] * np.abs(value[:, 1:] - mean)
        yield np.r_[logsumexp(value[:, 0]), mean], weights @ error

    def lattices(self) -> Estimates:
        dim, spread = self.posterior.priors.dim, self.pilot.spread
        if not 2 < dim <= trapezoid.MAX_DIMENSION:
            return
        # A Gaussian has the mass Q(dim / 2, depth) below that depth in log density. One more degree
        # of freedom and a factor of 10 leave room for tails that are heavier and farther out.
        lost = np.clip((self.unit / (spread + TINY)).min() / 3, 1e-14, 1e-3)
        depth = gammainccinv(dim / 2 + 1, lost / 10)
        values = trapezoid.refinements(self.posterior, self.found.modes[0], depth, 3 * self.effort)
        for value, error in self._with_errors(values):
            yield value, error + lost * spread

    def cells(self) -> Estimates:
        if self.posterior.priors.dim <= subdivision.MAX_DIMENSION:
            radius = 9 + max(np.abs(mode.x).max() for mode in self.found.modes)
            yield from self._with_errors(
                subdivision.halvings(self.posterior, radius, 20 * self.effort)
            )

    def _with_errors(self, values: Iterator[np.ndarray]) -> Estimates:
        """Judge ever finer rules by their changes, in spreads: c = max_j |change[j]| / spread[j].

        The maximum is taken since any one output can change little by luck. If c falls by a factor
        q at each step, the error is the sum of the changes to come, c q / (1 - q).
        """
        spread, last = self.pilot.spread, 0.0
        for coarse, fine in pairwise(values):
            change = (np.abs(fine - coarse) / (spread + self.unit)).max()
            rate = min(change / last, SLOWEST_RATE) if last else 0.5
            error = change * max(CAUTION * rate / (1 - rate), 1) * (spread + self.unit)
            yield fine, error + 1e-15 * np.abs(fine)
            last = change

    def samples(self) -> Estimates:
        """Ever longer runs of importance sampling, with tempering's help if the pilot needs it."""
        pilot, proposal = self.pilot, MixtureProposal(self.posterior.priors, self.found.modes)
        most = 2 * self.effort // max(proposal.components // 16, 1)
        # Sampling gains at most a factor of the number of points, so it may have no chance.
        size = proposal.pilot_count * proposal.width
        if (pilot.error * size / most > self.best.error).all() and pilot.error[0] < np.inf:
            return
        particles, unseen = None if self.trusts_pilot else temper(self.posterior), self.unseen
        if particles is not None and self._agrees(particles.value, particles.error):
            share = min(self.found.unseen, UNSEEN_BY_PARTICLES)
            unseen = unseen_error(self.posterior, self.found.modes, share)
            yield particles.value, particles.error + unseen
        count = 8 * proposal.pilot_count
        while count * proposal.width <= max(most, 8 * size):
            value, error = sample(self.posterior, proposal, count)[:2]
            if particles is not None:
                error = error + particles.overlooked(proposal, count * proposal.width, value)
            yield value, error + unseen
            count *= 8


def _fixed(tolerance: np.ndarray, value: np.ndarray, _: np.ndarray) -> np.ndarray:
    return np.broadcast_to(tolerance, value.shape)


def _near(posterior: Posterior, mode: LinearisedMode, radius: float) -> Posterior:
    """The part of the posterior within `radius` standard deviations of `mode`."""

    def evaluate(t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        residuals, quantity = posterior.evaluate(t)
        inside = mode.distances(posterior.priors.to_normal(t)) < radius
        return np.where(inside[:, None], residuals, NO_FIT), quantity

    return posterior.through(evaluate)
