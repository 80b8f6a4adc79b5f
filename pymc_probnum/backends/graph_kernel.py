"""A whole graph, solves included, as one kernel.

That takes a fraction of the time that Numba needs to compile it, and allocates memory only once.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numba.core.compiler_lock import global_compiler_lock
from pytensor import scalar as ps
from pytensor.compile.mode import Mode
from pytensor.graph import Apply, Constant, FunctionGraph, Variable, ancestors
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import Elemwise

from pymc_probnum.compiler import arrays, flow, foreign, ir, jit
from pymc_probnum.compiler.arrays import Array
from pymc_probnum.compiler.ir import POINTER, Module, Routine, Unsupported, Value
from pymc_probnum.compiler.lowering import GeneratedOp, lower
from pymc_probnum.compiler.memory import Block, table
from pymc_probnum.compiler.special import call_special, is_special

from . import runtime
from .kernel_op import KernelOp, export
from .native_op import NativeOp
from .runtime import Outcome

# The rewrites for a graph that is to be lowered, which fuses loops and reuses memory by itself.
LOWERED = Mode("py", "fast_run").excluding(
    "fusion", "local_pow_to_nested_squaring", "inplace", "BlasOpt", "cxx_only"
)

_MAX_SCRATCH = 2**22  # doubles; malloc maps a larger block afresh for every call


def has_only_kernels(graphs: Sequence[Variable]) -> bool:
    """Whether every native Op is one that a `GraphKernel` can call. It is quick to ask first."""
    ops = [var.owner.op for var in ancestors(graphs) if var.owner]
    cores = [op.core_op if isinstance(op, Blockwise) else op for op in ops]
    pairs = zip(ops, cores, strict=True)
    return all(isinstance(op, KernelOp) for op, core in pairs if isinstance(core, NativeOp))


class GraphKernel:
    """Writes and loads a graph whose inputs have these `shapes`, or raises `Unsupported`.

    Every input and output is held as float64. An assertion that fails gives NaN.

    Args:
        add_entry: Exports a routine called "entry", given this kernel and its module.

    Attributes:
        output_shapes: Those of the outputs.
        entry: The address of that routine.
    """

    def __init__(
        self,
        graph: FunctionGraph,
        shapes: Sequence[tuple[int, ...]],
        add_entry: Callable[["GraphKernel", Module], None] | None = None,
    ) -> None:
        self._lengths = [n for shape in shapes for n in shape]
        self._input_shapes, module = list(shapes), Module()
        with global_compiler_lock:
            try:
                work = self._write(module, _with_calls(graph))
            except (ValueError, IndexError, AssertionError) as misfit:  # PyTensor explains these
                raise Unsupported("shapes that do not fit") from misfit
            if work.scratch > _MAX_SCRATCH:
                raise Unsupported("a graph with large intermediate results")

            def body(*blocks: Block) -> None:
                flow.finish(work(*(block.pointer for block in blocks)))

            export(module, "graph", shapes, self.output_shapes, body)
            if add_entry is not None:
                add_entry(self, module)
            addresses = jit.load(module)
        self._address, self.entry = addresses["graph"], addresses.get("entry")

    def _write(self, module: Module, graph: FunctionGraph) -> Routine:
        n = len(graph.inputs)
        with Routine(module, n + len(graph.outputs)) as work:
            blocks = map(Block.over, work.arguments, self._input_shapes)
            given = dict(zip(graph.inputs, map(arrays.snapshot, blocks), strict=True))
            # Data stay out of the code, so that other values find it in the cache.
            given |= {x: arrays.snapshot(table(x.data)) for x in _short_data(graph)}
            results = lower(graph.outputs, given)
            for pointer, result in zip(work.arguments[n:], results, strict=True):
                arrays.assign(Block.over(pointer, result.shape), result)
        self.output_shapes = [tuple(map(int, result.shape)) for result in results]
        return work

    def write_call(self, *pointers: Value) -> Value:
        """In its own module, from a pointer to each input and output. Gives the `Outcome`."""
        return _call(Value("@graph", POINTER), pointers, self._lengths)

    def __call__(self, *inputs: np.ndarray) -> list[np.ndarray]:
        outputs = [np.empty(shape) for shape in self.output_shapes]
        runtime.run(self._address, [np.asarray(x, float, order="C") for x in inputs], outputs)
        return outputs


def _call(kernel: Value, pointers: Sequence[Value], lengths: Sequence[int]) -> Value:
    buffers = ir.allocate(len(pointers))
    for i, pointer in enumerate(pointers):
        ir.store(ir.offset(buffers, i), pointer)
    words = foreign.external_data(np.array(lengths, np.int64))
    return runtime.call_kernel(kernel, ir.NULL, buffers, words)


def _short_data(graph: FunctionGraph) -> list[Variable]:
    """Long arrays are read from tables in any case, and a single number may be an exponent."""
    return [
        var
        for var in ancestors(graph.outputs)
        if isinstance(var, Constant) and isinstance(var.data, np.ndarray)
        if var.data.dtype.kind == "f" and var.data.size > 1 and arrays.is_small(var.data.shape)
    ]


class _Replacement(GeneratedOp):
    """Takes the place of a node that no rule lowers."""

    def __init__(self, node: Apply) -> None:
        self.op, self.types = node.op, [var.type for var in node.outputs]

    def make_node(self, *inputs: Variable) -> Apply:
        return Apply(self, inputs, [kind() for kind in self.types])


class _KernelCall(_Replacement):
    def lower(self, arguments: list[Array], used: list[bool]) -> list[Array]:
        shapes = [tuple(map(int, x.shape)) for x in arguments]
        inputs = [arrays.packed(arrays.in_memory(x)) for x in arguments]
        outputs = [Block.new(shape) for shape in self.op.output_shapes(shapes)]
        address = foreign.external_data(np.array([self.op.address(shapes)], np.uintp))
        pointers = [block.pointer for block in [*inputs, *outputs]]
        outcome = _call(ir.load(address, POINTER), pointers, [n for x in shapes for n in x])
        with flow.when(flow.rarely(ir.compare("ne", outcome, Outcome.DONE))):
            flow.finish(outcome)
        return [*map(arrays.snapshot, outputs)]


class _SpecialCall(_Replacement):
    def lower(self, arguments: list[Array], used: list[bool]) -> list[Array]:
        scalar_op = getattr(self.op, "scalar_op", self.op)
        return [arrays.elementwise(lambda *x: call_special(scalar_op, x), *arguments)]


def _with_calls(graph: FunctionGraph) -> FunctionGraph:
    graph = graph.clone()
    for node in graph.toposort():
        op = node.op.scalar_op if isinstance(node.op, Elemwise) else node.op
        if isinstance(op, KernelOp):
            call: _Replacement = _KernelCall(node)
        elif isinstance(op, ps.ScalarOp) and is_special(op):
            call = _SpecialCall(node)
        else:
            continue
        graph.replace_all(zip(node.outputs, call.make_node(*node.inputs).outputs, strict=True))
    return graph
