"""Products of tiles, for Numba kernels. They are LLVM vectors: Numba leaves short loops scalar.

Every array here is contiguous. `tiles[t, j]` is column `j` of tile `t`, and fills one vector.
To solve `SIDE` problems at once, a vector holds one unknown of each, a problem to a *lane*.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .tiling import SIDE

COLUMN = ir.VectorType(ir.DoubleType(), SIDE)
INDEX, LANE = cgutils.intp_t, ir.IntType(32)
FAST = ["contract", "reassoc"]


@intrinsic
def subtract_tile_products(typing: Any, tiles: Any, c: Any, pairs: Any, count: Any) -> Any:
    """`tiles[c] -= sum(tiles[a] @ tiles[b].T for a, b in pairs[:count])`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        tiles, c, pairs, count = _unpacked(context, builder, signature, arguments)
        targets = [_column(builder, tiles, c, j) for j in range(SIDE)]
        sums = [cgutils.alloca_once_value(builder, builder.load(at, align=8)) for at in targets]
        with cgutils.for_range(builder, count) as loop:
            pair = builder.gep(pairs, [builder.mul(loop.index, INDEX(2))])
            a, b = (builder.load(builder.gep(pair, [INDEX(i)])) for i in range(2))
            for k in range(SIDE):
                left = builder.load(_column(builder, tiles, a, k), align=8)
                right = _column(builder, tiles, b, k)
                for j, total in enumerate(sums):
                    _subtract(
                        builder, total, builder.fmul(left, _entry(builder, right, j), flags=FAST)
                    )
        for at, total in zip(targets, sums, strict=True):
            builder.store(builder.load(total), at, align=8)

    return types.void(tiles, types.intp, pairs, types.intp), generate


@intrinsic
def subtract_product(typing: Any, x: Any, i: Any, tiles: Any, t: Any, j: Any) -> Any:
    """`x[i] -= tiles[t] @ x[j]`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        x, i, tiles, t, j = _unpacked(context, builder, signature, arguments)
        total = COLUMN([-0.0] * SIDE)
        for k in range(SIDE):
            column = builder.load(_column(builder, tiles, t, k), align=8)
            term = builder.fmul(column, _entry(builder, _vector(builder, x, j), k), flags=FAST)
            total = builder.fadd(total, term, flags=FAST)
        _subtract(builder, _vector(builder, x, i), total)

    return types.void(x, types.intp, tiles, types.intp, types.intp), generate


@intrinsic
def subtract_transposed_product(typing: Any, x: Any, i: Any, tiles: Any, t: Any, j: Any) -> Any:
    """`x[i] -= tiles[t].T @ x[j]`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        x, i, tiles, t, j = _unpacked(context, builder, signature, arguments)
        source = builder.load(_vector(builder, x, j), align=8)
        columns = [builder.load(_column(builder, tiles, t, k), align=8) for k in range(SIDE)]
        terms = [builder.fmul(column, source, flags=FAST) for column in columns]
        # Adding neighbouring lanes of two vectors at once leaves the sum of `terms[k]` in lane `k`.
        even, odd = (ir.VectorType(LANE, SIDE)(list(range(k, 2 * SIDE, 2))) for k in range(2))
        while len(terms) > 1:
            terms = [
                builder.fadd(builder.shuffle_vector(a, b, even), builder.shuffle_vector(a, b, odd))
                for a, b in zip(terms[::2], terms[1::2], strict=True)
            ]
        _subtract(builder, _vector(builder, x, i), terms[0])

    return types.void(x, types.intp, tiles, types.intp, types.intp), generate


