"""Orders of elimination that keep a Cholesky factor sparse."""

import numpy as np
from scipy import sparse


def nested_dissection(graph: sparse.csr_array, x: np.ndarray) -> np.ndarray:
    """An order with little fill: cut each region across its length, and number the cut last."""
    start, end = graph.nonzero()
    path = np.zeros(x.shape[1], "int64")  # a digit for each cut: before it, after it, or on it
    is_open = np.ones(x.shape[1], bool)
    for _ in range(39):  # as many digits as fit
        nodes = np.flatnonzero(is_open)
        if not len(nodes):
            break
        _, region, sizes = np.unique(path[nodes], return_inverse=True, return_counts=True)
        offsets = np.array(
            [row - (np.bincount(region, row) / sizes)[region] for row in x[:, nodes]]
        )
        spreads = np.array([np.bincount(region, row**2) / sizes for row in offsets])
        along = offsets[spreads.argmax(axis=0)[region], np.arange(len(nodes))]
        side = np.zeros_like(path)
        side[nodes] = along > -1e-6 * np.sqrt(spreads.max(axis=0))[region]
        side[end[is_open[start] & is_open[end] & (side[start] < side[end])]] = 2
        is_open[nodes] = (side[nodes] < 2) & (sizes[region] > 8)
        path = 3 * path + side
    return np.argsort(path, kind="stable")
