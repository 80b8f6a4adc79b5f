"""Sparse products as Ops. Each acts on a stack of vectors, one to a row.

Their gradients are made of the same Ops, so they can be differentiated any number of times.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from numba.extending import register_jitable
from pytensor.graph import Constant
from pytensor.tensor import TensorVariable
from scipy import sparse

from pymc_probnum.backends.interrupts import new_watch, raise_if_interrupted
from pymc_probnum.backends.numba_op import NUMBA_OPTIONS, NumbaOp


def indices(array: Any) -> TensorVariable:
    """Indices as a kernel takes them: unsigned, which spares Numba's test for negative ones."""
    return pt.constant(np.ascontiguousarray(array, dtype="uint32"))


@register_jitable
def require_length(given: int, needed: int) -> None:
    """Kernels check no index, so each first checks the lengths on which its indices rely."""
    if given != needed:
        raise ValueError(
            "An array no longer has the length that the model was built for. After pm.set_data "
            "changes a shape, build the model again."
        )


def _gather(
    width: np.ndarray, starts: np.ndarray, columns: np.ndarray, weights: np.ndarray, x: np.ndarray
) -> np.ndarray:
    require_length(x.shape[1], width[0])
    out, watch = np.empty((len(x), len(starts) - 1)), new_watch()
    for row in range(len(x)):
        raise_if_interrupted(watch, len(weights))
        for i in range(len(starts) - 1):
            total = 0.0
            for k in range(starts[i], starts[i + 1]):
                total += weights[k] * x[row, columns[k]]
            out[row, i] = total
    return out


def _scatter(
    width: np.ndarray, starts: np.ndarray, columns: np.ndarray, weights: np.ndarray, x: np.ndarray
) -> np.ndarray:
    require_length(x.shape[1], len(starts) - 1)
    out, watch = np.zeros((len(x), np.int64(width[0]))), new_watch()
    for row in range(len(x)):
        raise_if_interrupted(watch, len(weights))
        for i in range(len(starts) - 1):
            value = x[row, i]
            for k in range(starts[i], starts[i + 1]):
                out[row, columns[k]] += weights[k] * value
    return out


class _FixedProduct(NumbaOp):
    __props__ = ("shape",)
    gufunc_signature = "(a),(b),(c),(c),(k,m)->(k,n)"
    n_differentiable = 1

    def __init__(self, shape: tuple[int, int]) -> None:
        self.shape = shape


class Gather(_FixedProduct):
    """`x @ matrix.T`, for a fixed matrix in compressed rows."""

    kernel = _gather

    def output_shape(self, *shapes: Any) -> tuple[Any, ...]:
        return shapes[-1][0], self.shape[0]

    def gradients(self, inputs: Any, output: Any, cotangent: Any) -> list[TensorVariable]:
        return [Scatter(self.shape)(*inputs[:-1], cotangent)]


class Scatter(_FixedProduct):
    """`x @ matrix`, for a fixed matrix in compressed rows."""

    kernel = _scatter

    def output_shape(self, *shapes: Any) -> tuple[Any, ...]:
        return shapes[-1][0], self.shape[1]

    def gradients(self, inputs: Any, output: Any, cotangent: Any) -> list[TensorVariable]:
        return [Gather(self.shape)(*inputs[:-1], cotangent)]


def product(x: TensorVariable, matrix: sparse.sparray) -> TensorVariable:
    """`x @ matrix`, for a fixed matrix in compressed rows or columns."""
    if isinstance(x, Constant):
        return pt.constant(np.ascontiguousarray(x.data @ matrix))
    x = pt.specify_shape(x, (None, matrix.shape[0]))
    op = Scatter(matrix.shape) if matrix.format == "csr" else Gather(matrix.shape[::-1])
    layout = (indices(array) for array in ([op.shape[1]], matrix.indptr, matrix.indices))
    return op(*layout, pt.constant(matrix.data.copy()), x)  # SciPy may sort its own in place


def spreading(weights: np.ndarray, slots: np.ndarray, size: int) -> sparse.csr_array:
    """The matrix whose row `i` has `weights[i]` in the columns `slots[i]`."""
    starts = np.arange(0, slots.size + 1, slots.shape[1], dtype="int32")
    return sparse.csr_array((weights.ravel(), slots.flatten(), starts), shape=(len(slots), size))


def summed(x: TensorVariable, slots: np.ndarray, size: int) -> TensorVariable:
    """Each row of `x`, with its entries added into their `slots`."""
    return product(x, spreading(np.ones(slots.size), slots.reshape(-1, 1), size))


def _blocks(weights: np.ndarray, x: np.ndarray) -> np.ndarray:
    n_in, n_out, n = weights.shape
    require_length(x.shape[1], n_in * n)
    out, watch = np.zeros((len(x), n_out * n)), new_watch()
    for row in range(len(x)):
        raise_if_interrupted(watch, weights.size)
        for a in range(n_in):
            # Elements run fastest, and these copy nothing: they let the last loop vectorise.
            source = np.ascontiguousarray(x[row, a * n : (a + 1) * n])
            for b in range(n_out):
                weight, target = np.ascontiguousarray(weights[a, b]), out[row, b * n : (b + 1) * n]
                for e in range(n):
                    target[e] += weight[e] * source[e]
    return out


