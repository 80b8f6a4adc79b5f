"""What each way of taking a posterior mean adds: hard problems, solved with it switched off.

Run `python -m benchmarks.integrators`. Each method is tried on the kind of problem that it is for.
"""

import time
import warnings
from functools import cache, partial
from unittest.mock import patch

import numpy as np
from scipy import stats

import pymc_probnum as pmp
from pymc_probnum.estimators.posterior import fitted_grids, integrate_surrogate, strategy
from pymc_probnum.estimators.posterior.integrate_surrogate import Integration
from pymc_probnum.estimators.posterior.via_surrogate import PosteriorSurrogate

from .hard_posteriors import FAMILIES, NORMAL
from .layered_diffusion import PRIORS, midpoint_pressure
from .timing import print_table

BUDGET = 30_000


def hard(family, seed):
    case = FAMILIES[family](np.random.default_rng(seed))
    return f"{family}, {len(case.priors)}", case.problem, 1e-4


def diffusion(datum, sigma, rtol):
    problem = partial(pmp.InverseProblem, midpoint_pressure, PRIORS, sigma=sigma, data=datum)
    return f"diffusion, 64, datum {datum}, noise {sigma}", problem, rtol


def regression(dim, count, sigma):
    rng = np.random.default_rng(0)
    design = rng.normal(size=(count, dim))
    data = design @ rng.normal(size=dim) + 0.3 * rng.normal(size=count)
    options = {"sigma": sigma, "qoi": np.copy, "data": data}
    problem = partial(pmp.InverseProblem, lambda x: x @ design.T, [NORMAL] * dim, **options)
    return f"regression, {dim}, {count} data", problem, 1e-6


def nothing(*_):
    return None


def no_results(*_):
    return []


def first_grid(*args, original=integrate_surrogate.fitted_grids):
    return original(*args)[:1]


def global_alone(whole, _):
    return [whole]


# What is switched off, by replacing which attribute of what; and the problems that it is tried on.
ABLATIONS = {
    "Interpolants around the modes": (
        (strategy, "_candidates", global_alone),
        [(hard, "decays", 1), (hard, "plateau", 2)],
    ),
    "Sampling an interpolant's error": (
        (PosteriorSurrogate, "correct", nothing),
        [(hard, "saturation", 3)],
    ),
    "The race of fitted grids": (
        (integrate_surrogate, "fitted_grids", first_grid),
        [(hard, "product of rates", 4)],
    ),
    "Grid given the noise": (
        (fitted_grids, "given_noise", no_results),
        [(regression, 8, 40, stats.halfnorm())],
    ),
    "Grid in the Laplace frame": (
        (fitted_grids, "rotated", no_results),
        [(regression, 9, 3, 0.3)],
    ),
    "Grid along a ridge": (
        (fitted_grids, "along_ridge", no_results),
        [(diffusion, 6.3, 0.01, 1e-6)],
    ),
    "Grid along the axes": ((fitted_grids, "along_axes", no_results), [(diffusion, 20, 1, 1e-8)]),
    "Grid on each mode": (
        (Integration, "by_mode", no_results),
        [(hard, "squares", 1)],
    ),
    "Lattice": (
        (Integration, "lattices", no_results),
        [(hard, "skewed", 1)],
    ),
    "Subdivision": ((Integration, "cells", no_results), [(hard, "banana", 0)]),
    "Longer importance sampling": ((Integration, "samples", no_results), [(hard, "skewed", 3)]),
    "Tempering": (
        (integrate_surrogate, "temper", nothing),
        [(hard, "ring", 1)],
    ),
}


def solve(build, *args):
    """The problem's name; and the largest error over the largest mean, the solves and seconds."""
    name, problem, rtol = build(*args)
    start = time.process_time()
    result = problem().posterior_mean(rtol=rtol, max_evaluations=BUDGET)
    seconds, error = time.process_time() - start, np.max(result.error) / np.abs(result.value).max()
    verdict = "converged" if result.converged else f"error {error:.0e}"
    return name, f"{verdict}; {result.evaluations:,}; {seconds:.1f} s"


def rows():
    with_everything = cache(solve)
    for method, (replacement, problems) in ABLATIONS.items():
        for problem in problems:
            name, result = with_everything(*problem)
            with patch.object(*replacement):
                yield method, name, result, solve(*problem)[1]


def main():
    warnings.simplefilter("ignore", pmp.ConvergenceWarning)
    print_table(["method", "problem, parameters", "with it; solves; time", "without"], rows())


if __name__ == "__main__":
    main()
