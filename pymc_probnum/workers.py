"""Where solves run, and until when. It imports neither PyTensor nor PyMC."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, as_completed, wait
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cached_property, partial
from typing import Any

import cloudpickle

_worker = threading.local()
_loading = threading.Lock()  # PyTensor's linker is not thread-safe
_executor: ContextVar[Executor | None] = ContextVar("executor", default=None)
_is_late: ContextVar[Callable[[], bool]] = ContextVar("is_late", default=lambda: False)


class OutOfTimeError(Exception):
    """Ends a call whose budget has run out. It never reaches the user."""


def checked_executor(executor: Any) -> Executor | None:
    if executor is not None and not isinstance(executor, Executor):
        raise TypeError(
            f"executor must be a concurrent.futures.Executor, got a {type(executor).__name__}. "
            "For Dask, pass client.get_executor()."
        )
    return executor


@contextmanager
def solving_on(executor: Any) -> Iterator[None]:
    """Inside this block, black boxes hand their solves to `executor`. None changes nothing."""
    token = _executor.set(checked_executor(executor) or _executor.get())
    try:
        yield
    finally:
        _executor.reset(token)


def current_executor() -> Executor | None:
    return _executor.get()


@contextmanager
def solving_until(is_late: Callable[[], bool]) -> Iterator[None]:
    """Inside this block, no accurate solve and no black box's is begun once `is_late`."""
    token = _is_late.set(is_late)
    try:
        yield
    finally:
        _is_late.reset(token)


def unhurried() -> AbstractContextManager[None]:
    return solving_until(lambda: False)


def require_time() -> None:
    if _is_late.get()():
        raise OutOfTimeError


class Backlog:
    """Tasks whose results have yet to be kept. Whatever stops a run loses none that has begun."""

    def __init__(self) -> None:
        self._keepers: dict[Future, Callable[[Any], None]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Backlog, ()

    def run(
        self, executor: Executor, tasks: Sequence[tuple[Callable[[], Any], Callable[[Any], None]]]
    ) -> None:
        """Run the first function of each pair on `executor`, and give the second its result."""
        try:
            for task, keep in tasks:
                self._keepers[executor.submit(task)] = keep
            for future in as_completed(list(self._keepers)):
                self._keepers[future](future.result())
                del self._keepers[future]
                require_time()
        except BaseException:
            # Dask never says which tasks are running, and would drop their results if cancelled.
            if any(future.running() for future in self._keepers):
                self._keepers = {f: keep for f, keep in self._keepers.items() if not f.cancel()}
            raise

    def settle(self) -> None:
        """Wait for what a stopped run left, and keep what succeeded."""
        for future in wait(self._keepers).done if self._keepers else ():
            keep = self._keepers.pop(future)
            if not future.cancelled() and future.exception() is None:
                keep(future.result())


class Portable:
    """Any function, lambdas and closures included, made fit to send to another process.

    That process calls a copy, which it loads once and not for every task.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *args: Any) -> Any:
        return self._function(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (_call_copy, self._pickled)

    @cached_property
    def _pickled(self) -> bytes:
        return cloudpickle.dumps(self._function)


class PerThread(Portable):
    """A function with storage of its own, as a compiled one has: other threads call copies too."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._owner = threading.get_ident()

    def __call__(self, *args: Any) -> Any:
        if threading.get_ident() == self._owner:
            return self._function(*args)
        return _call_copy(self._pickled, *args)


def _call_copy(pickled: bytes, *args: Any) -> Any:
    if getattr(_worker, "pickled", None) != pickled:
        with _loading:
            _worker.function, _worker.pickled = cloudpickle.loads(pickled), pickled
    return _worker.function(*args)
