"""Mass matrices and algebraic constraints, against the same equations without them."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import linalg, sparse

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


def test_a_higher_index_fails_by_name():
    def pendulum(t, y):
        x, z, u, w, tension = y
        return [u, w, -tension * x, -tension * z - 1, x**2 + z**2 - 1]

    ode = pmp.ODE(pendulum, [1, 0, 0, 0, 0], [1], mass=[1, 1, 1, 1, 0])
    assert "index is above 1" in ode.diagnose().reason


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
