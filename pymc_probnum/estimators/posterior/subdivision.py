"""Gauss rules on ever smaller cells, dropping the empty ones: any shape, in a few dimensions."""

import math
from collections.abc import Iterator
from itertools import product

import numpy as np
from scipy.special import roots_legendre

from .density import NO_FIT, Posterior

MAX_DIMENSION = 3
ORDER = 8  # Gauss points along each edge of a cell
BATCH = 2**15
NEGLIGIBLE = 32.0  # in log density, below the best


def halvings(posterior: Posterior, radius: float, effort: int) -> Iterator[np.ndarray]:
    """The log evidence and means, each time the cells are halved.

    Uniform parameters span their range, and the others normal scores up to `radius`.
    """
    priors = posterior.priors
    dim, flat = priors.dim, priors.flat
    nodes, weights = (np.array(list(product(part, repeat=dim))) for part in roots_legendre(ORDER))
    weights = weights.prod(axis=1) * np.where(flat, 0.5, (2 * np.pi) ** -0.5).prod()
    corners = np.array(list(product([-1.0, 1.0], repeat=dim)))
    centres, half = np.zeros((1, dim)), np.where(flat, 1.0, radius)
    for level in range(40):
        half = half / 2
        centres = (centres[:, None] + corners * half).reshape(-1, dim)
        if level < 4 - dim:
            continue
        effort -= len(centres) * len(nodes)
        if effort < 0:
            return
        lows, highs, sums = [], [], []
        for part in np.array_split(centres, math.ceil(len(centres) * len(nodes) / BATCH)):
            s = (part[:, None] + nodes * half).reshape(-1, dim)
            log_likelihood, quantity = posterior(priors.from_standard(s))
            squares = -2 * log_likelihood + (s[:, ~flat] ** 2).sum(axis=1)
            squares = squares.reshape(len(part), -1)
            lows.append(squares.min(axis=1))
            highs.append(squares.max(axis=1))
            mass = (np.exp((lows[-1].min() - squares) / 2) * weights).ravel()
            sums.append(np.r_[mass.sum(), mass @ quantity])
        low, high = np.concatenate(lows), np.concatenate(highs)
        if not low.min() < NO_FIT:
            return
        total = np.exp([(low.min() - part.min()) / 2 for part in lows]) @ np.array(sums)
        yield np.r_[np.log(total[0] * half.prod()) - low.min() / 2, total[1:] / total[0]]
        # Between its nodes a cell's residual can dip by a part of its range.
        floor = min(low.min(), 0)  # an unknown noise level lets the likelihood exceed 1
        least = np.maximum(1.5 * np.sqrt(low - floor) - 0.5 * np.sqrt(high - floor), 0)
        centres = centres[least**2 + floor < low.min() * (1 + 1e-12) + 2 * NEGLIGIBLE]
