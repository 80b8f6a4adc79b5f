"""`check_solver` reads a model and a fit however they are written, or says why it cannot."""

import pickle

import arviz as az
import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from pytensor.sparse import as_sparse, structured_dot
from scipy import sparse, stats

import pymc_probnum as pmp
from tests.support import decay

from .support import EXACT, TIMES, as_fit, conjugate, decay_model, euler, normal_fit


def test_discrete_variables_gaps_and_potentials_are_carried_along():
    mean, sd = conjugate(euler(0.1)[:3], 2 * EXACT[:3], 0.02**2)
    rng = np.random.default_rng(0)
    with pm.Model() as model:
        ode = pmp.ODE(decay, pm.Normal("x", 0, 10), TIMES, args=(0.5,), method=pmp.Euler(0.1))
        solution = ode.solve() + 0 * pm.Bernoulli("coin", 0.5)
        pm.Potential("first", pm.logp(pm.Normal.dist(solution[0], 0.02), 2 * EXACT[0]))
        with pytest.warns(pm.exceptions.ImputationWarning):
            pm.Normal("y", solution[1:], 0.02, observed=np.r_[2 * EXACT[1:3], np.nan])
    x = rng.normal(mean, sd, 2000)
    gap = rng.normal(x[:, None] * euler(0.1)[3], 0.02)
    report = pmp.check_solver(as_fit(x=x, coin=rng.integers(2, size=2000), y_unobserved=gap), model)
    expected = (conjugate(EXACT[:3], 2 * EXACT[:3], 0.02**2)[0] - mean) / sd
    assert report.table.loc["x", "shift"] == pytest.approx(expected, rel=0.1)
    assert abs(report.table.loc["coin", "shift"]) < 0.1


@pytest.mark.parametrize(
    "copied",
    [
        lambda model: model.copy(),
        lambda model: pm.do(model, {"unused": 1.0}),
        lambda model: pm.observe(model, {"y": 2 * EXACT}),
    ],
)
@pytest.mark.parametrize("noise", [None, pmp.AdditiveNoise(0.01)])
def test_a_copy_of_the_model_gives_the_same_report(copied, noise):
    model = decay_model(0.1, 0.02, noise=noise)
    with model:
        pm.Normal("unused")
    fit = normal_fit(*conjugate(euler(0.1), 2 * EXACT, 0.02**2))
    first, second = (pmp.check_solver(fit, m, draws=100).table for m in (model, copied(model)))
    np.testing.assert_allclose(first, second)


@pytest.mark.slow
def test_a_sampled_fit_survives_netcdf_and_its_report_survives_pickling(tmp_path):
    data = np.r_[2 * EXACT[:3], np.nan]
    with pm.Model(coords={"time": TIMES, "site": ["north"]}):
        x = pm.LogNormal("x", dims="site")
        ode = pmp.ODE(decay, x[0], pm.Data("times", TIMES), args=(0.5,), method=pmp.Euler(0.1))
        pmp.InflatedNormal("y", ode, sigma=0.01, observed=data, dims="time")
        idata = pm.sample(300, chains=2, random_seed=0, quiet=True)
        idata.to_netcdf(tmp_path / "fit.nc")
        loaded = az.from_netcdf(tmp_path / "fit.nc").load()
        report = pmp.check_solver(loaded)
        assert str(report) == str(pmp.check_solver(idata))
    assert set(loaded.groups) == set(idata.groups)
    for group in ("posterior", "observed_data", "constant_data"):
        xr.testing.assert_equal(loaded[group].dataset, idata[group].dataset)
    assert set(loaded.sample_stats) == set(idata.sample_stats)
    assert report.reliable
    restored = pickle.loads(pickle.dumps(report))
    assert "<th>x[north]</th>" in restored._repr_html_()
    restored.corrected().to_netcdf(tmp_path / "corrected.nc")
    assert restored.corrected().posterior["x"].sizes == {"chain": 1, "draw": 400, "site": 1}


def test_a_model_written_with_pymc_dims_gives_the_same_table():
    with pm.Model(coords={"time": TIMES}) as model:
        ode = pmp.ODE(decay, pmd.Normal("x", 0, 10), TIMES, args=(0.5,), method=pmp.Euler(0.1))
        mean, data = (pmd.as_xtensor(x, dims=("time",)) for x in (ode.solve(), 2 * EXACT))
        pmd.Normal("y", mean, 0.02, observed=data)
    fit = normal_fit(*conjugate(euler(0.1), 2 * EXACT, 0.02**2))
    first, second = (pmp.check_solver(fit, m).table for m in (model, decay_model(0.1, 0.02)))
    np.testing.assert_allclose(first, second)


def two_legs(y0):
    def leg(y):
        return pmp.ODE(decay, y, [1], args=(1,)).solve()[0]

    return pytensor.scan(leg, outputs_info=[y0], n_steps=2, return_updates=False)


