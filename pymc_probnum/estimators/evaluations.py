"""Calls to the user's function: batched, checked, counted and remembered."""

import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, as_completed, wait
from contextlib import contextmanager
from typing import Any

import numpy as np

from pymc_probnum.workers import checked_executor

from .buffers import with_room
from .point_index import PointIndex
from .priors import Priors

type BatchFunction = Callable[[np.ndarray], Any]
type Outputs = list[np.ndarray]
SECONDS_PER_BATCH = 1.0
MAX_BATCH = 4096
TASKS_PER_ROUND = 256


class NotFiniteError(ValueError):
    """A function returned NaN or infinity at the parameters `node`."""

    node: np.ndarray


class SolveCache:
    """Every value of some named functions found so far.

    Runs are deterministic and ask this store for their values. Running again therefore costs
    nothing up to where the last run stopped, whatever stopped it.
    """

    before_run: Callable[[], None] | None = None  # may warn that the functions are out of date

    def __init__(self, functions: dict[str, BatchFunction], priors: Priors) -> None:
        for name, function in functions.items():
            if not callable(function):
                raise TypeError(f"{name} must be a function, got a {type(function).__name__}.")
        self.functions, self.priors = functions, priors
        self.shapes: list[tuple[int, ...]] = []
        self.count = 0
        self._index = PointIndex()  # gives each point its row in the next two
        self._values, self._is_solved = np.empty((0, 0)), np.zeros(0, bool)
        self._batch = 3

    def get(
        self,
        t: np.ndarray,
        executor: Executor | None,
        tick: Callable[[], None],
        strict: bool = True,
    ) -> np.ndarray:
        """The functions' flattened values, side by side, at reference coordinates `t`.

        A value that is not finite raises, unless `strict` is off, and is not remembered.
        """
        rows, is_first = self._index.add(t)
        self._is_solved = with_room(self._is_solved, len(self._index))
        missing = (is_first & ~self._is_solved[rows]).nonzero()[0]
        if len(missing):
            x, new_rows = self.priors.parameters(t.take(missing, axis=0)), rows[missing]

            def keep(part: slice, outputs: Outputs) -> None:
                self._keep(new_rows[part], x[part], outputs, strict)
                tick()

            if executor is None:
                self._in_turn(x, keep)
            else:
                self._in_parallel(x, keep, executor)
        return self._values.take(rows, axis=0)

    @property
    def width(self) -> int:
        return self._values.shape[1]

    def unpack(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The first function's columns and the last one's, which are the same if it is alone."""
        first, last = (math.prod(self.shapes[i]) for i in (0, -1))
        return values[:, :first], values[:, -last:]

    def _in_turn(self, x: np.ndarray, keep: Callable[[slice, Outputs], None]) -> None:
        done = 0
        while done < len(x):
            part, start = slice(done, min(done + self._batch, len(x))), time.perf_counter()
            outputs = _call(self.functions, x[part])
            # An interrupt loses the batch in progress, so slow functions get small ones.
            rate = (part.stop - done) / (time.perf_counter() - start + 1e-9)
            self._batch = int(min(max(rate * SECONDS_PER_BATCH, 1), MAX_BATCH))
            keep(part, outputs)
            done = part.stop

    def _in_parallel(
        self, x: np.ndarray, keep: Callable[[slice, Outputs], None], executor: Executor
    ) -> None:
        step = math.ceil(len(x) / TASKS_PER_ROUND)
        parts = [slice(i, i + step) for i in range(0, len(x), step)]
        pending = {executor.submit(_call, self.functions, x[part]): part for part in parts}
        try:
            for future in as_completed(list(pending)):
                keep(pending.pop(future), future.result())
        except BaseException as error:
            running = [future for future in pending if not future.cancel()]
            if isinstance(error, Exception):
                wait(running)
            for future in running:
                if future.done() and future.exception() is None:
                    try:
                        keep(pending[future], future.result())
                    except ValueError:
                        continue  # the first failure is the one to report
            raise

    def _keep(self, rows: np.ndarray, x: np.ndarray, outputs: Outputs, strict: bool) -> None:
        self.count += len(x)
        shapes = [output.shape[1:] for output in outputs]
        if self.shapes and shapes != self.shapes:
            raise ValueError(
                f"{' or '.join(self.functions)} changed its shape for one point from "
                f"{self.shapes} to {shapes}. It must map (n, dim) to (n, ...) for every n."
            )
        self.shapes = shapes
        values = np.concatenate([output.reshape(len(x), -1) for output in outputs], axis=1)
        good = np.isfinite(values).all(axis=1)
        if not len(self._values):
            self._values = values[:0]
        self._values = with_room(self._values, len(self._index))
        self._values[rows] = values
        self._is_solved[rows] = good
        if not strict or good.all():
            return
        bad = int(good.argmin())
        named = zip(self.functions, outputs, strict=True)
        name, output = next((n, o[bad]) for n, o in named if not np.isfinite(o[bad]).all())
        error = NotFiniteError(
            f"{name} returned {output} at the node {x[bad].tolist()}. It must be finite wherever "
            "the priors reach, ends included: repair it there, or narrow the priors."
        )
        error.node = x[bad]
        raise error


def _call(functions: dict[str, BatchFunction], x: np.ndarray) -> Outputs:
    outputs = []
    for name, function in functions.items():
        output = np.asarray(function(x.copy()))
        if output.dtype.kind not in "fiub":
            raise TypeError(
                f"{name} must return real numbers, got {output.dtype}. "
                "Stack real and imaginary parts if it is complex."
            )
        if output.shape[:1] != x.shape[:1] or not output.size:
            raise ValueError(
                f"{name} got points of shape {x.shape} and returned shape {output.shape}; it must "
                f"return ({len(x)}, ...), one row a point. Use x[:, j] for parameter j, or wrap a "
                "function g of one point as lambda x: [g(row) for row in x]."
            )
        outputs.append(output.astype(float))
    return outputs


class Budget:
    """One run's access to the solves. Remembered values count too, so history changes no answer."""

    def __init__(self, solves: SolveCache, limit: int, executor: Executor | None) -> None:
        if not 1 <= limit < np.inf:
            raise ValueError(f"max_evaluations must be a finite number, at least 1; got {limit}.")
        self.solves, self.left, self.executor = solves, int(limit), checked_executor(executor)
        if solves.before_run:
            solves.before_run()
        self._before = solves.count
        self._tick: Callable[[], None] = lambda: None

    @property
    def evaluations(self) -> int:
        return self.solves.count - self._before

    def __call__(self, t: np.ndarray, strict: bool = True) -> np.ndarray:
        self.left -= len(t)
        return self.solves.get(t, self.executor, self._tick, strict)

    def centre(self) -> np.ndarray:
        """The values where every grid starts, and which that grid pays for."""
        t = np.array([[rule.nodes[0] for rule in self.solves.priors.rules]])
        return self.solves.get(t, self.executor, self._tick)

    def shapes(self) -> list[tuple[int, ...]]:
        """Each function's shape for one point."""
        self.centre()
        return self.solves.shapes

    @contextmanager
    def progress(self, shown: bool) -> Iterator[None]:
        if not shown:
            yield
            return
        from rich import progress

        columns = *progress.Progress.get_default_columns()[:2], progress.MofNCompleteColumn()
        with progress.Progress(*columns, progress.TimeElapsedColumn()) as bar:
            task = bar.add_task("Solves", total=self.left)
            self._tick = lambda: bar.update(task, completed=self.evaluations)
            yield
            bar.update(task, total=self.evaluations)
