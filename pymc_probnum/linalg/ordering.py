"""Orders of elimination that keep a factor sparse.

An order lists the unknowns. It may hold `PADDING`, which takes up a row and stands for none.
"""

from collections.abc import Iterator

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee

PADDING = -1
LEAF_SIZE = 32  # regions this small are not dissected further
MAX_CUTS = 64
BEFORE, AFTER, SEPARATOR = range(3)


def candidates(graph: sparse.csr_array, x: np.ndarray, tile: int) -> Iterator[np.ndarray]:
    """Orders for unknowns at the points `x`, the likeliest to suit a large problem first."""
    if not x.size:
        yield np.empty(0, int)
        return
    if len(x) > 1:
        yield nested_dissection(graph, x, tile)
    # Sweeping along an axis beats Cuthill-McKee on grids, and loses on most other meshes.
    offsets = x - x.min(axis=1, keepdims=True)
    rounded = np.round(offsets / (offsets.max() or 1), 9)  # so that a grid's lines tie
    for axis in range(len(x)):
        yield np.lexsort(np.roll(rounded, axis, 0))
    yield reverse_cuthill_mckee(graph, symmetric_mode=True)


def nested_dissection(graph: sparse.csr_array, x: np.ndarray, tile: int) -> np.ndarray:
    """Cut each region across its length, and number the unknowns along the cut last.

    Separators and leaves are halved further, with no separator, so that each `tile` of consecutive
    unknowns lies close together. Each leaf starts a new tile, or it would couple two regions.
    """
    start, end = sparse.triu(graph, 1).nonzero()
    region = np.zeros(x.shape[1], int)
    group = region  # the same, but no longer divided once it is a leaf or a separator
    is_separator = np.zeros(len(region), bool)
    for _ in range(MAX_CUTS):
        sizes = np.bincount(region)
        if sizes.max() <= tile // 2:
            break
        is_open = ~is_separator & (sizes[region] > LEAF_SIZE)
        side = _halves(x, region, sizes)
        crosses = is_open[start] & (region[start] == region[end]) & (side[start] != side[end])
        # The cut edges' ends on either side would separate it. Take those that are fewer.
        ends = np.unique(np.r_[start[crosses], end[crosses]])
        before, after = (np.bincount(region[ends], side[ends] == s) for s in (BEFORE, AFTER))
        fewer = np.where(before < after, BEFORE, AFTER)
        side[ends[side[ends] == fewer[region[ends]]]] = SEPARATOR
        is_separator |= side == SEPARATOR
        region, group = _divided(region, side), _divided(group, side * is_open)

    order = np.argsort(region, kind="stable")
    starts_leaf = (np.diff(group[order], prepend=0) > 0) & ~is_separator[order]
    firsts = np.flatnonzero(starts_leaf)
    return np.insert(order, np.repeat(firsts, -np.diff(firsts, prepend=0) % tile), PADDING)


def coupled_by_elimination(matrix: sparse.csr_array | sparse.csc_array) -> Iterator[set[int]]:
    """For each unknown, the later ones that it touches in the factor, given those in the matrix."""
    indices, starts = matrix.indices.tolist(), matrix.indptr.tolist()
    inherited: dict[int, set[int]] = {}
    for step in range(matrix.shape[0]):
        later = inherited.pop(step, set()).union(indices[starts[step] : starts[step + 1]])
        later.discard(step)
        if later:  # eliminating an unknown couples all that it touches; the first passes that on
            inherited.setdefault(min(later), set()).update(later)
        yield later


def _halves(x: np.ndarray, region: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """On which side of its region's centre each point lies, along that region's longest axis."""
    offsets = np.array([row - (np.bincount(region, row) / sizes)[region] for row in x])
    variances = np.array([np.bincount(region, row**2) / sizes for row in offsets])
    along = offsets[variances.argmax(axis=0)[region], np.arange(len(region))]
    margin = 1e-6 * np.sqrt(variances.max(axis=0))  # keeps a grid's middle line on one side
    return np.where(along > -margin[region], AFTER, BEFORE)


def _divided(region: np.ndarray, side: np.ndarray) -> np.ndarray:
    """The parts of the regions, numbered in order from 0."""
    parts = 3 * region + side
    return (np.cumsum(np.bincount(parts) > 0) - 1)[parts]
