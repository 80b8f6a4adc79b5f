"""Did the solver's error change this posterior?"""

from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor

from pymc_probnum.model_graph.evaluate import rows
from pymc_probnum.model_graph.posterior import aligned_posterior
from pymc_probnum.model_graph.swap import Swap

from .refined_fit import MAX_REFINED_FAILURES, MIN_DRAWS, RefinedFit
from .report import SolverCheck
from .solver_error import solver_errors

# A refined model keeps part of the error, so these lie nearer to harmless than to harmful.
MAX_SHIFT, MAX_SD_RATIO = 0.2, 1.2
# In many dimensions a joint region is wide enough to hide one badly placed parameter.
MAX_RANDOMISED_SHIFT = 4.0
# A wall two deviations from the mean stops about this share of the probes.
MAX_FAILURES = 0.01
# These decide no verdict, only its advice.
_HARMLESS_SHIFT, _NOTABLE_INFLATION = 0.1, 1.5


# Some Ops would otherwise call the C++ compiler, even in an interpreted graph.
@pytensor.config.change_flags(cxx="")
def check_solver(
    idata: Any,
    model: pm.Model | None = None,
    *,
    draws: int = 400,
    refine: Swap | None = None,
    random_seed: Any = 0,
) -> SolverCheck:
    """Say whether discretisation error changed a posterior, without fitting it again.

    The draws are evaluated with refined forward models, and reweighted by Pareto-smoothed
    importance sampling. If the refined posterior is too far away for that, they are first moved
    towards it. A deterministic fit is reliable if no mean shifts by more than 0.2 sd and no sd
    changes by more than a factor of 1.2. A fit that models solver error is reliable if its 95%
    region holds the refined mean. Neither is reliable if failed solves cut it off.

    Args:
        idata: What `pm.sample` returned.
        model: The model that was sampled; by default the one in the `with` block.
        draws: How many draws to reweight, and so how many `corrected()` returns.
        refine: Maps a forward model to a more accurate one. By default its `refined()`: an
            adaptive method with a tight tolerance, or elements of higher degree.
        random_seed: For the choice of draws.
    """
    if not isinstance(model := pm.modelcontext(model), pm.Model):
        raise TypeError(f"`model` is a {type(model).__name__}; call check_solver(idata, model).")
    if not isinstance(draws, int | np.integer) or draws < MIN_DRAWS:
        raise ValueError(f"`draws` is {draws!r}, but must be an integer of at least {MIN_DRAWS}.")
    refine = refine or (lambda forward: forward.refined())
    fit, rng = (
        RefinedFit(model, aligned_posterior(model, idata), refine),
        np.random.default_rng(random_seed),
    )
    chosen = fit.choose(draws, rng)
    sample = fit.reweighted(chosen, rng)
    table = fit.table(chosen, sample)
    distance = fit.distance(sample)
    failure_share, reason = fit.cut_off(chosen, rng)
    best = rows(fit.draws, chosen[[np.argmax(fit.logp(chosen))]])

    if failure_share >= MAX_FAILURES:
        reliable, verdict = False, _CUT_OFF.format(share=failure_share, reason=reason)
    elif sample.failure_share > MAX_REFINED_FAILURES:
        reliable, reason = False, sample.failure_reason
        verdict = _UNREFINABLE.format(share=sample.failure_share, reason=reason)
        table.loc[:, "refined_mean":], distance = np.nan, np.nan
    elif fit.randomised:
        reliable, verdict = _judge_randomised(table, distance)
    else:
        reliable, verdict = _judge_deterministic(table)
    if fit.chains_disagree():
        verdict += _CHAINS_DISAGREE
    correctable = sample.weights.usable and failure_share < MAX_FAILURES
    return SolverCheck(
        reliable=reliable,
        verdict=verdict,
        table=table,
        randomised=fit.randomised,
        distance=distance,
        pareto_k=sample.first.k,
        moved_pareto_k=sample.weights.k if sample.was_moved else None,
        solver_error=solver_errors(model, best, refine),
        failure_share=failure_share,
        failure_reason=reason or sample.failure_reason,
        _corrected=fit.resampled(sample, rng) if correctable else None,
    )


def _judge_deterministic(table: pd.DataFrame) -> tuple[bool, str]:
    shifts, ratios = table["shift"].abs(), np.maximum(table["sd_ratio"], 1 / table["sd_ratio"])
    if shifts.max() <= MAX_SHIFT and ratios.max() <= MAX_SD_RATIO:
        shift, change = max(shifts.max(), 0.01), max(ratios.max() - 1, 0.01)
        return True, (
            f"Reliable. A refined solver moves no mean by more than {shift:.2f} sd, and changes no "
            f"sd by more than {change:.0%}. Keep this fit."
        )
    findings = []
    if shifts.max() > MAX_SHIFT:
        findings.append(f"moves the mean of {shifts.idxmax()} by {shifts.max():.2f} sd")
    if ratios.max() > MAX_SD_RATIO:
        findings.append(f"changes the sd of {ratios.idxmax()} by a factor of {ratios.max():.2f}")
    needed = max(shifts.max() / _HARMLESS_SHIFT, 2)
    return False, (
        f"Not reliable. A refined solver {' and '.join(findings)}. Refit with a "
        f"shorter step, a higher order, a tighter tolerance or a finer mesh: the error must fall "
        f"about {float(f'{needed:.1g}'):,.0f} times. If that costs too much, model the error with "
        "InflatedNormal or RandomSolution."
    )


def _judge_randomised(table: pd.DataFrame, distance: float) -> tuple[bool, str]:
    shifts, widest = table["shift"].abs(), table["sd_ratio"].max()
    if distance <= 1 and shifts.max() <= MAX_RANDOMISED_SHIFT:
        advice = "Keep this fit."
        if widest > _NOTABLE_INFLATION:
            advice = (
                f"Keep this fit, or refine the solver to make the interval of "
                f"{table['sd_ratio'].idxmax()} up to {widest:.1f} times narrower."
            )
        return True, f"Reliable. The 95% region holds the refined posterior's mean. {advice}"
    return False, (
        f"Not reliable. The 95% region misses the refined posterior's mean: {shifts.idxmax()} is "
        f"{shifts.max():.2f} sd away. The noise is too small for this solver's error. Refit with a "
        "shorter step or a finer mesh, or give the noise a larger `scale`."
    )


_CUT_OFF = (
    "Not reliable. Failed solves cut this posterior off: {share:.1%} of short steps from its "
    "draws end in one. {reason} Cure the failure and refit."
)
_UNREFINABLE = (
    "Not reliable. The refined solver fails at {share:.0%} of the draws, so the equation may have "
    "no solution there. {reason} To check with another solver, pass `refine`."
)
_CHAINS_DISAGREE = (
    " The chains disagree with one another, which no solver will cure: refit with "
    "pm.sample(**pmp.find_start())."
)
