"""The time that a call may take, and what it says meanwhile."""

import math
import time
from numbers import Real

from pymc_probnum.workers import OutOfTimeError


class Progress:
    """A clock that starts when it is made."""

    def __init__(self, max_seconds: float | None, *, is_shown: bool) -> None:
        if max_seconds is not None and not (isinstance(max_seconds, Real) and max_seconds >= 0):
            raise ValueError(f"`max_seconds` is {max_seconds!r}, but must be None, or 0 or more.")
        self.max_seconds = math.inf if max_seconds is None else float(max_seconds)
        self.is_shown, self._started = is_shown, time.monotonic()
        self.was_interrupted = False

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    @property
    def seconds_left(self) -> float:
        return max(self.max_seconds - self.seconds, 0.0)

    @property
    def has_budget(self) -> bool:
        return self.max_seconds < math.inf

    @property
    def is_over(self) -> bool:
        return not self.seconds_left

    def as_keywords(self) -> dict[str, float]:
        """For a function whose own default for `seconds` should stand if there is no budget."""
        return {"seconds": self.seconds_left} if self.has_budget else {}

    def require_time(self) -> None:
        if self.is_over:
            raise OutOfTimeError

    def interrupt(self) -> None:
        """End the budget now."""
        self.max_seconds, self.was_interrupted = 0.0, True

    def say(self, message: str) -> None:
        if self.is_shown:
            print(f"[{self.seconds:4.0f} s] {message}", flush=True)
