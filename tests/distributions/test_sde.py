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


COLOURED = pmp.AdditiveNoise(SCALE, exponent=1, correlation_time=0.5)


@pytest.mark.parametrize(
    ("noise", "method"),
    [
        (BROWNIAN, pmp.Euler(0.1)),
        (BROWNIAN, pmp.Euler(grid=np.arange(100) / 10)),
        (COLOURED, pmp.Euler(0.1)),
    ],
    ids=["step", "grid", "coloured"],
)
def test_new_times_may_not_pass_the_last_noise_variable(noise, method):
    with pm.Model():
        paths = pmp.RandomSolution.dist(process(method, pm.Data("t", [0.3, 0.7])), noise=noise)
        pm.set_data({"t": [0.7, 0.1]})
        assert np.isfinite(pm.draw(paths, mode=PYTHON)).all()
        pm.set_data({"t": [0.3, 0.75]})
        with pytest.raises(ValueError, match="forecast's times"):
            pm.draw(paths, mode=PYTHON)


@pytest.mark.slow
def test_a_sampled_time_may_lie_later_than_it_starts():
    with pm.Model():
        time = pm.Uniform("time", 0, 8, shape=1)
        paths = pmp.RandomSolution.dist(process(pmp.Euler(0.02), time), noise=BROWNIAN, size=4000)
    drawn = paths.eval({time: [7.9]}, mode=PYTHON)
    assert drawn.var() == pytest.approx(moments(np.array([7.9]))[1].item(), rel=0.1)


@pytest.mark.slow
def test_a_forecast_under_coloured_noise_has_the_stationary_spread():
    with pm.Model() as model:
        forward = process(pmp.Euler(0.02), rate=pm.LogNormal("rate"))
        pmp.InflatedNormal("y", forward, sigma=SIGMA, noise=COLOURED, observed=DATA)
    fit = fit_of(rate=[RATE] * 1000)
    drawn = pmp.sample_solution(fit, model, times=[12.0, 14.0], random_seed=0, mode=PYTHON)
    variances = drawn.solution["y"].var(("chain", "draw"))
    np.testing.assert_allclose(variances, SCALE**2 / (RATE * (RATE + 2)), rtol=0.15)


def test_noise_that_does_not_vanish_with_the_step_is_known_as_such():
    with pm.Model():
        assert pmp.AdditiveNoise(1, pm.Data("exponent", 0.5)).is_diffusion
    assert COLOURED.is_diffusion
    assert not pmp.AdditiveNoise(1, 1).is_diffusion
    assert not pmp.AdditiveNoise(1, 1.5, correlation_time=1).is_diffusion
    with pytest.raises(ValueError, match="grows without bound"):
        pmp.AdditiveNoise(1, 0.5, correlation_time=1)
