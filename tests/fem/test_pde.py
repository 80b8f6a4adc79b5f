"""`PDE` against closed forms, finite differences, and the linear models."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import skfem
from scipy import optimize

import pymc_probnum as pmp
from benchmarks import equations
from benchmarks.equations import PI, box, bump, fisher, sensors, stress
from pymc_probnum.fem.weak.marching import FACTORISATIONS
from tests.support import assert_gradient_matches_differences, value

# Each with a mesh on which the error is in its asymptotic range.
EQUATIONS = {
    equations.conduction: 8,
    equations.advection: 16,
    equations.helmholtz: 16,
    equations.elasticity: 6,
    equations.solid: 3,
    fisher: 32,
}
EACH_EQUATION = pytest.mark.parametrize("equation", EQUATIONS, ids=lambda f: f.__name__)
LINE = np.linspace(0.05, 0.95, 10)


def fitted_order(build, sizes):
    errors = [np.sqrt(np.mean((value(m.solve()) - exact) ** 2)) for m, exact in map(build, sizes)]
    return -np.polyfit(np.log(sizes), np.log(errors), 1)[0]


def factorisations(model):
    return value(model._marching().record[FACTORISATIONS])


@EACH_EQUATION
@pytest.mark.parametrize("degree", [1, 2])
def test_the_order_is_one_above_the_degree(equation, degree):
    def build(n):
        # Steps short enough to leave the mesh's error.
        steps = {"method": pmp.ImplicitMidpoint(n**-1.5 / 2)} if equation is fisher else {}
        return equation(np.ones(4), n, degree, **steps)

    n = EQUATIONS[equation]
    assert fitted_order(build, [n, 3 * n // 2, 2 * n]) == pytest.approx(degree + 1, abs=0.35)


@pytest.mark.parametrize("method", [pmp.ImplicitEuler, pmp.ImplicitMidpoint])
def test_the_order_in_time_on_an_uneven_grid(method):
    def build(n):
        return fisher(np.ones(4), 200, 2, method(grid=np.linspace(0, 1, n + 1) ** 2))

    assert fitted_order(build, [100, 200, 400]) == pytest.approx(method.order, abs=0.15)


@EACH_EQUATION
def test_the_gradient(equation):
    assert_gradient_matches_differences(lambda a: equation(a, 4)[0].solve(), [1.1, 0.9, 1.2, 0.8])


def all_terms(a):
    return {
        "dirichlet": {"left": lambda x, t: a[0] * np.sin(t + x[1])},
        "neumann": {"top": lambda x, t: a[1] * x[0] * t},
        "robin": (a[2], lambda x: a[3] * x[1]),
        "point_sources": ([0.3, 0.6], a[4]),
        "initial": lambda x: a[5] * x[0],
        "capacity": lambda x: a[6] + x[0],
        "times": [0.3, 0.1, 0.25],
        "points": sensors(2, 5),
    }


@pytest.mark.parametrize("method", [pmp.ImplicitEuler(0.1), pmp.ImplicitMidpoint(0.1)], ids=repr)
def test_it_agrees_with_heat_on_one_factorisation(method):
    basis = skfem.Basis(skfem.MeshQuad().refined(2), skfem.ElementQuad2())
    a, k = np.linspace(1, 2, 7), np.linspace(1, 3, basis.nelems)
    heat = pmp.Heat(
        basis,
        coefficient=k,
        reaction=2,
        source=lambda x, t: t * x[0],
        method=method,
        **all_terms(a),
    )
    pde = pmp.PDE(
        basis,
        flux=lambda p: p.value(k) * p.grad,
        source=lambda p: p.t * p.x[0] - 2 * p.u,
        method=method,
        **all_terms(a),
    )
    np.testing.assert_allclose(value(pde.solve()), value(heat.solve()), atol=1e-8)
    assert factorisations(pde) == 1


@pytest.mark.parametrize(
    "mode", ["py", *(pytest.param(x, marks=pytest.mark.slow) for x in ("NUMBA", "JAX"))]
)
def test_every_argument_has_a_gradient(mode):
    def build(a):
        return pmp.PDE(
            box(2, 3),
            flux=lambda p: (p.value(a[7:]) + p.t * p.u**2) * p.grad - a[0] * 9 * p.u * p.x,
            source=lambda p: -pt.sin(a[1] * p.u) * p.rate / 4,
            method=pmp.ImplicitMidpoint(grid=[0, 0.05, 0.1, 0.2, 0.3]),
            **all_terms(a),
        ).solve()

    options = {} if mode == "py" else {"mode": mode}
    assert_gradient_matches_differences(build, np.linspace(0.5, 1, 25), 1e-5, 1e-4, **options)


def test_a_bar_on_rollers_stretches_evenly():
    shear, lame, pull = 2e10, 3e10, 1e6
    bar = pmp.PDE(
        box(2, 3, components=2),
        flux=lambda p: stress(p, shear, lame),
        dirichlet={"left": [0, None], "bottom": [None, 0]},
        neumann={"right": [pull, 0], "top": 0},
    )
    strains = np.array([lame + 2 * shear, -lame]) * pull / (4 * shear * (lame + shear))
    np.testing.assert_allclose(value(bar.solve()), bar.basis.doflocs.T * strains, atol=1e-15)


def test_a_string_vibrates():
    string = pmp.PDE(
        box(1, 20, 2, components=2),
        flux=lambda p: [0, p.grad[0]],
        source=lambda p: [p.u[1], 0],
        initial=[bump, 0],
        times=(times := np.array([0.3, 2.25])),
        method=pmp.ImplicitMidpoint(0.002),
        points=LINE,
    )
    waves = np.stack([np.cos(PI * times), -PI * np.sin(PI * times)], axis=1)
    exact = waves[:, None] * np.sin(PI * LINE)[:, None]
    np.testing.assert_allclose(value(string.solve()), exact, atol=3e-4)


@pytest.mark.parametrize("is_conservative", [False, True])
def test_a_layer_that_the_mesh_cannot_resolve_does_not_wiggle(is_conservative):
    model = pmp.PDE(
        box(1, 20),
        flux=lambda p: 1e-4 * p.grad - (p.u if is_conservative else 0),
        source=lambda p: 1 - (0 if is_conservative else p.grad[0]),
    )
    x = model.basis.doflocs[0]
    np.testing.assert_allclose(value(model.solve()), np.where(x < 1, x, 0), atol=1e-10)


@pytest.mark.parametrize(
    ("terms", "exact"),
    [
        ({"flux": lambda p: p.u * p.grad, "source": 1, "dirichlet": 0}, np.sqrt(LINE * (1 - LINE))),
        (
            {"flux": lambda p: pt.sqrt((p.grad**2).sum(axis=0)) * p.grad, "source": 1e-6},
            1e-3 * (0.5**1.5 - abs(LINE - 0.5) ** 1.5) / 1.5,
        ),
        (
            {"flux": lambda p: pt.exp(p.u) * p.grad, "source": 2e6},
            np.log1p(1e6 * LINE * (1 - LINE)),
        ),
        (
            {"flux": lambda p: p.grad / p.u, "dirichlet": {"left": 300, "right": 3000}},
            300 * 10**LINE,
        ),
    ],
    ids=["porous", "p-Laplace", "exponential", "Kelvin"],
)
def test_newton_finds_its_way_from_a_poor_start(terms, exact):
    mesh = skfem.MeshLine((1 - np.cos(np.linspace(0, PI, 300))) / 2)
    model = pmp.PDE(skfem.Basis(mesh, skfem.ElementLineP2()), points=LINE, **terms)
    np.testing.assert_allclose(value(model.solve()), exact, rtol=2e-3)


def infiltration(a, step):
    """Richards' equation for a dry loam, by van Genuchten and Mualem, with a wet top."""

    def saturation(head):
        return (1 + (3.6 * pt.maximum(-head, 0)) ** 1.56) ** -0.359

    def flux(p):
        s = saturation(p.u)
        return a[0] * pt.sqrt(s) * (1 - (1 - s ** (1 / 0.359)) ** 0.359) ** 2 * (p.grad + 1)

    return pmp.PDE(
        box(1, 100),
        flux=flux,
        source=lambda p: -0.35 * pt.grad(saturation(p.u).sum(), p.u) * p.rate,
        capacity=0,
        initial=-2,
        dirichlet={"left": -2, "right": -0.1},
        times=[1],
        points=[0.8, 0.9],
        method=pmp.ImplicitEuler(step),
    ).solve()


