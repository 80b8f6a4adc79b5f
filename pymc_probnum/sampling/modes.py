"""A level's modes, as places in the space from which chains start."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm
from pytensor.gradient import NullTypeGradError

from pymc_probnum.black_box import has_black_box
from pymc_probnum.diagnostics.solver_check.reference import NoFinerLevel
from pymc_probnum.inference.found import Start
from pymc_probnum.inference.lbfgs import Density
from pymc_probnum.inference.start import BRIEF_SWEEP, Exploration
from pymc_probnum.model_graph.coordinates import is_discrete
from pymc_probnum.workers import OutOfTimeError, unhurried

from .accurate import AccurateSolver
from .landscape import doubts
from .level import Level
from .progress import Progress
from .space import PointLayout

_DRAWS, _JITTER = 64, 0.1
_NARROW = 0.3  # chains start within this share of Laplace's width, which may be far too wide
_OPTIMA, _TESTS = 8, 128  # of the climbs' ends and the prior's draws, at which a solver is tested
# A black box's finer solves are dear: its tests, and the solves that one step of all climbs takes.
_BOX_TESTS, _BOX_STEP = 12, 12
_OUTSKIRTS, _VISITED = 3.0, 0.005  # in sds beyond the typical distance; a share of the draws
_STAYS, _DUE = (
    20,
    1.5,
)  # visits that measure a mode's share; with fewer, its factor from the search's


_UNSEARCHED = (
    "No search for modes could be made, since that needs a continuous variable and a gradient of "
    "all but the solver, so the chains may have missed one. Compare runs from several `initvals`."
)
_UNCONFIRMED = (
    "The search for modes ended before it could rule out one that the chains have missed. Narrow "
    "the priors, or raise `max_seconds`, half of which the search may take."
)


class Modes:
    """Those of `model` that hold mass. If no search can be made, the initial point.

    Attributes:
        major: The modes, heaviest first.
        is_confirmed: Whether the search ended by itself.
        is_of_black_box: Whether `model` calls one.
        is_revised: Whether they are a finer solver's than `model` has.
        columns: Which entries of a point the modes lie in; the data say nothing of the rest.
    """

    def __init__(
        self, model: pm.Model, space: PointLayout, progress: Progress, rng: np.random.Generator
    ) -> None:
        self._space, self._progress, self._rng = space, progress, rng
        self._is_count = space.coordinates.mask(filter(is_discrete, space.model.free_RVs))
        self.major: list[Any] = [None]
        self.is_confirmed, self.is_revised, self._untested = False, False, 0.0
        self.columns = np.zeros_like(self._is_count)
        self._start: Start | None = None
        self._seen: list[Any] = []  # the modes of every search
        self.is_of_black_box = has_black_box(model.basic_RVs + model.potentials)
        if not self._is_count.all():
            with suppress(NotImplementedError, NullTypeGradError):
                self._search(model, sweep=0)

    def _search(self, model: pm.Model | None, **options: Any) -> Start:
        """That of `model`; or with none, more of the latest."""
        seconds = max(self._progress.seconds_left / 2, 1e-9) if self._progress.has_budget else None
        with unhurried():  # it ends by its own clock
            if model is not None:
                self._exploration = Exploration(model, int(self._rng.integers(2**31)))
            self._start = start = self._exploration.run(seconds, **options)
        self.major, self.is_confirmed = start.major, start.confirmed
        self._seen += start.modes
        self.variables = [self._space.model[rv.name] for rv in start.survey.coordinates.variables]
        self.columns = self._space.coordinates.mask(self.variables)
        return start

    @property
    def caveat(self) -> str:
        """What the search, and the tests of its solver, cannot vouch for."""
        if (start := self._start) is None:
            return _UNSEARCHED
        if not start.confirmed:
            return _UNCONFIRMED
        return replace(start, unseen=max(start.unseen, self._untested)).caveat

    def sweep(self, posterior: Density | None) -> None:
        """Look for a narrow mode beside a single one. This waits for the sampler's `posterior`."""
        if self._start is None or len(self._start.modes) > 1:
            return
        if posterior and self.columns.all():
            self._exploration.adopt(posterior)
        self._search(None)

    def revise(self, solver: AccurateSolver, member: int) -> None:
        """Search again with a finer solver than that `member`, if its error could hide a mode."""
        if (start := self._start) is None:
            return
        solver.adapt(starts := self.starts(self.major[0]))
        optima = start.survey.optima[:_OPTIMA]
        prior = start.survey.prior[: _BOX_TESTS if self.is_of_black_box else _TESTS]
        self._untested = 3 / len(prior)  # the draws miss this share of the prior 5% of the time
        with suppress(OutOfTimeError, NoFinerLevel):  # either makes the fit unreliable later
            found = doubts(solver, member, *(self._placed(x, starts[0]) for x in (optima, prior)))
            if not len(found.optima) + len(found.draws):
                return
            self._progress.say("Its error could hide a mode, so searching with a finer solver.")
            finer = Level(self._space, solver.reference.at(found.member), ()).model
            self.is_revised = True
            known = [*optima[found.optima]]
            if self.is_of_black_box:  # a whole search only if a few climbs lead somewhere new
                n = max(_BOX_STEP // (self.columns.sum() + 1), 1)
                points = [*known, *prior[found.draws[:n]]]
                followed = self._search(finer, near=start, also_from=points)
                if not len(found.draws) or _n_found(followed) <= _n_found(start):
                    return
                start, known = followed, []
            self._search(finer, sweep=BRIEF_SWEEP, also_from=[x.x for x in start.modes] + known)

    def _placed(self, rows: np.ndarray, point: np.ndarray) -> np.ndarray:
        points = np.tile(point, (len(rows), 1))
        points[:, self.columns] = rows
        return points

    def has_strayed(self, mode: Any, points: np.ndarray) -> bool:
        """Whether chains that began in `mode` have left it for good, for another optimum."""
        if not (self.is_revised or len(self.major) > 1):
            return False
        reach = np.sqrt(len(mode.x)) + _OUTSKIRTS
        others = [x.x for x in self._seen if mode.distances(x.x) > reach]
        offsets = np.array([mode.x, *others])[:, None] - points[:, self.columns]
        return bool((mode.distances(mode.x + offsets).argmin(axis=0) == 0).mean() < _VISITED)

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
        """Whether chains that began elsewhere have given `mode` its due. One stay would not."""
        points = points[:, self.columns]
        is_inside = mode.distances(points) < np.sqrt(points.shape[1]) + _OUTSKIRTS
        is_own = self.nearest(self.major, points) == self.major.index(mode)
        if (share := (is_inside & is_own).mean()) <= _VISITED:
            return False
        n_stays = np.count_nonzero(np.diff(is_own[is_inside | ~is_own].astype(int)) > 0)
        return bool(n_stays >= _STAYS or mode.mass / _DUE < share < mode.mass * _DUE)


def _n_found(start: Start) -> int:
    return max(len(start.modes), len(start.survey.optima))  # the latter has one of each height
