"""Stochastic differential equations, against the Ornstein-Uhlenbeck process in closed form."""

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pymc_probnum as pmp
from tests.fits import fit_of, slope
from tests.support import PYTHON, decay, value

START, RATE, SCALE, SIGMA = 2.0, 0.8, 0.5, 0.1
TIMES, BROWNIAN = np.array([0.4, 0.8, 2.0, 2.4, 4.0, 6.0]), pmp.AdditiveNoise(SCALE, exponent=0.5)


def moments(times):
    s, t = np.meshgrid(times, times)
    cov = SCALE**2 / (2 * RATE) * (np.exp(-RATE * abs(s - t)) - np.exp(-RATE * (s + t)))
    return START * np.exp(-RATE * times), cov


def process(method, times=TIMES, rate=RATE):
    return pmp.ODE(decay, START, times, args=(rate,), method=method)


MEAN, COV = moments(TIMES)
MEASURED = stats.multivariate_normal(MEAN, COV + SIGMA**2 * np.eye(len(TIMES)))
DATA = MEASURED.rvs(random_state=0)


@pytest.mark.parametrize("kind", [pmp.Euler, pmp.ImplicitEuler])
def test_the_likelihood_converges_at_first_order(kind):
    def error(step):
        inflated = pmp.InflatedNormal.dist(process(kind(step)), sigma=SIGMA, noise=BROWNIAN)
        return abs(value(pm.logp(inflated, DATA)).sum() - MEASURED.logpdf(DATA))

    steps = [0.02, 0.005, 0.00125]
    errors = [*map(error, steps)]
    assert slope(steps, errors) == pytest.approx(1, abs=0.05)
    assert errors[-1] < 0.01


def test_paths_have_the_mean_and_covariance():
    n = 4000
    paths = pmp.RandomSolution.dist(process(pmp.Euler(0.01)), noise=BROWNIAN, size=n)
    draws = pm.draw(paths, random_seed=0, mode=PYTHON)
    # Sampling error alone gives 27 / (2 n).
    assert pmp.kl_divergence(draws, pmp.Gaussian(MEAN, COV)) < 30 / n


def test_a_forecast_far_past_the_data_has_the_stationary_spread():
    with pm.Model() as model:
        forward = process(pmp.Euler(0.02), rate=pm.LogNormal("rate"))
        pmp.InflatedNormal("y", forward, sigma=SIGMA, noise=BROWNIAN, observed=DATA)
    later, n = np.array([20.0, 20.5, 40.0]), 500
    drawn = pmp.sample_solution(
        fit_of(rate=[RATE] * n), model, times=later, random_seed=0, mode=PYTHON
    )
    # Sampling error alone gives 9 / (2 n).
    assert pmp.kl_divergence(drawn.solution["y"], pmp.Gaussian(*moments(later))) < 12 / n


def test_noise_that_depends_on_the_state_is_read_in_itos_sense():
    class Geometric(pmp.Noise):
        def increment(self, step, zeta):
            return SCALE * step.state * zeta[0] * step.h / step.cell**0.5

    paths = pmp.RandomSolution.dist(process(pmp.Euler(0.005), [2]), noise=Geometric(), size=4000)
    logs = np.log(pm.draw(paths, random_seed=0, mode=PYTHON) / START)
    assert logs.mean() == pytest.approx(-2 * (RATE + SCALE**2 / 2), abs=0.04)
    assert logs.var() == pytest.approx(2 * SCALE**2, rel=0.07)


@pytest.mark.parametrize("is_sampled", [False, True])
def test_tools_that_would_drop_the_noise_refuse(is_sampled):
    with pm.Model():
        forward = process(pmp.Euler(0.02), rate=pm.LogNormal("rate"))
        if is_sampled:
            pm.Normal("y", pmp.RandomSolution("x", forward, noise=BROWNIAN), SIGMA, observed=DATA)
        else:
            pmp.InflatedNormal("y", forward, sigma=SIGMA, noise=BROWNIAN, observed=DATA)
        for tool in (
            lambda: pmp.sample(100),
            lambda: pmp.check_solver(fit_of(rate=[RATE] * 200)),
            lambda: pmp.coverage_study(pm.modelcontext(None), {"rate": RATE}),
        ):
            with pytest.raises(ValueError, match="stochastic"):
                tool()
