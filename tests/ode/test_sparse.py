"""Large stiff systems, whose sparse Jacobians are found from the graph."""

import numpy as np
import pytensor.tensor as pt
import pytest
from scipy import sparse
from scipy.integrate import solve_ivp
from scipy.sparse.linalg import expm_multiply

import pymc_probnum as pmp
from tests.support import assert_gradient_matches_differences, value, value_and_jacobian

slow = pytest.mark.slow


def laplacian(n):
    return sparse.diags_array([1.0, -2, 1], offsets=[-1, 0, 1], shape=(n, n)) * (n + 1) ** 2


def brusselator(np, y, p):
    u, v = y[:150], y[150:]
    spread = [p[0] * 150**2 * (np.roll(x, 1) - 2 * x + np.roll(x, -1)) for x in (u, v)]
    growth = u * u * v - p[1] * u
    return np.concatenate([spread[0] + 1 - u + growth, spread[1] - growth])


def plate(np, y, p):
    u = y.reshape((15, 20))
    around = sum(np.roll(u, shift, axis) for shift in (1, -1) for axis in (0, 1))
    return (1e4 * p[0] * (around - 4 * u) + p[1] * u * (1 - u)).ravel()


def bath(np, y, p):
    """Every cell trades with one well-mixed state: a full row and a full column."""
    uptake = 1e3 * p[0] * (y[-1] ** 2 - y[:-1]) * (1 + y[:-1])
    return np.concatenate([uptake - p[1] * y[:-1], -uptake.mean()[None]])


def network(_, y, p):
    """Scalar expressions, with a hub."""
    rng, slopes = np.random.default_rng(0), [0.0] * 40
    for k, (a, b, c) in enumerate(rng.integers(40, size=(60, 3)).tolist()):
        a = a if k % 3 else 0
        flux = 10.0 ** (k % 6) * (p[0] * y[a] * y[b] - p[1] * y[c] / (1 + y[c]))
        for i, sign in [(a, -1), (b, -1), (c, 2)]:
            slopes[i] += sign * flux
    return slopes


