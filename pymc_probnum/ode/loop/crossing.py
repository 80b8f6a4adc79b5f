"""The part of the time loop that keeps the modes true: it ends steps at crossings, and crosses.

Modes describe the moment just after `t`: for a short *grace*, no gap is looked at. That steps over
the rounding around a root, and makes crossings that close together coincide.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from enum import IntEnum
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from pymc_probnum.compiler import arrays, flow, ir
from pymc_probnum.compiler.arrays import Array, elementwise
from pymc_probnum.compiler.flow import Variable, when
from pymc_probnum.compiler.functions import Function
from pymc_probnum.compiler.ir import compare, select
from pymc_probnum.compiler.memory import Block
from pymc_probnum.compiler.scalars import absolute, larger
from pymc_probnum.ode.status import Status
from pymc_probnum.ode.step.graphs import Shapes

from .forward import Sweep
from .search import RootSearch, any_closed
from .tape import Record
from .vectors import all_finite, holds_anywhere, one_hot, shared_block

# As shares of a step: how closely a root is found, the grace, and a pause that counts as none.
_ROOT_TOLERANCE, _GRACE, _INSTANT = 2.0**-44, 2.0**-36, 2.0**-20
_MAX_FLIPS = 64  # in a row with no pause, beyond two for each mode


class Path(Protocol):
    """The state inside a step, by the time since its start."""

    def at(self, elapsed: Any) -> Array: ...

    def section(self, start: Any, stop: Any) -> list[Array]:
        """The control points of a Bezier curve along this part."""


class Sighting(IntEnum):
    CLEAR = 0
    CROSSING = 1
    STALE = 2  # the modes were wrong from the start, and have been mended: take the step again


class CrossingSweep(Sweep):
    integers = (*Sweep.integers, "flips")
    reals = (*Sweep.reals, "grace")
    n_points: int  # in a section of a path

    @classmethod
    def array_shapes(cls, graphs: Any) -> dict[str, Shapes]:
        n_events = len(graphs.equation.directions)
        return {**super().array_shapes(graphs), "last_reset": [(n_events,)]}

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        n_gaps = 2 * self.equation.n_modes
        # What `look` leaves for `cross`: how far each gap was closed at the step's start, which
        # gaps close, and the state a grace before and after that.
        self._allowance, self._closing = shared_block(n_gaps), shared_block(n_gaps)
        self._behind, self._ahead = (Block.new(self.state[0].shape) for _ in range(2))

    @property
    @abstractmethod
    def step_scale(self) -> Any:
        """The length of a step that nothing cuts short."""

    def _resolution(self, share: float = _GRACE) -> Any:
        return share * self.step_scale + self.view.slack(self["t"])

    def _start(self) -> None:
        super()._start()
        self["flips"] = 0
        arrays.assign(self.modes, np.zeros(()))
        arrays.assign(self.kept["last_reset"][0], np.array(-math.inf))

    def settle(self) -> None:
        """Read all the modes off the state, after it has jumped. That sets off no event."""
        if self.equation.n_modes:
            self["grace"] = self._resolution()
            self.update_modes(self["t"] + self["grace"], self.state[0], np.ones(self.modes.shape))

    def update_modes(self, t: Any, z: Array, flags: Array) -> None:
        arrays.assign(self.modes, self._settled(t, z, flags))

    def _settled(self, t: Any, z: Array, flags: Array) -> Array:
        return self.equation.settled.evaluate(*self.view.point(t, z, self.modes), flags)

    def _flags(self, gaps: Block) -> Array:
        """For each mode, whether one of its gaps has closed."""
        sides = Block.over(gaps.pointer, (2, *self.modes.shape))
        return elementwise(lambda low, high: ir.real((low < 0) | (high < 0)), sides[0], sides[1])

    def spend_grace(self, h: Any) -> None:
        if self.equation.n_modes:
            self["grace"] = larger(self["grace"] - h, 0.0)
            self["flips"] = select(self._is_instant(h), self["flips"], 0)

    def _is_instant(self, pause: Any) -> Any:
        return pause < 4 * self._resolution(_INSTANT)

    def _count_flip(self) -> None:
        self["flips"] += 1
        limit = _MAX_FLIPS + 2 * self.equation.n_modes
        self.fail_unless(self["flips"] <= limit, Status.CHATTERING)

    # Looking along a step.

    @cached_property
    def _least_gaps(self) -> Function:
        return self.equation.least_gaps(self.n_points)

    def hull(self, start: Any, stop: Any, points: Sequence[Array]) -> list[Array]:
        """What the equation's functions of a curve take."""
        t, last = self["t"], len(points) - 1
        times = [t + (start + (stop - start) * (i / last)) for i in range(len(points))]
        others = zip(map(arrays.settled, times[1:]), points[1:], strict=True)
        return [*self.view.point(times[0], points[0], self.modes), *(x for y in others for x in y)]

    def look(self, path: Path, length: Any, ends_at_stop: Any) -> tuple[Any, Any]:
        """A `Sighting`, and how long the step may be.

        A crossing that coincides with a dose or a restart comes first, and so does an event that
        coincides with an output. To see those, this looks a little past the step's end.
        """
        equation, t, start = self.equation, self["t"], self["grace"]
        reach = length + select(equation.has_events | ends_at_stop, self._resolution(), 0.0)
        sighting, elapsed = Variable(int(Sighting.CLEAR)), Variable(length)

        def state_at(moment: Any) -> Array:
            return arrays.snapshot(path.at(moment)) if equation.watches_state else self.state[0]

        def gaps(moment: Any) -> Array:
            z = state_at(moment)
            found = equation.gaps.evaluate(*self.view.point(t + moment, z, self.modes))
            # A step that blows up may have met an event on the way.
            is_fine = all_finite(z) if equation.has_events else True
            return elementwise(
                lambda x, a: select(is_fine, x + a, -math.inf), found, self._allowance
            )

        def least_gaps(a: Any, b: Any) -> Array:
            points = (
                path.section(a, b) if equation.watches_state else self.state[:1] * self.n_points
            )
            found = self._least_gaps.evaluate(*self.hull(a, b, points))
            return elementwise(lambda x, a: x + a, found, self._allowance)

        with when(start < reach):
            first = shared_block(*self._closing.shape)
            arrays.assign(self._allowance, np.zeros(()))
            arrays.assign(first, gaps(start))
            is_stale = (start > 0) & any_closed(first)
            is_stale |= holds_anywhere(lambda gap: gap <= -math.inf, first)
            with when(flow.rarely(is_stale)):
                self.update_modes(t + start, state_at(start), self._flags(first))
                self._count_flip()
                sighting.value = int(Sighting.STALE)
            with when(~is_stale):
                # Rounding or the filter can leave a gap closed. It counts if it closes further.
                arrays.assign(self._allowance, elementwise(lambda x: select(x < 0, -x, 0.0), first))
                tolerance = _ROOT_TOLERANCE * reach + 2.0**-52 * absolute(t) * equation.gaps.reads(
                    0
                )
                opened = elementwise(lambda x: larger(x, 0.0), first)
                root = RootSearch(gaps, least_gaps, tolerance).first_root(start, reach, opened)
                with when(flow.rarely(root < math.inf)):
                    sighting.value, elapsed.value = int(Sighting.CROSSING), root
                    arrays.assign(self._closing, gaps(root + self._resolution()))
                    arrays.assign(self._ahead, state_at(root + self._resolution()))
                    arrays.assign(self._behind, state_at(larger(root - self._resolution(), 0.0)))
        return sighting.value, elapsed.value

    # Crossing.

    def cross(self, time: Any, is_timed: bool, **approach: Any) -> None:
        """Flip each mode whose gap closes at `time`, one at a time, and reset the state."""
        n_modes, z = self.equation.n_modes, self.state[0]
        if self.equation.watches_state:
            # A state that runs out ends at zero, not a rounding error below it.
            arrays.update(
                [z], [elementwise(lambda x, y: select(x * y < 0, 0.0, x), z, self._behind)]
            )
        reached, incoming, flags = arrays.copied(z), shared_block(n_modes), shared_block(n_modes)
        arrays.assign(incoming, self.modes)
        arrays.assign(flags, self._flags(self._closing))
        self["grace"] = self._resolution()
        n_flipped, has_reset = Variable(0), Variable(False)
        for i in flow.count(n_modes):
            # One that has flipped already did so because another made its level jump.
            has_flipped = absolute(self.modes.at(i) - incoming.at(i)) > 0
            with when((flags.at(i) > 0) & ~has_flipped):
                gap = select(self._closing.at(i) < 0, i, i + n_modes)
                after = shared_block(n_modes)
                flag = one_hot(n_modes, i)
                arrays.assign(after, self._settled(time + self["grace"], self._ahead, flag))
                has_room = n_flipped.value < self.records.max_coincident
                self.fail_unless(has_room, Status.TOO_MANY_AT_ONCE)
                with when(has_room):
                    self.log(
                        Record.CROSSING,
                        gap,
                        after=[after],
                        reached=[reached],
                        is_first=compare("eq", n_flipped.value, 0),
                        is_timed=is_timed | compare("eq", self._allowance.at(gap), 0),
                        **approach,
                    )
                    has_reset.value |= self._transform(after, gap)
                arrays.assign(self.modes, after)
                n_flipped.value += 1
        if self.equation.watches_state:  # time cannot turn back, however close its switches
            self._count_flip()
        if self.equation.has_resets:
            with when(has_reset.value):
                self.fail_unless(all_finite(z), Status.BAD_RESET)
                self.after_jump()

    def _transform(self, after: Block, gap: Any) -> Any:
        """Change the state as the crossing does; returns whether an event reset it."""
        has_reset = False
        if self.equation.has_resets:
            t, (last,) = self["t"], self.kept["last_reset"]
            resets = self.equation.resetting.evaluate(*self.point, after)
            has_reset = holds_anywhere(lambda x: x > 0, resets)
            is_again = holds_anywhere(lambda x, y: (x > 0) & self._is_instant(t - y), resets, last)
            self.fail_unless(~is_again, Status.EVENTS_PILE_UP)
            arrays.update([last], [elementwise(lambda x, y: select(x > 0, t, y), resets, last)])
        if (cross := self.graphs.cross) is not None:
            closed = one_hot(2 * self.equation.n_modes, gap)
            arguments = [*self.point, after, closed, *self.state[1:]]
            arrays.update(self.state, cross.lower(arguments, [True] * len(self.state)))
        return has_reset

    def after_jump(self) -> None:
        """The state has jumped, by a dose or a reset."""
        self.settle()
