"""The process `zeta` that drives a randomisation, held at a fixed number of knots."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

DEFAULT_MEMORY = 0.25  # the default correlation time, as a share of the span
MIN_INTERVALS, MAX_INTERVALS = 32, 2048
FORECAST_KNOTS = 32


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
        if memory < 2 / MAX_INTERVALS:
            raise ValueError(
                f"`correlation_time` is {memory:.2g} of the span, but sampled noise needs at least "
                f"{2 / MAX_INTERVALS:.2g}. Pass 0 for independent noise."
            )
        return cls(int(np.clip(round(8 / memory), MIN_INTERVALS, MAX_INTERVALS)), False, extended)

    @property
    def n_knots(self) -> int:
        return self.intervals + 1 + FORECAST_KNOTS * self.extended

    @property
    def _widening(self) -> float:
        return 16 * self.intervals / FORECAST_KNOTS**2

    def at_knots(self, normals: TensorVariable, memory: TensorVariable) -> TensorVariable:
        """The process at its knots, from `normals` of shape `(..., n_knots, size)`.

        `memory` is the correlation time as a share of the span, of shape `()` or `(...)`.
        """
        if self.independent:
            return normals
        ahead = np.maximum(np.arange(self.n_knots) - self.intervals, 0)
        knots = (np.arange(self.n_knots) + self._widening * ahead**2 / 2) / self.intervals
        lags = np.abs(knots[:, None] - knots)
        rate = pt.shape_padright(1 / memory, 2)
        renewed = pt.sqrt(-pt.expm1(-2 * rate * np.diff(knots, prepend=knots[0] - 1e9)))
        cholesky = np.tri(self.n_knots) * pt.exp(-rate * lags) * renewed
        # Any rotation leaves the law as it is. This one makes the variables the principal
        # components, which suits a sampler with a diagonal mass matrix.
        inside = slice(self.intervals + 1)
        rotation = np.eye(self.n_knots)
        typical = np.linalg.cholesky(np.exp(-lags[inside, inside] / DEFAULT_MEMORY))
        components = np.linalg.svd(typical)[2].T
        rotation[inside, inside] = components * np.sign(components[0])
        return (cholesky @ rotation) @ normals

    def locate(
        self, cell: TensorVariable, progress: TensorVariable
    ) -> tuple[TensorVariable, TensorVariable, TensorVariable]:
        """Where to read a cell's noise: a knot's index, its weight, and the next knot's weight.

        `cell` is the cell's index, and `progress` its midpoint as a share of the span.
        """
        position = cell if self.independent else progress * self.intervals
        width = pt.ones_like(position)
        if self.extended:
            width = pt.sqrt(1 + 2 * self._widening * pt.maximum(position - self.intervals, 0))
            position = pt.minimum(position, self.intervals) + (width - 1) / self._widening
        knot = pt.minimum(pt.floor(position), self.n_knots - 2)
        if self.independent:
            # Cells that share a knot shrink it, so that their sum keeps its variance.
            return knot, 1 / pt.sqrt(width), pt.zeros_like(width)
        share = pt.minimum(position - knot, 1)
        return knot, 1 - share, share
