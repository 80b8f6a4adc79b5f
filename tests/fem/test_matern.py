"""The Matern field's sd and correlation, against the closed form, and its use as a coefficient."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import skfem
from scipy.spatial.distance import cdist
from scipy.special import gamma, kv

import pymc_probnum as pmp
from pymc_probnum.inputs import INTERPRETED
from tests.support import value

MESHES = {1: skfem.MeshLine, 2: skfem.MeshTri, 3: skfem.MeshTet}


def cube(dim, n):
    return MESHES[dim].init_tensor(*[np.linspace(0, 1, n + 1)] * dim)


def matern(x, ls, nu):
    r = np.sqrt(2 * nu) * cdist(x.T / ls, x.T / ls).clip(1e-12)
    return 2 ** (1 - nu) / gamma(nu) * r**nu * kv(nu, r)


def covariance(prior, x, **keywords):
    """Exact, since the field is linear in its weights."""
    weights, mixture = pt.tensor(shape=(prior.terms,)), pt.dvector()
    row = pt.grad(prior.gaussian(weights, **keywords)(x) @ mixture, weights)
    row = pytensor.function([weights, mixture], row, mode=INTERPRETED, on_unused_input="ignore")
    root = np.array([row(np.zeros(prior.terms), e) for e in np.eye(x.shape[1])])
    return root @ root.T


@pytest.mark.parametrize(
    ("dim", "nu", "ls", "n", "tolerance"),
    [
        (1, 0.5, 0.3, 32, 0.005),
        (1, 2.5, 2.0, 32, 0.005),
        (2, 1.0, 0.3, 64, 0.01),
        (2, 1.5, np.array([0.6, 0.2]), 64, 0.01),
        (3, 1.5, 0.5, 16, 0.025),
    ],
)
def test_the_covariance_converges_to_materns_up_to_the_corners(dim, nu, ls, n, tolerance):
    x = np.c_[np.zeros(dim), np.random.default_rng(0).integers(0, 5, (dim, 12)) / 4]
    errors = []
    for cells in n // 2, n:
        found = covariance(pmp.MaternField(cube(dim, cells), ls, nu=nu), x, sigma=2) / 4
        np.testing.assert_allclose(np.diag(found), 1)
        errors.append(abs(found - matern(x, ls, nu)).max())
    assert errors[1] < tolerance
    assert errors[1] < max(errors[0] / 2, 0.005)


@pytest.mark.parametrize(
    ("domain", "ls", "within"),
    [
        (skfem.MeshTri2.init_circle(4), 0.5, 0.7),
        (
            skfem.Basis(skfem.MeshQuad().refined(3), skfem.ElementVector(skfem.ElementQuad2())),
            0.5,
            1,
        ),
        (skfem.MeshTri.init_tensor(*[1e3 * np.sinh(np.linspace(-7, 7, 60)) / 548] * 2), 8, 10),
    ],
    ids=["curved", "quadratic vector", "graded"],
)
def test_it_is_as_fine_as_any_mesh_between_its_nodes_too(domain, ls, within):
    x = np.random.default_rng(1).uniform(0, within, (2, 12))
    found = covariance(pmp.MaternField(domain, ls), x)
    np.testing.assert_allclose(np.diag(found), 1)
    np.testing.assert_allclose(found, matern(x, ls, 1.5), atol=0.04)


def test_it_wraps_round_a_periodic_mesh():
    side = np.linspace(0, 1, 33)
    prior = pmp.MaternField(skfem.MeshTri1DG.init_tensor(side, side, periodic=[0]), 0.15)
    found = covariance(prior, np.array([[0, 1, 0.875, 0], [0, 0, 0, 1]]))[0]
    expected = matern(np.array([[0, 0, 0.125, 0], [0, 0, 0, 1]]), 0.15, 1.5)[0]
    np.testing.assert_allclose(found, expected, atol=0.04)


def test_one_spacing_gives_one_field_on_every_mesh_and_at_moving_points():
    priors = [pmp.MaternField(cube(2, n), 0.3, spacing=0.05) for n in (3, 8)]
    rng = np.random.default_rng(2)
    weights, x = rng.normal(size=priors[0].terms), rng.uniform(size=(2, 9))
    coarse, fine = (prior.log_gaussian(weights, mean=lambda x: x[0]) for prior in priors)
    np.testing.assert_allclose(
        coarse(x).eval(mode=INTERPRETED), fine(pt.constant(x)).eval(mode=INTERPRETED)
    )


@pytest.mark.parametrize("equation", ["steady", "refined", "heat"])
def test_gradients_through_a_solve_agree_with_differences(equation):
    basis, rng = skfem.Basis(cube(2, 5), skfem.ElementTriP1()), np.random.default_rng(3)
    terms = pmp.MaternField(basis, 0.4).terms

    def solution(weights, ls, sigma):
        field = pmp.MaternField(basis, ls).log_gaussian(weights, sigma=sigma)
        shared = {"coefficient": field, "source": 10, "points": [0.3, 0.6]}
        if equation == "heat":
            method = pmp.ImplicitEuler(step=0.05)
            return pmp.Heat(basis, initial=0, times=[0.1], method=method, **shared).solve()
        forward = pmp.Diffusion(basis, **shared)
        return (forward.refined() if equation == "refined" else forward).solve()

    inputs = [pt.tensor(shape=(terms,)), pt.dscalar(), pt.dscalar()]
    total = solution(*inputs).sum()
    function = pytensor.function(inputs, [total, *pt.grad(total, inputs)], mode=INTERPRETED)
    point, step = [rng.normal(size=terms), 0.4, 0.7], [1e-6 * rng.normal(size=terms), 1e-6, 2e-6]
    ends = [function(*(x + k * d for x, d in zip(point, step, strict=True)))[0] for k in (1, -1)]
    slope = sum(np.sum(g * d) for g, d in zip(function(*point)[1:], step, strict=True))
    assert (ends[0] - ends[1]) / 2 == pytest.approx(slope, rel=1e-5)


def test_misuse_is_named():
    mesh = cube(2, 8)
    prior = pmp.MaternField(mesh, 0.3)
    field = prior.gaussian(np.zeros(prior.terms))
    with pytest.raises(ValueError, match=f"needs {prior.terms}"):
        prior.gaussian(np.zeros(mesh.nvertices))
    with pytest.raises(ValueError, match="transposing"):
        field(mesh.p.T)
    with pytest.raises(ValueError, match="covers every point"):
        field([[0.5], [3.0]])
    with pytest.raises(ValueError, match="one length for each of 2"):
        pmp.MaternField(mesh, [1, 2, 3])
    with pytest.raises(ValueError, match="must be positive"), pm.Model():
        pmp.MaternField(mesh, pm.Normal("ls"))
    with pytest.raises(ValueError, match="limits"):
        pmp.MaternField(mesh, 0.3, spacing=1e-5)
    with pytest.warns(UserWarning, match="spacing"):
        pmp.MaternField(mesh, 0.02)


def test_a_tensor_outside_the_mesh_gives_nan():
    prior = pmp.MaternField(skfem.MeshLine(np.linspace(0, 1, 11)), 0.3)
    field = prior.gaussian(np.random.default_rng(0).normal(size=prior.terms))
    found = value(field(pt.as_tensor([[-0.5, 0.43, 1.5]])))
    np.testing.assert_allclose(found, [np.nan, value(field([[0.43]]))[0], np.nan])
