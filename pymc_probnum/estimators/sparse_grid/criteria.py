"""What a grid can be refined for, in an inverse problem.

Of several outputs, the first is the log evidence and the rest are posterior means.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from . import loops
from .grid import SparseGrid
from .refinement import ROUNDING, TINY, AdaptiveGrid, Assessment, ScoreKind, Tolerance, block_scores

ArrayMap = Callable[[np.ndarray], np.ndarray]
# Maps points to whitened residuals and the quantity of interest.
Model = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
# Maps the outputs' values and spreads to their tolerances.
Tolerances = Callable[[np.ndarray, np.ndarray], np.ndarray]


def with_evidence(tolerance: Tolerance) -> Tolerances:
    """Hold the log evidence to the means' relative tolerance, as if it were 100 at least."""

    def tolerances(value: np.ndarray, spread: np.ndarray) -> np.ndarray:
        result = np.empty(value.shape)
        means, spread = value[..., 1:], spread[..., 1:]
        result[..., 1:] = tolerance(means, spread)
        size = np.maximum(np.abs(means), spread).max(axis=-1) + TINY
        relative = np.minimum(result[..., 1:].max(axis=-1), size) / size
        factor = np.maximum(100, np.abs(value[..., 0]))
        result[..., 0] = np.minimum(factor * np.maximum(relative, tolerance.rtol), 0.1)
        return result

    return tolerances


class RatioCriterion:
    """Integrate likelihoods, and likelihoods times the quantity of interest.

    `split` maps the function's values to log-likelihoods, one column a measurement, and the
    quantity. `cvs` holds each likelihood's spread over its mean, at the last assessment.
    """

    def __init__(self, split: Model, tolerances: Tolerances) -> None:
        self.split, self.tolerances = split, tolerances
        self.cvs = np.zeros(1)

    @property
    def contrast(self) -> float:
        return self.cvs.max()

    def columns(self, values: np.ndarray) -> np.ndarray:
        logs, quantity = self.split(values)
        self.offset, self.origin = logs.max(axis=0), quantity[0]
        columns = np.empty((*logs.shape, 1 + quantity.shape[1]))
        columns[..., 0] = np.exp(logs - self.offset)
        np.multiply(columns[..., :1], (quantity - self.origin)[:, None], out=columns[..., 1:])
        return columns.reshape(len(values), -1)

    def assess(self, grid: SparseGrid, surpluses: np.ndarray) -> Assessment:
        shape = (len(self.offset), -1)
        value = (grid.weights(grid.tables.means) @ surpluses).reshape(shape)
        positive, evidence = value[:, :1] > 0, np.maximum(np.abs(value[:, :1]), 1e-100)
        value /= evidence
        # The change in a ratio R = Z' / Z is (dZ' - R dZ) / Z.
        changes = surpluses.reshape(len(surpluses), *shape) / evidence
        changes[..., 1:] -= value[:, 1:] * changes[..., :1]
        scores, spread = block_scores(grid, changes.reshape(surpluses.shape))
        spread = spread.reshape(shape)
        self.cvs = spread[:, 0]
        # Do not rely on the two parts cancelling in later blocks as well.
        parts = scores.reshape(len(scores), *shape)
        parts[..., 1:] += parts[..., :1] * np.minimum(spread[:, 1:], np.abs(value[:, 1:]) * 2)
        value[:, 1:] += self.origin
        noise = ROUNDING * np.abs(value) + ROUNDING * spread * (
            1 + 2 * np.abs(self.offset[:, None])
        )
        value[:, 0] = np.log(evidence[:, 0]) + self.offset
        tolerance = self.tolerances(value, spread) * positive
        slack = (tolerance * evidence).ravel()
        return Assessment(value.ravel(), scores, tolerance.ravel(), noise.ravel(), surpluses, slack)


class InterpolationCriterion:
    """Interpolate `columns`, each to a mean square error of 1 under the prior."""

    def __init__(self, columns: ArrayMap) -> None:
        self.columns = columns

    def assess(self, grid: SparseGrid, surpluses: np.ndarray) -> Assessment:
        squares = loops.block_sums(grid.blocks, surpluses, np.zeros(grid.size))[1]
        noise = ROUNDING**2 * (surpluses[0] ** 2 + squares.sum(axis=0))
        ones = np.ones(len(noise))
        return Assessment(0 * ones, squares, ones, noise, surpluses, ones, ScoreKind.POINTWISE)


class Pilot(NamedTuple):
    """A rough picture of the posterior, from importance sampling."""

    value: np.ndarray
    error: np.ndarray
    spread: np.ndarray
    residual: float  # root mean square length of the whitened residual
    draws: np.ndarray  # in the priors' reference coordinates
    weights: np.ndarray


class PosteriorErrorCriterion:
    """Build an interpolant whose posterior means and evidence are those of the true map.

    An error e in the residuals r moves the log evidence by E[r . e] and a mean by Cov[phi, r . e].
    `draws` are the pilot's, in the grid's coordinates.
    """

    def __init__(
        self,
        run: AdaptiveGrid,
        split: Model,
        pilot: Pilot,
        draws: np.ndarray,
        tolerance: np.ndarray,
    ) -> None:
        self.split, self.pilot, self.tolerance = split, pilot, tolerance
        self.count = split(run.values[:1])[0].shape[1]
        grid = run.grid
        sizes = self._sizes(grid.surpluses(self.columns(run.values)))
        squares = loops.block_sums(grid.blocks, sizes, np.zeros(grid.size))[1]
        by_dimension = np.zeros((len(grid.rules), sizes.shape[1]))
        of_slot = np.repeat(squares, np.diff(grid.blocks[:, 1]), axis=0)
        np.add.at(by_dimension, grid.slots[:, 0], of_slot)
        amplitude = np.sqrt(by_dimension)
        floor = np.maximum(pilot.spread[1:], tolerance[1:]) + TINY
        coupling = amplitude[:, 0] + (amplitude[:, 1:] / floor).max(axis=1)
        # Bounds on each basis function's posterior mean: near the prior's in a weak dimension.
        self.table = grid.tables.envelope[grid.rule_of] + coupling[:, None]
        for j in np.flatnonzero(coupling > 0.5).tolist():
            rows = grid.rules[j].basis(draws[:, j])
            self.table[j, : len(rows)] = np.maximum(np.sqrt(rows**2 @ pilot.weights), 0.01)

    def columns(self, values: np.ndarray) -> np.ndarray:
        return np.hstack(self.split(values))

    def assess(self, grid: SparseGrid, surpluses: np.ndarray) -> Assessment:
        weights = loops.products(grid.layout, self.table, np.arange(len(self.table)))
        sizes, spread = self._sizes(surpluses), self.pilot.spread[1:]
        # These are bounds already, so they need less of the usual safety factor.
        scores = loops.block_sums(grid.blocks, sizes, weights)[0] / 3
        scores[:, 1:] += scores[:, :1] * spread
        noise = ROUNDING * sizes.max(axis=0)
        noise[1:] += noise[0] * spread
        harmless = min(self.tolerance[0], (self.tolerance[1:] / (spread + TINY)).min())
        slack = np.r_[np.full(self.count, harmless / (1 + self.pilot.residual)), self.tolerance[1:]]
        return Assessment(
            self.pilot.value, scores, self.tolerance, noise, surpluses, slack, ScoreKind.BOUND
        )

    def _sizes(self, surpluses: np.ndarray) -> np.ndarray:
        lengths = np.linalg.norm(surpluses[:, : self.count], axis=1) * (1 + self.pilot.residual)
        return np.column_stack([lengths, np.abs(surpluses[:, self.count :])])
