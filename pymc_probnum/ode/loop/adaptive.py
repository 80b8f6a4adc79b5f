"""The time loop with step-size control."""

import math
from typing import Any

import numpy as np

from pymc_probnum.compiler import arrays, flow, ir
from pymc_probnum.compiler.arrays import Array, elementwise, fold
from pymc_probnum.compiler.fast_math import rough_exp2, rough_log2
from pymc_probnum.compiler.flow import when
from pymc_probnum.compiler.ir import compare, select
from pymc_probnum.compiler.scalars import (
    absolute,
    fast_maximum,
    is_finite,
    larger,
    smaller,
)
from pymc_probnum.ode.methods.base import Adaptive
from pymc_probnum.ode.program import Status

from .forward import Sweep
from .tape import Record

_DEFAULT_ATOL = 1e-6  # times rtol, times the largest size that any state has had

# A proportional-integral controller. Its gains are divided by the method's order.
_GAIN_NOW, _GAIN_BEFORE, _SAFETY = 0.85, 0.2, 0.9


class AdaptiveSweep(Sweep):
    """Steps end at each row, so no interpolant is needed. The gradient holds the nodes fixed."""

    @property
    def method(self) -> Adaptive:
        assert isinstance(self.graphs.program.method, Adaptive)
        return self.graphs.program.method

    def _start(self) -> None:
        super()._start()
        place, last = flow.Variable(self["row"]), flow.Variable(self.view.t0)
        with flow.loop() as leave_if:
            time = self._time_at("row", place.value)
            leave_if(~(time < math.inf))
            last.value = time
            place.value += 1
        # A solution at rest shows no error, but its sensitivities still need resolving.
        self["longest"] = longest = (last.value - self.view.t0) / 16
        self["h"], self["peak"], self["last_error"] = longest / 16, 0.0, 0.0

    def _next_event(self) -> None:
        t, time = self["t"], self["row_time"]
        end, event = self._next_stop(larger(time, t))
        is_due = (time <= t + self.view.slack(t)) & compare("eq", event, Record.TO_NODE)
        with when(is_due):
            self._read(time - t)
        with when(~is_due):
            self._attempt(larger(end, t), event)

    def _squared_error(self, result: Array, error: Array) -> Any:
        """The mean square of the error, in units of the tolerance."""
        rtol, atol = np.asarray(self.method.rtol), self.method.atol
        if atol is None:
            size = fold(fast_maximum, 0.0, elementwise(absolute, self.state[0]))
            self["peak"] = peak = larger(self["peak"], size)
            scale = arrays.settled(_DEFAULT_ATOL * select(peak > 0, peak, 1.0))
            floor = elementwise(lambda a, b: a * b, rtol, scale)
        else:
            floor = np.asarray(atol)

        def squared(e: Any, before: Any, after: Any, relative: Any, least: Any) -> Any:
            tolerance = least + relative * larger(absolute(after), absolute(before))
            share = e * (error.shape[0] ** -0.5 / tolerance)
            return share * share

        return arrays.total(elementwise(squared, error, self.state[0], result, rtol, floor))

    def _attempt(self, end: Any, event: Any) -> None:
        t, proposed = self["t"], self["h"]
        remaining = end - t
        arrives = remaining <= 1.05 * proposed
        # Two even steps err less than a full one and a sliver.
        h = select(arrives, remaining, smaller(proposed, remaining / 2))
        event = select(arrives, event, Record.TO_NODE)
        *results, error = self._advanced(h, event)
        squared = self._squared_error(results[0], error)
        log_error, gain = rough_log2(squared), 0.5 / self.method.order

        # The smallest step may cross a discontinuity of unknown place, but not twice running.
        smallest = 4 * self.view.slack(t) + 1e-300
        is_smallest = h <= 1.05 * smallest
        is_accepted = (squared <= 1) | (
            is_smallest & is_finite(squared) & compare("eq", self["forced"], 0)
        )
        with when(is_accepted):
            trend = math.log2(_SAFETY) + _GAIN_BEFORE * gain * self["last_error"]
            growth = rough_exp2(trend - _GAIN_NOW * gain * log_error)
            longest = smaller(larger(10 * h, proposed), self["longest"])
            self["h"] = larger(
                smaller(h * growth + select(h < smallest, proposed, 0.0), longest), smallest
            )
            self["last_error"], self["forced"] = larger(log_error, -12.0), squared > 1
            self._accept(h, select(arrives, end, t + h), event, results)
        with when(ir.negate(is_accepted)):
            shrinkage = _SAFETY * rough_exp2(-gain * log_error)
            self["h"] = larger(h * select(squared < 1e10, shrinkage, 0.1), smallest)
            with when(is_smallest):
                self._fail_unless(is_finite(squared), Status.NOT_FINITE)
                self._fail_unless(False, Status.STEP_UNDERFLOW)
        is_free = arrives & is_accepted & compare("ne", event, Record.TO_SWITCH)
        self["steps"] += ir.index(~is_free)
        self._fail_unless(self["steps"] <= self.method.max_steps, Status.TOO_MANY_STEPS)
