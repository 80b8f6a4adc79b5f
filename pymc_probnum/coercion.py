"""What users pass, as a NumPy array or as an error that names the argument.

The estimators share this module, so it imports neither PyTensor nor PyMC.
"""

import datetime
from numbers import Real
from typing import Any

import numpy as np

_DATES = (datetime.date, datetime.timedelta, np.datetime64, np.timedelta64)


def as_array(value: Any, name: str) -> np.ndarray:
    """Return `value` as float64, with NaN wherever an entry is masked, None or pandas' NA."""
    if isinstance(value, list | tuple) and any(map(np.ma.isMaskedArray, value)):
        value = [as_array(row, name) for row in value]  # stacking them would drop their masks
    try:
        array = np.asanyarray(value)
    except ValueError as error:
        raise ValueError(f"The rows of `{name}` differ in length; pad them with NaN.") from error
    holds_dates = array.dtype.kind in "mM"
    if array.dtype == object:
        import pandas as pd  # slow to import, and plain numbers do not need it

        holds_dates = any(isinstance(entry, (*_DATES, pd.Period)) for entry in array.flat)
        array = np.where(pd.isna(array) | np.ma.getmaskarray(array), np.nan, array)
    if holds_dates:
        raise TypeError(
            f"`{name}` holds dates or durations, but numbers are needed. Convert them to the "
            "model's unit, as in (dates - start) / np.timedelta64(1, 'D')."
        )
    if array.dtype.kind == "c":
        raise TypeError(f"`{name}` is complex; pass its real and imaginary parts separately.")
    try:
        return np.array(np.ma.filled(array.astype(float), np.nan), order="C")
    except (TypeError, ValueError) as error:
        raise TypeError(f"`{name}` must hold numbers, but {error}.") from error


def holds_numbers(value: Any) -> bool:
    """Whether `value` is a rectangular array, or nested lists, of real numbers and gaps."""
    if not (isinstance(value, list | range) or hasattr(value, "__array__")):
        return False
    try:
        array = np.asarray(value)
    except ValueError:  # its rows differ in length
        return False
    if array.dtype != object:
        return array.dtype.kind in "iubf"
    import pandas as pd

    present = array[~np.asarray(pd.isna(array))]
    return all(isinstance(entry, Real | np.bool_) for entry in present)
