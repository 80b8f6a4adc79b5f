"""The linear system of an implicit step, as a dense matrix or as the entries of a sparse one."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from pytensor.tensor import TensorVariable

from pymc_probnum.compiler.functions import Function
from pymc_probnum.compiler.sparsity import TooDense
from pymc_probnum.linalg.dense_lu import Factor, Solve
from pymc_probnum.linalg.elimination import MAX_FILL, Elimination
from pymc_probnum.linalg.sparse_lu import SparseFactor, SparseLU, SparseSolve

from .jacobian import SparseJacobian

MAX_DENSE_STATES = 4_000
# Up to these numbers of states a matrix is dense, without a mass and with one.
ALWAYS_DENSE, _ALWAYS_DENSE_WITH_MASS = 4, 32
_SPARSE_UP_TO = 0.6  # a share of nonzeros
_SPARSE_PRODUCT_COST = 6  # in those of a dense factorisation


class DenseSystem:
    """`M - weight * J`, where `M` and `J` are the Jacobians of `mass` and `function`.

    Attributes:
        jacobian, inertia: Functions of a point. Without a mass there is `identity` instead.
        factor: The Op that factorises `inertia - weight * jacobian`.
    """

    def __init__(self, function: Function, mass: Function | None) -> None:
        (n,) = function.inputs[1].type.shape
        if n > MAX_DENSE_STATES:
            raise ValueError(
                f"An implicit step for these {n:,} states needs a matrix with more than "
                f"{2 * MAX_FILL:,} entries, or a singular one. Past {MAX_DENSE_STATES:,} states, "
                "each derivative must read few of them, through constant indices or constant "
                "sparse matrices. Use fewer states, or an explicit method."
            )
        self.jacobian, self.inertia = function.jacobian(1), mass and mass.jacobian(1)
        self.identity, self.factor = np.eye(n), Factor()

    def solve(self, transposed: bool = False) -> Solve:
        return Solve(transposed)

    def transposed(self, matrix: TensorVariable) -> TensorVariable:
        """As far as it lies inside the pattern."""
        return matrix.T


class SparseSystem(DenseSystem):
    """Its matrices are vectors, of the entries in the pattern."""

    def __init__(
        self, jacobian: SparseJacobian, inertia: SparseJacobian | None, plan: Elimination
    ) -> None:
        self.plan, self.is_written_out = plan, jacobian.is_written_out
        self._solver, at = SparseLU(plan, self.is_written_out), (plan.rows, plan.columns)
        self.jacobian = jacobian.entries(*at)
        self.inertia = None if inertia is None else inertia.entries(*at)
        self.identity, self.factor = np.equal(*at).astype(float), SparseFactor(self._solver)

    def solve(self, transposed: bool = False) -> Solve:
        return SparseSolve(self._solver, transposed)

    def transposed(self, matrix: TensorVariable) -> TensorVariable:
        rows, columns, n = self.plan.rows, self.plan.columns, self.plan.n
        keys, mirrored = rows * n + columns, columns * n + rows
        places = np.searchsorted(keys, mirrored) % len(keys)
        return matrix[places] * (keys[places] == mirrored)


@cache
def sparse_system(function: Function, mass: Function | None) -> SparseSystem | None:
    """None where a dense one is quicker, or where it would be too large."""
    (n,) = function.inputs[1].type.shape
    if n <= (ALWAYS_DENSE if mass is None else _ALWAYS_DENSE_WITH_MASS):
        return None
    try:
        jacobian, inertia = SparseJacobian(function), mass and SparseJacobian(mass)
    except TooDense:
        return None
    firm = np.arange(n) * (n + 1) if inertia is None else inertia.places
    if len(places := np.union1d(firm, jacobian.places)) > min(_SPARSE_UP_TO * n**2, 2 * MAX_FILL):
        return None
    plan = Elimination.plan(n, *np.divmod(places, n), np.isin(places, firm))
    if plan is None or (n <= MAX_DENSE_STATES and _SPARSE_PRODUCT_COST * plan.n_products > n**3):
        return None
    return SparseSystem(jacobian, inertia, plan)


def linear_system(function: Function, mass: Function | None) -> DenseSystem:
    return sparse_system(function, mass) or DenseSystem(function, mass)


def implicit_cost(function: Function) -> float:
    """Roughly that of an implicit step, with its Jacobian and factorisation, in explicit ones."""
    (n,) = function.inputs[1].type.shape
    dense = 3 + n / 3 + n**2 / 300 if n <= MAX_DENSE_STATES else math.inf
    if (system := sparse_system(function, None)) is None:
        return dense
    # In products of a factorisation. An explicit step costs less if its loops vectorise.
    explicit = len(system.plan.rows) * (24 if system.is_written_out else 8)
    return min(dense, 3 + (system.plan.n_products + 80 * system.plan.later.nnz) / explicit)


class Resolvent:
    """Applies the inverse of `M - weight * J`, the Jacobians of `mass` and `function` at `point`.

    Without a `mass`, `M` is the identity.
    """

    def __init__(
        self,
        function: Function,
        point: Sequence[Any],
        weight: TensorVariable,
        mass: Function | None = None,
    ) -> None:
        self._system = system = linear_system(function, mass)
        inertia = system.identity if system.inertia is None else system.inertia(*point)
        self.factors = system.factor(inertia - weight * system.jacobian(*point))

    def __call__(self, b: TensorVariable) -> TensorVariable:
        return self._system.solve()(*self.factors, b)

    def transposed(self, b: TensorVariable) -> TensorVariable:
        return self._system.solve(transposed=True)(*self.factors, b)
