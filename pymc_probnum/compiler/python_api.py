"""Python's C interface, for generated code, which may run in any thread and without the GIL."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from . import flow, foreign, ir
from .ir import INT32, POINTER, Value


@contextmanager
def holding_gil() -> Iterator[None]:
    """The block is skipped once Python is exiting, when taking the GIL would end the thread."""
    with flow.when(foreign.is_nonzero(ir.call(INT32, "Py_IsInitialized"))):
        state = ir.call(INT32, "PyGILState_Ensure")
        yield
        ir.call("void", "PyGILState_Release", state)


def call(function: Value, *pointers: Value) -> Value:
    """Call a Python function, which sees integers. True unless it left an exception set."""
    returned = flow.Variable(False)
    with holding_gil():
        numbers = [ir.call(POINTER, "PyLong_FromVoidPtr", pointer) for pointer in pointers]
        arguments = ir.allocate(len(numbers))
        for i, number in enumerate(numbers):
            ir.store(ir.offset(arguments, i), number)
        result = ir.call(POINTER, "PyObject_Vectorcall", function, arguments, len(numbers), ir.NULL)
        returned.value = foreign.is_nonzero(result)
        for reference in (*numbers, result):
            ir.call("void", "Py_DecRef", reference)
    return returned.value


def clear_exception() -> None:
    """For a caller that cannot raise. If it was Ctrl-C's, Python will raise that again."""
    known = np.array([id(KeyboardInterrupt), threading.main_thread().ident], np.uint64)
    table = foreign.external_data(known)
    with holding_gil():
        matches = ir.call(INT32, "PyErr_ExceptionMatches", ir.load(table, POINTER))
        ir.call("void", "PyErr_Clear")
        # Only the low halves, because C's `long` has 32 bits on Windows.
        thread = ir.call(INT32, "PyThread_get_thread_ident")
        main = ir.load(ir.offset(table, 1), INT32)
        with flow.when(foreign.is_nonzero(matches) & foreign.is_equal(thread, main)):
            ir.call("void", "PyErr_SetInterrupt")
