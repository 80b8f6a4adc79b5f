"""Did the solver's error change this posterior?"""

from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm
import pytensor

from pymc_probnum.model_graph.evaluate import rows
from pymc_probnum.model_graph.stochastic import refuse_diffusion
from pymc_probnum.model_graph.swap import Swap
from pymc_probnum.workers import solving_on

from . import verdicts
from .examination import MAX_DRAWS, MAX_SECONDS, Examination
from .fit import MIN_DRAWS, Fit
from .other_modes import other_mass
from .reference import Reference
from .report import SolverCheck
from .solver_error import solver_errors

_SEARCH_SECONDS = 3, 20  # the least and the most to spend on other modes
_SOLVES_PER_CLIMB = 500
# A mode counts if it is within this factor of the fit's, and condemns the fit beyond it.
_RIVAL = np.log(20)


# Some Ops would otherwise call the C++ compiler, even in an interpreted graph.
@pytensor.config.change_flags(cxx="")
def check_solver(
    idata: Any,
    model: pm.Model | None = None,
    *,
    draws: int = 400,
    refine: Swap | None = None,
    max_seconds: float | None = None,
    executor: Executor | None = None,
    random_seed: Any = 0,
) -> SolverCheck:
    """Say whether a fit is the posterior of the equation itself, without fitting it again.

    The forward models are refined until successive levels agree, and the draws are reweighted to
    that reference by Pareto-smoothed importance sampling. If its posterior is too far away, they
    are first moved towards it. A deterministic fit is reliable if no mean shifts by more than 0.2
    sd and no sd changes by more than a factor of 1.2. A fit that models solver error is reliable
    if its 95% intervals hold the reference's 80% ones. Neither is reliable if its chains are
    frozen, disagree, diverge or lie in a minor mode, if its gradient is wrong, or if failed solves
    cut it off.

    Args:
        idata: What `pm.sample` or `pmp.sample` returned.
        model: The model that was sampled; by default the one in the `with` block.
        draws: How many draws to reweight at first, and how many `corrected()` returns. A close
            case takes more, up to 4,000, and a black box that is plainly wrong only 100.
        refine: Maps a forward model to a reference of your own, which is taken on trust.
        max_seconds: For the search for a converged reference. By default a minute, or as long as
            the sampler took.
        executor: Makes the refined solves side by side.
        random_seed: For the choice of draws.
    """
    if not isinstance(model := pm.modelcontext(model), pm.Model):
        raise TypeError(f"`model` is a {type(model).__name__}; call check_solver(idata, model).")
    if not isinstance(draws, int | np.integer) or draws < MIN_DRAWS:
        raise ValueError(f"`draws` is {draws!r}, but must be an integer of at least {MIN_DRAWS}.")
    if max_seconds is not None and not max_seconds > 0:
        raise ValueError(f"`max_seconds` is {max_seconds!r}, but must be positive.")
    refuse_diffusion(model, "check_solver")
    with solving_on(executor):
        fit = Fit(model, idata, None, np.random.default_rng(random_seed))
        reference = Reference(model, refine)
        sampling_time = fit.chains.posterior.attrs.get("sampling_time", 0)
        seconds = max_seconds or max(MAX_SECONDS, sampling_time)
        report = Examination(fit, reference, draws, max(draws, MAX_DRAWS), True, seconds).report()
        if report.table["shift"].isna().all():
            return report
        if report.reliable and fit.is_own:
            report = _with_other_modes(report, fit, reference, sampling_time)
        chosen = fit.order[: min(draws, report.n_draws)]
        best = rows(fit.draws, chosen[[np.argmax(fit.logp(chosen))]])
        return replace(report, solver_error=solver_errors(model, best, reference.swap))


def _with_other_modes(
    report: SolverCheck, fit: Fit, reference: Reference, sampling_time: float
) -> SolverCheck:
    seconds = float(np.clip(sampling_time / 2, *_SEARCH_SECONDS))
    has_time = sampling_time and _SOLVES_PER_CLIMB * reference.seconds.get(0, 0) <= seconds
    if not has_time or (log_ratio := other_mass(fit, seconds)) is None:
        return replace(report, verdict=f"{report.verdict} {verdicts.NO_SEARCH}")
    if log_ratio > _RIVAL:
        verdict = f"Not reliable. {verdicts.minor_mode(log_ratio)}"
        return replace(report, reliable=False, verdict=verdict, cause="chains", _corrected=None)
    if log_ratio > -_RIVAL:
        return replace(report, verdict=f"{report.verdict} {verdicts.RIVAL_MODE}")
    return report


@pytensor.config.change_flags(cxx="")
def judge(
    idata: Any,
    reference: Reference,
    *,
    sampled: pm.Model | None = None,
    draws: int = 100,
    max_draws: int = MAX_DRAWS,
    move: bool = True,
    seconds: float = 600,
    random_seed: Any = 0,
) -> SolverCheck:
    """The verdict of `check_solver`, by a reference that may serve several fits.

    Args:
        idata: The fit.
        reference: That of the model as it was written.
        sampled: The model that was sampled, if another. Its free variables have the same names.
            It is held to the limits of a deterministic fit.
        draws: How many reference solves to start with.
        max_draws: And how many a close case may take.
        move: Whether to follow a distant posterior, which takes hundreds of further solves.
        seconds: For the reference to converge.
        random_seed: For the choice of draws.
    """
    fit = Fit(reference.model, idata, sampled, np.random.default_rng(random_seed))
    return Examination(fit, reference, draws, max_draws, move, seconds).report()
