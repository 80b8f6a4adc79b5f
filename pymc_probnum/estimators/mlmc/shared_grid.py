"""One sparse grid on the prior, for all measurements whose likelihood is mild."""

import numpy as np

from pymc_probnum.estimators.evaluations import Budget
from pymc_probnum.estimators.likelihood import POOR_FIT, largest_misfit
from pymc_probnum.estimators.measurements import CHUNK, Measurements
from pymc_probnum.estimators.posterior.criteria import LEAST_EVIDENCE, RatioCriterion
from pymc_probnum.estimators.sparse_grid.criteria import block_scores
from pymc_probnum.estimators.sparse_grid.refinement import SAFETY, AdaptiveGrid, Decay

from .row_means import RowMeans

MAX_CV = 8.0  # the largest coefficient of variation of a likelihood on the prior's grid
EVIDENCE_ERROR = 0.5  # relative
REFINEMENT_TARGETS = 8  # the measurements that a grid is refined for at once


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
        if not data.scales:
            # A likelihood can be flat where the prior lives, and far higher somewhere else.
            worst = largest_misfit(data.data.shape[1], POOR_FIT / len(data))
            sharp |= -2 * criterion.offset > worst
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
