"""Refuses meshes and bases on which finite elements would give a wrong answer without failing."""

from itertools import chain

import numpy as np
import skfem
from scipy.spatial import KDTree

from .geometry import (
    LINEAR_ELEMENTS,
    TOLERANCE,
    corners,
    edge_lengths,
    invert,
    nodes,
    shape_functions,
    sides,
)

ROUNDING = 16 * np.finfo(float).eps  # of a length, as a share of its coordinates
PROBE = 1e-4  # how far off a facet to look for other elements, as a share of its own


def require_sound(basis: skfem.CellBasis) -> None:
    """Unused vertices, either orientation and thin elements do no harm, and are accepted."""
    _require_volumes(basis)
    _require_two_sides(basis)
    _require_no_overlap(basis.mesh)
    _require_continuity(basis)
    _require_enough_points(basis)


def require_radii(mesh: skfem.Mesh) -> None:
    """Refuses a mesh that cannot be turned about the axis `x[0] = 0`."""
    if mesh.dim() > 2:
        raise ValueError(
            "`axisymmetric` needs a mesh in (r) or (r, z), but this one has three dimensions."
        )
    radii = nodes(mesh)[0]
    _refuse(
        mesh,
        radii.min(axis=0) < -ROUNDING * radii.max(),
        "has a negative radius. With `axisymmetric`, x[0] is the distance from the axis: mesh only "
        "the half where it is positive.",
    )


def require_no_seam(mesh: skfem.Mesh, facets: np.ndarray) -> None:
    """Refuses boundary `facets` that have another element just outside them."""
    if (found := _element_near(mesh, facets, PROBE)) is not None:
        point, cell, other = found
        raise ValueError(
            f"Elements {cell} and {other} touch at {_point(point)} without "
            "sharing a facet, so a boundary condition would be imposed between them. The mesh has "
            "duplicated vertices or hanging nodes: merge them, as mesh.remove_duplicate_nodes() "
            "does. If this is a crack, name its faces in `neumann`, `dirichlet` or `robin`."
        )


def _require_volumes(basis: skfem.CellBasis) -> None:
    mesh, shapes = basis.mesh, nodes(basis.mesh)
    sizes = np.abs(shapes).max(axis=(0, 1))
    _refuse(mesh, ~np.isfinite(sizes), "has a coordinate that is NaN or infinite.")
    lengths, resolution = edge_lengths(mesh), ROUNDING * sizes
    X = basis.X[:, :1] if mesh.affine else np.c_[basis.X, mesh.elem.doflocs.T]
    gradients = shape_functions(mesh.elem(), X)[1]
    determinants = np.linalg.det(
        np.einsum("ake,kbq->eqab", shapes - shapes[:, :1], gradients, optimize=True)
    )
    largest = np.abs(determinants).max(axis=1)
    negligible = resolution * lengths.max(axis=0) ** (mesh.dim() - 1)
    _refuse(
        mesh,
        (largest <= negligible) | (lengths.min(axis=0) <= resolution),
        f"is degenerate: it has zero {('length', 'area', 'volume')[mesh.dim() - 1]}, or two of its "
        "vertices coincide. Merge repeated vertices, and remove or remesh such elements.",
    )
    _refuse(
        mesh,
        np.minimum(determinants.max(axis=1), -determinants.min(axis=1)) > negligible,
        "is folded over itself: it is twisted, not convex or too strongly curved, so its Jacobian "
        "changes sign. Check the order of its vertices, or remesh there.",
    )


def _require_two_sides(basis: skfem.CellBasis) -> None:
    """A facet inside the mesh has one element on each side, whose outward normals cancel."""
    mesh, refdom = basis.mesh, basis.mesh.refdom

    def summed(vectors: np.ndarray) -> np.ndarray:
        """For each side of each element, the sum over the elements that share it."""
        return np.array([np.bincount(mesh.t2f.ravel(), x.ravel())[mesh.t2f] for x in vectors])

    counts = np.bincount(mesh.t2f.ravel())[mesh.t2f]
    _refuse(
        mesh,
        (counts > 2).any(axis=0),
        "shares a facet with two or more others, so elements overlap. Remove those that are listed "
        "twice; a periodic mesh needs at least three along each period.",
    )
    inverses = basis.mapping.invDF(refdom.p[:, refdom.facets].mean(axis=2))
    normals = np.einsum("baes,sb->ase", inverses, refdom.normals)
    are_alike = np.linalg.norm(summed(normals / np.linalg.norm(normals, axis=0)), axis=0) > 1
    # The two sides of a periodic seam lie apart, and may face any way.
    middles = corners(mesh)[:, refdom.facets].mean(axis=2)
    apart = np.linalg.norm(summed(middles) - 2 * middles, axis=0)
    _refuse(
        mesh,
        ((counts == 2) & are_alike & (apart < PROBE * edge_lengths(mesh).max(axis=0))).any(axis=0),
        "lies on the same side of a facet as its neighbour, so the mesh is folded: one of them is "
        "inverted. Move the vertex that has crossed over; in 1-D, sort the points.",
    )


