"""Judges `check_solver` against refits with an accurate solver, and times it against the fit.

Run `python -m benchmarks.check_solver [PROBLEM ...]`. Times are CPU seconds, compiling included.
"""

import logging
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import skfem

import pymc_probnum as pmp
from pymc_probnum.model_graph.labels import columns

from .calibration_problems import fitzhugh_nagumo, lotka_volterra, sir
from .timing import print_table

EXACT = pmp.Tsit5(rtol=1e-10)
DEFAULT, TOO_SMALL = pmp.LocalErrorNoise(), pmp.LocalErrorNoise(scale=0.02, centred=False)


@dataclass(frozen=True)
class Problem:
    """`build(solver, noise, data)` adds the variables to the model in context."""

    build: Callable
    truth: dict
    accurate: object
    solvers: list
    randomised: list = field(default_factory=list)

    def model(self, solver, noise=None, data=None):
        with pm.Model() as model:
            self.build(solver, noise, data)
        return model

    def simulate(self):
        truth = {name: np.asarray(value, float) for name, value in self.truth.items()}
        model = pm.do(self.model(self.accurate), truth)
        return pm.draw(model["y"], random_seed=1, mode="FAST_COMPILE")

    def fit(self, model, **settings):
        """Chains start at the truth: finding the main mode is not what is measured here."""
        return pm.sample(
            model=model,
            chains=2,
            cores=1,
            initvals=self.truth,
            compile_kwargs={"jitter_rvs": set()},
            random_seed=1,
            quiet=True,
            compute_convergence_checks=False,
            **settings,
        )


def gaussian(forward, noise, sigma, data, observe=None):
    if noise is None:
        pm.Normal("y", forward.measured(forward.solve(), observe), sigma, observed=data)
    else:
        pmp.InflatedNormal("y", forward, sigma=sigma, noise=noise, observe=observe, observed=data)


def neuron(method, noise, data):
    args = pm.Normal("a", 0, 0.5), pm.Normal("b", 0, 0.5), pm.LogNormal("c", 1, 0.5)
    ode = pmp.ODE(fitzhugh_nagumo, [-1, 1], np.arange(1, 21), args=args, method=method)
    gaussian(ode, noise, 0.05, data)


def predators(method, noise, data):
    rates = pm.LogNormal("rates", np.log([1, 0.05, 1, 0.05]), 1)
    start = pm.LogNormal("start", np.log(10), 1, shape=2)
    ode = pmp.ODE(lotka_volterra, start, np.arange(21), args=list(rates), method=method)
    gaussian(ode, noise, pm.HalfNormal("sigma", 0.5), data, pt.log)


def epidemic(method, noise, data):
    args = pm.LogNormal("beta", 0, 1), pm.LogNormal("gamma", -1, 1)
    ode = pmp.ODE(sir, [0.99, 0.01, 0], np.arange(1, 16), args=args, method=method)
    states = ode.solve() if noise is None else pmp.RandomSolution("z", ode, noise=noise)
    pm.Poisson("y", 1000 * states[:, 1], observed=data)


def absorption(t, z, ka, ke):
    return [-ka * z[0], ka * z[0] - ke * z[1]]


def subjects(method, noise, data, n=12):
    centre, spread = pm.Normal("centre", [0, -2], 1), pm.HalfNormal("spread", 0.5, shape=2)
    rates = pt.exp(pm.Normal("log_rates", centre, spread, shape=(n, 2)))
    times = [0.5, 1, 2, 4, 8, 12, 24]
    ode = pmp.ODE.batch(
        absorption,
        np.tile([10, 0], (n, 1)),
        np.tile(times, n),
        subject=np.repeat(range(n), len(times)),
        args=(rates[:, 0], rates[:, 1]),
        method=method,
    )
    gaussian(ode, noise, pm.HalfNormal("sigma", 0.5), data, lambda z: z[1])


def rod(cells, noise, data):
    weights = pm.Normal("weights", shape=3)
    basis = skfem.Basis(skfem.MeshLine(np.linspace(0, 1, cells + 1)), skfem.ElementLineP1())
    forward = pmp.Diffusion(
        basis,
        coefficient=lambda x: pt.exp(weights @ np.cos(np.pi * np.arange(3)[:, None] * x[0]) / 2),
        source=10.0,
        points=np.linspace(0.07, 0.93, 12)[None],
    )
    gaussian(forward, noise, 0.005, data)


def plate(cells, noise, data):
    weights, nodes = pm.Normal("weights", shape=4), np.linspace(0, 1, cells + 1)

    def coefficient(x):
        across, up = np.cos(np.pi * x)
        return pt.exp(weights @ np.array([across**0, across, up, across * up]) / 2)

    basis = skfem.Basis(skfem.MeshQuad.init_tensor(nodes, nodes), skfem.ElementQuad1())
    sensors = np.reshape(np.meshgrid(*[np.linspace(0.14, 0.86, 5)] * 2), (2, -1))
    forward = pmp.Diffusion(basis, coefficient=coefficient, source=10.0, points=sensors)
    gaussian(forward, noise, 0.01, data)


