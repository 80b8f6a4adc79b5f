"""A model of any size for each feature that has no JAX peer. Its data come from its start."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt

import pymc_probnum as pmp

from . import equations, laplace, method_of_lines
from .problems import lorenz96
from .systems_biology import example

SIGMA = 0.02


def observe(forward, is_inflated: bool = False, pick: Callable = lambda y: y) -> None:
    model = pm.modelcontext(None)
    (mean,) = model.replace_rvs_by_values([pick(forward.solve())])
    exact = model.compile_fn(mean, inputs=model.value_vars, mode="FAST_COMPILE")
    data = np.random.default_rng(0).normal(exact(model.initial_point()), SIGMA)
    if is_inflated:
        pmp.InflatedNormal("y", forward, sigma=SIGMA, observed=data)
    else:
        pm.Normal("y", pick(forward.solve()), SIGMA, observed=data)


def near_one(name: str, shape=()) -> pt.TensorVariable:
    return pm.LogNormal(name, 0, 0.05, shape=shape)


def event_table(n_subjects: int) -> None:
    """Saturable elimination, from a steady state and through three more doses with a lag."""

    def rhs(t, y, capacity, ka):
        return [-ka * y[0], ka * y[0] - capacity * y[1] / (5 + y[1])]

    rows = [{"time": 0, "amt": 2, "ii": 12, "addl": 3, "ss": 1}]
    rows += [{"time": t} for t in (1, 3, 8, 26, 40, 60)]
    table = pd.concat([pd.DataFrame(rows).assign(id=i) for i in range(n_subjects)])
    options = {"shared": (near_one("ka"),), "lag": {1: 0.4 * near_one("lag")}}
    ode = pmp.ODE.from_table(rhs, table, [0, 0], args=(near_one("v", n_subjects),), **options)
    observe(ode, pick=lambda y: y[table["amt"].isna().to_numpy(), 1])


def resets(n_spikes: int) -> None:
    """A leaky neuron, which fires about once in 0.7."""
    spike = pmp.Event(lambda t, v, p: v[0] - 1, lambda t, v, p: [0, v[1]], direction=1)

    def rhs(t, v, p):
        return [2 * p[0] - p[1] * v[0], v[0] - v[1] / 20]

    times = np.linspace(0, 0.7 * n_spikes, 21)[1:]
    ode = pmp.ODE(rhs, [0, 0], times, args=(near_one("p", 2),), events=[spike])
    observe(ode, pick=lambda y: y[:, 1] / 10)


def steady_states(n_doses: int) -> None:
    def rhs(t, y, p):
        rate = p[0] * y[0] * y[1] - p[1] * y[2]
        return [-rate, -rate, rate]

    y0 = np.c_[np.geomspace(0.1, 10, n_doses), np.ones(n_doses), np.zeros(n_doses)]
    times, doses = np.full(n_doses, np.inf), np.arange(n_doses)
    observe(pmp.ODE.batch(rhs, y0, times, subject=doses, shared=(near_one("p", 2),)))


def constraints(n_states: int) -> None:
    """Transport along a column, with binding that is instantaneous."""

    def rhs(t, y, p):
        total, free = y[0], y[1]
        flow = pt.concatenate([[1], free[:-1]]) - free
        return pt.stack([n_states / 2 * p[0] * flow, total - free - free / (p[1] + free)])

    y0, mass = np.zeros((2, n_states // 2)), np.repeat([1, 0], n_states // 2)
    ode = pmp.ODE(rhs, y0, [0.5, 1, 2], args=(near_one("p", 2),), mass=mass)
    observe(ode, pick=lambda y: y[:, 1, :: max(n_states // 20, 1)])


def sparse_and_stiff(n_states: int) -> None:
    rhs, y0 = method_of_lines.fisher_line(n_states)
    ode = pmp.ODE(rhs, y0, method_of_lines.TIMES, args=(near_one("p", 2),))
    observe(ode, pick=lambda y: y[:, :: n_states // 10])


def inflated_ode(n_states: int) -> None:
    problem = lorenz96(n_states, end=1)
    args = (8 * near_one("p", 1),)
    observe(pmp.ODE(problem.field(pt), problem.y0, problem.times, args=args), is_inflated=True)


def petab(_: int) -> pm.Model:
    with TemporaryDirectory() as folder:
        example.write(Path(folder))
        return pmp.from_petab(Path(folder) / "Cascade")


def nonlinear_pde(n_nodes: int, is_inflated: bool = False) -> None:
    observe(equations.conduction(near_one("a", 4), round(n_nodes**0.5))[0], is_inflated)


def pde_in_time(n_nodes: int) -> None:
    observe(equations.fisher(near_one("a", 4), n_nodes, method=pmp.ImplicitMidpoint(0.01))[0])


def inflated_heat(n_nodes: int) -> None:
    a = near_one("a", 2)
    heat = pmp.Heat(
        equations.box(2, round(n_nodes**0.5)),
        coefficient=a[0] / 10,
        source=a[1],
        initial=equations.bump,
        times=[0.25, 0.5, 1],
        method=pmp.ImplicitEuler(0.05),
        points=equations.sensors(2, 10),
    )
    observe(heat, is_inflated=True)


def matern_field(n_nodes: int) -> pm.Model:
    return laplace.model_on(round(n_nodes**0.5))


# What each counts, its sizes, and what adds it to the model in context or else returns one.
FEATURES: dict[str, tuple[str, tuple[int, ...], Callable[[int], pm.Model | None]]] = {
    "Event table": ("subjects", (10, 500), event_table),
    "Events": ("resets", (10, 1000), resets),
    "Steady states": ("doses", (8, 800), steady_states),
    "Constraints": ("states", (4, 400), constraints),
    "Sparse and stiff": ("states", (100, 4000), sparse_and_stiff),
    "InflatedNormal, default method": ("states", (5, 40, 1000), inflated_ode),
    "PEtab": ("states", (16,), petab),
    "Nonlinear PDE": ("nodes", (100, 10_000), nonlinear_pde),
    "Nonlinear PDE, InflatedNormal": ("nodes", (100, 2500), lambda n: nonlinear_pde(n, True)),
    "PDE in time": ("nodes", (50, 2000), pde_in_time),
    "Heat, InflatedNormal": ("nodes", (100, 2500), inflated_heat),
    "Matérn field": ("nodes", (256, 10_000), matern_field),
}


def built(feature: str, size: int) -> pm.Model:
    with pm.Model() as model:
        return FEATURES[feature][2](size) or model
