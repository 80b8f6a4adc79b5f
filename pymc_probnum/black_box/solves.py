"""Calls to a user's solver: guarded, remembered, and handed to any executor."""

import time
import traceback
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from hashlib import sha1
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from pymc_probnum.coercion import as_array
from pymc_probnum.workers import Backlog, Portable, current_executor, require_time

type Values = Sequence[np.ndarray]  # of the arguments that vary, for one solve

# Plain MCMC makes solves without end, so at each resolution the oldest are forgotten beyond this.
MAX_BYTES = 2**27
_BYTES_PER_RECORD = 400  # besides its outputs
_WORTH_SENDING = 0.01  # seconds; an executor's own cost would dwarf a quicker solve


class Result(NamedTuple):
    """The outputs of one solve, or else why it failed."""

    outputs: np.ndarray | None
    failure: str | None
    seconds: float


@dataclass(frozen=True)
class Guarded:
    """A function that returns a `Result`, whatever it does to its arguments or raises.

    `constants` are its fixed arguments, by their place after the resolution.
    """

    function: Callable[..., Any]
    constants: Mapping[int, Any]

    def __call__(self, fineness: Any, values: Values) -> Result:
        arguments = [value.copy()[()] for value in values]
        for place, value in self.constants.items():
            arguments.insert(place, _copied(value))
        start = time.perf_counter()
        try:
            outputs, failure = _checked(self.function(fineness, *arguments))
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            outputs = None
            failure = f"raised {error!r} in {frame.name}, line {frame.lineno} of {frame.filename}"
        return Result(outputs, failure, time.perf_counter() - start)


def _copied(value: Any) -> Any:
    """Arrays, tables and plain containers are copied. Any other object may be dear or unable to."""
    if type(value) is dict:
        return {key: _copied(entry) for key, entry in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    is_data = isinstance(value, np.ndarray | pd.Series | pd.DataFrame) or sparse.issparse(value)
    return value.copy() if is_data else value


def _checked(returned: Any) -> tuple[np.ndarray | None, str | None]:
    if returned is None:
        return None, "returned None, not its outputs"
    try:
        outputs = as_array(returned, "outputs")
    except (TypeError, ValueError):
        return None, f"returned a {type(returned).__name__} that is not one array of real numbers"
    if n_bad := np.count_nonzero(~np.isfinite(outputs)):
        return None, f"returned NaN or infinity in {n_bad} of {outputs.size} outputs"
    return outputs, None


class Solves:
    """Every result of one function so far, at any resolution. A pickled copy starts afresh."""

    def __init__(self, function: Guarded, own_fineness: Any) -> None:
        self._function, self._own_fineness = function, own_fineness
        self._portable, self._backlog = Portable(function), Backlog()
        self._results: dict[Any, OrderedDict[bytes, Result]] = defaultdict(OrderedDict)

    def __reduce__(self) -> tuple[Any, ...]:
        return Solves, (self._function, self._own_fineness)

    def get(self, fineness: Any, rows: Sequence[Values]) -> list[Result]:
        """The result for each row. Only those never seen before are solved."""
        self._backlog.settle()
        known, keys = self._results[fineness], [_key(values) for values in rows]
        tasks = [
            (partial(self._portable, fineness, values), partial(known.__setitem__, key))
            for key, values in dict(zip(keys, rows, strict=True)).items()
            if key not in known
        ]
        if (executor := current_executor()) and self._is_worth_sending(fineness, len(tasks)):
            self._backlog.run(executor, tasks)
        else:
            for task, keep in tasks:
                require_time()
                keep(task())
        results = [known[key] for key in keys]
        for key in keys:
            known.move_to_end(key)
        size = max((x.outputs.nbytes for x in results if x.outputs is not None), default=0)
        while len(known) * (size + _BYTES_PER_RECORD) > MAX_BYTES:
            known.popitem(last=False)
        return results

    def afresh(self, fineness: Any, values: Values) -> Result:
        """A solve that is neither looked up nor remembered."""
        return self._function(fineness, values)

    def least_seconds(self, fineness: Any) -> float | None:
        """That any solve has taken, among those that did not fail."""
        results = self._results[fineness].values()
        return min((x.seconds for x in results if x.failure is None), default=None)

    def _is_worth_sending(self, fineness: Any, count: int) -> bool:
        if fineness != self._own_fineness:
            return True
        latest = next(reversed(self._results[fineness].values()), None)
        return count > 1 and (latest is None or latest.seconds > _WORTH_SENDING)


def _key(values: Values) -> bytes:
    digest = sha1(usedforsecurity=False)
    for value in values:
        digest.update(repr(value.shape).encode() + value.tobytes())
    return digest.digest()


def failure_message(fineness: Any, values: Values, failure: str | None) -> str:
    """A failure as a sentence, with the values that would reproduce it."""
    listed = ", ".join(
        np.array2string(x, precision=6, threshold=12, separator=", ") for x in values
    )
    return f"At {fineness}, with the variables in `args` at {listed}, `function` {failure}."
