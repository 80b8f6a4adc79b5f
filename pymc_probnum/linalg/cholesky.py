"""The kernels of a sparse Cholesky factorisation, in the tiles of a `Tiling`.

A factor's diagonal tiles hold minus their inverses, which turns every triangular solve into a
product. Its last entry, in the spare tile, is the relative error that rounding leaves in a solve.
"""

import numpy as np
from numba.extending import register_jitable

from pymc_probnum.backends.interrupts import new_watch, raise_if_interrupted
from pymc_probnum.backends.numba_op import NUMBA_OPTIONS, compiled_apart

from .sparse_ops import add_product, require_length
from .tile_products import subtract_product, subtract_tile_products, subtract_transposed_product
from .tiling import SIDE, TILE

TOLERANCE = 1e-6  # for rounding errors, as a share of the solution's largest value
MIN_TOLERANCE = 1e-12  # for one step of many
UNDERFLOW = 1e-280  # a field that has decayed this far has few digits left
MAX_CONTRACTION = 0.5  # iterative refinement must at least halve the error each time
SOLVE_COST = 8  # in arithmetic operations, for each entry of the factor

type Tiled = tuple[np.ndarray, ...]  # a tiling's order, starts and columns, and the tiles


@register_jitable(**NUMBA_OPTIONS)
def _invert_factor(tiles: np.ndarray, t: int, spare: int) -> bool:
    """Replace tile `t` by minus the inverse of its Cholesky factor, if it has one."""
    for j in range(SIDE):
        if not tiles[t, j, j] > 0:
            return False
        scale = 1 / np.sqrt(tiles[t, j, j])
        for i in range(SIDE):
            tiles[spare, j, i] = tiles[t, j, i] * scale if i > j else 0.0
        # Columns before j hold the inverse so far, and those after it what remains to factorise.
        for k in range(SIDE):
            if k == j:
                for i in range(SIDE):
                    tiles[t, j, i] = scale * tiles[spare, j, i]
                tiles[t, j, j] = -scale
                continue
            if k < j:
                tiles[t, k, j] *= scale
            multiple = tiles[t, k, j] if k < j else tiles[spare, j, k]
            for i in range(SIDE):
                tiles[t, k, i] -= multiple * tiles[spare, j, i]
    return True


@register_jitable(**NUMBA_OPTIONS, inline="always")
def divide_by_pivot(tiles: np.ndarray, t: int, pivot: int, spare: int, pairs: np.ndarray) -> None:
    """`tiles[t] = -tiles[t] @ tiles[pivot].T`."""
    for j in range(SIDE):
        for i in range(SIDE):
            tiles[spare, j, i] = tiles[t, j, i]
            tiles[t, j, i] = 0.0
    pairs[0, 0], pairs[0, 1] = spare, pivot
    subtract_tile_products(tiles, t, pairs, 1)


@compiled_apart
def eliminate(tiles: np.ndarray, starts: np.ndarray, tile_columns: np.ndarray) -> bool:
    """Overwrite a matrix with its factor, row by row, if it is positive definite.

    `L[r, c] = (A[r, c] - sum(L[r, k] @ L[c, k].T for k < c)) @ inv(L[c, c]).T`
    """
    spare, n_rows = len(tiles) - 1, len(starts) - 1
    latest = np.full(n_rows, -1)  # each column's last tile so far
    pairs = np.empty((n_rows, 2), np.intp)
    watch = new_watch()
    for row in range(n_rows):
        start, diagonal = np.intp(starts[row]), np.intp(starts[row + 1]) - 1
        for t in range(start, diagonal + 1):
            column = tile_columns[t]
            latest[column] = t
            pivot, count = np.intp(starts[column + 1]) - 1, 0
            for b in range(np.intp(starts[column]), pivot):
                pairs[count, 0], pairs[count, 1] = latest[tile_columns[b]], b
                count += pairs[count, 0] >= start  # kept only if this row has a tile there too
            subtract_tile_products(tiles, t, pairs, count)
            raise_if_interrupted(watch, (count + 1) * SIDE * TILE)
            if t < diagonal:
                divide_by_pivot(tiles, t, pivot, spare, pairs)
        if not _invert_factor(tiles, diagonal, spare):
            return False
    return True


@compiled_apart
def solve_once(factor: Tiled, load: np.ndarray, out: np.ndarray) -> None:
    """Forward substitution from the first half of `work` into the second, and then back."""
    order, starts, tile_columns, tiles = factor
    n_rows = len(starts) - 1
    work = np.zeros(2 * len(order))
    for i in range(len(order)):
        if order[i] < len(load):
            work[i] = load[order[i]]
    for row in range(n_rows):
        diagonal = np.intp(starts[row + 1]) - 1
        for t in range(np.intp(starts[row]), diagonal):
            subtract_product(work, row, tiles, t, n_rows + tile_columns[t])
        subtract_product(work, n_rows + row, tiles, diagonal, row)
    for i in range(len(order)):
        work[i] = 0.0
    for row in range(n_rows - 1, -1, -1):
        diagonal = np.intp(starts[row + 1]) - 1
        subtract_transposed_product(work, row, tiles, diagonal, n_rows + row)
        for t in range(diagonal - 1, np.intp(starts[row]) - 1, -1):
            subtract_transposed_product(work, n_rows + tile_columns[t], tiles, t, row)
    for i in range(len(order)):
        if order[i] < len(out):
            out[order[i]] = work[i]


