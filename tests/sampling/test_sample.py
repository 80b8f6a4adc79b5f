import time
from concurrent.futures import ThreadPoolExecutor

import arviz as az
import numpy as np
import nutpie
import pymc as pm
import pytest
import xarray as xr
from scipy import stats

import pymc_probnum as pmp
from pymc_probnum.sampling.progress import Progress
from tests.fits import decay_model as randomised_decay_model
from tests.fits import fit_of
from tests.support import PYTHON

from .support import (
    DECAY_DATA,
    QUIET,
    SIGMA,
    TIMES,
    assert_matches,
    decay_model,
    decay_posterior,
    exact_rod,
    flip_flop_model,
    rod_model,
    rod_posterior,
)

INTERPRETED = {"compile_kwargs": {"mode": PYTHON}, "progressbar": False}


class CountingExecutor(ThreadPoolExecutor):
    n_tasks = 0

    def submit(self, *args):
        self.n_tasks += 1
        return super().submit(*args)


@pytest.fixture(scope="module")
def decay_fit(tmp_path_factory):
    """A fit from Euler's method, 25 sds off as it is written, after a trip through netCDF."""
    model, path = decay_model(pmp.Euler(0.5)), tmp_path_factory.mktemp("fit") / "fit.nc"
    pmp.sample(500, model=model, **QUIET).to_netcdf(path)
    return model, xr.load_datatree(path)


def exact_decay(fit, times):
    return 2 * np.exp(-fit.posterior["k"].values[..., None] * np.asarray(times))


def test_a_coarse_ode_gives_the_equations_posterior(decay_fit):
    _, fit = decay_fit
    assert fit.attrs["reliable"] == 1 and fit.attrs["verdict"].startswith("Reliable")
    assert "Euler" not in fit.attrs["solver"]
    assert_matches(fit, ["k"], decay_posterior())


def test_deterministics_are_exact_even_if_no_data_depend_on_them(decay_fit):
    _, fit = decay_fit
    np.testing.assert_allclose(fit.posterior["z"], exact_decay(fit, TIMES), rtol=1e-4)
    np.testing.assert_allclose(fit.posterior["later"], exact_decay(fit, [12]), rtol=1e-4)


def test_pymcs_log_likelihood_is_the_equations(decay_fit):
    model, fit = decay_fit
    terms = pm.compute_log_likelihood(fit, model=model, extend_inferencedata=False, **INTERPRETED)
    exact = stats.norm.logpdf(DECAY_DATA, exact_decay(fit, TIMES), SIGMA)
    np.testing.assert_allclose(terms["y"], exact, atol=1e-3)


def test_predictions_at_new_times_are_the_equations(decay_fit):
    _, fit = decay_fit
    with decay_model(pmp.Euler(0.5)):
        pm.set_data({"times": [0.3, 9.0]})
        new = pm.sample_posterior_predictive(fit, var_names=["z"], **INTERPRETED)
    np.testing.assert_allclose(new.posterior_predictive["z"], exact_decay(fit, [0.3, 9]), rtol=1e-4)


def predicted(model, draws, **keywords):
    """The rates among `draws`, and the curves that PyMC computes from them."""
    settings = {"var_names": ["z"], "return_inferencedata": False, **INTERPRETED, **keywords}
    curves = pm.sample_posterior_predictive(draws, model, **settings)["z"]
    rates = [x["k"] for x in draws] if isinstance(draws, list) else draws["k"].values
    return np.reshape(rates, (-1, 1)), curves.reshape(-1, len(TIMES))


COPIES = {
    "bare values": lambda k: xr.Dataset({"k": (k.dims, k.values.copy())}, k.coords),
    "points": lambda k: k.to_dataframe().to_dict("records"),
    "one point": lambda k: [{"k": k[0, 0].item()}],
    "arithmetic": lambda k: xr.Dataset({"k": 1.1 * k}),
}


