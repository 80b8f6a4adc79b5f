"""Posterior means through a sparse-grid interpolant of the forward map."""

import numpy as np

from pymc_probnum.estimators.evaluations import NotFiniteError
from pymc_probnum.estimators.leja import normal_rule
from pymc_probnum.estimators.sparse_grid.criteria import Criterion, InterpolationCriterion
from pymc_probnum.estimators.sparse_grid.refinement import PROBES, AdaptiveGrid
from pymc_probnum.estimators.stopping import TINY, Outcome, StopReason

from .criteria import PosteriorErrorCriterion, Tolerances
from .density import Posterior
from .gauss_newton import LinearisedMode
from .integrate_surrogate import integrate
from .laplace_coordinates import LaplaceFrame
from .mode_search import search_surrogate
from .qmc_importance import PILOT_SIZE, MixtureProposal, Pilot, difference, sample

RADIUS = 14.0  # of the region in which a local interpolant is used, in its frame's units
RIM = 0.7 * RADIUS
SHARE = 0.7  # of the tolerance, for the interpolant; the rest is for integrating it
CLOSE = 4  # an error of this many tolerances should fall to 1 in one more turn
MAX_ITERATIONS = 8
QMC_RATE = 0.7  # the error of n quasi-random points is taken to be n^-0.7
EXPLOSION = 1e6  # the growth of the largest residual in one round
OPERATIONS = 2e9  # about what one method may spend on integrating an interpolant

GLOBAL = "interpolant of the forward map over the prior"
LOCAL = "interpolant of the forward map around the mode"


