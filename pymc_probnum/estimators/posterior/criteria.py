"""What a grid is refined for in an inverse problem.

Of several outputs, the first is the log evidence and the rest are posterior means.
"""

from collections.abc import Callable

import numpy as np

from pymc_probnum.estimators.sparse_grid import loops
from pymc_probnum.estimators.sparse_grid.criteria import Assessment, ScoreKind, block_scores
from pymc_probnum.estimators.sparse_grid.grid import SparseGrid
from pymc_probnum.estimators.sparse_grid.refinement import AdaptiveGrid
from pymc_probnum.estimators.stopping import ROUNDING, TINY, Tolerance

from .density import PairMap
from .qmc_importance import Pilot

# Maps the outputs' values and spreads to their tolerances.
type Tolerances = Callable[[np.ndarray, np.ndarray], np.ndarray]

TYPICAL_LOG_EVIDENCE = 100
LOOSEST_LOG_EVIDENCE = 0.1  # beyond this error, first-order estimates of a ratio's error fail
LEAST_EVIDENCE = 1e-100  # a rule with negative weights can give 0 or less
BOUND_DISCOUNT = 3  # scores that are bounds already need less of the usual safety factor
STRONG_COUPLING = 0.5  # above this, the data move a parameter away from its prior


def with_evidence(tolerance: Tolerance) -> Tolerances:
    """Hold log Z to max(100, |log Z|) times the means' relative tolerance."""

    def tolerances(value: np.ndarray, spread: np.ndarray) -> np.ndarray:
        result = np.empty(value.shape)
        means, spread = value[..., 1:], spread[..., 1:]
        result[..., 1:] = tolerance(means, spread)
        size = np.maximum(np.abs(means), spread).max(axis=-1) + TINY
        relative = np.minimum(result[..., 1:].max(axis=-1), size) / size
        factor = np.maximum(TYPICAL_LOG_EVIDENCE, np.abs(value[..., 0]))
        allowed = factor * np.maximum(relative, tolerance.rtol)
        result[..., 0] = np.minimum(allowed, LOOSEST_LOG_EVIDENCE)
        return result

    return tolerances


class RatioCriterion:
    """Integrate Z = E[L] and Z' = E[L phi] for their ratio R, for each of several likelihoods L.

    `split` maps the function's values to log-likelihoods, one column a measurement, and the
    quantity phi. `cvs` holds each likelihood's coefficient of variation, at the last assessment.
    """

    def __init__(self, split: PairMap, tolerances: Tolerances) -> None:
        self.split, self.tolerances = split, tolerances
        self.cvs = np.zeros(1)

    def columns(self, values: np.ndarray) -> np.ndarray:
        logs, quantity = self.split(values)
        self.offset, self.origin = logs.max(axis=0), quantity[0]
        columns = np.empty((*logs.shape, 1 + quantity.shape[1]))
        columns[..., 0] = np.exp(logs - self.offset)
        np.multiply(columns[..., :1], (quantity - self.origin)[:, None], out=columns[..., 1:])
        return columns.reshape(len(values), -1)

    def assess(self, grid: SparseGrid, surpluses: np.ndarray) -> Assessment:
        shape = (len(self.offset), -1)
        value = grid.integrate(surpluses).reshape(shape)
        positive, evidence = value[:, :1] > 0, np.maximum(np.abs(value[:, :1]), LEAST_EVIDENCE)
        value /= evidence
        # d log Z = dZ / Z, and dR = (dZ' - R dZ) / Z.
        changes = surpluses.reshape(len(surpluses), *shape) / evidence
        changes[..., 1:] -= value[:, 1:] * changes[..., :1]
        scores, spread = block_scores(grid, changes.reshape(surpluses.shape))
        spread = spread.reshape(shape)
        self.cvs = spread[:, 0]
        # dZ' and R dZ may cancel in this block and not in later ones, so add |R dZ| / Z.
        parts = scores.reshape(len(scores), *shape)
        parts[..., 1:] += parts[..., :1] * np.minimum(spread[:, 1:], np.abs(value[:, 1:]) * 2)
        value[:, 1:] += self.origin
        # exp magnifies the rounding of a log-likelihood by its size.
        magnification = 1 + 2 * np.abs(self.offset[:, None])
        rounding = ROUNDING * np.abs(value) + ROUNDING * spread * magnification
        value[:, 0] = np.log(evidence[:, 0]) + self.offset
        tolerance = np.where(positive, self.tolerances(value, spread), 0.0)
        slack = (tolerance * evidence).ravel()
        return Assessment(
            value.ravel(), scores, tolerance.ravel(), rounding.ravel(), surpluses, slack
        )