@pytest.mark.parametrize("kind", COPIES)
def test_copied_draws_get_a_converged_solver_in_a_model_that_was_never_fitted(decay_fit, kind):
    draws = COPIES[kind](decay_fit[1].posterior["k"].isel(draw=slice(None, None, 50)))
    k, curves = predicted(decay_model(pmp.Euler(0.5)), draws)
    np.testing.assert_allclose(curves, 2 * np.exp(-k * TIMES), rtol=1e-4)


def test_extracted_draws_get_a_converged_solver(decay_fit):
    model, fit = decay_fit
    draws = az.extract(fit, var_names="k", num_samples=20, keep_dataset=True)
    k, curves = predicted(model, draws, sample_dims=["sample"])
    np.testing.assert_allclose(curves, 2 * np.exp(-k * TIMES), rtol=1e-4)


def test_a_point_of_no_known_origin_gets_a_converged_solver_once_the_model_is_fitted(decay_fit):
    k, curves = predicted(decay_model(pmp.Euler(0.5)), [{"k": 0.5}])
    np.testing.assert_allclose(curves, 2 * (1 - k / 2) ** (2 * TIMES))
    with pytest.warns(UserWarning, match="do not say which sampler"):
        k, curves = predicted(decay_fit[0], [{"k": 0.5}])
    np.testing.assert_allclose(curves, 2 * np.exp(-k * TIMES), rtol=1e-4)


def test_a_plain_fit_still_gets_the_models_own_solver(decay_fit):
    draws = fit_of(k=np.linspace(0.4, 0.5, 10)).posterior.to_dataset()
    k, curves = predicted(decay_fit[0], draws.assign_attrs(inference_library="pymc"))
    np.testing.assert_allclose(curves, 2 * (1 - k / 2) ** (2 * TIMES))


def test_the_draws_alone_are_not_checked_as_the_coarse_solvers(decay_fit):
    model, fit = decay_fit
    with pytest.raises(ValueError, match="whole result"):
        pmp.check_solver(fit.posterior, model)


def test_a_later_check_does_not_blame_the_coarse_solver(decay_fit):
    model, fit = decay_fit
    assert pmp.check_solver(fit, model).reliable


@pytest.mark.slow
def test_a_meshs_error_is_learnt_with_one_compilation(monkeypatch):
    compiled, compile_model = [], nutpie.compile_pymc_model
    monkeypatch.setattr(
        nutpie, "compile_pymc_model", lambda x: compiled.append(x) or compile_model(x)
    )
    fit = pmp.sample(500, model=rod_model(), **QUIET)
    assert fit.attrs["reliable"] == 1 and "learnt" in fit.attrs["solver"] and len(compiled) == 1
    assert_matches(fit, ["a", "c"], rod_posterior())
    exact = exact_rod(*(fit.posterior[name].values[..., None] for name in "ac"))
    assert abs(fit.posterior["u"] - exact).max() < 0.5 * exact.std(axis=(0, 1)).min()


@pytest.mark.slow
def test_any_likelihood_will_do_and_a_seed_repeats_on_an_executor():
    fit = pmp.sample(model=rod_model(pm.StudentT, nu=4), **QUIET)
    with CountingExecutor(2) as executor:
        again = pmp.sample(model=rod_model(pm.StudentT, nu=4), executor=executor, **QUIET)
    assert executor.n_tasks > 20
    assert fit.attrs["reliable"] == 1
    assert_matches(fit, ["a", "c"], rod_posterior(stats.t(4)))
    np.testing.assert_array_equal(fit.posterior["a"], again.posterior["a"])


@pytest.mark.slow
def test_an_adequate_solver_is_kept_and_keywords_reach_the_sampler(capsys):
    keywords = QUIET | {"chains": 3, "tune": 300, "var_names": ["k"], "progressbar": True}
    fit = pmp.sample(200, model=decay_model(pmp.RK4(0.25)), **keywords)
    assert fit.attrs["reliable"] == 1 and "RK4" in fit.attrs["solver"]
    assert dict(fit.posterior.sizes) == {"chain": 3, "draw": 200} and [*fit.posterior] == ["k"]
    assert fit.posterior.attrs["tuning_steps"] == 300
    assert fit.attrs["verdict"] in capsys.readouterr().out


