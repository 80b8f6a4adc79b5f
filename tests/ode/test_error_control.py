"""The default tolerances hold for the gradient too, in any units, and miss no pulse."""

import math

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy.integrate import quad

import pymc_probnum as pmp
from tests.support import (
    ONE_SOLVE,
    decay,
    fitzhugh_nagumo,
    last_and_gradient,
    reference,
    sir,
    value,
)

PI = np.pi
BOTH = pytest.mark.parametrize("method", [pmp.Tsit5(), pmp.Rosenbrock()], ids=repr)

# The right-hand side, y0, the times, the parameters, and the last entry's gradient.
AT_REST = {
    "turnover": (lambda t, y, a: a - 2 * y, 0.5, [100], [1], [0.5]),
    "baseline": (lambda t, y, b: 1.1 * (b - y), lambda b: b, np.linspace(16.8, 168, 10), [3], [1]),
    "oscillator": (
        lambda t, y, v: [-9 * y[1], y[0]],
        *(lambda v: [v, 0], [30], [0], [np.sin(90) / 3]),
    ),
    "forcing of no amplitude": (
        lambda t, y, a: 5 - y + a * pt.sin(7 * t),
        *(5, [30], [0], [(np.sin(210) - 7 * np.cos(210)) / 50]),
    ),
    "twin compartments": (
        lambda t, y, a: 20 * (y[::-1] - y) - 0.1 * y,
        *(lambda a: [a, 1], [10], [1], [np.exp(-1) / 2]),
    ),
}


@BOTH
@pytest.mark.parametrize("name", AT_REST)
def test_a_state_at_rest_has_the_right_gradient(name, method):
    *problem, slopes = AT_REST[name]
    np.testing.assert_allclose(last_and_gradient(*problem, method)[1], slopes, rtol=2e-4)


def test_a_placebo_run_in_has_the_right_gradient():
    def rhs(t, y, b, k, e):
        return [-0.2 * y[0], b * k * (1 - e * y[0] / (1 + y[0])) - k * y[1]]

    start, dose = lambda b, k, e: [0, b], ([100], [[5, 0]])
    found, gradient = last_and_gradient(rhs, start, [124], [9.7, 2.3, 0.7], jumps=dose)
    np.testing.assert_allclose([found / 9.7, gradient[0]], 0.9698, rtol=1e-4)


@pytest.mark.parametrize("kind", [pmp.Tsit5, pmp.Rosenbrock])
def test_the_gradient_at_rest_follows_the_tolerance(kind):
    *problem, (slope,) = AT_REST["oscillator"]
    tolerances = np.array([1e-4, 1e-7, 1e-10])
    errors = [abs(last_and_gradient(*problem, kind(r))[1][0] - slope) for r in tolerances]
    assert (errors < 30 * tolerances).all()


def test_the_value_is_the_same_with_and_without_a_gradient():
    c = pt.scalar()
    end = pmp.ODE(fitzhugh_nagumo, [-1, 1], [20], args=(0.2, 0.2, c)).solve()[0, 1]
    alone = pytensor.function([c], end, mode=ONE_SOLVE)(3.0)
    with_gradient = pytensor.function([c], [end, pt.grad(end, c)], mode=ONE_SOLVE)(3.0)[0]
    assert alone == pytest.approx(with_gradient, rel=1e-12)


@BOTH
def test_outputs_cost_no_steps(method):
    few, many = (
        pmp.ODE(fitzhugh_nagumo, [-1, 1], np.linspace(0, 20, n), args=(0.2, 0.2, 3), method=method)
        for n in (20, 2000)
    )
    assert many.diagnose().steps == few.diagnose().steps
    exact = reference(fitzhugh_nagumo, [-1, 1], np.linspace(0, 20, 2000), (0.2, 0.2, 3))
    np.testing.assert_allclose(value(many.solve()), exact, atol=5e-5)


def test_a_stiff_solution_is_right_between_its_long_steps():
    times = np.linspace(0.1, 10, 300)
    ode = pmp.ODE(lambda t, y: -1e9 * (y - 2 - pt.cos(t)), 3, times, method=pmp.Rosenbrock())
    np.testing.assert_allclose(value(ode.solve()), 2 + np.cos(times), rtol=1e-5)


def _spike(t):
    return pt.exp(-((t - 37) ** 2) / 0.08)


_SPIKE = np.sqrt(0.08 * PI)

