"""A level's modes, as places in the space from which chains start."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
from pytensor.gradient import NullTypeGradError

from pymc_probnum.inference.start import search_modes
from pymc_probnum.model_graph.coordinates import is_discrete

from .progress import Progress
from .space import Space

_DRAWS, _JITTER = 64, 0.1
_NARROW = 0.3  # chains start within this share of Laplace's width, which may be far too wide
_OUTSKIRTS, _VISITED = 3.0, 0.005  # in sds beyond the typical distance; a share of the draws


class Modes:
    """Those of `model` that hold mass. If there is no gradient to climb, the initial point.

    Attributes:
        major: The modes, heaviest first.
        is_confirmed: Whether the search ended by itself.
        columns: Which entries of a point the modes lie in; the data say nothing of the rest.
    """

    def __init__(
        self, model: pm.Model, space: Space, progress: Progress, rng: np.random.Generator
    ) -> None:
        self._space, self._rng = space, rng
        self._is_count = space.coordinates.mask(filter(is_discrete, space.model.free_RVs))
        self.major: list[Any] = [None]
        self.is_confirmed, self.columns = True, np.zeros_like(self._is_count)
        if self._is_count.all():
            return
        seconds = max(progress.seconds_left / 2, 1e-9) if progress.has_budget else None
        try:
            start = search_modes(model, max_seconds=seconds, random_seed=int(rng.integers(2**31)))
        except (NotImplementedError, NullTypeGradError):
            return
        self.major, self.is_confirmed = start.major, start.confirmed
        self.variables = [space.model[rv.name] for rv in start.coordinates.variables]
        self.columns = space.coordinates.mask(self.variables)

    def starts(self, mode: Any) -> np.ndarray:
        return self.draws(mode, _NARROW)

    def draws(self, mode: Any, spread: float = 1.0) -> np.ndarray:
        """Points from Laplace's approximation, narrowed to this share of its width."""
        if mode is None:
            centre = np.concatenate([*map(np.ravel, self._space.model.initial_point(0).values())])
        else:
            free = self._space.model.free_RVs
            centre = self._space.points_of({x: np.array(mode.initvals[x.name])[None] for x in free})
        jitter = self._rng.uniform(-_JITTER, _JITTER, (_DRAWS, len(self.columns)))
        points = centre + spread * jitter * ~self._is_count
        if mode is not None:
            points[:, self.columns] = mode.x + spread * (mode.draws(_DRAWS, self._rng) - mode.x)
        return points

    def nearest(self, modes: Sequence[Any], points: np.ndarray) -> np.ndarray:
        """To which of `modes` each point belongs, given their entries in `columns` alone."""
        return np.argmin([mode.distances(points) for mode in modes], axis=0)

    def is_visited(self, mode: Any, points: np.ndarray) -> bool:
        """Whether chains that began elsewhere have spent time in `mode`."""
        points = points[:, self.columns]
        is_inside = mode.distances(points) < np.sqrt(points.shape[1]) + _OUTSKIRTS
        is_own = self.nearest(self.major, points) == self.major.index(mode)
        return bool((is_inside & is_own).mean() > _VISITED)
