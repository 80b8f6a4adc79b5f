"""Sampling Lotka-Volterra beside CmdStan: effective draws a second, and time to the first draw.

Run `python -m benchmarks.stan`. CmdStan is optional (conda-forge has it); cmdstanpy finds it
through the variable CMDSTAN. Both sides run four chains on two cores from the same starts, with
their default warm-up, at the same accuracy.
"""

import logging
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import arviz as az
import cmdstanpy
import numpy as np
import pymc as pm
import pytensor.tensor as pt

import pymc_probnum as pmp

from .problems import LOTKA_VOLTERRA as PROBLEM
from .processes import in_new_process
from .timing import duration, print_table, ratio

TOLERANCE, NOISE, SEEDS = 1e-6, 0.25, (1, 2, 3)
DATA = PROBLEM.exact * np.random.default_rng(0).lognormal(0, NOISE, PROBLEM.exact.shape)
START = {"theta": PROBLEM.theta, "start": PROBLEM.y0, "sigma": np.full(2, NOISE)}
CENTRE, SPREAD = [1, 0.05, 1, 0.05], [0.5, 0.05, 0.5, 0.05]
PROGRAM = """
functions {
  vector field(real t, vector z, vector p) {
    return [(p[1] - p[2] * z[2]) * z[1], (p[4] * z[1] - p[3]) * z[2]]';
  }
}
data {
  int n;
  array[n] real times;
  array[2] vector[n] counts;
  vector[4] centre, spread;
  real tolerance;
}
parameters {
  vector<lower=0>[4] theta;
  vector<lower=0>[2] start, sigma;
}
model {
  array[n] vector[2] z = ode_rk45_tol(field, start, 0, times, tolerance, tolerance, 100000, theta);
  theta ~ normal(centre, spread);
  start ~ lognormal(log(10), 1);
  sigma ~ lognormal(-1, 1);
  for (k in 1:2) counts[k] ~ lognormal(log(z[:, k]), sigma[k]);
}
"""


def _rate(idata, seconds: float) -> float:
    assert max(x.max() for x in az.rhat(idata).values()) < 1.02
    return min(float(x.min()) for x in az.ess(idata).values()) / seconds


def ours() -> tuple[float, float]:
    """Tsit5 errs less than Stan's Dormand-Prince pair at the same tolerance."""
    began = time.perf_counter()
    with pm.Model():
        theta = pm.TruncatedNormal("theta", CENTRE, SPREAD, lower=0)
        start, sigma = (
            pm.LogNormal("start", np.log(10), 1, shape=2),
            pm.LogNormal("sigma", -1, 1, shape=2),
        )
        method = pmp.Tsit5(TOLERANCE, TOLERANCE)
        ode = pmp.ODE(PROBLEM.field(pt), start, PROBLEM.times, args=(theta,), method=method)
        pm.LogNormal("counts", pt.log(ode.solve()), sigma, observed=DATA)
        settings = {"initvals": START, "compile_kwargs": {"jitter_rvs": set()}, "quiet": True}
        pm.sample(1, tune=1, chains=1, compute_convergence_checks=False, **settings)
        first_draw = time.perf_counter() - began
        fits = [pm.sample(chains=4, cores=2, random_seed=seed, **settings) for seed in SEEDS]
    return np.median([_rate(x, x.posterior.attrs["sampling_time"]) for x in fits]), first_draw


def stan(folder: str) -> tuple[float, float]:
    logging.getLogger("cmdstanpy").disabled = True
    (source := Path(folder, "lotka_volterra.stan")).write_text(PROGRAM)
    options = {"stanc_options": {"O1": True}, "cpp_options": {"STAN_NO_RANGE_CHECKS": True}}
    for _ in range(2):  # the first build may also compile CmdStan's own files, which is done once
        began = time.perf_counter()
        program = cmdstanpy.CmdStanModel(stan_file=source, force_compile=True, **options)
        build = time.perf_counter() - began
    data = {"n": len(DATA), "times": PROBLEM.times, "counts": DATA.T}
    data |= {"centre": CENTRE, "spread": SPREAD, "tolerance": TOLERANCE}
    rates = []
    for seed in SEEDS:
        began = time.perf_counter()
        fit = program.sample(
            data, chains=4, parallel_chains=2, inits=START, seed=seed, show_progress=False
        )
        seconds = time.perf_counter() - began
        rates.append(_rate(az.from_cmdstanpy(fit), seconds))
    return np.median(rates), build


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        (rate, first_draw), (stan_rate, build) = in_new_process(folder, ours), stan(folder)
    print_table(
        ("Measure", "Ours", "CmdStan", "Ratio"),
        [
            (
                "Effective draws a second, with warm-up",
                f"{rate:.0f}",
                f"{stan_rate:.0f}",
                ratio(rate / stan_rate),
            ),
            (
                "Cold start: our first draw, Stan's build",
                duration(first_draw),
                duration(build),
                ratio(build / first_draw),
            ),
        ],
    )
