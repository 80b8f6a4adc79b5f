"""Gathers the evidence on one fit, no more than its verdict needs."""

import math
import time
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from pymc_probnum.black_box import has_black_box
from pymc_probnum.model_graph.evaluate import rows
from pymc_probnum.model_graph.failures import failure_reason
from pymc_probnum.model_graph.log_density import BatchedDensity
from pymc_probnum.model_graph.swap import unchanged

from . import verdicts
from .fit import Fit
from .limits import Limits
from .probes import Probes
from .reference import N_PILOTS, TOLERANCE, NoFinerLevel, Reference
from .refined_fit import Allowance, RefinedFit
from .report import Cause, SolverCheck
from .shifts import unrefined

MAX_DRAWS, MAX_SECONDS = 4000, 60
_FIRST_DRAWS = 100  # enough to tell whether the draws must be moved
MAX_FAILURES = 0.01  # a wall two deviations from the mean stops about this share of the probes
_MAX_LOST = 0.5  # the share of draws beyond which there is nothing left to weight
_RANDOMISED_TOLERANCE = 0.2  # such a fit's limits are far wider
_CLOSE_TOLERANCE = 0.01
_FIRST_SHARE = 0.1  # of a fit's gap to the reference; that accuracy will do to follow it
# For a better reference, and for finding its posterior, where neither can change the verdict.
_POLISHING_SECONDS, _FOLLOWING_SECONDS = 2, 30
_DEAR = 0.02  # seconds a solve; with a quicker one, no clock decides the table
# Points at which a black box is solved to follow its posterior, if that is far off and if not.
_BOX_IF_FAR, _BOX_IF_NEAR = 300, 1500
_STEPS = (1e-2, 1e-5, 0.2)  # of finite differences, in sds

type Finding = tuple[Cause | None, str]


