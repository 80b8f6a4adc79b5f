"""Sampling Lotka-Volterra beside CmdStan: effective draws a second, and the wait for the first.

Run `python -m benchmarks.stan`. CmdStan is optional (conda-forge has it); cmdstanpy finds it
through the variable CMDSTAN. Both sides run four chains on two cores from the same starts, with
their default warm-up, at the same accuracy. Both are timed by the wall clock.
"""

import logging
import time
from collections.abc import Iterator
from functools import partial
from itertools import product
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


def _rate(runs) -> float:
    """Effective draws a second."""
    names = {"var_names": list(START)}
    fits, seconds = zip(*runs, strict=True)
    assert max(x.max() for fit in fits for x in az.rhat(fit, **names).values()) < 1.02
    draws = np.array([min(x.min().item() for x in az.ess(fit, **names).values()) for fit in fits])
    return np.median(draws / seconds)


def model(has_ode: bool = True) -> pm.Model:
    """Tsit5 errs less than Stan's Dormand-Prince pair at the same tolerance."""
    with pm.Model() as built:
        theta = pm.TruncatedNormal("theta", CENTRE, SPREAD, lower=0)
        start = pm.LogNormal("start", np.log(10), 1, shape=2)
        sigma = pm.LogNormal("sigma", -1, 1, shape=2)
        if has_ode:
            method = pmp.Tsit5(TOLERANCE, TOLERANCE)
            ode = pmp.ODE(PROBLEM.field(pt), start, PROBLEM.times, args=(theta,), method=method)
        mean = ode.solve() if has_ode else start * pt.exp(theta[1::2] * PROBLEM.times[:, None])
        pm.LogNormal("counts", pt.log(mean), sigma, observed=DATA)
    return built


def first_draw(sampler: str, has_ode: bool) -> float:
    options = {"tune": 1, "chains": 1, "quiet": True, "compute_convergence_checks": False}
    return _timed(lambda: pm.sample(1, model=model(has_ode), nuts_sampler=sampler, **options))[1]


def our_rates() -> list[float]:
    program = nutpie.compile_pymc_model(model(), initial_points=START, jitter_rvs=set())
    run = partial(_timed, nutpie.sample, program, chains=4, cores=2, progress_bar=False)
    return [_rate([run(seed=seed, adaptation=x) for seed in SEEDS]) for x in ("diag", "low_rank")]


def stan(folder: str) -> tuple[list[float], float]:
    """Its rates, and its time to compile."""
    logging.getLogger("cmdstanpy").disabled = True
    (source := Path(folder, "lotka_volterra.stan")).write_text(PROGRAM)
    options = {"stanc_options": {"O1": True}, "cpp_options": {"STAN_NO_RANGE_CHECKS": True}}
    options |= {"stan_file": source, "force_compile": True}
    cmdstanpy.CmdStanModel(**options)  # the first build may also compile CmdStan's own files
    program, build = _timed(cmdstanpy.CmdStanModel, **options)
    data = {"n": len(DATA), "times": PROBLEM.times, "counts": DATA.T}
    data |= {"centre": CENTRE, "spread": SPREAD, "tolerance": TOLERANCE}
    settings = {"chains": 4, "parallel_chains": 2, "inits": START, "show_progress": False}

    def rate(metric: str) -> float:
        runs = [_timed(program.sample, data, seed=x, metric=metric, **settings) for x in SEEDS]
        return _rate([(az.from_cmdstanpy(fit), seconds) for fit, seconds in runs])

    return [rate("diag_e"), rate("dense_e")], build


def waits(build: float) -> Iterator[tuple]:
    for sampler, has_ode in product(("nutpie", "pymc"), (True, False)):
        with TemporaryDirectory() as cache:
            times = [in_new_process(cache, first_draw, sampler, has_ode) for _ in range(2)]
        name = sampler if has_ode else f"{sampler}, with a formula in place of the ODE"
        yield name, *(f"{duration(seconds)} ({seconds / build:.2f})" for seconds in times)


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        ours, (theirs, build) = our_rates(), stan(folder)
    rates = zip(("Diagonal", "Low-rank, or dense"), ours, theirs, strict=True)
    print_table(
        ("Mass matrix", "Our effective draws a second", "CmdStan's", "Ratio"),
        [(name, f"{our:,.0f}", f"{their:.0f}", ratio(our / their)) for name, our, their in rates],
    )
    header = f"To the first draw (share of CmdStan's build, {duration(build)})", "Cold", "Warm"
    print_table(header, waits(build))
