"""The gradient under error control: that of the same formula on the same nodes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pymc_probnum.compiler import arrays, flow
from pymc_probnum.compiler.arrays import Array
from pymc_probnum.compiler.flow import when
from pymc_probnum.compiler.functions import Function
from pymc_probnum.compiler.ir import Value, compare, select
from pymc_probnum.compiler.scalars import smaller
from pymc_probnum.ode.methods import bezier

from .adjoint import Reverse
from .dense import DenseOutput
from .subject import TIME
from .tape import Record
from .vectors import inner, scaled


class AdaptiveReverse(Reverse):
    """Moving a discontinuity later by `dt` adds `(slope before - slope after) dt` to the state."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.z_bar = self.state_bar[0]
        self.slope_bar = arrays.copied(np.zeros(self.z_bar.shape))

    def _other_records(self) -> dict[Record, Any]:
        records = super()._other_records()
        if "jump_queue" in self.inputs:
            records[Record.JUMP] = self._jump
        if self.program.equation.constraints:
            records[Record.PROJECT] = self._project
        return records

    def _point(self, time: Any) -> list[Array]:
        return self.view.point(time, self.blocks("state")[0], self.blocks("modes")[0])

    def _velocity(self) -> Array:
        """At the start of this record."""
        if self.equation.mass is None:
            return self.blocks("stages")[0]
        time = select(self["is_fresh"] > 0, self["slope_time"], self["t"])
        return self.equation.velocity.evaluate(*self._point(time))

    def _project(self) -> None:
        with when(self.is_live.value):
            arguments = [*self._point(self["slope_time"]), self.z_bar]
            t_bar, z_bar, _ = self.pull_point(
                self.equation.constraint.consistent.adjoint, arguments
            )
            arrays.update([self.z_bar], [z_bar])
            self.clock_bar.value += t_bar

    def _step(self, kind: Value) -> None:
        self.is_live.value |= self["row"] > self["index"]
        with when(self.is_live.value):
            (z,), (modes,), (slope, *stages) = map(self.blocks, ("state", "modes", "stages"))
            point = self.view.point(self["t"], z, modes)
            step = [*point, arrays.settled(self["h"]), slope, *stages]
            is_read_inside = (self["row"] > self["index"]) | compare(
                "ne", self["elapsed"], self["h"]
            )
            # An implicit step takes long to compile, and gains little from a second, leaner copy.
            if self.program.formula.is_implicit:
                self._pull(self.graphs.path_vjp, step, self._points_bar(step))
            else:
                with when(is_read_inside):
                    self._pull(self.graphs.path_vjp, step, self._points_bar(step))
                with when(~is_read_inside):
                    self._pull(self.graphs.step_vjp, step, [self.z_bar])
            self.clock_bar.value = 0.0
            with when(flow.rarely(self["is_fresh"] > 0)):
                point = self._point(self["slope_time"])
                _, z_bar, _ = self.pull_point(self.equation.field.adjoint, [*point, self.slope_bar])
                arrays.assign(self.z_bar, arrays.snapshot(z_bar), accumulate=True)
                arrays.assign(self.slope_bar, np.zeros(()))
                self.clock_bar.value = -inner(self.z_bar, self._velocity())

    def _pull(self, vjp: Function, step: Sequence[Array], points_bar: Sequence[Array]) -> None:
        wanted = [name in self.gradients for name in self.equation_names]
        _, z_bar, _, *parameters_bar, _, slope_bar = vjp.inline(
            [*step, *points_bar, self.slope_bar], [False, True, False, *wanted, False, True]
        )
        for name, value in zip(self.equation_names, parameters_bar, strict=True):
            self.add(name, value)
        arrays.update([self.z_bar, self.slope_bar], [z_bar, slope_bar])

    def _points_bar(self, step: Sequence[Array]) -> list[Array]:
        """The cotangents of the control points, from the step's end and from its outputs."""
        h, elapsed, degree = self["h"], self["elapsed"], self.graphs.degree
        points_bar = [arrays.copied(np.zeros(self.z_bar.shape)) for _ in range(degree)]
        points_bar.append(arrays.copied(self.z_bar))

        def spread(elapsed: Any, cotangent: Array) -> None:
            for block, weight in zip(points_bar, bezier.point(degree, elapsed / h), strict=True):
                arrays.assign(block, scaled(weight, cotangent), accumulate=True)

        if self.equation.n_modes:
            with when(flow.rarely(compare("ne", elapsed, h))):
                arrays.assign(points_bar[-1], np.zeros(()))
                spread(elapsed, self.z_bar)
        for place in flow.count(self["row"], self["index"]):
            position = self.view.position("row", place)
            moment = smaller(self.inputs["row_queue"].at(place, TIME) - self["t"], elapsed)
            spread(moment, self.row_bar(position))
            if "row_times" in self.gradients:
                path = DenseOutput(self.graphs.path.lower(step, [True] * (degree + 1)), h)
                self.add(
                    "row_times", inner(self.row_bar(position), path.velocity(moment)), position
                )
        return [*points_bar]

    def _read(self) -> None:
        self.is_live.value = True
        position = self.view.position("row", self["index"])
        arrays.assign(self.z_bar, self.row_bar(position), accumulate=True)
        rate = self._along_slope(self.row_bar(position))
        self.add("row_times", rate, position)
        self.clock_bar.value -= rate

    def _along_slope(self, cotangent: Array) -> Any:
        """A slope that no step went on from may not be finite, and then counts for nothing."""
        rate = inner(cotangent, self._velocity())
        return select(compare("eq", rate, rate), rate, 0.0)

    def _stop(self, queue: str) -> None:
        with when(self.is_live.value):
            arrival = self._along_slope(self.z_bar)
            position = self.view.position(queue, self["index"])
            self.add(f"{queue}_times", self.clock_bar.value + arrival, position)
            self.clock_bar.value = -arrival

    def _jump(self) -> None:
        self.add("increments", self.z_bar, self.view.position("jump", self["index"]))
        self._stop("jump")

    def _restart(self) -> None:
        super()._restart()
        self._stop("restart")

    def _pace(self, state_bar: Sequence[Array]) -> Any:
        return inner(state_bar[0], self.crossing_blocks("approach")[0])
