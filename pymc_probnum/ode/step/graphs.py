"""The graphs that the time loop calls: what a step does to the state, and how a row is read."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable, ancestors
from pytensor.graph.fg import FrozenFunctionGraph
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import toposort
from pytensor.tensor import TensorVariable

from pymc_probnum.compiler.functions import Function, like, placeholder, pull_back, shaped
from pymc_probnum.linalg.dense_lu import Factor, Solve
from pymc_probnum.ode.events.saltation import with_saltation
from pymc_probnum.ode.events.time_switches import next_switch
from pymc_probnum.ode.methods.base import Adaptive, FixedStep, stage_time
from pymc_probnum.ode.program import Program

from .halving import Graphs, either, split, stiffness
from .vector_field import ImplicitStage, VectorField

_TAPE_STAGES_UP_TO = 12  # states


class StepGraphs:
    """The plain or randomised solve, whose state is the ODE's.

    `advance`, `on_node` and `between` all take `t, h, cell, completes_cell, zeta`, the parts of
    the state,
    and the parameters; the two readings then take the row's inputs. `cell` is the length of the
    grid's cell, and `completes_cell` whether the step completes it. All return the new state first.
    """

    def __init__(self, program: Program, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self.program = program
        self.parameters = {name: placeholder(*shapes[name]) for name in program.parameters}
        self.t, self.h, self.cell, self.completes_cell = (placeholder() for _ in range(4))
        self.zeta = placeholder(program.noise.size if program.noise else 1)
        self.z = placeholder(program.n_states)
        self.state = [self.z, *(placeholder(*part.shape) for part in self.initial_extras)]
        self.row = [placeholder() for _ in program.row_inputs]
        self.field = VectorField(*self.user_function(program.field, "field", self.t, self.z))
        self.error: TensorVariable | None = None

    @property
    def initial_extras(self) -> list[np.ndarray]:
        """The first value of each part of the state after `z`."""
        return []

    @property
    def inputs(self) -> list[TensorVariable]:
        step = [self.t, self.h, self.cell, self.completes_cell, self.zeta]
        return [*step, *self.state, *self.parameters.values()]

    def own(self, prefix: str) -> list[TensorVariable]:
        return [var for name, var in self.parameters.items() if name.startswith(prefix)]

    def user_function(
        self, graph: FrozenFunctionGraph, prefix: str, *arguments: Variable
    ) -> tuple[Function, list[TensorVariable]]:
        """A user's graph for today's shapes, made numerically stable, and its parameters."""
        inputs = [like(var) for var in (*arguments, *self.own(prefix))]
        (output,) = graph.bind(inputs)
        stable = rewrite_graph(output, include=("canonicalize", "stabilize"))
        return Function(inputs, [shaped(stable, output.type.shape)]), self.own(prefix)

    def bounded(self, zeta: TensorVariable) -> TensorVariable:
        limit = self.program.noise and self.program.noise.limit
        return zeta / pt.sqrt(1 + (zeta / limit) ** 2) if limit else zeta

    def stepped(self, zeta: TensorVariable) -> TensorVariable:
        """`z` after a step, randomised by `zeta` if there is noise."""
        method, noise = self.program.method, self.program.noise
        if noise is None:
            return method.advance(self.field, self.t, self.h, self.z)
        assert isinstance(method, FixedStep)
        known = [self.t, self.h, self.cell, self.z]
        length = self._noise_term(0, *known, pt.zeros_like(self.z), zeta)[0]
        result = method.advance(self.field, self.t, length, self.z)
        self.error = method.local_error(self.field, self.t, length, self.z, result)
        return result + self._noise_term(1, *known, self.error, zeta)

    def _noise_term(self, position: int, *arguments: TensorVariable) -> TensorVariable:
        """Calls the noise's graph with only what it reads, so that the rest is never computed."""
        assert self.program.noise is not None
        graph, given = self.program.noise.graph, [*arguments, *self.own("noise")]
        inner = [like(var) for var in (*graph.inputs[: len(arguments)], *self.own("noise"))]
        output = shaped(graph.bind(inner)[position], graph.outputs[position].type.shape)
        read = set(ancestors([output]))
        pairs = [(var, value) for var, value in zip(inner, given, strict=True) if var in read]
        return Function([var for var, _ in pairs], [output])(*(value for _, value in pairs))

    def motion(self) -> Graphs:
        """The state after one whole step, then whatever `chained` needs."""
        return [shaped(self.stepped(self.bounded(self.zeta)), self.z.type.shape)]

    def chained(self, first: Graphs, second: Graphs) -> Graphs:
        """The motion of two steps in a row."""
        return second

    def after_step(self, finish: Callable[[Graphs], Graphs]) -> Graphs:
        """`finish` of the step's motion, with the step split if the noise asks for that."""
        whole, method, noise = self.motion(), self.program.method, self.program.noise
        if noise is None or not noise.splits or not isinstance(method, FixedStep):
            return finish(whole)
        if method.splits_from is None:
            return finish(whole)
        t, h, z = self.t, self.h, self.z
        excess = stiffness(self.field, stage_time(t, h, 0), h, z, self.error)
        excess /= method.splits_from**4
        inputs = [t, h, z, *(var for var in self.inputs if var not in (t, h, z))]
        strength = self._noise_term(2, t, h, self.cell, z, z, self.zeta)[0]
        parts = split(inputs, whole, excess, strength, self.chained)
        below = [shaped(x, x.type.shape) for x in finish(whole)]
        return either([*inputs, *self.row], excess, finish(parts), below)

    def advanced(self) -> list[TensorVariable]:
        return self.after_step(list)

    def read(self, between: bool) -> list[TensorVariable]:
        """The state after reading a row, then the row."""
        return [self.z, self.advanced()[0] if between else self.z]

    @cached_property
    def _step(self) -> tuple[list[TensorVariable], list[TensorVariable]]:
        """The new state, and its error if the method adapts."""
        if isinstance(method := self.program.method, Adaptive):
            result, error = method.attempt(self.field, self.t, self.h, self.z)
            return [result], [error]
        return self._typed(self.advanced(), self.state), []

    @cached_property
    def stages(self) -> list[Variable]:
        """What is cheaper for the gradient to read from the tape than to compute again."""
        is_small = self.program.n_states <= _TAPE_STAGES_UP_TO
        stages = []
        for node in toposort(self._step[0]):
            if isinstance(node.op, ImplicitStage) or (
                is_small and isinstance(node.op, Factor | Solve)
            ):
                stages += node.outputs
            elif is_small and node.op is self.field.function and node.inputs[1] is not self.z:
                stages.append(node.inputs[1])
        return list(dict.fromkeys(stages))

    @cached_property
    def advance(self) -> Function:
        """Returns the new state, the stages, and the error if the method adapts."""
        return Function(self.inputs, [*self._step[0], *self.stages, *self._step[1]])

    @cached_property
    def step_vjp(self) -> Function:
        """The pullback of `advance`: from its inputs, its stages and the state's cotangent."""
        cotangents = [like(part) for part in self.state]
        results = [part.copy() for part in self._step[0]]
        if isinstance(self.program.method, Adaptive):
            results = [with_saltation(self.field, self.t, self.h, self.z, *results)]
        gradients = pull_back(dict(zip(results, cotangents, strict=True)), self.inputs)
        return Function([*self.inputs, *self.stages, *cotangents], gradients)

    @cached_property
    def on_node(self) -> Function:
        return self._reading(between=False)

    @cached_property
    def between(self) -> Function:
        return self._reading(between=True)

    def _reading(self, between: bool) -> Function:
        row = self.z if self.program.observe is None else self.t
        outputs = self._typed(self.read(between), [*self.state, row])
        return Function([*self.inputs, *self.row], outputs)

    @staticmethod
    def _typed(values: Sequence[Any], models: Sequence[Variable]) -> list[TensorVariable]:
        return [shaped(value, var.type.shape) for value, var in zip(values, models, strict=True)]

    @cached_property
    def locate(self) -> Function | None:
        """From a cell's index, its midpoint's time since t0 and the parameters, to its knots."""
        if self.program.noise is None or self.program.noise.process is None:
            return None
        cell, elapsed = placeholder(), placeholder()
        found = self.program.noise.process.locate(cell, elapsed / self.parameters["span"])
        return Function([cell, elapsed, *self.parameters.values()], [shaped(x, ()) for x in found])

    @cached_property
    def next_switch(self) -> Function | None:
        """From `t` and the parameters, to the next time at which the right-hand side switches."""
        (output,) = self.program.field.bind([self.t, self.z, *self.own("field")])
        switch = next_switch(self.t, self.z, output, isinstance(self.program.method, Adaptive))
        if switch is None:
            return None
        return Function([self.t, *self.parameters.values()], [shaped(switch, ())])
