"""Calls a kernel from JAX, through XLA's foreign function interface on the CPU.

Importing this module imports JAX.
"""

from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pymc_probnum.compiler import flow, ir, jit
from pymc_probnum.compiler.ir import INDEX, POINTER, Module, Routine, Value

from .kernel_op import DONE, KernelOp

_TARGET = "pymc_probnum_kernel"

# Positions, in 8-byte words, within the structs of XLA's stable C interface (c_api.h).
_FRAME_EXTENSION, _FRAME_ARGUMENTS, _FRAME_RESULTS = 1, 5, 10
_LIST_SIZE, _LIST_ITEMS, _BUFFER_DATA = 2, 4, 3
_EXTENSION_TYPE, _EXTENSION_METADATA, _METADATA_VERSION, _METADATA_TRAITS = 1, 3, 3, 4
_ASKS_FOR_METADATA = 1
_VERSION = 3 << 32  # major 0, minor 3
_MAX_BUFFERS = 4096


def _word(pointer: Value, position: Any, kind: str = POINTER) -> Value:
    return ir.load(ir.offset(pointer, position), kind)


def _write_handler(frame: Value) -> None:
    """The first argument holds the kernel's address and then its lengths; the last result says
    how it ended."""
    with flow.when(ir.compare("ne", _word(frame, _FRAME_EXTENSION, INDEX), 0)):
        extension = _word(frame, _FRAME_EXTENSION)
        kind = _word(extension, _EXTENSION_TYPE, "i32")
        with flow.when(ir.emit(ir.FLAG, f"icmp eq {ir.typed(kind)}, {_ASKS_FOR_METADATA}")):
            metadata = _word(extension, _EXTENSION_METADATA)
            ir.store(ir.offset(metadata, _METADATA_VERSION), _VERSION)
            ir.store(ir.offset(metadata, _METADATA_TRAITS), Value("0", "i32"))
            flow.finish(0)
    buffers = ir.emit(POINTER, f"alloca [{_MAX_BUFFERS} x ptr]")
    filled = flow.Variable(0)
    for group in (ir.offset(frame, _FRAME_ARGUMENTS), ir.offset(frame, _FRAME_RESULTS)):
        for i in flow.count(_word(group, _LIST_SIZE, INDEX)):
            data = _word(_word(_word(group, _LIST_ITEMS), i), _BUFFER_DATA)
            ir.store(ir.offset(buffers, filled.value), data)
            filled.value += 1
    header = _word(buffers, 0)
    tables = f"{ir.typed(ir.offset(buffers, 1))}, {ir.typed(ir.offset(header, 1))}"
    outcome = ir.emit(INDEX, f"call i64 {_word(header, 0).name}(ptr null, {tables})", pure=False)
    ir.store(_word(buffers, filled.value - 1), outcome)


@cache
def _register() -> None:
    module = Module()
    with Routine(module, 0, export_as=_TARGET) as handler:
        _write_handler(handler.work)
    address = jit.load(module)[_TARGET]
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(address), platform="cpu")


def call(op: KernelOp, *inputs: Any) -> list[jax.Array]:
    """The Op's outputs. XLA cannot raise, so a refused call gives NaN."""
    _register()
    arrays = [jnp.asarray(x, jnp.float64) for x in inputs]
    shapes = [x.shape for x in arrays]
    header = np.array([op.address(shapes), *(n for shape in shapes for n in shape)], np.int64)
    results = [jax.ShapeDtypeStruct(shape, jnp.float64) for shape in op.output_shapes(shapes)]
    results.append(jax.ShapeDtypeStruct((), jnp.int64))
    *outputs, outcome = jax.ffi.ffi_call(_TARGET, results, vmap_method="sequential")(
        header, *arrays
    )
    return [jnp.where(outcome == DONE, outputs[0], jnp.nan), *outputs[1:]]
