"""Times `pmp.sample` against NUTS on the cheapest adequate discretisation.

python -m benchmarks.equal_cost [--full] [names of problems, or "adequate"]

Each contestant has a process of its own and an empty cache, so compiling counts. Times are CPU
seconds, for four chains of 1,000 draws. The baseline takes many minutes, so without `--full` it is
not run: its time is that of compiling, plus its time per gradient, times the gradients that NUTS
takes on an equivalent posterior: the coarse model's, given data that it simulates with the same
parameters and noise.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import arviz as az
import numpy as np
import nutpie
import pymc as pm

import pymc_probnum as pmp
from pymc_probnum.model_graph.log_density import BatchedDensity

from .equal_cost_problems import ADEQUATE, PROBLEMS
from .timing import duration, print_table, race, ratio

SETTINGS = {"chains": 4, "cores": 1, "random_seed": 1, "progressbar": False}
METRICS = ("diag", "low_rank")  # nutpie's default, and its best on these posteriors
MAX_SHIFT, TESTS = 0.2, 24


def in_new_process(function, *arguments, cache=None):
    with tempfile.TemporaryDirectory() as empty:
        os.environ["PYTENSOR_FLAGS"] = f"base_compiledir={cache or empty}"
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(function, *arguments).result()


def effective_draws(fit):
    return float(az.ess(fit)["z"].min())


def ours(name, data):
    problem, started = PROBLEMS[name], time.process_time()
    fit = pmp.sample(model=problem.model(problem.coarse, data), **SETTINGS)
    return time.process_time() - started, fit


def worst_shifts(problem, data, fit):
    """Of any mean, to first order: of the fit, and of each candidate in turn.

    Each is the covariance of a parameter with the difference of two log-densities. That difference
    is nearly linear, so regressing it on the parameters takes few solves of the true model.
    """
    z = az.extract(fit, var_names="z").transpose("sample", ...).to_numpy()
    chosen = np.linspace(0, len(z) - 1, TESTS + 2 * problem.n_terms).astype(int)
    design = np.column_stack([np.ones(len(chosen)), z[chosen]])

    def logp(discretisation):
        model = problem.model(discretisation, data)
        return BatchedDensity(model)({model["z"]: z[chosen]})[0]

    def worst(other):
        slopes = np.linalg.lstsq(design, other - exact)[0][1:]
        return abs(np.cov(z.T) @ slopes / z.std(axis=0)).max()

    exact = logp(problem.truth)
    yield None, worst(fit["sample_stats"]["sampled_logp"].to_numpy().ravel()[chosen])
    yield from ((candidate, worst(logp(candidate))) for candidate in problem.candidates)


def baseline(name, data, discretisation, start, is_full):
    """The time of one gradient, and for each metric the seconds and the effective draws."""
    problem, started = PROBLEMS[name], time.process_time()
    compiled = nutpie.compile_pymc_model(problem.model(discretisation, data))
    compiling = time.process_time() - started
    gradient = race({"": lambda: compiled.logp_func(start)})[""]
    if not is_full:
        twin = problem.model(problem.coarse, problem.data(0, problem.coarse))
        compiled = nutpie.compile_pymc_model(twin)
    runs = {}
    for metric in METRICS:
        started = time.process_time()
        fit = nutpie.sample(
            compiled, chains=4, cores=1, seed=1, adaptation=metric, progress_bar=False
        )
        seconds = time.process_time() - started
        if not is_full:
            groups = fit["warmup_sample_stats"], fit["sample_stats"]
            seconds = gradient * sum(int(group["n_steps"].sum()) for group in groups)
        runs[metric] = compiling + seconds, effective_draws(fit)
    return gradient, runs


def row(name, is_full):
    problem = PROBLEMS[name]
    seconds, fit = in_new_process(ours, name, data := problem.data(0))
    print(f"{name}: {seconds:.0f} s, {fit.attrs['solver']}", file=sys.stderr)
    shifts = worst_shifts(problem, data, fit)
    own_shift = next(shifts)[1]
    for adequate, shift in shifts:
        print(f"{name}: {adequate} moves a mean by {shift:.2f} sd", file=sys.stderr)
        if shift < MAX_SHIFT:
            break
    start = fit["posterior"]["z"].to_numpy()[0, 0]
    gradient, runs = in_new_process(baseline, name, data, adequate, start, is_full)
    rate = effective_draws(fit) / seconds
    return (
        name,
        f"{seconds:.0f} s, {effective_draws(fit):,.0f}",
        f"{'yes' if fit.attrs['reliable'] else 'no'}, {own_shift:.2f}",
        f"{adequate}, {duration(gradient)}",
        *(f"{t:,.0f} s, {ess:,.0f}: {ratio(rate * t / ess)}" for t, ess in runs.values()),
    )


def timed(name, is_ours):
    started = time.process_time()
    fit = (pmp.sample if is_ours else pm.sample)(model=ADEQUATE[name](), quiet=True, **SETTINGS)
    assert not is_ours or fit.attrs["reliable"]
    return time.process_time() - started


def adequate_row(name):
    times = []
    for is_ours in (False, True):
        with tempfile.TemporaryDirectory() as cache:
            times.append([in_new_process(timed, name, is_ours, cache=cache) for _ in range(2)])
    return name, *(f"{a:.1f} s, {b:.1f} s: {b / a:.2f}x" for a, b in zip(*times, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*PROBLEMS, "adequate"])
    parser.add_argument("--full", action="store_true")
    options = parser.parse_args()
    header = ["Problem", "pmp.sample: time, ESS", "Reliable, worst shift", "Adequate, gradient"]
    if names := [name for name in options.names if name != "adequate"]:
        rows = (row(name, options.full) for name in names)
        print_table([*header, *(f"NUTS, {metric}: gain" for metric in METRICS)], rows)
    if "adequate" in options.names:
        header = ["Model", "Empty cache: pm.sample, pmp.sample", "Second run"]
        print_table(header, map(adequate_row, ADEQUATE))


if __name__ == "__main__":
    main()
