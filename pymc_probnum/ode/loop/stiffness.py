"""Notices that an explicit formula's steps are held back by stability, and gives up in time."""

import math
from typing import Any

from pymc_probnum.compiler import flow, ir
from pymc_probnum.compiler.flow import when
from pymc_probnum.compiler.ir import compare, select
from pymc_probnum.ode.step.resolvent import implicit_cost

from .assessment import StepAssessment
from .tolerance import mean_square

STIFF = -1  # what a sweep returns, in place of a number of records

_CHECK_EVERY = 8  # steps; a power of two
_STIFF_FROM = 1.5  # step times eigenvalue; accuracy alone keeps it well below that
_PATIENCE = 96  # steps, which outlasts the rest between two spikes of a neuron


def watch_stiffness(sweep: Any, step: StepAssessment) -> None:
    """After an accepted step: leave the sweep if the stiff formula would finish sooner."""
    if sweep.program.stiff_formula is None:
        return
    if (cost := implicit_cost(sweep.equation.field)) == math.inf:
        return
    phase = ir.instruction(ir.INDEX, "and {t} {0}, {1}", sweep["steps"], _CHECK_EVERY - 1)
    with when(flow.rarely(compare("eq", phase, _CHECK_EVERY - 1))):
        state, slope, probe, probe_slope = step.trial.secant
        moved = mean_square(state, step.allowed) + mean_square(probe, step.probe_allowed)
        turned = mean_square(slope, step.allowed) + mean_square(probe_slope, step.probe_allowed)
        is_stiff = step.h * step.h * turned > _STIFF_FROM**2 * moved
        count = sweep["stiff_steps"] + select(is_stiff, _CHECK_EVERY, -2 * _CHECK_EVERY)
        sweep["stiff_steps"] = select(count > 0, count, 0)
        # The implicit formula would start again, and need the steps so far for accuracy alone.
        useful = sweep["steps"] - count + _PATIENCE
        budget = cost * ir.real(useful)
        left = (sweep["last_time"] - sweep["t"]) / step.h
        is_worth_it = (left > budget) | (left > 0.8 * (sweep.limits.max_steps - sweep["steps"]))
        with when((count >= _PATIENCE) & is_worth_it):
            flow.finish(STIFF)
