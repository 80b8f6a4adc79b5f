"""Mass matrices and algebraic constraints, against the same equations without them."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import linalg, optimize, sparse

import pymc_probnum as pmp
from benchmarks.problems import ROBER
from tests.support import ONE_SOLVE, TIGHT, value


def values_and_gradient(build, point):
    x = pt.vector(shape=(len(point),))
    rows = build(x)
    weights = pt.cos(pt.arange(rows.size, dtype="float64")).reshape(rows.shape)
    return pytensor.function([x], [rows, pt.grad((rows * weights).sum(), x)], mode=ONE_SOLVE)(point)


def assert_same(build, reference, point, tolerance=2e-5):
    pairs = zip(*(values_and_gradient(f, point) for f in (build, reference)), strict=True)
    for found, expected in pairs:
        np.testing.assert_allclose(found, expected, atol=tolerance * abs(expected).max())


def test_robertson_with_its_total_as_a_constraint():
    def rhs(t, y):
        return [*ROBER.field(pt)(t, y, ROBER.theta)[:2], y.sum() - 1]

    ode = pmp.ODE(rhs, [1, 0, 0.3], ROBER.times, mass=np.diag([1, 1, 0]))
    assert ROBER.error(value(ode.solve())) < 1e-5


def test_a_constraint_follows_doses_switches_and_events():
    """w = (1 + t) x^2 / k up to a switch, and twice that after it. The event reads w."""

    def follower(t, x, p):
        return (1 + t) * x**2 / p[0] * (1 + (t > p[1]))

    def options(p, increments):
        times = pt.stack([p[4], 0.7, p[2], p[5], 4.0])
        return {"times": times, "t0": p[4], "args": (p,), "jumps": ([p[2]], increments)}

    def constrained(p):
        def rhs(t, y, p):
            return [-y[1], pt.sinh(y[1]) - pt.sinh(follower(t, y[0], p))]

        refill = pmp.Event(lambda t, y, p: y[1] - p[3], lambda t, y, p: [2 * y[0], y[1]], -1)
        dose = [[p[6], 0]]
        return pmp.ODE(rhs, [p[6], 0], mass=[1, 0], events=refill, **options(p, dose)).solve()

    def reduced(p):
        refill = pmp.Event(lambda t, x, p: follower(t, x, p) - p[3], lambda t, x, p: 2 * x, -1)
        given = options(p, [p[6]])
        rhs = lambda t, x, p: -follower(t, x, p)  # noqa: E731
        x = pmp.ODE(rhs, p[6], events=refill, method=TIGHT, **given).solve()
        return pt.stack([x, follower(given["times"], x, p)], axis=1)

    assert_same(constrained, reduced, [2, 1, 2, 0.2, 0.1, 3, 1.0])


def test_a_singular_matrix_with_no_zero_row_may_hold_parameters():
    """A capacitor between two resistors: only the voltage across it has a derivative."""
    times = np.array([0, 0.3, 2, np.inf])

    def circuit(x):
        c, r = x[0], x[1]
        rhs = lambda t, u: [1 - u[0], -u[1] / r]  # noqa: E731
        return pmp.ODE(rhs, [0, 0], times, mass=[[c, -c], [-c, c]]).solve()

    def exact(x):
        current = pt.concatenate([pt.exp(-times[:3] / (x[0] * (1 + x[1]))) / (1 + x[1]), [0]])
        return pt.stack([1 - current, x[1] * current], axis=1)

    with pm.Model():
        x = pm.Normal("x", [0.5, 3])
        rows, expected = circuit(x), exact(x)
    gradients = [pt.grad((y * np.arange(8).reshape(4, 2)).sum(), x) for y in (rows, expected)]
    found = pytensor.function([x], [rows, expected, *gradients], mode=ONE_SOLVE)([0.8, 2])
    np.testing.assert_allclose(found[0], found[1], atol=1e-6)
    np.testing.assert_allclose(found[2], found[3], rtol=1e-5)


@pytest.mark.parametrize(
    ("n", "method", "tolerance"),
    [(5, pmp.RK4(1e-3), 1e-6), (40, pmp.Auto(), 1e-5), (40, pmp.ImplicitMidpoint(1e-3), 1e-3)],
    ids=str,
)
def test_the_heat_equation_with_a_consistent_mass(n, method, tolerance):
    def tridiagonal(side, middle):
        return sparse.diags_array([side, middle, side], offsets=[-1, 0, 1], shape=(n, n))

    mass, stiffness = tridiagonal(1 / 6, 2 / 3), tridiagonal(-1.0, 2.0) * (n + 1) ** 2
    y0, times = np.hanning(n + 2)[1:-1], np.array([0.05, 0.2])

    def heat(k):
        rhs = lambda t, y: -k[0] * (stiffness.toarray() @ y)  # noqa: E731
        return pmp.ODE(rhs, y0, times, mass=mass, method=method).solve()

    def by_modes(k):
        rates, modes = linalg.eigh(stiffness.toarray(), mass.toarray())
        return (pt.exp(-k[0] * np.outer(times, rates)) * (modes.T @ mass @ y0)) @ modes.T

    assert_same(heat, by_modes, [0.7], tolerance)


def test_a_higher_index_is_refused_where_the_graph_shows_it_and_else_fails_by_name():
    def pendulum(t, y, rod):
        x, z, u, w, tension = y
        return [u, w, -tension * x, -tension * z - 1, x**2 + z**2 - 1 + rod * tension]

    given = {"y0": [1, 0, 0, 0, 0], "times": [1], "mass": [1, 1, 1, 1, 0]}
    with pytest.raises(ValueError, match=r"equations \[4\].* above 1.* entries \[4\]"):
        pmp.ODE(lambda t, y: pendulum(t, y, 0), **given)
    hidden = pmp.ODE(pendulum, args=(pytensor.shared(0.0),), **given)
    assert "index is above 1" in hidden.diagnose().reason


def test_a_constraint_is_met_from_a_poor_guess_or_fails_by_name():
    """A diode and a resistor across a capacitor. At the guess the diode's current is 1e77."""

    def circuit(t, y, conductance):
        current = 1e-6 * pt.expm1(y[1] / 0.026)
        return [-current, y[0] / 1000 - conductance * y[1] - current]

    guesses = [[5, 5], [5, -5], [-5, 0.1]]  # the last has no root
    rows = {"times": [0, 0, 0], "subject": [0, 1, 2], "args": ([1e-3, 1e-3, 0],)}
    ode = pmp.ODE.batch(circuit, guesses, mass=[1, 0], **rows)
    root = optimize.brentq(lambda u: (5 - u) / 1000 - 1e-6 * np.expm1(u / 0.026), 0, 1)
    np.testing.assert_allclose(value(ode.solve())[:2, 1], root, rtol=1e-9)
    assert "constraints could not be met" in ode.diagnose()[2].reason


