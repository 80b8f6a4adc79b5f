"""The probe: one sensitivity of the solution, carried along so that the error control can see it.

It starts from a relative change of every state and every parameter at once, each by a factor of
its own. So it holds every mode of the sensitivity equation, also those that the state leaves at
rest. It is carried whether or not a gradient is wanted, which keeps the value the same.
"""

from collections.abc import Sequence
from typing import Any

from pymc_probnum.compiler import arrays, flow
from pymc_probnum.compiler.arrays import Array, elementwise
from pymc_probnum.compiler.ir import select
from pymc_probnum.compiler.memory import Block
from pymc_probnum.compiler.scalars import absolute, is_finite, larger
from pymc_probnum.ode.step.adaptive import scatter
from pymc_probnum.ode.step.graphs import Shapes

from .vectors import entries

_LENIENCE = 5  # its tolerance over the state's, so that it seldom sets the step
_DEPTH = 1e-4  # the share of its peak below which it is no longer followed
_NUDGE = 2.0**-40  # of its peak
_LARGEST = 1e100


def perturbation(values: Array, if_zero: Array, seed: int) -> Array:
    def entry(x: Any, size: Any, factor: Any) -> Any:
        return select(is_finite(x), factor * select(absolute(x) > 0, absolute(x), size), 0.0)

    return elementwise(entry, values, if_zero, scatter(values.shape, seed))


def directions(parameters: Sequence[Array]) -> list[Array]:
    """The change of each parameter."""
    return [
        arrays.snapshot(perturbation(x, arrays.settled(1.0), seed))
        for seed, x in enumerate(parameters, 1)
    ]


class Probe:
    def __init__(self, memory: Sequence[Block]) -> None:
        self.value, self.slope, self.peak = memory

    @staticmethod
    def memory_shapes(n_states: int) -> Shapes:
        return [(n_states,)] * 3

    def excite(self, z: Array, typical_size: Array) -> None:
        """Start afresh, as the sensitivity to a new dose would."""
        arrays.assign(self.value, perturbation(z, typical_size, seed=0))
        arrays.assign(self.peak, elementwise(absolute, self.value))

    def shift_switch(self, before: Array, after: Array, delay: Any) -> None:
        """Add the sensitivity to a `delay` of a switch between these two slopes."""

        def entry(x: Any, before: Any, after: Any) -> Any:
            change = (before - after) * delay
            return x + select(is_finite(change), change, 0.0)

        arrays.assign(self.value, elementwise(entry, self.value, before, after))

    def allowed(self, new: Array, for_state: Array, rtol: Array) -> Array:
        """The error that it may take, given that which the state may."""

        def entry(old: Any, new: Any, peak: Any, for_state: Any, rtol: Any) -> Any:
            size = larger(absolute(old), absolute(new))
            floor = (_LENIENCE * _DEPTH * rtol + 16 * _NUDGE) * peak
            return _LENIENCE * (rtol * size + for_state) + floor

        return elementwise(entry, self.value, new, self.peak, for_state, rtol)

    def accept(self, new: Array, slope: Array) -> Any:
        """Returns whether it is still in range."""
        total = flow.Variable(0.0)
        for i, (x, x_slope, peak, factor) in entries(new, slope, self.peak, scatter(new.shape)):
            self.peak[i] = peak = larger(absolute(x), peak)
            # Exactly at rest it would be as blind as the state, so it is nudged at every step.
            self.value[i], self.slope[i] = x + (_NUDGE * factor) * peak, x_slope
            total.value += peak
        return total.value < _LARGEST
