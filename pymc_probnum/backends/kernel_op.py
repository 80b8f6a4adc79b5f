"""Ops whose work is done by one generated routine, under the Python, Numba and JAX backends.

A kernel is `i64 kernel(ptr unused, ptr buffers, ptr lengths)`: a pointer to each float64 input
and output, and the length of each axis of each input. It keeps no state, so threads may share it.
"""

import ctypes
import hashlib
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import numpy as np
import pytensor.tensor as pt
from llvmlite import ir as llvm_ir
from numba import types
from numba.core import cgutils
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic
from pytensor.graph import Apply, Op, Variable
from pytensor.graph.replace import _vectorize_node
from pytensor.link.numba.cache import compile_numba_function_src
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_and_cache_key
from pytensor.tensor.blockwise import vectorize_node_fallback

from pymc_probnum.compiler import flow, ir
from pymc_probnum.compiler.ir import INDEX, POINTER, Module, Routine
from pymc_probnum.compiler.memory import Block

# For each axis: its length, or the name of a length that is only known when the kernel runs.
type Layout = tuple[int | str, ...]

DONE, OTHER_SHAPES, REFUSED = range(3)
REFUSAL = (
    "A solver's inputs disagree in length, or its memory ran out. After pm.set_data, check that "
    "times, subjects, data and doses still match one another."
)
_KERNEL = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 3)


def export(
    module: Module, name: str, inputs: Sequence[Layout], outputs: Sequence[Layout], body: Callable
) -> None:
    """Write a kernel, whose work `body` writes given a Block for each input and output."""
    with Routine(module, 1 + len(inputs) + len(outputs)) as work:
        lengths, *pointers = work.arguments
        axes = [axis for layout in inputs for axis in layout]
        named: dict[int | str, Any] = {
            axis: ir.load(ir.offset(lengths, i), INDEX)
            for i, axis in enumerate(axes)
            if isinstance(axis, str)
        }
        shapes = [tuple(named.get(axis, axis) for axis in layout) for layout in [*inputs, *outputs]]
        body(*map(Block.over, pointers, shapes))
    with Routine(module, 2, export_as=name) as kernel:
        buffers, lengths = kernel.arguments
        first_seen: dict[str, ir.Value] = {}
        for i, axis in enumerate(axes):
            length = ir.load(ir.offset(lengths, i), INDEX)
            expected = first_seen.setdefault(axis, length) if isinstance(axis, str) else axis
            with flow.when(ir.compare("ne", length, expected)):
                flow.finish(REFUSED if isinstance(axis, str) else OTHER_SHAPES)
        memory = scratch = reserve(work.scratch + 8) if work.scratch else kernel.work
        if work.scratch:  # vector loads are faster from the start of a cache line
            scratch = ir.call(POINTER, "llvm.ptrmask.p0.i64", ir.offset(memory, 8), -64)
        pointers = [ir.load(ir.offset(buffers, i), POINTER) for i in range(len(pointers))]
        outcome = work.call_with(scratch, lengths, *pointers)
        if work.scratch:
            ir.call("void", "free", memory)
        flow.finish(outcome)


def reserve(doubles: Any, earlier: ir.Value = ir.NULL) -> ir.Value:
    """Heap memory, grown from `earlier`, to be freed; the kernel is refused if there is none."""
    pointer = ir.call(POINTER, "realloc", earlier, doubles * 8)
    with flow.when(ir.emit(ir.FLAG, f"icmp eq {ir.typed(pointer)}, null")):
        flow.finish(REFUSED)
    return pointer


class KernelOp(Op):
    """An Op over float64 tensors, computed by a kernel that is specialised to their shapes."""

    def layouts(self, shapes: Sequence[Any]) -> tuple[list[Layout], list[Layout]]:
        """The layouts of the inputs and outputs, given the inputs' shapes.

        A length in `shapes` may be symbolic, or None; it is passed through untouched.
        """
        raise NotImplementedError

    def kernel(self, inputs: tuple[Layout, ...]) -> int:
        """The address of the kernel for inputs with these layouts."""
        raise NotImplementedError

    def output_shapes(self, shapes: Sequence[Any]) -> list[tuple[Any, ...]]:
        inputs, outputs = self.layouts(shapes)
        named = {
            axis: length
            for layout, shape in zip(inputs[::-1], shapes[::-1], strict=True)
            for axis, length in zip(layout, shape, strict=True)
            if isinstance(axis, str) and length is not None
        }
        return [tuple(named.get(a) if isinstance(a, str) else a for a in axes) for axes in outputs]

    def address(self, shapes: Sequence[Any]) -> int:
        with global_compiler_lock:
            return self.kernel(tuple(self.layouts(shapes)[0]))

    def make_node(self, *inputs: Any) -> Apply:
        tensors = [pt.as_tensor(x).astype("float64") for x in inputs]
        shapes = self.output_shapes([x.type.shape for x in tensors])
        return Apply(self, tensors, [pt.tensor(dtype="float64", shape=shape) for shape in shapes])

    def infer_shape(self, node: Apply, shapes: Sequence[Any]) -> list[tuple[Any, ...]]:
        return self.output_shapes(shapes)

    def perform(self, node: Apply, inputs: Sequence[np.ndarray], storage: list) -> None:
        inputs = [np.asarray(x, dtype=float, order="C") for x in inputs]
        shapes = [x.shape for x in inputs]
        outputs = [np.empty(shape) for shape in self.output_shapes(shapes)]
        buffers = np.array([x.ctypes.data for x in [*inputs, *outputs]], np.uintp)
        lengths = np.array([n for shape in shapes for n in shape], np.int64)
        if _KERNEL(self.address(shapes))(None, buffers.ctypes.data, lengths.ctypes.data) != DONE:
            raise ValueError(REFUSAL)
        for cell, output in zip(storage, outputs, strict=True):
            cell[0] = output


