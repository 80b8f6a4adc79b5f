"""Axisymmetry, pure Neumann problems, moving sources, terms by node or region, curved edges."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytensor.tensor as pt
import pytest
import skfem
from pytensor.graph import vectorize_graph

import pymc_probnum as pmp
from tests.fem.helpers import (
    assert_gradient,
    function,
    slope,
    unit_basis,
    unstructured_square,
    value,
)

DATA = Path(__file__).parents[3] / "shared" / "data"
POINTS = np.random.default_rng(0).uniform(0.05, 0.95, (2, 30))
NOISE = pmp.LocalErrorNoise()


def assert_improved(model, truth, gain=10):
    """The default noise's mean and the next finer model are both far closer to the truth."""
    plain = np.abs(value(model.solve()) - truth).max()
    for better in model.randomised(NOISE).mean, model.finer(value).solve():
        assert np.abs(value(better) - truth).max() < plain / gain


@pytest.mark.parametrize(("element", "order"), [("TriP1", 2), ("Quad2", 3)])
def test_order_about_an_axis(element, order):
    def exact(x):
        return np.cos(x[0] ** 2) * np.exp(x[1])

    def source(x):
        s = x[0] ** 2
        return (4 * np.sin(s) + (4 * s - 1) * np.cos(s)) * np.exp(x[1])

    counts, errors = np.array([4, 8, 16]), []
    for n in counts:
        model = pmp.Diffusion(
            unit_basis(element, n),
            axisymmetric=True,
            source=source,
            dirichlet=exact,
            robin={"top": (2, lambda x: 3 * exact(x))},
            points=POINTS,
        )
        errors.append(np.linalg.norm(value(model.solve()) - exact(POINTS)))
    assert slope(1 / counts, errors) == pytest.approx(order, abs=0.25)


def test_a_well_on_the_axis_or_at_its_radius_gives_thiems_formula():
    r = np.array([3.0, 30.0])
    thiem = 5 / (2 * np.pi * 2) * np.log(100 / r)
    wells = {"point_sources": (0, 5)}, {"neumann": {"left": 5 / (2 * np.pi * 0.1)}}
    for first, well in zip((0, 0.1), wells, strict=True):
        mesh = skfem.MeshLine(np.r_[first, np.geomspace(1, 100, 6)])
        basis = skfem.Basis(mesh, skfem.ElementLineP1())
        assert_improved(
            pmp.Diffusion(basis, axisymmetric=True, coefficient=2, points=r, **well), thiem
        )


def test_moved_vertices_keep_a_uniform_flow_along_the_axis():
    model = pmp.Diffusion(
        unit_basis("TriP1", 3),
        axisymmetric=True,
        dirichlet={"bottom": 0},
        neumann={"top": 2, ...: 0},
        points=POINTS,
    )
    noise = pmp.RandomMesh()
    normals = np.random.default_rng(0).normal(size=model.noise_shape(noise))
    np.testing.assert_allclose(value(model.perturbed(noise, pt.constant(normals))), 2 * POINTS[1])


def test_a_pure_neumann_problem_has_mean_zero():
    def exact(x):
        return np.cos(np.pi * x[0]) * np.cos(2 * np.pi * x[1]) + x[0] ** 2 - 1 / 3

    model = pmp.Diffusion(
        skfem.Basis(unstructured_square(6), skfem.ElementTriP1()),
        source=lambda x: 5 * np.pi**2 * (exact(x) - x[0] ** 2 + 1 / 3) - 2,
        neumann={"right": 2, ...: 0},
        points=POINTS,
        functionals=[lambda x: 1],
    )
    assert abs(value(model.solve())[-1]) < 1e-14
    assert_improved(model, np.r_[exact(POINTS), 0])


