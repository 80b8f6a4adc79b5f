"""Products of tiles, for Numba kernels. They are LLVM vectors: Numba leaves short loops scalar.

Every array here is contiguous. `tiles[t, j]` is column `j` of tile `t`, and fills one vector.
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
    first = builder.insert_element(
        COLUMN(None), builder.load(builder.gep(entries, [INDEX(j)])), LANE(0)
    )
    return builder.shuffle_vector(first, first, ir.VectorType(LANE, SIDE)(None))


def _subtract(builder: Any, at: Any, value: Any) -> None:
    builder.store(builder.fsub(builder.load(at, align=8), value, flags=["contract"]), at, align=8)
