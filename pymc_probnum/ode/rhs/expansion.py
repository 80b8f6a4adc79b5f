"""Writes compound operations out, so that each choice in them is a plain comparison or corner."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor import scalar as ps
from pytensor.compile.builders import OpFromGraph
from pytensor.graph import Apply, Variable, graph_replace
from pytensor.graph.traversal import toposort
from pytensor.tensor import TensorVariable
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.extra_ops import SearchsortedOp
from pytensor.tensor.math import Argmax, Max, Min
from pytensor.tensor.sort import ArgSortOp
from pytensor.tensor.subtensor import Subtensor

from .graph import Moving, is_real, operation, rebuilt, shape_of

COMPARISONS = (ps.LT, ps.LE, ps.GT, ps.GE, ps.EQ, ps.NEQ)
ROUNDINGS = (ps.Floor, ps.Ceil, ps.Trunc, ps.RoundHalfToEven, ps.RoundHalfAwayFromZero)
_STAIRCASES = (*COMPARISONS, *ROUNDINGS, ps.Sign, ps.Mod, ps.IntDiv, SearchsortedOp, Argmax)

# Locating a corner costs a step. With more of them than this in one array, it is cheaper to let
# the error control resolve them, which it can because the right-hand side is continuous there.
MAX_CORNERS = 256


def expanded(outputs: Sequence[Variable], moving: Moving) -> list[TensorVariable]:
    def rule(node: Apply, inputs: list[Any]) -> Any:
        if _is_look_up(node):  # as indexing, its gradient touches only the entries that it read
            return inputs[0].squeeze(range(node.op.batch_ndim(node)))[tuple(inputs[1:])]
        if not moving.among(inputs):
            return None
        op, x = operation(node), inputs[0]
        if isinstance(node.op, OpFromGraph) and len(node.outputs) == 1 and _hides_jumps(node):
            inner = node.op.fgraph.unfreeze()
            body = graph_replace(
                inner.outputs, dict(zip(inner.inputs, inputs, strict=True)), strict=False
            )
            return expanded(body, moving)[0]
        if isinstance(op, ps.Clip):
            return pt.minimum(pt.maximum(x, inputs[1]), inputs[2])
        if isinstance(op, ps.Mod):
            periods = x // inputs[1]
            return x - pt.switch(pt.eq(periods, 0), 0.0, inputs[1] * periods)
        if isinstance(op, ps.Cast) and not is_real(node.out):
            return pt.neq(x, 0) if node.out.dtype == "bool" else pt.trunc(x)
        if isinstance(op, ps.Switch) and x in moving:
            return pt.switch(pt.neq(x, 0), *inputs[1:])
        if isinstance(op, Argmax):
            return _tournament(x, op.axis)[1]
        if isinstance(op, Max | Min) and math.prod(shape_of(x)) <= MAX_CORNERS:
            sign = 1 if isinstance(op, Max) else -1
            return sign * _tournament(sign * x, op.axis)[0]
        return None

    return rebuilt(outputs, rule)


def _is_look_up(node: Apply) -> bool:
    """Whether it reads one table at an array of positions, as `pt.interp` of an array does."""
    if not (isinstance(node.op, Blockwise) and isinstance(core := node.op.core_op, Subtensor)):
        return False
    is_shared = all(node.inputs[0].broadcastable[: node.op.batch_ndim(node)])
    return is_shared and core.idx_list == tuple(range(len(node.inputs) - 1))


def _tournament(x: TensorVariable, axes: Sequence[int] | None) -> tuple[Any, Any]:
    """The largest entry along `axes` and its position, by comparing neighbours in rounds."""
    shape = shape_of(x)
    axes = range(x.ndim) if axes is None else axes
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    n = math.prod(shape[axis] for axis in axes)
    values = x.transpose(*kept, *axes).reshape((*(shape[axis] for axis in kept), n))
    places = pt.zeros(values.type.shape) + np.arange(n)
    while n > 1:
        left, right, odd = np.s_[..., : n - 1 : 2], np.s_[..., 1::2], np.s_[..., n - 1 :]
        first, second = values[left], values[right]
        winners = pt.maximum(first, second), pt.switch(first >= second, places[left], places[right])
        if n % 2:
            values = pt.concatenate([winners[0], values[odd]], -1)
            places = pt.concatenate([winners[1], places[odd]], -1)
        else:
            values, places = winners
        n = math.ceil(n / 2)
    return values[..., 0], places[..., 0]


def _hides_jumps(node: Apply) -> bool:
    """Whether the node's inner graph, if it has one, can jump."""
    inner = getattr(operation(node), "fgraph", None)
    return inner is not None and any(
        (isinstance(operation(x), _STAIRCASES) and is_real(x.inputs[0])) or _hides_jumps(x)
        for x in toposort(inner.outputs)
    )


def unlocatable(outputs: Sequence[Variable], moving: Moving) -> list[Apply]:
    """The nodes that can jump along the solution, at places that cannot be read from the graph."""

    def is_opaque(node: Apply) -> bool:
        is_inlined = isinstance(node.op, OpFromGraph) and len(node.outputs) == 1
        if is_inlined:
            inner = node.op.fgraph
            return bool(unlocatable(inner.outputs, Moving(*inner.inputs)))
        return isinstance(operation(node), ArgSortOp) or _hides_jumps(node)

    return [node for node in toposort(outputs) if moving.among(node.inputs) and is_opaque(node)]
