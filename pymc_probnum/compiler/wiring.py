"""Where the Ops that only move and add entries send them, for arrays of any dtype."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pytensor import sparse as pytensor_sparse
from pytensor.compile.ops import DeepCopyOp, TypeCastingOp
from pytensor.graph import Apply, Op
from pytensor.tensor import basic, extra_ops, subtensor
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Dot
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape, SpecifyShape

from .array_rules import as_input, flat_positions, perform
from .ir import Unsupported

_IDENTITIES = (TypeCastingOp, DeepCopyOp, basic.TensorFromScalar, basic.ScalarFromTensor)
_PUTS = (subtensor.IncSubtensor, subtensor.AdvancedIncSubtensor)
_JOINS = (basic.Join, basic.MakeVector)
_PICKS = (
    *(DimShuffle, Reshape, JoinDims, SplitDims, SpecifyShape, basic.Split, basic.ExtractDiag),
    *(extra_ops.Repeat, subtensor.Subtensor, subtensor.AdvancedSubtensor),
)


def n_moved(node: Apply) -> int:
    """How many of the node's inputs it moves about. The others say how."""
    if isinstance(node.op, _JOINS):
        return len(node.inputs)
    if isinstance(node.op, _PUTS):
        return 2 * node.op.set_instead_of_inc
    return int(isinstance(node.op, (*_IDENTITIES, *_PICKS, basic.Alloc)))


def moved(node: Apply, arrays: Sequence[np.ndarray], settings: Sequence[Any]) -> list[np.ndarray]:
    op, array = node.op, arrays[0]
    if isinstance(op, _IDENTITIES):
        return [array]
    if isinstance(op, _JOINS):
        return [np.concatenate(arrays, op.axis) if isinstance(op, basic.Join) else np.stack(arrays)]
    if isinstance(op, _PUTS):
        result, at = array.flatten(), _targets(node, array.shape, settings)
        result[at.ravel()] = np.broadcast_to(arrays[1], at.shape).ravel()
        return [result.reshape(array.shape)]
    fixed = [as_input(*pair) for pair in zip(settings, node.inputs[1:], strict=True)]
    if isinstance(op, basic.Alloc):
        return [np.broadcast_to(array, tuple(map(int, fixed)))]
    sources = perform(node, [np.arange(array.size).reshape(array.shape), *fixed])
    return [array.ravel()[at.astype(int).ravel()].reshape(at.shape) for at in sources]


def is_increment(node: Apply) -> bool:
    return isinstance(node.op, _PUTS) and not node.op.set_instead_of_inc


def incremented(
    node: Apply, shape: tuple[int, ...], values: np.ndarray, indices: Sequence[Any]
) -> tuple[np.ndarray, np.ndarray]:
    """Flat positions in an array of this shape, and the entry of `values` that each is given."""
    if getattr(node.op, "ignore_duplicates", False):
        raise Unsupported("an increment that ignores duplicates")
    at = _targets(node, shape, indices)
    return at.ravel(), np.broadcast_to(values, at.shape).ravel()


def _targets(node: Apply, shape: tuple[int, ...], indices: Sequence[Any]) -> np.ndarray:
    fixed = [np.asarray(as_input(*pair)) for pair in zip(indices, node.inputs[2:], strict=True)]
    return np.asarray(flat_positions(node.op, shape, fixed, node.inputs[2:]))


def in_rows(array: np.ndarray, axes: Sequence[int] | None) -> tuple[np.ndarray, tuple[int, ...]]:
    """A row for each result of a reduction along `axes`, and the shape of those results."""
    axes = range(array.ndim) if axes is None else axes
    kept = [axis for axis in range(array.ndim) if axis not in axes]
    shape = tuple(array.shape[axis] for axis in kept)
    return array.transpose(*kept, *axes).reshape(int(np.prod(shape)), -1), shape


def plain_op(node: Apply) -> Op:
    """The node's Op, out of a batch that has no axes."""
    is_wrapped = isinstance(node.op, Blockwise) and not node.op.batch_ndim(node)
    return node.op.core_op if is_wrapped else node.op


def is_product(node: Apply) -> bool:
    """Whether it is one of two vectors or matrices, dense or sparse."""
    return isinstance(plain_op(node), Dot | pytensor_sparse.Dot | pytensor_sparse.StructuredDot)
