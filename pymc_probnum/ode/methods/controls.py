"""The step controls: where steps end. They know nothing of the formula that takes them."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from pymc_probnum.coercion import as_array
from pymc_probnum.inputs import is_symbolic

# Times closer than this, relative to their size, are the same time.
TIME_RESOLUTION = 2.0**-46
MAX_STEPS = 100_000_000
TIGHTEST_RTOL = 1e-15


def _positive(value: Any, name: str) -> np.ndarray:
    if is_symbolic(value):
        raise TypeError(f"`{name}` is a tensor, but must be a plain number.")
    array = as_array(value, name)
    if not np.all((array > 0) & np.isfinite(array)):
        raise ValueError(f"`{name}` is {value!r}, but must be positive and finite.")
    return array


def _hashable(array: np.ndarray) -> Any:
    return tuple(array.ravel().tolist()) if array.ndim else float(array)


class StepControl(ABC):
    """Its methods take each output's `times`, and the `starts` of their subjects."""

    @property
    @abstractmethod
    def form(self) -> Self:
        """This control without its numbers: all that machine code is specialised to."""

    @abstractmethod
    def require_states(self, n_states: int) -> None:
        """Raise unless it suits a state of this size."""

    @abstractmethod
    def require_times(self, starts: np.ndarray, times: np.ndarray) -> None:
        """Raise unless it can reach these times."""


@dataclass(frozen=True)
class FixedGrid(StepControl):
    """Nodes that are known in advance: `step` apart from `t0`, or the given `nodes`."""

    step: float | None
    nodes: tuple[float, ...] | None

    @classmethod
    def of(cls, step: Any, grid: Any, name: str) -> "FixedGrid":
        """From the arguments of the method called `name`."""
        if (step is None) == (grid is None):
            raise ValueError(
                f"Give a step or a grid, as in {name}(step=0.1) or {name}(grid=nodes)."
            )
        if grid is None:
            if (step := _positive(step, "step")).ndim:
                raise ValueError(f"`step` must be one number; for nodes, write {name}(grid=nodes).")
            return cls(float(step), None)
        nodes = np.unique(grid := as_array(grid, "grid"))
        if grid.ndim != 1 or len(nodes) < 2 or not np.isfinite(nodes).all():
            raise ValueError(
                f"`grid` is {grid}, but must be a vector of at least two finite times."
            )
        return cls(None, _hashable(nodes))

    @property
    def form(self) -> "FixedGrid":
        return FixedGrid(0.0, None) if self.nodes is None else FixedGrid(None, ())

    def require_states(self, n_states: int) -> None:
        """A grid suits any state."""

    def require_times(self, starts: np.ndarray, times: np.ndarray) -> None:
        if self.nodes is None:
            if (n_steps := self.n_cells(starts, times)) > MAX_STEPS:
                raise ValueError(
                    f"`step` is {self.step}, which makes {n_steps:.3g} steps, but the limit is "
                    f"{MAX_STEPS:,}. Take a longer step, or an adaptive method."
                )
            return
        first, last = starts.min(), times.max()
        slack = TIME_RESOLUTION * (abs(first) + abs(last)) / 2
        if self.nodes[0] > first + slack or self.nodes[-1] < last - slack:
            raise ValueError(
                f"`grid` runs from {self.nodes[0]} to {self.nodes[-1]}, but must cover t0 and "
                f"all times, from {first} to {last}. Extend it."
            )

    def n_cells(self, starts: np.ndarray, times: np.ndarray) -> int:
        """How many cells the outputs touch."""
        if self.nodes is not None:
            return max(int(np.searchsorted(self.nodes, times.max(initial=-np.inf))), 1)
        return max(math.ceil((times - starts).max(initial=0) / self.step - 1e-9), 1)

    def reach(self, n_cells: int, starts: Any) -> Any:
        """The time from each start to the end of that many cells."""
        if self.nodes is None:
            return n_cells * self.step  # type: ignore[operator]
        return self.nodes[min(n_cells, len(self.nodes) - 1)] - starts

    def are_nodes(self, starts: np.ndarray, times: np.ndarray) -> bool:
        if self.nodes is None:
            nearest = starts + np.round((times - starts) / self.step) * self.step
        else:
            nodes = np.array(self.nodes)
            nearest = nodes[np.searchsorted((nodes[1:] + nodes[:-1]) / 2, times)]
        return bool((abs(times - nearest) <= TIME_RESOLUTION / 2 * abs(times)).all())


@dataclass(frozen=True)
class ErrorControl(StepControl):
    """Steps as long as the tolerances allow. With no `atol`, each state gets its own."""

    rtol: float | tuple[float, ...]
    atol: float | tuple[float, ...] | None
    max_steps: int
    min_steps: int

    @classmethod
    def of(cls, rtol: Any, atol: Any, max_steps: Any, min_steps: Any) -> "ErrorControl":
        """From a method's arguments."""
        rtol = _hashable(_positive(rtol, "rtol"))
        atol = None if atol is None else _hashable(_positive(atol, "atol"))
        if np.min(rtol) < TIGHTEST_RTOL:
            raise ValueError(
                f"`rtol` is {rtol}, but float64 cannot do better than {TIGHTEST_RTOL}."
            )
        if _positive(max_steps, "max_steps") > MAX_STEPS:
            raise ValueError(f"`max_steps` is {max_steps}, but the limit is {MAX_STEPS:,}.")
        min_steps = math.ceil(_positive(min_steps, "min_steps"))
        return cls(rtol, atol, int(max_steps), min_steps)

    @property
    def form(self) -> "ErrorControl":
        atol = None if self.atol is None else _hashable(np.zeros_like(self.atol))
        return ErrorControl(_hashable(np.zeros_like(self.rtol)), atol, 0, 0)

    def require_states(self, n_states: int) -> None:
        for name, tolerance in (("rtol", self.rtol), ("atol", self.atol)):
            if isinstance(tolerance, tuple) and len(tolerance) not in (1, n_states):
                raise ValueError(
                    f"`{name}` must be one number, or one for each of {n_states} states."
                )

    def require_times(self, starts: np.ndarray, times: np.ndarray) -> None:
        """How many steps they take shows only in the solve."""
