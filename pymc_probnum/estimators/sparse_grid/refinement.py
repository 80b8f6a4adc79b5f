"""The dimension-adaptive loop, and the evidence it wants before it calls a result converged."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np
from scipy.stats import qmc

from pymc_probnum.estimators.leja import Rule

from . import loops
from .grid import NEVER, SparseGrid

SAFETY = 10.0
PROBES = 16
BULK = 0.6  # the share of the estimated error that one round refines
ROUNDING = 2 * np.finfo(float).eps
MAX_STORED = 50_000_000  # points times outputs
ROUND_SIZE = 4_000_000  # points times dimensions
TINY = 1e-300

OUT_OF_BUDGET = "max_evaluations was reached"
AT_ROUNDING = "rounding error is larger than the tolerance"
TOO_ROUGH = "the function is too rough for this tolerance: a kink, jump, spike or solver jitter"
TOO_LARGE = f"points times outputs reached the limit of {MAX_STORED:,}"


@dataclass(frozen=True)
class Tolerance:
    """max(atol, rtol |value|). Without `atol`, a value near zero is judged against the spread."""

    atol: float | np.ndarray | None
    rtol: float

    @classmethod
    def of(cls, atol: float | None, rtol: float | None) -> "Tolerance":
        for name, given in (("atol", atol), ("rtol", rtol)):
            if given is not None and (np.ndim(given) or not 0 <= given < np.inf):
                raise ValueError(f"{name} must be one finite number, 0 or more; got {given}.")
        return cls(atol, (0.0 if atol else 1e-6) if rtol is None else rtol)

    def __call__(self, value: np.ndarray, spread: np.ndarray) -> np.ndarray:
        atol = 1e-3 * self.rtol * spread if self.atol is None else self.atol
        return np.maximum(atol, self.rtol * np.abs(value))


class ScoreKind(Enum):
    """What the scores measure."""

    INTEGRAL = auto()  # the error in each column's integral
    POINTWISE = auto()  # each column's mean square error
    BOUND = auto()  # a bound on the error in something computed from the interpolant


class Assessment(NamedTuple):
    """A criterion's view of a grid. The last axis runs over its outputs, or over its columns."""

    value: np.ndarray
    scores: np.ndarray  # each block's contribution to the error, were it on the frontier
    tolerance: np.ndarray
    noise: np.ndarray  # the size of rounding errors
    surpluses: np.ndarray  # of the columns
    slack: np.ndarray  # how far off each column can be without harm
    kind: ScoreKind = ScoreKind.INTEGRAL


class Criterion(Protocol):
    def columns(self, values: np.ndarray) -> np.ndarray:
        """What to interpolate, from the function's values at the grid's points and the probes."""

    def assess(self, grid: SparseGrid, surpluses: np.ndarray) -> Assessment: ...


class Outcome(NamedTuple):
    value: np.ndarray
    error: np.ndarray
    tolerance: np.ndarray
    problem: str  # empty if converged

    @property
    def met(self) -> bool:
        return bool((self.error <= self.tolerance).all())


