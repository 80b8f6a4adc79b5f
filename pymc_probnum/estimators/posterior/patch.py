"""One sparse-grid interpolant of the forward map: over the prior, or around one mode."""

import numpy as np

from pymc_probnum.estimators.evaluations import Budget, NotFiniteError
from pymc_probnum.estimators.leja import normal_rule
from pymc_probnum.estimators.sparse_grid.criteria import Criterion, InterpolationCriterion
from pymc_probnum.estimators.sparse_grid.probes import PROBES, short_axes
from pymc_probnum.estimators.sparse_grid.refinement import AdaptiveGrid
from pymc_probnum.estimators.stopping import Approximation, StopReason

from .criteria import PosteriorErrorCriterion
from .density import PairMap, Posterior, without_failures
from .gauss_newton import STEP, LinearisedMode
from .laplace_coordinates import LaplaceFrame
from .qmc_importance import Pilot

WIDTH = 1.3  # of a local frame's unit, in the Laplace approximation's standard deviations
RADIUS = 14.0  # of the region in which a local interpolant is used, in its frame's units
RIM = 0.7 * RADIUS  # the mass beyond this stands for what the region leaves out
SKEW = 3.0  # a parameter is pressed against a bound if it moves this much farther away from it
OUTER_AXES = 32  # the most along which the posterior's ends are probed
END_MASS = 1e-9  # of the posterior, beyond its outer probes
EXPLOSION = 1e6  # the growth of the largest residual in one round


