"""The kernels that factorise any matrix with a symmetric pattern, in the tiles of a `Tiling`.

A matrix that is symmetric and positive definite gets Cholesky's factor, in the first half of the
storage. Any other gets `L U` by tiles, with `L` there and `U.T` in the second half. The diagonal
tiles of `L` are the identity, so their place holds `-inv(D).T`, for the diagonal tiles `D` of `U`.
Pivots are chosen only within those, so whoever solves must check the residual.

The entries are blocks `(slot, component, component)`. The slots are the nodes, then the pairs of
nodes in one direction, then the same pairs in the other.
"""

import numpy as np
from numba.extending import register_jitable

from pymc_probnum.backends.interrupts import new_watch, raise_if_interrupted
from pymc_probnum.backends.numba_op import NUMBA_OPTIONS, compiled_apart

from . import cholesky
from .tile_products import subtract_product, subtract_tile_products, subtract_transposed_product
from .tiling import SIDE, TILE

# The storage ends with these two.
IS_CHOLESKY, ERROR = -2, -1
ASYMMETRY = 1e-13  # that is taken for rounding, as a share of the diagonal

# A tiling's order, starts and columns; each entry's place in the storage; each slot's two nodes.
type Plan = tuple[np.ndarray, ...]


@register_jitable(**NUMBA_OPTIONS)
def _invert(tiles: np.ndarray, t: int, pair: np.ndarray) -> bool:
    """Replace tile `t` by minus its transposed inverse, by Gauss and Jordan's elimination."""
    for i in range(SIDE):
        for j in range(SIDE):
            pair[i, j], pair[i, SIDE + j] = tiles[t, j, i], -1.0 * (i == j)
    for j in range(SIDE):
        best = j
        for i in range(j + 1, SIDE):
            best = i if abs(pair[i, j]) > abs(pair[best, j]) else best
        if not abs(pair[best, j]) > 0:
            return False
        scale = 1 / pair[best, j]
        for k in range(2 * SIDE):
            pair[best, k], pair[j, k] = pair[j, k], scale * pair[best, k]
        for i in range(SIDE):
            multiple = pair[i, j] * (i != j)
            for k in range(2 * SIDE):
                pair[i, k] -= multiple * pair[j, k]
    for i in range(SIDE):
        for j in range(SIDE):
            tiles[t, i, j] = pair[i, SIDE + j]
    return True


@compiled_apart
def _eliminate(tiles: np.ndarray, starts: np.ndarray, tile_columns: np.ndarray) -> bool:
    """Overwrite a matrix with its factors, row by row. With `V = U.T` and sums over `k < c`:

    `L[r, c] = (A[r, c] - sum(L[r, k] @ V[c, k].T)) @ inv(D[c])`
    `V[r, c] = A[c, r].T - sum(V[r, k] @ L[c, k].T)`
    """
    half, spare, n_rows = len(tiles) // 2, len(tiles) - 1, len(starts) - 1
    latest = np.full(n_rows, -1)  # each column's last tile so far
    pairs, work = np.empty((n_rows, 2), np.intp), np.empty((SIDE, 2 * SIDE))
    watch = new_watch()
    for row in range(n_rows):
        start, diagonal = np.intp(starts[row]), np.intp(starts[row + 1]) - 1
        for t in range(start, diagonal + 1):
            column = tile_columns[t]
            latest[column] = t
            pivot, count = np.intp(starts[column + 1]) - 1, 0
            for b in range(np.intp(starts[column]), pivot):
                pairs[count, 0], pairs[count, 1] = latest[tile_columns[b]], half + b
                count += pairs[count, 0] >= start  # kept only if this row has a tile there too
            subtract_tile_products(tiles, t, pairs, count)
            raise_if_interrupted(watch, 2 * (count + 1) * SIDE * TILE)
            if t < diagonal:
                for k in range(count):
                    pairs[k, 0] += half
                    pairs[k, 1] -= half
                subtract_tile_products(tiles, half + t, pairs, count)
                cholesky.divide_by_pivot(tiles, t, pivot, spare, pairs)
        if not _invert(tiles, diagonal, work):
            return False
    return True


