from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr

import pymc_probnum as pmp
from tests.fits import FEW, TRUTH, decay_model, oscillator_model
from tests.model_graph.zoo import MODELS
from tests.support import PYTHON, TIGHT, decay

QUIET = {"progressbar": False, "random_seed": 0}


@pytest.fixture(scope="module")
def conjugate():
    """The posterior of y0 is Gaussian, with a known sd."""
    with pm.Model() as model:
        ode = pmp.ODE(decay, pm.Normal("y0", shape=2), FEW, args=(0.5,))
        pm.Normal("y", ode.solve(), 0.3, observed=np.zeros((6, 2)))
    return model, (1 + np.exp(-FEW).sum() / 0.3**2) ** -0.5


def test_an_exact_posterior_covers_as_promised(conjugate):
    model, sd = conjugate
    study = pmp.coverage_study(model, n_datasets=600, prob=0.8, **QUIET)
    assert study.joint_coverage == pytest.approx(0.8, abs=0.05)
    table = study.table
    assert list(table.index) == ["y0[0]", "y0[1]"]
    np.testing.assert_allclose(table.coverage, 0.8, atol=0.05)
    np.testing.assert_allclose(table[["sd", "width"]], [[sd, 2 * 1.2816 * sd]] * 2, rtol=0.01)
    np.testing.assert_allclose(table.error, sd, rtol=0.1)
    assert "80% joint region" in repr(study)


def test_nuts_agrees_with_laplace_on_a_gaussian(conjugate):
    model, sd = conjugate
    laplace, nuts = (pmp.coverage_study(model, n_datasets=3, draws=n, **QUIET) for n in (None, 800))
    np.testing.assert_allclose(nuts.fits["mean"], laplace.fits["mean"], atol=0.2 * sd)
    np.testing.assert_allclose(nuts.fits["sd"], sd, rtol=0.15)
    np.testing.assert_allclose(nuts.fits["level"], laplace.fits["level"], atol=0.12)


@pytest.mark.parametrize("kind", ["threads", "processes", "dask"])
def test_an_executor_changes_nothing(conjugate, kind):
    def run(executor):
        return pmp.coverage_study(conjugate[0], n_datasets=25, executor=executor, **QUIET).fits

    if kind == "dask":
        distributed = pytest.importorskip("distributed")
        loopback = dict.fromkeys(["dashboard_address", "worker_dashboard_address"], "127.0.0.1:0")
        loopback |= {"host": "127.0.0.1", "protocol": "tcp://"}
        with distributed.Client(processes=False, n_workers=1, **loopback) as client:
            fits = run(client.get_executor())
    else:
        spawned = {"max_workers": 1, "mp_context": get_context("spawn")}
        with ThreadPoolExecutor(2) if kind == "threads" else ProcessPoolExecutor(**spawned) as pool:
            fits = run(pool)
    xr.testing.assert_allclose(fits, run(None))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "sigma"), [(pmp.ImplicitEuler(0.05), 0.005), (pmp.RK4(1 / 3), 0.005)]
)
def test_inflation_restores_coverage_even_at_the_stability_limit(method, sigma):
    plain, inflated = (
        pmp.coverage_study(oscillator_model(method, sigma, use), TRUTH, n_datasets=n, **QUIET)
        for use, n in (("plain", 20), ("inflated", 200))
    )
    assert plain.joint_coverage < 0.2
    assert inflated.joint_coverage > 0.9
    assert (inflated.table.sd < 3 * inflated.table.error).all()
    assert (plain.table.error / inflated.table.error).median() > 3


def test_sampled_noise_is_not_judged_and_gaps_are_kept():
    options = {"n_datasets": 3, "mode": PYTHON, **QUIET}
    sampled = pmp.coverage_study(decay_model("sampled"), {"k": 0.5}, **options)
    assert list(sampled.table.index) == ["k"]
    assert sampled.failures == 0
    assert sampled.table.error.k < 3 * sampled.table.sd.k
    empty = pmp.coverage_study(decay_model("inflated", data=np.r_[[np.nan] * 6]), **options)
    prior_sd = np.exp(-0.5 + 0.045) * np.sqrt(np.expm1(0.09))
    np.testing.assert_allclose(empty.table.sd, prior_sd, rtol=0.02)


def test_a_labelled_truth_is_aligned_and_the_others_are_drawn_anew():
    model, truth = MODELS["labelled"](TIGHT), {"k": pd.Series({"s": 0.3, "n": 0.5})}
    fits = pmp.coverage_study(model, truth, n_datasets=3, mode=PYTHON, **QUIET).fits
    np.testing.assert_allclose(fits["truth"].sel(parameter=["k[n]", "k[s]"]), [[0.5, 0.3]] * 3)
    assert len(set(fits["truth"].sel(parameter="sigma").values)) == 3


@pytest.mark.slow
def test_an_ordered_prior_is_drawn_in_order():
    study = pmp.coverage_study(MODELS["in_order"](TIGHT), n_datasets=200, mode=PYTHON, **QUIET)
    # The mean of the larger of two standard normal variables is 1 / sqrt(pi).
    expected = 0.5 + np.array([-0.1, 0.1]) / np.sqrt(np.pi)
    np.testing.assert_allclose(study.fits["truth"].mean("dataset"), expected, atol=0.015)


@pytest.mark.parametrize(
    ("name", "truth"),
    [
        ("simplex", {"shares": [1, 1, 1]}),
        ("zero_sum", {"effects": 1}),
        ("in_order", {"ks": [2, 1]}),
    ],
)
def test_a_truth_that_breaks_a_constraint_is_refused(name, truth):
    with pytest.raises(ValueError, match="support"):
        pmp.coverage_study(MODELS[name](TIGHT), truth)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"truth": {"rate": 1}}, "free variables are"),
        ({"truth": {"k": -1}}, "support"),
        ({"truth": {"k": [1, 2]}}, "shape"),
        ({"prob": 95}, "`prob`"),
        ({"var_names": ["y"]}, "`var_names`"),
    ],
)
def test_misuse_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        pmp.coverage_study(decay_model("plain"), **options)
