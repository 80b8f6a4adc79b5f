"""The numbers of a step control, which a kernel is given when it is loaded with a `Program`.

So one machine code serves every step, grid and tolerance.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from pymc_probnum.compiler import ir
from pymc_probnum.compiler.memory import Block, late_table


def setting(read: Callable[[Any], Any], shape: tuple[int | None, ...] = ()) -> Block:
    """What is `read` from the program's control."""
    return late_table(lambda program: read(program.control), shape)


class ErrorLimits:
    """Those of an `ErrorControl` of this `form`."""

    def __init__(self, form: Any) -> None:
        self.rtol = setting(lambda x: x.rtol, np.shape(form.rtol))
        self.atol = setting(lambda x: x.atol or 0.0, np.shape(form.atol))
        self.least_rtol = setting(lambda x: np.min(x.rtol)).at()
        self.greatest_rtol = setting(lambda x: np.max(x.rtol)).at()
        self.max_steps = ir.index(setting(lambda x: x.max_steps).at())
        self.min_steps = setting(lambda x: x.min_steps).at()


class Nodes:
    """Those of a `FixedGrid` that was given them."""

    def __init__(self) -> None:
        self.count = ir.index(setting(lambda x: len(x.nodes)).at())
        # One node more, so that an output on the last node still lies in a cell.
        self.at = setting(lambda x: [*x.nodes, 2 * x.nodes[-1] - x.nodes[-2]], (None,)).at
        self.first, self.last = self.at(0), self.at(self.count - 1)
