"""Posterior means where one sharp mode hides among hundreds of chance fits, as for a frequency.

Run `python -m benchmarks.sharp_modes [SEEDS]`. Each case is solved with the noise level known and
unknown. The answer is by the trapezoidal rule, around the true parameters and their relabellings.
"""

import sys
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import optimize, special, stats

import pymc_probnum as pmp

from .timing import print_table
from .trust import verdict

TIMES = np.sort(np.random.default_rng(9).uniform(0, 30, 60))
CHANNELS = np.linspace(0, 100, 400)
FREQUENCY, NOISE_PRIOR = stats.lognorm(1), stats.halfnorm()
RTOL, NOISE = 1e-3, 0.2


class Case(NamedTuple):
    forward: Callable[[np.ndarray], np.ndarray]
    priors: list
    truths: list[tuple[float, float]]  # the range of each true parameter
    is_symmetric: bool = False


CASES = {
    "A frequency in the prior's tail": Case(lambda x: np.sin(x * TIMES), [FREQUENCY], [(6, 20)]),
    "A period, log-uniform": Case(
        lambda x: np.sign(s := np.sin(2 * np.pi * TIMES / x)) * s**2,
        [stats.loguniform(0.05, 50)],
        [(0.1, 1)],
    ),
    "A narrow line in a spectrum": Case(
        lambda x: 2 * np.exp(-(((CHANNELS - x) / 0.3) ** 2)), [stats.uniform(0, 100)], [(1, 99)]
    ),
    "Frequency and amplitude": Case(
        lambda x: x[:, 1:] * np.sin(x[:, :1] * TIMES),
        [FREQUENCY, stats.lognorm(0.7)],
        [(3, 15), (0.7, 1.5)],
    ),
    "Two frequencies": Case(
        lambda x: np.sin(x[:, :1] * TIMES) + np.sin(x[:, 1:] * TIMES),
        [FREQUENCY] * 2,
        [(1, 4), (5, 12)],
        is_symmetric=True,
    ),
    "A chirp": Case(
        lambda x: np.sin(x[:, :1] * TIMES + x[:, 1:] * TIMES**2),
        [FREQUENCY, stats.norm(0, 0.1)],
        [(1, 8), (-0.15, 0.15)],
    ),
    "Frequency, amplitude and phase": Case(
        lambda x: x[:, 1:2] * np.sin(x[:, :1] * TIMES + x[:, 2:]),
        [FREQUENCY, stats.lognorm(0.7), stats.uniform(-np.pi, 2 * np.pi)],
        [(3, 15), (0.7, 1.5), (-2, 2)],
    ),
}


def exact_mean(case, data, truth, is_known):
    fit = optimize.least_squares(lambda x: case.forward(x[None])[0] - data, truth)
    root = NOISE * np.linalg.cholesky(np.linalg.inv(fit.jac.T @ fit.jac))
    nodes = np.meshgrid(*[np.linspace(-9, 9, 25)] * len(truth))
    x = fit.x + np.reshape(nodes, (len(truth), -1)).T @ root.T
    x = np.vstack([x, x[:, ::-1]]) if case.is_symmetric else x
    sigma = np.array([NOISE]) if is_known else NOISE * np.geomspace(0.4, 2.5, 60)
    squares = ((case.forward(x) - data) ** 2).sum(axis=1)[:, None]
    logs = sum(prior.logpdf(x[:, [j]]) for j, prior in enumerate(case.priors))
    logs = logs + NOISE_PRIOR.logpdf(sigma) - (len(data) - 1) * np.log(sigma)
    return special.softmax(logs - squares / sigma**2 / 2).sum(axis=1) @ x[:, 0]


def trial(case, is_known, seed):
    rng = np.random.default_rng(seed)
    truth = np.array([rng.uniform(*ends) for ends in case.truths])
    data = rng.normal(case.forward(truth[None])[0], NOISE)
    sigma = NOISE if is_known else NOISE_PRIOR
    problem = pmp.InverseProblem(case.forward, case.priors, sigma=sigma, qoi=lambda x: x[:, 0])
    result, exact = problem.posterior_mean(data, rtol=RTOL), exact_mean(case, data, truth, is_known)
    return verdict(result, abs(result.value - exact), RTOL * exact, result.error, 1e-6 * exact)


def summary(name, is_known, seeds):
    trials = (trial(CASES[name], is_known, seed) for seed in range(seeds))
    converged, excess, solves = map(np.array, zip(*trials, strict=True))
    failed = ~(excess <= 1)
    counts = converged.sum(), (converged & failed).sum(), (~converged & failed).sum()
    return name, "known" if is_known else "unknown", seeds, *counts, f"{np.median(solves):,.0f}"


def main(seeds=6):
    warnings.simplefilter("ignore", pmp.ConvergenceWarning)
    header = ["case", "noise", "runs", "converged", "of these, wrong", "others beyond .error"]
    rows = (summary(name, is_known, seeds) for name in CASES for is_known in (False, True))
    print_table([*header, "median solves"], rows)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
