"""The dimension-adaptive loop, and the evidence it wants before it calls a result converged."""

from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
from scipy.stats import qmc

from pymc_probnum.estimators.leja import Rule
from pymc_probnum.estimators.stopping import ROUNDING, TINY, Outcome, StopReason

from . import loops
from .criteria import ArrayMap, Assessment, Criterion, ScoreKind
from .grid import NEVER, SparseGrid

type Decay = np.ndarray | str | None
type History = list[tuple[int, np.ndarray]]  # the grid's size and the value, round by round

SAFETY = 10.0  # times the frontier's scores
DRIFT_SAFETY = 5.0  # times the value's recent movement
BULK = 0.6  # the share of the estimated error that one round refines
PROBES = 16
UNEXPLAINED = 3.0  # a probe's miss over what the frontier predicts there
HARMFUL, NEGLIGIBLE = 0.3, 0.01  # a probe's miss over the slack
MAX_STORED = 50_000_000  # points times outputs
ROUND_SIZE = 4_000_000  # points times dimensions


class AdaptiveGrid:
    """A function on a grid. `advance` refines it towards a criterion, and can be called again.

    `decay` holds each dimension's relative influence, and makes dimensions open only when needed.
    If it is "ordered", each opens when the one before it is refined.
    """

    def __init__(self, function: ArrayMap, rules: Sequence[Rule], decay: Decay = None) -> None:
        self.function, self.grid, self.decay = function, SparseGrid(rules), decay
        self.values = function(self.grid.centre[None])
        self.probes, self.probe_values = np.empty((0, len(rules))), self.values[:0]
        self.trusted_from = 0  # the first round after the last that the probes contradicted
        order = list(range(len(rules)))
        if isinstance(decay, np.ndarray):
            order = np.argsort(-decay, kind="stable").tolist()
        self._closed = order[::-1]  # the dimensions not yet opened, the next one last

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
        self, criterion: Criterion, allowance: int, give_up: Callable[[], bool] = lambda: False
    ) -> Outcome:
        """Refine until the criterion is met, with at most `allowance` more evaluations."""
        grid, surprises, limit = self.grid, 0, self.grid.size + allowance
        history: History = []
        if self.decay is None:
            self._open(len(self._closed), limit)
        elif not grid.axes:
            self._open(1, limit)
        if len(grid.sizes) == 1 or grid.size > grid.sizes[-1]:
            self._evaluate()
        while True:
            columns = criterion.columns(self._all_values())
            found = criterion.assess(grid, grid.surpluses(columns[: grid.size]))
            history.append((grid.size, found.value))
            error, candidates, is_stuck = self._estimate(found)
            surprised, claimed = False, (error <= found.tolerance).all()
            if claimed:
                if not len(self.probes):
                    if grid.size + PROBES > limit:
                        status = StopReason.OUT_OF_BUDGET
                        return Outcome(found.value, error, found.tolerance, status)
                    self.probe()
                    limit -= PROBES
                    continue
                error, surprised = self._verify(found, columns[grid.size :], history, error)
                if not surprised and (error <= found.tolerance).all():
                    return Outcome(found.value, error, found.tolerance, StopReason.CONVERGED)

            room = MAX_STORED // max(columns.shape[1], self.values.shape[1])
            priority = (candidates / _unit(found)).max(axis=1)
            # One more ordinary round often explains a surprise. If not, something is hidden.
            surprises += surprised
            stop: StopReason | None
            if give_up():
                stop = StopReason.ABANDONED
            elif is_stuck:
                stop = StopReason.TOO_ROUGH
            elif (surprised and surprises % 2 == 0) or (claimed and not priority.any()):
                self.trusted_from = len(grid.sizes)
                stop = self._explore(min(limit, room))
            else:
                stop = self._refine(priority, min(limit, room))
            if stop is None:
                self._evaluate()
                continue

            if len(self.probes):
                error = self._verify(found, columns[grid.size :], history, error)[0]
            if stop is not StopReason.ROUNDING:
                error = np.maximum(error, _drift(history, grid.sizes[1]))
            if stop is StopReason.OUT_OF_BUDGET and room < limit:
                stop = StopReason.OUT_OF_MEMORY
            return Outcome(found.value, error, found.tolerance, stop)

    def _all_values(self) -> np.ndarray:
        return np.concatenate([self.values, self.probe_values]) if len(self.probes) else self.values

    def _estimate(self, found: Assessment) -> tuple[np.ndarray, np.ndarray, bool]:
        """The error by the scores alone, and the scores of the frontier and the closed dimensions.

        The last result says whether too much of the error lies at the rules' last levels.
        """
        grid = self.grid
        frontier = loops.frontier_scores(
            grid.blocks, grid.slots, grid.frontier, found.scores, found.rounding, len(grid.rules)
        )
        stuck, unopened = found.scores[grid.stuck].sum(axis=0), self._unopened(found.scores)
        floor = found.rounding + grid.accuracy * found.scores.max(axis=0)
        # Rounding errors have random signs, so they add up far more slowly than the rest.
        floor += found.rounding * np.sqrt((frontier == 0).sum(axis=0))
        error = SAFETY * (frontier.sum(axis=0) + stuck + unopened.sum(axis=0)) + floor
        is_stuck = ((SAFETY * stuck > _unit(found)) & (stuck > frontier.sum(axis=0))).any()
        return error, np.concatenate([frontier, unopened]), bool(is_stuck)

    def _verify(
        self, found: Assessment, at_probes: np.ndarray, history: History, error: np.ndarray
    ) -> tuple[np.ndarray, bool]:
        """Widen the error by what the frontier cannot see; say if the probes contradict it."""
        grid = self.grid
        numbers, basis = grid.basis(self.probes)
        surpluses = found.surpluses[numbers]
        misses = np.abs(basis.T @ surpluses - at_probes).mean(axis=0)
        edge = grid.on_edge()[numbers]
        expected = np.abs(basis[edge]).mean(axis=1) @ np.abs(surpluses[edge])
        rounding = 100 * ROUNDING * np.abs(at_probes).max(axis=0)
        excess = np.where(misses > rounding, misses / (found.slack + TINY), 0.0)
        hidden = (excess > HARMFUL) & (misses > UNEXPLAINED * expected)
        if hidden.any():
            return np.maximum(error, excess[hidden].max() * found.tolerance), True
        if found.kind is ScoreKind.POINTWISE:
            return np.maximum(error, excess.max() ** 2 * found.tolerance), False
        if found.kind is ScoreKind.INTEGRAL and excess.max() > NEGLIGIBLE:
            # An interpolant that is off by e leaves about e^2 / spread in its integral.
            spread = np.abs(at_probes - at_probes.mean(axis=0)).mean(axis=0) + misses + TINY
            error = np.maximum(error, excess * misses / spread * found.tolerance)
            # Slow convergence shows as a drifting value, long after each increment looks small.
            error = np.maximum(error, _drift(history))
        # A function seen to be zero everywhere may yet live in a corner.
        unseen = not (found.surpluses.any() or at_probes.any())
        return error, unseen and grid.size < min(1000, 100 * len(grid.rules))

    def _unopened(self, scores: np.ndarray) -> np.ndarray:
        """The scores expected of the dimensions still closed, next first: const * decay^2."""
        axes = self.grid.axes
        if self._closed and (self.decay is None or not axes):
            return np.full((1, scores.shape[1]), np.inf)
        if not self._closed or not isinstance(self.decay, np.ndarray):
            return scores[:0]
        recent = list(axes)[len(axes) // 2 :]
        constant = (scores[[axes[j] for j in recent]] / self.decay[recent, None] ** 2).max(axis=0)
        return self.decay[self._closed[::-1], None] ** 2 * constant

    def _refine(self, priority: np.ndarray, limit: int) -> StopReason | None:
        """Plan the successors of the blocks that hold the bulk of the error."""
        grid, frontier = self.grid, self.grid.frontier.tolist()
        order = np.argsort(-priority)
        total = np.cumsum(priority[order])
        if not len(total) or total[-1] == np.inf:
            return StopReason.OUT_OF_BUDGET if self._closed else StopReason.TOO_ROUGH
        if total[-1] == 0:
            return StopReason.ROUNDING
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
        return None if progress else StopReason.OUT_OF_BUDGET

    def _explore(self, limit: int) -> StopReason | None:
        """Grow by half, oldest blocks first, to find what the scores gave no sign of."""
        grid = self.grid
        target = grid.size + min(grid.size / 2, ROUND_SIZE // len(grid.rules))
        progress = self._open(len(grid.axes), limit)
        for block in grid.frontier.tolist():
            if grid.size >= target or not grid.refine(block, limit):
                break
            progress = True
        if progress:
            return None
        return StopReason.OUT_OF_BUDGET if len(grid.frontier) else StopReason.TOO_ROUGH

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


def _unit(found: Assessment) -> np.ndarray:
    return np.maximum(found.tolerance, found.rounding) + TINY


def _drift(history: History, base: int = 0) -> np.ndarray:
    """A multiple of how far the value moved over the latter half of the points beyond `base`."""
    size, value = history[-1]
    start = max((i for i, (n, _) in enumerate(history) if 2 * n <= size + base), default=0)
    recent = np.array([earlier for _, earlier in history[start:]])
    return DRIFT_SAFETY * np.abs(recent - value).max(axis=0)


@lru_cache(maxsize=8)
def _design(dim: int) -> np.ndarray:
    return qmc.LatinHypercube(dim, rng=np.random.default_rng(0)).random(PROBES)


def _probes(rules: Sequence[Rule]) -> np.ndarray:
    design = _design(len(rules))
    return np.column_stack([rule.quantile(u) for rule, u in zip(rules, design.T, strict=True)])


def checked_decay(decay: object, dim: int) -> Decay:
    if decay is None or (isinstance(decay, str) and decay == "ordered"):
        return decay
    sizes = np.zeros(0) if isinstance(decay, str) else np.asarray(decay, float)
    if sizes.shape != (dim,) or not (np.isfinite(sizes) & (sizes > 0)).all():
        raise ValueError(
            f'decay must be "ordered" or {dim} positive numbers, the relative influence of each '
            f"parameter, such as np.arange(1, {dim + 1}) ** -2.0; got {decay!r}."
        )
    return np.maximum(sizes / sizes.max(), 1e-100)