@register_jitable(**NUMBA_OPTIONS)
def _largest_difference(x: np.ndarray, y: np.ndarray) -> float:
    """NaN if any difference is."""
    largest, total = 0.0, 0.0
    for i in range(len(x)):
        largest = max(largest, abs(x[i] - y[i]))
        total += x[i] - y[i]
    return np.nan if np.isnan(total) else largest


@register_jitable(**NUMBA_OPTIONS)
def factorise(
    order: np.ndarray,
    starts: np.ndarray,
    tile_columns: np.ndarray,
    targets: np.ndarray,
    rows: np.ndarray,
    columns: np.ndarray,
    entries: np.ndarray,
) -> np.ndarray:
    """The factor. Its error is NaN unless the matrix is finite and positive definite.

    Rounding does most harm to the level of a region that conducts far better than its way to the
    boundary. So the error is measured by solving for a constant, whose load is known accurately.
    """
    size = len(entries) - len(rows)
    storage = np.zeros(TILE * (len(tile_columns) + 1))
    tiles = storage.reshape(len(tile_columns) + 1, SIDE, SIDE)
    diagonal, ones = np.empty(size), np.zeros(size)
    for i in range(size):
        diagonal[i] = entries[i]
    for k in range(len(rows)):
        entry = entries[size + k]
        storage[targets[k]] = entry
        diagonal[rows[k]] -= entry
        diagonal[columns[k]] -= entry
    for row in range(len(starts) - 1):
        for j in range(SIDE):
            unknown = order[SIDE * row + j]
            tiles[starts[row + 1] - 1, j, j] = diagonal[unknown] if unknown < size else 1.0
            if unknown < size:
                ones[unknown] = 1.0

    error = np.nan
    if np.isfinite(diagonal.sum()) and eliminate(tiles, starts, tile_columns):
        load, solved = np.zeros(size), np.zeros(size)
        add_product(rows, columns, entries, ones, load)
        solve_once((order, starts, tile_columns, tiles), load, solved)
        error = _largest_difference(solved, ones)
    storage[-1] = error
    return storage


@register_jitable
def step_tolerance(steps: int) -> float:
    """The errors of coupled steps add up."""
    return max(TOLERANCE / max(steps, 1), MIN_TOLERANCE)


def solve(
    order: np.ndarray,
    starts: np.ndarray,
    tile_columns: np.ndarray,
    storage: np.ndarray,
    rows: np.ndarray,
    columns: np.ndarray,
    entries: np.ndarray,
    coupling: np.ndarray,
    loads: np.ndarray,
) -> np.ndarray:
    """The kernel of `CholeskySolve`."""
    size, error = loads.shape[1], storage[-1]
    require_length(len(entries), size + len(rows))
    if len(coupling):
        require_length(len(coupling), len(entries))
    if not error < MAX_CONTRACTION:
        return np.full(loads.shape, np.nan)
    tiles = np.ascontiguousarray(storage).reshape(len(tile_columns) + 1, SIDE, SIDE)
    factor, matrix = (order, starts, tile_columns, tiles), (rows, columns, entries)
    tolerance = step_tolerance(len(loads) if len(coupling) else 1)
    out, load = np.zeros(loads.shape), np.empty(size)
    watch = new_watch()
    for step in range(len(loads)):
        raise_if_interrupted(watch, SOLVE_COST * len(storage))
        for i in range(size):
            load[i] = loads[step, i]
        if step and len(coupling):
            add_product(rows, columns, coupling, out[step - 1], load)
        solve_once(factor, load, out[step])
        if error > tolerance and not refine(factor, matrix, load, out[step], tolerance):
            return np.full(loads.shape, np.nan)
    return out


@compiled_apart
def refine(factor: Tiled, matrix: tuple, load: np.ndarray, x: np.ndarray, tolerance: float) -> bool:
    """Iterative refinement of `x`, and whether it reached the tolerance."""
    rows, columns, entries = matrix
    excess, correction = np.empty(len(x)), np.zeros(len(x))
    previous, watch = np.inf, new_watch()
    while True:
        raise_if_interrupted(watch, SOLVE_COST * factor[3].size)
        for i in range(len(x)):
            excess[i] = -load[i]
        add_product(rows, columns, entries, x, excess)
        solve_once(factor, excess, correction)
        change, largest = 0.0, 0.0
        for i in range(len(x)):
            x[i] -= correction[i]
            change, largest = max(change, abs(correction[i])), max(largest, abs(x[i]))
        if change <= tolerance * largest + UNDERFLOW:
            return True
        if not change < MAX_CONTRACTION * previous:
            # What remains is random, so over many steps it grows only like their square root.
            return change <= np.sqrt(tolerance * TOLERANCE) * largest
        previous = change
