"""Generated code against PyTensor's own evaluation of the same graph."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest

import pymc_probnum as pmp
from pymc_probnum.compiler import functions
from tests.support import PYTHON

UNARY = [
    pt.sin, pt.cos, pt.tanh, pt.arctan, pt.arcsinh, pt.erf, pt.sigmoid, pt.softplus, pt.abs,
    pt.square, lambda x: x * pt.sign(x),
    lambda x: pt.exp(pt.sin(x) * 3), lambda x: pt.expm1(pt.cos(x) / 4), lambda x: pt.log1p(x**2),
    lambda x: pt.sqrt(1 + x**2), lambda x: (2 + x**2) ** -1.5, lambda x: (1 + x**2) ** 0.3,
    lambda x: pt.clip(x, -0.5, 0.7), lambda x: x % 0.77, lambda x: x * (x // 0.31),
]  # fmt: skip
BINARY = [
    pt.add, pt.sub, pt.mul, pt.maximum, pt.minimum, pt.logaddexp, lambda a, b: a / (1 + b**2),
    lambda a, b: pt.switch((a > 0.1) & ~(b <= 0.2), a, -b),
]  # fmt: skip


def rearrangements(n, rng):
    matrix, picks = rng.normal(size=(n, n)) / n, rng.integers(n, size=n)
    return [
        lambda x: x[::-1],
        lambda x: pt.roll(x, 1) - pt.roll(x, -2),
        lambda x: x[picks],
        lambda x: x[picks].inc(x),
        lambda x: x[1:].set(x[:-1]),
        lambda x: x[1:].inc(x[:-1]),
        lambda x: pt.concatenate([[x[-1] * x[0]], pt.diff(x)]),
        lambda x: matrix @ x,
        lambda x: x @ np.diag(np.diag(matrix)[1:], 1),
        lambda x: x - x.mean() + x.max() - x[:2].prod(),
        lambda x: pt.special.softmax(x),
        lambda x: (pt.sin(x[:, None] - x) * matrix).sum(int(picks[0] % 2)),
        lambda x: pt.diag((x[:, None] * matrix) @ (matrix * x).T),
        lambda x: pt.stack([x, x**2]).T.ravel()[:n],
        lambda x: x + x[(abs(pt.sin(x[0])) * n * 0.99).astype("int64")],
    ]


def random_rhs(seed, n):
    def rhs(t, y, p):
        rng = np.random.default_rng(seed)
        pool, moves = [y, p, y * p[0] + pt.sin(t)], rearrangements(n, rng)
        for _ in range(12):
            a, b = pool[-1], pool[rng.integers(len(pool))]
            made = rng.choice([rng.choice(UNARY), rng.choice(moves)])(a)
            pool.append(rng.choice(BINARY)(made, b) if rng.random() < 0.5 else made)
        return pt.tanh(pool[-1] / 4) + 0.1 * y * p

    return rhs


def compare_one_step(rhs, n, mode=PYTHON, seed=0):
    """An Euler step of length one is `y + rhs`, which PyTensor can compute by itself."""
    y0, p, weights = np.random.default_rng(seed).normal(size=(3, n))
    y, q = pt.vector(shape=(n,)), pt.vector(shape=(n,))

    def evaluate(result, mode):
        outputs = [result, *pt.grad(result @ weights, [y, q], disconnected_inputs="ignore")]
        return pytensor.function([y, q], outputs, mode=mode)(y0, p)

    ours = pmp.ODE(rhs, y, [1.5], t0=0.5, args=(q,), method=pmp.Euler(step=1)).solve()[0]
    expected = evaluate(y + rhs(pt.constant(0.5, dtype="float64"), y, q), PYTHON)
    np.testing.assert_allclose(evaluate(ours, mode), expected, rtol=1e-9, atol=1e-11)


@pytest.fixture
def never_through_numba(monkeypatch):
    monkeypatch.setattr(functions, "call_through_numba", lambda *_: pytest.fail("not lowered"))


@pytest.mark.usefixtures("never_through_numba")
@pytest.mark.parametrize(("seed", "n"), list(enumerate([3, 5, 14, 37, 131] * 3)))
def test_random_graphs_lower_exactly(seed, n):
    compare_one_step(random_rhs(seed, n), n, seed=seed)


@pytest.mark.parametrize("seed", [20, 21])
def test_random_graphs_agree_when_they_cannot_be_lowered(seed):
    rhs = random_rhs(seed, 4)
    compare_one_step(lambda t, y, p: rhs(t, y, p) + 1e-3 * pt.cumsum(y), 4, seed=seed)


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_random_graphs_agree_under_jax(seed):
    n = [3, 5, 14][seed]
    compare_one_step(random_rhs(seed, n), n, mode="JAX", seed=seed)


def test_linear_algebra_and_special_functions_run_through_numba():
    def rhs(t, y, p):
        return pt.linalg.solve(pt.diag(2 + p**2) + pt.outer(y, y), pt.gammaln(1 + y**2))

    compare_one_step(rhs, 3)


@pytest.mark.usefixtures("never_through_numba")
def test_pymc_math_and_distributions_lower():
    def rhs(t, y, p):
        bump = pt.exp(pm.logp(pm.Normal.dist(p, 1 + y**2), t))
        return pm.math.invlogit(y) * bump + pm.math.dot(p, y) + pm.math.logsumexp(y)

    compare_one_step(rhs, 3)


def test_the_vectorised_exponential_over_its_whole_range():
    x = np.r_[np.linspace(-750, 712, 4001), np.linspace(-1, 1, 1001), -np.inf, np.inf, np.nan]
    p = pt.vector(shape=x.shape)
    rhs = lambda t, y: pt.switch(pt.exp(p) < 1e300, pt.exp(p), pt.isnan(pt.exp(p)) - 2.0)  # noqa: E731
    found = (
        pmp.ODE(rhs, np.zeros_like(x), [1], method=pmp.Euler(step=1))
        .solve()
        .eval({p: x}, mode=PYTHON)
    )
    with np.errstate(over="ignore"):
        expected = np.where(np.exp(x) < 1e300, np.exp(x), np.isnan(x) - 2.0)
    np.testing.assert_allclose(found[0], expected, rtol=5e-16, atol=1e-323)