class PosteriorErrorCriterion:
    """Build an interpolant whose posterior means and evidence are those of the true map.

    An error e in the residuals r moves the log evidence by E[r . e] and a mean by Cov[phi, r . e].
    `draws` are the pilot's, in the grid's coordinates.
    """

    def __init__(
        self,
        run: AdaptiveGrid,
        split: PairMap,
        pilot: Pilot,
        draws: np.ndarray,
        tolerance: np.ndarray,
    ) -> None:
        self.split, self.pilot, self.tolerance = split, pilot, tolerance
        self.count = split(run.values[:1])[0].shape[1]
        grid, coupling = run.grid, self._coupling(run)
        # Bounds on each basis function's posterior mean: near the prior's in a weak dimension,
        # and its root mean square over the draws in a strong one.
        self.table = grid.tables.envelope[grid.rule_of] + coupling[:, None]
        for j in np.flatnonzero(coupling > STRONG_COUPLING).tolist():
            rows = grid.rules[j].basis(draws[:, j])
            self.table[j, : len(rows)] = np.maximum(np.sqrt(rows**2 @ pilot.weights), 0.01)

    def columns(self, values: np.ndarray) -> np.ndarray:
        residuals, quantity = self.split(values)
        return np.hstack([residuals * self.pilot.residual_weights, quantity])

    def assess(self, grid: SparseGrid, surpluses: np.ndarray) -> Assessment:
        weights = loops.products(grid.layout, self.table, np.arange(len(self.table)))
        sizes, spread = self._sizes(surpluses), self.pilot.spread[1:]
        scores = loops.block_sums(grid.blocks, sizes, weights)[0] / BOUND_DISCOUNT
        scores[:, 1:] += scores[:, :1] * spread
        rounding = ROUNDING * sizes.max(axis=0)
        rounding[1:] += rounding[0] * spread
        harmless = min(self.tolerance[0], (self.tolerance[1:] / (spread + TINY)).min())
        slack = np.r_[np.full(self.count, harmless / (1 + self.pilot.residual)), self.tolerance[1:]]
        return Assessment(
            self.pilot.value, scores, self.tolerance, rounding, surpluses, slack, ScoreKind.BOUND
        )

    def _sizes(self, surpluses: np.ndarray) -> np.ndarray:
        """For each surplus e, a bound on |r . e|, followed by its sizes in the quantity."""
        lengths = np.linalg.norm(surpluses[:, : self.count], axis=1) * (1 + self.pilot.residual)
        return np.column_stack([lengths, np.abs(surpluses[:, self.count :])])

    def _coupling(self, run: AdaptiveGrid) -> np.ndarray:
        """How much each parameter moves the log-likelihood, and the quantity in its spreads."""
        grid = run.grid
        squares = grid.block_squares(self._sizes(grid.surpluses(self.columns(run.values))))
        by_dimension = np.zeros((len(grid.rules), squares.shape[1]))
        of_slot = np.repeat(squares, np.diff(grid.blocks[:, 1]), axis=0)
        np.add.at(by_dimension, grid.slots[:, 0], of_slot)
        amplitude = np.sqrt(by_dimension)
        unit = np.maximum(self.pilot.spread[1:], self.tolerance[1:]) + TINY
        return amplitude[:, 0] + (amplitude[:, 1:] / unit).max(axis=1)
