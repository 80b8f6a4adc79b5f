"""What ten pumping tests cost, as a multiple of one: the log-density and its gradient.

python -m benchmarks.experiments [WORD ...]    # the cases whose names hold any of the words
"""

import sys
from functools import partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import skfem
from pytensor.graph import vectorize_graph

import pymc_probnum as pmp
from benchmarks.timing import duration, print_table, race, ratio

RNG = np.random.default_rng(0)
WELLS, SENSORS = RNG.uniform(0.2, 0.8, (10, 2)), RNG.uniform(0.1, 0.9, (2, 20))
TIMES = np.arange(1, 11) / 10
METHODS = {
    "steady": None,
    "50 equal steps": pmp.ImplicitEuler(step=0.02),
    "50 growing steps": pmp.ImplicitEuler(grid=np.r_[0, np.geomspace(0.002, 1, 50)]),
}
CASES = {f"{name}, {n} x {n}": (n, method) for name, method in METHODS.items() for n in (32, 128)}


def aquifer(basis, method):
    """Its forward model, given the wells: 64 blocks of transmissivity, and one storativity."""
    theta = pm.Normal("theta", shape=65)
    i, j = (8 * basis.mesh.p[:, basis.mesh.t].mean(axis=1)).astype(int)
    terms = {"coefficient": pt.exp(theta[:64])[8 * i + j], "points": SENSORS}
    if method is None:
        return partial(pmp.Diffusion, basis, **terms)
    storage = pt.exp(theta[64])
    return partial(
        pmp.Heat, basis, capacity=storage, initial=0, times=TIMES, method=method, **terms
    )


def one(forward):
    return forward(point_sources=(WELLS[0], 1.0)).solve()


def experiments(forward):
    return forward(experiments=[{"point_sources": (well, 1.0)} for well in WELLS]).solve()


def vectorized(forward):
    rates = pt.tensor(shape=(10,))
    solution = forward(point_sources=(WELLS.T, rates)).solve()
    return vectorize_graph(solution, {rates: pt.constant(np.eye(10))})


def models(forward):
    return pt.stack([forward(point_sources=(well, 1.0)).solve() for well in WELLS])


def row(name):
    n, method = CASES[name]
    side, theta = np.linspace(0, 1, n + 1), RNG.normal(size=65)
    basis, calls = skfem.Basis(skfem.MeshTri.init_tensor(side, side), skfem.ElementTriP1()), {}
    for way in one, experiments, vectorized, models:
        with pm.Model() as model:
            solution = way(aquifer(basis, method))
            pm.Normal("y", solution, 0.05, observed=np.zeros(solution.type.shape))
        gradient = model.compile_fn([model.logp(), model.dlogp()], point_fn=False)
        calls[way.__name__] = partial(gradient, theta)
    for way in "vectorized", "models":
        np.testing.assert_allclose(calls[way]()[1], calls["experiments"]()[1], rtol=1e-8)
    times = race(calls, rounds=2 if n > 64 and method else 5)
    single = times.pop("one")
    return name, duration(single), *(ratio(seconds / single) for seconds in times.values())


if __name__ == "__main__":
    names = [name for name in CASES if any(word in name for word in sys.argv[1:] or [""])]
    header = "case", "one test", "`experiments=`", "`pt.vectorize`", "ten models"
    print_table(header, map(row, names))
