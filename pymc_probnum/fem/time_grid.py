"""The times at which an evolving field is computed, and the way from those to any others."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pymc_probnum.linalg.sparse_ops import product, spreading
from pymc_probnum.ode.methods import FixedStep

MAX_STORED_VALUES = 250_000_000
INSIDE = 1e-6  # how far before a switch a value is read, as a share of the step
SAME = 1e-9  # times closer than this share of a step are one time
CLOSEST_NODES = 0.25  # of those that a polynomial passes through, as a share of its step


@dataclass(frozen=True, eq=False)
class TimeGrid:
    """Steps of any lengths.

    Attributes:
        nodes: The initial time, and the end of each step.
        lengths: Of the steps. Those that differ only by the rounding of `nodes` are equal.
        switches: The times at which a term of the equation is known to jump.
    """

    nodes: np.ndarray
    lengths: np.ndarray
    switches: tuple[float, ...] = ()

    @classmethod
    def of(cls, method: FixedStep, t0: float, end: float, size: int) -> "TimeGrid":
        """The steps that `method` takes from `t0` until it has passed `end`, for `size` values."""
        if (h := method.step) is not None:
            steps = max(int(np.ceil(np.round((end - t0) / h, 9))), 1)
            require_storable(steps, size)
            return cls(t0 + h * np.arange(steps + 1), np.full(steps, h))
        method.control.require_times(np.array([t0]), np.array([end]))
        given = np.array(method.grid)
        nodes = np.r_[t0, given[given > t0]]
        # A union of two grids has twins that differ by rounding.
        nodes = nodes[np.r_[True, np.diff(nodes) > _rounding(nodes)]]
        if len(nodes) < 2:
            raise ValueError(f"`grid` has no node after t0 = {t0}. Extend it.")
        nodes = nodes[: cls(nodes, np.diff(nodes)).steps_until(end) + 1]
        return cls(nodes, _lengths(nodes))

    @property
    def t0(self) -> float:
        return float(self.nodes[0])

    @property
    def steps(self) -> int:
        return len(self.lengths)

    def _positions(self, times: Any) -> np.ndarray:
        """How many steps, and what share of the next, lie before each of `times`."""
        positions = np.interp(times, self.nodes, np.arange(self.steps + 1))
        return np.where(np.abs(positions - positions.round()) < SAME, positions.round(), positions)

    def steps_until(self, time: float) -> int:
        return max(int(np.ceil(self._positions(time))), 1)

    def stages(self, theta: float) -> np.ndarray:
        """The time at a share `theta` of each step, and never so late as to feel its end."""
        return self.nodes[:-1] + self.lengths * min(theta, 1 - SAME)

    def split(self, parts: int) -> "TimeGrid":
        """With each step divided into equal parts."""
        inner = self.nodes[:-1, None] + self.lengths[:, None] * np.arange(parts) / parts
        lengths = np.repeat(self.lengths / parts, parts)
        return replace(self, nodes=np.append(inner, self.nodes[-1]), lengths=lengths)

    def through_switches(self) -> "TimeGrid":
        """With a node at each switch."""
        switches = np.array(self.switches)
        off_grid = np.abs(self._positions(switches) % 1 - 0.5) < 0.5 - INSIDE
        nodes = np.union1d(self.nodes, switches[off_grid])
        return replace(self, nodes=nodes, lengths=_lengths(nodes)) if off_grid.any() else self

    def averaged(self, at: Callable[[np.ndarray], Any]) -> TensorVariable:
        """A row for each step: the mean, over its parts between switches, of `at` their ends."""
        ends = self.through_switches().nodes
        steps, parts = np.searchsorted(self.nodes, ends[1:]) - 1, np.diff(ends)
        values = at(ends[1:] - np.minimum(INSIDE * self.lengths[steps], parts / 2))
        if len(parts) == self.steps or values.type.shape[0] == 1:
            return values
        shares = spreading(parts / self.lengths[steps], steps[:, None], self.steps)
        shape = values.type.shape[1:]
        means = product(values.reshape((len(parts), int(np.prod(shape)))).T, shares).T
        return means.reshape((self.steps, *shape))

    def interpolated(
        self, states: TensorVariable, times: np.ndarray, degree: int = 1
    ) -> TensorVariable:
        """The rows of `states`, one for each node, at `times`. Lines keep either method's order.

        Each polynomial passes through the next node and some before it.
        """
        positions = self._positions(times)
        after = np.ceil(positions).astype(int)
        if np.array_equal(positions, after):
            return states[after]
        # Nodes that crowd together before a long step would make the polynomial overshoot.
        gaps, chosen = CLOSEST_NODES * self.lengths[np.maximum(after - 1, 0)], [after, after - 1]
        for _ in range(degree - 1):
            latest = self.nodes[np.maximum(chosen[-1], 0)] - gaps
            chosen.append(np.searchsorted(self.nodes, latest, side="right") - 1)
        numbers, terms = np.array(chosen), []
        knots = self.nodes[np.maximum(numbers, 0)]
        for k, number in enumerate(numbers):
            counts = (numbers >= 0) & (number >= 0) & (numbers != number)
            factors = np.divide(times - knots, knots[k] - knots, np.ones(knots.shape), where=counts)
            weights = factors.prod(axis=0) * (number >= 0)
            terms.append(pt.shape_padright(weights, states.ndim - 1) * states[number.clip(0)])
        return pt.add(*terms)


def require_storable(steps: int, size: int) -> None:
    if steps * size > MAX_STORED_VALUES:
        raise ValueError(
            f"{steps:,} steps of {size:,} unknowns are more than the {MAX_STORED_VALUES:,} values "
            "that can be stored. Use a longer step."
        )


def _rounding(nodes: np.ndarray) -> np.ndarray:
    """How far rounding may have moved the end of each step."""
    return 4 * np.finfo(float).eps * (np.abs(nodes[0]) + np.abs(nodes[1:]))


def _lengths(nodes: np.ndarray) -> np.ndarray:
    lengths = np.diff(nodes)
    order = np.argsort(lengths)
    slack = _rounding(nodes)[order]
    groups = np.empty(len(lengths), int)
    groups[order] = np.cumsum(np.r_[False, np.diff(lengths[order]) > slack[1:] + slack[:-1]])
    return (np.bincount(groups, lengths) / np.bincount(groups))[groups]
