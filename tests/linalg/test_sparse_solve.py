import signal

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import sparse
from scipy.spatial import KDTree

from pymc_probnum.linalg import ordering, tiling
from pymc_probnum.linalg.sequential_logp import SequentialLogp, SequentialLogpVJP
from pymc_probnum.linalg.sparse_ops import Pattern, by_element, product
from pymc_probnum.linalg.sparse_solve import System
from tests.fem.helpers import PYTHON, function, grid, value


def neighbours(x, radius):
    columns, rows = KDTree(x.T).query_pairs(radius, output_type="ndarray").T
    return Pattern(x.shape[1], rows, columns)


def dense(pattern, entries):
    matrix = np.zeros((pattern.size, pattern.size))
    matrix[pattern.rows, pattern.columns] = entries[pattern.size :]
    matrix += matrix.T
    return matrix + np.diag(entries[: pattern.size] - matrix.sum(axis=1))


@pytest.mark.parametrize("seed", range(12))
def test_every_order_solves_coupled_steps_on_a_random_graph_as_numpy_does(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    dim, size = 1 + seed % 3, int(np.exp(rng.uniform(1, 6.5)))
    x = rng.uniform(size=(dim, size)).round(1 if seed > 8 else 9)  # the last have equal points
    pattern = neighbours(x, size ** (-1 / dim) * 1.5)
    entries = np.r_[rng.uniform(0.1, 1, size), -rng.lognormal(size=len(pattern.rows))]
    coupling, loads = rng.normal(size=len(entries)), rng.normal(size=(3, size))
    free = np.flatnonzero(rng.uniform(size=size) < 0.9)

    expected = np.zeros((4, size))
    for step, load in enumerate(loads):
        load = load + dense(pattern, coupling) @ expected[step]
        expected[step + 1, free] = np.linalg.solve(
            dense(pattern, entries)[free][:, free], load[free]
        )
    graph = pattern.graph()[free][:, free]
    for order in ordering.candidates(graph, x[:, free], tiling.SIDE):
        monkeypatch.setattr(tiling, "candidates", lambda *_, order=order: [order])
        solution = System(pattern, free, x).solve(entries, loads, coupling)
        np.testing.assert_allclose(value(solution), expected[1:], atol=1e-10 * abs(expected).max())


def test_the_factor_of_a_grid_grows_like_n_log_n():
    def entries_per_unknown(side):
        x = grid(np.arange(float(side)))
        return System(neighbours(x, 1.5), np.arange(side**2), x).tiling.length / side**2

    assert entries_per_unknown(200) < 1.3 * entries_per_unknown(100)  # a band's would double


def test_a_factor_too_large_to_store_is_refused(monkeypatch):
    monkeypatch.setattr(tiling, "MAX_FACTOR_BYTES", 1e4)
    x = grid(np.arange(20.0))
    with pytest.raises(ValueError, match=r"400 unknowns.*coarser mesh"):
        System(neighbours(x, 1.5), np.arange(400), x)


def calls_of_every_kernel():
    x, matrix = pt.dmatrix(shape=(2, 5)), sparse.random_array((5, 4), density=0.5, rng=0)
    locations = np.arange(5.0)[None]
    pattern, entries = neighbours(locations, 1), pt.constant(np.r_[np.ones(5), -np.ones(4)])
    multiplied = pattern.multiply(entries, x)
    outer = multiplied.owner.op.gradients(multiplied.owner.inputs, multiplied, x)[0]
    outputs = [
        product(x, matrix.tocsr()),
        product(x, matrix.tocsc()),
        by_element(x, np.ones((1, 2, 5))),
        multiplied,
        outer,
        System(pattern, np.arange(5), locations).solve(entries, x, entries),
        SequentialLogp()(x[0], x[0], x[0], x),
        SequentialLogpVJP()(x[0], x[0], x[0], x, x[0]),
    ]
    for output in outputs:
        yield (
            output.owner.op,
            pytensor.function([x], output.owner.inputs, mode=PYTHON, on_unused_input="ignore")(
                np.ones((2, 5))
            ),
        )


def test_kernels_refuse_an_array_of_another_length():
    for op, arrays in calls_of_every_kernel():
        assert np.isfinite(op.run(*arrays)).all()
        n_fixed = 0 if op.n_differentiable is None else len(arrays) - op.n_differentiable
        for position in range(n_fixed, len(arrays)):
            array = arrays[position]
            for wrong in array[..., 1:], np.concatenate([array, array], axis=-1):
                with pytest.raises(ValueError, match="no longer has the length"):
                    op.run(*arrays[:position], wrong, *arrays[position + 1 :])


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer's signal")
@pytest.mark.parametrize(("size", "steps"), [(1500, 1), (400, 2000)])
def test_a_signal_stops_a_long_factorisation_or_a_long_march(size, steps):
    x = np.linspace(0, 1, size)[None]
    pattern = neighbours(x, 2)  # dense
    entries = np.r_[np.ones(size), -np.ones(len(pattern.rows))]
    loads = np.ones((steps, size))
    solve = function([], System(pattern, np.arange(size), x).solve(entries, loads, entries / 2))
    solve()

    def interrupt(number, frame):
        if frame.f_code.co_name == "_poll":  # and so inside a kernel
            raise KeyboardInterrupt

    previous = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, 1e-3, 1e-3)
    try:
        with pytest.raises(KeyboardInterrupt):
            solve()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
