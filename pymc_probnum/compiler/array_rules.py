"""PyTensor's tensor operations on arrays of fixed shape."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, singledispatch
from itertools import pairwise
from typing import Any

import numpy as np
from pytensor import scalar as ps
from pytensor import sparse as pytensor_sparse
from pytensor.compile.ops import DeepCopyOp, TypeCastingOp
from pytensor.graph import Apply, Op, Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import basic, extra_ops, subtensor
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.math import Dot
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
from scipy import sparse

from . import arrays
from .arrays import Array, Lazy, Pieces, Scattered, elementwise, is_constant, rearranged, settled
from .fast_math import vector_exp
from .flow import Variable as Mutable
from .ir import Unsupported, compare, is_wide, negate, real, select
from .memory import Block
from .products import product
from .scalar_rules import scalar_rule

DEFERRED = (Lazy, Pieces, Scattered)


def is_known(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return is_constant(value)
    return not isinstance(value, (Block, *DEFERRED))


def as_input(value: Any, var: Variable) -> Any:
    """A constant, in the form that `perform` expects for `var`."""
    if not is_known(value):
        raise Unsupported("a shape or slice that is not known in advance")
    if not isinstance(value, np.ndarray):
        return value
    value = value.astype(var.type.dtype, copy=False)
    return value[()] if isinstance(var.type, ps.ScalarType) else value


def perform(node: Apply, inputs: list[Any]) -> list[Any]:
    storage: list[list[Any]] = [[None] for _ in node.outputs]
    node.op.prepare_node(node, None, None, "py")
    with np.errstate(all="ignore"):
        node.op.perform(node, inputs, storage)
    return [x if sparse.issparse(x) else np.asarray(x) for (x,) in storage]


@singledispatch
def array_rule(op: Op, node: Apply, *arguments: Any) -> Any:
    raise Unsupported(str(op))


@array_rule.register(Elemwise)
@array_rule.register(ps.ScalarOp)
def _elemwise(op: Any, node: Apply, *operands: Array) -> Array:
    scalar_op = getattr(op, "scalar_op", op)
    dtype = node.outputs[0].type.dtype
    if isinstance(scalar_op, ps.Second):
        full = np.broadcast_shapes(*(operand.shape for operand in operands))
        return _broadcast(operands[1], full)
    if isinstance(scalar_op, ps.Add) and dtype != "bool":
        return arrays.add(*operands)
    if isinstance(scalar_op, ps.Exp) and not arrays.is_small(operands[0].shape):
        return elementwise(vector_exp, *operands)
    return elementwise(_scalar_rule(scalar_op, node), *operands)


def _scalar_rule(op: ps.ScalarOp, node: Apply) -> Callable[..., Any]:
    return scalar_rule(op, [var.type.dtype for var in node.inputs], node.outputs[0].type.dtype)


def _broadcast(array: Any, full: tuple[int, ...]) -> Array:
    arrays.require_fit(array.shape, full)
    if array.shape == full:
        return array
    if is_constant(array):
        return np.broadcast_to(array, full)
    return elementwise(lambda x, _: x, array, np.broadcast_to(0.0, full))


@array_rule.register
def _alloc(op: basic.Alloc, node: Apply, value: Array, *lengths: Any) -> Array:
    pairs = zip(lengths, node.inputs[1:], strict=True)
    return _broadcast(value, tuple(int(as_input(*pair)) for pair in pairs))


@array_rule.register
def _reduce(op: CAReduce, node: Apply, array: Array) -> Array:
    axes = range(len(array.shape)) if op.axis is None else op.axis
    if isinstance(op.scalar_op, ps.Add):
        return arrays.reduced(operator.add, 0.0, array, axes)
    combine = _scalar_rule(op.scalar_op, node)
    return arrays.reduced(combine, float(op.scalar_op.identity), array, axes)


@array_rule.register(Dot)
@array_rule.register(pytensor_sparse.Dot)
@array_rule.register(pytensor_sparse.StructuredDot)
def _dot(op: Op, node: Apply, a: Any, b: Any) -> Array:
    return product(a, b)


@array_rule.register
def _shape(op: Shape, node: Apply, array: Array) -> Array:
    return np.array(array.shape, dtype="int64")


@array_rule.register
def _length(op: Shape_i, node: Apply, array: Array) -> Array:
    return np.array(array.shape[op.i], dtype="int64")


@array_rule.register(TypeCastingOp)
@array_rule.register(DeepCopyOp)
@array_rule.register(basic.TensorFromScalar)
@array_rule.register(basic.ScalarFromTensor)
def _identity(op: Op, node: Apply, array: Array, *_: Any) -> Array:
    return array


@array_rule.register
def _specify_shape(op: SpecifyShape, node: Apply, array: Array, *lengths: Any) -> Array:
    stated = tuple(int(n) if is_constant(n) else None for n in lengths)
    arrays.require_shape(array.shape, stated, node.inputs[0])
    return array


@array_rule.register
def _check(op: CheckAndRaise, node: Apply, array: Array, *conditions: Array) -> Array:
    for condition in conditions:
        array = elementwise(lambda ok, x: select(ok, x, math.nan), condition, array)
    return array


@array_rule.register(DimShuffle)
@array_rule.register(Reshape)
@array_rule.register(JoinDims)
@array_rule.register(SplitDims)
@array_rule.register(basic.ExtractDiag)
@array_rule.register(extra_ops.Repeat)
def _move(op: Op, node: Apply, array: Array, *settings: Any) -> list[Array]:
    """Any Op that only moves entries: run it on their positions to see where they go."""
    fixed = [as_input(*pair) for pair in zip(settings, node.inputs[1:], strict=True)]
    if isinstance(op, Reshape) and tuple(fixed[0]) == array.shape:
        return [array]
    keeps_order = isinstance(op, DimShuffle) and list(op.shuffle) == sorted(op.shuffle)
    if keeps_order and isinstance(array, Scattered) and arrays.is_zero(array.base):
        return [Scattered(perform(node, [array.base])[0], array.terms)]
    array = arrays.resolved(array)
    return [
        rearranged(array, lambda at, i=i: perform(node, [at, *fixed])[i])  # type: ignore[misc]
        for i in range(len(node.outputs))
    ]


@array_rule.register
def _split(op: basic.Split, node: Apply, array: Array, *settings: Any) -> list[Array]:
    """The gradient of a shift splits a product, which need not be stored for that."""
    sizes = as_input(settings[-1], node.inputs[-1])
    is_long = len(array.shape) == 1 and not arrays.is_small(array.shape)
    if not (is_long and isinstance(array, arrays.Lazy | arrays.Pieces) and sizes.all()):
        return _move(op, node, array, *settings)
    return [arrays.stretch(array, *span) for span in pairwise([0, *np.cumsum(sizes).tolist()])]


@array_rule.register
def _join(op: basic.Join, node: Apply, *parts: Array) -> Array:
    return arrays.concatenated(parts, op.axis)


@array_rule.register
def _make_vector(op: basic.MakeVector, node: Apply, *entries: Array) -> Array:
    return settled([arrays.scalar(entry) for entry in entries])


def flat_positions(op: Any, full: tuple, indices: Sequence[Any], variables: Sequence) -> Array:
    """The flat positions that an index picks; NaN where a computed index is out of range."""
    pairs = list(zip(indices, variables, strict=True))
    static: list[Any] = []
    moving = []
    for axis, entry in enumerate(subtensor.unflatten_index_variables(pairs, op.idx_list)):
        if isinstance(entry, slice):
            bounds = (entry.start, entry.stop, entry.step)
            static.append(slice(*(None if x is None else as_input(*x) for x in bounds)))
        elif is_constant(entry[0]):
            static.append(as_input(*entry))
        elif entry[1].type.dtype == "bool" or (entry[0].shape and slice in map(type, static)):
            raise Unsupported("a computed mask, or a computed index after a slice")
        else:
            static.append(np.zeros(entry[0].shape, int))
            moving.append((axis, entry[0]))
    flat: Array = np.asarray(np.arange(math.prod(full)).reshape(full)[tuple(static)])
    n_picked = max((np.ndim(entry) for entry in static if not isinstance(entry, slice)), default=0)
    for axis, index in moving:  # so far, each of these has picked entry 0
        moved = partial(_moved, full[axis], math.prod(full[axis + 1 :]))
        padding = (..., *[None] * (len(flat.shape) - n_picked))
        flat = elementwise(moved, flat, rearranged(index, operator.itemgetter(padding)))
    return flat


def _moved(n: int, stride: int, position: Any, i: Any) -> Any:
    """The flat position, `i` entries along an axis of length `n`."""
    return select((i >= -n) & (i < n), position + select(i < 0, i + n, i) * stride, math.nan)


@array_rule.register(subtensor.Subtensor)
@array_rule.register(subtensor.AdvancedSubtensor)
def _take(op: Op, node: Apply, array: Array, *indices: Any) -> Array:
    flat = flat_positions(op, array.shape, indices, node.inputs[1:])
    if is_constant(flat):
        return rearranged(array, lambda at: at.ravel()[np.asarray(flat, int)])
    block = arrays.in_memory(arrays.resolved(array))
    step = block.strides[-1]
    if not np.array_equal(block.offsets().ravel(), step * np.arange(math.prod(block.shape))):
        block = arrays.copied(block)
        step = block.strides[-1]
    return arrays.gather(block, elementwise(lambda at: at * step, flat))


def _is_long_run(flat: Any, values: Array, array: Array) -> bool:
    """Whether `values` fill a stretch of a vector that is long enough for a loop."""
    if len(array.shape) != 1 or values.shape != flat.shape or arrays.is_small(flat.shape):
        return False
    return is_constant(flat) and bool((np.diff(flat) == 1).all())


@array_rule.register(subtensor.IncSubtensor)
@array_rule.register(subtensor.AdvancedIncSubtensor)
def _put(op: Any, node: Apply, array: Array, values: Array, *indices: Any) -> Array:
    flat: Any = flat_positions(op, array.shape, indices, node.inputs[2:])
    arrays.require_fit(values.shape, flat.shape)
    if getattr(op, "ignore_duplicates", False) and not op.set_instead_of_inc:
        raise Unsupported("an increment that ignores duplicates")
    if not op.set_instead_of_inc:
        if isinstance(op, subtensor.IncSubtensor) and _is_long_run(flat, values, array):
            before, after = int(flat[0]), array.shape[0] - int(flat[-1]) - 1
            padded = arrays.concatenated([np.zeros(before), values, np.zeros(after)], 0)
            return arrays.add(array, padded)
        terms = [] if arrays.is_zero(values) else [(flat, values)]
        return arrays.add(array, Scattered(np.broadcast_to(0.0, array.shape), terms))
    if is_constant(flat) and isinstance(array, np.ndarray) and isinstance(values, np.ndarray):
        entries = arrays.unrolled(array).flatten()
        entries.put(flat, np.broadcast_to(arrays.unrolled(values), flat.shape))
        return settled(entries.reshape(array.shape))
    block = arrays.copied(array)
    arrays.scatter(block, flat, values, accumulate=False)
    return block


def _sorts_before(a: Any, b: Any) -> Any:
    """NumPy's order, in which NaN comes last."""
    return negate(compare("ge", a, b)) & compare("eq", a, a)


@array_rule.register
def _search(
    op: extra_ops.SearchsortedOp, node: Apply, knots: Array, x: Array, *sorter: Any
) -> Array:
    if sorter:
        raise Unsupported("searchsorted with a sorter")
    block, is_left = arrays.in_memory(arrays.resolved(knots)), op.side == "left"

    def bisect(x: Any) -> Any:
        below, remaining = Mutable(0), block.shape[0]
        while remaining:
            half = (remaining + 1) // 2
            knot = block.at(below.value + half - 1)
            passed = _sorts_before(knot, x) if is_left else negate(_sorts_before(x, knot))
            if is_wide(passed):
                raise Unsupported("a search that differs between lanes")
            below.value = select(passed, below.value + half, below.value)
            remaining //= 2
        return real(below.value)

    return arrays.resolved(elementwise(bisect, x))