@pytest.mark.slow
def test_another_sampler_gets_the_learnt_error_too():
    fit = pmp.sample(model=rod_model(), nuts_sampler="pymc", tune=300, **QUIET)
    assert fit.attrs["reliable"] == 1 and "tree_depth" in fit.sample_stats
    assert_matches(fit, ["a", "c"], rod_posterior())


@pytest.mark.slow
def test_separate_modes_are_weighted_by_their_masses():
    fit = pmp.sample(model=flip_flop_model(), **QUIET)
    assert fit.attrs["reliable"] == 1 and "separate modes" in fit.attrs["verdict"]
    # On log scales the swap has a Jacobian of 1, so only the prior of 1 or 5 for the scale differs.
    odds = stats.norm(0.3).pdf(0) / stats.norm(0.3).pdf(np.log(5))
    is_fast = fit.posterior["rates"][..., 0] > fit.posterior["rates"][..., 1]
    assert float(is_fast.mean()) == pytest.approx(odds / (1 + odds), abs=0.03)
    assert az.rhat(fit)["scale"] < 1.01


@pytest.mark.slow
@pytest.mark.parametrize("use", ["inflated", "sampled"])
def test_a_randomised_model_is_sampled_as_written(use):
    fit = pmp.sample(500, model=randomised_decay_model(use, step=0.25), **QUIET)
    assert "Euler" in fit.attrs["solver"] and fit.attrs["reliable"] == 1
    assert ("z_noise" in fit.posterior) == (use == "sampled")


@pytest.mark.slow
def test_a_step_of_ones_own_cannot_pass_a_coarse_solver():
    with decay_model(pmp.Euler(0.5)):
        fit = pmp.sample(300, step=pm.Slice(), tune=100, **QUIET)
    assert fit.attrs["reliable"] == 0 and "Euler" in fit.attrs["solver"]


@pytest.mark.slow
def test_a_budget_that_ends_first_is_reported(caplog):
    fit = pmp.sample(10**6, model=rod_model(), max_seconds=0, **QUIET)
    assert fit.attrs["reliable"] == 0 and "budget" in fit.attrs["verdict"]
    assert fit.posterior.sizes["draw"] > 0
    assert all(np.isfinite(x).all() for x in fit.posterior.data_vars.values())
    assert fit.attrs["verdict"] in caplog.text


@pytest.mark.slow
def test_chains_that_the_budget_cuts_short_keep_their_draws(monkeypatch):
    begin = nutpie.sample

    def begin_with_two_seconds_left(*args, **keywords):
        deadline = time.monotonic() + 2
        left = property(lambda _: max(deadline - time.monotonic(), 0))
        monkeypatch.setattr(Progress, "seconds_left", left)
        return begin(*args, **keywords)

    monkeypatch.setattr(nutpie, "sample", begin_with_two_seconds_left)
    fit = pmp.sample(10**7, model=decay_model(pmp.RK4(0.25)), max_seconds=10**4, **QUIET)
    assert fit.attrs["reliable"] == 0 and "budget" in fit.attrs["verdict"]
    assert 0 < fit.posterior.sizes["draw"] < 10**7 and np.isfinite(fit.posterior["z"]).all()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"draws": 0}, "`draws` is 0"),
        ({"max_seconds": -1}, "`max_seconds` is -1"),
        ({"var_names": ["q"]}, "no such variable"),
        ({"initvals": {"q": 1}}, "no free variable"),
        ({"return_inferencedata": False}, "needs a DataTree"),
    ],
)
def test_misuse_is_refused_before_any_solve(keywords, message):
    with pytest.raises(ValueError, match=message):
        pmp.sample(model=decay_model(pmp.Euler(0.5)), **keywords)


def test_a_model_with_no_solver_is_refused():
    with pm.Model(), pytest.raises(ValueError, match=r"Use pm\.sample"):
        pm.Normal("y", pm.Normal("x"), observed=1.0)
        pmp.sample()
