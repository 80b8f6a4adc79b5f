"""A level's modes, as places in the space from which chains start."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pymc as pm
from pytensor.gradient import NullTypeGradError

from pymc_probnum.black_box import has_black_box
from pymc_probnum.inference.found import Start
from pymc_probnum.inference.start import search_modes
from pymc_probnum.model_graph.coordinates import is_discrete
from pymc_probnum.simulator import Simulator

from .accurate import AccurateSolver
from .level import Level
from .progress import OutOfTimeError, Progress
from .space import PointLayout

_DRAWS, _JITTER = 64, 0.1
_NARROW = 0.3  # chains start within this share of Laplace's width, which may be far too wide
_AGREEMENT = 0.75  # with a smaller share of the climbs in the best mode, others may lie unseen
_TESTS, _SUSPECT_GAP = 8, 1.0
_OUTSKIRTS, _VISITED = 3.0, 0.005  # in sds beyond the typical distance; a share of the draws


class Modes:
    """Those of `model` that hold mass. If there is no gradient to climb, the initial point.

    Attributes:
        major: The modes, heaviest first.
        is_confirmed: Whether the search ended by itself.
        columns: Which entries of a point the modes lie in; the data say nothing of the rest.
    """

    def __init__(
        self, model: pm.Model, space: PointLayout, progress: Progress, rng: np.random.Generator
    ) -> None:
        self._space, self._progress, self._rng = space, progress, rng
        self._is_count = space.coordinates.mask(filter(is_discrete, space.model.free_RVs))
        self.major: list[Any] = [None]
        self.is_confirmed, self.columns = True, np.zeros_like(self._is_count)
        self._start: Start | None = None
        self.is_revised = False
        if not self._is_count.all():
            with suppress(NotImplementedError, NullTypeGradError):
                self._search(model)

    def _search(self, model: pm.Model, near: Start | None = None) -> None:
        seconds = max(self._progress.seconds_left / 2, 1e-9) if self._progress.has_budget else None
        seed = int(self._rng.integers(2**31))
        self._start = start = search_modes(model, max_seconds=seconds, random_seed=seed, near=near)
        self.major, self.is_confirmed = start.major, start.confirmed
        self.variables = [self._space.model[rv.name] for rv in start.coordinates.variables]
        self.columns = self._space.coordinates.mask(self.variables)

    @property
    def is_plain(self) -> bool:
        """Whether there is no sign of a second mode, however light."""
        return not (self._start and len(self._start.modes) > 1) and not self._is_rugged

    @property
    def _is_rugged(self) -> bool:
        start = self._start
        return bool(start and start.modes[0].n_climbs < _AGREEMENT * start.n_climbs)

    def revise(self, finer: pm.Model, is_afresh: bool) -> None:
        """Look again with a finer solver, since a solver's error can reorder the modes."""
        is_afresh |= self._is_rugged and not has_black_box(finer.basic_RVs + finer.potentials)
        self._search(finer, None if is_afresh else self._start)
        self.is_revised = True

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


def modes_of(level: Level, solver: AccurateSolver, member: int, rng: np.random.Generator) -> Modes:
    """If the level's error has yet to be learnt, doubtful modes are revised by this `member`."""
    modes = Modes(level.uncorrected, level.space, solver.progress, rng)
    if not level.solves or solver.progress.is_over:
        return modes
    solver.adapt(starts := modes.starts(modes.major[0]))
    # A user's solver may damp an oscillation so much that only one mode is left.
    is_suspect = any(
        isinstance(mark.op.forward, Simulator) and not has_black_box(mark.outputs)
        for mark in level.solves
    )
    with suppress(OutOfTimeError):  # the caller still owes some draws
        is_suspect = is_suspect and solver(member, starts[:_TESTS]).gap(level) > _SUSPECT_GAP
    if is_suspect or not modes.is_plain:
        modes.revise(Level(level.space, solver.reference.at(member), ()).model, is_suspect)
    return modes
