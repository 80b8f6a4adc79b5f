import numpy as np
import pytest
from scipy import sparse

from pymc_probnum.compiler.functions import placeholder
from pymc_probnum.linalg.elimination import Elimination
from pymc_probnum.linalg.lu_layouts import Looped, Mixed, WrittenOut
from pymc_probnum.linalg.sparse_lu import SparseFactor, SparseLU, SparseSolve
from tests.compiler.support import compiled


def solutions(matrices, b, layout):
    """Of each matrix and of its transpose, under the plan for the pattern that they share."""
    rows, columns = np.any(matrices, axis=0).nonzero()
    plan = Elimination.plan(b.shape[1], rows, columns, rows == columns)
    solver = SparseLU(plan, is_network=layout is Mixed)
    assert type(solver.layout) is layout
    entries, load = placeholder(len(rows)), placeholder(b.shape[1])
    factors = SparseFactor(solver)(entries)
    graphs = [SparseSolve(solver, flag)(*factors, load) for flag in (False, True)]
    return compiled([entries, load], graphs)(matrices[:, rows, columns], b)


@pytest.mark.parametrize("has_diagonal", [True, False])
@pytest.mark.parametrize(("n", "layout"), [(12, WrittenOut), (80, Mixed), (150, Looped)])
def test_poor_pivots_and_wild_units_never_give_a_wrong_solution(n, layout, has_diagonal):
    rng = np.random.default_rng(n)
    ring = np.roll(np.eye(n), 1, 1)
    pattern = (rng.random((n, n)) < 2 / n) + ring + ring.T + np.eye(n) > 0
    matrices = pattern * rng.normal(size=(24, n, n))
    diagonals = np.einsum("kii->ki", matrices)
    diagonals[:4] += 10
    for k, size in enumerate(4 * [0.0, 1e-17, 1e-12, 1e-8, 1e-5], 4):
        diagonals[k, rng.choice(n, 3 if k < 14 else n // 3)] = size
    if not has_diagonal:
        diagonals[:, :: n // 3] = 0
    b = rng.normal(size=(24, n))
    units = np.where(np.arange(24)[:, None] < 4, 10.0 ** rng.uniform(-30, 30, (24, n)), 1.0)
    scaled = units[:, :, None] * matrices / units[:, None, :] if has_diagonal else matrices
    units = units if has_diagonal else 1.0

    plain, _ = solutions(scaled, units * b, layout)
    _, transposed = solutions(matrices, b, layout)
    for found, a in [(plain / units, matrices), (transposed, matrices.mT)]:
        expected = np.linalg.solve(a, b[..., None])[..., 0]
        errors = abs(found - expected).max(axis=1) / abs(expected).max(axis=1)
        is_exact = errors < 1e-13 * np.linalg.cond(a)
        # Where a third of the pivots are poor, it may give up.
        assert is_exact[:14].all() and (is_exact | np.isnan(found).all(axis=1)).all()


def test_a_singular_matrix_gives_no_finite_solution():
    matrix = np.eye(8, k=1) + np.eye(8, k=-1) + np.diag([-1.0, *[-2] * 6, -1])
    for found in solutions(matrix[None], np.ones((1, 8)), WrittenOut):
        assert not np.isfinite(found).any()


def test_the_order_keeps_a_grid_and_an_arrow_sparse():
    line = sparse.diags_array([1.0, 1, 1], offsets=[-1, 0, 1], shape=(50, 50))
    arrow = sparse.lil_array(sparse.eye_array(2500))
    arrow[0, :] = arrow[:, 0] = 1
    for matrix, most in [(sparse.kronsum(line, line), 40_000), (arrow, 2499)]:
        rows, columns = (x.astype(int) for x in matrix.nonzero())
        assert Elimination.plan(2500, rows, columns, rows == columns).later.nnz <= most
