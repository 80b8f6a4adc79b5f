"""`RandomMesh`: the vertices as tensors, and integrals and sensors on the mesh that they make."""

from collections.abc import Iterable
from functools import partial, reduce
from itertools import combinations_with_replacement, product
from operator import mul
from typing import Any

import numpy as np
import pytensor.tensor as pt
import skfem
from pytensor.gradient import disconnected_grad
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
    incidence,
    is_periodic,
    locate,
    shape_functions,
)
from .space import Space

type Matrix = list[list[TensorVariable]]  # small, with an array in each entry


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
        self.vertices, self.linear = vertices, LINEAR_ELEMENTS[mesh.refdom]
        self.is_affine = len(mesh.t) == mesh.dim() + 1
        moved = [
            [pt.specify_shape(vertices[axis][numbers], mesh.nelements) for numbers in mesh.t]
            for axis in range(mesh.dim())
        ]
        weights, _ = shape_functions(self.linear, basis.X)
        self.x = pt.stack(
            [_combine(c, weights[..., None]).reshape((basis.dx.size,)) for c in moved]
        )
        X = basis.X[:, :1] if self.is_affine else basis.X
        slopes = np.einsum(
            "vcq,cbeq->bvqe", shape_functions(self.linear, X)[1], basis.mapping.invDF(X)
        )
        self.adjugate, J = _adjugate([[_combine(c, slope) for slope in slopes] for c in moved])
        self.J = pt.switch(J > 0, J, np.nan)

    def stiffness(self, coefficient: Coefficient) -> TensorVariable:
        scale = self._moved_values(coefficient) / self.J  # inv(F) is the adjugate over J
        terms = []
        for a, b in combinations_with_replacement(range(len(self.adjugate)), 2):
            metric = _combine(self.adjugate[a], self.adjugate[b])
            terms.append(self.matrix(_as_row(scale * metric), partial(_mixed_gradients, a, b)))
        return pt.add(*terms)

    def values(self, coefficient: Coefficient, times: np.ndarray | None = None) -> TensorVariable:
        return _as_row(self._moved_values(coefficient) * self.J)

    def _moved_values(self, coefficient: Coefficient) -> TensorVariable:
        if not coefficient.function:
            return super().values(coefficient)
        try:
            values = coefficient.at(self.x)
        except (TypeError, ValueError, IndexError, NotImplementedError) as error:
            raise TypeError(
                f"RandomMesh moves the coordinates, so the function `{coefficient.name}` receives "
                "a tensor, and it failed on one. Write it with pt.* operations."
            ) from error
        return values if values.type.shape == (1, 1) else values.reshape(self.region.dx.T.shape)

    def point_load(self, points: np.ndarray, strengths: TensorVariable) -> TensorVariable:
        dofs, weights = self._probes(points)
        return pt.zeros(self.space.basis.N, "float64")[dofs].inc(weights * strengths.T)[None]

    def evaluated(self, field: TensorVariable, points: np.ndarray) -> TensorVariable:
        """A function of this space, at fixed points."""
        dofs, weights = self._probes(points)
        return (field[dofs] * weights).sum(axis=1)

    def _probes(self, points: np.ndarray) -> tuple[TensorVariable, TensorVariable]:
        """The degrees of freedom around each point, and their basis functions' values there.

        The point now lies in its old element or in a neighbour: the one in which it lies deepest.
        """
        basis, mesh = self.space.basis, self.space.basis.mesh
        near = _neighbours(mesh, locate(mesh, points)[0])
        centre = self.linear.doflocs.mean(axis=0)
        X = [pt.constant(np.full(near.shape, c)) for c in centre]
        fixed = disconnected_grad(self.vertices)
        for _ in range(1 if self.is_affine else 3):
            previous, X = X, self._newton(fixed, mesh.t.T[near], X, points[..., None])
            X = [pt.clip(x, -0.5, 1.5) for x in X]
        depth = _evaluate(self.linear, X, 1).min(axis=-1)
        if not self.is_affine:
            depth -= pt.add(*(abs(x - y) for x, y in zip(X, previous, strict=True)))
        best = np.arange(len(near)), depth.argmax(axis=1)
        cells = pt.constant(near)[best]
        # One more step from the answer carries the whole derivative.
        X = self._newton(self.vertices, pt.constant(mesh.t.T)[cells], [x[best] for x in X], points)
        return pt.constant(basis.element_dofs.T)[cells], _evaluate(basis.elem, X, self.space.degree)

    def _newton(self, vertices: Any, numbers: Any, X: list[Any], points: np.ndarray) -> list[Any]:
        axes = range(len(X))
        nodes = [vertices[axis][numbers] for axis in axes]
        slopes = [_evaluate(self.linear, X, 1, derivative=axis) for axis in axes]
        weights = _evaluate(self.linear, X, 1)
        adjugate, determinant = _adjugate([[(n * s).sum(axis=-1) for s in slopes] for n in nodes])
        residual = [x - (n * weights).sum(axis=-1) for x, n in zip(points, nodes, strict=True)]
        return [X[a] + _combine(adjugate[a], residual) / determinant for a in axes]


