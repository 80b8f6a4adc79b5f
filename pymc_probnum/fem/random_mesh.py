"""Assembly and observation on a mesh whose vertices are tensors."""

from functools import reduce
from itertools import combinations_with_replacement, product
from operator import mul
from typing import Any

import numpy as np
import pytensor.tensor as pt
import skfem
from pytensor.gradient import disconnected_grad
from pytensor.tensor import TensorVariable
from scipy import sparse

from pymc_probnum.inputs import as_tensor
from pymc_probnum.linalg import sparse_ops as ops
from pymc_probnum.noise.mesh import RandomMesh

from .coefficient import Coefficient
from .geometry import LINEAR_ELEMENTS, locate, shape_functions
from .space import Space

type Matrix = list[list[TensorVariable]]  # small, with an array in each entry


def movable(mesh: skfem.Mesh) -> np.ndarray:
    """The interior vertices."""
    if len(mesh.elem.doflocs) > len(mesh.t):
        raise ValueError("RandomMesh needs straight elements; use LocalErrorNoise on curved ones.")
    return np.setdiff1d(mesh.t, mesh.boundary_nodes())


def random_vertices(mesh: skfem.Mesh, noise: RandomMesh, normals: TensorVariable) -> TensorVariable:
    """The vertices, `(dim, n)`, from standard normal variables for those that move."""
    linear = LINEAR_ELEMENTS[mesh.refdom]
    _, gradients = shape_functions(linear, linear.doflocs.T)
    jacobians = np.einsum("ave,vbq->eqab", mesh.p[:, mesh.t], gradients)
    slopes = np.einsum("vbq,eqba->veqa", gradients, np.linalg.inv(jacobians))
    # An element is thinnest from a vertex to the opposite side, or between two opposite edges.
    pairs = combinations_with_replacement(range(len(slopes)), 2)
    steepest = np.max([np.linalg.norm(slopes[list({*p})].sum(0), axis=-1) for p in pairs], (0, 2))
    room = np.full(mesh.p.shape[1], np.inf)
    np.minimum.at(room, mesh.t, np.broadcast_to(1 / steepest, mesh.t.shape))
    moving = movable(mesh)
    fineness = mesh.param() / np.ptp(mesh.p, axis=1).max()
    reach = room[moving] / (2 * np.sqrt(mesh.dim())) * fineness ** (noise.exponent - 1)
    moves = as_tensor(noise.scale, "scale") * reach * pt.erf(normals / np.sqrt(2))
    return mesh.p + ops.product(moves, sparse.eye_array(mesh.p.shape[1], format="csr")[moving])


