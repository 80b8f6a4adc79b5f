"""Assembles the time loop into kernels: the solve, and its gradient in bounded memory."""

import math
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any

from pymc_probnum.backends.kernel_op import Layout, export, reserve
from pymc_probnum.backends.runtime import Outcome
from pymc_probnum.compiler import flow, ir, jit
from pymc_probnum.compiler.flow import Variable, when
from pymc_probnum.compiler.ir import NULL, POINTER, Module, Routine, Value
from pymc_probnum.compiler.memory import Block
from pymc_probnum.ode.methods.controls import FixedGrid
from pymc_probnum.ode.program import Program
from pymc_probnum.ode.status import REPORT_COLUMNS
from pymc_probnum.ode.step.adaptive import AdaptiveStepGraphs
from pymc_probnum.ode.step.fixed import FixedStepGraphs
from pymc_probnum.ode.step.graphs import StepGraphs
from pymc_probnum.ode.step.kalman import KalmanFilter
from pymc_probnum.ode.tracing import in_float64

from .adaptive import AdaptiveSweep
from .adaptive_adjoint import AdaptiveReverse
from .fixed import FixedSweep
from .fixed_adjoint import FixedReverse
from .paced import PacedReverse, PacedSweep
from .settling import SettlingSweep
from .stiffness import STIFF

# Without a whole tape, the gradient repeats the sweep in pieces of about this many doubles.
# An implicit step is so dear that fresh memory costs less than repeating it twice.
_PIECE, _IMPLICIT_PIECE, _LEAST_RECORDS = 2**20, 2**24, 256

# A tape begins with its number of records, which is negative if they did not fit, with whether an
# implicit formula wrote them, and with where they start: on a cache line, past this header.
_N_RECORDS, _IS_IMPLICIT, _START = range(3)
_HEADER = 2 * ir.CACHE_LINE


def _n_entries(block: Block) -> Any:
    return math.prod(block.shape)


def fill(block: Block, value: float) -> None:
    for i in flow.count(_n_entries(block)):
        block.memory()[i] = value


def _copy(target: Value, source: Value, doubles: int) -> None:
    ir.call(POINTER, "memcpy", target, source, 8 * doubles)


def _past_cache_line(pointer: Value) -> Value:
    """In doubles."""
    address = ir.emit(ir.INDEX, f"ptrtoint {ir.typed(pointer)} to i64")
    doubles = ir.instruction(ir.INDEX, "lshr {t} {0}, {1}", address, 3)
    return ir.instruction(ir.INDEX, "and {t} {0}, {1}", doubles, ir.CACHE_LINE - 1)


def _free(*pointers: Variable) -> None:
    for pointer in pointers:
        ir.call("void", "free", pointer.value)


def _parts(program: Program) -> tuple[Any, Any, Any]:
    """The class of the step's graphs, and those of the loop's two directions."""
    graphs = FixedStepGraphs if program.observe is None else KalmanFilter
    if isinstance(program.control, FixedGrid):
        return graphs, FixedSweep, FixedReverse
    if program.noise is not None:
        return graphs, PacedSweep, PacedReverse
    return AdaptiveStepGraphs, SettlingSweep if program.settles else AdaptiveSweep, AdaptiveReverse


def graphs_for(program: Program, input_layouts: Sequence[Layout]) -> StepGraphs:
    shapes: dict[str, Any] = {
        entry.name: layout[len(entry.leading_axes) :]
        for entry, layout in zip(program.inputs, input_layouts, strict=True)
    }
    return _parts(program)[0](program, shapes)


