"""FitzHugh-Nagumo with a coarse solver, whose error is ignored, modelled, and then removed.

Run `python case_studies/quickstart.py [PICTURE]`. Set PYMC_PROBNUM_QUICK=1 for fewer draws.
"""

import os
import sys

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
from scipy.integrate import solve_ivp

import pymc_probnum as pmp

TRUTH = {"a": 0.2, "b": 0.2, "c": 3.0}
START, TIMES, SIGMA = [-1, 1], np.arange(1, 21), 0.05
DRAWS = 300 if os.environ.get("PYMC_PROBNUM_QUICK") else 1000
SAMPLING = {"draws": DRAWS, "chains": 4, "random_seed": 1}


def fitzhugh_nagumo(t, z, a, b, c):
    v, w = z
    return [c * (v - v**3 / 3 + w), -(v - a + b * w) / c]


def simulate(seed=0):
    exact = solve_ivp(
        fitzhugh_nagumo, (0, 20), START, t_eval=TIMES, args=TRUTH.values(), rtol=1e-10, atol=1e-12
    )
    return np.random.default_rng(seed).normal(exact.y.T, SIGMA)


def build(data, inflate):
    with pm.Model() as model:
        a, b = pm.Normal("a", 0, 0.5), pm.Normal("b", 0, 0.5)
        c = pm.LogNormal("c", 1, 0.5)
        ode = pmp.ODE(
            fitzhugh_nagumo, START, TIMES, args=(a, b, c), method=pmp.ImplicitEuler(step=0.1)
        )
        if inflate:
            pmp.InflatedNormal("y", ode, sigma=SIGMA, observed=data)
        else:
            pm.Normal("y", ode.solve(), SIGMA, observed=data)
    return model


def main(picture="quickstart.png"):
    data, fits = simulate(), {}
    for label, inflate in [("solver error ignored", False), ("inflated", True)]:
        print(f"Implicit Euler with step 0.1, {label}")
        with build(data, inflate):
            fits[label] = pm.sample(**SAMPLING, **pmp.find_start())
            print(pmp.check_solver(fits[label]), end="\n\n")

    print("The first model again, by pmp.sample")
    fits["pmp.sample"] = pmp.sample(model=build(data, inflate=False), **SAMPLING)
    print(fits["pmp.sample"].attrs["verdict"], end="\n\n")

    tables = {label: az.summary(x, ci_prob=0.95, round_to=3) for label, x in fits.items()}
    table = pd.concat({label: x.assign(truth=TRUTH) for label, x in tables.items()})
    print(table[["truth", "mean", "sd", "eti95_lb", "eti95_ub", "ess_bulk", "r_hat"]].to_string())

    pmp.plot_posteriors(fits, truth=TRUTH).savefig(picture, dpi=130)
    print(f"\nSaved the picture as {picture}")


if __name__ == "__main__":
    main(*sys.argv[1:])
