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
from pymc_probnum.sampling.modes import Modes
from pymc_probnum.sampling.progress import Progress
from pymc_probnum.sampling.space import PointLayout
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


def with_spike(x, remaining, math=pt):
    """Beside the mode that fits a datum, one to which about 2% of starts lead."""
    return math.logaddexp(
        -(((remaining - np.exp(-1)) / 0.01) ** 2) / 2, 3 - ((x - 1.5) / 0.004) ** 2 / 2
    )


@pytest.mark.slow
def test_a_narrow_mode_beside_a_single_broad_one_is_sampled():
    with pm.Model():
        x = pm.Normal("x", shape=5)
        remaining = pmp.ODE(decay, np.ones(5), [1.0], args=(pt.exp(x / 4),)).solve()[0]
        pm.Normal("y", remaining[:4], [0.01, 0.02, 0.04, 0.08], observed=np.exp(-np.ones(4)))
        pm.Potential("last", with_spike(x[4], remaining[4]))
        fit = pmp.sample(**QUIET)
    assert fit.attrs["reliable"] == 1 and "under 2% of starts" in fit.attrs["verdict"]
    x = np.linspace(-3, 3, 12_001)
    masses = stats.norm.pdf(x) * np.exp(with_spike(x, np.exp(-np.exp(x / 4)), np))
    share = masses[x > 1].sum() / masses.sum()
    assert (fit.posterior["x"][..., 4] > 1).mean() == pytest.approx(share, abs=0.03)


def test_one_stay_in_a_mode_does_not_weigh_it():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("x") ** 2, 0.3, observed=4.0)
    rng = np.random.default_rng(0)
    modes = Modes(model, PointLayout(model), Progress(None, is_shown=False), rng)
    first, second = (mode.draws(1000, rng) for mode in modes.major)

    def is_visited(is_second):
        return modes.is_visited(modes.major[1], np.where(is_second[:, None], second, first))

    assert not is_visited(np.arange(1000) >= 970)
    assert is_visited(np.arange(1000) % 200 < 100) and is_visited(np.arange(1000) % 10 == 0)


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
