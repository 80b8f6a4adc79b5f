"""Points in a mesh, and how a refined mesh lies in its parent.

scikit-fem's own point search fails on curved meshes, and takes quadratic memory on straight ones.
"""

from dataclasses import replace

import numpy as np
import skfem
from scipy.spatial import KDTree

LINEAR_ELEMENTS = {
    element.refdom: element()
    for element in (
        skfem.ElementLineP1,
        skfem.ElementTriP1,
        skfem.ElementQuad1,
        skfem.ElementTetP1,
        skfem.ElementHex1,
        skfem.ElementWedge1,
    )
}
TOLERANCE = 1e-8  # as a share of an element
PAIRS_AT_ONCE = 2**17


def shape_functions(element: skfem.Element, X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Values `(function, ...)` and gradients `(function, dim, ...)` at reference coordinates."""
    values, gradients = zip(
        *(element.lbasis(X, i) for i in range(len(element.doflocs))), strict=True
    )
    return np.array(values), np.array(gradients)


def locate(mesh: skfem.Mesh, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The element that holds each point, and the point's reference coordinates there."""
    return _locate(mesh.elem(), mesh.doflocs[:, mesh.dofs.element_dofs], points)


def _locate(
    element: skfem.Element, nodes: np.ndarray, points: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    centres = nodes.mean(axis=1)
    reach = 1.5 * np.linalg.norm(nodes - centres[:, None], axis=0).max()
    tree = KDTree(centres.T)
    cells, X = np.full(points.shape[1], -1), np.empty(points.shape)
    tried = 0
    while len(lost := np.flatnonzero(cells < 0)):
        # The nearest are tried again, because the tree may break ties differently each time.
        tried = min(4 * tried + 1, tree.n)
        ranks = np.arange(tried) + 1
        for part in np.array_split(lost, min(len(lost), 1 + len(lost) * tried // PAIRS_AT_ONCE)):
            distances, near = tree.query(points[:, part].T, k=ranks)
            which, near = np.repeat(part, len(ranks)), near.ravel()
            found, inside = _invert(element, nodes[:, :, near], points[:, which])
            cells[which[inside]], X[:, which[inside]] = near[inside], found[:, inside]
            outside = (cells[part] < 0) & ((distances[:, -1] > reach) | (tried == tree.n))
            if outside.any():
                index = part[outside][0]
                box = np.c_[nodes.min(axis=(1, 2)), nodes.max(axis=(1, 2))].tolist()
                raise ValueError(
                    f"Point {index}, at {points[:, index].tolist()}, is outside the mesh, which "
                    f"lies within {box}. Give one column for each point, in the mesh's units."
                )
    return cells, X


def _invert(
    element: skfem.Element, nodes: np.ndarray, points: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each point's reference coordinates in its own element, and whether it lies inside."""
    nodes, points = nodes - nodes[:, :1], points - nodes[:, 0]  # exact, even far from the origin
    X = np.tile(element.doflocs.mean(axis=0)[:, None], points.shape[1])
    step = np.zeros_like(X)
    for _ in range(20):
        values, gradients = shape_functions(element, X)
        jacobian = np.einsum("abn,bcn->nac", nodes, gradients)
        jacobian[np.linalg.det(jacobian) == 0] = np.eye(len(X))
        residual = points - np.einsum("abn,bn->an", nodes, values)
        step = np.linalg.solve(jacobian, residual.T[..., None])[..., 0].T
        previous, X = X, np.clip(X + step, -0.25, 1.25)
        if np.abs(X - previous).max() < 1e-12:
            break
    weights, _ = shape_functions(LINEAR_ELEMENTS[element.refdom], X)
    return X, (weights.min(axis=0) > -TOLERANCE) & (np.abs(step).max(axis=0) < TOLERANCE)


def refine(mesh: skfem.Mesh) -> tuple[skfem.Mesh, np.ndarray, np.ndarray]:
    """The mesh with each edge halved, each element's parent, and each boundary facet's parent."""
    fine = replace(mesh, _boundaries=None, _subdomains=None).refined()
    linear, corners = LINEAR_ELEMENTS[mesh.refdom], mesh.doflocs[:, mesh.t]
    parents, _ = _locate(linear, corners, fine.doflocs[:, fine.t].mean(axis=1))

    # A point on a facet is a mixture of that facet's vertices alone.
    boundary = fine.boundary_facets()
    cells = parents[fine.f2t[0, boundary]]
    middles = fine.doflocs[:, fine.facets[:, boundary]].mean(axis=1)
    weights, _ = shape_functions(linear, _invert(linear, corners[:, :, cells], middles)[0])
    sides = np.argmax(weights[np.array(mesh.refdom.facets)].sum(axis=1), axis=0)
    facets = np.full(fine.facets.shape[1], -1)
    facets[boundary] = mesh.t2f[sides, cells]

    if len(mesh.elem.doflocs) > len(mesh.t):  # scikit-fem has straightened the curved elements
        cells, X = _locate(linear, corners, fine.doflocs)
        nodes = mesh.doflocs[:, mesh.dofs.element_dofs[:, cells]]
        fine = replace(fine, doflocs=(nodes * shape_functions(mesh.elem(), X)[0]).sum(axis=1))
    return fine, parents, facets
