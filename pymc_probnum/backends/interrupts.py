"""Ctrl-C in native code.

A kernel counts its work down from a budget, and calls `_poll` whenever that is spent: several
times a second, and never in a short solve. Its count is a *watch* of three words.
"""

import ctypes
import os
import signal
import sys
import threading
from functools import cache
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from pymc_probnum.compiler import flow, ir, jit
from pymc_probnum.compiler.ir import INDEX, POINTER, Module, Routine, Value

from . import runtime
from .runtime import Outcome

_BUDGET = 2**28  # in instructions, or arithmetic operations

# A watch holds the work that is left, the count of signals when its kernel began, and its outcome.
_LEFT, _SIGNALS, _OUTCOME = range(3)
_WATCH_SIZE = 3

# Each watch begins as a copy of the first three words. The others hold addresses for kernels.
_POLL, _CALL_PYTHON = 3, 4
_SHARED = np.array([_BUDGET, 0, Outcome.DONE, 0, 0], np.int64)
_SYMBOL = "pymc_probnum_interrupts"

_earlier_exception: BaseException | None = None


def listen() -> None:
    """Call this before kernels run."""
    global _earlier_exception
    if threading.current_thread() is threading.main_thread():
        _earlier_exception = sys.exception()  # work that a handler of Ctrl-C starts must go on
    _SHARED[_POLL], _SHARED[_CALL_PYTHON] = id(_poll), runtime.address("call_python")
    llvm.add_symbol(_SYMBOL, _SHARED.ctypes.data)


def _poll(signals_at_start: int, unused: int) -> None:
    """In the main thread, running any Python code at all runs the handlers of pending signals."""
    _SHARED[_LEFT] = _BUDGET
    main = threading.main_thread().ident
    if threading.get_ident() == main:
        return
    count_signals()
    # nutpie catches the exception, and then waits for its threads.
    caught = sys._current_exceptions().get(main)  # type: ignore[arg-type]
    is_waiting = isinstance(caught, KeyboardInterrupt) and caught is not _earlier_exception
    if is_waiting or _SHARED[_SIGNALS] != signals_at_start:
        _SHARED[_LEFT] = 0  # a sampler takes this for a failed solve, so its next must poll at once
        raise KeyboardInterrupt


def count_signals() -> None:
    """Notice Ctrl-C even while the main thread waits for XLA, and so runs no Python handler."""
    if os.name == "posix" and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        ctypes.pythonapi.PyOS_setsig(signal.SIGINT, ctypes.c_void_p(_signal_handler()))


@cache
def _signal_handler() -> int:
    """It counts the signal, and then does what Python's own handler does."""
    module = Module()
    with Routine(module, 0, export_as="on_signal"):
        count = _shared(_SIGNALS)
        ir.store(count, ir.load(count, INDEX) + 1)
        ir.call("void", "PyErr_SetInterrupt")
    return jit.load(module)["on_signal"]


# In generated code, the watch is the context of a kernel's routines.


def _shared(word: int) -> Value:
    listen()
    declaration = f"@{_SYMBOL} = external global [{len(_SHARED)} x i64]"
    ir.active().module.declarations[_SYMBOL] = declaration
    return ir.offset(Value(f"@{_SYMBOL}", POINTER), word)


def _watch(word: int) -> Value:
    return ir.offset(ir.active().context, word)


def begin_watch() -> None:
    ir.active().context = ir.allocate(_WATCH_SIZE)
    for word in range(_WATCH_SIZE):
        ir.store(_watch(word), ir.load(_shared(word), INDEX))


def watch_outcome() -> Value:
    return ir.load(_watch(_OUTCOME), INDEX)


def interrupted() -> Value:
    """Whether to give up. Ask once in each pass of a loop that can run for long.

    Once true it stays true, and the kernel raises when it ends, whatever its outputs hold.
    """
    routine, answer = ir.active(), flow.Variable(False)
    left = ir.load(_watch(_LEFT), INDEX) - routine.final_cost()
    ir.store(_watch(_LEFT), left)
    with flow.when(flow.rarely(left < 0)):
        with flow.when(ir.compare("eq", watch_outcome(), Outcome.DONE)):
            poll, call = (ir.load(_shared(word), POINTER) for word in (_POLL, _CALL_PYTHON))
            signals = ir.load(_watch(_SIGNALS), POINTER)
            ir.store(_watch(_OUTCOME), runtime.call_kernel(call, poll, signals, ir.NULL))
        answer.value = is_over = ir.compare("ne", watch_outcome(), Outcome.DONE)
        ir.store(_watch(_LEFT), ir.select(is_over, 0, _BUDGET))
    return answer.value


# In Numba code, the watch is an array.


@intrinsic
def _shared_word(typing: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(builder.gep(runtime.external_words(builder, _SYMBOL), arguments))

    return types.int64(types.int64), generate


@intrinsic
def _call_python(typing: Any, call: Any, function: Any, argument: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kernel, *given = arguments
        return runtime.call_and_raise(context, builder, kernel, [*given, cgutils.intp_t(0)])

    return types.int64(types.int64, types.int64, types.int64), generate


@register_jitable
def new_watch() -> np.ndarray:
    """For the kernel of a `NumbaOp` to pass to `raise_if_interrupted`."""
    watch = np.empty(_WATCH_SIZE, np.int64)
    for word in range(_WATCH_SIZE):
        watch[word] = _shared_word(word)
    return watch


@register_jitable
def raise_if_interrupted(watch: np.ndarray, work: int) -> None:
    """`work` is a rough count of the arithmetic operations since the last call."""
    watch[_LEFT] -= work
    if watch[_LEFT] < 0:
        _call_python(_shared_word(_CALL_PYTHON), _shared_word(_POLL), watch[_SIGNALS])
        watch[_LEFT] = _BUDGET
