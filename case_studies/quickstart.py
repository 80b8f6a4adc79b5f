"""FitzHugh-Nagumo with a coarse solver, fitted with and without its error.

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
DRAWS = 200 if os.environ.get("PYMC_PROBNUM_QUICK") else 1000


def fitzhugh_nagumo(t, z, a, b, c):
    v, w = z
    return [c * (v - v**3 / 3 + w), -(v - a + b * w) / c]


def simulate():
    exact = solve_ivp(
        fitzhugh_nagumo, (0, 20), START, t_eval=TIMES, args=TRUTH.values(), rtol=1e-10, atol=1e-12
    )
    return np.random.default_rng(0).normal(exact.y.T, SIGMA)


def fit(data, inflate):
    with pm.Model():
        a, b = pm.Normal("a", 0, 0.5), pm.Normal("b", 0, 0.5)
        c = pm.LogNormal("c", 1, 0.5)
        ode = pmp.ODE(
            fitzhugh_nagumo, START, TIMES, args=(a, b, c), method=pmp.ImplicitEuler(step=0.1)
        )
        if inflate:
            pmp.InflatedNormal("y", ode, sigma=SIGMA, observed=data)
        else:
            pm.Normal("y", ode.solve(), SIGMA, observed=data)
        idata = pm.sample(DRAWS, chains=4, random_seed=1, **pmp.find_start())
        print(pmp.check_solver(idata), end="\n\n")
    return idata


def main(picture="quickstart.png"):
    data, fits = simulate(), {}
    for label, inflate in [("solver error ignored", False), ("solver error modelled", True)]:
        print(f"Implicit Euler with step 0.1, {label}")
        fits[label] = fit(data, inflate)

    tables = {label: az.summary(x, ci_prob=0.95, round_to=3) for label, x in fits.items()}
    table = pd.concat({label: x.assign(truth=TRUTH) for label, x in tables.items()})
    print(table[["truth", "mean", "sd", "eti95_lb", "eti95_ub", "ess_bulk", "r_hat"]].to_string())

    pmp.plot_posteriors(fits, truth=TRUTH).savefig(picture, dpi=130)
    print(f"\nSaved the picture as {picture}")


if __name__ == "__main__":
    main(*sys.argv[1:])
