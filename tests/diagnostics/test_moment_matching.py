import numpy as np
import pytest
from scipy import stats

from pymc_probnum.diagnostics.solver_check.moment_matching import moved, whitened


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
        np.arange(len(normals)),
    )
    sd = np.sqrt(np.diag(target.cov))
    np.testing.assert_allclose((centre - target.mean) / sd, 0, atol=0.15)
    np.testing.assert_allclose(np.linalg.norm(root, axis=0), sd, rtol=0.15)
