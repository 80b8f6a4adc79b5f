"""The right-hand side as a formula sees it: its values, derivatives and implicit equation."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pymc_probnum.compiler.functions import Function

from .newton import ImplicitStage
from .pushforward import pushforward
from .resolvent import Resolvent


@dataclass(frozen=True)
class VectorField:
    """`function(t, z, *parameters)`, for a flat state `z`. The first parameter is the modes.

    If there is a `mass`, that takes the same arguments and gives `M z`, and `M z'` is the function.
    """

    function: Function
    parameters: Sequence[TensorVariable]
    mass: Function | None = None

    def __call__(self, t: Any, z: TensorVariable) -> TensorVariable:
        return self.function(t, z, *self.parameters)

    def times_mass(self, z: TensorVariable) -> TensorVariable:
        return z if self.mass is None else self.mass(0.0, z, *self.parameters)

    @cached_property
    def _in_time(self) -> Function:
        return pushforward(self.function, [0])

    def time_derivative(self, t: Any, z: TensorVariable) -> TensorVariable:
        if not self.function.reads(0):
            return pt.zeros(z.type.shape)
        return self._in_time(t, z, *self.parameters, 1.0)[1]

    def resolvent(self, t: Any, z: TensorVariable, weight: TensorVariable) -> Resolvent:
        return Resolvent(self.function, (t, z, *self.parameters), weight, self.mass)

    def implicit(self, t: Any, base: TensorVariable, weight: Any) -> TensorVariable:
        """The solution of `M (z - base) = weight * f(t, z)`."""
        return ImplicitStage(self.function, self.mass)(t, base, weight, *self.parameters)
