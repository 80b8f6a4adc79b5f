"""Diffusion's log-density and gradient, against scikit-fem's assembly and solve (value only).

    python -m benchmarks.fem [WORD ...]    # the cases whose names hold any of the words

Each case runs in its own process, so that its peak memory is its own.
"""

import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import skfem
from scipy.sparse.csgraph import reverse_cuthill_mckee
from scipy.sparse.linalg import splu
from scipy.spatial import Delaunay
from skfem.helpers import dot, grad

import pymc_probnum as pmp
from benchmarks.processes import peak_megabytes
from benchmarks.timing import duration, print_table, race, ratio

SUPERLU_OPTIONS = {
    "diag_pivot_thresh": 0,
    "relax": 4,
    "panel_size": 8,
    "options": {"SymmetricMode": True},
}


def structured(mesh, element, dim, n):
    return mesh(*[np.linspace(0, 1, n + 1)] * dim), element()


def unstructured(n):
    """A Delaunay mesh of jittered points, numbered at random."""
    rng = np.random.default_rng(0)
    points = np.reshape(np.meshgrid(*[np.linspace(0, 1, n + 1)] * 2), (2, -1))
    jitter = ((points > 0) & (points < 1)) * rng.uniform(-0.4, 0.4, points.shape) / n
    points = np.ascontiguousarray(rng.permutation(points + jitter, axis=1))
    triangles = np.ascontiguousarray(rng.permutation(Delaunay(points.T).simplices).T)
    return skfem.MeshTri(points, triangles), skfem.ElementTriP1()


line = partial(structured, skfem.MeshLine, skfem.ElementLineP1, 1)
square = partial(structured, skfem.MeshQuad.init_tensor, skfem.ElementQuad1, 2)
cube = partial(structured, skfem.MeshTet.init_tensor, skfem.ElementTetP1, 3)
CASES = {
    "1-D, 2^10": partial(line, 2**10),
    "1-D, 2^14": partial(line, 2**14),
    "1-D, 2^18": partial(line, 2**18),
    "32 x 32 Q1": partial(square, 32),
    "32 x 32 Q1, as a function": partial(square, 32),
    "128 x 128 Q1": partial(square, 128),
    "128 x 128 Q1, as a function": partial(square, 128),
    "512 x 512 Q1": partial(square, 512),
    "512 x 512 Q1, as a function": partial(square, 512),
    "Unstructured P1, small": partial(unstructured, 100),
    "Unstructured P1, large": partial(unstructured, 512),
    "3-D, 20 x 20 x 20 P1": partial(cube, 20),
}


def block(x):
    """Which of 64 equal blocks holds each point."""
    side = round(64 ** (1 / len(x)))
    return sum((side * x[axis]).astype(int) * side**axis for axis in range(len(x)))


def peers(mesh, element, blocks, points, theta):
    """scikit-fem with all that the coefficient does not change prepared: as is, and tuned."""
    form = skfem.BilinearForm(lambda u, v, w: np.exp(theta)[blocks, None] * dot(grad(u), grad(v)))
    basis = skfem.Basis(mesh, element)
    lean = skfem.Basis(mesh, element, intorder=2 if element.maxdeg > 1 else 1)
    load = skfem.LinearForm(lambda v, w: 10 * v).assemble(basis)
    fixed, probes = basis.get_dofs(), basis.probes(points).tocsr()
    free = basis.complement_dofs(fixed)
    free = free[reverse_cuthill_mckee(form.assemble(lean)[free][:, free], symmetric_mode=True)]

    def default():
        return probes @ skfem.solve(*skfem.condense(form.assemble(basis), load, D=fixed))

    def tuned():
        matrix, u = form.assemble(lean)[free][:, free].T, np.zeros(basis.N)
        factor = splu(matrix, "MMD_AT_PLUS_A", **SUPERLU_OPTIONS)
        u[free] = factor.solve(load[free])
        return probes @ u

    return {"default": default, "tuned": tuned}


def row(name):
    mesh, element = CASES[name]()
    basis, rng = skfem.Basis(mesh, element), np.random.default_rng(0)
    blocks = block(mesh.p[:, mesh.t].mean(axis=1))
    points, theta = rng.uniform(size=(mesh.dim(), 169)), rng.normal(size=64)
    start = time.perf_counter()
    with pm.Model() as model:
        a = pt.exp(pm.Normal("theta", shape=64))
        coefficient = (lambda x: a[block(x)]) if "function" in name else a[blocks]
        solution = pmp.Diffusion(basis, coefficient=coefficient, source=10, points=points).solve()
        pm.Normal("y", solution, 0.05, observed=np.zeros(169))
    gradient = model.compile_fn([model.logp(), model.dlogp()], point_fn=False)
    logp, _ = gradient(theta)
    first = time.perf_counter() - start
    peak = peak_megabytes() * 2**20

    calls = peers(mesh, element, blocks, points, theta)
    squares = np.sum((calls["tuned"]() / 0.05) ** 2) + theta @ theta
    expected = -(squares + 233 * np.log(2 * np.pi)) / 2 - 169 * np.log(0.05)
    np.testing.assert_allclose(logp, expected, rtol=1e-5)
    calls["ours"] = partial(gradient, theta)
    times = race(calls, rounds=1 if basis.N > 1e5 else 5)
    ours = times.pop("ours")
    others = (f"{duration(seconds)} ({ratio(seconds / ours)})" for seconds in times.values())
    return name, f"{basis.N:,}", duration(ours), *others, duration(first), f"{peak / 1e9:.2f} GB"


if __name__ == "__main__":
    names = [name for name in CASES if any(word in name for word in sys.argv[1:] or [""])]
    header = "mesh", "nodes", "ours", "scikit-fem", "tuned", "build and compile", "peak memory"
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        print_table(header, pool.map(row, names))
