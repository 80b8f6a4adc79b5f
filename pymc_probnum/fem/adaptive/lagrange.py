"""Lagrange elements of any degree on lines, triangles and tetrahedra, and rules for them."""

from itertools import permutations, product
from typing import Any

import numpy as np
import skfem
from scipy.special import roots_sh_jacobi
from skfem.quadrature import get_quadrature
from skfem.refdom import RefLine, RefTet, RefTri

from ..space import Rule

SIMPLICES = {1: RefLine, 2: RefTri, 3: RefTet}


def barycentric(X: np.ndarray) -> np.ndarray:
    """The weights of the reference simplex's vertices at the points `X`."""
    return np.concatenate([1 - X.sum(axis=0, keepdims=True), X])


class Lagrange(skfem.ElementH1):
    """Evenly spaced nodes on a simplex. Each element's vertices must be in ascending order.

    If it is not `shared`, each element has its own nodes, as the geometry of a periodic mesh does.
    """

    def __init__(self, dim: int, degree: int, shared: bool = True) -> None:
        self.refdom, self.maxdeg = SIMPLICES[dim], degree
        edges, facets = self.refdom.edges or [], self.refdom.facets * (dim > 1)
        # scikit-fem numbers the nodes inside vertices, edges, facets and the cell, in that order.
        parts = [*([v] for v in range(dim + 1)), *edges, *facets, [*range(dim + 1)]]
        indices = [i for i in product(range(degree + 1), repeat=dim + 1) if sum(i) == degree]
        inside = [[i for i in indices if [*np.flatnonzero(i)] == part] for part in parts]
        self.indices = [index for nodes in inside for index in nodes]
        self.doflocs = np.array(self.indices)[:, 1:] / degree
        self.interior_dofs = len(inside[-1] if shared else indices)
        if shared:
            self.nodal_dofs = 1
            self.edge_dofs = len(inside[dim + 1]) if edges else 0
            self.facet_dofs = len(inside[-2]) if facets else 0
        self.dofnames = ["u"] * len(indices)

    def lbasis(self, X: np.ndarray, i: int) -> tuple[np.ndarray, np.ndarray]:
        """The product over vertices `v` and `j < index[v]` of `(degree w[v] - j) / (j + 1)`."""
        weights = barycentric(X)
        value, slopes = np.ones(X.shape[1:]), np.zeros(weights.shape)
        for vertex, count in enumerate(self.indices[i]):
            for j in range(count):
                factor = (self.maxdeg * weights[vertex] - j) / (j + 1)
                slopes *= factor
                slopes[vertex] += value * self.maxdeg / (j + 1)
                value = value * factor
        return value, slopes[1:] - slopes[0]


def quadrature(dim: int, degree: int) -> Rule:
    """A rule for elements of this degree, with positive weights and no point on a side.

    Beside a jump, a negative weight can make the matrix indefinite, and a point on a side can read
    the neighbour's coefficient. Each degree has other points, so that two do not share an error.
    """
    if dim < 3 or degree == 1:
        return get_quadrature(SIMPLICES[dim], 2 * degree + 2 * (dim == 1))
    if degree > 3:
        return _conical_product(degree)
    return _fourteen_points() if degree == 2 else get_quadrature(RefTet, 7)


def _conical_product(n: int) -> Rule:
    """Gauss's rule with `n` points a side, on a cube that is collapsed to the tetrahedron."""
    rules = [roots_sh_jacobi(n, power + 1, 1) for power in (2, 1, 0)]  # weights (1 - x)**power
    a, b, c = (x.ravel() for x in np.meshgrid(*(rule[0] for rule in rules), indexing="ij"))
    weights = np.einsum("i,j,k->ijk", *(rule[1] for rule in rules))
    return np.array([a, (1 - a) * b, (1 - a) * (1 - b) * c]), weights.ravel()


def _fourteen_points() -> Rule:
    """The symmetric rule of degree 5 on a tetrahedron. scikit-fem's have points on its sides."""
    a, b, c = 0.3108859192633006, 0.0927352503108912, 0.0455037041256496
    orbits: dict[Any, float] = {
        (a, a, a, 1 - 3 * a): 0.1126879257180159,
        (b, b, b, 1 - 3 * b): 0.0734930431163619,
        (c, c, 0.5 - c, 0.5 - c): 0.0425460207770815,
    }
    rule = {point: weight for first, weight in orbits.items() for point in permutations(first)}
    return np.array(list(rule)).T[1:], np.array(list(rule.values())) / 6
