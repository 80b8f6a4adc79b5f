"""One climb to a local maximum, and the Gaussian that fits there."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import null_space

from .entries import Entries
from .hierarchy import group_moves
from .laplace import principal_axes
from .lbfgs import Effort, Optimum
from .surface import POSTERIOR, Surface
from .tempering import Stage

NARROW = 1e-3  # stands in for a width that is not measured, in units of the prior's
_LARGEST_HESSIAN = 1000
ROUGH = np.log(10)  # the error of a log mass for which no Gaussian fits
_DISCRETE_ROUNDS, _MAX_REFITTED = 20, 4
_POLISHING_ROUNDS = 4
_LEVEL = 0.1  # a slope that leaves a mode a tenth of a standard deviation away
_ROUGHLY = Effort(40, 0.1)
_FIRST_ITERATIONS, _GUIDED_ITERATIONS, _LAST_ITERATIONS = 60, 100, 400


@dataclass(eq=False)
class Peak:
    """A local maximum, with Laplace's approximation.

    Attributes:
        axes: A square root of the covariance, with a row of zeros for each discrete entry. Where
            there are too many entries to measure it, a vector of small steps instead.
        n_climbs: How many climbs ended here.
        mass_error: The standard error of `log_mass`, as far as it is known.
    """

    x: np.ndarray
    logp: float
    axes: np.ndarray
    n_climbs: int = 0
    mass_error: float = 0.0

    @cached_property
    def _moves(self) -> np.ndarray:
        return self.axes.reshape(len(self.x), -1).any(axis=1)

    @cached_property
    def _whitening(self) -> np.ndarray:
        return np.linalg.inv(self.axes[self._moves])

    @cached_property
    def log_mass(self) -> float:
        """Up to a constant that depends on the dimension alone. Laplace's, until it is measured."""
        return self.laplace_log_mass

    @property
    def laplace_log_mass(self) -> float:
        if self.axes.ndim == 1:
            return self.logp
        return self.logp + np.linalg.slogdet(self.axes[self._moves])[1]

    @cached_property
    def widths(self) -> np.ndarray:
        """Each entry's standard deviation, given the rest."""
        if self.axes.ndim == 1:
            return self.axes
        widths = np.zeros(len(self.x))
        widths[self._moves] = 1 / np.linalg.norm(self._whitening, axis=0)
        return widths

    def distances(self, points: np.ndarray) -> np.ndarray:
        """How far away each point is, in standard deviations of the continuous entries."""
        offsets = (points - self.x)[..., self._moves]
        if self.axes.ndim == 1:
            return np.linalg.norm(offsets / self.axes[self._moves], axis=-1)
        return np.linalg.norm(offsets @ self._whitening.T, axis=-1)

    def draws(self, n: int, rng: np.random.Generator) -> np.ndarray:
        normals = rng.normal(size=(n, self.axes.shape[-1]))
        return self.x + (normals * self.axes if self.axes.ndim == 1 else normals @ self.axes.T)


