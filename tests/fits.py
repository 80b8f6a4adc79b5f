"""Models that the tests of randomised integration share."""

import numpy as np
import pymc as pm
import pytensor
import xarray as xr

import pymc_probnum as pmp
from tests.support import PYTHON, decay, fitzhugh_nagumo, reference

TIMES = np.arange(1.0, 21)
TRUTH = {"a": 0.2, "b": 0.2, "c": 3.0}
EXACT = reference(fitzhugh_nagumo, [-1, 1], TIMES, tuple(TRUTH.values()))
FEW = np.arange(1.0, 7)


def oscillator_model(method, sigma, use="inflated"):
    data = np.random.default_rng(0).normal(EXACT, sigma)
    with pm.Model() as model:
        args = pm.Normal("a", 0, 0.5), pm.Normal("b", 0, 0.5), pm.LogNormal("c", 1, 0.5)
        ode = pmp.ODE(fitzhugh_nagumo, [-1, 1], TIMES, args=args, method=method)
        observe(ode, use, sigma, data)
    return model


def decay_model(use, step=0.5, sigma=0.01, data=None):
    data = 2 * np.exp(-0.5 * FEW) if data is None else data
    with pm.Model() as model:
        ode = pmp.ODE(decay, 2.0, FEW, args=(pm.LogNormal("k", -0.5, 0.3),), method=pmp.Euler(step))
        observe(ode, use, sigma, data)
    return model


def observe(ode, use, sigma, data):
    if use == "inflated":
        pmp.InflatedNormal("y", ode, sigma=sigma, observed=data)
    else:
        mean = ode.solve() if use == "plain" else pmp.RandomSolution("z", ode)
        pm.Normal("y", mean, sigma, observed=data)


def function(inputs, outputs):
    return pytensor.function(inputs, outputs, mode=PYTHON)


def fit_of(**draws):
    """A fit with one chain that holds these draws."""
    variables = {
        name: (("chain", "draw", *(f"{name}_dim_{i}" for i in range(np.ndim(x) - 1))), [x])
        for name, x in draws.items()
    }
    n_draws = len(next(iter(draws.values())))
    posterior = xr.Dataset(variables, {"chain": [0], "draw": np.arange(n_draws)})
    return xr.DataTree.from_dict({"posterior": posterior})


def slope(x, y):
    return np.polyfit(np.log(x), np.log(y), 1)[0]
