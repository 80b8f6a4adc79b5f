"""Does the default noise hold the truth on coarse meshes and simulators, and what does it cost?

python -m benchmarks.mesh_coverage [coverage | sigma | refining | nuts | cost] [--only WORD ...]
"""

import argparse
from functools import cache, partial

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.graph import graph_replace
from scipy import stats

import pymc_probnum as pmp
from benchmarks.mesh_problems import HARD, MILD, UNKNOWN_SIGMA
from benchmarks.timing import duration, print_table, race
from pymc_probnum.inputs import INTERPRETED
from pymc_probnum.noise.low_rank import LowRankGaussian

NOISE_LEVELS = 0.01, 0.001  # as shares of the signal's standard deviation
NOISES = {"default": pmp.LocalErrorNoise(), "zero-mean": pmp.LocalErrorNoise(centred=False)}
PLAIN = {
    "plain": lambda forward: forward,
    "h / 4": lambda forward: forward.at_level(2),
    "refined()": lambda forward: forward.refined(),
}
COMPARED = "Smooth, 16", "Blocks that", "Heat, 16", "0.005, P1", "Disc of a hundredth", "100, P1"
CONVERGED = 3e-4  # the last change of the reference, as such a share


def value(tensor):
    return tensor.eval(mode=INTERPRETED)


@cache
def exact(problem):
    """The outputs at the truth, by refinement until they no longer change."""
    forward = problem.forward(pt.constant(problem.truth))
    if isinstance(forward, pmp.Simulator):
        return value(forward.at_level(14 if forward.order != 2 else 12).finer(value).solve())
    outputs, change = value(forward.solve()), np.inf
    while change > CONVERGED * outputs.std() and (finer := forward.finer(value)) is not forward:
        forward, earlier, outputs = finer, outputs, value(finer.solve())
        change = np.sqrt(np.mean((outputs - earlier) ** 2))
    return outputs


def plain(forward):
    return LowRankGaussian.independent(forward.solve(), pt.zeros_like(forward.solve()))


def under(noise, sigma_is_known=True):
    return lambda f: (f if sigma_is_known else f.for_unknown_sigma()).randomised(noise)


class Linearised:
    """The randomised outputs at the truth: their mean, its Jacobian, and their covariance."""

    def __init__(self, problem, randomised):
        theta = pm.Normal.dist(0, problem.prior_sd, shape=4)
        outputs = randomised(problem.forward(theta))
        at = theta.type()
        parts = graph_replace([outputs.mean, outputs.loadings, outputs.spread], {theta: at})
        mean, everything = (pytensor.function([at], x, INTERPRETED) for x in (parts[0], parts))
        self.problem, (self.mean, loadings, spread) = problem, everything(problem.truth)
        steps = 1e-3 * np.eye(4)
        slopes = [(mean(problem.truth + h) - mean(problem.truth - h)).ravel() / 2e-3 for h in steps]
        loadings = loadings.reshape(-1, spread.size)
        self.jacobian = np.transpose(slopes)
        self.covariance = loadings.T @ loadings + np.diag(spread.ravel() ** 2)

    def residuals(self, truth, sigma, datasets):
        normals = np.random.default_rng(0).standard_normal((datasets, truth.size))
        return (truth - self.mean).ravel() + sigma * normals

    def fit(self, truth, sigma, datasets):
        """The joint coverage, and the root-mean-square sd and error of the parameters."""
        prior, jacobian = self.problem.prior_sd**-2, self.jacobian
        weighted = np.linalg.solve(self.covariance + sigma**2 * np.eye(truth.size), jacobian)
        precision = jacobian.T @ weighted + prior * np.eye(4)
        scores = self.residuals(truth, sigma, datasets) @ weighted - prior * self.problem.truth
        errors = np.linalg.solve(precision, scores.T).T
        coverage = np.mean((errors * scores).sum(axis=1) < stats.chi2.ppf(0.95, 4))
        return (
            coverage,
            np.sqrt(np.trace(np.linalg.inv(precision)) / 4),
            np.sqrt(np.mean(errors**2)),
        )

    def fit_sigma(self, truth, sigma, datasets):
        """How often the 95% interval holds `sigma`, and its median estimate as a share of it."""
        spread = self.problem.prior_sd**2 * self.jacobian @ self.jacobian.T
        variances, axes = np.linalg.eigh(self.covariance + spread)
        rotated = (
            self.residuals(truth, sigma, datasets) + self.jacobian @ self.problem.truth
        ) @ axes
        shares = np.linspace(0, 5, 2001)[1:]  # a flat prior
        total = variances.clip(0)[:, None] + (shares * sigma) ** 2
        logp = -(rotated**2 @ (1 / total) + np.log(total).sum(axis=0)) / 2
        cdf = np.exp(logp - logp.max(axis=1, keepdims=True)).cumsum(axis=1)
        cdf /= cdf[:, -1:]
        covered = np.abs(cdf[:, np.searchsorted(shares, 1)] - 0.5) < 0.475
        return covered.mean(), np.median(shares[(cdf < 0.5).sum(axis=1)])


