"""What the forward sweep leaves for the gradient: one record for each thing it did."""

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import Any

from pymc_probnum.compiler import ir
from pymc_probnum.compiler.arrays import Array, assign, resolved
from pymc_probnum.compiler.ir import INDEX, REAL, Value
from pymc_probnum.compiler.memory import Block


class Record(IntEnum):
    """A step is named after what ended it."""

    TO_NODE = 0
    TO_SWITCH = 1
    TO_JUMP = 2
    READ = 3
    START = 4
    FAIL = 5


class Struct:
    """A layout in memory: named scalars, then arrays."""

    def __init__(self, scalars: dict[str, str], shapes: Sequence[tuple[int, ...]]) -> None:
        self.scalars, self.shapes = scalars, shapes
        self.size = len(scalars) + sum(map(math.prod, shapes))

    def get(self, pointer: Value, name: str) -> Value:
        return ir.load(ir.offset(pointer, list(self.scalars).index(name)), self.scalars[name])

    def put(self, pointer: Value, arrays: Sequence[Array] = (), **scalars: Any) -> None:
        for name, value in scalars.items():
            convert = ir.index if self.scalars[name] == INDEX else ir.real
            ir.store(ir.offset(pointer, list(self.scalars).index(name)), convert(value))
        for block, array in zip(self.arrays(pointer), arrays, strict=False):
            assign(block, resolved(array))

    def arrays(self, pointer: Value) -> list[Block]:
        blocks, start = [], len(self.scalars)
        for shape in self.shapes:
            blocks.append(Block.over(ir.offset(pointer, start), shape))
            start += math.prod(shape)
        return blocks


def record_layout(shapes: Sequence[tuple[int, ...]]) -> Struct:
    """`index` is the place in "rows" or "jumps". The arrays are the state before the event, then
    the step's stages."""
    integers = dict.fromkeys(("event", "subject", "index", "cell"), INDEX)
    return Struct({**integers, "t": REAL, "h": REAL}, shapes)