@_vectorize_node.register(KernelOp)
def _vectorize_kernel(op: KernelOp, node: Apply, *inputs: Variable) -> Apply:
    # A Blockwise with nothing to loop over would hide the Op from its own rewrites.
    if all(new.type.ndim == old.type.ndim for new, old in zip(inputs, node.inputs, strict=True)):
        return op.make_node(*inputs)
    return vectorize_node_fallback(op, node, *inputs)


class _Slot:
    """Where Numba code finds an Op's kernel: the last one used, then a way to get another.

    That code knows the slot only by name, so PyTensor's cache of it holds none of our kernels.
    """

    def __init__(self, op: KernelOp, ndims: Sequence[int], name: str) -> None:
        self.op, self.ndims, self.name = op, ndims, name
        self.callback = _KERNEL(self._specialise)
        self.addresses = np.full(2, ctypes.cast(self.callback, ctypes.c_void_p).value, np.uintp)
        llvm.add_symbol(name, self.addresses.ctypes.data)

    def _specialise(self, unused: None, buffers: int, lengths: int) -> int:
        flat = iter(ctypes.cast(lengths, ctypes.POINTER(ctypes.c_int64))[: sum(self.ndims)])
        try:
            address = self.op.address([tuple(islice(flat, ndim)) for ndim in self.ndims])
        except BaseException:  # nothing can be raised through machine code
            traceback.print_exc()
            return REFUSED
        self.addresses[0] = address
        return _KERNEL(address)(unused, buffers, lengths)


_SLOTS_OF_FORM: Counter[str] = Counter()


@cache
def _slot(op: KernelOp, ndims: tuple[int, ...], source: str) -> _Slot:
    # A script that runs again names its slots alike, so its Numba code comes from the cache.
    form = hashlib.sha256((source + Path(__file__).read_text()).encode()).hexdigest()[:24]
    _SLOTS_OF_FORM[form] += 1
    return _Slot(op, ndims, f"pymc_probnum_{form}_{_SLOTS_OF_FORM[form]}")


def _invoker(slot: str) -> Any:
    @intrinsic
    def invoke(_: Any, inputs: Any, outputs: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            word, pointer = llvm_ir.IntType(64), cgutils.voidptr_t
            groups = [
                [
                    context.make_array(kind)(context, builder, array)
                    for kind, array in zip(kinds, cgutils.unpack_tuple(builder, group), strict=True)
                ]
                for kinds, group in zip(signature.args, arguments, strict=True)
            ]
            buffers = [builder.bitcast(x.data, pointer) for group in groups for x in group]
            lengths = [n for x in groups[0] for n in cgutils.unpack_tuple(builder, x.shape)]
            tables = [
                cgutils.pack_array(builder, buffers),
                cgutils.pack_array(builder, lengths, word),
            ]
            stored = [
                builder.bitcast(cgutils.alloca_once_value(builder, t), pointer) for t in tables
            ]
            kernel = llvm_ir.FunctionType(word, [pointer] * 3).as_pointer()
            addresses = builder.module.globals.get(slot) or llvm_ir.GlobalVariable(
                builder.module, llvm_ir.ArrayType(kernel, 2), slot
            )
            outcome = cgutils.alloca_once_value(builder, word(OTHER_SHAPES))
            for attempt in range(2):
                is_open = builder.icmp_signed("==", builder.load(outcome), word(OTHER_SHAPES))
                with builder.if_then(is_open):
                    target = builder.load(cgutils.gep_inbounds(builder, addresses, 0, attempt))
                    builder.store(builder.call(target, [pointer(None), *stored]), outcome)
            return builder.load(outcome)

        return types.int64(inputs, outputs), generate

    return invoke


class _Length:
    """The source code for the length of an input's axis."""

    def __init__(self, position: int, axis: int) -> None:
        self.source = f"x{position}.shape[{axis}]"

    def __repr__(self) -> str:
        return self.source


@register_funcify_and_cache_key(KernelOp)
def _numba_kernel(op: KernelOp, node: Apply, **_: Any) -> tuple[Callable, str]:
    ndims = tuple(var.type.ndim for var in node.inputs)
    shapes = [tuple(_Length(i, axis) for axis in range(n)) for i, n in enumerate(ndims)]
    inputs = [f"x{i}" for i in range(len(ndims))]
    outputs = [f"y{i}" for i in range(len(node.outputs))]
    contiguous = [f"contiguous({x})" if n else x for x, n in zip(inputs, ndims, strict=True)]
    allocations = [f"empty({shape})" for shape in op.output_shapes(shapes)]
    source = (
        f"({', '.join(inputs)}):\n"
        f"    {'; '.join(map('{} = {}'.format, outputs, allocations))}\n"
        f"    if invoke(({', '.join(contiguous)},), ({', '.join(outputs)},)) != {DONE}:\n"
        "        raise ValueError(REFUSAL)\n"
        f"    return {', '.join(outputs)}"
    )
    slot = _slot(op, ndims, f"{ndims}{source}")
    static = [var.type.shape for var in node.inputs]
    if not any(None in layout for layout in op.layouts(static)[0]):
        slot.addresses[0] = op.address(static)
    scope = {"empty": np.empty, "contiguous": np.ascontiguousarray, "REFUSAL": REFUSAL}
    scope["invoke"] = _invoker(slot.name)
    function = compile_numba_function_src(f"def {slot.name}{source}", slot.name, scope)
    return numba_njit(function), slot.name
