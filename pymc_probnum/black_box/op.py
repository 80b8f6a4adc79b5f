"""The Op that calls a black box, for one set of arguments or for many."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Apply, Variable, ancestors
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.replace import _vectorize_node

from pymc_probnum.backends.native_op import NativeOp

from .solves import Result, Solves, Values, failure_message


class BlackBoxOp(NativeOp):
    """Its first input only gives the result's shape; the others are the arguments that vary.

    Every input has `n_batch` leading axes, which broadcast. A solve that fails, or returns another
    shape, gives NaN.
    """

    __props__ = ("solves", "fineness", "n_batch")
    is_solver = True

    def __init__(self, solves: Solves, fineness: Any, n_batch: int = 0) -> None:
        self.solves, self.fineness, self.n_batch = solves, fineness, n_batch

    def __str__(self) -> str:
        return f"BlackBox({self.fineness})"

    def output_shapes(self, shapes: Sequence[Any]) -> list[tuple[Any, ...]]:
        return [tuple(shapes[0])]

    def evaluate(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        outputs = np.full(arrays[0].shape, np.nan)
        for index, _, result in self._solved(arrays):
            if result.outputs is not None and result.outputs.shape == outputs.shape[self.n_batch :]:
                outputs[index] = result.outputs
        return [outputs]

    def failure(self, arrays: Sequence[np.ndarray]) -> str | None:
        """Why the first solve that fails does so."""
        shape = arrays[0].shape[self.n_batch :]
        for _, values, (outputs, failure, _) in self._solved(arrays):
            if outputs is not None and outputs.shape != shape:
                failure = (
                    f"returned shape {outputs.shape}, not {shape}. It must return the outputs at "
                    "the same times or places at any resolution; if pm.Data sets them, pass `shape`"
                )
            if failure:
                return failure_message(self.fineness, values, failure)
        return None

    def _solved(self, arrays: Sequence[np.ndarray]) -> Iterator[tuple[Any, Values, Result]]:
        """Each place in the batch, with its arguments and their result. NaN is not passed on."""
        batch, values = arrays[0].shape[: self.n_batch], arrays[1:]
        if self.n_batch:
            values = [np.broadcast_to(x, batch + x.shape[self.n_batch :]) for x in values]
        # Copies, since a task may outlive the caller's buffers.
        rows = {i: [np.array(x[i]) for x in values] for i in np.ndindex(batch)}
        rows = {i: row for i, row in rows.items() if not any(np.isnan(x).any() for x in row)}
        results = self.solves.get(self.fineness, [*rows.values()])
        return zip(rows, rows.values(), results, strict=True)

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[False], *([True] for _ in node.inputs[1:])]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
        raise NotImplementedError(
            "A Simulator with `args` is a black box, and has no gradient. Use pmp.sample, or "
            "pm.sample with a step that needs none, such as pm.DEMetropolisZ()."
        )


@_vectorize_node.register(BlackBoxOp)
def _vectorize(op: BlackBoxOp, node: Apply, *inputs: Variable) -> Apply:
    """One call for the whole batch, so that its solves can run side by side."""
    gained = [new.ndim - old.ndim for new, old in zip(inputs, node.inputs, strict=True)]
    n_new = max(gained)
    template, *values = (
        pt.shape_padleft(x, n_new - n) for x, n in zip(inputs, gained, strict=True)
    )
    for x in values:
        zeros = pt.zeros(tuple(x.shape)[:n_new], template.dtype)
        template = template + pt.shape_padright(zeros, template.ndim - n_new)
    return BlackBoxOp(op.solves, op.fineness, op.n_batch + n_new).make_node(template, *values)


def has_black_box(outputs: Iterable[Variable]) -> bool:
    """Whether these graphs, or any graphs inside their Ops, call a black box."""
    ops = {var.owner.op for var in ancestors(outputs) if var.owner is not None}
    return any(
        isinstance(op, BlackBoxOp)
        or (isinstance(op, HasInnerGraph) and has_black_box(op.fgraph.outputs))
        for op in ops
    )
