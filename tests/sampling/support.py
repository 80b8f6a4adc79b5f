"""Models with coarse solvers, whose exact posteriors are known by quadrature."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import skfem
from scipy import stats

import pymc_probnum as pmp
from tests.support import decay

TIMES, SIGMA = np.arange(1.0, 7), 0.01
DECAY_DATA = np.random.default_rng(0).normal(2 * np.exp(-0.5 * TIMES), SIGMA)
SENSORS = np.array([0.15, 0.3, 0.45, 0.6, 0.8])
QUIET = {"chains": 2, "cores": 1, "random_seed": 1, "progressbar": False}


def decay_model(method):
    with pm.Model() as model:
        k, times = pm.LogNormal("k", -0.5, 0.3), pm.Data("times", TIMES)
        mean = pm.Deterministic("z", pmp.ODE(decay, 2.0, times, args=(k,), method=method).solve())
        pm.Deterministic("later", pmp.ODE(decay, 2.0, [12.0], args=(k,), method=method).solve())
        pm.Normal("y", mean, SIGMA, observed=DECAY_DATA, shape=times.shape)
    return model


def decay_posterior():
    k = np.linspace(0.45, 0.55, 2001)
    misfit = stats.norm.logpdf(DECAY_DATA, 2 * np.exp(-k[:, None] * TIMES), SIGMA).sum(axis=1)
    return moments(k[None], misfit + stats.lognorm(0.3, scale=np.exp(-0.5)).logpdf(k))


def exact_rod(a, c):
    """`-a u'' + c u = 10`, with `u = 0` at both ends."""
    rate = np.sqrt(c / a)
    return 10 / c * (1 - np.cosh(rate * (SENSORS - 0.5)) / np.cosh(rate / 2))


ROD_DATA = np.random.default_rng(0).normal(exact_rod(0.5, 8.0), 0.003)


def rod_model(likelihood=pm.Normal, **shape):
    basis = skfem.Basis(skfem.MeshLine(np.linspace(0, 1, 5)), skfem.ElementLineP1())
    with pm.Model() as model:
        a, c = pm.LogNormal("a", -0.5, 0.4), pm.LogNormal("c", 2, 0.4)
        rod = pmp.Diffusion(basis, coefficient=a, reaction=c, source=10.0, points=SENSORS[None])
        mean = pm.Deterministic("u", rod.solve())
        likelihood("y", mu=mean, sigma=0.003, observed=ROD_DATA, **shape)
    return model


def rod_posterior(law=stats.norm):
    logs = np.reshape(
        np.meshgrid(np.linspace(-1.2, -0.2, 300), np.linspace(1.6, 2.5, 300)), (2, -1)
    )
    misfit = law.logpdf((ROD_DATA - exact_rod(*np.exp(logs)[..., None])) / 0.003).sum(axis=1)
    return moments(np.exp(logs), misfit + stats.norm([-0.5, 2], 0.4).logpdf(logs.T).sum(axis=1))


def flip_flop_model():
    """Swapping the two rates changes nothing but the scale, which has a prior of its own."""
    with pm.Model() as model:
        rates, scale = pm.LogNormal("rates", -0.5, 1, shape=2), pm.LogNormal("scale", 0.3, 1)
        ode = pmp.ODE(
            lambda t, y, k: [-k[0] * y[0], k[0] * y[0] - k[1] * y[1]],
            [1.0, 0.0],
            TIMES,
            args=(rates,),
            method=pmp.Euler(0.25),
        )
        pm.Normal("y", scale * pt.as_tensor(ode.solve())[:, 1], 0.003, observed=FLIP_FLOP_DATA)
    return model


FLIP_FLOP_DATA = 1.5 / 1.2 * (np.exp(-0.3 * TIMES) - np.exp(-1.5 * TIMES))


def moments(values, log_weights):
    weights = np.exp(log_weights - log_weights.max())
    mean = values @ weights / weights.sum()
    return mean, np.sqrt((values - mean[:, None]) ** 2 @ weights / weights.sum())


def assert_matches(fit, names, exact):
    """Within 0.2 sd and 20%, with no allowance for Monte Carlo error."""
    draws = np.array([fit.posterior[name].values.ravel() for name in names])
    np.testing.assert_allclose((draws.mean(axis=1) - exact[0]) / exact[1], 0, atol=0.2)
    np.testing.assert_allclose(draws.std(axis=1), exact[1], rtol=0.2)
