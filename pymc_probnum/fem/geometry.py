"""Where things lie in a mesh: its elements' nodes and sides, and given points.

scikit-fem's own point search fails on curved meshes, and takes quadratic memory on straight ones.
"""

from typing import Any

import numpy as np
import skfem
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from pymc_probnum.linalg.sparse_ops import spreading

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


def nodes(mesh: skfem.Mesh) -> np.ndarray:
    """The points that shape each element, `(dim, node, element)`.

    `mesh.p[:, mesh.t]` lacks those of a curved mesh, and is wrong for a periodic one.
    """
    return mesh.doflocs[:, mesh.dofs.element_dofs]


def corners(mesh: skfem.Mesh) -> np.ndarray:
    return mesh.doflocs[:, mesh.dofs.element_dofs[: len(mesh.t)]]


def is_periodic(mesh: skfem.Mesh) -> bool:
    """scikit-fem then gives each element its own copy of its vertices' coordinates."""
    return not mesh.elem.nodal_dofs


def edge_lengths(mesh: skfem.Mesh) -> np.ndarray:
    """Of shape `(edge, element)`."""
    edges = {1: [[0, 1]], 2: mesh.refdom.facets, 3: mesh.refdom.edges}[mesh.dim()]
    first, last = corners(mesh)[:, np.transpose(edges)].swapaxes(0, 1)
    return np.linalg.norm(last - first, axis=0)


def pieces(mesh: skfem.Mesh) -> np.ndarray:
    """A label for each element, shared by all that facets join to it. A point carries no flux."""
    pairs = mesh.f2t[:, mesh.f2t[1] >= 0]
    graph = sparse.coo_array((np.ones(pairs.shape[1]), tuple(pairs)), shape=[mesh.nelements] * 2)
    return connected_components(graph, directed=False)[1]


def incidence(numbers: np.ndarray) -> sparse.csr_array:
    """A row for each column of `numbers`, such as an element's vertices, with ones at those."""
    return spreading(np.ones(numbers.T.shape), numbers.T, numbers.max() + 1)


def sides(mesh: skfem.Mesh, facets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The element of each boundary facet, and which of its sides the facet is."""
    cells = mesh.f2t[0, facets]
    return cells, np.argmax(mesh.t2f[:, cells] == facets, axis=0)


def facet_frames(mesh: skfem.Mesh, facets: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each boundary facet's element, and there its first vertex and the edges from that."""
    cells, side = sides(mesh, facets)
    vertices = mesh.refdom.p[:, np.array(mesh.refdom.facets)[side].T]
    return cells, vertices[:, 0], vertices[:, [1, -1][: mesh.dim() - 1]] - vertices[:, :1]


def side_weights(refdom: Any, X: np.ndarray) -> np.ndarray:
    """For each side of the reference element, the weight of its vertices at the points `X`."""
    weights, _ = shape_functions(LINEAR_ELEMENTS[refdom], X)
    return np.array([weights[np.unique(side)].sum(0) for side in refdom.facets])


def on_sides(refdom: Any, X: np.ndarray) -> np.ndarray:
    """For each side of the reference element, which of the points `X` lie on it."""
    return side_weights(refdom, X) > 1 - TOLERANCE


def facet_middles(mesh: skfem.Mesh, facets: np.ndarray) -> np.ndarray:
    """The mean of each boundary facet's vertices."""
    cells, side = sides(mesh, facets)
    return corners(mesh)[:, np.array(mesh.refdom.facets)[side].T, cells].mean(axis=1)


def locate(mesh: skfem.Mesh, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The element that holds each point, and the point's reference coordinates there."""
    cells, X = find(mesh, points)
    if (cells < 0).any():
        index, shapes = cells.argmin(), nodes(mesh)
        box = np.c_[shapes.min(axis=(1, 2)), shapes.max(axis=(1, 2))].tolist()
        raise ValueError(
            f"Point {index}, at {points[:, index].tolist()}, is outside the mesh, which lies "
            f"within {box}. Give one column for each point, in the mesh's units."
        )
    return cells, X


def find(mesh: skfem.Mesh, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As `locate`, but a point outside the mesh gets the element -1."""
    element, shapes = mesh.elem(), nodes(mesh)
    centres = shapes.mean(axis=1)
    reach = 1.5 * np.linalg.norm(shapes - centres[:, None], axis=0).max()
    tree = KDTree(centres.T)
    cells, X = np.full(points.shape[1], -1), np.empty(points.shape)
    tried, is_outside = 0, np.zeros(len(cells), bool)
    while len(lost := np.flatnonzero((cells < 0) & ~is_outside)):
        # The nearest are tried again, because the tree may break ties differently each time.
        tried = min(4 * tried + 1, tree.n)
        ranks = np.arange(tried) + 1
        for part in np.array_split(lost, min(len(lost), 1 + len(lost) * tried // PAIRS_AT_ONCE)):
            distances, near = tree.query(points[:, part].T, k=ranks)
            which, near = np.repeat(part, len(ranks)), near.ravel()
            found, depths = invert(element, shapes[:, :, near], points[:, which])
            inside = depths > -TOLERANCE
            cells[which[inside]], X[:, which[inside]] = near[inside], found[:, inside]
            is_outside[part] = (distances[:, -1] > reach) | (tried == tree.n)
    return cells, X


def invert(
    element: skfem.Element, shapes: np.ndarray, points: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each point's reference coordinates in its own element, and how deep it lies there.

    The depth is a share of the element, and is negative outside it.
    """
    shapes, points = shapes - shapes[:, :1], points - shapes[:, 0]  # exact, even far from 0
    X = np.tile(element.doflocs.mean(axis=0)[:, None], points.shape[1])
    step = np.zeros_like(X)
    for _ in range(20):
        values, gradients = shape_functions(element, X)
        jacobian = np.einsum("abn,bcn->nac", shapes, gradients)
        jacobian[np.linalg.det(jacobian) == 0] = np.eye(len(X))
        residual = points - np.einsum("abn,bn->an", shapes, values)
        step = np.linalg.solve(jacobian, residual.T[..., None])[..., 0].T
        previous, X = X, np.clip(X + step, -0.25, 1.25)
        if np.abs(X - previous).max(initial=0) < 1e-12:
            break
    weights, _ = shape_functions(LINEAR_ELEMENTS[element.refdom], X)
    return X, np.where(np.abs(step).max(axis=0) < TOLERANCE, weights.min(axis=0), -np.inf)
