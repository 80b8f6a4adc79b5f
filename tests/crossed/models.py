"""One small inverse problem for each kind of forward model, and its posterior by quadrature.

Each has one unknown, `k`, and a closed form. The data are exact. Every solver but the adaptive
ones is coarse enough to move the posterior by about its own width.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import pymc as pm
import skfem
from scipy import stats

import pymc_probnum as pmp
from tests.support import PYTHON, decay

TRUTH, PRIOR = 0.5, stats.lognorm(0.2, scale=0.5)
TIMES, POINTS = np.arange(1.0, 5), np.array([0.125, 0.375, 0.625])
SUBJECT, STARTS = np.array([1, 0, 0, 1]), np.array([2.0, 1.5])
ADAPTIVE = ("adaptive", "stiff")
USES = ("solve", "InflatedNormal", "RandomSolution")


@dataclass(frozen=True)
class Kind:
    forward: Callable
    exact: Callable
    sigma: float


def line(cells):
    return skfem.Basis(skfem.MeshLine(np.linspace(0, 1, cells + 1)), skfem.ElementLineP1())


def ode(method):
    return Kind(
        lambda k: pmp.ODE(decay, 2.0, TIMES, args=(k,), method=method),
        lambda k: 2 * np.exp(-k * TIMES),
        sigma=0.08,
    )


KINDS = {
    "adaptive": ode(pmp.Auto()),
    "stiff": ode(pmp.Rosenbrock()),
    "fixed-step": ode(pmp.Euler(step=0.25)),
    "implicit": ode(pmp.ImplicitEuler(step=0.25)),
    "batch": Kind(
        lambda k: pmp.ODE.batch(
            decay, STARTS, TIMES, subject=SUBJECT, shared=(k,), method=pmp.Euler(step=0.25)
        ),
        lambda k: STARTS[SUBJECT] * np.exp(-k * TIMES),
        sigma=0.07,
    ),
    "Diffusion": Kind(
        lambda k: pmp.Diffusion(line(4), coefficient=k, source=1, points=POINTS[None]),
        lambda k: POINTS * (1 - POINTS) / (2 * k),
        sigma=0.025,
    ),
    "Heat": Kind(
        lambda k: pmp.Heat(
            line(16),
            coefficient=k / np.pi**2,
            initial=lambda x: np.sin(np.pi * x[0]),
            times=TIMES[:2],
            points=POINTS[None, :2],
            method=pmp.ImplicitEuler(step=0.25),
        ),
        lambda k: np.outer(np.exp(-k * TIMES[:2]), np.sin(np.pi * POINTS[:2])),
        sigma=0.025,
    ),
    "Simulator": Kind(
        lambda k: pmp.Simulator(lambda n: 2 * (1 - k * TIMES / n) ** n, resolution=10, order=1),
        lambda k: 2 * np.exp(-k * TIMES),
        sigma=0.08,
    ),
}


def build(kind, use, k=None):
    """The model, with `k` unknown or fixed."""
    problem = KINDS[kind]
    with pm.Model() as model:
        forward = problem.forward(pm.LogNormal("k", np.log(0.5), 0.2) if k is None else k)
        data = problem.exact(TRUTH)
        if use == "InflatedNormal":
            pmp.InflatedNormal("y", forward, sigma=problem.sigma, observed=data)
        else:
            mean = forward.solve() if use == "solve" else pmp.RandomSolution("z", forward)
            pm.Normal("y", mean, problem.sigma, observed=data)
    return model


model_of = cache(build)


@dataclass(frozen=True)
class Moments:
    mean: float
    sd: float

    @classmethod
    def by_quadrature(cls, log_likelihood):
        grid = np.linspace(0.25, 0.9, 66)
        weights = PRIOR.pdf(grid) * np.exp([log_likelihood(k) for k in grid])
        return cls(np.average(grid, weights=weights), np.cov(grid, aweights=weights, ddof=0) ** 0.5)


@cache
def posterior(kind, use):
    """That of `k`. Sampling the solver's noise and integrating it out must agree."""
    if use == "RandomSolution":
        return posterior(kind, "InflatedNormal")
    model = model_of(kind, use)
    logp = model.compile_fn(model.observedlogp, mode=PYTHON)
    return Moments.by_quadrature(lambda k: logp({"k_log__": np.log(k)}))


@cache
def exact_posterior(kind):
    exact, sigma = KINDS[kind].exact, KINDS[kind].sigma
    return Moments.by_quadrature(lambda k: stats.norm.logpdf(exact(TRUTH), exact(k), sigma).sum())
