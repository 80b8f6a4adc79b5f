"""Why a solve failed, in words."""

from dataclasses import dataclass

import numpy as np

from pymc_probnum.ode.methods.base import Adaptive, Method

from .program import Status


@dataclass(frozen=True)
class SolveReport:
    """How one solve ended.

    Attributes:
        ok: Whether every output was reached.
        reason: Why not, and what to try.
        time: How far it got.
        steps: The steps that it tried; an adaptive method leaves out those that reach an output.
    """

    ok: bool
    reason: str
    time: float
    steps: int

    def __str__(self) -> str:
        outcome = "Reached" if self.ok else "Failed at"
        return f"{outcome} t = {self.time:.6g} after {self.steps} steps. {self.reason}".strip()


def explain(row: np.ndarray, method: Method) -> SolveReport:
    status = Status(int(row[0]))
    return SolveReport(status == Status.SOLVED, _reason(status, method), float(row[1]), int(row[2]))


def _reason(status: Status, method: Method) -> str:
    stiff = "" if method.is_implicit else " If the problem is stiff, use method=pmp.Rosenbrock()."
    match status:
        case Status.SOLVED:
            return ""
        case Status.BAD_TIME:
            return "A time is NaN, lies before t0 or beyond the grid, or is too large for the step."
        case Status.TOO_MANY_STEPS:
            return f"It ran out of steps.{stiff} For a long solve, raise `max_steps`."
        case Status.STEP_UNDERFLOW:
            return "The step shrank to nothing: the solution probably blows up here."
    if isinstance(method, Adaptive):
        return "The state or its derivative is not finite: check y0, args and the domain of rhs."
    if method.is_implicit:
        return "Newton's method did not converge, or the state is not finite. Try a shorter step."
    return f"The state is not finite: it blows up, or the step is too long to be stable.{stiff}"
