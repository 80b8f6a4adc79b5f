"""Brings `M y' = f` into one of the two forms that the solver takes.

Where that is cheap, or the method needs it, the form is `y' = M^-1 f`. Otherwise `M` stays, and
rows are combined until those of `M` are either independent or zero. A zero row is a constraint.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.sparse import as_sparse_variable, structured_dot
from pytensor.tensor import TensorVariable
from scipy import linalg, sparse
from scipy.sparse.csgraph import maximum_bipartite_matching
from scipy.sparse.linalg import splu

from pymc_probnum.compiler.capture import Captured
from pymc_probnum.compiler.sparsity import TooDense, sparsity
from pymc_probnum.inputs import (
    as_tensor,
    current_shape,
    current_value,
    frozen,
    is_fixed,
    is_symbolic,
)
from pymc_probnum.ode.methods import Auto, Method, Rosenbrock

_ALWAYS_INVERTED, _MOST_DENSE = 32, 2000  # states
_RANK_TOLERANCE = 1e-13  # once rows and columns are scaled to 1


def takes_mass(method: Method) -> bool:
    return isinstance(method, Auto | Rosenbrock)


def _times(matrix: Any, x: TensorVariable) -> TensorVariable:
    """`matrix` is sparse, dense, or a diagonal."""
    if sparse.issparse(matrix):
        product = structured_dot(as_sparse_variable(sparse.csr_matrix(matrix)), x[:, None])
        return pt.specify_shape(product[:, 0], x.type.shape)
    return matrix * x if matrix.ndim == 1 else pt.dot(matrix, x)


@dataclass(frozen=True)
class Mass:
    """The equation `matrix y' = combination f`, in which None stands for the identity."""

    matrix: Any = None
    combination: Any = None
    constraints: tuple[int, ...] = ()

    def combined(self, derivative: TensorVariable) -> TensorVariable:
        return derivative if self.combination is None else _times(self.combination, derivative)

    def times(self, z: TensorVariable) -> TensorVariable:
        return _times(self.matrix, z)


NO_MASS = Mass()


def as_mass(value: Any, shape: tuple[int, ...], method: Method) -> Mass:
    if value is None:
        return NO_MASS
    matrix, today = _read(value, shape)
    is_small = today.shape[0] <= _ALWAYS_INVERTED
    zero = np.flatnonzero(np.diff(today.indptr) == 0)
    dependent, rows, columns = ([], [], []) if matrix.ndim == 1 else _dependent_rows(today)
    constraints = tuple(sorted([*zero.tolist(), *dependent]))
    if not constraints and matrix.ndim == 1:
        return Mass(combination=1 / matrix)
    if not constraints and (is_small or not takes_mass(method)):
        # Where parameters make it singular, `solve` gives NaN, and `inv` would raise.
        inverse = pt.linalg.solve(_dense(matrix, "to invert it"), np.eye(today.shape[0]))
        return Mass(combination=_folded(inverse))
    combination = None
    if dependent or (is_small and matrix.ndim == 2):
        matrix = _dense(matrix, "to find its constraints")
    if dependent:
        weights = pt.linalg.solve(matrix[rows][:, columns].T, matrix[dependent][:, columns].T).T
        combination = _folded(
            pt.constant(np.eye(today.shape[0]))[np.ix_(dependent, rows)].set(-weights)
        )
    if constraints and not sparse.issparse(matrix):
        matrix = _folded(_without_rows(matrix, combination, list(constraints)))
    return Mass(matrix, combination, constraints)


def require_index_one(equation: Captured, constraints: tuple[int, ...]) -> None:
    """Refuses an `M - dg/dy` that is singular whatever its entries are.

    The equation's first output is `f`, and its last is `M y`.
    """
    if not constraints:
        return
    graph = equation.graph
    shapes = [x.type.shape for x in graph.inputs[:2]] + [*map(current_shape, equation.parameters)]
    if None in shapes:
        return
    pairs = zip(graph.inputs, shapes, strict=True)
    inputs = [pt.tensor(dtype=x.type.dtype, shape=shape) for x, shape in pairs]
    outputs = graph.bind(inputs)
    try:
        slopes, inertia = (sparsity(inputs, outputs[i], 1) for i in (0, -1))
    except TooDense:
        return
    is_constraint = np.isin(np.arange(slopes.shape[0]), constraints)[:, None]
    pattern = sparse.csr_array(slopes * is_constraint + inertia * ~is_constraint)
    pattern.eliminate_zeros()
    if (free := np.flatnonzero(maximum_bipartite_matching(pattern) < 0)).size:
        raise ValueError(
            f"`mass` makes constraints of the equations {_listed(constraints)}, but their index is "
            f"above 1: nothing determines the entries {_listed(free)} of the state. Differentiate "
            "the constraints in time until those appear in them."
        )


def _listed(positions: Any) -> str:
    return np.array2string(np.asarray(positions), separator=", ", threshold=8)


def _read(value: Any, shape: tuple[int, ...]) -> tuple[Any, sparse.csr_array]:
    """The matrix, as its diagonal if it has no more, and today's value."""
    n = math.prod(shape)
    if callable(value) and not is_symbolic(value):
        raise TypeError(
            "`mass` is a function, but a matrix is needed that depends on neither time nor the "
            "state. Solve for the derivative in `rhs`, as in pt.linalg.solve(M, f)."
        )
    matrix = value if sparse.issparse(value) else as_tensor(value, "mass")
    known = matrix if sparse.issparse(matrix) else current_value(matrix)
    if known is None:
        raise ValueError("`mass` depends on an input that has no value, so its rank is unknown.")
    if known.shape != (n, n) and known.shape in ((), (n,), shape):
        known = sparse.diags_array(np.broadcast_to(known.ravel(), n))
        matrix = pt.broadcast_to(matrix.ravel(), (n,))
    elif known.shape != (n, n):
        raise ValueError(
            f"`mass` has shape {known.shape}, but `y0` has {n} states. Give a matrix of shape "
            f"{(n, n)}, or its diagonal."
        )
    today = sparse.csr_array(known, dtype=float, copy=True)
    today.eliminate_zeros()
    if not (np.isfinite(today.data).all() and today.nnz):
        raise ValueError("`mass` must be finite, with at least one entry that is not zero.")
    if is_symbolic(value):
        return pt.specify_shape(matrix, (n,) * matrix.ndim), today
    is_diagonal = today.nnz == np.count_nonzero(today.diagonal())
    return pt.constant(today.diagonal()) if is_diagonal else today, today


