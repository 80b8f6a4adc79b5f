"""How often chains reach FitzHugh-Nagumo's main mode: `python -m benchmarks.modes [chains]`."""

import logging
import sys
import time
import warnings

import numpy as np
import pymc as pm

import pymc_probnum as pmp
from benchmarks.calibration_problems import PROBLEMS
from benchmarks.timing import print_table

PROBLEM = PROBLEMS["FitzHugh-Nagumo"]
CASES = [(pmp.ImplicitEuler(step=0.1), 0.05)]
CHAINS_PER_SEARCH = 10


def build(method, sigma, inflated):
    data = PROBLEM.data(sigma)
    with pm.Model() as model:
        a, b, c = pm.Normal("a", 0, 0.5), pm.Normal("b", 0, 0.5), pm.LogNormal("c", 1, 0.5)
        ode = PROBLEM.ode(method, (a, b, c))
        if inflated:
            pmp.InflatedNormal("y", ode, sigma=sigma, observed=data)
        else:
            pm.Normal("y", ode.solve(), sigma, observed=data)
    return model


def arrivals(model, sampler, chains, seed, **start):
    """How many chains end within 0.3, 0.5 and 0.5 of the truth, where only the main mode lies."""
    draws = pm.sample(
        50,
        model=model,
        chains=chains,
        cores=1,
        tune=300,
        nuts_sampler=sampler,
        random_seed=seed,
        progressbar=False,
        compute_convergence_checks=False,
        **start,
    ).posterior
    offsets = [abs(draws[name].mean("draw") - value) for name, value in PROBLEM.truth.items()]
    return int(np.all(np.transpose(offsets) < [0.3, 0.5, 0.5], axis=1).sum())


def rows(chains):
    for method, sigma in CASES:
        for inflated in (False, True):
            model, searches = build(method, sigma, inflated), range(chains // CHAINS_PER_SEARCH)
            pmp.find_start(model)
            began = time.process_time()
            starts = [pmp.find_start(model, random_seed=seed) for seed in searches]
            seconds = (time.process_time() - began) / len(starts)
            cells = []
            for sampler in ("nutpie", "pymc"):
                found = sum(
                    arrivals(model, sampler, CHAINS_PER_SEARCH, seed, **start)
                    for seed, start in enumerate(starts)
                )
                cells += [arrivals(model, sampler, chains, 0), found]
            likelihood = "inflated" if inflated else "deterministic"
            yield method, sigma, likelihood, *(f"{n}/{chains}" for n in cells), f"{seconds:.1f} s"


def jitter_rows(chains):
    """From one mode, with the jitter that `find_start` narrows and with the samplers' own."""
    for method, sigma in CASES:
        model = build(method, sigma, inflated=False)
        narrow = pmp.find_start(model)["initvals"]
        plain = {name: np.array(value) for name, value in narrow.items()}
        for sampler in ("nutpie", "pymc"):
            counts = [arrivals(model, sampler, chains, 0, initvals=x) for x in (narrow, plain)]
            yield method, sampler, *(f"{n}/{chains}" for n in counts)


if __name__ == "__main__":
    logging.getLogger("pymc").setLevel(logging.ERROR)
    warnings.simplefilter("ignore", RuntimeWarning)
    samplers = ["nutpie", "with `find_start`", "PyMC's NUTS", "with `find_start`"]
    header = ["method", "noise sd", "likelihood", *samplers, "search (CPU)"]
    n_chains = int(sys.argv[1]) if sys.argv[1:] else 50
    print_table(header, rows(n_chains))
    print_table(["method", "sampler", "narrow jitter", "PyMC's jitter"], jitter_rows(n_chains))
