"""Sparse linear systems inside a step.

The pivots are chosen in advance, so one may turn out poor. The factorisation notices that. It then
moves all pivots off zero, and each solve is refined against the true matrix until its backward
error is that of rounding. If that fails the solution is NaN, and never merely wrong. This is the
static pivoting of Li and Demmel's SuperLU_DIST.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from pytensor.gradient import disconnected_type
from pytensor.graph import Apply, Variable
from pytensor.graph.replace import _vectorize_node
from pytensor.tensor import TensorVariable

from pymc_probnum.compiler import arrays, flow, ir
from pymc_probnum.compiler.arrays import Array
from pymc_probnum.compiler.functions import Function, Map, like, placeholder, shaped
from pymc_probnum.compiler.lowering import GeneratedOp
from pymc_probnum.compiler.memory import Block, Indices, table
from pymc_probnum.compiler.scalars import absolute, larger, smaller

from . import dense_lu
from .elimination import Elimination
from .lu_layouts import Looped, Mixed, WrittenOut

_WRITE_OUT_UP_TO = 1500  # products and entries
_MIXED_UP_TO = 6000  # entries in each triangle
_SHIFT = 2.0**-28  # of a pivot, by about the square root of the rounding error
_BACKWARD_ERROR, _MAX_REFINEMENTS = 2.0**-43, 12
_STRICT_REFINEMENTS = 4  # after these, a row may also carry the rounding of the largest


class SparseLU:
    """Writes the routines for one pattern. The factors' last entry says whether to refine.

    Loops over the short and uneven rows of a pattern that `is_network` are slow.
    """

    def __init__(self, plan: Elimination, is_network: bool = False) -> None:
        self.plan = plan
        is_small = plan.n_products + len(plan.rows) <= _WRITE_OUT_UP_TO
        is_middling = is_network and plan.later.nnz <= _MIXED_UP_TO
        self.layout = (WrittenOut if is_small else Mixed if is_middling else Looped)(plan)
        self.size = self.layout.size + 1

    def _call(self, write: Callable, *blocks: Block, **settings: Any) -> Any:
        """Call the routine that `write` writes, which it does only the first time."""
        module, key = ir.active().module, (self, write, *settings.items())
        if key not in module.memo:
            with ir.Routine(module, len(blocks), stays_apart=True) as module.memo[key]:
                own = map(Block.new, (x.shape for x in blocks), module.memo[key].arguments)
                if (result := write(*own, **settings)) is not None:
                    flow.finish(result)
        return module.memo[key](*(block.pointer for block in blocks))

    def factor(self, entries: Array) -> tuple[Block, Block]:
        matrix, lu = arrays.packed(entries), Block.new((self.size,))
        lu[self.size - 1] = is_poor = ~ir.flag(self._call(self.layout.decompose, matrix, lu))
        with flow.when(flow.rarely(is_poor)):
            self._call(self._decompose_shifted, matrix, lu)
        ir.active().hidden_cost += 4 * self.plan.n_products
        return matrix, lu

    def _decompose_shifted(self, entries: Block, lu: Block) -> None:
        (i, j), rows = self.plan.steps, Indices(self.plan.rows)
        shifted, largest = arrays.copied(entries), arrays.copied(np.zeros(self.plan.n))
        for place in flow.walk(len(i)):
            largest[rows[place]] = larger(largest.at(rows[place]), absolute(entries.at(place)))
        # Unequal shifts, so that a pivot cannot cancel again.
        shifts = table(_SHIFT * np.random.default_rng(0).uniform(1, 2, self.plan.n))
        pivots = Indices(np.flatnonzero(i == j))
        for k in flow.walk(self.plan.n):
            place = pivots[k]
            shifted[place] = entries.at(place) + shifts.at(k) * smaller(largest.at(rows[place]), 1)
        self._call(self.layout.decompose, shifted, lu)

    def solve(self, entries: Array, lu: Array, b: Array, transposed: bool) -> Array:
        x, given = Block.new(b.shape), map(arrays.packed, (entries, lu, b))
        self._call(self._solve, *given, x, transposed=transposed)
        return arrays.snapshot(x)

    def _solve(self, entries: Block, lu: Block, b: Block, x: Block, transposed: bool) -> None:
        self._call(self.layout.substitute, lu, b, x, transposed=transposed)
        with flow.when(flow.rarely(lu.at(self.size - 1) > 0)):
            self._call(self._refine, entries, lu, b, x, transposed=transposed)
        ir.active().hidden_cost += 4 * self.size

    def _refine(self, entries: Block, lu: Block, b: Block, x: Block, transposed: bool) -> None:
        n, (residual, size, change) = self.plan.n, (Block.new(b.shape) for _ in range(3))
        rows, columns = map(Indices, (self.plan.rows, self.plan.columns)[:: 1 - 2 * transposed])
        for attempt in flow.walk(_MAX_REFINEMENTS):
            for i in flow.walk(n):
                residual[i], size[i] = b.at(i), absolute(b.at(i))
            largest, is_solved = flow.Variable(0.0), flow.Variable(True)
            for place in flow.walk(len(self.plan.rows)):
                i, term = rows[place], entries.at(place) * x.at(columns[place])
                residual[i], size[i] = residual.at(i) - term, size.at(i) + absolute(term)
                largest.value = larger(largest.value, absolute(term))
            floor = ir.select(attempt < _STRICT_REFINEMENTS, 0.0, 2.0**-52 * largest.value) + 1e-300
            for i in flow.walk(n):
                is_solved.value &= absolute(residual.at(i)) <= _BACKWARD_ERROR * size.at(i) + floor
            with flow.when(is_solved.value):
                flow.finish(0)
            self._call(self.layout.substitute, lu, residual, change, transposed=transposed)
            for i in flow.walk(n):
                x[i] = x.at(i) + change.at(i)
        arrays.assign(x, np.array(np.nan))

    def outer(self, left: Array, right: Array) -> Block:
        """The entries of `left right^T` that lie in the pattern."""
        result = Block.new(self.plan.rows.shape)
        self._call(self._outer, arrays.packed(left), arrays.packed(right), result)
        return result

    def _outer(self, left: Block, right: Block, result: Block) -> None:
        for place, row, column in self.layout.each_entry():
            result[place] = left.at(row) * right.at(column)


class SparseFactor(dense_lu.Factor):
    """From the matrix's entries, to themselves and the factors."""

    __props__ = ("solver",)

    def __init__(self, solver: SparseLU) -> None:
        self.solver = solver

    def make_node(self, entries: TensorVariable) -> Apply:
        return Apply(self, [entries], [like(entries), placeholder(self.solver.size)])

    def lower(self, arguments: Sequence[Array], used: Sequence[bool]) -> list[Array]:
        return list(self.solver.factor(arguments[0]))


