"""Finds a posterior's main mode, so that chains start there."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
from pymc.initial_point import make_initial_point_fn
from pytensor.graph import Variable

from pymc_probnum.model_graph.coordinates import Coordinates, is_discrete
from pymc_probnum.model_graph.evaluate import batched, sampler
from pymc_probnum.model_graph.log_density import informed_variables, log_densities
from pymc_probnum.model_graph.rewrite import random_parents
from pymc_probnum.modes import Mode, heaviest

from .jitter import NarrowStart
from .laplace import principal_axes
from .lbfgs import Density, Optimum, along_walls
from .tempering import Tempered

_CANDIDATES = 16  # points screened for each start
_SCREENING = (1, 10)
_LARGEST_HESSIAN = 300
_NARROW = 1e-3  # the jitter where no curvature is measured, in units of the prior's width
_DISCRETE_ROUNDS = 10
# Optima whose log-densities are this close are taken as one; those this far below the best hold
# no mass.
_SAME_HEIGHT, _MAX_DEPTH = 0.01, 20

# A stage is the share of the time span whose data count, and the factor that widens their noise.
_SCHEDULES = (
    ((1, 100), (1, 10)),
    ((0.15, 30), (0.3, 30), (0.6, 30), (1, 10)),
    ((0.1, 3), (0.2, 3), (0.4, 3), (0.7, 3)),
    (),
    # Wider noise hands a climb to the prior, whose own mode may lie in a minor basin.
    ((0.2, 1), (0.4, 1), (0.7, 1)),
)


def find_start(
    model: pm.Model | None = None, *, n_starts: int = 20, random_seed: Any = 0, mode: Any = None
) -> dict[str, Any]:
    """Keyword arguments that start every chain in the main mode: `pm.sample(**find_start())`.

    Climbs from many draws of the prior, first on easier likelihoods (noisier data, or only the
    earliest), and keeps the mode with the most mass. Discrete variables are searched one entry at
    a time. Under any sampler, the chains are then scattered by the posterior's own width, not by
    the usual 1 on the unconstrained scale.

    Args:
        model: By default the model in context.
        n_starts: How many climbs to make.
        random_seed: Fixes their starting points.
        mode: PyTensor's mode for the log-density.

    Returns:
        `{"initvals": {name: array}}`, with each free variable on its own scale.
    """
    if n_starts < 1:
        raise ValueError(f"`n_starts` is {n_starts}, but must be at least 1.")
    model = pm.modelcontext(model)
    terms = log_densities(model)
    variables = informed_variables(model, terms) or model.free_RVs
    if all(map(is_discrete, variables)):
        raise ValueError(
            "find_start follows gradients, so it needs a continuous free variable, but this model "
            f"has only the discrete ones {[rv.name for rv in variables]}."
        )
    coordinates = Coordinates(model, variables)
    with np.errstate(all="ignore"):
        points = _candidates(coordinates, n_starts * _CANDIDATES, random_seed)
        search = _Search.of(coordinates, Tempered(coordinates, terms, mode), points)
        starts = search.starts(n_starts)
        optima = [
            search.climb(x, _SCHEDULES[i // 2 % len(_SCHEDULES)]) for i, x in enumerate(starts)
        ]
        x, widths = search.heaviest(optima)
        return {"initvals": _initvals(coordinates, x, widths)}


def _candidates(coordinates: Coordinates, n: int, random_seed: Any) -> np.ndarray:
    """The model's initial point, then draws of the prior, or where there are none, jitter."""
    model, rng = coordinates.model, np.random.default_rng(random_seed)
    point = dict(zip(model.free_RVs, model.initial_point(0).values(), strict=True))
    centre = np.concatenate([point[rv].ravel() for rv in coordinates.variables]).astype(float)
    centre[~np.isfinite(centre)] = 0  # as for ordered variables that were given no `initval`
    jittered = centre + rng.uniform(-2, 2, (max(n, 2 * _CANDIDATES), coordinates.size))
    is_count = coordinates.mask(filter(is_discrete, coordinates.variables))
    jittered[:, is_count] = jittered[:, is_count].round()
    draw, rows = sampler([coordinates.of_variables()], rng), jittered.copy()
    for row in rows:
        # A prior may be improper or have only a log-density, and NumPy refuses NaN parameters.
        with contextlib.suppress(NotImplementedError, ValueError):
            row[:] = draw()[0]
    return np.vstack([centre, np.where(np.isfinite(rows), rows, jittered)])


