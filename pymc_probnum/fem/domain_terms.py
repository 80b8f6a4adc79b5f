"""Terms over the domain, which may also be given node by node or region by region."""

from collections.abc import Mapping
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt
import skfem
from pytensor.graph import Constant
from pytensor.tensor import TensorVariable

from pymc_probnum.inputs import as_tensor, current_shape
from pymc_probnum.linalg.sparse_ops import product, spreading

from .coefficient import Coefficient
from .geometry import LINEAR_ELEMENTS, invert, locate, nodes, shape_functions
from .placement import ByElement, ByNode, is_by_element, unwrapped
from .space import Space, quadrature_points


def over_domain(
    name: str, value: Any, basis: skfem.CellBasis, positive: bool = False
) -> Coefficient:
    """The term that `value` stands for."""
    if isinstance(value, pd.Series) and value.index.inferred_type == "string":
        value = value.to_dict()
    if isinstance(value, Mapping):
        return _by_region(name, value, basis.mesh, positive)
    if callable(value):
        return Coefficient(name, value, positive=positive)
    values = as_tensor(unwrapped(value), name)
    shape, mesh = current_shape(values), basis.mesh
    if shape is None and isinstance(value, ByElement | ByNode) and values.ndim:
        shape = (basis.nelems if isinstance(value, ByElement) else basis.N,)
    if shape in (None, (), (1,)) or (
        len(shape) == 1
        and is_by_element(name, value, *shape, basis.nelems, {basis.N, mesh.nvertices})
    ):
        return Coefficient(name, values, basis.nelems, positive=positive)
    if shape == (basis.N,):
        return NodalTerm(name, values, basis.elem, basis.element_dofs, basis.N, positive)
    if shape == (mesh.nvertices,):
        linear = LINEAR_ELEMENTS[mesh.refdom]
        return NodalTerm(name, values, linear, mesh.t, mesh.nvertices, positive)
    raise ValueError(
        f"`{name}` has shape {shape}, but must be a scalar, one value for each of the "
        f"{basis.nelems} elements or for each of the {basis.N} nodes, a dict from the names of "
        "regions to values, or a function of the coordinates."
    )


def at_points(term: Coefficient, x: np.ndarray, mesh: skfem.Mesh) -> TensorVariable:
    """A row of its values at any points of the user's mesh, or of one value for all."""
    if term.function:
        return term.at(x)
    if term.values.type.shape[1] == 1:
        return term.values
    cells, X = locate(mesh, x)
    return term.within(cells, X) if isinstance(term, NodalTerm) else term.values[:, cells]


class NodalTerm(Coefficient):
    """The function of `element` that has these values; `numbers` are each element's nodes."""

    def __init__(
        self,
        name: str,
        values: TensorVariable,
        element: skfem.Element,
        numbers: np.ndarray,
        length: int,
        positive: bool,
    ) -> None:
        super().__init__(name, values, length, "node", positive)
        self.element, self.numbers = element, numbers

    @property
    def zeros(self) -> np.ndarray:
        return np.broadcast_to(super().zeros, self.values.type.shape[1])[self.numbers].all(axis=0)

    def interpolated(self, space: Space, region: skfem.CellBasis) -> TensorVariable:
        """At the quadrature points of `region`, with its elements running fastest."""
        (n_elements, n_points), mesh = region.dx.shape, space.root.mesh
        cells = np.tile(space.cells, n_points)
        if region.mesh is mesh:
            X = np.repeat(region.X, n_elements, axis=1)
        else:
            X, _ = invert(mesh.elem(), nodes(mesh)[:, :, cells], quadrature_points(region))
        return self.within(cells, X)

    def within(self, cells: np.ndarray, X: np.ndarray) -> TensorVariable:
        """At a reference point of each of those elements."""
        weights, size = shape_functions(self.element, X)[0], self.values.type.shape[1]
        values = product(self.values, spreading(weights.T, self.numbers[:, cells].T, size).T)
        # Between positive values, a polynomial of higher degree may not be positive.
        return self._checked(values, (1, len(cells))) if weights.min() < 0 else values


class RegionalTerm(Coefficient):
    """Values for regions, some of which are functions. `labels` numbers each element's region."""

    def __init__(self, parts: list[Coefficient], labels: np.ndarray, mesh: skfem.Mesh) -> None:
        super().__init__(parts[0].name, self.at, positive=parts[0].positive)
        self.parts, self.labels, self.mesh = parts, labels, mesh
        self.takes_time = any(part.takes_time for part in parts)

    def at(self, x: Any, times: np.ndarray | None = None, cells: Any = None) -> TensorVariable:
        """`cells` are the elements of the user's mesh that hold the points, if they are known."""
        labels = self.labels[locate(self.mesh, x)[0] if cells is None else cells]
        terms = []
        for label in np.unique(labels):
            part, inside = self.parts[label], np.flatnonzero(labels == label)
            there = x[:, inside]
            if isinstance(there, TensorVariable):
                there = pt.specify_shape(there, (self.mesh.dim(), len(inside)))
            values = part.at(there, times) if part.function else part.values
            columns = inside[None] if values.type.shape[1] == 1 else inside[:, None]
            terms.append(product(values, spreading(np.ones(len(inside)), columns, len(labels))))
        return reduce(pt.add, terms)


def _by_region(name: str, given: Mapping, mesh: skfem.Mesh, positive: bool) -> Coefficient:
    """The key `...` stands for the elements that no other names. By default a source is 0 there."""
    named = {key: value for key, value in given.items() if key is not ...}
    values, labels = list(named.values()), np.full(mesh.nelements, len(named))
    for label, key in enumerate(named):
        cells = _elements(name, key, mesh)
        if (taken := labels[cells].min()) < label:
            raise ValueError(
                f"The regions {list(named)[taken]!r} and {key!r} in `{name}` overlap. Give each "
                "element one value; the key `...` stands for all that no other key names."
            )
        labels[cells] = label
    if (is_left := labels == len(named)).any():
        if positive and ... not in given:
            others = [key for key, cells in _regions(mesh).items() if is_left[cells].any()]
            raise ValueError(
                f"`{name}` has no value for {is_left.sum()} elements, which lie in the regions "
                f"{others}. Name those too, or give the rest a value under the key `...`."
            )
        values.append(given.get(..., 0.0))
    parts = [Coefficient(name, value, positive=positive) for value in values]
    if any(part.function for part in parts):
        return RegionalTerm(parts, labels, mesh)
    if all(isinstance(part.values, Constant) for part in parts):
        table = np.array([part.values.data.item() for part in parts])
    else:
        table = pt.concatenate([part.values[0] for part in parts])
    return Coefficient(name, table[labels], mesh.nelements, positive=positive)


def _regions(mesh: skfem.Mesh) -> dict[str, np.ndarray]:
    """scikit-fem lists some of Gmsh's own records among the subdomains."""
    listed = (mesh.subdomains or {}).items()
    return {key: np.asarray(cells) for key, cells in listed if not key.startswith("gmsh:")}


def _elements(name: str, key: Any, mesh: skfem.Mesh) -> np.ndarray:
    if isinstance(key, tuple):
        return np.concatenate([_elements(name, part, mesh) for part in key])
    regions = _regions(mesh)
    if not len(regions.get(key, ())):
        raise ValueError(
            f"`{name}` names the region {key!r}, but the mesh has no elements by that name. Its "
            f"regions are {list(regions)}: Gmsh's physical groups, or from mesh.with_subdomains."
        )
    return regions[key]
