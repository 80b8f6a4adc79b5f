"""Sampling Lotka-Volterra beside CmdStan: effective draws a second, and the wait for the first.

Run `python -m benchmarks.stan`. CmdStan is optional (conda-forge has it); cmdstanpy finds it
through the variable CMDSTAN. Both sides run four chains on two cores from the same starts, at the
same accuracy. Both are timed by the wall clock, up to the raw draws.
"""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import pairwise, product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from unittest.mock import patch

import arviz as az
import cmdstanpy
import numpy as np
import nutpie
import pymc as pm
import pytensor.tensor as pt

import pymc_probnum as pmp
from pymc_probnum.sampling.nutpie_model import KernelModel, NumbaModel

from .problems import LOTKA_VOLTERRA as PROBLEM
from .processes import in_new_process
from .timing import duration, print_table, ratio

ERROR, NOISE, SEEDS = 1e-6, 0.25, (1, 2, 3)
WARM_UP = 400  # nutpie's default; CmdStan's own 1,000 would lower its rates
DATA = PROBLEM.exact * np.random.default_rng(0).lognormal(0, NOISE, PROBLEM.exact.shape)
START = {"theta": PROBLEM.theta, "start": PROBLEM.y0, "sigma": np.full(2, NOISE)}
POINT = np.log(np.concatenate([*START.values()]))[None]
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
  int cash_karp, reports_error;
  array[n] vector[2] exact;
  vector[2] largest;
}
parameters {
  vector<lower=0>[4] theta;
  vector<lower=0>[2] start, sigma;
}
model {
  array[n] vector[2] z = cash_karp
    ? ode_ckrk_tol(field, start, 0, times, tolerance, tolerance, 100000, theta)
    : ode_rk45_tol(field, start, 0, times, tolerance, tolerance, 100000, theta);
  if (reports_error) {  // here, since only under autodiff do the sensitivities shorten the steps
    vector[n] errors;
    for (i in 1:n) errors[i] = max(abs(z[i] - exact[i]) ./ largest);
    target += max(errors);
  } else {
    theta ~ normal(centre, spread);
    start ~ lognormal(log(10), 1);
    sigma ~ lognormal(-1, 1);
    for (k in 1:2) counts[k] ~ lognormal(log(z[:, k]), sigma[k]);
  }
}
"""


def _timed(function, *arguments, **options):
    began = time.perf_counter()
    result = function(*arguments, **options)
    return result, time.perf_counter() - began


class Rate(NamedTuple):
    """Effective draws a second, and a core's seconds for each leapfrog step."""

    draws: float
    step: float
    setting: str


def _rate(run: Callable[[int], tuple], setting: str) -> Rate:
    """`run` takes a seed, and gives a fit, its leapfrog steps and its time."""
    found = []
    for fit, steps, seconds in map(run, SEEDS):
        assert max(x.max() for x in az.rhat(fit, var_names=[*START]).values()) < 1.02
        draws = min(x.min().item() for x in az.ess(fit, var_names=[*START]).values())
        found.append((draws / seconds, 2 * seconds / steps))
    return Rate(*np.median(found, axis=0), setting)


def model(method: Any) -> pm.Model:
    """With no `method`, a formula takes the place of the ODE."""
    with pm.Model() as built:
        theta = pm.TruncatedNormal("theta", CENTRE, SPREAD, lower=0)
        start = pm.LogNormal("start", np.log(10), 1, shape=2)
        sigma = pm.LogNormal("sigma", -1, 1, shape=2)
        if method is None:
            mean = start * pt.exp(theta[1::2] * PROBLEM.times[:, None])
        else:
            ode = pmp.ODE(PROBLEM.field(pt), start, PROBLEM.times, args=(theta,), method=method)
            mean = ode.solve()
        pm.LogNormal("counts", pt.log(mean), sigma, observed=DATA)
    return built


def our_rate(compiled: Any, adaptation: str, setting: str) -> Rate:
    options = {"chains": 4, "cores": 2, "tune": WARM_UP, "progress_bar": False}
    sample = partial(nutpie.sample, compiled.starting_from(POINT), adaptation=adaptation, **options)

    def run(seed: int) -> tuple:  # the same seed gives the same draws again, as a DataTree
        fit, (_, seconds) = sample(seed=seed), _timed(sample, seed=seed, return_raw_trace=True)
        steps = sum(fit[x]["n_steps"].sum().item() for x in ("sample_stats", "warmup_sample_stats"))
        return fit, steps, seconds

    return _rate(run, f"{setting}, `{adaptation}`")


def our_rates() -> Iterator[tuple[str, list[Rate]]]:
    """The best with a diagonal mass matrix, and with a low-rank one."""
    from .contestants import matched  # which loads JAX, and so must stay out of the waits

    methods = [matched(PROBLEM, kind, ERROR) for kind in (pmp.Tsit5, pmp.Vern9)]
    compilers = {"pm.sample": partial(NumbaModel, changing=()), "pmp.sample": KernelModel}
    for name, compile_model in compilers.items():
        programs = {f"{type(x).__name__} at {x.rtol:.0e}": compile_model(model(x)) for x in methods}
        best = [
            max(our_rate(programs[setting], x, setting) for setting, x in product(programs, kinds))
            for kinds in (["diag", "draw_diag"], ["low_rank"])
        ]
        yield f"Ours, as `{name}` compiles it", best
    formula = KernelModel(model(None))
    yield "With a formula", [our_rate(formula, x, "No ODE") for x in ("draw_diag", "low_rank")]


