"""Inverse problems for a log-conductivity field, on which NUTS is slow with an adequate mesh."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import skfem
from scipy.integrate import solve_ivp

import pymc_probnum as pmp

WELLS, RATES = np.array([[0.25, 0.75, 0.5], [0.25, 0.5, 0.75]]), np.array([1.0, -0.7, -0.5])


def conductivity(z, n_terms, dim, decay):
    """`exp` of the smoothest cosines, whose sizes fall as their wave number to this power."""
    waves = np.array(sorted(itertools.product(range(12), repeat=dim), key=np.linalg.norm)[:n_terms])
    sizes = (1 + np.linalg.norm(waves, axis=1)) ** -decay
    sizes *= 1.2 / np.linalg.norm(sizes)
    return lambda x: pt.exp(
        z @ (sizes[:, None] * np.cos(np.pi * waves[..., None] * x).prod(axis=1))
    )


def square(n, degree):
    element = (skfem.ElementTriP1, skfem.ElementTriP2)[degree - 1]()
    return skfem.Basis(skfem.MeshTri.init_tensor(*[np.linspace(0, 1, n + 1)] * 2), element)


def scattered(n, dim):
    """Sensors inside the domain, none of them within 0.06 of a well."""
    points = np.random.default_rng(0).uniform(0.08, 0.92, (dim, 3 * n))
    distances = np.linalg.norm(points[:2, :, None] - WELLS[:, None], axis=0).min(axis=1)
    return points[:, distances > 0.06][:, :n]


def aquifer(coefficient, n, degree):
    return pmp.Diffusion(
        square(n, degree),
        coefficient=coefficient,
        source=1.0,
        point_sources=(WELLS, RATES),
        dirichlet={"left": 0.5, "right": 0.0},
        neumann=0.0,
        points=scattered(49, 2),
    )


def block(coefficient, n, degree):
    mesh = skfem.MeshTet.init_tensor(*[np.linspace(0, 1, n + 1)] * 3)
    return pmp.Diffusion(
        skfem.Basis(mesh, (skfem.ElementTetP1, skfem.ElementTetP2)[degree - 1]()),
        coefficient=coefficient,
        source=3.0,
        dirichlet={"left": 0.5, "right": 0.0},
        neumann=0.0,
        points=scattered(49, 3),
    )


def pumping_test(coefficient, n, degree, step):
    return pmp.Heat(
        square(n, degree),
        initial=0.0,
        times=[0.04, 0.08, 0.16, 0.32],
        method=pmp.ImplicitMidpoint(step=step) if degree == 2 else pmp.ImplicitEuler(step=step),
        coefficient=coefficient,
        point_sources=(WELLS, RATES),
        dirichlet={("left", "right"): 0.0},
        neumann=0.0,
        points=scattered(20, 2),
    )


@dataclass(frozen=True)
class Problem:
    """`forward(coefficient, *discretisation)`, observed with noise of sd `sigma`.

    The user writes `coarse`. The data come from `truth`. `candidates` are in order of cost.
    """

    forward: Callable
    dim: int
    n_terms: int
    decay: float
    sigma: float
    coarse: tuple
    truth: tuple
    candidates: tuple

    def solution(self, z, discretisation):
        field = conductivity(z, self.n_terms, self.dim, self.decay)
        return self.forward(field, *discretisation).solve()

    def true_parameters(self, seed):
        return np.random.default_rng(seed).standard_normal(self.n_terms)

    def data(self, seed, discretisation=None):
        exact = self.solution(pt.constant(self.true_parameters(seed)), discretisation or self.truth)
        return np.random.default_rng([seed, 1]).normal(exact.eval(mode="FAST_COMPILE"), self.sigma)

    def model(self, discretisation, data):
        with pm.Model() as model:
            z = pm.Normal("z", shape=self.n_terms)
            pm.Normal("y", self.solution(z, discretisation), self.sigma, observed=data)
        return model


_SQUARES = tuple((n, 2) for n in (8, 12, 16, 20, 24, 32, 40, 48))
_STEPPED = [(n, 2, step) for n in (16, 20, 24) for step in (0.01, 0.005, 0.0025)]
PROBLEMS = {
    "aquifer": Problem(aquifer, 2, 20, 1.0, 0.001, (8, 1), (64, 2), _SQUARES),
    "3-D": Problem(block, 3, 20, 1.0, 0.002, (4, 1), (14, 2), tuple((n, 2) for n in range(3, 11))),
    "transient": Problem(
        pumping_test,
        2,
        20,
        1.0,
        0.001,
        (8, 1, 0.04),
        (40, 2, 0.00125),
        tuple(sorted(_STEPPED, key=lambda x: x[0] ** 2.3 / x[2])),
    ),
    "100 parameters": Problem(aquifer, 2, 100, 1.5, 0.002, (12, 1), (64, 2), _SQUARES),
}


def predator_prey():
    def rhs(t, y, k):
        return [y[0] * (k[0] - k[1] * y[1]), y[1] * (k[2] * y[0] - k[3])]

    times, rates = np.arange(1.0, 16), np.array([0.55, 0.028, 0.024, 0.8])
    exact = solve_ivp(rhs, (0, 15), [30, 4], t_eval=times, args=(rates,), rtol=1e-10).y.T
    data = np.random.default_rng(0).lognormal(np.log(exact), 0.1)
    with pm.Model() as model:
        k = pm.LogNormal("k", np.log([0.5, 0.03, 0.03, 0.7]), 0.2)
        populations = pmp.ODE(rhs, [30, 4], times, args=(k,)).solve()
        pm.LogNormal("y", pt.log(populations), pm.HalfNormal("sigma", 0.3), observed=data)
    return model


def decay():
    times = np.arange(1.0, 9)
    data = np.random.default_rng(0).normal(2 * np.exp(-0.5 * times), 0.05)
    with pm.Model() as model:
        ode = pmp.ODE(lambda t, y, k: -k * y, 2.0, times, args=(pm.LogNormal("k", 0, 0.5),))
        pm.Normal("y", ode.solve(), 0.05, observed=data)
    return model


def fine_aquifer():
    problem = Problem(aquifer, 2, 6, 1.0, 0.02, (12, 2), (24, 2), ())
    return problem.model(problem.coarse, problem.data(0))


# Models whose own solver is accurate enough.
ADEQUATE = {"decay": decay, "predator and prey": predator_prey, "aquifer": fine_aquifer}
