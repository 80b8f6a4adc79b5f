"""The time loop on a fixed grid."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pymc_probnum.compiler import arrays, flow, ir
from pymc_probnum.compiler.arrays import Array, elementwise
from pymc_probnum.compiler.flow import when
from pymc_probnum.compiler.ir import compare, select
from pymc_probnum.compiler.memory import Block
from pymc_probnum.compiler.scalars import larger
from pymc_probnum.ode.methods.controls import MAX_STEPS
from pymc_probnum.ode.status import Status
from pymc_probnum.ode.step.fixed import FixedStepGraphs, Readout

from .crossing import CrossingSweep, Sighting
from .subject import GridView, flat
from .tape import Record, TapeLayout, moves_times
from .vectors import all_finite


@dataclass(frozen=True)
class SideSteps:
    """The path of a fixed step: wherever a shorter one from the same start would end."""

    at: Callable[[Any], Array]

    def section(self, start: Any, stop: Any) -> list[Array]:
        """The parabola through three points of it."""
        a, middle, b = self.at(start), self.at((start + stop) / 2), self.at(stop)
        return [a, elementwise(lambda x, y, z: y + ((y - x) + (y - z)) / 2, a, middle, b), b]


class FixedSweep(CrossingSweep):
    """An output between two nodes is read by a step to the side, which leaves the grid alone.

    A dose, a restart or a crossing cuts a cell in two.
    """

    integers = (*CrossingSweep.integers, "cell")
    view_class, n_points = GridView, 3

    @classmethod
    def tape_layout(cls, graphs: FixedStepGraphs) -> TapeLayout:
        """The approach to a crossing is the state and modes from which its step began."""
        return TapeLayout(graphs, ["cell"], [], [*graphs.state_shapes, graphs.modes.type.shape])

    @property
    def step_scale(self) -> Any:
        return self.view.width(self["cell"])

    def _start(self) -> None:
        self["cell"] = 0
        super()._start()
        self._enter_grid()

    def _enter_grid(self) -> None:
        view = self.view
        if view.grid is None:
            self.fail_unless(view.slack(view.t0) < view.step, Status.BAD_TIME)
        else:
            self.fail_unless(view.t0 >= view.grid.first - view.slack(view.t0), Status.BAD_TIME)
            with flow.loop() as leave_if:
                is_last = self["cell"] >= view.grid.count - 1
                leave_if(is_last | (view.node(self["cell"] + 1) > view.t0))
                self["cell"] += 1
        self.settle()

    def _arguments(self, h: Any, completes_cell: Any = False) -> list[Array]:
        return self.view.arguments(
            self["t"], h, self["cell"], completes_cell, self.modes, self.state
        )

    def _next_stop(self) -> tuple[Any, Any]:
        """Where the next step must end, and the record that it makes."""
        end, kind = self.view.node(self["cell"] + 1), Record.TO_NODE
        for queue, stop in (("restart", Record.TO_RESTART), ("jump", Record.TO_JUMP)):
            if self.has(queue):  # in a tie a dose goes first, then a restart, then the node
                time = self[f"{queue}_time"]
                is_first = time <= end + self.view.slack(end)
                end, kind = select(is_first, time, end), select(is_first, stop, kind)
        if self.has_ranks:  # a step of length zero makes the jump, once the output has been read
            waits = compare("eq", kind, Record.TO_JUMP) & self.row_precedes_jump()
            kind = select(waits, Record.INSIDE_CELL, kind)
        return end, kind

    def _proceed(self) -> None:
        end, kind = self._next_stop()
        is_whole = not self.view.has_stops and self.view.step is not None
        self._go(self.view.step if is_whole else larger(end - self["t"], 0.0), end, kind)

    def _go(self, h: Any, end: Any, kind: Any) -> None:
        """Read an output that lies before `end`, or else step there, or to a crossing."""
        t, time, view = self["t"], self["row_time"], self.view
        is_now = (time <= t + view.slack(t)) & compare("ne", kind, Record.TO_JUMP)
        reads = (time < end - view.slack(end)) | (view.has_stops and is_now)
        steps, end = ~reads, larger(end, t)
        if self.equation.n_modes:
            path = SideSteps(lambda s: self.graphs.advance.evaluate(*self._arguments(s)))
            ends_at_stop = steps & compare("ne", kind, Record.TO_NODE)
            sighting, elapsed = self.look(path, select(reads, time - t, h), ends_at_stop)
            crosses = compare("eq", sighting, Sighting.CROSSING)
            is_clear = compare("eq", sighting, Sighting.CLEAR)
            reads, steps = reads & is_clear, (steps & is_clear) | crosses
            h, end = select(crosses, elapsed, h), select(crosses, t + elapsed, end)
            kind = select(crosses, Record.TO_CROSSING, kind)
        with when(flow.rarely(reads)):
            self._read(time - t)
        with when(steps):
            self._step(h, end, kind)

    def _read(self, elapsed: Any) -> None:
        is_between = elapsed > 2 * self.view.slack(self["row_time"])
        if self.program.between:
            with when(is_between):
                self._read_with(self.graphs.between, elapsed)
        with when(~is_between if self.program.between else True):
            self._read_with(self.graphs.on_node, 0.0)
        if self.program.observe is not None and self.equation.watches_state:
            # The filter has moved the state. An event that it has passed is still to be set off.
            n_switches = self.equation.n_modes - len(self.equation.directions)
            flags = 1.0 * (np.arange(self.equation.n_modes) < n_switches)
            self.update_modes(self["t"] + self["grace"], self.state[0], flags)

    def _read_with(self, reading: Readout, h: Any) -> None:
        position, n = self.position("row"), len(self.state)
        results = reading.function.inline([*self._arguments(h), *self.view.row_inputs(position)])
        state, (value, *stages) = results[:n], map(arrays.snapshot, results[n:])
        is_fine = all_finite(value)
        self.fail_unless(is_fine, Status.NOT_FINITE)
        with when(ir.in_any_lane(is_fine)):
            row = flat(self.values[position]) if value.shape else self.values[position]
            arrays.assign(row, elementwise(lambda x: select(is_fine, x, math.nan), value))
            self.log(Record.READ, self["row"], h=h, state=self._taped(reading), reading=stages)
            arrays.update(self.state, state)
            self.pop("row")

    def _taped(self, reading: Readout) -> Sequence[Block | None]:
        """The parts of the state that the gradient will read. A filter's covariance is large."""
        if moves_times(self.graphs, self.wanted):
            return self.state
        return [x if keep else None for x, keep in zip(self.state, reading.taped, strict=True)]

    def _step(self, h: Any, end: Any, kind: Any) -> None:
        start, completes_cell = self["t"], compare("eq", kind, Record.TO_NODE)
        results = self.graphs.advance.inline(self._arguments(h, completes_cell))
        results = [arrays.snapshot(part) for part in results]
        place = select(compare("eq", kind, Record.TO_RESTART), self["restart"], self["jump"])
        self.log(kind, place, h=h, stages=results[len(self.state) :])
        approach = self._approach(kind)
        self._move(results[: len(self.state)])
        self["t"] = end
        self.spend_grace(h)
        self.fail_unless(all_finite(self.state[0]), Status.NOT_FINITE)
        if self.equation.n_modes:
            with when(flow.rarely(compare("eq", kind, Record.TO_CROSSING))):
                # What the filter pushed across did not cross at a time of its own.
                is_timed = self.program.observe is None
                self.cross(end, is_timed, approach=approach, start=start, h=h)
        if self.has("jump"):
            with when(compare("eq", kind, Record.TO_JUMP)):
                self.jump()
                self.after_jump()
        if self.has("restart"):
            # The outputs at this time come first. A step of length zero then returns here.
            is_read = self["row_time"] > end + self.view.slack(end)
            with when(compare("eq", kind, Record.TO_RESTART) & is_read):
                self.log(Record.RESTART)
                self.restart_accumulators()
                if self.equation.watches_state:
                    self.settle()
        self["cell"] += ir.index(completes_cell)
        if self.view.grid is not None:
            self.fail_unless(self["cell"] < self.view.grid.count, Status.BAD_TIME)

    def _move(self, state: list[Array]) -> None:
        arrays.update(self.state, state)
        self["steps"] += 1
        self.fail_unless(self["steps"] <= MAX_STEPS, Status.TOO_MANY_STEPS)

    def _approach(self, kind: Any) -> list[Array]:
        """Copies of the state and the modes, if a crossing's record will need them."""
        if self.tape is None or not self.equation.n_modes:
            return []
        copies = [Block.new(part.shape) for part in (*self.state, self.modes)]
        with when(flow.rarely(compare("eq", kind, Record.TO_CROSSING))):
            arrays.update(copies, [*self.state, self.modes])
        return [*copies]