class PosteriorSurrogate:
    """The forward map interpolated over the prior, or only around a mode if `frame` is given.

    `status` says how the last refinement ended. If the map failed at a node, `failure` is the
    error, and the interpolant stays as it was before.
    """

    def __init__(self, run: AdaptiveGrid, exact: Posterior, frame: LaplaceFrame | None) -> None:
        self.run, self.exact, self.frame = run, exact, frame
        self.method = GLOBAL if frame is None else LOCAL
        self.status, self.resolved, self.close = StopReason.OUT_OF_BUDGET, False, False
        self.failure: NotFiniteError | None = None
        self.error = np.full(1 + exact.split(run.values)[1].shape[1], np.inf)
        self.modes: list[LinearisedMode] = []
        self._size, self._probed = len(run.values), False
        self._correction: np.ndarray | float = 0.0
        self._value: np.ndarray | None = None

    @property
    def converged(self) -> bool:
        return self.status is StopReason.CONVERGED

    @property
    def blown_up(self) -> bool:
        return self.status is StopReason.BLOWN_UP

    def resolve(self, allowance: int) -> None:
        """Refine until the interpolant's error is below the noise, so that its modes are real."""
        criterion = InterpolationCriterion(lambda values: self.exact.split(values)[0])
        outcome = self._advance(criterion, allowance)
        if outcome is not None:
            self.resolved = outcome.converged
            self.status = StopReason.OUT_OF_BUDGET if outcome.converged else outcome.status

    def refine(self, tolerances: Tolerances, allowance: int) -> None:
        """Refine where the posterior is. That moves the posterior, so repeat until it stays."""
        run = self.run
        for iteration in range(MAX_ITERATIONS):
            pilot = self._survey()
            draws = self._to_grid(pilot.draws)
            if iteration and not self._probed and allowance >= PROBES:
                run.probe(np.random.default_rng(0).choice(draws, PROBES, p=pilot.weights))
                allowance, self._probed = allowance - PROBES, True
            tolerance, before = self._tolerance(tolerances), run.evaluations
            criterion = PosteriorErrorCriterion(run, self.exact.split, pilot, draws, tolerance)
            outcome = self._advance(criterion, allowance)
            if outcome is None:
                return
            self.error, self.status, self._correction = outcome.error, outcome.status, 0.0
            self.close = bool((outcome.error <= CLOSE * tolerance).all())
            allowance -= run.evaluations - before
            if iteration and run.evaluations <= 1.1 * before:
                break
        if self.frame is not None:
            # The mass near the region's rim stands for the mass beyond it.
            rim = np.abs(draws[:, self.frame.informed]).max(axis=1) > RIM
            self.error = self.error + pilot.weights[rim].sum() * RADIUS * pilot.spread
            if self.converged and (self.error > 1.2 * tolerance).any():
                self.status = StopReason.TOO_WIDE

    def correct(self, tolerances: Tolerances, allowance: int) -> None:
        """Measure the interpolant's error by sampling the true map, and take it out.

        With many parameters, or a map that is not smooth, this is far tighter than the bound.
        """
        pilot, tolerance = self._pilot, self._tolerance(tolerances)
        proposal = MixtureProposal(self.exact.priors, self.modes)
        unit, count = np.maximum(tolerance, 1e-14 * pilot.spread) + TINY, 16
        while (allowance := allowance - count * proposal.width) >= 0:
            correction, error = difference(
                self.exact, self._posterior(), proposal, count, pilot.value[1:]
            )
            measured, bound = (error / unit).max(), (self.error / unit).max()
            if measured < bound:
                self.error, self._correction = error, correction
            if (error <= tolerance).all():
                self.status = StopReason.CONVERGED
                return
            # Go on only if the points left can reach the tolerance, or else well below the bound.
            more_turns = self.status is StopReason.OUT_OF_BUDGET
            aim = max(bound / 3, 1.0) if more_turns and measured >= 10 else 1.0
            factor = 2 ** np.ceil(np.log2(measured / aim) / QMC_RATE)
            affordable = 2 ** np.floor(np.log2(max(allowance // proposal.width, 1)))
            if not count * factor <= affordable:
                return
            count *= int(max(factor, 2))

    def integrate(self, tolerances: Tolerances) -> Outcome:
        pilot = self._pilot if self.modes else self._survey()

        def share(value: np.ndarray, _: np.ndarray) -> np.ndarray:
            # The interpolant's error estimate is cautious, so stay far below it if it missed.
            wanted = (1 - SHARE) * tolerances(value, pilot.spread)
            return np.maximum(wanted, np.minimum(1e-4 * self.error, 1e-3 * pilot.spread))

        per_point = self._size * (1 + self.run.values.shape[1] / 10) + 20 * self.exact.priors.dim
        effort = int(np.clip(OPERATIONS / per_point, 50_000, 400_000))
        inner = integrate(self._posterior(), self.modes, pilot, share, effort)
        error, tolerance = self.error + inner.error, tolerances(inner.value, pilot.spread)
        status = self.status
        if self.converged and not (error <= tolerance).all():
            status = StopReason.MEAN_NEAR_ZERO if inner.converged else inner.status
        self._value = inner.value + self._correction
        return Outcome(self._value, error, tolerance, status)

    def _tolerance(self, tolerances: Tolerances) -> np.ndarray:
        value = self._pilot.value if self._value is None else self._value
        return SHARE * tolerances(value, self._pilot.spread)

    def _advance(self, criterion: Criterion, allowance: int) -> Outcome | None:
        grid = self.run.grid
        try:
            outcome = self.run.advance(criterion, allowance, self._exploded)
        except NotFiniteError as error:
            self.failure, self.status, self._size = error, StopReason.BLOWN_UP, len(self.run.values)
            return None
        if not outcome.converged and self._exploded():
            self.status, self._size = StopReason.BLOWN_UP, grid.sizes[-2]
            return None
        self._size = grid.size
        return outcome

    def _exploded(self) -> bool:
        """A solver can go unstable many standard deviations out, and still return numbers."""
        grid = self.run.grid
        if len(grid.sizes) < 5 or normal_rule() not in grid.rules:
            return False
        sizes = np.abs(self.exact.split(self.run.values)[0])
        return bool(sizes.max() > EXPLOSION * (1 + sizes[: grid.sizes[-2]].max()))

    def _survey(self) -> Pilot:
        posterior = self._posterior()
        self.modes = search_surrogate(posterior) if self.frame is None else [self.frame.mode]
        self._pilot = sample(posterior, MixtureProposal(posterior.priors, self.modes), PILOT_SIZE)
        return self._pilot

    def _to_grid(self, t: np.ndarray) -> np.ndarray:
        return t if self.frame is None else self.frame.from_prior(t)

    def _posterior(self) -> Posterior:
        """With the interpolant in place of the forward map."""
        grid = self.run.grid
        residuals, quantity = self.exact.split(self.run.values[: self._size])
        count, surpluses = residuals.shape[1], grid.surpluses(np.hstack([residuals, quantity]))

        def evaluate(t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            u = self._to_grid(t)
            if self.frame is None:
                values = grid.interpolate(surpluses, u)
            else:
                inside = (np.abs(u[:, self.frame.informed]) < RADIUS).all(axis=1)
                values = np.zeros((len(t), surpluses.shape[1]))
                values[inside] = grid.interpolate(surpluses, u[inside])
                values[~inside, :count] = np.inf
            return values[:, :count], values[:, count:]

        return self.exact.through(evaluate)
