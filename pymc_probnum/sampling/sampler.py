"""Many runs of one model, which is compiled once."""

import os
import threading
import time
import warnings
from collections.abc import Mapping
from contextlib import suppress
from contextvars import copy_context
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import nutpie
import pymc as pm
import xarray as xr
from pymc.backends.arviz import patch_nutpie_idata
from pymc.progress_bar import NutpieProgressBarManager
from pytensor.gradient import NullTypeGradError

from pymc_probnum.black_box import has_black_box
from pymc_probnum.inference.jitter import NarrowStart
from pymc_probnum.inference.lbfgs import Density
from pymc_probnum.model_graph.coordinates import is_discrete
from pymc_probnum.workers import require_time, unhurried

from .effort import ChainEffort
from .gradient_free import CrankNicolson
from .level import Level
from .nutpie_model import KernelModel, NumbaModel, compile_model
from .progress import Progress

_PILOT_TUNE, _PILOT_DEPTH, _FOLLOWS, _POLL_SECONDS = 120, 7, 5, 0.1
# pm.sample compiles on every call, so with no other keywords than these nutpie is called directly.
_DIRECT = {
    *("tune", "chains", "cores", "target_accept", "nuts", "nuts_sampler", "discard_tuned_samples"),
    *("progressbar", "progressbar_theme", "quiet", "compute_convergence_checks"),
}
# These are about the draws that the user gets, so a pilot run does without them.
_FINAL_ONLY = {"trace", "callback", "idata_kwargs", "discard_tuned_samples"}
_NUTS_ONLY = {"target_accept", "nuts", "nuts_sampler", "init"}