# The right-hand side, y0, the end, and the last entry there.
PULSES = {
    "normal density": (lambda t, y: pt.exp(pm.logp(pm.Normal.dist(37, 0.02), t)), 1, 100, 2),
    "from zero": (lambda t, y: _spike(t), 0, 100, _SPIKE),
    "in a state": (lambda t, y: [1, _spike(y[0])], [0, 1], 1000, 1 + _SPIKE),
    "rational": (lambda t, y: 1 / (1 + ((t - 37) / 0.01) ** 4), 1, 100, 1 + 0.01 * PI / 2**0.5),
    "high power": (
        lambda t, y: pt.cos(PI * t / 24) ** 2000,
        *(1, 252, 1 + 252 * math.comb(2000, 1000) / 2**2000),
    ),
    "gamma": (lambda t, y: t**3 * pt.exp(-200 * t) * 200**4 / 6, 1, 1000, 2),
    "two sigmoids": (
        lambda t, y: pt.sigmoid(1e3 * (t - 40)) * pt.sigmoid(1e3 * (40.1 - t)),
        *(1, 1000, 1.1),
    ),
}
SCALES = {
    "rebound": (lambda t, y: (0.8 - 1.9 * (t < 40)) * y, 1e6, 90, 1e6 * np.exp(-4)),
    "rebound from 1e-87": (lambda t, y: pt.switch(t < 100, -2, 2) * y, 1, 200, 1),
    "a drug beside a population": (
        lambda t, y: [0.1 * y[0] * (1 - y[0] / 1e9), -3 * y[1], 3 * y[1] - 0.2 * y[2]],
        *([1e8, 1e-9, 0], 24, 1e-9 * 3 / 2.8 * np.exp(-4.8)),
    ),
    "a rare mutant": (lambda t, y: [0, 1e-24 * y[0] + y[1]], [1e9, 0], 40, 1e-15 * np.expm1(40)),
    "a tiny pulse": (lambda t, y: [0, 1e-12 * _spike(t)], [1e12, 0], 100, 1e-12 * _SPIKE),
    "a tiny seed that grows": (
        lambda t, y: [0, 1e-15 * _spike(t) + y[1]],
        *([1, 0], 72, 1e-15 * _SPIKE * np.exp(35.02)),
    ),
    "a tiny chain": (
        lambda t, y: pt.concatenate([[0.0], [-y[1]], y[1:-1] - y[2:]]),
        *(np.r_[1e12, 1e-12, np.zeros(8)], 8, 1e-12 * 8**8 * np.exp(-8) / math.factorial(8)),
    ),
    "a velocity that dies out": (lambda t, y: [0.3 - y[1] - y[0], y[0]], [0, 0], 2000, 0.3),
}


@pytest.mark.parametrize("name", [*PULSES, *SCALES])
def test_default_settings_get_the_value_right(name):
    rhs, y0, end, exact = (PULSES | SCALES)[name]
    np.testing.assert_allclose(value(pmp.ODE(rhs, y0, [end]).solve()).ravel()[-1], exact, rtol=5e-5)


def test_a_second_pass_leaves_one_gradient():
    rhs = lambda t, y, turn: pt.switch(t < turn, -2, 2) * y  # noqa: E731
    np.testing.assert_allclose(last_and_gradient(rhs, 1, [10, 200], [100])[1], -4, rtol=1e-4)


def test_an_implicit_step_does_not_damp_a_rebound():
    def ode(rate):
        rhs = lambda t, y: pt.switch(t < 100, -rate, rate) * y  # noqa: E731
        return pmp.ODE(rhs, 1, [200], method=pmp.Rosenbrock())

    np.testing.assert_allclose(value(ode(5).solve()), 1, rtol=1e-4)
    assert "below the range of float64" in ode(20).diagnose().reason


def test_an_outbreak_from_almost_nothing():
    ode = pmp.ODE(sir, [1, 1e-15, 0], [34.54], args=(1.5, 0.5))
    assert value(ode.solve())[0, 1] == pytest.approx(0.279, abs=1e-4)


@BOTH
def test_what_decays_stays_positive(method):
    times = np.geomspace(1, 3000, 200)
    found = value(pmp.ODE(decay, 1, times, args=(1.0,), method=method).solve())
    assert (found > 0).all()
    np.testing.assert_allclose(np.log(found[times < 65]), -times[times < 65], atol=1e-4)


def test_times_since_1970():
    ode = pmp.ODE(lambda t, y: pt.cos(t - 1.7e9) - y, 0, [1.7e9 + 600], t0=1.7e9)
    np.testing.assert_allclose(value(ode.solve()), (np.cos(600) + np.sin(600)) / 2, rtol=1e-5)


@pytest.mark.parametrize(
    "method", [pmp.Auto(), pmp.Rosenbrock(), pmp.ImplicitMidpoint(0.002)], ids=repr
)
def test_a_hill_term_that_starts_from_zero(method):
    def rhs(t, y, ka, n):
        c = y[1] / 10
        return [-ka * y[0], ka * y[0] - 0.2 * y[1], 1 - c**n / (2**n + c**n) - y[2]]

    dose = ([0], [[100, 0, 0]])
    found, gradient = last_and_gradient(rhs, [0, 0, 1], [24], [1.2, 0.7], method, jumps=dose)
    np.testing.assert_allclose([found, gradient[0]], [0.87633, 0.01261], rtol=1e-4)


