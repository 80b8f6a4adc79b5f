"""Posterior means through a sparse-grid interpolant of the forward map."""

import numpy as np

from pymc_probnum.estimators.evaluations import NotFiniteError
from pymc_probnum.estimators.leja import normal_rule
from pymc_probnum.estimators.priors import Priors
from pymc_probnum.estimators.sparse_grid.criteria import (
    InterpolationCriterion,
    Model,
    Pilot,
    PosteriorErrorCriterion,
    Tolerances,
)
from pymc_probnum.estimators.sparse_grid.refinement import (
    OUT_OF_BUDGET,
    PROBES,
    TINY,
    AdaptiveGrid,
    Criterion,
    Outcome,
)

from . import integrate_surrogate
from .gauss_newton import Mode
from .laplace_coordinates import LaplaceFrame
from .qmc_importance import MixtureProposal, difference

RADIUS = 14.0  # of the region in which a local interpolant is used, in its frame's units
SHARE = 0.7  # of the tolerance, for the interpolant; the rest is for integrating it

GLOBAL = "interpolant of the forward map over the prior"
LOCAL = "interpolant of the forward map around the mode"
BLOWN_UP = "the forward map blows up at nodes far out in the tails"
FAR_REACHING = "the posterior reaches too far from its mode for an interpolant to cover it"
NEAR_ZERO = "a mean is too close to zero for rtol; give atol"


