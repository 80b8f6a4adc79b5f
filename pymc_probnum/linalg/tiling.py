"""Where a sparse Cholesky factor is not zero, in square tiles: the symbolic factorisation."""

from array import array
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from .ordering import PADDING, candidates, coupled_by_elimination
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
        order, tiles = best
        tiling = cls(order, tiles.indptr, tiles.indices, np.empty(0))
        ends = _positions(order, pattern.size, pattern.rows, pattern.columns)
        return replace(tiling, targets=tiling._places(np.maximum(*ends), np.minimum(*ends)))

    def places(self, size: int, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Where the entries of any matrix are stored: those above the tiles in a second half."""
        i, j = _positions(self.order, size, rows, columns)
        is_above = (i >= 0) & (i // SIDE < j // SIDE)
        return self._places(*np.where(is_above, [j, i], [i, j])) + self.length * is_above

    def _places(self, i: np.ndarray, j: np.ndarray) -> np.ndarray:
        n = len(self.starts) - 1
        keys = np.repeat(np.arange(n), np.diff(self.starts)) * n + self.columns
        tile = np.searchsorted(keys, i // SIDE * n + j // SIDE)
        places = TILE * tile + SIDE * (j % SIDE) + i % SIDE
        return np.where(np.minimum(i, j) < 0, TILE * len(self.columns), places)

    @property
    def length(self) -> int:
        return TILE * (len(self.columns) + 1)


def _positions(order: np.ndarray, size: int, *unknowns: np.ndarray) -> list[np.ndarray]:
    """Their rows in the factor, or -1 if they are prescribed."""
    position = np.full(size + 1, -1)
    position[order] = np.arange(len(order))
    return [position[x] for x in unknowns]


def _fill(
    pattern: Pattern, order: np.ndarray, limit: float
) -> tuple[float, sparse.csr_array] | None:
    """The cost of factorising in this order and the factor's tiles, unless it reaches `limit`."""
    ends = _positions(order, pattern.size, pattern.rows, pattern.columns)
    i, j = np.maximum(*ends), np.minimum(*ends)
    i, j = i[j >= 0], j[j >= 0]
    n = len(order) // SIDE
    matrix = sparse.csc_array((np.ones(len(i), bool), (i // SIDE, j // SIDE)), shape=(n, n))
    filled, stops, cost = array("i"), [0], 0.0
    for column, below in enumerate(coupled_by_elimination(matrix)):
        filled.extend([column, *below])
        stops.append(len(filled))
        cost += (len(below) + 1) * (len(below) / 2 + TILE_COST)
        if cost >= limit or 8 * TILE * len(filled) > MAX_FACTOR_BYTES:
            return None
    return cost, sparse.csc_array((np.ones(len(filled), bool), filled, stops), shape=(n, n)).tocsr()
