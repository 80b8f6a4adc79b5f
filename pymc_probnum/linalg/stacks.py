"""Products and solves for many problems at once, with a matrix that may differ at each step.

Arrays are `(step, problem, unknown)`. As in `sparse_ops`, gradients are made of the same Ops.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pymc_probnum.backends.numba_op import NumbaOp

from . import lanes
from .sparse_ops import Pattern, indices
from .sparse_solve import System


class StackMultiply(NumbaOp):
    """`x[k] @ A[which[k]]`, for a stack of symmetric matrices."""

    gufunc_signature = "(p),(p),(k),(m,e),(k,w,n)->(k,w,n)"
    kernel = lanes.multiply
    n_differentiable = 2

    def output_shape(self, *shapes: Any) -> tuple[Any, ...]:
        return tuple(shapes[-1])

    def gradients(self, inputs: Any, output: Any, cotangent: Any) -> list[TensorVariable]:
        *layout, entries, x = inputs
        return [_outer(layout, entries, cotangent, x), self(*layout, entries, cotangent)]


class StackOuter(NumbaOp):
    """The derivative of `sum(x * StackMultiply(A, y))` with respect to the entries of `A`."""

    __props__ = ("shape",)
    gufunc_signature = "(p),(p),(k),(h),(k,w,n),(k,w,n)->(m,e)"
    kernel = lanes.outer
    n_differentiable = 2

    def __init__(self, shape: tuple[int, int]) -> None:
        self.shape = shape

    def output_shape(self, *shapes: Any) -> tuple[Any, ...]:
        return self.shape

    def gradients(self, inputs: Any, output: Any, cotangent: Any) -> list[TensorVariable]:
        *layout, _, x, y = inputs
        return [StackMultiply()(*layout, cotangent, other) for other in (y, x)]


def _outer(layout: list[Any], entries: Any, x: Any, y: Any) -> TensorVariable:
    """`layout` is the pattern, and which matrix each step takes."""
    shape = entries.type.shape
    return StackOuter(shape)(*layout, indices(shape[:1]), x, y)


class StackSolve(NumbaOp):
    """The `x[k]` with `A[k] x[k] = loads[k] + C[k] x[k - 1]`, zero where a value is prescribed.

    The inputs are a tiling, the first matrix's factor or nothing, the pattern, which `A` and which
    `C` each step takes, the two stacks, and the loads. Each matrix is factorised when it is first
    needed. The adjoint does that again, since fresh memory for all factors would cost as much.
    """

    gufunc_signature = "(f),(s),(t),(p),(l),(p),(p),(k),(k),(m,e),(c,e),(k,w,n)->(k,w,n)"
    kernel = lanes.march
    n_differentiable = 3
    is_solver = True

    def output_shape(self, *shapes: Any) -> tuple[Any, ...]:
        return tuple(shapes[-1])

    def gradients(self, inputs: Any, output: Any, cotangent: Any) -> list[TensorVariable]:
        *layout, which, coupled, entries, couplings, _ = inputs
        # The adjoint of step k is coupled to that of step k + 1 by C[k + 1].
        backwards = which[::-1], pt.roll(coupled[::-1], 1)
        adjoint = self(*layout, *backwards, entries, couplings, cotangent[::-1])[::-1]
        pattern, couplings_bar = layout[-2:], pt.zeros_like(couplings)
        if couplings.type.shape[0]:
            couplings_bar = _outer([*pattern, coupled[1:]], couplings, adjoint[1:], output[:-1])
        return [-_outer([*pattern, which], entries, adjoint, output), couplings_bar, adjoint]


@dataclass(frozen=True, eq=False)
class Stack:
    """A matrix for each step.

    Attributes:
        pattern: Where they are not zero.
        entries: A row for each different matrix.
        which: The row that each step takes.
    """

    pattern: Pattern
    entries: TensorVariable
    which: Any

    @property
    def is_single(self) -> bool:
        return self.entries.type.shape[0] == 1

    def at(self, steps: Any) -> "Stack":
        """The matrices of a slice of the steps, or of those whose numbers are in a tensor."""
        which = self.which if isinstance(steps, slice) else indices(self.which)
        return Stack(self.pattern, self.entries, which[steps])

    def _inputs(self) -> tuple[TensorVariable, TensorVariable]:
        shape = self.entries.type.shape[0], self.pattern.n_entries
        which = indices(self.which) if isinstance(self.which, np.ndarray) else self.which
        return which, pt.specify_shape(self.entries, shape)

    def multiply(self, x: TensorVariable) -> TensorVariable:
        """`x` may have one row for all steps, and so may the result."""
        pattern, (steps, width, size) = self.pattern, x.type.shape
        if self.is_single and width == 1:
            return pattern.multiply(self.entries[0], x[:, 0])[:, None]
        if self.is_single and steps == 1:
            return pattern.multiply(self.entries[0], x[0])[None]
        which, entries = self._inputs()
        x = pt.broadcast_to(x, (which.type.shape[0], width, size))
        return StackMultiply()(indices(pattern.rows), indices(pattern.columns), which, entries, x)

    def solve(
        self, system: System, loads: TensorVariable, coupling: "Stack | None" = None
    ) -> TensorVariable:
        """See `StackSolve`. It gives NaN where `System.solve` does."""
        is_steady = self.is_single and (coupling is None or coupling.is_single)
        if is_steady and loads.type.shape[1] == 1:
            carried = coupling and coupling.entries[0]
            return system.solve(self.entries[0], loads[:, 0], carried)[:, None]
        tiling, pattern = system.tiling, self.pattern
        layout = tiling.order, tiling.starts, tiling.columns, tiling.targets
        factor = system.factor(self.entries[0]) if self.is_single else np.empty(0)
        which, entries = self._inputs()
        coupled, couplings = coupling._inputs() if coupling else (which, entries[:0])
        fixed = *map(indices, layout), factor, indices(pattern.rows), indices(pattern.columns)
        return StackSolve()(*fixed, which, coupled, entries, couplings, loads)
