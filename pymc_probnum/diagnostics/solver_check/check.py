"""Did the solver's error change this posterior?"""

import contextlib
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
from pymc.distributions.shape_utils import change_dist_size
from pytensor.tensor import TensorVariable

from pymc_probnum.forward import solutions
from pymc_probnum.model_graph.evaluate import INTERPRETED, Draws, rows
from pymc_probnum.model_graph.swap import (
    Swap,
    inflated_variables,
    posterior_of,
    swapped,
    with_inputs,
)

from .refined_fit import MIN_DRAWS, Fit
from .report import SolverCheck

# A refined model keeps part of the error, so these lie nearer to harmless than to harmful.
MAX_SHIFT, MAX_SD_RATIO = 0.2, 1.2
# In many dimensions a joint region is wide enough to hide one badly placed parameter.
MAX_RANDOMISED_SHIFT = 4.0
# A wall two deviations from the mean stops about this share of the probes.
MAX_FAILURES = 0.01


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
    fit, rng = Fit(model, posterior_of(idata), refine), np.random.default_rng(random_seed)
    chosen = fit.choose(draws, rng)
    sample = fit.reweighted(chosen, rng)
    table = fit.table(chosen, sample)
    distance = fit.distance(sample)
    failure_share, reason = fit.cut_off(chosen, rng)
    best = rows(fit.draws, chosen[[np.argmax(fit.logp(chosen))]])

    if failure_share >= MAX_FAILURES:
        reliable, verdict = False, _CUT_OFF.format(share=failure_share, reason=reason)
    elif sample.failure_share > 0.5:
        reliable, reason = False, sample.failure_reason
        verdict = _UNREFINABLE.format(share=sample.failure_share, reason=reason)
        table.loc[:, "refined_mean":], distance = np.nan, np.nan
    elif fit.randomised:
        reliable, verdict = _judge_randomised(table, distance)
    else:
        reliable, verdict = _judge_deterministic(table)
    correctable = sample.weights.usable and failure_share < MAX_FAILURES
    return SolverCheck(
        reliable=reliable,
        verdict=verdict + _CHAINS_DISAGREE * fit.chains_disagree(),
        table=table,
        randomised=fit.randomised,
        distance=distance,
        pareto_k=sample.first.k,
        moved_pareto_k=None if sample.weights is sample.first else sample.weights.k,
        solver_error=_solver_error(model, best, fit.refine),
        failure_share=failure_share,
        failure_reason=reason or sample.failure_reason,
        _corrected=fit.resampled(sample, rng) if correctable else None,
    )


def _solver_error(model: pm.Model, point: Draws, refine: Swap) -> dict[str, float]:
    """Simulate data from both solvers with the same random numbers, which suits any likelihood."""
    errors = {}
    for rv in model.observed_RVs:
        if not (solutions([rv]) or rv in inflated_variables(model)):
            continue
        with contextlib.suppress(NotImplementedError):  # a likelihood that cannot be simulated
            plain, refined = (_simulated(model, rv, x, point) for x in (lambda x: x, refine))
            noise = refined.std(axis=0)
            gaps = (refined - plain).mean(axis=0)[noise > 0] / noise[noise > 0]
            if gaps.size:
                errors[rv.name] = float(np.sqrt(np.mean(gaps**2)))
    return errors


def _simulated(model: pm.Model, rv: TensorVariable, swap: Swap, point: Draws) -> np.ndarray:
    (variable,) = swapped([rv], swap)
    copies = np.clip(2_000_000 // model.rvs_to_values[rv].size.eval(mode=INTERPRETED), 10, 200)
    repeated = change_dist_size(variable, int(copies), expand=True)
    repeated.name = None  # under its name, it would stand for the data
    inputs, (data,) = with_inputs(model, [repeated])
    simulate = pm.compile(list(inputs.values()), data, random_seed=0, mode=INTERPRETED)
    try:
        return simulate(*(np.asarray(point[name][0], x.dtype) for name, x in inputs.items()))
    except ValueError:  # NumPy refuses the NaN of a failed solve, which is reported elsewhere
        return np.zeros((1, 1))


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
    needed = max(shifts.max() / 0.1, 2)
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
        if widest > 1.5:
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