def _require_no_overlap(mesh: skfem.Mesh) -> None:
    if (found := _element_near(mesh, mesh.boundary_facets(), -PROBE)) is not None:
        point, cell, other = found
        raise ValueError(
            f"Elements {cell} and {other} overlap at {_point(point)}. Mesh "
            "each region once: cut an inclusion out of its surroundings, and let them share facets."
        )


def _require_continuity(basis: skfem.CellBasis) -> None:
    """Elements that share a node must place it alike between the vertices that they share."""
    mesh, element = basis.mesh, basis.elem
    weights, _ = shape_functions(LINEAR_ELEMENTS[mesh.refdom], element.doflocs.T)
    places = weights.T @ np.random.default_rng(0).uniform(size=mesh.nvertices)[mesh.t]
    agreed = np.empty(basis.N)
    agreed[basis.element_dofs] = places
    _refuse(
        mesh,
        (np.abs(agreed[basis.element_dofs] - places) > TOLERANCE).any(axis=0),
        "and a neighbour run along their common edge in opposite orientations, so "
        f"{type(element).__name__} is not continuous there. It needs each element's vertices in "
        "ascending order, which mesh.oriented() undoes: use skfem.MeshTri(mesh.p, mesh.t).",
    )


def _require_enough_points(basis: skfem.CellBasis) -> None:
    _, gradients = shape_functions(basis.elem, basis.X)
    if np.linalg.matrix_rank(gradients.reshape(basis.Nbfun, -1)) < basis.Nbfun - 1:
        raise ValueError(
            f"`basis` has {len(basis.W)} quadrature points in each element, too few to see every "
            f"gradient of {type(basis.elem).__name__}. Raise `intorder`, or leave it out."
        )


def _element_near(
    mesh: skfem.Mesh, facets: np.ndarray, outwards: float
) -> tuple[np.ndarray, int, int] | None:
    """A point just off the middle of a boundary facet, its element, and another that holds it."""
    if not len(facets):
        return None
    refdom, element, shapes = mesh.refdom, mesh.elem(), nodes(mesh)
    cells, side = sides(mesh, facets)
    middles = refdom.p[:, refdom.facets].mean(axis=2)[:, side]
    X = middles + outwards * (middles - refdom.p.mean(axis=1, keepdims=True))
    points = np.einsum("akn,kn->an", shapes[:, :, cells], shape_functions(element, X)[0])

    centres, tree = shapes.mean(axis=1), KDTree(points.T)
    radii = 1.1 * np.linalg.norm(shapes - centres[:, None], axis=0).max(axis=0)
    counts = tree.query_ball_point(centres.T, radii, return_length=True)
    near = np.flatnonzero(counts)
    which = np.fromiter(chain(*tree.query_ball_point(centres.T[near], radii[near])), int)
    others = np.repeat(near, counts[near])
    _, depths = invert(element, shapes[:, :, others], points[:, which])
    hits = np.flatnonzero((depths > 0) & (others != cells[which]))
    if not len(hits):
        return None
    return points[:, which[hits[0]]], cells[which[hits[0]]], others[hits[0]]


def _refuse(mesh: skfem.Mesh, is_faulty: np.ndarray, fault: str) -> None:
    if len(cells := np.flatnonzero(is_faulty)):
        place = _point(corners(mesh)[:, :, cells[0]].mean(axis=1))
        count = f" (the first of {len(cells):,})" if len(cells) > 1 else ""
        raise ValueError(f"Element {cells[0]} of the mesh{count}, at {place}, {fault}")


def _point(x: np.ndarray) -> str:
    return f"({', '.join(f'{coordinate:.6g}' for coordinate in x)})"
