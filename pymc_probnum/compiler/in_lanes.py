"""Applies a function to the rows of arrays, with a row in each vector lane."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from . import arrays, ir, vectors
from .arrays import Array
from .matrices import WIDTH, windows, without_first
from .memory import Block, Shape
from .products import product

_LONGEST = 256  # entries; a longer row fills the lanes by itself

# From a row of each argument, and the memory for each stacked result, to the results.
type OfRows = Callable[[list[Block], list[Block | None]], Sequence[Array]]


def map_in_lanes(
    write: OfRows, arguments: Sequence[Array], shapes: Sequence[Shape], stacked: Sequence[bool]
) -> list[Array] | None:
    """Results of these `shapes`, stacked or else summed; None where lanes do not serve."""
    is_short = all(math.prod(x) <= _LONGEST for x in [*shapes, *(x.shape[1:] for x in arguments)])
    if arguments[0].shape[0] < WIDTH or not is_short or ir.active().module.lanes > 1:
        return None
    return vectors.attempt(partial(_mapped, write, arguments, shapes, stacked))


def _mapped(
    write: OfRows, arguments: Sequence[Array], shapes: Sequence[Shape], stacked: Sequence[bool]
) -> list[Array]:
    """The axis of rows comes last in memory, so the columns of a matrix need no copy."""
    n_rows, given = arguments[0].shape[0], [arrays.packed(_moved(x, 0, -1)) for x in arguments]
    results = [
        Block.new((*shape, n_rows)) if is_stacked else arrays.copied(np.zeros((*shape, WIDTH)))
        for shape, is_stacked in zip(shapes, stacked, strict=True)
    ]
    with vectors.lanes(WIDTH):
        for first, overlap in windows(n_rows):
            targets = [
                _rows(x, first) if s else None for x, s in zip(results, stacked, strict=True)
            ]
            parts = write([_rows(x, first) for x in given], targets)
            for result, target, part in zip(results, targets, parts, strict=True):
                if target is None:
                    fresh = arrays.elementwise(partial(without_first, overlap), part)
                    arrays.assign(_rows(result, 0), fresh, accumulate=True)
                elif part is not target:
                    arrays.assign(target, part)
    return [_moved(x, -1, 0) if s else _lane_sums(x) for x, s in zip(results, stacked, strict=True)]


def _rows(block: Block, first: int | ir.Value) -> Block:
    pointer = ir.offset(block.pointer, first)
    return Block(pointer, block.shape[:-1], block.strides[:-1], range(WIDTH))


def _moved(array: Array, source: int, target: int) -> Array:
    return arrays.rearranged(array, lambda at: np.moveaxis(at, source, target))


def _lane_sums(block: Block) -> Array:
    *shape, _ = block.shape
    sums = product(Block.over(block.pointer, (math.prod(shape), WIDTH)), np.ones(WIDTH))
    return arrays.rearranged(sums, lambda at: at.reshape(shape))
