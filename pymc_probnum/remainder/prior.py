"""Any prior, as a smooth map from standard normal coordinates that is fitted to draws from it."""

from collections.abc import Callable, Mapping
from functools import cached_property

import numpy as np
import pymc as pm
import pytensor
from pytensor.graph import Variable
from pytensor.graph.traversal import explicit_graph_inputs
from pytensor.tensor import TensorVariable
from scipy.special import ndtr, ndtri

from pymc_probnum.forward import unlabelled
from pymc_probnum.inputs import (
    INTERPRETED,
    current_value,
    random_variables,
    replaced,
    with_observations,
)

from .draws import Draws, Point, packed, unpacked

POOL, SMALLEST_POOL, POOLED_VALUES = 256, 48, 2_000_000
TRIES = 3  # for each draw, since a solve may fail in much of the prior
JITTER = 0.75  # of a variable that has no prior to draw from
MAX_GUESSED_LENGTH = 256
MAX_COORDINATES = 96
KNOTS = np.linspace(-2.4, 2.4, 7)  # the normal scores at which each entry's quantiles are kept
# An entry is bounded if (max - q95) / (q95 - median) of its draws is below this, and likewise at
# its lower end. A uniform prior gives 0.11, and a normal one about 0.7.
SHORT_TAIL = 0.22
TAIL = 2.0  # how much further from the centre every other draw lies, in normal scores
NARROWER = 0.1, 0.3  # the factors on the normal scores of draws near the centre
QUARTILES, VAGUE = (0.25, 0.75), 50  # a prior is vague if the outputs' size varies by this factor


