"""Cholesky factorisation of a matrix with a narrow, variable band, in tiles of 8 x 8.

Each row of tiles runs from its first that is not zero to the diagonal; `starts` counts the tiles
before it. Tiles are stored by columns. A factor's diagonal tiles hold minus their inverses, which
turns every triangular solve into a product. One spare tile follows the last.

At the bandwidths of finite element meshes this is several times faster than LAPACK's `dpbtrf`.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from pymc_probnum.backends.numba_op import NUMBA_OPTIONS

SIDE = 8
TILE = SIDE * SIDE
# A pivot that cancels to less than this share of its diagonal entry is rounding error.
SMALLEST_PIVOT = 1e-13


def layout(size: int, rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`starts`, and where each entry is stored. Those past `size` go to the spare tile."""
    low, high = np.minimum(rows, columns), np.maximum(rows, columns)
    kept = high < size
    low, high = low[kept], high[kept]
    diagonal = np.arange(-(-size // SIDE))
    first = diagonal.copy()
    np.minimum.at(first, high // SIDE, low // SIDE)
    starts = np.r_[0, np.cumsum(diagonal - first + 1)]
    tiles = starts[high // SIDE] + low // SIDE - first[high // SIDE]
    targets = np.full(len(rows), TILE * starts[-1])
    targets[kept] = TILE * tiles + SIDE * (low % SIDE) + high % SIDE
    return starts, targets


@intrinsic
def _subtract_products(context: Any, tiles: Any, c: Any, a: Any, b: Any, count: Any) -> Any:
    """`tiles[c] -= sum(tiles[a + k] @ tiles[b + k].T for k in range(count))`.

    Written as LLVM vectors, because Numba leaves loops as short as these scalar.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        column = ir.VectorType(ir.DoubleType(), SIDE)
        index, lane = arguments[1].type, ir.IntType(32)
        c, a, b = (
            builder.gep(builder.bitcast(data, column.as_pointer()), [builder.mul(i, index(SIDE))])
            for i in arguments[1:4]
        )
        targets = [builder.gep(c, [index(j)]) for j in range(SIDE)]
        sums = [cgutils.alloca_once_value(builder, builder.load(at, align=8)) for at in targets]
        with cgutils.for_range(builder, builder.mul(arguments[4], index(SIDE))) as loop:
            left = builder.load(builder.gep(a, [loop.index]), align=8)
            right = builder.bitcast(builder.gep(b, [loop.index]), ir.DoubleType().as_pointer())
            for j, total in enumerate(sums):
                entry = builder.load(builder.gep(right, [index(j)]))
                spread = builder.insert_element(column(None), entry, lane(0))
                spread = builder.shuffle_vector(spread, spread, ir.VectorType(lane, SIDE)(None))
                term = builder.fmul(left, spread, flags=["contract"])
                builder.store(builder.fsub(builder.load(total), term, flags=["contract"]), total)
        for at, total in zip(targets, sums, strict=True):
            builder.store(builder.load(total), at, align=8)

    return types.void(tiles, *[types.intp] * 4), generate


@register_jitable(**NUMBA_OPTIONS)
def _invert_factor(tiles: np.ndarray, t: int, spare: int, floors: np.ndarray) -> bool:
    """Replace tile `t` by minus the inverse of its Cholesky factor, if it has one."""
    for j in range(SIDE):
        if not tiles[t, j, j] > floors[j]:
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


def factorise(
    order: np.ndarray, starts: np.ndarray, targets: np.ndarray, entries: np.ndarray
) -> np.ndarray:
    """The factor. It is all NaN unless the matrix is finite and positive definite."""
    spare = starts[-1]
    factor = np.zeros(TILE * (spare + 1))
    for k in range(len(entries)):
        factor[targets[k]] = entries[k]
    tiles = factor.reshape(spare + 1, SIDE, SIDE)
    floors = np.empty(SIDE)
    for row in range(len(starts) - 1):
        start, diagonal = starts[row], starts[row + 1] - 1
        for t in range(start, diagonal):
            above = row - (diagonal - t)
            pivot = starts[above + 1] - 1
            count = min(t - start, pivot - starts[above])
            _subtract_products(tiles, t, t - count, pivot - count, count)
            for j in range(SIDE):
                for i in range(SIDE):
                    tiles[spare, j, i] = tiles[t, j, i]
                    tiles[t, j, i] = 0.0
            _subtract_products(tiles, t, spare, pivot, 1)
        for j in range(SIDE):
            is_padding = SIDE * row + j >= len(order)
            tiles[diagonal, j, j] = 1.0 if is_padding else 2 * tiles[diagonal, j, j]
            floors[j] = SMALLEST_PIVOT * abs(tiles[diagonal, j, j])
        _subtract_products(tiles, diagonal, start, start, diagonal - start)
        if not _invert_factor(tiles, diagonal, spare, floors):
            factor[:] = np.nan
            break
    return factor


@register_jitable(**NUMBA_OPTIONS)
def _substitute(tiles: np.ndarray, starts: np.ndarray, x: np.ndarray) -> None:
    """Overwrite `x`, which has a row for each row of tiles, with the solution."""
    work = np.empty(SIDE)
    for row in range(len(starts) - 1):
        diagonal = starts[row + 1] - 1
        for i in range(SIDE):
            work[i] = -x[row, i]
        for t in range(starts[row], diagonal):
            for i in range(SIDE):
                total = 0.0
                for j in range(SIDE):
                    total += tiles[t, j, i] * x[row - (diagonal - t), j]
                work[i] += total
        for i in range(SIDE):
            total = 0.0
            for j in range(SIDE):
                total += tiles[diagonal, j, i] * work[j]
            x[row, i] = total
    for row in range(len(starts) - 2, -1, -1):
        diagonal = starts[row + 1] - 1
        for j in range(SIDE):
            total = 0.0
            for i in range(SIDE):
                total += tiles[diagonal, j, i] * x[row, i]
            work[j] = -total
        for j in range(SIDE):
            x[row, j] = work[j]
        for t in range(diagonal - 1, starts[row] - 1, -1):
            for j in range(SIDE):
                total = 0.0
                for i in range(SIDE):
                    total += tiles[t, j, i] * work[i]
                x[row - (diagonal - t), j] -= total


def solve(
    order: np.ndarray,
    starts: np.ndarray,
    factor: np.ndarray,
    rows: np.ndarray,
    columns: np.ndarray,
    entries: np.ndarray,
    coupling: np.ndarray,
    loads: np.ndarray,
) -> np.ndarray:
    """The kernel of `CholeskySolve`."""
    tiles = np.ascontiguousarray(factor).reshape(starts[-1] + 1, SIDE, SIDE)
    out = np.zeros(loads.shape)
    load = np.empty(loads.shape[1])
    x = np.zeros(SIDE * (len(starts) - 1))
    for step in range(len(loads)):
        for i in range(len(load)):
            load[i] = loads[step, i]
        for k in range(len(coupling) if step else 0):
            load[rows[k]] += coupling[k] * out[step - 1, columns[k]]
            load[columns[k]] += coupling[k] * out[step - 1, rows[k]]
        for i in range(len(order)):
            x[i] = load[order[i]]
        _substitute(tiles, starts, x.reshape(len(starts) - 1, SIDE))
        for i in range(len(order)):
            out[step, order[i]] = x[i]
    return out
