"""The grid's index set and the store of solves, against plain sets and dicts."""

from itertools import product

import numpy as np
from scipy import stats

from pymc_probnum.estimators.evaluations import Budget, SolveCache
from pymc_probnum.estimators.leja import uniform_rule
from pymc_probnum.estimators.point_index import PointIndex
from pymc_probnum.estimators.priors import Priors
from pymc_probnum.estimators.sparse_grid.grid import NEVER, SparseGrid


def test_points_that_differ_only_in_signs_or_order_get_their_own_numbers():
    points = np.array([*product([0.0, 1.0, -1.0, 0.5, -0.5], repeat=6)])
    index, numbers, rng = PointIndex(), {}, np.random.default_rng(0)
    for count in (1, 0, 30, 3000, 20_000):
        chosen = rng.integers(len(points), size=count)
        found, is_first = index.add(points[chosen])
        assert found.tolist() == [numbers.setdefault(i, len(numbers)) for i in chosen]
        assert {*np.flatnonzero(is_first)} == {*np.unique(chosen, return_index=True)[1]}
    assert len(index) == len(numbers)


def test_a_repeated_point_is_solved_once_and_a_failed_one_again():
    solved = []

    def f(x):
        solved.extend(x[:, 0])
        return np.where(x < 0, np.nan, 2 * x)

    budget = Budget(SolveCache({"f": f}, Priors([stats.norm()])), 100, None)
    for _ in range(2):
        values = budget(np.array([[1.0], [-1], [1], [3]]), strict=False)
        np.testing.assert_array_equal(values[:, 0], [2, np.nan, 2, 6])
    assert solved == [1, -1, 3, -1]


def test_a_block_joins_exactly_when_all_its_predecessors_are_refined():
    dim, rng = 5, np.random.default_rng(0)
    grid, unit = SparseGrid([uniform_rule()] * dim), np.eye(dim, dtype=int)
    for j in range(dim):
        grid.open(j, NEVER)

    def levels(block):
        slots = grid.slots[grid.blocks[block, 1] : grid.blocks[block + 1, 1]]
        return tuple(slots[:, 1] @ unit[slots[:, 0]])

    refined, points = {(0,) * dim}, [grid.centre[None], grid.commit()]
    for _ in range(30):
        for block in rng.permutation(grid.frontier)[:8].tolist():
            if grid.refine(block, grid.size + rng.integers(30)):
                refined.add(levels(block))
        points.append(grid.commit())
    successors = {tuple(step + index) for index in refined for step in unit}
    ready = {k for k in successors if refined >= {*map(tuple, k - unit[np.flatnonzero(k)])}}
    assert sorted(map(levels, range(1, len(grid.blocks) - 1))) == sorted(ready)

    points = np.vstack(points)
    values = rng.normal(size=(grid.size, 3))
    np.testing.assert_allclose(grid.interpolate(grid.surpluses(values), points), values, atol=1e-8)
