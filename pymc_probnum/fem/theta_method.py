"""Implicit steps of one length for `M du/dt + K u = f`, all with one factorisation."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pymc_probnum.ode.methods import ImplicitEuler, ImplicitMidpoint

from .assembly import Assembler
from .coefficient import Coefficient
from .equation import Equation

MAX_STORED_VALUES = 250_000_000

type ThetaMethod = ImplicitEuler | ImplicitMidpoint


@dataclass(frozen=True)
class TimeGrid:
    """`steps` steps of length `h` from `t0`."""

    t0: float
    h: float
    steps: int

    @property
    def nodes(self) -> np.ndarray:
        return self.t0 + self.h * np.arange(self.steps + 1)

    def halved(self) -> "TimeGrid":
        return TimeGrid(self.t0, self.h / 2, 2 * self.steps)

    def interpolated(self, states: TensorVariable, times: np.ndarray) -> TensorVariable:
        """The rows of `states`, one for each node, at `times`. Lines keep either method's order."""
        position = np.round((times - self.t0) / self.h, 9)
        before = np.floor(position).astype(int)
        share = (position - before)[:, None]
        if not share.any():
            return states[before]
        return (1 - share) * states[before] + share * states[np.minimum(before + 1, self.steps)]


class Stepper:
    """The recurrence `A u[k] = B u[k - 1] + h f[k]` of an equation on a grid.

    `A = M + theta h K` is `left`, and `B = M - (1 - theta) h K` is `right`.
    """

    def __init__(
        self,
        equation: Equation,
        capacity: Coefficient,
        initial: Coefficient,
        method: ThetaMethod,
        grid: TimeGrid,
    ) -> None:
        self.equation, self.initial, self.method, self.grid = equation, initial, method, grid
        self.size = int(equation.space.basis.N)
        if grid.steps * self.size > MAX_STORED_VALUES:
            raise ValueError(
                f"{grid.steps:,} steps of {self.size:,} unknowns are more than the "
                f"{MAX_STORED_VALUES:,} values that can be stored. Use a longer step."
            )
        self.right = Assembler(equation.space).mass(capacity)
        stiffness = grid.h * equation.operator()
        self.left = self.right + method.theta * stiffness
        if method.theta < 1:
            self.right -= (1 - method.theta) * stiffness
        self.multiply = equation.space.pattern.multiply

    @cached_property
    def states(self) -> TensorVariable:
        """The field at every node of the grid."""
        equation, grid = self.equation, self.grid
        # Just inside the step, so that a source that switches at its end is not felt.
        stages = grid.nodes[:-1] + grid.h * min(self.method.theta, 1 - 1e-9)
        loads = grid.h * equation.load(stages)
        start = equation.space.at_nodes(self.initial, np.arange(self.size)) * equation.free
        if (prescribed := equation.prescribed(grid.nodes)) is not None:
            steady = prescribed.type.shape[0] == 1
            old, new = (prescribed, prescribed) if steady else (prescribed[:-1], prescribed[1:])
            loads += self.multiply(self.right, old) - self.multiply(self.left, new)
        loads = pt.broadcast_to(loads, (grid.steps, self.size))
        loads = loads[:1].inc(self.multiply(self.right, start))
        states = pt.concatenate([start, self._marched(loads)])
        return states if prescribed is None else states + prescribed

    def _marched(self, loads: TensorVariable) -> TensorVariable:
        return self.equation.system.solve(self.left, loads, self.right)

    def carried(self, changes: TensorVariable) -> TensorVariable:
        """What one step makes of each row, a change in the state before it."""
        return self.equation.system.solve(self.left, self.multiply(self.right, changes))

    def local_errors(self, errors: TensorVariable) -> TensorVariable:
        """What each step adds to `errors`, which has a row for each node."""
        return errors[1:] - self.carried(errors[:-1])

    def response(self, kicks: TensorVariable) -> TensorVariable:
        """How the field at every node changes when `kicks[k]` is added after step `k`."""
        loads = self.multiply(self.left, kicks * self.equation.free)
        return pt.concatenate([np.zeros((1, self.size)), self._marched(loads)])