class Climber:
    def __init__(self, surface: Surface, entries: Entries) -> None:
        self.surface, self.entries = surface, entries
        is_upper, scales = entries.is_upper, entries.scales
        self._lower, self._upper = scales * ~is_upper, scales * is_upper
        self.is_hierarchy = bool(is_upper.any())
        self._together = group_moves(surface, entries)
        self.is_spread = is_upper & ~np.isin(range(len(scales)), [*self._together])

    def approach(self, x: np.ndarray, schedule: Sequence[Stage]) -> np.ndarray:
        """Go up easier densities in turn.

        They alone would hand every climb to the prior's mode, so each is tied to its start.
        """
        if (nuisance := self._lower * self.entries.is_nuisance).any():
            # With a noise level that is far too small, the first step would leap out of range.
            x = self.surface.ascend(x, nuisance, _ROUGHLY).x
        stiffness = np.divide(1, self._lower**2, where=self._lower > 0, out=np.zeros(len(x)))
        x = self._by_groups(x, schedule[0] if schedule else POSTERIOR)
        tether = x, stiffness
        for stage in schedule:
            x = self.surface.ascend(x, self._lower, _ROUGHLY, stage, tether).x
        return x

    def around(self, x: np.ndarray, pinned: int, value: float) -> np.ndarray:
        """Set one entry, and fit the others to it."""
        if pinned in self._together:
            move = self._together[pinned]
            x = x + move * (value - x[pinned]) / move[pinned]
            return self._by_groups(self._by_groups(x, POSTERIOR, pinned), POSTERIOR)
        is_pinned = np.arange(len(x)) == pinned
        return self.surface.ascend(
            np.where(is_pinned, value, x), self._lower * ~is_pinned, _ROUGHLY
        ).x

    def across(self, x: np.ndarray, direction: np.ndarray) -> Optimum:
        """The top of the plane through `x` that is normal to `direction`, in the prior's widths."""
        scales = self.entries.scales * ~self.is_spread
        moves = scales > 0
        if not 1 < moves.sum() <= _LARGEST_HESSIAN:
            return Optimum(x, self.surface.height(x))
        plane = null_space([direction[moves] / scales[moves]])
        return self.surface.ascend(x, np.diag(scales)[:, moves] @ plane, _ROUGHLY)

    def _by_groups(self, x: np.ndarray, stage: Stage, pinned: int | None = None) -> np.ndarray:
        moves = [move for i, move in self._together.items() if i != pinned]
        return self.surface.ascend(x, np.column_stack(moves), _ROUGHLY, stage).x if moves else x

    def summit(
        self,
        x: np.ndarray,
        guide: Peak | None,
        has_arrived: Callable[[np.ndarray], bool],
        stride: float,
    ) -> Optimum:
        """Go up the posterior itself. The shape of `guide` speeds up a climb that drags on.

        `stride` is the length of the first step, in the prior's widths.
        """
        # A spread shrinks with every pass, so climbs can only agree if all start it afresh.
        x = np.where(self.is_spread, self.entries.initial, x)
        for _ in range(_DISCRETE_ROUNDS):
            if self.is_hierarchy:
                # Only the spreads have a funnel, so all else may then move together.
                for axes in (self._lower, self._upper, self.entries.scales * ~self.is_spread):
                    optimum = self.surface.ascend(x, axes, Effort(200, 0.01, has_arrived))
                    x = optimum.x
            else:
                optimum = self._jointly(x, guide, has_arrived, stride)
            x = self._best_counts(optimum)
            if np.array_equal(x, optimum.x):
                x = self._best_refitted_counts(optimum)
            if np.array_equal(x, optimum.x):
                break
        return optimum

    def _jointly(
        self,
        x: np.ndarray,
        guide: Peak | None,
        has_arrived: Callable[[np.ndarray], bool],
        stride: float,
    ) -> Optimum:
        passes = [(stride * self._lower, _FIRST_ITERATIONS), (self._lower, _LAST_ITERATIONS)]
        if guide is not None and guide.axes.ndim == 2:
            passes.insert(1, (guide.axes, _GUIDED_ITERATIONS))
        logp = -np.inf
        for axes, iterations in passes:
            optimum = self.surface.ascend(x, axes, Effort(iterations, 0.01, has_arrived))
            if has_arrived(optimum.x) or not optimum.logp > logp + _LEVEL**2:
                break
            x, logp = optimum
        return optimum

    def _best_counts(self, optimum: Optimum) -> np.ndarray:
        """Each discrete entry in turn takes the best of its neighbours and the prior's draws."""
        x, logp = optimum
        for i in np.flatnonzero(self.entries.is_count):
            for value in np.union1d(self.entries.points[:, i], [x[i] - 1, x[i] + 1]):
                trial = x.copy()
                trial[i] = value
                if (trial_logp := self.surface.height(trial)) > logp:
                    x, logp = trial, trial_logp
        return x

    def _best_refitted_counts(self, optimum: Optimum) -> np.ndarray:
        """A count that trades off with a continuous entry can only move if that follows it."""
        counts, best = np.flatnonzero(self.entries.is_count), optimum
        for i in counts if len(counts) <= _MAX_REFITTED else ():
            for step in (-1, 1):
                trial = optimum.x.copy()
                trial[i] += step
                refitted = self.surface.ascend(trial, self._lower, _ROUGHLY)
                best = max(best, refitted, key=lambda optimum: optimum.logp)
        return best.x

    def peak(self, optimum: Optimum) -> Peak:
        """Measure the curvature, and with its help finish the climb."""
        scales = self.entries.scales
        if len(scales) > _LARGEST_HESSIAN:
            return Peak(*optimum, NARROW * scales, mass_error=ROUGH)
        axes = np.diag(NARROW * self._lower)[:, self._lower > 0]
        for _ in range(_POLISHING_ROUNDS):
            axes = self._principal_axes(optimum.x, axes)
            slope = self.surface.near(optimum.x)(optimum.x)[1] @ axes
            if np.linalg.norm(slope) < _LEVEL:
                break
            start, optimum = optimum, self.surface.ascend(optimum.x, axes, Effort(60, 0.01))
            if optimum.logp < start.logp + _LEVEL**2:
                break
        if self.is_hierarchy:  # no Gaussian fits both levels, so each is taken given the other
            guess = np.diag(NARROW * self._upper)[:, self._upper > 0]
            axes = np.hstack([axes, self._principal_axes(optimum.x, guess)])
        return Peak(*optimum, axes, mass_error=ROUGH * self.is_hierarchy)

    def given(self, x: np.ndarray, is_held: np.ndarray, guess: np.ndarray | None = None) -> Peak:
        """The peak in the other entries, when some are held. `guess` is at its axes."""
        if guess is None:
            scales = self.entries.scales * ~is_held
            guess = self._principal_axes(x, np.diag(NARROW * scales)[:, scales > 0])
        optimum = self.surface.ascend(x, guess, Effort(60, 0.03))
        return Peak(*optimum, self._principal_axes(optimum.x, guess))

    def _principal_axes(self, x: np.ndarray, guess: np.ndarray) -> np.ndarray:
        if not guess.size:
            return guess
        axes, is_concave = principal_axes(self.surface.near(x), x, guess)
        if is_concave:
            return axes
        # A saddle, a wall or a flat: no direction is taken to be wider than the prior.
        scales = np.where(self.entries.is_count, 1, self.entries.scales)[:, None]
        directions, lengths, _ = np.linalg.svd(axes / scales, full_matrices=False)
        return scales * directions * lengths.clip(max=1) * guess.any(axis=1)[:, None]