@compiled_apart
def solve(plan: Plan, storage: np.ndarray, load: np.ndarray, transposed: bool) -> np.ndarray:
    """The solution, which is zero where a value is prescribed."""
    order, starts, tile_columns = plan[:3]
    tiles, out = storage.reshape(-1, SIDE, SIDE), np.zeros(len(load))
    if storage[IS_CHOLESKY]:
        cholesky.solve_once((order, starts, tile_columns, tiles), load, out)
        return out
    half, n_rows = len(tiles) // 2, len(starts) - 1
    work = np.zeros(2 * len(order))  # the second half is the first, divided by `D`
    for i in range(len(order)):
        if order[i] < len(load):
            work[i] = load[order[i]]
    lower, upper, shift = (half, 0, n_rows) if transposed else (0, half, 0)
    for row in range(n_rows):
        diagonal = np.intp(starts[row + 1]) - 1
        for t in range(np.intp(starts[row]), diagonal):
            subtract_product(work, row, tiles, lower + t, shift + tile_columns[t])
        if transposed:
            subtract_product(work, n_rows + row, tiles, diagonal, row)
    for row in range(n_rows - 1, -1, -1):
        diagonal = np.intp(starts[row + 1]) - 1
        if not transposed:
            subtract_transposed_product(work, n_rows + row, tiles, diagonal, row)
        for t in range(np.intp(starts[row]), diagonal):
            column = shift + tile_columns[t]
            subtract_transposed_product(work, column, tiles, upper + t, n_rows + row)
    for i in range(len(order)):
        if order[i] < len(out):
            out[order[i]] = work[len(order) + i]
    return out


@register_jitable(**NUMBA_OPTIONS)
def _is_symmetric(plan: Plan, entries: np.ndarray, n_nodes: int, scales: np.ndarray) -> bool:
    rows, columns = plan[4:]
    n_pairs, m = (len(entries) - n_nodes) // 2, entries.shape[1]
    for slot in range(n_nodes + n_pairs):
        mirror = slot if slot < n_nodes else slot + n_pairs
        for c in range(m):
            for d in range(m):
                gap = abs(entries[slot, c, d] - entries[mirror, d, c])
                if gap * scales[rows[slot] * m + c] * scales[columns[slot] * m + d] > ASYMMETRY:
                    return False
    return True


@register_jitable(**NUMBA_OPTIONS)
def _lay_out(plan: Plan, entries: np.ndarray, size: int, storage: np.ndarray) -> None:
    """Leaves out the entries that belong beyond the end of `storage`."""
    order, starts, _, targets = plan[:4]
    values = entries.ravel()
    for i in range(len(storage)):
        storage[i] = 0.0
    for k in range(len(targets)):
        if targets[k] < len(storage):
            storage[targets[k]] = values[k]
    for i in range(len(order)):
        if order[i] >= size:
            storage[TILE * (starts[i // SIDE + 1] - 1) + (SIDE + 1) * (i % SIDE)] = 1.0


@compiled_apart
def factorise(plan: Plan, entries: np.ndarray, n_nodes: int, storage: np.ndarray) -> float:
    """Fills `storage`. Returns a solve's relative error: NaN or large for a singular matrix."""
    order, starts, tile_columns, _, rows, columns = plan
    m, tiles = entries.shape[1], storage.reshape(-1, SIDE, SIDE)
    size, half = n_nodes * m, len(tiles) // 2
    # A known solution, in which every unknown counts alike whatever its units.
    known, load = np.zeros(size), np.zeros(size)
    for unknown in order:
        if unknown < size:
            diagonal = abs(entries[unknown // m, unknown % m, unknown % m])
            known[unknown] = 1 / np.sqrt(diagonal) if diagonal > 0 else 1.0
    for slot in range(len(entries)):
        for c in range(m):
            for d in range(m):
                load[rows[slot] * m + c] += entries[slot, c, d] * known[columns[slot] * m + d]

    is_cholesky = _is_symmetric(plan, entries, n_nodes, known)
    if is_cholesky:
        _lay_out(plan, entries, size, storage[: TILE * half])
        is_cholesky = cholesky.eliminate(tiles[:half], starts, tile_columns)
    if not is_cholesky:
        _lay_out(plan, entries, size, storage)
        if not _eliminate(tiles, starts, tile_columns):
            storage[ERROR] = np.nan
            return np.nan
    storage[IS_CHOLESKY] = is_cholesky
    solved, squares = solve(plan, storage, load, False), 0.0
    for i in range(size):
        squares += (solved[i] / known[i] - 1) ** 2 if known[i] else 0.0
    storage[ERROR] = np.sqrt(squares / size)
    return storage[ERROR]
