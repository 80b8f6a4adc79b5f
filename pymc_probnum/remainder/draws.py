"""Values of tensors at a few fixed parameter points, for choices made when a model is built."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.graph import Variable
from pytensor.tensor import TensorVariable

from pymc_probnum.forward import Evaluate, unlabelled
from pymc_probnum.inputs import INTERPRETED, replaced

# From tensors to their values, each with a first axis over some parameter points.
type Sample = Callable[[Sequence[TensorVariable]], list[np.ndarray]]
type Point = list[np.ndarray]


@dataclass(frozen=True, eq=False)
class Draws:
    """A `Sample`, at the same values of `variables` whenever it is called.

    Attributes:
        settings: Values that stand in for today's `pm.Data`.
        noise: That of the data which these points explain, as a share of their spread.
        are_near: Whether all of them lie about parameters that fit those data.
    """

    variables: list[Variable]
    points: list[Point]
    settings: Mapping[Variable, Variable]
    noise: float = 0.0
    are_near: bool = False

    def first(self, n: int) -> "Draws":
        return replace(self, points=self.points[:n])

    def where(self, is_kept: np.ndarray) -> "Draws":
        return replace(self, points=[self.points[k] for k in np.flatnonzero(is_kept)])

    def __call__(self, tensors: Sequence[TensorVariable]) -> list[np.ndarray]:
        rows = map(self.function(tensors), self.points)
        return [np.array(values) for values in zip(*rows, strict=True)]

    def function(self, tensors: Sequence[TensorVariable]) -> Callable[[Point], list[np.ndarray]]:
        inputs = {variable: variable.type() for variable in self.variables}
        vector = replaced(packed(tensors), {**inputs, **self.settings})
        with pytensor.config.change_flags(cxx=""):  # or an inner graph is compiled as C
            f = pytensor.function([*inputs.values()], vector, INTERPRETED, on_unused_input="ignore")
        return np.errstate(all="ignore")(lambda point: unpacked(f(*point), tensors))


def at_one_point(evaluate: Evaluate) -> Sample:
    return lambda tensors: [x[None] for x in unpacked(evaluate(packed(tensors)), tensors)]


def packed(variables: Sequence[Variable]) -> TensorVariable:
    """The variables' shapes and then their entries, as one vector, so that they share solves."""
    tensors = [*map(unlabelled, variables)]
    parts = [*(x.shape for x in tensors), *(x.ravel() for x in tensors)]
    return pt.concatenate([pt.constant(np.zeros(0)), *(part.astype("float64") for part in parts)])


def unpacked(vector: np.ndarray, variables: Sequence[Any]) -> list[np.ndarray]:
    *shapes, entries = np.split(vector, np.cumsum([x.ndim for x in variables], dtype=int))
    *parts, _ = np.split(entries, np.cumsum([shape.prod() for shape in shapes], dtype=int))
    return [
        part.reshape(shape.astype(int)).astype(x.dtype)
        for part, shape, x in zip(parts, shapes, variables, strict=True)
    ]
