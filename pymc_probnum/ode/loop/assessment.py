"""Judges an adaptive step: whether it stands, and how long the next may be."""

import math
from typing import Any

from pymc_probnum.compiler import arrays, ir
from pymc_probnum.compiler.arrays import Array, elementwise
from pymc_probnum.compiler.fast_math import rough_exp2, rough_log2
from pymc_probnum.compiler.ir import compare, select
from pymc_probnum.compiler.scalars import absolute, larger, smaller
from pymc_probnum.ode.step.adaptive import Trial

from .dense import DenseOutput
from .running_out import RunningOut
from .tolerance import mean_square
from .vectors import holds_anywhere

# A proportional-integral controller. Its gains are divided by the formula's order.
_GAIN_NOW, _GAIN_BEFORE, _SAFETY = 0.85, 0.2, 0.9
_LEAST_FACTOR, _LEAST_LOG_ERROR = 0.1, -12.0

# A step this short, beside the time since the last discontinuity, is a rounding error in time.
_ROUNDING_STEP = 2.0**-44
# As shares of the span: the steps below which the probe, and the watch for pulses, have no say.
_PROBE_LIMIT, _PULSE_LIMIT = 2.0**-130, 2.0**-40
# Where a power starts from zero, the estimate falls short of the step's error by up to this much.
_SINGULAR_START = 300


class StepAssessment:
    """Of a `trial` of length `h`, from where a `ControlledSweep` stands.

    Attributes:
        allowed, probe_allowed: The errors that the state and the probe may take.
        is_instant: Whether the step is so short that a state may run out in it.
        running_out: If the equation lets a state do that.
        path: The dense output, ending on what the result is taken to be.
        squared_error: In units of the tolerance. NaN if the step ends where it must not.
    """

    def __init__(self, sweep: Any, trial: Trial, h: Any) -> None:
        self._sweep, self.trial, self.h = sweep, trial, h
        self._can_run_out = sweep.equation.can_run_out
        self._shortness = _ROUNDING_STEP * sweep["age"] / h
        self.allowed = self._allowed()
        self.probe_allowed = sweep.probe.allowed(trial.probe, self.allowed, sweep.tolerance.rtol)
        result = arrays.snapshot(sweep.tolerance.result(sweep.z, trial.result, trial.error))
        self.is_instant, self.running_out = self._shortness > 2.0**-8, None
        if self._can_run_out:
            slope = sweep.slope_at(sweep["t"])
            self.running_out = RunningOut(slope, sweep.z, trial.result, result, self.is_instant)
        self.path = DenseOutput([sweep.z, *trial.inside, result], h)
        self.squared_error = select(self._is_valid(), self._squared_error(), math.nan)
        self._log_error = rough_log2(self.squared_error)
        self._gain = 0.5 / sweep.program.formula.order
        self._room = self._room_for_pulses()
        self.is_accepted = (self.squared_error <= 1) & (self._room >= _SAFETY)

    @property
    def log_error(self) -> Any:
        """What the controller remembers of this step."""
        return larger(self._log_error, _LEAST_LOG_ERROR)

    def growth(self, last_log_error: Any) -> Any:
        """After an accepted step, the next one's length over this one's."""
        trend = math.log2(_SAFETY) + _GAIN_BEFORE * self._gain * last_log_error
        return smaller(rough_exp2(trend - _GAIN_NOW * self._gain * self._log_error), self._room)

    def shrinkage(self) -> Any:
        """Likewise after a rejected one."""
        factor = _SAFETY * smaller(rough_exp2(-self._gain * self._log_error), self._room)
        is_moderate = (self.squared_error < 1e10) & (factor > _LEAST_FACTOR)
        return select(is_moderate, factor, _LEAST_FACTOR)

    def _allowed(self) -> Array:
        def entry(old: Any, new: Any, rtol: Any, atol: Any, rounding: Any) -> Any:
            if self._can_run_out:
                rtol += select(absolute(new) < absolute(old), self._shortness, 0.0)
            return rtol * larger(absolute(new), absolute(old)) + (atol + rounding)

        tolerance, trial = self._sweep.tolerance, self.trial
        limits = tolerance.rtol, tolerance.atol(), trial.rounding
        return elementwise(entry, self._sweep.z, trial.result, *limits)

    def _is_valid(self) -> Any:
        # A long implicit step damps even a growing mode, whose `1 / (1 - h rate)` is negative.
        is_valid = ir.negate(holds_anywhere(lambda x: compare("lt", x, 0), self.trial.response))
        if self.running_out:
            is_valid &= ~self.running_out.overshoots
        if (outside := (sweep := self._sweep).equation.outside_domain) is not None:
            end = sweep.view.point(sweep["t"] + self.h, self.path.points[-1], sweep.modes)
            is_valid &= compare("eq", arrays.scalar(outside.evaluate(*end)), 0)
        return is_valid

    def _squared_error(self) -> Any:
        sweep = self._sweep
        of_state = mean_square(self.trial.error, self.allowed)
        of_probe = mean_square(self.trial.probe_error, self.probe_allowed)
        has_say = self.h > larger(_PROBE_LIMIT * sweep.span, _ROUNDING_STEP * sweep["age"])
        squared = select(has_say & sweep.heeds_probe, larger(of_state, of_probe), of_state)
        if sweep.equation.is_singular:
            squared *= select(sweep["is_fresh"] > 0, _SINGULAR_START**2, 1)
        return squared

    def _room_for_pulses(self) -> Any:
        """By what factor the next step may be longer. Below `_SAFETY`, this one was too long."""
        sweep, points = self._sweep, self.path.points
        if (swept := sweep.equation.swept_share(len(points))) is None:
            return math.inf
        share = arrays.scalar(swept.evaluate(*sweep.hull(0.0, self.h, points)))
        has_say = self.h > _PULSE_LIMIT * sweep.span + sweep.view.slack(sweep["t"])
        return select(has_say, _SAFETY / larger(share, 1e-3), 2.0)
