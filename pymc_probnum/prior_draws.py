"""Values of tensors at a few fixed draws from the prior, for choices made when a model is built."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.graph import Variable, graph_replace
from pytensor.graph.traversal import explicit_graph_inputs
from pytensor.tensor import TensorVariable

from pymc_probnum.forward import Evaluate, unlabelled
from pymc_probnum.inputs import (
    INTERPRETED,
    current_value,
    first_batch,
    random_variables,
    with_observations,
)

DRAWS = 24
TRIES = 3  # for each draw, since a solve may fail in much of the prior
JITTER = 0.75  # of a variable that has no prior to draw from
MAX_GUESSED_LENGTH = 256

# From tensors to their values, each with a first axis over some parameter points.
type Sample = Callable[[Sequence[TensorVariable]], list[np.ndarray]]
type Point = list[np.ndarray]


@dataclass(frozen=True, eq=False)
class PriorDraws:
    """A `Sample`, at the same values of `variables` whenever it is called."""

    variables: list[Variable]
    points: list[Point]

    @classmethod
    def of(cls, solution: TensorVariable, n: int = DRAWS) -> "PriorDraws":
        """Up to `n` draws of what `solution` reads, at which it is finite."""
        solution, rng = _today(solution), np.random.default_rng(0)
        inputs, random = list(explicit_graph_inputs([solution])), random_variables(solution)
        draw = _sampler(inputs, random, rng)
        solve = cls([*random, *inputs], [])._compiled([solution])

        def point(length: int) -> Point:
            shapes = [[length if size is None else size for size in x.type.shape] for x in inputs]
            given = [
                _jittered(np.ones(s, x.dtype), rng) for x, s in zip(inputs, shapes, strict=True)
            ]
            return [*draw(*given), *given]

        length: int | None = 1
        if any(None in x.type.shape for x in inputs):
            length = _first_that_works(lambda length: solve(point(length)))
        points: list[Point] = []
        for _ in range(0 if length is None else TRIES * n if random or inputs else 1):
            if len(points) < n and np.isfinite(solve(candidate := point(length or 1))[0]).all():
                points.append(candidate)
        return cls([*random, *inputs], points)

    def first(self, n: int) -> "PriorDraws":
        return PriorDraws(self.variables, self.points[:n])

    def __call__(self, tensors: Sequence[TensorVariable]) -> list[np.ndarray]:
        if not self.points:
            return [np.empty(0) for _ in tensors]
        rows = map(self._compiled(tensors), self.points)
        return [np.array(values) for values in zip(*rows, strict=True)]

    def _compiled(self, tensors: Sequence[TensorVariable]) -> Callable[[Point], list[np.ndarray]]:
        inputs = {variable: variable.type() for variable in self.variables}
        packed = _today(_packed(tensors))
        packed = graph_replace(packed, inputs, strict=False) if inputs else packed
        with pytensor.config.change_flags(cxx=""):  # or an inner graph is compiled as C
            f = pytensor.function([*inputs.values()], packed, INTERPRETED, on_unused_input="ignore")
        return np.errstate(all="ignore")(lambda point: _unpacked(f(*point), tensors))


def at_one_point(evaluate: Evaluate) -> Sample:
    return lambda tensors: [x[None] for x in _unpacked(evaluate(_packed(tensors)), tensors)]


def _packed(tensors: Sequence[TensorVariable]) -> TensorVariable:
    """The tensors' shapes and then their entries, as one vector, so that they share solves."""
    shapes = [tensor.shape.astype("float64") for tensor in tensors]
    return pt.concatenate([*shapes, *(tensor.ravel() for tensor in tensors)])


def _unpacked(vector: np.ndarray, tensors: Sequence[TensorVariable]) -> list[np.ndarray]:
    *shapes, entries = np.split(vector, np.cumsum([tensor.ndim for tensor in tensors]))
    parts = np.split(entries, np.cumsum([int(shape.prod()) for shape in shapes[:-1]], dtype=int))
    return [part.reshape(shape.astype(int)) for part, shape in zip(parts, shapes, strict=True)]


def _today(tensor: TensorVariable) -> TensorVariable:
    return first_batch(with_observations(tensor))


def _sampler(
    inputs: list[Variable], variables: list[Variable], rng: np.random.Generator
) -> Callable[..., Point]:
    """From the values of `inputs` to a draw of `variables`, or else a point near their start."""
    with pytensor.config.change_flags(cxx=""):
        draw = pm.compile(
            inputs, variables, random_seed=0, mode=INTERPRETED, on_unused_input="ignore"
        )
    starts: Point = []

    def sample(*given: np.ndarray) -> Point:
        if not starts:
            try:
                return draw(*given)
            except NotImplementedError:  # a flat prior, or one that has only a density
                starts.extend(np.asarray(current_value(unlabelled(rv))) for rv in variables)
        return [_jittered(start, rng) for start in starts]

    return sample


def _first_that_works(attempt: Callable[[int], object]) -> int | None:
    """A length for inputs that declare none, such as `pt.dvector()`."""
    for length in range(1, MAX_GUESSED_LENGTH + 1):
        try:
            attempt(length)
        except (AssertionError, IndexError, ValueError):
            continue
        return length
    return None


def _jittered(start: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A value about `start` that keeps its sign. Whole numbers stay as they are."""
    z = JITTER * rng.standard_normal(start.shape) * (start.dtype.kind == "f")
    return np.where(start == 0, z, start * np.exp(z)).astype(start.dtype)
