"""The ways between Python and kernels, which run without the GIL and cannot raise."""

import ctypes
from collections.abc import Sequence
from enum import IntEnum
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir as llvm_ir
from numba.core import cgutils

from pymc_probnum.compiler import flow, ir, jit, python_api
from pymc_probnum.compiler.ir import INDEX, POINTER, Module, Routine, Value

REFUSAL = (
    "A solver's inputs disagree in length, or its memory ran out. After pm.set_data, check that "
    "times, subjects, data and doses still match one another. Another shape of state, or under "
    "sampled noise another number of subjects, needs a new model."
)


class Outcome(IntEnum):
    """How a kernel ended."""

    DONE = 0
    OTHER_SHAPES = 1  # it is specialised to other shapes, and did nothing
    REFUSED = 2
    RAISED = 3  # it called Python, and left the exception set for its caller to raise
    DECLINED = 4  # never leaves a kernel: see `export`


def call_kernel(kernel: Value, slot: Value, buffers: Value, lengths: Value) -> Value:
    arguments = ", ".join(map(ir.typed, (slot, buffers, lengths)))
    return ir.emit(INDEX, f"call i64 {kernel.name}({arguments})", pure=False)


@cache
def _routines() -> dict[str, int]:
    module = Module()
    with Routine(module, 2, export_as="call_python") as routine:
        returned = python_api.call(routine.work, *routine.arguments)
        flow.finish(ir.select(returned, Outcome.DONE, Outcome.RAISED))
    with Routine(module, 2, export_as="without_gil") as routine:
        thread = ir.call(POINTER, "PyEval_SaveThread")
        outcome = call_kernel(routine.work, ir.NULL, *routine.arguments)
        ir.call("void", "PyEval_RestoreThread", thread)
        flow.finish(outcome)
    return jit.load(module)


def address(name: str) -> int:
    """Of "call_python", a kernel that calls its first argument, or of "without_gil"."""
    return _routines()[name]


# Unlike CFUNCTYPE, this raises an exception that the call leaves set.
_PYTHON_API = ctypes.PYFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 3)


def run(kernel: int, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
    """Call a kernel from Python."""
    buffers = np.array([x.ctypes.data for x in [*inputs, *outputs]], np.uintp)
    lengths = np.array([n for x in inputs for n in x.shape], np.int64)
    call = _PYTHON_API(address("without_gil"))
    if call(kernel, buffers.ctypes.data, lengths.ctypes.data) != Outcome.DONE:
        raise ValueError(REFUSAL)


# These two write Numba's IR rather than ours.


def external_words(builder: Any, symbol: str) -> Any:
    """A pointer to integers outside Numba's code. Going by name keeps that code cacheable."""
    module = builder.module
    return module.globals.get(symbol) or llvm_ir.GlobalVariable(module, cgutils.intp_t, symbol)


def call_and_raise(context: Any, builder: Any, kernel: Any, arguments: list) -> Any:
    """Call a kernel from Numba's code, which passes on any exception that it leaves set."""
    kind = llvm_ir.FunctionType(cgutils.intp_t, [x.type for x in arguments])
    outcome = builder.call(builder.inttoptr(kernel, kind.as_pointer()), arguments)
    has_raised = builder.icmp_signed("==", outcome, outcome.type(int(Outcome.RAISED)))
    with cgutils.if_unlikely(builder, has_raised):
        context.call_conv.return_exc(builder)
    return outcome
