"""Whether a sampler's chains describe any posterior at all."""

from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from arviz_stats.base import array_stats

from pymc_probnum.model_graph.coordinates import is_discrete
from pymc_probnum.model_graph.labels import columns
from pymc_probnum.model_graph.posterior import aligned_posterior
from pymc_probnum.model_graph.swap import solver_noise

MAX_DIVERGING, MAX_R_HAT = 0.02, 1.1
_R_HAT_NOISE = 20  # over the number of draws, by how much a short run's may exceed 1 by chance
MIN_ESS = 50  # below it, the draws' own error in a mean nears the largest shift that is allowed
_MIN_EFFICIENCY = 0.2  # a short run that mixes this well is short by choice
_MAX_STILL, _SHORT_STILL = 0.25, 20  # a share of a chain, and a number of draws
_ROUNDING = 1e-13
_MIN_LENGTH = 8  # a shorter chain has no diagnostics


class Trouble(NamedTuple):
    """What is wrong with the chains, and a sentence that says so."""

    kind: Literal["frozen", "diverging", "disagreeing", "slow"]
    message: str


def chain_trouble(model: pm.Model, idata: Any, least_ess: float = MIN_ESS) -> Trouble | None:
    """The first reason, if any, not to take a fit's draws for a sample of its posterior."""
    return Chains(model, idata).trouble(least_ess)


class Chains:
    """A fit's draws and its sampler's statistics.

    Attributes:
        posterior: The draws, with the model's order of labels.
        stats: Each statistic that was kept for those draws, shaped (chain, draw, ...).
        ess: The bulk effective sample size of each entry of a free variable that varies.
    """

    def __init__(self, model: pm.Model, idata: Any) -> None:
        self.posterior = aligned_posterior(model, idata)
        self.stats = _stats_of(idata, self.posterior)
        kept, noise = (
            [rv for rv in model.free_RVs if rv.name in self.posterior],
            solver_noise(model),
        )
        kept = [rv for rv in kept if rv not in noise] or kept
        self._continuous = [rv.name for rv in kept if not is_discrete(rv)]
        self._shape = self.posterior.sizes["chain"], self.posterior.sizes["draw"]
        table = columns(self.posterior[[rv.name for rv in kept]]) if kept else pd.DataFrame()
        table = table.loc[:, varies(table)]
        self.ess = pd.Series(float(len(table)), table.columns)
        self._r_hat = pd.Series(1.0, table.columns)
        if table.size and self._shape[1] >= _MIN_LENGTH:
            values = table.to_numpy().T.reshape(-1, *self._shape)
            if self._shape[0] == 1:  # R-hat needs two
                values = values[..., self._shape[1] % 2 :].reshape(len(values), 2, -1)
            with np.errstate(all="ignore"):
                self.ess[:] = np.fmin(array_stats.ess(values), len(table))
                self._r_hat[:] = np.fmax(array_stats.rhat(values), 1)

    def trouble(self, least_ess: float = MIN_ESS) -> Trouble | None:
        if frozen := self._frozen():
            return Trouble("frozen", frozen)
        if (share := np.mean(self.stats.get("diverging", 0))) > MAX_DIVERGING:
            return Trouble("diverging", f"{share:.0%} of the sampler's transitions diverged.")
        n_draws = np.prod(self._shape)
        if (worst := self._r_hat.max()) > max(MAX_R_HAT, 1 + _R_HAT_NOISE / n_draws):
            message = f"The chains disagree: R-hat is {worst:.2f} for {self._r_hat.idxmax()}."
            return Trouble("disagreeing", message)
        # A discrete variable that seldom leaves one value has few effective draws, and needs few.
        ess = self.ess[[name.split("[")[0] in self._continuous for name in self.ess.index]]
        if ess.min() < min(least_ess, _MIN_EFFICIENCY * n_draws):
            worth = f"{ess.min():.0f} independent draws of {ess.idxmin()}"
            return Trouble("slow", f"The chains mix too slowly: they are worth {worth}.")
        return None

    def _frozen(self) -> str | None:
        n_chains, length = self._shape
        limit = min(max(_MAX_STILL * length, _SHORT_STILL), length)
        for name in self._continuous if length >= _MIN_LENGTH else ():
            values = self.posterior[name].transpose("chain", "draw", ...).to_numpy()
            values = values.reshape(n_chains, length, -1)
            moves = np.abs(np.diff(values, axis=1)) > _ROUNDING * np.abs(values[:, 1:])
            for chain, moved in zip(self.posterior["chain"].values, moves.any(axis=2), strict=True):
                still = np.diff(np.flatnonzero(np.r_[True, moved, True])).max()
                if values.size and still >= limit:
                    return f"Chain {chain} is frozen: {name} stays put for {still} draws in a row."
        return None


def varies(table: pd.DataFrame) -> pd.Series:
    """Which columns differ by more than rounding."""
    return table.max() - table.min() > _ROUNDING * table.abs().max()


def _stats_of(idata: Any, posterior: xr.Dataset) -> dict[str, np.ndarray]:
    if not isinstance(idata, xr.DataTree) or "sample_stats" not in idata.children:
        return {}
    stats = idata["sample_stats"].to_dataset()
    for dim in ("chain", "draw"):  # the posterior alone may have been thinned, or lost a chain
        if dim not in stats.dims:
            return {}
        own, wanted = stats.get_index(dim), posterior.get_index(dim)
        if not own.equals(wanted):
            if not (own.is_unique and wanted.isin(own).all()):
                return {}
            stats = stats.isel({dim: own.get_indexer(wanted)})
    kept = [x for x in stats.data_vars.values() if {"chain", "draw"} <= set(x.dims)]
    return {str(x.name): x.transpose("chain", "draw", ...).to_numpy() for x in kept}
