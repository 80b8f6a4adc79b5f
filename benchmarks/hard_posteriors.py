"""Seeded families of hard posteriors, each with an answer that owes nothing to the estimators.

Most are products of blocks of one or two parameters, and each block is integrated on a dense grid.
Where the priors are standard normal the parameters are then rotated, which hides the product.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from scipy import linalg, special, stats

import pymc_probnum as pmp

NORMAL, UNIFORM = stats.norm(), stats.uniform(-1, 2)
TIMES = np.linspace(0.2, 6, 10)
PRIORS = {
    "norm": stats.norm(1, 2),
    "lognorm": stats.lognorm(0.1),
    "expon": stats.expon(),
    "gamma": stats.gamma(30, scale=0.1),
    "halfnorm": stats.halfnorm(),
    "invgamma": stats.invgamma(20, scale=20),
    "weibull_min": stats.weibull_min(3),
    "gumbel_r": stats.gumbel_r(),
    "logistic": stats.logistic(),
    "laplace": stats.laplace(),
    "t": stats.t(30),
    "cauchy": stats.cauchy(),
    "pareto": stats.pareto(50),
    "truncnorm": stats.truncnorm(-1, np.inf),
    "beta": stats.beta(2000, 1000),
    "triang": stats.triang(0.3),
    "uniform": UNIFORM,
}


@dataclass(frozen=True)
class Case:
    """An inverse problem, the posterior mean and sd of its parameters, and its log evidence."""

    forward: Callable
    priors: list
    data: np.ndarray
    sigma: np.ndarray
    mean: np.ndarray
    sd: np.ndarray
    log_evidence: float

    def problem(self):
        return pmp.InverseProblem(
            self.forward, self.priors, sigma=self.sigma, qoi=lambda x: x, data=self.data
        )


def logpdf(prior, x):
    if prior.dist.name == "laplace":  # SciPy's takes the logarithm of a density that underflows
        return prior.logpdf(prior.mean()) - np.abs(x - prior.mean()) * 2**0.5 / prior.std()
    return prior.logpdf(x)


def block(forward, priors, data, sigma, box):
    """A case of one or two parameters, by Gauss rules on the cells of `box` that hold any mass."""
    data, dim = np.atleast_1d(np.asarray(data, float)), len(box)
    sigma = np.broadcast_to(sigma, data.shape)

    @np.errstate(all="ignore")
    def logp(x):
        misfit = (((forward(x).reshape(len(x), -1) - data) / sigma) ** 2).sum(axis=1)
        return sum(logpdf(prior, x[:, j]) for j, prior in enumerate(priors)) - misfit / 2

    def tensor(points):
        return np.stack(np.meshgrid(*[points] * dim), axis=-1).reshape(-1, dim)

    low, high = np.array(box, float).T
    centres, half = (low + high)[None] / 2, (high - low) / 2
    for pieces in (20_000, 4) if dim == 1 else (300,):
        half = half / pieces
        offsets = tensor(np.arange(1 - pieces, pieces, 2)) * half
        centres = (centres[:, None] + offsets).reshape(-1, dim)
        logs = logp(centres)
        centres = centres[logs > logs.max() - 80]
    nodes, weights = map(tensor, special.roots_legendre(6))
    x = (centres[:, None] + nodes * half).reshape(-1, dim)
    logs = logp(x) + np.tile(np.log(weights * half).sum(axis=1), len(centres))
    mass = special.softmax(logs)
    mean, evidence = mass @ x, special.logsumexp(logs) - np.log(sigma * (2 * np.pi) ** 0.5).sum()
    return Case(forward, priors, data, sigma, mean, np.sqrt(mass @ (x - mean) ** 2), evidence)


def product(blocks):
    parts = [slice(*ends) for ends in pairwise(np.cumsum([0, *(len(b.priors) for b in blocks)]))]

    def forward(x):
        outputs = (b.forward(x[:, part]) for b, part in zip(blocks, parts, strict=True))
        return np.column_stack(list(outputs))

    fields = ("data", "sigma", "mean", "sd")
    joined = (np.concatenate([getattr(b, field) for b in blocks]) for field in fields)
    priors = [prior for b in blocks for prior in b.priors]
    return Case(forward, priors, *joined, sum(b.log_evidence for b in blocks))


def rotated(case, rng):
    """For standard normal priors. The sds are those of independent parameters: a scale only."""
    q = linalg.qr(rng.normal(size=(len(case.priors),) * 2))[0]
    sd = np.sqrt(q**2 @ case.sd**2)
    return replace(case, forward=lambda x: case.forward(x @ q), mean=q @ case.mean, sd=sd)


def log_uniform(rng, low, high):
    return np.exp(rng.uniform(np.log(low), np.log(high)))


def easy(rng):
    sigma = log_uniform(rng, 0.05, 1)
    return block(lambda x: x + 0.05 * x**3, [NORMAL], rng.normal(), sigma, [(-10, 10)])


def padded(case, rng, dims):
    """With easy parameters added, up to one of `dims`."""
    return product([case, *(easy(rng) for _ in range(rng.choice(dims) - len(case.priors)))])


def tail(rng, prior=None):
    """A precise datum 10 to 3,000 interquartile ranges from the prior's median."""
    prior = PRIORS[rng.choice(list(PRIORS))] if prior is None else prior
    quartile, median, upper = prior.ppf([0.25, 0.5, 0.75])
    width, (low, high) = upper - quartile, prior.support()
    distance = width * log_uniform(rng, 10, 3000)
    datum, sigma = median + rng.choice([-1, 1]) * distance, width * log_uniform(rng, 0.03, 0.5)
    box = max(min(datum, median) - 20 * width, low), min(max(datum, median) + 20 * width, high)
    # Data beyond a bound press the posterior into a thin layer, so zoom in on it.
    for _ in range(3):
        x = np.linspace(*box, 2001)
        with np.errstate(all="ignore"):
            logs = logpdf(prior, x) - ((x - datum) / sigma) ** 2 / 2
        first, last = np.flatnonzero(logs >= logs.max() - 100)[[0, -1]]
        box = x[max(first - 1, 0)], x[min(last + 1, 2000)]
    return block(np.copy, [prior], datum, sigma, [box])


