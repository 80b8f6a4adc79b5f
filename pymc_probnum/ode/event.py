"""Something that happens when a function of the state crosses zero."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any


@dataclass(frozen=True)
class Event:
    """When `condition` crosses zero, the state becomes `reset`. The gradient follows that time.

    Only the solution's own motion sets an event off: not its start, a dose or a reset. An output
    at the event's time holds the value after it.

    Args:
        condition: `condition(t, y, *args)` gives one number, as in SciPy's `solve_ivp`.
        reset: `reset(t, y, *args)` gives the whole new state. Without it, a step just ends there.
        direction: Positive for upward crossings alone, negative for downward ones, 0 for both.
    """

    condition: Callable[..., Any]
    reset: Callable[..., Any] | None = None
    direction: float = 0

    def __post_init__(self) -> None:
        if not callable(self.condition):
            raise TypeError(
                f"`condition` is {self.condition!r}, but a function is needed, such as "
                "lambda t, y, *args: y[0] - level."
            )
        if not (self.reset is None or callable(self.reset)):
            raise TypeError(
                f"`reset` is {self.reset!r}, but a function that gives the new state is needed, "
                "such as lambda t, y, *args: [0, y[1]]."
            )
        if not isinstance(self.direction, Real) or self.direction != self.direction:
            raise TypeError(f"`direction` is {self.direction!r}, but must be -1, 0 or 1.")
