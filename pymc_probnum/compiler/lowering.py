"""Translates a PyTensor graph, node by node, into operations on fixed-shape arrays."""

import math
import operator
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import singledispatch
from typing import Any

import numpy as np
from pytensor import scalar as ps
from pytensor import sparse as pytensor_sparse
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import DeepCopyOp, TypeCastingOp
from pytensor.graph import Apply, Constant, Op, Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import basic, extra_ops, subtensor
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.math import Dot
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
from scipy import sparse

from . import arrays
from .arrays import Array, Lazy, Pieces, Scattered, elementwise, is_constant, rearranged, settled
from .flow import Variable as Mutable
from .ir import Unsupported, Value, real, select
from .memory import Block
from .products import product
from .scalars import prepare_exponentials, scalar_rule, vector_exp

_DEFERRED = (Lazy, Pieces, Scattered)


class GeneratedOp(Op):
    """An Op that exists only inside generated code."""

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        raise NotImplementedError(f"{self} runs only inside a compiled kernel.")

    def lower(self, arguments: list[Array], used: list[bool]) -> Sequence[Array | None]:
        """Write the code for the outputs that are `used`."""
        raise NotImplementedError


def _is_elemwise(node: Apply, scalar_op: Any) -> bool:
    return isinstance(node.op, Elemwise) and isinstance(node.op.scalar_op, scalar_op)


def _reads_only_shape(node: Apply) -> bool:
    """Whether the node takes nothing from its first input but its shape."""
    return isinstance(node.op, Shape | Shape_i) or _is_elemwise(node, ps.Second)


def _operands(node: Apply) -> list[Variable]:
    if _reads_only_shape(node) and None not in node.inputs[0].type.shape:
        return node.inputs[1:]
    return node.inputs


def _schedule(outputs: Iterable[Variable], known: Iterable[Variable]) -> list[Apply]:
    """The nodes needed for `outputs`, each after those it reads."""
    order, seen, known = [], set(), set(known)
    pending = [(var, False) for var in outputs][::-1]
    while pending:
        var, is_ready = pending.pop()
        if is_ready:
            order.append(var.owner)
        elif var not in known and var.owner is not None and var.owner not in seen:
            seen.add(var.owner)
            pending += [(var, True), *((operand, False) for operand in _operands(var.owner)[::-1])]
    return order


def _first_exponentials(nodes: Sequence[Apply]) -> list[Apply]:
    first = []
    later: set[Variable] = set()
    for node in nodes:
        if not later.isdisjoint(node.inputs):
            later.update(node.outputs)
        elif _is_elemwise(node, ps.Exp | ps.Expm1 | ps.Sigmoid):
            first.append(node)
            later.update(node.outputs)
    return first


def _share_vector(nodes: Sequence[Apply], arguments: Sequence[Array]) -> None:
    prepare_exponentials(
        [
            -x if _is_elemwise(node, ps.Sigmoid) else x
            for node, argument in zip(nodes, arguments, strict=True)
            if isinstance(argument, np.ndarray) and arrays.is_small(argument.shape)
            for x in argument.flat
            if isinstance(x, Value)
        ]
    )


def lower(outputs: Sequence[Variable], given: dict[Variable, Any]) -> list[Any]:
    """Write the code for `outputs`, from the arrays `given` for the graph's inputs."""
    values = dict(given)

    def value_of(var: Variable) -> Any:
        if var in values:
            return values[var]
        if isinstance(var, Constant):
            is_dense = isinstance(var.data, np.ndarray | np.generic)
            return np.asarray(var.data) if is_dense else var.data
        return np.broadcast_to(0.0, var.type.shape)  # only its shape is read

    # Exponentials that do not wait for one another go together, after all their arguments.
    together = _first_exponentials(_schedule(outputs, given))
    arguments_first = [node.inputs[0] for node in together]
    nodes = _schedule([*arguments_first, *outputs], given)
    ready_at = len(_schedule(arguments_first, given))
    readers = Counter([*outputs, *(var for node in nodes for var in _operands(node))])
    for position, node in enumerate(nodes):
        if together and position == ready_at:
            _share_vector(together, [value_of(var) for var in arguments_first])
        arguments = [value_of(var) for var in node.inputs]
        if isinstance(node.op, GeneratedOp):
            results = node.op.lower(arguments, [readers[var] > 0 for var in node.outputs])
        else:
            results = _lower_node(node.op, node, arguments)
        for var, result in zip(node.outputs, results, strict=True):
            if readers[var] > 1 and isinstance(result, _DEFERRED):
                result = arrays.reusable(result)
            values.setdefault(var, result)
    return [value_of(var) for var in outputs]


