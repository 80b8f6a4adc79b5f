"""Where points lie in a mesh, as tensors: either the points or the mesh depend on parameters."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from itertools import product
from operator import mul
from typing import Any

import numpy as np
import pytensor.tensor as pt
import skfem
from pytensor.gradient import disconnected_grad
from pytensor.tensor import TensorVariable
from scipy import sparse

from .geometry import LINEAR_ELEMENTS, incidence, nodes, shape_functions, side_weights
from .space import Space

NEWTON_STEPS = 4  # in an element that is not affine
OUTSIDE = 1e-6  # as a share of an element

type Matrix = list[list[TensorVariable]]  # small, with an array in each entry


@dataclass(frozen=True, eq=False)
class Interpolation:
    """The degrees of freedom around some points, and their basis functions' values there.

    Both are `(point, function)`. The values are NaN at a point outside the mesh.
    """

    dofs: TensorVariable
    weights: TensorVariable

    @classmethod
    def of(
        cls, space: Space, points: Any, vertices: TensorVariable | None = None
    ) -> "Interpolation":
        """At `points`, `(dim, n)`. If `vertices` are given, the mesh's own have moved there."""
        basis, mesh = space.basis, space.basis.mesh
        is_affine, points = len(mesh.elem.doflocs) == mesh.dim() + 1, pt.as_tensor(points)
        fixed_points, n = disconnected_grad(points), points.type.shape[1]
        near = _likely_cells(mesh, fixed_points)[:, None]
        if vertices is not None or not is_affine:
            near = pt.constant(neighbours(mesh, np.arange(mesh.nelements)))[near[:, 0]]
        coordinates = pt.constant(mesh.doflocs) if vertices is None else vertices
        linear = LINEAR_ELEMENTS[mesh.refdom]

        X = [pt.constant(np.full((1, 1), c)) for c in linear.doflocs.mean(axis=0)]
        for _ in range(1 if is_affine else NEWTON_STEPS):
            previous = X
            X = _newton(mesh, disconnected_grad(coordinates), near, X, fixed_points[..., None])
            X = [pt.clip(x, -0.5, 1.5) for x in X]
        depth = _evaluate(linear, X, 1).min(axis=-1)
        if not is_affine:
            depth -= pt.add(*((x - y) ** 2 for x, y in zip(X, previous, strict=True)))
        best = np.arange(n), depth.argmax(axis=1)
        # One more step from the answer carries the whole derivative.
        X = _newton(mesh, coordinates, near[best], [x[best] for x in X], points)
        is_inside = (_evaluate(linear, X, 1).min(axis=-1) > -OUTSIDE) & (depth[best] > -0.1)
        weights = pt.switch(is_inside[:, None], _evaluate(basis.elem, X, space.degree), np.nan)
        dofs = pt.constant(basis.element_dofs.T)[near[best]]
        return cls(*(pt.specify_shape(x, (n, basis.Nbfun)) for x in (dofs, weights)))

    def evaluated(self, fields: TensorVariable) -> TensorVariable:
        """Each row of `fields` at the points."""
        return (fields[:, self.dofs] * self.weights).sum(axis=-1)

    def load(self, strengths: TensorVariable, size: int) -> TensorVariable:
        """The load of sources at the points, for each row of `strengths`."""
        rows, count = strengths.type.shape[0], int(np.prod(self.dofs.type.shape))
        values = (strengths[:, :, None] * self.weights).reshape((rows, count))
        load = pt.zeros((size, rows), "float64")[self.dofs.reshape((count,))].inc(values.T)
        return pt.specify_shape(load.T, (rows, size))


def _likely_cells(mesh: skfem.Mesh, points: TensorVariable) -> TensorVariable:
    """The element in which each point lies deepest, if each were affine about its centre."""
    dim, origin = mesh.dim(), mesh.doflocs.mean(axis=1, keepdims=True)
    centre, shapes = mesh.refdom.p.mean(axis=1, keepdims=True), nodes(mesh) - origin[..., None]
    values, gradients = (x[..., 0] for x in shape_functions(mesh.elem(), centre))
    inverses = np.linalg.inv(np.einsum("ake,kb->eab", shapes, gradients))
    # A side's weight is affine in the reference coordinates, and passes 1 on that side.
    weights = side_weights(mesh.refdom, np.c_[centre, centre + np.eye(dim)])
    slopes = np.einsum("sb,eba->sae", weights[:, 1:] - weights[:, :1], inverses)
    offsets = weights[:, :1] - np.einsum("sae,ake,k->se", slopes, shapes, values)
    x = [points[axis, :, None] - origin[axis] for axis in range(dim)]
    heights = [offset + combine(x, slope) for offset, slope in zip(offsets, slopes, strict=True)]
    return reduce(pt.maximum, heights).argmin(axis=1)


def _newton(mesh: skfem.Mesh, coordinates: Any, cells: Any, X: list[Any], points: Any) -> list[Any]:
    """One step towards the reference coordinates of `points` in `cells`."""
    element, axes = mesh.elem(), range(len(X))
    degree = 1 if len(element.doflocs) == len(mesh.t) else 2
    numbers = pt.constant(mesh.dofs.element_dofs.T)[cells]
    offsets = [coordinates[axis][numbers] - points[axis][..., None] for axis in axes]
    slopes = [_evaluate(element, X, degree, derivative=axis) for axis in axes]
    weights = _evaluate(element, X, degree)
    adjugate, determinant = adjugate_of([[(x * s).sum(axis=-1) for s in slopes] for x in offsets])
    excess = [(x * weights).sum(axis=-1) for x in offsets]
    return [X[a] - combine(adjugate[a], excess) / determinant for a in axes]


def combine(left: Iterable[Any], right: Iterable[Any]) -> TensorVariable:
    """The sum of products, written out so that PyTensor fuses it into one loop."""
    return pt.add(*map(mul, left, right))


def neighbours(mesh: skfem.Mesh, cells: np.ndarray) -> np.ndarray:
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
    return reduce(pt.add, terms)  # uncompiled, one sum takes at most 32 terms


def adjugate_of(m: Matrix) -> tuple[Matrix, TensorVariable]:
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
