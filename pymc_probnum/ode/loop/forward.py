"""Writes the time loop, forwards: the one loop behind every method, noise and batch."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from pymc_probnum.backends.interrupts import interrupted
from pymc_probnum.compiler import arrays, flow, ir
from pymc_probnum.compiler.arrays import Array, elementwise
from pymc_probnum.compiler.flow import when
from pymc_probnum.compiler.ir import Value, compare, select
from pymc_probnum.compiler.memory import Block
from pymc_probnum.compiler.scalars import absolute
from pymc_probnum.ode.status import REPORT_COLUMNS, Status
from pymc_probnum.ode.step.graphs import Shapes

from .subject import SUBJECT, TIME, SubjectView, flat
from .tape import Record, Struct, TapeLayout
from .vectors import all_finite, apply_masks, shared_block

QUEUES = ("row", "jump", "restart")
_SIZES = ("n_subjects", "capacity", *(f"n_{queue}s" for queue in QUEUES))


class Sweep(ABC):
    """Runs from `cursor` until the end, or until `tape` is full; returns the records written.

    The cursor holds all that a sweep needs to go on. While it runs, the scalars among that are
    `self[name]`, and the arrays `self.kept[name]`. A subclass says where steps end.
    """

    # `self["row"]` is the place of the next output in its queue, and `self["row_time"]` its time.
    integers: ClassVar[tuple[str, ...]] = ("subject", "started", "steps", "status", *QUEUES)
    reals: ClassVar[tuple[str, ...]] = ("t", *(f"{queue}_time" for queue in QUEUES))
    view_class: ClassVar[type[SubjectView]] = SubjectView

    @classmethod
    def array_shapes(cls, graphs: Any) -> dict[str, Shapes]:
        return {"state": graphs.state_shapes}

    @classmethod
    def cursor_layout(cls, graphs: Any) -> Struct:
        arrays: dict[str, Shapes] = {
            "modes": [(graphs.equation.n_modes,)],
            **cls.array_shapes(graphs),
        }
        return Struct((*_SIZES, *cls.integers), cls.reals, arrays)

    @classmethod
    @abstractmethod
    def tape_layout(cls, graphs: Any) -> TapeLayout: ...

    @classmethod
    def rewind(cls, graphs: Any, cursor: Value, inputs: Mapping[str, Block], capacity: Any) -> None:
        """Set a cursor to the beginning."""
        queues = {queue: inputs.get(f"{queue}_queue") for queue in QUEUES}
        cls.cursor_layout(graphs).put(
            cursor,
            n_subjects=inputs["y0"].shape[0] if graphs.program.is_batch else 1,
            capacity=capacity,
            **{f"n_{name}s": 0 if x is None else x.shape[0] for name, x in queues.items()},
            **dict.fromkeys((*cls.integers, *cls.reals), 0),
        )

    def __init__(
        self,
        graphs: Any,
        inputs: Mapping[str, Block],
        outputs: Sequence[Block],
        cursor: Value,
        tape: Value | None,
        wanted: Sequence[str] = (),
    ) -> None:
        """The `tape` is for the gradients of the inputs that are `wanted`."""
        self.graphs, self.program, self.equation = graphs, graphs.program, graphs.equation
        self.inputs, self.cursor, self.tape, self.wanted = inputs, cursor, tape, wanted
        self.values, self.report = outputs
        self.layout, self.records = self.cursor_layout(graphs), self.tape_layout(graphs)
        self.sizes = {name: self.layout.get(cursor, name) for name in _SIZES}
        self._scalars = {
            name: flow.Variable(self.layout.get(cursor, name))
            for name in (*self.integers, *self.reals)
        }
        self.kept = {
            name: [arrays.copied(part) for part in self.layout.blocks(cursor, name)]
            for name in self.array_shapes(graphs)
        }
        # Lanes that share a grid must share their switches too.
        self.state, self.modes = self.kept["state"], shared_block(self.equation.n_modes)
        arrays.assign(self.modes, self.layout.blocks(cursor, "modes")[0])
        self.written = flow.Variable(0)

    def __getitem__(self, name: str) -> Any:
        return self._scalars[name].value

    def __setitem__(self, name: str, value: Any) -> None:
        self._scalars[name].value = value

    def has(self, queue: str) -> bool:
        return f"{queue}_queue" in self.inputs

    @property
    def has_ranks(self) -> bool:
        return "jump_ranks" in self.inputs

    @property
    def point(self) -> list[Array]:
        return self.view.point(self["t"], self.state[0], self.modes)

    def write(self) -> None:
        with flow.loop() as leave_if:
            leave_if(self["subject"] >= self.sizes["n_subjects"])
            self._pause_if_full()
            self._enter_subject()
            self.hold_parameters()
            with when(compare("eq", self["started"], 0)):
                self._start()
            with flow.loop() as finish_if:
                finish_if(compare("ne", self["status"], 0) | (self["row_time"] >= math.inf))
                self._pause_if_full()
                self._proceed()
                self.fail_unless(~interrupted(), Status.NOT_FINITE)
            self._finish_subject()
        self._save()

    @abstractmethod
    def _proceed(self) -> None:
        """Do the next thing: read an output, or try a step."""

    def _pause_if_full(self) -> None:
        if self.tape is not None:
            is_full = self.written.value + self.records.reserve > self.sizes["capacity"]
            with when(flow.rarely(is_full)):
                self._save()
                flow.finish(self.written.value)

    def _save(self) -> None:
        if self.tape is not None:
            scalars = {name: self[name] for name in self._scalars}
            self.layout.put(self.cursor, modes=[self.modes], **self.kept, **scalars)

    @property
    def next_record(self) -> Value:
        assert self.tape is not None
        return ir.offset(self.tape, self.written.value * self.records.size)

    def log(self, kind: Any, index: Any = 0, **fields: Any) -> None:
        if self.tape is not None:
            layout = self.records.crossing if kind is Record.CROSSING else self.records.record
            now = {name: self[name] for name in self._scalars if name in layout.scalars}
            now |= {"kind": kind, "index": index, "state": self.state, "modes": [self.modes]}
            layout.put(self.next_record, **now | fields)
            self.written.value += 1

    def fail_unless(self, is_fine: Any, status: Status) -> None:
        with when(flow.rarely(ir.negate(ir.in_any_lane(is_fine)))):
            self["status"] = select(compare("eq", self["status"], 0), int(status), self["status"])

    # A subject's beginning and end.

    def _enter_subject(self) -> None:
        self.view: Any = self.view_class(self.graphs, self.inputs, self["subject"])

    def _start(self) -> None:
        self["started"], self["steps"], self["status"], self["t"] = 1, 0, 0, self.view.t0
        arrays.update(self.state, [flat(self.view.inputs["y0"]), *self.graphs.initial_extras])
        self.log(Record.START)
        self.fail_unless(self.view.slack(self.view.t0) < math.inf, Status.BAD_TIME)
        self.fail_unless(all_finite(self.state[0]), Status.NOT_FINITE)
        for queue in QUEUES:
            self[f"{queue}_time"] = math.inf
            if self.has(queue):
                with flow.loop() as leave_if:
                    leave_if(self.peek(queue, self[queue], SUBJECT) >= self["subject"])
                    self[queue] += 1
                self[f"{queue}_time"] = self.time_at(queue, self[queue])
        self._check_row()
        if self.has("jump"):
            self._skip_early_breakpoints()
            self.hold_parameters()

    def _finish_subject(self) -> None:
        found: dict[str, Any] = {"index": flow.Variable(math.nan), "length": flow.Variable(0.0)}
        is_unread = compare("eq", self.peek("row", self["row"], SUBJECT), self["subject"])
        self.fail_unless(~is_unread, Status.BAD_TIME)  # its time is infinite
        with when(compare("ne", self["status"], 0)):
            self.log(Record.FAIL, self["row"])
            if (stray_index := self.equation.stray_index) is not None:
                index, length = map(arrays.scalar, stray_index.lower(self.point, [True, True]))
                found["index"].value, found["length"].value = index, length
                is_nan = compare("eq", self["status"], Status.NOT_FINITE)
                is_cause = (is_nan | compare("eq", self["status"], Status.INCONSISTENT)) & (
                    length > 0
                )
                self["status"] = select(is_cause, int(Status.BAD_INDEX), self["status"])
        report = self.report[self["subject"]] if self.program.is_batch else self.report
        for column, name in enumerate(REPORT_COLUMNS):
            report[column] = found[name].value if name in found else self[name]
        self["subject"] += 1
        self["started"] = 0

    # The queues, each sorted by subject and then by time.

    def peek(self, queue: str, place: Any, column: int) -> Any:
        """Infinity past the queue's end."""
        value = flow.Variable(math.inf)
        with when(place < self.sizes[f"n_{queue}s"]):
            value.value = self.inputs[f"{queue}_queue"].at(place, column)
        return value.value

    def time_at(self, queue: str, place: Any) -> Any:
        """Infinity marks the end of this subject's entries."""
        is_own = compare("eq", self.peek(queue, place, SUBJECT), self["subject"])
        return select(is_own, self.peek(queue, place, TIME), math.inf)

    def position(self, queue: str) -> Any:
        """That of the queue's next entry."""
        return self.view.position(queue, self[queue])

    def pop(self, queue: str) -> None:
        self[queue] += 1
        self[f"{queue}_time"] = self.time_at(queue, self[queue])
        if queue == "row":
            self._check_row()

    def rewind_queues(self) -> None:
        """Go back to this subject's first entries."""
        for queue in filter(self.has, QUEUES):
            with flow.loop() as leave_if:
                leave_if(self[queue] <= 0)
                leave_if(self.peek(queue, self[queue] - 1, SUBJECT) < self["subject"])
                self[queue] -= 1

    def _is_reachable(self, time: Any) -> Any:
        return time >= self.view.t0 - self.view.slack(self.view.t0)

    def _check_row(self) -> None:
        time = self["row_time"]
        in_range = self._is_reachable(time) & (time <= self.view.last_time)
        self.fail_unless(in_range | (time >= math.inf), Status.BAD_TIME)

    def _skip_early_breakpoints(self) -> None:
        with flow.loop() as leave_if:
            time = self["jump_time"]
            leave_if(self._is_reachable(time) | (time >= math.inf))
            increment = self.inputs["increments"][self.position("jump")]
            size = arrays.total(elementwise(absolute, increment))
            self.fail_unless(compare("eq", size, 0) & compare("eq", time, time), Status.BAD_TIME)
            self.pop("jump")

    # What happens to the state at a known time.

    def jump(self) -> None:
        increment = self.inputs["increments"][self.position("jump")]
        arrays.assign(self.state[0], increment, accumulate=True)
        self.pop("jump")
        self.hold_parameters()

    def hold_parameters(self) -> None:
        self.view.hold_until(self["jump"])

    def row_precedes_jump(self) -> Any:
        """Whether the next output shares its time with the next jump, and ranks before it."""
        time, precedes = self["jump_time"], flow.Variable(False)
        is_tie = absolute(self["row_time"] - time) <= 2 * self.view.slack(time)
        with when(flow.rarely(is_tie & (time < math.inf))):
            row, jump = (self.inputs[f"{x}_ranks"].at(self.position(x)) for x in ("row", "jump"))
            precedes.value = row < jump
        return precedes.value

    def restart_accumulators(self) -> None:
        apply_masks(self.state, self.graphs.restart_masks)
        self.pop("restart")
