"""Matrix products in generated code."""

import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse

from .arrays import (
    Array,
    Scattered,
    copied,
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
from .flow import count

_TILE = 4
_SPARSE_SHARE = 0.1  # below this share of nonzeros, a constant matrix is applied entry by entry


def _transposed(matrix: Any) -> Any:
    return matrix.T if sparse.issparse(matrix) else rearranged(matrix, np.transpose)


def _is_sparse(matrix: Any) -> bool:
    if is_constant(matrix):
        return np.count_nonzero(matrix) < _SPARSE_SHARE * matrix.size
    return sparse.issparse(matrix)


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
    # The innermost loop vectorises if it is long and runs along memory.
    if columns < 4 and rows > columns and left.strides[0] < left.strides[1]:
        return _transposed(_dense_product(_transposed(right), _transposed(left)))
    if columns == 1 or (rows == 1 and right.strides[0] < right.strides[1]):
        factors = rearranged(left, lambda x: x[:, None]), _transposed(right)
        return reduced(operator.add, 0.0, elementwise(operator.mul, *factors), [2])
    right, result = packed(right), copied(np.zeros((rows, columns)))
    for some_rows in tiles(rows):
        for some_inner in tiles(inner):
            weights = [[left.at(i, k) for k in some_inner] for i in some_rows]
            for j in count(columns):
                entries = [right.at(k, j) for k in some_inner]
                sums = [
                    sum(map(operator.mul, row, entries), result.at(i, j))
                    for i, row in zip(some_rows, weights, strict=True)
                ]
                for i, total in zip(some_rows, sums, strict=True):
                    result[i, j] = total
    return snapshot(result)


def tiles(n: int) -> Iterator[list[Any]]:
    """Indices a few at a time, so that each number that is loaded is used several times."""
    if n >= _TILE:
        for tile in count(n // _TILE):
            yield [tile * _TILE + i for i in range(_TILE)]
    if n % _TILE:
        yield list(range(n - n % _TILE, n))
