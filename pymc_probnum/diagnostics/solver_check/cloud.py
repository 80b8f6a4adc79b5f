"""A fit's draws as points of the unconstrained space, and a density's gradient there."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import pymc as pm
from pytensor.gradient import NullTypeGradError
from pytensor.graph import Variable

from pymc_probnum.black_box import has_black_box
from pymc_probnum.model_graph.coordinates import Coordinates, is_discrete
from pymc_probnum.model_graph.evaluate import Draws, OfDraws, batched, rows, with_gradient
from pymc_probnum.model_graph.log_density import BatchedDensity

# A function of points, and of the index of the draw from which each came.
type OfPoints = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Cloud:
    """Discrete variables have no place among the `points`, and keep the values of some draw."""

    def __init__(self, model: pm.Model, variables: list[Variable], draws: Draws) -> None:
        self.model, self.discrete = model, {rv: draws[rv] for rv in variables if is_discrete(rv)}
        self._coordinates = Coordinates(model, [rv for rv in variables if not is_discrete(rv)])
        (self.points,) = batched(model, [self._coordinates.of_variables()])(draws)

    @cached_property
    def _backward(self) -> OfDraws:
        coordinates = self._coordinates
        outputs = [coordinates.log_jacobian, *coordinates.of_vector(coordinates.variables)]
        return batched(self.model, outputs, [coordinates.vector])

    def draws(self, points: np.ndarray, origins: np.ndarray) -> tuple[Draws, np.ndarray]:
        """The draws at `points` and the log-Jacobians; `origins` index the discrete values."""
        discrete = rows(self.discrete, origins)
        jacobian, *natural = self._backward(discrete | {self._coordinates.vector: points})
        return discrete | dict(zip(self._coordinates.variables, natural, strict=True)), jacobian

    def logp(self, density: BatchedDensity) -> OfPoints:
        """The log-density of the points."""

        def evaluate(points: np.ndarray, origins: np.ndarray) -> np.ndarray:
            draws, jacobian = self.draws(points, origins)
            return density(draws)[0] + jacobian

        return evaluate

    def score(self, density: BatchedDensity) -> OfPoints | None:
        """The gradient of `logp`, if there is one."""
        coordinates = self._coordinates
        if not coordinates.size or has_black_box([density.logp]):
            return None
        logp = coordinates.of_vector([density.logp])[0] + coordinates.log_jacobian
        try:
            function = with_gradient(self.model, logp, coordinates.vector)
        except (NotImplementedError, NullTypeGradError):
            return None
        return lambda points, origins: function(
            rows(self.discrete, origins) | {coordinates.vector: points}
        )[1]
