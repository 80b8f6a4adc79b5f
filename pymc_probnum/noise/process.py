"""The process `zeta` that drives a randomisation, held at a fixed number of knots."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

DEFAULT_MEMORY = 0.25  # the default correlation time, as a share of the span
MIN_INTERVALS, MAX_INTERVALS = 32, 2048
_INTERVALS_PER_MEMORY, _FEWEST_PER_MEMORY = 8, 2  # in one correlation time
_FORECAST_KNOTS, _FORECAST_SPANS = 32, 8


def bounded(zeta: TensorVariable, limit: float | None) -> TensorVariable:
    """`zeta`, squashed smoothly to lie within `limit`."""
    return zeta / pt.sqrt(1 + (zeta / limit) ** 2) if limit else zeta


@dataclass(frozen=True)
class Process:
    """A unit-variance Ornstein-Uhlenbeck process, as a linear map of standard normal variables.

    Correlated noise is exact at knots spread evenly over the span and linear between them, so the
    number of variables does not grow as the step shrinks. Independent noise has a knot in each
    cell of the grid.

    Attributes:
        intervals: How many gaps between knots (or cells) make up the span.
        independent: Whether the correlation time is zero.
        extended: Whether times may later move past the span. Further knots then continue the
            process there, ever more widely spaced, for eight more spans.
    """

    intervals: int
    independent: bool
    extended: bool

    @classmethod
    def correlated(cls, memory: float, extended: bool) -> Self:
        """The process whose correlation time is about `memory` spans."""
        if memory < (shortest := _FEWEST_PER_MEMORY / MAX_INTERVALS):
            raise ValueError(
                f"`correlation_time` is {memory:.2g} of the span, but sampled noise needs at least "
                f"{shortest:.2g}. Pass 0 for independent noise."
            )
        intervals = np.clip(round(_INTERVALS_PER_MEMORY / memory), MIN_INTERVALS, MAX_INTERVALS)
        return cls(int(intervals), independent=False, extended=extended)

    @property
    def n_knots(self) -> int:
        return self.intervals + 1 + (_FORECAST_KNOTS if self.extended else 0)

    @property
    def _widening(self) -> float:
        """The j-th knot past the span lies `j + _widening * j**2 / 2` intervals past it."""
        return 2 * _FORECAST_SPANS * self.intervals / _FORECAST_KNOTS**2

    @property
    def _knots(self) -> np.ndarray:
        """Where the knots lie, in spans."""
        index = np.arange(self.n_knots)
        past_span = np.maximum(index - self.intervals, 0)
        return (index + self._widening * past_span**2 / 2) / self.intervals

    def at_knots(self, normals: TensorVariable, memory: TensorVariable) -> TensorVariable:
        """The process at its knots, from `normals` of shape `(..., n_knots, size)`.

        `memory` is the correlation time as a share of the span, of shape `()` or `(...)`.
        """
        if self.independent:
            return normals
        # zeta[i] = r zeta[i - 1] + sqrt(1 - r**2) normals[i], with r = exp(-gap / memory).
        knots, rate = self._knots, pt.shape_padright(1 / memory, 2)
        later_shocks = pt.sqrt(-pt.expm1(-2 * rate * np.diff(knots)))
        shocks = pt.concatenate([pt.ones_like(rate), later_shocks], axis=-1)
        cholesky = np.tri(self.n_knots) * pt.exp(-rate * np.abs(knots[:, None] - knots)) * shocks
        return (cholesky @ self._rotation) @ normals

    @property
    def _rotation(self) -> np.ndarray:
        """Makes the normals the principal components within the span, at the default memory.

        Any rotation leaves the law as it is. This one suits a sampler with a diagonal mass matrix.
        """
        within = slice(self.intervals + 1)
        knots = self._knots[within]
        cholesky = np.linalg.cholesky(np.exp(-np.abs(knots[:, None] - knots) / DEFAULT_MEMORY))
        components = np.linalg.svd(cholesky).Vh.T
        rotation = np.eye(self.n_knots)
        rotation[within, within] = components * np.sign(components[0])  # the same on any machine
        return rotation

    def locate(
        self, cell: TensorVariable, progress: TensorVariable
    ) -> tuple[TensorVariable, TensorVariable, TensorVariable]:
        """Where to read a cell's noise: a knot's index, its weight, and the next knot's weight.

        `cell` is the cell's index, and `progress` its midpoint as a share of the span.
        """
        position = cell if self.independent else progress * self.intervals
        width = pt.ones_like(position)
        if self.extended:
            # Invert `_knots`. Past the span, knots are `width = 1 + _widening * j` intervals apart.
            width = pt.sqrt(1 + 2 * self._widening * pt.maximum(position - self.intervals, 0))
            position = pt.minimum(position, self.intervals) + (width - 1) / self._widening
        knot = pt.minimum(pt.floor(position), self.n_knots - 2)
        if self.independent:
            # Cells that share a knot shrink it, so that their sum keeps its variance.
            return knot, 1 / pt.sqrt(width), pt.zeros_like(width)
        share = pt.minimum(position - knot, 1)
        return knot, 1 - share, share
