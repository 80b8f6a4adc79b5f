"""Does the default noise hold the truth on coarse meshes and simulators, and what does it cost?

python -m benchmarks.mesh_coverage [TABLE] [--only WORD ...]

The tables are coverage, tails, sigma, refining, nuts and cost.
"""

import argparse
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.graph import graph_replace
from scipy import stats

import pymc_probnum as pmp
from benchmarks.mesh_problems import ANYWHERE, HARD, MILD, UNKNOWN_SIGMA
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


def exact(problem):
    return exact_at(problem, tuple(problem.truth))


@cache
def exact_at(problem, theta):
    """The outputs, by refinement until they no longer change."""
    forward = problem.forward(pt.constant(np.array(theta)))
    if isinstance(forward, pmp.Simulator):
        return value(forward.at_level(14 if forward.order != 2 else 12).finer(value).solve())
    outputs, change = value(forward.solve()), np.inf
    while change > CONVERGED * outputs.std() and (finer := forward.finer(value)) is not forward:
        forward, earlier, outputs = finer, outputs, value(finer.solve())
        change = np.sqrt(np.mean((outputs - earlier) ** 2))
    return outputs


def truths(n, seed, radii=None):
    draws = np.random.default_rng(seed).standard_normal((n, 4))
    return draws if radii is None else (draws.T * radii / np.linalg.norm(draws, axis=1)).T


# The prior's sd, and the truths. A standard normal draw has a radius over 4 once in 330.
TRUTHS = {
    "drawn": (1, truths(16, 0)),
    "far out": (1, truths(4, 1, np.array([4, 4, 6, 6]))),
    "vague": (10, truths(4, 0)),
}


def plain(forward):
    return LowRankGaussian.independent(forward.solve(), pt.zeros_like(forward.solve()))


def under(noise, truth, level, sigma_is_known=True):
    """As `InflatedNormal` randomises a model, for a data set that is none of those fitted."""
    sigma = level * truth.std()
    data = np.random.default_rng(1).normal(truth, sigma)

    def randomised(forward):
        forward = forward.near(data, sigma, None)
        return (forward if sigma_is_known else forward.for_unknown_sigma()).randomised(noise)

    return randomised


def moments(problem, randomised):
    """From the parameters to the mean and the covariance of the randomised outputs."""
    theta = pm.Normal.dist(0, problem.prior_sd, shape=4)
    outputs, at = randomised(problem.forward(theta)), theta.type()
    loadings = outputs.loadings.reshape((outputs.rank, outputs.size))
    parts = [outputs.mean.ravel(), loadings.T @ loadings + pt.diag(outputs.spread.ravel() ** 2)]
    return pytensor.function([at], graph_replace(parts, {theta: at}), INTERPRETED)


class Linearised:
    """The outputs' mean and covariance at the truth, and the slopes of both."""

    def __init__(self, problem, moments):
        self.problem, (self.mean, self.covariance) = problem, moments(problem.truth)
        means, covariances = zip(*map(moments, problem.truth + 1e-5 * np.eye(4)), strict=True)
        self.jacobian = (np.array(means) - self.mean).T / 1e-5
        self.changes = (np.array(covariances) - self.covariance) / 1e-5

    @classmethod
    def of(cls, problem, randomised):
        return cls(problem, moments(problem, randomised))

    def residuals(self, truth, sigma, datasets):
        normals = np.random.default_rng(0).standard_normal((datasets, truth.size))
        return truth.ravel() - self.mean + sigma * normals

    def fit(self, truth, sigma, datasets, centres=0):
        """The joint coverage, and the root-mean-square sd and error of the parameters.

        A fit is one step of Fisher's scoring from the truth, under a prior about `centres`. It
        counts the pull towards parameters at which the solver's noise is smaller.
        """
        prior, jacobian = self.problem.prior_sd**-2, self.jacobian
        inverse = np.linalg.inv(self.covariance + sigma**2 * np.eye(truth.size))
        weighted, growth = self.residuals(truth, sigma, datasets) @ inverse, inverse @ self.changes
        pull = (weighted @ self.changes * weighted).sum(axis=2).T - growth.trace(axis1=1, axis2=2)
        scores = weighted @ jacobian + pull / 2 + prior * (centres - self.problem.truth)
        precision = jacobian.T @ inverse @ jacobian + np.einsum("aij,bji", growth, growth) / 2
        covariance = np.linalg.inv(precision + prior * np.eye(4))
        errors = scores @ covariance
        coverage = np.mean((errors * scores).sum(axis=1) < stats.chi2.ppf(0.95, 4))
        return coverage, np.sqrt(np.trace(covariance) / 4), np.sqrt(np.mean(errors**2))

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
            truth, row = exact(problem), [problem.name]
            for level in NOISE_LEVELS:
                models = (Linearised.of(problem, under(x, truth, level)) for x in NOISES.values())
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


