"""The state inside an adaptive step."""

from dataclasses import dataclass
from typing import Any

from pymc_probnum.compiler.arrays import Array
from pymc_probnum.ode.methods import bezier

from .vectors import blend, scaled


@dataclass(frozen=True)
class DenseOutput:
    """The Bezier curve of a step of length `h`, read by the time since the step's start."""

    points: list[Array]
    h: Any

    @property
    def degree(self) -> int:
        return len(self.points) - 1

    def at(self, elapsed: Any) -> Array:
        return blend(bezier.point(self.degree, elapsed / self.h), self.points)

    def velocity(self, elapsed: Any) -> Array:
        weights = bezier.velocity(self.degree, elapsed / self.h)
        return scaled(1 / self.h, blend(weights, self.points, from_first=False))

    def section(self, start: Any, stop: Any) -> list[Array]:
        rows = bezier.section(self.degree, start / self.h, stop / self.h)
        return [blend(weights, self.points) for weights in rows]
