"""Dense linear systems inside a step.

LAPACK is not used. It cannot skip zeros, and OpenBLAS's threaded LU takes more than half a megabyte
of stack at each level, which a sampler's threads may not have.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_type
from pytensor.graph import Apply, Variable
from pytensor.graph.replace import _vectorize_node
from pytensor.tensor import TensorVariable

from pymc_probnum.compiler import arrays, flow, ir
from pymc_probnum.compiler.arrays import Array
from pymc_probnum.compiler.functions import like, placeholder, shaped
from pymc_probnum.compiler.lowering import GeneratedOp
from pymc_probnum.compiler.memory import Block
from pymc_probnum.compiler.products import product, tiles
from pymc_probnum.compiler.scalars import absolute, larger

_INVERT_UP_TO = 2  # Cramer's rule is stable this far, and needs no pivots
_UNROLL_UP_TO = 10
# A swap computes one state from another's equation, and so buries a tiny state in the rounding
# error of a large one. As in sparse solvers, the diagonal is kept unless it is far too small.
_DIAGONAL_BONUS = 1000


def _between(n: int, start: Any, stop: Any) -> Iterable[Any]:
    return range(start, stop) if n <= _UNROLL_UP_TO else flow.count(stop, start)


def _call_shared(write: Callable[..., None], *blocks: Block) -> None:
    """Call `write`'s routine for this size of system, writing it only the first time."""
    module = ir.active().module
    key = (write, blocks[0].shape)
    if key not in module.memo:
        with ir.Routine(module, len(blocks)) as module.memo[key]:
            write(*map(Block.new, (b.shape for b in blocks), module.memo[key].arguments))
    module.memo[key](*(block.pointer for block in blocks))


def _decompose(lu: Block, order: Block) -> None:
    """LU with threshold pivoting, in place, keeping the reciprocals of the pivots.

    It takes a panel of a few columns at a time, so that the rest is read once for each panel.
    """
    n = lu.shape[0]
    arrays.assign(order, np.arange(n))
    is_unrolled, columns = n <= _UNROLL_UP_TO, replace(lu, strides=lu.strides[::-1])
    for panel in [list(range(n))] if is_unrolled else tiles(n):
        bottom = 0  # the panel holds only zeros from this row down
        for position, k in enumerate(panel):
            bottom = n if is_unrolled else larger(bottom, _end_of_nonzeros(columns[k], k + 1))
            _swap_in_pivot(lu, order, k, bottom)
            lu[k, k] = reciprocal = 1 / lu.at(k, k)
            pivot_row = [(j, lu.at(k, j)) for j in panel[position + 1 :]]
            for i in _between(n, k + 1, bottom):
                with flow.when(is_unrolled or ir.flag(lu.at(i, k))):
                    lu[i, k] = multiplier = lu.at(i, k) * reciprocal
                    for j, entry in pivot_row:
                        lu[i, j] = lu.at(i, j) - multiplier * entry
        if not ir.is_number(panel[-1], n - 1):
            _update_right_of(panel, lu, bottom)
    ir.active().hidden_cost += n**3


def _swap_in_pivot(lu: Block, order: Block, k: Any, bottom: Any) -> None:
    n = lu.shape[0]
    best, largest = flow.Variable(k), flow.Variable(_DIAGONAL_BONUS * absolute(lu.at(k, k)))
    for i in _between(n, k + 1, bottom):
        size = absolute(lu.at(i, k))
        with flow.when(flow.rarely(size > largest.value)):
            best.value, largest.value = i, size
    row = best.value
    with flow.when(ir.compare("ne", row, k)):
        order[k], order[row] = order.at(row), order.at(k)
        for j in _between(n, 0, n):
            lu[k, j], lu[row, j] = lu.at(row, j), lu.at(k, j)


def _update_right_of(panel: Sequence[Any], lu: Block, bottom: Any) -> None:
    """Skipping zeros makes a banded matrix cost n^2 rather than n^3."""
    start = panel[-1] + 1
    end = reduce(larger, [_end_of_nonzeros(lu[k], start) for k in panel])

    def eliminate(i: Any, pivots: Sequence[Any]) -> None:
        multipliers = [lu.at(i, k) for k in pivots]
        with flow.when(sum(map(absolute, multipliers))):
            for j in flow.count(end, start):
                terms = (m * lu.at(k, j) for m, k in zip(multipliers, pivots, strict=True))
                lu[i, j] = lu.at(i, j) - sum(terms)

    for position in range(1, len(panel)):
        eliminate(panel[position], panel[:position])
    for i in flow.count(bottom, start):
        eliminate(i, panel)


def _end_of_nonzeros(row: Block, start: Any) -> Any:
    end = flow.Variable(row.shape[0])
    with flow.loop() as leave_if:
        leave_if((end.value <= start) | ir.compare("ne", row.at(end.value - 1), 0))
        end.value -= 1
    return end.value


def _row_times(row: Block, x: Block, start: Any, stop: Any) -> Any:
    total = flow.Variable(0.0, wide=x.lanes is not None)
    for j in _between(x.shape[0], start, stop):
        total.value = total.value + row.at(j) * x.at(j)
    return total.value


