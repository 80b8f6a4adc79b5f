"""Differentiable solves of a symmetric positive definite system, with one factorisation."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pymc_probnum.backends.numba_op import NumbaOp

from . import cholesky
from .sparse_ops import Outer, Pattern, indices
from .tiling import Tiling


class Factorise(NumbaOp):
    """The Cholesky factor, an array like any other. `CholeskySolve` accounts for its gradient."""

    __props__ = ("length",)
    gufunc_signature = "(f),(s),(t),(p),(p),(p),(e)->(l)"
    kernel = cholesky.factorise
    n_differentiable = 0

    def __init__(self, length: int) -> None:
        self.length = length

    def output_shape(self, *shapes: Any) -> tuple[Any, ...]:
        return (self.length,)


class CholeskySolve(NumbaOp):
    """The rows `x[k]` with `A x[k] = loads[k] + C x[k - 1]`, zero where a value is prescribed.

    The last inputs are the pattern, the entries of `A` and of `C`, and the loads. If `C` has no
    entries, the rows are separate problems. The adjoint is the same solve in reverse order.
    """

    gufunc_signature = "(f),(s),(t),(l),(p),(p),(e),(c),(k,n)->(k,n)"
    kernel = cholesky.solve
    n_differentiable = 3
    is_solver = True

    def output_shape(self, *shapes: Any) -> tuple[Any, ...]:
        return tuple(shapes[-1])

    def gradients(self, inputs: Any, output: Any, cotangent: Any) -> list[TensorVariable]:
        *_, rows, columns, _, coupling, _ = inputs
        if coupling.type.shape == (0,):
            adjoint, coupling_bar = self(*inputs[:-1], cotangent), pt.constant(np.empty(0))
        else:
            adjoint = self(*inputs[:-1], cotangent[::-1])[::-1]
            coupling_bar = Outer()(rows, columns, adjoint[1:], output[:-1])
        return [Outer()(rows, columns, -adjoint, output), coupling_bar, adjoint]


class System:
    """The unknowns of a pattern, numbered so that its matrices are cheap to factorise.

    Args:
        pattern: Where the matrices are not zero.
        free: The degrees of freedom whose values are not prescribed.
        locations: The coordinates of all degrees of freedom.
    """

    def __init__(self, pattern: Pattern, free: np.ndarray, locations: np.ndarray) -> None:
        self.pattern, self.tiling = pattern, Tiling.cheapest(pattern, free, locations)

    def solve(
        self, entries: TensorVariable, loads: TensorVariable, coupling: Any = None
    ) -> TensorVariable:
        """See `CholeskySolve`.

        It gives NaN if the matrix is not positive definite, or if rounding spoils the solution.
        """
        coupling = np.empty(0) if coupling is None else coupling
        return CholeskySolve()(
            *self._tiles(), self.factor(entries), *self._ends(), entries, coupling, loads
        )

    def factor(self, entries: TensorVariable) -> TensorVariable:
        layout = *self._tiles(), indices(self.tiling.targets), *self._ends()
        return Factorise(self.tiling.length)(*layout, entries)

    def _tiles(self) -> list[TensorVariable]:
        return [indices(x) for x in (self.tiling.order, self.tiling.starts, self.tiling.columns)]

    def _ends(self) -> list[TensorVariable]:
        return [indices(self.pattern.rows), indices(self.pattern.columns)]