def coverage_table(problems, datasets):
    cells = []

    def rows():
        for problem in problems:
            truth, models = (
                exact(problem),
                [Linearised(problem, under(noise)) for noise in NOISES.values()],
            )
            row = [problem.name]
            for level in NOISE_LEVELS:
                (covers, sd, error), old = (
                    m.fit(truth, level * truth.std(), datasets) for m in models
                )
                cells.append([covers, sd / error, error / old[2]])
                row += [
                    f"{covers:.0%} ({old[0]:.0%})",
                    f"{sd / error:.1f}",
                    f"{error / old[2]:.2f}",
                ]
            yield row

    columns = "coverage (zero-mean)", "sd / error", "error / zero-mean's"
    print_table(["", *(f"{level:.1%}: {c}" for level in NOISE_LEVELS for c in columns)], rows())
    covers, widths, errors = np.transpose(cells)
    print(
        f"Coverage {covers.mean():.1%} pooled and {covers.min():.1%} at least; sd / error "
        f"{np.median(widths):.2f} in the median and {widths.max():.1f} at most; error "
        f"{np.median(errors):.2f} of the zero-mean noise's in the median."
    )


def sigma_row(problem, datasets):
    truth, models = (
        exact(problem),
        [Linearised(problem, under(noise, False)) for noise in NOISES.values()],
    )
    fits = [
        m.fit_sigma(truth, level * truth.std(), datasets) for level in NOISE_LEVELS for m in models
    ]
    return [problem.name, *(f"{covers:.0%}, {share:.2f}" for covers, share in fits)]


def refining_row(problem, datasets):
    truth, ways = exact(problem), [lambda f, way=way: plain(way(f)) for way in PLAIN.values()]
    models = [Linearised(problem, way) for way in (under(NOISES["default"]), *ways)]
    fits = [model.fit(truth, NOISE_LEVELS[0] * truth.std(), datasets) for model in models]
    return [problem.name, *(f"{covers:.0%}, {error:.2g}" for covers, _, error in fits)]


def model_of(problem, truth, noise):
    with pm.Model() as model:
        forward = problem.forward(pm.Normal("theta", 0, problem.prior_sd, shape=4))
        sigma = NOISE_LEVELS[-1] * truth.std()
        pmp.InflatedNormal("y", forward, sigma=sigma, noise=noise, observed=truth)
    return model


def nuts_row(problem, datasets, draws):
    truth = exact(problem)
    study = pmp.coverage_study(
        model_of(problem, truth, NOISES["default"]),
        {"theta": problem.truth},
        n_datasets=datasets,
        draws=draws,
        reference=lambda _: pmp.Simulator(lambda _: truth, order=1, resolution=1),
        progressbar=False,
        random_seed=0,
    )
    sd, error = np.sqrt((study.table[["sd", "error"]] ** 2).mean())
    return [problem.name, f"{study.joint_coverage:.0%}", f"{sd / error:.1f}"]


def cost_row(problem):
    calls, outputs = {}, value(problem.forward(pt.constant(problem.truth)).solve())
    for name, noise in NOISES.items():
        model = model_of(problem, outputs, noise)
        gradient = model.compile_fn([model.logp(), model.dlogp()], point_fn=False)
        calls[name] = partial(gradient, problem.truth)
    new, old = race(calls).values()
    return [problem.name, duration(new), duration(old), f"{new / old:.2f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "table", nargs="?", choices=["coverage", "sigma", "refining", "nuts", "cost"]
    )
    parser.add_argument("--datasets", type=int, default=200)
    parser.add_argument("--draws", type=int, default=200, help="of NUTS; 0 for Laplace's method")
    parser.add_argument("--only", nargs="*", default=[""], help="words in the problems' names")
    options = parser.parse_args()

    def chosen(problems):
        return [p for p in problems if any(word in p.name for word in options.only)]

    if options.table in (None, "coverage"):
        coverage_table(chosen(MILD + HARD + UNKNOWN_SIGMA), options.datasets)
    if options.table in (None, "sigma"):
        header = ["sigma", *(f"{level:.1%}, {name}" for level in NOISE_LEVELS for name in NOISES)]
        problems = chosen(UNKNOWN_SIGMA + MILD + HARD)
        print_table(header, (sigma_row(problem, options.datasets) for problem in problems))
    if options.table in (None, "refining"):
        problems = [p for p in chosen(MILD + HARD) if any(word in p.name for word in COMPARED)]
        rows = (refining_row(problem, options.datasets) for problem in problems)
        print_table(["coverage, error", "default", *PLAIN], rows)
    if options.table == "nuts":
        rows = (nuts_row(p, options.datasets, options.draws or None) for p in chosen(HARD))
        print_table(["", "coverage", "sd / error"], rows)
    if options.table in (None, "cost"):
        print_table(
            ["log-density and gradient", *NOISES, "ratio"], map(cost_row, chosen(MILD + HARD))
        )
