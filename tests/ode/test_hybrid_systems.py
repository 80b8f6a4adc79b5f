"""No solve of a random hybrid system is silently wrong, in its value or its gradient."""

from collections import Counter

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

import pymc_probnum as pmp
from tests.support import PYTHON

from .hybrid_systems import N_STATES, TIMES, System

TOLERANCE = 1e-3


def outcomes(seed, n_cases, method):
    rng = np.random.default_rng(seed)
    system = System.random(rng)
    p, units = pt.vector(shape=(system.n_parameters,)), pt.vector(shape=(N_STATES,))
    weights = pt.matrix(shape=(len(TIMES), N_STATES))
    solution = system.ode(p, units, method).solve() / units
    outputs = [solution, pt.grad((solution * weights).sum(), p)]
    solve = pytensor.function([p, units, weights], outputs, mode=PYTHON)
    for case in range(n_cases):
        (point, scales), cotangent = system.draw(rng), rng.normal(size=weights.type.shape)
        direction = rng.normal(size=len(point))
        found, gradient = solve(point, scales, cotangent)
        if np.isnan(found).any():
            yield "failed, and so did SciPy" if system.reference(point) is None else "failed"
            continue

        def slope(step, point=point, direction=direction, cotangent=cotangent):
            up, down = (system.reference(point + s * direction) for s in (step, -step))
            return (up + down) / 2, ((up - down) * cotangent).sum() / (2 * step)

        where = f"case {case} of {system}"
        exact, difference = slope(1e-7)
        np.testing.assert_allclose(found, exact, rtol=TOLERANCE, err_msg=where)
        size = np.linalg.norm(gradient * direction)
        assert abs(gradient @ direction - difference) < TOLERANCE * size, where
        yield "right"


@pytest.mark.parametrize("seed", range(5))
def test_a_few(seed):
    method = pmp.Rosenbrock() if seed == 4 else pmp.Auto()
    assert Counter(outcomes(seed, 5, method))["right"] >= 4


@pytest.mark.slow
@pytest.mark.parametrize("block", range(8))
def test_two_thousand(block):
    """Forty systems, with fifty sets of parameters and units each. Run with -s for the counts."""
    counts = Counter()
    for seed in range(100 + 5 * block, 105 + 5 * block):
        counts.update(outcomes(seed, 50, pmp.Rosenbrock() if seed % 5 == 0 else pmp.Auto()))
    print(counts)
    assert counts["right"] >= 0.95 * 250