class Patch:
    """The residuals and the quantity on `run`, over the prior.

    If the map fails at a node, `failure` is the error, and the interpolant stays as it was before.
    """

    def __init__(self, run: AdaptiveGrid, split: PairMap) -> None:
        self.run, self.split = run, split
        self.size = len(run.values)  # the points whose values are sound
        self.failure: NotFiniteError | None = None
        self.probed = False  # at draws from the posterior

    def resolve(self, weights: np.ndarray, allowance: int) -> StopReason:
        """Refine until the residuals, times `weights`, err by less than 1."""
        criterion = InterpolationCriterion(lambda values: self.split(values)[0] * weights)
        status = self._advance(criterion, allowance).status
        if status is StopReason.CONVERGED:
            self.run.probe_outer(self.run.outer[:0])  # the posterior's take the prior's place
        return status

    def probe(self, pilot: Pilot) -> None:
        """Check the interpolant at draws from the posterior, and at its ends along each axis."""
        draws, ends = self._to_grid(pilot.draws), set()
        for j in short_axes(self.run.grid.rules)[:OUTER_AXES]:
            order = np.argsort(draws[:, j])
            mass = np.cumsum(pilot.weights[order])[:-1]
            ends |= set(order[np.searchsorted(mass, [END_MASS, 1 - END_MASS])].tolist())
        self.run.probe(np.random.default_rng(0).choice(draws, PROBES, p=pilot.weights))
        self.run.probe_outer(draws[sorted(ends)])
        self.probed = True

    def refine(self, pilot: Pilot, tolerance: np.ndarray, allowance: int) -> Approximation:
        """Refine until the means over the pilot's draws are the true map's."""
        draws = self._to_grid(pilot.draws)
        with np.errstate(over="ignore", invalid="ignore"):
            criterion = PosteriorErrorCriterion(self.run, self.split, pilot, draws, tolerance)
        return self._advance(criterion, allowance)

    def interpolant(self) -> PairMap:
        """Maps the priors' reference coordinates to the residuals and the quantity."""
        residuals, quantity = self.split(self.run.values[: self.size])
        surpluses = self.run.grid.surpluses(np.hstack([residuals, quantity]))

        @np.errstate(all="ignore")
        def evaluate(t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            values = self._interpolate(surpluses, t)
            return without_failures(*np.hsplit(values, [residuals.shape[1]]))

        return evaluate

    def _interpolate(self, surpluses: np.ndarray, t: np.ndarray) -> np.ndarray:
        return self.run.grid.interpolate(surpluses, t)

    def _to_grid(self, t: np.ndarray) -> np.ndarray:
        return t

    def _advance(self, criterion: Criterion, allowance: int) -> Approximation:
        blown_up = Approximation(
            np.array(np.nan), np.array(np.inf), np.array(0.0), StopReason.BLOWN_UP
        )
        try:
            with np.errstate(over="ignore", invalid="ignore"):
                outcome = self.run.advance(criterion, allowance, self._exploded)
        except NotFiniteError as error:
            self.failure, self.size = error, len(self.run.values)
            return blown_up
        if not outcome.converged and self._exploded():
            self.size = self.run.grid.sizes[-2]
            return blown_up
        self.size = self.run.grid.size
        return outcome

    def _exploded(self) -> bool:
        """A solver can go unstable many standard deviations out, and still return numbers."""
        grid = self.run.grid
        if len(grid.sizes) < 5 or normal_rule() not in grid.rules:
            return False
        sizes = np.abs(self.split(self.run.values)[0])
        return bool(sizes.max() > EXPLOSION * (1 + sizes[: grid.sizes[-2]].max()))


class LocalPatch(Patch):
    """The same around one mode, in its Laplace frame. Far from it there is no likelihood.

    Where data press a parameter x against a bound, x(z) is far from any polynomial, while x moves
    so little that the map is nearly linear in it. That linear part is not left to the grid.
    """

    def __init__(self, budget: Budget, exact: Posterior, mode: LinearisedMode) -> None:
        self.mode, self.priors = mode, exact.priors
        self.frame = LaplaceFrame(self.priors, mode, mode.informed(), WIDTH)
        self.pressed = self._pressed()
        steps = STEP * np.eye(self.priors.dim)[self.pressed]
        t = self.priors.from_normal(np.vstack([mode.x, mode.x + steps]))
        x, values = self.priors.parameters(t)[:, self.pressed], budget(t)
        self._origin, lengths = x[0], np.diag(x[1:] - x[0])[:, None]
        slopes, pairs = (values[1:] - values[0]) / lengths, np.hstack(exact.split(values))
        self._slopes = (pairs[1:] - pairs[0]) / lengths

        def remainder(u: np.ndarray) -> np.ndarray:
            t = self.frame.to_prior(u)[0]
            return budget(t) - self._offsets(t) @ slopes

        super().__init__(AdaptiveGrid(remainder, self.frame.rules), exact.split)

    def refine(self, pilot: Pilot, tolerance: np.ndarray, allowance: int) -> Approximation:
        outcome = super().refine(pilot, tolerance, allowance)
        # The mass near the region's rim stands for the mass beyond it.
        rim = np.abs(self._to_grid(pilot.draws)[:, self.frame.informed]).max(axis=1) > RIM
        outcome = outcome._replace(
            error=outcome.error + pilot.weights[rim].sum() * RADIUS * pilot.spread
        )
        if outcome.converged and (outcome.error > 1.2 * tolerance).any():
            return outcome._replace(status=StopReason.TOO_WIDE)
        return outcome

    def _pressed(self) -> np.ndarray:
        """The informed parameters that move several times farther up than down, or the reverse."""
        sd = self.mode.standard_deviations()
        z = self.mode.x + np.outer([-2, 0, 2], sd)
        down, up = np.diff(self.priors.parameters(self.priors.from_normal(z)), axis=0)
        is_skewed = np.where(self.mode.x < 0, up > SKEW * down, down > SKEW * up)
        is_pressed = is_skewed & (np.abs(self.mode.x) > 1) & (np.minimum(down, up) > 0)
        return np.intersect1d(np.flatnonzero(is_pressed), self.frame.informed)

    def _offsets(self, t: np.ndarray) -> np.ndarray:
        if not len(self.pressed):
            return t[:, :0]
        return self.priors.parameters(t)[:, self.pressed] - self._origin

    def _interpolate(self, surpluses: np.ndarray, t: np.ndarray) -> np.ndarray:
        u, values = self._to_grid(t), np.full((len(t), surpluses.shape[1]), np.nan)
        inside = (np.abs(u[:, self.frame.informed]) < RADIUS).all(axis=1)
        linear = self._offsets(t[inside]) @ self._slopes
        values[inside] = self.run.grid.interpolate(surpluses, u[inside]) + linear
        return values

    def _to_grid(self, t: np.ndarray) -> np.ndarray:
        return self.frame.from_prior(t)
