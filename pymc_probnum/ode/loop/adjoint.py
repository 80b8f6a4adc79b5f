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
from pymc_probnum.ode.step.graphs import Scheme

from .forward import layouts
from .subject import Course, flat
from .tape import Event


class Reverse:
    """Walks a tape from its end, adding to `gradients`. A long solve is walked tape by tape."""

    def __init__(
        self,
        scheme: Scheme,
        inputs: Mapping[str, Block],
        cotangent: Block,
        gradients: Mapping[str, Block],
    ) -> None:
        self.scheme, self.inputs, self.cotangent = scheme, inputs, cotangent
        self.all_gradients = gradients
        self.record = layouts(scheme)[1]
        self.moves_switches = scheme.next_switch is not None and any(
            name in gradients and scheme.next_switch.reads(1 + i)
            for i, name in enumerate(scheme.program.parameters)
        )
        self.is_timed = self.moves_switches or not {"t0", "times", "jump_times"}.isdisjoint(
            gradients
        )
        self.of_state = [arrays.copied(np.zeros(part.type.shape)) for part in scheme.state]
        self.of_clock = flow.Variable(0.0)
        # Steps after a member's last row matter to nothing, and after a failure are not finite.
        self.is_live = flow.Variable(False)

    def write(self, tape: Value, n_records: Any) -> None:
        remaining = flow.Variable(n_records)
        with flow.loop() as leave_if:
            leave_if(remaining.value <= 0)
            last = ir.offset(tape, (remaining.value - 1) * self.record.size)
            self.course = Course(self.scheme, self.inputs, self.record.get(last, "member"))
            self.gradients = self.course.share(self.all_gradients)
            with flow.loop() as change_member_if:
                remaining.value -= 1
                self.pointer = ir.offset(tape, remaining.value * self.record.size)
                event = self["event"]
                with when((event < Event.READ) & self.is_live.value):
                    self._step(event)
                with when(flow.rarely(compare("eq", event, Event.READ))):
                    self._read()
                with when(flow.rarely(compare("eq", event, Event.FAIL))):
                    self._fail()
                with when(flow.rarely(compare("eq", event, Event.START))):
                    self._start()
                remaining.value = ir.select(interrupted(), 0, remaining.value)
                change_member_if(compare("eq", event, Event.START) | (remaining.value <= 0))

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
        renew: Any,
        extra: Sequence[Array],
        position: Any = None,
        only_time: bool = False,
    ) -> Any:
        """Pull the state's cotangent back through one function; returns that of its `h`."""
        program, n_parts = self.scheme.program, len(self.of_state)
        state = self.record.arrays(self.pointer)[:n_parts]
        arguments = self.course.arguments(self["t"], h, self["cell"], renew, state)
        names = program.parameters + ([] if position is None else program.row_inputs)
        wanted = [
            "knots" in self.gradients,
            *[True] * n_parts,
            *map(self.gradients.__contains__, names),
        ]
        used = [self.is_timed] * 2 + [False] * 2 + [flag and not only_time for flag in wanted]
        of_t, of_h, _, _, of_zeta, *rest = adjoint.inline([*arguments, *extra], used)

        for name, value in zip(names, rest[n_parts:], strict=True):
            self._add(name, value, position if name in program.row_inputs else ())
        if of_zeta is not None:
            of_zeta = arrays.snapshot(of_zeta)
            for knot, weight in self.course.knots(self["cell"]):
                self._add("knots", elementwise(lambda w, x: w * x, weight, of_zeta), knot)
        if not only_time:
            arrays.update(self.of_state, rest[:n_parts])
        if not self.is_timed:
            return 0.0
        self.of_clock.value += arrays.scalar(of_t) - arrays.scalar(of_h)
        return arrays.scalar(of_h)

    def _step(self, event: Value) -> None:
        course = self.course
        if "jumps" in self.inputs:
            jump = flow.Variable(0)
            with when(compare("eq", event, Event.TO_JUMP)):
                jump.value = self.inputs["jumps"].at(self["index"], 0)
                self._add("increments", self.of_state[0], jump.value)
        of_end, self.of_clock.value = self.of_clock.value, 0.0
        h = self["h"] if course.has_stops or course.step is None else course.step
        renew = compare("eq", event, Event.TO_NODE) if course.has_stops else True
        stages = self.record.arrays(self.pointer)[len(self.of_state) :]
        of_end = arrays.settled(
            of_end + self._pull(self.scheme.retreat, h, renew, [*stages, *self.of_state])
        )

        # The step's end moves with whatever fixed it. An adaptive or given node stays put.
        if course.step is not None:
            with when(renew):
                self._add("t0", of_end)
        if "jumps" in self.inputs:
            with when(compare("eq", event, Event.TO_JUMP)):
                self._add("jump_times", of_end, jump.value)
        if self.moves_switches:
            assert self.scheme.next_switch is not None
            with when(compare("eq", event, Event.TO_SWITCH)):
                # Any time inside the step has this switch next.
                inside = self["t"] + self["h"] / 2
                names = self.scheme.program.parameters
                arguments = [arrays.settled(inside), *course.parameters, of_end]
                used = [False, *(name in self.gradients for name in names)]
                for name, value in zip(
                    names, self.scheme.next_switch.adjoint.lower(arguments, used)[1:], strict=True
                ):
                    self._add(name, value)

    def _row_cotangent(self, position: Any) -> Block:
        row = self.cotangent[position]
        return flat(row) if self.scheme.program.observe is None else row

    def _read(self) -> None:
        self.is_live.value = True
        position, h = ir.index(self.inputs["rows"].at(self["index"], 0)), self["h"]

        def pull(reading: Function, h: Any, only_time: bool = False) -> None:
            row = [*self.course.row_inputs(position), *self.of_state, self._row_cotangent(position)]
            of_time = self._pull(reading.adjoint, h, False, row, position, only_time)
            self._add("times", arrays.settled(of_time), position)

        if self.scheme.program.between:
            with when(h > 0):
                pull(self.scheme.between, h)
        with when(h <= 0 if self.scheme.program.between else True):
            if self.is_timed:  # a step of length zero changes nothing, but has a derivative
                pull(self.scheme.between, 0.0, only_time=True)
            pull(self.scheme.on_node, 0.0)

    def _fail(self) -> None:
        """If anything depends on a row that was not reached, this member's gradient is NaN."""
        rows, weight = self.inputs["rows"], flow.Variable(0.0)
        place = flow.Variable(self["index"])
        with flow.loop() as leave_if:
            leave_if(place.value >= rows.shape[0])
            leave_if(compare("ne", rows.at(place.value, 1), self.course.member))
            sizes = elementwise(absolute, self._row_cotangent(ir.index(rows.at(place.value, 0))))
            weight.value += arrays.total(sizes)
            place.value += 1
        with when(compare("ne", weight.value, 0)):
            self.of_clock.value = math.nan
            arrays.assign(self.of_state[0], np.array(math.nan))
            for name in filter(self.gradients.__contains__, self.scheme.program.parameters):
                arrays.assign(self.gradients[name], np.array(math.nan))

    def _start(self) -> None:
        self._add("y0", self.of_state[0])
        self._add("t0", arrays.settled(self.of_clock.value))
        self.of_clock.value, self.is_live.value = 0.0, False
        for part in self.of_state:
            arrays.assign(part, np.zeros(()))
