"""The default noise's error estimates, and its steps near the stability limit."""

import re

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pytensor.graph import vectorize_graph

import pymc_probnum as pmp
from tests.fits import EXACT, TIMES, TRUTH, function, slope
from tests.support import (
    FIXED,
    assert_gradient_matches_differences,
    decay,
    fitzhugh_nagumo,
    reference,
    sir,
    value,
)

DEFAULT, ZERO_MEAN = pmp.LocalErrorNoise(), pmp.LocalErrorNoise(centred=False)


def without_randomness(ode, noise):
    return ode.perturbed(noise, pt.zeros(ode.noise_shape(noise)))


def oscillator(method, args=(0.2, 0.2, 3.0), times=TIMES):
    return pmp.ODE(fitzhugh_nagumo, [-1, 1], times, args=args, method=method)


@pytest.mark.parametrize(("kind", "order"), list(zip(FIXED, [3, 4, 5, 4, 4], strict=True)))
def test_adding_the_estimate_raises_the_order(kind, order):
    def forced(t, z):
        return [z[1] + 0.5 * t**2, -z[0] - 0.2 * z[0] ** 3]

    steps, exact = [1 / 32, 1 / 64], reference(forced, [1, 0], [2.0])
    odes = [pmp.ODE(forced, [1, 0], [2.0], method=kind(step)) for step in steps]
    errors = [np.linalg.norm(value(without_randomness(ode, DEFAULT)) - exact) for ode in odes]
    assert slope(steps, errors) == pytest.approx(order, abs=0.2)


@pytest.mark.parametrize("n_states", [1, 20])
def test_a_step_is_halved_until_it_is_safe(n_states):
    k = pt.scalar()
    ode = pmp.ODE(decay, np.ones(n_states), [1.0], args=(k,), method=pmp.Euler(1.0))
    path = function([k], without_randomness(ode, ZERO_MEAN))
    for parts in (1, 2, 4, 8, 16):
        np.testing.assert_allclose(path(0.45 * parts), 0.55**parts)


def test_scale_zero_splits_nothing():
    ode, scale = oscillator(pmp.RK4(1 / 3)), pt.scalar()
    noise = pmp.LocalErrorNoise(scale, centred=False)
    expected = value(pm.logp(pm.Normal.dist(ode.solve(), 0.1), EXACT))
    inflated = pmp.InflatedNormal.dist(ode, sigma=0.1, noise=noise)
    np.testing.assert_allclose(function([scale], pm.logp(inflated, EXACT))(0), expected, rtol=1e-9)


@pytest.mark.parametrize("method", [pmp.RK4(1 / 3), pmp.ImplicitMidpoint(0.4)])
def test_split_steps_have_exact_gradients(method):
    def logp(x):
        ode = oscillator(method, (x[0], x[1], x[2]), TIMES[:5])
        noise = pmp.LocalErrorNoise(x[3])
        return pm.logp(pmp.InflatedNormal.dist(ode, sigma=0.05, noise=noise), EXACT[:5])

    assert_gradient_matches_differences(logp, [0.2, 0.2, 3, 0.4], rtol=1e-5)


def test_the_states_units_do_not_matter():
    units = np.array([1e-4, 1e3])

    def rescaled(t, z, *args):
        return pt.stack(fitzhugh_nagumo(t, z / units, *args)) * units

    odes = [
        oscillator(pmp.Heun(0.25)),
        pmp.ODE(rescaled, [-1, 1] * units, TIMES, args=(*TRUTH.values(),), method=pmp.Heun(0.25)),
    ]
    plain, scaled = (value(without_randomness(ode, DEFAULT)) for ode in odes)
    np.testing.assert_allclose(scaled / units, plain, rtol=1e-8)


def test_split_members_of_an_ensemble_keep_invariants_and_ignore_their_neighbours():
    ode = pmp.ODE(sir, [0.9, 0.1, 0], [2.5, 8], args=(3.0, 0.3), method=pmp.Euler(0.5))
    normals = pt.tensor(shape=(19, *ode.noise_shape(pmp.LocalErrorNoise())))
    member = normals[0].type()
    one = ode.perturbed(pmp.LocalErrorNoise(), member)
    draws = np.random.default_rng(0).normal(size=normals.type.shape)
    together = vectorize_graph(one, {member: normals}).eval({normals: draws})
    np.testing.assert_allclose(together, [*map(function([member], one), draws)], atol=1e-12)
    np.testing.assert_allclose(together.sum(-1), 1, rtol=1e-13)


def test_a_step_that_splitting_cannot_save_fails_and_names_one_that_works():
    def fitted(step):
        ode = pmp.ODE(lambda t, y: [30 * y[1], -30 * y[0]], [1, 0], [1, 2], method=pmp.Heun(step))
        data = reference(lambda t, y: [30 * y[1], -30 * y[0]], [1, 0], [1, 2])
        return ode, value(pm.logp(pmp.InflatedNormal.dist(ode, sigma=0.1), data)).sum()

    ode, logp = fitted(1.0)
    assert logp == -np.inf
    (step,) = re.findall(r"too long .* Use step=([\d.]+)\.", ode.diagnose().reason)
    assert fitted(float(step))[1] > 0


def test_an_implicit_step_follows_a_stiff_start_but_not_growth_that_is_too_fast():
    rate = pt.scalar()
    ode = pmp.ODE(decay, 1.0, [1, 2], args=(rate,), method=pmp.ImplicitEuler(1.0))
    path = function([rate], without_randomness(ode, DEFAULT))
    np.testing.assert_allclose(path(300), 0, atol=1e-9)
    assert np.isnan(path(-30)).all()


def test_a_pulse_between_the_stages_is_found_or_fails_the_solve():
    sd = pt.scalar()
    ode = pmp.ODE(
        lambda t, y: pt.exp(pm.logp(pm.Normal.dist(3.23, sd), t)), 0, [5], method=pmp.Heun(1)
    )
    normals = pt.zeros(ode.noise_shape(DEFAULT)).copy()
    (area,) = ode.perturbed(DEFAULT, normals)
    moments = function([sd], pt.stack([area, pt.linalg.norm(pt.grad(area, normals))]))
    for mean, spread in map(moments, (0.3, 0.04)):
        assert abs(mean - 1) < 3 * spread < 0.05
    assert np.isnan(moments(0.004)[0])