@dataclass(frozen=True)
class _Search:
    """Climbs from candidate `points`, whose first is the model's initial point.

    Attributes:
        scales: The prior's width along each continuous entry, and 0 along a discrete one.
        is_count: Which entries are discrete.
        is_upper: Which belong to a parameter of another variable's prior. A hierarchy's density
            is unbounded as its spread shrinks, so these move separately.
    """

    tempered: Tempered
    points: np.ndarray
    scales: np.ndarray
    is_count: np.ndarray
    is_upper: np.ndarray

    @classmethod
    def of(cls, coordinates: Coordinates, tempered: Tempered, points: np.ndarray) -> "_Search":
        variables = coordinates.variables
        is_count = coordinates.mask(filter(is_discrete, variables))
        parameters = [x for rv in variables for x in rv.owner.inputs]
        parents = random_parents(coordinates.model, parameters)
        is_upper = coordinates.mask(set(parents).intersection(variables)) & ~is_count
        low, high = np.quantile(points, [0.16, 0.84], axis=0)
        return cls(tempered, points, (high - low) / 2 * ~is_count, is_count, is_upper)

    def starts(self, n: int) -> np.ndarray:
        points = np.where(self.is_upper, self.points[0], self.points)
        screen = self.tempered(*_SCREENING)
        heights = np.array([screen(x)[0] for x in points])
        if not (n_usable := np.isfinite(heights).sum()):
            raise ValueError(
                f"The log-density or its gradient is not finite at any of {len(points)} draws of "
                "the prior. model.debug() names the variable, and ODE.diagnose() a failed solve."
            )
        # The best points crowd into the broadest mode, so every other start is taken as drawn.
        by_height = np.argsort(-heights)[:n_usable]
        alternating = np.column_stack([by_height, np.sort(by_height)]).ravel()
        return points[list(dict.fromkeys(alternating))[:n]]

    def climb(self, x: np.ndarray, schedule: tuple[tuple[float, float], ...]) -> Optimum:
        lower, upper = self.scales * ~self.is_upper, self.scales * self.is_upper
        for stage in schedule:
            x = along_walls(self.tempered(*stage), x, lower, max_iterations=40).x
        density = self.tempered()
        for _ in range(_DISCRETE_ROUNDS):
            for axes in (lower, upper, lower) if self.is_upper.any() else (lower,):
                optimum = along_walls(density, x, axes)
                x = optimum.x
            x = self._best_counts(density, optimum)
            if np.array_equal(x, optimum.x):
                break
        return optimum

    def _best_counts(self, density: Density, optimum: Optimum) -> np.ndarray:
        """Each discrete entry in turn takes the best of its neighbours and the prior's draws."""
        x, logp = optimum.x, optimum.logp
        for i in np.flatnonzero(self.is_count):
            for value in np.union1d(self.points[:, i], [x[i] - 1, x[i] + 1]):
                trial = x.copy()
                trial[i] = value
                if (trial_logp := density(trial)[0]) > logp:
                    x, logp = trial, trial_logp
        return x

    def heaviest(self, optima: list[Optimum]) -> tuple[np.ndarray, np.ndarray]:
        """The mode with the most mass, and each entry's width there given the rest."""
        if max(optimum.logp for optimum in optima) == -np.inf:
            raise ValueError("No climb reached a finite log-density. Raise `n_starts`.")
        widest = self.scales.clip(max=1)
        if len(self.scales) > _LARGEST_HESSIAN:
            return next(_distinct(optima)).x, _NARROW * widest
        best = heaviest(map(self._mode, _distinct(optima)), depth=0)[0]
        return best.x, np.minimum(np.diag(best.precision) ** -0.5, widest)

    def _mode(self, optimum: Optimum) -> Mode:
        moves, scales = ~self.is_count, self.scales[~self.is_count]
        guess = np.diag(_NARROW * self.scales + 1e-12)[:, moves]
        axes, is_concave = principal_axes(self.tempered(), optimum.x, guess)
        root = np.linalg.inv(axes[moves])
        curvature = root.T @ root
        if not is_concave or self.is_upper.any():  # no Gaussian fits, so the entries count singly
            curvature = np.diag(np.maximum(np.diag(curvature), scales**-2))
        precision = np.eye(len(moves))
        precision[np.ix_(moves, moves)] = curvature
        return Mode(optimum.x, optimum.logp, precision)


def _distinct(optima: list[Optimum]) -> Iterator[Optimum]:
    """The optima that could hold the most mass, highest first and without repeats."""
    optima, last = sorted(optima, key=lambda optimum: -optimum.logp), np.inf
    for optimum in optima:
        if optima[0].logp - _MAX_DEPTH <= optimum.logp < last - _SAME_HEIGHT:
            last = optimum.logp
            yield optimum


def _initvals(
    coordinates: Coordinates, x: np.ndarray, widths: np.ndarray
) -> dict[str, NarrowStart]:
    """Every free variable's value. One that the data do not depend on starts at its centre."""
    model, vector = coordinates.model, coordinates.vector
    natural = batched(model, coordinates.of_vector(coordinates.variables), [vector])
    initvals = {}

    def add(rv: Variable, value: np.ndarray, width: Any) -> None:
        initvals[rv] = NarrowStart.at(value, width, getattr(rv, "dims", None))

    for rv, values in zip(coordinates.variables, natural({vector: x[None]}), strict=True):
        add(rv, values[0], widths[coordinates.slices[rv]].reshape(coordinates.shapes[rv]))
    if rest := [rv for rv in model.free_RVs if rv not in initvals]:
        centre = make_initial_point_fn(model=model, overrides=initvals, return_transformed=False)
        centres = centre(0)
        for rv in rest:
            add(rv, centres[rv.name], 0 if is_discrete(rv) else _NARROW)
    return {rv.name: initvals[rv] for rv in model.free_RVs}
