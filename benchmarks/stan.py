"""Sampling Lotka-Volterra beside CmdStan: effective draws a second, and the time to compile.

Run `python -m benchmarks.stan`. CmdStan is optional (conda-forge has it); cmdstanpy finds it
through the variable CMDSTAN. Both sides run four chains on two cores from the same starts, with
their default warm-up, at the same accuracy. Both are timed by the wall clock: first from the
model's source to its compiled form, and then around the call that samples it.
"""

import logging
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import arviz as az
import cmdstanpy
import numpy as np
import nutpie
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


def _timed(function, *arguments, **options):
    began = time.perf_counter()
    result = function(*arguments, **options)
    return result, time.perf_counter() - began


def _summary(runs, build: float) -> tuple[float, float, float]:
    """Effective draws a second without and with the compile time, and then that time."""
    names = {"var_names": list(START)}
    fits, seconds = zip(*runs, strict=True)
    assert max(x.max() for fit in fits for x in az.rhat(fit, **names).values()) < 1.02
    draws = np.array([min(x.min().item() for x in az.ess(fit, **names).values()) for fit in fits])
    return np.median(draws / seconds), np.median(draws / np.add(seconds, build)), build


def _compile_ours():
    """Tsit5 errs less than Stan's Dormand-Prince pair at the same tolerance."""
    with pm.Model() as model:
        theta = pm.TruncatedNormal("theta", CENTRE, SPREAD, lower=0)
        start, sigma = (
            pm.LogNormal("start", np.log(10), 1, shape=2),
            pm.LogNormal("sigma", -1, 1, shape=2),
        )
        method = pmp.Tsit5(TOLERANCE, TOLERANCE)
        ode = pmp.ODE(PROBLEM.field(pt), start, PROBLEM.times, args=(theta,), method=method)
        pm.LogNormal("counts", pt.log(ode.solve()), sigma, observed=DATA)
    return nutpie.compile_pymc_model(model, initial_points=START, jitter_rvs=set())


def ours() -> tuple[float, float, float]:
    program, build = _timed(_compile_ours)
    settings = {"chains": 4, "cores": 2, "progress_bar": False}
    runs = [_timed(nutpie.sample, program, seed=seed, **settings) for seed in SEEDS]
    return _summary(runs, build)


def stan(folder: str) -> tuple[float, float, float]:
    logging.getLogger("cmdstanpy").disabled = True
    (source := Path(folder, "lotka_volterra.stan")).write_text(PROGRAM)
    options = {"stanc_options": {"O1": True}, "cpp_options": {"STAN_NO_RANGE_CHECKS": True}}
    options |= {"stan_file": source, "force_compile": True}
    cmdstanpy.CmdStanModel(**options)  # the first build may also compile CmdStan's own files
    program, build = _timed(cmdstanpy.CmdStanModel, **options)
    data = {"n": len(DATA), "times": PROBLEM.times, "counts": DATA.T}
    data |= {"centre": CENTRE, "spread": SPREAD, "tolerance": TOLERANCE}
    settings = {"chains": 4, "parallel_chains": 2, "inits": START, "show_progress": False}
    runs = [_timed(program.sample, data, seed=seed, **settings) for seed in SEEDS]
    return _summary([(az.from_cmdstanpy(fit), seconds) for fit, seconds in runs], build)


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        *rates, builds = zip(in_new_process(folder, ours), stan(folder), strict=True)
    measures = "Effective draws a second, with warm-up", "The same, with the cold compile too"
    rows = [
        (measure, f"{our:.0f}", f"{their:.0f}", ratio(our / their))
        for measure, (our, their) in zip(measures, rates, strict=True)
    ]
    rows.append(("Cold compile", *map(duration, builds), ratio(builds[1] / builds[0])))
    print_table(("Measure", "Ours", "CmdStan", "Ratio"), rows)
