"""How much error each state may take in a step: `rtol * |y| + atol`, and what `atol` is."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pymc_probnum.compiler import arrays, flow, ir
from pymc_probnum.compiler.arrays import Array, elementwise
from pymc_probnum.compiler.flow import when
from pymc_probnum.compiler.ir import compare, select
from pymc_probnum.compiler.memory import Block
from pymc_probnum.compiler.scalars import absolute, larger
from pymc_probnum.ode.methods.controls import ErrorControl
from pymc_probnum.ode.step.graphs import Shapes

from .settings import ErrorLimits
from .vectors import entries, holds_anywhere, largest


class GivenTolerance:
    """The user's own `atol`. The methods that do nothing here are for `AutomaticTolerance`."""

    def __init__(self, limits: ErrorLimits, memory: Sequence[Block]) -> None:
        self.rtol, self._atol = limits.rtol, limits.atol

    @staticmethod
    def memory_shapes(n_states: int) -> Shapes:
        return []

    def atol(self) -> Array:
        return self._atol

    def typical_size(self) -> Array:
        """A size to assume for a state that is zero."""
        return elementwise(operator.truediv, self._atol, self.rtol)

    def begin(self, is_first_pass: Any) -> None:
        """Before a subject's first step."""

    def after_jump(self, z: Array) -> None:
        """The state has been set from outside."""

    def dormant(self, z: Array) -> Array:
        """The state, but zero where the error control would notice growth."""
        return np.zeros(z.shape)

    def result(self, before: Array, after: Array, error: Array) -> Array:
        """What a step's result is taken to be."""
        return after

    def output(self, value: Array, after: Array) -> Array:
        """What the dense output is taken to be."""
        return value

    def accept(
        self, before: Block, after: Array, error: Array, rounding: Array, slope: Callable
    ) -> Any:
        """Take note of a step. Returns whether a state that had been let go is growing back."""
        return False

    def prepare_another_pass(self, is_solved: Any, has_regrown: Any) -> Any:
        """Tighten whatever proved too loose. Returns whether anything did."""
        return False


# A state's `atol` is `rtol` times a share of its size, and that share depends on its phase.
_ONSET, _TRACKED, _LET_GO = 0.0, 1.0, 2.0
_ONSET_SHARE = 1e-6
_DEPTH, _FULL_DEPTH = 1e-30, 1e-280
_NEGLIGIBLE = 1e-30  # of the largest state: no unit is taken to be smaller
_FRONT = 1e-18  # of its typical size: below it, a steep onset is too dear to follow
_RESOLVED = 1e-2  # a relative error at which a value's sign and size are known
_UNSURE = 1e4  # times `atol`: a step's true error can exceed its estimate by far
_REGROWN = 1e4  # times the size at which a state is let go


def _typical(pilot: Any, scale: Any) -> Any:
    return select(pilot > 0, larger(pilot, _NEGLIGIBLE * scale), scale)


