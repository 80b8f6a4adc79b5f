"""Two ways to write a sparse LU factorisation: statement by statement, and as loops over tables.

Both keep L with a unit diagonal, and the reciprocals of the pivots. `decompose` returns whether its
growth was modest: whether, for each pivot, all that was subtracted from it is less than
`MAX_GROWTH` times what stood there. That test has none of the units of the rows or the columns.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from pymc_probnum.compiler import arrays, flow
from pymc_probnum.compiler.memory import Block, Indices
from pymc_probnum.compiler.scalars import absolute

from .elimination import Elimination

MAX_GROWTH = 1000


class WrittenOut:
    """For a small matrix. Its zeros cost nothing, even where the pattern is not symmetric."""

    def __init__(self, plan: Elimination) -> None:
        self.plan, self._entries = plan, list(zip(*(x.tolist() for x in plan.steps), strict=True))
        self._slots = {entry: slot for slot, entry in enumerate(self._entries)}
        self._lower: list[list[int]] = []
        self._upper: list[list[int]] = []
        for k, later in enumerate(np.split(plan.later.indices, plan.later.indptr[1:-1])):
            self._lower.append([i for i in later.tolist() if (i, k) in self._slots])
            self._upper.append([j for j in later.tolist() if (k, j) in self._slots])
            for entry in ((i, j) for i in self._lower[k] for j in self._upper[k]):
                self._slots.setdefault(entry, len(self._slots))
        self.size = len(self._slots)

    def each_entry(self) -> Iterator[tuple[Any, Any, Any]]:
        """Its place, row and column."""
        for place, (row, column) in enumerate(zip(self.plan.rows, self.plan.columns, strict=True)):
            yield place, int(row), int(column)

    def decompose(self, entries: Block, lu: Block) -> Any:
        changes: dict[tuple[int, int], list[Any]] = defaultdict(list)

        def given(entry: tuple[int, int]) -> Any:
            return entries.at(slot) if (slot := self._slots[entry]) < len(self._entries) else 0.0

        def reduced(*entry: Any) -> Any:
            return given(entry) - sum(a * b for a, b in changes[entry])

        is_modest: Any = True
        for k, (lower, upper) in enumerate(zip(self._lower, self._upper, strict=True)):
            lu[self._slots[k, k]] = reciprocal = 1 / reduced(k, k)
            if changes[k, k]:
                growth = sum(absolute(a * b) for a, b in changes[k, k])
                is_modest &= growth <= MAX_GROWTH * absolute(given((k, k)))
            row = {j: reduced(k, j) for j in upper}
            for j, entry in row.items():
                lu[self._slots[k, j]] = entry
            for i in lower:
                lu[self._slots[i, k]] = multiplier = reduced(i, k) * reciprocal
                for j, entry in row.items():
                    changes[i, j].append((multiplier, entry))
        return is_modest

    def substitute(self, lu: Block, b: Block, x: Block, transposed: bool) -> None:
        def entry(i: int, j: int) -> Any:
            return lu.at(self._slots[(j, i) if transposed else (i, j)])

        flip = -1 if transposed else 1
        given, found = (self.plan.pivot_rows.tolist(), self.plan.pivot_columns.tolist())[::flip]
        lower, upper = (self._lower, self._upper)[::flip]
        y: list[Any] = [b.at(i) for i in given]
        for k in range(len(y)):
            y[k] *= entry(k, k) if transposed else 1
            for i in lower[k]:
                y[i] -= entry(i, k) * y[k]
        for k in reversed(range(len(y))):
            for j in reversed(upper[k]):
                y[k] -= entry(k, j) * y[j]
            y[k] *= 1 if transposed else entry(k, k)
            x[found[k]] = y[k]


class Looped:
    """For a large matrix. The pivots come first, then L by columns, then U by rows."""

    def __init__(self, plan: Elimination) -> None:
        self.plan, self._n, self._fill = plan, plan.n, plan.later.nnz
        self.size = self._n + 2 * self._fill
        self._step = np.repeat(np.arange(self._n), np.diff(plan.later.indptr))

    def each_entry(self) -> Iterator[tuple[Any, Any, Any]]:
        rows, columns = Indices(self.plan.rows), Indices(self.plan.columns)
        for place in flow.walk(len(self.plan.rows)):
            yield place, rows[place], columns[place]

    def _parts(self, lu: Block) -> tuple[Block, Block, Block]:
        return lu.memory(), lu[self._n].memory(), lu[self._n + self._fill].memory()

    def _slots(self) -> np.ndarray:
        """Where each of the matrix's entries starts out."""
        (i, j), n = self.plan.steps, self._n
        keys = self._step * n + self.plan.later.indices
        places = np.searchsorted(keys, np.minimum(i, j) * n + np.maximum(i, j))
        return np.where(i == j, i, n + self._fill * (i < j) + places)

    def decompose(self, entries: Block, lu: Block) -> Any:
        """Crout's order: a pivot's column and row take all their updates at once, spread out."""
        arrays.assign(Block.new((self.size,), lu.pointer), np.zeros(()))
        slots = Indices(self._slots())
        for place in flow.walk(len(self.plan.rows)):
            lu[slots[place]] = entries.at(place)

        pattern, (pivots, lower, upper) = self.plan.later, self._parts(lu)
        starts, later = Indices(pattern.indptr), Indices(pattern.indices)
        # The places where earlier steps list each step, and where those lists end.
        mentions = np.argsort(pattern.indices, kind="stable")
        first_mention = Indices(np.searchsorted(pattern.indices[mentions], np.arange(self._n + 1)))
        mention, end = Indices(mentions), Indices(pattern.indptr[self._step[mentions] + 1])
        spread, is_modest = Block.new((self._n, 2)), flow.Variable(True)
        for k in flow.walk(self._n):
            start, stop = starts[k], starts[k + 1]
            for p in flow.walk(stop, start):
                spread[later[p], 0], spread[later[p], 1] = lower.at(p), upper.at(p)
            pivot, growth = flow.Variable(pivots.at(k)), flow.Variable(0.0)
            for m in flow.walk(first_mention[k + 1], first_mention[k]):
                left, above = lower.at(mention[m]), upper.at(mention[m])
                pivot.value -= left * above
                growth.value += absolute(left * above)
                for p in flow.walk(end[m], mention[m] + 1):
                    pair = spread[later[p]]
                    pair[0], pair[1] = (
                        pair.at(0) - lower.at(p) * above,
                        pair.at(1) - left * upper.at(p),
                    )
            is_modest.value &= growth.value <= MAX_GROWTH * absolute(pivots.at(k))
            pivots[k] = reciprocal = 1 / pivot.value
            for p in flow.walk(stop, start):
                lower[p], upper[p] = spread.at(later[p], 0) * reciprocal, spread.at(later[p], 1)
        return is_modest.value

    def substitute(self, lu: Block, b: Block, x: Block, transposed: bool) -> None:
        flip, (pivots, *triangles) = -1 if transposed else 1, self._parts(lu)
        given, found = map(Indices, (self.plan.pivot_rows, self.plan.pivot_columns)[::flip])
        starts, later = Indices(self.plan.later.indptr), Indices(self.plan.later.indices)
        (lower, upper), y = triangles[::flip], Block.new(b.shape)
        for k in flow.walk(self._n):
            y[k] = b.at(given[k])
        for k in flow.walk(self._n):
            entry = y.at(k)
            if transposed:
                y[k] = entry = entry * pivots.at(k)
            for p in flow.walk(starts[k + 1], starts[k]):
                i = later[p]
                y[i] = y.at(i) - lower.at(p) * entry
        for backwards in flow.walk(self._n):
            k = self._n - 1 - backwards
            total = flow.Variable(y.at(k))
            for p in flow.walk(starts[k + 1], starts[k]):
                total.value -= upper.at(p) * y.at(later[p])
            x[found[k]] = y[k] = total.value if transposed else total.value * pivots.at(k)
