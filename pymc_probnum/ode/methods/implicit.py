"""Implicit formulas with one stage, solved by Newton's method."""

from dataclasses import dataclass
from typing import Any

from .formula import Formula, LocalError, RightHandSide, State, stage_time


@dataclass(frozen=True)
class BackwardEulerRule(Formula):
    order, is_implicit, damps_stiffness, splits_from = 1, True, True, 0.32

    def advance(self, f: RightHandSide, t: Any, h: Any, z: State) -> State:
        return f.implicit(stage_time(t, h, 1), z, h)

    def local_error(self, f: RightHandSide, t: Any, h: Any, z: State, result: State) -> LocalError:
        # The defect of the straight line, by Radau's rule, whose node at the end has none. The
        # resolvents carry it to the end of the step, and damp its stiff part.
        node = (stage_time(t, h, 1 / 3), (2 * z + result) / 3)
        damped = f.resolvent(*node, h / 4)
        carried = damped(damped(h * f(*node) - (result - z)))
        error = (carried + 2 * damped(carried)) / 4
        # This estimate misses more than the others do, so its next term is 1.5 h J e, damped.
        return LocalError(error, 6 * (damped(error) - error))


@dataclass(frozen=True)
class MidpointRule(Formula):
    order, is_implicit, splits_from = 2, True, 0.85

    def advance(self, f: RightHandSide, t: Any, h: Any, z: State) -> State:
        return 2 * f.implicit(stage_time(t, h, 1 / 2), z, h / 2) - z
