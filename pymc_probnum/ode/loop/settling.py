"""The time loop that runs on until the state is steady.

A small slope proves nothing, as a slower process may still be to come. So the steps keep growing
until time runs out, or until rounding would start to move a conserved total. The gradient is that
of those steps, as in any solve: long implicit steps are Newton's iterations, which keep the totals.
"""

import math
from typing import Any

import numpy as np

from pymc_probnum.compiler import arrays, flow, ir
from pymc_probnum.compiler.arrays import Array, elementwise
from pymc_probnum.compiler.flow import when
from pymc_probnum.compiler.ir import compare, select
from pymc_probnum.compiler.scalars import absolute, larger, smaller
from pymc_probnum.ode.status import Status
from pymc_probnum.ode.step.graphs import Shapes

from .adaptive import AdaptiveSweep
from .assessment import StepAssessment
from .vectors import holds_anywhere, largest

_FIRST_STEP, _HORIZON = 1e-9, 1e30  # in any units of time
_LEAP = 100  # the steps' growth while nothing moves
# The *blur* is the share by which rounding can have moved a total. A solve may end at the first
# of these, times `rtol`, and fails at the second.
_ENOUGH_BLUR, _MOST_BLUR = 1e-3, 1e-4
_PROBE_PATIENCE = 100  # how much more blur is spent on a probe that still moves
_VANISHED = 1e-2  # times `rtol`, the share of its peak by which a state may still move
_UNSTABLE = 1e20  # the probe, over the largest state


class SettlingSweep(AdaptiveSweep):
    """Every output is the steady state."""

    integers = (*AdaptiveSweep.integers, "is_steady", "is_unstable")
    reals = (*AdaptiveSweep.reals, "blur")

    @classmethod
    def array_shapes(cls, graphs: Any) -> dict[str, Shapes]:
        return {**super().array_shapes(graphs), "peak": [(graphs.program.n_states,)]}

    @property
    def peak(self) -> Any:
        return self.kept["peak"][0]

    @property
    def span(self) -> Any:
        return self["t"] - self.view.t0 + self.first_step

    @property
    def step_scale(self) -> Any:
        return smaller(self["proposal"], self.span / self.limits.min_steps)

    @property
    def first_step(self) -> Any:
        return _FIRST_STEP + 1e3 * self.view.slack(self.view.t0)

    @property
    def longest_step(self) -> Any:
        return math.inf

    @property
    def heeds_probe(self) -> Any:
        """A state can rest where it is unstable, as a species that is absent but could invade."""
        return compare("eq", self["is_unstable"], 0)

    def _start(self) -> None:
        self["is_steady"], self["is_unstable"], self["blur"] = 0, 0, 0.0
        arrays.assign(self.peak, np.zeros(()))
        super()._start()

    def _finish_subject(self) -> None:
        never_rests = compare("eq", self["status"], Status.TOO_MANY_STEPS)
        self["status"] = select(never_rests, int(Status.NO_STEADY_STATE), self["status"])
        super()._finish_subject()

    def _proceed(self) -> None:
        is_steady = self["is_steady"] > 0
        with when(is_steady):
            self._read()
        with when(~is_steady):
            peak = elementwise(lambda old, x: larger(old, absolute(x)), self.peak, self.z)
            arrays.update([self.peak], [peak])
            super()._proceed()

    def _accept(self, step: StepAssessment, end: Any, ends_at_stop: Any, proposal: Any) -> None:
        elapsed, blur = end - self.view.t0, largest(step.trial.blur)
        is_still, is_probe_still = self._stillness(step, larger(elapsed / step.h, 1.0), blur)
        enough = larger(_ENOUGH_BLUR * self.limits.least_rtol, 1e-12)
        enough = select(is_probe_still, enough, _PROBE_PATIENCE * enough)
        leap = step.h * smaller(2 * enough / (blur + 1e-300), _LEAP)
        may_leap = is_still & (step.squared_error < 1e-3)
        super()._accept(step, end, ends_at_stop, select(may_leap, larger(leap, proposal), proposal))

        self["blur"] += blur
        scale = largest(self.peak) + largest(self.tolerance.typical_size())
        self["is_unstable"] += ir.index(largest(self.probe.value) > _UNSTABLE * scale)
        is_undisturbed = compare("eq", self["is_fresh"], 0) & (self["jump_time"] >= math.inf)
        is_late = elapsed >= _HORIZON
        with when(flow.rarely(is_still & is_undisturbed & (is_late | (self["blur"] >= enough)))):
            self["is_steady"] = ir.index(is_late | self._is_quiet_ahead())
        self.fail_unless(self["blur"] <= _MOST_BLUR, Status.NO_STEADY_STATE)
        self.fail_unless(~is_late | (self["is_steady"] > 0), Status.NO_STEADY_STATE)

    def _stillness(self, step: StepAssessment, repeats: Any, blur: Any) -> tuple[Any, Any]:
        """Whether the state, and the probe, would stay put for that many `repeats` of this step."""

        def stays(old: Array, new: Array, allowed: Array, peak: Array, share: Any) -> Any:
            return ~holds_anywhere(
                lambda a, b, limit, size: repeats * absolute(b - a) > limit + share * size,
                *(old, new, allowed, peak),
            )

        share = 16 * blur + _VANISHED * self.limits.least_rtol
        return (
            stays(self.z, step.path.points[-1], step.allowed, self.peak, share),
            stays(self.probe.value, step.trial.probe, step.probe_allowed, self.probe.peak, share),
        )

    def _is_quiet_ahead(self) -> Any:
        """Whether time alone brings no further switch or pulse."""
        is_quiet: Any = True
        ahead = self.hull(self._resolution(), _HORIZON, [self.z] * self.n_points)
        if self.equation.n_modes and self.equation.gaps.reads(0):
            is_quiet &= ~holds_anywhere(lambda gap: gap < 0, self._least_gaps.evaluate(*ahead))
        if (swept := self.equation.swept_share(self.n_points)) is not None:
            is_quiet &= arrays.scalar(swept.evaluate(*ahead)) < 1
        return is_quiet