def test_a_step_that_is_too_long_for_newton_is_reached_by_continuation():
    long, short = (value(infiltration([0.25], step)) for step in (0.02, 0.0002))
    np.testing.assert_allclose(long, short, rtol=0.2)
    assert_gradient_matches_differences(lambda a: infiltration(a, 0.02), [0.25], 1e-4, 1e-4)


def test_components_unpack():
    def flux(p):
        (ux, uy), (vx, vy) = p.grad
        return [[3 * ux + vy, uy + vx], [uy + vx, ux + 3 * vy]]

    unpacked, whole = (
        pmp.PDE(box(2, 3, components=2), flux=f, source=[1, 2]).solve()
        for f in (flux, lambda p: stress(p, 1, 1))
    )
    np.testing.assert_allclose(value(unpacked), value(whole), atol=1e-12)


def test_past_its_fold_a_problem_is_rejected_and_diagnosed():
    """Bratu's equation has two solutions up to 3.51, and then none."""
    with pm.Model() as model:
        heat = pm.Normal("heat")
        terms = {"flux": lambda p: p.grad, "source": lambda p: heat * pt.exp(p.u), "points": [0.5]}
        lower = pmp.PDE(box(1, 30, 2), **terms)
        upper = pmp.PDE(box(1, 30, 2), guess=lambda x: 2.5 * bump(x), **terms)
        pm.Normal("y", lower.solve(), observed=[0.5])
    peaks = pytensor.function([heat], [lower.solve()[0], upper.solve()[0]], mode="FAST_COMPILE")(3)
    roots = [optimize.brentq(lambda a: a - 6**0.5 * np.cosh(a / 4), *x) for x in ((0, 5), (5, 20))]
    np.testing.assert_allclose(peaks, 2 * np.log(np.cosh(np.array(roots) / 4)), rtol=1e-5)
    assert lower.diagnose({"heat": 3.5}).ok
    assert "did not converge" in lower.diagnose({"heat": 3.6}).reason
    assert model.compile_logp(mode="FAST_COMPILE")({"heat": 3.6}) == -np.inf