def _substitute(lu: Block, order: Block, b: Block, x: Block) -> None:
    n = lu.shape[0]
    for i in _between(n, 0, n):
        x[i] = b.at(ir.index(order.at(i))) - _row_times(lu[i], x, 0, i)
    for backwards in _between(n, 0, n):
        i = n - 1 - backwards
        x[i] = (x.at(i) - _row_times(lu[i], x, i + 1, n)) * lu.at(i, i)


def _substitute_transposed(lu: Block, order: Block, b: Block, x: Block) -> None:
    n, y = lu.shape[0], arrays.copied(b)
    for i in _between(n, 0, n):
        y[i] = entry = y.at(i) * lu.at(i, i)
        for j in _between(n, i + 1, n):
            y[j] = y.at(j) - entry * lu.at(i, j)
    for backwards in _between(n, 0, n):
        i = n - 1 - backwards
        x[ir.index(order.at(i))] = entry = y.at(i)
        for j in _between(n, 0, i):
            y[j] = y.at(j) - entry * lu.at(i, j)


def _invert(lu: Block, order: Block, x: Block) -> None:
    """For many right-hand sides: whole rows at a time make loops that vectorise."""
    n = lu.shape[0]

    def eliminate(i: Any, start: Any, stop: Any, scale: Any) -> None:
        row = arrays.copied(x[i])
        for j in flow.count(stop, start):
            arrays.assign(
                row, arrays.elementwise(operator.mul, arrays.settled(-lu.at(i, j)), x[j]), True
            )
        arrays.assign(x[i], arrays.elementwise(operator.mul, arrays.settled(scale), row))

    arrays.assign(x, np.zeros(()))
    for i in flow.count(n):
        x[i, ir.index(order.at(i))] = 1.0
        eliminate(i, 0, i, 1.0)
    for backwards in flow.count(n):
        i = n - 1 - backwards
        eliminate(i, i + 1, n, lu.at(i, i))


def factor(matrix: Array) -> tuple[Array, Array]:
    n = matrix.shape[0]
    if n > _INVERT_UP_TO:
        lu, order = arrays.copied(matrix), Block.new((n,))
        _call_shared(_decompose, lu, order)
        return lu, order
    if n == 1:
        return arrays.settled([[1 / ir.real(arrays.scalar(matrix))]]), np.zeros(n)
    (a, b), (c, d) = arrays.unrolled(matrix)
    scale = 1 / (a * d - b * c)
    return arrays.settled([[d * scale, -b * scale], [-c * scale, a * scale]]), np.zeros(n)


def solve(lu: Array, order: Array, b: Array, transposed: bool = False) -> Array:
    """Solve for the vector `b`, or for each of its rows."""
    if lu.shape[0] <= _INVERT_UP_TO:
        return product(b, lu if transposed else arrays.rearranged(lu, np.transpose))
    if len(b.shape) == 2:
        inverse = Block.new(lu.shape)
        _call_shared(_invert, *map(arrays.packed, (lu, order)), inverse)
        return product(b, inverse if transposed else arrays.rearranged(inverse, np.transpose))
    factors, given, x = [*map(arrays.packed, (lu, order))], arrays.packed(b), Block.new(b.shape)
    _call_shared(_substitute_transposed if transposed else _substitute, *factors, given, x)
    return arrays.snapshot(x)


class Factor(GeneratedOp):
    """A factorisation, opaque but for `Solve`. Its cotangent stands for that of the matrix."""

    __props__: tuple[str, ...] = ()

    def make_node(self, matrix: TensorVariable) -> Apply:
        return Apply(self, [matrix], [like(matrix), placeholder(matrix.type.shape[0])])

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[True, False]]

    def pullback(self, inputs: list, outputs: list, cotangents: list) -> list[Variable]:
        return cotangents[:1]

    def lower(self, arguments: Sequence[Array], used: Sequence[bool]) -> list[Array]:
        return list(factor(arguments[0]))


class Solve(GeneratedOp):
    __props__: tuple[str, ...] = ("transposed",)

    def __init__(self, transposed: bool = False) -> None:
        self.transposed = transposed

    def make_node(self, lu: TensorVariable, order: TensorVariable, b: TensorVariable, /) -> Apply:
        b = shaped(b, (*b.type.shape[:-1], *order.type.shape))
        return Apply(self, [lu, order, b], [like(b)])

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[True], [False], [True]]

    def pullback(self, inputs: list, outputs: list, cotangents: list) -> list[Variable]:
        (lu, order, _), (x,) = inputs, outputs
        adjoint = Solve(not self.transposed)(lu, order, shaped(cotangents[0], x.type.shape))
        left, right = (x, adjoint) if self.transposed else (adjoint, x)
        outer = left[:, None] * right if x.ndim == 1 else pt.dot(left.T, right)
        return [-outer, disconnected_type(), adjoint]

    def lower(self, arguments: Sequence[Array], used: Sequence[bool]) -> list[Array]:
        lu, order, b = arguments
        return [solve(lu, order, b, self.transposed)]


@_vectorize_node.register(Solve)
def _solve_rows(op: Solve, node: Apply, *inputs: TensorVariable) -> Apply:
    return op.make_node(*inputs)
