"""Calls a `NativeOp` from JAX. Importing this module imports JAX.

On the CPU, XLA calls the kernel through its foreign function interface (FFI). Any other device
hands the arrays to the host.
"""

import re
import traceback
import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pymc_probnum.compiler import flow, foreign, ir, jit, python_api
from pymc_probnum.compiler.ir import INDEX, INT32, POINTER, Module, Routine, Value

from . import interrupts, runtime
from .native_op import NativeOp, Signature, slot_for
from .runtime import REFUSAL, Outcome

_TARGET = "pymc_probnum_kernel"

# Positions in 8-byte words within the structs of XLA's c_api.h, and the versions that have them.
KNOWN_VERSIONS = [(0, minor) for minor in range(3, 7)]
WORDS = {
    "CallFrame": {"extension_start": 1, "api": 2, "args": 5, "rets": 10},
    "Args": {"size": 2, "args": 4},
    "Rets": {"size": 2, "rets": 4},
    "Buffer": {"data": 3},
    "Metadata_Extension": {"extension_base.type": 1, "metadata": 3},
    "Metadata": {"api_version.major_version": 3, "traits": 4},
    "Api": {"XLA_FFI_Error_Create": 6},
    "Error_Create_Args": {"struct_size": 0, "extension_start": 1, "message": 2, "errc": 3},
}
_ASKS_FOR_METADATA, _ABORTED = 1, 10
_RAISED = "A solver was interrupted, or raised the exception that is printed above."


def call(op: NativeOp, signature: Signature, inputs: Sequence[Any]) -> list[jax.Array]:
    """The Op's outputs, in float64 whatever JAX's default is."""
    interrupts.listen()
    interrupts.count_signals()
    with jax.enable_x64(True):
        arrays = [jnp.asarray(x, dtype) for x, (dtype, _) in zip(inputs, signature, strict=True)]
        on_host = partial(_call_on_host, op, signature)
        if not _has_handler():
            return on_host(*arrays)
        on_cpu = partial(_call_kernel, op, signature)
        return jax.lax.platform_dependent(*arrays, cpu=on_cpu, default=on_host)


def calls_directly() -> bool:
    """Whether kernels are called without a callback, on the default device."""
    return jax.default_backend() == "cpu" and _has_handler()


def _call_kernel(op: NativeOp, signature: Signature, *arrays: jax.Array) -> list[jax.Array]:
    shapes = [x.shape for x in arrays]
    lengths = [n for shape in shapes for n in shape]
    header = np.array([op.address(shapes), id(_loud_slot(op, signature)), *lengths], np.int64)
    results = [jax.ShapeDtypeStruct(shape, jnp.float64) for shape in op.output_shapes(shapes)]
    return list(jax.ffi.ffi_call(_TARGET, results, vmap_method="sequential")(header, *arrays))


@cache
def _loud_slot(op: NativeOp, signature: Signature) -> Callable[[int, int], None]:
    """It prints an exception, which would be lost with the state of XLA's thread."""

    def run(buffers: int, lengths: int) -> None:
        try:
            slot_for(op, signature)(buffers, lengths)
        except Exception:
            traceback.print_exc()
            raise

    return run


def _call_on_host(op: NativeOp, signature: Signature, *arrays: jax.Array) -> list[jax.Array]:
    """Arrays travel as bytes, because a callback's types are cut to JAX's default width."""

    def evaluate(*raw: Any) -> list[np.ndarray]:
        pairs = zip(raw, signature, strict=True)
        inputs = [np.asarray(x).view(dtype)[..., 0] for x, (dtype, _) in pairs]
        return [np.asarray(x, order="C")[..., None].view("uint8") for x in op.evaluate(inputs)]

    shapes = op.output_shapes([x.shape for x in arrays])
    results = [jax.ShapeDtypeStruct((*shape, 8), jnp.uint8) for shape in shapes]
    raw = [x[..., None].view(jnp.uint8) for x in arrays]
    outputs = jax.pure_callback(evaluate, results, *raw, vmap_method="sequential")
    return [jax.lax.bitcast_convert_type(x, jnp.float64) for x in outputs]


