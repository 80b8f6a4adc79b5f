import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import skfem
from scipy.optimize import brentq

import pymc_probnum as pmp
from tests.fem.helpers import value


def test_eigenvalues_of_the_exponential_covariance_match_their_closed_form():
    # For exp(-|x - y|) on (0, 1) they are 2 / (1 + w**2), where tan(w) = 2 w / (w**2 - 1).
    def condition(w):
        return (w**2 - 1) * np.sin(w) - 2 * w * np.cos(w)

    roots = np.array([brentq(condition, k * np.pi + 1e-6, (k + 1) * np.pi) for k in range(6)])
    expansion = pmp.KarhunenLoeve(skfem.MeshLine(), pm.gp.cov.Matern12(1, ls=1), terms=6)
    np.testing.assert_allclose(expansion.eigenvalues, 2 / (1 + roots**2), rtol=1e-3)
    assert expansion.explained == pytest.approx(np.sum(2 / (1 + roots**2)), rel=1e-3)


def test_the_log_of_the_field_has_the_covariance_on_an_l_shaped_domain():
    cov = pm.gp.cov.ExpQuad(2, ls=0.8)
    expansion = pmp.KarhunenLoeve(skfem.MeshTri.init_lshaped(), cov, terms=40)
    rng = np.random.default_rng(0)
    x, weights = rng.uniform([[-1], [-1]], [[0], [1]], (2, 6)), rng.normal(size=40)
    modes = expansion.modes(x)
    np.testing.assert_allclose(modes.T @ modes, value(cov(x.T)), atol=1e-4)
    field, expected = (
        expansion.log_gaussian(weights, mean=1, sigma=2),
        np.exp(1 + 2 * weights @ modes),
    )
    np.testing.assert_allclose(value(field(x.reshape(2, 2, 3))), expected.reshape(2, 3))
    np.testing.assert_allclose(value(field(pt.constant(x))), expected)


def test_a_periodic_mesh_has_the_modes_of_its_domain():
    side, cov = np.linspace(0, 1, 5), pm.gp.cov.Matern52(1, ls=0.3)
    meshes = skfem.MeshLine(side), skfem.MeshLine1DG.init_tensor(side, periodic=[0])
    np.testing.assert_allclose(*(pmp.KarhunenLoeve(m, cov, 3).eigenvalues for m in meshes))


def test_an_affine_field_is_its_mean_plus_its_modes():
    field = pmp.AffineField([2, 3], [lambda x: x[0], lambda x: 1], mean=lambda x: x[1])
    x = np.random.default_rng(0).uniform(size=(2, 3, 4))
    for coordinates in x, pt.constant(x):
        np.testing.assert_allclose(value(field(coordinates)), x[1] + 2 * x[0] + 3)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: pmp.AffineField([1, 2], [np.sin]), "one for each term"),
        (lambda: pmp.AffineField([1], np.ones((1, 4))), "list of functions"),
        (lambda: pmp.KarhunenLoeve(skfem.MeshTri(), pm.gp.cov.ExpQuad(1, 1), 3), "input_dim"),
        (lambda: pmp.KarhunenLoeve(skfem.MeshLine(), pm.gp.cov.ExpQuad(1, 1), 0), "whole number"),
        (
            lambda: pmp.KarhunenLoeve(skfem.MeshLine(), pm.gp.cov.ExpQuad(1, pt.dscalar()), 3),
            "random variable",
        ),
    ],
)
def test_misuse_raises(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()
