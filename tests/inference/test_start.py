import copy
import pickle

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import skfem
from pymc.initial_point import make_initial_point_fn

import pymc_probnum as pmp
from tests.fits import FEW, TRUTH, oscillator_model
from tests.support import PYTHON, decay, value

QUIET = {"progressbar": False, "compute_convergence_checks": False, "cores": 1, "random_seed": 0}


@pytest.fixture(scope="module")
def inflated():
    model = oscillator_model(pmp.ImplicitEuler(0.05), 0.05)
    return model, pmp.find_start(model)


@pytest.mark.parametrize("sampler", ["nutpie", "pymc"])
def test_every_chain_stays_in_the_main_mode(inflated, sampler):
    model, start = inflated
    idata = pm.sample(50, tune=150, chains=8, nuts_sampler=sampler, model=model, **start, **QUIET)
    for name, truth in TRUTH.items():
        assert abs(idata.posterior[name] - truth).max() < 0.25


def test_chains_start_apart_but_within_the_posterior(inflated):
    model, start = inflated
    initvals = copy.deepcopy(pickle.loads(pickle.dumps(start)))["initvals"]
    draw = make_initial_point_fn(model=model, overrides=initvals, jitter_rvs=set(model.free_RVs))
    spread = np.ptp([[*draw(seed).values()] for seed in range(20)], axis=0)
    assert ((spread > 1e-3) & (spread < 0.1)).all()


@pytest.mark.slow
def test_the_filter_agrees_with_sampling_the_noise(inflated):
    models = inflated[0], oscillator_model(pmp.ImplicitEuler(0.05), 0.05, "sampled")
    fits = [pm.sample(3000, chains=1, model=m, **pmp.find_start(m), **QUIET) for m in models]
    # Monte Carlo error alone gives about 0.05.
    assert pmp.hellinger(*fits, var_names=list(TRUTH)) < 0.15
    for name in TRUTH:
        filtered, sampled = (fit.posterior[name].to_numpy() for fit in fits)
        assert filtered.std() == pytest.approx(sampled.std(), rel=0.15)


def test_a_wide_mode_beats_a_taller_spike():
    with pm.Model():
        x = pm.Normal("x", 0, 3)
        wide, spike = pm.logp(pm.Normal.dist(-2, 0.5), x), pm.logp(pm.Normal.dist(2, 0.02), x)
        pm.Potential("modes", pm.math.logaddexp(wide, spike - 2))
        with pytest.warns(UserWarning, match="2 modes hold mass: about 88%, 12%"):
            start = pmp.find_start(mode=PYTHON)
    assert start["initvals"]["x"] == pytest.approx(-1.946, abs=0.01)


def test_a_mode_at_a_wall_is_found_in_the_other_variables():
    """The transform of this prior allows a negative lag, where the density is zero."""
    with pm.Model():
        lag = pm.Truncated("lag", pm.Exponential.dist(50), upper=0.1)
        pm.Normal("y", pm.Flat("x") + 1e-3 * lag, observed=4)
        start = pmp.find_start(n_starts=1, mode=PYTHON)["initvals"]
    assert (start["lag"], start["x"]) == pytest.approx((0, 4), abs=1e-3)


def test_a_hierarchy_does_not_collapse():
    times, subject = np.tile(FEW, 6), np.repeat(range(6), 6)
    rates = np.exp(np.linspace(-1, 0, 6))
    with pm.Model():
        k = pm.LogNormal("k", pm.Flat("centre"), pm.HalfNormal("spread"), shape=6)
        ode = pmp.ODE.batch(decay, np.ones(6), times, subject=subject, args=(k,))
        pm.Normal("y", ode.solve(), 0.02, observed=np.exp(-rates[subject] * times))
        start = pmp.find_start(n_starts=4)["initvals"]
    np.testing.assert_allclose(start["k"], rates, rtol=0.03)
    assert start["spread"] == pytest.approx(np.log(rates).std(), rel=0.2)


def test_an_inflated_plate_whose_graph_has_several_tensors_called_mean():
    basis = skfem.Basis(skfem.MeshTri().refined(2), skfem.ElementTriP1())
    points = np.array([[0.3, 0.5, 0.8], [0.4, 0.7, 0.2]])

    def plate(x):
        return pmp.Diffusion(basis, coefficient=lambda z: pt.exp(x * z[0]), source=1, points=points)

    with pm.Model():
        data = value(plate(0.7).refined().solve())
        pmp.InflatedNormal("y", plate(pm.Normal("mean")), sigma=1e-4, observed=data)
        start = pmp.find_start(n_starts=2, mode=PYTHON)["initvals"]
    assert start["mean"] == pytest.approx(0.7, abs=0.2)


def test_misuse_is_named():
    with pm.Model(), pytest.raises(ValueError, match="discrete"):
        pm.Poisson("n", 3)
        pmp.find_start()
    with pm.Model(), pytest.raises(ValueError, match="not finite at any"):
        pm.Potential("never", pm.math.log(-abs(pm.Normal("x"))))
        pmp.find_start(n_starts=1, mode=PYTHON)