class Blocks(NumbaOp):
    """A small dense product in each element: `out[b, e] = sum(weights[:, b, e] * x[:, e])`.

    The rows of `x` and of the result are those matrices, flattened.
    """

    gufunc_signature = "(a,b,e),(k,m)->(k,n)"
    kernel = _blocks
    n_differentiable = 1

    def output_shape(self, *shapes: Any) -> tuple[Any, ...]:
        return shapes[1][0], shapes[0][1] * shapes[0][2]

    def gradients(self, inputs: Any, output: Any, cotangent: Any) -> list[TensorVariable]:
        return [self(inputs[0].transpose(1, 0, 2), cotangent)]


def by_element(x: TensorVariable, weights: np.ndarray) -> TensorVariable:
    """See `Blocks`."""
    if isinstance(x, Constant):
        values = x.data.reshape(len(x.data), len(weights), -1)
        return pt.constant(np.einsum("abe,kae->kbe", weights, values).reshape(len(values), -1))
    return Blocks()(weights, pt.specify_shape(x, (None, len(weights) * weights.shape[2])))


@register_jitable(**NUMBA_OPTIONS)
def add_product(
    rows: np.ndarray, columns: np.ndarray, entries: np.ndarray, x: np.ndarray, out: np.ndarray
) -> None:
    """`out += A @ x`, for the entries of a `Pattern`."""
    for i in range(len(x)):
        out[i] += entries[i] * x[i]
    couplings = entries[len(x) :]
    for k in range(len(rows)):
        i, j = rows[k], columns[k]
        flux = couplings[k] * (x[j] - x[i])
        out[i] += flux
        out[j] -= flux


def _multiply(
    rows: np.ndarray, columns: np.ndarray, entries: np.ndarray, x: np.ndarray
) -> np.ndarray:
    require_length(len(entries), x.shape[1] + len(rows))
    out, watch = np.zeros(x.shape), new_watch()
    for row in range(len(x)):
        raise_if_interrupted(watch, 4 * len(entries))
        add_product(rows, columns, entries, x[row], out[row])
    return out


def _outer(rows: np.ndarray, columns: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    size = x.shape[1]
    require_length(len(y), len(x))
    require_length(y.shape[1], size)
    out, watch = np.zeros(size + len(rows)), new_watch()
    couplings = out[size:]
    for row in range(len(x)):
        raise_if_interrupted(watch, 4 * len(out))
        for i in range(size):
            out[i] += x[row, i] * y[row, i]
        for k in range(len(rows)):
            i, j = rows[k], columns[k]
            couplings[k] -= (x[row, i] - x[row, j]) * (y[row, i] - y[row, j])
    return out


class Multiply(NumbaOp):
    """A symmetric matrix times each row of `x`."""

    gufunc_signature = "(p),(p),(e),(k,n)->(k,n)"
    kernel = _multiply
    n_differentiable = 2

    def output_shape(self, *shapes: Any) -> tuple[Any, ...]:
        return tuple(shapes[-1])

    def gradients(self, inputs: Any, output: Any, cotangent: Any) -> list[TensorVariable]:
        rows, columns, entries, x = inputs
        return [Outer()(rows, columns, cotangent, x), self(rows, columns, entries, cotangent)]


class Outer(NumbaOp):
    """The derivative of `sum(x * (y @ A))` with respect to the entries of `A`."""

    gufunc_signature = "(p),(p),(k,n),(k,n)->(e)"
    kernel = _outer
    n_differentiable = 2

    def output_shape(self, *shapes: Any) -> tuple[Any, ...]:
        (n_pairs,), size = shapes[0], shapes[2][1]
        return (None if size is None or n_pairs is None else size + n_pairs,)

    def gradients(self, inputs: Any, output: Any, cotangent: Any) -> list[TensorVariable]:
        rows, columns, x, y = inputs
        return [Multiply()(rows, columns, cotangent, other) for other in (y, x)]


@dataclass(frozen=True, eq=False)
class Pattern:
    """Where the symmetric matrices of one finite element space are not zero.

    Such a matrix is held as its `size` row sums `s`, and then its entries `a` below the diagonal:
    `(A x)[i] = s[i] x[i] + sum(a[i, j] (x[j] - x[i]))`. Diffusion's rows then sum to exactly zero.
    With the diagonal stored, its rounding error would act as a reaction, which outweighs the true
    terms when the coefficient has a high contrast.
    """

    size: int
    rows: np.ndarray
    columns: np.ndarray

    @property
    def n_entries(self) -> int:
        return self.size + len(self.rows)

    def graph(self) -> sparse.csr_array:
        ends = np.r_[self.rows, self.columns], np.r_[self.columns, self.rows]
        return sparse.csr_array((np.ones(len(ends[0]), bool), ends), shape=(self.size, self.size))

    def multiply(self, entries: TensorVariable, x: TensorVariable) -> TensorVariable:
        return Multiply()(indices(self.rows), indices(self.columns), entries, x)
