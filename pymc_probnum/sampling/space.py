"""A model's free variables as points, which all its levels share."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
from pytensor.graph import Variable

from pymc_probnum.model_graph.coordinates import Coordinates
from pymc_probnum.model_graph.evaluate import Draws, batched
from pymc_probnum.model_graph.labels import posterior_of, stacked

type OfPoints = Callable[[np.ndarray], list[np.ndarray]]


class PointLayout:
    """Rows of unconstrained values, laid out as nutpie lays them out."""

    def __init__(self, model: pm.Model) -> None:
        self.model, self.coordinates = model, Coordinates(model, model.free_RVs)

    def points(self, fit: Any) -> np.ndarray:
        posterior = posterior_of(fit)
        return self.points_of({rv: stacked(posterior[rv.name]) for rv in self.model.free_RVs})

    def points_of(self, draws: Draws) -> np.ndarray:
        return self._points(draws)[0]

    def draws(self, points: np.ndarray) -> Draws:
        return dict(zip(self.model.free_RVs, self._values(points), strict=True))

    def function(
        self,
        outputs: Sequence[Variable],
        coordinates: Coordinates | None = None,
        *,
        remote: bool = False,
    ) -> OfPoints:
        """Graphs of the model's variables, as a function of points, or of some `coordinates`."""
        coordinates = coordinates or self.coordinates
        evaluate = batched(
            self.model, coordinates.of_vector(outputs), [coordinates.vector], remote=remote
        )
        return lambda points: evaluate({coordinates.vector: points})

    @cached_property
    def _points(self) -> Callable[[Draws], list[np.ndarray]]:
        return batched(self.model, [self.coordinates.of_variables()])

    @cached_property
    def _values(self) -> OfPoints:
        return self.function(self.model.free_RVs)
