"""Makes an index that is out of range fail the solve, wherever it has an effect.

A kernel reads NaN there, which arithmetic passes on but `nan > 0` does not. So the entries that
such an index leaves *unknown* are followed through the graph. A branch that is not taken, a factor
of zero or a logical operand that settles the result makes an entry known again.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor import scalar as ps
from pytensor.graph import Apply, Variable, ancestors
from pytensor.graph.traversal import toposort
from pytensor.tensor import TensorVariable, basic
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.math import Dot

from .graph import ADDITIVE, Moving, is_real, operation
from .indices import LOOK_UPS, PUTS, computed_indices, is_interpolation, is_outside

_CORNERS = (ps.Maximum, ps.Minimum, ps.Clip)  # these become switches


def guarded(
    result: TensorVariable, conditions: Sequence[TensorVariable], t: Variable, z: Variable
) -> TensorVariable:
    """`result`, but NaN while it or an event's condition rests on an index that is out of range."""
    outputs, nodes, varying = [result, *conditions], [], {t, z}
    for node in toposort(outputs):
        if not varying.isdisjoint(node.inputs):  # the others run once, outside the solver
            nodes.append(node)
            varying.update(node.outputs)
    at_risk, moving = _at_risk(nodes, conditions), Moving(t, z)
    unknown: dict[Variable, TensorVariable] = {}  # each mask broadcasts to its variable
    for node in nodes:
        masks = [_strays(node, varying)] if node in at_risk else []
        if not unknown.keys().isdisjoint(node.inputs):
            masks.append(_passed_on(node, [unknown.get(x) for x in node.inputs], moving, varying))
        if masks:
            unknown.update(dict.fromkeys(node.outputs, _either(masks)))
    if not (flags := [unknown[x].any() for x in outputs if x in unknown]):
        return result
    return result + pt.switch(_either(flags), np.nan, 0.0)


def _at_risk(nodes: Sequence[Apply], conditions: Sequence[Variable]) -> set[Apply]:
    """The puts at computed indices, and those look-ups whose NaN could be lost."""
    deciding = set(ancestors([*conditions, *(x for node in nodes for x in _drops_nan(node))]))
    return {
        node
        for node in nodes
        if computed_indices(node)
        and (isinstance(operation(node), PUTS) or node.out in deciding)
        and not is_interpolation(node)
    }


def _drops_nan(node: Apply) -> Sequence[Variable]:
    """The inputs whose NaN need not show in the result."""
    op = operation(node)
    if isinstance(op, ps.Switch):
        return node.inputs[:1]
    is_arithmetic = isinstance(op, (*ADDITIVE, Dot, ps.ScalarOp)) and not isinstance(op, _CORNERS)
    return [] if is_arithmetic and is_real(node.outputs[0]) else node.inputs


def _either(masks: Sequence[Any]) -> TensorVariable:
    return reduce(pt.or_, [mask for mask in masks if mask is not None])


def _length(x: TensorVariable, axis: int) -> Any:
    """A number if it can be, so that a mask that does not vary stays outside the solver."""
    return x.type.shape[axis] or x.shape[axis]


def _strays(node: Apply, varying: set[Variable]) -> TensorVariable:
    """Which entries of the result the node's own indices leave unknown."""
    table, masks = node.inputs[0], []
    for axis, index in computed_indices(node).items():
        # A table of data may grow, whatever its type says.
        is_of_state = table in varying and varying.isdisjoint(ancestors([index]))
        masks.append(is_outside(index, _length(table, axis) if is_of_state else table.shape[axis]))
    if isinstance(operation(node), PUTS):
        return _either([mask.any() for mask in masks])
    return _by_position(node, masks)


def _by_position(node: Apply, masks: Sequence[TensorVariable]) -> TensorVariable:
    """From masks of a look-up's indices, that of its result."""
    mask, idx_list = _either(masks), operation(node).idx_list
    leading = [x for x in idx_list if not isinstance(x, slice)]
    if isinstance(node.op, Blockwise):
        is_aligned = all(x.ndim == node.op.batch_ndim(node) for x in node.inputs[1:])
    else:  # the indices' axes lead the result's, unless a slice precedes them
        is_aligned = list(idx_list[: len(leading)]) == leading
        is_aligned &= mask.ndim == max(getattr(x, "ndim", 0) for x in node.inputs[1:])
    if not (mask.ndim and is_aligned):
        return mask.any()
    return pt.shape_padright(mask, node.out.ndim - mask.ndim)


def _passed_on(
    node: Apply, masks: list[Any], moving: Moving, varying: set[Variable]
) -> TensorVariable:
    """Which entries of the result are unknown, from the inputs' masks. None is a known input."""
    op = operation(node)
    if isinstance(op, ps.Switch):
        branches = [np.False_ if mask is None else mask for mask in masks[1:]]
        return _either([masks[0], pt.switch(node.inputs[0], *branches)])
    if isinstance(node.op, Elemwise):
        pairs = zip(node.inputs, masks, strict=True)
        settling = [_settles(op, x, mask) for x, mask in pairs if x not in moving]
        return reduce(pt.and_, [~x for x in settling if x is not None], _either(masks))
    if isinstance(op, LOOK_UPS) and masks[0] is None:
        return _by_position(node, masks[1:])
    if isinstance(op, basic.Join | basic.MakeVector):
        n_moved = len(masks)
    else:
        n_moved = 2 if isinstance(op, PUTS) else 1
    # Masks that stay outside the solver must not meet a computed index, as none is checked there.
    is_safe = all(x in varying for x in node.inputs[n_moved:]) or not computed_indices(node)
    if isinstance(op, ADDITIVE) and is_safe and all(mask is None for mask in masks[n_moved:]):
        return _moved(node, masks[:n_moved])
    return _either([mask.any() for mask in masks if mask is not None])


def _settles(op: Any, operand: TensorVariable, mask: Any) -> TensorVariable | None:
    """Where this operand decides the result, whatever the others are."""
    if isinstance(op, ps.Mul | ps.AND):
        decides = pt.eq(operand, 0)
    elif isinstance(op, ps.OR) and operand.dtype == "bool":
        decides = operand
    else:
        return None
    return decides if mask is None else decides & ~mask


def _moved(node: Apply, masks: list[Any]) -> TensorVariable:
    """The masks of the first inputs, picked, joined or summed as those inputs are."""
    if all(mask is not None and not mask.ndim for mask in masks):
        return _either(masks)
    counts = [_spread(mask, x) for x, mask in zip(node.inputs, masks, strict=False)]
    return pt.neq(node.op.make_node(*counts, *node.inputs[len(masks) :]).out, 0)


def _spread(mask: Any, x: TensorVariable) -> TensorVariable:
    """The mask, with the type of `x`."""
    mask = pt.as_tensor(np.False_ if mask is None else mask).astype(x.dtype)
    if mask.broadcastable == x.broadcastable:
        return mask
    return pt.broadcast_to(mask, [_length(x, axis) for axis in range(x.ndim)])
