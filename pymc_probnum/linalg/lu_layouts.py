"""Ways to write a sparse LU factorisation: statement by statement, and as loops over tables.

All keep L with a unit diagonal, and the reciprocals of the pivots. `decompose` returns whether its
growth was modest: whether, for each pivot, all that was subtracted from it is less than
`MAX_GROWTH` times what stood there. That test has none of the units of the rows or the columns.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from pymc_probnum.compiler import arrays, flow
from pymc_probnum.compiler.ir import Routine, active
from pymc_probnum.compiler.memory import Block, Indices
from pymc_probnum.compiler.scalars import absolute

from .elimination import Elimination

MAX_GROWTH = 1000
_ONE_ROUTINE_UP_TO, _STRETCH = 600, 300  # entries of the factors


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
        """Down the rows and up again. Each step is a row, and the other rows that it reads."""
        lower, upper = (self._lower, self._upper)[:: -1 if transposed else 1]
        earlier: list[list[int]] = [[] for _ in lower]
        for k, rows in enumerate(lower):
            for i in rows:
                earlier[i].append(k)
        steps = [(k, others, True) for k, others in enumerate(earlier)]
        steps += [(k, others[::-1], False) for k, others in enumerate(upper)][::-1]
        blocks = lu, b, x, Block.new(b.shape)
        if self.size <= _ONE_ROUTINE_UP_TO:
            return self._substitute(steps, transposed, *blocks)
        # LLVM's time grows faster than a routine's length.
        stretch = np.cumsum([2 + len(others) for _, others, _ in steps]) // _STRETCH
        for _, own in groupby(zip(stretch, steps, strict=True), key=lambda pair: pair[0]):
            with Routine(active().module, len(blocks), stays_apart=True) as routine:
                given = map(Block.new, (block.shape for block in blocks), routine.arguments)
                self._substitute([step for _, step in own], transposed, *given)
            routine(*(block.pointer for block in blocks))

    def _substitute(self, steps: Sequence[tuple], transposed: bool, *blocks: Block) -> None:
        def entry(i: int, j: int) -> Any:
            return lu.at(self._slots[(j, i) if transposed else (i, j)])

        def current(k: int) -> Any:
            return known[k] if k in known else y.at(k)

        (lu, b, x, y), known = blocks, dict[int, Any]()
        given, found = (self.plan.pivot_rows, self.plan.pivot_columns)[:: -1 if transposed else 1]
        for k, others, is_downwards in steps:
            total = b.at(int(given[k])) if is_downwards else current(k)
            for j in others:
                total -= entry(k, j) * current(j)
            y[k] = known[k] = total * entry(k, k) if is_downwards == transposed else total
            if not is_downwards:
                x[int(found[k])] = known[k]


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

    def slots(self, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        """Where the entries at these steps lie in the factors."""
        n, keys = self._n, self._step * self._n + self.plan.later.indices
        places = np.searchsorted(keys, np.minimum(i, j) * n + np.maximum(i, j))
        return np.where(i == j, i, n + self._fill * (i < j) + places)

    def decompose(self, entries: Block, lu: Block) -> Any:
        """Crout's order: a pivot's column and row take all their updates at once, spread out."""
        arrays.assign(Block.new((self.size,), lu.pointer), np.zeros(()))
        slots = Indices(self.slots(*self.plan.steps))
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


class Mixed(WrittenOut):
    """For a middling matrix. A step makes dozens of solves, and only they are written out."""

    def __init__(self, plan: Elimination) -> None:
        super().__init__(plan)
        self._looped = Looped(plan)
        slots = self._looped.slots(*np.transpose([*self._slots]))
        self._slots = dict(zip(self._slots, slots.tolist(), strict=True))
        self.size = self._looped.size

    def each_entry(self) -> Iterator[tuple[Any, Any, Any]]:
        return self._looped.each_entry()

    def decompose(self, entries: Block, lu: Block) -> Any:
        return self._looped.decompose(entries, lu)
