"""Work handed to a `concurrent.futures` executor. It imports neither PyTensor nor PyMC."""

import threading
from collections.abc import Callable
from concurrent.futures import Executor
from functools import cached_property, partial
from typing import Any

import cloudpickle

_worker = threading.local()
_loading = threading.Lock()  # PyTensor's linker is not thread-safe


def checked_executor(executor: Any) -> Executor | None:
    if executor is not None and not isinstance(executor, Executor):
        raise TypeError(
            f"executor must be a concurrent.futures.Executor, got a {type(executor).__name__}. "
            "For Dask, pass client.get_executor()."
        )
    return executor


class PerThread:
    """A function with storage of its own, as a compiled one has, made safe for any executor.

    The thread that makes this calls `function` itself. Any other thread or process calls a copy,
    which it loads once and not for every task.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._owner = function, threading.get_ident()

    def __call__(self, *args: Any) -> Any:
        if threading.get_ident() == self._owner:
            return self._function(*args)
        return _call_copy(self._pickled, *args)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (_call_copy, self._pickled)

    @cached_property
    def _pickled(self) -> bytes:
        return cloudpickle.dumps(self._function)


def _call_copy(pickled: bytes, *args: Any) -> Any:
    if getattr(_worker, "pickled", None) != pickled:
        with _loading:
            _worker.function, _worker.pickled = cloudpickle.loads(pickled), pickled
    return _worker.function(*args)
