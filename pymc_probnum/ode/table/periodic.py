"""Periodic steady states as an Op, which calls the time loop for one interval at a time."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from pytensor.gradient import DisconnectedType, NullType, disconnected_type
from pytensor.graph import Apply, Variable
from pytensor.tensor import TensorVariable

from pymc_probnum.backends.kernel_op import KernelOp, Layout, export
from pymc_probnum.compiler import arrays, flow, ir, jit
from pymc_probnum.compiler.memory import Block
from pymc_probnum.ode.definition import Definition
from pymc_probnum.ode.loop.build import KernelWriter
from pymc_probnum.ode.methods import Auto, Method
from pymc_probnum.ode.methods.named import Adaptive
from pymc_probnum.ode.ops import Integrate
from pymc_probnum.ode.program import Program
from pymc_probnum.ode.tracing import in_float64

from .orbit import OrbitSearch

MAX_PERIODIC_STATES = 500  # each costs a gradient of one interval, and the Jacobian is dense
_TAPE_SIZE = 2**18  # doubles, for one interval


def periodic_method(method: Method) -> Adaptive:
    """Solver noise does not reach a steady state, so its error must be negligible."""
    if not isinstance(method, Adaptive):
        return method.refined()
    return method.tightened(np.minimum(method.rtol, Auto().rtol), more_steps=1)


def periodic_states(
    cycles: Definition, sizes: TensorVariable, unsteady: tuple[int, ...]
) -> tuple[TensorVariable, TensorVariable]:
    """The states that the subjects of `cycles` reach if solved again and again, and the report.

    Each has one output, at the end of its interval, and as many jumps as the others.
    """
    assert cycles.jumps is not None and cycles.n_subjects is not None
    node, n_jumps = cycles.integrate()[0].owner, cycles.jumps.subjects.type.shape[0]
    op = PeriodicState(node.op.program, n_jumps // cycles.n_subjects, unsteady)
    state, *_, report = op(*node.inputs, sizes)
    return state, report


class PeriodicState(KernelOp):
    """From a program's inputs and the doses' sizes, to the states, what their gradient needs, and
    the report. With `F` the program's solve,

        d state = gain dF(anchor) + memory dy0
    """

    __props__ = ("program", "n_jumps", "unsteady")
    is_solver = True

    def __init__(self, program: Program, n_jumps: int, unsteady: tuple[int, ...]) -> None:
        self.program, self.n_jumps, self.unsteady = program, n_jumps, unsteady

    def __str__(self) -> str:
        return f"PeriodicState({type(self.program.formula).__name__})"

    def of(self, program: Program) -> "PeriodicState":
        return PeriodicState(program, self.n_jumps, self.unsteady)

    @property
    def is_steady(self) -> np.ndarray:
        return 1.0 - np.isin(np.arange(self.program.n_states), self.unsteady)

    @property
    def output_layouts(self) -> list[Layout]:
        n = self.program.n_states
        state, matrix = ("subjects", n), ("subjects", n, n)
        return [state, state, matrix, matrix, self.program.output_layouts[1]]

    def layouts(self, shapes: Sequence[Any]) -> tuple[list[Layout], list[Layout]]:
        return [*self.program.input_layouts(shapes), ("subjects",)], self.output_layouts

    def kernel(self, inputs: tuple[Layout, ...]) -> int:
        return _kernel(self, inputs)

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        moves = [*(entry.differentiable for entry in self.program.inputs), False]
        return [[flag, False, False, False, False] for flag in moves]

    def pullback(self, inputs: list, outputs: list, cotangents: list) -> list[Variable]:
        (_, anchor, gain, memory, _), (state_bar, *_) = outputs, cotangents
        if isinstance(state_bar.type, DisconnectedType):
            return [disconnected_type() for _ in inputs]
        steady_bar = (state_bar * self.is_steady)[:, :, None]
        y0_bar, *others = Integrate(self.program).pullback(
            [anchor, *inputs[1:-1]], [], [(steady_bar * gain).sum(axis=1)]
        )
        if not isinstance(y0_bar.type, NullType):
            held = (1 - self.is_steady) * (state_bar + y0_bar) if self.unsteady else 0
            y0_bar = (steady_bar * memory).sum(axis=1) + held
        return [y0_bar, *others, disconnected_type()]


@cache
def _kernel(op: PeriodicState, layouts: tuple[Layout, ...]) -> int:
    return jit.load(_written(op.of(op.program.form), layouts), op.program)["search"]


@cache
@in_float64
def _written(op: PeriodicState, layouts: tuple[Layout, ...]) -> ir.Module:
    program = replace(op.program, tape_size=_TAPE_SIZE)
    writer = KernelWriter(program, layouts[:-1], wanted=["y0"])

    def share(name: str, layout: Layout, block: Block, subject: Any) -> Block:
        """One subject's part of an input, as that of a batch of one."""
        if not (layout and isinstance(layout[0], str)):
            return block
        n = op.n_jumps if layout[0] == "jumps" else 1
        part = Block.over(block[subject * n].pointer, (n, *block.shape[1:]))
        if not name.endswith("_queue"):
            return part
        first = arrays.settled([ir.real(subject * n), ir.real(subject), 0.0])
        return arrays.copied(arrays.elementwise(lambda x, offset: x - offset, part, first))

    def body(*blocks: Block) -> None:
        (*inputs, sizes), outputs = blocks[: len(layouts)], blocks[len(layouts) :]
        for i in flow.count(sizes.shape[0]):
            named = zip(program.by_name, layouts, inputs, strict=False)
            own = {name: share(name, layout, block, i) for name, layout, block in named}
            search = OrbitSearch(writer, own, sizes.at(i), op.is_steady)
            search.write([block[i] for block in outputs])

    def when_stiff(loaded: Program) -> int:
        return _kernel(op.of(loaded.when_stiff()), layouts)

    otherwise = None if program.stiff_formula is None else when_stiff
    export(writer.module, "search", layouts, op.output_layouts, body, otherwise)
    return writer.module
