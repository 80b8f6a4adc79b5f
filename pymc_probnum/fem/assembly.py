"""Integrals of weak forms, as fixed linear maps of their coefficients' values."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pytensor.tensor as pt
import skfem
from pytensor.graph import Constant
from pytensor.tensor import TensorVariable
from skfem.element import DiscreteField
from skfem.helpers import dot, grad

from pymc_probnum.linalg.sparse_ops import by_element, product, spreading, summed

from .coefficient import Coefficient
from .domain_terms import NodalTerm, RegionalTerm
from .probes import Interpolation
from .space import Space, quadrature_points

MAX_WEIGHTS = 500_000_000  # of one linear map, at 8 bytes each

# An integrand as scikit-fem writes it: from basis functions, to an array `(element, point)`.
type Form = Callable[..., np.ndarray]


class Assembler:
    """Integrates over a space's elements, or over the `region` of another quadrature rule.

    Every term is the integral of `values * form(u, v)` or of `values * form(v)`, where the form is
    fixed and only the values are tensors. They have a row for each time, or just one. A row has
    one entry, one for each element, or one for each quadrature point with elements running fastest.
    """

    def __init__(self, space: Space, region: skfem.CellBasis | None = None) -> None:
        self.space, self.region = space, region or space.basis

    def stiffness(self, coefficient: Coefficient, times: Any = None) -> TensorVariable:
        return self.matrix(self.values(coefficient, times), lambda u, v: dot(grad(u), grad(v)))

    def mass(self, coefficient: Coefficient, times: Any = None) -> TensorVariable:
        return self.matrix(self.values(coefficient, times), lambda u, v: u * v)

    def load(self, source: Coefficient, times: np.ndarray | None = None) -> TensorVariable:
        return self.vector(self.values(source, times), lambda v: v)

    def point_load(self, points: Any, strengths: TensorVariable) -> TensorVariable:
        if isinstance(points, np.ndarray):
            return product(strengths, self.space.probes(points))
        return Interpolation.of(self.space, points).load(strengths, int(self.space.basis.N))

    def values(self, coefficient: Coefficient, times: np.ndarray | None = None) -> TensorVariable:
        return self._values_at(coefficient, lambda: quadrature_points(self.region), times)

    def _values_at(self, term: Coefficient, x: Callable, times: Any = None) -> TensorVariable:
        """`x()` gives the coordinates that a function receives."""
        if isinstance(term, NodalTerm):
            return term.interpolated(self.space, self.region)
        if isinstance(term, RegionalTerm):
            return term.at(x(), times, np.tile(self.space.cells, self.region.dx.shape[1]))
        return term.at(x(), times) if term.function else self.space.by_element(term.values)

    def matrix(self, values: TensorVariable, form: Form) -> TensorVariable:
        """The entries, in the space's pattern, of a symmetric bilinear form.

        They are a vector, unless `values` has a row for each of several times.
        """
        functions = [function for (function,) in self.region.basis]
        pairs = np.transpose(np.tril_indices(len(functions)))
        one = DiscreteField(np.ones(self.region.dx.shape), np.zeros(functions[0].grad.shape))

        def integrand(k: int) -> np.ndarray:
            i, j = pairs[k]  # the basis functions sum to one, so `one` gives a row's sum
            return form(one if i == j else functions[j], functions[i])

        slots = self.space.slots if self.region.tind is None else self.space.slots[self.region.tind]
        entries = self._integrate(values, integrand, slots, self.space.pattern.n_entries)
        return entries[0] if values.type.shape[0] == 1 else entries

    def vector(self, values: TensorVariable, form: Form) -> TensorVariable:
        """A linear form, with a row for each row of `values`."""
        functions, dofs = self.region.basis, self.region.element_dofs.T
        return self._integrate(values, lambda k: form(*functions[k]), dofs, int(self.region.N))

    def _integrate(
        self, values: TensorVariable, integrand: Callable, slots: np.ndarray, size: int
    ) -> TensorVariable:
        """Adds each element's integral of `values * integrand(k)` into `slots[element, k]`."""
        (n_elements, n_slots), dx = slots.shape, self.space.measure(self.region)
        is_pointwise = values.type.shape[1] not in (1, n_elements)
        if is_pointwise and dx.size * n_slots > MAX_WEIGHTS:
            raise ValueError(
                f"Assembling a function of `x` needs {dx.size * n_slots:,} weights, but the limit "
                f"is {MAX_WEIGHTS:,}. Give one value for each element."
            )
        weights = np.empty((dx.shape[1] if is_pointwise else 1, n_slots, n_elements))
        for k in range(n_slots):
            weights[:, k] = np.einsum("eq,eq->qe" if is_pointwise else "eq,eq->e", integrand(k), dx)
        if (matters := weights.any(axis=(0, 2))).any():  # diffusion's row sums do not
            weights, slots = weights.compress(matters, axis=1), slots[:, matters]

        if is_pointwise:
            return summed(by_element(values, weights), slots.T, size)
        if values.type.shape[1] > 1:
            return product(values, spreading(weights[0].T, slots, size))
        total = np.bincount(slots.T.ravel(), weights.ravel(), size)
        return pt.constant(values.data * total) if isinstance(values, Constant) else values * total
