"""Steady states of nonlinear models, against SciPy with many doses, and those that do not exist."""

import numpy as np
import pandas as pd
import pytensor.tensor as pt
import pytest

import pymc_probnum as pmp
from tests.support import assert_gradient_matches_differences, decay, value

from .oracles import after_many_doses, observed, oral, table_of

slow = pytest.mark.slow


def saturable(t, y, vmax, km):
    return [-y[0], y[0] - vmax * y[1] / (km + y[1])]


def turnover(t, y, ke, ec50, kout):
    effect = y[0] ** 4 / (ec50**4 + y[0] ** 4)
    return [-ke * y[0], kout * (100 * (1 - effect) - y[1])]


def binding(t, y, ke, kon, volume):
    """The receptors are conserved, in a sum whose weights hold a parameter."""
    drug, free, bound = y
    net = kon * drug * free - 0.5 * bound / volume
    return [-ke * drug - net, -net, net * volume]


def regrowth(t, y, ke, kill):
    """Next to the start lies an unstable steady state, with no cells."""
    return [-ke * y[0], y[1] * (0.05 * (1 - y[1] / 1e6) - kill * y[0])]


def switch(t, y, ke, gain):
    """There are two stable steady states, and the doses lead to the lower one."""
    return [-ke * y[0], gain * y[0] + y[1] ** 2 / (1 + y[1] ** 2) * 0.1 - 0.04 * y[1]]


def stiff(t, y, ke, rate):
    exchange = 1e5 * (y[0] - rate * y[1] ** 2)
    return [-ke * y[0] - exchange, exchange]


def circadian(t, y, ke, swing):
    sine = pt.sin if isinstance(t, pt.TensorVariable) else np.sin
    return [-ke * (1 + swing * sine(2 * np.pi * t / 12)) * y[0]]


MODELS = [
    pytest.param(saturable, [0, 0], [10, 20], 0, 0, marks=slow),
    pytest.param(saturable, [0, 0], [9.2, 5], 17, 14, marks=slow),
    pytest.param(turnover, [0, 100], [0.02, 300, 0.01], 0, 1, marks=slow),
    pytest.param(binding, [0, 30, 0], [0.1, 0.02, 2], 2, 0, marks=slow),
    pytest.param(regrowth, [0, 1], [0.3, 0.0005], 0, 0, marks=slow),
    pytest.param(switch, [0, 0], [0.3, 0.00012], 0, 0, marks=slow),
    pytest.param(stiff, [0, 0], [0.2, 0.01], 3, 0, marks=slow),
    pytest.param(circadian, [0], [0.1, 0.8], 0, 2, marks=slow),
]


@pytest.mark.parametrize(("rhs", "y0", "args", "length", "lag"), MODELS)
def test_a_steady_state_is_where_the_doses_lead(rhs, y0, args, length, lag):
    dose = {"time": 5, "amt": 100, "ii": 12, "ss": 1, "rate": -2 if length else 0}
    table, n = table_of(dose, *observed(8.5, 30)), len(args)

    def states(x, **options):
        options |= {"lag": {1: lag * x[-1]}, "duration": {1: length * x[-2]} if length else None}
        shared, start = [x[i] * arg for i, arg in enumerate(args)], x[n:-2] * np.array(y0)
        return pmp.ODE.from_table(rhs, table, start, shared=shared, **options).solve()

    point = np.ones(n + len(y0) + 2)
    expected = after_many_doses(lambda t, y: rhs(t, y, *args), y0, 100, 12, length, lag, t0=5)
    expected[0] += 100 * (not length and not lag)  # the row's own dose
    found = value(states(pt.constant(point)))
    np.testing.assert_allclose(found[0], expected, rtol=2e-5, atol=1e-8)
    scale = abs(found).max(axis=0)
    assert_gradient_matches_differences(
        lambda x: states(x, method=pmp.Auto(rtol=1e-10)) / scale, point, rtol=2e-5, step=1e-5
    )


