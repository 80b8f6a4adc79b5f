"""Does the default noise hold the truth for each kind of PDE, on a mesh where a plain fit does not?

python -m benchmarks.pde_coverage [WORD ...]    # the cases whose names hold any of the words
"""

import sys

import numpy as np
import pytensor.tensor as pt

import pymc_probnum as pmp
from benchmarks import equations
from benchmarks.mesh_coverage import NOISE_LEVELS, Linearised, plain, under
from benchmarks.mesh_problems import TRUTH, Problem
from benchmarks.timing import print_table

DATASETS = 200
SPREAD = 0.15  # the prior's sd of each parameter's logarithm
CASES = {
    "Conductivity exp(u), 6 x 6": (equations.conduction, 6),
    "Advection, 6 x 6": (equations.advection, 6),
    "Helmholtz, 12 x 12": (equations.helmholtz, 12),
    "Elasticity, 5 x 5": (equations.elasticity, 5),
    "Elasticity, 3 x 3 x 3": (equations.solid, 3),
    "Fisher-KPP, 16 elements and steps": (equations.fisher, 16),
}


def fits(name, level):
    """The coverage, sd and error of the plain fit and of the inflated one, at this noise level."""
    equation, n = CASES[name]
    problem = Problem(name, lambda theta: equation(pt.exp(SPREAD * (theta - TRUTH)), n)[0])
    exact = equation(np.ones(4), n)[1]
    ways = plain, under(pmp.LocalErrorNoise(), exact, level)
    return [Linearised.of(problem, way).fit(exact, level * exact.std(), DATASETS) for way in ways]


def row(name):
    yield name
    for level in NOISE_LEVELS:
        (plainly, _, plain_error), (covers, sd, error) = fits(name, level)
        yield from (f"{covers:.0%} ({plainly:.0%})", f"{sd / error:.1f}")
        yield f"{error / plain_error:.2f}"


if __name__ == "__main__":
    names = [name for name in CASES if any(word in name for word in sys.argv[1:] or [""])]
    columns = "coverage (plain)", "sd / error", "error / plain's"
    header = ["", *(f"{level:.1%}: {column}" for level in NOISE_LEVELS for column in columns)]
    print_table(header, map(row, names))
