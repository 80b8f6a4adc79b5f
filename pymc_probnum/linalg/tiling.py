"""Where a sparse Cholesky factor is not zero, in square tiles: the symbolic factorisation."""

from array import array
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from .ordering import PADDING, candidates
from .sparse_ops import Pattern

SIDE = 8
TILE = SIDE * SIDE
MAX_FACTOR_BYTES = 16e9
TILE_COST = 6  # of storing a tile and solving with it, in products of two tiles


@dataclass(frozen=True, eq=False)
class Tiling:
    """The lower triangle of a factor, by rows of tiles. Each row ends with its diagonal tile.

    Attributes:
        order: The degree of freedom in each row of the factor; the pattern's size for padding.
        starts: How many tiles come before each row, and then how many there are.
        columns: Each tile's column.
        targets: Where each entry of the pattern is stored. Tiles are stored by columns. One spare
            tile follows the last, and takes the entries of prescribed values.
    """

    order: np.ndarray
    starts: np.ndarray
    columns: np.ndarray
    targets: np.ndarray

    @classmethod
    def cheapest(cls, pattern: Pattern, free: np.ndarray, locations: np.ndarray) -> "Tiling":
        """In whichever order of the unknowns `free` needs the least work."""
        best, least = None, np.inf
        for order in candidates(pattern.graph()[free][:, free], locations[:, free], SIDE):
            order = np.pad(order, (0, -len(order) % SIDE), constant_values=PADDING)
            order = np.append(free, pattern.size)[order]
            if (found := _fill(pattern, order, least)) is not None:
                least, best = found[0], (order, found[1])
        if best is None:
            raise ValueError(
                f"The factor for {len(free):,} unknowns needs more than the limit of "
                f"{MAX_FACTOR_BYTES / 1e9:g} GB. Use a coarser mesh."
            )
        return cls._laid_out(pattern, *best)

    @classmethod
    def _laid_out(cls, pattern: Pattern, order: np.ndarray, tiles: sparse.csr_array) -> "Tiling":
        is_kept, i, j = _positions(pattern, order)
        n = tiles.shape[0]
        keys = np.repeat(np.arange(n), np.diff(tiles.indptr)) * n + tiles.indices
        tile = np.searchsorted(keys, i // SIDE * n + j // SIDE)
        targets = np.full(len(is_kept), TILE * tiles.nnz)
        targets[is_kept] = TILE * tile + SIDE * (j % SIDE) + i % SIDE
        return cls(order, tiles.indptr, tiles.indices, targets)

    @property
    def length(self) -> int:
        return TILE * (len(self.columns) + 1)


def _positions(pattern: Pattern, order: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Which off-diagonal entries couple two unknowns, and their rows and columns in the factor."""
    position = np.full(pattern.size + 1, -1)
    position[order] = np.arange(len(order))
    ends = position[pattern.rows], position[pattern.columns]
    i, j = np.maximum(*ends), np.minimum(*ends)
    return j >= 0, i[j >= 0], j[j >= 0]


def _fill(
    pattern: Pattern, order: np.ndarray, limit: float
) -> tuple[float, sparse.csr_array] | None:
    """The cost of factorising in this order and the factor's tiles, unless it reaches `limit`."""
    _, i, j = _positions(pattern, order)
    n = len(order) // SIDE
    matrix = sparse.csc_array((np.ones(len(i), bool), (i // SIDE, j // SIDE)), shape=(n, n))
    rows, starts = matrix.indices.tolist(), matrix.indptr.tolist()
    inherited: dict[int, set[int]] = {}
    filled, ends, cost = array("i"), [0], 0.0
    for column in range(n):
        below = inherited.pop(column, set()).union(rows[starts[column] : starts[column + 1]])
        below.discard(column)
        if below:  # eliminating a column couples all its rows; the first of them passes that on
            inherited.setdefault(min(below), set()).update(below)
        filled.extend([column, *below])
        ends.append(len(filled))
        cost += (len(below) + 1) * (len(below) / 2 + TILE_COST)
        if cost >= limit or 8 * TILE * len(filled) > MAX_FACTOR_BYTES:
            return None
    return cost, sparse.csc_array((np.ones(len(filled), bool), filled, ends), shape=(n, n)).tocsr()
