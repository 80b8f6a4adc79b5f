"""A fit's draws, moved and weighted so that they describe the reference's posterior."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import xarray as xr

from pymc_probnum.model_graph.evaluate import Draws, count, rows
from pymc_probnum.model_graph.labels import columns
from pymc_probnum.model_graph.log_density import BatchedDensity
from pymc_probnum.provenance import signed

from .cloud import OfPoints
from .fit import Fit
from .moment_matching import Slopes, moved, root_by_scores
from .psis import ImportanceWeights, smoothed
from .shifts import compared, tempered

_GOOD_EFFICIENCY = 0.7  # weights this even gain nothing from moving the draws
_FEW_DIMENSIONS = 12  # up to here, values locate the reference about as cheaply as gradients
_DRAWS_PER_DIMENSION = 20  # with fewer, the draws' covariance is too rough to take steps by
_REGION = 0.95


@dataclass(frozen=True)
class _Proposal:
    """The points `centre + normals @ root`, and their log-density and its gradient in `normals`.

    Those two take the indices of rows.
    """

    normals: np.ndarray
    centre: np.ndarray
    root: np.ndarray
    logp: Callable[[np.ndarray], np.ndarray]
    score: Callable[[np.ndarray], np.ndarray] | None

    @cached_property
    def points(self) -> np.ndarray:
        return self.centre + self.normals @ self.root


@dataclass
class Allowance:
    """What may be spent on following a distant posterior.

    Attributes:
        deadline: By `time.perf_counter`.
        n_solves: How many more points may be tried.
        reuses_draws: Whether to steer by the draws that are weighted. That saves a black box's
            solves, but flatters the weights.
    """

    deadline: float = math.inf
    n_solves: float = math.inf
    reuses_draws: bool = False

    def is_left(self) -> bool:
        return self.n_solves > 0 and time.perf_counter() < self.deadline


class RefinedFit:
    """Weighted draws of the posterior of `density`, made from the first `size` in a fit's order.

    Attributes:
        draws: All the fit's draws, after any move.
        weights: Those of the chosen ones.
        first: The weights before the move.
    """

    def __init__(self, fit: Fit, density: BatchedDensity, size: int) -> None:
        self.fit, self.density, self.draws = fit, density, fit.draws
        self._proposal: _Proposal | None = None
        self._ratios, self._is_flattered = np.empty(0), False
        self.extend(size)

    @property
    def was_moved(self) -> bool:
        return self._proposal is not None

    @property
    def has_arrived(self) -> bool:
        """Whether the weighted draws can be taken for the posterior's."""
        is_even = self.weights.efficiency > _GOOD_EFFICIENCY
        return self.weights.usable and (is_even or not self._is_flattered)

    @property
    def chosen(self) -> np.ndarray:
        return self.fit.order[: len(self._ratios)]

    @property
    def lost(self) -> np.ndarray:
        """The chosen draws to which the density gives no weight."""
        return self.chosen[~np.isfinite(self._ratios)]

    @property
    def lost_share(self) -> float:
        return len(self.lost) / len(self.chosen)

    def extend(self, size: int) -> None:
        """Weight further draws, until there are `size`."""
        if not len(fresh := self.fit.order[len(self._ratios) : size]):
            return
        if self._proposal is None:
            ratios = self.density(rows(self.draws, fresh))[0] - self.fit.conditional_logp(fresh)
        else:
            logp = self.fit.cloud.logp(self.density)(self._proposal.points[fresh], fresh)
            ratios = logp - self._proposal.logp(fresh)
        self._ratios = np.append(self._ratios, ratios)
        self.weights: ImportanceWeights = smoothed(self._ratios)
        if self._proposal is None:
            self.first = self.weights

    def move(self, earlier: "RefinedFit | None", allowance: Allowance) -> None:
        """If the weights are uneven, carry the draws to the posterior and weight them there."""
        fit, is_good = self.fit, self.weights.usable and self.weights.efficiency > _GOOD_EFFICIENCY
        can_stand_in = not fit.cloud.discrete
        if is_good or not fit.cloud.points.size or (fit.nuisance and not can_stand_in):
            return
        if earlier is not None and earlier._proposal is not None:
            self._carry(earlier._proposal, allowance)
        elif fit.nuisance:  # the parameters' own density is then unknown
            self._carry(self._gaussian(fit.centre, fit.root), allowance)
        else:
            reached = self._carry(self._own(), allowance)
            # If the two posteriors differ in shape, a Gaussian may be nearer.
            if can_stand_in and not self.weights.usable and allowance.is_left():
                kept = vars(self).copy()
                self._carry(self._gaussian(reached.centre, reached.root), allowance)
                if not self.weights.usable:
                    vars(self).update(kept)

    def _own(self) -> _Proposal:
        fit = self.fit
        points, normals, root = fit.cloud.points, fit.normals, fit.root
        (n_draws, size), jacobians = points.shape, fit.jacobians

        def logp(which: np.ndarray) -> np.ndarray:
            return fit.logp(which) + jacobians[which]

        if size <= _FEW_DIMENSIONS or self._score is None or fit.score is None:
            return _Proposal(normals, fit.centre, root, logp, None)
        if _DRAWS_PER_DIMENSION * size > n_draws:
            some = fit.order[: 2 * size + 50]
            if np.isfinite(scores := fit.scores(some)).all():
                root = root_by_scores(points[some], scores)
                normals = np.linalg.solve(root.T, (points - fit.centre).T).T
        return _Proposal(normals, fit.centre, root, logp, lambda which: fit.scores(which) @ root.T)

    def _gaussian(self, centre: np.ndarray, root: np.ndarray) -> _Proposal:
        normals = self.fit.rng.standard_normal(self.fit.normals.shape)
        return _Proposal(
            normals,
            centre,
            root,
            lambda i: -(normals[i] ** 2).sum(axis=1) / 2,
            lambda i: -normals[i],
        )

    @cached_property
    def _score(self) -> OfPoints | None:
        has_many = self.fit.cloud.points.shape[1] > _FEW_DIMENSIONS
        return self.fit.cloud.score(self.density) if has_many else None

    def _slopes(self, proposal: _Proposal) -> Slopes | None:
        if (own := proposal.score) is None or (score := self._score) is None:
            return None
        return lambda points, which, root: score(points, which) @ root.T - own(which)

    def _carry(self, start: _Proposal, allowance: Allowance) -> _Proposal:
        fit, size, logp = self.fit, len(self.chosen), self.fit.cloud.logp(self.density)

        def target(points: np.ndarray, origins: np.ndarray) -> np.ndarray:
            allowance.n_solves -= len(points)
            return logp(points, origins)

        centre, root = moved(
            target,
            *(start.normals, start.centre, start.root, start.logp),
            fit.order if allowance.reuses_draws else fit.rng.permutation(len(fit.order)),
            self._slopes(start),
            allowance.is_left,
        )
        self._is_flattered = allowance.reuses_draws
        self._proposal, self._ratios = replace(start, centre=centre, root=root), np.empty(0)
        self.draws = fit.cloud.draws(self._proposal.points, np.arange(len(fit.order)))[0]
        self.extend(size)
        return self._proposal

    def table(self) -> pd.DataFrame:
        before = self.fit.quantities
        after = columns(self._dataset(self.draws)) if self.was_moved else before
        return compared(before, after, self.chosen, self.weights, self.fit.chains.ess)

    def distance(self) -> float:
        """From the fit's mean to the refined one, in radii of the fit's 95% region."""
        fit = self.fit
        if not fit.cloud.points.size:
            return 0.0
        points = fit.cloud.points if self._proposal is None else self._proposal.points
        change = tempered(self.weights)[0] @ points[self.chosen] - points[self.chosen].mean(axis=0)
        offset = np.linalg.solve(fit.root.T, points.mean(axis=0) + change - fit.centre)
        radius = np.quantile(np.linalg.norm(fit.normals, axis=1), _REGION)
        return float(np.linalg.norm(offset) / radius)

    def resampled(self, size: int) -> xr.DataTree:
        rng, size = self.fit.rng, min(size, len(self.chosen))
        systematic = (np.arange(size) + rng.random()) / size
        picked = np.searchsorted(np.cumsum(self.weights.values)[:-1], systematic)
        corrected = self._dataset(rows(self.draws, self.chosen[rng.permutation(picked)]))
        return xr.DataTree.from_dict(
            {"posterior": signed(corrected, [rv.name for rv in self.fit.parameters])}
        )

    def _dataset(self, draws: Draws) -> xr.Dataset:
        """The parameters, and the deterministic variables that follow from them alone."""
        fit = self.fit
        values = {rv.name: draws[rv] for rv in fit.parameters}
        values |= zip((var.name for var in fit.derived), fit.derive(draws), strict=True)
        template = fit.chains.posterior[list(values)].transpose("chain", "draw", ...)
        coords = {
            name: x for name, x in template.coords.items() if not {"chain", "draw"} & {*x.dims}
        }
        coords |= {"chain": [0], "draw": np.arange(count(draws))}
        return xr.Dataset(
            {name: (template[name].dims, x[None]) for name, x in values.items()}, coords
        )