@pytest.mark.parametrize(
    "hidden", [two_legs, lambda y0: pmp.ODE(decay, y0, [1, 2], args=(1,)).solution()]
)
def test_a_solve_that_cannot_be_refined_is_not_passed_over(hidden):
    with decay_model(0.1, 0.1) as model:
        pm.Normal("more", hidden(model["x"]), observed=np.ones(2))
        with pytest.raises(ValueError, match="cannot be refined"):
            pmp.check_solver(normal_fit(2, 0.1))


@pytest.mark.parametrize("kind", ["simulator", "ode"])
def test_a_coarse_model_is_found_under_vectorisation_beside_an_accurate_one(kind):
    def solve(x):
        if kind == "ode":
            return pmp.ODE(decay, x, TIMES, args=(0.5,), method=pmp.Euler(0.1)).solve()
        return pmp.Simulator(lambda step: x * euler(step), step=0.1, order=1).solve()

    with pm.Model():
        x = pm.Normal("x", 0, 10, shape=2)
        pm.Normal("y", pt.vectorize(solve, "()->(n)")(x), 0.001, observed=[2 * EXACT, EXACT])
        pm.Normal("more", pmp.ODE(decay, x[0], TIMES, args=(0.5,)).solve(), 100, observed=EXACT)
        mean, sd = conjugate(euler(0.1), np.array([2 * EXACT, EXACT]), 0.001**2)
        report = pmp.check_solver(normal_fit(mean, sd))
    assert not report.reliable
    np.testing.assert_allclose(report.table["shift"], ([2, 1] - mean) / sd, rtol=0.05)


def test_a_simulator_that_cannot_be_vectorised_is_run_draw_by_draw():
    with pm.Model():
        matrix = as_sparse(sparse.csr_matrix(np.eye(4))) * pm.Normal("x", 0, 10)

        def simulate(step):
            return structured_dot(matrix, pt.as_tensor(euler(step)[:, None]))[:, 0]

        simulator = pmp.Simulator(simulate, step=0.1, order=1)
        pm.Normal("y", simulator.solve(), 0.02, observed=2 * EXACT)
        report = pmp.check_solver(normal_fit(*conjugate(euler(0.1), 2 * EXACT, 0.02**2)), draws=100)
    assert report.table.loc["x", "refined_mean"] == pytest.approx(2, abs=0.005)


def test_a_failure_is_explained_for_the_member_that_fails():
    draws = stats.truncnorm(-0.5, np.inf, 0.05, 0.1).rvs(2000, random_state=0)
    with pm.Model():
        k = pm.Normal("k", 0.05, 0.1)
        solve = pt.vectorize(
            lambda k: pmp.ODE(lambda t, y: -pt.sqrt(k) * y, 1, TIMES).solve(), "()->(n)"
        )
        pm.Normal("y", solve(k + np.array([1, 0])), 100, observed=[EXACT, EXACT])
        assert "Failed at t = 0" in pmp.check_solver(as_fit(k=draws), draws=100).verdict


def test_a_fit_whose_labels_were_sorted_is_read_by_them():
    with pm.Model(coords={"site": ["s", "n"]}):
        ode = pmp.ODE(decay, pm.Normal("x", 0, 10, dims="site"), TIMES, args=(0.5,))
        pm.Normal("y", ode.solve(), 0.02, observed=np.outer(EXACT, [2, 1]))
        draws = np.random.default_rng(0).normal([2, 1], 0.02, (1, 100, 2))
        fit = xr.Dataset({"x": (("chain", "draw", "site"), draws)}, {"site": ["s", "n"]})
        shuffled = fit.sortby("site").transpose("site", ...)
        assert str(pmp.check_solver(shuffled)) == str(pmp.check_solver(fit))


def test_misuse_is_named():
    model, fit = decay_model(0.1, 0.1), normal_fit(2, 0.1)
    with pm.Model() as plain:
        pm.Normal("y", pm.Normal("x"), observed=1)
    for arguments, keywords, message in [
        ((fit, plain), {}, "no solver to check"),
        ((as_fit(z=np.arange(100.0)), model), {}, "no draws of x"),
        ((normal_fit(2, 0.1, n=10), model), {}, "has 10 draws"),
        ((normal_fit(np.nan, 1), model), {}, "NaN or infinite"),
        ((fit, model), {"max_seconds": 0}, "`max_seconds` is 0"),
        ((normal_fit(np.ones(3), 0.1), model), {}, r"shape \(3,\)"),
        ((normal_fit(2, 0.1), decay_model(0.1, pt.as_tensor(-1.0))), {}, "not sampled from"),
        ((fit, model), {"draws": 5}, "`draws` is 5"),
    ]:
        with pytest.raises(ValueError, match=message):
            pmp.check_solver(*arguments, **keywords)
    with pytest.raises(TypeError, match=r"pm\.sample returned"):
        pmp.check_solver(model, model)
    with pytest.raises(TypeError, match=r"check_solver\(idata, model\)"):
        pmp.check_solver(model, fit)
