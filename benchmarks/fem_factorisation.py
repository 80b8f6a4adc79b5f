"""The tiled Cholesky factorisation and its ordering, against SciPy's LAPACK and SuperLU.

    python -m benchmarks.fem_factorisation [WORD ...]    # the cases whose names hold any of them

Each time is for what a gradient needs: one factorisation and two solves, on one thread.
"""

import sys
from unittest.mock import patch

import numpy as np
import pytensor
import pytensor.tensor as pt
import skfem
from pytensor.compile.mode import Mode
from scipy import sparse
from scipy.linalg.lapack import dpbtrf, dpbtrs
from scipy.sparse.linalg import splu
from skfem.models import laplace
from threadpoolctl import threadpool_limits

import pymc_probnum as pmp
from benchmarks.fem import CASES, SUPERLU_OPTIONS
from benchmarks.timing import duration, print_table, race, ratio
from pymc_probnum.linalg import ordering, tiling
from pymc_probnum.linalg.sparse_solve import System

PYTHON = Mode("py", None)


def tiled(equation, orders):
    """Our kernels, in the cheapest of these orders."""
    pattern, free = equation.space.pattern, np.flatnonzero(equation.free)
    with patch.object(tiling, "candidates", lambda *_: orders):
        system = System(pattern, free, equation.space.basis.doflocs)
    entries, values = pt.dvector(), equation.operator().eval(mode=PYTHON)
    solution = system.solve(entries, np.ones((2, pattern.size)))
    solve = pytensor.function([entries], solution, mode=PYTHON, trust_input=True)
    return lambda: solve(values)[0, free]


def banded(matrix, orders):
    """LAPACK, in whichever order has the narrowest band."""
    lower = (sparse.tril(matrix[order][:, order], format="coo") for order in orders)
    lower = min(lower, key=lambda m: (m.row - m.col).max())
    band = np.zeros(((lower.row - lower.col).max() + 1, matrix.shape[0]), order="F")
    band[lower.row - lower.col, lower.col] = lower.data
    loads = np.ones((matrix.shape[0], 2), order="F")
    return lambda: dpbtrs(dpbtrf(band, lower=True)[0], loads, lower=True)[0][:, 0]


def superlu(matrix, order):
    loads = np.ones((matrix.shape[0], 2))
    return lambda: splu(matrix, order, **SUPERLU_OPTIONS).solve(loads)[:, 0]


def row(name):
    basis = skfem.Basis(*CASES[name]())
    equation = pmp.Diffusion(basis, coefficient=pytensor.shared(1.0)).equation
    free = np.flatnonzero(equation.free)
    graph = equation.space.pattern.graph()[free][:, free]
    orders = list(ordering.candidates(graph, basis.doflocs[:, free], tiling.SIDE))
    bands = orders[1:] if basis.mesh.dim() > 1 else orders
    # Minimum degree breaks ties by the numbering, and is far slower from a random one.
    matrix = sparse.csc_array(laplace.assemble(basis)[free][:, free])
    renumbered = matrix[bands[-1]][:, bands[-1]]
    dissection = ordering.nested_dissection(graph, basis.doflocs[:, free], tiling.SIDE)
    dissection = dissection[dissection != ordering.PADDING]
    calls = {
        "ours": tiled(equation, orders),
        "dpbtrf": banded(matrix, bands),
        "MMD": superlu(renumbered, "MMD_AT_PLUS_A"),
        "COLAMD": superlu(renumbered, "COLAMD"),
        "dissection": superlu(matrix[dissection][:, dissection], "NATURAL"),
        "ours, banded": tiled(equation, bands),
    }
    sums = [call().sum() for call in calls.values()]
    np.testing.assert_allclose(sums, sums[0], rtol=1e-5)
    times = race(calls, rounds=1 if basis.N > 1e5 else 3)
    ours = times.pop("ours")
    return name, f"{len(free):,}", duration(ours), *(ratio(t / ours) for t in times.values())


if __name__ == "__main__":
    words = sys.argv[1:] or [""]
    names = [name for name in CASES if "function" not in name and any(w in name for w in words)]
    peers = "dpbtrf", "SuperLU, MMD", "COLAMD", "our dissection", "our tiles, in a band"
    with threadpool_limits(1):
        print_table(["mesh", "unknowns", "ours", *peers], map(row, names))
