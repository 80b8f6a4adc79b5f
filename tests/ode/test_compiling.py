"""A new step, tolerance or data set compiles nothing, and a longer table makes no step dearer."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.graph import ancestors, graph_replace
from scipy import stats

import pymc_probnum as pmp
from pymc_probnum.compiler import ir
from pymc_probnum.compiler.functions import Function, placeholder
from pymc_probnum.compiler.scalar_function import as_scalars
from pymc_probnum.ode.rhs.expansion import expanded
from pymc_probnum.ode.rhs.graph import Moving
from tests.support import (
    ONE_SOLVE,
    assert_gradient_matches_differences,
    decay,
    last_and_gradient,
    value,
)


@pytest.fixture
def written(monkeypatch):
    """The modules that are written from now on."""
    modules, enter = set(), ir.Routine.__enter__
    monkeypatch.setattr(ir.Routine, "__enter__", lambda x: modules.add(id(x.module)) or enter(x))
    return modules


def test_a_new_step_is_taken_without_compiling(written):
    for n in (4, 8, 64):
        written.clear()
        found, (slope,) = last_and_gradient(decay, 1, [1], [0.5], pmp.Euler(1 / n))
        np.testing.assert_allclose([found, -slope], (1 - 0.5 / n) ** np.array([n, n - 1]), 1e-13)
    assert not written


def test_a_new_grid_is_taken_without_compiling(written):
    for nodes in ([0, 0.3, 1], np.linspace(0, 1, 30) ** 2):
        written.clear()
        found, _ = last_and_gradient(decay, 1, [1], [0.5], pmp.Euler(grid=nodes))
        assert found == pytest.approx(np.prod(1 - 0.5 * np.diff(nodes)), rel=1e-13)
    assert not written


@pytest.mark.parametrize("rate", [3.0, 1e7], ids=["mild", "stiff"])
def test_a_new_tolerance_is_met_without_compiling(rate, written):
    exact = rate * (rate * np.cos(10) + np.sin(10) - rate * np.exp(-10 * rate)) / (1 + rate**2)
    errors = []
    for rtol in (1e-3, 1e-8):
        written.clear()
        method = pmp.Auto(rtol, max_steps=round(1e3 * rtol**-0.2), min_steps=1 / rtol**0.1)
        found, _ = last_and_gradient(lambda t, y, k: k * (pt.cos(t) - y), 0, [10], [rate], method)
        errors.append(abs(found - exact))
    assert not written
    assert errors[1] < min(1e-7, errors[0] / 10)


def test_each_solve_keeps_its_own_limit_of_steps():
    odes = [pmp.ODE(decay, 1, [30], args=(1,), method=pmp.Tsit5(max_steps=n)) for n in (20, 2000)]
    assert value(pt.stack([ode.status() for ode in odes])).astype(bool).tolist() == [True, False]


def with_table(kind, values):
    knots = np.linspace(0, 1, values.type.shape[0])

    def chain(t, y):
        return pt.interp(t, knots, values) * pt.roll(y, 1) - y**2

    def delayed(t, y):
        return pt.interp(t - np.arange(70) / 700, knots, values) - y

    if kind == "delayed":
        return pmp.ODE(delayed, np.ones(70), [0.1], method=pmp.Heun(0.01)).solve()
    if kind == "filter":
        ode = pmp.ODE(chain, [1, 2], [0.05, 0.1], method=pmp.Euler(0.05))
        return ode.marginal_logp(pmp.LocalErrorNoise(), pt.ones((2, 2)), pt.ones((2, 2)), None)
    method = pmp.Rosenbrock(1e-8) if kind == "stiff" else pmp.Tsit5(1e-8)
    return pmp.ODE(chain, np.linspace(1, 2, 40), [0.1], method=method).solve()


@pytest.mark.parametrize("kind", ["chain", "stiff", "delayed", "filter"])
def test_a_long_table_has_its_gradient(kind):
    values = 2 + np.sin(np.linspace(0, 30, 5000))
    assert_gradient_matches_differences(lambda x: with_table(kind, x), values, 1e-5, step=1e-4)


@pytest.mark.parametrize("shape", [(), (30,)])
def test_the_gradient_of_a_look_up_does_not_pass_over_its_table(shape):
    def cost(n_knots):
        t, table = placeholder(*shape), placeholder(n_knots)
        (found,) = expanded([pt.interp(t, np.arange(n_knots), table)], Moving(t))
        sorted_table = next(x for x in ancestors([found]) if x.owner and table in x.owner.inputs)
        found = graph_replace(found, {sorted_table: (given := placeholder(n_knots))})
        with ir.Routine(ir.Module(), 0):
            return Function([t, given], [found]).adjoint.body([False, True]).routine.cost

    assert cost(100_000) < 2 * cost(1000)


@pytest.mark.parametrize("inflated", [False, True])
def test_other_subjects_rows_and_doses_are_taken_without_compiling(inflated, written):
    for n_subjects, n_rows, n_doses in (2, 3, 1), (30, 8, 3):
        written.clear()
        times, given = np.arange(n_rows) + 1.0, np.arange(n_doses) / 2
        rows = [{"time": t, "amt": 1} for t in given] + [{"time": t + 0.5} for t in times]
        table = pd.DataFrame([{"id": i, **row} for i in range(n_subjects) for row in rows])
        k = pt.vector(shape=(n_subjects,))
        ode = pmp.ODE.from_table(decay, table, y0=[0], args=(k,), method=pmp.Heun(0.01))
        exact = np.exp(given - times[-1] - 0.5).sum()
        last = ode.solve()[-1, 0]
        if inflated:
            data = np.full((len(table), 1), np.nan)
            data[-1] = exact
            last = pm.logp(pmp.InflatedNormal.dist(ode, sigma=1), data).sum()
        f = pytensor.function([k], [last, pt.grad(last, k)], mode=ONE_SOLVE)
        expected = stats.norm.logpdf(0) if inflated else exact
        assert f(np.ones(n_subjects))[0] == pytest.approx(expected, rel=1e-3)
    assert not written


def test_the_code_of_a_dense_jacobian_grows_no_faster_than_its_right_hand_side():
    def length(n):
        y, k = placeholder(n), placeholder()
        mean = y.mean()
        field = as_scalars(Function([y, k], [pt.stack([k * mean - x**2 * k for x in y])]))
        with ir.Routine(module := ir.Module(), 0):
            field.jacobian(0).adjoint.body([True, True])
        return sum(len(routine.lines) for routine in module.routines)

    assert length(300) < 2.5 * length(150)
