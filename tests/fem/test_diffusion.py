import json

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import skfem
from scipy import sparse
from skfem.helpers import dot, grad

import pymc_probnum as pmp
from pymc_probnum.linalg import sparse_solve
from tests.fem.helpers import (
    PYTHON,
    assert_gradient,
    function,
    grid,
    slope,
    unit_basis,
    unstructured_square,
    value,
)


def aristoff_bangerth(theta):
    basis = unit_basis("Quad1", 32)
    column, row = (8 * basis.mesh.p[:, basis.mesh.t].mean(axis=1)).astype(int)
    points = grid(np.arange(1, 14) / 14)
    return pmp.Diffusion(basis, coefficient=theta[column + 8 * row], source=10, points=points)


def test_aristoff_bangerth_test_vectors(shared_data):
    theta = pt.dvector()
    solve = function([theta], aristoff_bangerth(theta).solve())
    for vector in json.loads((shared_data / "aristoff_bangerth/test_vectors.json").read_text()):
        np.testing.assert_allclose(solve(vector["theta"]), vector["z"], rtol=0, atol=1e-10)


@pytest.mark.slow
def test_nuts_reproduces_the_aristoff_bangerth_posterior_means(shared_data):
    folder = shared_data / "aristoff_bangerth"
    with pm.Model():
        theta = pm.LogNormal("theta", 4, 2, shape=64)
        data = pd.read_csv(folder / "measurements.csv").z_hat
        pm.Normal("z", aristoff_bangerth(theta).solve(), 0.05, observed=data)
        idata = pm.sample(1500, tune=500, chains=2, cores=1, random_seed=1, progressbar=False)
    tight = [2, 3, 9, 10, 17]
    published = pd.read_csv(folder / "posterior_means.csv").posterior_mean[tight].to_numpy()
    means = idata.posterior.theta.mean(("chain", "draw")).values[tight]
    errors = az.mcse(idata).theta.values[tight]
    print(pd.DataFrame({"published": published, "NUTS": means, "its error": errors}, tight))
    assert np.all(errors < 0.02 * published)
    assert np.all(np.abs(means - published) < 4 * errors)


@pytest.mark.parametrize("n", [64, 2**14])
def test_the_mlmc_papers_model_matches_its_closed_form(n):
    y = np.random.default_rng(0).uniform(-1, 1, 64)
    model = pmp.Diffusion(
        unit_basis("LineP1", n),
        coefficient=pmp.AffineField.piecewise(y),
        source=lambda x: 100 * x[0],
        points=[0.5],
    )
    resistance = 1 / (1 + 0.9 * y / np.arange(1, 65) ** 3)
    a = (resistance / 64).reshape(2, 32).sum(axis=1)
    b = (resistance * 50 * np.diff(np.linspace(0, 1, 65) ** 3) / 3).reshape(2, 32).sum(axis=1)
    np.testing.assert_allclose(value(model.solve()), (a[0] * b[1] - a[1] * b[0]) / a.sum(), 1e-8)
    assert (
        model.equation.system.tiling.length < 20 * n + 200
    )  # the factor, and so the work, is linear


@pytest.mark.parametrize(
    ("element", "order", "sizes"),
    [
        ("LineP1", 2, [8, 16, 32]),
        ("LineP2", 3, [8, 16, 32]),
        ("TriP1", 2, [8, 16, 32]),
        ("TriP2", 3, [8, 16, 32]),
        ("TriP3", 4, [4, 8, 16]),
        ("Quad1", 2, [8, 16, 32]),
        ("Quad2", 3, [4, 8, 16]),
        ("TetP1", 2, [6, 12]),
        ("TetP2", 3, [4, 8]),
        ("Hex1", 2, [4, 8]),
    ],
)
def test_convergence_order_with_every_kind_of_term(element, order, sizes):
    def exact(x):
        return np.sin(1 + 2 * x.sum(axis=0))

    def derivative(x):  # along any axis
        return 2 * np.cos(1 + 2 * x.sum(axis=0))

    errors = []
    for n in sizes:
        basis = unit_basis(element, n)
        points = np.random.default_rng(0).uniform(size=(basis.mesh.dim(), 2000))
        model = pmp.Diffusion(
            basis,
            coefficient=lambda x: 1 + x[0],
            reaction=lambda x: 2 + x[0],
            source=lambda x: (4 * len(x) * (1 + x[0]) + 2 + x[0]) * exact(x) - derivative(x),
            dirichlet=exact,
            neumann={"left": lambda x: -derivative(x)},
            robin={"right": (3, lambda x: 2 * derivative(x) + 3 * exact(x))},
            points=points,
        )
        errors.append(np.std(value(model.solve()) - exact(points)))
    assert -slope(sizes, errors) == pytest.approx(order, abs=0.15)


