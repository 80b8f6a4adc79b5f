"""Implicit steps for `M du/dt + K u = f`. Steps with one matrix share its factorisation."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pymc_probnum.linalg.stacks import Stack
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

    There is an initial field for each experiment, or one for all. The methods for noise take the
    fields of all experiments at one time as one row, of length `size`.
    """

    def __init__(
        self,
        equation: Equation,
        capacity: Coefficient,
        initials: list[Coefficient],
        method: ThetaMethod,
        grid: TimeGrid,
        projects: bool = False,
    ) -> None:
        self.capacity, self.projects = capacity, projects
        self.equation, self.initials, self.method, self.grid = equation, initials, method, grid
        space, theta = equation.space, method.theta
        self.shape = len(equation.each), int(space.basis.N)
        self.size, self.free = self.shape[0] * self.shape[1], np.tile(equation.free, self.shape[0])
        terms = capacity, equation.coefficient, equation.reaction
        varies = any(x.takes_time for x in (*terms, *(x.transfer for x in equation.conditions)))
        require_storable(grid.steps, max(self.size, varies * space.pattern.n_entries))

        mass = self._by_step(partial(Assembler(space).mass, capacity))
        operator = self._by_step(partial(equation.operator, None))
        self.mass, self.operator = self._stack(mass), self._stack(operator)
        lengths, which = np.unique(grid.lengths, return_inverse=True)
        if not (self.mass.is_single and self.operator.is_single):
            lengths, which = grid.lengths, np.arange(grid.steps)
        stiffness = lengths[:, None] * operator
        self.left, self.right = Stack(space.pattern, mass + theta * stiffness, which), self.mass
        if theta < 1:
            self.right = Stack(space.pattern, mass - (1 - theta) * stiffness, which)

    def _by_step(self, at: Callable[[np.ndarray], TensorVariable]) -> TensorVariable:
        """A term in each step, or one row for all."""
        if self.grid.switches:
            return self.grid.averaged(lambda times: pt.atleast_2d(at(times)))
        return pt.atleast_2d(at(self.grid.stages(self.method.theta)))

    def _stack(self, entries: TensorVariable) -> Stack:
        which = np.arange(self.grid.steps) % entries.type.shape[0]
        return Stack(self.equation.space.pattern, entries, which)

    def _by_experiment(self, fields: TensorVariable) -> TensorVariable:
        return fields if self.equation.batch else fields[:, None]

    @cached_property
    def states(self) -> TensorVariable:
        """The field at every node of the grid."""
        equation, grid = self.equation, self.grid
        h = (grid.lengths if np.ptp(grid.lengths) else grid.lengths[:1])[:, None, None]
        loads = h * self._by_experiment(self._by_step(equation.load))
        if (prescribed := self._prescribed()) is not None:
            if prescribed.type.shape[0] == 1:
                loads -= h * self.operator.multiply(prescribed)
            else:
                old, new = prescribed[:-1], prescribed[1:]
                loads += self.right.multiply(old) - self.left.multiply(new)
        loads = pt.broadcast_to(loads, (grid.steps, *self.shape))

        start, first = self._initial(self._at_nodes) * equation.free, slice(1)
        if self.projects:
            stored = self._initial(self._integrals)
            if prescribed is not None:
                stored -= self.mass.at(first).multiply(prescribed[:1])
            loads = loads[:1].inc(stored)
        elif not all(initial.is_zero for initial in self.initials):
            loads = loads[:1].inc(self.right.at(first).multiply(start))
        marched = self.left.solve(equation.system, loads, self.right)
        if not equation.batch:
            start, marched = start[:, 0], marched[:, 0]
            prescribed = None if prescribed is None else prescribed[:, 0]
        states = pt.concatenate([start, marched])
        return states if prescribed is None else states + prescribed

    def _prescribed(self) -> TensorVariable | None:
        """At each node, or one row for all."""
        if (values := self.equation.prescribed(self.grid.nodes)) is None:
            return None
        if self.grid.switches and values.type.shape[0] > 1:
            values = pt.concatenate([values[:1], self.grid.averaged(self.equation.prescribed)])
        return self._by_experiment(values)

    def _initial(self, read: Callable[[Coefficient], TensorVariable]) -> TensorVariable:
        rows = {initial: read(initial) for initial in set(self.initials)}
        stacked = pt.stack([rows[initial] for initial in self.initials], axis=1)
        return pt.broadcast_to(stacked, (1, *self.shape))

    def _at_nodes(self, initial: Coefficient) -> TensorVariable:
        return self.equation.space.at_nodes(initial, np.arange(self.shape[1]))

    def _integrals(self, initial: Coefficient) -> TensorVariable:
        """Of the initial field, times the capacity in the first step, against each function."""
        if not initial.function:
            return self.mass.at(slice(1)).multiply(self._at_nodes(initial)[None])[0]
        assembler = Assembler(self.equation.space)
        capacity = self._by_step(partial(assembler.values, self.capacity))[:1]
        factors = capacity, assembler.values(initial)
        n_elements, n_points = assembler.region.dx.shape
        values = pt.mul(*(x.reshape((-1, min(x.type.shape[1], n_elements))) for x in factors))
        values = pt.broadcast_to(values, (n_points, n_elements)).reshape((1, n_points * n_elements))
        return assembler.vector(values, lambda v: v)

    def rows(self, fields: TensorVariable) -> TensorVariable:
        return fields.reshape((fields.type.shape[0], self.size))

    def as_states(self, rows: TensorVariable) -> TensorVariable:
        return self._fields(rows) if self.equation.batch else rows

    def _fields(self, rows: TensorVariable) -> TensorVariable:
        return rows.reshape((rows.type.shape[0], *self.shape))

    def carried(self, changes: TensorVariable, steps: Any = slice(None)) -> TensorVariable:
        """What each of `steps` makes of its row, a change in the state before it."""
        loads = self.right.at(steps).multiply(self._fields(changes))
        return self.rows(self.left.at(steps).solve(self.equation.system, loads))

    def local_errors(self, errors: TensorVariable) -> TensorVariable:
        """What each step adds to `errors`, which has a row for each node."""
        return errors[1:] - self.carried(errors[:-1])

    def response(self, kicks: TensorVariable) -> TensorVariable:
        """How the field at every node changes when `kicks[k]` is added after step `k`."""
        loads = self.left.multiply(self._fields(kicks * self.free))
        changes = self.rows(self.left.solve(self.equation.system, loads, self.right))
        return self.as_states(pt.concatenate([np.zeros((1, self.size)), changes]))