def _dense(matrix: Any, purpose: str) -> TensorVariable:
    if not sparse.issparse(matrix):
        return matrix
    if matrix.shape[0] > _MOST_DENSE:
        raise ValueError(
            f"`mass` has {matrix.shape[0]:,} rows, but the limit is {_MOST_DENSE:,} {purpose}. "
            "Use the default method, and write each constraint as a row of zeros."
        )
    return pt.constant(matrix.toarray())


def _folded(tensor: TensorVariable) -> TensorVariable:
    """A constant's zeros cost nothing in the solver."""
    return frozen(tensor) if is_fixed(tensor) else tensor


def _dependent_rows(matrix: sparse.csr_array) -> tuple[list[int], list[int], list[int]]:
    """The rows that are combinations of others but not zero, and a largest invertible part."""
    scaled = matrix.copy()
    for axis in (1, 0):
        sizes = np.expand_dims(abs(scaled).max(axis=axis).toarray(), axis)
        scaled = sparse.csr_array(scaled / np.where(sizes > 0, sizes, 1))
    rows, columns = (np.flatnonzero(abs(scaled).sum(axis=axis)) for axis in (1, 0))
    if len(rows) > _ALWAYS_INVERTED and _has_independent_rows(scaled[rows]):
        return [], [], []
    part = np.asarray(current_value(_dense(scaled[rows][:, columns], "to find its constraints")))
    triangle, by_row = linalg.qr(part.T, mode="r", pivoting=True)
    rank = np.count_nonzero(abs(triangle.diagonal()) > _RANK_TOLERANCE)
    by_column = linalg.qr(part[by_row[:rank]], mode="r", pivoting=True)[1]
    kept = rows[by_row[:rank]], columns[by_column[:rank]]
    return rows[by_row[rank:]].tolist(), kept[0].tolist(), kept[1].tolist()


def _has_independent_rows(matrix: sparse.csr_array) -> bool:
    """True only where that is beyond doubt."""
    try:
        pivots = splu(sparse.csc_array(matrix @ matrix.T)).U.diagonal()
    except RuntimeError:
        return False
    return bool(abs(pivots).min() > 1e-10)


def _without_rows(matrix: TensorVariable, combination: Any, rows: list[int]) -> TensorVariable:
    """Those rows, once combined, are zero today. If parameters change that, the solve fails."""
    if combination is None:
        excess = abs(matrix[rows])
    else:
        terms = abs(combination[rows]) @ abs(matrix)
        excess = abs(combination[rows] @ matrix) - 1e3 * _RANK_TOLERANCE * terms.max(axis=0)
    return pt.switch(pt.any(excess > 0), np.nan, matrix[rows].set(0.0))