def test_a_body_that_is_free_to_slide_fails_by_name():
    model = pmp.PDE(
        box(2, 3, components=2),
        flux=lambda p: stress(p, 1, 1),
        dirichlet={"left": [0, None]},
        neumann=0,
    )
    assert "singular" in model.diagnose().reason


@pytest.mark.parametrize(
    ("terms", "is_linear"),
    [
        ({"flux": lambda p: pt.einsum("ij,jn->in", np.array([[2, 1], [1, 3]]), p.grad)}, True),
        ({"flux": lambda p: pt.switch(p.x[0] > 0.5, p.grad, 2 * p.grad) / 3}, True),
        ({"source": lambda p: 1 + (p.u > 0.03)}, False),
        ({"source": lambda p: 1 + pt.maximum(p.u, 0.03)}, False),
    ],
)
def test_linearity_is_read_from_the_graph(terms, is_linear):
    model = pmp.PDE(box(2, 2), **{"flux": lambda p: p.grad, **terms})
    assert model.equation.integrand.is_linear == is_linear


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"flux": 1.0}, "must be a function"),
        ({"flux": lambda p: p.u}, r"shaped like p.grad"),
        ({"flux": lambda p: (p.grad**2).sum() * p.grad}, "depends on the solution at others"),
        ({"source": lambda p: p.t}, "this PDE is steady"),
        ({"source": lambda p: np.arange(8) * p.u}, "p.value"),
        ({"times": [1]}, "needs all of `initial`"),
        (
            {"initial": 0, "times": [1], "method": pmp.ImplicitMidpoint(0.1), "capacity": 0},
            "no time derivative",
        ),
        ({"basis": box(2, 2, components=2), "dirichlet": [0, 0, 0]}, "has 2 components"),
    ],
)
def test_misuse_is_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pmp.PDE(**{"basis": box(2, 2), "flux": lambda p: p.grad, **arguments})


def test_a_hessian_is_refused():
    a = pt.dscalar()
    u = pmp.PDE(box(1, 4, 1), flux=lambda p: a * p.grad, source=1, points=[0.5]).solve()[0]
    with pytest.raises(NotImplementedError, match="no second derivatives"):
        pt.grad(pt.grad(u + a**2, a), a)


@pytest.mark.parametrize("alpha", [lambda x: [1 + x[0], 3], 2 * pt.as_tensor([1.0, 1.5])])
def test_a_vector_problems_experiments_share_an_alpha(alpha):
    line = box(1, 4, 1)
    pde = pmp.PDE(
        line.with_element(skfem.ElementVector(line.elem, 2)),
        flux=lambda p: p.grad,
        points=[1.0],
        experiments=[{"robin": {"right": (alpha, g)}} for g in (1, 2)],
    )
    np.testing.assert_allclose(value(pde.solve())[:, 0], np.outer([1, 2], [1 / 3, 1 / 4]))


@pytest.mark.parametrize("given", [{"capacity": 2}, {"t0": 1}])
def test_a_steady_problem_refuses_what_it_would_ignore(given):
    with pytest.raises(TypeError, match="steady PDE takes no"):
        pmp.PDE(box(1, 4, 1), flux=lambda p: p.grad, **given)


def test_messages_name_what_the_user_wrote():
    line = box(1, 4, 1)
    with pytest.raises(TypeError, match=r"randomise a PDE\."):
        pmp.RandomSolution.dist(pmp.PDE(line, flux=lambda p: p.grad), noise=pmp.RandomMesh())
    with pytest.raises(TypeError, match="ElementVector of one, but no mixture"):
        pmp.PDE(line.with_element(skfem.ElementLineP2() * line.elem), flux=lambda p: p.grad)
