import numpy as np
import pytest
from arviz_stats.base import array_stats
from scipy import stats

from pymc_probnum.diagnostics.solver_check.moment_matching import moved, smoothed, whitened


@pytest.mark.parametrize("spread", [0.3, 1, 3])
def test_weights_match_arviz(spread):
    ratios = np.random.default_rng(0).normal(0, spread, 1000)
    logs, k = array_stats.psislw(-ratios)
    weights = smoothed(ratios)
    assert weights.k == pytest.approx(k, abs=1e-6)
    np.testing.assert_allclose(weights.values, np.exp(logs), rtol=1e-6)


def test_degenerate_ratios_give_proper_weights():
    ratios = np.random.default_rng(0).normal(size=400)
    for given, usable in [
        (0 * ratios, True),
        (1e6 * ratios, False),
        (np.where(ratios > -1, 0, -np.inf), True),
        (np.repeat(ratios[:4], 100) / 10, True),
        (np.full(400, -np.inf), False),
    ]:
        weights = smoothed(given)
        assert weights.values.sum() == pytest.approx(1)
        assert weights.usable is usable


@pytest.mark.parametrize("size", [1, 4, 25])
def test_draws_move_onto_a_distant_gaussian(size):
    rng = np.random.default_rng(size)
    mixing = rng.normal(size=(size, 2 * size)) / np.sqrt(size) / 5
    target = stats.multivariate_normal(rng.normal(0, 20, size), mixing @ mixing.T)
    normals, *_ = whitened(rng.normal(size=(2000, size)))
    centre, root = moved(
        lambda points, _: target.logpdf(points),
        normals,
        np.zeros(size),
        np.eye(size),
        lambda which: -(normals[which] ** 2).sum(axis=1) / 2,
        rng,
    )
    sd = np.sqrt(np.diag(target.cov))
    np.testing.assert_allclose((centre - target.mean) / sd, 0, atol=0.15)
    np.testing.assert_allclose(np.linalg.norm(root, axis=0), sd, rtol=0.15)