class PosteriorSurrogate:
    """The forward map interpolated over the prior, or only around a mode if `frame` is given.

    `problem` says why the last refinement stopped short. If the map failed at a node, `failure`
    is the error, and the interpolant stays as it was before.
    """

    def __init__(
        self, run: AdaptiveGrid, priors: Priors, split: Model, frame: LaplaceFrame | None
    ) -> None:
        self.run, self.priors, self.split, self.frame = run, priors, split, frame
        self.method = GLOBAL if frame is None else LOCAL
        self.problem, self.resolved = OUT_OF_BUDGET, False
        self.close = False  # to the tolerance, so that one more turn should reach it
        self.failure: NotFiniteError | None = None
        self.error = np.full(1 + split(run.values)[1].shape[1], np.inf)
        self.modes: list[Mode] = []
        self._size, self._probed = len(run.values), False
        self._shift: np.ndarray | float = 0.0
        self._value: np.ndarray | None = None

    @property
    def broken(self) -> bool:
        return self.problem == BLOWN_UP

    def resolve(self, allowance: int) -> None:
        """Refine until the interpolant's error is below the noise, so that its modes are real."""
        outcome = self._advance(
            InterpolationCriterion(lambda values: self.split(values)[0]), allowance
        )
        if outcome is not None:
            self.resolved, self.problem = not outcome.problem, outcome.problem or OUT_OF_BUDGET

    def refine(self, tolerances: Tolerances, allowance: int) -> None:
        """Refine where the posterior is. That moves the posterior, so repeat until it stays."""
        run = self.run
        for iteration in range(8):
            pilot = self._survey()
            draws = self._own(pilot.draws)
            if iteration and not self._probed and allowance >= PROBES:
                run.probe(np.random.default_rng(0).choice(draws, PROBES, p=pilot.weights))
                allowance, self._probed = allowance - PROBES, True
            value = pilot.value if self._value is None else self._value
            tolerance = SHARE * tolerances(value, pilot.spread)
            before = run.evaluations
            outcome = self._advance(
                PosteriorErrorCriterion(run, self.split, pilot, draws, tolerance), allowance
            )
            if outcome is None:
                return
            self.error, self.problem, self._shift = outcome.error, outcome.problem, 0.0
            self.close = bool((outcome.error <= 4 * tolerance).all())
            allowance -= run.evaluations - before
            if iteration and run.evaluations <= 1.1 * before:
                break
        if self.frame is not None:
            # The mass near the region's rim stands for the mass beyond it.
            rim = np.abs(draws[:, self.frame.informed]).max(axis=1) > 0.7 * RADIUS
            self.error = self.error + pilot.weights[rim].sum() * RADIUS * pilot.spread
            if not self.problem and (self.error > 1.2 * tolerance).any():
                self.problem = FAR_REACHING

    def correct(self, exact: Model, tolerances: Tolerances, allowance: int) -> None:
        """Measure the interpolant's error by sampling the true map, and take it out.

        With many parameters, or a map that is not smooth, this is far tighter than the bound.
        """
        pilot = self._pilot
        mixture = MixtureProposal(self.priors, self.modes, integrate_surrogate.WIDTHS)
        tolerance = SHARE * tolerances(
            pilot.value if self._value is None else self._value, pilot.spread
        )
        unit, count = np.maximum(tolerance, 1e-14 * pilot.spread) + TINY, 16
        while (allowance := allowance - count * mixture.width) >= 0:
            shift, error = difference(exact, self._model(), mixture, count, pilot.value[1:])
            lag, bound = (error / unit).max(), (self.error / unit).max()
            if lag < bound:
                self.error, self._shift = error, shift
            if (error <= tolerance).all():
                self.problem = ""
                return
            # Go on only if the points left, at a rate of n^-0.7, could achieve something.
            most = 1 << max(allowance // mixture.width, 1).bit_length() - 1
            aim = 1.0 if self.problem != OUT_OF_BUDGET or lag < 10 else bound / 3
            needed = 2 ** np.ceil(np.log2(lag / max(aim, 1.0)) / 0.7)
            if not count * needed <= most:
                return
            count *= int(max(needed, 2))

    def finish(self, tolerances: Tolerances) -> Outcome:
        """Integrate the interpolant."""
        pilot = self._pilot if self.modes else self._survey()

        def share(value: np.ndarray, _: np.ndarray) -> np.ndarray:
            # The interpolant's error estimate is cautious, so stay far below it if it missed.
            wanted = (1 - SHARE) * tolerances(value, pilot.spread)
            return np.maximum(wanted, np.minimum(1e-4 * self.error, 1e-3 * pilot.spread))

        cost = self._size * (1 + self.run.values.shape[1] / 10) + 20 * self.priors.dim
        effort = int(np.clip(2e9 / cost, 50_000, 400_000))
        inner = integrate_surrogate.integrate(
            self._model(), self.priors, self.modes, pilot, share, effort
        )
        error, tolerance = self.error + inner.error, tolerances(inner.value, pilot.spread)
        missed = "" if (error <= tolerance).all() else inner.problem or NEAR_ZERO
        self._value = inner.value + self._shift
        return Outcome(self._value, error, tolerance, self.problem or missed)

    def _advance(self, criterion: Criterion, allowance: int) -> Outcome | None:
        grid = self.run.grid
        try:
            outcome = self.run.advance(criterion, allowance, self._blew_up)
        except NotFiniteError as error:
            self.failure, self.problem, self._size = error, BLOWN_UP, len(self.run.values)
            return None
        if outcome.problem and self._blew_up():
            self.problem, self._size = BLOWN_UP, grid.sizes[-2]
            return None
        self._size = grid.size
        return outcome

    def _blew_up(self) -> bool:
        """A solver can go unstable many standard deviations out, and still return numbers."""
        grid = self.run.grid
        if len(grid.sizes) < 5 or normal_rule() not in grid.rules:
            return False
        sizes = np.abs(self.split(self.run.values)[0])
        return bool(sizes.max() > 1e6 * (1 + sizes[: grid.sizes[-2]].max()))

    def _survey(self) -> Pilot:
        model = self._model()
        self.modes = (
            integrate_surrogate.search(model, self.priors)
            if self.frame is None
            else [self.frame.mode]
        )
        self._pilot = integrate_surrogate.survey(model, self.priors, self.modes)
        return self._pilot

    def _own(self, t: np.ndarray) -> np.ndarray:
        return t if self.frame is None else self.frame.from_prior(t)

    def _model(self) -> Model:
        grid = self.run.grid
        residuals, quantity = self.split(self.run.values[: self._size])
        count, surpluses = residuals.shape[1], grid.surpluses(np.hstack([residuals, quantity]))

        def model(t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            u = self._own(t)
            if self.frame is None:
                values = grid.interpolate(surpluses, u)
            else:
                inside = (np.abs(u[:, self.frame.informed]) < RADIUS).all(axis=1)
                values = np.zeros((len(t), surpluses.shape[1]))
                values[inside] = grid.interpolate(surpluses, u[inside])
                values[~inside, :count] = np.inf
            return values[:, :count], values[:, count:]

        return model
