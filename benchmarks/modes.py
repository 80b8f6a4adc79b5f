"""How well `find_start` finds modes: `python -m benchmarks.modes [TABLE ...]`.

The tables are `searches`, `boehm`, `lynx_hare` and `chains`. Those on real data need
`../shared/data`, and are skipped without it.
"""

import json
import logging
import sys
import time
import warnings
from dataclasses import replace

import arviz as az
import numpy as np
import nutpie
import pymc as pm
from pymc.initial_point import make_initial_point_fn

import pymc_probnum as pmp
from benchmarks import multimodal
from benchmarks.calibration_problems import PROBLEMS
from benchmarks.timing import print_table

PROBLEM = PROBLEMS["FitzHugh-Nagumo"]
CHAINS = 30
SEARCH_HEADER = ["problem", "unknowns", "right", "confirmed", "climbs", "gradients", "CPU"]


def build(method, sigma):
    data = PROBLEM.data(sigma)
    with pm.Model() as model:
        a, b, c = pm.Normal("a", 0, 0.5), pm.Normal("b", 0, 0.5), pm.LogNormal("c", 1, 0.5)
        ode = PROBLEM.ode(method, (a, b, c))
        pm.Normal("y", ode.solve(), sigma, observed=data)
    return model


def arrivals(model, sampler, initvals):
    """How many chains end within 0.3, 0.5 and 0.5 of the truth, where only the main mode lies."""
    draws = pm.sample(
        50,
        model=model,
        chains=CHAINS,
        cores=1,
        tune=300,
        nuts_sampler=sampler,
        random_seed=0,
        progressbar=False,
        compute_convergence_checks=False,
        initvals=initvals,
    ).posterior
    offsets = [abs(draws[name].mean("draw") - value) for name, value in PROBLEM.truth.items()]
    return int(np.all(np.transpose(offsets) < [0.3, 0.5, 0.5], axis=1).sum())


def chain_rows():
    """From the samplers' own starts, from `find_start`, and from its mode with their jitter."""
    model = build(pmp.ImplicitEuler(step=0.1), 0.05)
    narrow = pmp.find_start(model)["initvals"]
    plain = {name: np.array(value) for name, value in narrow.items()}
    for sampler in ("nutpie", "pymc"):
        yield sampler, *(arrivals(model, sampler, start) for start in (None, plain, narrow))


def searched(name, model, is_right, n_seeds):
    """A row of medians over seeds, with the most climbs in brackets."""
    starts, seconds = [], []
    for seed in range(n_seeds):
        began = time.process_time()
        starts.append(pmp.find_start(model, random_seed=seed))
        seconds.append(time.process_time() - began)
    climbs = [start.n_climbs for start in starts]
    return (
        name,
        len(starts[0].modes[0].x),
        f"{sum(map(is_right, starts))}/{n_seeds}",
        f"{sum(start.confirmed for start in starts)}/{n_seeds}",
        f"{np.median(climbs):.0f} ({max(climbs)})",
        f"{np.median([start.n_evaluations for start in starts]):,.0f}",
        f"{np.median(seconds):.1f} s",
    )


def has_modes(*expected):
    """A test that each of `expected` is within 0.3 of a mode, and the first of the heaviest."""

    def is_at(mode, point):
        return all(np.allclose(mode.initvals[x], point[x], atol=0.3) for x in point)

    return lambda start: (
        is_at(start.modes[0], expected[0])
        and all(any(is_at(mode, point) for mode in start.modes) for point in expected)
    )


def search_rows():
    yield searched("FitzHugh-Nagumo", multimodal.fitzhugh_nagumo(), has_modes(PROBLEM.truth), 10)
    frequencies = has_modes({"natural": 6.3, "forcing": 2.7})
    yield searched("Forced spring", multimodal.forced_spring(), frequencies, 3)
    twins = has_modes({"ka": 1, "ke": 0.2}, {"ka": 0.2, "ke": 1})
    yield searched("Flip-flop", multimodal.flip_flop(), twins, 10)
    twins = has_modes({"typical": np.log([1, 0.2, 10])}, {"typical": np.log([0.2, 1, 2])})
    for centred, name in (False, "non-centred"), (True, "centred"):
        model = multimodal.flip_flop_population(centred)
        yield searched(f"Flip-flop, 12 subjects, {name}", model, twins, 3)


def boehm_rows():
    model = multimodal.boehm()

    def is_best(start):  # the next best optimum is at 145.8
        return multimodal.minus_log_likelihood(model, start["initvals"]) < 139.2

    yield searched("Boehm", model, is_best, 20)


def sampled(compiled, model, initvals, seed):
    """What `pm.sample(chains=4, initvals=initvals)` does, but for compiling again."""
    jittered = make_initial_point_fn(model=model, overrides=initvals, jitter_rvs={*model.free_RVs})
    compiled = replace(
        compiled, initial_point_func=lambda seed: np.concatenate([*jittered(seed).values()])
    )
    return nutpie.sample(compiled, chains=4, cores=1, seed=seed + 1, progress_bar=False)


def lynx_hare_rows(n_seeds=20):
    """Every chain counts. A fit matches if its means are within 0.2 sd, and its sds within 20%."""
    model, path = multimodal.lynx_hare(), multimodal.DATA / "lynx_hare" / "reference.json"
    reference = json.loads(path.read_text())["parameters"].values()
    mean, sd = np.transpose([(x["mean"], x["sd"]) for x in reference])
    compiled, fits = nutpie.compile_pymc_model(model), []
    for seed in range(n_seeds):
        start = pmp.find_start(model, random_seed=seed)
        fit = sampled(compiled, model, start["initvals"], seed)
        table = az.summary(fit, ["theta", "start", "sigma"], round_to="none")
        shift, ratio = abs(table["mean"] - mean) / sd, abs(table["sd"] / sd - 1)
        fits.append((shift.max(), ratio.max(), table["r_hat"].max(), start.n_climbs))
    shifts, ratios, r_hats, climbs = np.transpose(fits)
    n_matches = np.count_nonzero((shifts < 0.2) & (ratios < 0.2))
    worst = f"{shifts.max():.2f} sd", f"{ratios.max():.0%}", f"{r_hats.max():.3f}"
    yield f"{n_matches}/{n_seeds}", *worst, f"{np.median(climbs):.0f} ({climbs.max():.0f})"


TABLES = {
    "searches": (SEARCH_HEADER, search_rows()),
    "boehm": (SEARCH_HEADER, boehm_rows()),
    "lynx_hare": (["match", "worst mean", "worst sd", "worst R-hat", "climbs"], lynx_hare_rows()),
    "chains": (["sampler", "its own starts", "its own jitter", "`find_start`"], chain_rows()),
}

if __name__ == "__main__":
    logging.getLogger("pymc").setLevel(logging.ERROR)
    warnings.simplefilter("ignore", RuntimeWarning)
    warnings.filterwarnings("ignore", "find_start")
    for name in sys.argv[1:] or TABLES:
        if name not in ("boehm", "lynx_hare") or multimodal.DATA.is_dir():
            print_table(*TABLES[name])
