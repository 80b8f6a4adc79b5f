"""A hashable description of one compiled solve. Ops hold it; kernels are built from it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any

from pytensor.graph.fg import FrozenFunctionGraph

from pymc_probnum.backends.kernel_op import Layout
from pymc_probnum.noise.process import Process
from pymc_probnum.ode.methods.controls import StepControl
from pymc_probnum.ode.methods.formula import Formula

from .status import REPORT_COLUMNS


class Use(Enum):
    """Who reads an input."""

    LOOP = auto()  # the time loop itself, by name
    STEP = auto()  # the step's graphs, whole: a parameter
    ROW = auto()  # the reading of an output, which gets its own entry


@dataclass(frozen=True)
class Input:
    """One input of the loop.

    Attributes:
        kind: Its row of the table below.
        layout: Its axes, or None for whatever shape it comes in. The kernel is specialised to
            every length that has no name. "state" stands for `y0`'s axes, "flat" for their product.
        position: Which one it is, of a kind that has several.
        per_subject: Whether an axis of subjects comes first.
        per_jump: Whether an axis of jumps does. Each entry of such a parameter holds until its
            jump, so every subject needs a last jump at infinity.
    """

    kind: str
    use: Use
    layout: Layout | None
    differentiable: bool = True
    position: int | None = None
    per_subject: bool = False
    per_jump: bool = False

    @property
    def leading_axes(self) -> list[str]:
        return ["subjects"] * self.per_subject + ["jumps"] * self.per_jump

    @property
    def name(self) -> str:
        return self.kind if self.position is None else f"{self.kind}{self.position}"


# A *queue* lists (position, subject, time) in the order in which the loop meets them.
INPUTS = {
    entry.kind: entry
    for entry in (
        Input("y0", Use.LOOP, ("state",)),
        Input("t0", Use.LOOP, ()),
        # The outputs, or rows of the solution.
        Input("row_times", Use.LOOP, ("rows",)),
        Input("row_queue", Use.LOOP, ("rows", 3), differentiable=False),
        # The doses. A breakpoint is a jump of zero.
        Input("jump_times", Use.LOOP, ("jumps",)),
        Input("jump_queue", Use.LOOP, ("jumps", 3), differentiable=False),
        Input("increments", Use.LOOP, ("jumps", "flat")),
        # At one time, an output is read before a jump of higher rank. Without ranks, after it.
        Input("row_ranks", Use.LOOP, ("rows",), differentiable=False),
        Input("jump_ranks", Use.LOOP, ("jumps",), differentiable=False),
        # When the accumulators restart.
        Input("restart_times", Use.LOOP, ("restarts",)),
        Input("restart_queue", Use.LOOP, ("restarts", 3), differentiable=False),
        # The parameters of the program's three graphs.
        Input("equation", Use.STEP, None),
        Input("noise", Use.STEP, None),
        Input("observe", Use.STEP, None),
        # The noise process: its time scales and, if it is sampled, its values.
        Input("span", Use.STEP, ()),
        Input("memory", Use.STEP, ()),
        Input("cell", Use.LOOP, (), differentiable=False),  # its width, if there is no fixed grid
        Input("knots", Use.LOOP, None),
        # For the filter, which has a row for each measured number.
        Input("data", Use.ROW, ("rows",)),
        Input("sigma", Use.ROW, ("rows",)),
        Input("component", Use.ROW, ("rows",), differentiable=False),
        Input("per_row", Use.ROW, ("rows",)),
    )
}


def parameter_name(position: int) -> str:
    """That of the input which holds one of the equation's parameters."""
    return replace(INPUTS["equation"], position=position).name


@dataclass(frozen=True)
class EquationGraph:
    """The right-hand side and the events.

    Attributes:
        graph: From `t`, a flat state and parameters, to the flat derivative, each event's
            condition, the flat resets of those that have one, and if it `has_mass`, the mass
            matrix times the state.
        directions: Each event's.
        has_reset: Likewise.
        constraints: The rows in which the mass matrix is zero.
    """

    graph: FrozenFunctionGraph
    directions: tuple[int, ...]
    has_reset: tuple[bool, ...]
    has_mass: bool = False
    constraints: tuple[int, ...] = ()

    def split(self, outputs: Sequence[Any]) -> tuple[Any, list[Any], list[Any]]:
        """The graph's outputs as the derivative, the conditions, and each reset or None."""
        derivative, *rest = outputs
        conditions, resets = rest[: len(self.directions)], iter(rest[len(self.directions) :])
        return derivative, conditions, [next(resets) if has else None for has in self.has_reset]


