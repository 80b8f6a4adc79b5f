"""The pivots of a sparse LU factorisation and where it is not zero, fixed by the pattern alone."""

from array import array
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import min_weight_full_bipartite_matching
from scipy.sparse.linalg import spilu

from .ordering import coupled_by_elimination

MAX_FILL = 10_000_000  # entries in each triangle


@dataclass(frozen=True, eq=False)
class Elimination:
    """Step `k` pivots on `pivot_rows[k], pivot_columns[k]`. All else is numbered by steps.

    Attributes:
        rows, columns: Those of the matrix's entries, in its own numbering.
        later: Row `k` lists the later steps in the pivot's column of L, or in its row of U.
    """

    rows: np.ndarray
    columns: np.ndarray
    pivot_rows: np.ndarray
    pivot_columns: np.ndarray
    later: sparse.csr_array

    @classmethod
    def plan(
        cls, n: int, rows: np.ndarray, columns: np.ndarray, is_firm: np.ndarray
    ) -> "Elimination | None":
        """None if the pattern is singular, or fills in past `MAX_FILL`.

        `is_firm` marks the entries that make the best pivots.
        """
        partner = _matching(n, rows, columns, is_firm)
        if partner is None:
            return None
        graph = sparse.csr_array((np.ones(len(rows)), (partner[rows], columns)), (n, n))
        graph = graph + graph.T
        order = _minimum_degree(graph)
        if (filled := _fill(sparse.triu(graph[order][:, order], 1, "csr"))) is None:
            return None
        # Steps of one height in the elimination tree do not wait for one another.
        later, heights = filled
        by_height = np.argsort(heights, kind="stable")
        later, order = later[by_height][:, by_height].sorted_indices(), order[by_height]
        return cls(rows, columns, np.argsort(partner)[order], order, later)

    @property
    def n(self) -> int:
        return len(self.pivot_rows)

    @cached_property
    def n_products(self) -> int:
        """How many a factorisation takes."""
        return int((np.diff(self.later.indptr).astype(int) ** 2).sum())

    @cached_property
    def steps(self) -> tuple[np.ndarray, np.ndarray]:
        """For each entry, the step that takes its row, and the one that takes its column."""
        return np.argsort(self.pivot_rows)[self.rows], np.argsort(self.pivot_columns)[self.columns]


def _matching(
    n: int, rows: np.ndarray, columns: np.ndarray, is_firm: np.ndarray
) -> np.ndarray | None:
    """The column of each row's pivot."""
    if np.count_nonzero(is_firm & (rows == columns)) == n:
        return np.arange(n)
    costs = sparse.csr_array((1.0 + 2 * ~is_firm + (rows != columns), (rows, columns)), (n, n))
    try:
        return min_weight_full_bipartite_matching(costs)[1]
    except ValueError:
        return None


def _minimum_degree(graph: sparse.csr_array) -> np.ndarray:
    """SuperLU's order, from a factorisation that drops everything. Hubs slow it, and go last."""
    n = graph.shape[0]
    is_hub = np.diff(graph.indptr) > 10 * np.sqrt(n)
    rest = np.flatnonzero(~is_hub)
    if len(rest):
        dominant = sparse.csc_array(graph[rest][:, rest] + 1e3 * n * sparse.eye_array(len(rest)))
        options = {"permc_spec": "MMD_AT_PLUS_A", "options": {"SymmetricMode": True}}
        rest = rest[np.argsort(spilu(dominant, 1.0, diag_pivot_thresh=0, **options).perm_c)]
    return np.concatenate([rest, np.flatnonzero(is_hub)])


def _fill(upper: sparse.csr_array) -> tuple[sparse.csr_array, list[int]] | None:
    """The factor's pattern, and each step's height in the elimination tree."""
    heights = [0] * upper.shape[0]
    filled, ends = array("i"), [0]
    for step, later in enumerate(coupled_by_elimination(upper)):
        if later:
            parent = min(later)
            heights[parent] = max(heights[parent], heights[step] + 1)
        filled.extend(later)
        ends.append(len(filled))
        if len(filled) + len(later) ** 2 // 2 > MAX_FILL:  # those will all be coupled in turn
            return None
    return sparse.csr_array((np.ones(len(filled), bool), filled, ends), upper.shape), heights
