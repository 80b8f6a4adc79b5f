"""Matrices in wide instructions, and rows in vector lanes, against NumPy."""

import numpy as np
import pytensor.tensor as pt
import pytest

from pymc_probnum.compiler.functions import Function, Map, placeholder, pull_back
from tests.compiler.support import compiled

LENGTHS = [1, 2, 3, 5, 8, 13, 16, 27, 41, 77]


def run(inputs, outputs, values, shapes=None):
    return [x[0] for x in compiled(inputs, outputs, shapes)(*(x[None] for x in values))]


@pytest.mark.parametrize("seed", range(12))
def test_products_of_any_shape_and_layout(seed):
    rng = np.random.default_rng(seed)
    inputs, values, found, expected = [], [], [], []
    for _ in range(8):
        rows, inner, columns = rng.choice(LENGTHS, 3).tolist()
        factors, known = [], []
        for shape in (rows, inner), (inner, columns):
            step = rng.choice([1, -1])  # -1 stores the transpose
            inputs.append(placeholder(*shape[::step]))
            values.append(rng.normal(size=shape[::step]))
            factors.append(inputs[-1].transpose(*[0, 1][::step]))
            known.append(values[-1].transpose(*[0, 1][::step]))
        found.append(pt.dot(*factors))
        expected.append(np.dot(*known))
    for result, exact in zip(run(inputs, found, values), expected, strict=True):
        np.testing.assert_allclose(result, exact, atol=1e-12)


def test_products_in_vector_lanes():
    a, b, v = placeholder(19, 13), placeholder(13, 3), placeholder(19)
    x, y, u = (np.random.default_rng(0).normal(size=(4, *k.type.shape)) for k in (a, b, v))
    found = compiled([a, b, v], [pt.dot(a, b), pt.dot(v, a)], lanes=4)(x, y, u)
    np.testing.assert_allclose(found[0], x @ y, atol=1e-12)
    np.testing.assert_allclose(found[1], np.vecmat(u, x), atol=1e-12)


@pytest.mark.parametrize("shape", [(8, 8), (9, 21), (32, 13), (3, 70), (70, 3)])
def test_sums_of_matrices_rows_columns_and_transposes(shape):
    def formula(a, b, row, column):
        return [a * b.T + row, (a - column[:, None] * row).T, b.T, a * a + 1]

    shapes, rng = [shape, shape[::-1], shape[1:], shape[:1]], np.random.default_rng(0)
    inputs, values = [placeholder(*x) for x in shapes], [rng.normal(size=x) for x in shapes]
    for result, exact in zip(run(inputs, formula(*inputs), values), formula(*values), strict=True):
        np.testing.assert_allclose(result, exact, atol=1e-14)


@pytest.mark.parametrize("looks_up", [False, True])
@pytest.mark.parametrize("n_rows", [7, 8, 19])
def test_a_map_and_its_gradient_count_each_row_once(n_rows, looks_up):
    """An index that differs between rows cannot go in lanes."""
    shared, row, rows = placeholder(15), placeholder(15), placeholder(n_rows, 15)
    factor = shared[(row[0] > 0).astype("int64")] if looks_up else shared[0]
    function = Function([shared, row], [factor * shared * row**2])
    mapped = Map(function, [False, True], [True])(shared, rows)
    gradients = pull_back({mapped: pt.ones_like(mapped)}, [shared, rows])

    s, x = np.linspace(1, 2, 15), np.random.default_rng(0).normal(size=(n_rows, 15))
    picks = (x[:, 0] > 0) * looks_up * 1
    values, by_shared, by_rows = run([shared, rows], [mapped, *gradients], [s, x])
    np.testing.assert_allclose(values, s[picks, None] * s * x**2)
    np.testing.assert_allclose(by_rows, 2 * s[picks, None] * s * x)
    np.testing.assert_allclose(by_shared, s[picks] @ x**2 + np.bincount(picks, x**2 @ s, 15))
