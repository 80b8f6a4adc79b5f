"""Each verdict in words: what was found, and what to do next."""

import numpy as np
import pandas as pd

from .chains import Trouble
from .limits import Limits

_HARMLESS_SHIFT, _NOTABLE_INFLATION = 0.1, 1.5
_REFIT = "Refit with pmp.sample, or with"
_CURES = {
    "frozen": "Refit with pm.sample(**pmp.find_start()); failing that, rescale the model.",
    "diverging": "Refit with a higher `target_accept`, or reparameterise the model.",
    "disagreeing": "Refit with pmp.sample, which looks for every mode, or draw more.",
    "slow": "Draw more, or reparameterise the model.",
}
FLAT = Trouble("frozen", "The chains are frozen: the density is the same well beyond their draws.")
ANOTHER_MODEL = (
    "These draws are not from this model: the sampler recorded another log-density at them. Pass "
    "the model that was sampled, with the data, the solver and the noise that it had then."
)
ROUGH = "These figures are rough, since the draws could not be carried to the refined posterior."
NO_SEARCH = "Other modes were not looked for."
RIVAL_MODE = "But the chains miss another mode that may hold as much; pmp.sample weighs them all."


def minor_mode(log_ratio: float) -> str:
    return (
        f"The chains lie in a minor mode: another holds over 10^{log_ratio / np.log(10):.1f} times "
        "its mass. Refit with pmp.sample, or with pm.sample(**pmp.find_start())."
    )


def troubled(trouble: Trouble, cause: str | None) -> str:
    return f"{trouble.message} {cause or _CURES[trouble.kind]}"


def cut_off(share: float, reason: str | None) -> str:
    return (
        f"Failed solves cut this posterior off: {share:.1%} of short steps from its draws end in "
        f"one. {reason} Cure the failure and refit."
    )


def wrong_gradient(finding: str) -> str:
    return f"{finding} Mend any gradient of your own, or refit with a finer solver."


def unrefinable(share: float, reason: str) -> str:
    return (
        f"The refined solver fails at {share:.0%} of the draws, so the equation may have no "
        f"solution there. {reason} To check with another solver, pass `refine`."
    )


def unconverged(error: float, obstacle: str | None) -> str:
    size = f": the finest may still be {error:.2g} sd off" if np.isfinite(error) else ""
    return (
        f"Finer solvers have not converged{size}, so nothing vouches for this fit. "
        f"{obstacle or ''} To check with a solver that you trust, pass `refine`."
    )


def undecided(table: pd.DataFrame, n_draws: int) -> str:
    name = (table["shift"].abs() + 2 * table["shift_mcse"]).fillna(np.inf).idxmax()
    return (
        f"{n_draws:,} draws cannot tell whether the solver's error matters: a refined solver "
        f"{_moves(table, name)}. Draw more, or refit with pmp.sample."
    )


def within(table: pd.DataFrame, randomised: bool) -> str:
    if not randomised:
        shift = np.fmax(table["shift"].abs().max(), 0.01)
        change = np.fmax(np.expm1(np.abs(np.log(table["sd_ratio"])).max()), 0.01)
        error = table["shift_mcse"].max()
        noise = f" (with Monte Carlo errors of up to {error:.2f})" if error >= 0.005 else ""
        return (
            f"A refined solver moves no mean by more than {shift:.2f} sd{noise}, and changes no sd "
            f"by more than {change:.0%}. Keep this fit."
        )
    finding = "Each 95% interval holds the bulk of the refined posterior. Keep this fit"
    if not (widest := table["sd_ratio"].max()) > _NOTABLE_INFLATION:
        return f"{finding}."
    return (
        f"{finding}, or use pmp.sample to make the interval of {table['sd_ratio'].idxmax()} up to "
        f"{widest:.1f} times narrower."
    )


def beyond(table: pd.DataFrame, limits: Limits, randomised: bool) -> str:
    shifted, stretched = limits.worst()
    findings = [_moves(table, shifted)] if shifted else []
    if stretched:
        ratio = table["sd_ratio"][stretched]
        findings.append(f"changes the sd of {stretched} by a factor of {max(ratio, 1 / ratio):.2f}")
    finding = " and ".join(findings) or "moves the mean out of the fit's joint 95% region"
    if randomised:
        return (
            f"A refined solver {finding}: the noise is too small for this solver's error. "
            f"{_REFIT} a shorter step, a finer mesh or a larger `scale` of the noise."
        )
    needed = max(table["shift"].abs().max() / _HARMLESS_SHIFT, 2)
    return (
        f"A refined solver {finding}. {_REFIT} a shorter step, a higher order, a tighter tolerance "
        f"or a finer mesh: the error must fall about {float(f'{needed:.1g}'):,.0f} times."
    )


def _moves(table: pd.DataFrame, name: str) -> str:
    shift, error = table.loc[name, ["shift", "shift_mcse"]]
    return f"moves the mean of {name} by {abs(shift):.2f} +- {error:.2f} sd"
