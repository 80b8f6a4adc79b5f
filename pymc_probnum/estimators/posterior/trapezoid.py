"""The trapezoidal rule on a lattice that spreads from the mode for as long as it finds mass.

It converges geometrically for any smooth posterior with one mode, however curved or skewed, but
its cost is exponential in the dimension.
"""

from collections.abc import Iterator

import numpy as np

from pymc_probnum.modes import Mode

from .density import Posterior

MAX_DIMENSION = 7
SPACING = 1.7  # of the first lattice, in the Laplace approximation's standard deviations
SHRINK = 0.8
LAYER_COST = 500  # the overhead of one layer, in points


def refinements(
    posterior: Posterior, mode: Mode, depth: float, effort: int
) -> Iterator[np.ndarray]:
    """The log evidence and means, on ever finer lattices, down to `depth` below the log mode."""
    priors, dim = posterior.priors, posterior.priors.dim
    factor = SPACING * np.linalg.cholesky(np.linalg.inv(mode.precision))
    bits = min(62 // dim, 30)
    strides = 1 << bits * np.arange(dim)  # a point's integer coordinates, packed into one
    middle, moves = 1 << (bits - 1), np.r_[strides, -strides]
    rng = np.random.default_rng(0)
    while True:
        offset = rng.random(dim) - 0.5 - middle
        layer = np.array([middle * strides.sum()])
        seen, lowest, sums = set(layer.tolist()), np.inf, np.zeros(1)
        while len(layer):
            effort -= len(layer) + LAYER_COST
            if effort < 0:
                return
            z = mode.x + (layer[:, None] // strides % (2 * middle) + offset) @ factor.T
            log_likelihood, quantity = posterior(priors.from_normal(z))
            energy = (z**2).sum(axis=1) / 2 - log_likelihood
            floor = min(lowest, energy.min(), 1e300)
            mass = np.exp(floor - energy)
            sums = sums * np.exp(floor - lowest) + np.r_[mass.sum(), mass @ quantity]
            lowest = floor
            around = np.sort(layer[energy < lowest + depth, None] + moves, axis=None)
            fresh = set(around[np.diff(around, prepend=-1) > 0].tolist()) - seen
            seen |= fresh
            layer = np.fromiter(fresh, int, len(fresh))
        if not sums[0]:
            return
        volume = np.log(np.diag(factor)).sum() - dim * np.log(2 * np.pi) / 2
        yield np.r_[np.log(sums[0]) + volume - lowest, sums[1:] / sums[0]]
        factor = SHRINK * factor
