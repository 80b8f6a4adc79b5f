"""A solver that is shown, by successive levels, to give the equation's own posterior."""

import math
import time
from functools import cached_property

import numpy as np
import pymc as pm
from pytensor.graph import Apply

from pymc_probnum.forward import Evaluate, ForwardModel, Solution
from pymc_probnum.inputs import current_value
from pymc_probnum.model_graph.evaluate import Draws, count, rows
from pymc_probnum.model_graph.failures import evaluator, failure_reason
from pymc_probnum.model_graph.log_density import BatchedDensity
from pymc_probnum.model_graph.rewrite import free_parents
from pymc_probnum.model_graph.swap import Swap, marks, nodes_of, unchanged

TOLERANCE, MAX_ERROR = 0.05, 0.1  # in posterior sds: the aim, and what passes for converged
N_PILOTS, _N_SCOUTS = 8, 3
_MAX_LEVEL = 12
# The ratio of one gap to the one before is taken to be at least these, given one gap, two, or
# more. The first gap says little: it is often a change of method.
_LEAST_RATIOS = (0.9, 0.5, 0.25)
_DRIFT = 100  # gaps to come, where they do not shrink
_GROWTH = 4  # of the cost from one level to the next, if it has not been seen to be more
# In seconds. Looking ahead ends after a level that is not cheap, and skips one after a trifle.
_CHEAP, _TRIFLE = 0.5, 0.01


class NoFinerLevel(ValueError):
    """A forward model refused to be refined further, as it does past its limit of size."""


