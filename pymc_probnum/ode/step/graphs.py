"""The graphs that the time loop calls, whatever its step control."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cache, cached_property

import numpy as np
from pytensor.graph import Variable
from pytensor.tensor import TensorVariable

from pymc_probnum.compiler.functions import Function, like, placeholder
from pymc_probnum.compiler.ir import Module
from pymc_probnum.ode.methods.controls import ErrorControl
from pymc_probnum.ode.program import EquationGraph, Program

from .equation import HybridEquation
from .vector_field import VectorField

type Shapes = list[tuple[int, ...]]


@cache
def _equation(graph: EquationGraph, shapes: tuple, excuses_stages: bool) -> HybridEquation:
    """An equation's kernels share the work of reading and differentiating it."""
    return HybridEquation(graph, [placeholder(*shape) for shape in shapes], excuses_stages)


class StepGraphs(ABC):
    """The *state* is `z`, the ODE's own, and then any further parts that a subclass carries."""

    def __init__(self, program: Program, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self.program = program
        self.parameters = {x.name: placeholder(*shapes[x.name]) for x in program.parameters}
        self.t, self.h, self.z = placeholder(), placeholder(), placeholder(program.n_states)
        point = tuple(var.type.shape for var in (self.t, self.z, *self.own("equation")))
        # Under error control a stage may leave a power's domain, because the result is checked.
        excuses_stages = isinstance(program.control, ErrorControl)
        self.equation = _equation(program.equation, point, excuses_stages)
        self.modes = like(self.equation.modes)
        parameters = [self.modes, *self.own("equation")]
        self.field = VectorField(self.equation.field, parameters, self.equation.mass)
        self.state = [self.z, *(placeholder(*part.shape) for part in self.initial_extras)]

    def own(self, kind: str) -> list[TensorVariable]:
        """The parameters of one of the program's graphs."""
        return [self.parameters[x.name] for x in self.program.parameters if x.kind == kind]

    @property
    def longest_small(self) -> int:
        """That of the module in which they are written."""
        return Module.longest_small

    @property
    def initial_extras(self) -> list[np.ndarray]:
        """The first value of each part of the state after `z`."""
        return []

    @property
    def state_shapes(self) -> Shapes:
        return [part.type.shape for part in self.state]

    @property
    def restart_masks(self) -> list[np.ndarray]:
        """What each part of the state is multiplied by when the accumulators restart."""
        return [1.0 - np.isin(np.arange(self.program.n_states), self.program.accumulators)]

    @property
    @abstractmethod
    def stages(self) -> list[Variable]:
        """What is cheaper for the gradient to read from the tape than to compute again."""

    @property
    def reading_stages(self) -> Shapes:
        """The shapes of the same, for an output."""
        return []

    @cached_property
    def cross(self) -> Function | None:
        """What a crossing does to the state, if anything.

        It takes a point, the new modes, a flag for each gap that marks the one that closed, and
        the parts of the state after `z`.
        """
        after, closed = like(self.modes), placeholder(2 * self.equation.n_modes)
        point = [self.t, self.z, *self.field.parameters]
        state = self.crossed(point, after, closed)
        return None if state is None else Function([*point, after, closed, *self.state[1:]], state)

    def crossed(
        self, point: list[TensorVariable], after: TensorVariable, closed: TensorVariable
    ) -> list[TensorVariable] | None:
        return [self.equation.reset(*point, after)] if self.equation.has_resets else None
