"""What `Diffusion` and `Heat` take for field studies, `PDE` takes too."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import skfem

import pymc_probnum as pmp
from benchmarks.equations import PI, box, sensors, stress
from tests.support import assert_gradient_matches_differences, value

POINTS = sensors(2, 5)
IN_TIME = {"initial": 0, "times": [0.1, 0.3], "method": pmp.ImplicitMidpoint(0.1)}


def loads(a):
    return [
        {"neumann": {"right": [a[0], 0]}},
        {"point_sources": ([0.6, 0.4], [0, a[1]])},
        {"dirichlet": {"left": [lambda x: x[1] / 10, 0]}},
    ]


def plate(a, **arguments):
    return pmp.PDE(
        box(2, 3, components=2),
        flux=lambda p: stress(p, a[2] + (p.u**2).sum(axis=0), 1),
        points=POINTS,
        **{"dirichlet": {"left": 0}, "neumann": 0} | arguments,
    )


@pytest.mark.parametrize("time", [{}, IN_TIME], ids=["steady", "in time"])
def test_experiments_are_the_separate_problems(time):
    a = np.array([0.3, 0.2, 1.0])
    first, *others = loads(a)
    separate = [plate(a, **time, **x) for x in ({"neumann": first["neumann"] | {...: 0}}, *others)]
    np.testing.assert_allclose(
        value(plate(a, experiments=loads(a), **time).solve()),
        np.stack([value(x.solve()) for x in separate], axis=-3),
        atol=1e-9,
    )
    assert_gradient_matches_differences(lambda a: plate(a, experiments=loads(a), **time).solve(), a)


def test_an_experiment_cannot_change_the_source():
    with pytest.raises(ValueError, match="sets 'source', but may set only"):
        plate(np.ones(3), experiments=[{"source": 1}])


@pytest.mark.parametrize("form", ["element", "node", "region", "functions"])
def test_values_by_element_node_or_region_mean_what_they_do_in_diffusion(form):
    mesh = box(2, 4).mesh.with_subdomains({"lens": lambda x: x[1] < 0.5})
    basis = skfem.Basis(mesh, skfem.ElementTriP2())
    k = {
        "element": np.linspace(1, 2, basis.nelems),
        "node": 1 + basis.doflocs[0] ** 2,
        "region": {"lens": 0.1, ...: 1},
        "functions": {"lens": lambda x: 1 + x[0], ...: 3},
    }[form]
    linear = pmp.Diffusion(basis, coefficient=k, source=k, points=POINTS)
    general = pmp.PDE(basis, flux=lambda p: p.value(k) * p.grad, source=k, points=POINTS)
    for level in 0, 1:
        solutions = (value(model.at_level(level).solve()) for model in (general, linear))
        np.testing.assert_allclose(*solutions, rtol=1e-9)


def floating(a):
    """At `a = (1, 1)`, `u = cos(pi x) cos(pi y) + x - 1/2`."""
    return pmp.PDE(
        box(2, 8, 2),
        flux=lambda p: [a[0] * p.grad[0], 3 * p.grad[1]],
        source=lambda p: 4 * PI**2 * np.cos(PI * p.x).prod(axis=0),
        neumann={"left": -a[1], "right": a[1], ...: 0},
        points=POINTS,
    )


def test_with_fluxes_only_the_solution_has_mean_zero():
    exact = np.cos(PI * POINTS).prod(axis=0) + POINTS[0] - 0.5
    np.testing.assert_allclose(value(floating([1.0, 1.0]).solve()), exact, atol=2e-3)
    np.testing.assert_allclose(value(floating([1.0, 1.0]).at_level(2).solve()), exact, atol=4e-5)
    assert_gradient_matches_differences(lambda a: floating(a).solve(), [1.1, 0.9])


def test_fluxes_that_do_not_balance_are_refused_or_named():
    terms = {"flux": lambda p: p.grad, "neumann": -0.25}
    with pytest.raises(ValueError, match="bring in 1,"):
        pmp.PDE(box(2, 2), source=lambda p: p.value(np.full(8, 2.0)), **terms)
    with pm.Model():
        model = pmp.PDE(box(2, 2), source=pm.Normal("f"), **terms)
    assert model.diagnose({"f": 1}).ok
    assert "bring in 2," in model.diagnose({"f": 3}).reason


def test_a_source_may_move():
    def plume(where):
        return pmp.PDE(
            box(2, 5),
            flux=lambda p: p.grad - 2 * pt.stack([p.u, p.u]),
            point_sources=(where, 1),
            points=POINTS,
        )

    assert_gradient_matches_differences(lambda where: plume(where).solve(), [0.33, 0.47])
    with pm.Model():
        model = plume(pm.Normal("where", shape=2))
    assert "outside the mesh" in model.diagnose({"where": [2, 0.5]}).reason
