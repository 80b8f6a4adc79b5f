"""Bins, tolerances and the number of levels, after Gantner, Schillings and Schwab."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import brentq


def bin_sizes(count: int, top: int) -> np.ndarray:
    """M_l = b^(L - l + 1) for l = 0..L, with the real b for which they sum to `count`.

    Sizes are rounded down, and level 0 takes what is left.
    """
    powers = np.arange(top + 1, 0, -1)
    if top == 0:
        return np.array([count])
    if top < 0 or top > most_levels(count):
        raise ValueError(
            f"The top level must be from 0 to {most_levels(count)} for {count} measurements, so "
            f"that every bin holds two or more; got {top}."
        )
    base = brentq(lambda b: (b**powers).sum() - count, 1.0, count ** (1 / (top + 1)))
    sizes = np.floor(base**powers + 1e-6).astype(int)
    sizes[0] += count - sizes.sum()
    return sizes


def most_levels(count: int) -> int:
    """The largest L for which b is 2 or more."""
    return max((count + 2).bit_length() - 3, 0)


def tolerances(sizes: ArrayLike, s: float) -> np.ndarray:
    """Theorem 2, with every C_l = 1: least work, if work per measurement is tolerance^-s."""
    counts = np.asarray(sizes, float)
    roots = counts**-0.5
    d = np.append(roots[1:], 1.0) + np.append(0.0, roots[1:])
    shape = (counts / d) ** (1 / (s + 1))
    return roots[0] * shape / (shape @ d)


def best_top_level(count: int, s: float) -> int:
    """The L with the least modelled work for its squared error bound, which is 4 / M_0."""

    def cost(top: int) -> float:
        sizes = bin_sizes(count, top)
        return sizes @ tolerances(sizes, s) ** -s / sizes[0]

    return min(range(most_levels(count) + 1), key=cost)