def stan_program(folder: str) -> tuple[Any, float]:
    """It, and its time to compile."""
    logging.getLogger("cmdstanpy").disabled = True
    (source := Path(folder, "lotka_volterra.stan")).write_text(PROGRAM)
    options = {"stanc_options": {"O1": True}, "cpp_options": {"STAN_NO_RANGE_CHECKS": True}}
    options |= {"stan_file": source, "force_compile": True}
    cmdstanpy.CmdStanModel(**options)  # the first build may also compile CmdStan's own files
    return _timed(cmdstanpy.CmdStanModel, **options)


def stan_rate(program: Any, metric: str, solver: str) -> Rate:
    data = {"n": len(DATA), "times": PROBLEM.times, "counts": DATA.T, "centre": CENTRE}
    data |= {"spread": SPREAD, "exact": PROBLEM.exact, "largest": PROBLEM.size}
    data |= {"cash_karp": int(solver == "ckrk"), "reports_error": 0}

    def is_accurate(tolerance: float) -> bool:
        given = data | {"tolerance": tolerance, "reports_error": 1}
        return program.log_prob(START, given, jacobian=False)["lp__"].item() <= ERROR

    tolerances = pairwise(10 ** -np.arange(3, 9, 0.25))  # by the rule of `matched`
    data["tolerance"] = next(pair[0] for pair in tolerances if all(map(is_accurate, pair)))
    options = {"chains": 4, "parallel_chains": 2, "inits": START, "show_progress": False}
    options |= {"metric": metric, "iter_warmup": WARM_UP, "save_warmup": True}

    def run(seed: int) -> tuple:
        fit, seconds = _timed(program.sample, data, seed=seed, **options)
        steps = fit.draws_pd(["n_leapfrog__"], inc_warmup=True).sum().item()
        return az.from_cmdstanpy(fit), steps, seconds

    return _rate(run, f"{solver} at {data['tolerance']:.0e}, `{metric}`")


def rate_rows(theirs: list[Rate]) -> Iterator[tuple]:
    for name, rates in [("CmdStan", theirs), *our_rates()]:
        for rate, peer in zip(rates, theirs, strict=True):
            draws = f"{rate.draws:,.0f}", ratio(rate.draws / peer.draws)
            is_formula = rate.setting.startswith("No ODE")  # whose posterior is another
            yield name, rate.setting, duration(rate.step), *(("", "") if is_formula else draws)


def by_pymc(sampler: str, build: Callable[[], pm.Model]) -> None:
    options = {"tune": 1, "chains": 1, "quiet": True, "compute_convergence_checks": False}
    pm.sample(1, model=build(), nuts_sampler=sampler, **options)


def by_kernel(build: Callable[[], pm.Model]) -> None:
    ready = KernelModel(build()).starting_from(POINT)
    nutpie.sample(ready, draws=1, tune=1, chains=1, progress_bar=False)


def until_chains_start(build: Callable[[], pm.Model]) -> None:
    with patch("nutpie.sample", side_effect=InterruptedError), suppress(InterruptedError):
        pmp.sample(model=build(), quiet=True, random_seed=0)


def one_normal() -> pm.Model:
    with pm.Model() as built:
        pm.Normal("x")
    return built


def with_ode() -> pm.Model:
    return model(pmp.Tsit5(1e-6, 1e-6))


WAITS = {
    "`pmp.sample`, after its search for modes and its test of the solver": partial(
        until_chains_start, with_ode
    ),
    "Its sampler alone": partial(by_kernel, with_ode),
    **{
        f"`pm.sample` by {sampler}{name}": partial(by_pymc, sampler, build)
        for sampler in ("nutpie", "pymc")
        for name, build in [
            ("", with_ode),
            (", with a formula in place of the ODE", partial(model, None)),
            (", of one normal variable", one_normal),
        ]
    },
}


def first_draw(name: str) -> float:
    return _timed(WAITS[name])[1]


def waits(build: float, names: Iterable[str] = WAITS) -> Iterator[tuple]:
    for name in names:
        with TemporaryDirectory() as cache:
            times = [in_new_process(cache, first_draw, name) for _ in range(2)]
        yield name, *(f"{duration(seconds)} ({seconds / build:.2f})" for seconds in times)


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        program, build = stan_program(folder)
        theirs = [
            max(stan_rate(program, metric, solver) for solver in ("rk45", "ckrk"))
            for metric in ("diag_e", "dense_e")
        ]
    header = "Sampler", "Best setting", "Leapfrog step", "Effective draws a second", "Ratio"
    print_table(header, rate_rows(theirs))
    header = f"To the first draw (share of CmdStan's build, {duration(build)})", "Cold", "Warm"
    print_table(header, waits(build))
