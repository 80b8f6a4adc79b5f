"""The block Lanczos method, for a symmetric matrix that is known only by its products."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

type Product = Callable[[np.ndarray], np.ndarray]  # from rows to rows

MAX_RANK, MAX_ENTRIES = 2000, 200_000_000


class Krylov(NamedTuple):
    """`basis @ A = matrix @ basis`, but for `remainder`, which the last rows lack."""

    basis: np.ndarray
    matrix: np.ndarray
    remainder: np.ndarray


def max_rank(size: int) -> int:
    return min(size, MAX_RANK, MAX_ENTRIES // size)


def lanczos(product: Product, start: np.ndarray, rng: np.random.Generator) -> Iterator[Krylov]:
    """Ever larger spaces, each with as many more orthonormal rows as `start` has."""
    limit = max_rank(start.shape[1])
    basis, matrix = np.empty((limit, start.shape[1])), np.zeros((limit, limit))
    remainder, n = start, 0
    while n < limit:
        block = _orthonormal(remainder[: limit - n], basis[:n], rng)
        new, n = slice(n, n + len(block)), n + len(block)
        basis[new], images = block, product(block)
        matrix[new, :n] = coupling = images @ basis[:n].T
        matrix[:n, new] = coupling.T
        matrix[new, new] = (coupling[:, new] + coupling[:, new].T) / 2
        remainder = images - coupling @ basis[:n]
        yield Krylov(basis[:n], matrix[:n, :n], remainder)


def _orthonormal(rows: np.ndarray, basis: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    if not rows.any(axis=1).all():  # the space is invariant, so any direction will do
        rows = rows + ~rows.any(axis=1, keepdims=True) * rng.standard_normal(rows.shape)
    for _ in range(3):  # what is left of a row may be mere rounding error
        lengths = np.linalg.norm(rows, axis=1)
        orthogonal, triangle = np.linalg.qr((rows - rows @ basis.T @ basis).T)
        rows = orthogonal.T
        if (abs(np.diag(triangle)) > lengths / 2).all():
            break
    return rows