class KernelWriter:
    def __init__(
        self, program: Program, input_layouts: Sequence[Layout], wanted: Sequence[str]
    ) -> None:
        self.program, self.graphs = program, graphs_for(program, input_layouts)
        _, self.sweep_class, self.reverse_class = _parts(program)
        self.cursor = self.sweep_class.cursor_layout(self.graphs)
        self.records = self.sweep_class.tape_layout(self.graphs)
        doubles = _IMPLICIT_PIECE if program.formula.is_implicit else _PIECE
        self.piece = max(doubles // self.records.size, _LEAST_RECORDS) + self.records.reserve
        self.module = Module(longest_small=self.graphs.longest_small)
        all_layouts = [*input_layouts, *program.output_layouts]
        with Routine(self.module, len(all_layouts) + 2) as self.sweep:
            *pointers, cursor, tape = self.sweep.arguments
            shapes_only = [tuple(None if isinstance(n, str) else n for n in x) for x in all_layouts]
            *inputs, values, report = map(Block.over, pointers, shapes_only)
            memory = (values, report), cursor, tape if wanted else None
            sweep = self.sweep_class(self.graphs, self.named(inputs), *memory, wanted)
            sweep.write()
            flow.finish(sweep.written.value)

    def named(self, blocks: Sequence[Block]) -> dict[str, Block]:
        return dict(zip(self.program.by_name, blocks, strict=False))

    def run(self, inputs: Mapping[str, Block], pointers: Sequence[Value], *held: Variable) -> Value:
        """Sweep. If that finds the problem stiff, free what is `held` and hand the call over."""
        written = self.sweep(*(block.pointer for block in inputs.values()), *pointers)
        if self.program.stiff_formula is not None:
            with when(ir.compare("eq", written, STIFF)):
                _free(*held)
                flow.finish(Outcome.DECLINED)
        return written

    def new_cursor(self, inputs: Mapping[str, Block], capacity: int) -> Value:
        cursor = ir.allocate(self.cursor.size)
        self.sweep_class.rewind(self.graphs, cursor, inputs, capacity)
        return cursor

    def has_ended(self, cursor: Value) -> Any:
        return self.cursor.get(cursor, "subject") >= self.cursor.get(cursor, "n_subjects")

    def solve(self, *blocks: Block) -> None:
        inputs, (values, report, *tapes) = self.named(blocks), blocks[len(self.program.inputs) :]
        fill(values, math.nan)
        if not tapes:
            self.run(inputs, [values.pointer, report.pointer, self.new_cursor(inputs, 0), NULL])
            return
        (tape,), capacity = tapes, (self.program.tape_size - _HEADER) // self.records.size
        tape[_START] = start = _HEADER - _past_cache_line(tape.pointer)
        records, memory = ir.offset(tape.pointer, start), Variable(NULL)
        is_too_small = capacity <= self.records.reserve
        if is_too_small:
            capacity = self.records.reserve + 1
            records = memory.value = reserve(capacity * self.records.size)
        cursor, is_whole = self.new_cursor(inputs, capacity), Variable(not is_too_small)
        tape[_IS_IMPLICIT] = self.program.formula.is_implicit
        with flow.loop() as leave_if:
            written = self.run(inputs, [values.pointer, report.pointer, cursor, records], memory)
            tape[_N_RECORDS] = ir.select(is_whole.value, written, -1)
            is_whole.value = False
            leave_if(self.has_ended(cursor))
        _free(memory)

    def gradient(self, wanted: Sequence[str], has_tape: bool, *blocks: Block) -> None:
        inputs, (cotangent, *rest) = self.named(blocks), blocks[len(self.program.inputs) :]
        tape = rest.pop(0) if has_tape else None
        if tape is not None and self.program.stiff_formula is not None:
            with when(tape.at(_IS_IMPLICIT) > 0):
                flow.finish(Outcome.DECLINED)
        gradients = dict(zip(wanted, rest, strict=True))
        for block in gradients.values():
            fill(block, 0.0)
        records = Variable(
            NULL if tape is None else ir.offset(tape.pointer, ir.index(tape.at(_START)))
        )
        n_records = Variable(-1 if tape is None else ir.index(tape.at(_N_RECORDS)))
        memory, checkpoints, n_checkpoints = Variable(NULL), Variable(NULL), Variable(0)

        def sweep_from(cursor: Value) -> None:
            values = ir.offset(memory.value, self.piece * self.records.size)
            report = ir.offset(values, _n_entries(cotangent))
            pointers = [values, report, cursor, memory.value]
            n_records.value = self.run(inputs, pointers, memory, checkpoints)

        def checkpoint() -> Value:
            return ir.offset(checkpoints.value, n_checkpoints.value * self.cursor.size)

        with when(n_records.value < 0):
            cursor = self.new_cursor(inputs, self.piece)
            reports = len(REPORT_COLUMNS) * self.cursor.get(cursor, "n_subjects")
            size = self.piece * self.records.size + _n_entries(cotangent) + reports
            records.value = memory.value = reserve(size)
            with flow.loop() as leave_if:
                size = (n_checkpoints.value + 1) * self.cursor.size
                checkpoints.value = reserve(size, checkpoints.value)
                _copy(checkpoint(), cursor, self.cursor.size)
                sweep_from(cursor)
                leave_if(self.has_ended(cursor))
                n_checkpoints.value += 1

        reverse = self.reverse_class(self.graphs, self.records, inputs, cotangent, gradients)
        with flow.loop() as leave_if:
            reverse.write(records.value, n_records.value)
            leave_if(n_checkpoints.value <= 0)
            n_checkpoints.value -= 1
            sweep_from(checkpoint())
        _free(memory, checkpoints)


@cache
def compile_kernels(
    program: Program, inputs: tuple[Layout, ...], wanted: tuple[str, ...], taped: bool
) -> dict[str, int]:
    """The addresses of "solve" and, if any inputs' gradients are `wanted`, of "gradient".

    If `taped`, the first leaves a tape for the second.
    """
    return jit.load(_written(program.form, inputs, wanted, taped), program)


@cache
@in_float64
def _written(
    program: Program, inputs: tuple[Layout, ...], wanted: tuple[str, ...], taped: bool
) -> Module:
    writer = KernelWriter(program, inputs, wanted)

    def when_stiff(entry: str, loaded: Program) -> int:
        return compile_kernels(loaded.when_stiff(), inputs, wanted, taped)[entry]

    def add(entry: str, given: list[Layout], results: list[Layout], body: Any) -> None:
        otherwise = None if program.stiff_formula is None else partial(when_stiff, entry)
        export(writer.module, entry, given, results, body, otherwise)

    tape: list[Layout] = [(program.tape_size,)] if taped else []
    if taped or not wanted:
        add("solve", [*inputs], [*program.output_layouts, *tape], writer.solve)
    if wanted:
        layouts = dict(zip(program.by_name, inputs, strict=True))
        given, results = [*inputs, program.output_layouts[0], *tape], [layouts[x] for x in wanted]
        add("gradient", given, results, partial(writer.gradient, wanted, taped))
    return writer.module
