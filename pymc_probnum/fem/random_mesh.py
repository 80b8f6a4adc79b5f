"""`RandomMesh`: the vertices as tensors, and integrals and sensors on the mesh that they make."""

from functools import partial
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
import pytensor.tensor as pt
import skfem
from pytensor.tensor import TensorVariable
from scipy import sparse
from skfem.element import DiscreteField

from pymc_probnum.inputs import as_tensor
from pymc_probnum.linalg import sparse_ops as ops
from pymc_probnum.noise.mesh import RandomMesh

from .assembly import Assembler
from .coefficient import Coefficient
from .geometry import (
    LINEAR_ELEMENTS,
    corners,
    edge_lengths,
    is_periodic,
    shape_functions,
)
from .probes import Interpolation, adjugate_of, combine
from .space import Space


def movable(mesh: skfem.Mesh) -> np.ndarray:
    """The interior vertices."""
    if len(mesh.elem.doflocs) > len(mesh.t):
        raise ValueError("RandomMesh needs straight elements; use LocalErrorNoise on curved ones.")
    if is_periodic(mesh):
        raise ValueError("RandomMesh cannot move a periodic mesh; use LocalErrorNoise.")
    return np.setdiff1d(mesh.t, mesh.boundary_nodes())


def random_vertices(mesh: skfem.Mesh, noise: RandomMesh, normals: TensorVariable) -> TensorVariable:
    """The vertices, `(dim, n)`, from standard normal variables for those that move."""
    moving, linear = movable(mesh), LINEAR_ELEMENTS[mesh.refdom]
    _, gradients = shape_functions(linear, linear.doflocs.T)
    jacobians = np.einsum("ave,vbq->eqab", mesh.p[:, mesh.t], gradients)
    slopes = np.einsum("vbq,eqba->veqa", gradients, np.linalg.inv(jacobians))
    # An element is thinnest from a vertex to the opposite side, or between two opposite edges.
    pairs = combinations_with_replacement(range(len(slopes)), 2)
    across = [slopes[i] if i == j else slopes[i] + slopes[j] for i, j in pairs]
    steepest = np.linalg.norm(across, axis=-1).max(axis=(0, 2))
    room = np.full(mesh.p.shape[1], np.inf)
    np.minimum.at(room, mesh.t, np.broadcast_to(1 / steepest, mesh.t.shape))
    fineness = edge_lengths(mesh).max() / np.ptp(corners(mesh), axis=(1, 2)).max()
    reach = room[moving] / (2 * np.sqrt(mesh.dim())) * fineness ** (noise.exponent - 1)
    moves = as_tensor(noise.scale, "scale") * reach * pt.erf(normals / np.sqrt(2))
    return mesh.p + ops.product(moves, sparse.eye_array(mesh.p.shape[1], format="csr")[moving])


class MovedAssembler(Assembler):
    """Integrates over a mesh whose vertices have moved. Values per element move with them.

    Each integral is pulled back to the unmoved mesh. With the deformation gradient `F` and its
    determinant `J`, `dx` becomes `J dx`, and `grad u . grad v` becomes
    `grad u . inv(F) inv(F).T grad v`. The arrays here have the shape `(point or 1, element)`.
    """

    def __init__(self, space: Space, vertices: TensorVariable) -> None:
        super().__init__(space)
        basis, mesh = space.basis, space.basis.mesh
        self.vertices, linear = vertices, LINEAR_ELEMENTS[mesh.refdom]
        moved = [
            [pt.specify_shape(vertices[axis][numbers], mesh.nelements) for numbers in mesh.t]
            for axis in range(mesh.dim())
        ]
        weights, _ = shape_functions(linear, basis.X)
        self.x = pt.stack([combine(c, weights[..., None]).reshape((basis.dx.size,)) for c in moved])
        X = basis.X[:, :1] if len(mesh.t) == mesh.dim() + 1 else basis.X
        slopes = np.einsum("vcq,cbeq->bvqe", shape_functions(linear, X)[1], basis.mapping.invDF(X))
        self.adjugate, J = adjugate_of([[combine(c, slope) for slope in slopes] for c in moved])
        self.J = pt.switch(J > 0, J, np.nan)
        self.widening = 1  # how many times longer each point's circle about the axis has become
        if space.axisymmetric:
            radii = np.asarray(basis.global_coordinates())[0].T
            self.widening = self.x[0].reshape(radii.shape) / radii

    def stiffness(self, coefficient: Coefficient, times: Any = None) -> TensorVariable:
        # inv(F) is the adjugate over J.
        scale = self._moved_values(coefficient) * self.widening / self.J
        terms = []
        for a, b in combinations_with_replacement(range(len(self.adjugate)), 2):
            metric = combine(self.adjugate[a], self.adjugate[b])
            terms.append(self.matrix(_as_row(scale * metric), partial(_mixed_gradients, a, b)))
        return pt.add(*terms)

    def values(self, coefficient: Coefficient, times: np.ndarray | None = None) -> TensorVariable:
        return _as_row(self._moved_values(coefficient) * self.widening * self.J)

    def _moved_values(self, coefficient: Coefficient) -> TensorVariable:
        try:
            values = self._values_at(coefficient, lambda: self.x)
        except (TypeError, ValueError, IndexError, NotImplementedError) as error:
            raise TypeError(
                f"RandomMesh moves the coordinates, so the function `{coefficient.name}` receives "
                "a tensor, and it failed on one. Write it with pt.* operations."
            ) from error
        is_pointwise = values.type.shape[1] == self.region.dx.size
        return values.reshape(self.region.dx.T.shape) if is_pointwise else values

    def point_load(self, points: Any, strengths: TensorVariable) -> TensorVariable:
        return self.probes(points).load(strengths, int(self.space.basis.N))

    def probes(self, points: Any) -> Interpolation:
        return Interpolation.of(self.space, points, self.vertices)


def _as_row(values: TensorVariable) -> TensorVariable:
    return values.reshape((1, int(np.prod(values.type.shape))))


def _mixed_gradients(a: int, b: int, u: DiscreteField, v: DiscreteField) -> np.ndarray:
    """What the entries `(a, b)` and `(b, a)` of a symmetric `G` weigh in `grad u . G grad v`."""
    return u.grad[a] * v.grad[a] if a == b else u.grad[a] * v.grad[b] + u.grad[b] * v.grad[a]
