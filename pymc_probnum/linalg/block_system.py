"""Plans the factorisation of matrices that have a small block for each pair of neighbours."""

from dataclasses import dataclass

import numpy as np

from .sparse_ops import Pattern
from .tiling import Tiling


@dataclass(frozen=True, eq=False)
class BlockSystem:
    """What the kernels in `lu.py` need. The unknowns are numbered node by node.

    Attributes:
        rows, columns: Each slot's two nodes.
        targets: Where each entry of each slot is stored.
    """

    tiling: Tiling
    rows: np.ndarray
    columns: np.ndarray
    targets: np.ndarray

    @classmethod
    def of(cls, pattern: Pattern, is_free: np.ndarray, locations: np.ndarray) -> "BlockSystem":
        """`is_free` has a row for each node and a column for each component."""
        nodes, m = np.arange(pattern.size), is_free.shape[1]
        rows = np.r_[nodes, pattern.rows, pattern.columns]
        columns = np.r_[nodes, pattern.columns, pattern.rows]
        c, d = np.divmod(np.arange(m * m), m)
        i, j = (m * rows[:, None] + c).ravel(), (m * columns[:, None] + d).ravel()
        whole = Pattern(m * pattern.size, i[i > j], j[i > j])
        tiling = Tiling.cheapest(whole, np.flatnonzero(is_free), locations.repeat(m, axis=1))
        return cls(tiling, rows, columns, tiling.places(whole.size, i, j))

    @property
    def plan(self) -> list[np.ndarray]:
        tiling = self.tiling
        return [tiling.order, tiling.starts, tiling.columns, self.targets, self.rows, self.columns]