class Reference:
    """A model's log-density with ever `finer` forward models, and the first that is good enough.

    The *gap* between two levels is the sd, over draws, of the difference of their log-densities.
    To first order it bounds the shift of any posterior mean, in that quantity's sds.

    Args:
        model: Any model. Its solver noise is switched off.
        refine: Gives the reference outright, which is then taken on trust.

    Attributes:
        level: The cheapest level, from 1, that has converged; or else the finest.
        errors: For each level that `converge` tried, its gap to the limit.
        seconds: For each level, the time of one evaluation.
        obstacle: Why `converge` stopped short, if it did.
    """

    def __init__(self, model: pm.Model, refine: Swap | None = None) -> None:
        self.model, self.refine = model, refine
        self.level, self.errors = 1, [math.inf, 0.0 if refine else math.inf]
        self.seconds: dict[int, float] = {}
        self.obstacle: str | None = None
        self._point: Draws = {}
        self._members: dict[ForwardModel, list[ForwardModel]] = {}
        self._densities: dict[int, BatchedDensity] = {}
        self._informed: dict[ForwardModel, None] = {}  # those that a density reads
        self._pilots: Draws = {}
        self._logps: dict[int, np.ndarray] = {}
        self._least_top = 1
        self._has_looked_ahead = False

    @property
    def swap(self) -> Swap:
        return self.at(self.level)

    @property
    def density(self) -> BatchedDensity:
        return self.density_at(self.level)

    @property
    def error(self) -> float:
        return self.errors[self.level]

    @property
    def converged(self) -> bool:
        return self.error <= MAX_ERROR

    def adapt(self, draws: Draws) -> None:
        """Levels that are built from now on suit the first of these draws."""
        self._point = rows(draws, [0])

    def at(self, level: int) -> Swap:
        """The swap to that member of each forward model's sequence. The last member repeats."""
        return (lambda forward: self._member(forward, level)) if level else unchanged

    def density_at(self, level: int) -> BatchedDensity:
        def swap(forward: ForwardModel) -> ForwardModel:
            self._informed[forward] = None
            return self._member(forward, level)

        if level not in self._densities:
            self._densities[level] = BatchedDensity(self.model, swap)
        return self._densities[level]

    def stand_in(self, density: BatchedDensity) -> None:
        """Take for level 0 the model's own density, which has no solver noise."""
        self._densities.setdefault(0, density)

    def converge(self, draws: Draws, seconds: float = 600, tolerance: float = TOLERANCE) -> None:
        """Climb until the error at the first few draws is within `tolerance`.

        Beyond the second level, none is begun that would take it past `seconds`.
        """
        if self.refine:
            return
        self._use(rows(draws, slice(N_PILOTS)))
        deadline, top, self.obstacle = time.perf_counter() + seconds, 0, None
        while top < self._least_top or self.errors[top] > tolerance or self._looks_ahead(top):
            if obstacle := self._obstacle(top + 1, deadline):
                self.obstacle = obstacle
                break
            top += 1
            self.errors = _errors([self._logp(level) for level in range(top + 1)])
        if top < self._least_top:  # whatever agrees so far has missed something
            self.errors = [math.inf] * (max(top, 1) + 1)
        good = (level for level in range(1, top) if self.errors[level] <= tolerance)
        self.level = next(good, max(top, 1))

    def gap(self, logp: np.ndarray, draws: Draws) -> float:
        """That between level 1 and a density that is `logp`, at the first few draws."""
        self._use(rows(draws, slice(N_PILOTS)))
        return _gap(logp[:N_PILOTS], self._logp(1))

    def _use(self, pilots: Draws) -> None:
        if not self._point:
            self.adapt(pilots)
        if not all(np.array_equal(x, self._pilots.get(rv, ())) for rv, x in pilots.items()):
            self._pilots, self._logps = pilots, {}

    def _obstacle(self, level: int, deadline: float) -> str | None:
        """Evaluate this level, or say why not."""
        if level > _MAX_LEVEL:
            return f"{_MAX_LEVEL} levels were not enough."
        if level > max(self._least_top, 2) and len(self._logps.get(level, ())) < N_PILOTS:
            latest, earlier = self.seconds[level - 1], self.seconds[level - 2]
            needed = N_PILOTS * latest * np.clip(latest / earlier, _GROWTH, _GROWTH**2)
            if time.perf_counter() + needed > deadline:
                return "The next level would take too long; raise `max_seconds`."
        try:
            if self._is_past_end(level):
                return "There is no finer level."
            logp = self._logp(level)
        except (NoFinerLevel, MemoryError) as error:
            return f"The next level cannot be built: {error}"
        if np.isfinite(logp).mean() <= 1 / 2:
            draw = rows(self._pilots, ~np.isfinite(logp))
            return f"The next level fails. {failure_reason(self.density_at(level), draw)}"
        return None

    def _looks_ahead(self, top: int) -> bool:
        """Whether a later level disagrees with those up to `top`, which agree with one another."""
        if self._has_looked_ahead:
            return False
        self._has_looked_ahead = True
        last = max(forward.look_ahead for forward in self._informed)
        level, building = top, 0.0
        while level < last:
            solving = _N_SCOUTS * self.seconds[level]
            if level > 1 and building + solving > _CHEAP:
                break
            level = min(level + 1 + (solving < _TRIFLE), last)
            start = time.process_time()
            try:
                if self._is_past_end(level):
                    break
                self.density_at(level)
                building = time.process_time() - start
                logp = self._logp(level, _N_SCOUTS)[:_N_SCOUTS]
            except (NoFinerLevel, MemoryError):
                break
            if not np.isfinite(logp).all():
                break
            if _gap(self._logp(top)[:_N_SCOUTS], logp) > TOLERANCE + 2 * self.errors[top]:
                self._least_top, self._has_looked_ahead = level, False
                return True
        return False

    def _logp(self, level: int, n_draws: int = N_PILOTS) -> np.ndarray:
        """At the first pilots. They go in two lots, so that the second is timed without set-up."""
        density, logp = self.density_at(level), self._logps.get(level, np.empty(0))
        for stop in (_N_SCOUTS, n_draws):
            if (stop := min(stop, count(self._pilots))) > len(logp):
                start, lot = time.perf_counter(), rows(self._pilots, slice(len(logp), stop))
                logp = np.append(logp, density(lot)[0])
                self.seconds[level] = (time.perf_counter() - start) / count(lot)
        self._logps[level] = logp
        return logp

    def _is_past_end(self, level: int) -> bool:
        self.density_at(1)
        return all(self._member(x, level) is self._member(x, level - 1) for x in self._informed)

    def _member(self, forward: ForwardModel, level: int) -> ForwardModel:
        members = self._members.setdefault(forward, [forward])
        if self.refine and level and len(members) == 1:
            members.append(self.refine(forward))
        while len(members) <= level and not self.refine:
            try:
                members.append(members[-1].finer(self._evaluator(forward)))
            except ValueError as error:
                raise NoFinerLevel(str(error)) from error
        return members[min(level, len(members) - 1)]

    def _evaluator(self, forward: ForwardModel) -> Evaluate:
        mark = self._marks.get(forward)
        if mark and self._point and {*free_parents(self.model, mark.inputs[1:])} <= {*self._point}:
            return evaluator(self.model, mark, self._point)
        return lambda x: np.asarray(current_value(x))

    @cached_property
    def _marks(self) -> dict[ForwardModel, Apply]:
        nodes = marks(self.model) + nodes_of(Solution, self.model.deterministics)
        return {node.op.forward: node for node in nodes}


def _gap(one: np.ndarray, other: np.ndarray) -> float:
    both = np.isfinite(one) & np.isfinite(other)
    if both.sum() < 2 or (np.isfinite(one) != np.isfinite(other)).mean() > 1 / 4:
        return math.inf
    return float((one[both] - other[both]).std(ddof=1))


def _errors(logps: list[np.ndarray]) -> list[float]:
    """Each level's gap to the finest, plus the geometric series of the gaps still to come."""
    gaps = [*map(_gap, logps, logps[1:])]
    seen = gaps[-1] / gaps[-2] if len(gaps) > 1 and gaps[-1] < gaps[-2] else 1
    ratio = np.clip(seen, _LEAST_RATIOS[min(len(gaps), 3) - 1], _LEAST_RATIOS[0])
    rest = gaps[-1] * ratio / (1 - ratio)
    if len(gaps) >= 3 and seen > ratio:
        # Gaps that no longer shrink either add up without end, or are a solver's own noise.
        widest = max(gaps[-3:])
        rest = widest * (_DRIFT if _gap(logps[-4], logps[-1]) > 1.5 * widest else 2)
    return [_gap(logp, logps[-1]) + rest for logp in logps]
