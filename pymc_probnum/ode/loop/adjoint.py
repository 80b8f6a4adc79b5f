"""Writes the time loop, backwards: the gradient of what the sweep computed.

`x_bar` is the cotangent of `x`. That of the *clock* says what a later start of the present stretch
would change, from the same state. Whatever fixed that start takes it: `t0`, a dose's time, or the
parameters and the state that move a crossing.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from pymc_probnum.backends.interrupts import interrupted
from pymc_probnum.compiler import arrays, flow, ir
from pymc_probnum.compiler.arrays import Array, elementwise
from pymc_probnum.compiler.flow import Variable, when
from pymc_probnum.compiler.functions import Function
from pymc_probnum.compiler.ir import Value, compare, select
from pymc_probnum.compiler.memory import Block
from pymc_probnum.compiler.scalars import absolute, is_finite
from pymc_probnum.ode.methods.controls import ErrorControl

from . import running_out
from .subject import SUBJECT, SubjectView, flat
from .tape import Record, TapeLayout, moves_crossings, moves_times
from .vectors import apply_masks, inner, one_hot


class Reverse(ABC):
    """Walks a tape from its end, adding to `gradients`. A long solve is walked tape by tape."""

    view_class: ClassVar[type[SubjectView]] = SubjectView

    def __init__(
        self,
        graphs: Any,
        records: TapeLayout,
        inputs: Mapping[str, Block],
        cotangent: Block,
        gradients: Mapping[str, Block],
    ) -> None:
        self.graphs, self.program, self.equation = graphs, graphs.program, graphs.equation
        self.records, self.inputs, self.cotangent = records, inputs, cotangent
        self.all_gradients = gradients
        self.equation_names = [x.name for x in self.program.equation_inputs]
        self.moves_crossings = moves_crossings(graphs, gradients)
        self.is_timed = moves_times(graphs, gradients)
        self.state_bar = [arrays.copied(np.zeros(shape)) for shape in graphs.state_shapes]
        self.clock_bar = Variable(0.0)
        # What coincident crossings owe to the state that reached them all.
        self._reached_bar = arrays.copied(np.zeros(graphs.state_shapes[0]))
        # Steps after a subject's last output matter to nothing, and after a failure are not finite.
        self.is_live, self.is_void = Variable(False), Variable(False)

    def write(self, tape: Value, n_records: Any) -> None:
        remaining = Variable(n_records)
        with flow.loop() as leave_if:
            leave_if(remaining.value <= 0)
            self.pointer = ir.offset(tape, (remaining.value - 1) * self.records.size)
            self.view: Any = self.view_class(self.graphs, self.inputs, self["subject"])
            self.gradients = self.view.share(self.all_gradients)
            with flow.loop() as change_subject_if:
                remaining.value -= 1
                self.pointer = ir.offset(tape, remaining.value * self.records.size)
                kind = self["kind"]
                self._hold_parameters()
                with when(~self.is_void.value):
                    self._undo(kind)
                with when(flow.rarely(compare("eq", kind, Record.START))):
                    self._start()
                remaining.value = select(interrupted(), 0, remaining.value)
                change_subject_if(compare("eq", kind, Record.START) | (remaining.value <= 0))

    def _hold_parameters(self) -> None:
        if self.program.held:
            self.view.hold_until(self["jump"])
            position = self.view.position("jump", self["jump"])
            for name in (x.name for x in self.program.held if x.name in self.gradients):
                self.gradients[name] = self.all_gradients[name][position]

    def _undo(self, kind: Value) -> None:
        with when(kind < Record.READ):
            self._step(kind)
        with when(flow.rarely(kind >= Record.READ)):
            for record, undo in self._other_records().items():
                with when(compare("eq", kind, record)):
                    undo()

    def _other_records(self) -> dict[Record, Any]:
        records = {Record.READ: self._read, Record.FAIL: self._fail}
        if isinstance(self.program.control, ErrorControl):
            records[Record.ABANDON] = self._abandon
            if self.equation.can_run_out:
                records[Record.RUN_OUT] = self._run_out
        if "restart_queue" in self.inputs:
            records[Record.RESTART] = self._restart
        if self.moves_crossings or self.graphs.cross is not None:
            records[Record.CROSSING] = self._crossing
        return records

    @abstractmethod
    def _step(self, kind: Value) -> None: ...

    @abstractmethod
    def _read(self) -> None: ...

    @abstractmethod
    def _pace(self, state_bar: Sequence[Array]) -> Any:
        """The product of a cotangent with the state's velocity as it reaches this crossing."""

    # The present record, and the gradients.

    def __getitem__(self, name: str) -> Value:
        return self.records.crossing.get(self.pointer, name)  # its scalars include a record's

    def blocks(self, name: str) -> list[Block]:
        return self.records.record.blocks(self.pointer, name)

    def crossing_blocks(self, name: str) -> list[Block]:
        return self.records.crossing.blocks(self.pointer, name)

    def row_bar(self, position: Any) -> Block:
        row = self.cotangent[position]
        return flat(row) if self.program.observe is None else row

    def add(self, name: str, value: Any, position: Any = ()) -> None:
        if name in self.gradients and value is not None:
            value = value if hasattr(value, "shape") else arrays.settled(value)
            block = self.gradients[name][position]
            arrays.assign(block if block.shape == value.shape else flat(block), value, True)

    def pull_point(
        self, adjoint: Function, arguments: Sequence[Array], further: Sequence[bool] = ()
    ) -> tuple[Any, Array, list[Any]]:
        """Call the adjoint of a function of a point and `further` inputs, and add the parameters'
        gradients. Returns the cotangents of the time, the state, and those others that are true."""
        wanted = [name in self.gradients for name in self.equation_names]
        t_bar, z_bar, _, *rest = adjoint.lower(arguments, [True, True, False, *wanted, *further])
        for name, value in zip(self.equation_names, rest, strict=False):
            self.add(name, value)
        return arrays.scalar(t_bar), z_bar, rest[len(wanted) :]

    # The records that every step control writes alike.

    def _abandon(self) -> None:
        self.is_void.value = True

    def _run_out(self) -> None:
        (z, *_), (modes,) = self.blocks("state"), self.blocks("modes")

        def slope(z: Array) -> Array:
            return self.equation.velocity.evaluate(*self.view.point(self["t"], z, modes))

        with when(self.is_live.value):
            running_out.pull_back(slope, z, self["index"], self.state_bar[0])

    def _restart(self) -> None:
        apply_masks(self.state_bar, self.graphs.restart_masks)

    def _crossing(self) -> None:
        with when(self.is_live.value):
            (z, *extras), (modes,) = map(self.crossing_blocks, ("state", "modes"))
            point, n_gaps = self.view.point(self["t"], z, modes), 2 * self.equation.n_modes
            if (cross := self.graphs.cross) is not None:
                given = [*self.crossing_blocks("after"), one_hot(n_gaps, self["index"]), *extras]
                t_bar, z_bar, rest = self.pull_point(
                    cross.adjoint,
                    [*point, *given, *self.state_bar],
                    [False, False, *[True] * len(extras)],
                )
                arrays.update(self.state_bar, [z_bar, *rest[2:]])
                self.clock_bar.value += t_bar
            if self.moves_crossings:
                self._saltation(point)

    def arrival(self, point: Sequence[Array]) -> Any:
        """What a later crossing would change by the motion before it."""
        return inner(self.state_bar[0], self.equation.velocity.evaluate(*point))

    def _saltation(self, point: Sequence[Array]) -> None:
        """The gap `g` is zero at the crossing, so its time moves by `-dg / (dg/dt)`.

        All of several coincident crossings are timed by the motion before the first. Otherwise two
        ways to write one threshold could meet a motion between them that never happens.
        """
        gaps, n_gaps = self.equation.gaps, 2 * self.equation.n_modes
        reached = [point[0], *self.crossing_blocks("reached"), *point[2:]]
        used = [i < 2 for i in range(len(reached))]
        gap_t, gap_z, *_ = gaps.adjoint.lower([*reached, one_hot(n_gaps, self["index"])], used)
        rate = arrays.scalar(gap_t)
        if self.equation.watches_state:
            rate += self._pace([gap_z, *(np.zeros(part.shape) for part in self.state_bar[1:])])
        arrival = self.arrival(point)
        with when((self["is_timed"] > 0) & is_finite(rate) & (absolute(rate) > 0)):
            gap_bar = one_hot(n_gaps, self["index"], -(self.clock_bar.value + arrival) / rate)
            _, z_bar, _ = self.pull_point(gaps.adjoint, [*reached, gap_bar])
            arrays.assign(self._reached_bar, z_bar, accumulate=True)
            self.clock_bar.value = -arrival
        with when(self["is_first"] > 0):
            arrays.assign(self.state_bar[0], self._reached_bar, accumulate=True)
            arrays.assign(self._reached_bar, np.zeros(()))

    def _fail(self) -> None:
        """If anything depends on an output that was not reached, this subject's gradient is NaN."""
        rows, weight = self.inputs["row_queue"], Variable(0.0)
        place = Variable(self["index"])
        with flow.loop() as leave_if:
            leave_if(place.value >= rows.shape[0])
            leave_if(compare("ne", rows.at(place.value, SUBJECT), self.view.subject))
            sizes = elementwise(absolute, self.row_bar(self.view.position("row", place.value)))
            weight.value += arrays.total(sizes)
            place.value += 1
        with when(compare("ne", weight.value, 0)):
            self.clock_bar.value = math.nan
            arrays.assign(self.state_bar[0], np.array(math.nan))
            for entry in self.program.parameters:
                if entry.name in self.gradients:
                    arrays.assign(self.gradients[entry.name], np.array(math.nan))

    def _start(self) -> None:
        self.add("y0", self.state_bar[0])
        self.add("t0", self.clock_bar.value)
        self.clock_bar.value, self.is_live.value, self.is_void.value = 0.0, False, False
        for part in self.state_bar:
            arrays.assign(part, np.zeros(()))
