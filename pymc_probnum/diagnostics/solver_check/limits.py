"""How far a fit may lie from the refined posterior, given the error in measuring that."""

from typing import Literal

import numpy as np
import pandas as pd
from scipy.stats import norm

MAX_SHIFT, MAX_SD_RATIO = 0.2, 1.2
# A fit that models its error must hold the refined 80% intervals within its own 95% ones.
_OUTER, _INNER = norm.isf(0.025), norm.isf(0.1)
_MAX_DOUBT = 0.1  # by how much a fit that passes might yet be past a limit, all errors counted
_PRECISE = 0.015  # a Monte Carlo error that is not worth more solves
_FALSE_ALARMS = 0.005

type Standing = Literal["within", "beyond", "unknown"]


class Limits:
    """For each quantity, by how much its shift and its sd exceed their limits.

    Args:
        table: That of `shifts.compared`.
        randomised: Whether the fit models its solver's error, and so may be wider.
        bias: A bound on the reference's own error, in the refined posterior's sds.
    """

    def __init__(self, table: pd.DataFrame, randomised: bool, bias: float) -> None:
        shift, ratio = table["shift"].abs(), table["sd_ratio"]
        shift_error, log_error = table["shift_mcse"], table["sd_ratio_mcse"] / ratio
        if randomised:
            # A wide fit has a rough sd, which counts against it only if it is plainly too small.
            narrowness = -np.log(ratio * MAX_SD_RATIO) - 3 * log_error
            excess = shift + _INNER / ratio - _OUTER, narrowness
            errors = np.hypot(shift_error, _INNER / ratio * log_error), 0 * log_error
            biases = bias / ratio, 0 * ratio
        else:
            excess = shift - MAX_SHIFT, np.abs(np.log(ratio)) - np.log(MAX_SD_RATIO)
            errors = shift_error, log_error
            biases = bias / ratio, bias / np.sqrt(2) + 0 * ratio
        self._names = table.index
        self._excess, self._errors, self._bias = np.array([excess, errors, biases], float)
        self._excess, self._errors = np.nan_to_num([self._excess, self._errors], nan=np.inf)

    @property
    def is_far_beyond(self) -> bool:
        """Whether neither more draws nor a better reference could save the fit."""
        return bool((self._least() > self._bias).any())

    @property
    def is_close(self) -> bool:
        """Whether more draws might change the standing."""
        return not (self._least() > 0).any() and (self._errors[self._close()] > _PRECISE).any()

    @property
    def hinges_on_reference(self) -> bool:
        """Whether a better reference might change the standing."""
        is_near = (np.abs(self._likely()) < self._bias) & (self._bias > _PRECISE)
        return bool(is_near.any()) and not self.is_far_beyond

    def _least(self) -> np.ndarray:
        return self._excess - norm.isf(_FALSE_ALARMS / max(self._excess.size, 1)) * self._errors

    def _close(self) -> np.ndarray:
        return self._excess + 2 * self._errors > 0

    def _likely(self) -> np.ndarray:
        """The excesses, less the amount by which the largest of so many errs upwards."""
        return self._excess - norm.isf(0.5 / max(self._close().sum(), 1)) * self._errors

    def standing(self, with_bias: bool = True) -> Standing:
        bias = self._bias if with_bias else 0
        is_known = (self._least() > bias) | (self._errors + bias < _MAX_DOUBT)
        if (is_known & (self._likely() > 0)).any():
            return "beyond"
        is_safe = (self._likely() <= 0) & (self._excess + 2 * self._errors + bias <= _MAX_DOUBT)
        return "within" if is_safe.all() else "unknown"

    def worst(self) -> tuple[str | None, str | None]:
        """The quantities whose shift and whose sd are furthest past their limits, if any are."""
        shift, sd = (self._names[x.argmax()] if x.max() > 0 else None for x in self._likely())
        return shift, sd
