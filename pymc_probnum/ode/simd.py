"""Many solves on one grid at once, one in each vector lane."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import pytensor.tensor as pt
from pytensor.compile import optdb
from pytensor.graph import Apply, FunctionGraph, Variable
from pytensor.graph.rewriting.basic import in2out, node_rewriter
from pytensor.tensor import TensorVariable
from pytensor.tensor.blockwise import Blockwise

from pymc_probnum.backends.kernel_op import KernelOp, Layout, export
from pymc_probnum.compiler import flow, ir, jit
from pymc_probnum.compiler.memory import Block
from pymc_probnum.ode.loop.build import fill, graphs_for
from pymc_probnum.ode.loop.fixed import FixedSweep
from pymc_probnum.ode.loop.vectors import shared_block
from pymc_probnum.ode.methods.controls import FixedGrid

from .ops import Integrate
from .program import Program
from .status import REPORT_COLUMNS
from .tracing import in_float64

_LANES = 16  # more than a register holds, so that independent work hides each step's latency
_MAX_STATES = 12  # a larger state fills the lanes by itself


def _group(block: Block, first: Any) -> Block:
    """The replicas from `first` on, one in each lane. Spare lanes repeat the last."""
    lanes, last = ir.active().module.lanes, block.shape[0] - 1 - first
    if lanes == 1:
        return block[first]
    counting = ir.Value(f"<{', '.join(f'i64 {i}' for i in range(lanes))}>", ir.INDEX, wide=True)
    distances = ir.select(counting < last, counting, last) * block.strides[0]
    return replace(block[first], lanes=distances)


@cache
def _kernel(op: "Ensemble", inputs: tuple[Layout, ...]) -> int:
    return jit.load(_written(Ensemble(op.program.form, op.varies), inputs), op.program)["solve"]


@cache
@in_float64
def _written(op: "Ensemble", inputs: tuple[Layout, ...]) -> ir.Module:
    program = op.program
    single = [layout[varies:] for layout, varies in zip(inputs, op.varies, strict=True)]
    graphs = graphs_for(program, single)

    def body(*blocks: Block) -> None:
        *given, values = blocks
        fill(values, math.nan)
        lanes = ir.active().module.lanes
        for group in flow.count(ir.index((values.shape[0] + (lanes - 1)) / lanes)):
            named = {
                name: _group(block, group * lanes) if varies else block
                for name, block, varies in zip(program.by_name, given, op.varies, strict=True)
            }
            cursor = ir.allocate(FixedSweep.cursor_layout(graphs).size)
            FixedSweep.rewind(graphs, cursor, named, capacity=0)
            report = shared_block(len(REPORT_COLUMNS))
            if program.is_batch:  # nothing reads it, so all subjects write to one row
                report = Block(report.pointer, (None, *report.shape), (0, 1))
            outputs = _group(values, group * lanes), report
            FixedSweep(graphs, named, outputs, cursor, None).write()

    try:
        export(module := ir.Module(_LANES), "solve", inputs, op.output_layouts, body)
    except ir.Unsupported:  # such as pivots or table lookups that differ between lanes
        export(module := ir.Module(), "solve", inputs, op.output_layouts, body)
    return module


class Ensemble(KernelOp):
    """The rows of `Integrate`, where each input that `varies` has a leading axis of replicas."""

    __props__ = ("program", "varies")

    def __init__(self, program: Program, varies: tuple[bool, ...]) -> None:
        self.program, self.varies = program, varies

    @property
    def output_layouts(self) -> list[Layout]:
        return [("replicas", *self.program.output_layouts[0])]

    def layouts(self, shapes: Sequence[Any]) -> tuple[list[Layout], list[Layout]]:
        single = [shape[varies:] for shape, varies in zip(shapes, self.varies, strict=True)]
        pairs = zip(self.program.input_layouts(single), self.varies, strict=True)
        return [("replicas",) * varies + layout for layout, varies in pairs], self.output_layouts

    def kernel(self, inputs: tuple[Layout, ...]) -> int:
        return _kernel(self, inputs)


@node_rewriter([Blockwise])
def _solve_in_lanes(fgraph: FunctionGraph, node: Apply) -> dict[Variable, Variable] | None:
    if not isinstance(node.op.core_op, Integrate) or fgraph.clients[node.outputs[1]]:
        return None
    program, depth = node.op.core_op.program, node.op.batch_ndim(node)
    varies = tuple(not all(x.type.broadcastable[:depth]) for x in node.inputs)
    varying = {entry for entry, flag in zip(program.inputs, varies, strict=True) if flag}
    may_vary = {program.by_name["y0"], program.by_name.get("knots"), *program.parameters}
    shares_grid = isinstance(program.control, FixedGrid) and varying <= may_vary
    if not (varying and shares_grid) or program.observe or program.n_states > _MAX_STATES:
        return None
    batch = [
        next((x.shape[axis] for x in node.inputs if not x.type.broadcastable[axis]), 1)
        for axis in range(depth)
    ]

    def replicas(x: TensorVariable) -> TensorVariable:
        return pt.broadcast_to(x, (*batch, *x.shape[depth:])).reshape((-1, *x.shape[depth:]))

    inputs = [
        x.squeeze(range(depth)) if not flag else x if depth == 1 else replicas(x)
        for x, flag in zip(node.inputs, varies, strict=True)
    ]
    values = Ensemble(program, varies)(*inputs)
    values = values if depth == 1 else values.reshape((*batch, *values.shape[1:]))
    return {node.outputs[0]: node.outputs[0].type.filter_variable(values)}


optdb.register("ode_ensembles", in2out(_solve_in_lanes), "numba", position=1.9)
