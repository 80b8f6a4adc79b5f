"""What a grid is refined for. A criterion scores each block by its share of the error."""

from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple, Protocol

import numpy as np

from pymc_probnum.estimators.stopping import NEAR_ZERO, ROUNDING, TINY, Tolerance

from . import loops
from .grid import SparseGrid

type ArrayMap = Callable[[np.ndarray], np.ndarray]

NEARLY_CONSTANT = 1e-3  # a function's spread over its mean


class ScoreKind(Enum):
    """What the scores measure."""

    INTEGRAL = auto()  # the error in each column's integral
    POINTWISE = auto()  # each column's mean square error
    BOUND = auto()  # a bound on the error in something computed from the interpolant


class Assessment(NamedTuple):
    """A criterion's view of a grid. The last axis runs over its outputs, or over its columns."""

    value: np.ndarray
    scores: np.ndarray  # each block's contribution to the error, were it on the frontier
    tolerance: np.ndarray
    rounding: np.ndarray  # the size of rounding errors
    surpluses: np.ndarray  # of the columns
    slack: np.ndarray  # how far off each column can be without harm
    kind: ScoreKind = ScoreKind.INTEGRAL


class Criterion(Protocol):
    def columns(self, values: np.ndarray) -> np.ndarray:
        """What to interpolate, from the function's values at the grid's points and the probes."""

    def assess(self, grid: SparseGrid, surpluses: np.ndarray) -> Assessment: ...


def block_scores(grid: SparseGrid, surpluses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each block's likely contribution to the integral, and the function's spread.

        score = sum |s| m + sum s^2 / spread,    spread^2 = the sum of s^2 over all blocks

    for surpluses s and the envelope m of their basis functions' means. An odd term integrates to
    zero, but one of size s hints at even terms of size s^2 / spread behind it.
    """
    unit = np.abs(surpluses).max(axis=0) + TINY  # squares must neither overflow nor underflow
    envelope = grid.weights(grid.tables.envelope, len(surpluses))
    sizes, squares = loops.block_sums(
        grid.blocks_within(len(surpluses)), surpluses / unit, envelope
    )
    spread = np.sqrt(squares.sum(axis=0))
    return (sizes + squares / (spread + TINY)) * unit, spread * unit


def cancellation(values: np.ndarray) -> np.ndarray:
    """The most that the positive and negative parts of each column can cancel in its mean.

    A mean far below the spread is excused from `rtol` for that reason, but not for a long tail.
    """
    return np.minimum(values.max(axis=0, initial=0), -values.min(axis=0, initial=0))


class IntegralCriterion:
    """Integrate each output to a tolerance.

    `is_long_tailed` marks the outputs whose spread dwarfs their mean, and not by cancellation.
    """

    def __init__(self, tolerance: Tolerance) -> None:
        self.tolerance = tolerance

    def columns(self, values: np.ndarray) -> np.ndarray:
        self.cancellation = cancellation(values)
        return values

    def assess(self, grid: SparseGrid, surpluses: np.ndarray) -> Assessment:
        value = grid.integrate(surpluses)
        scores, spread = block_scores(grid, surpluses)
        rounding = ROUNDING * (np.abs(value) + spread)
        tolerance = self.tolerance(value, np.minimum(spread, self.cancellation))
        self.is_long_tailed = (np.abs(value) + self.cancellation) < NEAR_ZERO * spread
        # The foot of a peak can lie below atol. Go on until its shape is resolved.
        main = spread.argmax()
        if spread[main] > NEARLY_CONSTANT * abs(value[main]):
            tolerance[main] = min(tolerance[main], spread[main])
        return Assessment(value, scores, tolerance, rounding, surpluses, tolerance)


class InterpolationCriterion:
    """Interpolate `columns`, each to a mean square error of 1 under the prior."""

    def __init__(self, columns: ArrayMap) -> None:
        self.columns = columns

    def assess(self, grid: SparseGrid, surpluses: np.ndarray) -> Assessment:
        squares = grid.block_squares(surpluses)
        rounding = ROUNDING**2 * (surpluses[0] ** 2 + squares.sum(axis=0))
        zeros, ones = np.zeros(len(rounding)), np.ones(len(rounding))
        return Assessment(zeros, squares, ones, rounding, surpluses, ones, ScoreKind.POINTWISE)
