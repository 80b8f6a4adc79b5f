"""A scikit-fem basis, the finer ones derived from it, and the maps between them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt
import skfem
from pytensor.tensor import TensorVariable
from scipy import sparse
from skfem.quadrature import get_quadrature

from pymc_probnum.linalg.sparse_ops import Pattern, product, spreading
from pymc_probnum.linalg.sparse_solve import System

from . import refine
from .coefficient import Coefficient
from .geometry import (
    facet_frames,
    facet_middles,
    invert,
    locate,
    nodes,
    on_sides,
    shape_functions,
    sides,
)
from .mesh_checks import ROUNDING, require_radii, require_sound

MAX_UNKNOWNS = 5_000_000
DENSE_ORDERS = {1: 39, 2: 13, 3: 7}  # of quadrature rules, by dimension
NUDGE = 1e-3  # from a node into an element, as a share of the way to its centre

type Rule = tuple[np.ndarray, np.ndarray]  # quadrature points and weights


@dataclass(frozen=True, eq=False)
class Space:
    """A finite element space: the user's own, or one derived from it.

    Attributes:
        basis: Its basis.
        root: The user's basis, to which vectors of values and parts of the boundary refer.
        cells: The element of the user's mesh in which each element lies.
        facets: The same for each boundary facet.
        axisymmetric: Whether the domain is the mesh, turned about the axis `x[0] = 0`.
    """

    basis: skfem.CellBasis
    root: skfem.CellBasis
    cells: np.ndarray
    facets: np.ndarray
    axisymmetric: bool = False

    @classmethod
    def of(cls, basis: Any, axisymmetric: bool = False) -> "Space":
        require_basis(basis)
        require_sound(basis)
        if axisymmetric:
            require_radii(basis.mesh)
        facets = np.arange(basis.mesh.facets.shape[1])
        return cls(basis, basis, np.arange(basis.nelems), facets, bool(axisymmetric))

    def measure(self, region: skfem.CellBasis | None = None) -> np.ndarray:
        """The weight of each quadrature point of the basis, or of `region`: `(element, point)`."""
        region = region or self.basis
        if not self.axisymmetric:
            return region.dx
        return 2 * np.pi * np.asarray(region.global_coordinates())[0] * region.dx

    @property
    def axis(self) -> np.ndarray:
        """The facets of the user's mesh that lie on the axis, and so are no boundary."""
        mesh = self.root.mesh
        if not self.axisymmetric:
            return np.empty(0, int)
        facets = mesh.boundary_facets()
        return facets[facet_middles(mesh, facets)[0] <= ROUNDING * nodes(mesh)[0].max()]

    @cached_property
    def enriched(self) -> "Space":
        """A more accurate space: quadratic if this one is linear, or else on a halved mesh."""
        self.require_refinable(1)
        basis, refdom = self.basis, self.basis.elem.refdom
        # More points than basis functions, so that they see what the elements cannot follow.
        rule = self._rule(2 * self.degree + (13 if refdom.dim() == 1 else 2))
        if self.degree > 1:
            return self._halved(rule)
        quadratic = refine.QUADRATIC_ELEMENTS[refdom]
        return replace(self, basis=skfem.Basis(basis.mesh, quadratic, quadrature=rule))

    @cached_property
    def halved(self) -> "Space":
        """The same element and quadrature rule, on a mesh with every edge halved."""
        return self._halved(self.basis.quadrature)

    def _halved(self, rule: Rule) -> "Space":
        mesh, cells, facets = refine.halved(self.basis.mesh)
        basis = skfem.Basis(mesh, self.basis.elem, quadrature=rule)
        return replace(self, basis=basis, cells=self.cells[cells], facets=self.facets[facets])

    def require_refinable(self, halvings: int) -> None:
        refdom = self.basis.elem.refdom
        if refdom not in refine.QUADRATIC_ELEMENTS:
            raise TypeError("scikit-fem cannot refine wedges; use tetrahedra, or AdditiveNoise.")
        growth = 2 ** (refdom.dim() * halvings)
        # On a small mesh most nodes lie on the boundary, and those multiply more slowly.
        _require_size(
            min(int(self.basis.N), self.basis.nelems * self.degree ** refdom.dim()) * growth
        )

    def _rule(self, order: int) -> Rule:
        """The quadrature rule of this order, or the basis's own if that has more points."""
        rule = get_quadrature(self.basis.elem.refdom, order)
        return max(rule, self.basis.quadrature, key=lambda rule: len(rule[1]))

    @cached_property
    def used(self) -> np.ndarray:
        """The degrees of freedom, less those of nodes that belong to no element."""
        return np.unique(self.basis.element_dofs)

    @property
    def degree(self) -> int:
        element = self.basis.elem
        on_edge = element.interior_dofs, element.facet_dofs, element.edge_dofs
        return 1 + on_edge[self.basis.mesh.dim() - 1]

    @cached_property
    def _numbering(self) -> tuple[Pattern, np.ndarray]:
        n, dofs = int(self.basis.N), self.basis.element_dofs.T.astype("int64")
        i, j = (dofs[:, end] for end in np.tril_indices(self.basis.Nbfun))
        rows, columns, slots = np.maximum(i, j), np.minimum(i, j), i.astype("int32")
        keys, numbers = np.unique((rows * n + columns)[i != j], return_inverse=True)
        slots[i != j] = n + numbers
        return Pattern(n, *np.divmod(keys, n)), slots

    @property
    def pattern(self) -> Pattern:
        return self._numbering[0]

    @property
    def slots(self) -> np.ndarray:
        """Where in the pattern each element's pairs of basis functions lie."""
        return self._numbering[1]

    def system(self, is_free: np.ndarray) -> System:
        """The linear system for these unknowns. Variants of one equation share its ordering."""
        if (key := is_free.tobytes()) not in self._systems:
            self._systems[key] = System(self.pattern, np.flatnonzero(is_free), self.basis.doflocs)
        return self._systems[key]

    @cached_property
    def _systems(self) -> dict[bytes, System]:
        return {}

    def with_dense_rule(self) -> skfem.CellBasis:
        """The basis, with enough quadrature points to find the edge of a patch in an element."""
        rule = self._rule(DENSE_ORDERS[self.basis.mesh.dim()])
        return skfem.Basis(self.basis.mesh, self.basis.elem, quadrature=rule)

    def on_facets(self, root_facets: np.ndarray, dense: bool = False) -> skfem.CellBasis:
        """The elements along a part of the boundary, each with a quadrature rule on its facet.

        scikit-fem's `FacetBasis` fails on periodic meshes, and on some far from the origin.
        """
        basis, mesh, refdom = self.basis, self.basis.mesh, self.basis.mesh.refdom
        if refdom.brefdom is None:
            raise TypeError(
                "Wedges take no flux or Robin condition but `neumann=0`; use tetrahedra."
            )
        cells, origins, spans = facet_frames(mesh, self.boundary(root_facets))
        order = max(2 * basis.elem.maxdeg, DENSE_ORDERS.get(mesh.dim() - 1, 0) * dense)
        Y, W = get_quadrature(refdom.brefdom, order)
        X = origins[..., None] + np.einsum("ake,kq->aeq", spans, Y)
        tangents = np.einsum("abeq,bke->eqak", basis.mapping.DF(X, cells), spans)
        areas = np.sqrt(np.linalg.det(tangents.mT @ tangents))
        W = W * areas / np.abs(basis.mapping.detDF(X, cells))  # which the basis multiplies by
        return skfem.CellBasis(
            mesh,
            basis.elem,
            elements=cells,
            quadrature=(X, W),
            dofs=basis.dofs,
            disable_doflocs=True,
        )

    def boundary_dofs(self, root_facets: np.ndarray) -> np.ndarray:
        element = self.basis.elem
        cells, side = sides(self.basis.mesh, self.boundary(root_facets))
        is_on_facet = on_sides(element.refdom, element.doflocs.T)[side]
        return np.unique(self.basis.element_dofs.T[cells][is_on_facet])

    def boundary(self, root_facets: np.ndarray) -> np.ndarray:
        """The facets that make up a part of the user's boundary."""
        facets = self.basis.mesh.boundary_facets()
        return facets[np.isin(self.facets[facets], root_facets)]

    def probes(self, points: np.ndarray) -> sparse.csr_array:
        """The matrix that evaluates a function of this space at `points`."""
        return evaluation(self.basis, *locate(self.basis.mesh, points))

    def at_nodes(
        self, coefficient: Coefficient, dofs: np.ndarray, times: Any = None
    ) -> TensorVariable:
        """The values of `coefficient` at some degrees of freedom."""
        if coefficient.function:
            values = coefficient.at(self.basis.doflocs[:, dofs], times)
        elif (values := coefficient.values).type.shape[1] > 1:  # one for each of the user's nodes
            return product(values, interpolation(self.root, self.basis)[dofs].T)
        return values * np.ones(len(dofs))

    def by_element(self, values: TensorVariable) -> TensorVariable:
        """Values for the user's elements, or one for all, as values for this space's."""
        if values.type.shape[1] == 1 or self.basis.mesh is self.root.mesh:
            return values
        return pt.specify_shape(values[:, self.cells], (1, len(self.cells)))


