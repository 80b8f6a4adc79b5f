"""Implicit formulas with one stage, solved by Newton's method."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .formula import Formula, LocalError, RightHandSide, State, combine, stage_time

# Radau's rule of order 5, without its node at the end.
RADAU_NODES = (4 + np.array([-1, 1]) * 6**0.5) / 10
_WEIGHTS = (16 + np.array([-1, 1]) * 6**0.5) / 36

# With D = 1 / (1 - h J / 4), these multiples of D**4, D**3 and D**2 sum to exp((1 - node) h J), up
# to its square term. A stiff part is damped as the exact solution damps it.
_POWERS = np.array([4, 3, 2])
_TRANSPORT = np.linalg.solve(
    [_POWERS**0, _POWERS / 4, _POWERS * (_POWERS + 1) / 16], np.vander(1 - RADAU_NODES, 3, True).T
)
DEFECT_WEIGHTS = _TRANSPORT * _WEIGHTS


@dataclass(frozen=True)
class BackwardEulerRule(Formula):
    order, is_implicit, damps_stiffness, splits_from = 1, True, True, 0.38

    def advance(self, f: RightHandSide, t: Any, h: Any, z: State) -> State:
        return f.implicit(stage_time(t, h, 1), z, h)

    def local_error(self, f: RightHandSide, t: Any, h: Any, z: State, result: State) -> LocalError:
        """The straight line's defect, which is zero at the end, carried there and integrated."""

        def on_line(share: float) -> tuple[Any, State]:
            return stage_time(t, h, share), z + share * (result - z)

        defects = [h * f(*on_line(share)) - (result - z) for share in RADAU_NODES.tolist()]
        # The error's way to the end has its centre at 5/8 of the step.
        damped, error = f.resolvent(*on_line(5 / 8), h / 4), None
        for weights in DEFECT_WEIGHTS.tolist():
            error = damped(combine(error, 1, weights, defects))
        error = damped(error)
        # For a linear equation the defect falls straight to zero.
        bend = damped(damped(combine(None, 1, ([1, -1] / (1 - RADAU_NODES)).tolist(), defects)))
        return LocalError(error, 3 * (damped(error) - error), bend)


@dataclass(frozen=True)
class MidpointRule(Formula):
    order, is_implicit, splits_from = 2, True, 0.85

    def advance(self, f: RightHandSide, t: Any, h: Any, z: State) -> State:
        return 2 * f.implicit(stage_time(t, h, 1 / 2), z, h / 2) - z
