"""Halves every edge of a mesh, and says how the result lies in its parent.

scikit-fem's own refinement straightens curved elements, fails on periodic meshes, and forgets the
named boundaries of most. Only its numbering is used here.
"""

from dataclasses import replace

import numpy as np
import skfem
from skfem.assembly import Dofs

from .geometry import LINEAR_ELEMENTS, corners, incidence, nodes, on_sides, shape_functions, sides

_KINDS = (
    (skfem.MeshLine1, skfem.ElementLineP2),
    (skfem.MeshTri1, skfem.ElementTriP2),
    (skfem.MeshQuad1, skfem.ElementQuad2),
    (skfem.MeshTet1, skfem.ElementTetP2),
    (skfem.MeshHex1, skfem.ElementHex2),
)
STRAIGHT_MESHES = {element.refdom: mesh for mesh, element in _KINDS}
QUADRATIC_ELEMENTS = {element.refdom: element() for _, element in _KINDS}


def halved(mesh: skfem.Mesh) -> tuple[skfem.Mesh, np.ndarray, np.ndarray]:
    """The finer mesh, each element's parent, and each boundary facet's parent."""
    refdom, quadratic = mesh.refdom, QUADRATIC_ELEMENTS[mesh.refdom]
    vertices = np.zeros((mesh.dim(), mesh.nvertices))
    vertices[:, mesh.t] = corners(mesh)
    t = STRAIGHT_MESHES[refdom](vertices, mesh.t).refined().t
    fine = replace(mesh, t=t, _boundaries=None, _subdomains=None, validate=False)

    # The finer mesh's vertices are the nodes of quadratic elements, and are numbered as they are.
    numbers = Dofs(mesh, quadratic).element_dofs
    shared = (incidence(t) @ incidence(numbers).T).tocoo()
    parents = np.empty(fine.nelements, int)
    parents[shared.row[shared.data == len(t)]] = shared.col[shared.data == len(t)]
    in_parent = quadratic.doflocs.T[:, np.argmax(numbers[:, None, parents] == t, axis=0)]

    weights, _ = shape_functions(LINEAR_ELEMENTS[refdom], mesh.elem.doflocs.T)
    X = np.einsum("ave,vn->ane", in_parent, weights)
    fine.doflocs = np.zeros((mesh.dim(), fine.dofs.N))
    fine.doflocs[:, fine.dofs.element_dofs] = np.einsum(
        "ake,kne->ane", nodes(mesh)[:, :, parents], shape_functions(mesh.elem(), X)[0]
    )

    boundary = fine.boundary_facets()
    cells, side = sides(fine, boundary)
    middles = in_parent[:, np.array(refdom.facets)[side].T, cells].mean(axis=1)
    facets = np.full(fine.nfacets, -1)
    facets[boundary] = mesh.t2f[on_sides(refdom, middles).argmax(axis=0), parents[cells]]
    return fine, parents, facets