@intrinsic(prefer_literal=True)
def subtract_lane_product(
    typing: Any, x: Any, i: Any, tiles: Any, t: Any, j: Any, transposed: Any
) -> Any:
    """`x[i] -= tiles[t] @ x[j]`, or with the tile `transposed`, for blocks of `SIDE` unknowns."""
    if not isinstance(transposed, types.BooleanLiteral):
        return None

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        x, i, tiles, t, j, _ = _unpacked(context, builder, signature, arguments)
        totals = [COLUMN([-0.0] * SIDE)] * SIDE
        for k in range(SIDE):
            source = builder.load(_column(builder, x, j, k), align=8)
            for row in range(SIDE):
                column, place = (row, k) if transposed.literal_value else (k, row)
                entry = _entry(builder, _column(builder, tiles, t, column), place)
                term = builder.fmul(source, entry, flags=FAST)
                totals[row] = builder.fadd(totals[row], term, flags=FAST)
        for row, total in enumerate(totals):
            _subtract(builder, _column(builder, x, i, row), total)

    return types.void(x, types.intp, tiles, types.intp, types.intp, transposed), generate


@intrinsic
def add_lanes(typing: Any, out: Any, i: Any, weight: Any, x: Any, j: Any) -> Any:
    """`out[i] += weight * x[j]`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        out, i, weight, x, j = _unpacked(context, builder, signature, arguments)
        source = builder.load(_vector(builder, x, j), align=8)
        term = builder.fmul(source, _spread(builder, builder.fneg(weight)), flags=FAST)
        _subtract(builder, _vector(builder, out, i), term)

    return types.void(out, types.intp, types.float64, x, types.intp), generate


@intrinsic
def add_flux(typing: Any, out: Any, weight: Any, x: Any, i: Any, j: Any) -> Any:
    """Adds `weight * (x[j] - x[i])` to `out[i]`, and takes it from `out[j]`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        out, weight, x, i, j = _unpacked(context, builder, signature, arguments)
        flux = builder.fmul(_difference(builder, x, i, j), _spread(builder, weight), flags=FAST)
        _subtract(builder, _vector(builder, out, i), flux)
        _subtract(builder, _vector(builder, out, j), builder.fneg(flux))

    return types.void(out, types.float64, x, types.intp, types.intp), generate


@intrinsic
def dot_differences(typing: Any, x: Any, y: Any, i: Any, j: Any) -> Any:
    """`(x[i] - x[j]) @ (y[i] - y[j])`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        x, y, i, j = _unpacked(context, builder, signature, arguments)
        terms = builder.fmul(_difference(builder, x, i, j), _difference(builder, y, i, j))
        while (half := terms.type.count // 2) > 0:
            masks = (ir.VectorType(LANE, half)(list(range(k, k + half))) for k in (0, half))
            terms = builder.fadd(*(builder.shuffle_vector(terms, terms, mask) for mask in masks))
        return builder.extract_element(terms, LANE(0))

    return types.float64(x, y, types.intp, types.intp), generate


def _unpacked(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    """The arguments, with a pointer in place of each array."""
    return [
        context.make_array(kind)(context, builder, x).data if isinstance(kind, types.Array) else x
        for kind, x in zip(signature.args, arguments, strict=True)
    ]


def _vector(builder: Any, data: Any, number: Any) -> Any:
    return builder.gep(builder.bitcast(data, COLUMN.as_pointer()), [number])


def _column(builder: Any, tiles: Any, t: Any, j: int) -> Any:
    return _vector(builder, tiles, builder.add(builder.mul(t, INDEX(SIDE)), INDEX(j)))


def _entry(builder: Any, vector: Any, j: int) -> Any:
    """Entry `j` of the vector at this address, in every lane."""
    entries = builder.bitcast(vector, ir.DoubleType().as_pointer())
    return _spread(builder, builder.load(builder.gep(entries, [INDEX(j)])))


def _spread(builder: Any, number: Any) -> Any:
    first = builder.insert_element(COLUMN(None), number, LANE(0))
    return builder.shuffle_vector(first, first, ir.VectorType(LANE, SIDE)(None))


def _difference(builder: Any, x: Any, i: Any, j: Any) -> Any:
    return builder.fsub(*(builder.load(_vector(builder, x, k), align=8) for k in (i, j)))


def _subtract(builder: Any, at: Any, value: Any) -> None:
    builder.store(builder.fsub(builder.load(at, align=8), value, flags=["contract"]), at, align=8)
