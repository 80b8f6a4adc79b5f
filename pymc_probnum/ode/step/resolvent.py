"""The linear system of an implicit step."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from pytensor.tensor import TensorVariable

from pymc_probnum.compiler.functions import Function
from pymc_probnum.linalg.dense_lu import Factor, Solve


class Resolvent:
    """Applies the inverse of `I - weight * J`, where J is the Jacobian of `function` at `point`."""

    def __init__(self, function: Function, point: Sequence[Any], weight: TensorVariable) -> None:
        jacobian = function.jacobian(1)(*point)
        self.factors = Factor()(np.eye(jacobian.type.shape[0]) - weight * jacobian)

    def __call__(self, b: TensorVariable) -> TensorVariable:
        return Solve()(*self.factors, b)

    def transposed(self, b: TensorVariable) -> TensorVariable:
        return Solve(transposed=True)(*self.factors, b)
