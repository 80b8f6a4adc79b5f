"""The forms that an array takes in generated code, and the checks on their shapes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, zip_longest
from typing import Any

import numpy as np

from .ir import active
from .memory import Block, Shape

type Array = np.ndarray | Block | Lazy | Pieces | Scattered

_MAX_SMALL_SIZE = 36
_ADVICE = "Check the shapes of the parameters and data that the function uses."


def is_small(shape: Shape, longest: int | None = None) -> bool:
    longest = longest or active().module.longest_small
    return math.prod(shape) <= _MAX_SMALL_SIZE and max(shape, default=0) <= longest


# Generated code checks no bounds but those of a computed index. These two checks make that safe.


def require_shape(shape: Shape, stated: Shape, what: Any) -> None:
    """`stated` may hold None for any length."""
    if len(shape) != len(stated) or any(
        m not in (n, None) for n, m in zip(shape, stated, strict=True)
    ):
        raise ValueError(f"{what} has shape {shape}, but {stated} is needed. {_ADVICE}")


def require_fit(shape: Shape, target: Shape) -> None:
    """An array of this shape must broadcast to `target`."""
    if any(n not in (1, m) for n, m in zip_longest(shape[::-1], target[::-1], fillvalue=1)):
        raise ValueError(f"An array of shape {shape} cannot fill one of shape {target}. {_ADVICE}")


@dataclass(frozen=True, eq=False)
class Lazy:
    """An elementwise result that is computed inside the loop of whatever reads it."""

    shape: Shape
    function: Callable[..., Any]
    operands: Sequence[Any]

    def at(self, *position: Any) -> Any:
        return self.function(*(entry_of(operand, position) for operand in self.operands))


@dataclass(frozen=True, eq=False)
class Pieces:
    """Vectors end to end. A loop over them splits at the joints, so a shift needs no copy."""

    parts: Sequence[Array]

    @property
    def joints(self) -> list[int]:
        return list(accumulate((part.shape[0] for part in self.parts), initial=0))

    @property
    def shape(self) -> Shape:
        return (self.joints[-1],)


@dataclass(frozen=True, eq=False)
class Scattered:
    """`base`, plus values added at flat positions. This is what the gradient of indexing is."""

    base: Array
    terms: list[tuple[Array, Array]]

    @property
    def shape(self) -> Shape:
        return self.base.shape


def entry_of(operand: Any, position: Sequence[Any]) -> Any:
    if not isinstance(operand, Block | Lazy):
        return operand
    trailing = position[len(position) - len(operand.shape) :]
    return operand.at(*(0 if n == 1 else i for i, n in zip(trailing, operand.shape, strict=True)))
