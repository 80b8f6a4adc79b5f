"""Assembles the time loop into kernels: the solve, and its gradient in bounded memory."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from pymc_probnum.backends.kernel_op import Layout, export, reserve
from pymc_probnum.compiler import flow, ir, jit
from pymc_probnum.compiler.flow import Variable, when
from pymc_probnum.compiler.ir import NULL, POINTER, Module, Routine, Value
from pymc_probnum.compiler.memory import Block
from pymc_probnum.ode.methods.base import Adaptive
from pymc_probnum.ode.program import Program
from pymc_probnum.ode.step.graphs import StepGraphs
from pymc_probnum.ode.step.kalman import KalmanFilter
from pymc_probnum.ode.tracing import in_float64

from .adaptive import AdaptiveSweep
from .adjoint import Reverse
from .forward import Sweep, layouts, rewind

# Without a whole tape, the gradient repeats the sweep in pieces of about this many doubles.
_PIECE, _LEAST_RECORDS = 2**20, 256


def _n_entries(block: Block) -> Any:
    return math.prod(block.shape)


def fill(block: Block, value: float) -> None:
    for i in flow.count(_n_entries(block)):
        block.memory()[i] = value


def _copy(target: Value, source: Value, doubles: int) -> None:
    ir.call(POINTER, "memcpy", target, source, 8 * doubles)


def graphs_for(program: Program, input_layouts: Sequence[Layout]) -> StepGraphs:
    shapes: dict[str, Any] = {
        name: layout[name in program.per_subject :]
        for name, layout in zip(program.names, input_layouts, strict=True)
    }
    return (StepGraphs if program.observe is None else KalmanFilter)(program, shapes)


class _Writer:
    def __init__(self, program: Program, input_layouts: Sequence[Layout], taped: bool) -> None:
        self.program = program
        self.graphs = graphs_for(program, input_layouts)
        self.cursor, self.record = layouts(self.graphs)
        self.module = Module()
        all_layouts = [*input_layouts, *program.output_layouts]
        with Routine(self.module, len(all_layouts) + 2) as self.sweep:
            *pointers, cursor, tape = self.sweep.arguments
            shapes_only = [tuple(None if isinstance(n, str) else n for n in x) for x in all_layouts]
            *inputs, values, report = map(Block.over, pointers, shapes_only)
            kind = AdaptiveSweep if isinstance(program.method, Adaptive) else Sweep
            sweep = kind(
                self.graphs, self.named(inputs), (values, report), cursor, tape if taped else None
            )
            sweep.write()
            flow.finish(sweep.written.value)

    def named(self, blocks: Sequence[Block]) -> dict[str, Block]:
        return dict(zip(self.program.names, blocks, strict=False))

    def run(self, inputs: Mapping[str, Block], *pointers: Value) -> Value:
        return self.sweep(*(block.pointer for block in inputs.values()), *pointers)

    def has_ended(self, cursor: Value) -> Any:
        return self.cursor.get(cursor, "subject") >= self.cursor.get(cursor, "n_subjects")

    def solve(self, *blocks: Block) -> None:
        """The tape begins with its number of records, which is negative if they did not fit."""
        inputs, (values, report, *tape) = self.named(blocks), blocks[len(self.program.names) :]
        fill(values, math.nan)
        cursor = ir.allocate(self.cursor.size)
        capacity = (self.program.tape_size - 1) // self.record.size
        rewind(self.graphs, cursor, inputs, capacity)
        records = ir.offset(tape[0].pointer, 1) if tape else NULL
        n_pieces = Variable(0)
        with flow.loop() as leave_if:
            written = self.run(inputs, values.pointer, report.pointer, cursor, records)
            if tape:
                tape[0][0] = ir.select(n_pieces.value > 0, -1, written)
            n_pieces.value += 1
            leave_if(self.has_ended(cursor) if tape else True)

    def gradient(self, wanted: Sequence[str], has_tape: bool, *blocks: Block) -> None:
        inputs, (cotangent, *rest) = self.named(blocks), blocks[len(self.program.names) :]
        gradients = dict(zip(wanted, rest[has_tape:], strict=True))
        for block in gradients.values():
            fill(block, 0.0)
        records = Variable(ir.offset(rest[0].pointer, 1) if has_tape else NULL)
        n_records = Variable(ir.index(rest[0].at(0)) if has_tape else -1)
        memory, checkpoints, n_checkpoints = Variable(NULL), Variable(NULL), Variable(0)
        capacity = max(_PIECE // self.record.size, _LEAST_RECORDS)

        def sweep_from(cursor: Value) -> None:
            values = ir.offset(memory.value, capacity * self.record.size)
            report = ir.offset(values, _n_entries(cotangent))
            n_records.value = self.run(inputs, values, report, cursor, memory.value)

        def checkpoint() -> Value:
            return ir.offset(checkpoints.value, n_checkpoints.value * self.cursor.size)

        with when(n_records.value < 0):
            cursor = ir.allocate(self.cursor.size)
            rewind(self.graphs, cursor, inputs, capacity)
            outputs = _n_entries(cotangent) + 3 * self.cursor.get(cursor, "n_subjects")
            records.value = memory.value = reserve(capacity * self.record.size + outputs)
            with flow.loop() as leave_if:
                checkpoints.value = reserve(
                    (n_checkpoints.value + 1) * self.cursor.size, checkpoints.value
                )
                _copy(checkpoint(), cursor, self.cursor.size)
                sweep_from(cursor)
                leave_if(self.has_ended(cursor))
                n_checkpoints.value += 1

        reverse = Reverse(self.graphs, inputs, cotangent, gradients)
        with flow.loop() as leave_if:
            reverse.write(records.value, n_records.value)
            leave_if(n_checkpoints.value <= 0)
            n_checkpoints.value -= 1
            sweep_from(checkpoint())
        for pointer in (memory, checkpoints):
            ir.call("void", "free", pointer.value)


@cache
@in_float64
def compile_kernels(
    program: Program, inputs: tuple[Layout, ...], wanted: tuple[str, ...], taped: bool
) -> dict[str, int]:
    """The addresses of "solve" and, if any inputs' gradients are `wanted`, of "gradient".

    If `taped`, the first leaves a tape for the second.
    """
    writer = _Writer(program, inputs, taped=bool(wanted))
    tape: list[Layout] = [(program.tape_size,)] * taped
    if taped or not wanted:
        export(writer.module, "solve", inputs, [*program.output_layouts, *tape], writer.solve)
    if wanted:
        export(
            writer.module,
            "gradient",
            [*inputs, program.output_layouts[0], *tape],
            [inputs[program.names.index(name)] for name in wanted],
            lambda *blocks: writer.gradient(wanted, taped, *blocks),
        )
    return jit.load(writer.module)
