"""A mesh of any shape of element, cut into simplices that can be refined locally."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations

import numpy as np
import skfem

from ..geometry import is_periodic, nodes, shape_functions, side_weights, sides
from ..refine import STRAIGHT_MESHES
from .lagrange import SIMPLICES, Lagrange, barycentric

ROUNDING = 1000 * np.finfo(float).eps  # as a share of the coordinates; no shorter edge is split
MAX_VERTICES = 2**31  # an edge's key is its first vertex times this, plus its second


@dataclass(frozen=True, eq=False)
class Simplices:
    """A conforming mesh of simplices, each of which lies in one element of a coarser mesh.

    They are held in that element's reference coordinates, so curved and periodic meshes and
    cracks need no care. Vertices keep their numbers when the mesh is refined.

    Attributes:
        frame: The coarser mesh.
        t: Each simplex's vertices in ascending order, `(vertex, simplex)`.
        cells: The element of `frame` in which each simplex lies.
        X: Its vertices' reference coordinates there, `(dim, vertex, simplex)`.
    """

    frame: skfem.Mesh
    t: np.ndarray
    cells: np.ndarray
    X: np.ndarray

    @classmethod
    def of(cls, mesh: skfem.Mesh) -> "Simplices":
        """The mesh itself, with any other shapes of element divided."""
        every = np.arange(mesh.nelements)
        parts = zip(*_cones(mesh, every, [*range(len(mesh.t))], mesh.dim()), strict=True)
        cells, local = (np.concatenate(arrays, axis=-1) for arrays in parts)
        t = mesh.t[local, cells].astype("int64")
        return cls(mesh, t, cells, mesh.refdom.p[:, local])._sorted()

    def _sorted(self) -> "Simplices":
        order = np.argsort(self.t, axis=0), np.arange(len(self))
        return replace(self, t=self.t[order], X=self.X[:, *order])

    def __len__(self) -> int:
        return len(self.cells)

    @property
    def n_vertices(self) -> int:
        return int(self.t.max()) + 1

    @cached_property
    def _pairs(self) -> np.ndarray:
        """The two ends of each of a simplex's edges, `(end, edge)`."""
        return np.transpose(list(combinations(range(len(self.t)), 2)))

    def _keys(self, t: np.ndarray) -> np.ndarray:
        return t[self._pairs].min(axis=0) * MAX_VERTICES + t[self._pairs].max(axis=0)

    @cached_property
    def _numbering(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The edges' keys, where each first occurs, and the edges of each simplex."""
        return np.unique(self._keys(self.t), return_index=True, return_inverse=True)

    @property
    def edges(self) -> np.ndarray:
        """The two vertices of each edge."""
        return np.array(np.divmod(self._numbering[0], MAX_VERTICES))

    @property
    def edges_of(self) -> np.ndarray:
        """The edges of each simplex, `(edge, simplex)`."""
        return self._numbering[2]

    def segments(self, edges: np.ndarray) -> "Segments":
        """Some of the edges, each as part of one simplex that has it."""
        local, which = np.divmod(self._numbering[1][edges], len(self))
        return Segments(self, which, *self.X[:, self._pairs[:, local], which].swapaxes(0, 1))

    def medians(self) -> "Segments":
        """From the middle of each of `edges_of` to the centre of its simplex."""
        middles = self.X[:, self._pairs].mean(axis=1).reshape(len(self.X), -1)
        which = np.tile(np.arange(len(self)), len(self.edges_of))
        return Segments(self, which, middles, self.X.mean(axis=1)[:, which])

    def placed(self, X: np.ndarray, which: np.ndarray | slice) -> np.ndarray:
        """From reference coordinates `(dim, point, simplex)` to the mesh's own."""
        weights, _ = shape_functions(self.frame.elem(), X)
        return np.einsum("ake,kne->ane", nodes(self.frame)[:, :, self.cells[which]], weights)

    @cached_property
    def _ends(self) -> np.ndarray:
        every = np.arange(self.edges.shape[1])
        return self.segments(every).points(every, np.array([[0.0], [1.0]]))

    @cached_property
    def lengths(self) -> np.ndarray:
        """Of each edge, as a share of the domain's width."""
        ends = self._ends
        return np.linalg.norm(ends[:, 1] - ends[:, 0], axis=0) / self._width

    @cached_property
    def _width(self) -> float:
        return np.ptp(nodes(self.frame), axis=(1, 2)).max()

    @cached_property
    def shortest(self) -> float:
        """The least of `lengths` that rounding allows. It is longer far from the origin."""
        return ROUNDING * np.abs(nodes(self.frame)).max() / self._width

    @cached_property
    def _ranks(self) -> np.ndarray:
        """The edges' places in order of length. Rounding does not decide between equal ones."""
        return np.argsort(np.argsort(np.round(np.log(self.lengths), 6), kind="stable"))

    def bisected(self, edges: np.ndarray) -> "Simplices":
        """With `edges` halved, and as many others as keep the simplices well shaped.

        Rivara's rule: whichever simplex has an edge halved has its longest edge halved first.
        """
        is_marked = np.zeros(len(self.lengths), bool)
        is_marked[edges] = True
        is_marked &= self.lengths > self.shortest
        longest = self.edges_of[self._ranks[self.edges_of].argmax(axis=0), np.arange(len(self))]
        while not is_marked[needed := longest[is_marked[self.edges_of].any(axis=0)]].all():
            is_marked[needed] = True
        return self.split(np.flatnonzero(is_marked), 0.5)[0]

    def halved_at(self, vertices: np.ndarray, shortest: float = 0.0) -> "Simplices":
        """With those edges halved that end at one of `vertices` and are longer than `shortest`."""
        is_marked = np.isin(self.edges, vertices).any(axis=0) & (self.lengths > shortest)
        return self.bisected(np.flatnonzero(is_marked))

    def graded_towards(self, points: np.ndarray, sizes: np.ndarray) -> "Simplices":
        """With the edges beside each of `points` no longer than its entry of `sizes`."""
        ends = self._ends
        lengths = np.linalg.norm(ends[:, 1] - ends[:, 0], axis=0)
        is_marked = np.zeros(len(lengths), bool)
        for point, size in zip(points.T, sizes, strict=True):
            distances = np.linalg.norm(ends.mean(axis=1) - point[:, None], axis=0)
            is_marked |= lengths > np.maximum(distances, size)
        if not (is_marked := is_marked & (self.lengths > self.shortest)).any():
            return self
        return self.bisected(np.flatnonzero(is_marked)).graded_towards(points, sizes)

    def at_vertices(self, of_edges: np.ndarray) -> np.ndarray:
        """For each vertex, the largest of some positive values on its edges."""
        largest = np.zeros(self.n_vertices)
        for end in self.edges:
            np.maximum.at(largest, end, of_edges)
        return largest

    def split(self, edges: np.ndarray, share: np.ndarray | float) -> tuple["Simplices", np.ndarray]:
        """With a new vertex at `share` of the way along each of `edges`, and each child's parent.

        Every simplex takes its edges in the same order, longest first, so that two neighbours
        divide their common side alike.
        """
        keys, n = self._numbering[0], len(self.lengths)
        priority, vertex, shares = np.full(n, -1), np.zeros(n, int), np.zeros(n)
        priority[edges], shares[edges] = self._ranks[edges], share
        vertex[edges] = self.n_vertices + np.arange(len(edges))
        parents, t, X, done = np.arange(len(self)), self.t, self.X, []
        while len(parents):
            own = self._keys(t)
            found = np.searchsorted(keys, own).clip(max=n - 1)
            urgency = np.where(keys[found] == own, priority[found], -1)
            is_whole = urgency.max(axis=0) < 0
            done.append([x[..., is_whole] for x in (parents, t, X)])
            parents, t, X, found, urgency = (
                x[..., ~is_whole] for x in (parents, t, X, found, urgency)
            )
            every, local = np.arange(len(parents)), urgency.argmax(axis=0)
            edge, ends = found[local, every], self._pairs[:, local]
            low, high = np.where(t[ends[0], every] < t[ends[1], every], ends, ends[::-1])
            point = X[:, low, every] + shares[edge] * (X[:, high, every] - X[:, low, every])
            # Each child has the new vertex in place of one end of the edge.
            parents, t, X = np.tile(parents, 2), np.tile(t, 2), np.tile(X, 2)
            replaced = np.r_[low, high], np.arange(len(parents))
            t[replaced], X[:, *replaced] = np.tile(vertex[edge], 2), np.tile(point, 2)
        parents, t, X = (np.concatenate(arrays, axis=-1) for arrays in zip(*done, strict=True))
        return Simplices(self.frame, t, self.cells[parents], X)._sorted(), parents

    def coordinates(self, which: np.ndarray, X: np.ndarray) -> np.ndarray:
        """From points' reference coordinates in `frame`, to those in the simplices `which`."""
        origin, spans = self.X[:, 0, which], self.X[:, 1:, which] - self.X[:, :1, which]
        return np.linalg.solve(spans.transpose(2, 0, 1), (X - origin).T[..., None])[..., 0].T

    def in_frame(self, Y: np.ndarray, which: np.ndarray | slice = slice(None)) -> np.ndarray:
        """The points `Y` of the reference simplex, `(dim, point, simplex)`, in `frame`'s terms."""
        return np.einsum("ave,vn->ane", self.X[..., which], barycentric(Y))

    @cached_property
    def mesh(self) -> skfem.Mesh:
        """As a scikit-fem mesh. Quadratic sides follow a curved frame, or a bilinear one."""
        dim = len(self.X)
        kind, shape = STRAIGHT_MESHES[SIMPLICES[dim]], Lagrange(dim, 2, shared=False)
        x = self.placed(self.in_frame(shape.doflocs.T), slice(None))
        vertices = x[:, : dim + 1]
        bulge = x - np.einsum("ave,vn->ane", vertices, barycentric(shape.doflocs.T))
        if np.abs(bulge).max() < ROUNDING * np.abs(x).max():
            shape, x = Lagrange(dim, 1, shared=False), vertices
        if shape.maxdeg == 1 and not is_periodic(self.frame):
            points = np.zeros((dim, self.n_vertices))
            points[:, self.t] = vertices
            return kind(points, np.ascontiguousarray(self.t), validate=False)
        points = np.ascontiguousarray(x.transpose(0, 2, 1)).reshape(dim, -1)
        return kind(points, np.ascontiguousarray(self.t), elem=shape, affine=False, validate=False)

    @cached_property
    def facets(self) -> np.ndarray:
        """The facet of `frame` in which each boundary facet of `mesh` lies."""
        boundary = self.mesh.boundary_facets()
        which, side = sides(self.mesh, boundary)
        middles = self.X[:, np.array(self.mesh.refdom.facets)[side].T, which].mean(axis=1)
        candidates = self.frame.t2f[:, self.cells[which]]
        # A tiny facet near an edge of its element lies within rounding of two of its sides.
        nearness = side_weights(self.frame.refdom, middles) * (self.frame.f2t[1, candidates] < 0)
        facets = np.full(self.mesh.nfacets, -1)
        facets[boundary] = candidates[nearness.argmax(axis=0), np.arange(len(which))]
        return facets


@dataclass(frozen=True, eq=False)
class Segments:
    """Lines inside the simplices `which`, from `first` to `last` in the frame's coordinates."""

    simplices: Simplices
    which: np.ndarray
    first: np.ndarray
    last: np.ndarray

    def __len__(self) -> int:
        return len(self.which)

    def points(self, some: np.ndarray, shares: np.ndarray, inwards: float = 0.0) -> np.ndarray:
        """Those at `shares`, `(point, segment)`, of the way along `some` of the segments.

        They are moved `inwards`, by that share of the way to the centre of their simplex.
        """
        which, first, last = self.which[some], self.first[:, None, some], self.last[:, None, some]
        X, centres = first + shares * (last - first), self.simplices.X[..., which].mean(axis=1)
        return self.simplices.placed(X + inwards * (centres[:, None] - X), which)


def _cones(
    mesh: skfem.Mesh, cells: np.ndarray, face: list[int], dim: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Simplices that fill one face of some elements: their elements, and their vertices there.

    The face's lowest-numbered vertex is joined to each of its sides that does not hold it. Two
    neighbours agree on that vertex, so they divide their common face alike.
    """
    if len(face) == dim + 1:
        yield cells, np.repeat(np.array(face)[:, None], len(cells), axis=1)
        return
    apex = np.zeros(mesh.nelements, int)
    apex[cells] = np.array(face)[mesh.t[np.ix_(face, cells)].argmin(axis=0)]
    for side in mesh.refdom.facets if dim == mesh.dim() else mesh.refdom.edges:
        if set(side) <= set(face):
            opposite = cells[~np.isin(apex[cells], side)]
            for some, base in _cones(mesh, opposite, sorted(set(side)), dim - 1):
                yield some, np.vstack([apex[some], base])
