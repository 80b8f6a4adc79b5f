"""Matrix products in generated code."""

import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse

from . import vectors
from .arrays import (
    Array,
    Scattered,
    add,
    elementwise,
    in_memory,
    is_constant,
    is_small,
    packed,
    rearranged,
    reduced,
    resolved,
    settled,
    snapshot,
    unrolled,
)
from .flow import Variable, count, walk
from .ir import active, load, store
from .matrices import WIDTH, row_sums
from .memory import Block

_TILE, _MOST_OUTER_PRODUCTS = 4, 2
_SUMS_AT_ONCE = 8  # vectors: enough to hide the latency of each addition
_SPARSE_SHARE = 0.1  # below this share of nonzeros, a constant matrix is applied entry by entry


def _transposed(matrix: Any) -> Any:
    return matrix.T if sparse.issparse(matrix) else rearranged(matrix, np.transpose)


def _is_sparse(matrix: Any) -> bool:
    if is_constant(matrix):
        return np.count_nonzero(matrix) < _SPARSE_SHARE * matrix.size
    return sparse.issparse(matrix)


def _is_identity(matrix: Any) -> bool:
    return is_constant(matrix) and np.array_equal(matrix, np.eye(len(matrix)))


def product(a: Any, b: Any) -> Array:
    """`a @ b` for vectors and matrices, of which one may be a SciPy sparse matrix."""
    if len(a.shape) == 1:
        return rearranged(product(rearranged(a, lambda x: x[None]), b), lambda x: x[0])
    if len(b.shape) == 1:
        return rearranged(product(a, rearranged(b, lambda x: x[:, None])), lambda x: x[:, 0])
    if a.shape[1] != b.shape[0]:
        raise ValueError(f"Matrices of shapes {a.shape} and {b.shape} cannot be multiplied.")
    if is_small(a.shape) and is_small(b.shape) and is_small((a.shape[0], b.shape[1])):
        a, b = (unrolled(x.toarray() if sparse.issparse(x) else x) for x in (a, b))
        return settled(a @ b)
    if _is_identity(a) or _is_identity(b):
        return b if _is_identity(a) else a
    if _is_sparse(a):
        return _sparse_product(sparse.coo_array(a), b)
    if _is_sparse(b):
        return _transposed(product(_transposed(b), _transposed(a)))
    return _dense_product(a, b)


def _sparse_product(a: sparse.coo_array, b: Array) -> Array:
    shape = (a.shape[0], b.shape[1])
    terms = elementwise(operator.mul, a.data[:, None], rearranged(b, lambda x: x[a.col]))
    targets = np.arange(np.prod(shape)).reshape(shape)[a.row]
    return resolved(Scattered(np.zeros(shape), [(targets, terms)]))


def _dense_product(a: Array, b: Array) -> Array:
    left, right = in_memory(resolved(a)), in_memory(resolved(b))
    (rows, inner), columns = left.shape, right.shape[1]
    if 0 in (rows, inner, columns):
        return _by_entry(left, right)
    if active().module.lanes > 1:
        return snapshot(_in_lanes(left, right) if rows >= columns else _in_lanes(right.T, left.T).T)
    if inner <= _MOST_OUTER_PRODUCTS and columns >= WIDTH:
        return _outer_products(left, packed(right))
    # Wide instructions must run along memory, and for long enough.
    if rows < _TILE and rows < columns and right.strides[0] < right.strides[1]:
        return _transposed(_dense_product(right.T, left.T))
    if columns >= _TILE:
        return snapshot(_weighted_rows(left, packed(right)))
    if rows >= _TILE and left.strides[0] < left.strides[1]:
        return _transposed(_weighted_rows(right.T, packed(left.T)))
    if min(rows, inner) >= WIDTH and left.strides[1] == 1:
        return _transposed(_inner_products(packed(right.T), left))
    return _by_entry(left, right)


def _by_entry(left: Block, right: Block) -> Array:
    factors = rearranged(left, lambda x: x[:, None]), _transposed(right)
    return reduced(operator.add, 0.0, elementwise(operator.mul, *factors), [2])


def _in_lanes(left: Block, right: Block) -> Block:
    """Each entry fills a vector already."""
    result = Block.new((left.shape[0], right.shape[1]))
    for j in count(right.shape[1]):
        for some_rows in tiles(left.shape[0], _SUMS_AT_ONCE):
            totals = [Variable(0.0, wide=True) for _ in some_rows]
            for k in walk(left.shape[1]):
                entry = right.at(k, j)
                for i, total in zip(some_rows, totals, strict=True):
                    total.value += left.at(i, k) * entry
            for i, total in zip(some_rows, totals, strict=True):
                result[i, j] = total.value
    return result


def _outer_products(left: Block, right: Block) -> Array:
    """Left for whatever reads it to compute, as it is seldom needed by itself."""

    def term(k: int) -> Array:
        column, row = rearranged(left, lambda x: x[:, [k]]), rearranged(right, lambda x: x[[k]])
        return elementwise(operator.mul, column, row)

    return add(*map(term, range(right.shape[0])))


def _weighted_rows(left: Block, right: Block) -> Block:
    """`left @ right`. A tile of the result at a time is summed in registers."""
    (rows, inner), columns = left.shape, right.shape[1]
    result, width = Block.new((rows, columns)), WIDTH if columns >= WIDTH else _TILE
    with vectors.lanes(width):
        for starts in _bands(columns, width, _SUMS_AT_ONCE // min(rows, _TILE)):
            for some_rows in tiles(rows):
                totals = [[Variable(0.0, wide=True) for _ in starts] for _ in some_rows]
                for k in walk(inner):
                    entries = [load(right[k, j].pointer, wide=True) for j in starts]
                    for i, own in zip(some_rows, totals, strict=True):
                        weight = left.at(i, k)
                        for total, entry in zip(own, entries, strict=True):
                            total.value += weight * entry
                for i, own in zip(some_rows, totals, strict=True):
                    for j, total in zip(starts, own, strict=True):
                        store(result[i, j].pointer, total.value, wide=True)
    return result


def _bands(length: int, width: int, group: int) -> Iterator[list[Any]]:
    """The starts of vectors that cover a row, about `group` at a time. The last may overlap."""
    starts = [*range(0, length - width, width), length - width]
    n_even = max((len(starts) - 2) // group, 0)
    if n_even:
        yield from ([(band * group + j) * width for j in range(group)] for band in walk(n_even))
    yield starts[n_even * group :]


def _inner_products(few: Block, many: Block) -> Block:
    """`few @ many.T`."""
    result = Block.new((few.shape[0], many.shape[0]))
    for row in range(few.shape[0]):

        def term(i: Any, j: Any, vector: Block = few[row]) -> Any:
            return load(many[i, j].pointer, wide=True) * load(vector[j].pointer, wide=True)

        row_sums(result[row], many.shape[1], term)
    return result


def tiles(n: int, size: int = _TILE) -> Iterator[list[Any]]:
    """Indices a few at a time, so that each number that is loaded is used several times."""
    if n >= size:
        for tile in count(n // size):
            yield [tile * size + i for i in range(size)]
    if n % size:
        yield list(range(n - n % size, n))
