"""The ODE together with its sensitivity equation, `v' = J v + (df/dp) dp`, as one system."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pymc_probnum.compiler.functions import Function

from .pushforward import pushforward
from .resolvent import Resolvent
from .vector_field import VectorField


@dataclass(frozen=True)
class Dual:
    """A state and its tangent, which a formula adds and scales as it would a state."""

    value: TensorVariable
    tangent: TensorVariable

    def __add__(self, other: "Dual") -> "Dual":
        return Dual(self.value + other.value, self.tangent + other.tangent)

    def __sub__(self, other: "Dual") -> "Dual":
        return Dual(self.value - other.value, self.tangent - other.tangent)

    def __mul__(self, factor: Any) -> "Dual":
        return Dual(self.value * factor, self.tangent * factor)


class TangentField:
    """A `VectorField` on duals. `directions` are the `dp`: one for each parameter but the modes."""

    def __init__(self, field: VectorField, directions: Sequence[TensorVariable]) -> None:
        self.field, self.directions = field, directions
        self.function = pushforward(field.function, [1, *range(3, 3 + len(directions))])

    def _arguments(self, t: Any, z: Dual) -> list[Any]:
        return [t, z.value, *self.field.parameters, z.tangent, *self.directions]

    def __call__(self, t: Any, z: Dual) -> Dual:
        return Dual(*self.function(*self._arguments(t, z)))

    def times_mass(self, z: Dual) -> Dual:
        return Dual(*map(self.field.times_mass, (z.value, z.tangent)))

    @cached_property
    def _second_derivative(self) -> Function:
        """The tangent's slope, and its change with `t` and the state."""
        return pushforward(self.function.only(1), [0, 1])

    def change(self, t: Any, z: Dual, in_time: Any, in_state: TensorVariable) -> TensorVariable:
        """How the tangent's slope changes as `t` and the state move."""
        return self._second_derivative(*self._arguments(t, z), in_time, in_state)[1]

    def time_derivative(self, t: Any, z: Dual) -> Dual:
        drift = self.field.time_derivative(t, z.value)
        if not self.field.function.reads(0):
            return Dual(drift, drift)
        return Dual(drift, self.change(t, z, 1.0, pt.zeros(drift.type.shape)))

    def resolvent(self, t: Any, z: Dual, weight: TensorVariable) -> "TangentResolvent":
        return TangentResolvent(self, t, z, weight, self.field.resolvent(t, z.value, weight))


@dataclass(frozen=True)
class TangentResolvent:
    """The joint Jacobian is `[[J, 0], [H, J]]`, so one factorisation serves both halves."""

    field: TangentField
    t: Any
    z: Dual
    weight: TensorVariable
    of_state: Resolvent

    @property
    def factors(self) -> list[TensorVariable]:
        return self.of_state.factors

    def __call__(self, b: Dual) -> Dual:
        value = self.of_state(b.value)
        coupling = self.weight * self.field.change(self.t, self.z, 0.0, value)
        return Dual(value, self.of_state(b.tangent + coupling))
