import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import linalg

import pymc_probnum as pmp
from tests.fits import function

RNG = np.random.default_rng(0)
A, STEP, TRUTH, PRIOR_MEAN = RNG.normal(size=(3, 3)), 0.3, RNG.normal(size=3), RNG.normal(size=3)
PRIOR_COV, COV = (x @ x.T + np.eye(3) for x in RNG.normal(size=(2, 3, 3)))
SDS, DATA = np.array([1, 0.5, 2]), linalg.expm(-STEP * A) @ TRUTH
PROBLEM = pmp.LinearGaussian(A, STEP, prior_mean=PRIOR_MEAN, prior_cov=PRIOR_COV, obs_cov=SDS**2)


@pytest.mark.parametrize("sigma", [0.1, 1e-6])
def test_the_filter_gives_the_closed_form_posterior(sigma):
    x, noise = pt.vector(shape=(3,)), pmp.AdditiveNoise(0.8, exponent=2, cov=COV)
    ode = pmp.ODE(lambda t, z: -pt.dot(A, z), x, [STEP], method=pmp.ImplicitEuler(STEP))
    logp = pm.logp(pmp.InflatedNormal.dist(ode, sigma=sigma * SDS, noise=noise), DATA[None]).sum()
    logp += pm.logp(pm.MvNormal.dist(PRIOR_MEAN, PRIOR_COV), x)
    gradient = function([x], pt.grad(logp, x))
    at_zero = gradient(np.zeros(3))
    cov = np.linalg.inv([at_zero - gradient(unit) for unit in np.eye(3)])
    expected = PROBLEM.inflated(DATA, sigma, scale=0.8, cov=COV)
    np.testing.assert_allclose(cov, expected.cov, rtol=1e-10)
    np.testing.assert_allclose(cov @ at_zero, expected.mean, rtol=1e-10)


def test_the_exact_posterior_matches_the_information_form():
    flow, noise = linalg.expm(-STEP * A), np.diag(1 / (0.1 * SDS) ** 2)
    cov = np.linalg.inv(np.linalg.inv(PRIOR_COV) + flow.T @ noise @ flow)
    mean = cov @ (np.linalg.solve(PRIOR_COV, PRIOR_MEAN) + flow.T @ noise @ DATA)
    assert pmp.hellinger(PROBLEM.exact(DATA, 0.1), pmp.Gaussian(mean, cov)) < 1e-10


def test_only_the_inflated_posterior_keeps_a_width_as_the_noise_vanishes():
    exact, euler = PROBLEM.exact(DATA, 0), PROBLEM.implicit_euler(DATA, 0)
    np.testing.assert_allclose(exact.mean, TRUTH)
    np.testing.assert_allclose(euler.mean, (np.eye(3) + STEP * A) @ DATA)
    assert max(exact.sd.max(), euler.sd.max()) < 1e-12
    assert pmp.hellinger(PROBLEM.inflated(DATA, 0), PROBLEM.inflated(DATA, 1e-6)) < 1e-8


def test_misuse_is_named():
    with pytest.raises(ValueError, match="`A` has shape"):
        pmp.LinearGaussian([1, 2], 0.1)
    with pytest.raises(ValueError, match="`prior_cov` must be symmetric"):
        pmp.LinearGaussian(np.eye(2), 0.1, prior_cov=[1, -1])
    with pytest.raises(ValueError, match="`data`"):
        PROBLEM.exact([1, 2], 0.1)
