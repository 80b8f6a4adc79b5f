"""Small operations on arrays in generated code, which the loop's modules share."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from pymc_probnum.compiler import arrays, flow, ir
from pymc_probnum.compiler.arrays import Array, elementwise
from pymc_probnum.compiler.memory import Block
from pymc_probnum.compiler.scalars import absolute, fast_maximum, is_finite


def shared_block(*shape: int) -> Block:
    """Scratch memory that is the same in every vector lane."""
    return Block.over(ir.allocate(int(np.prod(shape))), shape)


def entries(*vectors: Array) -> Iterator[tuple[Any, list[Any]]]:
    """Each position, and the vectors' entries there: one loop, for a body that writes several."""
    stored = [arrays.resolved(x) for x in vectors]
    if arrays.is_small(stored[0].shape):
        yield from enumerate(map(list, zip(*map(arrays.unrolled, stored), strict=True)))
        return
    blocks = [arrays.in_memory(x) for x in stored]
    for i in flow.count(stored[0].shape[0]):
        yield i, [block.at(i) for block in blocks]


def prefetch(block: Block) -> None:
    """Start to load a packed block into the processor's caches, if it is large."""
    if not arrays.is_small(block.shape):
        for line in flow.walk(math.prod(block.shape) // ir.CACHE_LINE):
            address = ir.offset(block.pointer, line * ir.CACHE_LINE)
            to_read_soon = (ir.Value(flag, ir.INT32) for flag in ("0", "3", "1"))
            ir.call("void", "llvm.prefetch.p0", address, *to_read_soon)


def all_finite(array: Array) -> Any:
    return is_finite(arrays.total(array))


def holds_anywhere(test: Callable[..., Any], *operands: Array) -> Any:
    count = arrays.total(elementwise(lambda *entries: ir.real(test(*entries)), *operands))
    return ir.compare("gt", count, 0)


def largest(array: Array) -> Any:
    return arrays.fold(fast_maximum, 0.0, elementwise(absolute, array))


def inner(a: Array, b: Array) -> Any:
    return arrays.total(elementwise(lambda x, y: x * y, a, b))


def scaled(factor: Any, array: Array) -> Array:
    return elementwise(lambda a, x: a * x, arrays.settled(factor), array)


def apply_masks(blocks: Sequence[Block], masks: Sequence[Array]) -> None:
    pairs = zip(blocks, masks, strict=True)
    arrays.update(blocks, [elementwise(lambda x, mask: x * mask, *pair) for pair in pairs])


def one_hot(n: int, position: Any, value: Any = 1.0) -> Array:
    """The zeros are selected, not multiplied, so that they stay zero beside a NaN."""
    return elementwise(
        lambda i, at, x: ir.select(ir.compare("eq", i, at), x, 0.0),
        np.arange(n, dtype=float),
        arrays.settled(ir.real(position)),
        arrays.settled(value),
    )


def blend(weights: Sequence[Any], points: Sequence[Array], from_first: bool = True) -> Array:
    """A sum of points whose weights add up to 1, or to 0 if it is not `from_first`.

    It is taken over their differences from the first, so a constant comes out exact.
    """

    def entry(first: Any, *others: Any) -> Any:
        terms = (w * (x - first) for w, x in zip(weights[1:], others, strict=True))
        return sum(terms, first if from_first else 0.0)

    return elementwise(entry, *points)