def _is_known(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return is_constant(value)
    return not isinstance(value, (Block, *_DEFERRED))


def _lower_node(op: Op, node: Apply, arguments: list[Any]) -> Sequence[Any]:
    is_known = all(map(_is_known, arguments))
    if (
        is_known
        and not isinstance(op, OpFromGraph | Blockwise | Dot)
        and not _reads_only_shape(node)
    ):
        return _perform(
            node, [_as_input(x, v) for x, v in zip(arguments, node.inputs, strict=True)]
        )
    result = _rule(op, node, *arguments)
    return result if isinstance(result, list) else [result]


def _as_input(value: Any, var: Variable) -> Any:
    """A constant, in the form that `perform` expects for `var`."""
    if not _is_known(value):
        raise Unsupported("a shape or slice that is not known in advance")
    if not isinstance(value, np.ndarray):
        return value
    value = value.astype(var.type.dtype, copy=False)
    return value[()] if isinstance(var.type, ps.ScalarType) else value


def _perform(node: Apply, inputs: list[Any]) -> list[Any]:
    storage: list[list[Any]] = [[None] for _ in node.outputs]
    node.op.prepare_node(node, None, None, "py")
    with np.errstate(all="ignore"):
        node.op.perform(node, inputs, storage)
    return [x if sparse.issparse(x) else np.asarray(x) for (x,) in storage]


@singledispatch
def _rule(op: Op, node: Apply, *arguments: Any) -> Any:
    raise Unsupported(str(op))


@_rule.register(Elemwise)
@_rule.register(ps.ScalarOp)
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
    return elementwise(scalar_rule(scalar_op, dtype), *operands)


def _broadcast(array: Any, full: tuple[int, ...]) -> Array:
    if array.shape == full:
        return array
    if is_constant(array):
        return np.broadcast_to(array, full)
    return elementwise(lambda x, _: x, array, np.broadcast_to(0.0, full))


@_rule.register
def _alloc(op: basic.Alloc, node: Apply, value: Array, *lengths: Any) -> Array:
    pairs = zip(lengths, node.inputs[1:], strict=True)
    return _broadcast(value, tuple(int(_as_input(*pair)) for pair in pairs))


@_rule.register
def _reduce(op: CAReduce, node: Apply, array: Array) -> Array:
    axes = range(len(array.shape)) if op.axis is None else op.axis
    if isinstance(op.scalar_op, ps.Add):
        return arrays.reduced(operator.add, 0.0, array, axes)
    start = {ps.Maximum: -math.inf, ps.Minimum: math.inf, ps.OR: 0.0}.get(type(op.scalar_op), 1.0)
    return arrays.reduced(scalar_rule(op.scalar_op, node.outputs[0].dtype), start, array, axes)


@_rule.register(Dot)
@_rule.register(pytensor_sparse.Dot)
@_rule.register(pytensor_sparse.StructuredDot)
def _dot(op: Op, node: Apply, a: Any, b: Any) -> Array:
    return product(a, b)


@_rule.register
def _shape(op: Shape, node: Apply, array: Array) -> Array:
    return np.array(array.shape, dtype="int64")


@_rule.register
def _length(op: Shape_i, node: Apply, array: Array) -> Array:
    return np.array(array.shape[op.i], dtype="int64")


@_rule.register(TypeCastingOp)
@_rule.register(DeepCopyOp)
@_rule.register(SpecifyShape)
@_rule.register(basic.TensorFromScalar)
@_rule.register(basic.ScalarFromTensor)
def _identity(op: Op, node: Apply, array: Array, *_: Any) -> Array:
    return array


@_rule.register
def _check(op: CheckAndRaise, node: Apply, array: Array, *conditions: Array) -> Array:
    for condition in conditions:
        array = elementwise(lambda ok, x: select(ok, x, math.nan), condition, array)
    return array


@_rule.register(DimShuffle)
@_rule.register(Reshape)
@_rule.register(JoinDims)
@_rule.register(SplitDims)
@_rule.register(basic.Split)
@_rule.register(basic.ExtractDiag)
@_rule.register(extra_ops.Repeat)
def _move(op: Op, node: Apply, array: Array, *settings: Any) -> list[Array]:
    """Any Op that only moves entries: run it on their positions to see where they go."""
    fixed = [_as_input(*pair) for pair in zip(settings, node.inputs[1:], strict=True)]
    if isinstance(op, Reshape) and tuple(fixed[0]) == array.shape:
        return [array]
    array = arrays.resolved(array)
    return [
        rearranged(array, lambda at, i=i: _perform(node, [at, *fixed])[i])  # type: ignore[misc]
        for i in range(len(node.outputs))
    ]


@_rule.register
def _join(op: basic.Join, node: Apply, *parts: Array) -> Array:
    return arrays.concatenated(parts, op.axis)


@_rule.register
def _make_vector(op: basic.MakeVector, node: Apply, *entries: Array) -> Array:
    return settled([arrays.scalar(entry) for entry in entries])


def _flat_positions(op: Any, full: tuple, indices: Sequence[Any], variables: Sequence) -> Array:
    """The flat positions that an index picks; NaN where a computed index is out of range."""
    pairs = list(zip(indices, variables, strict=True))
    static: list[Any] = []
    moving = []
    for axis, entry in enumerate(subtensor.unflatten_index_variables(pairs, op.idx_list)):
        if isinstance(entry, slice):
            bounds = (entry.start, entry.stop, entry.step)
            static.append(slice(*(bound and _as_input(*bound) for bound in bounds)))
        elif is_constant(entry[0]):
            static.append(_as_input(*entry))
        elif entry[1].type.dtype == "bool" or (entry[0].shape and slice in map(type, static)):
            raise Unsupported("a computed mask, or a computed index after a slice")
        else:
            static.append(np.zeros(entry[0].shape, int))
            moving.append((axis, entry[0]))
    flat: Array = np.asarray(np.arange(math.prod(full)).reshape(full)[tuple(static)])
    n_picked = max((np.ndim(entry) for entry in static if not isinstance(entry, slice)), default=0)
    for axis, index in moving:

        def moved(
            base: Any, i: Any, n: int = full[axis], step: int = math.prod(full[axis + 1 :])
        ) -> Any:
            return select((i >= -n) & (i < n), base + select(i < 0, i + n, i) * step, math.nan)

        padding = (..., *[None] * (len(flat.shape) - n_picked))
        flat = elementwise(moved, flat, rearranged(index, operator.itemgetter(padding)))
    return flat


@_rule.register(subtensor.Subtensor)
@_rule.register(subtensor.AdvancedSubtensor)
def _take(op: Op, node: Apply, array: Array, *indices: Any) -> Array:
    flat = _flat_positions(op, array.shape, indices, node.inputs[1:])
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


@_rule.register(subtensor.IncSubtensor)
@_rule.register(subtensor.AdvancedIncSubtensor)
def _put(op: Any, node: Apply, array: Array, values: Array, *indices: Any) -> Array:
    flat: Any = _flat_positions(op, array.shape, indices, node.inputs[2:])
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


@_rule.register
def _search(
    op: extra_ops.SearchsortedOp, node: Apply, knots: Array, x: Array, *sorter: Any
) -> Array:
    if sorter:
        raise Unsupported("searchsorted with a sorter")
    block = arrays.in_memory(arrays.resolved(knots))

    def bisect(x: Any) -> Any:
        below, remaining = Mutable(0), block.shape[0]
        while remaining:
            half = (remaining + 1) // 2
            knot = block.at(below.value + half - 1)
            passed = knot < x if op.side == "left" else knot <= x
            if passed.wide:
                raise Unsupported("a search that differs between lanes")
            below.value = select(passed, below.value + half, below.value)
            remaining //= 2
        return real(below.value)

    return arrays.resolved(elementwise(bisect, x))


@_rule.register
def _inline(op: OpFromGraph, node: Apply, *arguments: Array) -> list[Array]:
    graph = op.fgraph.unfreeze()
    given = [x if sparse.issparse(x) else arrays.resolved(x) for x in arguments]
    return lower(graph.outputs, dict(zip(graph.inputs, given, strict=True)))


@_rule.register
def _blockwise(op: Blockwise, node: Apply, *arguments: Array) -> list[Array]:
    depth = op.batch_ndim(node)
    batch = np.broadcast_shapes(*(array.shape[:depth] for array in arguments))
    if math.prod(batch) > 64:
        raise Unsupported("a long batch")
    cores = [var.type.clone(shape=var.type.shape[depth:])() for var in node.inputs]
    core = op.core_op.make_node(*cores)
    given = [arrays.resolved(array) for array in arguments]
    members = []
    for position in np.ndindex(*batch):

        def pick(at: np.ndarray, position: tuple = position) -> np.ndarray:
            return np.broadcast_to(at, batch + at.shape[depth:])[position]

        picked = [rearranged(array, pick) for array in given]
        members.append(lower(core.outputs, dict(zip(cores, picked, strict=True))))
    return [
        rearranged(arrays.stacked(parts), lambda at: at.reshape(batch + at.shape[1:]))
        for parts in zip(*members, strict=True)
    ]
