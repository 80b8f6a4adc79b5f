"""Rows at `times=np.inf`, against closed forms."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import linalg, optimize, stats

import pymc_probnum as pmp
from tests.fits import fit_of
from tests.support import (
    ONE_SOLVE,
    PYTHON,
    assert_gradient_matches_differences,
    sir,
    value,
)


def turnover(t, y, supply, loss):
    return supply - loss * y


def settled(rhs, n_states, n_parameters, **options):
    """From the parameters and `y0`, to the steady state, and its last entry's two gradients."""
    p, y0 = pt.vector(shape=(n_parameters,)), pt.vector(shape=(n_states,))
    args = tuple(p[i] for i in range(n_parameters))
    state = pmp.ODE(rhs, y0, [np.inf], args=args, **options).solve()[0]
    return pytensor.function([p, y0], [state, *pt.grad(state[-1], [p, y0])], mode=ONE_SOLVE)


def test_random_closed_networks_keep_their_total():
    def rhs(t, y, *rates):
        flows = pt.stack(rates).reshape((4, 4)) * (1 - np.eye(4))
        return flows @ y - flows.sum(axis=0) * y

    def exact(rates, y0):
        flows = rates.reshape(4, 4)
        matrix = np.vstack([(flows - np.diag(flows.sum(axis=0)))[:3], np.ones(4)])
        return linalg.solve(matrix, [0, 0, 0, y0.sum()])

    solve, rng = settled(rhs, 4, 16), np.random.default_rng(0)
    for _ in range(50):
        rates = 10 ** (rng.uniform(-3, 3, 16) + rng.uniform(-6, 6))
        y0 = rng.uniform(0, 1, 4) * (rng.permutation(4) > 0) * 10 ** rng.uniform(-9, 9)
        for start in (y0, exact(rates, y0)):
            state, by_rate, by_start = solve(rates, start)
            np.testing.assert_allclose(state, exact(rates, y0), rtol=1e-5)
            np.testing.assert_allclose(by_start, state[-1] / y0.sum(), rtol=1e-5)
            by_log = [exact(rates * (1 + 1e-20j * e), y0)[-1].imag * 1e20 for e in np.eye(16)]
            np.testing.assert_allclose(rates * by_rate, by_log, atol=1e-5 * state[-1])


@pytest.mark.parametrize("y0", [[0, 1], [2, 2]], ids=["away", "at rest"])
def test_a_slow_process_is_waited_for(y0):
    solve = settled(lambda t, y, b: [1e6 * (b - y[0]), 1e-8 * (y[0] - y[1])], 2, 1)
    state, by_level, by_start = solve([2], y0)
    np.testing.assert_allclose([*state, *by_level, *by_start], [2, 2, 1, 0, 0], atol=1e-7)


def test_an_epidemic_has_its_final_size():
    solve = settled(sir, 3, 2)

    def final_size(beta):
        return optimize.brentq(lambda r: 1 - r - 0.999 * np.exp(-beta * r), 0, 1, xtol=1e-15)

    state, (by_beta, _), _ = solve([2, 1], [0.999, 0.001, 0])
    assert state[2] == pytest.approx(final_size(2), rel=1e-6)
    assert by_beta == pytest.approx((final_size(2.0001) - final_size(1.9999)) / 2e-4, rel=1e-5)
    # With nobody infected the start is steady, although it is unstable.
    state, by_rate, _ = solve([2, 1], [0.9, 0, 0.1])
    np.testing.assert_array_equal([*state, *by_rate], [0.9, 0, 0.1, 0, 0])


def test_the_start_chooses_between_two_steady_states():
    solve = settled(lambda t, y, a: y * (a - y**2), 1, 1)
    for start in (-5, -1e-200, 1e-9, 0.3):
        state, by_a, _ = solve([4], [start])
        np.testing.assert_allclose([state, by_a], np.sign(start) * np.array([[2], [0.25]]))


def test_what_comes_late_still_counts():
    def rhs(t, y, rate, onset):
        return [y[1] - y[0] + rate * (t > onset) * (t < onset + 2), y[0] - y[1]]

    solve = settled(rhs, 2, 2, jumps=([1e7], [4, 0]))
    for onset in (5, 1e9):
        state, (by_rate, _), _ = solve([3, onset], [1, 1])
        np.testing.assert_allclose([*state, by_rate], [6, 6, 1], rtol=1e-6)


@pytest.mark.parametrize(
    "rhs",
    [lambda t, y: [1 - y[0], y[0]], lambda t, y: [y[1], -y[0]]],
    ids=["accumulates", "oscillates"],
)
def test_without_a_steady_state_the_solve_fails_and_says_so(rhs):
    ode = pmp.ODE(rhs, [1, 0], [1, np.inf], method=pmp.Rosenbrock(rtol=0.1))
    early, last = value(ode.solve())
    assert np.isfinite(early).all() and np.isnan(last).all()
    assert "No steady state" in ode.diagnose().reason


def test_a_batch_mixes_finite_and_infinite_times():
    times, subject = np.array([np.inf, 2, 1.5, np.inf, np.inf]), np.array([1, 0, 1, 2, 1])
    t0 = np.array([0, 1, 3.0])

    def build(p):
        return pmp.ODE.batch(
            turnover, p[:3], times, subject=subject, t0=t0, args=(p[3:],), shared=(0.5,)
        ).solve()

    p = np.array([1, 0, 5, 2, 3, 4.0])
    level = 2 * p[3:][subject]
    exact = level + (p[subject] - level) * np.exp(-0.5 * (times - t0[subject]))
    np.testing.assert_allclose(value(build(pt.constant(p))), exact, rtol=1e-6)
    assert_gradient_matches_differences(build, p, rtol=1e-4, step=1e-3)


def test_a_time_that_becomes_infinite_fails_by_name():
    times = pytensor.shared(np.array([1.0, 2.0]))
    ode = pmp.ODE(turnover, 0, times, args=(1, 1))
    times.set_value(np.array([1.0, np.inf]))
    assert "only if one was when the ODE was built" in ode.diagnose().reason


def test_solver_noise_leaves_a_steady_row_alone():
    def logp(times, data):
        with pm.Model() as model:
            ode = pmp.ODE(
                turnover, 0, times, args=(pm.Normal("supply", 1), 0.5), method=pmp.Euler(0.5)
            )
            pmp.InflatedNormal("y", ode, sigma=lambda mu: 0.1 * mu, observed=data)
        return model.compile_logp(mode=PYTHON)({"supply": 1.5})

    with_steady = logp([1, np.inf, 2, np.inf], [1.1, 3.2, 1.8, np.nan])
    assert with_steady - logp([1, 2], [1.1, 1.8]) == pytest.approx(stats.norm.logpdf(3.2, 3, 0.3))


@pytest.mark.parametrize("own", [[1, 2], [1, np.inf, 2]], ids=str)
def test_a_forecast_may_end_at_the_steady_state(own):
    def exact(times):
        return 3 * -np.expm1(-0.5 * np.array(times))

    with pm.Model():
        ode = pmp.ODE(turnover, 0, own, args=(pm.Normal("supply", 1), 0.5), method=pmp.RK4(0.1))
        pmp.InflatedNormal("y", ode, sigma=0.1, observed=exact(own))
        for times in ([np.inf, 3], [np.inf]):
            drawn = pmp.sample_solution(fit_of(supply=[1.5] * 2), times=times, mode=PYTHON)
            np.testing.assert_allclose(drawn.solution["y"][0, 0], exact(times), rtol=1e-5)