@pytest.mark.parametrize("seed", range(3))
def test_an_unstructured_mesh_agrees_with_scikit_fem(seed):
    basis = skfem.Basis(unstructured_square(7 + seed, seed), skfem.ElementTriP2())
    a, f = np.exp(3 * np.random.default_rng(seed).normal(size=(2, basis.nelems, 1)))
    matrix = skfem.BilinearForm(lambda u, v, w: a * dot(grad(u), grad(v))).assemble(basis)
    load = skfem.LinearForm(lambda v, w: f * v).assemble(basis)
    load += 2 * basis.point_source(np.array([0.3, 0.4]))
    expected = skfem.solve(*skfem.condense(matrix, load, D=basis.get_dofs()))
    model = pmp.Diffusion(basis, coefficient=a[:, 0], source=f[:, 0], point_sources=([0.3, 0.4], 2))
    np.testing.assert_allclose(value(model.solve()), expected, rtol=1e-9)


def test_a_curved_mesh_stays_curved_when_refined():
    points = np.array([[0, 0.3, 0.995 * np.cos(0.2)], [0, 0.4, 0.995 * np.sin(0.2)]])
    basis = skfem.Basis(skfem.MeshTri2.init_circle(2), skfem.ElementTriP2())
    model = pmp.Diffusion(basis, source=4, points=points)
    for solution in model.solve(), model.refined().solve():
        np.testing.assert_allclose(value(solution), 1 - (points**2).sum(axis=0), atol=1e-3)


def every_term_random(theta, basis):
    return pmp.Diffusion(
        basis,
        coefficient=lambda x: pt.exp(theta[0] + theta[1] * x[0]),
        source=theta[2] * np.linspace(1, 2, basis.nelems),
        reaction=theta[3],
        dirichlet={"left": lambda x: theta[4] * x[1], "top": theta[5]},
        neumann={"bottom": theta[6]},
        robin=(theta[7], theta[8]),
        point_sources=([[0.4], [0.5]], theta[9]),
        points=grid([0.2, 0.7]),
        functionals=[lambda x: x[0]],
    )


def test_gradients_and_hessians_agree_with_finite_differences():
    theta, at = pt.dvector(), np.linspace(0.3, 1.2, 10)
    solution = every_term_random(theta, unit_basis("TriP1", 5)).solve()
    assert_gradient(solution, theta, at)
    assert_gradient(pt.grad((solution**2).sum(), theta), theta, at)


def test_the_adjoint_reuses_the_factorisation():
    a = pt.dscalar()
    cost = pmp.Diffusion(unit_basis("TriP1", 4), coefficient=a, source=1).solve().sum()
    graph = pytensor.function([a], [cost, pt.grad(cost, a)], mode="FAST_COMPILE").maker.fgraph
    kinds = [type(node.op) for node in graph.apply_nodes]
    assert (kinds.count(sparse_solve.Factorise), kinds.count(sparse_solve.CholeskySolve)) == (1, 2)


def test_functionals_in_every_form_give_the_integral():
    basis = unit_basis("LineP2", 4)
    form = skfem.LinearForm(lambda v, w: v)
    weights = form.assemble(basis)
    for functionals in [lambda x: 1], form, weights, sparse.csr_matrix(weights):
        model = pmp.Diffusion(basis, source=1, points=0.5, functionals=functionals)
        for solution in model.solve(), model.refined().solve():
            np.testing.assert_allclose(value(solution), [1 / 8, 1 / 12])


@pytest.mark.parametrize("element", ["LineP1", "TriP1", "Quad1", "TetP1", "Hex1"])
def test_refining_keeps_values_per_element_and_parts_of_the_boundary(element):
    # Two layers in series: the exact solution is in every one of these spaces.
    basis = unit_basis(element, 2)
    mesh = basis.mesh.with_boundaries({"inlet": lambda x: x[0] == 0})
    model = pmp.Diffusion(
        skfem.Basis(mesh, basis.elem),
        coefficient=np.where(mesh.p[0, mesh.t].mean(axis=0) < 0.5, 1, 4),
        dirichlet={"inlet": 1},
        robin={lambda x: x[0] > 0.99: (0, 2)},
        neumann=0,
    )
    expected = np.interp(basis.doflocs[0], [0, 0.5, 1], [1, 2, 2.25])
    for solution in model.solve(), model.refined().refined().solve():
        np.testing.assert_allclose(value(solution), expected)


