"""Ops whose kernel is generated code."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pytensor.tensor as pt
from numba.core.compiler_lock import global_compiler_lock
from pytensor.graph import Apply

from pymc_probnum.compiler import flow, foreign, ir
from pymc_probnum.compiler.ir import INDEX, POINTER, Module, Routine
from pymc_probnum.compiler.memory import Block

from . import interrupts, runtime
from .native_op import NativeOp
from .runtime import Outcome

# For each axis: its length, or the name of a length that is only known when the kernel runs.
type Layout = tuple[int | str, ...]


def export(
    module: Module,
    name: str,
    inputs: Sequence[Layout],
    outputs: Sequence[Layout],
    body: Callable,
    otherwise: Callable[[Any], int] | None = None,
) -> None:
    """Write a kernel, whose work `body` writes given a Block for each input and output.

    If that ends with `Outcome.DECLINED`, the kernel at the address `otherwise(given)` does the
    work, for what the module is loaded with. It is compiled on first need.
    """
    axes = [axis for layout in inputs for axis in layout]
    with Routine(module, 1 + len(inputs) + len(outputs)) as work:
        lengths, *pointers = work.arguments
        named: dict[int | str, Any] = {
            axis: ir.load(ir.offset(lengths, i), INDEX)
            for i, axis in enumerate(axes)
            if isinstance(axis, str)
        }
        shapes = [tuple(named.get(axis, axis) for axis in layout) for layout in [*inputs, *outputs]]
        body(*map(Block.over, pointers, shapes))
    with Routine(module, 2, export_as=name) as kernel:
        buffers, lengths = kernel.arguments
        _check_lengths(axes, lengths)
        interrupts.begin_watch()
        memory = scratch = reserve(work.scratch + ir.CACHE_LINE) if work.scratch else ir.NULL
        if work.scratch:  # vector loads are faster from the start of a cache line
            past_start = ir.offset(memory, ir.CACHE_LINE)
            scratch = ir.call(POINTER, "llvm.ptrmask.p0.i64", past_start, -8 * ir.CACHE_LINE)
        pointers = [ir.load(ir.offset(buffers, i), POINTER) for i in range(len(pointers))]
        outcome = work.call_with(scratch, lengths, *pointers)
        if work.scratch:
            ir.call("void", "free", memory)
        polled = interrupts.watch_outcome()
        outcome = ir.select(ir.compare("eq", polled, Outcome.DONE), outcome, polled)
        if otherwise is not None:
            with flow.when(ir.compare("eq", outcome, Outcome.DECLINED)):
                _Deferred.finish_with(otherwise, buffers, lengths)
        flow.finish(outcome)


class _Deferred:
    """A kernel that Python compiles when machine code first needs it."""

    def __init__(self, build: Callable[[], int]) -> None:
        self.build = build
        self.table = np.array([0, runtime.address("call_python"), id(self)], np.uintp)
        self.address = self.table.ctypes.data

    def __call__(self, *unused: int) -> None:
        with global_compiler_lock:
            self.table[0] = self.table[0] or self.build()

    @classmethod
    def finish_with(cls, build: Callable[[Any], int], buffers: ir.Value, lengths: ir.Value) -> None:
        table = foreign.external_data(foreign.Late(lambda given: cls(partial(build, given))))
        kernel, call_python, this = (ir.load(ir.offset(table, i), POINTER) for i in range(3))
        with flow.when(~foreign.is_nonzero(kernel)):
            outcome = runtime.call_kernel(call_python, this, ir.NULL, ir.NULL)
            with flow.when(ir.compare("ne", outcome, Outcome.DONE)):
                flow.finish(outcome)
        flow.finish(runtime.call_kernel(ir.load(table, POINTER), ir.NULL, buffers, lengths))


def _check_lengths(axes: Sequence[int | str], lengths: ir.Value) -> None:
    first_seen: dict[str, ir.Value] = {}
    for i, axis in enumerate(axes):
        length = ir.load(ir.offset(lengths, i), INDEX)
        expected = first_seen.setdefault(axis, length) if isinstance(axis, str) else axis
        with flow.when(ir.compare("ne", length, expected)):
            flow.finish(Outcome.REFUSED if isinstance(axis, str) else Outcome.OTHER_SHAPES)


def reserve(doubles: Any, earlier: ir.Value = ir.NULL) -> ir.Value:
    """Heap memory, grown from `earlier`, to be freed; the kernel is refused if there is none."""
    pointer = ir.call(POINTER, "realloc", earlier, doubles * 8)
    with flow.when(~foreign.is_nonzero(pointer)):
        flow.finish(Outcome.REFUSED)
    return pointer


class KernelOp(NativeOp):
    """An Op over float64 tensors, computed by a kernel that is specialised to their shapes."""

    def layouts(self, shapes: Sequence[Any]) -> tuple[list[Layout], list[Layout]]:
        """The layouts of the inputs and outputs, given the inputs' shapes.

        A length in `shapes` may be symbolic, or None; it is passed through untouched.
        """
        raise NotImplementedError

    def kernel(self, inputs: tuple[Layout, ...]) -> int:
        """The address of the kernel for inputs with these layouts."""
        raise NotImplementedError

    def output_shapes(self, shapes: Sequence[Any]) -> list[tuple[Any, ...]]:
        inputs, outputs = self.layouts(shapes)
        named: dict[str, Any] = {}
        for layout, shape in zip(inputs, shapes, strict=True):
            for axis, length in zip(layout, shape, strict=True):
                if isinstance(axis, str) and length is not None:
                    named.setdefault(axis, length)
        return [tuple(named.get(a) if isinstance(a, str) else a for a in axes) for axes in outputs]

    def address(self, shapes: Sequence[Any]) -> int:
        inputs = tuple(self.layouts(shapes)[0])
        if any(None in layout for layout in inputs):  # the first call will show the shapes
            return super().address(shapes)
        with global_compiler_lock:
            return self.kernel(inputs)

    def make_node(self, *inputs: Any) -> Apply:
        return super().make_node(*(pt.as_tensor(x).astype("float64") for x in inputs))

    def evaluate(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        inputs = [np.asarray(x, dtype=float, order="C") for x in arrays]
        shapes = [x.shape for x in inputs]
        outputs = [np.empty(shape) for shape in self.output_shapes(shapes)]
        runtime.run(self.address(shapes), inputs, outputs)
        return outputs
