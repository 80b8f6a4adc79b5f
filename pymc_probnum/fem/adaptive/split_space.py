"""Finite element spaces on locally refined simplices, and the maps between them."""

from dataclasses import replace

import numpy as np
import skfem
from scipy import sparse

from ..space import Space, evaluation, first_occurrences
from .lagrange import Lagrange, quadrature
from .simplices import Simplices


def split_space(origin: Space, simplices: Simplices, degree: int) -> Space:
    """Lagrange elements of this degree, on simplices that subdivide the mesh of `origin`."""
    dim = origin.basis.mesh.dim()
    basis = skfem.Basis(simplices.mesh, Lagrange(dim, degree), quadrature=quadrature(dim, degree))
    cells, facets = origin.cells[simplices.cells], origin.facets[simplices.facets]
    return replace(origin, basis=basis, cells=cells, facets=facets)


def prolongation(
    coarse: tuple[Space, Simplices], fine: tuple[Space, Simplices], parents: np.ndarray
) -> sparse.csr_array:
    """The matrix from one split space's values to those of one whose simplices have `parents`."""
    basis = fine[0].basis
    rows, local, children = first_occurrences(basis)
    X = fine[1].in_frame(basis.elem.doflocs.T)[:, local, children]
    which = parents[children]
    return sparse.csr_array(
        rows @ evaluation(coarse[0].basis, which, coarse[1].coordinates(which, X))
    )