def require_basis(basis: Any) -> None:
    if not isinstance(basis, skfem.CellBasis) or basis.tind is not None:
        raise TypeError(
            f"`basis` is a {type(basis).__name__}, but a scikit-fem basis on a whole mesh is "
            "needed, such as skfem.Basis(mesh, skfem.ElementTriP1())."
        )
    if not _is_lagrange(basis.elem):
        raise TypeError(
            f"`basis` has the element {type(basis.elem).__name__}, but a continuous scalar "
            "Lagrange element is needed, such as ElementLineP1, ElementTriP2 or ElementQuad1. "
            "pmp.PDE also takes an ElementVector of one, but no mixture of elements."
        )
    _require_size(basis.N)


def quadrature_points(region: skfem.CellBasis) -> np.ndarray:
    """`(dim, n)`, with the elements running fastest."""
    x = np.asarray(region.global_coordinates()).transpose(0, 2, 1)
    return x.reshape(len(x), -1)


def interpolation(source: skfem.CellBasis, target: skfem.CellBasis) -> sparse.csr_array:
    """The matrix from a function's values at the nodes of `source` to those at `target`'s."""
    if source is target:
        return sparse.eye_array(target.N, format="csr")
    rows, local, cells = first_occurrences(target)
    x = target.mapping.F(target.elem.doflocs.T)
    x, centres = x[:, cells, local], x.mean(axis=2)[:, cells]
    # Nudged, or a node on a crack or a periodic seam could be found on its other side.
    cells, _ = locate(source.mesh, x + NUDGE * (centres - x))
    X, _ = invert(source.mesh.elem(), nodes(source.mesh)[:, :, cells], x)
    return sparse.csr_array(rows @ evaluation(source, cells, X))


