"""Events with resets, and accumulators."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats
from scipy.integrate import solve_ivp

import pymc_probnum as pmp
from pymc_probnum.ode.loop import tape
from tests.support import (
    assert_gradient_matches_differences,
    last_and_gradient,
    value,
    value_and_jacobian,
)

METHODS = pytest.mark.parametrize(
    "method", [pmp.Auto(), pmp.Rosenbrock(), pmp.RK4(step=0.07)], ids=lambda m: type(m).__name__
)


def falling(t, y, bounce, floor):
    return [y[1], -2]


def bouncing(direction=0):
    return pmp.Event(
        lambda t, y, bounce, floor: y[0] - floor,
        lambda t, y, bounce, floor: [y[0], -bounce * y[1]],
        direction,
    )


def height(t, start, bounce, floor):
    """Of the ball, which lands at speed `2 sqrt(drop)` and then flies for that speed's duration."""
    speed = 2 * np.sqrt(start - floor)
    t = t + speed / 2
    while t.real > speed.real:
        t, speed = t - speed, bounce * speed
    return floor + t * (speed - t)


@METHODS
def test_a_ball_bounces(method):
    times, point = np.array([0.5, 2, 4.4]), np.array([1.3, 0.8, 0.3])

    def solve(x):
        ode = pmp.ODE(
            falling, [x[0], 0], times, args=(x[1], x[2]), events=[bouncing()], method=method
        )
        return ode.solve()[:, 0]

    solution, jacobian = value_and_jacobian(solve, point)
    slopes = [[height(t, *point + 1e-20j * e).imag * 1e20 for e in np.eye(3)] for t in times]
    np.testing.assert_allclose(solution, [height(t, *point) for t in times], rtol=1e-9)
    np.testing.assert_allclose(jacobian, slopes, rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize(("direction", "count"), [(1, 15), (-1, 16), (0, 31)])
def test_only_crossings_in_the_direction_count(direction, count):
    """The condition starts at zero, which is no crossing."""
    event = pmp.Event(lambda t, y: pt.sin(t), lambda t, y: y + 1, direction)
    assert value(pmp.ODE(lambda t, y: 0, 0, [100], events=event).solve()) == [count]


@METHODS
def test_an_output_at_an_event_holds_the_value_after_it(method):
    event = pmp.Event(lambda t, y, when: t - when, lambda t, y, when: y + 1)
    found = last_and_gradient(lambda t, y, _: -y, 1, [2.1], [2.1], method, events=[event])
    np.testing.assert_allclose([found[0], *found[1]], [1 + np.exp(-2.1), 1], rtol=1e-5)


def test_events_that_coincide_all_happen():
    def solve(x):
        events = [
            pmp.Event(lambda t, y, i=i: y[i] - 1, lambda t, y, i=i: y[i].set(0)) for i in (0, 1)
        ]
        return pmp.ODE(lambda t, y: x - y, [0, 0], [10], events=events).solve()[0]

    def exact(drive):
        return drive * -np.expm1(-(10 - 14 * np.log(drive / (drive - 1))))

    solution, jacobian = value_and_jacobian(solve, [2, 2])
    np.testing.assert_allclose(solution, exact(2), rtol=1e-5)
    np.testing.assert_allclose(jacobian, np.eye(2) * exact(2 + 1e-20j).imag * 1e20, atol=1e-3)


def switched_on_together(onsets, weights, **options):
    return pmp.ODE(lambda t, y: pt.sum(weights * (t > onsets)), 0.0, [2], **options)


@pytest.mark.parametrize("method", [pmp.Auto(), pmp.RK4(step=0.3)], ids=repr)
def test_hundreds_of_coincident_switches_keep_their_gradients_and_an_event(method):
    weights = np.linspace(1, 2, 300)
    dose = pmp.Event(lambda t, y: t - 1, lambda t, y: y + 1000)

    def solve(onsets):
        return switched_on_together(onsets, weights, events=dose, method=method).solve()

    solution, jacobian = value_and_jacobian(solve, np.ones(300))
    np.testing.assert_allclose(solution, 1000 + weights.sum())
    np.testing.assert_allclose(jacobian.ravel(), -weights)


def test_more_coincident_switches_than_the_tape_can_hold_fail_the_solve(monkeypatch):
    monkeypatch.setattr(tape, "_COINCIDENT_ROOM", 0)
    ode = switched_on_together(np.ones(257), np.linspace(1, 2, 257))
    assert "at one instant" in ode.diagnose().reason


@pytest.mark.parametrize("method", [pmp.Auto(), pmp.RK4(step=0.07)], ids=repr)
def test_a_ball_at_rest_fails_rather_than_falling_through(method):
    ode = pmp.ODE(falling, [1, 0], [2, 20], args=(0.5, 0), events=bouncing(-1), method=method)
    assert "ever shorter intervals" in ode.diagnose().reason
    assert ode.diagnose().time == pytest.approx(3, abs=1e-4)


@pytest.mark.parametrize("method", [pmp.Auto(), pmp.Heun(step=0.1)], ids=repr)
def test_each_subject_has_its_own_events(method):
    times, subject = np.array([2, 3.3, 1.7, 4.0]), np.array([0, 1, 1, 0])

    def solve(x):
        y0, args = pt.stack([x[:2], pt.zeros(2)], 1), (x[2:4],)
        settings = {"subject": subject, "shared": (x[4],), "events": [bouncing()], "method": method}
        return pmp.ODE.batch(falling, y0, times, args=args, **settings).solve()[:, 0]

    point = np.array([1.3, 2, 0.8, 0.7, 0.2])
    exact = [height(t, point[i], point[2 + i], 0.2) for t, i in zip(times, subject, strict=True)]
    np.testing.assert_allclose(value(solve(pt.constant(point))), exact, rtol=1e-9)
    assert_gradient_matches_differences(solve, point)


def epidemic(t, y, beta, gamma):
    infections = beta * y[0] * y[1] / 763
    return [-infections, infections - gamma * y[1], infections]


def test_daily_cases_keep_their_digits_long_after_the_outbreak():
    days, args, cases, y = np.arange(1, 91), (1.7, 0.5), [], np.array([762.0, 1, 0])
    for day in days:
        y[2], tight = 0, {"rtol": 1e-11, "atol": 1e-40, "first_step": 0.01}
        y = solve_ivp(epidemic, (day - 1, day), y, "DOP853", args=args, **tight).y[:, -1]
        cases.append(y[2])
    shuffled = np.random.default_rng(0).permutation(np.r_[days, 40]) - 1
    ode = pmp.ODE(epidemic, [762, 1, 0], days[shuffled], args=args, accumulators=[2])
    assert cases[-1] < 1e-14
    np.testing.assert_allclose(value(ode.solve())[:, 2], np.array(cases)[shuffled], rtol=1e-4)


@pytest.mark.parametrize("method", [pmp.Auto(1e-10), pmp.RK4(step=0.05)], ids=repr)
def test_each_subject_collects_between_its_own_times(method):
    subject = [0, 1, 0, 1]

    def solve(x):
        rhs = lambda t, y, k: [-k * y[0], k * y[0]]  # noqa: E731
        settings = {
            "args": (x[4:6],),
            "jumps": ([1.5], [[1, 0]]),
            "accumulators": -1,
            "method": method,
        }
        return pmp.ODE.batch(rhs, [[1, 0], [1, 0]], x[:4], subject=subject, **settings).solve()[
            :, 1
        ]

    point = np.array([1.02, 0.51, 2.33, 3.04, 0.5, 0.8])
    t, k = point[:4], point[4:][subject]
    excreted = -np.expm1(-k * t) - np.expm1(-k * np.maximum(t - 1.5, 0))
    exact = excreted - np.r_[0, 0, excreted[:2]]
    np.testing.assert_allclose(value(solve(pt.constant(point))), exact, rtol=1e-6)
    assert_gradient_matches_differences(solve, point, step=1e-5)


def noisy_ball(x):
    method, times = pmp.Heun(step=0.1), [0.6, 1.5, 2.25, 3.4]
    return pmp.ODE(falling, [1.3, 0], times, args=(x[0], x[1]), events=bouncing(-1), method=method)


def noisy_counts(x):
    def rhs(t, y):
        flow = x[0] * y[0] * pt.switch(y[0] > x[1], 1, 0.2)
        return [-flow, flow]

    return pmp.ODE(rhs, [1, 0], [0.6, 1.5, 2.25, 3.4], accumulators=[1], method=pmp.Euler(step=0.1))


@pytest.mark.parametrize("build", [noisy_ball, noisy_counts])
def test_the_filter_carries_solver_noise_across(build):
    """For slight noise its density is the Gaussian that the sampled paths' Jacobian gives."""
    noise, point = pmp.AdditiveNoise(1e-4, exponent=0.5), np.array([0.8, 0.3])
    ode = build(pt.constant(point))
    shape = ode.noise_shape(noise)
    mean, root = value_and_jacobian(
        lambda normals: ode.perturbed(noise, normals.reshape(shape)), np.zeros(np.prod(shape))
    )
    gaussian = stats.multivariate_normal(mean.ravel(), root @ root.T + 2e-5**2 * np.eye(mean.size))
    data = gaussian.rvs(random_state=0).reshape(mean.shape)
    logp = pm.logp(pmp.InflatedNormal.dist(ode, sigma=2e-5, noise=noise), data).sum()
    assert value(logp) == pytest.approx(gaussian.logpdf(data.ravel()), abs=0.02)

    def loose(x):
        return pm.logp(pmp.InflatedNormal.dist(build(x), sigma=0.05), data + 0.02)

    assert_gradient_matches_differences(loose, point, rtol=1e-5)


def test_a_gap_in_the_data_still_restarts_the_count():
    ode, noise = noisy_counts(pt.constant([0.8, 0.3])), pmp.LocalErrorNoise(0)
    data = value(ode.solve())
    data[1] = np.nan
    terms = value(pm.logp(pmp.InflatedNormal.dist(ode, sigma=0.01, noise=noise), data))
    np.testing.assert_allclose(terms[[0, 2, 3]], stats.norm(0, 0.01).logpdf(0), rtol=1e-9)


def test_a_forecast_goes_on_counting():
    rhs, method = lambda t, y: [2.0], pmp.Euler(step=0.25)
    ode = pmp.ODE(rhs, [0], [1, 2], accumulators=[0], method=method)
    data, sigma = pt.full((2, 1), 2.0), pt.full((2, 1), 0.1)
    drawn = ode.conditioned(pmp.LocalErrorNoise(), data, sigma, None, times=[1.5, 2, 3, 5])
    np.testing.assert_allclose(value(drawn)[:, 0], [1, 2, 2, 4])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"events": lambda t, y: y[0]}, r"pmp.Event\(condition"),
        ({"events": pmp.Event(lambda t, y: y)}, "2 numbers.*an Event for each"),
        ({"events": pmp.Event(lambda t, y: y[0] > 1)}, r"comparison.*y\[0\] - level"),
        ({"events": pmp.Event(lambda t, y, k: y[0])}, "`condition` failed"),
        ({"events": pmp.Event(lambda y, t: y[0])}, "time must come first"),
        ({"events": pmp.Event(lambda t, y: y[0], lambda t, y: 0)}, "`reset` returned shape"),
        ({"accumulators": [2]}, "run from 0 to 1"),
        ({"accumulators": [False, True]}, "positions"),
        ({"accumulators": ["cases"]}, "positions"),
    ],
)
def test_misuse(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pmp.ODE(lambda t, y: -y, [1, 2], [1], **options)
