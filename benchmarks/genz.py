"""Whether `smolyak`'s `converged` and `error` can be trusted, on Genz's six families.

Run `python -m benchmarks.genz [REPEATS]`.
"""

import sys
import warnings

import numpy as np
import pandas as pd
from scipy import integrate, special, stats

import pymc_probnum as pmp

from .timing import print_table

# Each family's difficulty: the sum of its coefficients a.
SMOOTH = {"oscillatory": 4.5, "product peak": 3.6, "corner peak": 0.9, "gaussian": 3.5}
ROUGH = {"continuous": 6.0, "discontinuous": 2.0}
DIMENSIONS = (1, 2, 3, 5, 8)
TOLERANCES = (1e-2, 1e-3, 1e-4, 1e-6)


def genz(family, a, u):
    """One of Genz's test functions on the unit cube, and its integral."""
    if family == "oscillatory":
        exact = np.exp(2j * np.pi * u[0]) * np.prod(np.expm1(1j * a) / (1j * a))
        return lambda x: np.cos(2 * np.pi * u[0] + x @ a), exact.real
    if family == "product peak":
        exact = np.prod(a * (np.arctan(a * (1 - u)) + np.arctan(a * u)))
        return lambda x: np.prod(1 / (a**-2 + (x - u) ** 2), axis=1), exact
    if family == "corner peak":
        exact = integrate.quad(lambda s: np.exp(-s) * np.prod(-np.expm1(-s * a) / a), 0, 80)[0]
        return lambda x: (1 + x @ a) ** -(len(a) + 1.0), exact / special.factorial(len(a))
    if family == "gaussian":
        exact = np.prod(np.pi**0.5 / (2 * a) * (special.erf(a * (1 - u)) + special.erf(a * u)))
        return lambda x: np.exp(-((a * (x - u)) ** 2).sum(axis=1)), exact
    if family == "continuous":
        exact = np.prod((2 - np.exp(-a * u) - np.exp(-a * (1 - u))) / a)
        return lambda x: np.exp(-np.abs(x - u) @ a), exact
    ends = np.where(np.arange(len(a)) < 2, u, 1)
    return lambda x: np.exp(x @ a) * (x <= ends).all(axis=1), np.prod(np.expm1(a * ends) / a)


def sweep(family, repeats, dimensions=DIMENSIONS, max_evaluations=10_000, seed=0):
    """One row a run. `miss` is its true error over the tolerance, and `excess` over `error`."""
    rng, rows = np.random.default_rng(seed), []
    for dim in dimensions:
        for rtol in TOLERANCES * repeats:
            a = rng.uniform(0.1, 1, dim)
            f, exact = genz(family, a * (SMOOTH | ROUGH)[family] / a.sum(), rng.random(dim))
            with warnings.catch_warnings(action="ignore", category=pmp.ConvergenceWarning):
                result = pmp.smolyak(
                    f, [stats.uniform()] * dim, rtol=rtol, max_evaluations=max_evaluations
                )
            error = abs(result.value - exact)
            rounding = 1e-12 * abs(exact)  # of the closed form
            miss, excess = error / abs(rtol * exact), error / (result.error + rounding)
            rows.append((dim, rtol, result.converged, miss, excess, result.evaluations))
    return pd.DataFrame(rows, columns=["dim", "rtol", "converged", "miss", "excess", "solves"])


def summary(family, runs):
    converged, others = runs[runs["converged"]], runs[~runs["converged"]]
    return (
        family,
        len(runs),
        len(converged),
        (converged["miss"] > 1).sum(),
        f"{converged['miss'].max():.2g}" if len(converged) else "",
        (others["excess"] > 1).sum(),
        f"{others['excess'].max():.2g}" if len(others) else "",
        f"{runs['solves'].median():,.0f}",
    )


def main(repeats=10):
    header = ["family", "runs", "converged", "of these, wrong", "worst error / tolerance"]
    header += ["others beyond .error", "worst error / .error", "median solves"]
    print_table(header, (summary(family, sweep(family, repeats)) for family in SMOOTH | ROUGH))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
