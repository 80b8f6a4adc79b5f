"""Runs a graph that cannot be lowered through PyTensor's own Numba code."""

from collections.abc import Sequence

import numba
import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile.mode import get_mode
from pytensor.graph import Apply, FunctionGraph, Op, Variable
from pytensor.graph.op import HasInnerGraph
from pytensor.link.numba.cache import compile_numba_function_src
from pytensor.link.numba.dispatch.basic import numba_njit
from pytensor.raise_op import CheckAndRaise
from pytensor.scan.op import Scan
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.subtensor import (
    AdvancedIncSubtensor,
    AdvancedSubtensor,
    IncSubtensor,
    Subtensor,
    unflatten_index_variables,
)

from . import flow, foreign, ir, python_api
from .arrays import assign
from .memory import Block

_COST = 2**20  # unknown, so taken as high: Ctrl-C is then looked for every few hundred calls
_PYTHON_RAISED = -1  # Numba's status for an exception from object mode


def call_through_numba(
    inputs: Sequence[Variable], outputs: Sequence[Variable], pointers: Sequence[ir.Value]
) -> None:
    """Write a call of the graph, given a pointer to each input and then to each output.

    If the graph raises, the outputs are NaN.
    """
    # A Numba function returns a status, and first takes room for its result and its exception.
    name = foreign.external(_NumbaGraph(inputs, outputs))
    status = ir.call(ir.INT32, name, ir.allocate(1), ir.allocate(1), *pointers)
    ir.active().hidden_cost += _COST
    with flow.when(flow.rarely(foreign.is_nonzero(status))):
        for var, pointer in zip(outputs, pointers[len(inputs) :], strict=True):
            assign(Block.over(pointer, var.type.shape), np.array(np.nan))
        with flow.when(foreign.is_equal(status, _PYTHON_RAISED)):
            python_api.clear_exception()


class _NumbaGraph:
    """A graph as a compiled function of pointers."""

    def __init__(self, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> None:
        graph = _with_checked_indices(FunctionGraph(inputs, outputs))
        mode = get_mode("NUMBA").excluding("shape_unsafe")
        run = pytensor.function(graph.inputs, graph.outputs, mode=mode, on_unused_input="ignore")
        names = [f"p{i}" for i in range(len(inputs) + len(outputs))]
        views = [
            f"carray({name}, {tuple(map(int, var.type.shape))})"
            for name, var in zip(names, [*inputs, *outputs], strict=True)
        ]
        copies = [f"{view}[...] = results[{i}]" for i, view in enumerate(views[len(inputs) :])]
        source = (
            f"def call({', '.join(names)}):\n"
            f"    results = graph({', '.join(views[: len(inputs)])})\n"
            f"    {'; '.join(copies)}\n"
            "    return 0"
        )
        scope = {"graph": run.vm.jit_fn, "carray": numba.carray}
        function = numba_njit(compile_numba_function_src(source, "call", scope))
        pointers = (numba.types.CPointer(numba.float64),) * len(names)
        function.compile(pointers)
        self.code = function.overloads[pointers]
        self.address = self.code.library.get_pointer_to_function(self.code.fndesc.llvm_func_name)


_INDEXING = (Subtensor, IncSubtensor, AdvancedSubtensor, AdvancedIncSubtensor)
_in_range = CheckAndRaise(IndexError, "An index is out of range.")


def _with_checked_indices(graph: FunctionGraph) -> FunctionGraph:
    """Numba checks few bounds, so put a check on every index, in inner graphs too."""
    for node in graph.toposort():
        is_batched = isinstance(node.op, Blockwise)
        core = node.op.core_op if is_batched else node.op
        if isinstance(core, _INDEXING):
            _check_indices(graph, node, core, node.op.batch_ndim(node) if is_batched else 0)
        if isinstance(node.op, Scan):  # each step takes a row of every sequence
            n_steps, lengths = node.inputs[0], [x.shape[0] for x in node.op.outer_seqs(node.inputs)]
            fits = (pt.stack([n_steps, *lengths]) >= n_steps).all()
            graph.change_node_input(node, 0, _in_range(n_steps, fits), import_missing=True)
        if isinstance(core, HasInnerGraph) and hasattr(core, "clone_with_inner_graph"):
            op: Op = core.clone_with_inner_graph(_with_checked_indices(core.fgraph.unfreeze()))
            op = Blockwise(op, signature=node.op.signature) if is_batched else op
            graph.replace_all(zip(node.outputs, op.make_node(*node.inputs).outputs, strict=True))
    return graph


def _check_indices(graph: FunctionGraph, node: Apply, op: Op, batch_ndim: int) -> None:
    first = 2 if isinstance(op, IncSubtensor | AdvancedIncSubtensor) else 1
    axis, shape = batch_ndim, node.inputs[0].shape
    for position in unflatten_index_variables(range(first, len(node.inputs)), op.idx_list):
        if isinstance(position, slice):  # its bounds are clipped
            axis += 1
            continue
        index = node.inputs[position]
        tensor = pt.as_tensor(index)
        if tensor.dtype == "bool":
            n_axes = tensor.ndim - batch_ndim
            is_valid = pt.eq(tensor.shape[batch_ndim:], shape[axis : axis + n_axes])
        else:
            n_axes, is_valid = 1, (tensor >= -shape[axis]) & (tensor < shape[axis])
        graph.change_node_input(
            node, position, _in_range(index, is_valid.all()), import_missing=True
        )
        axis += n_axes
