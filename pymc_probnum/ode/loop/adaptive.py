"""The time loop under error control."""

import math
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
from .crossing import CrossingSweep, Sighting
from .dense import DenseOutput
from .probe import Probe, directions
from .stiffness import watch_stiffness
from .subject import flat
from .tape import Record, TapeLayout
from .tolerance import tolerance_class
from .vectors import all_finite, apply_masks, entries

_SHORTEST = 2.0**-60  # of the time since the last discontinuity
_MAX_PASSES = 4


class AdaptiveSweep(CrossingSweep):
    """Steps end at doses and restarts. Outputs and crossings are read off the dense output."""

    # The slope `is_outdated` once the state or the modes have jumped, and `is_fresh` from its
    # renewal until the next step. `age` is the time since then.
    integers = (*CrossingSweep.integers, "passes", "is_outdated", "is_fresh", "stiff_steps")
    reals = (*CrossingSweep.reals, "proposal", "last_error", "last_time", "age", "slope_time")

    @classmethod
    def array_shapes(cls, graphs: AdaptiveStepGraphs) -> dict[str, Shapes]:
        n, control = graphs.program.n_states, graphs.control
        return {
            **super().array_shapes(graphs),
            "slope": [(n,)],
            "probe": Probe.memory_shapes(n),
            "tolerance": tolerance_class(control).memory_shapes(n),
        }

    @classmethod
    def tape_layout(cls, graphs: AdaptiveStepGraphs) -> TapeLayout:
        """A step's outputs run from `index` to `row`, and it ends after `elapsed` of its `h`.

        The approach to a crossing is the dense output's velocity there.
        """
        return TapeLayout(
            graphs, ["row", "is_fresh"], ["elapsed", "slope_time"], graphs.state_shapes
        )

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.control, self.n_points = self.program.control, self.graphs.degree + 1
        self.z, self.slope = self.state[0], self.kept["slope"][0]
        self.probe = Probe(self.kept["probe"])
        self.tolerance = tolerance_class(self.control)(self.control, self.kept["tolerance"])

    @property
    def step_scale(self) -> Any:
        return self["proposal"]

    @property
    def span(self) -> Any:
        return self["last_time"] - self.view.t0

    # A subject's beginning and end.

    def _enter_subject(self) -> None:
        super()._enter_subject()
        self._directions = directions(self.view.equation_parameters)

    def _start(self) -> None:
        super()._start()
        place, self["last_time"] = Variable(self["row"]), self.view.t0
        with flow.loop() as leave_if:
            time = self.time_at("row", place.value)
            leave_if(~(time < math.inf))
            self["last_time"] = time
            place.value += 1
        self["proposal"], self["last_error"] = self.span / (16 * self.control.min_steps), 0.0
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
        self.tolerance.after_jump(self.z)
        self.probe.excite(self.z, self.tolerance.typical_size())
        self._outdate_slope()

    def _outdate_slope(self) -> None:
        self["is_outdated"], self["is_fresh"], self["age"] = 1, 1, 0.0

    def _renew_slope(self) -> None:
        now = [arrays.settled(self[name]) for name in ("t", "proposal")]
        self["slope_time"] = time = arrays.scalar(self.graphs.start_time.evaluate(*now))
        arguments = [
            *self.view.point(time, self.z, self.modes),
            self.probe.value,
            *self._directions,
        ]
        slopes = self.graphs.tangent_field.function.lower(arguments, [True, True])
        arrays.update([self.slope, self.probe.slope], slopes)
        self["is_outdated"] = 0

    def _proceed(self) -> None:
        """At one time, doses come first, then outputs, then the accumulators' restart."""
        with when(flow.rarely(self["is_outdated"] > 0)):
            self._renew_slope()
        now = self["t"] + self.view.slack(self["t"])
        is_idle: Any = True
        actions = {"jump": self._jump, "row": self._read, "restart": self._restart}
        times = {queue: self[f"{queue}_time"] for queue in actions if self.has(queue)}
        for queue, time in times.items():
            with when(flow.rarely(is_idle & (time <= now))):
                actions[queue]()
            is_idle &= ~(time <= now)
        with when(is_idle):
            self._attempt()

    def _jump(self) -> None:
        self.log(Record.JUMP, self["jump"], stages=[self.slope])
        self.jump()
        self.fail_unless(all_finite(self.z), Status.NOT_FINITE)
        self.after_jump()

    def _read(self) -> None:
        self.log(Record.READ, self["row"], stages=[self.slope])
        arrays.assign(flat(self.values[self.position("row")]), self.z)
        self.pop("row")

    def _restart(self) -> None:
        self.log(Record.RESTART, self["restart"], stages=[self.slope])
        self.restart_accumulators()
        apply_masks([self.probe.value], self.graphs.restart_masks)
        if self.equation.watches_state:
            self.settle()
        self._outdate_slope()

    # One step.

    def _attempt(self) -> None:
        t, proposal, end = self["t"], self["proposal"], self["last_time"]
        stop: Any = math.inf
        for queue in filter(self.has, ("jump", "restart")):
            stop = smaller(self[f"{queue}_time"], stop)
        end = smaller(end, stop)
        arrives = end - t <= 1.05 * proposal
        # Two even steps err less than a full one and a sliver.
        h = select(arrives, end - t, smaller(proposal, (end - t) / 2))
        end = select(arrives, end, t + h)
        ends_at_stop = arrives & (stop <= end + self.view.slack(end))

        probe = [self.probe.value, self.probe.slope, *self._directions]
        given = [*self.point, arrays.settled(h), self.slope, *probe, self.tolerance.dormant(self.z)]
        record = [] if self.tape is None else self.records.record.blocks(self.next_record, "stages")
        step = StepAssessment(self, self.graphs.attempt(given, record), h)
        with when(step.is_accepted):
            longest = smaller(larger(10 * h, proposal), self.span / self.control.min_steps)
            grown = smaller(h * step.growth(self["last_error"]), longest)
            # A sliver that a stop left over says nothing about the steps to come.
            grown = select(h < proposal / 4, larger(grown, smaller(proposal, longest)), grown)
            self["last_error"] = step.log_error
            watch_stiffness(self, step)
            self._accept(step.trial, step.path, end, ends_at_stop, grown)
        with when(flow.rarely(~step.is_accepted)):
            self["proposal"] = h * step.shrinkage()
            self.fail_unless(all_finite(self.slope), Status.NOT_FINITE)
        with when(flow.rarely(~(self["proposal"] > _SHORTEST * self["age"] + 1e-290))):
            self.fail_unless(is_finite(step.squared_error), Status.NOT_FINITE)
            self.fail_unless(False, Status.STEP_UNDERFLOW)
        self["steps"] += ir.index(~(step.is_accepted & ends_at_stop))
        self.fail_unless(self["steps"] <= self.control.max_steps, Status.TOO_MANY_STEPS)

    def _refined(self, path: DenseOutput, is_needed: Any) -> DenseOutput:
        """Unless it is needed, only its last point has a value."""
        points = [Block.new(self.z.shape) for _ in range(self.n_points - 2)]
        with when(is_needed):
            arguments = [*self.point, arrays.settled(path.h), *path.points[1:]]
            arrays.update(points, self.graphs.refine.inline(arguments)[1:-1])
        return DenseOutput([self.z, *points, path.points[-1]], path.h)

    def _accept(
        self, trial: Trial, path: DenseOutput, end: Any, ends_at_stop: Any, proposal: Any
    ) -> None:
        """Move on to the step's end, or to the first crossing before it."""
        has_output = self["row_time"] <= end + self.view.slack(end)
        if not self.equation.n_modes:
            path = self._refined(path, has_output)
            self._move(trial, path, path.h, end, path.points[-1], is_event=False)
            self["proposal"] = proposal
            return
        if self.equation.watches_state:
            path = self._refined(path, True)
        sighting, elapsed = self.look(path, path.h, ends_at_stop)
        crosses, time = compare("eq", sighting, Sighting.CROSSING), self["t"] + elapsed
        with when(flow.rarely(compare("eq", sighting, Sighting.STALE))):
            self._outdate_slope()
        with when(compare("ne", sighting, Sighting.STALE)):
            if not self.equation.watches_state:
                path = self._refined(path, has_output | crosses)
            reached, velocity = arrays.copied(path.points[-1]), Block.new(self.z.shape)
            with when(flow.rarely(crosses)):
                inside = self.tolerance.output(path.at(elapsed), path.points[-1])
                arrays.update([reached, velocity], [inside, path.velocity(elapsed)])
            end = select(crosses, smaller(time, end), end)
            self._move(trial, path, elapsed, end, reached, crosses & self.equation.has_events)
            self.spend_grace(elapsed)
            with when(flow.rarely(crosses)):
                before = arrays.copied(self.equation.field.evaluate(*self.point))
                self.cross(time, is_timed=True, approach=[velocity])
                after = self.equation.field.evaluate(*self.point)
                self.probe.shift_switch(before, after, self["t"] - self.view.t0)
                self._outdate_slope()
            # A step that was cut short has not shown that a longer one would be of use.
            self["proposal"] = select(crosses, smaller(proposal, self["proposal"]), proposal)

    def _move(
        self, trial: Trial, path: DenseOutput, elapsed: Any, end: Any, reached: Array, is_event: Any
    ) -> None:
        first_row, slack = self["row"], self.view.slack(end)
        # An output at the time of a dose or an event is read after it.
        until = select(is_event, end - slack, end + slack)
        until = smaller(until, self["jump_time"] - slack) if self.has("jump") else until
        with flow.loop() as leave_if:
            leave_if(~(self["row_time"] <= until) | compare("ne", self["status"], 0))
            value = path.at(smaller(self["row_time"] - self["t"], elapsed))
            row = flat(self.values[self.position("row")])
            arrays.assign(row, self.tolerance.output(value, path.points[-1]))
            self.pop("row")
        self._log_step(trial, first_row, path.h, elapsed)

        def slope(z: Array) -> Array:
            return self.equation.field.evaluate(*self.view.point(end, z, self.modes))

        has_regrown = self.tolerance.accept(self.z, reached, trial.error, trial.rounding, slope)
        self.fail_unless(ir.negate(has_regrown), Status.REGROWTH)
        is_in_range = self.probe.accept(trial.probe, trial.probe_slope)
        total = Variable(0.0)
        for i, (x, x_slope) in entries(reached, trial.slope):
            self.z[i], self.slope[i] = x, x_slope
            total.value += x
        self.fail_unless(is_finite(total.value), Status.NOT_FINITE)
        self["t"], self["age"], self["is_fresh"] = end, self["age"] + elapsed, 0
        with when(flow.rarely(~is_in_range)):
            self.probe.excite(self.z, self.tolerance.typical_size())
            self["is_outdated"] = 1

    def _log_step(self, trial: Trial, first_row: Any, h: Any, elapsed: Any) -> None:
        start = {"state": self.state, "stages": [self.slope, *trial.stages]}
        if self.tape is not None and self.graphs.tapes_in_place:
            # The stages are all that the gradient of a plain step reads, and a large copy is dear.
            is_plain = compare("eq", self["row"], first_row) & compare("eq", elapsed, h)
            with when(~is_plain | (self["is_fresh"] > 0)):
                self.records.record.put(self.next_record, **start)
            start = {"state": []}
        self.log(Record.TO_NODE, first_row, h=h, elapsed=elapsed, **start)
