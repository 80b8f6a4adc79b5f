"""Keeps constant matrices sparse that are scaled or added before a product, as in `D * A @ y`.

As written, `D * A` would be one dense parameter. So the product is taken with each matrix first.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor import scalar as ps
from pytensor.graph import Apply, Constant, Variable
from pytensor.sparse import basic, math, structured_dot
from pytensor.tensor import TensorVariable
from pytensor.tensor.basic import AllocDiag
from pytensor.tensor.elemwise import DimShuffle
from scipy import sparse

from pymc_probnum.compiler.wiring import is_product
from pymc_probnum.inputs import INTERPRETED, is_fixed

from .graph import operation, rebuilt

_FEWEST_ENTRIES, _SPARSE_SHARE = 400, 0.1


class _Scaled(NamedTuple):
    """`rows * matrix * columns.T`. Each factor is a number or a column."""

    rows: Any
    matrix: sparse.csr_matrix
    columns: Any = 1.0


def with_products_first(outputs: Sequence[Variable]) -> list[TensorVariable]:
    def rule(node: Apply, inputs: list[Any]) -> Any:
        if not is_product(node) or any(x.ndim != 2 for x in inputs):
            return None
        a, b = inputs
        if a.owner and not is_fixed(b) and (terms := _terms(a)):
            return _product(terms, b)
        if b.owner and not is_fixed(a) and (terms := _terms(b)):
            return _product(_transposed(terms), a.T).T
        return None

    return rebuilt(outputs, rule)


def _product(terms: Sequence[_Scaled], x: TensorVariable) -> TensorVariable:
    return pt.add(*(a.rows * structured_dot(a.matrix, a.columns * x) for a in terms))


def _transposed(terms: Sequence[_Scaled]) -> list[_Scaled]:
    return [_Scaled(a.columns, a.matrix.T.tocsr(), a.rows) for a in terms]


def _times(factor: Any, terms: Sequence[_Scaled]) -> list[_Scaled]:
    """`factor` is a number, a column or a row."""
    if np.ndim(factor) and not factor.broadcastable[1]:
        return [a._replace(columns=a.columns * factor.T) for a in terms]
    return [a._replace(rows=a.rows * factor) for a in terms]


def _is_factor(var: Variable) -> bool:
    return isinstance(var, TensorVariable) and (not var.ndim or 1 in var.type.shape)


def _terms(matrix: Any) -> list[_Scaled]:
    """`matrix` as a sum, or nothing if it cannot be written as one."""
    if _is_factor(matrix):
        return []
    if isinstance(matrix, Constant):
        return _constant(matrix.data)
    if matrix.owner is None:
        return []
    op, inputs = operation(matrix.owner), matrix.owner.inputs
    if isinstance(op, basic.DenseFromSparse):
        return _terms(inputs[0])
    if isinstance(op, basic.Transpose) or (isinstance(op, DimShuffle) and op.is_matrix_transpose):
        return _transposed(_terms(inputs[0]))
    if isinstance(op, ps.Neg):
        return _times(-1.0, _terms(inputs[0]))
    if isinstance(op, ps.TrueDiv) and _is_factor(inputs[1]):
        return _times(1 / inputs[1], _terms(inputs[0]))
    if isinstance(op, ps.Mul | math.MultiplySparseDense) and len(inputs) == 2:
        factor, other = inputs if _is_factor(inputs[0]) else inputs[::-1]
        return _times(factor, _terms(other)) if _is_factor(factor) else []
    if isinstance(op, ps.Add | ps.Sub | math.AddSparseSparse | math.AddSparseDense):
        parts = [_terms(x) for x in inputs]
        parts[-1] = _times(-1.0, parts[-1]) if isinstance(op, ps.Sub) else parts[-1]
        return [term for part in parts for term in part] if all(parts) else []
    if isinstance(op, AllocDiag) and not op.offset and (n := inputs[0].type.shape[0]):
        return _times(inputs[0][:, None], _constant(sparse.eye(n)))
    if isinstance(op, basic.CSM) and (negated := _negated(*inputs)) is not None:
        return _times(-1.0, _terms(negated))
    return _constant(matrix.eval(mode=INTERPRETED)) if is_fixed(matrix) else []


def _negated(entries: Variable, *structure: Variable) -> Variable | None:
    """PyTensor negates a sparse matrix by taking it apart and negating its entries."""
    if not (entries.owner and isinstance(operation(entries.owner), ps.Neg)):
        return None
    parts = entries.owner.inputs[0].owner
    is_whole = parts and isinstance(parts.op, basic.CSMProperties)
    return parts.inputs[0] if is_whole and parts.outputs[1:] == [*structure] else None


def _constant(matrix: Any) -> list[_Scaled]:
    if not sparse.issparse(matrix) and (
        matrix.size < _FEWEST_ENTRIES or np.count_nonzero(matrix) > _SPARSE_SHARE * matrix.size
    ):
        return []
    return [_Scaled(1.0, sparse.csr_matrix(matrix, dtype=float))]
