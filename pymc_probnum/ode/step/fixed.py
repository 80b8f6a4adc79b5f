"""A step on a fixed grid, plain or randomised, and how an output is read."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import pytensor.tensor as pt
from pytensor.graph import Variable, ancestors
from pytensor.graph.traversal import toposort
from pytensor.tensor import TensorVariable

from pymc_probnum.compiler.functions import Function, like, placeholder, pull_back, shaped
from pymc_probnum.compiler.lowering import read_by
from pymc_probnum.linalg.dense_lu import Factor, Solve
from pymc_probnum.noise.process import bounded
from pymc_probnum.ode.methods.formula import LocalError
from pymc_probnum.ode.program import Program

from .difficulty import difficulty
from .graphs import StepGraphs
from .halving import Graphs, either, split
from .newton import ImplicitStage

_TAPE_STAGES_UP_TO = 12  # states

type Finish = Callable[[Graphs], Graphs]


class Readout(NamedTuple):
    """How an output is read.

    Attributes:
        function: Returns the new state, the output, and the stages.
        vjp: Its pullback.
        taped: Whether that needs each part of the state.
    """

    function: Function
    vjp: Function
    taped: list[bool]


def _pullback(function: Function, n_results: int) -> Function:
    """From the inputs, the stages that follow the results, and the results' cotangents."""
    results, stages = function.outputs[:n_results], function.outputs[n_results:]
    cotangents = {part.copy(): like(part) for part in results}
    gradients = pull_back(dict(cotangents), function.inputs)
    return Function([*function.inputs, *stages, *cotangents.values()], gradients)


class FixedStepGraphs(StepGraphs):
    """`advance`, `on_node` and `between` all take `inputs`, and return the new state first.

    The two readings also take the output's own inputs.

    Attributes:
        cell: The length of the grid's cell. A dose or a crossing cuts a step short of it.
        completes_cell: Whether the step ends on a node.
        zeta: The noise process in this cell.
        length, result, error: Once a randomised step is written: how long it really is, where the
            method ends, and that end's estimated error.
    """

    def __init__(self, program: Program, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self.zeta = placeholder(program.noise.size if program.noise else 1)
        super().__init__(program, shapes)
        self.cell, self.completes_cell = placeholder(), placeholder()
        self.row = [placeholder() for _ in program.row_inputs]
        self.length, self.result = self.h, self.z
        self.error: LocalError | None = None
        self._judged: list[Variable] = []  # what deciding on a split has computed of the last step

    @property
    def inputs(self) -> list[TensorVariable]:
        step = [self.t, self.h, self.cell, self.completes_cell, self.zeta, self.modes]
        return [*step, *self.state, *self.parameters.values()]

    def bounded(self, zeta: TensorVariable) -> TensorVariable:
        return bounded(zeta, self.program.noise.limit if self.program.noise else None)

    def stepped(self, zeta: TensorVariable) -> TensorVariable:
        """`z` after a step, randomised by `zeta` if there is noise."""
        formula = self.program.formula
        if self.program.noise is None:
            return formula.advance(self.field, self.t, self.h, self.z)
        known, zeros = [self.t, self.h, self.cell, self.z], pt.zeros_like(self.z)
        self.length = length = self._noise_term(0, *known, zeros, zeros, zeta)[0]
        self.result = formula.advance(self.field, self.t, length, self.z)
        self.error = formula.local_error(self.field, self.t, length, self.z, self.result)
        return self.result + self._noise_term(1, *known, *self.error[:2], zeta)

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

    def after_step(self, finish: Finish, finish_whole: Finish | None = None) -> Graphs:
        """`finish` of the step's motion, with the step split if the noise asks for that.

        `finish_whole` may give the same more quickly, for a step that is not split.
        """
        whole, noise, formula = self.motion(), self.program.noise, self.program.formula
        below = [shaped(x, x.type.shape) for x in (finish_whole or finish)(whole)]
        if noise is None or not noise.splits or formula.splits_from is None:
            return below
        assert self.error is not None
        t, h, z = self.t, self.h, self.z
        judged = difficulty(formula, self.equation, self.field, t, h, z, self.result, self.error)
        inputs = [t, h, z, *(var for var in self.inputs if var not in (t, h, z))]
        strength = self._noise_term(2, t, h, self.cell, z, z, z, self.zeta)[0]
        parts = split(inputs, whole, judged, strength, self.chained)
        known = self._stages_of([self.result, *self.error[:2]], with_results=True)
        self._judged = [judged.excess, *known]
        return either([*inputs, *self.row], judged.excess, finish(parts), below, known)

    def advanced(self) -> list[TensorVariable]:
        return self.after_step(list)

    def read(self, between: bool) -> list[TensorVariable]:
        """The state after reading an output, then the output, then any `reading_stages`."""
        return [self.z, self.advanced()[0] if between else self.z]

    @cached_property
    def _advanced(self) -> tuple[list[TensorVariable], list[Variable]]:
        """The new state, and the stages."""
        state = self._typed(self.advanced(), self.state)
        return state, self._judged or self._stages_of(state)

    @property
    def _new_state(self) -> list[TensorVariable]:
        return self._advanced[0]

    @property
    def stages(self) -> list[Variable]:
        return self._advanced[1]

    def _stages_of(self, results: Graphs, with_results: bool = False) -> list[Variable]:
        is_small = self.program.n_states <= _TAPE_STAGES_UP_TO
        stages = [*results] if with_results else []
        for node in toposort(results):
            if isinstance(node.op, ImplicitStage) or (
                is_small and isinstance(node.op, Factor | Solve)
            ):
                stages += node.outputs
            elif is_small and node.op is self.field.function and node.inputs[1] is not self.z:
                stages.append(node.inputs[1])
        return list(dict.fromkeys(stages))

    @cached_property
    def advance(self) -> Function:
        """Returns the new state, then the stages."""
        return Function(self.inputs, [*self._new_state, *self.stages])

    @cached_property
    def step_vjp(self) -> Function:
        return _pullback(self.advance, len(self.state))

    @cached_property
    def on_node(self) -> Readout:
        return self._reading(between=False)

    @cached_property
    def between(self) -> Readout:
        return self._reading(between=True)

    def _reading(self, between: bool) -> Readout:
        models = [*self.state, self.z if self.program.observe is None else self.t]
        results = self.read(between)
        outputs = [*self._typed(results[: len(models)], models), *results[len(models) :]]
        function = Function([*self.inputs, *self.row], outputs)
        vjp = _pullback(function, len(models))
        read = read_by(vjp.outputs, vjp.inputs)
        return Readout(function, vjp, [part in read for part in self.state])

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
