"""Differentiable solves of a symmetric positive definite system, with one factorisation.

Narrow systems use the native envelope factorisation, and the rest SciPy's SuperLU.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Apply
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_and_cache_key
from pytensor.tensor import TensorVariable
from scipy import sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee
from scipy.sparse.linalg import SuperLU, splu

from pymc_probnum.backends.numba_op import NumbaOp

from . import envelope
from .ordering import nested_dissection
from .sparse_ops import Multiply, Outer, Pattern, indices

MAX_ENVELOPE_BYTES = 400e6  # past this, SuperLU needs much less memory


class Factorise(NumbaOp):
    """The envelope factor. `CholeskySolve` accounts for its gradient."""

    __props__ = ("length",)
    gufunc_signature = "(f),(s),(e),(e)->(l)"
    kernel = envelope.factorise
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

    gufunc_signature = "(f),(s),(l),(e),(e),(e),(c),(k,n)->(k,n)"
    kernel = envelope.solve
    n_differentiable = 3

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


class SparseSolve(CholeskySolve):
    """The same by SuperLU, whose factor is no array: each thread keeps its latest for reuse."""

    gufunc_signature = "(f),(e),(e),(e),(c),(k,n)->(k,n)"
    __props__ = ("system",)

    def __init__(self, system: "System") -> None:
        self.system = system

    def __str__(self) -> str:
        return "SparseSolve"

    def run(self, *arrays: np.ndarray) -> np.ndarray:
        order, rows, columns, entries, coupling, loads = arrays
        factor = self.system.sparse_factor(entries)
        out = np.zeros(loads.shape)
        for step, load in enumerate(loads):
            if step and len(coupling):
                load = load + Multiply().run(rows, columns, coupling, out[step - 1 : step])[0]
            out[step, order] = np.nan if factor is None else factor.solve(load[order])
        return out


# Numba would copy whatever an object-mode block refers to into the machine code.
_COMPILED: weakref.WeakValueDictionary[int, SparseSolve] = weakref.WeakValueDictionary()


def _run_compiled(key: int, arrays: tuple[np.ndarray, ...]) -> np.ndarray:
    return _COMPILED[key].run(*arrays)


@register_funcify_and_cache_key(SparseSolve)
def _numba_sparse_solve(op: SparseSolve, node: Apply, **_: Any) -> tuple[Callable, None]:
    _COMPILED[key := id(op)] = op

    @numba_njit
    def call(*arrays: np.ndarray) -> np.ndarray:
        with numba.objmode(out="float64[:, ::1]"):
            out = _run_compiled(key, arrays)
        return out

    call.op = op  # alive for as long as the code is
    return call, None


class System:
    """The unknowns of a pattern, numbered so that its matrices are cheap to factorise.

    Args:
        pattern: Where the matrices are not zero.
        free: The degrees of freedom whose values are not prescribed.
        locations: The coordinates of all degrees of freedom.
        is_definite: Whether every finite matrix that will be solved is positive definite.
    """

    def __init__(
        self, pattern: Pattern, free: np.ndarray, locations: np.ndarray, is_definite: bool
    ) -> None:
        self.pattern, self.is_definite = pattern, is_definite
        # Sweeping along an axis beats Cuthill-McKee on grids, and loses on most other meshes.
        x = locations[:, free]
        x = np.round((x - locations[:, :1]) / np.ptp(locations, axis=1, keepdims=True), 9)
        orders = [free[np.lexsort(np.roll(x, axis, 0))] for axis in range(len(x))]
        graph = pattern.graph()[free][:, free]
        if len(free):
            orders.append(free[reverse_cuthill_mckee(graph, symmetric_mode=True)])
        layouts = ((order, *envelope.layout(len(free), *self._ends(order))) for order in orders)
        self.order, self.starts, self.targets = min(
            layouts, key=lambda layout: np.sum(np.diff(layout[1]) ** 2)
        )
        self.length = envelope.TILE * (int(self.starts[-1]) + 1)
        self.is_narrow = 8 * self.length <= MAX_ENVELOPE_BYTES
        self._factors: dict[int, tuple[np.ndarray, SuperLU | None]] = {}
        if not self.is_narrow:
            self.order = free[nested_dissection(graph, locations[:, free])]
            # Which entry goes where in the whole matrix, counted from 1 so that none is dropped.
            numbers = np.arange(1, len(pattern.rows) + 1, dtype="int32")
            half = sparse.csc_array((numbers, self._ends(self.order)), [len(free) + 1] * 2)
            self._sources = half.maximum(half.T)[:-1, :-1].sorted_indices()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_factors": {}}

    def _ends(self, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each entry's row and column in the new numbering; prescribed values come last."""
        position = np.full(self.pattern.size, len(order))
        position[order] = np.arange(len(order))
        return position[self.pattern.rows], position[self.pattern.columns]

    def solve(
        self, entries: TensorVariable, loads: TensorVariable, coupling: Any = None
    ) -> TensorVariable:
        """See `CholeskySolve`. A matrix that is not positive definite gives NaN."""
        order, pattern = indices(self.order), self.pattern
        coupling = np.empty(0) if coupling is None else coupling
        problem = indices(pattern.rows), indices(pattern.columns), entries, coupling, loads
        if not self.is_narrow:
            return SparseSolve(self)(order, *problem)
        factor = Factorise(self.length)(order, self.starts, indices(self.targets), entries)
        return CholeskySolve()(order, self.starts, factor, *problem)

    def sparse_factor(self, entries: np.ndarray) -> SuperLU | None:
        # Not threading.local: Python forgets nutpie's threads between two calls.
        thread = threading.get_ident()
        if thread not in self._factors or not np.array_equal(self._factors[thread][0], entries):
            self._factors.pop(thread, None)  # never hold two at once
            self._factors[thread] = entries.copy(), self._superlu(entries)
        return self._factors[thread][1]

    def _superlu(self, entries: np.ndarray) -> SuperLU | None:
        if not np.isfinite(entries).all():
            return None
        whole = np.where(self.pattern.rows == self.pattern.columns, 2 * entries, entries)
        sources = self._sources
        matrix = sparse.csc_array((whole[sources.data - 1], sources.indices, sources.indptr))
        try:
            factor = splu(
                matrix,
                permc_spec="NATURAL",
                diag_pivot_thresh=0,
                relax=1,
                panel_size=4,  # narrower than the default, which suits the supernodes of a mesh
                options={"SymmetricMode": True, "Equil": False},
            )
        except RuntimeError:  # exactly singular
            return None
        if self.is_definite:  # reading the pivots copies the whole factor
            return factor
        pivots = factor.U.diagonal()[factor.perm_c]
        return factor if np.all(pivots > envelope.SMALLEST_PIVOT * abs(matrix.diagonal())) else None