def test_input_as_users_hold_it():
    basis, points = unit_basis("TriP1", 4), np.array([[0.5, 1, 0.5, 0.25], [0.5, 1, 0.5, 0.75]])
    clean = value(pmp.Diffusion(basis, coefficient=2.0, source=1.0, points=points).solve())
    assert clean[0] == clean[2] > clean[3] > clean[1] == 0
    with pm.Model(coords={"element": range(32)}):
        data = pm.Data("a", np.full(32, 2), dims="element")
    for a in 2, [2], pd.Series([2] * 32), data, lambda x: 2, np.float32(2):
        model = pmp.Diffusion(basis, coefficient=a, source=1, points=pd.DataFrame(points))
        np.testing.assert_allclose(value(model.solve()), clean)


def test_meshes_with_no_unknowns_or_with_unused_nodes():
    model = pmp.Diffusion(unit_basis("LineP1", 1), dirichlet={"left": 1, "right": 3}, points=0.25)
    np.testing.assert_allclose(value(model.solve()), 1.5)
    mesh = skfem.MeshLine1(np.array([[0, 7, 0.5, 1]]), np.array([[0, 2], [2, 3]]))
    model = pmp.Diffusion(skfem.Basis(mesh, skfem.ElementLineP1()), source=1, points=0.5)
    np.testing.assert_allclose(value(model.solve()), 1 / 8)


@pytest.mark.parametrize("shape", [(), (1,), (4,)])
def test_a_bad_coefficient_rejects_the_proposal(shape):
    with pm.Model() as model:
        a = pm.Flat("a", shape=shape)
        forward = pmp.Diffusion(unit_basis("LineP1", 4), coefficient=a, source=1, points=[[0.5]])
        pm.Normal("y", forward.solve(), 1, observed=[1 / 16])
    logp = model.compile_logp(mode="FAST_COMPILE")
    point = np.full(shape, 2.0)
    assert logp({"a": point}) == pytest.approx(-np.log(2 * np.pi) / 2, abs=1e-14)
    for bad in 0, -1e-3, np.nan, np.inf:
        point.flat[0] = bad
        assert logp({"a": point}) == -np.inf


def test_a_matrix_that_is_not_positive_definite_gives_nan():
    c = pt.dscalar()
    model = pmp.Diffusion(unit_basis("TriP1", 5), reaction=c, source=1, neumann=0)
    solve = pytensor.function([c], model.solve(), mode=PYTHON)
    np.testing.assert_allclose(solve(2), 0.5)
    assert np.isnan(solve(0)).all()
    assert np.isnan(solve(-1)).all()


def island(element, n, contrast, **terms):
    """u = 0 on the left and 1 on the right, with a good conductor in the middle half."""
    basis = unit_basis(element, n)
    inside = np.abs(basis.mesh.p[0, basis.mesh.t].mean(axis=0) - 0.5) < 0.25
    return {
        "basis": basis,
        "coefficient": contrast**inside,
        "dirichlet": {"left": 0, "right": 1},
        "neumann": 0,
        "points": np.tile([0.2, 0.5], (basis.mesh.dim(), 1)),
    } | terms


@pytest.mark.parametrize(
    ("element", "n"), [("LineP1", 100), ("TriP1", 20), ("Quad2", 12), ("TetP1", 4)]
)
def test_a_high_contrast_gives_the_right_value_and_gradient_or_fails(element, n):
    log_contrast = pt.dscalar()
    solution = pmp.Diffusion(**island(element, n, pt.exp(log_contrast))).solve()
    solve = function([log_contrast], [solution, pt.grad(solution[0], log_contrast)])
    for power in np.arange(-40, 40, 0.5):
        u, gradient = solve(np.log(10) * power)
        if power <= 12 or not np.isnan(u).all():
            share = 1 / (1 + 10**-power)
            np.testing.assert_allclose(u, [0.4 * share, 0.5], atol=2e-6)
            assert gradient == pytest.approx(0.4 * share * (1 - share), abs=2e-6)