def block_scores(grid: SparseGrid, surpluses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each block's likely contribution to the integral, and the function's spread.

    An odd term adds nothing itself, but one of size s hints at even terms of size s^2 / spread.
    """
    unit = np.abs(surpluses).max(axis=0) + TINY  # squares must neither overflow nor underflow
    envelope = grid.weights(grid.tables.envelope, len(surpluses))
    sizes, squares = loops.block_sums(
        grid.blocks_within(len(surpluses)), surpluses / unit, envelope
    )
    spread = np.sqrt(squares.sum(axis=0))
    return (sizes + squares / (spread + TINY)) * unit, spread * unit


class AdaptiveGrid:
    """A function on a grid. `advance` refines it towards a criterion, and can be called again.

    `decay` holds each dimension's relative influence, and makes dimensions open only when needed.
    If it is "ordered", each opens when the one before it is refined.
    """

    def __init__(
        self,
        function: Callable[[np.ndarray], np.ndarray],
        rules: Sequence[Rule],
        decay: np.ndarray | str | None = None,
    ) -> None:
        self.function, self.grid, self.decay = function, SparseGrid(rules), decay
        self.values = function(self.grid.centre[None])
        self.probes, self.probe_values = np.empty((0, len(rules))), self.values[:0]
        self.trusted_from = 0  # the first round after the last that the probes contradicted
        order = np.argsort(-decay, kind="stable") if isinstance(decay, np.ndarray) else None
        self._closed = (list(range(len(rules))) if order is None else order.tolist())[::-1]

    @property
    def evaluations(self) -> int:
        return self.grid.size + len(self.probes)

    def refine_axes(self, dims: np.ndarray) -> None:
        """Lay these axes out in full: one where the function is flat would block its dimension."""
        self._open(len(self._closed), NEVER)
        for dim in dims.tolist():
            self.grid.refine_axis(dim)

    def probe(self, points: np.ndarray | None = None) -> None:
        """Set the points off the grid at which the interpolant is checked."""
        self.probes = _probes(self.grid.rules) if points is None else points
        self.probe_values = self.function(self.probes)

    def advance(
        self, criterion: Criterion, allowance: int, give_up: Callable[[], bool] | None = None
    ) -> Outcome:
        """Refine until the criterion is met, with at most `allowance` more evaluations."""
        grid, history, surprises = self.grid, [], 0
        limit = grid.size + allowance
        self._open(len(self._closed) if self.decay is None else int(not grid.axes), limit)
        if len(grid.sizes) == 1 or grid.size > grid.sizes[-1]:
            self._evaluate()
        while True:
            columns = criterion.columns(self._all_values())
            found = criterion.assess(grid, grid.surpluses(columns[: grid.size]))
            history.append((grid.size, found.value))
            floor = found.noise + grid.accuracy * found.scores.max(axis=0)
            frontier = loops.frontier_scores(
                grid.blocks, grid.slots, grid.frontier, found.scores, found.noise, len(grid.rules)
            )
            stuck = found.scores[grid.stuck].sum(axis=0)
            unopened = self._unopened(found.scores)
            # Rounding errors have random signs, so they add up far more slowly than the rest.
            floor += found.noise * np.sqrt((frontier == 0).sum(axis=0))
            error = SAFETY * (frontier.sum(axis=0) + stuck + unopened.sum(axis=0)) + floor
            surprised, claimed = False, (error <= found.tolerance).all()
            if claimed:
                if not len(self.probes) and grid.size + PROBES <= limit:
                    self.probe()
                    limit -= PROBES
                    continue
                if not len(self.probes):
                    return Outcome(found.value, error, found.tolerance, OUT_OF_BUDGET)
                error, surprised = self._verify(found, columns[grid.size :], history, error)
                if not surprised and (error <= found.tolerance).all():
                    return Outcome(found.value, error, found.tolerance, "")

            unit = np.maximum(found.tolerance, found.noise) + TINY
            room = MAX_STORED // max(columns.shape[1], self.values.shape[1])
            if give_up is not None and give_up():
                problem = "another method suits better"
            elif ((SAFETY * stuck > unit) & (stuck > frontier.sum(axis=0))).any():
                problem = TOO_ROUGH
            else:
                priority = (np.concatenate([frontier, unopened]) / unit).max(axis=1)
                # One more ordinary round often explains a surprise. If not, something is hidden.
                surprises += surprised
                if (surprised and surprises % 2 == 0) or (claimed and not priority.any()):
                    self.trusted_from = len(grid.sizes)
                    problem = self._explore(min(limit, room))
                else:
                    problem = self._refine(priority, min(limit, room))
            if problem:
                if len(self.probes):
                    error = self._verify(found, columns[grid.size :], history, error)[0]
                if problem != AT_ROUNDING:
                    error = np.maximum(error, _drift(history, grid.sizes[1]))
                problem = TOO_LARGE if problem == OUT_OF_BUDGET and room < limit else problem
                return Outcome(found.value, error, found.tolerance, problem)
            self._evaluate()

    def _all_values(self) -> np.ndarray:
        return np.concatenate([self.values, self.probe_values]) if len(self.probes) else self.values

    def _verify(
        self, found: Assessment, at_probes: np.ndarray, history: list, error: np.ndarray
    ) -> tuple[np.ndarray, bool]:
        """Widen the error by what the frontier cannot see; say if the probes contradict it."""
        grid = self.grid
        numbers, basis = grid.basis(self.probes)
        surpluses = found.surpluses[numbers]
        misses = np.abs(basis.T @ surpluses - at_probes).mean(axis=0)
        edge = np.zeros(len(found.scores), bool)
        edge[grid.frontier] = edge[grid.stuck] = True
        edge = np.repeat(edge, np.diff(grid.blocks[:, 0]))[numbers]
        expected = np.abs(basis[edge]).mean(axis=1) @ np.abs(surpluses[edge])
        noise = 100 * ROUNDING * np.abs(at_probes).max(axis=0)
        excess = np.where(misses > noise, misses / (found.slack + TINY), 0.0)
        hidden = (excess > 0.3) & (misses > 3 * expected)
        if hidden.any():
            return np.maximum(error, excess[hidden].max() * found.tolerance), True
        if found.kind is ScoreKind.POINTWISE:
            return np.maximum(error, excess.max() ** 2 * found.tolerance), False
        # Slow convergence shows as a drifting value, long after each increment looks small.
        if found.kind is ScoreKind.INTEGRAL and excess.max() > 0.01:
            # An interpolant that is still far off cannot have a much better integral.
            spread = np.abs(at_probes - at_probes.mean(axis=0)).mean(axis=0) + misses + TINY
            rough = excess * misses / spread * found.tolerance
            error = np.maximum(np.maximum(error, rough), _drift(history))
        # A function seen to be zero everywhere may yet live in a corner.
        unseen = not (found.surpluses.any() or at_probes.any())
        return error, unseen and grid.size < min(1000, 100 * len(grid.rules))

    def _unopened(self, scores: np.ndarray) -> np.ndarray:
        """The scores expected of the dimensions still closed, next first."""
        axes = self.grid.axes
        if self._closed and (self.decay is None or not axes):
            return np.full((1, scores.shape[1]), np.inf)
        if not self._closed or not isinstance(self.decay, np.ndarray):
            return scores[:0]
        recent = list(axes)[len(axes) // 2 :]
        unit = (scores[[axes[j] for j in recent]] / self.decay[recent, None] ** 2).max(axis=0)
        return self.decay[self._closed[::-1], None] ** 2 * unit

    def _refine(self, priority: np.ndarray, limit: int) -> str:
        grid, frontier = self.grid, self.grid.frontier.tolist()
        order = np.argsort(-priority)
        total = np.cumsum(priority[order])
        if not len(total) or total[-1] == np.inf:
            return OUT_OF_BUDGET if self._closed else TOO_ROUGH
        if total[-1] == 0:
            return AT_ROUNDING
        progress, enough = False, grid.size + ROUND_SIZE // len(grid.rules)
        for i in order[: np.searchsorted(total, BULK * total[-1]) + 1].tolist():
            if grid.size >= enough:
                break
            if i >= len(frontier):
                progress |= self._open(1, limit)
            elif grid.refine(frontier[i], limit):
                progress = True
                if isinstance(self.decay, str) and frontier[i] == max(grid.axes.values()):
                    self._open(1, limit)
        return "" if progress else OUT_OF_BUDGET

    def _explore(self, limit: int) -> str:
        """Grow by half, oldest blocks first, to find what the scores gave no sign of."""
        grid = self.grid
        target = grid.size + min(grid.size / 2, ROUND_SIZE // len(grid.rules))
        progress = self._open(len(grid.axes), limit)
        for block in grid.frontier.tolist():
            if grid.size >= target or not grid.refine(block, limit):
                break
            progress = True
        return "" if progress else OUT_OF_BUDGET if len(grid.frontier) else TOO_ROUGH

    def _open(self, count: int, limit: int) -> bool:
        before = len(self._closed)
        for _ in range(min(count, before)):
            if self.grid.open(self._closed[-1], limit):
                self._closed.pop()
        return len(self._closed) < before

    def _evaluate(self) -> None:
        points = self.grid.commit()
        if len(points):
            self.values = np.concatenate([self.values, self.function(points)])


def _drift(history: list[tuple[int, np.ndarray]], base: int = 0) -> np.ndarray:
    """Five times how far the value has moved over the latter half of the points beyond `base`."""
    size, value = history[-1]
    start = max((i for i, (n, _) in enumerate(history) if 2 * n <= size + base), default=0)
    return 5 * np.abs(np.array([earlier for _, earlier in history[start:]]) - value).max(axis=0)


@lru_cache(maxsize=8)
def _design(dim: int) -> np.ndarray:
    return qmc.LatinHypercube(dim, rng=np.random.default_rng(0)).random(PROBES)


def _probes(rules: Sequence[Rule]) -> np.ndarray:
    design = _design(len(rules))
    return np.column_stack([rule.quantile(u) for rule, u in zip(rules, design.T, strict=True)])


def checked_decay(decay: object, dim: int) -> np.ndarray | str | None:
    if decay is None or (isinstance(decay, str) and decay == "ordered"):
        return decay
    sizes = np.zeros(0) if isinstance(decay, str) else np.asarray(decay, float)
    if sizes.shape != (dim,) or not (np.isfinite(sizes) & (sizes > 0)).all():
        raise ValueError(
            f'decay must be "ordered" or {dim} positive numbers, the relative influence of each '
            f"parameter, such as np.arange(1, {dim + 1}) ** -2.0; got {decay!r}."
        )
    return np.maximum(sizes / sizes.max(), 1e-100)
