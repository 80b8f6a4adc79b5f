"""Operations on arrays of fixed shape in generated code.

A small array is a NumPy array of `Value`s and numbers, so that it lives in registers and its
zeros cost nothing. A large one lies in memory and is worked on by loops.
"""

import math
import operator
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np

from . import ir, matrices, vectors
from .array_kinds import (
    Array,
    Lazy,
    Pieces,
    Scattered,
    entry_of,
    is_small,
    require_fit,
    require_shape,
)
from .flow import Variable, count
from .ir import Value, active
from .memory import Block, Shape, is_table, table

_MAX_JOINTS = 16
_LONG = 128  # a shorter vector is quicker to copy than to loop over in pieces


def is_constant(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.dtype != object


def is_zero(array: Array) -> bool:
    return isinstance(array, np.ndarray) and is_constant(array) and not array.any()


def settled(entries: Any) -> np.ndarray:
    """`entries` as an array: of numbers if they are all known, and otherwise of objects."""
    array = np.asarray(entries, dtype=object)
    return array if any(isinstance(x, Value) for x in array.flat) else array.astype(float)


def unrolled(array: Array) -> np.ndarray:
    """The entries as objects, read now."""
    array = resolved(array)
    if isinstance(array, np.ndarray):
        return array.astype(float).astype(object) if is_constant(array) else array
    entries = np.empty(array.shape, object)
    for position in np.ndindex(*array.shape):
        entries[position] = array.at(*position)
    return entries


def scalar(array: Array) -> Any:
    return unrolled(array).item()


def copied(array: Array) -> Block:
    block = Block.new(array.shape)
    assign(block, array)
    return block


def in_memory(array: Array) -> Block:
    if isinstance(array, Block):
        return array
    return table(array) if isinstance(array, np.ndarray) and is_constant(array) else copied(array)


def packed(array: Array) -> Block:
    """`array` in memory, laid out as `Block.new` does."""
    if isinstance(array, Block):
        fresh = Block.new(array.shape, array.pointer)
        if (array.strides, array.lanes) == (fresh.strides, fresh.lanes):
            return array
    return copied(array)


def resolved(array: Array) -> np.ndarray | Block:
    """`array` with any work that was put off done."""
    if isinstance(array, np.ndarray | Block):
        return array
    if not (isinstance(array, Scattered) and isinstance(array.base, np.ndarray)):
        return copied(array)
    if not all(is_constant(at) and isinstance(values, np.ndarray) for at, values in array.terms):
        return copied(array)
    entries = unrolled(array.base).flatten()
    for at, values in array.terms:
        np.add.at(entries, np.asarray(at, int), unrolled(values))
    return settled(entries.reshape(array.shape))


def is_stored(array: Array) -> bool:
    """Whether reading `array` computes nothing."""
    parts = array.parts if isinstance(array, Pieces) else [array]
    return all(isinstance(part, np.ndarray | Block) for part in parts)


def reusable(array: Array) -> Array:
    """`array`, such that reading it again repeats no work."""
    return array if is_stored(array) else resolved(array)


def snapshot(array: Array) -> Array:
    """`array`, in registers if it is small."""
    return settled(unrolled(array)) if is_small(array.shape) else resolved(array)


def _operand(array: Array) -> Any:
    """Something that a loop can read at any position: a number, a Block or a Lazy."""
    array = array if isinstance(array, Lazy) else resolved(array)
    if math.prod(array.shape) == 1:
        return scalar(array)
    if not isinstance(array, np.ndarray):
        return array
    if array.size and (not any(array.strides) or (array == array.flat[0]).all()):
        return scalar(array.flat[:1])
    return in_memory(array)


def positions(shape: Shape) -> Iterator[tuple[Any, ...]]:
    """Visit every position: one by one if there are few, and otherwise in nested loops."""
    is_fixed = not any(isinstance(n, Value) for n in shape)
    return np.ndindex(*shape) if is_fixed and is_small(shape) else _nested(shape)


def pairs(first: Array, second: Array) -> Iterator[tuple[Any, Any]]:
    """Visit each entry of `first`, with that of `second`, which broadcasts to it."""
    a, b = _operand(first), _operand(second)
    for position in positions(first.shape):
        yield entry_of(a, position), entry_of(b, position)


def _nested(shape: Shape) -> Iterator[tuple[Any, ...]]:
    if not shape:
        yield ()
        return
    for i in count(shape[0]):
        for rest in _nested(shape[1:]):
            yield (i, *rest)


def elementwise(function: Callable[..., Any], *arrays: Array) -> Array:
    shape = np.broadcast_shapes(*(array.shape for array in arrays))
    if is_small(shape):
        return _entry_by_entry(function, arrays)
    joints = sorted({joint for x in arrays if isinstance(x, Pieces) for joint in x.joints})
    if len(shape) == 1 and 0 < len(joints) <= _MAX_JOINTS:
        whole = [x if isinstance(x, Pieces) else _operand(x) for x in arrays]
        spans = pairwise(joints)
        return Pieces([elementwise(function, *(_cut(x, *span) for x in whole)) for span in spans])
    return Lazy(shape, function, [_operand(array) for array in arrays])


def _cut(vector: Any, start: int, stop: int) -> Array:
    """A stretch of an operand, or of one of several pieces."""
    if isinstance(vector, Pieces):
        i = bisect_right(vector.joints, start) - 1
        return _cut(vector.parts[i], start - vector.joints[i], stop - vector.joints[i])
    if isinstance(vector, Lazy):
        return elementwise(vector.function, *(_cut(x, start, stop) for x in vector.operands))
    if isinstance(vector, Block):
        return replace(vector, pointer=vector[start].pointer, shape=(stop - start,))
    if isinstance(vector, np.ndarray):
        return vector[start:stop]
    return np.broadcast_to(settled(vector), (stop - start,))


def stretch(vector: Lazy | Pieces, start: int, stop: int) -> Array:
    """Part of a vector that has not been computed yet, which stays that way."""
    inner = [x for x in vector.joints if start < x < stop] if isinstance(vector, Pieces) else []
    parts = [_cut(vector, *span) for span in pairwise([start, *inner, stop])]
    parts = [snapshot(part) if is_small(part.shape) else part for part in parts]
    return concatenated(parts, 0) if inner else parts[0]


def _entry_by_entry(function: Callable[..., Any], arrays: Sequence[Array]) -> np.ndarray:
    entries = np.broadcast_arrays(*map(unrolled, arrays))
    results = [function(*operands) for operands in zip(*(x.flat for x in entries), strict=True)]
    return settled(results).reshape(entries[0].shape)


def _sum(*terms: Any) -> Any:
    return reduce(operator.add, terms)


def add(*arrays: Array) -> Array:
    """A sum that keeps sparse terms sparse."""
    shape = np.broadcast_shapes(*(array.shape for array in arrays))
    if any(array.shape != shape for array in arrays):
        return elementwise(_sum, *arrays)
    terms = [term for array in arrays if isinstance(array, Scattered) for term in array.terms]
    bases = [array.base if isinstance(array, Scattered) else array for array in arrays]
    bases = [base for base in bases if not is_zero(base)] or bases[:1]
    if len(bases) == 1:
        total = bases[0]
    elif all(isinstance(base, np.ndarray) for base in bases):
        total = _entry_by_entry(_sum, bases)
    else:
        total = elementwise(_sum, *bases)
    return Scattered(total, terms) if terms else total


def assign(block: Block, array: Array, accumulate: bool = False) -> None:
    """Store `array` in `block`, or add it to what is there."""
    require_fit(array.shape, block.shape)
    if isinstance(array, Scattered):
        if (
            array.shape != block.shape
            or block.strides != Block.new(block.shape, block.pointer).strides
        ):
            return assign(block, copied(array), accumulate)
        assign(block, array.base, accumulate)
        for at, values in array.terms:
            scatter(block, at, values, accumulate=True)
    elif isinstance(array, Pieces) and block.shape == array.shape:
        for part, span in zip(array.parts, pairwise(array.joints), strict=True):
            assign(_cut(block, *span), part, accumulate)  # type: ignore[arg-type]
    elif isinstance(array, np.ndarray) and (not is_constant(array) or is_small(block.shape)):
        _assign_entries(block, np.broadcast_to(unrolled(array), block.shape), accumulate)
    elif not (accumulate and is_zero(array)):
        operand = _operand(array)
        if any(wide.assign(block, operand, accumulate) for wide in (vectors, matrices)):
            return
        for position in positions(block.shape):
            entry = entry_of(operand, position)
            block[position] = block.at(*position) + entry if accumulate else entry


def _assign_entries(block: Block, entries: np.ndarray, accumulate: bool) -> None:
    has_numbers = not all(isinstance(entry, Value) for entry in entries.flat)
    if has_numbers and not accumulate and not is_small(block.shape):
        assign(block, np.zeros(()))  # one loop, in place of a store for each zero
        accumulate = True
    for position, entry in np.ndenumerate(entries):
        if not accumulate:
            block[position] = entry
        elif not ir.is_number(entry, 0):
            block[position] = block.at(*position) + entry


def update(blocks: Sequence[Block], arrays: Sequence[Array]) -> None:
    """Store each array in its block. They may be computed from the blocks' present contents."""
    for block, array in [(x, _safe_for(x, y)) for x, y in zip(blocks, arrays, strict=True)]:
        if array is not block:
            assign(block, array)


def _safe_for(block: Block, array: Array) -> Array:
    """`array`, such that it reads no memory that may change, but for the entry that it replaces.

    So a change of low rank to a matrix is made in place.
    """

    def detached(x: Any) -> Any:
        if isinstance(x, Lazy) and x.shape == block.shape:
            return replace(x, operands=[*map(detached, x.operands)])
        is_safe = not isinstance(x, Block | Lazy) or x is block or is_table(x)
        return x if is_safe else copied(x)

    is_matrix = isinstance(array, Lazy) and len(block.shape) == 2 and not is_small(block.shape)
    return detached(array) if is_matrix else snapshot(array)


def gather(block: Block, offsets: Array) -> Array:
    """The entries at these distances from the block's pointer; NaN where a distance is NaN."""
    if isinstance(offsets, np.ndarray) and is_constant(offsets):
        if offsets.size and (view := block.view(offsets)) is not None:
            return snapshot(view)
        return elementwise(lambda at: block.memory().at(ir.index(at)), offsets)

    def read(at: Any) -> Any:
        valid = ir.compare("eq", at, at)
        entry = block.memory().at(ir.index(ir.select(valid, at, 0.0)))
        return ir.select(valid, entry, math.nan)

    return elementwise(read, offsets)


def scatter(block: Block, at: Array, values: Array, accumulate: bool) -> None:
    """Store or add `values` at flat positions of a packed block; a NaN position spoils it."""
    lanes = active().module.lanes
    if isinstance(at, np.ndarray) and is_constant(at):
        if not at.size:
            return
        if (view := block.view(at * lanes)) is not None:
            return assign(
                view, resolved(values) if isinstance(values, Scattered) else values, accumulate
            )
    memory = block.memory()
    for target, entry in pairs(at, values):
        if not is_constant(at):
            valid = ir.compare("eq", target, target)
            target, entry = ir.select(valid, target, 0.0), ir.select(valid, entry, math.nan)
        target = ir.index(target) * lanes
        memory[target] = memory.at(target) + entry if accumulate else entry


def rearranged(array: Array, move: Callable[[np.ndarray], np.ndarray]) -> Array:
    """Apply a NumPy function that only moves entries about."""
    if isinstance(array, np.ndarray) or is_small(array.shape):
        entries = unrolled(array).ravel()
        return settled(entries[np.asarray(move(np.arange(entries.size).reshape(array.shape)), int)])
    block = in_memory(resolved(array))
    return gather(block, np.asarray(move(block.offsets()), int))


def concatenated(arrays: Sequence[Array], axis: int) -> Array:
    for array in arrays:
        others = tuple(None if i == axis else n for i, n in enumerate(arrays[0].shape))
        require_shape(array.shape, others, "A part of a concatenation")
    if all(isinstance(x, np.ndarray) and (x.dtype == object or is_small(x.shape)) for x in arrays):
        return settled(np.concatenate([unrolled(array) for array in arrays], axis))
    if len(arrays[0].shape) == 1 and sum(x.shape[0] for x in arrays) >= _LONG:
        parts = [part for x in arrays for part in (x.parts if isinstance(x, Pieces) else [x])]
        return Pieces([resolved(x) if isinstance(x, Scattered) else x for x in parts if x.shape[0]])
    ends = np.cumsum([array.shape[axis] for array in arrays])
    block = Block.new((*arrays[0].shape[:axis], int(ends[-1]), *arrays[0].shape[axis + 1 :]))
    for array, end in zip(arrays, ends, strict=True):
        start = ir.offset(block.pointer, int(end - array.shape[axis]) * block.strides[axis])
        assign(replace(block, pointer=start, shape=array.shape), array)
    return block


def stacked(arrays: Sequence[Array]) -> Array:
    return concatenated([rearranged(array, lambda at: at[None]) for array in arrays], 0)


def reduced(
    combine: Callable[[Any, Any], Any], start: float, array: Array, axes: Sequence[int]
) -> Array:
    """Fold `array` along `axes`. Its last axis makes the innermost loop."""
    kept = [axis for axis in range(len(array.shape)) if axis not in axes]
    shape = tuple(array.shape[axis] for axis in kept)
    if isinstance(array, np.ndarray) or is_small(array.shape):
        rows = unrolled(array).transpose(*kept, *axes).reshape(math.prod(shape), -1)
        totals = [reduce(combine, row) if row.size else start for row in rows]
        return settled(totals).reshape(shape)
    operand = _operand(array)
    if axes and (found := vectors.fold(combine, start, operand, array.shape)) is not None:
        return settled(found)
    result = Block.new(shape)
    assign(result, np.array(start))
    for outer in _nested(array.shape[:-1]):
        if len(outer) in axes:
            target = tuple(outer[axis] for axis in kept)
            total = Variable(result.at(*target))
            for i in count(array.shape[-1]):
                total.value = combine(total.value, entry_of(operand, (*outer, i)))
            result[target] = total.value
        else:
            for i in count(array.shape[-1]):
                target = tuple((*outer, i)[axis] for axis in kept)
                result[target] = combine(result.at(*target), entry_of(operand, (*outer, i)))
    return snapshot(result)


def fold(combine: Callable[[Any, Any], Any], start: float, array: Array) -> Any:
    return scalar(reduced(combine, start, array, range(len(array.shape))))


def total(array: Array) -> Any:
    return fold(operator.add, 0.0, array)
