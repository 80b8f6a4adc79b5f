"""Doses, switches, corners and tables."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.gradient import NullTypeGradError

import pymc_probnum as pmp
from pymc_probnum.ode.rhs.enclosure import Enclosure
from tests.support import (
    TIGHT,
    assert_gradient_matches_differences,
    decay,
    last_and_gradient,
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


def test_breakpoints_that_move_with_a_window_count_it_once():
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
    assert "index 2 is out of range for a table of length 2" in ode.diagnose().reason


def test_a_ragged_table_ends_where_its_padding_begins():
    knots, values = [[0, 1, 2], [0, 1, np.nan]], [[1, 1, 3], [0, 2, np.nan]]

    def solve(x):
        rhs = lambda t, y, knots, values: x[0] * pt.interp(t, knots, values)  # noqa: E731
        return pmp.ODE.batch(rhs, [0, 0], [3, 3], subject=[0, 1], args=(knots, values)).solve()

    solution, jacobian = value_and_jacobian(solve, [1])
    np.testing.assert_allclose([solution, jacobian[:, 0]], [[6, 5], [6, 5]], rtol=1e-9)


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


PI = np.pi

# The right-hand side, y0, the end, the parameters; the last state there, and its gradient.
CLOSED_FORMS = {
    "floor of a state": (lambda t, y, k: [k, k * pt.floor(y[0])], [0, 0], 1.5, [1], 0.5, [1.5]),
    "coincident": (lambda t, y, a, b: (t > a) + 10 * (t > b), 0, 10, [5, 5], 55, [-1, -10]),
    "sawtooth": (
        lambda t, y, p: 1 + 2 * pt.arctan(pt.tan(PI * (t / p - 0.5))) / PI,
        *(0, 20.1, [1], 20.01, [15.99]),
    ),
    "square wave": (lambda t, y, k: k * (pt.sin(t) > 0), 0, 100, [1], 16 * PI, [16 * PI]),
    "season": (
        lambda t, y, c: pt.sin(2 * PI * t / 365) > c,
        *(0, 3650, [0.9], 3650 * np.arccos(0.9) / PI, [-3650 / PI / np.sqrt(0.19)]),
    ),
    "rectified wave": (
        lambda t, y, k: k * pt.maximum(pt.sin(2 * PI * t), 0),
        *(0, 256, [1], 256 / PI, [256 / PI]),
    ),
    "doses after a lag": (
        lambda t, y, lag, d: (pt.maximum(t - lag, 0) % 24 < d) & (t > lag),
        *(0, 100, [7, 0.5], 2, [0, 4]),
    ),
    "window of a state": (
        lambda t, y, a: [1, (a <= y[0]) & (y[0] < 41)],
        *([0, 0], 100, [40], 1, [-1]),
    ),
    "one threshold, written twice": (
        lambda t, y, c, u, v: u * (y - c > 0) + v * (c >= y),
        *(0, 3, [1, 2, 1], 5, [-1, 2, 2]),
    ),
    "argmax": (
        lambda t, y, a: pt.argmax(pt.stack([1.0, t - a, 3 * t - 13])),
        *(0, 10, [1], 12, [-0.5]),
    ),
    "phase": (
        lambda t, y, w: pt.arctan2(pt.sin(w * t), pt.cos(w * t)),
        *(0, 7, [1], (7 - 2 * PI) ** 2 / 2, [7 * (7 - 2 * PI) - (7 - 2 * PI) ** 2 / 2]),
    ),
    "a store that runs out": (lambda t, y, k: -k * (y > 0), 1, 3, [0.7], 0, [0]),
}
ALSO_FIXED = [
    "floor of a state",
    "coincident",
    "sawtooth",
    "season",
    "one threshold, written twice",
]


@pytest.mark.parametrize(
    ("name", "method"),
    [
        *((name, pmp.Auto()) for name in CLOSED_FORMS),
        ("season", pmp.Rosenbrock()),
        *((name, pmp.Heun(step=0.4)) for name in ALSO_FIXED),
    ],
    ids=lambda x: x if isinstance(x, str) else type(x).__name__,
)
def test_every_kind_of_discontinuity_is_located(name, method):
    rhs, y0, end, point, exact, slopes = CLOSED_FORMS[name]
    found, gradient = last_and_gradient(rhs, y0, [end], point, method)
    np.testing.assert_allclose(found, exact, rtol=1e-5)
    np.testing.assert_allclose(gradient, slopes, rtol=1e-5, atol=1e-9)


@pytest.mark.parametrize("method", [pmp.Auto(), pmp.RK4(step=1e-3)], ids=repr)
def test_a_stiff_wall_returns_what_hits_it(method):
    def solve(x):
        rhs = lambda t, y: [y[1], 1e4 * pt.maximum(-y[0], 0)]  # noqa: E731
        return [pmp.ODE(rhs, [h, -5], [1], method=method).solve()[0, 0] for h in x]

    heights = np.linspace(2.9, 3, 7)
    found, jacobian = value_and_jacobian(
        lambda x: pt.stack(solve([x[i] for i in range(7)])), heights
    )
    np.testing.assert_allclose(found, 5 - heights - PI / 20, rtol=1e-5)
    np.testing.assert_allclose(np.diag(jacobian), -1, rtol=1e-4)


@pytest.mark.parametrize("method", [pmp.Euler(0.3), pmp.ImplicitMidpoint(0.3)], ids=repr)
def test_a_coarse_step_has_the_exact_gradient_of_its_own_crossings(method):
    def solve(x):
        def rhs(t, y):
            return [x[0] * pt.cos(t) - pt.maximum(y[0] - x[1], 0), pt.floor(y[0] / x[2]) - y[1]]

        return pmp.ODE(rhs, [0.1, 0], [1, 3.05, 5], t0=x[3], method=method).solve()

    assert_gradient_matches_differences(solve, [1.2, 0.4, 0.35, 0.02])


@pytest.mark.parametrize("method", [pmp.Auto(), pmp.RK4(step=0.1)], ids=repr)
def test_chattering_fails_under_its_own_name(method):
    report = pmp.ODE(lambda t, y: pt.switch(y > 0.5, -1, 1), 0, [1], method=method).diagnose()
    assert not report.ok
    assert "chatters" in report.reason
    assert report.time == pytest.approx(0.5)
    assert report.steps < 200


def test_resting_on_a_corner_is_not_chattering():
    def rhs(t, y, capacity):
        return [y[0] * (1 - y[0] / capacity), abs(y[0] - capacity)]

    found, gradient = last_and_gradient(rhs, [0.1, 0], [500], [3.3])
    np.testing.assert_allclose([found, *gradient], [3.3 * np.log(33), 1 + np.log(33)], rtol=1e-5)


def test_remainders_at_rest_are_those_of_numpy():
    rhs = lambda t, y: [0, y[0] % 0.1, y[0] // 0.1, y[0] % np.inf]  # noqa: E731
    np.testing.assert_allclose(value(pmp.ODE(rhs, [1, 0, 0, 0], [1]).solve()), [[1, 0.1, 9, 1]])


def test_a_jump_that_cannot_be_seen_has_no_gradient():
    k = pt.scalar()
    ode = pmp.ODE(lambda t, y: k * pt.argsort(y), [0.0, 1.0], [1])
    with pytest.raises(NullTypeGradError, match="cannot see when"):
        pt.grad(ode.solve().sum(), k)


def test_a_random_variable_made_inside_is_refused():
    with pm.Model(), pytest.raises(TypeError, match=r"AdditiveNoise\(scale, exponent=0.5\)"):
        pmp.ODE(lambda t, y: -y + pm.Normal.dist(), 1, [1])


@pytest.mark.parametrize(
    ("exponent", "ends", "expected"),
    [
        (-1, (-1, 1), (-np.inf, np.inf)),
        (-3, (-1, 0), (-np.inf, np.inf)),
        (-2, (-1, 2), (0.25, np.inf)),
        (-1, (-2, -1), (-1, -0.5)),
        (3, (-1, 2), (-1, 8)),
    ],
)
def test_the_bounds_on_a_power_hold_across_its_pole(exponent, ends, expected):
    x = pt.dscalar()
    enclosure = Enclosure([x], [[pt.constant(end, dtype="float64")] for end in ends])
    with np.errstate(divide="ignore"):
        np.testing.assert_equal(value(pt.stack(enclosure.bounds(x**exponent))), expected)