def test_random_fluxes_that_do_not_balance_fail_by_name():
    theta = pt.dvector()
    model = pmp.Diffusion(
        unit_basis("TriP1", 3),
        coefficient=lambda x: 1 + theta[0] * x[0],
        neumann={"left": theta[1], ...: 0},
        point_sources=([0.6, 0.4], -theta[2]),
    )
    assert np.isnan(function([theta], model.refined().solve())([1, 1, 0.999])).all()
    assert "bring in 0.001" in model.failure(lambda x: function([theta], x)([1, 1, 0.999]))
    free = pt.dvector()
    balanced = vectorize_graph(model.solve(), {theta: free[[0, 1, 1]]})
    assert_gradient(balanced, free, np.array([0.7, 1.3]))


def test_data_that_balance_on_a_disc_are_accepted_on_its_polygon():
    basis = skfem.Basis(skfem.MeshTri.init_circle(3), skfem.ElementTriP1())
    model = pmp.Diffusion(basis, source=4, neumann=-2, points=[[0, 0.6], [0, 0.8]])
    np.testing.assert_allclose(value(model.solve()), [0.5, -0.5], atol=0.02)
    with pytest.raises(ValueError, match="incompatible"):
        pmp.Diffusion(basis, source=4, neumann=-1.9)


def bent_quadrilaterals():
    mesh = unit_basis("Quad1", 3).mesh
    return skfem.Basis(mesh.morphed(lambda x: x[0] * (1 + x[1] ** 2)), skfem.ElementQuad2())


@pytest.mark.parametrize(
    "basis",
    [
        unit_basis("LineP2", 3),
        skfem.Basis(unstructured_square(4), skfem.ElementTriP1()),
        skfem.Basis(skfem.MeshTri2.init_circle(1), skfem.ElementTriP2()),
        bent_quadrilaterals(),
        unit_basis("TetP1", 2),
    ],
)
def test_a_source_at_a_random_position_is_the_fixed_one_there(basis):
    dim, where = basis.mesh.dim(), pt.dvector()
    model = pmp.Diffusion(basis, robin=(1, 0), point_sources=(where.reshape((dim, 1)), 2))
    solve = function([where], model.solve())
    for at in *np.random.default_rng(0).uniform(0, 0.7, (5, dim)), np.zeros(dim):
        fixed = pmp.Diffusion(basis, robin=(1, 0), point_sources=(at, 2))
        np.testing.assert_allclose(solve(at), value(fixed.solve()), atol=1e-9)
    assert_gradient(model.solve(), where, np.array([0.41, 0.23, 0.17])[:dim])
    assert np.isnan(solve(np.full(dim, -1.01))).all()
    assert "outside the mesh" in model.failure(lambda x: function([where], x)(np.full(dim, -1.01)))


@pytest.mark.parametrize("element", ["TriP1", "Quad2"])
def test_values_by_node_are_the_function_that_they_interpolate(element):
    basis, slopes = unit_basis(element, 3), pt.dvector()

    def term(x):
        return 1 + slopes[0] * x[0] + slopes[1] * x[1]

    models = [
        pmp.Diffusion(basis, coefficient=a, source=f, reaction=a, points=POINTS)
        for a, f in ((term, term), (term(basis.doflocs), term(basis.mesh.p)))
    ]
    at = np.array([2.0, 0.5])
    for level in 0, 1:
        solutions = [model.at_level(level).solve() for model in models]
        np.testing.assert_allclose(*function([slopes], solutions)(at), rtol=1e-10)
    assert_gradient(models[1].solve(), slopes, at)


LAYERS = skfem.Basis(
    unit_basis("TriP1", 4).mesh.with_subdomains(
        {"clay": lambda x: x[0] < 0.5, "sand": lambda x: x[0] > 0.5, "top": lambda x: x[1] > 0.5}
    ),
    skfem.ElementTriP1(),
)


