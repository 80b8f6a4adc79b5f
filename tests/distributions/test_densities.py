"""InflatedNormal and RandomSolution as PyMC distributions."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from scipy import stats

import pymc_probnum as pmp
from tests.support import (
    FIXED,
    PYTHON,
    assert_gradient_matches_differences,
    decay,
    fitzhugh_nagumo,
    reference,
    sir,
    value,
)

THETA, TIMES = (0.2, 0.2, 3.0), np.array([0, 0.53, 1, 2, 2.25, 3])
DATA = reference(fitzhugh_nagumo, [-1, 1], TIMES, THETA) + np.random.default_rng(0).normal(
    0, 0.05, (6, 2)
)


def ode(times=TIMES, args=THETA, kind=pmp.Euler):
    return pmp.ODE(fitzhugh_nagumo, [-1, 1], times, args=args, method=kind(step=0.1))


def likelihood(forward, observed, sigma=0.05, coords=None, **options):
    with pm.Model(coords=coords) as model:
        pmp.InflatedNormal("y", forward, sigma=sigma, observed=observed, **options)
    assert not model.free_RVs
    return value(model.logp())


@pytest.mark.parametrize("kind", FIXED)
def test_gradient_matches_differences(kind):
    def logp(x):
        noise = pmp.LocalErrorNoise(scale=x[3], correlation_time=x[4])
        observe = lambda z: [x[6] * z[0], pt.exp(z[1])]  # noqa: E731
        inflated = pmp.InflatedNormal.dist(
            ode(args=tuple(x[:3]), kind=kind), sigma=x[5], noise=noise, observe=observe
        )
        return pm.logp(inflated, np.c_[DATA[:, 0], np.exp(DATA[:, 1])])

    assert_gradient_matches_differences(logp, [*THETA, 0.8, 1.5, 0.07, 1.1])


@pytest.mark.parametrize(
    "sigma",
    [0.05, [0.05, 0.2], np.linspace(0.05, 0.2, 6), np.linspace(0.05, 0.2, 12).reshape(6, 2)],
)
def test_scale_zero_is_the_deterministic_likelihood(sigma):
    spread = np.c_[sigma] if np.shape(sigma) == (6,) else sigma
    expected = stats.norm.logpdf(DATA, value(ode().solve()), spread).sum()
    assert likelihood(ode(), DATA, sigma, noise=pmp.LocalErrorNoise(0)) == pytest.approx(
        expected, 1e-12
    )


def test_there_is_no_solver_variance_at_the_start():
    terms = value(pm.logp(pmp.InflatedNormal.dist(ode(), sigma=0.05), DATA))
    np.testing.assert_allclose(terms[0], stats.norm.logpdf(DATA[0], [-1, 1], 0.05), rtol=1e-13)
    assert (pm.draw(pmp.RandomSolution.dist(ode()), 5, mode=PYTHON)[:, 0] == [-1, 1]).all()


def test_missing_entries_and_rows_are_left_out():
    gappy, kept = DATA.copy(), [0, 2, 3, 4]
    gappy[[1, 5]] = gappy[3, 0] = np.nan
    expected = likelihood(ode(TIMES[kept]), gappy[kept])
    as_none = [[None if np.isnan(x) else x for x in row] for row in gappy]
    for observed in (
        gappy,
        as_none,
        pd.DataFrame(gappy).astype("Float64"),
        np.ma.masked_invalid(gappy),
    ):
        assert likelihood(ode(), observed) == pytest.approx(expected, rel=1e-12)
    assert value(pm.logp(pmp.InflatedNormal.dist(ode(), sigma=0.05), gappy)).sum() == pytest.approx(
        expected
    )
    assert_gradient_matches_differences(
        lambda x: pm.logp(pmp.InflatedNormal.dist(ode(args=tuple(x[:3])), sigma=x[3]), gappy),
        [*THETA, 0.05],
    )


def test_a_missing_column_is_partial_observation():
    first = likelihood(ode(), DATA[:, 0], observe=lambda z: z[0])
    assert likelihood(ode(), DATA * [1, np.nan]) == pytest.approx(first, rel=1e-12)
    assert likelihood(ode(), DATA[:, :1], observe=lambda z: z[0]) == pytest.approx(first, rel=1e-12)


def test_the_order_of_rows_and_dims_does_not_matter():
    expected, order = likelihood(ode(), DATA), [4, 0, 5, 2, 1, 3]
    assert likelihood(ode(TIMES[order]), DATA[order]) == pytest.approx(expected, rel=1e-12)
    labelled, coords = (
        xr.DataArray(DATA.T, dims=("state", "time")),
        {"time": TIMES, "state": ["v", "w"]},
    )
    assert likelihood(ode(), labelled, coords=coords, dims=("time", "state")) == pytest.approx(
        expected
    )


@pytest.mark.parametrize("rhs", ["decay", "fitzhugh_nagumo"])
def test_extreme_scales_have_finite_gradients(rhs):
    x = pt.vector(shape=(3,))
    forward, data = ode(args=(0.2, 0.2, x[0])), DATA
    if rhs == "decay":
        forward = pmp.ODE(decay, 2, TIMES, args=(x[0] / 6,), method=pmp.Euler(step=0.1))
        data = 2 * np.exp(-0.5 * TIMES) + 0.01
    inflated = pmp.InflatedNormal.dist(forward, sigma=x[1], noise=pmp.LocalErrorNoise(x[2]))
    logp = pm.logp(inflated, data).sum()
    f = pytensor.function([x], [logp, pt.grad(logp, x)], mode=PYTHON)
    for sigma in np.logspace(-12, 6, 7):
        for scale in [0, *np.logspace(-12, 6, 7)]:
            density, gradient = f([3, sigma, scale])
            assert np.isfinite(gradient).all(), (sigma, scale)
            # A thousand times its own error makes a nonlinear solution blow up: a rejection.
            may_fail = rhs != "decay" and scale >= 1000
            assert np.isfinite(density) or (may_fail and density == -np.inf), (sigma, scale)


def test_draws_have_the_variance_that_the_density_implies():
    forward = pmp.ODE(decay, 2, [3], args=(0.5,), method=pmp.Euler(step=0.1))
    inflated = pmp.InflatedNormal.dist(forward, sigma=0.005, size=20_000)
    draws = pm.draw(inflated, random_seed=1)[:, 0]
    grid = np.linspace(0.35, 0.51, 201)
    density = np.exp(value(pm.logp(pmp.InflatedNormal.dist(forward, sigma=0.005), grid[:, None])))[
        :, 0
    ]
    assert np.trapezoid(density, grid) == pytest.approx(1, abs=1e-6)
    assert draws.std() == pytest.approx(np.sqrt(np.cov(grid, aweights=density)), rel=0.15)


@pytest.mark.parametrize(("centred", "spread"), [(False, 0.01), (True, 0.004)])
def test_an_ensemble_keeps_linear_invariants(centred, spread):
    forward = pmp.ODE(
        sir, [0.99, 0.01, 0], np.arange(15), args=(1.7, 0.5), method=pmp.Euler(step=0.5)
    )
    law = pmp.RandomSolution.dist(forward, noise=pmp.LocalErrorNoise(centred=centred))
    paths = pm.draw(law, draws=50, random_seed=1, mode=PYTHON)
    assert paths[:, 5, 1].std() > spread
    np.testing.assert_allclose(paths.sum(-1), 1, rtol=1e-13)


def test_the_number_of_noise_variables_does_not_grow_as_the_step_shrinks():
    fine = ode().with_method(pmp.Euler(step=1e-4))
    assert fine.noise_shape(pmp.LocalErrorNoise()) == ode().noise_shape(pmp.LocalErrorNoise())


@pytest.mark.parametrize("use", ["solve", "inflated", "random", "random, independent"])
@pytest.mark.slow
def test_times_in_data_may_grow_past_the_fit(use):
    times, rng = np.linspace(0.1, 2, 20), np.random.default_rng(0)
    observed = 2 * np.exp(-0.5 * times) + rng.normal(0, 0.02, 20)
    with pm.Model(coords={"time": times}):
        k = pm.LogNormal("k")
        forward = pmp.ODE(
            decay, 2, pm.Data("t", times, dims="time"), args=(k,), method=pmp.Heun(0.1)
        )
        noise = pmp.AdditiveNoise(0.5) if "independent" in use else pmp.LocalErrorNoise()
        if use == "inflated":
            pmp.InflatedNormal("y", forward, sigma=0.02, observed=observed, dims="time")
        else:
            mean = (
                forward.solve()
                if use == "solve"
                else pmp.RandomSolution("z", forward, noise=noise, dims="time")
            )
            pm.Normal("y", mean, 0.02, observed=observed, dims="time")
        idata = pm.sample(150, tune=150, chains=1, random_seed=1, quiet=True)
        later = np.linspace(0, 7, 200)
        pm.set_data({"t": later}, coords={"time": later})
        predicted = pm.sample_posterior_predictive(
            idata, predictions=True, random_seed=1, progressbar=False
        )
    mean = predicted.predictions["y"].mean(("chain", "draw"))
    np.testing.assert_allclose(mean, 2 * np.exp(-0.5 * later), atol=0.02)


@pytest.mark.slow
def test_predictive_sampling_of_counts_finishes_with_a_coarse_step():
    days = np.arange(1, 15)
    counts = np.random.default_rng(0).poisson(
        763 * reference(sir, [762 / 763, 1 / 763, 0], days, (1.7, 0.5))[:, 1]
    )
    with pm.Model():
        beta, gamma = pm.LogNormal("beta", 0.5, 0.3), pm.LogNormal("gamma", -0.7, 0.3)
        forward = pmp.ODE(
            sir, [762 / 763, 1 / 763, 0], days, args=(beta, gamma), method=pmp.Euler(0.5)
        )
        pm.Poisson("y", 763 * pmp.RandomSolution("z", forward)[:, 1], observed=counts)
        prior = pm.sample_prior_predictive(1000, random_seed=1)
        idata = pm.sample(200, tune=300, chains=1, random_seed=1, quiet=True)
        posterior = pm.sample_posterior_predictive(idata, random_seed=1, progressbar=False)
    assert prior.prior_predictive["y"].min() >= 0
    np.testing.assert_allclose(
        posterior.posterior_predictive["y"].mean(("chain", "draw")), counts, atol=40
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"forward": ode().solve()}, "not the result of its solve"),
        (
            {
                "forward": pmp.ODE(decay, np.ones(201), [9], args=1, method=pmp.Euler(1)),
                "noise": pmp.AdditiveNoise(1),
                "observed": None,
            },
            "2,010 random variables.*200 states.*1,000",
        ),
        ({"observed": DATA.T}, r"\(2, 6\).*\(6, 2\)"),
        ({"observed": DATA[:, 0]}, r"observe=lambda z: z\[0\]"),
        ({"observed": DATA * np.inf}, "infinite"),
        ({"sigma": [1, 2, 3]}, "`sigma` has shape"),
        ({"sigma": 0}, "positive"),
        ({"noise": 0.1}, "LocalErrorNoise"),
        ({"noise": pmp.AdditiveNoise([1, 2, 3])}, "does not fit a state of 2"),
        ({"noise": pmp.AdditiveNoise(1, cov=[[1, 2], [2, 1]])}, "negative eigenvalue"),
    ],
)
def test_misuse_raises_when_the_model_is_built(change, message):
    with pm.Model(), pytest.raises((TypeError, ValueError), match=message):
        pmp.InflatedNormal("y", **{"forward": ode(), "sigma": 0.05, "observed": DATA} | change)
