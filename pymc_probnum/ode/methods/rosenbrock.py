"""A linearly implicit formula."""

from dataclasses import dataclass
from typing import Any

from . import bezier, tableaus
from .formula import Attempt, EmbeddedFormula, RightHandSide, State, combine, stage_time

_CHECKED_SHARE = 0.4  # off the middle, where the interpolant's error can vanish by symmetry


@dataclass(frozen=True)
class Rodas5P(EmbeddedFormula):
    order, is_implicit, damps_stiffness = 5, True, True

    def attempt(self, f: RightHandSide, t: Any, h: Any, z: State, slope: State) -> Attempt:
        gamma, start = tableaus.RODAS_GAMMA, stage_time(t, h, 0)
        resolvent, drift = f.resolvent(start, z, gamma * h), f.time_derivative(start, z)
        points: list[State] = []
        changes: list[State] = []
        momenta: list[State] = []
        for a, coupling, c, d in zip(
            tableaus.RODAS_A,
            tableaus.RODAS_COUPLING,
            tableaus.RODAS_C,
            tableaus.RODAS_D,
            strict=True,
        ):
            points.append(combine(z, 1, a, changes))
            here = f(stage_time(t, h, c), points[-1]) if changes else slope
            earlier = combine(drift * (gamma * d * h * h), gamma, coupling, momenta)
            changes.append(resolvent(earlier + here * (gamma * h)))
            momenta.append(f.times_mass(changes[-1]))
        result = points[-1] + changes[-1]

        degree, chord = len(tableaus.RODAS_DENSE) + 1, result - z
        offsets = [
            combine(chord * (i / degree), 1, row, changes)
            for i, row in enumerate(tableaus.RODAS_DENSE, 1)
        ]
        # A stiff component is right at the step's end however long the step, but not inside it.
        # There its error is the interpolant's defect, passed through the resolvent.
        inside = combine(z, 1, bezier.point(degree, _CHECKED_SHARE)[1:], [*offsets, chord])
        motion = combine(None, 1, bezier.velocity(degree, _CHECKED_SHARE)[1:], [*offsets, chord])
        defect = f(stage_time(t, h, _CHECKED_SHARE), inside) * h - f.times_mass(motion)
        return Attempt(
            path=[z, *(z + offset for offset in offsets), result],
            slope=f(stage_time(t, h, 1), result),
            errors=[changes[-1], resolvent(defect * gamma)],
            stages=[*points[1:], *changes, *resolvent.factors],
            response=lambda push: resolvent.of_state(h * push),
        )