def test_a_smooth_coefficient_or_a_faint_reaction_cannot_spoil_the_solve_unnoticed():
    basis, size = unit_basis("LineP1", 200), pt.dscalar()
    bump = pt.exp(size * np.sin(np.pi * basis.mesh.p[0, basis.mesh.t].mean(axis=0)))
    models = [
        pmp.Diffusion(basis, coefficient=bump, dirichlet={"right": 1}, points=0.5),
        pmp.Diffusion(
            basis, reaction=pt.exp(-size), source=pt.exp(-size) / 2, neumann=0, points=0.5
        ),
    ]
    solve = function([size], pt.concatenate([model.solve() for model in models]))
    results = np.array([solve(size) for size in range(60)])
    assert np.isfinite(results[:20]).all()
    np.testing.assert_allclose(results[np.isfinite(results)], 0.5, atol=1e-6)


@pytest.mark.parametrize("method", [pmp.ImplicitEuler, pmp.ImplicitMidpoint])
def test_steps_in_time_at_a_high_contrast_are_right_or_fail(method):
    contrast = pt.dscalar()
    terms = island("LineP1", 20, contrast, initial=0, times=[0.1, 0.5], method=method(step=1e-3))
    solve = function([contrast], pmp.Heat(**terms).solve())
    for power in range(8, 20):
        if power <= 12 or np.isfinite(solve(10.0**power)).any():
            np.testing.assert_allclose(solve(10.0**power), solve(1e7), atol=2e-6)


@pytest.mark.parametrize("method", [pmp.ImplicitEuler, pmp.ImplicitMidpoint])
def test_a_long_decay_with_refined_steps_does_not_fail(method):
    terms = island("LineP1", 20, 1e9, initial=1, dirichlet={"left": 0}, times=[2000])
    field = value(pmp.Heat(**terms, method=method(step=0.5)).solve())
    assert np.abs(field).max() < (1e-250 if method is pmp.ImplicitEuler else 1)


TWO_PIECES = skfem.MeshLine1(np.array([[0.0, 1, 2, 3]]), np.array([[0, 2], [1, 3]]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"points": [[0.5, 1.001], [0.5, 0.5]]}, "Point 1.*outside the mesh"),
        (
            {
                "basis": skfem.Basis(skfem.MeshTri.init_lshaped(), skfem.ElementTriP1()),
                "points": [0.5, 0.5],
            },
            "outside the mesh",
        ),
        ({"points": np.full((3, 2), 0.5)}, r"shape \(3, 2\).*transposing"),
        ({"points": [[np.nan], [0.5]]}, "NaN"),
        ({"points": pt.dmatrix()}, "fixed coordinates"),
        ({"coefficient": np.ones(7)}, "each of the 8 elements"),
        ({"coefficient": pm.Normal.dist(shape=3)}, "each of the 8 elements"),
        ({"coefficient": lambda x: 1 + x}, "one value for each"),
        ({"coefficient": lambda x: x[0] - 0.5}, "positive"),
        ({"source": np.nan}, "finite"),
        ({"source": lambda x, t: 1}, "only `x`"),
        ({"neumann": 0, "source": 1}, "incompatible.*bring in 1,"),
        (
            {
                "basis": skfem.Basis(TWO_PIECES, skfem.ElementLineP1()),
                "dirichlet": {"left": 0},
                "neumann": 0,
            },
            "no unique solution",
        ),
        ({"neumann": 0, "dirichlet": 1}, "each claim"),
        ({"neumann": {"left": 0}, "dirichlet": {"left": 1}}, "overlaps"),
        ({"neumann": {"west": 0}}, "no boundary named"),
        ({"neumann": {lambda x: x[0] > 2: 0}}, "empty"),
        ({"robin": 1.0}, "a pair"),
        ({"functionals": np.ones((2, 5))}, "9 degrees of freedom"),
        ({"basis": skfem.MeshTri()}, "basis on a whole mesh"),
        ({"basis": unit_basis("TriP0", 2)}, "Lagrange"),
        ({"basis": unit_basis("TriMorley", 2)}, "Lagrange"),
    ],
)
def test_misuse_raises_when_the_model_is_built(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pmp.Diffusion(**{"basis": unit_basis("TriP1", 2)} | arguments)
