"""A decay whose posteriors are known in closed form, and fits made without a sampler."""

import arviz as az
import numpy as np
import pymc as pm

import pymc_probnum as pmp
from tests.support import decay

TIMES = np.arange(1.0, 5)
EXACT = np.exp(-0.5 * TIMES)


def euler(step):
    return (1 - 0.5 * step) ** np.round(TIMES / step)


def as_fit(**draws):
    return az.from_dict(
        {"posterior": {n: x.reshape(2, -1, *x.shape[1:]) for n, x in draws.items()}}
    )


def conjugate(design, data, cov):
    """The mean and sd of x, for x ~ N(0, 10^2) and data ~ N(x * design, cov)."""
    weights = np.linalg.solve(cov * np.eye(len(design)) if np.isscalar(cov) else cov, design)
    precision = 0.01 + weights @ design
    return data @ weights / precision, precision**-0.5


def normal_fit(mean, sd, n=2000, seed=0):
    return as_fit(x=np.random.default_rng(seed).normal(mean, sd, (n, *np.shape(mean))))


def grid_draws(grid, logp, n=2000):
    mass = np.exp(logp - logp.max())
    return np.random.default_rng(0).choice(grid, n, p=mass / mass.sum())


def decay_model(step, sigma, data=2 * EXACT, noise=None):
    with pm.Model() as model:
        ode = pmp.ODE(decay, pm.Normal("x", 0, 10), TIMES, args=(0.5,), method=pmp.Euler(step))
        if noise is None:
            pm.Normal("y", ode.solve(), sigma, observed=data)
        else:
            pmp.InflatedNormal("y", ode, sigma=sigma, noise=noise, observed=data)
    return model
