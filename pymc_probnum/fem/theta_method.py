"""Implicit steps of one length for `M du/dt + K u = f`, all with one factorisation."""

from functools import cached_property

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pymc_probnum.ode.methods import ImplicitEuler, ImplicitMidpoint

from .assembly import Assembler
from .coefficient import Coefficient
from .equation import Equation
from .time_grid import TimeGrid, require_storable

type ThetaMethod = ImplicitEuler | ImplicitMidpoint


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
        require_storable(grid.steps, self.size)
        if np.ptp(grid.lengths):
            raise TypeError("The heat equation is factorised once, so its steps must be equal.")
        self.right = Assembler(equation.space).mass(capacity)
        stiffness = grid.lengths[0] * equation.operator()
        self.left = self.right + method.theta * stiffness
        if method.theta < 1:
            self.right -= (1 - method.theta) * stiffness
        self.multiply = equation.space.pattern.multiply

    @cached_property
    def states(self) -> TensorVariable:
        """The field at every node of the grid."""
        equation, grid = self.equation, self.grid
        stages, h = grid.stages(self.method.theta), grid.lengths[0]
        loads = h * (grid.averaged(equation.load) if grid.switches else equation.load(stages))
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
