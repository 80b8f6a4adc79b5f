"""Writes the time loop, backwards: the exact gradient of what the sweep computed."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pymc_probnum.backends.interrupts import interrupted
from pymc_probnum.compiler import arrays, flow, ir
from pymc_probnum.compiler.arrays import Array, elementwise
from pymc_probnum.compiler.flow import when
from pymc_probnum.compiler.functions import Function
from pymc_probnum.compiler.ir import Value, compare
from pymc_probnum.compiler.memory import Block
from pymc_probnum.compiler.scalars import absolute
from pymc_probnum.ode.step.graphs import StepGraphs

from .forward import layouts
from .subject import SubjectView, flat
from .tape import Record


class Reverse:
    """Walks a tape from its end, adding to `gradients`. A long solve is walked tape by tape."""

    def __init__(
        self,
        graphs: StepGraphs,
        inputs: Mapping[str, Block],
        cotangent: Block,
        gradients: Mapping[str, Block],
    ) -> None:
        self.graphs, self.inputs, self.cotangent = graphs, inputs, cotangent
        self.all_gradients = gradients
        self.record = layouts(graphs)[1]
        self.moves_switches = graphs.next_switch is not None and any(
            name in gradients and graphs.next_switch.reads(1 + i)
            for i, name in enumerate(graphs.program.parameters)
        )
        self.is_timed = self.moves_switches or not {"t0", "times", "jump_times"}.isdisjoint(
            gradients
        )
        self.state_bar = [arrays.copied(np.zeros(part.type.shape)) for part in graphs.state]
        self.clock_bar = flow.Variable(0.0)
        # Steps after a subject's last row matter to nothing, and after a failure are not finite.
        self.is_live = flow.Variable(False)

    def write(self, tape: Value, n_records: Any) -> None:
        remaining = flow.Variable(n_records)
        with flow.loop() as leave_if:
            leave_if(remaining.value <= 0)
            last = ir.offset(tape, (remaining.value - 1) * self.record.size)
            self.view = SubjectView(self.graphs, self.inputs, self.record.get(last, "subject"))
            self.gradients = self.view.share(self.all_gradients)
            with flow.loop() as change_subject_if:
                remaining.value -= 1
                self.pointer = ir.offset(tape, remaining.value * self.record.size)
                event = self["event"]
                with when((event < Record.READ) & self.is_live.value):
                    self._step(event)
                with when(flow.rarely(compare("eq", event, Record.READ))):
                    self._read()
                with when(flow.rarely(compare("eq", event, Record.FAIL))):
                    self._fail()
                with when(flow.rarely(compare("eq", event, Record.START))):
                    self._start()
                remaining.value = ir.select(interrupted(), 0, remaining.value)
                change_subject_if(compare("eq", event, Record.START) | (remaining.value <= 0))

    def __getitem__(self, name: str) -> Value:
        return self.record.get(self.pointer, name)

    def _add(self, name: str, value: Array | None, position: Any = ()) -> None:
        if name in self.gradients and value is not None:
            block = self.gradients[name][position]
            arrays.assign(
                block if block.shape == value.shape else flat(block), value, accumulate=True
            )

    def _pull(
        self,
        adjoint: Function,
        h: Any,
        completes_cell: Any,
        extra: Sequence[Array],
        position: Any = None,
        only_time: bool = False,
    ) -> Any:
        """Pull the state's cotangent back through one function; returns that of its `h`."""
        program, n_parts = self.graphs.program, len(self.state_bar)
        state = self.record.arrays(self.pointer)[:n_parts]
        arguments = self.view.arguments(self["t"], h, self["cell"], completes_cell, state)
        names = program.parameters + ([] if position is None else program.row_inputs)
        wanted = [
            "knots" in self.gradients,
            *[True] * n_parts,
            *map(self.gradients.__contains__, names),
        ]
        used = [self.is_timed] * 2 + [False] * 2 + [flag and not only_time for flag in wanted]
        t_bar, h_bar, _, _, zeta_bar, *rest = adjoint.inline([*arguments, *extra], used)

        for name, value in zip(names, rest[n_parts:], strict=True):
            self._add(name, value, position if name in program.row_inputs else ())
        if zeta_bar is not None:
            zeta_bar = arrays.snapshot(zeta_bar)
            for knot, weight in self.view.knots(self["cell"]):
                self._add("knots", elementwise(lambda w, x: w * x, weight, zeta_bar), knot)
        if not only_time:
            arrays.update(self.state_bar, rest[:n_parts])
        if not self.is_timed:
            return 0.0
        self.clock_bar.value += arrays.scalar(t_bar) - arrays.scalar(h_bar)
        return arrays.scalar(h_bar)

    def _step(self, event: Value) -> None:
        view = self.view
        if "jumps" in self.inputs:
            jump = flow.Variable(0)
            with when(compare("eq", event, Record.TO_JUMP)):
                jump.value = self.inputs["jumps"].at(self["index"], 0)
                self._add("increments", self.state_bar[0], jump.value)
        end_bar, self.clock_bar.value = self.clock_bar.value, 0.0
        h = self["h"] if view.has_stops or view.step is None else view.step
        completes_cell = compare("eq", event, Record.TO_NODE) if view.has_stops else True
        stages = self.record.arrays(self.pointer)[len(self.state_bar) :]
        end_bar = arrays.settled(
            end_bar
            + self._pull(self.graphs.step_vjp, h, completes_cell, [*stages, *self.state_bar])
        )

        # The step's end moves with whatever fixed it. An adaptive or given node stays put.
        if view.step is not None:
            with when(completes_cell):
                self._add("t0", end_bar)
        if "jumps" in self.inputs:
            with when(compare("eq", event, Record.TO_JUMP)):
                self._add("jump_times", end_bar, jump.value)
        if self.moves_switches:
            assert self.graphs.next_switch is not None
            with when(compare("eq", event, Record.TO_SWITCH)):
                # Any time inside the step has this switch next.
                inside = self["t"] + self["h"] / 2
                names = self.graphs.program.parameters
                arguments = [arrays.settled(inside), *view.parameters, end_bar]
                used = [False, *(name in self.gradients for name in names)]
                for name, value in zip(
                    names, self.graphs.next_switch.adjoint.lower(arguments, used)[1:], strict=True
                ):
                    self._add(name, value)

    def _row_cotangent(self, position: Any) -> Block:
        row = self.cotangent[position]
        return flat(row) if self.graphs.program.observe is None else row

    def _read(self) -> None:
        self.is_live.value = True
        position, h = ir.index(self.inputs["rows"].at(self["index"], 0)), self["h"]

        def pull(reading: Function, h: Any, only_time: bool = False) -> None:
            row = [*self.view.row_inputs(position), *self.state_bar, self._row_cotangent(position)]
            time_bar = self._pull(reading.adjoint, h, False, row, position, only_time)
            self._add("times", arrays.settled(time_bar), position)

        if self.graphs.program.between:
            with when(h > 0):
                pull(self.graphs.between, h)
        with when(h <= 0 if self.graphs.program.between else True):
            if self.is_timed:  # a step of length zero changes nothing, but has a derivative
                pull(self.graphs.between, 0.0, only_time=True)
            pull(self.graphs.on_node, 0.0)

    def _fail(self) -> None:
        """If anything depends on a row that was not reached, this subject's gradient is NaN."""
        rows, weight = self.inputs["rows"], flow.Variable(0.0)
        place = flow.Variable(self["index"])
        with flow.loop() as leave_if:
            leave_if(place.value >= rows.shape[0])
            leave_if(compare("ne", rows.at(place.value, 1), self.view.subject))
            sizes = elementwise(absolute, self._row_cotangent(ir.index(rows.at(place.value, 0))))
            weight.value += arrays.total(sizes)
            place.value += 1
        with when(compare("ne", weight.value, 0)):
            self.clock_bar.value = math.nan
            arrays.assign(self.state_bar[0], np.array(math.nan))
            for name in filter(self.gradients.__contains__, self.graphs.program.parameters):
                arrays.assign(self.gradients[name], np.array(math.nan))

    def _start(self) -> None:
        self._add("y0", self.state_bar[0])
        self._add("t0", arrays.settled(self.clock_bar.value))
        self.clock_bar.value, self.is_live.value = 0.0, False
        for part in self.state_bar:
            arrays.assign(part, np.zeros(()))
