"""One subject's inputs and grid, as both directions of the time loop see them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pymc_probnum.compiler import arrays, ir
from pymc_probnum.compiler.arrays import Array
from pymc_probnum.compiler.memory import Block
from pymc_probnum.compiler.scalars import absolute
from pymc_probnum.ode.methods.controls import MAX_STEPS, TIME_RESOLUTION, FixedGrid
from pymc_probnum.ode.program import Input
from pymc_probnum.ode.step.fixed import FixedStepGraphs
from pymc_probnum.ode.step.graphs import StepGraphs

from .settings import Nodes, setting

POSITION, SUBJECT, TIME = range(3)  # a queue's columns


def flat(block: Block) -> Block:
    """A contiguous block as a vector."""
    return Block(block.pointer, (math.prod(block.shape),), (1,), block.lanes)


class SubjectView:
    """The inputs without their axis of subjects, and the arguments that they make."""

    def __init__(self, graphs: StepGraphs, inputs: Mapping[str, Block], subject: Any) -> None:
        self.program, self.subject = graphs.program, subject
        self.inputs = self.share(inputs)
        self.t0 = self.inputs["t0"].at()
        self.parameters: dict[Input, Any] = {
            x: Block.new(block.shape[1:]) if x.per_jump else arrays.snapshot(block)
            for x in self.program.parameters
            for block in [self.inputs[x.name]]
        }
        self.equation_parameters = [self.parameters[x] for x in self.program.equation_inputs]

    def share(self, blocks: Mapping[str, Block]) -> dict[str, Block]:
        """This subject's part of the inputs, or of their gradients."""
        return {
            name: block[self.subject] if self.program.by_name[name].per_subject else block
            for name, block in blocks.items()
        }

    def hold_until(self, jump: Any) -> None:
        """Give the parameters the values that they have until this place in the jumps' queue."""
        for x in self.program.held:
            arrays.assign(self.parameters[x], self.inputs[x.name][self.position("jump", jump)])

    def point(self, t: Any, z: Array, modes: Array) -> list[Array]:
        """What the equation's functions take."""
        return [arrays.settled(t), z, modes, *self.equation_parameters]

    def position(self, queue: str, place: Any) -> Any:
        """Where the entry at this place in a queue stands in the user's order."""
        return ir.index(self.inputs[f"{queue}_queue"].at(place, POSITION))

    def slack(self, time: Any) -> Any:
        """How far from `time` another may lie and still be the same time."""
        return TIME_RESOLUTION * (absolute(time) + absolute(self.t0))

    @property
    def last_time(self) -> Any:
        """The latest time that can be reached."""
        return np.finfo(float).max


class GridView(SubjectView):
    """A subject on a fixed grid."""

    def __init__(self, graphs: FixedStepGraphs, inputs: Mapping[str, Block], subject: Any) -> None:
        super().__init__(graphs, inputs, subject)
        self.graphs = graphs
        self.step, self.grid = self._step_or_nodes()

    def _step_or_nodes(self) -> tuple[Any, Nodes | None]:
        assert isinstance(self.program.control, FixedGrid)
        if self.program.control.step is None:
            return None, Nodes()
        return setting(lambda control: control.step).at(), None

    @property
    def has_stops(self) -> bool:
        """Whether a step can end inside a cell."""
        has_queue = "jump_queue" in self.inputs or "restart_queue" in self.inputs
        return has_queue or self.graphs.equation.n_modes > 0

    def slack(self, time: Any) -> Any:
        return super().slack(time) + TIME_RESOLUTION * (0.0 if self.step is None else self.step)

    @property
    def last_time(self) -> Any:
        if self.grid is not None:
            return self.grid.last + self.slack(self.grid.last)
        assert self.step is not None
        return self.t0 + MAX_STEPS * self.step

    def node(self, cell: Any) -> Any:
        return self.t0 + cell * self.step if self.grid is None else self.grid.at(cell)

    def width(self, cell: Any) -> Any:
        return self.step if self.grid is None else self.node(cell + 1) - self.node(cell)

    def knots(self, cell: Any) -> list[tuple[Any, Any]]:
        """The index and weight of each knot that makes up a cell's noise."""
        if self.graphs.locate is None:
            return []
        if self.grid is None:
            elapsed = (cell + 0.5) * self.step
        else:
            elapsed = self.node(cell) + self.width(cell) / 2 - self.t0
        arguments = [*map(arrays.settled, (ir.real(cell), elapsed)), *self.parameters.values()]
        knot, *weights = map(arrays.scalar, self.graphs.locate.inline(arguments))
        knot = ir.index(ir.select(knot > 0, knot, 0.0))
        return [(knot + i, arrays.settled(weight)) for i, weight in enumerate(weights)]

    def arguments(
        self, t: Any, h: Any, cell: Any, completes_cell: Any, modes: Array, state: Sequence[Array]
    ) -> list[Array]:
        """What the step's functions take: `FixedStepGraphs.inputs`."""
        zeta: Array = np.zeros(self.graphs.zeta.type.shape)
        for knot, weight in self.knots(cell):
            values = self.inputs["knots"][knot]
            zeta = arrays.elementwise(lambda sum_, w, x: sum_ + w * x, zeta, weight, values)
        scalars = map(arrays.settled, (t, h, self.width(cell), completes_cell))
        return [*scalars, zeta, modes, *state, *self.parameters.values()]

    def row_inputs(self, position: Any) -> list[Array]:
        return [self.inputs[entry.name][position] for entry in self.program.row_inputs]


class PacedView(GridView):
    """A subject whose cells hold only the noise. The error control cuts them into steps."""

    has_stops = True

    def _step_or_nodes(self) -> tuple[Any, None]:
        return self.inputs["cell"].at(), None

    def slack(self, time: Any) -> Any:
        return SubjectView.slack(self, time)  # steps may be any number of times shorter than a cell