def tails(rng):
    return product([tail(rng), tail(rng), easy(rng)])


def plateau(rng):
    """The likelihood is flat where the prior lives; only its tail explains the datum."""
    edge, slope = rng.choice([-1, 1]) * rng.uniform(5, 12), rng.uniform(3, 8)
    shapes = [
        lambda x: special.expit(slope * np.sign(edge) * (x - edge)),
        lambda x: np.exp(-((x - edge) ** 2)),
        lambda x: np.tanh(x) / 10 + special.expit(slope * np.sign(edge) * (x - edge)),
    ]
    return padded(block(rng.choice(shapes), [NORMAL], 0.6, 0.02, [(-20, 20)]), rng, [1, 2, 3])


def beyond_local_modes(rng):
    """x sin(x) first reaches the datum far out, past many local modes."""
    datum, prior = rng.uniform(8, 30), stats.norm(rng.normal(0, 0.05), 1)
    return padded(block(lambda x: x * np.sin(x), [prior], datum, 0.1, [(-50, 50)]), rng, [1, 2])


def squares(rng, dim=None):
    """2^dim modes."""
    dim, blocks = dim or rng.integers(2, 9), []
    for _ in range(dim):
        prior, sigma = stats.norm(rng.uniform(0, 0.5), 1), log_uniform(rng, 0.01, 0.1)
        blocks.append(block(np.square, [prior], rng.uniform(0.5, 3), sigma, [(-6, 6)]))
    return product(blocks)


def merging_modes(rng):
    """Two shallow modes, among parameters that the data hardly move."""
    blocks = [block(np.square, [stats.norm(0.2, 1)], rng.uniform(2, 4), 0.8, [(-6, 6)])]
    for _ in range(rng.integers(3, 8)):
        blocks.append(block(np.copy, [UNIFORM], rng.normal(), rng.uniform(4, 20), [(-1, 1)]))
    return product(blocks)


def periodic(rng):
    """Up to thousands of modes."""

    def one(frequency, prior):
        box = [(-1, 1) if prior is UNIFORM else (-9, 9)]
        return block(lambda x: np.sin(frequency * x + 1), [prior], rng.uniform(-1, 1), 0.05, box)

    priors = rng.choice([NORMAL, UNIFORM], rng.integers(1, 4))
    return product([one(rng.uniform(2, 20 / len(priors)), prior) for prior in priors])