@pytest.mark.parametrize(
    "coefficient",
    [
        {"sand": 3, "clay": 1},
        pd.Series({"sand": 3, "clay": 1}),
        {"clay": pt.exp(pt.zeros(())), ...: 3},
        {"clay": lambda x: 1 + 0 * x[0], "sand": 3},
    ],
)
def test_layers_in_series_by_name(coefficient):
    model = pmp.Diffusion(
        LAYERS, coefficient=coefficient, dirichlet={"left": 0, "right": 4}, neumann=0, points=POINTS
    )
    for version in model, model.at_level(1):
        np.testing.assert_allclose(
            value(version.solve()), np.interp(POINTS[0], [0, 0.5, 1], [0, 3, 4])
        )


def test_a_heater_in_one_region_may_change_in_time():
    model = pmp.Heat(
        LAYERS,
        initial=0,
        source={"clay": lambda x, t: 4 * t},
        capacity={("clay", "sand"): 2},
        neumann=0,
        functionals=[lambda x: 2],
        times=[1],
        method=pmp.ImplicitEuler(step=0.25),
    )
    np.testing.assert_allclose(value(model.finer(value).solve()), 1)


def test_regions_and_boundaries_from_gmsh():
    pytest.importorskip("meshio")
    if not (path := DATA / "gmsh" / "ex28.msh").exists():
        pytest.skip(f"The mesh is not at {path}.")
    mesh = skfem.Mesh.load(path)
    basis, by_element = skfem.Basis(mesh, skfem.ElementTriP1()), np.ones(mesh.nelements)
    by_element[mesh.subdomains["solid"]] = 100
    solutions = [
        value(pmp.Diffusion(basis, coefficient=a, neumann={"heated": 1}).solve())
        for a in ({"fluid": 1, "solid": 100}, by_element)
    ]
    np.testing.assert_array_equal(*solutions)


@pytest.mark.parametrize(
    ("mesh", "element", "tolerance"),
    [
        (skfem.MeshTri.init_circle(3), skfem.ElementTriP1(), 0.01),
        (skfem.MeshTri2.init_circle(2), skfem.ElementTriP2(), 1e-3),
        (skfem.MeshTet.init_ball(2), skfem.ElementTetP1(), 0.1),
    ],
)
def test_sensors_on_the_true_curve_are_moved_onto_the_mesh(mesh, element, tolerance):
    points = np.random.default_rng(0).normal(size=(mesh.dim(), 40))
    points /= np.linalg.norm(points, axis=0)
    basis = skfem.Basis(mesh, element)
    model = pmp.Diffusion(basis, robin=(1, lambda x: 2 * x[0]), points=points)
    for version in model, model.refined():
        np.testing.assert_allclose(value(version.solve()), points[0], atol=tolerance)
    with pytest.raises(ValueError, match="outside the mesh"):
        pmp.Diffusion(basis, points=(1 + 3 * tolerance) * points[:, :1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"coefficient": {"clay": 1}}, r"no value for 16 elements.*'sand'"),
        ({"coefficient": {"silt": 1}}, r"'silt'.*\['clay', 'sand', 'top'\]"),
        ({"source": {"clay": 1, "top": 2}}, "'clay' and 'top'.*overlap"),
        ({"coefficient": {"clay": 1, "sand": -1}}, "positive"),
        ({"coefficient": np.ones(7)}, "32 elements.*25 nodes"),
        ({"axisymmetric": True, "dirichlet": {"left": 1}}, "lies on the axis"),
        ({"axisymmetric": True, "neumann": {"left": 1}}, "lies on the axis"),
        ({"axisymmetric": True, "basis": unit_basis("TetP1", 1)}, "three dimensions"),
        (
            {
                "axisymmetric": True,
                "basis": skfem.Basis(skfem.MeshTri.init_circle(1), skfem.ElementTriP1()),
            },
            "negative radius",
        ),
        ({"point_sources": (pt.tensor(shape=(3, 2)), 1)}, "transposing"),
    ],
)
def test_misuse_raises(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pmp.Diffusion(**{"basis": LAYERS} | arguments)
