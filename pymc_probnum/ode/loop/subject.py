"""One subject's inputs and grid, as both directions of the time loop see them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pymc_probnum.compiler import arrays, ir
from pymc_probnum.compiler.arrays import Array
from pymc_probnum.compiler.memory import Block, table
from pymc_probnum.compiler.scalars import absolute
from pymc_probnum.ode.methods.base import MAX_STEPS, TIME_RESOLUTION, FixedStep
from pymc_probnum.ode.step.graphs import StepGraphs


def flat(block: Block) -> Block:
    """A contiguous block as a vector."""
    return Block(block.pointer, (math.prod(block.shape),), (1,), block.lanes)


class SubjectView:
    def __init__(self, graphs: StepGraphs, inputs: Mapping[str, Block], subject: Any) -> None:
        self.graphs, self.program, self.subject = graphs, graphs.program, subject
        self.inputs = self.share(inputs)
        self.t0 = self.inputs["t0"].at()
        self.parameters = [arrays.snapshot(self.inputs[name]) for name in self.program.parameters]
        method = self.program.method
        self.step = method.step if isinstance(method, FixedStep) else None
        self.grid = method.grid if isinstance(method, FixedStep) else None
        if self.grid is not None:
            # One node more, so that a row on the last node still lies in a cell.
            self.nodes = table(np.array([*self.grid, 2 * self.grid[-1] - self.grid[-2]]))

    def share(self, blocks: Mapping[str, Block]) -> dict[str, Block]:
        """This subject's part of the inputs, or of their gradients."""
        per_subject = self.program.per_subject
        return {name: x[self.subject] if name in per_subject else x for name, x in blocks.items()}

    @property
    def has_stops(self) -> bool:
        """Whether a step can end inside a cell."""
        return "jumps" in self.inputs or self.graphs.next_switch is not None

    @property
    def last_time(self) -> Any:
        """The latest time that the grid reaches."""
        if self.grid is not None:
            return self.grid[-1] + TIME_RESOLUTION * (abs(self.grid[-1]) + absolute(self.t0))
        return np.finfo(float).max if self.step is None else self.t0 + MAX_STEPS * self.step

    def node(self, cell: Any) -> Any:
        return self.t0 + cell * self.step if self.grid is None else self.nodes.at(cell)

    def width(self, cell: Any) -> Any:
        return self.step or 0.0 if self.grid is None else self.node(cell + 1) - self.node(cell)

    def slack(self, time: Any) -> Any:
        """How far from `time` another may lie and still be the same time."""
        return TIME_RESOLUTION * (absolute(time) + absolute(self.t0) + (self.step or 0.0))

    def knots(self, cell: Any) -> list[tuple[Any, Any]]:
        """The index and weight of each knot that makes up a cell's noise."""
        if self.graphs.locate is None:
            return []
        if self.grid is None:
            elapsed = (cell + 0.5) * self.step
        else:
            elapsed = self.node(cell) + self.width(cell) / 2 - self.t0
        place = [arrays.settled(ir.real(cell)), arrays.settled(elapsed)]
        knot, *weights = map(arrays.scalar, self.graphs.locate.inline([*place, *self.parameters]))
        knot = ir.index(ir.select(knot > 0, knot, 0.0))
        return [(knot + i, arrays.settled(weight)) for i, weight in enumerate(weights)]

    def arguments(
        self, t: Any, h: Any, cell: Any, completes_cell: Any, state: Sequence[Array]
    ) -> list[Array]:
        """What the graphs's functions take."""
        zeta: Array = np.zeros(self.graphs.zeta.type.shape)
        for knot, weight in self.knots(cell):
            values = self.inputs["knots"][knot]
            zeta = arrays.elementwise(lambda sum_, w, x: sum_ + w * x, zeta, weight, values)
        scalars = map(arrays.settled, (t, h, self.width(cell), completes_cell))
        return [*scalars, zeta, *state, *self.parameters]

    def row_inputs(self, position: Any) -> list[Array]:
        return [self.inputs[name][position] for name in self.program.row_inputs]

    def switch_arguments(self, t: Any) -> list[Array]:
        return [arrays.settled(t + 2 * self.slack(t) + 1e-300), *self.parameters]
