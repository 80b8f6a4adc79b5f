"""Points off the grid, at which an interpolant is compared with its function."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import product

import numpy as np
from scipy.stats import qmc

from pymc_probnum.estimators.leja import Rule

PROBES = 16
OUTER_MASS = 1e-6  # the probability beyond an outer probe
OUTER_GROUPS = 8  # with more axes than this, several share an outer probe
CORNER_DIMENSIONS = 4


def random_probes(rules: Sequence[Rule], count: int) -> np.ndarray:
    return _quantiles(rules, _design(len(rules), count))


def outer_probes(
    rules: Sequence[Rule], masses: Sequence[float] = (OUTER_MASS,)
) -> tuple[np.ndarray, np.ndarray]:
    """Points far along each short axis, and the corners if they are few; and the mass beyond each.

    A function can be a polynomial wherever random probes go, and have a kink beyond them.
    """
    dim, short, rows, beyond = len(rules), short_axes(rules), [], []
    for group, mass in product(range(min(len(short), OUTER_GROUPS)), masses):
        for probability in (mass, 1 - mass):
            rows.append(np.full(dim, 0.5))
            rows[-1][short[group::OUTER_GROUPS]] = probability
            beyond.append(mass)
    if 1 < dim <= CORNER_DIMENSIONS:
        tail = OUTER_MASS ** (1 / dim)
        rows += map(np.array, product((tail, 1 - tail), repeat=dim))
        beyond += [OUTER_MASS] * 2**dim
    points = _quantiles(rules, np.array(rows)) if rows else np.empty((0, dim))
    return points, np.array(beyond)


def short_axes(rules: Sequence[Rule]) -> list[int]:
    """Those whose first level stops short of the ends of the prior."""
    is_short = {rule: not rule.spans(OUTER_MASS) for rule in set(rules)}
    return [j for j, rule in enumerate(rules) if is_short[rule]]


@lru_cache(maxsize=8)
def _design(dim: int, count: int) -> np.ndarray:
    return qmc.LatinHypercube(dim, rng=np.random.default_rng(0)).random(count)


def _quantiles(rules: Sequence[Rule], design: np.ndarray) -> np.ndarray:
    points = np.empty(design.shape)
    for rule in set(rules):
        columns = [j for j, own in enumerate(rules) if own is rule]
        points[:, columns] = rule.quantile(design[:, columns])
    return points