@dataclass(frozen=True)
class NoiseGraph:
    """A randomisation.

    Attributes:
        graph: From `t, h, cell, state, error, next_term, zeta` and parameters, to a length and an
            increment, and for noise that splits steps, how fully it does.
        limit: The bound on `zeta`, if any.
        process: How to read `zeta` from the input "knots"; None if nothing is sampled.
    """

    graph: FrozenFunctionGraph
    limit: float | None
    process: Process | None

    @property
    def size(self) -> int:
        return self.graph.inputs[6].type.shape[0]

    @property
    def reads_cell(self) -> bool:
        """Whether the noise is sized by the grid, and not by the error alone."""
        return self._reads(2)

    @property
    def reads_state(self) -> bool:
        return self._reads(3)

    def _reads(self, position: int) -> bool:
        graph = self.graph.unfreeze()
        return bool(graph.clients[graph.inputs[position]])

    @property
    def splits(self) -> bool:
        return len(self.graph.outputs) > 2


@dataclass(frozen=True)
class ObserveGraph:
    """What the filter measures.

    Attributes:
        graph: From a flat state, the inputs "per_row" and parameters, to what is measured and, if
            `sigma` follows the prediction, a factor on each entry's.
        reads_sigma: Whether a row is read as its `sigma`, in place of its log-density.
    """

    graph: FrozenFunctionGraph
    reads_sigma: bool = False


@dataclass(frozen=True)
class Program:
    """What is solved, how, and what each input of its Op means.

    Attributes:
        stiff_formula: What solves it instead if `formula` finds it stiff.
        accumulators: The entries of the flat state that restart.
        between: Whether an output can lie between two nodes of a fixed grid.
        tape_size: How many doubles to set aside for the gradient.
        observe: Given only for the filter.
        smooth: Whether the filter has further rows that read the smoothed state.
        settles: Whether every output is the steady state.
    """

    formula: Formula
    stiff_formula: Formula | None
    control: StepControl
    equation: EquationGraph
    state_shape: tuple[int, ...]
    accumulators: tuple[int, ...]
    inputs: tuple[Input, ...]
    between: bool
    tape_size: int
    noise: NoiseGraph | None = None
    observe: ObserveGraph | None = None
    smooth: bool = False
    settles: bool = False

    @property
    def n_states(self) -> int:
        return math.prod(self.state_shape)

    @cached_property
    def by_name(self) -> dict[str, Input]:
        return {entry.name: entry for entry in self.inputs}

    @property
    def is_batch(self) -> bool:
        return self.by_name["y0"].per_subject

    @cached_property
    def parameters(self) -> list[Input]:
        return [entry for entry in self.inputs if entry.use is Use.STEP]

    @cached_property
    def equation_inputs(self) -> list[Input]:
        """The parameters of the right-hand side and the events."""
        return [entry for entry in self.inputs if entry.kind == "equation"]

    @cached_property
    def held(self) -> list[Input]:
        """The parameters that change at each jump."""
        return [entry for entry in self.inputs if entry.per_jump]

    @cached_property
    def row_inputs(self) -> list[Input]:
        return [entry for entry in self.inputs if entry.use is Use.ROW]

    @cached_property
    def form(self) -> "Program":
        """What kernels are written for. They are then loaded with the step or the tolerances."""
        return replace(self, control=self.control.form)

    def when_stiff(self) -> "Program":
        assert self.stiff_formula is not None
        return replace(self, formula=self.stiff_formula, stiff_formula=None)

    def input_layouts(self, shapes: Sequence[Any]) -> list[Layout]:
        known: dict[Any, Layout] = {"state": self.state_shape, "flat": (self.n_states,)}
        layouts = []
        for entry, shape in zip(self.inputs, shapes, strict=False):
            axes = entry.leading_axes
            if entry.layout is None:
                layouts.append((*axes, *shape[len(axes) :]))
            else:
                own = [n for axis in entry.layout for n in known.get(axis, (axis,))]
                layouts.append((*axes, *own))
        return layouts

    @property
    def output_layouts(self) -> list[Layout]:
        """The outputs, and a report for each subject."""
        row = self.state_shape if self.observe is None else ()
        subjects = ("subjects",) if self.is_batch else ()
        return [("rows", *row), (*subjects, len(REPORT_COLUMNS))]
