"""A step for PyMC that needs no gradient, for a black box that no surrogate can follow."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
import pymc as pm
from pymc.blocking import RaveledVars
from pymc.step_methods.arraystep import ArrayStep
from pytensor.graph import Variable

_FREEDOM = 4.0  # tails heavier than the posterior's, or a chain would stick in those
_ACCEPTANCE = 0.3
# Moves take turns at these fractions of `share`. Long ones alone would seldom enter a curved tail,
# and the chain would look well mixed without it.
_FRACTIONS = (1.0, 0.1, 0.02)
_MAX_TURNS = 15  # for each draw
_REFIT = 10  # draws


class CrankNicolson(ArrayStep):
    """Metropolis moves that would leave a Student distribution, fitted to the posterior, unchanged.

    In that distribution's standard coordinates, with its scale `s` drawn given `z`, they propose

        z' = sqrt(1 - share) z + sqrt(share) s N(0, I)

    Where it fits, `share` is 1 and the draws are nearly independent, in any dimension. Where it
    does not, `share` shrinks towards a random walk, and each draw takes more moves.

    Args:
        vars: Continuous variables.
        points: Rows of their unconstrained values, which lie about where the posterior does.
    """

    name = "crank_nicolson"
    stats_dtypes_shapes: ClassVar[dict] = {"accept": (np.float64, []), "n_moves": (np.int64, [])}

    def __init__(
        self,
        vars: Sequence[Variable],
        points: np.ndarray,
        model: pm.Model,
        blocked: bool = True,
        compile_kwargs: dict[str, Any] | None = None,
    ) -> None:
        values = [model.rvs_to_values.get(var, var) for var in vars]
        super().__init__(values, [model.compile_logp(**compile_kwargs or {})], blocked=blocked)
        self.points, self.tune = points, True
        self.reset_tuning()

    def reset_tuning(self) -> None:
        self._share, self._accepted, self._n_draws = 1.0, _ACCEPTANCE, 0
        self._history: list[np.ndarray] = []
        self._covariance = np.diag(self.points.var(axis=0) + 1e-20)
        self._fit(self.points, weight=len(self.points))

    def astep(self, start: RaveledVars, logp: Callable) -> tuple[RaveledVars, list[dict]]:
        def log_weight(x: np.ndarray, z: np.ndarray) -> float:
            student = -(len(z) + _FREEDOM) / 2 * np.log1p(z @ z / _FREEDOM)
            return logp(RaveledVars(x, start.point_map_info)) - student

        x, z = start.data, np.linalg.solve(self._root, start.data - self._centre)
        weight, n_accepted = log_weight(x, z), 0
        # Each long move that is accepted forgets about this share of the start.
        forgotten = self._accepted * (1 - np.sqrt(1 - self._share))
        n_turns = int(np.ceil(1 / max(forgotten * self._accepted, 1 / _MAX_TURNS)))
        for fraction in _FRACTIONS * n_turns:
            scale = np.sqrt((_FREEDOM + z @ z) / self.rng.chisquare(len(z) + _FREEDOM))
            share, fresh = fraction * self._share, scale * self.rng.standard_normal(len(z))
            proposal = np.sqrt(1 - share) * z + np.sqrt(share) * fresh
            moved = (self._centre + self._root @ proposal).astype(x.dtype)
            if (new := log_weight(moved, proposal)) - weight > -self.rng.exponential():
                x, z, weight, n_accepted = moved, proposal, new, n_accepted + (fraction == 1)
            if self.tune:
                self._history.append(x)
        if self.tune:
            self._adapt(n_accepted / n_turns)
        stats = {"accept": n_accepted / n_turns, "n_moves": n_turns * len(_FRACTIONS)}
        return RaveledVars(x, start.point_map_info), [stats]

    def _adapt(self, accepted: float) -> None:
        self._n_draws += 1
        gain = 1 / np.sqrt(self._n_draws)
        self._share = min(self._share * np.exp(3 * gain * (accepted - _ACCEPTANCE)), 1.0)
        self._accepted += gain / 3 * (accepted - self._accepted)
        if self._n_draws % _REFIT == 0:  # the first third may still have been on its way
            self._fit(np.array(self._history[len(self._history) // 3 :]), self._n_draws / 3)

    def _fit(self, points: np.ndarray, weight: float) -> None:
        """To points that are worth `weight` independent ones. The last fit is worth one an axis."""
        self._centre = points.mean(axis=0)
        offsets = points - self._centre
        own = weight / (weight + points.shape[1])
        self._covariance = own * offsets.T @ offsets / len(points) + (1 - own) * self._covariance
        self._root = np.linalg.cholesky(self._covariance)
