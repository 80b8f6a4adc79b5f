"""Draws of the solution and held-out densities, against dense Gaussian algebra."""

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import pymc_probnum as pmp
from tests.fits import EXACT, FEW, TIMES, TRUTH, decay_model, fit_of, oscillator_model
from tests.support import PYTHON, decay, fitzhugh_nagumo, value

A, STEP, SCALE, SIGMA = np.array([[0.3, -1.0], [0.8, 0.1]]), 0.25, 0.7, np.array([0.05, 0.2])
DATA = np.random.default_rng(1).normal(size=(4, 2))
DATA[1, 0] = np.nan
SEEN = ~np.isnan(DATA).ravel()


def linear_model():
    with pm.Model(coords={"day": [2.0, 0.5, 1.0, 1.5], "state": ["u", "v"]}) as model:
        y0 = pm.Normal("y0", shape=2)
        times = model.coords["day"]
        ode = pmp.ODE(lambda t, z: -pt.dot(A, z), y0, times, method=pmp.ImplicitEuler(STEP))
        noise = pmp.AdditiveNoise(SCALE)
        pmp.InflatedNormal("y", ode, sigma=SIGMA, noise=noise, observed=DATA, dims=("day", "state"))
    return model


def dense_prior(times, y0):
    step, nodes = np.linalg.inv(np.eye(2) + STEP * A), np.round(np.divide(times, STEP)).astype(int)
    power = np.linalg.matrix_power
    root = np.block([[power(step, abs(n - k)) * (k <= n) for k in range(1, 13)] for n in nodes])
    return np.concatenate([power(step, n) @ y0 for n in nodes]), SCALE**2 * STEP**3 * root @ root.T


def test_pointwise_densities_leave_one_entry_out():
    model, y0 = linear_model(), np.random.default_rng(0).normal(0, 0.02, (200, 2))
    idata = pmp.compute_log_likelihood(fit_of(y0=y0), model, mode=PYTHON)
    mean, cov = dense_prior(model.coords["day"], y0[0])
    cov = (cov + np.diag(np.tile(SIGMA**2, 4)))[SEEN][:, SEEN]
    residuals = (DATA.ravel() - mean)[SEEN]

    def logp(keep):
        return stats.multivariate_normal.logpdf(residuals[keep], cov=cov[keep][:, keep])

    expected = [logp(np.ones(7, bool)) - logp(np.arange(7) != i) for i in range(7)]
    terms = idata.log_likelihood["y"]
    np.testing.assert_allclose(terms[0, 0], expected, rtol=1e-9)
    assert terms.y_entry_state.values.tolist() == list("uvvuvuv")
    assert az.loo(idata).n_data_points == 7


def test_pointwise_densities_of_a_nonlinear_model_match_refiltering():
    model = oscillator_model(pmp.Heun(0.1), 0.01)
    idata = fit_of(**{name: [x] for name, x in TRUTH.items()})
    terms = pmp.compute_log_likelihood(idata, model, mode=PYTHON).log_likelihood["y"][0, 0]
    ode = pmp.ODE(fitzhugh_nagumo, [-1, 1], TIMES, args=(*TRUTH.values(),), method=pmp.Heun(0.1))
    data = model.rvs_to_values[model["y"]].data
    for entry in [(0, 0), (8, 1), (9, 0)]:
        without = data.copy()
        without[entry] = np.nan
        full, rest = (
            value(pm.logp(pmp.InflatedNormal.dist(ode, sigma=0.01), x)).sum()
            for x in (data, without)
        )
        assert terms[entry] == pytest.approx(full - rest, abs=0.1)


def test_draws_between_the_data_follow_the_conditional_gaussian():
    model, y0, times, n = linear_model(), np.array([1.0, -1.0]), [0.75, 2.0, 0.25], 1000
    drawn = pmp.sample_solution(fit_of(y0=[y0] * n), model, times=times, random_seed=0, mode=PYTHON)
    mean, cov = dense_prior([*model.coords["day"], *times], y0)
    seen, asked = np.flatnonzero(SEEN), slice(8, None)
    noisy = cov[seen][:, seen] + np.diag(np.tile(SIGMA**2, 4)[seen])
    gain = np.linalg.solve(noisy, cov[seen, asked]).T
    expected = pmp.Gaussian(
        mean[asked] + gain @ (DATA.ravel()[seen] - mean[seen]),
        cov[asked, asked] - gain @ cov[seen, asked],
    )
    paths = drawn.solution["y"]
    assert paths.dims == ("chain", "draw", "time", "state")
    assert paths.time.values.tolist() == times
    # Sampling error alone gives 27 / (2 n).
    assert pmp.kl_divergence(paths, expected) < 30 / n
    errors = (drawn.predictions["y"] - paths).std(("chain", "draw", "time"))
    np.testing.assert_allclose(errors, SIGMA, rtol=0.06)


