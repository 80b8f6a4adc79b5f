"""Uneven steps, and coefficients that change in time."""

import numpy as np
import pytensor.tensor as pt
import pytest
from pytensor.graph import ancestors

import pymc_probnum as pmp
from pymc_probnum.fem.time_grid import TimeGrid
from pymc_probnum.linalg.stacks import StackSolve
from tests.fem.helpers import assert_gradient, function, grid, slope, unit_basis, value
from tests.fem.test_heat import METHODS, Telegraph


def varying(method, times, points):
    """`u = cos(2 t) (1 + x**2 + y)`, which quadratic elements follow exactly."""

    def source(x, t):
        return -2 * (2 + t) * np.sin(2 * t) * exact(x, 0) - 2 * np.exp(t) * np.cos(2 * t)

    return pmp.Heat(
        unit_basis("TriP2", 2),
        initial=lambda x: exact(x, 0),
        capacity=lambda x, t: 2 + t,
        coefficient=lambda x, t: np.exp(t),
        reaction=lambda x, t: t * x[1],
        source=lambda x, t: source(x, t) + t * x[1] * exact(x, t),
        dirichlet=exact,
        robin={
            "right": (lambda x, t: t, lambda x, t: 2 * np.exp(t) * np.cos(2 * t) + t * exact(x, t))
        },
        times=times,
        points=points,
        method=method,
    )


def exact(x, t):
    return np.cos(2 * t) * (1 + x[0] ** 2 + x[1])


@pytest.mark.parametrize("method", METHODS)
def test_order_on_an_uneven_grid_with_every_term_changing(method):
    times, points = np.random.default_rng(0).uniform(0.3, 1, 40), grid([0.3, 0.9])
    counts, errors = np.array([32, 64, 128]), []
    for n in counts:
        model = varying(method(grid=np.linspace(0, 1, n + 1) ** 2), times, points)
        errors.append(np.linalg.norm(value(model.solve()) - exact(points, times[:, None])))
    assert slope(1 / counts, errors) == pytest.approx(method.order, abs=0.15)


def test_equal_steps_share_a_matrix_wherever_they_lie():
    nodes = np.r_[np.arange(0, 1, 0.1), np.arange(1, 3, 0.4), np.arange(3, 3.55, 0.1)]
    model = pmp.Heat(
        unit_basis("LineP1", 2),
        initial=1,
        reaction=1,
        neumann=0,
        times=[3.4],
        method=pmp.ImplicitEuler(grid=nodes),
    )
    solves = [x.owner for x in ancestors([model.solution()]) if x.owner]
    (solve,) = (node for node in solves if isinstance(node.op, StackSolve))
    assert solve.inputs[-3].type.shape[0] == 2
    np.testing.assert_allclose(value(model.solve()), 1.1**-14 * 1.4**-5)
    np.testing.assert_allclose(value(model.at_level(1).solve()), 1.05**-28 * 1.2**-10)


@pytest.mark.parametrize("method", METHODS)
def test_first_and_second_derivatives(method):
    theta = pt.dvector()
    solution = pmp.Heat(
        unit_basis("Quad1", 2),
        initial=theta[0],
        coefficient=lambda x, t: theta[1] + theta[2] * t * x[0],
        capacity=lambda x, t: theta[3] + t,
        dirichlet={"left": lambda x, t: theta[4] * t},
        robin=(theta[5], 1),
        times=[0.3, 0, 0.14],
        method=method(grid=[-1, 0.05, 0.1, 0.25, 0.5, 9]),
    ).solve()
    at = np.linspace(0.5, 1.5, 6)
    assert_gradient(solution, theta, at)
    assert_gradient(pt.grad((solution**2).sum(), theta), theta, at)


def test_polynomials_pass_over_nodes_that_crowd_before_a_long_step():
    nodes = np.array([0, 0.5, 1, 1 + 1e-9, 1 + 2e-9, 2])
    states = pt.constant((nodes**3 + 1e-6 * (-1) ** np.arange(6))[:, None])
    between = TimeGrid(nodes, np.diff(nodes)).interpolated(states, np.array([1.5]), 3)
    np.testing.assert_allclose(value(between), 1.5**3, atol=1e-5)


@pytest.mark.parametrize("multiplies", [False, True])
def test_noise_after_each_step_is_that_of_the_same_ode(multiplies):
    shared = {"times": [0.5, 1], "method": pmp.ImplicitEuler(grid=[0, 0.1, 0.5, 0.6, 1])}
    noise, basis = Telegraph(multiplies=multiplies), unit_basis("LineP1", 2)
    heat = pmp.Heat(basis, initial=2, reaction=0.7, neumann=0, points=0.5, **shared)
    ode, x = pmp.ODE(lambda t, y: -0.7 * y, [2.0], **shared), pt.dvector()
    paths = [m.perturbed(noise, x.reshape(m.noise_shape(noise))) for m in (heat, ode)]
    np.testing.assert_allclose(*function([x], paths)(np.sin(np.arange(1, 6))), rtol=1e-9)


def test_the_default_noise_follows_a_coefficient_that_switches_within_a_step():
    times, points = np.array([0.1, 0.3, 0.6]), np.array([0.3, 0.55])
    model = pmp.Heat(
        unit_basis("LineP1", 6),
        initial=lambda x: np.sin(np.pi * x[0]),
        coefficient=lambda x, t: np.where(t < 0.237, 0.1, 0.4),
        times=times,
        points=points,
        method=pmp.ImplicitEuler(grid=np.linspace(0, 0.8, 17) ** 2),
    )
    integral = 0.1 * times + 0.3 * np.maximum(times - 0.237, 0)
    truth = np.outer(np.exp(-(np.pi**2) * integral), np.sin(np.pi * points))
    plain = np.abs(value(model.solve()) - truth).max()
    for better in model.randomised(pmp.LocalErrorNoise()).mean, model.finer(value).solve():
        assert np.abs(value(better) - truth).max() < plain / 10


def test_a_coefficient_that_turns_negative_is_named():
    k = pt.dscalar()
    model = pmp.Heat(
        unit_basis("LineP1", 4),
        initial=1,
        coefficient=lambda x, t: k - t,
        times=[1],
        method=pmp.ImplicitEuler(step=0.25),
    )
    assert "`coefficient` is not finite and positive" in model.failure(
        lambda x: function([k], x)(0.6)
    )
