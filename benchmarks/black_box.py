"""Black boxes: the solver's time for each effective draw, beside tinyDA's delayed acceptance.

tinyDA is given, at no cost, the cheapest adequate solver, the mode and the covariance of that
solver's posterior, and its burn-in. The best of its settings counts. `pmp.sample` is given the
model alone, and pays for every solve that it makes.
"""

from collections import Counter
from functools import cache, partial
from itertools import product
from typing import NamedTuple

import arviz as az
import numpy as np
from scipy import optimize, stats

import pymc_probnum as pmp

from .black_box_problems import PROBLEMS
from .timing import duration, print_table, race, ratio

try:
    import tinyDA
except ImportError:
    tinyDA = None

MAX_SHIFT = 0.2
COARSE_SOLVES, FINE_SOLVES, BURN_IN = 6000, 1200, 0.15  # bound each of tinyDA's runs
# The proposal, the length of the coarse subchains, and the adaptive error model.
SETTINGS = [
    *product(["independence"], [1, 3], ["state-independent"]),
    *product(["random walk"], [5, 25], ["state-independent"]),
    *product(["independence", "random walk"], [1], ["state-dependent"]),
    ("independence", 1, None),
]


class Counted:
    """A problem's function, which counts its calls at each resolution."""

    def __init__(self, problem):
        self.problem, self.calls = problem, Counter()
        self._solve = cache(lambda level, *logs: self(problem.fineness(level), np.exp(logs)))

    def __call__(self, fineness, parameters):
        self.calls[fineness] += 1
        return self.problem.function(fineness, parameters)

    def measured(self, level, is_extrapolated, logs):
        """The outputs, on the scale on which their noise is nearest to normal."""
        problem = self.problem

        def at(level):
            outputs = np.asarray(self._solve(level, *logs))
            return outputs if problem.likelihood == "normal" else np.log(outputs)

        fine = at(level)
        if is_extrapolated:
            fine = fine + (fine - at(level - 1)) / (2 ** problem.solver["order"] - 1)
        return fine


class Likelihood:
    """Of `Counted.measured`, as tinyDA takes it; and the normal one that is nearest."""

    def __init__(self, problem):
        self.problem, data = problem, problem.data
        self.data = data if problem.likelihood == "normal" else np.log(np.maximum(data, 0.5))
        self.sds = np.full(len(data), problem.noise)
        if problem.likelihood == "counts":
            self.sds = np.sqrt(1 / np.exp(self.data) + 1 / problem.noise)

    def residuals(self, measured):
        """Their squares sum to minus twice the log-likelihood, up to a constant."""
        if self.problem.likelihood != "counts":
            return (measured - self.data) / self.sds
        y, alpha, mean = self.problem.data, self.problem.noise, np.exp(measured)
        deviance = y * (self.data - measured) - (y + alpha) * np.log((y + alpha) / (mean + alpha))
        return np.sign(mean - y) * np.sqrt(2 * deviance.clip(0))

    def loglike(self, measured):
        return -(self.residuals(measured) ** 2).sum() / 2


def laplace(problem, solver, start):
    """The mode and the covariance, in the logarithms of the parameters."""
    measured, likelihood = partial(Counted(problem).measured, *solver), Likelihood(problem)

    def residuals(logs):
        prior = (logs - np.log(problem.medians)) / problem.sds
        return np.append(likelihood.residuals(measured(logs)), prior)

    fit = optimize.least_squares(residuals, start, x_scale=0.01, ftol=1e-6)
    return fit.x, np.linalg.inv(fit.jac.T @ fit.jac)


def cheapest_adequate(problem):
    """A level and whether to extrapolate; its mode and covariance; and that mode's error."""
    exact = np.log(problem.medians)
    for level in (2, problem.converged):
        exact, covariance = laplace(problem, (level, True), exact)
    for solver in product(range(1, problem.converged + 1), [False, True]):
        mode, own_covariance = laplace(problem, solver, exact)
        if (abs(mode - exact) < MAX_SHIFT * np.sqrt(np.diag(covariance))).all():
            return solver, mode, own_covariance, mode - exact
    raise RuntimeError("No level is adequate.")