@pytest.mark.parametrize(
    "hill",
    [lambda c, k, n: 1 / (1 + (k / c) ** n), lambda c, k, n: pt.sigmoid(n * pt.log(c / k))],
    ids=["reciprocal", "logistic"],
)
def test_hill_terms_written_through_infinity(hill):
    def exact(k, n):
        return quad(lambda c: c**n / (k**n + c**n), 0, 1, epsabs=1e-13)[0]

    for point in np.array([[0.8, 0.6], [0.8, 1], [0.8, 3]]):
        rhs = lambda t, y, k, n: [1, hill(y[0], k, n)]  # noqa: E731
        slopes = [(exact(*point + d) - exact(*point - d)) / 2e-5 for d in 1e-5 * np.eye(2)]
        np.testing.assert_allclose(last_and_gradient(rhs, [0, 0], [1], point)[1], slopes, rtol=1e-4)


def test_the_lag_before_a_root_has_a_gradient():
    rhs = lambda t, y, lag: [t > lag, y[0] ** 0.3]  # noqa: E731
    np.testing.assert_allclose(last_and_gradient(rhs, [0, 1], [5], [1])[1], -(4**0.3), rtol=1e-4)


def test_a_hazard_that_is_infinite_at_first():
    found, gradient = last_and_gradient(lambda t, y, k: -k * t ** (k - 1) * y, 1, [2], [0.5])
    exact = np.exp(-(2**0.5)) * np.array([1, -(2**0.5) * np.log(2)])
    np.testing.assert_allclose([found, *gradient], exact, rtol=1e-4)


@BOTH
def test_a_tank_drains_and_stays_empty(method):
    found, gradient = last_and_gradient(lambda t, y, k: -k * pt.sqrt(y), 1, [5], [1], method)
    assert 0 <= found < 1e-20
    assert abs(gradient[0]) < 1e-9


def test_a_wave_that_is_switched_off_costs_no_steps():
    def rhs(t, y, height):
        ramp = pt.switch(t < 1800, 0, 1.0) - pt.switch(t < 1800.01, 0, 1.0)
        return height * ramp * pt.sin(50 * PI * (t - 1800)) + pt.switch(t < 0, pt.cos(1e3 * t), 0)

    found = last_and_gradient(rhs, 0, [9000], [3], pmp.Tsit5(max_steps=500))
    np.testing.assert_allclose(np.hstack(found), np.array([3, 1]) / (50 * PI), rtol=1e-5)


def test_a_pulse_of_no_height_is_still_in_the_gradient():
    rhs = lambda t, y, height: (height * (t > 1)) * _spike(t)  # noqa: E731
    np.testing.assert_allclose(last_and_gradient(rhs, 1, [100], [0])[1], _SPIKE, rtol=1e-4)


@pytest.mark.parametrize("power", [0.1, 0.2, 0.4, 0.7])
def test_once_all_is_converted_the_gradient_is_zero(power):
    def conversion(t, y, k, p):
        return [-k * y[0] ** p, k * y[0] ** p]

    found, gradient = last_and_gradient(conversion, [1, 0], [300], [0.5, power])
    assert found == pytest.approx(1) and np.abs(gradient).max() < 1e-9


POWERS = {
    "plain": lambda y, p: y**p,
    "switch": lambda y, p: pt.switch(y > 0, y**p, 0),
    "maximum": lambda y, p: pt.maximum(y, 0) ** p,
    "signed": lambda y, p: pt.sign(y) * abs(y) ** p,
}


@pytest.mark.parametrize(
    ("form", "method"),
    [*((form, pmp.Auto()) for form in POWERS), ("plain", pmp.Vern9()), ("plain", pmp.Rosenbrock())],
    ids=str,
)
def test_the_area_under_doses_that_run_out_has_its_gradient(form, method):
    x = pt.vector(shape=(2,))
    rhs = lambda t, y: [-x[0] * POWERS[form](y[0], x[1]), y[0]]  # noqa: E731
    area = pmp.ODE(rhs, [1, 0], [300], jumps=([100], [[1, 0]]), method=method).solve()[0, 1]
    f = pytensor.function([x], [area, pt.grad(area, x)], mode=ONE_SOLVE)
    for k, p in np.random.default_rng(0).uniform([0.5, 0.05], [2, 0.9], (30, 2)):
        (found, gradient), exact = f([k, p]), 2 / (k * (2 - p))
        np.testing.assert_allclose([found, *gradient], exact / np.array([1, -k, 2 - p]), rtol=2e-5)


@pytest.mark.parametrize("power", [0.6, 0.8])
def test_a_power_may_drain_what_a_dying_inflow_brings(power):
    rhs = lambda t, y, k, p: [-y[0], y[0] - k * y[1] ** p, y[1] ** p]  # noqa: E731
    found, gradient = last_and_gradient(rhs, [1, 0, 0], [300], [2, power])
    np.testing.assert_allclose([found, *gradient], [1 / 2, -1 / 4, 0], atol=1e-6)