PROBLEMS = {
    "FitzHugh-Nagumo": Problem(
        neuron,
        {"a": 0.2, "b": 0.2, "c": 3.0},
        EXACT,
        [
            *(pmp.ImplicitEuler(h) for h in (0.1, 0.005)),
            *(pmp.Heun(h) for h in (0.1, 0.02)),
            *(pmp.RK4(h) for h in (0.25, 0.1)),
            *(pmp.Tsit5(rtol) for rtol in (1e-2, 1e-6)),
        ],
        [(pmp.ImplicitEuler(0.1), DEFAULT), (pmp.ImplicitEuler(0.1), TOO_SMALL)],
    ),
    "Lotka-Volterra": Problem(
        predators,
        {"rates": [0.55, 0.028, 0.8, 0.024], "start": [30.0, 4.0], "sigma": 0.1},
        EXACT,
        [pmp.Euler(0.05), pmp.Euler(0.01), pmp.Heun(0.5), pmp.RK4(0.5)],
        [(pmp.Euler(0.05), DEFAULT), (pmp.Euler(0.1), TOO_SMALL)],
    ),
    "SIR-counts": Problem(
        epidemic,
        {"beta": 1.5, "gamma": 0.3},
        EXACT,
        [pmp.Euler(0.25), pmp.Heun(0.25), pmp.Heun(0.05), pmp.RK4(0.5)],
        [(pmp.Euler(0.25), DEFAULT), (pmp.Euler(0.25), TOO_SMALL)],
    ),
    "12-subjects": Problem(
        subjects,
        {
            "centre": [0.0, -2.0],
            "spread": [0.4, 0.3],
            "log_rates": np.random.default_rng(0).normal([0, -2], [0.4, 0.3], (12, 2)),
            "sigma": 0.2,
        },
        EXACT,
        [pmp.ImplicitEuler(0.25), pmp.ImplicitMidpoint(0.5), pmp.RK4(0.25)],
        [(pmp.ImplicitEuler(0.25), DEFAULT), (pmp.ImplicitEuler(0.25), TOO_SMALL)],
    ),
    "1-D-diffusion": Problem(
        rod,
        {"weights": [0.3, -0.8, 0.5]},
        1024,
        [8, 16, 24, 96],
        [(8, DEFAULT), (8, TOO_SMALL)],
    ),
    "2-D-diffusion": Problem(
        plate,
        {"weights": [0.3, -0.8, 0.5, 0.6]},
        64,
        [6, 12, 32],
        [(4, DEFAULT), (4, TOO_SMALL)],
    ),
}


def timed(function, *args):
    start = time.process_time()
    return function(*args), time.process_time() - start


def describe(solver):
    if isinstance(solver, int):
        return f"{solver} cells a side"
    return f"Tsit5(rtol={solver.rtol})" if isinstance(solver, pmp.Tsit5) else str(solver)


def expectation(shifts, ratios, is_randomised):
    """What a fit should be told. Near a limit, the refit's own noise allows either verdict."""
    if is_randomised:
        reach = (shifts + 1.28 / ratios).max()  # of the refit's 80% intervals; the limit is 1.96
        return "flag" if reach > 2.2 else "pass" if reach < 1.8 else "either"
    shift, ratio = shifts.max(), np.maximum(ratios, 1 / ratios).max()
    if shift > 0.35 or ratio > 1.35:
        return "flag"
    return "pass" if shift <= 0.12 and ratio <= 1.12 else "either"


def compare(name, problem):
    """A row for each fit. What it should be told comes from the refit alone."""
    data, free = problem.simulate(), list(problem.truth)
    refit = problem.fit(problem.model(problem.accurate, data=data), draws=2000)
    exact = columns(refit.posterior.dataset[free])
    for solver, noise in [(solver, None) for solver in problem.solvers] + problem.randomised:
        model = problem.model(solver, noise, data)
        idata, fitting = timed(problem.fit, model)
        report, checking = timed(pmp.check_solver, idata, model)
        draws = columns(idata.posterior.dataset[free])
        shifts, ratios = (
            ((exact.mean() - draws.mean()) / draws.std()).abs(),
            draws.std() / exact.std(),
        )
        expected = expectation(shifts, ratios, noise is not None)
        verdict = "pass" if report.reliable else "flag"
        told = verdict if report.cause in (None, "solver") else f"flag ({report.cause})"
        yield (
            name,
            describe(solver),
            "none" if noise is None else "default" if noise is DEFAULT else "too small",
            f"{shifts.max():.2f}",
            f"{report.table['shift'].abs().max():.2f}",
            f"{np.exp(np.abs(np.log(ratios)).max()):.2f}",
            f"{np.exp(np.abs(np.log(report.table['sd_ratio'])).max()):.2f}",
            str(report.reference_level),
            str(report.n_draws),
            expected,
            told if expected in (verdict, "either") else f"**{told}: wrong**",
            f"{fitting:.2f}",
            f"{checking:.2f}",
        )


def main(names):
    logging.getLogger("pymc").setLevel(logging.ERROR)
    header = ["problem", "solver", "noise", "true shift", "found", "true sd error", "found"]
    header += ["level", "draws", "should", "did", "fit, s", "check, s"]
    print_table(header, (row for name in names for row in compare(name, PROBLEMS[name])))


if __name__ == "__main__":
    main(sys.argv[1:] or PROBLEMS)
