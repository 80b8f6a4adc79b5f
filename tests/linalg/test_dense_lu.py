import numpy as np
import pytest

from pymc_probnum.compiler.functions import placeholder
from pymc_probnum.linalg import dense_lu
from tests.compiler.support import compiled


def solve_graphs(matrix, b, rows):
    factors = dense_lu.Factor()(matrix)
    return [dense_lu.Solve(flag)(*factors, x) for x in (b, rows) for flag in (False, True)]


@pytest.mark.parametrize("n", [1, 2, 3, 10, 11, 12, 41])
def test_dense_banded_and_permuted_systems_match_lapack(n):
    rng = np.random.default_rng(n)
    dense = rng.normal(size=(n, n))
    banded = np.triu(np.tril(dense, 1), -2) + np.eye(n)
    scattered = np.diag(np.diag(dense))[rng.permutation(n)] + dense * (rng.random((n, n)) < 0.05)
    matrices = np.array([dense, banded, banded + np.eye(n, k=n - 1), scattered])
    inputs = [placeholder(n, n), placeholder(n), placeholder(2, n)]
    b = rng.normal(size=(4, 2, n))
    found = compiled(inputs, solve_graphs(*inputs))(matrices, b[:, 0], b)
    plain, transposed = (np.linalg.solve(a, b.mT).mT for a in (matrices, matrices.mT))
    for ours, expected in zip(
        found, [plain[:, 0], transposed[:, 0], plain, transposed], strict=True
    ):
        np.testing.assert_allclose(ours, expected, rtol=1e-8, atol=1e-11)