def flip_flop(rng):
    """Two rates that can be swapped, under priors that differ."""

    def forward(k):
        return np.exp(-k[:, :1] * TIMES) + np.exp(-k[:, 1:] * TIMES)

    priors = [stats.lognorm(rng.uniform(0.5, 1), scale=rng.uniform(0.5, 1.2)) for _ in range(2)]
    truth, sigma = [[rng.uniform(0.25, 0.4), rng.uniform(1.2, 1.8)]], log_uniform(rng, 0.008, 0.03)
    data = forward(np.array(truth))[0] + sigma * rng.normal(size=len(TIMES))
    return padded(block(forward, priors, data, sigma, [(0.1, 3)] * 2), rng, [2, 3, 4, 6])


def banana(rng):
    bend, sigma = rng.uniform(0.1, 0.6), log_uniform(rng, 0.05, 0.3)
    case = block(
        lambda x: x[:, 1] - bend * x[:, 0] ** 2, [NORMAL] * 2, rng.normal(), sigma, [(-8, 8)] * 2
    )
    return rotated(padded(case, rng, [2, 3, 4, 6]), rng)


def ring(rng):
    centre, sigma = rng.normal(0, 0.3, 2), log_uniform(rng, 0.02, 0.2)
    box = [(c - 2, c + 2) for c in centre]
    case = block(lambda x: ((x - centre) ** 2).sum(axis=1), [NORMAL] * 2, 1.5, sigma, box)
    return rotated(padded(case, rng, [2, 3, 4]), rng)


def product_of_rates(rng):
    """Only a b is identified: a curved ridge, under skewed priors."""
    priors, sigma = [stats.lognorm(0.3), stats.gamma(20, scale=0.05)], log_uniform(rng, 0.03, 0.2)
    case = block(lambda x: x.prod(axis=1), priors, rng.uniform(0.7, 1.5), sigma, [(0, 6)] * 2)
    return padded(case, rng, [2, 3, 4, 6])


def cut_ridge(rng):
    """A straight ridge that ends at the priors' bounds."""
    weights, sigma = rng.uniform(0.4, 1, 2), log_uniform(rng, 0.01, 0.1)
    case = block(lambda x: x @ weights, [UNIFORM] * 2, rng.uniform(-0.6, 0.6), sigma, [(-1, 1)] * 2)
    return padded(case, rng, [2, 3, 4, 6])


def skewed(rng):
    """One mode that is far from Gaussian in every parameter."""
    blocks = []
    for _ in range(rng.choice([2, 3, 4, 5, 8])):
        rate, datum, sigma = rng.uniform(0.3, 0.8), rng.uniform(0.5, 2), rng.uniform(0.1, 0.5)
        blocks.append(block(lambda x, a=rate: np.exp(a * x), [NORMAL], datum, sigma, [(-10, 10)]))
    return rotated(product(blocks), rng)


def decays(rng):
    """Precise data on maps that no polynomial follows over the whole prior."""

    def forward(x):
        return x[:, :1] * np.exp(-x[:, 1:] * TIMES)

    blocks = []
    for _ in range(rng.integers(1, 4)):
        truth, sigma = rng.uniform([1, 0.3], [3, 1]), log_uniform(rng, 1e-3, 0.03)
        data = forward(truth[None])[0] + sigma * rng.normal(size=len(TIMES))
        box = np.outer(truth, [1 - 20 * sigma, 1 + 25 * sigma])
        blocks.append(block(forward, [stats.lognorm(1)] * 2, data, sigma, box))
    return product(blocks)


def saturation(rng):
    """The map is linear but for a kink in the prior's tail."""
    kink = rng.choice([-1, 1]) * rng.integers(15, 40) / 10
    clip = np.minimum if kink > 0 else np.maximum
    datum, sigma = kink * rng.uniform(0, 1), log_uniform(rng, 0.3, 3)
    return padded(block(lambda x: clip(x, kink), [NORMAL], datum, sigma, [(-10, 10)]), rng, [1, 2])


FAMILIES = {
    family.__name__.replace("_", " "): family
    for family in (
        *(tail, tails, plateau, beyond_local_modes, squares, merging_modes, periodic, flip_flop),
        *(banana, ring, product_of_rates, cut_ridge, skewed, decays, saturation),
    )
}
