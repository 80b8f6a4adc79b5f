"""Generated code against PyTensor's own evaluation of the same graph."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest

from pymc_probnum.compiler import functions
from pymc_probnum.compiler.functions import placeholder, pull_back
from tests.compiler.support import compiled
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


def compare(rhs, n, seed=0):
    """The value, and the gradient along a random cotangent."""
    y0, p0, weights = np.random.default_rng(seed).normal(size=(3, n))
    y, p = placeholder(n), placeholder(n)
    result = rhs(pt.constant(0.5, dtype="float64"), y, p)
    outputs = [result, *pull_back({result: pt.constant(weights)}, [y, p])]
    found = compiled([y, p], outputs, [(n,)] * 3)([y0], [p0])
    expected = pytensor.function([y, p], outputs, mode=PYTHON)(y0, p0)
    np.testing.assert_allclose(np.concatenate(found), expected, rtol=1e-9, atol=1e-11)


@pytest.fixture
def never_through_numba(monkeypatch):
    monkeypatch.setattr(functions, "call_through_numba", lambda *_: pytest.fail("not lowered"))


@pytest.mark.usefixtures("never_through_numba")
@pytest.mark.parametrize(("seed", "n"), list(enumerate([3, 5, 14, 37, 131] * 3)))
def test_random_graphs_lower_exactly(seed, n):
    compare(random_rhs(seed, n), n, seed=seed)


@pytest.mark.parametrize("seed", [20, 21])
def test_random_graphs_agree_when_they_cannot_be_lowered(seed):
    rhs = random_rhs(seed, 4)
    compare(lambda t, y, p: rhs(t, y, p) + 1e-3 * pt.cumsum(y), 4, seed=seed)


def test_linear_algebra_and_special_functions_run_through_numba():
    def rhs(t, y, p):
        return pt.linalg.solve(pt.diag(2 + p**2) + pt.outer(y, y), pt.gammaln(1 + y**2))

    compare(rhs, 3)


@pytest.mark.usefixtures("never_through_numba")
def test_pymc_math_and_distributions_lower():
    def rhs(t, y, p):
        bump = pt.exp(pm.logp(pm.Normal.dist(p, 1 + y**2), t))
        return pm.math.invlogit(y) * bump + pm.math.dot(p, y) + pm.math.logsumexp(y)

    compare(rhs, 3)


def test_the_vectorised_exponential_over_its_whole_range():
    x = np.r_[np.linspace(-750, 712, 4001), np.linspace(-1, 1, 1001), -np.inf, np.inf, np.nan]
    p = placeholder(len(x))
    with np.errstate(over="ignore"):
        expected = np.exp(x)
    (found,) = compiled([p], [pt.exp(p)])([x])
    np.testing.assert_allclose(found[0], expected, rtol=5e-16, atol=1e-323)