class SparseSolve(dense_lu.Solve):
    __props__ = ("solver", "transposed")

    def __init__(self, solver: SparseLU, transposed: bool = False) -> None:
        self.solver, self.transposed = solver, transposed

    def make_node(self, entries: TensorVariable, lu: TensorVariable, b: TensorVariable) -> Apply:
        b = shaped(b, (self.solver.plan.n,))
        return Apply(self, [entries, lu, b], [like(b)])

    def pullback(self, inputs: list, outputs: list, cotangents: list) -> list[Variable]:
        (entries, lu, _), (x,) = inputs, outputs
        adjoint = SparseSolve(self.solver, not self.transposed)(entries, lu, cotangents[0])
        left, right = (x, adjoint) if self.transposed else (adjoint, x)
        return [-_OuterInPattern(self.solver)(left, right), disconnected_type(), adjoint]

    def lower(self, arguments: Sequence[Array], used: Sequence[bool]) -> list[Array]:
        entries, lu, b = arguments
        return [self.solver.solve(entries, lu, b, self.transposed)]


class _OuterInPattern(GeneratedOp):
    def __init__(self, solver: SparseLU) -> None:
        self.solver = solver

    def make_node(self, left: TensorVariable, right: TensorVariable) -> Apply:
        return Apply(self, [left, right], [placeholder(len(self.solver.plan.rows))])

    def lower(self, arguments: Sequence[Array], used: Sequence[bool]) -> list[Array]:
        return [self.solver.outer(*arguments)]


@_vectorize_node.register(SparseSolve)
def _solve_each_row(op: SparseSolve, node: Apply, *inputs: TensorVariable) -> list[Variable]:
    if inputs[2].ndim == 1:
        return [op(*inputs)]
    one = [like(var) for var in node.inputs]
    return [Map(Function(one, [op(*one)]), [False, False, True], [True])(*inputs)]
