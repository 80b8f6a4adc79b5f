"""Whether `converged` and `error` can be trusted on hard problems, for every estimator.

Run `python -m benchmarks.trust [SEEDS]`. Each trial draws a problem from a seed, and compares the
result with an independent answer.
"""

import sys
import warnings
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import special, stats

import pymc_probnum as pmp

from . import hard_posteriors as hard
from .hard_posteriors import NORMAL, UNIFORM, block, log_uniform
from .timing import print_table

TOLERANCES = (1e-6, 1e-2, 1e-4)


class Verdict(NamedTuple):
    """`excess` is the true error over the tolerance if converged, and otherwise over `error`."""

    converged: bool
    excess: float
    solves: int


def verdict(result, true_error, tolerance, reported, uncertainty=0.0):
    """`uncertainty` is that of the independent answer."""
    allowed = (tolerance if result.converged else reported) + uncertainty
    return Verdict(result.converged, float(np.max(true_error / allowed)), result.evaluations)


def judge(case, rtol, **options):
    """The means and the log evidence of a hard posterior."""
    result = case.problem().posterior_mean(rtol=rtol, **options)
    evidence_tolerance = min(rtol * max(100, abs(case.log_evidence)), 0.1)
    return verdict(
        result,
        np.abs(np.r_[result.log_evidence - case.log_evidence, result.value - case.mean]),
        np.r_[evidence_tolerance, rtol * np.maximum(np.abs(case.mean), 1e-3 * case.sd)],
        np.r_[result.log_evidence_error, result.error],
        1e-8 * np.r_[1, case.sd],
    )


def posterior_mean(family, seed):
    return judge(family(np.random.default_rng(seed)), TOLERANCES[seed % 3])


def small_budget(seed):
    rng = np.random.default_rng(seed)
    case = rng.choice([hard.plateau, hard.flip_flop, hard.decays, hard.tail, hard.saturation])(rng)
    return judge(case, 1e-6, max_evaluations=int(log_uniform(rng, 5, 1000)))


def awkward_function(rng):
    """A function that is easy where draws from the prior go, its priors, and its mean."""
    dim, kind, edge = rng.integers(1, 5), rng.integers(5), rng.uniform(1.5, 4)
    if kind == 0:
        tail = stats.norm.pdf(edge) - edge * stats.norm.sf(edge)
        return lambda x: 1 + x[:, 0] + np.maximum(x[:, -1] - edge, 0), [NORMAL] * dim, 1 + tail
    if kind == 1:
        mean = np.exp(0.02) + stats.norm.sf(edge)
        return lambda x: np.exp(x[:, 0] / 5) + (x[:, -1] > edge), [NORMAL] * dim, mean
    if kind == 2:
        width = 1 / edge**2
        return lambda x: 1 + (x > 1 - width).all(axis=1), [UNIFORM] * dim, 1 + (width / 2) ** dim
    if kind == 3:
        rate = edge**2 / dim
        return lambda x: np.exp(rate * x.sum(axis=1)), [NORMAL] * dim, np.exp(dim * rate**2 / 2)
    prior = [stats.expon(), stats.gamma(3), stats.lognorm(0.5), stats.beta(2, 5)][dim - 1]
    cap = prior.isf(stats.norm.sf(edge))
    mean = prior.mean() - prior.expect(lambda x: x - cap, lb=cap)
    return lambda x: np.minimum(x[:, 0], cap), [prior], mean


def prior_mean(seed):
    f, priors, exact = awkward_function(np.random.default_rng(seed))
    rtol = TOLERANCES[seed % 3]
    result = pmp.smolyak(f, priors, rtol=rtol, max_evaluations=5000)
    return verdict(result, abs(result.value - exact), rtol * exact, result.error, 1e-10 * exact)


def surrogate(seed):
    rng = np.random.default_rng(seed)
    f, priors, _ = awkward_function(rng)
    if seed % 2:
        priors, weights = (
            [rng.choice([NORMAL, UNIFORM])] * len(priors),
            rng.normal(size=len(priors)),
        )
        shape = rng.choice([np.sin, np.tanh, np.abs, special.expit])
        f = lambda x: shape(x @ weights + 0.3)  # noqa: E731
    atol = log_uniform(rng, 1e-4, 1e-1)
    result = pmp.InverseProblem(f, priors, sigma=1).surrogate(atol=atol, max_evaluations=2000)
    x = np.column_stack([prior.rvs(20_000, random_state=rng) for prior in priors])
    error = np.sqrt(np.mean((result(x) - f(x)) ** 2))
    return verdict(result, error, atol, result.error)


def average(seed):
    """The error of an average is one standard deviation, so three of them must hold it."""
    rng = np.random.default_rng(seed)
    edge, prior = rng.uniform(5, 9), stats.norm(0.3, 1)
    forward, prior, truth, sigma, box, copies = [
        (np.square, prior, 1.0, 0.05, (-5, 5), rng.integers(1, 8)),
        (np.copy, prior, 10 * edge, 0.1, (0, 100), 2),
        (np.copy, stats.lognorm(0.1), 5 * edge, 0.1, (1, 50), 1),
        (lambda x: special.expit(5 * (x - edge)), prior, edge, 0.03, (-20, 20), 1),
        (lambda x: np.sin(edge * x), prior, 0.1, 0.05, (-9, 9), rng.integers(1, 3)),
    ][seed % 5]
    data = forward(truth) + sigma * rng.normal(size=(8, copies))
    means = [block(forward, [prior], datum, sigma, [box]).mean for datum in data.ravel()]
    exact = np.reshape(means, data.shape).mean(axis=0)
    problem = pmp.InverseProblem(forward, [prior] * copies, sigma=sigma, qoi=np.copy)
    result = pmp.monte_carlo_average(problem, data, scale=0.03)
    tolerance = result.levels["tolerance"][0]
    return verdict(result, np.abs(result.value - exact), tolerance, 3 * result.error)


TRIALS = {
    **{f"posterior_mean, {name}": partial(posterior_mean, f) for name, f in hard.FAMILIES.items()},
    "posterior_mean, small budget": small_budget,
    "smolyak": prior_mean,
    "surrogate": surrogate,
    "monte_carlo_average": average,
}

QUICK = ("smolyak", "surrogate")  # these get twenty times the seeds


def summary(name, seeds):
    seeds *= 20 if name in QUICK else 1
    converged, excess, solves = map(np.array, zip(*map(TRIALS[name], range(seeds)), strict=True))
    failed = ~(excess <= 1)
    counts = converged.sum(), (converged & failed).sum(), (~converged & failed).sum()
    return name, seeds, *counts, f"{np.median(solves):,.0f}"


def main(seeds=6):
    warnings.simplefilter("ignore", pmp.ConvergenceWarning)
    header = ["trial", "runs", "converged", "of these, wrong", "others beyond .error"]
    print_table([*header, "median solves"], (summary(name, seeds) for name in TRIALS))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
