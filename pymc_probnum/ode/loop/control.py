"""The part of the time loop that chooses step lengths by their error."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pymc_probnum.compiler import arrays, flow, ir
from pymc_probnum.compiler.arrays import Array
from pymc_probnum.compiler.flow import Variable, when
from pymc_probnum.compiler.ir import compare, select
from pymc_probnum.compiler.memory import Block
from pymc_probnum.compiler.scalars import is_finite, larger, smaller
from pymc_probnum.ode.status import Status
from pymc_probnum.ode.step.adaptive import AdaptiveStepGraphs, Trial
from pymc_probnum.ode.step.graphs import Shapes

from .assessment import StepAssessment
from .crossing import CrossingSweep
from .probe import Probe, directions, perturbation
from .settings import ErrorLimits
from .stiffness import watch_stiffness
from .subject import flat
from .tape import Record
from .tolerance import tolerance_class
from .vectors import all_finite, apply_masks

_SHORTEST = 2.0**-60  # of the time since the last discontinuity
_MAX_PASSES = 4  # solves of one subject, each with tighter default tolerances
_MODE_ROUNDS = 4  # of meeting the constraints and reading the modes, as each may change the other


class ControlledSweep(CrossingSweep):
    """Tries steps until one meets the tolerance. A subclass says what is made of that one."""

    # The slope `is_outdated` once the state or the modes have jumped, and `is_fresh` from its
    # renewal until the next step. `age` is the time since then.
    integers = (*CrossingSweep.integers, "passes", "is_outdated", "is_fresh", "stiff_steps")
    reals = (*CrossingSweep.reals, "proposal", "last_error", "last_time", "age", "slope_time")

    @classmethod
    def array_shapes(cls, graphs: Any) -> dict[str, Shapes]:
        n, control = graphs.program.n_states, graphs.program.control
        return {
            **super().array_shapes(graphs),
            "slope": [(n,)],
            "probe": Probe.memory_shapes(n),
            "tolerance": tolerance_class(control).memory_shapes(n),
        }

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.limits = ErrorLimits(self.program.control)
        self.z, self.slope = self.state[0], self.kept["slope"][0]
        self.probe = Probe(self.kept["probe"])
        self.tolerance = tolerance_class(self.program.control)(self.limits, self.kept["tolerance"])

    @property
    def trials(self) -> AdaptiveStepGraphs:
        """The graphs of the steps that are tried."""
        return self.graphs

    @property
    def step_scale(self) -> Any:
        return self["proposal"]

    @property
    def span(self) -> Any:
        return self["last_time"] - self.view.t0

    @property
    def first_step(self) -> Any:
        return self.longest_step / 16

    @property
    def longest_step(self) -> Any:
        return self.span / self.limits.min_steps

    @property
    def heeds_probe(self) -> Any:
        return True

    @property
    def peak(self) -> Array:
        """Each state's largest size so far, if a steady state is sought."""
        return np.zeros(self.z.shape)

    # A subject's beginning and end.

    def _enter_subject(self) -> None:
        super()._enter_subject()
        found = zip(
            self.program.equation_inputs, directions(self.view.equation_parameters), strict=True
        )
        self._directions: list[Any] = [Block.new(v.shape) if x.per_jump else v for x, v in found]

    def hold_parameters(self) -> None:
        super().hold_parameters()
        for seed, entry in enumerate(self.program.equation_inputs, 1):
            if entry.per_jump:  # while an infusion is off, nothing depends on its rate
                change = perturbation(self.view.parameters[entry], np.zeros(()), seed)
                arrays.assign(self._directions[seed - 1], change)

    def _start(self) -> None:
        super()._start()
        place, self["last_time"] = Variable(self["row"]), self.view.t0
        with flow.loop() as leave_if:
            time = self.time_at("row", place.value)
            leave_if(~(time < math.inf))
            self["last_time"] = time
            place.value += 1
        self["proposal"], self["last_error"] = self.first_step, 0.0
        self["stiff_steps"] = 0
        self.tolerance.begin(is_first_pass=compare("eq", self["passes"], 0))
        self.after_jump()

    def _finish_subject(self) -> None:
        status, self["passes"] = self["status"], self["passes"] + 1
        repeats = self.tolerance.prepare_another_pass(
            is_solved=compare("eq", status, Status.SOLVED) & (self["passes"] < _MAX_PASSES),
            has_regrown=compare("eq", status, Status.REGROWTH),
        )
        with when(flow.rarely(repeats)):
            self.log(Record.ABANDON)
            last, self["started"] = self["row"], 0
            self.rewind_queues()
            for place in flow.count(last, self["row"]):
                position = self.view.position("row", place)
                arrays.assign(flat(self.values[position]), np.array(math.nan))
        with when(ir.negate(repeats)):
            super()._finish_subject()
            self["passes"] = 0

    # Between steps.

    def after_jump(self) -> None:
        super().after_jump()
        if self.program.equation.constraints:
            # The algebraic states follow, and may change the modes that their constraints read.
            for _ in flow.count(_MODE_ROUNDS if self.equation.watches_state else 1):
                self._project(self["t"])
                self.settle()
        self.tolerance.after_jump(self.z)
        self.probe.excite(self.z, self.tolerance.typical_size())
        self._outdate_slope()

    def restart_accumulators(self) -> None:
        super().restart_accumulators()
        apply_masks([self.probe.value], self.trials.restart_masks)
        self._outdate_slope()

    def cross(self, time: Any, is_timed: bool, **approach: Any) -> None:
        before = arrays.copied(self.equation.velocity.evaluate(*self.point))
        super().cross(time, is_timed, **approach)
        after = self.equation.velocity.evaluate(*self.point)
        self.probe.shift_switch(before, after, self["t"] - self.view.t0)
        self._outdate_slope()

    def _outdate_slope(self) -> None:
        self["is_outdated"], self["is_fresh"], self["age"] = 1, 1, 0.0

    def _renew_slope(self) -> None:
        now = [arrays.settled(self[name]) for name in ("t", "proposal")]
        self["slope_time"] = time = arrays.scalar(self.trials.start_time.evaluate(*now))
        if self.program.equation.constraints:
            with when(self["is_fresh"] > 0):
                self._project(time)
                self.log(Record.PROJECT)
            self._evaluate_slopes(time)
            point = self.view.point(time, self.z, self.modes)
            correction = self.equation.constraint.correction.evaluate(*point, self.probe.slope)
            arrays.assign(self.probe.value, correction, accumulate=True)
        self._evaluate_slopes(time)
        self["is_outdated"] = 0

    def _evaluate_slopes(self, time: Any) -> None:
        point = self.view.point(time, self.z, self.modes)
        arguments = [*point, self.probe.value, *self._directions]
        slopes = self.trials.tangent_field.function.lower(arguments, [True, True])
        arrays.update([self.slope, self.probe.slope], slopes)

    def _project(self, time: Any) -> None:
        point = self.view.point(time, self.z, self.modes)
        arrays.update([self.z], [self.equation.constraint.consistent.evaluate(*point)])
        self.fail_unless(all_finite(self.z), Status.INCONSISTENT)

    # One step.

    def _attempt(
        self,
        stop: Any,
        accept: Callable[[StepAssessment, Any, Any, Any], None],
        record: Sequence[Block] = (),
    ) -> None:
        """Try a step that goes no further than `stop`, with its stages computed into `record`.

        If it stands, `accept` gets it, its end, whether that is `stop`, and the next proposal.
        """
        t, proposal, end = self["t"], self["proposal"], smaller(self["last_time"], stop)
        arrives = end - t <= 1.05 * proposal
        # Two even steps err less than a full one and a sliver.
        h = select(arrives, end - t, smaller(proposal, (end - t) / 2))
        end = select(arrives, end, t + h)
        ends_at_stop = arrives & (stop <= end + self.view.slack(end))

        probe = [self.probe.value, self.probe.slope, *self._directions]
        sizes = [self.tolerance.dormant(self.z), self.peak]
        given = [*self.point, arrays.settled(h), self.slope, *probe, *sizes]
        step = StepAssessment(self, self.trials.attempt(given, record), h)
        with when(step.is_accepted):
            longest = smaller(larger(10 * h, proposal), self.longest_step)
            grown = smaller(h * step.growth(self["last_error"]), longest)
            # A sliver that a stop left over says nothing about the steps to come.
            grown = select(h < proposal / 4, larger(grown, smaller(proposal, longest)), grown)
            self["last_error"] = step.log_error
            watch_stiffness(self, step)
            accept(step, end, ends_at_stop, grown)
        with when(flow.rarely(~step.is_accepted)):
            self["proposal"] = h * step.shrinkage()
            self.fail_unless(all_finite(self.slope), Status.NOT_FINITE)
            if step.running_out:
                with when(step.running_out.entry >= 0):
                    self._run_out(step.running_out.entry)
                    self["proposal"] = h
        with when(flow.rarely(~(self["proposal"] > _SHORTEST * self["age"] + 1e-290))):
            self.fail_unless(is_finite(step.squared_error), Status.NOT_FINITE)
            self.fail_unless(False, Status.STEP_UNDERFLOW)
        self["steps"] += ir.index(~(step.is_accepted & ends_at_stop))
        self.fail_unless(self["steps"] <= self.limits.max_steps, Status.TOO_MANY_STEPS)

    def _run_out(self, entry: Any) -> None:
        self.log(Record.RUN_OUT, entry)
        self.z[entry] = self.probe.value[entry] = 0.0
        self["is_outdated"], self["is_fresh"] = 1, 1

    def slope_at(self, time: Any) -> Callable[[Array], Array]:
        return lambda z: self.equation.velocity.evaluate(*self.view.point(time, z, self.modes))

    def _take_note(self, trial: Trial, elapsed: Any, end: Any, reached: Array) -> Any:
        """Of a step that stands, before the state moves. Returns whether the probe is in range."""
        slope = self.slope_at(end)
        has_regrown = self.tolerance.accept(self.z, reached, trial.error, trial.rounding, slope)
        self.fail_unless(ir.negate(has_regrown), Status.REGROWTH)
        self["age"], self["is_fresh"] = self["age"] + elapsed, 0
        return self.probe.accept(trial.probe, trial.probe_slope)

    def _renew_probe_unless(self, is_in_range: Any) -> None:
        with when(flow.rarely(~is_in_range)):
            self.probe.excite(self.z, self.tolerance.typical_size())
            self["is_outdated"] = 1
