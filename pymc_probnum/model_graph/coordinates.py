"""A model's free variables, laid end to end in one vector."""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.graph import Variable
from pytensor.tensor import TensorVariable

from pymc_probnum.forward import unlabelled
from pymc_probnum.inputs import current_shape

from .rewrite import substituted


def is_discrete(rv: Variable) -> bool:
    return not rv.dtype.startswith("float")


class Coordinates:
    """One float64 vector that holds `variables`, which are in the model's order.

    They are on the unconstrained scales on which NUTS moves, or with `transformed` off, their own.

    Attributes:
        vector: The vector, as an input.
        size: Its length.
        shapes: Each variable's shape on its scale here, which a transform may change.
        slices: Each variable's place in the vector.
    """

    def __init__(
        self, model: pm.Model, variables: Sequence[Variable], *, transformed: bool = True
    ) -> None:
        self.model, self.variables = model, list(variables)
        self._transforms = {
            rv: transform
            for rv in variables
            if transformed and (transform := model.rvs_to_transforms[rv]) is not None
        }
        self._forward = {rv: rv for rv in variables}
        for rv, transform in self._transforms.items():
            self._forward[rv] = transform.forward(rv, *rv.owner.inputs)
        self.shapes = {rv: current_shape(unlabelled(x)) or () for rv, x in self._forward.items()}
        self.slices: dict[Variable, slice] = {}
        self.size = 0
        for rv, shape in self.shapes.items():
            self.slices[rv] = slice(self.size, self.size + math.prod(shape))
            self.size += math.prod(shape)
        self.vector = pt.tensor("coordinates", dtype="float64", shape=(self.size,))

    def mask(self, variables: Iterable[Variable]) -> np.ndarray:
        """Which entries of the vector belong to these variables."""
        mask = np.zeros(self.size, bool)
        for rv in variables:
            mask[self.slices[rv]] = True
        return mask

    def of_variables(self) -> TensorVariable:
        """The vector, as a graph of the variables."""
        parts = [unlabelled(x).ravel().astype("float64") for x in self._forward.values()]
        return pt.concatenate(parts) if parts else pt.zeros(0, "float64")

    def of_vector(self, outputs: Iterable[Variable]) -> list[TensorVariable]:
        """Graphs of the variables, as graphs of `vector`. Observed variables become their data."""
        return substituted(outputs, self._backward)

    @property
    def log_jacobian(self) -> TensorVariable:
        """That of the map from `vector` to the variables, as a graph of `vector`."""
        terms = [
            unlabelled(transform.log_jac_det(self._piece(rv), *rv.owner.inputs)).sum()
            for rv, transform in self._transforms.items()
        ]
        return self.of_vector([pt.sum([0.0, *terms])])[0]

    def value_variables(self) -> dict[Variable, Variable]:
        """Those that PyMC's own log-density reads, each with its part of `vector`."""
        values = {self.model.rvs_to_values[rv]: self._piece(rv) for rv in self.variables}
        return {value: value.type.filter_variable(piece) for value, piece in values.items()}

    def _piece(self, rv: Variable) -> Variable:
        piece = self.vector[self.slices[rv]].reshape(self.shapes[rv])
        if is_discrete(rv):
            piece = disconnected_grad(piece)
        like = self._forward[rv]
        return like.type.filter_variable(piece.astype(like.dtype))

    @cached_property
    def _backward(self) -> dict[Variable, Variable]:
        values = {rv: self.model.rvs_to_values[rv] for rv in self.model.observed_RVs}
        values |= {x: x for x in self.model.free_RVs}
        for rv in self.variables:
            value = self._piece(rv)
            if rv in self._transforms:  # whose bounds may depend on earlier variables
                value = self._transforms[rv].backward(value, *rv.owner.inputs)
                value = substituted([value], values)[0].astype(rv.dtype)
            values[rv] = rv.type.filter_variable(value)
        return values
