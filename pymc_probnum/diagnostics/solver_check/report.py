"""What `check_solver` found, in numbers and in words."""

import html
import math
import textwrap
from dataclasses import dataclass, field
from typing import Literal

import pandas as pd
import xarray as xr

_SHOWN = 10

type Cause = Literal["chains", "model", "failures", "gradient", "reference", "solver", "undecided"]


@dataclass(frozen=True, eq=False, repr=False)
class SolverCheck:
    """Whether discretisation error changed a posterior. Print it to read the verdict.

    Attributes:
        reliable: Whether the fit can be used as it is.
        verdict: Why or why not, and what to do next.
        cause: Why not, in a word: the `"chains"`, another `"model"` than was sampled, `"failures"`
            of the solver, its `"gradient"`, no converged `"reference"`, the error of the
            `"solver"`, or too few draws, `"undecided"`.
        table: For each parameter, its `mean` and `sd` in the fit, its `refined_mean` and
            `refined_sd`, the `shift` between the means in units of `sd`, and the `sd_ratio`,
            `sd / refined_sd`; and the Monte Carlo errors `shift_mcse` and `sd_ratio_mcse`.
        randomised: Whether the fit models its solver's error.
        distance: How far the refined mean lies from the fit's, in radii of the fit's 95% region.
        n_draws: How many draws were reweighted.
        reference_level: How many levels finer than the model's own the reference solver is.
        reference_error: A bound on the error that it keeps, in posterior sds. NaN for a reference
            of your own.
        pareto_k: The tail shape of the fit's importance weights. Above 0.7 they are of no use
            until the draws have been moved towards the refined posterior.
        moved_pareto_k: The same after that move, or None if none was made.
        solver_error: For each observed variable, the root mean square of the plain solver's
            error, in units of the observation noise.
        failure_share: The share of short steps from the draws that end in a failed solve while
            the density is still high. Failures cut a posterior off without leaving a trace in it.
        failure_reason: Why one of those solves failed, or else one of the refined solves.
    """

    reliable: bool
    verdict: str
    cause: Cause | None
    table: pd.DataFrame
    randomised: bool
    distance: float = math.nan
    n_draws: int = 0
    reference_level: int = 0
    reference_error: float = math.nan
    pareto_k: float = math.nan
    moved_pareto_k: float | None = None
    solver_error: dict[str, float] = field(default_factory=dict)
    failure_share: float = 0.0
    failure_reason: str | None = None
    _corrected: xr.DataTree | None = field(default=None)

    def corrected(self) -> xr.DataTree:
        """Draws from the refined posterior, resampled by their weights into one chain."""
        if self._corrected is None:
            raise ValueError(
                "Reweighting cannot correct this fit: its draws do not cover the posterior of a "
                "converged solver. Refit with pmp.sample."
            )
        return self._corrected.copy(deep=True)

    def _shown(self) -> pd.DataFrame:
        if len(self.table) <= _SHOWN:
            return self.table
        return self.table.loc[self.table["shift"].abs().fillna(0).nlargest(_SHOWN).index]

    def _facts(self) -> list[str]:
        facts = []
        if len(self.table) > _SHOWN:
            facts.append(f"These are the {_SHOWN} largest shifts of {len(self.table)}.")
        if not math.isnan(self.reference_error):
            error = f"within {max(self.reference_error, 0.001):.2g} sd of its limit"
            facts.append(f"Reference: level {self.reference_level}, {error}")
        if self.n_draws:
            facts.append(f"Pareto k of {self.n_draws:,} draws: {self.pareto_k:.2f}")
        if self.moved_pareto_k is not None:
            facts[-1] += f", and {self.moved_pareto_k:.2f} after moving the draws"
        if self.solver_error:
            errors = ", ".join(f"{size:.2g} in {name}" for name, size in self.solver_error.items())
            facts.append(f"Solver error / observation noise: {errors}")
        facts.append(f"Failed solves just beyond the draws: {self.failure_share:.1%}")
        return facts

    def __repr__(self) -> str:
        table = self._shown().to_string(formatters=_FORMATS)
        return "\n".join([textwrap.fill(self.verdict, 88), "", table, "", *self._facts()])

    def _repr_html_(self) -> str:
        outcome, reason = html.escape(self.verdict).split(". ", 1)
        table = self._shown().to_html(formatters=_FORMATS)
        facts = "<br>".join(map(html.escape, self._facts()))
        return f"<p><b>{outcome}.</b> {reason}</p>{table}<p>{facts}</p>"


_FORMATS = {
    "mean": "{:.5g}".format,
    "sd": "{:.2g}".format,
    "refined_mean": "{:.5g}".format,
    "refined_sd": "{:.2g}".format,
    "shift": "{:+z.2f}".format,
    "sd_ratio": "{:.2f}".format,
    "shift_mcse": "{:.2f}".format,
    "sd_ratio_mcse": "{:.2f}".format,
}
