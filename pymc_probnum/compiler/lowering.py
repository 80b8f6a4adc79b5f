"""Translates a PyTensor graph, node by node, into operations on fixed-shape arrays."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from pytensor import scalar as ps
from pytensor.compile.builders import OpFromGraph
from pytensor.graph import Apply, Constant, Op, Variable
from pytensor.tensor import TensorType
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import Shape, Shape_i
from scipy import sparse

from . import arrays
from .array_rules import DEFERRED, array_rule, as_input, is_known, perform
from .arrays import Array, rearranged
from .fast_math import prepare_exponentials
from .ir import Unsupported, Value
from .memory import Block

_MAX_UNROLLED_BATCH = 64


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


def read_by(outputs: Sequence[Variable], known: Sequence[Variable]) -> set[Variable]:
    """The variables whose entries `outputs` need, and not just their shapes."""
    return {*outputs, *(var for node in _schedule(outputs, known) for var in _operands(node))}


def _first_exponentials(nodes: Sequence[Apply]) -> list[Apply]:
    """The exponentials that do not depend on another."""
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


def lower(
    outputs: Sequence[Variable],
    given: dict[Variable, Any],
    destinations: Mapping[Variable, Block] | None = None,
) -> list[Any]:
    """Write the code for `outputs`, from the arrays `given` for the graph's inputs.

    A variable that has a destination is computed straight into it, and read from there.
    """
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
            if result is not None and isinstance(var.type, TensorType):
                arrays.require_shape(result.shape, var.type.shape, var)
            if destinations and var in destinations and result is not None:
                arrays.assign(destinations[var], result)
                result = arrays.snapshot(destinations[var])
            elif readers[var] > _free_readers(node, arguments) and isinstance(result, DEFERRED):
                result = arrays.reusable(result)
            values.setdefault(var, result)
    return [value_of(var) for var in outputs]


def _free_readers(node: Apply, arguments: Sequence[Any]) -> int:
    """How many readers may each compute the node's result, before storing it is cheaper."""
    is_plain = len(arguments) == 2 and all(map(arrays.is_stored, arguments))
    return 2 if is_plain and _is_elemwise(node, ps.Add | ps.Sub) else 1


def _lower_node(op: Op, node: Apply, arguments: list[Any]) -> Sequence[Any]:
    can_fold = not (isinstance(op, OpFromGraph | Blockwise | Dot) or _reads_only_shape(node))
    if can_fold and all(map(is_known, arguments)):
        return perform(node, list(map(as_input, arguments, node.inputs)))
    result = array_rule(op, node, *arguments)
    return result if isinstance(result, list) else [result]


@array_rule.register
def _inline(op: OpFromGraph, node: Apply, *arguments: Array) -> list[Array]:
    graph = op.fgraph.unfreeze()
    given = [x if sparse.issparse(x) else arrays.resolved(x) for x in arguments]
    return lower(graph.outputs, dict(zip(graph.inputs, given, strict=True)))


@array_rule.register
def _blockwise(op: Blockwise, node: Apply, *arguments: Array) -> list[Array]:
    depth = op.batch_ndim(node)
    batch = np.broadcast_shapes(*(array.shape[:depth] for array in arguments))
    if math.prod(batch) > _MAX_UNROLLED_BATCH:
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
