"""Draws that describe no posterior are never passed, and healthy ones always are."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
from scipy import signal

import pymc_probnum as pmp
from pymc_probnum.diagnostics.solver_check import chain_trouble

RNG = np.random.default_rng(0)
NORMALS = RNG.normal(size=(4, 500))


def fit(x, **stats):
    return az.from_dict({"posterior": {"x": x}} | ({"sample_stats": stats} if stats else {}))


@pytest.fixture(scope="module")
def model():
    """The solver is exact, and the posterior is N(0, 1)."""
    with pm.Model() as model:
        x = pm.Flat("x")
        pm.Normal("y", pmp.Simulator(lambda n: x, resolution=1).solve(), 1, observed=0)
    return model


def changed(where, value):
    x = NORMALS.copy()
    x[where] = value
    return x


TROUBLED = {
    "never moved": (fit(0 * NORMALS), "Chain 0 is frozen"),
    "each at its start": (fit(0 * NORMALS + NORMALS[:, :1]), "Chain 0 is frozen"),
    "one of four": (fit(changed(2, 0.3)), "Chain 2 is frozen: x stays put for 500"),
    "for a while": (fit(changed(np.s_[1, 200:350], 0.1)), "Chain 1 is frozen: x stays put for 150"),
    "trembling": (fit(0.5 + 1e-8 * NORMALS), "chains are frozen"),
    "one elsewhere": (fit(changed(3, NORMALS[3] + 2)), "chains disagree"),
    "one too narrow": (fit(changed(3, NORMALS[3] / 30)), "chains disagree"),
    "one that drifts": (fit(NORMALS[:1] + np.linspace(-2, 2, 500)), "chains disagree"),
    "diverging": (fit(NORMALS, diverging=RNG.random((4, 500)) < 0.656), "6.% .* diverged"),
    "slow": (fit(NORMALS / 3 + np.sin(np.arange(500) / 40)), "mix too slowly"),
}


@pytest.mark.parametrize("name", TROUBLED)
def test_troubled_chains_are_not_reliable_though_the_solver_is_exact(model, name):
    idata, cause = TROUBLED[name]
    report = pmp.check_solver(idata, model, draws=50)
    assert (report.reliable, report.cause) == (False, "chains")
    assert pytest.RaisesExc(match=cause).matches(Exception(report.verdict)), report.verdict
    assert str(report).startswith("Not reliable.") and "<table" in report._repr_html_()
    with pytest.raises(ValueError, match="cannot correct"):
        report.corrected()


@pytest.mark.parametrize("shape", [(1, 300), (2, 100), (4, 1000), (4, 25)])
def test_healthy_chains_raise_no_alarm(model, shape):
    for seed in range(20):
        noise = np.random.default_rng(seed).normal(size=shape)
        x = signal.lfilter([1], [1, -0.3], noise)
        assert chain_trouble(model, fit(x, diverging=np.abs(noise) > 3.3)) is None


def test_divergences_count_only_in_the_draws_that_were_kept(model):
    idata = fit(NORMALS, diverging=np.zeros((4, 500), bool) | (np.arange(4) == 1)[:, None])
    assert chain_trouble(model, idata).kind == "diverging"
    idata["posterior"] = idata.posterior.sel(chain=[0, 2, 3], draw=slice(None, None, 2))
    assert chain_trouble(model, idata) is None
