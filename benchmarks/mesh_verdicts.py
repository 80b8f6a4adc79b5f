"""Does `check_solver` pass a wrong fit where quadratic elements or one doubling would mislead it?

Run `python -m benchmarks.mesh_verdicts [WORD ...]`, for the problems whose names hold a word.
The data have no noise, so the equation's own posterior is centred on the truth.
"""

import sys

import arviz as az
import numpy as np
import pymc as pm
from scipy import special

import pymc_probnum as pmp
from pymc_probnum.inference.start import search_modes
from pymc_probnum.inputs import INTERPRETED
from pymc_probnum.model_graph.log_density import BatchedDensity

from .check_solver import timed
from .mesh_coverage import exact
from .mesh_problems import HARD
from .timing import print_table

WORDS = ["0.005, P1", "Disc of a hundredth", "Thin", "Narrow", "Simulator"]
NOISES = {
    "none": None,
    "zero-mean": pmp.LocalErrorNoise(centred=False),
    "default": pmp.LocalErrorNoise(),
}
NOISE_SHARE, N_DRAWS = 0.01, 600


def fit(model):
    """Laplace's draws, resampled by their weights: with four parameters, as good as a sampler's."""
    rng = np.random.default_rng(0)
    mode = search_modes(model, n_starts=2, mode=INTERPRETED).modes[0]
    normals = rng.standard_normal((N_DRAWS, 4))
    theta = mode.x + normals @ mode.axes.T
    ratios = BatchedDensity(model)({model["theta"]: theta})[0] + (normals**2).sum(axis=1) / 2
    theta = rng.choice(theta, N_DRAWS, p=special.softmax(ratios))
    return az.from_dict({"posterior": {"theta": theta.reshape(2, -1, 4)}}), theta


def rows(problem):
    data = exact(problem)
    sigma = NOISE_SHARE * data.std()
    for use, noise in NOISES.items():
        with pm.Model() as model:
            forward = problem.forward(pm.Normal("theta", problem.truth, problem.prior_sd))
            if noise is None:
                pm.Normal("y", forward.solve(), sigma, observed=data)
            else:
                pmp.InflatedNormal("y", forward, sigma=sigma, noise=noise, observed=data)
        idata, theta = fit(model)
        report, seconds = timed(pmp.check_solver, idata, model)
        shift = np.abs((theta.mean(axis=0) - problem.truth) / theta.std(axis=0)).max()
        told = {None: "pass", "solver": "flag"}.get(report.cause, f"flag ({report.cause})")
        found = report.table["shift"].abs().max(), report.table["sd_ratio"].max()
        figures = (f"{x:.2f}" for x in (shift, *found, report.reference_error))
        yield problem.name, use, *figures, report.reference_level, told, f"{seconds:.1f}"


def main(words):
    header = ["problem", "noise", "true shift", "found", "widest sd ratio", "reference's error"]
    chosen = [problem for problem in HARD if any(word in problem.name for word in words)]
    print_table([*header, "level", "did", "check, s"], (row for x in chosen for row in rows(x)))


if __name__ == "__main__":
    main(sys.argv[1:] or WORDS)