class Sampler:
    """`pm.sample` with fixed `keywords`, on a level whose coefficients change between runs.

    A run that nutpie makes ends with the budget, and then has fewer draws.
    """

    def __init__(self, level: Level, keywords: Mapping[str, Any], progress: Progress) -> None:
        self.level, self.model, self._space = level, level.model, level.space
        self._keywords, self._progress = dict(keywords), progress
        self.effort = ChainEffort.first(is_field=bool(level.solves))

    @cached_property
    def _compiled(self) -> KernelModel | NumbaModel | None:
        """The model as nutpie takes it, if that is the sampler."""
        is_nutpie = self._keywords.get("nuts_sampler", "nutpie") == "nutpie"
        if not is_nutpie or self._keywords.keys() - _DIRECT:
            return None
        if any(map(is_discrete, self.model.free_RVs)):
            return None
        try:
            return compile_model(self.model, self.level.coefficients)
        except (NotImplementedError, NullTypeGradError):  # PyMC has steps that need no gradient
            return None

    def density(self) -> Density | None:
        """The compiled log-density of a point and its gradient, before anything is learnt."""
        return None if self._compiled is None else self._compiled.density()

    def _run(
        self, draws: int, starts: np.ndarray, rng: np.random.Generator, keywords: dict
    ) -> xr.DataTree:
        seed = int(rng.integers(2**31))
        if self._compiled is not None:
            return self._by_nutpie(draws, self._compiled.starting_from(starts), seed, keywords)
        # pm.sample writes into the options that it is given.
        keywords = {name: dict(x) if type(x) is dict else x for name, x in keywords.items()}
        context, start = (
            copy_context(),
            self._space.draws(starts[rng.integers(len(starts), size=1)]),
        )
        initvals = {
            rv.name: NarrowStart.at(x[0], 0, getattr(rv, "dims", None)) for rv, x in start.items()
        }
        if "step" not in keywords and has_black_box(self.model.basic_RVs + self.model.potentials):
            keywords = self._without_gradient(keywords, starts)
            # A solve may be made in another process, so the budget ends the run from this one.
            keywords.setdefault("callback", lambda **_: context.run(require_time))
        with unhurried():
            return pm.sample(
                draws, model=self.model, initvals=initvals, random_seed=seed, **keywords
            )

    def _without_gradient(self, keywords: dict, starts: np.ndarray) -> dict:
        """PyMC's own choice, slice sampling, is slow where parameters are correlated."""
        keywords = {name: x for name, x in keywords.items() if name not in _NUTS_ONLY}
        if moved := [rv for rv in self._space.model.free_RVs if not is_discrete(rv)]:
            points = starts[:, self._space.coordinates.mask(moved)]
            own = [self.model[rv.name] for rv in moved]
            options = keywords.get("compile_kwargs")
            keywords["step"] = CrankNicolson(own, points, model=self.model, compile_kwargs=options)
        return keywords

    def _keywords_for(self, effort: ChainEffort) -> dict[str, Any]:
        """The user's, with the rest from `effort`."""
        keywords: dict[str, Any] = {"tune": effort.tune} if effort.tune else {}
        keywords |= self._keywords
        if self._compiled is None:  # the steps may not be NUTS
            return keywords
        options: dict[str, Any] = {"adaptation": "low_rank"} if effort.is_low_rank else {}
        if target_accept := keywords.pop("target_accept", effort.target_accept):
            options["target_accept"] = target_accept
        return keywords | {"nuts": options | keywords.get("nuts", {})}

    def is_same(self, one: ChainEffort, other: ChainEffort) -> bool:
        """As they are if the user has fixed whatever they differ in."""
        has_same_keywords = self._keywords_for(one) == self._keywords_for(other)
        return has_same_keywords and one.thinning == other.thinning

    def chains(
        self, draws: int, starts: np.ndarray, rng: np.random.Generator, effort: ChainEffort
    ) -> xr.DataTree:
        """Those that the user asked for, from among the points `starts`."""
        fit = self._run(effort.thinning * draws, starts, rng, self._keywords_for(effort))
        for name, group in fit.children.items():
            if effort.thinning > 1 and "draw" in group.dims and not name.startswith("warmup_"):
                fit[name] = _thinned(group.to_dataset(), effort.thinning)
        return fit

    def pilot(self, draws: int, starts: np.ndarray, rng: np.random.Generator) -> xr.DataTree:
        """One short, silent chain, which need only show where the posterior is."""
        given = self._keywords_for(replace(self.effort, target_accept=None))
        short = {name: x for name, x in given.items() if name not in _FINAL_ONLY}
        short |= {"tune": _PILOT_TUNE, "chains": 1, "cores": 1, "quiet": True}
        short |= {"compute_convergence_checks": False}
        if self._compiled is not None:  # the long trajectories early in tuning are not worth it
            short["nuts"] = given["nuts"] | {"max_treedepth": _PILOT_DEPTH}
        with warnings.catch_warnings(action="ignore"):
            for _ in range(_FOLLOWS):  # a chain that strays from a surrogate's range means nothing
                fit = self._run(draws, starts, rng, short)
                starts = self._space.points(fit)
                if self._progress.is_over or not self.level.follow(starts):
                    break
        if self._compiled is not None:
            self.effort = self.effort.suited_to(starts)
        return fit

    def _by_nutpie(self, draws: int, compiled: Any, seed: int, keywords: dict) -> xr.DataTree:
        options = dict(keywords["nuts"])
        if "max_treedepth" in options:
            options["maxdepth"] = options.pop("max_treedepth")
        cores = keywords.get("cores", min(4, max(1, (os.cpu_count() or 2) // 2)))  # as PyMC's
        chains, tune = keywords.get("chains", max(2, cores)), keywords.get("tune")
        bars = NutpieProgressBarManager(
            chains,
            draws,
            progressbar=not keywords.get("quiet") and keywords.get("progressbar", True),
            progressbar_theme=keywords.get("progressbar_theme"),
        )
        started, has_draws = time.monotonic(), threading.Event()

        def note(states: Any) -> None:
            bars.update(states)
            if any(chain.finished_draws for chain in states):
                has_draws.set()

        with bars:
            running = nutpie.sample(
                compiled,
                draws=draws,
                tune=1 if tune == 0 else tune,
                chains=chains,
                cores=min(cores, chains),
                seed=seed,
                progress_bar=False,
                progress_callback=note,
                blocking=False,
                **options,
            )
            fit = self._awaited(running, has_draws)
        if keywords.get("discard_tuned_samples", True):
            fit = fit.drop_nodes(["warmup_posterior", "warmup_sample_stats"], errors="ignore")
        patch_nutpie_idata(fit, self.model, sampling_time=time.monotonic() - started)
        return fit

    def _awaited(self, running: Any, has_draws: threading.Event) -> xr.DataTree:
        try:
            while not (self._progress.is_over and has_draws.is_set()):
                with suppress(TimeoutError):
                    return running.wait(
                        timeout=min(max(self._progress.seconds_left, _POLL_SECONDS), 1e6)
                    )
        except KeyboardInterrupt:
            self._progress.interrupt()
        return _cut_short(running.abort())


def _thinned(group: xr.Dataset, every: int) -> xr.Dataset:
    kept = group.isel(draw=slice(None, None, every))
    return kept.assign_coords(draw=np.arange(kept.sizes["draw"]))


def _n_made(fit: xr.DataTree, prefix: str) -> np.ndarray:
    """How many draws each chain has. nutpie pads the shorter ones with NaN."""
    if f"{prefix}sample_stats" not in fit.children or "logp" not in fit[f"{prefix}sample_stats"]:
        return np.zeros(1, int)
    return fit[f"{prefix}sample_stats"]["logp"].notnull().sum("draw").to_numpy()


def _cut_short(fit: xr.DataTree) -> xr.DataTree:
    """The largest full block of chains and draws; of the tuning, if no chain got further."""
    prefix = "" if _n_made(fit, "").any() else "warmup_"
    made = _n_made(fit, prefix)
    if not made.any():
        raise KeyboardInterrupt
    length = max(made, key=lambda n: n * (made >= n).sum())
    block = {"chain": np.flatnonzero(made >= length), "draw": slice(length)}
    groups = ("posterior", "sample_stats")
    cut = xr.DataTree.from_dict({x: fit[prefix + x].to_dataset().isel(block) for x in groups})
    cut["sample_stats"].attrs |= fit["sample_stats"].attrs
    return cut
