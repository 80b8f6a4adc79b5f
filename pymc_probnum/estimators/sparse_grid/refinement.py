"""The dimension-adaptive loop, and the evidence it wants before it calls a result converged."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from pymc_probnum.estimators.evaluations import NotFiniteError
from pymc_probnum.estimators.leja import Rule
from pymc_probnum.estimators.stopping import (
    ROUNDING,
    STANDARD_ERRORS,
    TINY,
    Approximation,
    StopReason,
)

from . import loops
from .criteria import ArrayMap, Assessment, Criterion, ScoreKind
from .grid import NEVER, SparseGrid
from .probes import OUTER_MASS, PROBES, outer_probes, random_probes

type Decay = np.ndarray | str | None
type History = list[tuple[int, np.ndarray]]  # the grid's size and the value, round by round

SAFETY = 10.0  # times the frontier's scores
DRIFT_SAFETY = 5.0  # times the value's recent movement
UNFINISHED_SAFETY = 4.0  # more, for a run that has not passed the checks, or that they do not suit
BULK = 0.6  # the share of the estimated error that one round refines
UNEXPLAINED = 3.0  # a probe's miss over what the frontier predicts there
HARMFUL, NEGLIGIBLE = 0.3, 0.01  # a probe's miss over the slack
ROUGH_PROBES = 512  # the most, for a function with a kink or a jump
ROUGH_LEVEL, SLOW_DECAY = 12, 1e-3  # see `_looks_rough`
OUTER_WEIGHT = 0.01  # of the prior, between the first nodes and an outer probe
OUTER_UNEXPLAINED = 10.0
TAIL_SAFETY = 10.0  # the mass that an outer probe stands for, over the mass beyond it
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
        self.probe_outer(*outer_probes(rules))
        self.is_rough, self._off_grid = False, 0
        self.trusted_from = 0  # the first round after the last that the probes contradicted
        order = list(range(len(rules)))
        if isinstance(decay, np.ndarray):
            order = np.argsort(-decay, kind="stable").tolist()
        self._closed = order[::-1]  # the dimensions not yet opened, the next one last

    @property
    def evaluations(self) -> int:
        return self.grid.size + self._off_grid

    def refine_axes(self, dims: np.ndarray) -> None:
        """Lay these axes out in full: one where the function is flat would block its dimension."""
        self._open(len(self._closed), NEVER)
        for dim in dims.tolist():
            self.grid.refine_axis(dim)

    def probe(self, points: np.ndarray | None = None) -> None:
        """Set the points off the grid at which the interpolant is checked."""
        self.probes = random_probes(self.grid.rules, PROBES) if points is None else points
        self.probe_values = self.function(self.probes)
        self._off_grid += len(self.probes)

    def probe_outer(self, points: np.ndarray, masses: np.ndarray | float = OUTER_MASS) -> None:
        """Set points far out to check it at, as the run ends, and the mass beyond each."""
        self._outer_masses = np.broadcast_to(masses, len(points))
        self._outer_points, self.outer, self.outer_values = points, points[:0], self.values[:0]

    def advance(
        self, criterion: Criterion, allowance: int, give_up: Callable[[], bool] = lambda: False
    ) -> Approximation:
        """Refine until the criterion is met, with at most `allowance` more evaluations."""
        grid, surprises, most = self.grid, 0, self.evaluations + allowance
        limit = most - self._off_grid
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
            surprised, claimed = False, bool((error <= found.tolerance).all())
            if self._add_probes(found, claimed, is_stuck, limit - grid.size):
                limit = most - self._off_grid
                continue
            if claimed:
                if not len(self.probes):  # there was no room for them, so anything may be hidden
                    status = StopReason.OUT_OF_BUDGET
                    return Approximation(found.value, error + np.inf, found.tolerance, status)
                error, surprised = self._verify(found, columns[grid.size :], history, error)
                if not surprised and (error <= found.tolerance).all():
                    unchecked = len(self._outer_points) > 0
                    status = StopReason.OUT_OF_BUDGET if unchecked else StopReason.CONVERGED
                    return Approximation(found.value, error, found.tolerance, status)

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
                error = self._unfinished(found, history, error)
            if stop is StopReason.OUT_OF_BUDGET and room < limit:
                stop = StopReason.OUT_OF_MEMORY
            return Approximation(found.value, error, found.tolerance, stop)

    def _all_values(self) -> np.ndarray:
        if not len(self.probes):
            return self.values
        return np.concatenate([self.values, self.probe_values, self.outer_values])

    def _add_probes(self, found: Assessment, claimed: bool, is_stuck: bool, room: int) -> bool:
        """Evaluate the probes that are due, if there is room for them. Says if there were any."""
        # A smooth function can look rough until it is resolved, so wait for the run's end.
        is_ending = claimed or is_stuck or room < self.grid.size
        count = min(ROUGH_PROBES, room // 2)
        if is_ending and count > 2 * PROBES and not self.is_rough and self._looks_rough(found):
            self.is_rough = True
            self.probe(random_probes(self.grid.rules, count))
            return True
        if claimed and not len(self.probes) and room >= PROBES:
            self.probe()
            return True
        if is_ending and len(self.probes) and 0 < len(self._outer_points) <= room:
            points, self._outer_points = self._outer_points, self._outer_points[:0]
            self._off_grid += len(points)
            # A solver that fails this far out says nothing about the interpolant.
            with suppress(NotFiniteError), np.errstate(all="ignore"):
                self.outer_values, self.outer = self.function(points), points
            return True
        return False

    def _looks_rough(self, found: Assessment) -> bool:
        """Whether the surpluses in some dimension fall like a power of the level, as at a kink.

        Over levels 1 to k, it compares their squares in the last quarter with those in the second.
        """
        # A bound is checked by the posterior's probes, not by the prior's.
        if found.kind is ScoreKind.BOUND or self.grid.slots[:, 1].max(initial=0) < ROUGH_LEVEL:
            return False
        unit = np.abs(found.surpluses).max(axis=0) + TINY
        floor = np.maximum(NEGLIGIBLE * found.slack / unit, 1e-10)
        by_block = self.grid.block_squares(found.surpluses / unit)
        for squares in self.grid.by_level(by_block, ROUGH_LEVEL):
            quarter = len(squares) // 4
            late, early = squares[-quarter:].sum(axis=0), squares[quarter : 2 * quarter].sum(axis=0)
            if ((late > SLOW_DECAY * early) & (np.sqrt(late) > floor)).any():
                return True
        return False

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
        self, found: Assessment, off_grid: np.ndarray, history: History, error: np.ndarray
    ) -> tuple[np.ndarray, bool]:
        """Widen the error by what the frontier cannot see; say if the probes contradict it."""
        at_probes, at_outer = np.split(off_grid, [len(self.probes)])
        misses, expected = self._misses(found, self.probes, at_probes)
        outer, expected_outer = map(np.abs, self._misses(found, self.outer, at_outer))
        typical, slack = np.abs(misses).mean(axis=0), found.slack + TINY
        weight = OUTER_WEIGHT**0.5 if found.kind is ScoreKind.POINTWISE else OUTER_WEIGHT
        unexplained = np.maximum(
            np.where(typical > UNEXPLAINED * expected.mean(axis=0), typical, 0.0),
            weight * outer.max(axis=0, where=outer > OUTER_UNEXPLAINED * expected_outer, initial=0),
        )
        hidden = unexplained / slack

        if found.kind is ScoreKind.POINTWISE:
            in_tails = TAIL_SAFETY * self._outer_masses[: len(outer)] @ outer**2
            error = np.max([error, (misses**2).mean(axis=0) + in_tails, hidden**2], axis=0)
            error *= UNFINISHED_SAFETY if self.is_rough else 1
        elif hidden.max() > HARMFUL:
            error = np.maximum(error, hidden.max() * found.tolerance)
        if found.kind is ScoreKind.INTEGRAL and (typical > NEGLIGIBLE * slack).any():
            # An interpolant that is off by e leaves about e^2 / spread in its integral.
            spread = np.abs(at_probes - at_probes.mean(axis=0)).mean(axis=0) + typical + TINY
            left = typical * (typical / spread)
            if self.is_rough:
                # The scores mean little here, but the probes are a Monte Carlo sample of the error.
                doubt = STANDARD_ERRORS * misses.std(axis=0) / np.sqrt(len(misses))
                left = np.maximum(left, np.abs(misses.mean(axis=0)) + doubt)
            # Slow convergence shows as a drifting value, long after each increment looks small.
            error = np.max([error, left / slack * found.tolerance, _drift(history)], axis=0)
        # A function seen to be zero everywhere may yet live in a corner.
        unseen = not (found.surpluses.any() or off_grid.any())
        searching = unseen and self.grid.size < min(1000, 100 * len(self.grid.rules))
        return error, searching or hidden.max() > HARMFUL

    def _unfinished(self, found: Assessment, history: History, error: np.ndarray) -> np.ndarray:
        """The error of a run that stopped short: at least what its latter half has changed."""
        grid = self.grid
        if found.kind is ScoreKind.BOUND:
            return error
        if found.kind is ScoreKind.POINTWISE:
            change = found.scores[2 * grid.blocks[:-1, 0] >= grid.size + grid.sizes[1]].sum(axis=0)
        else:
            change = _drift(history, grid.sizes[1])
        return UNFINISHED_SAFETY * np.maximum(error, change)

    def _misses(
        self, found: Assessment, points: np.ndarray, values: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The interpolant's errors at `points`, and the sizes that its frontier predicts."""
        misses, expected, on_edge = (
            np.empty(values.shape),
            np.empty(values.shape),
            self.grid.on_edge(),
        )
        for i in range(0, len(points), PROBES):  # so that the basis stays small
            part = slice(i, i + PROBES)
            numbers, basis = self.grid.basis(points[part])
            surpluses, sizes = found.surpluses[numbers], np.abs(basis.T)
            miss = basis.T @ surpluses - values[part]
            rounding = 100 * ROUNDING * (sizes @ np.abs(surpluses))
            misses[part] = np.where(np.abs(miss) > rounding, miss, 0.0)
            expected[part] = sizes @ (np.abs(surpluses) * on_edge[numbers, None])
        return misses, expected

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
    """The least error worth aiming for in each output, by which their scores are compared."""
    return np.maximum(found.tolerance, found.rounding) + TINY


def _drift(history: History, base: int = 0) -> np.ndarray:
    """A multiple of how far the value moved over the latter half of the points beyond `base`."""
    size, value = history[-1]
    start = max((i for i, (n, _) in enumerate(history) if 2 * n <= size + base), default=0)
    recent = np.array([earlier for _, earlier in history[start:]])
    return DRIFT_SAFETY * np.abs(recent - value).max(axis=0)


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
