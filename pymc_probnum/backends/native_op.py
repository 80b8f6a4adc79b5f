"""What every Op over native code shares, and how compiled graphs call one.

They call a *kernel*, `i64 kernel(PyObject* slot, ptr buffers, ptr lengths)`. It takes a pointer to
each contiguous input and output, and the length of each axis of each input, and returns an
`Outcome`. It keeps no state, so threads may share it.
"""

import ctypes
import sys
from collections.abc import Sequence
from functools import cache
from itertools import islice
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Apply, Op, Variable
from pytensor.graph.replace import _vectorize_node
from pytensor.tensor.blockwise import vectorize_node_fallback

from . import runtime

# The dtype and the number of axes of each input.
type Signature = tuple[tuple[np.dtype, int], ...]

_MEMORY = ctypes.c_char * sys.maxsize  # a buffer that begins at an address, for an array to view


class NativeOp(Op):
    """An Op with float64 outputs, which JAX differentiates by its `pullback`."""

    def output_shapes(self, shapes: Sequence[Any]) -> list[tuple[Any, ...]]:
        """From the inputs' static, symbolic or actual shapes."""
        raise NotImplementedError

    def evaluate(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        raise NotImplementedError

    def address(self, shapes: Sequence[Any]) -> int:
        """The kernel for inputs of these shapes: by default, one that calls `evaluate`."""
        return runtime.address("call_python")

    def make_node(self, *inputs: Any) -> Apply:
        tensors = [pt.as_tensor(x) for x in inputs]
        tensors = [x.astype("float64") if x.dtype.startswith("float") else x for x in tensors]
        shapes = self.output_shapes([x.type.shape for x in tensors])
        return Apply(self, tensors, [pt.tensor(dtype="float64", shape=shape) for shape in shapes])

    def infer_shape(self, node: Apply, shapes: Sequence[Any]) -> list[tuple[Any, ...]]:
        return self.output_shapes(shapes)

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[True] * len(node.outputs) for _ in node.inputs]

    def perform(self, node: Apply, inputs: Sequence[np.ndarray], storage: list) -> None:
        for cell, output in zip(storage, self.evaluate(inputs), strict=True):
            cell[0] = output


@_vectorize_node.register(NativeOp)
def _vectorize(op: NativeOp, node: Apply, *inputs: Variable) -> Apply:
    # A Blockwise with nothing to loop over would hide the Op from its own rewrites.
    if all(new.type.ndim == old.type.ndim for new, old in zip(inputs, node.inputs, strict=True)):
        return op.make_node(*inputs)
    return vectorize_node_fallback(op, node, *inputs)


def signature_of(node: Apply) -> Signature:
    return tuple((x.type.numpy_dtype, x.type.ndim) for x in node.inputs)


class Slot:
    """Where compiled code finds an Op, and what `call_python` calls.

    Attributes:
        table: The address of the kernel that was last used, that of `call_python`, and our own.
    """

    def __init__(self, op: NativeOp, signature: Signature) -> None:
        self.op, self.signature = op, signature
        self.table = np.array([*[runtime.address("call_python")] * 2, id(self)], np.uintp)

    def __call__(self, buffers: int, lengths: int) -> None:
        """Run the Op, and leave the kernel that suits these shapes for next time."""
        dtypes, ndims = zip(*self.signature, strict=True)
        flat = iter(_view(lengths, sum(ndims), np.int64).tolist())
        shapes = [tuple(islice(flat, ndim)) for ndim in ndims]
        self.table[0] = self.op.address(shapes)
        output_shapes = self.op.output_shapes(shapes)
        pointers = iter(_view(buffers, len(shapes) + len(output_shapes), np.uintp).tolist())
        inputs = [_view(next(pointers), *form) for form in zip(shapes, dtypes, strict=True)]
        for shape, result in zip(output_shapes, self.op.evaluate(inputs), strict=True):
            _view(next(pointers), shape, np.float64)[...] = result


# Compiled code holds a slot's bare address, so it stays for the life of the process.
slot_for = cache(Slot)


def _view(address: int, shape: Any, dtype: Any) -> np.ndarray:
    return np.ndarray(shape, dtype, _MEMORY.from_address(address))
