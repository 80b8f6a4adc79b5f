"""Posterior means of many measurements from one set of points.

The points form a sequence of ever finer rules. Each measurement stops at the first rule that meets
its tolerance. That rule depends on the measurement and the tolerance alone, as the telescoping sum
of MLMC needs, and the way to a fine tolerance passes the coarse one for free.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from pymc_probnum.estimators.evaluations import Budget
from pymc_probnum.estimators.measurements import CHUNK, Measurements
from pymc_probnum.estimators.posterior.criteria import LEAST_EVIDENCE, RatioCriterion, with_evidence
from pymc_probnum.estimators.posterior.density import Posterior
from pymc_probnum.estimators.posterior.gauss_newton import LinearisedMode
from pymc_probnum.estimators.posterior.mode_search import search_exact, search_surrogate
from pymc_probnum.estimators.posterior.qmc_importance import MixtureProposal, WeightedSums
from pymc_probnum.estimators.posterior.strategy import posterior_mean
from pymc_probnum.estimators.sparse_grid.criteria import (
    ArrayMap,
    InterpolationCriterion,
    block_scores,
)
from pymc_probnum.estimators.sparse_grid.refinement import SAFETY, AdaptiveGrid, Decay
from pymc_probnum.estimators.stopping import TINY, Tolerance

MAX_CV = 8.0  # the largest coefficient of variation of a likelihood on the prior's grid
EVIDENCE_ERROR = 0.5  # relative
REFINEMENT_TARGETS = 8  # the measurements that a grid is refined for at once
WIDTHS = (1.7, 5.0)  # of the proposals, which must cover other measurements' posteriors too
MIN_SHARED_EFFECTIVE = 60  # with fewer effective draws at the fourth rule, a row lies elsewhere
MAX_MIXTURES = 40
MAX_ALONE = 100
MAX_DRAWS = 2**19


class RowMeans:
    """For each tolerance and measurement, the first estimate that met it, or else the latest.

    A few outliers would need more solves than all the rest. They may miss their tolerance, as
    long as their errors move the average of all by less than `error_budget`.
    """

    def __init__(self, count: int, tolerances: np.ndarray, error_budget: np.ndarray) -> None:
        self.tolerances, self.error_budget = tolerances, error_budget
        shape = (len(tolerances), count, tolerances.shape[1])
        self.value, self.error = np.full(shape, np.nan), np.full(shape, np.inf)
        self.met = np.zeros(shape[:2], bool)
        self.work = np.zeros(count, int)  # the points that each used for the last tolerance

    def offer(
        self, which: np.ndarray, value: np.ndarray, error: np.ndarray, sizes: np.ndarray
    ) -> None:
        """Record rules of these sizes. `value` and `error` are (rule, measurement, quantity)."""
        for i, tolerance in enumerate(self.tolerances):
            good = (error <= tolerance).all(axis=2)
            unmet = np.flatnonzero(~self.met[i, which])
            met = good.any(axis=0)[unmet]
            rule, rows = np.where(met, good.argmax(axis=0)[unmet], len(sizes) - 1), which[unmet]
            self.value[i, rows], self.error[i, rows] = value[rule, unmet], error[rule, unmet]
            self.met[i, rows] = met
        self.work[rows] = sizes[rule]

    def missed_error(self, which: np.ndarray) -> np.ndarray:
        """The most that the errors at these places move the average."""
        return self.error[-1, which].sum(axis=0) / len(self.work)

    def pending(self, which: np.ndarray) -> np.ndarray:
        return which[~self.met[-1, which]]


class SharedGrid:
    """The rounds of one adaptive sparse grid on the prior."""

    def __init__(self, budget: Budget, decay: Decay) -> None:
        self.budget, self.unpack = budget, budget.solves.unpack
        self.run = AdaptiveGrid(budget, budget.solves.priors.rules, decay)
        self.checked = False  # whether a run on it has passed the probes

    def fill(self, data: Measurements, rows: np.ndarray, means: RowMeans) -> np.ndarray:
        """Fill in `means`, growing the grid as needed. Returns the places of those it cannot do."""
        which, start = np.arange(len(rows)), 1
        sharp = np.zeros(len(rows), bool)
        while len(which):
            rounds = len(self.run.grid.sizes)
            start = max(start, self.run.trusted_from)
            while self.checked and len(which) and start < rounds:
                sizes = np.array(self.run.grid.sizes)
                stop = min(max(np.searchsorted(sizes, 1.5 * sizes[start] + 8), start + 1), rounds)
                step = max(CHUNK // (sizes[stop - 1] * (1 + means.value.shape[2])) // 8, 1)
                for i in range(0, len(which), step):
                    part = which[i : i + step]
                    value, error, sharp[part] = self._rules(data, rows[part], start, stop)
                    means.offer(part, value, error, sizes[start:stop])
                which, start = means.pending(which[~sharp[which]]), stop
            if (
                len(which) <= len(rows) / 5
                and (means.missed_error(which) <= means.error_budget).all()
            ):
                return np.flatnonzero(sharp & ~means.met[-1])
            worst = np.argsort(-(means.error[-1, which] / means.tolerances[-1]).max(axis=1))
            targets, was_checked = which[worst[:REFINEMENT_TARGETS]], self.checked
            sharp[targets] = self._extend(data, rows[targets], 4 * means.tolerances[-1])
            stalled = len(self.run.grid.sizes) == rounds and self.checked == was_checked
            if (stalled and not sharp[targets].any()) or (
                sharp.sum() >= 8 * REFINEMENT_TARGETS and not self.checked
            ):
                break
            which = which[~sharp[which]]
        return means.pending(np.arange(len(rows)))

    def _rules(
        self, data: Measurements, rows: np.ndarray, start: int, stop: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        grid, criterion = self.run.grid, self._criterion(data, rows, np.zeros(0))
        sizes, shape = np.array(grid.sizes[start:stop])[:, None], (stop - start, len(rows), -1)
        size = grid.sizes[stop - 1]
        surpluses = grid.surpluses(criterion.columns(self.run.values[:size]))
        scores, spread = block_scores(grid, surpluses)
        weights = grid.weights(grid.tables.means, size) * (np.arange(size) < sizes)
        refined_in = grid.refined_in[: len(scores)].copy()
        refined_in[grid.stuck[grid.stuck < len(scores)]] = stop
        frontier = (grid.blocks[: len(scores), 0] < sizes) & (
            refined_in > np.arange(start, stop)[:, None]
        )
        frontier[:, 0] = False
        sums = (weights @ surpluses).reshape(shape)
        evidence = np.maximum(sums[..., :1], LEAST_EVIDENCE)
        value = sums[..., 1:] / evidence
        changes = SAFETY * (frontier @ scores).reshape(shape) / evidence
        error = changes[..., 1:] + np.abs(value) * changes[..., :1]
        sharp = spread.reshape(shape[1:])[:, 0] > MAX_CV * evidence[-1, :, 0]
        error[(changes[..., 0] > EVIDENCE_ERROR) | sharp] = np.inf
        return value + criterion.origin, error, sharp

    def _extend(self, data: Measurements, rows: np.ndarray, tolerance: np.ndarray) -> np.ndarray:
        """Add a round for these rows, or at first refine until the probes agree. Says which rows
        proved too sharp."""
        grid, dim = self.run.grid, len(self.run.grid.rules)
        # Once checked, the grid grows by a round at a call, so the tolerance only sets priorities.
        criterion = self._criterion(data, rows, tolerance, 1e-6 if self.checked else 1)
        rounds = len(grid.sizes)

        def sharp() -> np.ndarray:
            # On a large grid, even a moderately sharp likelihood costs more than an interpolant.
            return criterion.cvs > MAX_CV / (1 if grid.size < 100 + 5 * dim else 3)

        def enough() -> bool:
            return bool(sharp().any()) or (self.checked and len(grid.sizes) > rounds)

        allowance = min(self.budget.left, max(1000 + 10 * dim**2 - grid.size, 0))
        self.checked |= self.run.advance(criterion, allowance, enough).converged
        return sharp()

    def _criterion(
        self, data: Measurements, rows: np.ndarray, tolerance: np.ndarray, factor: float = 1.0
    ) -> RatioCriterion:
        def split(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            outputs, quantity = self.unpack(values)
            return data.log_likelihoods(outputs, rows), quantity

        each = factor * np.r_[EVIDENCE_ERROR, tolerance]
        return RatioCriterion(split, lambda value, _: np.broadcast_to(each, value.shape))


class SharedSamples:
    """Ever longer runs of importance samples, drawn around the modes of a few measurements."""

    def __init__(self, budget: Budget, solve: ArrayMap, modes: list[LinearisedMode]) -> None:
        self.budget, self.solve = budget, solve
        self.proposal = MixtureProposal(budget.solves.priors, modes, WIDTHS)
        self.batches: list[tuple[np.ndarray, np.ndarray]] = []

    def fill(
        self, data: Measurements, rows: np.ndarray, which: np.ndarray, means: RowMeans
    ) -> list:
        """Fill in `means` at the places `which`. Returns those whose posterior lies elsewhere."""
        elsewhere, quantities = [], means.value.shape[2]
        step = max(CHUNK // max(16 * self.proposal.width, 16 * quantities) // 4, 1)
        for i in range(0, len(which), step):
            part = which[i : i + step]
            sums = WeightedSums(len(part), quantities)
            for rule, (logs, values) in enumerate(self._rules()):
                outputs, quantity = self.budget.solves.unpack(values)
                if rule == 0:
                    origin = np.median(quantity, axis=0)
                for j in range(0, len(logs), 16 * self.proposal.width):
                    piece = slice(j, j + 16 * self.proposal.width)
                    total = logs[piece, None] + data.log_likelihoods(outputs[piece], rows[part])
                    sums.add(total, quantity[piece] - origin, self.proposal.components)
                value, error = sums.estimate()
                value, error = value[None, :, 1:] + origin, error[None, :, 1:]
                means.offer(part, value, error, np.array([sums.count]))
                going = ~means.met[-1, part]
                if rule == 3:
                    lost = going & (sums.effective_size() < MIN_SHARED_EFFECTIVE)
                    elsewhere += part[lost].tolist()
                    going &= ~lost
                part = part[going]
                sums.keep(going)
                if not len(part):
                    break
        return elsewhere

    def _rules(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        yield from self.batches[:]
        while True:
            stop = 16 << len(self.batches)
            start = stop // 2 if self.batches else 0
            count = (stop - start) * self.proposal.width
            affordable = self.solve is not self.budget or count <= self.budget.left
            wide = max(self.proposal.priors.dim, self.budget.solves.width, 32) / 32
            if not affordable or (self.batches and 2 * count * wide > MAX_DRAWS):
                return
            t, logs = self.proposal.draw(start, stop)
            self.batches.append((logs, self.solve(t)))
            yield self.batches[-1]


class SharedRules:
    """The prior's grid for mild likelihoods, and importance samples for the others."""

    def __init__(self, budget: Budget, decay: Decay, count: int) -> None:
        self.budget, self.grid = budget, SharedGrid(budget, decay)
        self.samplers: list[SharedSamples] = []
        self.count, self._fidelity = count, 0.0  # the interpolant's error in units of the noise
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
        for i in range(MAX_MIXTURES):
            if not len(which) or (i == len(self.samplers) and not self._add(data, rows[which], i)):
                break
            which = np.array(self.samplers[i].fill(data, rows, which, means), int)
        missed = means.pending(np.arange(len(rows)))
        missed = missed[np.argsort(-(means.error[-1, missed] / error_budget).max(axis=1))]
        for place in missed if len(missed) <= MAX_ALONE else ():
            if (
                means.missed_error(means.pending(missed)) <= error_budget
            ).all() or self.budget.left < 1:
                break
            self._alone(data, rows, place, means)
        return means

    def _alone(self, data: Measurements, rows: np.ndarray, place: int, means: RowMeans) -> None:
        """The last resort: a posterior mean of its own."""
        likelihood = data.joint(rows[[place]])
        tolerances, before = with_evidence(Tolerance(means.tolerances[-1], 0.0)), self.budget.left
        outcome = posterior_mean(self.budget, likelihood, tolerances, self.grid.run.decay)[0]
        used = np.array([before - self.budget.left])
        means.offer(
            np.array([place]), outcome.value[None, None, 1:], outcome.error[None, None, 1:], used
        )

    def _interpolate(self, data: Measurements, error_budget: np.ndarray, share: float) -> None:
        """Let samplers use an interpolant, if an accurate one is cheap; else the forward map.

        The smaller the `share` of measurements that rely on it, the less its error matters.
        """
        fidelity = min(0.2 / np.sqrt(self.count) / share, 0.1)
        unit = np.r_[fidelity / data.sensitivity(), error_budget / share + TINY]
        if (unit >= self._fitted).all():
            return
        run, unpack, dim = self.grid.run, self.budget.solves.unpack, len(self.grid.run.grid.rules)
        criterion = InterpolationCriterion(lambda values: np.hstack(unpack(values)) / unit)
        outcome = run.advance(criterion, min(self.budget.left // 2, 500 + 100 * dim))
        self._solve = partial(run.grid.interpolate, run.grid.surpluses(run.values))
        self._fitted, self._fidelity, self.samplers = unit, fidelity, []
        if not outcome.converged:
            self._solve, self._fitted = self.budget, -np.inf

    def _add(self, data: Measurements, rows: np.ndarray, attempt: int) -> bool:
        """Add a sampler around the modes of some of these rows, if any can be found."""
        solve, modes = self._solve, []
        for row in rows[attempt % len(rows) :][: 1 + min(attempt, 3)]:
            exact = Posterior.exact(self.budget, data.joint(np.array([row])))
            found = [] if solve is self.budget else self._on_interpolant(exact)
            if not found:
                solve, found = self.budget, search_exact(exact, self.budget)
            modes += found
        if modes:
            self.samplers.append(SharedSamples(self.budget, solve, modes))
        return bool(modes)

    def _on_interpolant(self, exact: Posterior) -> list[LinearisedMode]:
        """The interpolant's modes; none if it is wrong there, as it may be in a prior's tail."""
        if not self.budget.left:
            return []
        interpolated = exact.through(lambda t: exact.split(self._solve(t)))
        modes = search_surrogate(interpolated)
        miss = interpolated.residuals(modes[0].x) - exact.residuals(modes[0].x)
        return modes if np.abs(miss).max() < 30 * self._fidelity else []
