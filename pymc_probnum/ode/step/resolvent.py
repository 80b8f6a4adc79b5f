"""The linear system of an implicit step."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pytensor.tensor import TensorVariable

from pymc_probnum.compiler.functions import Function
from pymc_probnum.linalg.dense_lu import Factor, Solve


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
        jacobian = function.jacobian(1)(*point)
        inertia = np.eye(jacobian.type.shape[0]) if mass is None else mass.jacobian(1)(*point)
        self.factors = Factor()(inertia - weight * jacobian)

    def __call__(self, b: TensorVariable) -> TensorVariable:
        return Solve()(*self.factors, b)

    def transposed(self, b: TensorVariable) -> TensorVariable:
        return Solve(transposed=True)(*self.factors, b)
