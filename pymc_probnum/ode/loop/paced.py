"""The time loop of an adaptive method with solver noise."""

from functools import cached_property
from typing import Any

from pymc_probnum.compiler import arrays
from pymc_probnum.compiler.arrays import Array, elementwise
from pymc_probnum.compiler.flow import Variable, when
from pymc_probnum.compiler.ir import compare, select
from pymc_probnum.compiler.scalars import absolute, larger
from pymc_probnum.ode.step.adaptive import AdaptiveStepGraphs

from .assessment import StepAssessment
from .control import ControlledSweep
from .fixed import FixedSweep
from .fixed_adjoint import FixedReverse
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
        end, kind = Variable(stop), Variable(select(is_output, Record.TO_TOLERANCE, kind))
        h, stands = Variable(larger(stop - t, 0.0)), Variable(stop <= t + self.view.slack(t))
        # The plain step's result, and what the error control makes of it.
        self._tried, self._mended = (arrays.copied(self.z) for _ in range(2))

        def accept(step: StepAssessment, until: Any, arrives: Any, proposal: Any) -> None:
            stands.value, h.value, self["proposal"] = True, step.h, proposal
            end.value = select(arrives, stop, until)
            kind.value = select(arrives, kind.value, Record.TO_TOLERANCE)
            arrays.update([self._tried, self._mended], [step.trial.result, step.path.points[-1]])
            self._renew_probe_unless(self._take_note(step.trial, step.h, until, self._mended))

        with when(~stands.value):
            self._renew_slope()
            self._attempt(stop, accept)
        with when(stands.value & compare("eq", self["status"], 0)):
            self._go(h.value, end.value, kind.value)

    def _move(self, state: list[Array], kind: Any) -> None:
        """An entry that is too small to be followed keeps the sign that the control gives it."""
        is_whole = compare("ne", kind, Record.TO_CROSSING)
        can_run_out = self.equation.outside_domain is not None

        def entry(new: Any, tried: Any, mended: Any) -> Any:
            is_lost = absolute(mended - tried) > 0
            if can_run_out:
                is_lost |= (new < 0) & (mended >= 0)
            return select(is_whole & is_lost, mended, new)

        z = elementwise(entry, state[0], self._tried, self._mended)
        arrays.update(self.state, [z, *state[1:]])


class PacedReverse(FixedReverse):
    view_class = PacedView
