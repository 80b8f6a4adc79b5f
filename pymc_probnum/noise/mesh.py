"""The randomisation of a finite element mesh."""

from dataclasses import dataclass
from typing import Any

from .base import Noise, require_non_negative


@dataclass(frozen=True, eq=False)
class RandomMesh(Noise):
    """Abdulle and Garegnani's randomisation: each interior vertex moves at random.

    Every draw is a true finite element solution, on its own mesh. The draws scatter about as much
    as the error, but they share the method's bias, so `LocalErrorNoise` gives better coverage.

    Args:
        scale: At 1, a vertex is uniform in a box that reaches halfway across the thinnest element
            beside it. Beyond 1 an element may turn inside out, which gives NaN. May be a random
            variable.
        exponent: The moves shrink like `h**exponent`. At least 1.
    """

    scale: Any = 1
    exponent: float = 1

    def __post_init__(self) -> None:
        require_non_negative(scale=self.scale)
        if not self.exponent >= 1:
            raise ValueError(
                f"`exponent` is {self.exponent!r}, but must be at least 1, or vertices would "
                "overtake each other."
            )

    def size(self, n_states: int) -> int:
        raise TypeError(
            "RandomMesh randomises a Diffusion, not steps in time. Use LocalErrorNoise or "
            "AdditiveNoise."
        )
