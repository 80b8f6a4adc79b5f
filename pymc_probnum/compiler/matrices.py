"""Works on a matrix that is not small in wide instructions, as `vectors` does on a vector."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from . import flow, ir, vectors
from .array_kinds import Lazy, entry_of, is_small
from .ir import Unsupported, Value, active
from .memory import Block

WIDTH = 8  # doubles in the widest registers


def assign(block: Block, operand: Any, accumulate: bool) -> bool:
    """Does nothing, and says so, where it does not apply."""
    shape = block.shape
    is_fixed = len(shape) == 2 and not any(isinstance(n, Value) for n in (*shape, *block.strides))
    if not is_fixed or is_small(shape) or active().module.lanes > 1:
        return False
    if _is_transposed(operand) and operand.shape == shape and not accumulate:
        return block.strides[1] == 1 and _transpose(block, operand)

    def write() -> bool:
        entries = _along_rows(operand)
        if _is_packed(block, shape) and _is_packed(entries, shape):
            return vectors.assign(_flat(block), _flat(entries), accumulate)
        for i in flow.walk(shape[0]):
            if not vectors.assign(block[i], _row(entries, i), accumulate):
                raise Unsupported("a row that is short or scattered")
        return True

    return bool(vectors.attempt(write))


def _is_transposed(x: Any) -> bool:
    is_matrix = isinstance(x, Block) and len(x.shape) == 2 and min(x.shape) >= WIDTH
    return is_matrix and x.strides[0] == 1 and x.strides[1] != 1


def _is_packed(x: Any, shape: tuple[int, int]) -> bool:
    if isinstance(x, Lazy):
        return x.shape == shape and all(_is_packed(part, shape) for part in x.operands)
    return not isinstance(x, Block) or (x.shape, x.strides) == (shape, (shape[1], 1))


def _flat(x: Any) -> Any:
    if isinstance(x, Lazy):
        return Lazy((math.prod(x.shape),), x.function, [*map(_flat, x.operands)])
    return Block.over(x.pointer, (math.prod(x.shape),)) if isinstance(x, Block) else x


def _row(x: Any, i: Any) -> Any:
    if not isinstance(x, Block | Lazy) or len(x.shape) == 1:
        return x
    if x.shape[1] == 1:
        return entry_of(x, (i, 0))
    if isinstance(x, Lazy):
        return Lazy(x.shape[1:], x.function, [_row(part, i) for part in x.operands])
    return x[0 if x.shape[0] == 1 else i]


def _along_rows(x: Any) -> Any:
    """`x`, with a copy in place of each matrix whose columns lie along memory."""
    if isinstance(x, Lazy):
        return Lazy(x.shape, x.function, [*map(_along_rows, x.operands)])
    if _is_transposed(x):
        _transpose(copy := Block.new(x.shape), x)
        return copy
    return x


def windows(length: int) -> Iterator[tuple[Any, Any]]:
    """The start of each stretch of `WIDTH`, and how much of it the one before has covered.

    The last is moved back, so as to end with the whole.
    """
    for window in flow.walk(math.ceil(length / WIDTH)):
        start, last = window * WIDTH, length - WIDTH
        overlap = ir.select(start > last, start - last, 0) if length % WIDTH else 0
        yield start - overlap, overlap


def without_first(n: Any, x: Any) -> Any:
    """`x`, with zero in its first `n` lanes."""
    if ir.is_number(n, 0):
        return x
    numbers = Value(f"<{', '.join(f'i64 {lane}' for lane in range(WIDTH))}>", ir.INDEX, wide=True)
    return ir.select(numbers < n, 0.0, x)


def _interleaved(a: Value, b: Value, run: int) -> list[Value]:
    """Swaps each second `run` of lanes in `a` with the run before it in `b`."""
    first = [lane if lane // run % 2 == 0 else WIDTH + lane - run for lane in range(WIDTH)]
    second = [lane + run for lane in first]
    return [vectors.shuffled(ir.typed(a), ir.typed(b), picks) for picks in (first, second)]


def _transpose(target: Block, source: Block) -> bool:
    """Copy a matrix whose columns lie along memory to one whose rows do, tile by tile."""
    with vectors.lanes(WIDTH):
        for i, _ in windows(target.shape[0]):
            for j, _ in windows(target.shape[1]):
                tile = [ir.load(source[i, j + k].pointer, wide=True) for k in range(WIDTH)]
                for run in (1, 2, 4):
                    for k in (k for k in range(WIDTH) if not k & run):
                        tile[k], tile[k + run] = _interleaved(tile[k], tile[k + run], run)
                for k, row in enumerate(tile):
                    ir.store(target[i + k, j].pointer, row, wide=True)
    return True


def row_sums(result: Block, length: int, term: Callable[[Any, Any], Value]) -> None:
    """Set each `result[i]` to the sum of a row, whose entries from `j` on are `term(i, j)`.

    The lanes of eight rows are added up together, which takes a third of the shuffles.
    """
    with vectors.lanes(WIDTH):
        for i, _ in windows(result.shape[0]):
            totals = [flow.Variable(0.0, wide=True) for _ in range(WIDTH)]
            for j, overlap in windows(length):
                for k, total in enumerate(totals):
                    total.value += without_first(overlap, term(i + k, j))
            sums = [total.value for total in totals]
            for run in (1, 2, 4):
                pairs = zip(sums[::2], sums[1::2], strict=True)
                sums = [sum(_interleaved(a, b, run)) for a, b in pairs]
            ir.store(result[i].pointer, sums[0], wide=True)
