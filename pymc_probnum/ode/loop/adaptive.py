"""The time loop under error control."""

import math
from typing import Any

from pymc_probnum.compiler import arrays, flow
from pymc_probnum.compiler.arrays import Array
from pymc_probnum.compiler.flow import Variable, when
from pymc_probnum.compiler.ir import compare, select
from pymc_probnum.compiler.memory import Block
from pymc_probnum.compiler.scalars import is_finite, smaller
from pymc_probnum.ode.status import Status
from pymc_probnum.ode.step.adaptive import AdaptiveStepGraphs, Trial

from .assessment import StepAssessment
from .control import ControlledSweep
from .crossing import Sighting
from .dense import DenseOutput
from .subject import flat
from .tape import Record, TapeLayout
from .vectors import all_finite, entries


class AdaptiveSweep(ControlledSweep):
    """Steps end at doses and restarts. Outputs and crossings are read off the dense output."""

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
        self.n_points = self.graphs.degree + 1

    def _proceed(self) -> None:
        """At one time, doses come first, then outputs, then the accumulators' restart."""
        with when(flow.rarely(self["is_outdated"] > 0)):
            self._renew_slope()
        now = self["t"] + self.view.slack(self["t"])
        is_idle: Any = True
        jump = self._jump_or_read if self.has_ranks else self._jump
        actions = {"jump": jump, "row": self._read, "restart": self._restart}
        times = {queue: self[f"{queue}_time"] for queue in actions if self.has(queue)}
        for queue, time in times.items():
            with when(flow.rarely(is_idle & (time <= now))):
                actions[queue]()
            is_idle &= ~(time <= now)
        with when(is_idle):
            stop: Any = math.inf
            for queue in filter(self.has, ("jump", "restart")):
                stop = smaller(self[f"{queue}_time"], stop)
            layout = self.records.record
            record = [] if self.tape is None else layout.blocks(self.next_record, "stages")
            self._attempt(stop, self._accept, record)

    def _jump_or_read(self) -> None:
        reads = self.row_precedes_jump()
        with when(reads):
            self._read()
        with when(~reads):
            self._jump()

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
        if self.equation.watches_state:
            self.settle()

    def _refined(self, path: DenseOutput, is_needed: Any) -> DenseOutput:
        """Unless it is needed, only its last point has a value."""
        points = [Block.new(self.z.shape) for _ in range(self.n_points - 2)]
        with when(is_needed):
            arguments = [*self.point, arrays.settled(path.h), *path.points[1:]]
            arrays.update(points, self.graphs.refine.inline(arguments)[1:-1])
        return DenseOutput([self.z, *points, path.points[-1]], path.h)

    def _accept(self, step: StepAssessment, end: Any, ends_at_stop: Any, proposal: Any) -> None:
        """Move on to the step's end, or to the first crossing before it."""
        trial, path = step.trial, step.path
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
                if self.program.equation.constraints:  # their dense output has a rough slope
                    there = self.view.point(time, reached, self.modes)
                    arrays.assign(velocity, self.equation.velocity.evaluate(*there))
            end = select(crosses, smaller(time, end), end)
            self._move(trial, path, elapsed, end, reached, crosses & self.equation.has_events)
            self.spend_grace(elapsed)
            with when(flow.rarely(crosses)):
                self.cross(time, is_timed=True, approach=[velocity])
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
        is_in_range = self._take_note(trial, elapsed, end, reached)
        total = Variable(0.0)
        for i, (x, x_slope) in entries(reached, trial.slope):
            self.z[i], self.slope[i] = x, x_slope
            total.value += x
        self.fail_unless(is_finite(total.value), Status.NOT_FINITE)
        self["t"] = end
        self._renew_probe_unless(is_in_range)

    def _log_step(self, trial: Trial, first_row: Any, h: Any, elapsed: Any) -> None:
        start = {"state": self.state, "stages": [self.slope, *trial.stages]}
        if self.tape is not None and self.graphs.tapes_in_place:
            # The gradient of a plain explicit step reads only the stages, and a large copy is dear.
            is_plain = compare("eq", self["row"], first_row) & compare("eq", elapsed, h)
            with when(~is_plain | (self["is_fresh"] > 0) | self.program.formula.is_implicit):
                self.records.record.put(self.next_record, **start)
            start = {"state": []}
        self.log(Record.TO_NODE, first_row, h=h, elapsed=elapsed, **start)
