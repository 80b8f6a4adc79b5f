"""Finds a posterior's modes, so that chains start in the main one."""

import logging
import time
import warnings
from collections.abc import Sequence
from concurrent.futures import Executor
from contextlib import suppress
from numbers import Integral, Real
from typing import Any

import numpy as np
import pymc as pm
import pytensor
from pymc.initial_point import make_initial_point_fn
from pytensor.gradient import NullTypeGradError
from pytensor.graph import Variable

from pymc_probnum.black_box import has_black_box
from pymc_probnum.model_graph.coordinates import Coordinates, is_discrete
from pymc_probnum.model_graph.evaluate import Draws, batched
from pymc_probnum.model_graph.failures import failure_reason
from pymc_probnum.model_graph.log_density import (
    BatchedDensity,
    Terms,
    informed_variables,
    log_densities,
)
from pymc_probnum.workers import solving_on

from .census import Census
from .climb import NARROW
from .entries import Entries
from .found import PosteriorMode, Start, Survey
from .jitter import NarrowStart
from .lbfgs import Density
from .linearised import LinearisedSurface
from .search import Search
from .surface import Surface, stage_input
from .tempering import tempered_logp

_log = logging.getLogger("pymc.probnum")
BRIEF_SWEEP = 0.25
_N_TESTS = 4


def find_start(
    model: pm.Model | None = None,
    *,
    n_starts: int | None = None,
    max_seconds: float | None = None,
    random_seed: Any = 0,
    executor: Executor | None = None,
    mode: Any = None,
) -> Start:
    """Find the posterior's modes, and start every chain in the heaviest: `pm.sample(**start)`.

    Climbs from draws of the prior until enough climbs agree. It then looks for a narrow mode, until
    under 2% of starts could lead to one; beside a single mode, for at most 5,000 gradients. It
    warns if several modes hold mass, or if the default budget ends first. Discrete variables are
    searched one entry at a time, and a black box needs no gradient. Under any sampler, the chains
    are scattered by the posterior's own width, not by the usual 1 on the unconstrained scale.

    Args:
        model: By default the model in context.
        n_starts: Make this many climbs, however soon they agree.
        max_seconds: Begin no climb after this long. With neither, the budget is 60,000 gradients,
            or 20,000 solves of a black box.
        random_seed: Fixes the climbs' starting points.
        executor: Runs a black box's solves side by side.
        mode: PyTensor's mode for the log-density.

    Returns:
        `{"initvals": {name: array}}`, which also has `modes`, `table`, `confirmed` and `unseen`.
    """
    start = search_modes(
        model,
        n_starts=n_starts,
        max_seconds=max_seconds,
        random_seed=random_seed,
        executor=executor,
        mode=mode,
    )
    if len(start.major) > 1 or not (start.confirmed or n_starts):
        warnings.warn(f"find_start: {start}", stacklevel=2)
    else:
        _log.info(start.summary)
    return start


def search_modes(
    model: pm.Model | None = None,
    *,
    n_starts: int | None = None,
    max_seconds: float | None = None,
    random_seed: Any = 0,
    executor: Executor | None = None,
    mode: Any = None,
    sweep: float = 1,
) -> Start:
    """`find_start`, in silence. `sweep` is as for `Exploration.run`."""
    _require_budget(n_starts, max_seconds)
    with solving_on(executor):
        exploration = Exploration(pm.modelcontext(model), random_seed, mode)
        return exploration.run(max_seconds, sweep, n_starts)