class Examination:
    """The arguments are those of `judge`."""

    def __init__(
        self, fit: Fit, reference: Reference, draws: int, max_draws: int, move: bool, seconds: float
    ) -> None:
        self.fit, self.reference, self.move, self.seconds = fit, reference, move, seconds
        self.draws, self.max_draws = draws, min(max_draws, len(fit.order))
        self.refined: RefinedFit | None = None
        self.table: pd.DataFrame = unrefined(fit.quantities)
        self._facts: dict[str, Any] = {}
        self._is_box = has_black_box(fit.model.basic_RVs + fit.model.potentials)
        self._pilots = rows(fit.draws, fit.order[:N_PILOTS])
        reference.adapt(rows(fit.draws, [np.argmin(np.linalg.norm(fit.normals, axis=1))]))
        if fit.is_own and not fit.randomised and fit.density:
            reference.stand_in(fit.density)
        # Swapping also refuses a solve that has no mark.
        if not (reference.density_at(0).marks or BatchedDensity(fit.model, unchanged).marks):
            raise ValueError(
                "The model has no data that depend on a forward model, so there is no solver to "
                "check. Pass the model that uses solve(), InflatedNormal or RandomSolution."
            )

    @np.errstate(all="ignore")
    def report(self) -> SolverCheck:
        cause, finding = self._finding()
        refined, reference = self.refined, self.reference
        if refined is not None:
            self._facts |= {
                "n_draws": len(refined.chosen),
                "pareto_k": refined.first.k,
                "moved_pareto_k": refined.weights.k if refined.was_moved else None,
                "reference_level": reference.level,
                "reference_error": math.nan if reference.refine else reference.error,
            }
            is_sound = cause in (None, "solver", "gradient", "undecided") and reference.converged
            if is_sound and refined.has_arrived:
                self._facts["_corrected"] = refined.resampled(self.draws)
            elif cause == "solver" and not refined.has_arrived:
                finding += f" {verdicts.ROUGH}"
        verdict = f"{'Not reliable' if cause else 'Reliable'}. {finding}"
        return SolverCheck(
            not cause, verdict, cause, self.table, self.fit.randomised, **self._facts
        )

    def _finding(self) -> Finding:
        """The first fault in the order in which they must be cured."""
        fit = self.fit
        fit.logp(fit.order[:N_PILOTS])  # which refuses draws that have no density
        trouble = fit.chains.trouble()
        if not (trouble and trouble.kind == "frozen") and self._probes.is_flat():
            trouble = verdicts.FLAT
        if trouble and trouble.kind == "frozen":
            return "chains", verdicts.troubled(trouble, self._wrong_gradient(is_frozen=True))
        if not trouble and fit.is_of_another_model(fit.order[: self.draws]):
            return "model", verdicts.ANOTHER_MODEL

        share, reason = self._probes.cut_off(self.draws)
        self._facts |= {"failure_share": share, "failure_reason": reason}
        cut_off = verdicts.cut_off(share, reason) if share >= MAX_FAILURES else None
        cause, finding = self._compare(is_decided=bool(trouble or cut_off))
        if trouble:
            return "chains", verdicts.troubled(trouble, cut_off or self._wrong_gradient())
        if cut_off:
            return "failures", cut_off
        if not cause and (wrong := self._wrong_gradient(values_agree=True)):
            return "gradient", wrong
        return cause, finding

    @cached_property
    def _probes(self) -> Probes:
        fit = self.fit
        score = None if fit.followed_gradients is False else fit.score
        may_have_diverged = bool(np.any(fit.chains.stats.get("diverging", True)))
        density = fit.density or self._first_level()
        return Probes(fit.sampled_cloud, density, score, may_have_diverged, fit.order, fit.rng)

    def _first_level(self) -> BatchedDensity:
        try:
            return self.reference.density_at(1)
        except NoFinerLevel:
            return self.reference.density_at(0)

    def _wrong_gradient(self, values_agree: bool = False, is_frozen: bool = False) -> str | None:
        """Against the reference if the fit claims to be the same posterior, else against itself."""
        fit, logp, slack = self.fit, self._probes.logp, 0.0
        if values_agree and fit.is_own and not fit.randomised and self.refined is not None:
            logp = fit.cloud.logp(self.reference.density)
            ratios = self.refined.first.log_ratios
            slack = 2 * ratios[np.isfinite(ratios)].std() / np.sqrt(max(len(fit.centre), 1))
        finding = self._probes.wrong_gradient([(logp, step) for step in _STEPS], slack, is_frozen)
        return finding and verdicts.wrong_gradient(finding)

    def _compare(self, is_decided: bool) -> Finding:
        """With the reference. If the fit `is_decided` against, that only fills in the table."""
        fit, reference = self.fit, self.reference
        try:
            gap = reference.gap(fit.conditional_logp(fit.order[:N_PILOTS]), self._pilots)
        except NoFinerLevel as error:
            return "reference", verdicts.unconverged(math.inf, str(error))
        tolerance = _RANDOMISED_TOLERANCE if fit.randomised else TOLERANCE
        seconds = _POLISHING_SECONDS if is_decided else self.seconds
        is_followed_roughly = self.move and gap < math.inf and not self._is_box
        reference.converge(
            self._pilots, seconds, max(tolerance, _FIRST_SHARE * gap if is_followed_roughly else 0)
        )

        while True:
            level, refined = reference.level, self._weighted(is_decided)
            if finding := self._unrefinable(refined):
                return finding
            limits = self._measure(refined)
            # The reference matters where its own posterior lies.
            pilots = rows(refined.draws, refined.chosen)
            is_far = is_decided or limits.is_far_beyond
            if is_far and self._is_box:
                return self._weigh(refined, limits)
            reference.converge(pilots, _POLISHING_SECONDS if is_far else seconds, tolerance)
            if reference.level > level:
                continue
            reference.level = min(level, len(reference.errors) - 1)
            limits = self._measure(refined)
            while limits.is_close and not is_decided and len(refined.chosen) < self.max_draws:
                refined.extend(min(2 * len(refined.chosen), self.max_draws))
                limits = self._measure(refined)
            if limits.hinges_on_reference and not is_decided:
                tolerance = _CLOSE_TOLERANCE
                reference.converge(pilots, seconds, tolerance)
            if reference.level <= level:
                return self._weigh(refined, limits)

    def _weighted(self, is_decided: bool) -> RefinedFit:
        """The draws, moved if need be, and weighted for the reference's present level."""
        earlier, start = self.refined, time.perf_counter()
        refined = RefinedFit(self.fit, self.reference.density, min(self.draws, _FIRST_DRAWS))
        if refined.lost_share > _MAX_LOST:
            return refined
        if not (is_decided or self.fit.randomised):
            is_decided = Limits(refined.table(), False, self.reference.error).is_far_beyond
        is_dear = self.reference.seconds.get(self.reference.level, 0) > _DEAR
        allowance = Allowance(start + _FOLLOWING_SECONDS if is_decided and is_dear else math.inf)
        sizes = [0, self.draws]  # the further draws may yet spoil the weights
        if self._is_box and (is_decided or not (self.fit.randomised or refined.weights.usable)):
            allowance.n_solves, allowance.reuses_draws, sizes = _BOX_IF_FAR, True, [0]
        elif self._is_box:
            allowance.n_solves = _BOX_IF_NEAR
        for size in sizes:
            if allowance.is_left():
                refined.extend(size)
            if self.move and not refined.was_moved and allowance.is_left():
                refined.move(earlier, allowance)
        return refined

    def _unrefinable(self, refined: RefinedFit) -> Finding | None:
        if not len(refined.lost):
            return None
        draws = rows(refined.draws, refined.lost[:N_PILOTS])
        reason = "The data have no density under its solution."
        if (failed := refined.density(draws)[1]).any():
            reason = failure_reason(refined.density, rows(draws, failed))
            self._facts["failure_reason"] = self._facts["failure_reason"] or reason
        if refined.lost_share <= _MAX_LOST:
            return None
        return "reference", verdicts.unrefinable(refined.lost_share, reason)

    def _measure(self, refined: RefinedFit) -> Limits:
        self.refined, self.table = refined, refined.table()
        return Limits(self.table, self.fit.randomised, self.reference.error)

    def _weigh(self, refined: RefinedFit, limits: Limits) -> Finding:
        reference, randomised, table = self.reference, self.fit.randomised, self.table
        self._facts["distance"] = distance = refined.distance()
        standing = limits.standing()
        if standing == "beyond" or (standing == "within" and randomised and distance > 1):
            return "solver", verdicts.beyond(table, limits, randomised)
        if standing == "within" and (reference.converged or randomised):
            return None, verdicts.within(table, randomised)
        if not reference.converged and (reference.obstacle or not randomised):
            return "reference", verdicts.unconverged(reference.error, reference.obstacle)
        if limits.standing(with_bias=False) == "beyond":
            return "solver", verdicts.beyond(table, limits, randomised)
        return "undecided", verdicts.undecided(table, len(refined.chosen))
