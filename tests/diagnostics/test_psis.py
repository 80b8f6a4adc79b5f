import numpy as np
import pytest
from arviz_stats.base import array_stats

from pymc_probnum.diagnostics.solver_check.psis import smoothed


@pytest.mark.parametrize("spread", [0.3, 1, 3])
def test_weights_match_arviz(spread):
    ratios = np.random.default_rng(0).normal(0, spread, 1000)
    logs, k = array_stats.psislw(-ratios)
    weights = smoothed(ratios)
    assert weights.k == pytest.approx(k, abs=1e-6)
    np.testing.assert_allclose(weights.values, np.exp(logs), rtol=1e-6)


@pytest.mark.parametrize("k", [0.3, 0.9])
def test_a_pareto_tail_is_recognised(k):
    ratios = ((np.arange(10_000) + 0.5) / 10_000) ** -k
    weights = smoothed(np.log(ratios))
    assert weights.k == pytest.approx(k, abs=0.03)
    np.testing.assert_allclose(weights.values[10:], ratios[10:] / ratios.sum(), rtol=0.05)


def test_degenerate_ratios_give_proper_weights():
    ratios = np.random.default_rng(0).normal(size=400)
    for given, usable in [
        (0 * ratios, True),
        (1e6 * ratios, False),
        (np.where(ratios > -1, 0, -np.inf), True),
        (np.repeat(ratios[:4], 100) / 10, True),
        (np.where(np.arange(400) < 60, 0, -9.0), True),
        (np.where(ratios > 1.3, ratios, -np.inf), False),
        (np.full(400, -np.inf), False),
    ]:
        weights = smoothed(given)
        assert weights.values.sum() == pytest.approx(1)
        assert weights.usable is usable