def test_a_tiny_constrained_state_is_as_accurate_as_a_large_one():
    def rhs(t, y):
        return [-y[0], (y[1] / 1e-9) ** 3 + y[1] / 1e-9 - 10 * y[0] / 1e9]

    start = value(pmp.ODE(rhs, [1e9, 0], [0], mass=[1, 0]).solve())[0]
    np.testing.assert_allclose(start, [1e9, 2e-9], rtol=1e-9)


@pytest.mark.slow
def test_the_transistor_amplifier_from_any_start():
    """From the test set for IVP solvers of Mazzia and Magherini."""
    pair = np.array([[-1, 1], [1, -1]])
    mass = 1e-6 * linalg.block_diag(pair, -2, 3 * pair, -4, 5 * pair)

    def rhs(t, y, supply=6, r=9000):
        first, second = (1e-6 * pt.expm1((y[i] - y[i + 1]) / 0.026) for i in (1, 4))
        currents = [(y[0] - 0.1 * pt.sin(200 * np.pi * t)) / 1000]
        for i, g in ((1, first), (4, second)):
            currents += [(2 * y[i] - supply) / r + 0.01 * g, y[i + 1] / r - g]
            currents += [(y[i + 2] - supply) / r + 0.99 * g]
        return [*currents, y[7] / r]

    guesses = np.random.default_rng(0).uniform(0, 6, (30, 8))
    guesses[:2] = [0, 3, 3, 6, 3, 3, 6, 0], np.zeros(8)
    rows = {"times": [0] * 30 + [0.2], "subject": [*range(30), 0], "mass": mass}
    *starts, last = value(pmp.ODE.batch(rhs, guesses, **rows).solve())
    np.testing.assert_allclose(last[-2:], [4.770927631, 1.236995868], rtol=1e-6)
    y = pt.vector(shape=(8,))
    currents = pytensor.function([y], pt.stack(rhs(0.0, y)), mode=ONE_SOLVE)
    is_solved = np.isfinite(starts).all(axis=1)
    assert is_solved[1] and is_solved.mean() >= 0.9
    for guess, start in zip(guesses[is_solved], np.array(starts)[is_solved], strict=True):
        np.testing.assert_allclose(mass @ start, mass @ guess, atol=1e-15)
        np.testing.assert_allclose(currents(start) @ linalg.null_space(mass), 0, atol=1e-10)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mass": np.eye(3)}, r"shape \(3, 3\), but `y0` has 2 states"),
        ({"mass": lambda t, y: np.eye(2)}, "is a function"),
        ({"mass": [[1, np.nan], [0, 1]]}, "must be finite"),
        ({"mass": [1, 0], "method": pmp.RK4(0.1)}, "singular, which RK4"),
    ],
)
def test_misuse_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pmp.ODE(lambda t, y: -y, [1, 1], [1], **options)


@pytest.mark.parametrize("mode", [ONE_SOLVE, pytest.param(None, marks=pytest.mark.slow)])
def test_a_matrix_that_becomes_singular_fails_the_solve(mode):
    corner = pytensor.shared(2.0)
    ode = pmp.ODE(lambda t, y: -y, [1, 1], [1], mass=[[1, 1], [1, corner]])
    solve = pytensor.function([], ode.solve()[0], mode=mode)
    exact = linalg.expm(-np.linalg.inv([[1, 1], [1, 2]])).sum(axis=1)
    np.testing.assert_allclose(solve(), exact, rtol=1e-5)
    corner.set_value(1.0)
    assert np.isnan(solve()).all()
    assert "rank of any `mass`" in ode.diagnose().reason
