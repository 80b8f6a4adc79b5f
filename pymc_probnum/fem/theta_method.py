"""Implicit steps of one length for `M du/dt + K u = f`, all with one factorisation."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pymc_probnum.linalg.sparse_ops import product, spreading
from pymc_probnum.ode.methods import ImplicitEuler, ImplicitMidpoint

from .assembly import Assembler
from .coefficient import Coefficient
from .equation import Equation

MAX_STORED_VALUES = 250_000_000
INSIDE = 1e-6  # how far before a switch a value is read, as a share of the step

type ThetaMethod = ImplicitEuler | ImplicitMidpoint


@dataclass(frozen=True)
class TimeGrid:
    """`steps` steps of length `h` from `t0`."""

    t0: float
    h: float
    steps: int
    switches: tuple[float, ...] = ()  # at which a source or a boundary value is known to jump

    @property
    def nodes(self) -> np.ndarray:
        return self.t0 + self.h * np.arange(self.steps + 1)

    def split(self, parts: int) -> "TimeGrid":
        return replace(self, h=self.h / parts, steps=parts * self.steps)

    def averaged(self, at: Callable[[np.ndarray], Any]) -> TensorVariable:
        """A row for each step: the mean, over its parts between switches, of `at` their ends."""
        nodes, switches = self.nodes, np.array(self.switches)
        off_grid = np.abs((switches - self.t0) / self.h % 1 - 0.5) < 0.5 - INSIDE
        ends = np.union1d(nodes, switches[off_grid & (switches < nodes[-1])])
        lengths = np.diff(ends)
        values = at(ends[1:] - np.minimum(INSIDE * self.h, lengths / 2))
        if len(lengths) == self.steps or values.type.shape[0] == 1:
            return values
        steps = np.searchsorted(nodes, ends[1:]) - 1
        return product(values.T, spreading(lengths / self.h, steps[:, None], self.steps)).T

    def interpolated(
        self, states: TensorVariable, times: np.ndarray, degree: int = 1
    ) -> TensorVariable:
        """The rows of `states`, one for each node, at `times`. Lines keep either method's order.

        Each polynomial passes through the next node and those before it.
        """
        position = np.round((times - self.t0) / self.h, 9)
        after = np.ceil(position).astype(int)
        if np.array_equal(position, after):
            return states[after]
        lags, back, terms = np.arange(degree + 1), (after - position)[:, None], []
        for lag in lags:
            others = lags[lags != lag]
            factors = np.where(others <= after[:, None], (back - others) / (lag - others), 1)
            weights = factors.prod(axis=1) * (lag <= after)
            terms.append(weights[:, None] * states[np.maximum(after - lag, 0)])
        return pt.add(*terms)


class Stepper:
    """The recurrence `A u[k] = B u[k - 1] + h f[k]` of an equation on a grid.

    `A = M + theta h K` is `left`, and `B = M - (1 - theta) h K` is `right`. If it `projects`,
    implicit Euler takes `M u[0]` from the initial field's integrals. Nodal values leave an error of
    first order where that field jumps, or differs from a boundary value.
    """

    def __init__(
        self,
        equation: Equation,
        capacity: Coefficient,
        initial: Coefficient,
        method: ThetaMethod,
        grid: TimeGrid,
        projects: bool = False,
    ) -> None:
        self.capacity, self.projects = capacity, projects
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
        loads = grid.h * (grid.averaged(equation.load) if grid.switches else equation.load(stages))
        start = equation.space.at_nodes(self.initial, np.arange(self.size)) * equation.free
        if (prescribed := equation.prescribed(grid.nodes)) is not None:
            steady = prescribed.type.shape[0] == 1
            if grid.switches and not steady:
                prescribed = pt.concatenate([prescribed[:1], grid.averaged(equation.prescribed)])
            old, new = (prescribed, prescribed) if steady else (prescribed[:-1], prescribed[1:])
            loads += self.multiply(self.right, old) - self.multiply(self.left, new)
        loads = pt.broadcast_to(loads, (grid.steps, self.size))
        stored = self.multiply(self.right, start)
        if self.projects:
            stored = self._initial_integrals()
            if prescribed is not None:
                stored -= self.multiply(self.right, prescribed[:1])
        loads = loads[:1].inc(stored)
        states = pt.concatenate([start, self._marched(loads)])
        return states if prescribed is None else states + prescribed

    def _initial_integrals(self) -> TensorVariable:
        space = self.equation.space
        if not self.initial.function:
            return self.multiply(self.right, space.at_nodes(self.initial, np.arange(self.size)))
        assembler = Assembler(space)
        factors = [assembler.values(term) for term in (self.capacity, self.initial)]
        n_elements, n_points = space.basis.dx.shape
        values = pt.mul(*(x.reshape((-1, min(x.type.shape[1], n_elements))) for x in factors))
        values = pt.broadcast_to(values, (n_points, n_elements)).reshape((1, n_points * n_elements))
        return assembler.vector(values, lambda v: v)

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
