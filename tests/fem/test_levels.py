import numpy as np
import pytensor.tensor as pt
import pytest
import skfem

import pymc_probnum as pmp
from tests.fem.helpers import assert_gradient, slope, unit_basis, value


def rate(model, exact, levels):
    """The order in the mesh's width or the step, from the errors of successive levels."""
    errors = [np.linalg.norm(value(model.at_level(n).solve()) - exact) for n in levels]
    return slope(0.5 ** np.array(levels), errors)


@pytest.mark.parametrize(
    ("element", "order", "levels"),
    [
        ("LineP1", 2, [2, 3, 4]),
        ("LineP2", 3, [2, 3, 4]),
        ("TriP1", 2, [2, 3, 4]),
        ("TriP3", 4, [1, 2, 3]),
        ("Quad2", 3, [1, 2, 3]),
        ("TetP1", 2, [2, 3]),
        ("Hex1", 2, [1, 2]),
    ],
)
def test_levels_keep_the_element_and_converge_at_its_order(element, order, levels):
    # Two layers, whose flux a du/dx is continuous, with every kind of boundary condition.
    def exact(x):
        return np.sin(2 * x[0] - 1) / layers(x) * np.exp(x[1:].sum(axis=0))

    def layers(x):
        return np.where(x[0] < 0.5, 1, 4)

    def flux(x):
        return 2 * np.cos(2 * x[0] - 1) * np.exp(x[1:].sum(axis=0))

    basis = unit_basis(element, 2)
    mesh = basis.mesh.with_boundaries({"inlet": lambda x: x[0] == 0})
    points = np.random.default_rng(0).uniform(size=(mesh.dim(), 1000))
    model = pmp.Diffusion(
        skfem.Basis(mesh, basis.elem),
        coefficient=layers(mesh.p[:, mesh.t].mean(axis=1)),
        source=lambda x: (5 - len(x)) * layers(x) * exact(x),
        dirichlet=exact,
        neumann={"inlet": lambda x: -flux(x)},
        robin={"right": (3, lambda x: flux(x) + 3 * exact(x))},
        points=points,
    )
    assert model.at_level(0) is model
    assert type(model.at_level(2).basis.elem) is type(basis.elem)
    assert model.at_level(2).basis.nelems == basis.nelems * 4 ** mesh.dim()
    assert rate(model, exact(points), levels) == pytest.approx(order, abs=0.15)


def test_the_whole_field_stays_at_the_users_nodes_and_keeps_its_gradient():
    basis, theta = unit_basis("TriP1", 2), pt.dvector()
    model = pmp.Diffusion(basis, coefficient=theta, source=1, neumann={"top": 1}).at_level(2)
    assert model.solve().type.shape == (basis.N,)
    assert model.field().type.shape == (81,)
    assert_gradient(model.solve(), theta, np.linspace(1, 2, 8))


@pytest.mark.parametrize("method", [pmp.ImplicitEuler, pmp.ImplicitMidpoint])
def test_levels_of_the_heat_equation_halve_the_mesh_and_the_step(method):
    basis, times = unit_basis("LineP1", 8), np.array([0.1, 0.2])
    points = np.random.default_rng(0).uniform(size=200)
    model = pmp.Heat(
        basis,
        initial=basis.doflocs[0],
        capacity=np.full(8, 2),
        source=lambda x, t: (2 + np.pi**2 * t) * np.sin(np.pi * x[0]),
        dirichlet={"right": 1},
        times=times,
        points=points,
        method=method(step=0.05),
    )
    finer = model.at_level(2)
    assert (finer.basis.nelems, finer.method) == (32, method(step=0.0125))
    exact = points + times[:, None] * np.sin(np.pi * points)
    assert rate(model, exact, [1, 2, 3]) == pytest.approx(2, abs=0.15)  # steps are exact in t
    wave = pmp.Heat(
        basis,
        initial=lambda x: np.sin(np.pi * x[0]),
        times=times,
        points=points,
        method=method(step=0.05),
    )
    exact = np.exp(-(np.pi**2) * times[:, None]) * np.sin(np.pi * points)
    assert rate(wave, exact, [2, 3, 4]) == pytest.approx(method.order, abs=0.15)


@pytest.mark.parametrize("fineness", [{"resolution": 8}, {"step": 1 / 8}])
def test_levels_of_a_simulator_converge_at_its_own_order(fineness):
    def compound(n):
        n = n if "resolution" in fineness else 1 / n
        return (1 + 1 / n) ** n

    model = pmp.Simulator(compound, order=1, **fineness)
    assert value(model.at_level(2).solve()) == pytest.approx((1 + 1 / 32) ** 32)
    assert rate(model, np.e, [1, 2, 3]) == pytest.approx(1, abs=0.05)


def test_a_level_that_cannot_be_built_is_refused_at_once():
    model = pmp.Diffusion(unit_basis("TriP1", 4))
    with pytest.raises(ValueError, match="unknowns"):
        model.at_level(12)
    with pytest.raises(ValueError, match="whole number"):
        model.at_level(0.5)
    with pytest.raises(ValueError, match="when refined"):
        pmp.Simulator(pt.ones, order=1, resolution=3).at_level(1)
