"""`k exp(-k)` takes each value twice, but one RK4 step gives a function of `k` that only rises."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import stats

import pymc_probnum as pmp
from pymc_probnum.inference.search import Search
from pymc_probnum.inference.start import search_modes
from tests.support import decay

from .support import QUIET, decay_model

DATUM, SIGMA = 0.05, 0.002


def stepped(n, k):
    h = k / n
    return (k * (1 - h + h**2 / 2 - h**3 / 6 + h**4 / 24) ** n)[None]


def with_no_gradient(n, k):
    return pytensor.wrap_py([pt.dscalar], [pt.dvector])(lambda k: stepped(n, k))(k)


SOLVERS = {
    "ODE": lambda k: pmp.ODE(decay, k, [1.0], args=(k,), method=pmp.RK4(1)),
    "simulator": lambda k: pmp.Simulator(lambda n: stepped(n, k), resolution=1),
    "black box": lambda k: pmp.Simulator(stepped, args=(k,), resolution=1),
}


def model_with(solver):
    with pm.Model() as model:
        pm.Normal("y", solver(pm.LogNormal("k", 0, 1.5)).solve(), SIGMA, observed=[DATUM])
    return model


def share_of_the_fast_mode():
    logs = np.linspace(-4, 2, 60_001)
    masses = stats.norm.pdf(logs, 0, 1.5) * stats.norm.pdf(
        DATUM, np.exp(logs - np.exp(logs)), SIGMA
    )
    return masses[logs > 0].sum() / masses.sum()


@pytest.mark.slow
@pytest.mark.parametrize("kind", SOLVERS)
def test_a_mode_of_which_the_coarse_solver_has_no_trace_is_sampled(kind):
    model = model_with(SOLVERS[kind])
    assert len(search_modes(model).survey.optima) == 1
    fit = pmp.sample(model=model, **QUIET)
    assert fit.attrs["reliable"] == 1
    assert (fit.posterior["k"] > 1).mean() == pytest.approx(share_of_the_fast_mode(), abs=0.03)


def test_a_solver_in_pytensor_with_no_gradient_is_searched_too():
    model = model_with(lambda k: pmp.Simulator(lambda n: with_no_gradient(n, k), resolution=64))
    start = search_modes(model)
    assert start.confirmed and start["initvals"]["k"] > 1
    assert start.modes[0].mass == pytest.approx(share_of_the_fast_mode(), abs=0.02)


@pytest.mark.slow
def test_a_fit_is_not_reliable_unless_the_search_was_confirmed(monkeypatch):
    monkeypatch.setattr(Search, "is_confirmed", False)
    fit = pmp.sample(200, model=decay_model(pmp.RK4(0.25)), **QUIET)
    assert fit.attrs["reliable"] == 0 and "search for modes" in fit.attrs["verdict"]
