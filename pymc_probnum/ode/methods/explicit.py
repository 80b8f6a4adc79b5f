"""Explicit Runge-Kutta formulas."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from . import bezier
from .formula import (
    Attempt,
    EmbeddedFormula,
    Formula,
    LocalError,
    RightHandSide,
    State,
    combine,
    stage_time,
)
from .tableaus import Tableau


def _stages(
    tableau: Tableau, f: RightHandSide, t: Any, h: Any, z: State, slope: State | None = None
) -> tuple[list[State], list[State]]:
    """Each stage's state and slope."""
    points, slopes = [z], [f(stage_time(t, h, 0), z) if slope is None else slope]
    for row, share in zip(tableau.a[1:], tableau.c[1:], strict=True):
        points.append(combine(z, h, row, slopes))
        slopes.append(f(stage_time(t, h, share), points[-1]))
    return points, slopes


@dataclass(frozen=True)
class RungeKutta(Formula):
    """An explicit formula on a fixed grid.

    Attributes:
        better: Of a higher order. A step of it costs about what doubling does, and misses less.
        next_weights: Of the slopes of `better`, then of this formula's, that make the next term.
    """

    tableau: Tableau
    order: int
    splits_from: float | None = None
    better: Tableau | None = None
    next_weights: tuple[float, ...] = ()

    def advance(self, f: RightHandSide, t: Any, h: Any, z: State) -> State:
        return combine(z, h, self.tableau.b, _stages(self.tableau, f, t, h, z)[1])

    def local_error(self, f: RightHandSide, t: Any, h: Any, z: State, result: State) -> LocalError:
        if self.better is None:
            return super().local_error(f, t, h, z, result)
        slopes = [*_stages(self.better, f, t, h, z)[1], *_stages(self.tableau, f, t, h, z)[1]]
        weights = [*self.better.b, *(-weight for weight in self.tableau.b)]
        return LocalError(*(combine(None, h, w, slopes) for w in (weights, self.next_weights)))


@dataclass(frozen=True)
class EmbeddedRungeKutta(EmbeddedFormula):
    """A pair whose last two stages lie at the step's end, and the last of them on its result."""

    tableau: Tableau
    order: int

    def local_error(self, f: RightHandSide, t: Any, h: Any, z: State, result: State) -> LocalError:
        # At so high an order the correction misses little, and a step may end near the stability
        # limit, which noise of the full size would pass.
        error = super().local_error(f, t, h, z, result)
        return error._replace(next_term=error.next_term / 4)

    def attempt(self, f: RightHandSide, t: Any, h: Any, z: State, slope: State) -> Attempt:
        points, slopes = _stages(self.tableau, f, t, h, z, slope)
        result, degree = points[-1], len(self.tableau.dense) + 3
        path = [
            z,
            z + slope * (h / degree),
            *(combine(z, h, row, slopes) for row in self.tableau.dense),
            result + slopes[-1] * (-h / degree),
            result,
        ]
        return Attempt(
            path=path,
            slope=slopes[-1],
            errors=[combine(None, h, self.tableau.error, slopes)],
            stages=points[1:],
            response=lambda push: h * push,
            secant=(result - points[-2], slopes[-1] - slopes[-2]),
        )

    def refined_path(self, f: RightHandSide, t: Any, h: Any, path: list[State]) -> list[State]:
        """Of the formula's order in degree, with the equation's own slope at points inside.

        A slope read off the first curve errs as much as that curve does, but enters the new one
        times `h`. So outputs become as accurate as the steps' ends. The points are evenly spaced,
        which determines a curve of odd degree only.
        """
        z, result, first, degree = path[0], path[-1], len(path) - 1, self.order
        offsets = [point - z for point in path[1:]]
        shares = np.linspace(0, 1, degree - 1)[1:-1].tolist()
        slopes = [
            f(stage_time(t, h, share), combine(z, 1, bezier.point(first, share)[1:], offsets))
            for share in shares
        ]
        # The two points at either end keep the state and the slope there; the rest are unknown.
        shrink = first / degree
        known = [offsets[0] * shrink, offsets[-1] + (path[-2] - result) * shrink, offsets[-1]]
        velocities = np.array([bezier.velocity(degree, share) for share in shares])
        by_slope = np.linalg.inv(velocities[:, 2:-2])
        by_known = -by_slope @ velocities[:, [1, -2, -1]]
        inner = [
            z + combine(combine(None, 1, a, known), h, b, slopes)
            for a, b in zip(by_known.tolist(), by_slope.tolist(), strict=True)
        ]
        return [z, z + known[0], *inner, result + (path[-2] - result) * shrink, result]
