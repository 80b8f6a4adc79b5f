"""How a solve ended: as a code, and in words."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from pymc_probnum.ode.methods import FixedStep, Method

# What the loop reports of each subject. The last two are those of a table that was overrun.
REPORT_COLUMNS = ("status", "t", "steps", "index", "length")
STATUS, STEPS = map(REPORT_COLUMNS.index, ("status", "steps"))


class Status(IntEnum):
    SOLVED = 0
    NOT_FINITE = 1
    TOO_MANY_STEPS = 2
    STEP_UNDERFLOW = 3
    BAD_TIME = 4
    BAD_INDEX = 5
    CHATTERING = 6
    EVENTS_PILE_UP = 7
    REGROWTH = 8
    TOO_MANY_AT_ONCE = 9
    NO_STEADY_STATE = 10
    INCONSISTENT = 11
    NO_PERIODIC_STATE = 12
    BAD_DOSE = 13
    BAD_RESET = 14


@dataclass(frozen=True)
class SolveReport:
    """How one solve ended.

    Attributes:
        ok: Whether every output was reached.
        reason: Why not, and what to try.
        time: How far it got; NaN for a steady PDE.
        steps: The steps that it tried; an adaptive method leaves out those that reach a dose.
    """

    ok: bool
    reason: str
    time: float
    steps: int

    def __str__(self) -> str:
        if np.isnan(self.time):
            return f"{'Solved' if self.ok else 'Failed'}. {self.reason}".strip()
        outcome = "Reached" if self.ok else "Failed at"
        return f"{outcome} t = {self.time:.6g} after {self.steps} steps. {self.reason}".strip()


def explain(row: np.ndarray, method: Method) -> SolveReport:
    status, time, steps, index, length = row.tolist()
    reason = _reason(Status(int(status)), method, index, length)
    return SolveReport(status == Status.SOLVED, reason, time, int(steps))


def _reason(status: Status, method: Method, index: float, length: float) -> str:
    takes_stiff = method.formula.is_implicit or method.stiff_formula is not None
    stiff = "" if takes_stiff else " If the problem is stiff, use pmp.Auto() or pmp.Rosenbrock()."
    match status:
        case Status.SOLVED:
            return ""
        case Status.BAD_TIME:
            return (
                "A time is NaN, lies before t0 or beyond the grid, or is too large for the step. "
                "One can be infinite only if one was when the ODE was built."
            )
        case Status.NO_STEADY_STATE:
            return (
                "No steady state was reached: the solution keeps growing, oscillates, or settles "
                "too slowly to be followed. Leave out any state that only accumulates."
            )
        case Status.INCONSISTENT:
            return (
                "The algebraic constraints could not be met. Guess their states better in `y0`. If "
                "a constraint holds none of those, its index is above 1: differentiate it in time. "
                "Or else a parameter changed the rank of `mass`."
            )
        case Status.NO_PERIODIC_STATE:
            return (
                f"No steady state was reached under the repeated dose: compartment {index:.0f} "
                "keeps changing from one interval to the next. Either doses come faster than they "
                "can be eliminated, or it never settles, as an AUC or collected urine does not. "
                f"Then pass unsteady=[{index:.0f}]."
            )
        case Status.BAD_DOSE:
            return (
                "A dose has a lag or a length that is negative or not finite, a rate or a duration "
                "that is not positive, or at a steady state lasts over 1,000 intervals."
            )
        case Status.TOO_MANY_STEPS:
            return f"It ran out of steps.{stiff} For a long solve, raise `max_steps`."
        case Status.STEP_UNDERFLOW:
            return "The step shrank to nothing: the solution probably blows up here."
        case Status.BAD_INDEX:
            return (
                f"The index {index:.0f} is out of range for a table of length {length:.0f} in rhs "
                "or an event. Extend the table, or clip the index."
            )
        case Status.BAD_RESET:
            return (
                "An event's reset is not finite: check its domain, and that its indices lie within "
                "their tables."
            )
        case Status.CHATTERING:
            return (
                "A switch in rhs chatters: each side of it drives the state to the other. Smooth "
                "it, as in pt.tanh(x / width) for pt.sign(x), or give it two thresholds."
            )
        case Status.EVENTS_PILE_UP:
            return (
                "An event chatters: it recurs at ever shorter intervals, as for a ball that comes "
                "to rest. End the times before that, or let the reset stop the motion."
            )
        case Status.TOO_MANY_AT_ONCE:
            return (
                "Too many switches flip at one instant to be followed. Compare one number where "
                "they share a threshold, or smooth them, as in pt.sigmoid(x / width)."
            )
        case Status.REGROWTH:
            return "A state fell below the range of float64 and then grew back. Solve for its log."
    if not isinstance(method, FixedStep):
        return (
            "The state or its derivative is not finite: check y0, args, the domain of rhs, and the "
            "rank of any `mass`."
        )
    if method.formula.is_implicit:
        return "Newton's method did not converge, or the state is not finite. Try a shorter step."
    return f"The state is not finite: it blows up, or the step is too long to be stable.{stiff}"
