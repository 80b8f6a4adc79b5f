"""The kernels for many problems at once, whose matrices may change from step to step.

Their arrays are `(step, problem, unknown)`, and `which` picks each step's matrix from a stack.
`SIDE` problems at a time fill the lanes of a vector, so they share each read of a matrix.
"""

import numpy as np
from numba.extending import register_jitable

from pymc_probnum.backends.interrupts import new_watch, raise_if_interrupted
from pymc_probnum.backends.numba_op import NUMBA_OPTIONS

from .cholesky import MAX_CONTRACTION, SOLVE_COST, Tiled, factorise, refine, step_tolerance
from .sparse_ops import require_length
from .tile_products import add_flux, add_lanes, dot_differences, subtract_lane_product
from .tiling import SIDE

MAX_KEPT = 2**27  # entries of the factors that wait for a later step


@register_jitable
def _lanes(size: int) -> np.ndarray:
    """Zeros, `(size, SIDE)`, with no row across two cache lines."""
    memory = np.zeros(SIDE * (size + 1))
    start = np.intp(SIDE - memory.ctypes.data // 8 % SIDE)
    return memory[start : start + SIDE * size].reshape(size, SIDE)


@register_jitable(**NUMBA_OPTIONS)
def _read(problems: np.ndarray, first: int, lanes: np.ndarray) -> None:
    count = min(SIDE, len(problems) - first)
    if count < SIDE:
        lanes.fill(0.0)
    for i in range(len(lanes)):
        for lane in range(SIDE):
            if lane < count:
                lanes[i, lane] = problems[np.uintp(first + lane), i]


@register_jitable(**NUMBA_OPTIONS)
def _write(lanes: np.ndarray, problems: np.ndarray, first: int) -> None:
    count = min(SIDE, len(problems) - first)
    for i in range(len(lanes)):
        for lane in range(SIDE):
            if lane < count:
                problems[np.uintp(first + lane), i] = lanes[i, lane]


@register_jitable(**NUMBA_OPTIONS)
def _add_product(
    rows: np.ndarray, columns: np.ndarray, entries: np.ndarray, x: np.ndarray, out: np.ndarray
) -> None:
    """`out += A @ x`, for the entries of a `Pattern`."""
    for i in range(len(x)):
        add_lanes(out, i, entries[i], x, i)
    couplings = entries[len(x) :]
    for k in range(len(rows)):
        add_flux(out, couplings[k], x, rows[k], columns[k])


@register_jitable(**NUMBA_OPTIONS)
def _solve_lanes(factor: Tiled, load: np.ndarray, out: np.ndarray, work: np.ndarray) -> None:
    """Forward substitution from the first half of `work` into the second, and then back."""
    order, starts, tile_columns, tiles = factor
    n_rows = len(starts) - 1
    work.fill(0.0)
    for i in range(len(order)):
        if order[i] < len(load):
            add_lanes(work, i, 1.0, load, order[i])
    for row in range(n_rows):
        diagonal = np.intp(starts[row + 1]) - 1
        for t in range(np.intp(starts[row]), diagonal):
            subtract_lane_product(work, row, tiles, t, n_rows + tile_columns[t], False)
        subtract_lane_product(work, n_rows + row, tiles, diagonal, row, False)
    work[: len(order)].fill(0.0)
    for row in range(n_rows - 1, -1, -1):
        diagonal = np.intp(starts[row + 1]) - 1
        subtract_lane_product(work, row, tiles, diagonal, n_rows + row, True)
        for t in range(diagonal - 1, np.intp(starts[row]) - 1, -1):
            subtract_lane_product(work, n_rows + tile_columns[t], tiles, t, row, True)
    out.fill(0.0)
    for i in range(len(order)):
        if order[i] < len(out):
            add_lanes(out, order[i], 1.0, work, i)


@register_jitable(**NUMBA_OPTIONS)
def _refine_lanes(
    factor: Tiled, matrix: tuple, loads: np.ndarray, x: np.ndarray, count: int, tolerance: float
) -> bool:
    for lane in range(count):
        solution = x[:, lane].copy()
        if not refine(factor, matrix, loads[:, lane].copy(), solution, tolerance):
            return False
        for i in range(len(x)):
            x[i, lane] = solution[i]
    return True


def march(
    order: np.ndarray,
    starts: np.ndarray,
    tile_columns: np.ndarray,
    targets: np.ndarray,
    first_factor: np.ndarray,
    rows: np.ndarray,
    columns: np.ndarray,
    which: np.ndarray,
    which_coupling: np.ndarray,
    entries: np.ndarray,
    couplings: np.ndarray,
    loads: np.ndarray,
) -> np.ndarray:
    """The kernel of `StackSolve`."""
    steps, width, size = loads.shape
    _require_stack(entries, which, steps, size + len(rows))
    if len(couplings):
        _require_stack(couplings, which_coupling, steps, size + len(rows))
    tolerance = step_tolerance(steps if len(couplings) else 1)
    last_steps = np.zeros(len(entries), np.intp)
    for step in range(steps):
        last_steps[which[step]] = step
    given = np.ascontiguousarray(first_factor)
    factors, kept = [given[: 0 if k else len(given)] for k in range(len(entries))], 0

    out, watch = np.empty(loads.shape), new_watch()
    states = [_lanes(size) for _ in range(0, width, SIDE)]
    load, work = _lanes(size), _lanes(2 * len(order))
    for step in range(steps):
        k = np.intp(which[step])
        if not len(factors[k]):
            factors[k] = factorise(order, starts, tile_columns, targets, rows, columns, entries[k])
            kept += len(factors[k])
        storage = factors[k]
        if last_steps[k] == step or (kept > MAX_KEPT and which[step + 1] != k):
            factors[k], kept = given[:0], kept - len(storage)
        if not storage[-1] < MAX_CONTRACTION:
            return np.full(loads.shape, np.nan)
        factor = order, starts, tile_columns, storage.reshape(len(tile_columns) + 1, SIDE, SIDE)
        for first in range(0, width, SIDE):
            raise_if_interrupted(watch, SOLVE_COST * len(storage))
            state, count = states[first // SIDE], min(SIDE, width - first)
            _read(loads[step], first, load)
            if step and len(couplings):
                _add_product(rows, columns, couplings[which_coupling[step]], state, load)
            _solve_lanes(factor, load, state, work)
            if storage[-1] > tolerance and not _refine_lanes(
                factor, (rows, columns, entries[k]), load, state, count, tolerance
            ):
                return np.full(loads.shape, np.nan)
            _write(state, out[step], first)
    return out


def multiply(
    rows: np.ndarray, columns: np.ndarray, which: np.ndarray, entries: np.ndarray, x: np.ndarray
) -> np.ndarray:
    """The kernel of `StackMultiply`."""
    steps, width, size = x.shape
    _require_stack(entries, which, steps, size + len(rows))
    out, source, result, watch = np.empty(x.shape), _lanes(size), _lanes(size), new_watch()
    for step in range(steps):
        for first in range(0, width, SIDE):
            raise_if_interrupted(watch, 8 * entries.shape[1])
            _read(x[step], first, source)
            result.fill(0.0)
            _add_product(rows, columns, entries[which[step]], source, result)
            _write(result, out[step], first)
    return out


def outer(
    rows: np.ndarray,
    columns: np.ndarray,
    which: np.ndarray,
    height: np.ndarray,
    x: np.ndarray,
    y: np.ndarray,
) -> np.ndarray:
    """The kernel of `StackOuter`."""
    steps, width, size = x.shape
    for axis in range(3):
        require_length(y.shape[axis], x.shape[axis])
    out, watch = np.zeros((np.intp(height[0]), size + len(rows))), new_watch()
    _require_stack(out, which, steps, size + len(rows))
    # A last row of zeros makes the row sums' terms differences too.
    left, right = _lanes(size + 1), _lanes(size + 1)
    for step in range(steps):
        sums, couplings = out[which[step], :size], out[which[step], size:]
        for first in range(0, width, SIDE):
            raise_if_interrupted(watch, 8 * out.shape[1])
            _read(x[step], first, left[:size])
            _read(y[step], first, right[:size])
            for i in range(size):
                sums[i] += dot_differences(left, right, i, size)
            for k in range(len(rows)):
                couplings[k] -= dot_differences(left, right, rows[k], columns[k])
    return out


@register_jitable
def _require_stack(entries: np.ndarray, which: np.ndarray, steps: int, length: int) -> None:
    require_length(entries.shape[1], length)
    require_length(len(which), steps)
    for k in which:
        require_length(max(len(entries), np.intp(k) + 1), len(entries))
