"""Posterior means of many measurements from one set of points.

The points form a sequence of ever finer rules. Each measurement stops at the first rule that meets
its tolerance. That rule depends on the measurement and the tolerance alone, as the telescoping sum
of MLMC needs, and the way to a fine tolerance passes the coarse one for free.
"""

from functools import partial

import numpy as np

from pymc_probnum.estimators.evaluations import Budget
from pymc_probnum.estimators.measurements import Measurements
from pymc_probnum.estimators.posterior.criteria import with_evidence
from pymc_probnum.estimators.posterior.density import Posterior
from pymc_probnum.estimators.posterior.mode_search import (
    HINTS,
    MAX_MODES,
    FoundModes,
    quantity_range,
    search_beyond,
    search_exact,
    search_surrogate,
)
from pymc_probnum.estimators.posterior.strategy import posterior_mean
from pymc_probnum.estimators.sparse_grid.criteria import ArrayMap, InterpolationCriterion
from pymc_probnum.estimators.sparse_grid.refinement import Decay
from pymc_probnum.estimators.stopping import TINY, Tolerance

from .row_means import RowMeans
from .shared_grid import SharedGrid
from .shared_samples import SharedSamples

MAX_PATTERNS = 8  # of what a row observes, among those whose modes a sampler is built on
MAX_COMPONENTS = 360  # of all the samplers together
MAX_ALONE = 100
ANY_ERROR = 1e100  # for an unknown noise level, which an average does not report


class SharedRules:
    """The prior's grid for mild likelihoods, and importance samples for the others."""

    def __init__(self, budget: Budget, decay: Decay, count: int) -> None:
        self.budget, self.grid = budget, SharedGrid(budget, decay)
        self.samplers: list[SharedSamples] = []
        self.count, self._allowed_shift = count, np.zeros(0)  # of a mean, by the interpolant
        self._fitted: np.ndarray | float = np.inf
        self._solve: ArrayMap = budget

    def means(
        self, data: Measurements, rows: np.ndarray, tolerances: np.ndarray, error_budget: np.ndarray
    ) -> RowMeans:
        """Posterior means of these rows at each of `tolerances`, the finest last."""
        means = RowMeans(len(rows), tolerances, error_budget)
        which = self.grid.fill(data, rows, means)
        if len(which):
            self._interpolate(data, error_budget, len(which) / len(rows))
        means.met[:, which] = False
        for i in range(MAX_COMPONENTS):
            if not len(which) or (i == len(self.samplers) and not self._add(data, rows[which], i)):
                break
            which = np.array(self.samplers[i].fill(data, rows, which, means), int)
        missed = means.pending(np.arange(len(rows)))
        missed = missed[np.argsort(-(means.error[-1, missed] / error_budget).max(axis=1))]
        for place in missed if len(missed) <= MAX_ALONE else ():
            harmless = (means.missed_error(means.pending(missed)) <= error_budget).all()
            if harmless or self.budget.left < 1:
                break
            self._alone(data, rows, place, means)
        return means

    def _alone(self, data: Measurements, rows: np.ndarray, place: int, means: RowMeans) -> None:
        """The last resort: a posterior mean of its own."""
        likelihood = data.joint(rows[[place]])
        atol = np.r_[means.tolerances[-1], np.full(len(data.scales), ANY_ERROR)]
        tolerances, before = with_evidence(Tolerance(atol, 0.0)), self.budget.left
        outcome = posterior_mean(self.budget, likelihood, tolerances, self.grid.run.decay)[0]
        used = np.array([before - self.budget.left])
        own = slice(1, 1 + means.value.shape[2])
        value, error = outcome.value[None, None, own], outcome.error[None, None, own]
        means.offer(np.array([place]), value, error, used)

    def _interpolate(self, data: Measurements, error_budget: np.ndarray, share: float) -> None:
        """Let samplers use an interpolant, if an accurate one is cheap; else the forward map.

        The smaller the `share` of measurements that rely on it, the less its error matters.
        """
        # Its error in noise levels: a fifth of the standard error of the measurements' mean.
        fidelity = min(0.2 / np.sqrt(self.count) / share, 0.1)
        unit = np.r_[fidelity / data.sensitivity(), error_budget / share + TINY]
        if (unit >= self._fitted).all():
            return
        run, unpack, dim = self.grid.run, self.budget.solves.unpack, len(self.grid.run.grid.rules)
        criterion = InterpolationCriterion(lambda values: np.hstack(unpack(values)) / unit)
        outcome = run.advance(criterion, min(self.budget.left // 2, 500 + 100 * dim))
        self._solve = partial(run.grid.interpolate, run.grid.surpluses(run.values))
        self._fitted, self._allowed_shift, self.samplers = unit, error_budget / share / 2, []
        if not outcome.converged:
            self._solve, self._fitted = self.budget, -np.inf

    def _add(self, data: Measurements, rows: np.ndarray, attempt: int) -> bool:
        """Add a sampler around the modes of some of these rows, if any can be found."""
        if sum(each.proposal.components for each in self.samplers) > MAX_COMPONENTS:
            return False
        rows = rows[attempt % len(rows) :]
        # A row that observes something else can share one mode, and have others of its own.
        chosen = {*rows[: 1 + min(attempt, 3)], *data.representatives(rows, MAX_PATTERNS)}
        solve, searched = self._solve, []
        for row in sorted(chosen):
            exact = Posterior.exact(self.budget, data.joint(np.array([row])))
            found, interpolant_suits = self._search(exact)
            solve = solve if interpolant_suits else self.budget
            if found.modes:
                searched.append((exact, found))
        if searched:
            self.samplers.append(SharedSamples(self.budget, solve, searched))
        return bool(searched)

    def _search(self, exact: Posterior) -> tuple[FoundModes, bool]:
        """The modes, and whether the interpolant is right there, as in a tail it may not be."""
        if self._solve is self.budget or self.budget.left < 2 * MAX_MODES:
            return search_exact(exact, self.budget.left // 2), False
        interpolated = exact.through(lambda t: exact.split(self._solve(t)))

        def is_right(found: FoundModes) -> bool:
            t = exact.priors.from_normal(np.array([mode.x for mode in found.modes]))
            (r, quantity), (true_r, true_quantity) = interpolated.evaluate(t), exact.evaluate(t)
            misses = np.linalg.norm((r - true_r) * found.modes[0].weights, axis=1, keepdims=True)
            # A miss of one noise level moves a mean by about its range over the posterior.
            shifts = misses * quantity_range(interpolated, found.modes)
            shift = found.shares @ (shifts + np.abs(quantity - true_quantity))
            return bool((shift[: len(self._allowed_shift)] <= self._allowed_shift).all())

        found = search_surrogate(interpolated)
        if not is_right(found):
            return search_exact(exact, self.budget.left // 2, found.modes[:HINTS]), False
        if found.modes[0].may_be_outdone:
            found = search_beyond(exact, self.budget.left // 2, found)
            return found, is_right(found)
        return found, True