@pytest.mark.parametrize(
    ("field", "n", "method"),
    [
        (bath, 300, pmp.Rosenbrock(1e-8, 1e-10)),
        pytest.param(brusselator, 300, pmp.Auto(1e-8), marks=slow),
        pytest.param(plate, 300, pmp.Auto(1e-8), marks=slow),
        pytest.param(network, 40, pmp.Auto(1e-8), marks=slow),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_stiff_systems_match_scipy(field, n, method):
    y0, times, point = 1 + np.sin(np.arange(n) * 4 * np.pi / n) / 2, [0.3, 2.0], [0.4, 2.5]

    def solve(p):
        return pmp.ODE(lambda t, y: field(pt, y, p), y0, times, method=method).solve()

    tight = {"method": "LSODA", "rtol": 1e-11, "atol": 1e-12, "t_eval": times}
    expected = solve_ivp(lambda t, y: field(np, y, point), (0, 2), y0, **tight).y.T
    np.testing.assert_allclose(value(solve(pt.constant(point))), expected, rtol=1e-6)
    assert_gradient_matches_differences(solve, point, rtol=2e-4, step=1e-3)


@slow
@pytest.mark.parametrize(
    ("method", "tolerance"),
    [(pmp.Auto(), 1e-5), (pmp.ImplicitMidpoint(1e-3), 1e-4), (pmp.ImplicitEuler(2e-4), 3e-3)],
    ids=repr,
)
def test_ten_thousand_states_meet_the_closed_form(method, tolerance):
    n = 10_000
    wave = np.sin(np.pi * np.arange(1, n + 1) / (n + 1))

    def solve(p):
        heat = lambda t, u, matrix: p[0] * (matrix @ u)  # noqa: E731
        return pmp.ODE(heat, wave, [0.1], args=(laplacian(n),), method=method).solve()[0, n // 2]

    found, slope = value_and_jacobian(solve, [1.0])
    np.testing.assert_allclose(found, np.exp(-0.1 * np.pi**2), tolerance)
    np.testing.assert_allclose(slope, -0.1 * np.pi**2 * found, tolerance)


@slow
@pytest.mark.parametrize("form", [sparse.csr_array, sparse.csr_array.toarray])
def test_constant_matrices_may_be_scaled_and_added_before_the_product(form):
    n = 4500
    diffusion = sparse.csr_array(laplacian(n) * 1e-4)
    drift = sparse.csr_array(sparse.eye_array(n, k=-1) - sparse.eye_array(n))
    y0 = np.sin(np.arange(n) / 50) ** 2

    def solve(p):
        def rhs(t, y, a, b):
            return (p[0] * a + b / p[1]) @ y

        args = (form(diffusion), form(drift))
        return pmp.ODE(rhs, y0, [1], args=args, method=pmp.Rosenbrock(atol=1e-9)).solve()[0]

    expected = expm_multiply(0.5 * diffusion + drift / 0.1, y0)
    np.testing.assert_allclose(value(solve(pt.constant([0.5, 0.1]))), expected, atol=1e-5)


@pytest.mark.parametrize("step", [0.125, pytest.param(0.1, marks=slow)])
def test_a_step_whose_diagonal_vanishes_is_still_exact(step):
    """Each state grows at the rate 1 / step, so the pivots of `I - step * J` start out as zero."""
    n = 8
    coupling = 3 * (np.eye(n, k=1) - np.eye(n, k=-1))

    def solve(p):
        rhs = lambda t, y: y / step + p[0] * (coupling @ y)  # noqa: E731
        return pmp.ODE(rhs, np.arange(n), [step], method=pmp.ImplicitEuler(step)).solve()[0]

    found, slope = value_and_jacobian(solve, [2.0])
    expected = np.linalg.solve(-2 * step * coupling, np.arange(n))
    np.testing.assert_allclose(found, expected, atol=1e-11)
    np.testing.assert_allclose(slope[:, 0], -expected / 2, atol=1e-11)


def test_a_large_dense_system_is_refused_when_the_model_is_built():
    ode = pmp.ODE(lambda t, y: y.mean() - y, np.ones(5000), [1], method=pmp.Rosenbrock())
    with pytest.raises(ValueError, match=r"5,000 states.*4,000"):
        ode.solve()


@slow
def test_the_default_turns_implicit_for_diffusion_on_a_plane():
    matrix = sparse.kronsum(laplacian(60), laplacian(60), "csr")
    ode = pmp.ODE(lambda t, u, a: a @ u + 1, np.ones(3600), [4], args=(matrix,))
    assert ode.diagnose().steps < 1000
    np.testing.assert_allclose(matrix @ value(ode.solve())[0], -1, rtol=1e-5)


@slow
def test_constraints_may_come_in_any_order():
    """Heads in a chain of tanks, the flows between them, and their mean: no diagonal below."""
    n, point = 60, [2.0, 0.5]
    heads, drop = 1 + np.cos(np.linspace(0, 7, n)), np.diff(np.eye(n), axis=0)

    def rhs(t, y, p):
        head, flow, mean = y[:n], y[n:-1], y[-1]
        friction = (pt.sinh(flow) + p[0] * (drop @ head))[::-1]
        change = 100 * drop.T @ flow - p[1] * head * mean
        return pt.concatenate([change, friction, [head.mean() - mean]])

    def solve(p):
        y0, mass = np.r_[heads, np.zeros(n)], np.arange(2 * n) < n
        method = pmp.Rosenbrock(1e-8)
        return pmp.ODE(rhs, y0, [1], args=(p,), mass=1.0 * mass, method=method).solve()[0, :n]

    def eliminated(t, head):
        return -100 * drop.T @ np.arcsinh(point[0] * drop @ head) - point[1] * head * head.mean()

    expected = solve_ivp(eliminated, (0, 1), heads, "LSODA", rtol=1e-11, atol=1e-12).y[:, -1]
    np.testing.assert_allclose(value(solve(pt.constant(point))), expected, rtol=1e-6)
    assert_gradient_matches_differences(solve, point, rtol=1e-4, step=1e-3)
