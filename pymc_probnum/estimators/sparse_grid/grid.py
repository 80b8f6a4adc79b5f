"""A sparse grid: a downward closed set of blocks of points, which grows at its frontier."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from pymc_probnum.estimators.buffers import with_room
from pymc_probnum.estimators.leja import MAX_LEVEL, Rule

from . import loops

NEVER = 2**62


class RuleTables(NamedTuple):
    """The arrays of several rules, padded to one size and stacked."""

    nodes: np.ndarray
    roots: np.ndarray
    scale: np.ndarray
    means: np.ndarray
    envelope: np.ndarray
    to_surplus: np.ndarray


@lru_cache(maxsize=4)
def _stack(rules: tuple[Rule, ...]) -> RuleTables:
    def stacked(name: str) -> np.ndarray:
        arrays = [getattr(rule, name) for rule in rules]
        result = np.zeros((len(arrays), *max(a.shape for a in arrays)))
        for padded, a in zip(result, arrays, strict=True):
            padded[tuple(map(slice, a.shape))] = a
        return result

    return RuleTables(*map(stacked, RuleTables._fields))


class SparseGrid:
    """Gerstner and Griebel's index set: a block joins once all blocks below it are refined.

    It starts as the centre alone. `refine` and `open` plan new blocks, and `commit` makes them
    part of the grid and returns their points. Each commit ends a round.
    """

    def __init__(self, rules: Sequence[Rule]) -> None:
        self.rules = rules
        number = {rule: i for i, rule in enumerate(dict.fromkeys(rules))}
        self.tables = _stack(tuple(number))
        self.rule_of = np.array([number[rule] for rule in rules])
        self.accuracy = max(rule.accuracy for rule in number)
        self.centre = self.tables.nodes[self.rule_of, 0]
        self.size = 1
        self.axes: dict[int, int] = {}
        self.sizes = [1]
        self._levels = np.array([rule.levels for rule in rules])
        # These have room to grow. `loops` describes their columns.
        self._blocks, self._slots = np.zeros((256, 4), np.int64), np.zeros((256, 5), np.int64)
        self._blocks[1, 0], self._count = 1, 1
        self._stuck: list[int] = []
        self._on_axis = np.empty((len(rules), MAX_LEVEL + 1), np.int64)
        self._layout = np.zeros((256, 4), np.int64)
        self._publish()

    def open(self, dim: int, limit: int) -> bool:
        """Plan the first level of a new dimension, if the grid stays within `limit` points."""
        if self.size + 2 > limit:
            return False
        self._make_room()
        block = self.axes[dim] = self._count
        slot = self._blocks[block, 1]
        self._slots[slot, :3] = dim, 1, 0
        self._count, self.size = block + 1, self.size + 2
        self._blocks[block + 1, :2] = self.size, slot + 1
        return True

    def refine(self, block: int, limit: int) -> bool:
        """Plan all that `block` was the last to hold back, if that stays within `limit` points."""
        self._make_room()
        count, size, is_stuck = loops.refine(
            self._blocks, self._slots, self._count, self._levels, block, limit
        )
        if size > limit:
            return False
        self._count, self.size, self._blocks[block, 3] = count, size, len(self.sizes)
        if is_stuck:
            self._stuck.append(block)
        return True

    def refine_axis(self, dim: int) -> None:
        """Plan every level of an open dimension."""
        block = self.axes[dim]
        for _ in range(self.rules[dim].levels - 1):
            first = self._count
            self.refine(block, NEVER)
            block = first + int(np.diff(self._blocks[first : self._count + 1, 1]).argmin())

    def commit(self) -> np.ndarray:
        first, old = len(self.blocks) - 1, self.sizes[-1]
        self._layout = with_room(self._layout, self.size)
        self.sizes.append(self.size)
        self._publish()
        points = np.empty((self.size - old, len(self.centre)))
        points[:] = self.centre
        loops.lay_out(
            self.blocks,
            self.slots,
            first,
            self.tables.nodes,
            self.rule_of,
            self._on_axis,
            self.layout,
            points,
        )
        return points

    def surpluses(self, values: np.ndarray) -> np.ndarray:
        """The interpolant's coefficients, from values at the points of the first rounds or all."""
        # Taking out the centre's value keeps a large constant from adding rounding error.
        result = np.subtract(values, values[0], order="C")
        blocks = self.blocks_within(len(values))
        loops.hierarchise(blocks, self.slots, self.tables.to_surplus, self.rule_of, result)
        result[0] = values[0]
        return result

    def blocks_within(self, size: int) -> np.ndarray:
        if size == self.size:
            return self.blocks
        return self.blocks[: np.searchsorted(self.blocks[:, 0], size) + 1]

    def weights(self, table: np.ndarray, size: int | None = None) -> np.ndarray:
        """For each point, the product of its entries in one of `tables`."""
        return loops.products(self.layout[:size], table, self.rule_of)

    def integrate(self, surpluses: np.ndarray) -> np.ndarray:
        return self.weights(self.tables.means) @ surpluses

    def block_squares(self, surpluses: np.ndarray) -> np.ndarray:
        """Each block's sum of squared surpluses: about its share of the function's variance."""
        return loops.block_sums(self.blocks, surpluses, np.zeros(self.size))[1]

    def by_level(self, scores: np.ndarray, least: int) -> list[np.ndarray]:
        """For each dimension with `least` levels or more, the blocks' scores summed by level."""
        dims, levels = self.slots[:, 0], self.slots[:, 1]
        blocks = np.repeat(np.arange(len(scores)), np.diff(self.blocks[:, 1]))
        result = []
        for j in np.unique(dims[levels == least]):
            result.append(np.zeros((levels[dims == j].max(), scores.shape[1])))
            np.add.at(result[-1], levels[dims == j] - 1, scores[blocks[dims == j]])
        return result

    def on_edge(self) -> np.ndarray:
        """Whether each point lies in a block that has no successors."""
        edge = np.zeros(len(self.blocks) - 1, bool)
        edge[self.frontier] = edge[self.stuck] = True
        return np.repeat(edge, np.diff(self.blocks[:, 0]))

    def basis(self, t: np.ndarray, size: int | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Those of the first `size` basis functions that matter at `t`: numbers, and values."""
        columns = np.ascontiguousarray(t.T)
        tables = self.tables
        return loops.basis(self.layout[:size], tables.roots, tables.scale, self.rule_of, columns)

    def interpolate(self, surpluses: np.ndarray, t: np.ndarray) -> np.ndarray:
        result = np.empty((len(t), surpluses.shape[1]))
        step = max(32, 2**16 // len(surpluses))  # so that the basis stays in the cache
        for i in range(0, len(t), step):
            numbers, rows = self.basis(t[i : i + step], len(surpluses))
            result[i : i + step] = rows.T @ surpluses.take(numbers, axis=0)
        return result

    def _make_room(self) -> None:
        """For one block's successors. A block of w slots has 2^w points, which bounds w."""
        dim, used = len(self.rules), self._blocks.item(self._count, 1)
        self._blocks = with_room(self._blocks, self._count + 1 + dim)
        self._slots = with_room(self._slots, used + dim * self.size.bit_length())

    def _publish(self) -> None:
        self.blocks = self._blocks[: self._count + 1]
        self.slots = self._slots[: self.blocks[-1, 1]]
        self.layout = self._layout[: self.size]
        self.refined_in = np.where(self.blocks[:-1, 3] > 0, self.blocks[:-1, 3], NEVER)
        self.refined_in[0] = 0
        self.frontier = (self.refined_in == NEVER).nonzero()[0]
        # A block at its rule's last level has no successor to take over its share of the error.
        self.stuck = np.array(self._stuck, np.int64)
