"""Arrays that grow at their end."""

import numpy as np


def with_room(array: np.ndarray, rows: int) -> np.ndarray:
    """`array` if it has this many rows, or else a copy of twice as many, padded with zeros."""
    if rows <= len(array):
        return array
    larger = np.zeros((2 * rows, *array.shape[1:]), array.dtype)
    larger[: len(array)] = array
    return larger
