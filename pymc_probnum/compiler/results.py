"""Memory that carries an array out of a routine, a branch or a loop.

The gradient of a look-up in a table has few entries. They travel as a list, so that a step costs
no more for a longer table.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from . import arrays, ir
from .array_kinds import Array, Scattered, is_small
from .flow import Variable
from .ir import Value, active
from .memory import Block, Shape


@dataclass(frozen=True, eq=False)
class _Positions(Block):
    """As many as the running code finds, and at most `capacity`."""

    capacity: int = 0


def n_terms(array: Array) -> int | None:
    """At most how many entries are not zero, if `array` shows that."""
    if arrays.is_zero(array):
        return 0
    if not (isinstance(array, Scattered) and arrays.is_zero(array.base)):
        return None
    return sum(
        at.capacity if isinstance(at, _Positions) else math.prod(at.shape) for at, _ in array.terms
    )


def room_for(shape: Shape, counts: Iterable[int | None]) -> int | None:
    """The `capacity` that holds an array with any of these `n_terms`, or None if no list pays."""
    most = max(math.inf if n is None else n for n in counts)
    pays = 4 * most < math.prod(shape) and not is_small(shape) and active().module.lanes == 1
    return int(most) if pays else None


class Carrier:
    """With a `capacity`, the memory holds a count, and then each term's position and value."""

    def __init__(self, shape: Shape, capacity: int | None, pointer: Value | None = None) -> None:
        self.block, self.capacity = Block.new(shape, pointer), capacity

    def assign(self, array: Array, accumulate: bool = False) -> None:
        if self.capacity is None:
            arrays.assign(self.block, array, accumulate)
            return
        memory = self.block.memory()
        n = Variable(ir.index(memory.at(0)) if accumulate else 0)
        for at, values in array.terms if isinstance(array, Scattered) else ():
            for position, value in arrays.pairs(at, values):
                memory[1 + 2 * n.value], memory[2 + 2 * n.value] = position, value
                n.value += 1
        memory[0] = n.value

    def read(self) -> Array:
        if self.capacity is None:
            return arrays.snapshot(self.block)
        zeros, memory = np.broadcast_to(0.0, self.block.shape), self.block.memory()
        if not self.capacity:
            return zeros
        shape = (ir.index(memory.at(0)),)
        positions = _Positions(memory[1].pointer, shape, (2,), capacity=self.capacity)
        return Scattered(zeros, [(positions, Block(memory[2].pointer, shape, (2,)))])