def test_forecasts_continue_from_the_data_and_hold_the_truth():
    with pm.Model() as model:
        args = [pm.Normal(name) for name in TRUTH]
        ode = pmp.ODE(fitzhugh_nagumo, [-1, 1], TIMES[:14], args=args, method=pmp.Euler(0.05))
        data = np.random.default_rng(0).normal(EXACT[:14], 0.01)
        pmp.InflatedNormal("y", ode, sigma=0.01, observed=data)
    idata = fit_of(**{name: [x] * 200 for name, x in TRUTH.items()})
    paths = pmp.sample_solution(idata, model, times=TIMES, random_seed=0, mode=PYTHON).solution["y"]
    error, sd = abs(paths.mean(("chain", "draw")) - EXACT), paths.std(("chain", "draw"))
    assert error[:14].max() < 0.04
    assert (error < 3.5 * sd).all()
    assert sd[14:].mean() > 3 * sd[:14].mean()


def test_a_batch_gives_each_subject_its_own_path():
    times, subject, rates = np.tile(FEW, 2), np.repeat([0, 1], 6), np.array([0.3, 0.6])
    with pm.Model() as model:
        k, euler = pm.Normal("k", shape=2), pmp.Euler(0.5)
        ode = pmp.ODE.batch(decay, np.ones(2), times, subject=subject, args=(k,), method=euler)
        pmp.InflatedNormal("y", ode, sigma=1e-3, observed=np.exp(-rates[subject] * times))
    asked = ([2.5, 2.5], [1, 0])
    drawn = pmp.sample_solution(fit_of(k=[rates] * 50), model, times=asked, random_seed=0)
    paths = drawn.solution["y"]
    np.testing.assert_allclose(paths.mean(("chain", "draw")), np.exp(-2.5 * rates[::-1]), atol=2e-3)
    assert paths.subject.values.tolist() == [1, 0]


def test_other_data_get_their_own_terms_in_a_model_with_an_initval():
    with decay_model("inflated") as model:
        pm.Normal("more", pm.Normal("x", initval=1), observed=[0, 3])
    terms = pmp.compute_log_likelihood(fit_of(k=[0.5], x=[1.0]), model, mode=PYTHON).log_likelihood
    np.testing.assert_allclose(terms["more"][0, 0], stats.norm.logpdf([0, 3], 1))
    assert model.initial_point()["x"] == 1


def test_each_replicate_has_its_own_path():
    data = np.outer([2, 2.02], np.exp(-0.5 * FEW))
    with pm.Model(coords={"site": ["n", "s"], "day": FEW}) as model:
        ode = pmp.ODE(decay, 2.0, FEW, args=(pm.Normal("k"),), method=pmp.Euler(0.5))
        noise = pmp.AdditiveNoise(0.1)
        pmp.InflatedNormal("y", ode, sigma=1e-4, noise=noise, observed=data, dims=("site", "day"))
    drawn = pmp.sample_solution(fit_of(k=[0.5]), model, times=FEW[:2], random_seed=0, mode=PYTHON)
    assert drawn.solution["y"].dims == ("chain", "draw", "site", "time")
    np.testing.assert_allclose(drawn.solution["y"][0, 0], data[:, :2], atol=5e-4)


def test_an_intervention_reaches_the_forward_model():
    model = pm.do(decay_model("inflated", step=0.01, sigma=1.0), {"k": 2.0})
    paths = pmp.sample_solution(fit_of(unused=[0.0]), model, mode=PYTHON).solution["y"]
    np.testing.assert_allclose(paths[0, 0], 2 * np.exp(-2 * FEW), atol=0.03)


def test_misuse_is_named():
    with pytest.raises(ValueError, match="no observed InflatedNormal"):
        pmp.sample_solution(fit_of(k=[0.5]), decay_model("plain"))
    with pytest.raises(ValueError, match="no draws of k"):
        pmp.compute_log_likelihood(fit_of(other=[0.5]), decay_model("inflated"))
    with pytest.raises(ValueError, match="`var_name`"):
        pmp.sample_solution(fit_of(k=[0.5]), decay_model("inflated"), var_name="z")
