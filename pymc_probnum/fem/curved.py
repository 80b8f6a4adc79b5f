"""The smooth boundary for which a mesh's facets stand, and points that lie between the two."""

import numpy as np
import skfem
from scipy.spatial import KDTree

from .geometry import facet_frames, facet_middles, find, incidence, locate, nodes, shape_functions

CORNER = np.radians(50)  # facets that meet at a larger angle are not parts of one curve
CANDIDATES = 24  # the nearest facets, in which a point's projection is sought


def bends(mesh: skfem.Mesh) -> tuple[np.ndarray, np.ndarray]:
    """For each boundary facet, the angle through which the curve turns, and how far it may bulge.

    An arc of angle `a` stands `a / 8` of its chord above it. Twice that is allowed.
    """
    facets = mesh.boundary_facets()
    angles, heights = np.zeros((2, len(facets)))
    if mesh.dim() == 1 or mesh.refdom.brefdom is None or not len(facets):
        return angles, heights
    cells, origins, spans = facet_frames(mesh, facets)
    X = origins + np.einsum("akn,k->an", spans, mesh.refdom.brefdom.p.mean(axis=1))
    x, jacobians = _placed(mesh, cells, X)
    # The way out of the element, less its part along the facet.
    outwards = np.einsum("nab,bn->na", jacobians, X - mesh.refdom.p.mean(axis=1, keepdims=True))
    tangents = jacobians @ spans.transpose(2, 0, 1)
    normals = outwards - np.matvec(tangents @ np.linalg.pinv(tangents), outwards)
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)

    touches = incidence(mesh.facets[:, facets])
    i, j = (touches @ touches.T).nonzero()
    turns = 2 * np.arcsin(np.minimum(np.linalg.norm(normals[j] - normals[i], axis=1) / 2, 1))
    i, j, turns = (array[turns < CORNER] for array in (i, j, turns))
    np.maximum.at(angles, i, turns)
    np.maximum.at(heights, i, np.vecdot(normals[j] - normals[i], x.T[j] - x.T[i]) / 4)
    if len(mesh.elem.doflocs) > len(mesh.t):  # curved elements leave an error two orders smaller
        return angles**2 / 8, heights * angles**2 / 16
    return angles, heights


def onto_mesh(mesh: skfem.Mesh, points: np.ndarray) -> np.ndarray:
    """`points`, with those between a facet and its curve moved to the nearest point of the mesh.

    Any that lie further out are refused.
    """
    if not len(lost := np.flatnonzero(find(mesh, points)[0] < 0)):
        return points
    points, heights = points.copy(), bends(mesh)[1]
    if heights.any():
        facets = mesh.boundary_facets()
        ranks = np.arange(min(CANDIDATES, len(facets))) + 1
        near = KDTree(facet_middles(mesh, facets).T).query(points[:, lost].T, ranks)[1]
        x = _projected(mesh, facets[near.ravel()], np.repeat(points[:, lost], len(ranks), axis=1))
        x = x.reshape(-1, *near.shape)
        gaps = np.linalg.norm(x - points[:, lost, None], axis=0)
        is_close = (gaps <= heights[near]).any(axis=1)
        points[:, lost[is_close]] = x[:, np.arange(len(lost)), gaps.argmin(axis=1)][:, is_close]
    locate(mesh, points)
    return points


def _placed(mesh: skfem.Mesh, cells: np.ndarray, X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The points with these reference coordinates, and the Jacobians there."""
    shapes, (values, gradients) = nodes(mesh)[:, :, cells], shape_functions(mesh.elem(), X)
    return np.einsum("akn,kn->an", shapes, values), np.einsum("akn,kbn->nab", shapes, gradients)


def _projected(mesh: skfem.Mesh, facets: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Each point's projection onto its own facet, by Gauss and Newton's method."""
    cells, origins, spans = facet_frames(mesh, facets)
    is_simplex = mesh.refdom.brefdom.nnodes == mesh.dim()
    Y = np.full((len(facets), mesh.dim() - 1), 1 / 3)
    for _ in range(8):
        x, jacobians = _placed(mesh, cells, origins + np.einsum("akn,nk->an", spans, Y))
        tangents = jacobians @ spans.transpose(2, 0, 1)
        Y = np.clip(Y + np.matvec(np.linalg.pinv(tangents), (points - x).T), 0, 1)
        if is_simplex:
            Y /= np.maximum(Y.sum(axis=1, keepdims=True), 1)
    return x
