"""Breakpoints, doses, switches and tables."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

import pymc_probnum as pmp
from tests.support import (
    TIGHT,
    assert_gradient_matches_differences,
    decay,
    value,
    value_and_jacobian,
)

METHODS = pytest.mark.parametrize(
    "method", [TIGHT, pmp.Rosenbrock(1e-11), pmp.RK4(step=0.013)], ids=lambda m: type(m).__name__
)


@pytest.mark.parametrize("method", [pmp.Tsit5(), pmp.Rosenbrock(), pmp.Heun(step=7)], ids=repr)
@pytest.mark.parametrize("breakpoints", [(), [50.1, 50, -3, 200]])
def test_a_short_pulse_is_not_missed(method, breakpoints):
    def pulse(t, y):
        return pt.switch((t >= 50) & (t <= 50.1), 1.0, 0.0)

    ode = pmp.ODE(pulse, 0, [100], breakpoints=breakpoints, method=method)
    np.testing.assert_allclose(value(ode.solve()), [0.1], rtol=1e-10)


def test_breakpoints_locate_what_cannot_be_found():
    def solve(x):
        pulse = lambda t, y: pt.switch((t - x[0]) ** 2 < 0.05**2, t, 0.0)  # noqa: E731
        return pmp.ODE(pulse, 0, [100], breakpoints=[x[0] - 0.05, x[0] + 0.05]).solve()

    solution, jacobian = value_and_jacobian(solve, [50])
    np.testing.assert_allclose([solution[0], jacobian[0, 0]], [5, 0.1], rtol=1e-8)


@METHODS
def test_rates_that_switch(method):
    def solve(x):
        rhs = lambda t, y: -pt.switch(t < x[3], x[0], pt.switch(t < 2, x[1], x[2])) * y  # noqa: E731
        return pmp.ODE(rhs, 2, [3], method=method).solve()

    (end,), jacobian = value_and_jacobian(solve, [0.3, 0.5, 0.9, 1])
    np.testing.assert_allclose(end, 2 * np.exp(-1.7), rtol=1e-8)
    np.testing.assert_allclose(jacobian[0], end * np.array([-1, -1, -1, 0.2]), rtol=1e-7)


@METHODS
def test_doses_with_a_lag(method):
    def solve(x):
        jumps = (x[3] + np.array([24, 0, 12]), x[:3])
        return pmp.ODE(decay, 0, [24, 30], args=(0.1,), jumps=jumps, method=method).solve()

    solution, jacobian = value_and_jacobian(solve, [100, 100, 100, 0])
    left = np.exp(-0.1 * (np.array([[24], [30]]) - [24, 0, 12]))
    assert solution[0] == pytest.approx(139.191, abs=5e-4)
    np.testing.assert_allclose(jacobian, np.c_[left, 10 * left.sum(1)], rtol=1e-7)


@METHODS
def test_periodic_infusions(method):
    def solve(x):
        rhs = lambda t, y: pt.switch((t - x[0]) % x[1] < x[2], 1.0, 0.0)  # noqa: E731
        return pmp.ODE(rhs, 0, [50], method=method).solve()

    # Infusions start at 1, 25 and 49; the last is cut short by the output.
    solution, jacobian = value_and_jacobian(solve, [1, 24, 2])
    np.testing.assert_allclose([solution[0], *jacobian[0]], [5, -1, -2, 2], rtol=1e-8)


@pytest.mark.parametrize("method", [pmp.Tsit5(), pmp.Rosenbrock(), pmp.Heun(step=0.3)], ids=repr)
def test_lookup_by_floor(method):
    def solve(table):
        rhs = lambda t, y: table[pt.floor(t).astype("int64")]  # noqa: E731
        return pmp.ODE(rhs, 0, [2.5, 60], method=method).solve()

    table = np.eye(60)[[0, 2, 41]].T @ [1, 2, 3]
    solution, jacobian = value_and_jacobian(solve, table)
    np.testing.assert_allclose(solution, [2, 6], rtol=1e-10)
    np.testing.assert_allclose(
        jacobian, [np.clip(2.5 - np.arange(60), 0, 1), np.ones(60)], atol=1e-10
    )


@pytest.mark.parametrize("method", [pmp.Tsit5(), pmp.Rosenbrock(), pmp.RK4(step=0.25)], ids=repr)
@pytest.mark.parametrize("n", [5, 41])
def test_interpolated_forcing(method, n):
    knots, table = np.arange(n) / 2, np.random.default_rng(0).normal(size=n)

    def solve(table):
        return pmp.ODE(
            lambda t, y: pt.interp(t, knots, table), 0, knots[-1:], method=method
        ).solve()

    solution, jacobian = value_and_jacobian(solve, table)
    np.testing.assert_allclose(solution[0], np.trapezoid(table, knots), rtol=1e-9)
    np.testing.assert_allclose(jacobian[0], np.trapezoid(np.eye(n), knots), rtol=1e-9)


def test_a_table_in_data_may_grow():
    knots, table, times = (pytensor.shared(np.array(x)) for x in ([0.0, 1], [1.0, 1], [1.0]))
    ode = pmp.ODE(lambda t, y: pt.interp(t, knots, table), 0, times)
    f = pytensor.function([], ode.solve())
    np.testing.assert_allclose(f(), [1])
    for variable, new in ((knots, [0.0, 1, 3]), (table, [1.0, 1, 3]), (times, [1.0, 3])):
        variable.set_value(np.array(new))
    np.testing.assert_allclose(f(), [1, 5])


def test_reading_past_a_table_fails_the_solve():
    ode = pmp.ODE(lambda t, y, table: table[t.astype("int64")], 0, [1, 3], args=([1.0, 2.0],))
    np.testing.assert_allclose(value(ode.solve()), [1, np.nan])


@pytest.mark.parametrize("method", [TIGHT, pmp.Rosenbrock(1e-11)], ids=lambda m: type(m).__name__)
def test_a_threshold_on_the_state_has_a_gradient(method):
    def solve(x):
        rhs = lambda t, y: pt.switch(y > x[0], -x[1], -x[2] * y)  # noqa: E731
        return pmp.ODE(rhs, x[3], [3], method=method).solve()

    def exact(threshold, speed, rate, start):
        return threshold * np.exp(-rate * (3 - (start - threshold) / speed))

    point = np.array([1, 0.8, 0.3, 2])
    solution, jacobian = value_and_jacobian(solve, point)
    np.testing.assert_allclose(solution[0], exact(*point), rtol=1e-8)
    slopes = [exact(*(point + 1e-20j * e)).imag * 1e20 for e in np.eye(4)]
    np.testing.assert_allclose(jacobian[0], slopes, rtol=1e-6)


def test_a_kink_in_the_state_needs_no_correction():
    def solve(x):
        rhs = lambda t, y: -x[1] * y - pt.switch(y > x[0], y - x[0], 0)  # noqa: E731
        return pmp.ODE(rhs, 2, [3], method=TIGHT).solve()

    assert_gradient_matches_differences(solve, [1, 0.3], rtol=1e-5, step=1e-4)


def test_a_steep_sigmoid_has_a_finite_gradient():
    def solve(x):
        return pmp.ODE(
            lambda t, y: 1 / (1 + pt.exp(-500 * (t - x[0]))), 0, [10], method=TIGHT
        ).solve()

    solution, jacobian = value_and_jacobian(solve, [4])
    np.testing.assert_allclose([solution[0], jacobian[0, 0]], [6, -1], rtol=1e-6)


@pytest.mark.parametrize("noise", [pmp.LocalErrorNoise(), pmp.AdditiveNoise(0.3)], ids=repr)
def test_doses_under_solver_noise(noise):
    data, sigma = pt.constant([1.0, 1.4, 0.6]), pt.full((3,), 0.1)

    def ode(x):
        jumps, method = ([x[0], 1.5], [x[1], 0.2]), pmp.Euler(step=0.25)
        return pmp.ODE(decay, 1, [0.3, 0.7, 2], args=(x[2],), jumps=jumps, method=method)

    def perturbed(x):
        normals = np.random.default_rng(0).normal(size=ode(x).noise_shape(noise))
        return ode(x).perturbed(noise, pt.constant(normals))

    point = [0.6, 0.8, 0.9]
    assert_gradient_matches_differences(perturbed, point)
    assert_gradient_matches_differences(
        lambda x: ode(x).marginal_logp(noise, data, sigma, None), point
    )
