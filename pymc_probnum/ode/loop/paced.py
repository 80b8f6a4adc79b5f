"""The time loop of an adaptive method with solver noise."""

from functools import cached_property
from typing import Any

import numpy as np

from pymc_probnum.compiler import arrays
from pymc_probnum.compiler.arrays import Array, elementwise
from pymc_probnum.compiler.flow import Variable, when
from pymc_probnum.compiler.ir import compare, select
from pymc_probnum.compiler.scalars import larger
from pymc_probnum.ode.step.adaptive import AdaptiveStepGraphs

from .assessment import StepAssessment
from .control import ControlledSweep
from .fixed import FixedSweep
from .fixed_adjoint import FixedReverse
from .running_out import flips
from .subject import PacedView
from .tape import Record


class PacedSweep(ControlledSweep, FixedSweep):
    """The noise lives on a grid of a few long cells, which the error control cuts into steps.

    Each step is first tried without noise, from the randomised state. Once its length stands, it
    is taken as on a fixed grid. Steps also end at outputs, which costs less than one to the side.
    """

    integers = (*ControlledSweep.integers, "cell")
    view_class = PacedView

    @cached_property
    def trials(self) -> AdaptiveStepGraphs:
        shapes = {name: var.type.shape for name, var in self.graphs.parameters.items()}
        return AdaptiveStepGraphs(self.program, shapes)

    def _enter_grid(self) -> None:
        """Any start will do."""

    def _proceed(self) -> None:
        t, (stop, kind) = self["t"], self._next_stop()
        is_output = self["row_time"] < stop - self.view.slack(stop)
        stop = select(is_output, self["row_time"], stop)
        end, kind = Variable(stop), Variable(select(is_output, Record.INSIDE_CELL, kind))
        h, stands = Variable(larger(stop - t, 0.0)), Variable(stop <= t + self.view.slack(t))
        self._error, self._is_brief = arrays.copied(np.zeros(self.z.shape)), Variable(False)

        def accept(step: StepAssessment, until: Any, arrives: Any, proposal: Any) -> None:
            stands.value, h.value, self["proposal"] = True, step.h, proposal
            end.value = select(arrives, stop, until)
            kind.value = select(arrives, kind.value, Record.INSIDE_CELL)
            arrays.assign(self._error, step.trial.error)
            self._is_brief.value = step.is_instant
            reached = step.path.points[-1]
            self._renew_probe_unless(self._take_note(step.trial, step.h, until, reached))

        with when(~stands.value):
            self._renew_slope()
            self._attempt(stop, accept)
        with when(stands.value & compare("eq", self["status"], 0)):
            self._go(h.value, end.value, kind.value)

    def _move(self, state: list[Array]) -> None:
        z = self.tolerance.result(self.z, state[0], self._error)
        if self.equation.can_run_out:  # the noise must not take a state past that moment
            is_brief = self._is_brief.value
            z = elementwise(lambda old, x: select(is_brief & flips(old, x), -x, x), self.z, z)
        arrays.update(self.state, [z, *state[1:]])


class PacedReverse(FixedReverse):
    view_class = PacedView
