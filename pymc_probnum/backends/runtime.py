"""The ways between Python and kernels, which run without the GIL and cannot raise."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from functools import cache

import numpy as np

from pymc_probnum.compiler import flow, ir, jit
from pymc_probnum.compiler.ir import INDEX, INT32, POINTER, Module, Routine, Value

REFUSAL = (
    "A solver's inputs disagree in length, or its memory ran out. After pm.set_data, check that "
    "times, subjects, data and doses still match one another."
)


class Outcome(IntEnum):
    """How a kernel ended."""

    DONE = 0
    OTHER_SHAPES = 1  # it is specialised to other shapes, and did nothing
    REFUSED = 2
    RAISED = 3  # it called Python, and left the exception set for its caller to raise
    DECLINED = 4  # never leaves a kernel: see `export`


@contextmanager
def holding_gil() -> Iterator[None]:
    """The block may use Python's C API, from any thread. It is skipped once Python is exiting."""
    with flow.when(ir.is_nonzero(ir.call(INT32, "Py_IsInitialized"))):
        state = ir.call(INT32, "PyGILState_Ensure")
        yield
        ir.call("void", "PyGILState_Release", state)


def _call_python(function: Value, first: Value, second: Value) -> Value:
    """Write `function(first, second)`, for any thread. Python sees both as integers."""
    outcome = flow.Variable(int(Outcome.RAISED))
    with holding_gil():
        numbers = [ir.call(POINTER, "PyLong_FromVoidPtr", x) for x in (first, second)]
        arguments = ir.allocate(len(numbers))
        for i, number in enumerate(numbers):
            ir.store(ir.offset(arguments, i), number)
        result = ir.call(POINTER, "PyObject_Vectorcall", function, arguments, 2, ir.NULL)
        outcome.value = ir.select(ir.is_nonzero(result), Outcome.DONE, Outcome.RAISED)
        for reference in (*numbers, result):
            ir.call("void", "Py_DecRef", reference)
    return outcome.value


def call_kernel(kernel: Value, slot: Value, buffers: Value, lengths: Value) -> Value:
    arguments = ", ".join(map(ir.typed, (slot, buffers, lengths)))
    return ir.emit(INDEX, f"call i64 {kernel.name}({arguments})", pure=False)


@cache
def _routines() -> dict[str, int]:
    module = Module()
    with Routine(module, 2, export_as="call_python") as routine:
        flow.finish(_call_python(routine.work, *routine.arguments))
    with Routine(module, 2, export_as="without_gil") as routine:
        thread = ir.call(POINTER, "PyEval_SaveThread")
        outcome = call_kernel(routine.work, ir.NULL, *routine.arguments)
        ir.call("void", "PyEval_RestoreThread", thread)
        flow.finish(outcome)
    return jit.load(module)


def address(name: str) -> int:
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
