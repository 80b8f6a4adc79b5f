"""The user's equation for today's shapes, as the functions that the time loop calls.

Unless it says otherwise, each takes a *point*: `t`, the state, the modes, and the parameters.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.graph import Variable, ancestors, graph_replace
from pytensor.graph.fg import FrozenFunctionGraph
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.tensor import TensorVariable

from pymc_probnum.compiler.functions import Function, like, placeholder, shaped
from pymc_probnum.compiler.scalar_function import as_scalars
from pymc_probnum.ode.program import EquationGraph
from pymc_probnum.ode.rhs import pulses
from pymc_probnum.ode.rhs.enclosure import Enclosure, Magnitude
from pymc_probnum.ode.rhs.graph import Moving, Substitution
from pymc_probnum.ode.rhs.indices import stray_index
from pymc_probnum.ode.rhs.modes import Staircase, piecewise
from pymc_probnum.ode.rhs.powers import regularised

from .constraint import Constraint

_ROUNDING = 2.0**-49  # a level must pass its bound by this share of its terms' size


def stabilised(graph: FrozenFunctionGraph, inputs: Sequence[Variable]) -> list[TensorVariable]:
    """A user's graph of these inputs, rewritten to be numerically stable."""
    outputs = graph.bind(list(inputs))
    stable = rewrite_graph(list(outputs), include=("canonicalize", "stabilize"))
    return [shaped(new, old.type.shape) for new, old in zip(stable, outputs, strict=True)]


