"""Writes the time loop, forwards: the one loop behind every method, noise and batch."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from pymc_probnum.backends.interrupts import interrupted
from pymc_probnum.compiler import arrays, flow, ir
from pymc_probnum.compiler.arrays import Array, elementwise
from pymc_probnum.compiler.flow import when
from pymc_probnum.compiler.functions import Function
from pymc_probnum.compiler.ir import INDEX, REAL, Value, compare, select
from pymc_probnum.compiler.memory import Block
from pymc_probnum.compiler.scalars import absolute, is_finite, larger
from pymc_probnum.ode.methods.base import MAX_STEPS
from pymc_probnum.ode.program import Status
from pymc_probnum.ode.step.graphs import StepGraphs

from .subject import SubjectView, flat
from .tape import Record, Struct, record_layout

_COUNTERS = ("subject", "started", "row", "jump", "cell", "steps", "status", "forced")
_TIMES = ("t", "row_time", "jump_time", "switch_time", "h", "longest", "peak", "last_error")
_SIZES = ("n_subjects", "n_rows", "n_jumps", "capacity")


def layouts(graphs: StepGraphs) -> tuple[Struct, Struct]:
    """The layout of the cursor, from which a sweep can be resumed, and that of a record."""
    state = [part.type.shape for part in graphs.state]
    scalars = dict.fromkeys((*_SIZES, *_COUNTERS), INDEX) | dict.fromkeys(_TIMES, REAL)
    return Struct(scalars, state), record_layout(state + [r.type.shape for r in graphs.stages])


def rewind(graphs: StepGraphs, cursor: Value, inputs: Mapping[str, Block], capacity: Any) -> None:
    """Set a cursor to the beginning."""
    layouts(graphs)[0].put(
        cursor,
        (),
        n_subjects=inputs["y0"].shape[0] if graphs.program.is_batch else 1,
        n_rows=inputs["rows"].shape[0],
        n_jumps=inputs["jumps"].shape[0] if "jumps" in inputs else 0,
        capacity=capacity,
        **dict.fromkeys((*_COUNTERS, *_TIMES), 0),
    )


def _all_finite(array: Array) -> Any:
    return is_finite(arrays.total(array))


class Sweep:
    """Runs from `cursor` until the end, or until `tape` is full; returns the records written."""

    def __init__(
        self,
        graphs: StepGraphs,
        inputs: Mapping[str, Block],
        outputs: Sequence[Block],
        cursor: Value,
        tape: Value | None,
    ) -> None:
        self.graphs, self.inputs, self.cursor, self.tape = graphs, inputs, cursor, tape
        self.values, self.report = outputs
        self.layout, self.record = layouts(graphs)
        self.sizes = {name: self.layout.get(cursor, name) for name in _SIZES}
        self.at = {
            name: flow.Variable(self.layout.get(cursor, name)) for name in _COUNTERS + _TIMES
        }
        self.state = [arrays.copied(part) for part in self.layout.arrays(cursor)]
        self.written = flow.Variable(0)

    def __getitem__(self, name: str) -> Any:
        return self.at[name].value

    def __setitem__(self, name: str, value: Any) -> None:
        self.at[name].value = value

    def write(self) -> None:
        with flow.loop() as leave_if:
            leave_if(self["subject"] >= self.sizes["n_subjects"])
            self._pause_if_full()
            self.view = SubjectView(self.graphs, self.inputs, self["subject"])
            with when(compare("eq", self["started"], 0)):
                self._start()
            with flow.loop() as finish_if:
                finish_if(compare("ne", self["status"], 0) | (self["row_time"] >= math.inf))
                self._pause_if_full()
                self._next_event()
                self._fail_unless(~interrupted(), Status.NOT_FINITE)
            self._finish_subject()
        self._save()

    def _pause_if_full(self) -> None:
        if self.tape is not None:
            with when(flow.rarely(self.written.value + 3 > self.sizes["capacity"])):
                self._save()
                flow.finish(self.written.value)

    def _save(self) -> None:
        if self.tape is not None:
            self.layout.put(self.cursor, self.state, **{name: self[name] for name in self.at})

    def _log(self, event: Any, index: Any, h: Any = 0.0, stages: Sequence[Array] = ()) -> None:
        if self.tape is not None:
            pointer = ir.offset(self.tape, self.written.value * self.record.size)
            where = {name: self[name] for name in ("subject", "cell", "t")}
            self.record.put(pointer, [*self.state, *stages], event=event, index=index, h=h, **where)
            self.written.value += 1

    def _fail_unless(self, is_fine: Any, status: Status) -> None:
        with when(flow.rarely(ir.negate(ir.in_any_lane(is_fine)))):
            self["status"] = select(compare("eq", self["status"], 0), int(status), self["status"])

    # A subject's beginning and end.

    def _start(self) -> None:
        view = self.view
        for name in ("cell", "steps", "status", "forced"):
            self[name] = 0
        self["started"], self["t"] = 1, view.t0
        arrays.update(self.state, [flat(view.inputs["y0"]), *self.graphs.initial_extras])
        self._log(Record.START, 0)
        self._fail_unless(view.slack(view.t0) < (view.step or math.inf), Status.BAD_TIME)
        self._fail_unless(_all_finite(self.state[0]), Status.NOT_FINITE)
        self._skip_earlier_subjects("row")
        self._find_row()
        if "jumps" in self.inputs:
            self._skip_earlier_subjects("jump")
            self._skip_early_breakpoints()
        self["switch_time"] = -math.inf
        self._find_switch()
        if view.grid is not None:
            self._fail_unless(view.t0 >= view.grid[0] - view.slack(view.t0), Status.BAD_TIME)
            with flow.loop() as leave_if:
                is_last = self["cell"] >= len(view.grid) - 1
                leave_if(is_last | (view.node(self["cell"] + 1) > view.t0))
                self["cell"] += 1

    def _finish_subject(self) -> None:
        with when(compare("ne", self["status"], 0)):
            self._log(Record.FAIL, self["row"])
        report = self.report[self["subject"]] if self.graphs.program.is_batch else self.report
        for column, name in enumerate(("status", "t", "steps")):
            report[column] = self[name]
        self["subject"] += 1
        self["started"] = 0

    # The queues of rows and jumps, each sorted by subject and then by time.

    def _peek(self, queue: str, place: Any, column: int, otherwise: float) -> Any:
        value = flow.Variable(otherwise)
        with when(place < self.sizes[f"n_{queue}s"]):
            value.value = self.inputs[f"{queue}s"].at(place, column)
        return value.value

    def _time_at(self, queue: str, place: Any) -> Any:
        """Infinity marks the end of this subject's entries."""
        is_own = compare("eq", self._peek(queue, place, 1, math.inf), self["subject"])
        return select(is_own, self._peek(queue, place, 2, math.inf), math.inf)

    def _skip_earlier_subjects(self, queue: str) -> None:
        with flow.loop() as leave_if:
            leave_if(self._peek(queue, self[queue], 1, math.inf) >= self["subject"])
            self[queue] += 1

    def _is_reachable(self, time: Any) -> Any:
        return time >= self.view.t0 - self.view.slack(self.view.t0)

    def _find_row(self) -> None:
        self["row_time"] = time = self._time_at("row", self["row"])
        in_range = self._is_reachable(time) & (time <= self.view.last_time)
        self._fail_unless(in_range | (time >= math.inf), Status.BAD_TIME)

    def _increment(self) -> Block:
        return self.inputs["increments"][ir.index(self.inputs["jumps"].at(self["jump"], 0))]

    def _skip_early_breakpoints(self) -> None:
        with flow.loop() as leave_if:
            self["jump_time"] = time = self._time_at("jump", self["jump"])
            leave_if(self._is_reachable(time) | (time >= math.inf))
            size = arrays.total(elementwise(absolute, self._increment()))
            self._fail_unless(compare("eq", size, 0) & compare("eq", time, time), Status.BAD_TIME)
            self["jump"] += 1

    def _find_switch(self) -> None:
        if (next_switch := self.graphs.next_switch) is not None:
            t = self["t"]
            with when(self["switch_time"] <= t + self.view.slack(t)):
                found = arrays.scalar(next_switch.evaluate(*self.view.switch_arguments(t)))
                self["switch_time"] = select(found > t, found, math.inf)

    # One event.

    def _next_stop(self, end: Any) -> tuple[Any, Any]:
        """Where a step towards `end` must stop, and the event that this makes."""
        event = Record.TO_NODE
        stops = {
            "switch_time": (Record.TO_SWITCH, self.graphs.next_switch is not None),
            "jump_time": (Record.TO_JUMP, "jumps" in self.inputs),
        }
        for name, (stop, exists) in stops.items():
            if exists:  # in a tie the stop goes first, so a row holds the state after a jump
                is_first = self[name] <= end + self.view.slack(end)
                end, event = select(is_first, self[name], end), select(is_first, stop, event)
        return end, event

    def _next_event(self) -> None:
        """A row between two nodes is read by a step to the side, which leaves the grid alone."""
        t, time = self["t"], self["row_time"]
        end, event = self._next_stop(self.view.node(self["cell"] + 1))
        is_now = (time <= t + self.view.slack(t)) & compare("ne", event, Record.TO_JUMP)
        is_due = (time < end - self.view.slack(end)) | (self.view.has_stops and is_now)
        with when(flow.rarely(is_due)):
            self._read(time - t)
        with when(~is_due):
            self._step(larger(end, t), event)

    def _read(self, elapsed: Any) -> None:
        is_between = elapsed > 2 * self.view.slack(self["row_time"])
        if self.graphs.program.between:
            with when(is_between):
                self._read_with(self.graphs.between, elapsed)
        with when(~is_between if self.graphs.program.between else True):
            self._read_with(self.graphs.on_node, 0.0)

    def _read_with(self, reading: Function, h: Any) -> None:
        position = ir.index(self.inputs["rows"].at(self["row"], 0))
        arguments = self.view.arguments(self["t"], h, self["cell"], False, self.state)
        results = reading.inline([*arguments, *self.view.row_inputs(position)])
        *state, value = map(arrays.snapshot, results)
        is_fine = _all_finite(value)
        self._fail_unless(is_fine, Status.NOT_FINITE)
        with when(ir.in_any_lane(is_fine)):
            row = flat(self.values[position]) if value.shape else self.values[position]
            arrays.assign(row, elementwise(lambda x: select(is_fine, x, math.nan), value))
            self._log(Record.READ, self["row"], h)
            arrays.update(self.state, state)
            self["row"] += 1
            self._find_row()

    def _advanced(self, h: Any, event: Any) -> list[Array]:
        completes_cell = compare("eq", event, Record.TO_NODE)
        arguments = self.view.arguments(self["t"], h, self["cell"], completes_cell, self.state)
        return [arrays.snapshot(part) for part in self.graphs.advance.inline(arguments)]

    def _accept(self, h: Any, end: Any, event: Any, results: Sequence[Array]) -> None:
        """`results` are the new state and the step's stages."""
        self._log(event, self["jump"], h, results[len(self.state) :])
        arrays.update(self.state, results[: len(self.state)])
        self["t"] = end
        if "jumps" in self.inputs:
            with when(compare("eq", event, Record.TO_JUMP)):
                arrays.assign(self.state[0], self._increment(), accumulate=True)
                self["jump"] += 1
                self["jump_time"] = self._time_at("jump", self["jump"])
        self._find_switch()
        self._fail_unless(_all_finite(self.state[0]), Status.NOT_FINITE)

    def _step(self, end: Any, event: Any) -> None:
        view = self.view
        h = end - self["t"] if view.has_stops or view.step is None else view.step
        self._accept(h, end, event, self._advanced(h, event))
        self["cell"] += ir.index(compare("eq", event, Record.TO_NODE))
        self["steps"] += 1
        self._fail_unless(self["steps"] <= MAX_STEPS, Status.TOO_MANY_STEPS)
        if view.grid is not None:
            self._fail_unless(self["cell"] < len(view.grid), Status.BAD_TIME)
