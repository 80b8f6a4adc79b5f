"""Under a power below 1 a state reaches zero in finite time, where no step has relative accuracy.

Steps shorten towards that moment until it lies within rounding of the time, or the state is too
small to follow. Entry `i` is then set to zero. With the slopes `f` before that and `g` after,

    dz <- dz - dz[i] (f - g) / (f - g)[i]

hands what is left of its sensitivity to wherever it was flowing.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from pymc_probnum.compiler import arrays, flow, ir
from pymc_probnum.compiler.arrays import Array, elementwise
from pymc_probnum.compiler.flow import when
from pymc_probnum.compiler.ir import compare, select
from pymc_probnum.compiler.memory import Block
from pymc_probnum.compiler.scalars import fast_maximum

from .vectors import holds_anywhere, inner

type Slope = Callable[[Array], Array]

# A slope is a power of its state if, with that shrunk, it shrinks as by one between these two.
_SHRUNK, _LEAST_POWER, _MOST_POWER = 2.0**-40, 0.01, 0.995


def flips(old: Any, new: Any) -> Any:
    return ((old > 0) & (new < 0)) | ((old < 0) & (new > 0))


class RunningOut:
    """Of a step from `z` to `result`, which the tolerance takes to be `kept`.

    Attributes:
        entry: One that has as good as run out already, or -1.
        overshoots: Whether the step takes an entry past the zero at which that runs out.
    """

    def __init__(self, slope: Slope, z: Block, result: Array, kept: Array, is_instant: Any) -> None:
        def if_spent(i: Any, drains: Any, inflow: Any, old: Any, kept: Any) -> Any:
            is_gone = compare("eq", inflow, 0) & ~flips(old, kept)
            return select((drains > 0) & (is_instant | is_gone), i, -1.0)

        entry, passes_zero = flow.Variable(-1), flow.Variable(False)
        with when(flow.rarely(holds_anywhere(flips, z, result))):
            drains = _draining(slope, z, result)
            inflow = _at(slope, elementwise(lambda x, flag: select(flag > 0, 0.0, x), z, drains))
            spent = elementwise(if_spent, np.arange(z.shape[0]), drains, inflow, z, kept)
            entry.value = arrays.fold(fast_maximum, -1.0, spent)
            passes_zero.value = holds_anywhere(lambda x, *y: (x > 0) & flips(*y), drains, z, kept)
        self.entry = entry.value
        self.overshoots = passes_zero.value | (self.entry >= 0)


def _at(slope: Slope, z: Array) -> Array:
    return arrays.snapshot(slope(arrays.snapshot(z)))


def _draining(slope: Slope, z: Block, result: Array) -> Array:
    """1 for each entry that passes zero, drawn there by a power of it below 1."""

    def entry(old: Any, new: Any, slope: Any, near_zero: Any) -> Any:
        share = ir.divide(near_zero, slope)
        is_power = (share > _SHRUNK**_MOST_POWER) & (share < _SHRUNK**_LEAST_POWER)
        return ir.real(flips(old, new) & flips(old, slope) & is_power)

    shrunk = elementwise(lambda a, b: select(flips(a, b), _SHRUNK * a, a), z, result)
    return arrays.snapshot(elementwise(entry, z, result, _at(slope, z), _at(slope, shrunk)))


def pull_back(slope: Slope, z: Block, i: Any, z_bar: Block) -> None:
    """Take `z_bar` back to before entry `i` of `z` ran out."""
    emptied = arrays.copied(z)
    emptied[i] = 0.0
    flux = arrays.copied(elementwise(lambda f, g: f - g, _at(slope, z), _at(slope, emptied)))
    own, flux[i] = flux.at(i), 0.0
    z_bar[i] = select(compare("eq", own, 0), 0.0, -inner(z_bar, flux) / own)