def tails_row(problem, datasets):
    """How many truths are covered 90% of the time, and the least coverage, at the smaller noise.

    An exact solver would miss a truth in the tails where the data say little. So each data set has
    a prior of its own, of which the truth is a draw, and an exact solver covers 95% of the time.
    """
    noise, level, cells = NOISES["default"], NOISE_LEVELS[-1], {}
    offsets = np.random.default_rng(2).standard_normal((datasets, 4))
    for name, (prior_sd, points) in TRUTHS.items():
        posed = replace(problem, prior_sd=prior_sd)
        blind = refusable(moments, posed, lambda forward: forward.randomised(noise))
        for point in points:
            case = replace(posed, truth=point)
            truth, centres = exact_at(problem, tuple(point)), point + prior_sd * offsets
            seeing = refusable(moments, case, under(noise, truth, level))
            for key, found in ((0, name), seeing), ((1, name), blind):
                fit = found and Linearised(case, found).fit
                cells.setdefault(key, []).append(
                    fit(truth, level * truth.std(), datasets, centres)[0] if fit else np.nan
                )
    return [problem.name, *(held(cells[use, name]) for use in (0, 1) for name in TRUTHS)]


def refusable(function, *args):
    try:
        return function(*args)
    except ValueError:
        return None


def held(coverages):
    fitted = np.array([x for x in coverages if not np.isnan(x)])
    refused = f", {len(coverages) - len(fitted)} refused" * (len(fitted) < len(coverages))
    return f"{(fitted >= 0.9).sum()} of {len(fitted)}, {fitted.min(initial=1):.0%}{refused}"


def sigma_row(problem, datasets):
    truth = exact(problem)
    fits = [
        Linearised.of(problem, under(noise, truth, level, False)).fit_sigma(
            truth, level * truth.std(), datasets
        )
        for level in NOISE_LEVELS
        for noise in NOISES.values()
    ]
    return [problem.name, *(f"{covers:.0%}, {share:.2f}" for covers, share in fits)]


def refining_row(problem, datasets):
    truth, ways = exact(problem), [lambda f, way=way: plain(way(f)) for way in PLAIN.values()]
    default = under(NOISES["default"], truth, NOISE_LEVELS[0])
    models = [Linearised.of(problem, way) for way in (default, *ways)]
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
        "table", nargs="?", choices=["coverage", "tails", "sigma", "refining", "nuts", "cost"]
    )
    parser.add_argument("--datasets", type=int, default=200)
    parser.add_argument("--draws", type=int, default=200, help="of NUTS; 0 for Laplace's method")
    parser.add_argument("--only", nargs="*", default=[""], help="words in the problems' names")
    options = parser.parse_args()

    def chosen(problems):
        return [p for p in problems if any(word in p.name for word in options.only)]

    if options.table in (None, "coverage"):
        coverage_table(chosen(MILD + HARD + UNKNOWN_SIGMA), options.datasets)
    if options.table in (None, "tails"):
        columns = [f"{name}: {use}" for use in ("with data", "without") for name in TRUTHS]
        print_table(["", *columns], (tails_row(p, options.datasets) for p in chosen(ANYWHERE)))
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
