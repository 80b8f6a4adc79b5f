"""A hash table that numbers points, so that no work in Python is spent on each."""

import numpy as np
from numba import njit


class PointIndex:
    """Numbers the distinct points from 0, in the order of their first appearance.

    A point is known by a hash of 128 bits, since thousands of coordinates are too many to keep.
    """

    def __init__(self) -> None:
        self._table = np.zeros((0, 3), np.int64)
        self._count = np.zeros(1, np.int64)  # the kernel sets it, so no interrupt comes between

    def __len__(self) -> int:
        return int(self._count[0])

    def add(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's number, and whether it is the first row with that number."""
        most = len(self) + len(points)
        if 2 * most > len(self._table):
            larger = np.zeros((1 << (4 * most + 512).bit_length(), 3), np.int64)
            _copy_entries(self._table, larger)
            self._table = larger
        numbers, is_first = np.empty(len(points), np.int64), np.empty(len(points), bool)
        words = np.ascontiguousarray(points, float).view(np.uint64)
        _add(self._table, self._count, words, np.zeros(most, bool), numbers, is_first)
        return numbers, is_first


@njit(cache=True)
def _add(
    table: np.ndarray,
    count: np.ndarray,
    words: np.ndarray,
    is_seen: np.ndarray,
    numbers: np.ndarray,
    is_first: np.ndarray,
) -> None:
    """A row of `table` is a hash's two halves and the point's number plus 1, or else zeros."""
    for i in range(len(words)):
        # Each coordinate is mixed with a salt of its own, so that their order matters.
        low = high = salt = np.uint64(0)
        for j in range(words.shape[1]):
            salt += np.uint64(0x9E3779B97F4A7C15)
            low += _mixed(words[i, j] + salt)
            high += _mixed(words[i, j] - salt)
        row = _place(table, np.int64(low), np.int64(high))
        if table[row, 2] == 0:
            count[0] += 1
            table[row, 2] = count[0]
        number = numbers[i] = table[row, 2] - 1
        is_first[i], is_seen[number] = not is_seen[number], True


@njit(cache=True)
def _copy_entries(table: np.ndarray, larger: np.ndarray) -> None:
    for row in range(len(table)):
        if table[row, 2]:
            larger[_place(larger, table[row, 0], table[row, 1]), 2] = table[row, 2]


@njit(inline="always")
def _place(table: np.ndarray, low: np.int64, high: np.int64) -> np.int64:
    """The row that holds this hash, which is written to the next free one if there is none."""
    row = low & (len(table) - 1)
    while table[row, 2] and (table[row, 0] != low or table[row, 1] != high):
        row = (row + 1) & (len(table) - 1)
    table[row, 0], table[row, 1] = low, high
    return row


@njit(inline="always")
def _mixed(z: np.uint64) -> np.uint64:
    """SplitMix64's finaliser: a permutation in which every bit changes about half of the others."""
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))