def _installed_version() -> tuple[int, ...]:
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text(encoding="utf-8")
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header)))


@cache
def _has_handler() -> bool:
    """Register our handler, unless this XLA may lay its structs out differently."""
    if (version := _installed_version()) not in KNOWN_VERSIONS:
        warnings.warn(
            f"JAX {jax.__version__} has version {version} of XLA's foreign function interface, but "
            f"pymc_probnum knows only {KNOWN_VERSIONS[0]} to {KNOWN_VERSIONS[-1]}. It refuses that "
            "interface and uses callbacks, which are slower. Upgrade pymc_probnum, or sample with "
            "nutpie.",
            stacklevel=2,
        )
        return False
    address = jit.load(handler_module())[_TARGET]
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(address), platform="cpu")
    return True


def _field(pointer: Value, struct: str, name: str) -> Value:
    return ir.offset(pointer, WORDS[struct][name])


def _read(pointer: Value, struct: str, name: str, kind: str = POINTER) -> Value:
    return ir.load(_field(pointer, struct, name), kind)


def handler_module() -> Module:
    """The call's first argument holds the addresses of its kernel and slot, then its lengths."""
    with Routine(Module(), 0, export_as=_TARGET) as handler:
        frame = handler.work
        _answer_query(_read(frame, "CallFrame", "extension_start"))
        buffers = _gather_buffers(frame)
        header = ir.load(buffers, POINTER)
        kernel, slot = (ir.load(ir.offset(header, i), POINTER) for i in range(2))
        outcome = runtime.call_kernel(kernel, slot, ir.offset(buffers, 1), ir.offset(header, 2))
        with flow.when(ir.compare("eq", outcome, Outcome.RAISED)):
            python_api.clear_exception()
            _fail(frame, _RAISED)
        with flow.when(ir.compare("ne", outcome, Outcome.DONE)):
            _fail(frame, REFUSAL)
    return handler.module


def _answer_query(extension: Value) -> None:
    """XLA asks a new handler for its version. We claim the oldest that we know."""
    with flow.when(foreign.is_nonzero(extension)):
        kind = _read(extension, "Metadata_Extension", "extension_base.type", INT32)
        with flow.when(foreign.is_equal(kind, _ASKS_FOR_METADATA)):
            metadata = _read(extension, "Metadata_Extension", "metadata")
            major, minor = KNOWN_VERSIONS[0]
            ir.store(_field(metadata, "Metadata", "api_version.major_version"), minor << 32 | major)
            ir.store(_field(metadata, "Metadata", "traits"), Value("0", INT32))
            flow.finish(0)


def _gather_buffers(frame: Value) -> Value:
    """A table of pointers to the data of the arguments, and then of the results."""
    arguments, results = (_field(frame, "CallFrame", name) for name in ("args", "rets"))
    n_arguments = _read(arguments, "Args", "size", INDEX)
    n_results = _read(results, "Rets", "size", INDEX)
    table = ir.emit(POINTER, f"alloca ptr, {ir.typed(n_arguments + n_results)}")

    def copy(buffers: Value, n: Value, start: Any) -> None:
        for i in flow.count(n):
            buffer = ir.load(ir.offset(buffers, i), POINTER)
            ir.store(ir.offset(table, start + i), _read(buffer, "Buffer", "data"))

    copy(_read(arguments, "Args", "args"), n_arguments, 0)
    copy(_read(results, "Rets", "rets"), n_results, n_arguments)
    return table


def _fail(frame: Value, message: str) -> None:
    fields = WORDS["Error_Create_Args"]
    arguments = ir.allocate(len(fields))
    values = (8 * len(fields), ir.NULL, foreign.string(message), _ABORTED)
    for word, value in zip(fields.values(), values, strict=True):
        ir.store(ir.offset(arguments, word), value)
    create = _read(_read(frame, "CallFrame", "api"), "Api", "XLA_FFI_Error_Create")
    flow.finish(ir.emit(INDEX, f"call i64 {create.name}({ir.typed(arguments)})", pure=False))
