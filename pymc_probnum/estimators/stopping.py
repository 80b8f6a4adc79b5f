"""Tolerances, and the reasons for which a run stops."""

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

import numpy as np

DEFAULT_RTOL = 1e-6
NEAR_ZERO = 1e-3  # times the spread: a smaller value is judged as if it were this large
ROUNDING = 2 * np.finfo(float).eps
STANDARD_ERRORS = 4.0  # in an error that is measured by sampling
TINY = 1e-300  # keeps a divisor above zero


class StopReason(Enum):
    """A run's status. The value is what the user is told."""

    CONVERGED = ""
    OUT_OF_BUDGET = "max_evaluations was reached"
    OUT_OF_MEMORY = "points times outputs reached the limit of what a grid stores"
    ROUNDING = "rounding error is larger than the tolerance"
    TOO_ROUGH = "the function is too rough for this tolerance: a kink, jump, spike or solver jitter"
    ABANDONED = "another method suits better"
    BLOWN_UP = "the forward map blows up at nodes far out in the tails"
    UNSEEN_MODES = "the posterior has too many modes, or too long a ridge, to be sure of all of it"
    BEYOND_NODES = "the posterior has mass where the forward map could not be interpolated"
    BEYOND_PRIOR = "the posterior lies so far in a prior's tail that its density underflows"
    EXACT_FIT = "the model fits the data exactly, so the noise level is 0; give sigma as a number"
    TOO_WIDE = "the posterior reaches too far from its mode for an interpolant to cover it"
    TOO_IRREGULAR = (
        "the posterior is too thin, curved or cut off by the priors' bounds to integrate this "
        "precisely"
    )
    MEAN_NEAR_ZERO = "a mean is too close to zero for rtol; give atol"


@dataclass(frozen=True)
class Tolerance:
    """max(atol, rtol |value|). Without `atol`, a value near zero is judged against the spread."""

    atol: float | np.ndarray | None
    rtol: float

    @classmethod
    def of(cls, atol: float | None, rtol: float | None) -> "Tolerance":
        for name, given in (("atol", atol), ("rtol", rtol)):
            if given is not None and (np.ndim(given) or not 0 <= given < np.inf):
                raise ValueError(f"{name} must be one finite number, 0 or more; got {given}.")
        if rtol is None:
            rtol = 0.0 if atol else DEFAULT_RTOL
        return cls(atol, rtol)

    def __call__(self, value: np.ndarray, spread: np.ndarray) -> np.ndarray:
        atol = NEAR_ZERO * self.rtol * spread if self.atol is None else self.atol
        return np.maximum(atol, self.rtol * np.abs(value))


class Approximation(NamedTuple):
    value: np.ndarray
    error: np.ndarray
    tolerance: np.ndarray
    status: StopReason

    @property
    def converged(self) -> bool:
        return self.status is StopReason.CONVERGED