class AutomaticTolerance(GivenTolerance):
    """The default: each state is followed to `rtol`, in its own units, nearly all the way down.

    That leaves two places where relative control would be too dear, and an `atol` takes over.

    - *Onset.* A state that rises from zero like a high power of time has no relative accuracy at
      first. Its `atol` is a guess from the largest state, checked against its own peak afterwards.
    - *Let go.* A compartment that empties for good is followed to 1e-30 of its peak. Below that it
      only keeps its sign, and is watched in case it grows back by itself.

    If either proves wrong, the subject is solved again.
    """

    def __init__(self, limits: ErrorLimits, memory: Sequence[Block]) -> None:
        self.rtol = limits.rtol
        # `pilot` is the peak of the pass before, and `debt` the largest error made during onset.
        self.phase, self.peak, self.pilot, self.debt, self.has_turned, self.scale, self.depth = (
            memory
        )

    @staticmethod
    def memory_shapes(n_states: int) -> Shapes:
        return [*[(n_states,)] * 5, (), ()]

    def _scale(self) -> Any:
        """The size of the largest state that was set from outside."""
        return select(self.scale.at() > 0, self.scale.at(), 1.0)

    def typical_size(self) -> Array:
        scale = self._scale()
        return elementwise(lambda pilot: _typical(pilot, scale), self.pilot)

    def atol(self) -> Array:
        depth = self.depth.at()

        def entry(phase: Any, peak: Any, typical: Any, rtol: Any) -> Any:
            return rtol * select(phase > _ONSET, depth * peak, _ONSET_SHARE * typical) + 1e-300

        return elementwise(entry, self.phase, self.peak, self.typical_size(), self.rtol)

    def begin(self, is_first_pass: Any) -> None:
        with when(is_first_pass):
            arrays.assign(self.pilot, np.zeros(()))
            self.scale[()], self.depth[()] = 0.0, _DEPTH
        for block in (self.phase, self.peak, self.debt, self.has_turned):
            arrays.assign(block, np.zeros(()))

    def after_jump(self, z: Array) -> None:
        self.scale[()] = larger(self.scale.at(), largest(z))
        begun = elementwise(lambda phase, x: larger(phase, ir.real(absolute(x) > 0)), self.phase, z)
        arrays.update([self.phase, self.peak], [begun, self._new_peak(z)])

    def _new_peak(self, z: Array) -> Array:
        return elementwise(lambda peak, x: larger(peak, absolute(x)), self.peak, z)

    def dormant(self, z: Array) -> Array:
        # One that oscillates can answer a push with either sign, growing or not.
        def entry(x: Any, phase: Any, has_turned: Any) -> Any:
            return select((phase > _TRACKED) & (has_turned <= 0), x, 0.0)

        return elementwise(entry, z, self.phase, self.has_turned)

    def result(self, before: Array, after: Array, error: Array) -> Array:
        """A state beneath its `atol` keeps its sign, and stays in range so that it can regrow."""

        def entry(old: Any, new: Any, error: Any, atol: Any, phase: Any) -> Any:
            size = absolute(new)
            has_fallen = (phase > _ONSET) & (absolute(old) > 0)
            is_unknown = (size < _UNSURE * atol) & (has_fallen | (error > _RESOLVED * size))
            size = select(has_fallen, larger(size, 1e-3 * atol), size)
            return select(is_unknown, select(old < 0, -size, size), new)

        return elementwise(entry, before, after, error, self.atol(), self.phase)

    def output(self, value: Array, after: Array) -> Array:
        def entry(x: Any, end: Any, atol: Any) -> Any:
            return select((absolute(x) < _UNSURE * atol) & (x <= 0) & (end > 0), end, x)

        return elementwise(entry, value, after, self.atol())

    def accept(
        self, before: Block, after: Array, error: Array, rounding: Array, slope: Callable
    ) -> Any:
        depth = self.depth.at()

        def is_back(phase: Any, peak: Any, old: Any, new: Any) -> Any:
            # By itself a state grows gradually. A dose or an inflow lifts it at once.
            limit = _REGROWN * depth * peak
            is_gradual = (absolute(old) > 1e-3 * absolute(new)) & (absolute(old) <= limit)
            return (phase > _TRACKED) & (absolute(new) > limit) & is_gradual

        def new_phase(phase: Any, peak: Any, x: Any, error: Any, least: Any) -> Any:
            size, bottom = absolute(x), depth * peak
            is_begun = (phase > _ONSET) | ((error < _RESOLVED * size) & (size > least))
            is_low = size < select(phase > _TRACKED, _REGROWN * bottom, bottom)
            return select(is_begun, select(is_low & (size > 0), _LET_GO, _TRACKED), _ONSET)

        def new_debt(debt: Any, phase: Any, x: Any, error: Any, rounding: Any, rtol: Any) -> Any:
            is_excess = (phase < _TRACKED) & (error > rtol * absolute(x) + rounding)
            return select(is_excess, larger(debt, error), debt)

        has_regrown = flow.Variable(False)
        with when(flow.rarely(holds_anywhere(is_back, self.phase, self.peak, before, after))):
            # It is not by itself if it would rise as fast with all that was let go set to zero.
            without = elementwise(
                lambda phase, x: select(phase > _TRACKED, 0.0, x), self.phase, after
            )
            has_regrown.value = holds_anywhere(
                lambda inflow, whole, *own: (
                    is_back(*own) & (absolute(inflow) < 0.1 * absolute(whole))
                ),
                *map(slope, (without, after)),
                *(self.phase, self.peak, before, after),
            )
        vectors = self.phase, self.peak, self.debt, self.pilot, after, error, rounding
        rtols, scale = self.rtol.broadcast(after.shape), self._scale()
        for i, (phase, peak, debt, pilot, x, wrong, noise, rtol) in entries(*vectors, rtols):
            self.debt[i] = debt = new_debt(debt, phase, x, wrong, noise, rtol)
            least = select(debt > 0, _FRONT * _typical(pilot, scale), 0.0)
            self.peak[i] = peak = larger(peak, absolute(x))
            has_turned = (phase > _ONSET) & (before.at(i) * x < 0)
            self.has_turned[i] = select(has_turned, 1.0, self.has_turned.at(i))
            self.phase[i] = new_phase(phase, peak, x, wrong, least)
        return has_regrown.value

    def prepare_another_pass(self, is_solved: Any, has_regrown: Any) -> Any:
        was_too_loose = is_solved & holds_anywhere(
            lambda debt, peak, typical, rtol: (
                (debt > rtol * peak)
                & (peak < 1e-3 * typical)
                & (typical > 10 * _NEGLIGIBLE * self._scale())
            ),
            *(self.debt, self.peak, self.typical_size(), self.rtol),
        )
        with when(was_too_loose):
            arrays.assign(self.pilot, self.peak)
        goes_deeper = has_regrown & compare("gt", self.depth.at(), _FULL_DEPTH)
        self.depth[()] = select(goes_deeper, _FULL_DEPTH, self.depth.at())
        return was_too_loose | goes_deeper


def tolerance_class(control: ErrorControl) -> type[GivenTolerance]:
    return AutomaticTolerance if control.atol is None else GivenTolerance


def mean_square(error: Array, allowed: Array) -> Any:
    """Of the error, in units of what is allowed."""
    weight = 1 / math.sqrt(error.shape[0])

    def squared(e: Any, tolerance: Any) -> Any:
        share = e * (weight / tolerance)
        return share * share

    return arrays.total(elementwise(squared, error, allowed))
