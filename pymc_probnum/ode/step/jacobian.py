"""The entries of a Jacobian that are not always zero."""

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable
from scipy import sparse

from pymc_probnum.compiler.functions import Function, shaped
from pymc_probnum.compiler.scalar_function import ScalarFunction, as_scalars
from pymc_probnum.compiler.scalarisation import objects
from pymc_probnum.compiler.sparsity import sparsity

from .pushforward import pushforward


class SparseJacobian:
    """That of a function of a point, in the state. It raises `TooDense` if it is far from sparse.

    Attributes:
        places: The flat positions of those entries, in order.
        is_written_out: Whether each has its own expression. If not, they come from loops.
    """

    def __init__(self, function: Function) -> None:
        self._function, self._terms = as_scalars(function), None
        (self._n,) = function.inputs[1].type.shape
        if not isinstance(self._function, ScalarFunction):
            rows, columns = sparsity(function.inputs, function.outputs[0], 1).nonzero()
        elif (terms := self._function.nonzero_derivatives(1)) is None:
            rows, columns = self._function.sparsity(1).nonzero()
        else:
            self._terms, (rows, columns) = terms, np.array([*terms], int).reshape(-1, 2).T
        self.places = np.sort(rows.astype(int) * self._n + columns)
        self.is_written_out = self._terms is not None

    def entries(self, rows: np.ndarray, columns: np.ndarray) -> Function:
        """From a point, to the entries at these positions, which include all of `places`."""
        if self._terms is not None:
            assert isinstance(self._function, ScalarFunction)
            found = (self._terms.get(at, 0.0) for at in zip(rows, columns, strict=True))
            return ScalarFunction(self._function.given, [objects(found, rows.shape)])
        products, sources = self._compressed()
        picks = np.zeros(len(rows), int)
        picks[np.searchsorted(rows * self._n + columns, self.places)] = 1 + sources
        found = pt.concatenate([np.zeros(1), *products])[picks]
        return Function(self._function.inputs, [shaped(found, rows.shape)])

    def _compressed(self) -> tuple[list[TensorVariable], np.ndarray]:
        """Products with the Jacobian, and where each entry lies in them, taken end to end.

        Columns that share no row come from one product (Curtis, Powell and Reid). A full row would
        keep all columns apart, so such rows come from products on the other side.
        """
        n, (rows, columns) = self._n, np.divmod(self.places, self._n)
        is_full = _full_rows(np.bincount(rows, minlength=n))[rows]
        products, sources, start = [], np.empty(len(rows), int), 0
        for by_rows in np.unique(is_full):
            own = is_full == by_rows
            found, seeded = (columns[own], rows[own]) if by_rows else (rows[own], columns[own])
            colours = _colours(found, seeded, n)
            seeds = (colours == np.arange(colours.max() + 1)[:, None]).astype(float)
            linear = self._function.adjoint if by_rows else pushforward(self._function, [1])
            products.append(linear.for_each(self._function.inputs, seeds)[1].ravel())
            sources[own] = start + n * colours[seeded] + found
            start += seeds.size
        return products, sources


def _full_rows(lengths: np.ndarray) -> np.ndarray:
    """Each row that is set aside takes a product, and the others as many as the longest."""
    longest_first = np.append(np.sort(lengths)[::-1], 0)
    return lengths > longest_first[np.argmin(np.arange(len(longest_first)) + longest_first)]


def _colours(rows: np.ndarray, columns: np.ndarray, n: int) -> np.ndarray:
    """Gives each column the first colour that none of its rows has yet, or -1 if it is empty."""
    pattern = sparse.csc_array((np.ones(len(rows), bool), (rows, columns)), (n, n))
    starts, indices = pattern.indptr.tolist(), pattern.indices.tolist()
    colours, taken = np.full(n, -1), [0] * n  # a bit for each colour
    for column in np.unique(columns).tolist():
        own, forbidden = indices[starts[column] : starts[column + 1]], 0
        for row in own:
            forbidden |= taken[row]
        free = ~forbidden & (forbidden + 1)
        for row in own:
            taken[row] |= free
        colours[column] = free.bit_length() - 1
    return colours
