"""Tables in a right-hand side: an index that leaves one, and padding that is no part of one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor import scalar as ps
from pytensor.graph import Apply, Constant, Variable
from pytensor.graph.traversal import toposort, walk
from pytensor.tensor import TensorVariable, subtensor
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.extra_ops import SearchsortedOp
from pytensor.tensor.sort import ArgSortOp
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor, unflatten_index_variables

from .graph import is_real, operation, shape_of

LOOK_UPS = (Subtensor, AdvancedSubtensor)
PUTS = (subtensor.IncSubtensor, subtensor.AdvancedIncSubtensor)


def computed_indices(node: Apply) -> dict[int, TensorVariable]:
    """Those of a look-up or a put that are not constants, by the table's axis."""
    if not isinstance(op := operation(node), (*LOOK_UPS, *PUTS)):
        return {}
    entries = unflatten_index_variables(node.inputs[1 + isinstance(op, PUTS) :], op.idx_list)
    first = node.op.batch_ndim(node) if isinstance(node.op, Blockwise) else 0
    return {axis: pt.as_tensor(x) for axis, x in enumerate(entries, first) if _is_computed(x)}


def _is_computed(entry: Any) -> bool:
    return isinstance(entry, Variable) and not isinstance(entry, Constant) and entry.dtype != "bool"


def is_outside(index: TensorVariable, length: Any) -> TensorVariable:
    return (index < -length) | (index >= length)


def stray_index(outputs: Sequence[Variable]) -> list[TensorVariable] | None:
    """An index that is out of range and its table's length, or NaN; None if all are constants."""
    index = length = pt.constant(np.nan)
    for node in toposort(outputs):
        for axis, entry in computed_indices(node).items():
            n, at = shape_of(node.inputs[0])[axis], entry.astype("float64")
            stray = pt.switch(is_outside(at, n), at, -np.inf).max()
            index = pt.switch(stray > -np.inf, stray, index)
            length = pt.switch(stray > -np.inf, n, length)
    return None if isinstance(index, Constant) else [index, length]


def is_interpolation(node: Apply) -> bool:
    """Whether it is one of the look-ups of `pt.interp`, which clips them to its knots."""
    integers = walk(node.inputs[1:], lambda x: x.owner and not is_real(x) and x.owner.inputs)
    steps = [x.owner for x in integers if x.owner and not is_real(x)]
    is_clipped = any(isinstance(operation(step), ps.Clip) for step in steps)
    return is_clipped and any(_knot_order(step) is not None for step in steps)


def without_padding(outputs: Sequence[Variable]) -> dict[Variable, Variable]:
    """Replacements by which `pt.interp` skips knots that are NaN, as in a ragged table.

    It sorts its knots and values by one permutation, which puts NaN last. Repeating the last real
    position in their place makes the table end there.
    """
    orders = [_knot_order(node) for node in toposort(outputs)]
    replacements = {}
    for order in filter(lambda order: order is not None, orders):
        knots = order.owner.inputs[0]
        if not isinstance(knots, Constant) or np.isnan(knots.data).any():
            last = (~pt.isnan(knots)).sum() - 1
            padded = pt.argsort(knots)[pt.minimum(pt.arange(knots.shape[0]), last)]
            replacements[order] = order.type.filter_variable(padded)
    return replacements


def _knot_order(node: Apply) -> Any:
    """If the node searches `knots[argsort(knots)]`, that `argsort`."""
    if not isinstance(operation(node), SearchsortedOp):
        return None
    for inner in reversed(list(toposort(node.inputs[:1]))):
        if isinstance(inner.op, AdvancedSubtensor):
            order = inner.inputs[-1]
            is_sorting = order.owner is not None and isinstance(operation(order.owner), ArgSortOp)
            return order if is_sorting and order.ndim == 1 else None
    return None
