"""The gradient on a fixed grid: the exact derivative of the numbers that were computed."""

from collections.abc import Sequence
from typing import Any

from pymc_probnum.compiler import arrays, flow
from pymc_probnum.compiler.arrays import Array, elementwise
from pymc_probnum.compiler.flow import Variable, when
from pymc_probnum.compiler.functions import Function
from pymc_probnum.compiler.ir import Value, compare
from pymc_probnum.ode.step.fixed import Readout

from .adjoint import Reverse
from .subject import GridView
from .tape import Record
from .vectors import prefetch


class FixedReverse(Reverse):
    view_class = GridView

    def _pull(
        self,
        adjoint: Function,
        h: Any,
        completes_cell: Any,
        extra: Sequence[Array],
        position: Any = None,
        only_time: bool = False,
    ) -> Any:
        """Pull the state's cotangent back through one function; returns that of its `h`."""
        n_parts, (modes,) = len(self.state_bar), self.blocks("modes")
        arguments = self.view.arguments(
            self["t"], h, self["cell"], completes_cell, modes, self.blocks("state")
        )
        rows = [] if position is None else self.program.row_inputs
        entries = [*self.program.parameters, *rows]
        wanted = ["knots" in self.gradients, False, *[True] * n_parts]
        wanted += [entry.name in self.gradients for entry in entries]
        used = [self.is_timed, self.is_timed, False, False, *(x and not only_time for x in wanted)]
        t_bar, h_bar, _, _, zeta_bar, _, *rest = adjoint.inline([*arguments, *extra], used)

        for entry, value in zip(entries, rest[n_parts:], strict=True):
            self.add(entry.name, value, position if entry in rows else ())
        if zeta_bar is not None:
            zeta_bar = arrays.snapshot(zeta_bar)
            for knot, weight in self.view.knots(self["cell"]):
                self.add("knots", elementwise(lambda w, x: w * x, weight, zeta_bar), knot)
        if not only_time:
            arrays.update(self.state_bar, rest[:n_parts])
        if not self.is_timed:
            return 0.0
        self.clock_bar.value += arrays.scalar(t_bar) - arrays.scalar(h_bar)
        return arrays.scalar(h_bar)

    def _step(self, kind: Value) -> None:
        view = self.view
        with when(self.is_live.value):
            for part in self.blocks("state"):
                if len(part.shape) == 2:  # a covariance is read late, and column by column
                    prefetch(part)
            if "jump_queue" in self.inputs:
                with when(compare("eq", kind, Record.TO_JUMP)):
                    self.add("increments", self.state_bar[0], view.position("jump", self["index"]))
            end_bar, self.clock_bar.value = self.clock_bar.value, 0.0
            h = self["h"] if view.has_stops or view.step is None else view.step
            completes_cell = compare("eq", kind, Record.TO_NODE) if view.has_stops else True
            given = [*self.blocks("stages"), *self.state_bar]
            end_bar += self._pull(self.graphs.step_vjp, h, completes_cell, given)

            # The step's end moves with whatever fixed it. A crossing has taken its share already.
            if view.step is not None:
                with when(completes_cell):
                    self.add("t0", end_bar)
            for queue, stop in (("jump", Record.TO_JUMP), ("restart", Record.TO_RESTART)):
                if f"{queue}_times" in self.gradients:
                    with when(compare("eq", kind, stop)):
                        self.add(f"{queue}_times", end_bar, view.position(queue, self["index"]))

    def _read(self) -> None:
        self.is_live.value = True
        position, h = self.view.position("row", self["index"]), self["h"]

        def pull(reading: Readout, h: Any, only_time: bool = False) -> None:
            row = [*self.view.row_inputs(position), *self.blocks("reading")]
            row += [*self.state_bar, self.row_bar(position)]
            self.add(
                "row_times",
                self._pull(reading.vjp, h, False, row, position, only_time),
                position,
            )

        if self.program.between:
            with when(h > 0):
                pull(self.graphs.between, h)
        with when(h <= 0 if self.program.between else True):
            if self.is_timed:  # a step of length zero changes nothing, but has a derivative
                pull(self.graphs.between, 0.0, only_time=True)
            pull(self.graphs.on_node, 0.0)

    def _pace(self, state_bar: Sequence[Array]) -> Any:
        """The derivative of the step that reached the crossing, with respect to its length."""
        *state, modes = self.crossing_blocks("approach")
        arguments = self.view.arguments(self["start"], self["h"], self["cell"], False, modes, state)
        is_stage = [i >= len(state) for i in range(len(self.graphs.advance.outputs))]
        stages = self.graphs.advance.lower(arguments, is_stage)[len(state) :]
        is_length = [i == 1 for i in range(len(arguments))]
        pulled = self.graphs.step_vjp.lower([*arguments, *stages, *state_bar], is_length)
        return arrays.scalar(pulled[1])

    def arrival(self, point: Sequence[Array]) -> Any:
        arrival = Variable(super().arrival(point))
        with when(flow.rarely(self["is_first"] > 0)):
            arrival.value = self._pace(self.state_bar)
        return arrival.value