class Exploration:
    """A search of one model, which can be taken up again."""

    @np.errstate(all="ignore")
    def __init__(self, model: pm.Model, random_seed: Any, mode: Any = None) -> None:
        terms = log_densities(model)
        variables = informed_variables(model, terms) or model.free_RVs
        if all(map(is_discrete, variables)):
            raise ValueError(
                "find_start follows gradients, so it needs a continuous free variable, but this "
                f"model has only the discrete ones {[rv.name for rv in variables]}."
            )
        self._coordinates = Coordinates(model, variables)
        with pytensor.config.change_flags(cxx=""):  # or folding a constant would compile C
            self._entries = Entries(self._coordinates, random_seed)
        self._surface = _surface(self._coordinates, terms, self._entries.scales, mode)
        self._search = Search(self._surface, self._entries)

    @np.errstate(all="ignore")
    def adopt(self, posterior: Density) -> None:
        """Go on with a sampler's compiled density, which is many times quicker."""
        tests = np.vstack([self._search.optima[:1], self._entries.points[:_N_TESTS]])
        self._surface.adopt(posterior, tests)

    @np.errstate(all="ignore")
    def run(
        self,
        max_seconds: float | None,
        sweep: float = 1,
        n_starts: int | None = None,
        near: Start | None = None,
        also_from: Sequence[np.ndarray] = (),
    ) -> Start:
        """Climb from the points `also_from`, and then as `find_start` does.

        Args:
            sweep: How hard to look for a narrow mode beside a single one, from 0 to 1.
            near: A search of any model with the same free variables. Its modes take the place of
                the prior's draws as starts.
        """
        search, surface = self._search, self._surface
        deadline = time.monotonic() + (max_seconds or np.inf)
        search.follow(near.modes if near else (), also_from)
        if near and search.census.peaks:
            return self._found(near.confirmed, near.unseen, deadline)
        for _ in search.climbs(sweep, is_endless=n_starts is not None):
            is_spent = surface.n_evaluations > surface.budget and not (n_starts or max_seconds)
            if is_spent or search.n_climbs == n_starts or time.monotonic() > deadline:
                break
        return self._found(search.is_confirmed, search.unseen, deadline)

    def _found(self, confirmed: bool, unseen: float, deadline: float) -> Start:
        coordinates, entries, search = self._coordinates, self._entries, self._search
        if not (census := search.census).peaks:
            raise ValueError(
                "The log-density or its gradient is not finite at any draw of the prior that was "
                f"tried. {why_not_finite(coordinates, entries.initial)}"
            )
        census.weigh(lambda: time.monotonic() < deadline)
        modes = _modes(coordinates, census, entries.scales.clip(max=1))
        major = [modes[census.peaks.index(peak)] for peak in census.major]
        prior = np.where(entries.is_nuisance, modes[0].x, entries.points)
        survey, n_evaluations = (
            Survey(coordinates, search.optima, prior),
            self._surface.n_evaluations,
        )
        return Start(modes, major, confirmed, unseen, search.n_climbs, n_evaluations, survey)


def _require_budget(n_starts: Any, max_seconds: Any) -> None:
    if n_starts is not None and not (isinstance(n_starts, Integral) and int(n_starts) >= 1):
        raise ValueError(f"`n_starts` is {n_starts!r}, but must be a whole number, at least 1.")
    if max_seconds is not None and not (isinstance(max_seconds, Real) and float(max_seconds) > 0):
        raise ValueError(f"`max_seconds` is {max_seconds!r}, but must be a positive number.")


def _surface(coordinates: Coordinates, terms: Terms, scales: np.ndarray, mode: Any) -> Surface:
    stage = stage_input()
    logp = tempered_logp(coordinates, terms, stage)
    with suppress(NotImplementedError, NullTypeGradError):
        if not has_black_box([logp]):
            return Surface(coordinates, logp, [stage], mode)
    return LinearisedSurface(coordinates, logp, stage, scales, mode)


def _natural(coordinates: Coordinates, points: np.ndarray) -> Draws:
    """Each variable's values at `points`, on its own scale."""
    variables, vector = coordinates.variables, coordinates.vector
    natural = batched(coordinates.model, coordinates.of_vector(variables), [vector])
    return dict(zip(variables, natural({vector: points}), strict=True))


def why_not_finite(coordinates: Coordinates, x: np.ndarray) -> str:
    density, draw = BatchedDensity(coordinates.model), _natural(coordinates, x[None])
    if density(draw)[1][0]:
        return f"At the initial point: {failure_reason(density, draw)}"
    return "model.debug() names the variable."


def _modes(coordinates: Coordinates, census: Census, widest: np.ndarray) -> list[PosteriorMode]:
    columns = _natural(coordinates, np.array([peak.x for peak in census.peaks])).values()
    return [
        PosteriorMode(
            peak.x,
            peak.logp,
            peak.axes,
            peak.n_climbs,
            peak.mass_error,
            mass=float(mass),
            initvals=_initvals(coordinates, values, np.minimum(peak.widths, widest)),
        )
        for peak, mass, *values in zip(census.peaks, census.masses, *columns, strict=True)
    ]


def _initvals(
    coordinates: Coordinates, values: list[np.ndarray], widths: np.ndarray
) -> dict[str, NarrowStart]:
    """Every free variable's value. One that the data do not depend on starts at its centre."""
    model, initvals = coordinates.model, {}

    def add(rv: Variable, value: np.ndarray, width: Any) -> None:
        initvals[rv] = NarrowStart.at(value, width, getattr(rv, "dims", None))

    for rv, value in zip(coordinates.variables, values, strict=True):
        add(rv, value, widths[coordinates.slices[rv]].reshape(coordinates.shapes[rv]))
    if rest := [rv for rv in model.free_RVs if rv not in initvals]:
        centre = make_initial_point_fn(model=model, overrides=initvals, return_transformed=False)
        centres = centre(0)
        for rv in rest:
            add(rv, centres[rv.name], 0 if is_discrete(rv) else NARROW)
    return {rv.name: initvals[rv] for rv in model.free_RVs}
