"""Finds where a right-hand side switches in time, so that steps can end exactly there."""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor import scalar as ps
from pytensor.gradient import disconnected_grad
from pytensor.graph import Apply, Variable
from pytensor.graph.traversal import ancestors, toposort, walk
from pytensor.tensor import TensorVariable
from pytensor.tensor.basic import MakeVector
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.extra_ops import SearchsortedOp

_COMPARISONS = (ps.LT, ps.LE, ps.GT, ps.GE)
_KINKS = (ps.Abs, ps.Maximum, ps.Minimum)
_HALFWAY = (ps.RoundHalfToEven, ps.RoundHalfAwayFromZero)
_ROUNDINGS = (ps.Floor, ps.Ceil, ps.Trunc, ps.IntDiv, *_HALFWAY)


def _operation(node: Apply) -> Any:
    return getattr(node.op, "scalar_op", getattr(node.op, "core_op", node.op))


def _is_staircase(node: Apply) -> bool:
    """Whether the node's output is piecewise constant, so that no gradient passes it."""
    operation = _operation(node)
    if isinstance(operation, ps.Cast):
        return node.inputs[0].dtype.startswith("float") and not node.out.dtype.startswith("float")
    return isinstance(operation, (*_COMPARISONS, *_ROUNDINGS, ps.Sign, SearchsortedOp))


def _slope(node: Apply, slopes: Sequence[Any]) -> Any:
    """The output's rate of change, or None unless it is piecewise linear in time.

    An input's slope is the number 0 if it is piecewise constant.
    """
    operation, inputs = _operation(node), node.inputs
    moving = [i for i, slope in enumerate(slopes) if isinstance(slope, Variable)]
    if not moving or _is_staircase(node):
        return 0
    if isinstance(operation, ps.Mul) and len(moving) == 1:
        return pt.mul(*(slopes[i] if i in moving else x for i, x in enumerate(inputs)))
    if isinstance(operation, ps.TrueDiv) and moving == [0]:
        return slopes[0] / inputs[1]
    if isinstance(operation, ps.Mod) and moving == [0]:
        return slopes[0]
    if isinstance(operation, ps.Abs):
        return pt.sign(inputs[0]) * slopes[0]
    if isinstance(
        operation, ps.Add | ps.Sub | ps.Neg | ps.Cast | ps.Identity | DimShuffle | MakeVector
    ):
        pairs = zip(inputs, slopes, strict=True)
        return node.op(*(slope + pt.zeros_like(x, dtype="float64") for x, slope in pairs))
    return None


def _in_time(t: Variable, y: Variable, output: Variable) -> Iterator[tuple[Apply, list[Any]]]:
    """The nodes whose inputs are piecewise linear in `t` and ignore `y`, with their slopes."""
    slopes: dict[Variable, Any] = {t: pt.constant(1.0, dtype="float64"), y: None}
    for node in toposort([output]):
        given = [slopes.get(var, 0) for var in node.inputs]
        is_known = not any(slope is None for slope in given)
        if is_known and any(isinstance(slope, Variable) for slope in given):
            yield node, given
        slopes.update(dict.fromkeys(node.outputs, _slope(node, given) if is_known else None))


def _gap(node: Apply, slopes: list[Any], with_kinks: bool) -> tuple[Any, Any] | None:
    """How far the node's argument is from its next switch, and how fast it moves."""
    operation, inputs = _operation(node), node.inputs
    if isinstance(operation, (*_COMPARISONS, ps.Sign, *_KINKS * with_kinks)) and len(inputs) < 3:
        if len(inputs) == 1:
            return -inputs[0], slopes[0]
        return inputs[1] - inputs[0], slopes[0] - slopes[1]
    if isinstance(operation, SearchsortedOp):
        is_one_table = all(inputs[0].type.broadcastable[:-1]) and not isinstance(
            slopes[0], Variable
        )
        if not (with_kinks and is_one_table):
            return None
        ahead = pt.clip(node.out - (slopes[1] < 0), 0, inputs[0].shape[-1] - 1)
        return inputs[0].ravel()[ahead] - inputs[1], slopes[1]
    if not (_is_staircase(node) or isinstance(operation, ps.Mod)):
        return None
    if len(inputs) == 2 and isinstance(slopes[1], Variable):
        return None
    period = inputs[1] if len(inputs) == 2 else 1.0
    phase, rate = inputs[0] / period + isinstance(operation, _HALFWAY) / 2, slopes[0] / period
    return pt.switch(rate > 0, pt.floor(phase) + 1, pt.ceil(phase) - 1) - phase, rate


def next_switch(t: Variable, y: Variable, output: Variable, with_kinks: bool) -> Any:
    """The first time after `t` at which `output` jumps, or None if it never does.

    `with_kinks` adds the corners of `abs`, `maximum`, `minimum` and interpolated tables.
    """
    waits = []
    for node, slopes in _in_time(t, y, output):
        if (found := _gap(node, slopes, with_kinks)) is not None:
            gap, rate = found
            wait = pt.switch(gap * rate > 0, gap / rate, np.inf).ravel()
            is_first = disconnected_grad(pt.eq(wait, wait.min()).astype("float64"))
            waits.append(pt.switch(is_first, wait, 0).sum() / is_first.sum())
    return t + reduce(_sooner, waits) if waits else None


def _sooner(a: TensorVariable, b: TensorVariable) -> TensorVariable:
    return pt.switch(b < a, b, a)


def _reached(outputs: Sequence[Variable], passes: Callable[[Apply], bool]) -> set[Variable]:
    return set(walk(outputs, lambda v: v.owner.inputs if v.owner and passes(v.owner) else None))


def _located(t: Variable, y: Variable, output: Variable, with_kinks: bool) -> set[Apply]:
    timed = _in_time(t, y, output)
    return {node for node, slopes in timed if _gap(node, slopes, with_kinks) is not None}


def thresholds(t: Variable, y: Variable, output: Variable) -> list[Apply]:
    """The comparisons and signs that change along the solution, at times not known in advance."""
    located = _located(t, y, output, with_kinks=False)
    return [
        node
        for node in toposort([output])
        if isinstance(_operation(node), (*_COMPARISONS, ps.Sign))
        and node not in located
        and not {t, y}.isdisjoint(_reached(node.inputs, lambda inner: not _is_staircase(inner)))
    ]


def without_gradient(t: Variable, y: Variable, output: Variable, adaptive: bool) -> set[Variable]:
    """The variables that act on `output` only through switches whose movement is not followed."""
    located = _located(t, y, output, with_kinks=adaptive)
    located.update(thresholds(t, y, output) if adaptive else [])

    def passes(node: Apply) -> bool:
        is_settled = {t, y}.isdisjoint(ancestors(node.inputs)) if _is_staircase(node) else True
        return is_settled or node in located

    felt = _reached([output], passes)
    return _reached([output], lambda node: True) - felt
