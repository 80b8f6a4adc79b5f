"""Weights that read a Bezier curve off its control points. They work on any kind of number.

The curve lies within the hull of its control points, which bounds what happens inside a step.
"""

from collections.abc import Sequence
from typing import Any


def blossom(shares: Sequence[Any]) -> list[Any]:
    """The coefficients of `prod(1 - share + share * x)`, one for each control point."""
    weights: list[Any] = [1.0]
    for share in shares:
        stay, move = [*weights, 0.0], [0.0, *weights]
        weights = [(1 - share) * a + share * b for a, b in zip(stay, move, strict=True)]
    return weights


def point(degree: int, share: Any) -> list[Any]:
    """For the point at this share of the way."""
    return blossom([share] * degree)


def velocity(degree: int, share: Any) -> list[Any]:
    """For the derivative with respect to the share."""
    lower = point(degree - 1, share)
    return [degree * (b - a) for a, b in zip([*lower, 0.0], [0.0, *lower], strict=True)]


def section(degree: int, start: Any, stop: Any) -> list[list[Any]]:
    """For each control point of the part between two shares."""
    return [blossom([start] * (degree - i) + [stop] * i) for i in range(degree + 1)]
