"""Posterior means through sparse-grid interpolants of the forward map."""

from collections.abc import Sequence

import numpy as np

from pymc_probnum.estimators.sparse_grid.probes import PROBES
from pymc_probnum.estimators.stopping import TINY, Approximation, StopReason

from .criteria import Tolerances
from .density import Posterior
from .gauss_newton import LinearisedMode
from .integrate_surrogate import Integration
from .mode_search import FoundModes, search_surrogate, unseen_error
from .patch import LocalPatch, Patch
from .qmc_importance import MixtureProposal, Pilot, difference, pilot_run

SHARE = 0.7  # of the tolerance, for the interpolant; the rest is for integrating it
CLOSE = 4  # an error of this many tolerances should fall to 1 in one more turn
MAX_ITERATIONS = 8
ABSENT = 3.0  # an interpolant lacks a true mode if its log-density there is this much too low
NEGLIGIBLE_MASS = 1e-12
QMC_RATE = 0.7  # the error of n quasi-random points is taken to be n^-0.7
OPERATIONS = 2e9  # about what one method may spend on integrating an interpolant

GLOBAL = "interpolant of the forward map over the prior"
LOCAL = "interpolant of the forward map around the mode"


class PosteriorSurrogate:
    """The posterior under one patch over the whole prior, or under one around each mode.

    `status` says how the last refinement ended, and `error` bounds the interpolants' effect on the
    log evidence and the means. `true_modes` are the forward map's own, if those have been sought.
    """

    def __init__(
        self, exact: Posterior, patches: Sequence[Patch], true_modes: FoundModes | None = None
    ) -> None:
        self.exact, self.patches, self.true_modes = exact, patches, true_modes
        self.is_local = isinstance(patches[0], LocalPatch)
        self.method = LOCAL + "s" * (len(patches) > 1) if self.is_local else GLOBAL
        self.status, self.resolved, self.close = StopReason.OUT_OF_BUDGET, False, False
        self.error = np.full(1 + exact.quantities, np.inf)
        self._correction: np.ndarray | float = 0.0
        self._value: np.ndarray | None = None
        self._surveyed: tuple[tuple, FoundModes, Pilot] | None = None

    @property
    def converged(self) -> bool:
        return self.status is StopReason.CONVERGED

    @property
    def evaluations(self) -> int:
        return sum(patch.run.evaluations for patch in self.patches)

    def resolve(self, allowance: int) -> None:
        """Refine until the interpolant's error is below the noise, so that its modes are real."""
        limit, likelihood = self.evaluations + allowance, self.exact.likelihood
        residuals = self.exact.split(self.patches[0].run.values)[0]
        weights = likelihood.weights(residuals[likelihood.log(residuals).argmax()])
        for _ in range(MAX_ITERATIONS):
            for patch in self.patches:
                self.status = patch.resolve(weights, limit - self.evaluations)
                if not self.converged:
                    return
            self.status = StopReason.OUT_OF_BUDGET
            # An unknown noise level falls as the fit improves.
            used, weights = weights, self.survey()[0].modes[0].weights
            if (weights < 2 * used).all():
                self.resolved = True
                return

    def check_against(self, true_modes: FoundModes) -> None:
        """Give up a resolved interpolant over the prior if it lacks one of the map's own modes."""
        self.true_modes = true_modes
        if not self.resolved or not true_modes.modes:
            return
        z = np.array([mode.x for mode in true_modes.modes])
        shortfall = [mode.logp for mode in true_modes.modes] - self.posterior().logp(z)
        if true_modes.shares @ (shortfall > ABSENT) > NEGLIGIBLE_MASS:
            self.error, self.status = self.error + np.inf, StopReason.BEYOND_NODES

    def refine(self, tolerances: Tolerances, allowance: int) -> None:
        """Refine where the posterior is. That moves the posterior, so repeat until it stays."""
        limit = self.evaluations + allowance
        for iteration in range(MAX_ITERATIONS):
            pilot, tolerance = self.survey()[1], self._tolerance(tolerances)
            error, status, growth = np.zeros(len(tolerance)), StopReason.CONVERGED, 0
            parts = self._parts(pilot)
            for patch, part, influence in parts:
                if iteration and not patch.probed and limit - self.evaluations >= PROBES:
                    patch.probe(part)
                before, own = self.evaluations, tolerance / influence / len(self.patches)
                outcome = patch.refine(part, own, limit - before)
                if outcome.status is StopReason.BLOWN_UP:
                    self.status = outcome.status
                    return
                error += influence * outcome.error
                growth += self.evaluations - before
                status = status if outcome.converged else outcome.status
            self.error, self.status, self._correction = error, status, 0.0
            self.close = bool((error <= CLOSE * tolerance).all())
            if iteration and growth <= 0.1 * (self.evaluations - growth):
                break
        if self.converged and not all(patch.probed for patch, _, _ in parts):
            self.status = StopReason.OUT_OF_BUDGET
        if self.true_modes is not None and not self.is_local:
            self.check_against(self.true_modes)

    def correct(self, tolerances: Tolerances, allowance: int) -> None:
        """Measure the interpolant's error by sampling the true map, and take it out.

        With many parameters, or a map that is not smooth, this is far tighter than the bound.
        """
        (found, pilot), tolerance = self.survey(), self._tolerance(tolerances)
        modes = found.modes if self.is_local else self._true_modes() + found.modes
        proposal = MixtureProposal(self.exact.priors, modes)
        unit, count = np.maximum(tolerance, 1e-14 * pilot.spread) + TINY, 16
        while (allowance := allowance - count * proposal.width) >= 0:
            correction, error = difference(
                self.exact, self.posterior(), proposal, count, pilot.value[1:]
            )
            measured, bound = (error / unit).max(), (self.error / unit).max()
            self._correction = np.where(error < self.error, correction, self._correction)
            self.error = np.fmin(error, self.error)
            if (self.error <= tolerance).all():
                self.status = StopReason.CONVERGED
                return
            # Go on only if the points left can reach the tolerance, or else well below the bound.
            more_turns = self.status is StopReason.OUT_OF_BUDGET
            aim = max(bound / 3, 1.0) if more_turns and measured >= 10 else 1.0
            if measured < 1e100:
                factor = 2 ** np.ceil(np.log2(measured / aim) / QMC_RATE)
            else:
                factor = np.inf if more_turns or count > 16 else 16
            affordable = 2 ** np.floor(np.log2(max(allowance // proposal.width, 1)))
            if not count * factor <= affordable:
                return
            count *= int(max(factor, 2))

    def integrate(self, tolerances: Tolerances) -> Approximation:
        (found, pilot), posterior = self.survey(), self.posterior()

        def share(value: np.ndarray, _: np.ndarray) -> np.ndarray:
            # The interpolant's error estimate is cautious, so stay far below it if it missed.
            wanted = (1 - SHARE) * tolerances(value, pilot.spread)
            return np.maximum(wanted, np.minimum(1e-4 * self.error, 1e-3 * pilot.spread))

        first = self.patches[0]
        per_point = first.size * (1 + first.run.values.shape[1] / 10) + 20 * posterior.priors.dim
        effort = int(np.clip(OPERATIONS / per_point, 50_000, 400_000))
        inner = Integration(posterior, found, pilot, share, effort).run()
        error, tolerance = self.error + inner.error, tolerances(inner.value, pilot.spread)
        status = StopReason.MEAN_NEAR_ZERO if inner.converged else inner.status
        covers_prior = self.resolved and not self.is_local
        if self.true_modes and (not covers_prior or found.modes[0].may_be_outdone):
            # Nothing but the search vouches for the places that the nodes passed over.
            unseen = unseen_error(posterior, found.modes, self.true_modes.unseen)
            error = error + unseen
            status = StopReason.UNSEEN_MODES if (unseen > tolerance).any() else status
        if not self.converged or (error <= tolerance).all():
            status = self.status
        self._value = inner.value + self._correction
        return Approximation(self._value, error, tolerance, status)

    def survey(self) -> tuple[FoundModes, Pilot]:
        """The modes and a pilot run of the posterior as it is now interpolated."""
        state = (self.true_modes is None, *(patch.size for patch in self.patches))
        if self._surveyed is None or self._surveyed[0] != state:
            posterior = self.posterior()
            hints = self._true_modes()
            found = FoundModes(hints, 0.0) if self.is_local else search_surrogate(posterior, hints)
            self._surveyed = state, found, pilot_run(posterior, found.modes)
        return self._surveyed[1:]

    def posterior(self) -> Posterior:
        interpolants = [patch.interpolant() for patch in self.patches]
        if len(interpolants) == 1:
            return self.exact.through(interpolants[0])

        def evaluate(t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            nearest = self._nearest(t)
            parts = [interpolants[i](t[nearest == i]) for i in np.unique(nearest)]
            place = np.argsort(np.argsort(nearest, kind="stable"))
            residuals, quantity = (np.vstack(pieces)[place] for pieces in zip(*parts, strict=True))
            return residuals, quantity

        return self.exact.through(evaluate)

    def _true_modes(self) -> list[LinearisedMode]:
        return [] if self.true_modes is None else self.true_modes.modes

    def _nearest(self, t: np.ndarray) -> np.ndarray:
        """The patch that serves each point."""
        if len(self.patches) == 1:
            return np.zeros(len(t), int)
        z = self.exact.priors.to_normal(t)
        return np.argmin([mode.distances(z) for mode in self._true_modes()], axis=0)

    def _parts(self, pilot: Pilot) -> list[tuple[Patch, Pilot, float]]:
        """Each patch with its own draws, and the factor by which its errors reach the result.

        For a share p of the mass, that is sqrt(p): a light mode can lie spread / sqrt(p) away.
        """
        nearest, parts = self._nearest(pilot.draws), []
        for i in np.unique(nearest):
            draws, weights = pilot.draws[nearest == i], pilot.weights[nearest == i]
            part = pilot._replace(draws=draws, weights=weights / weights.sum())
            parts.append((self.patches[i], part, np.sqrt(weights.sum())))
        return parts

    def _tolerance(self, tolerances: Tolerances) -> np.ndarray:
        pilot = self.survey()[1]
        return SHARE * tolerances(pilot.value if self._value is None else self._value, pilot.spread)