class Run(NamedTuple):
    logs: np.ndarray  # (chain, draw, parameter)
    calls: Counter

    @property
    def effective_draws(self):
        moved = self.logs.std(axis=1).all()
        return min(float(az.ess(x)) for x in np.moveaxis(self.logs, -1, 0)) if moved else 1.0

    def seconds_a_draw(self, seconds):
        return sum(n * seconds[x] for x, n in self.calls.items()) / self.effective_draws


def delayed_acceptance(problem, solver, mode, covariance, setting):
    kind, subchain, error_model = setting
    np.random.seed(0)  # noqa: NPY002, as tinyDA draws from NumPy's global state
    counted, exact = Counted(problem), Likelihood(problem)
    prior = stats.multivariate_normal(np.log(problem.medians), problem.sds**2)
    adaptive = tinyDA.AdaptiveGaussianLogLike(exact.data, np.diag(exact.sds**2))
    coarse = tinyDA.Posterior(prior, adaptive, partial(counted.measured, 0, False))
    fine = tinyDA.Posterior(prior, exact, partial(counted.measured, *solver))
    if kind == "independence":
        proposal = tinyDA.IndependenceSampler(stats.multivariate_t(mode, covariance, df=30))
    else:
        proposal = tinyDA.GaussianRandomWalk(covariance, 2.38 / np.sqrt(len(mode)), adaptive=True)
    chain = tinyDA.DAChain(coarse, fine, proposal, subchain, False, mode, error_model)
    iterations = min(COARSE_SOLVES // subchain, FINE_SOLVES)
    chain.sample(int(BURN_IN * iterations), progressbar=False)
    counted.calls.clear()
    chain.sample(iterations, progressbar=False)
    return Run(np.array([[x.parameters for x in chain.chain_fine[-iterations:]]]), counted.calls)


def ours(problem):
    counted = Counted(problem)
    fit = pmp.sample(model=problem.model(counted), chains=4, cores=1, random_seed=0, quiet=True)
    return Run(np.log(fit.posterior["parameters"].values), counted.calls), fit.attrs["reliable"]


def row(problem):
    run, is_reliable = ours(problem)
    coarse = run.calls[problem.fineness(0)]
    cells = [problem.name, len(problem.sds), is_reliable, coarse, run.calls.total() - coarse]
    if tinyDA is None:
        return [*cells, f"{run.effective_draws:.0f}"]
    solver, mode, covariance, bias = cheapest_adequate(problem)
    peers = {x: delayed_acceptance(problem, solver, mode, covariance, x) for x in SETTINGS}
    used = {x for each in (run, *peers.values()) for x in each.calls}
    seconds = race({x: partial(problem.function, x, np.exp(mode)) for x in used}, rounds=3)
    setting, peer = min(peers.items(), key=lambda pair: pair[1].seconds_a_draw(seconds))
    gaps = (run.logs.mean(axis=(0, 1)) - peer.logs[0].mean(axis=0) + bias) / peer.logs[0].std(
        axis=0
    )
    gap_error = np.hypot(peer.effective_draws**-0.5, run.effective_draws**-0.5)
    own, other = run.seconds_a_draw(seconds), peer.seconds_a_draw(seconds)
    return [
        *cells,
        f"{run.effective_draws:.0f}",
        duration(own),
        duration(other),
        ratio(other / own),
        f"level {solver[0]}{', extrapolated' * solver[1]}; {', '.join(map(str, setting))}",
        f"{abs(gaps).max():.2f} ± {gap_error:.2f}",
    ]


if __name__ == "__main__":
    header = ["Problem", "Parameters", "Reliable", "Coarse solves", "Finer solves", "ESS"]
    if tinyDA is not None:
        header += ["Solver time a draw", "tinyDA's", "Ratio", "Its best setting", "Worst gap, sd"]
    print_table(header, map(row, PROBLEMS))
