"""Solver noise under error control."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import stats

import pymc_probnum as pmp
from tests.fits import EXACT, TIMES, TRUTH
from tests.support import ONE_SOLVE, PYTHON, decay, fitzhugh_nagumo, value

LOOSE = pmp.Tsit5(rtol=1e-2)


def density_and_gradient(forward, data, sigma, n_parameters):
    x = pt.vector(shape=(n_parameters,))
    logp = pm.logp(pmp.InflatedNormal.dist(forward(*x), sigma=sigma), data).sum()
    return pytensor.function([x], [logp, pt.grad(logp, x)], mode=ONE_SOLVE)


@pytest.mark.parametrize("method", [LOOSE, pmp.Vern9(rtol=1e-2)], ids=repr)
def test_a_loose_tolerance_has_a_smooth_density_that_peaks_at_the_truth(method):
    def forward(*args):
        return pmp.ODE(fitzhugh_nagumo, [-1, 1], TIMES, args=args, method=method)

    truth = np.array([*TRUTH.values()], float)
    sigma = np.std(value(forward(*truth).solve()) - EXACT) / 10
    density = density_and_gradient(forward, EXACT, sigma, 3)
    # Along c, in units of its posterior sd given the others.
    direction = np.array([0, 0, 1.0])
    slopes = [density(truth + shift * direction)[1][2] for shift in (-1e-6, 1e-6)]
    sd, grid = np.sqrt(2e-6 / (slopes[0] - slopes[1])), np.linspace(-4, 4, 81)
    logps, gradients = zip(*(density(truth + z * sd * direction) for z in grid), strict=True)
    assert abs(grid[np.argmax(logps)]) < 0.5
    # What a leapfrog step would take for an error in the energy.
    along = np.array(gradients)[:, 2] * sd
    assert np.abs(np.diff(logps) - 0.1 * (along[1:] + along[:-1]) / 2).max() < 0.05


def test_the_default_method_takes_doses_switches_and_stiffness():
    times = np.array([0.5, 3, 7, 40])

    def forward(rate, onset):
        def rhs(t, y):
            return [-1e4 * (y[0] - y[1]), (t > onset) - rate * y[1]]

        return pmp.ODE(rhs, [0, 0], times, jumps=([2.0], [[0, 3.0]]))

    def slow(rate, onset):
        inflow = -np.expm1(-rate * np.maximum(times - onset, 0)) / rate
        return inflow + 3 * np.exp(-rate * (times - 2)) * (times > 2)

    def exact(x):
        return stats.norm.logpdf(data[:, 1], slow(*x), 0.1).sum()

    point, data = np.array([0.3, 1.2]), np.column_stack([np.full(4, np.nan), slow(0.33, 1)])
    logp, gradient = density_and_gradient(forward, data, 0.1, 2)(point)
    np.testing.assert_allclose(logp, exact(point), rtol=1e-6)
    differences = [(exact(point + d) - exact(point - d)) / 2e-6 for d in 1e-6 * np.eye(2)]
    np.testing.assert_allclose(gradient, differences, rtol=1e-5)


def test_additive_noise_has_one_law_whether_sampled_or_integrated_out():
    ode = pmp.ODE(decay, 1.0, [16.0], args=(0.1,), method=LOOSE)
    noise = pmp.AdditiveNoise(0.5)
    draws = pm.draw(pmp.RandomSolution.dist(ode, noise=noise), 2000, random_seed=0, mode=PYTHON)
    law = pmp.InflatedNormal.dist(ode, sigma=1e-6, noise=noise)
    height = value(pm.logp(law, np.exp([-1.6]))).sum()
    assert draws.std() == pytest.approx(np.exp(-height) / np.sqrt(2 * np.pi), rel=0.05)
    assert draws.std() > 0.1


def test_a_stochastic_equation_needs_a_fixed_step():
    ode, noise = pmp.ODE(decay, 1.0, [1.0], args=(1.0,)), pmp.AdditiveNoise(1, exponent=0.5)
    with pytest.raises(ValueError, match=r"stochastic.*pmp.Euler\(step"):
        pmp.InflatedNormal.dist(ode, sigma=0.1, noise=noise)
