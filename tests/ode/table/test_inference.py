"""Tables in models: under solver noise, with the samplers and the tools."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats

import pymc_probnum as pmp
from tests.crossed import models, test_crossed
from tests.fits import fit_of
from tests.support import PYTHON, assert_gradient_matches_differences, decay, value

from .oracles import observed, superposed, table_of

pytestmark = pytest.mark.slow

TABLE = table_of(
    {"time": 0, "amt": 1, "ii": 2, "ss": 1, "rate": 0.4, "addl": 9},
    {"time": 3},
    {"time": 3, "amt": 1, "ii": 4, "ss": 2},
    {"time": 5},
    {"time": 6, "amt": 2, "ii": 3, "addl": 5, "evid": 4},
    *observed(7, 8.5, 9),
)


def forward(k, table=TABLE, method=pmp.Euler(step=0.25)):  # noqa: B008
    return pmp.ODE.from_table(decay, table, 0, shared=k, bioavailability={1: 2 * k}, method=method)


def exact(k, table=TABLE):
    return superposed(table.assign(cmt=2), 9.0, k, bioavailability={2: 2 * k})[:, 1]


@pytest.mark.parametrize(
    ("use", "sampler", "tools"),
    [
        ("InflatedNormal", "nutpie", ["check_solver", "sample_solution", "do", "pickle"]),
        ("RandomSolution", "nutpie", ["predictive"]),
        ("solve", "numpyro", []),
    ],
)
def test_it_works_as_other_forward_models_do(use, sampler, tools, monkeypatch):
    monkeypatch.setitem(models.KINDS, "table", models.Kind(forward, exact, sigma=0.06))
    for action in (sampler, *tools):
        test_crossed.check("table", use, action, lambda: test_crossed.fitted("table", use, sampler))


def test_pmp_sample_gives_the_exact_posterior_and_it_predicts_a_new_regimen():
    data, regimen = exact(0.5), table_of({"time": 0, "amt": 3, "ii": 1, "ss": 1}, {"time": 0.5})
    truth = models.Moments.by_quadrature(lambda k: stats.norm.logpdf(data, exact(k), 0.06).sum())
    with pm.Model():
        k = pm.LogNormal("k", np.log(0.5), 0.2)
        pm.Normal("y", forward(k).solve(), 0.06, observed=data)
        fit = pmp.sample(300, chains=2, cores=1, random_seed=0, progressbar=False)
        pm.Deterministic("new", forward(k, regimen).solve())
        new = pm.sample_posterior_predictive(fit, var_names=["new"], progressbar=False)
    assert fit.attrs["reliable"]
    assert float(fit.posterior["k"].mean()) == pytest.approx(truth.mean, abs=0.25 * truth.sd)
    first = exact(float(fit.posterior["k"][0, 0]), regimen)
    np.testing.assert_allclose(new.posterior_predictive["new"][0, 0], first, rtol=1e-4)


@pytest.mark.parametrize("method", [pmp.Heun(step=0.4), pmp.Tsit5(rtol=1e-3)], ids=repr)
def test_the_filter_reads_rows_in_order_and_has_their_gradient(method):
    data = np.where(TABLE.evid == 0, exact(0.5), np.nan)

    def density(k):
        return pm.logp(pmp.InflatedNormal.dist(forward(k, method=method), sigma=0.05), data)

    terms = value(density(0.5))[TABLE.evid == 0]
    np.testing.assert_allclose(terms, stats.norm.logpdf(0, 0, 0.05), atol=0.02)
    assert_gradient_matches_differences(lambda x: density(x[0]), [0.55], rtol=1e-4)


def test_a_forecast_goes_on_with_the_additional_doses():
    later = pd.concat([TABLE, table_of(*observed(12, 16.5, 30))])
    with pm.Model():
        ode = forward(pm.LogNormal("k"), method=pmp.RK4(step=0.1))
        pmp.InflatedNormal("y", ode, sigma=0.05, observed=exact(0.5))
        times = [12, 16.5, 30, 5], [0] * 4
        drawn = pmp.sample_solution(fit_of(k=[0.5] * 2), times=times, mode=PYTHON)
    expected = exact(0.5, later)[[-3, -2, -1, 3]]
    np.testing.assert_allclose(drawn.solution["y"][0, 0], expected, rtol=1e-4)
