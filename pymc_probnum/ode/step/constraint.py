"""The algebraic part of `M z' = f`: the rows where `M` is zero, in which `f` must be zero too.

With `g` for those rows of `f`, all that follows solves with `M - dg/dz`. That this matrix can be
inverted is what index 1 means.
"""

from functools import cached_property

import numpy as np
import pytensor.tensor as pt

from pymc_probnum.compiler.functions import Function, like, shaped

from .vector_field import VectorField


class Constraint:
    """Its functions take a point, as `field` does."""

    def __init__(self, field: Function, mass: Function, rows: tuple[int, ...]) -> None:
        self._point = self._t, self._z, *parameters = field.inputs
        self._is_constraint = np.isin(np.arange(self._z.type.shape[0]), rows)
        (self._slope,) = field.outputs
        residual = shaped(pt.switch(self._is_constraint, self._slope, 0.0), self._z.type.shape)
        self._residual = VectorField(Function(field.inputs, [residual]), parameters, mass)
        self._solve = self._residual.resolvent(self._t, self._z, pt.constant(1.0, dtype="float64"))

    @cached_property
    def consistent(self) -> Function:
        """The state that meets the constraints and has the same `M z`."""
        return Function(self._point, [self._residual.implicit(self._t, self._z, 1.0)])

    @cached_property
    def velocity(self) -> Function:
        """`z'`, at a consistent state."""
        drift = self._residual.time_derivative(self._t, self._z)
        rates = shaped(pt.switch(self._is_constraint, drift, self._slope), self._z.type.shape)
        return Function(self._point, [self._solve(rates)])

    @cached_property
    def correction(self) -> Function:
        """From a point and a tangent's slope, to what makes that tangent consistent."""
        slope = like(self._z)
        residual = shaped(pt.switch(self._is_constraint, slope, 0.0), self._z.type.shape)
        return Function([*self._point, slope], [self._solve(residual)])
