"""Large systems and long solves."""

import subprocess
import sys

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

import pymc_probnum as pmp
from benchmarks.problems import NETWORK, SEIR, lorenz96
from tests.support import TIGHT, assert_gradient_matches_differences, reference, value


@pytest.mark.parametrize(
    "problem",
    [lorenz96(40, 0.5), lorenz96(300, 0.5, per_state=True), SEIR, NETWORK],
    ids=lambda p: p.name,
)
def test_larger_systems_match_scipy(problem):
    def solve(theta):
        return pmp.ODE(
            problem.field(pt), problem.y0, problem.times, args=(theta,), method=TIGHT
        ).solve()

    assert problem.error(value(solve(problem.theta))) < 1e-8
    assert_gradient_matches_differences(solve, problem.theta, rtol=1e-5, step=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("method", [pmp.Euler(0.5), pmp.ImplicitEuler(0.5)], ids=repr)
def test_the_filter_of_a_larger_system_has_exact_gradients(method):
    def logp(theta):
        ode = pmp.ODE(SEIR.field(pt), SEIR.y0, SEIR.times[:4], args=(theta,), method=method)
        data, sigma = pt.constant(SEIR.exact[:4, 16:24]), pt.full((4, 8), 1e-4)
        return ode.marginal_logp(pmp.LocalErrorNoise(), data, sigma, lambda y: y[16:24])

    assert_gradient_matches_differences(logp, SEIR.theta, rtol=1e-5)


@pytest.mark.slow
def test_a_stiff_method_of_lines():
    n = 100
    x = np.arange(1, n + 1) / (n + 1)

    def solve(p):
        def heat(t, u):
            padded = pt.concatenate([[0.0], u, [0.0]])
            return p[0] * (n + 1) ** 2 * pt.diff(padded, 2)

        return pmp.ODE(heat, np.sin(np.pi * x), [0.1], method=pmp.Rosenbrock(1e-8)).solve()[0]

    rate = (2 * (n + 1) * np.sin(np.pi / (2 * n + 2))) ** 2
    np.testing.assert_allclose(value(solve([1.0])), np.exp(-0.1 * rate) * np.sin(np.pi * x), 1e-6)
    assert_gradient_matches_differences(solve, [1.0], step=1e-4)


@pytest.mark.parametrize("edges_are_data", [False, True])
def test_a_network_given_by_its_edges(edges_are_data):
    rng = np.random.default_rng(0)
    source, target, y0 = rng.integers(50, size=200), rng.integers(50, size=200), rng.normal(size=50)

    def in_numpy(t, y):
        return np.bincount(target, np.sin(y[source] - y[target]), 50)

    def solve(weights):
        a, b = (pytensor.shared(x) if edges_are_data else x for x in (source, target))
        rhs = lambda t, y: pt.zeros(50)[b].inc(weights * pt.sin(y[a] - y[b]))  # noqa: E731
        return pmp.ODE(rhs, y0, [1], method=TIGHT).solve()

    np.testing.assert_allclose(value(solve(np.ones(200))), reference(in_numpy, y0, [1]), atol=1e-8)
    assert_gradient_matches_differences(solve, np.ones(200))


@pytest.mark.parametrize(
    "method", [pmp.RK4(step=2e-3), pmp.Tsit5(1e-11, max_steps=10**7)], ids=repr
)
def test_a_solve_too_long_for_its_tape(method):
    w, times = pt.scalar(), np.array([10, 4000, 1000.0])
    ode = pmp.ODE(lambda t, y: [w * y[1], -w * y[0]], [0, 1], times, method=method)
    gradient = pytensor.function([w], pt.grad(ode.solve()[:, 0].sum(), w))(1.0)
    np.testing.assert_allclose(gradient, (times * np.cos(times)).sum(), rtol=1e-7)


MEMORY = """
import numpy as np, pytensor, pytensor.tensor as pt, pymc_probnum as pmp
k, end = pt.scalar(), pt.scalar()
ode = pmp.ODE(lambda t, y: -k * y, np.ones(20), [end], method=pmp.Euler(step=1e-3))
f = pytensor.function([k, end], pt.grad(ode.solve().sum(), k), trust_input=True)
from benchmarks.processes import peak_megabytes as peak
rate, short = np.array(1e-4), np.array(2e-3)
f(rate, short)
before = peak()
for _ in range(1_000_000):
    f(rate, short)
after_many = peak()
gradient = f(rate, np.array(1e4))
print(after_many - before, peak() - after_many, gradient)
"""


@pytest.mark.slow
def test_memory_stays_flat_over_a_million_calls_and_ten_million_steps(pytestconfig):
    printed = subprocess.check_output([sys.executable, "-c", MEMORY], cwd=pytestconfig.rootpath)
    many_calls, many_steps, gradient = map(float, printed.split())
    assert many_calls < 5  # megabytes
    assert many_steps < 60  # a whole tape would take 2,000
    assert gradient == pytest.approx(-20e4 * np.exp(-1), rel=1e-6)