def _combine(left: Iterable[Any], right: Iterable[Any]) -> TensorVariable:
    """The sum of products, written out so that PyTensor fuses it into one loop."""
    return pt.add(*map(mul, left, right))


def _as_row(values: TensorVariable) -> TensorVariable:
    return values.reshape((1, int(np.prod(values.type.shape))))


def _mixed_gradients(a: int, b: int, u: DiscreteField, v: DiscreteField) -> np.ndarray:
    """What the entries `(a, b)` and `(b, a)` of a symmetric `G` weigh in `grad u . G grad v`."""
    return u.grad[a] * v.grad[a] if a == b else u.grad[a] * v.grad[b] + u.grad[b] * v.grad[a]


def _neighbours(mesh: skfem.Mesh, cells: np.ndarray) -> np.ndarray:
    """The elements that touch each of `cells`, repeated to make rows of one length."""
    touches = incidence(mesh.t)
    near = sparse.csr_array(touches[cells] @ touches.T)
    counts = np.diff(near.indptr)
    return near.indices[near.indptr[:-1, None] + np.arange(counts.max()) % counts[:, None]]


def _evaluate(element: Any, X: list[Any], degree: int, derivative: int | None = None) -> Any:
    """An element's shape functions, or one of their derivatives, along a new last axis.

    scikit-fem's take only arrays, so they are fitted by monomials, which tensors can evaluate.
    """
    powers = np.array(list(product(range(degree + 1), repeat=len(X))))
    nodes = powers.T / degree
    values, gradients = shape_functions(element, nodes)
    values = values if derivative is None else gradients[:, derivative]
    coefficients = np.linalg.solve(np.prod(nodes.T[:, None] ** powers, axis=-1), values.T)
    terms = [
        reduce(mul, (x[..., None] for x, n in zip(X, power, strict=True) for _ in range(n)), row)
        for power, row in zip(powers, coefficients, strict=True)
        if np.abs(row).max() > 1e-9
    ]
    return pt.add(*terms)


def _adjugate(m: Matrix) -> tuple[Matrix, TensorVariable]:
    """The adjugate and the determinant, in up to three dimensions."""
    if len(m) == 1:
        return [[pt.constant(1.0)]], m[0][0]
    if len(m) == 2:
        adjugate = [[m[1][1], -m[0][1]], [-m[1][0], m[0][0]]]
    else:
        adjugate = [  # cofactors, whose signs cyclic indices take care of
            [
                m[j - 2][i - 2] * m[j - 1][i - 1] - m[j - 2][i - 1] * m[j - 1][i - 2]
                for j in range(3)
            ]
            for i in range(3)
        ]
    return adjugate, pt.add(*(m[0][k] * adjugate[k][0] for k in range(len(m))))