class Prior:
    """That of whatever `outputs` read. Its draws are rows of `pool`, as `packed` lays them out."""

    def __init__(self, outputs: TensorVariable, settings: Mapping[Variable, Variable]) -> None:
        self.rng = np.random.default_rng(0)
        self._inputs, self._random = [*explicit_graph_inputs([outputs])], random_variables(outputs)
        self._none = Draws([*self._random, *self._inputs], [], settings)
        self._solve, self._length = self._none.function([outputs]), 1
        if any(None in x.type.shape for x in self._inputs):
            self._length = self._length_that_works()
        self.pool = self._pool(self._drawn)
        if not any(map(self._solves, self.pool[:SMALLEST_POOL])):
            self.pool = self._pool(self._near_start)
        self._turn = 0

    def draws(self, n: int) -> Draws:
        return self.as_draws(self.rows(n))

    def draws_all_over(self, n: int) -> Draws:
        """`n`, and a third more near the centre of a vague prior, whose own are all extreme."""
        rows = self.rows(n)
        low, high = np.quantile([abs(self._solve(self.point(x))[0]).max() for x in rows], QUARTILES)
        for k in range(len(rows) // 3 if high / VAGUE > low else 0):
            row = self._with_scores(NARROWER[k % len(NARROWER)] * self._scores[k], k)
            if self._solves(row):
                rows.insert(4 * k + 2, row)  # the first few may stand for all
        return self.as_draws(rows)

    def rows(self, n: int) -> list[np.ndarray]:
        """Up to `n` new ones at which the outputs are finite. Every other one is in the tails."""
        rows: list[np.ndarray] = []
        for _ in range(TRIES * n if len(self.pool) > 1 else 1):
            if len(rows) < n and self._solves(row := self._next()):
                rows.append(row)
        rows = rows or [*filter(self._solves, self.pool)][:n]
        if not rows:
            raise ValueError(
                "The solver's error cannot be measured: the solve fails at every draw from the "
                "prior, and about the starting point. Give the variables priors or an `initval` "
                "at which it succeeds."
            )
        return rows

    def as_draws(self, rows: list[np.ndarray]) -> Draws:
        return Draws(self._none.variables, [*map(self.point, rows)], self._none.settings)

    def point(self, row: np.ndarray) -> Point:
        return unpacked(row, self._none.variables)

    def _solves(self, row: np.ndarray) -> bool:
        return bool(np.isfinite(self._solve(self.point(row))[0]).all())

    def _next(self) -> np.ndarray:
        self._turn += 1
        k = self._turn % len(self.pool)
        return self.pool[k] if k % 2 else self._with_scores(self.widening * self._scores[k], k)

    @property
    def widening(self) -> float:
        """The factor that takes normal scores into the tails."""
        return 1 + min(TAIL / np.sqrt(max(self._is_free.sum(), 1)), 1)

    # From coordinates to draws

    @cached_property
    def _is_free(self) -> np.ndarray:
        """Which entries vary, and are not whole numbers."""
        return (np.ptp(self.pool, axis=0) > 0) & (self.pool % 1 != 0).any(axis=0)

    @cached_property
    def _scores(self) -> np.ndarray:
        ranks = self.pool[:, self._is_free].argsort(axis=0).argsort(axis=0)
        return ndtri((ranks + 0.5) / len(ranks))

    @cached_property
    def _components(self) -> tuple[np.ndarray, np.ndarray]:
        """Each draw's coordinates, and the principal axes of the normal scores."""
        left, sizes, axes = np.linalg.svd(self._scores, full_matrices=False)
        root, kept = np.sqrt(len(left)), slice(min(MAX_COORDINATES, (sizes > 1e-6).sum()))
        return root * left[:, kept], sizes[kept, None] * axes[kept] / root

    @property
    def coordinates(self) -> np.ndarray:
        """Those of the pool's draws."""
        return self._components[0]

    def at(self, coordinates: np.ndarray, like: int) -> np.ndarray:
        """The draw there. Its whole numbers are those of the pool's draw `like`."""
        return self._with_scores(coordinates @ self._components[1], like)

    @cached_property
    def _marginals(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The quantiles and bounds of each entry, or of its logarithm if it is positive."""
        values = self.pool[:, self._is_free]
        is_positive = (values >= 0).all(axis=0)  # a vague gamma's draws underflow
        values[:, is_positive] = np.log(values[:, is_positive].clip(np.finfo(float).tiny))
        ends, near_ends = np.quantile(values, [[0, 1], [0.05, 0.95]], axis=0)
        is_bound = abs(ends - near_ends) < SHORT_TAIL * abs(near_ends - np.median(values, axis=0))
        bounds = np.where(is_bound, ends, [[-np.inf], [np.inf]])
        return np.quantile(values, ndtr(KNOTS), axis=0), bounds, is_positive

    def _with_scores(self, scores: np.ndarray, like: int) -> np.ndarray:
        """Lines join the quantiles, and go on past them."""
        (quantiles, bounds, is_positive), every = self._marginals, np.arange(len(scores))
        knot = np.searchsorted(KNOTS[1:-1], scores)
        low, high = quantiles[knot, every], quantiles[knot + 1, every]
        values = (low + (high - low) * (scores - KNOTS[knot]) / (KNOTS[1] - KNOTS[0])).clip(*bounds)
        values[is_positive] = np.exp(values[is_positive].clip(max=700))
        row = self.pool[like].copy()
        row[self._is_free] = values
        return row

    # The pool

    def _pool(self, sample: Callable[[Point], np.ndarray]) -> np.ndarray:
        first = sample(self._given(self._length))
        n = np.clip(POOLED_VALUES // max(len(first), 1), SMALLEST_POOL, POOL) if len(first) else 1
        return np.array([first, *(sample(self._given(self._length)) for _ in range(n - 1))])

    def _given(self, length: int) -> Point:
        """Values for the inputs that have none."""
        shapes = ([length if n is None else n for n in x.type.shape] for x in self._inputs)
        ones = (np.ones(shape, x.dtype) for x, shape in zip(self._inputs, shapes, strict=True))
        return [*map(self._jittered, ones)]

    def _length_that_works(self) -> int:
        """For inputs that declare none, such as `pt.dvector()`."""
        for length in range(1, MAX_GUESSED_LENGTH + 1):
            try:
                self._solves(self._drawn(self._given(length)))
            except (AssertionError, IndexError, ValueError):
                continue
            return length
        raise ValueError(
            "The forward model reads an input of unknown length, at which its error cannot be "
            "measured. Declare the length, as in pt.tensor(shape=(300,))."
        )

    @cached_property
    def _sampler(self) -> Callable[..., np.ndarray]:
        row = replaced(with_observations(packed(self._none.variables)), self._none.settings)
        with pytensor.config.change_flags(cxx=""):
            return pm.compile(
                self._inputs, row, random_seed=0, mode=INTERPRETED, on_unused_input="ignore"
            )

    def _drawn(self, given: Point) -> np.ndarray:
        try:
            return self._sampler(*given)
        except NotImplementedError:  # a flat prior, or one that has only a density
            return self._near_start(given)

    @cached_property
    def _starts(self) -> Point:
        starts = (current_value(unlabelled(rv)) for rv in self._random)
        return [*map(np.asarray, starts)]

    def _near_start(self, given: Point) -> np.ndarray:
        point = [*map(self._jittered, self._starts), *given]
        return np.concatenate([[], *(x.shape for x in point), *(x.ravel() for x in point)])

    def _jittered(self, start: np.ndarray) -> np.ndarray:
        """A value about `start` that keeps its sign. Whole numbers stay as they are."""
        z = JITTER * self.rng.standard_normal(start.shape) * (start.dtype.kind == "f")
        return np.where(start == 0, z, start * np.exp(z)).astype(start.dtype)
