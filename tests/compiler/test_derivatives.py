"""Terms and sparsity patterns, against PyTensor's own derivatives."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.gradient import disconnected_grad
from pytensor.sparse import structured_dot
from pytensor.tensor.signal import convolve1d
from scipy import sparse

from pymc_probnum.compiler.functions import Function, placeholder, shaped
from pymc_probnum.compiler.scalar_function import ScalarFunction, as_scalars
from pymc_probnum.compiler.sparsity import TooDense, sparsity
from pymc_probnum.ode.step.pushforward import pushforward
from tests.compiler.support import compiled
from tests.support import PYTHON

N = 12
BAND = np.eye(N, k=2) - 2 * np.eye(N)
PICKS = np.array([3, 3, 0, 7, 11, 5, 1, 1, 2, 9, 8, 4])
GRAPHS = {
    "periodic": lambda y: pt.roll(y, 1) * pt.exp(pt.roll(y, -2)),
    "grid": lambda y: pt.diff(pt.pad(y.reshape((3, 4)), ((0, 0), (1, 1))), 2, axis=1).ravel(),
    "set": lambda y: y[::3].set(y[1:5] ** 2)[-1].inc(y.sum()),
    "edges": lambda y: pt.zeros(N)[PICKS].inc(y * y[PICKS[::-1]] / (1 + y[0])),
    "dense constant": lambda y: BAND @ pt.sin(y) + y @ BAND,
    "sparse constant": lambda y: structured_dot(sparse.csr_matrix(BAND), y[:, None] ** 3).ravel(),
    "mask": lambda y: (BAND * y).sum(axis=1) + pt.switch(PICKS > 4, y[::-1], 0.0),
    "blocks": lambda y: (y[:4].reshape((2, 2)) @ y.reshape((2, 6))).ravel(),
    "stencil": lambda y: convolve1d(y, np.array([1.0, -2, 3]), mode="same"),
    "species": lambda y: pt.stack([y[6:] * y[:6], pt.full((6,), y[1:4].prod())], axis=1).ravel(),
}


def true_jacobian(y, result, point):
    seed = result.type()
    gradient = pytensor.grad(None, y, known_grads={result: seed})
    pull = pytensor.function([y, seed], gradient, mode=PYTHON, on_unused_input="ignore")
    return np.array([pull(point, row) for row in np.eye(*result.type.shape)])


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x == "grid")) for x in GRAPHS]
)
def test_the_pattern_is_that_of_the_jacobian(name):
    y, point = placeholder(N), np.random.default_rng(0).uniform(1, 2, N)
    result = shaped(GRAPHS[name](y), (N,))
    expected = true_jacobian(y, result, point) != 0
    np.testing.assert_array_equal(sparsity([y], result, 0).toarray(), expected)
    if isinstance(function := as_scalars(Function([y], [result])), ScalarFunction):
        np.testing.assert_array_equal(function.sparsity(0), expected)


def test_an_op_without_a_rule_couples_all_that_it_reads():
    y = placeholder(N)
    pattern = sparsity([y], pt.concatenate([pt.cumsum(y[:4]), y[4:]]), 0).toarray()
    assert pattern[:4, :4].all() and pattern.sum() == 16 + 8
    with pytest.raises(TooDense):
        sparsity([y := placeholder(10_000)], y - y.mean(), 0)


def test_a_shape_that_depends_on_data_gives_no_pattern():
    y, k = placeholder(N), placeholder()
    count = k.astype(int)
    shifted = shaped(pt.concatenate([pt.zeros(N - count), y[:count]]), (N,))
    with pytest.raises(TooDense):
        sparsity([y, k], shifted, 0)


def random_expressions(y, n_nodes, rng):
    rules = [
        lambda a, b: a * b,
        lambda a, b: (a + b + 0.5) / 3,
        lambda a, b: a / (1 + b**2),
        lambda a, b: pt.exp(-abs(a - b)),
        lambda a, b: pt.tanh(a) * disconnected_grad(b),
        lambda a, b: pt.sigmoid(a) ** pt.cos(b) / 2,
        lambda a, b: pt.switch(a > 0.4, pt.maximum(a, b), pt.log1p(b * b)),
    ]
    pool = list(y)
    for rule in rng.choice(rules, n_nodes):
        pool.append(rule(pool[-1], pool[rng.integers(len(pool))]))
    return pt.stack([pt.add(*pool[i::N]) for i in range(N)])


def test_long_expressions_have_pytensors_derivatives_in_every_mode():
    rng, y, seed = np.random.default_rng(1), placeholder(N), placeholder(N)
    result, point, v = random_expressions(y, 70, rng), *rng.uniform(0.2, 1, (2, N))
    function = as_scalars(Function([y], [result]))
    assert isinstance(function, ScalarFunction)
    graphs = [*pushforward(function, [0])(y, seed), function.adjoint(y, seed)]
    found = compiled([y, seed], [*graphs, function.jacobian(0)(y)])(point[None], v[None])
    jacobian = true_jacobian(y, result, point)
    expected = [result.eval({y: point}, mode=PYTHON), jacobian @ v, v @ jacobian, jacobian]
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours[0], theirs, rtol=1e-10, atol=1e-13)


def test_an_untaken_branch_has_no_gradient_however_far_away_it_is_written():
    y, seed = placeholder(2), placeholder()
    far = pt.sqrt(y[0])
    for _ in range(450):
        far = pt.sin(far)
    function = as_scalars(Function([y], [pt.switch(y[0] > 0, far, y[1])]))
    (found,) = compiled([y, seed], [function.adjoint(y, seed)])([[-1.0, 2.0]], [1.0])
    np.testing.assert_array_equal(found, [[0, 1]])
