"""An index that is out of range fails the solve wherever it has an effect, and only there."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

import pymc_probnum as pmp
from pymc_probnum.ode.rhs.overruns import guarded
from tests.support import last_and_gradient, value

ON = pt.constant(np.array([1.0, 0, 1]))
slow = pytest.mark.slow


def day(t):
    return pt.floor(t).astype(int)


def case(rhs, name, *expected, marks=slow):
    return pytest.param(rhs, *expected, id=name, marks=marks)


@pytest.mark.parametrize(
    "rhs",
    [
        case(lambda t, y: pt.switch(ON[day(t)] > 0, 1.0, 0.0), "compared", marks=()),
        case(lambda t, y: pt.zeros(3)[day(t)].set(1.0)[::2][1], "put", marks=()),
        case(lambda t, y: pt.zeros(3)[day(t)].inc(1.0)[2], "added"),
        case(lambda t, y: pt.switch((ON > 0)[day(t)], 1.0, 0.0), "boolean"),
        case(lambda t, y: pt.switch(ON[day(t)], 1.0, 0.0), "condition"),
        case(lambda t, y: 1.0 * (y < 9 * ON[day(t)]), "threshold"),
        case(lambda t, y: pt.maximum(-y, ON[day(t)]), "corner"),
        case(lambda t, y: (ON[day(t) - np.arange(2)] > 0).sum() * 0.5, "several"),
        case(lambda t, y: (ON[day(t)] > 0) * (ON[day(t) - 7 * (t > 3)] > 0) * 1.0, "both"),
    ],
)
@pytest.mark.parametrize("method", [pmp.Auto(), pytest.param(pmp.Heun(step=0.25), marks=slow)])
def test_an_index_that_only_decides_fails_the_solve(rhs, method):
    ode = pmp.ODE(rhs, 0, [3, 3.5], method=method)
    assert np.isnan(value(ode.solve())).tolist() == [False, True]
    assert "is out of range for a table of length 3" in ode.diagnose().reason


@pytest.mark.parametrize(
    ("rhs", "expected"),
    [
        case(lambda t, y, k: k * ((t < 3) & (ON[day(t)] > 0)), "and", 2, marks=()),
        case(lambda t, y, k: k * ((t >= 3) | (ON[day(t)] > 0)), "or", 9),
        case(lambda t, y, k: k * (t < 3) * (ON[day(t)] > 0), "factor", 2),
        case(lambda t, y, k: pt.switch(t < 3, k * (ON[day(t)] > 0), 0), "branch", 2),
        case(lambda t, y, k: k * pt.switch(t < 3, pt.zeros(3)[day(t)].set(1)[1], 0), "put", 1),
        case(lambda t, y, k: k * (ON[pt.minimum(day(t), 2)] > 0), "clipped", 9),
        case(
            lambda t, y, k: k * pt.switch((i := day(t) + np.arange(2)) < 3, ON[i] > 0, 0).sum(),
            "entrywise",
            3,
            marks=(),
        ),
        case(lambda t, y, k: k * pt.stack([ON[day(t)] > 0, t > 0])[1 * (t > 3)], "chosen", 9),
    ],
)
def test_an_index_that_has_no_effect_does_no_harm(rhs, expected):
    total, gradient = last_and_gradient(rhs, 0, [10], [1.5])
    np.testing.assert_allclose([total / 1.5, gradient[0]], expected, rtol=1e-9)


@pytest.mark.parametrize("method", [pmp.Auto(), pmp.Heun(step=0.25)])
@slow
def test_a_schedule_may_end_with_the_last_output(method):
    found = last_and_gradient(
        lambda t, y, k: k * (ON[day(t)] > 0), 0, [3], [1.5], method, jumps=([3], [1])
    )
    np.testing.assert_allclose(np.hstack(found), [4, 2])


@slow
@pytest.mark.parametrize(
    ("event", "reason"),
    [
        (pmp.Event(lambda t, y: y - 9 - ON[day(t)]), "index 3 is out of range"),
        (pmp.Event(lambda t, y: y - 3.5, lambda t, y: 1.0 * (ON[day(t)] > 0)), "reset is not"),
    ],
)
def test_an_index_in_an_event_fails_the_solve(event, reason):
    assert reason in pmp.ODE(lambda t, y: 1.0, 0, [5], events=event).diagnose().reason


@slow
def test_each_subject_s_schedule_is_checked_at_its_present_length():
    on = pytensor.shared(np.array([[1.0, 0, 1], [0, 1, 0]]))
    rhs = lambda t, y, on: 1.0 * (on[day(t)] > 0)  # noqa: E731
    solution = pmp.ODE.batch(rhs, [0, 0], [4, 2], subject=[0, 1], args=(on,)).solve()
    np.testing.assert_allclose(value(solution), [np.nan, 1])
    on.set_value(np.ones((2, 4)))
    np.testing.assert_allclose(value(solution), [4, 2])


def test_arithmetic_and_interpolation_get_no_check():
    t, z = pt.dscalar(), pt.dvector()
    for result in (z * ON[day(t)], pt.maximum(pt.interp(z, [0.0, 1, 2], ON), z)):
        assert guarded(result, [], t, z) is result
