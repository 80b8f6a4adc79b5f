"""The rates that the theorems promise."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pytensor.graph import vectorize_graph
from scipy import stats
from scipy.special import erfi

import pymc_probnum as pmp
from pymc_probnum.diagnostics.convergence import orlicz_norm
from pymc_probnum.distributions import seeded_ensemble
from tests.fits import FEW, function, slope
from tests.support import FIXED, decay, value

STEPS = [1 / 16, 1 / 32, 1 / 64, 1 / 128]


def pendulum(t, z):
    return [z[1], -pt.sin(z[0])]


def study(kind, noise, steps=STEPS):
    def at(step):
        return pmp.ODE(pendulum, [1.0, 0.0], np.arange(1, 9) / 4, method=kind(step))

    return pmp.convergence_study(at, steps, noise=noise, draws=100, random_seed=0)


def rates(kind, noise, steps=STEPS):
    return study(kind, noise, steps).rates


@pytest.mark.parametrize("kind", FIXED)
@pytest.mark.parametrize("correlation_time", [0, 0.5])
def test_both_conventions_keep_the_order(kind, correlation_time):
    found = rates(kind, pmp.AdditiveNoise(1, correlation_time=correlation_time))
    np.testing.assert_allclose(found, kind.order, atol=0.15)


@pytest.mark.parametrize("kind", FIXED)
def test_the_default_keeps_the_order(kind):
    np.testing.assert_allclose(rates(kind, pmp.LocalErrorNoise()), kind.order, atol=0.15)


@pytest.mark.parametrize("kind", [pmp.ImplicitEuler, pmp.RK4])
def test_the_default_has_a_tenth_of_the_zero_mean_noises_error(kind):
    centred, zero_mean = (study(kind, pmp.LocalErrorNoise(centred=x)) for x in (True, False))
    np.testing.assert_allclose(zero_mean.rates, kind.order, atol=0.15)
    assert (centred.table < zero_mean.table / 10).all(axis=None)


@pytest.mark.parametrize(
    ("noise", "order"),
    [
        (pmp.AdditiveNoise(1, exponent=2.5), 2),
        (pmp.AdditiveNoise(1, exponent=3, correlation_time=0.5), 2),
        (pmp.AdditiveNoise(1, exponent=3), 2.5),
        (pmp.RandomSteps(exponent=2.5), 2),
        (pmp.RandomSteps(), 4),
    ],
)
def test_larger_noise_sets_the_order(noise, order):
    np.testing.assert_allclose(rates(pmp.RK4, noise), order, atol=0.15)


@pytest.mark.parametrize("noise", [pmp.LocalErrorNoise(), pmp.AdditiveNoise(1), pmp.RandomSteps()])
def test_an_uneven_grid_keeps_the_order(noise):
    def on_grid(step):
        return pmp.Heun(grid=2 * np.linspace(0, 1, round(2 / step) + 1) ** 1.5)

    np.testing.assert_allclose(rates(on_grid, noise, [1 / 32, 1 / 512]), 2, atol=0.15)


def test_ones_own_noise_may_be_dependent_and_not_gaussian():
    class Telegraph(pmp.Noise):
        correlation_time = 1.0

        def increment(self, step, zeta):
            return step.h * step.cell * pt.tanh(10 * zeta[0]) * step.state

    np.testing.assert_allclose(rates(pmp.RK4, Telegraph()), 1, atol=0.15)


def test_the_orlicz_norm_of_a_uniform_variable():
    r = orlicz_norm((np.arange(10_000) + 0.5) / 10_000)
    assert erfi(1 / r) * r * np.sqrt(np.pi) / 2 == pytest.approx(2, rel=1e-6)


RATES = np.linspace(0.4, 0.6, 41)
DATA = np.random.default_rng(0).normal(2 * np.exp(-0.5 * FEW), 0.05)


def posterior(solutions):
    return pmp.GridDensity(-((solutions - DATA) ** 2).sum(-1) / (2 * 0.05**2))


EXACT = posterior(2 * np.exp(-RATES[:, None] * FEW))


@pytest.mark.parametrize("kind", [pmp.ImplicitEuler, pmp.Heun])
@pytest.mark.parametrize("correlation_time", [0, 1.0])
def test_the_sample_posterior_converges_at_the_strong_order(kind, correlation_time):
    k, noise, distances = pt.scalar(), pmp.AdditiveNoise(0.3, correlation_time=correlation_time), []
    for step in (steps := [1 / 32, 1 / 256]):
        ode = pmp.ODE(decay, 2.0, FEW, args=(k,), method=kind(step))
        paths = function([k], seeded_ensemble(ode, noise, 60, 0))
        members = np.stack([paths(rate) for rate in RATES], axis=1)
        distances.append(np.mean([pmp.hellinger(posterior(x), EXACT) ** 2 for x in members]) ** 0.5)
    assert slope(steps, distances) == pytest.approx(kind.order, abs=0.15)


def test_the_inflated_posterior_becomes_the_exact_one():
    k, distances = pt.scalar(), []
    for step in (steps := [1 / 16, 1 / 128, 1 / 1024]):
        ode = pmp.ODE(decay, 2.0, FEW, args=(k,), method=pmp.ImplicitEuler(step))
        logp = pm.logp(pmp.InflatedNormal.dist(ode, sigma=0.05), DATA).sum()
        grid = pmp.GridDensity(value(vectorize_graph(logp, {k: pt.constant(RATES)})))
        distances.append(pmp.hellinger(grid, EXACT))
    assert distances[-1] < 0.005
    assert slope(steps, distances) > 0.85


def test_a_single_output_has_a_rate():
    simulator = pmp.Simulator(lambda h: pt.constant(1 + h**2, dtype="float64"), step=0.1, order=2)
    noise = pmp.LocalErrorNoise(centred=False)
    found = pmp.convergence_study(simulator, [1e-1, 1e-4], noise=noise, random_seed=0).rates
    np.testing.assert_allclose(found, 2, atol=0.15)


def test_a_seed_fixes_the_noise():
    ode = pmp.ODE(decay, 2.0, FEW, args=(0.5,), method=pmp.Euler(0.5))
    with pm.Model() as model:
        a, b, c = (value(pmp.RandomSolution(x, ode, seed=int(x == "c"))) for x in "abc")
    assert not model.free_RVs
    assert np.array_equal(a, b) and not np.allclose(a, c)


def test_a_scale_is_calibrated_to_the_indicator():
    # Under y' = 0 the ensemble's sd is scale * h * sqrt(t).
    ode = pmp.ODE(lambda t, y: 0 * y, 1.0, [0, *FEW], method=pmp.Euler(0.25))
    indicator = 0.03 * 0.25 * np.sqrt([0, *FEW])
    noise = pmp.calibrate_noise(ode, pmp.AdditiveNoise(1), indicator=indicator, draws=400)
    assert noise.scale == pytest.approx(0.03, rel=0.1)


@pytest.mark.parametrize("method", [pmp.Euler(0.25), pmp.ImplicitEuler(0.25), pmp.Heun(0.25)])
def test_the_zero_mean_noise_as_it_stands_is_within_twice_the_true_error(method):
    ode = pmp.ODE(decay, 2.0, FEW, args=(0.5,), method=method)
    error = 2 * np.exp(-0.5 * FEW) - value(ode.solve())
    noise = pmp.LocalErrorNoise(centred=False)
    assert 1 / 2 < pmp.calibrate_noise(ode, noise, indicator=error).scale < 2


def test_centred_noise_is_calibrated_to_what_the_correction_misses():
    ode = pmp.ODE(decay, 2.0, FEW, args=(0.5,), method=pmp.Euler(0.25))
    paths = value(seeded_ensemble(ode, pmp.calibrate_noise(ode, pmp.LocalErrorNoise()), 400, 1))
    ratios = paths.std(axis=0) / abs(paths.mean(axis=0) - 2 * np.exp(-0.5 * FEW))
    assert stats.gmean(ratios) == pytest.approx(1, abs=0.15)


def test_a_constant_factor_is_calibrated_to_unit_variance():
    ode = pmp.ODE(decay, 2.0, FEW, args=(0.5,), method=pmp.Euler(0.25))
    zeta = np.random.default_rng(0).normal(size=10_000)
    noise = pmp.calibrate_noise(ode, pmp.LocalErrorNoise(correlation_time=1e4, centred=False))
    assert noise.scale * np.std(zeta / np.hypot(1, zeta / 3)) == pytest.approx(1, abs=0.15)


def test_misuse_is_named():
    with pytest.raises(TypeError, match="no step to vary"):
        pmp.convergence_study(pmp.ODE(decay, 2.0, FEW, args=(0.5,)), STEPS)
    ode = pmp.ODE(decay, 2.0, FEW, args=(0.5,), method=pmp.Euler(0.25))
    with pytest.raises(ValueError, match="two different `steps`"):
        pmp.convergence_study(ode, [0.1, 0.1])
    unknown = pmp.ODE(decay, 2.0, FEW, args=(pt.scalar("k"),), method=pmp.Euler(0.25))
    with pytest.raises(ValueError, match="give it in `point`"):
        pmp.convergence_study(unknown, STEPS)
    with pytest.raises(ValueError, match="`indicator`"):
        pmp.calibrate_noise(ode, pmp.AdditiveNoise(1), indicator=[1, 2])