def first_occurrences(basis: skfem.CellBasis) -> tuple[sparse.sparray, np.ndarray, np.ndarray]:
    """The matrix from the nodes in use to all, and each one's place in an element that has it."""
    dofs, first = np.unique(basis.element_dofs, return_index=True)
    local, cells = np.divmod(first, basis.nelems)
    return sparse.eye_array(basis.N, format="csr")[dofs].T, local, cells


def evaluation(basis: skfem.CellBasis, cells: np.ndarray, X: np.ndarray) -> sparse.csr_array:
    values, _ = shape_functions(basis.elem, X)
    return spreading(values.T, basis.element_dofs[:, cells].T, basis.N)


def _is_lagrange(element: Any) -> bool:
    if not isinstance(element, skfem.ElementH1) or element.nodal_dofs != 1:
        return False
    if not np.isfinite(element.doflocs).all():
        return False
    at_nodes, _ = shape_functions(element, element.doflocs.T)
    return np.allclose(at_nodes, np.eye(len(at_nodes)))


def _require_size(unknowns: int) -> None:
    if unknowns > MAX_UNKNOWNS:
        raise ValueError(
            f"The problem has about {unknowns:,} unknowns, but a direct solver is limited to "
            f"{MAX_UNKNOWNS:,}. Use a coarser mesh."
        )
