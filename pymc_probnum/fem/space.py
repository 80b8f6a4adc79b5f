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

from .coefficient import Coefficient
from .geometry import locate, refine, shape_functions

MAX_UNKNOWNS = 5_000_000
DENSE_ORDERS = {1: 39, 2: 13, 3: 7}  # of quadrature rules, by dimension
QUADRATIC_ELEMENTS = {
    element.refdom: element()
    for element in (
        skfem.ElementLineP2,
        skfem.ElementTriP2,
        skfem.ElementQuad2,
        skfem.ElementTetP2,
        skfem.ElementHex2,
    )
}


@dataclass(frozen=True, eq=False)
class Space:
    """A finite element space: the user's own, or one derived from it.

    Attributes:
        basis: Its basis.
        root: The user's basis, to which vectors of values and parts of the boundary refer.
        cells: The element of the user's mesh in which each element lies.
        facets: The same for each boundary facet.
    """

    basis: skfem.CellBasis
    root: skfem.CellBasis
    cells: np.ndarray
    facets: np.ndarray

    @classmethod
    def of(cls, basis: Any) -> "Space":
        require_basis(basis)
        return cls(basis, basis, np.arange(basis.nelems), np.arange(basis.mesh.facets.shape[1]))

    @cached_property
    def enriched(self) -> "Space":
        """A more accurate space: quadratic if this one is linear, or else on a halved mesh."""
        basis, mesh, refdom = self.basis, self.basis.mesh, self.basis.elem.refdom
        if refdom not in QUADRATIC_ELEMENTS:
            raise TypeError("scikit-fem cannot refine wedges; use tetrahedra, or AdditiveNoise.")
        _require_size(basis.N * 2 ** mesh.dim())
        # More points than basis functions, so that they see what the elements cannot follow.
        order = 2 * self.degree + (13 if mesh.dim() == 1 else 2)
        rule = max(get_quadrature(refdom, order), basis.quadrature, key=lambda rule: len(rule[1]))
        if self.degree == 1:
            richer = skfem.Basis(mesh, QUADRATIC_ELEMENTS[refdom], quadrature=rule)
            return replace(self, basis=richer)
        mesh, cells, facets = refine(mesh)
        richer = skfem.Basis(mesh, basis.elem, quadrature=rule)
        return Space(richer, self.root, self.cells[cells], self.facets[facets])

    @cached_property
    def used(self) -> np.ndarray:
        """The degrees of freedom, less those of nodes that belong to no element."""
        return np.unique(self.basis.element_dofs)

    @property
    def degree(self) -> int:
        element = self.basis.elem
        on_edge = element.interior_dofs, element.facet_dofs, element.edge_dofs
        return 1 + on_edge[self.basis.mesh.dim() - 1]

    @property
    def width(self) -> float:
        """The mesh's longest edge."""
        return float(self.basis.mesh.param())

    @cached_property
    def _numbering(self) -> tuple[Pattern, np.ndarray]:
        n, dofs = int(self.basis.N), self.basis.element_dofs.T.astype("int64")
        i, j = (dofs[:, end] for end in np.tril_indices(self.basis.Nbfun))
        keys, slots = np.unique(np.maximum(i, j) * n + np.minimum(i, j), return_inverse=True)
        return Pattern(n, *np.divmod(keys, n)), slots.astype("int32")

    @property
    def pattern(self) -> Pattern:
        return self._numbering[0]

    @property
    def slots(self) -> np.ndarray:
        """Where in the pattern each element's pairs of basis functions lie."""
        return self._numbering[1]

    def with_dense_rule(self) -> skfem.CellBasis:
        """The basis, with enough quadrature points to find the edge of a patch in an element."""
        basis = self.basis
        rule = get_quadrature(basis.elem.refdom, DENSE_ORDERS[basis.mesh.dim()])
        rule = max(rule, basis.quadrature, key=lambda rule: len(rule[1]))
        return skfem.Basis(basis.mesh, basis.elem, quadrature=rule)

    def on_facets(self, root_facets: np.ndarray) -> skfem.FacetBasis:
        return self.basis.boundary(self.boundary(root_facets))

    def boundary(self, root_facets: np.ndarray) -> np.ndarray:
        """The facets that make up a part of the user's boundary."""
        facets = self.basis.mesh.boundary_facets()
        return facets[np.isin(self.facets[facets], root_facets)]

    def probes(self, points: np.ndarray) -> sparse.csr_array:
        """The matrix that evaluates a function of this space at `points`."""
        return _probes(self.basis, points)

    def interpolated(
        self, field: Coefficient, dofs: np.ndarray, times: Any = None
    ) -> TensorVariable:
        """The values of `field` at some degrees of freedom."""
        x = self.basis.doflocs[:, dofs]
        values = field.at(x, times) if field.function else field.values
        if values.type.shape[1] == 1:
            return values * np.ones(len(dofs))
        if field.function:
            return values
        return (
            values[:, dofs] if self.basis is self.root else product(values, _probes(self.root, x).T)
        )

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
            "Lagrange element is needed, such as ElementLineP1, ElementTriP2 or ElementQuad1."
        )
    _require_size(basis.N)


def _probes(basis: skfem.CellBasis, points: np.ndarray) -> sparse.csr_array:
    cells, X = locate(basis.mesh, points)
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