def test_elimination_near_saturation_has_its_closed_form_and_past_it_fails():
    # Under a constant infusion, y = km rate / (vmax - rate). That is negative past saturation.
    rates = np.array([0.1, 9, 9.99, 10, 10.01, 30])
    table = table_of(*({"id": i, "time": 0, "ss": 1, "rate": x} for i, x in enumerate(rates)))
    ode = pmp.ODE.from_table(saturable, table, [0, 0], shared=(10, 20))
    levels = value(ode.solve())[:, 1]
    np.testing.assert_allclose(levels[:3], 20 * rates[:3] / (10 - rates[:3]), rtol=1e-6)
    assert np.isnan(levels[3:]).all()
    reports = ode.diagnose()
    assert all(report.ok for report in reports[:3])
    assert all("compartment 2 keeps changing" in report.reason for report in reports[3:])


def test_half_lives_of_a_million_intervals_and_of_a_hundredth_of_one():
    k = np.array([1e-6, 1e-3, 1, 60])
    table = pd.concat(table_of({"time": 0, "amt": 1, "ii": 1, "ss": 1}, id=i) for i in range(4))
    rates = pt.constant(k).copy()
    trough = pmp.ODE.from_table(decay, table, 0, args=rates, lag={1: 0.5}).solve()
    exact = 0.5 / np.sinh(k / 2)
    np.testing.assert_allclose(value(trough), exact, rtol=1e-4)
    slope = value(pt.grad(trough.sum(), rates))
    np.testing.assert_allclose(slope, -exact / np.tanh(k / 2) / 2, rtol=1e-4)


def with_auc(t, y, ka, ke):
    return [*oral(t, y, ka, ke), y[1]]


@slow
def test_an_area_under_the_curve_has_no_steady_state_unless_it_is_left_out():
    dose = {"amt": 100, "ii": 12}
    table = table_of(
        {"time": 0, **dose, "ss": 1}, {"time": 12}, {"time": 12, **dose, "ss": 2}, {"time": 24}
    )
    ode = pmp.ODE.from_table(with_auc, table, [0, 0, 7], shared=(1.0, 0.05))
    assert np.isnan(value(ode.solve())).all()
    assert "unsteady=[3]" in ode.diagnose()[0].reason

    def area(x):
        return pmp.ODE.from_table(
            with_auc, table, [0, 0, x[2]], shared=(x[0], x[1]), unsteady=[3]
        ).solve()[:, 2]

    found = value(area(pt.constant([1.0, 0.05, 7], dtype="float64")))
    np.testing.assert_allclose(found[:3], [7, 2007, 2007], rtol=1e-6)  # dose / ke
    assert_gradient_matches_differences(area, [1, 0.05, 7], rtol=1e-4, step=1e-5)


@slow
@pytest.mark.parametrize(
    ("rhs", "y0"),
    [
        (lambda t, y: [0.0], [0]),
        (lambda t, y: [-y[0], 0.01 * y[1]], [0, 1]),
        (lambda t, y: [-y[0], y[2], (1 - y[1] ** 2) * y[2] - y[1]], [0, 2, 0]),
    ],
    ids=["no elimination", "growth", "limit cycle"],
)
def test_what_never_settles_fails(rhs, y0):
    ode = pmp.ODE.from_table(rhs, table_of({"time": 0, "amt": 1, "ii": 5, "ss": 1}), y0)
    assert "No steady state" in ode.diagnose()[0].reason


@slow
def test_time_stands_still_during_an_endless_infusion():
    table = table_of({"time": 3, "ss": 1, "rate": 6}, {"time": 4})
    ode = pmp.ODE.from_table(lambda t, y: -t * y, table, 0)
    np.testing.assert_allclose(value(ode.solve()), [2, 2 * np.exp(-3.5)], rtol=1e-5)
