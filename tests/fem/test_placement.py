"""Vectors on a mesh that has as many nodes as elements."""

import warnings

import numpy as np
import pytest
import skfem

import pymc_probnum as pmp
from tests.fem.helpers import value

MESH = skfem.MeshTri.init_tensor(np.linspace(0, 1, 3), np.linspace(0, 1, 4))
BASIS = skfem.Basis(MESH, skfem.ElementTriP1())
NODAL = 1 + MESH.p[0]


def solved(source):
    return value(pmp.Diffusion(BASIS, source=source).solve())


def test_the_user_can_say_which_is_meant():
    with warnings.catch_warnings(action="error", category=UserWarning):
        by_node, by_element = solved(pmp.ByNode(NODAL)), solved(pmp.ByElement(NODAL))
    np.testing.assert_allclose(by_node, solved(lambda x: 1 + x[0]))
    np.testing.assert_allclose(by_element, solved(lambda x: NODAL[MESH.element_finder()(*x)]))
    with pytest.warns(UserWarning, match="read by element") as caught:
        np.testing.assert_array_equal(solved(NODAL), by_element)
    assert caught[0].filename == __file__


def test_the_length_must_suit_what_is_said():
    basis = skfem.Basis(MESH, skfem.ElementTriP2())
    with pytest.raises(ValueError, match="35 values, but ByElement needs 12"):
        pmp.Diffusion(basis, source=pmp.ByElement(np.ones(basis.N)))


def test_a_capacity_with_a_row_for_each_node_is_nodal():
    def solved(capacity):
        pde = pmp.PDE(
            skfem.Basis(MESH, skfem.ElementVector(skfem.ElementTriP1())),
            flux=lambda p: p.grad,
            capacity=capacity,
            initial=1,
            times=[0.1],
            method=pmp.ImplicitEuler(0.1),
        )
        return value(pde.solve())

    exact = solved([lambda x: 1 + x[0], lambda x: 2 + 2 * x[0]])
    for capacity in np.c_[NODAL, 2 * NODAL], pmp.ByNode([NODAL, 2 * NODAL]):
        np.testing.assert_allclose(solved(capacity), exact)