class MovedSpace:
    """Stands in for a `Space` whose interior vertices have moved. Values per element move too."""

    def __init__(self, space: Space, vertices: TensorVariable) -> None:
        self.space, self.vertices = space, vertices
        basis, mesh = space.basis, space.basis.mesh
        self.linear = LINEAR_ELEMENTS[mesh.refdom]
        self.values, self.gradients = shape_functions(basis.elem, basis.X)
        weights, slopes = shape_functions(self.linear, basis.X)
        corners = [vertices[axis][mesh.t.T] for axis in range(mesh.dim())]
        self.x = pt.stack([(c @ weights).reshape((basis.dx.size,)) for c in corners])
        self.adjugate, determinant = _adjugate(
            [[c @ slopes[:, axis] for axis in range(mesh.dim())] for c in corners]
        )
        volume = determinant * np.sign(basis.mapping.detDF(basis.X))
        self.volume = pt.switch(volume > 0, volume, np.nan)

    def stiffness(self, field: Coefficient) -> TensorVariable:
        weight = self._at_quadrature(field) / self.volume
        i, j = np.tril_indices(len(self.values))
        axes = list(product(range(len(self.adjugate)), repeat=2))
        metric = [pt.add(*map(mul, self.adjugate[a], self.adjugate[b])) * weight for a, b in axes]
        pairs = np.hstack([self.gradients[i, a] * self.gradients[j, b] for a, b in axes])
        return self._matrix(pt.concatenate(metric, axis=1), pairs)

    def mass(self, field: Coefficient) -> TensorVariable:
        i, j = np.tril_indices(len(self.values))
        weights = self._at_quadrature(field) * self.volume
        return self._matrix(weights, self.values[i] * self.values[j])

    def load(self, field: Coefficient, region: Any = None, times: Any = None) -> TensorVariable:
        local = (self._at_quadrature(field) * self.volume) @ self.values.T
        return _summed(local, self.space.basis.element_dofs.T, self.space.basis.N)

    def point_load(self, points: np.ndarray, strengths: TensorVariable) -> TensorVariable:
        dofs, weights = self._probes(points)
        return pt.zeros(self.space.basis.N, "float64")[dofs].inc(weights * strengths.T)[None]

    def evaluated(self, field: TensorVariable, points: np.ndarray) -> TensorVariable:
        """A function of this space, at fixed points."""
        dofs, weights = self._probes(points)
        return (field[dofs] * weights).sum(axis=1)

    def _matrix(self, weights: TensorVariable, pairs: np.ndarray) -> TensorVariable:
        i, j = np.tril_indices(len(self.values))
        local = weights @ (pairs.T / np.where(i == j, 2, 1))
        return _summed(local, self.space.slots, len(self.space.pattern.rows))[0]

    def _at_quadrature(self, field: Coefficient) -> TensorVariable:
        """The field times the quadrature weights, broadcastable to `(element, point)`."""
        basis = self.space.basis
        try:
            values = (field.at(self.x) if field.function else field.values)[0]
        except (TypeError, ValueError, IndexError, NotImplementedError) as error:
            raise TypeError(
                f"RandomMesh moves the coordinates, so the function `{field.name}` receives a "
                "tensor, and it failed on one. Write it with pt.* operations."
            ) from error
        if values.type.shape == (1,):
            return values * basis.W
        if field.function:
            return values.reshape(basis.dx.shape) * basis.W
        return values[self.space.cells][:, None] * basis.W

    def _probes(self, points: np.ndarray) -> tuple[TensorVariable, TensorVariable]:
        """The degrees of freedom around each point, and their basis functions' values there."""
        basis, mesh = self.space.basis, self.space.basis.mesh
        near = _neighbours(mesh, locate(mesh, points)[0])
        centre = self.linear.doflocs.mean(axis=0)
        is_affine = len(mesh.t) == mesh.dim() + 1
        X = [pt.constant(np.full(near.shape, c)) for c in centre]
        fixed = disconnected_grad(self.vertices)
        for _ in range(1 if is_affine else 3):
            previous, X = X, self._newton(fixed, mesh.t.T[near], X, points[..., None])
            X = [pt.clip(x, -0.5, 1.5) for x in X]
        depth = _evaluate(self.linear, X, 1).min(axis=-1)
        if not is_affine:
            depth -= pt.add(*(abs(x - y) for x, y in zip(X, previous, strict=True)))
        best = np.arange(len(near)), depth.argmax(axis=1)
        cells = pt.constant(near)[best]
        # One more step from the answer carries the whole derivative.
        X = self._newton(self.vertices, pt.constant(mesh.t.T)[cells], [x[best] for x in X], points)
        return pt.constant(basis.element_dofs.T)[cells], _evaluate(basis.elem, X, self.space.degree)

    def _newton(self, vertices: Any, corners: Any, X: list[Any], points: np.ndarray) -> list[Any]:
        axes = range(len(X))
        nodes = [vertices[axis][corners] for axis in axes]
        slopes = [_evaluate(self.linear, X, 1, derivative=axis) for axis in axes]
        weights = _evaluate(self.linear, X, 1)
        adjugate, determinant = _adjugate([[(n * s).sum(axis=-1) for s in slopes] for n in nodes])
        residual = [x - (n * weights).sum(axis=-1) for x, n in zip(points, nodes, strict=True)]
        return [X[a] + pt.add(*map(mul, adjugate[a], residual)) / determinant for a in axes]


def _summed(local: TensorVariable, slots: np.ndarray, size: int) -> TensorVariable:
    return ops.summed(local.reshape((1, slots.size)), slots, size)


def _neighbours(mesh: skfem.Mesh, cells: np.ndarray) -> np.ndarray:
    """The elements that touch each of `cells`, repeated to make rows of one length."""
    touches = ops.spreading(np.ones(mesh.t.T.shape), mesh.t.T, mesh.p.shape[1])
    near = sparse.csr_array(touches[cells] @ touches.T)
    counts = np.diff(near.indptr)
    return near.indices[near.indptr[:-1, None] + np.arange(counts.max()) % counts[:, None]]


def _evaluate(element: Any, X: list[Any], degree: int, derivative: int | None = None) -> Any:
    """An element's shape functions, or one of their derivatives, along a new last axis."""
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
        adjugate = [
            [
                m[j - 2][i - 2] * m[j - 1][i - 1] - m[j - 2][i - 1] * m[j - 1][i - 2]
                for j in range(3)
            ]
            for i in range(3)
        ]
    return adjugate, pt.add(*(m[0][k] * adjugate[k][0] for k in range(len(m))))