class HybridEquation:
    """A right-hand side and its events.

    Attributes:
        n_modes: How many levels are watched. The events' conditions come last.
        field: The right-hand side, with the modes held.
        mass: The mass matrix times the state, unless that matrix is the identity.
        constraint: With a mass, the algebraic part, which may have no rows.
    """

    def __init__(
        self, graph: EquationGraph, arguments: Sequence[Variable], excuses_stages: bool
    ) -> None:
        """`arguments` give the shapes of `t`, the state and the parameters."""
        self.t, self.z, *self.parameters = inputs = [like(var) for var in arguments]
        self.directions = graph.directions
        outputs = stabilised(graph.graph, inputs)
        derivative, conditions, self._resets = graph.split(outputs)
        self._pieces = piecewise(self.t, self.z, derivative, conditions)
        self._staircases = self._pieces.staircases
        self._magnitude = Magnitude(Moving(self.t, self.z))
        sizes = [math.prod(x.mode.type.shape) for x in self._staircases]
        self.n_modes, self._starts = sum(sizes), np.cumsum([0, *sizes])
        self.modes = placeholder(self.n_modes)
        self.point = [self.t, self.z, self.modes, *self.parameters]
        self._regular = regularised(self._pieces.steppable, self.t, self.z, excuses_stages)
        derivative = shaped(self._regular.derivative, self.z.type.shape)
        self.field = as_scalars(self._function([derivative]))
        self.mass = Function(self.point, outputs[-1:]) if graph.has_mass else None
        self.constraint = self.mass and Constraint(self.field, self.mass, graph.constraints)

    @property
    def velocity(self) -> Function:
        """The state's derivative in time."""
        return self.field if self.constraint is None else self.constraint.velocity

    @property
    def is_singular(self) -> bool:
        return self._regular.is_singular

    @property
    def can_run_out(self) -> bool:
        return self._regular.can_run_out

    @property
    def has_events(self) -> bool:
        return bool(self.directions)

    @property
    def has_resets(self) -> bool:
        return any(reset is not None for reset in self._resets)

    @cached_property
    def watches_state(self) -> bool:
        """Whether any level depends on the state."""
        return self.z in ancestors([x.level for x in self._staircases])

    def _unpacked(self, vector: TensorVariable) -> dict[TensorVariable, TensorVariable]:
        """Each staircase's part of a vector like the modes."""
        parts = {}
        for x, start, stop in zip(self._staircases, self._starts, self._starts[1:], strict=False):
            shape = x.mode.type.shape
            part = vector[start:stop].reshape(shape) if shape else vector[start]
            parts[x.mode] = shaped(part, shape)
        return parts

    def _packed(self, parts: Sequence[Any]) -> TensorVariable:
        pairs = zip(parts, self._staircases, strict=True)
        flat = [
            pt.broadcast_to(part, x.mode.type.shape).astype("float64").ravel() for part, x in pairs
        ]
        return shaped(pt.concatenate(flat), (self.n_modes,))

    def _function(self, outputs: list[Any], inputs: Sequence[Variable] = ()) -> Function:
        if self.n_modes:
            modes = self._unpacked(disconnected_grad(self.modes))
            held = graph_replace(outputs, modes, strict=False)
            outputs = [shaped(new, old.type.shape) for new, old in zip(held, outputs, strict=True)]
        return Function(inputs or self.point, outputs)

    # The levels and their bounds.

    def _bounds(self, staircase: Staircase) -> tuple[Any, Any]:
        low, high = staircase.bounds()
        # The mode of a level that was NaN lasts only until that level has a value.
        return pt.switch(pt.isnan(staircase.mode), np.inf, low), high

    def _margin(self, staircase: Staircase) -> TensorVariable:
        """Without it, rounding would flip a mode to and fro while its level rests on a bound."""
        return disconnected_grad(_ROUNDING * self._magnitude(staircase.level))

    def _joined(self, pairs: Sequence[tuple[Any, Any]]) -> TensorVariable:
        sides = [self._packed(side) for side in zip(*pairs, strict=True)]
        return shaped(pt.concatenate(sides), (2 * self.n_modes,))

    @cached_property
    def gaps(self) -> Function:
        """How far each level lies above its lower bound, then how far each lies below its upper."""
        pairs = []
        for x in self._staircases:
            (low, high), margin = (
                self._bounds(x),
                0 if x in self._pieces.events else self._margin(x),
            )
            pairs.append((x.level - low + margin, high - x.level + margin))
        return self._function([self._joined(pairs)])

    def _hull(self, n_points: int) -> tuple[Enclosure, list[Variable]]:
        """For functions of a point, then the times and states of the curve's other points."""
        others = [(like(self.t), like(self.z)) for _ in range(n_points - 1)]
        enclosure = Enclosure((self.t, self.z), [(self.t, self.z), *others])
        return enclosure, [*self.point, *(var for pair in others for var in pair)]

    def least_gaps(self, n_points: int) -> Function:
        """A lower bound on `gaps` along a Bezier curve."""
        (enclosure, inputs), pairs = self._hull(n_points), []
        for x in self._staircases:
            lowest, highest = enclosure.bounds(x.level)
            low, high = (enclosure.bounds(pt.as_tensor(bound)) for bound in self._bounds(x))
            margin = 2 * sum(enclosure.at_ends(self._margin(x)))
            pairs.append((lowest - low[1] + margin, high[0] - highest + margin))
        return self._function([self._joined(pairs)], inputs)

    @cached_property
    def settled(self) -> Function:
        """From a point and a flag for each mode, to the modes with the flagged ones brought up to
        date. A mode whose level jumps as a result follows."""
        flags = like(self.modes)
        old, flagged = self._unpacked(self.modes), self._unpacked(flags)
        before, after = Substitution(old), Substitution({})
        for x in self._staircases:
            stair, is_due = x.stair(), flagged[x.mode] > 0
            if not old.keys().isdisjoint(ancestors([stair])):
                is_due |= pt.neq(after(stair), before(stair))
            new = pt.switch(is_due, after(stair), old[x.mode])
            after.copies[x.mode] = shaped(new, x.mode.type.shape)
        modes = self._packed([after.copies[x.mode] for x in self._staircases])
        return Function([*self.point, flags], [disconnected_grad(modes)])

    # The events.

    def _firing(self, after: TensorVariable) -> list[TensorVariable]:
        first, flags = self.n_modes - len(self.directions), []
        for i, direction in enumerate(self.directions, first):
            old, new = self.modes[i], after[i]
            flags.append(pt.neq(old, 0) & (old * new <= 0) & (old * direction <= 0))
        return flags

    @cached_property
    def resetting(self) -> Function:
        """From a point and the new modes, to whether each event resets the state."""
        after = like(self.modes)
        pairs = zip(self._firing(after), self._resets, strict=True)
        flags = pt.stack([fires * int(reset is not None) for fires, reset in pairs])
        return Function([*self.point, after], [shaped(flags, (len(self._resets),))])

    @cached_property
    def reset(self) -> Function:
        """From a point and the new modes, to the state after the events that this sets off."""
        after, z = like(self.modes), self.z
        for fires, reset in zip(self._firing(after), self._resets, strict=True):
            if reset is not None:
                regular = regularised(reset, self.t, self.z, excuses_stages=False).derivative
                new = z if regular is self.z else graph_replace(regular, {self.z: z}, strict=False)
                z = shaped(pt.switch(fires, new, z), self.z.type.shape)
        return Function([*self.point, after], [z])

    # What else can go wrong in a step.

    def swept_share(self, n_points: int) -> Function | None:
        """Along a Bezier curve; above 1, a pulse could hide there."""
        enclosure, inputs = self._hull(n_points)
        share = pulses.swept_share(self._pieces.smooth, self.z, self.parameters, enclosure)
        return None if share is None else self._function([shaped(share, ())], inputs)

    def hidden_height(self, n_points: int) -> Function | None:
        """Along a Bezier curve; above 1, a pulse or a wave does lie unresolved there."""
        enclosure, inputs = self._hull(n_points)
        height = pulses.hidden_height(self._pieces.smooth, self.parameters, enclosure)
        return None if height is None else self._function([shaped(height, ())], inputs)

    @cached_property
    def outside_domain(self) -> Function | None:
        """Whether `field` has a value only because it took a negative base for zero."""
        if not self._regular.excused:
            return None
        return self._function([shaped(pt.any([x.any() for x in self._regular.excused]), ())])

    @cached_property
    def stray_index(self) -> Function | None:
        found = stray_index([self._pieces.smooth, *(x.level for x in self._staircases)])
        return found and self._function([shaped(x, ()) for x in found])  # type: ignore[return-value]
