"""Short steps from a fit's draws, which find what the draws themselves cannot show."""

from collections.abc import Sequence

import numpy as np

from pymc_probnum.model_graph.evaluate import rows
from pymc_probnum.model_graph.failures import failure_reason
from pymc_probnum.model_graph.log_density import BatchedDensity

from .cloud import Cloud, OfPoints

_N_PROBES, _MORE_PROBES, _CLEAR_COUNT = 100, 400, 5
_BISECTIONS = 6
_N_SLOPES, _MAX_WRONG_SLOPES = 12, 2
_SLOPE_TOLERANCE = 0.3  # of a slope, or of the usual one, which is 1 per sd
_STRETCH, _FLAT = 10, 0.1


class Probes:
    """Steps from the draws in `order`, through the density from which they were sampled.

    `score` is that density's gradient, if the sampler followed it. NUTS diverges wherever that is
    not finite, so such places are sought only if it `may_have_diverged`.
    """

    def __init__(
        self,
        cloud: Cloud,
        density: BatchedDensity,
        score: OfPoints | None,
        may_have_diverged: bool,
        order: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        self.cloud, self.density, self.score, self.order = cloud, density, score, order
        self._may_have_diverged = may_have_diverged
        self.logp, self._rng = cloud.logp(density), rng

    def _differences(self, size: int) -> np.ndarray:
        one, other = self.cloud.points[self._rng.integers(len(self.order), size=(2, size))]
        return one - other

    def is_flat(self) -> bool:
        """Whether the density is the same well beyond the draws, which then span too little."""
        chosen = self.order[:_N_SLOPES]
        points = self.cloud.points[chosen]
        if not points.size or (logp := self.logp(points, chosen)).std() > _FLAT:
            return False
        stretched = points + (_STRETCH - 1) * (points - self.cloud.points.mean(axis=0))
        return bool(np.median(np.abs(self.logp(stretched, chosen) - logp)) < _FLAT)

    def cut_off(self, n_probes: int) -> tuple[float, str | None]:
        """The share of probes that meet a failure where the posterior still has mass, and why."""
        chosen = self.order[: min(n_probes, _N_PROBES)]
        count, reason = self._walls(chosen)
        if 0 < count < _CLEAR_COUNT:
            chosen = np.resize(self.order, _MORE_PROBES)
            count, reason = self._walls(chosen)
        return count / len(chosen), reason

    def _walls(self, chosen: np.ndarray) -> tuple[int, str | None]:
        inner = self.cloud.points[chosen]
        outer = inner + self._differences(len(chosen)) / 2
        if not (failed := self._fails(outer, chosen)).any():
            return 0, None
        least = self.density(self.cloud.draws(inner, chosen)[0])[0].min()
        # A probe may leave a curved posterior long before it fails, so bisect to the wall.
        inner, outer, origins = inner[failed], outer[failed], chosen[failed]
        for _ in range(_BISECTIONS):
            middle = (inner + outer) / 2
            beyond = self._fails(middle, origins)[:, None]
            inner, outer = np.where(beyond, inner, middle), np.where(beyond, middle, outer)
        cut = self.density(self.cloud.draws(inner, origins)[0])[0] >= least
        if not cut.any():
            return 0, None
        draws = self.cloud.draws(outer[cut], origins[cut])[0]
        if not (failed := self.density(draws)[1]).any():
            return int(cut.sum()), "The solve succeeds there, but the gradient is not finite."
        return int(cut.sum()), failure_reason(self.density, rows(draws, failed))

    def _fails(self, points: np.ndarray, origins: np.ndarray) -> np.ndarray:
        logp, failed = self.density(self.cloud.draws(points, origins)[0])
        if self.score is None or not self._may_have_diverged:
            return failed
        return failed | (np.isfinite(logp) & ~np.isfinite(self.score(points, origins)).all(axis=1))

    def wrong_gradient(
        self, densities: Sequence[tuple[OfPoints, float]], slack: float = 0, is_frozen: bool = False
    ) -> str | None:
        """How the gradient differs from central differences, if it does.

        Those share none of its code. They are tried on each density in turn, with its step in sds,
        because any one step may cross a kink or drown in a solver's noise.
        """
        if self.score is None:
            return None
        chosen = self.order[:_N_SLOPES]
        points = self.cloud.points[chosen]
        directions = self._differences(len(chosen)) / np.sqrt(2 * points.shape[1])
        if is_frozen:  # the draws give no scale
            directions = 0.01 * (1 + np.abs(points)) * self._rng.normal(size=points.shape)
        claimed = (self.score(points, chosen) * directions).sum(axis=1)
        n_lost = (~np.isfinite(claimed)).sum()
        if n_lost > _MAX_WRONG_SLOPES and self._may_have_diverged:
            return f"The gradient is not finite at {n_lost} of {len(chosen)} draws."
        suspects = np.flatnonzero(np.isfinite(claimed))
        for logp, step in densities:
            if len(suspects) <= _MAX_WRONG_SLOPES:
                break
            ends = [points[suspects] + sign * step * directions[suspects] for sign in (1, -1)]
            above, below = np.split(logp(np.vstack(ends), np.tile(chosen[suspects], 2)), 2)
            slopes = (above - below) / (2 * step)
            allowed = (_SLOPE_TOLERANCE + slack) * np.fmax(np.abs(slopes), 1)
            is_wrong = np.isfinite(slopes) & ~(np.abs(claimed[suspects] - slopes) <= allowed)
            suspects, slopes = suspects[is_wrong], slopes[is_wrong]
        if len(suspects) <= _MAX_WRONG_SLOPES:
            return None
        worst = np.argmax(np.abs(claimed[suspects] - slopes))
        return (
            f"The gradient is wrong at {len(suspects)} of {len(chosen)} draws: along one line it "
            f"is {claimed[suspects[worst]]:.2g}, where finite differences give {slopes[worst]:.2g}."
        )
