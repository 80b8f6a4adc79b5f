"""What the forward sweep leaves for the gradient: one record for each thing it did."""

import math
from collections.abc import Collection, Mapping, Sequence
from enum import IntEnum
from typing import Any

from pymc_probnum.compiler import ir
from pymc_probnum.compiler.arrays import assign, resolved
from pymc_probnum.compiler.ir import INDEX, REAL, Value
from pymc_probnum.compiler.memory import Block
from pymc_probnum.ode.step.graphs import Shapes, StepGraphs

# Crossings at one instant each need a record. They get this many doubles, or this many records.
_COINCIDENT_ROOM, _FEWEST_COINCIDENT = 2**27, 256
_TIMES = ("t0", "row_times", "jump_times", "restart_times")


class Record(IntEnum):
    """The first five are steps, named after what ended them."""

    TO_NODE = 0
    TO_CROSSING = 1
    TO_JUMP = 2
    TO_RESTART = 3
    INSIDE_CELL = 4  # where the error control, an output or a rank ended it
    READ = 5
    JUMP = 6
    RESTART = 7
    CROSSING = 8
    START = 9
    FAIL = 10
    ABANDON = 11  # the records back to the last START are void
    PROJECT = 12  # onto the algebraic constraints
    RUN_OUT = 13  # of the entry `index`


def moves_crossings(graphs: StepGraphs, wanted: Collection[str]) -> bool:
    """Whether an input whose gradient is wanted can change when a crossing happens."""
    equation, program = graphs.equation, graphs.program
    # The smoother sees crossings only through the filter's own saltation matrix.
    if not equation.n_modes or program.smooth:
        return False
    names = [x.name for x in program.equation_inputs]
    return equation.watches_state or any(
        name in wanted and equation.gaps.reads(position) for position, name in enumerate(names, 3)
    )


def moves_times(graphs: StepGraphs, wanted: Collection[str]) -> bool:
    """The same for any start or end of a step."""
    return moves_crossings(graphs, wanted) or any(name in wanted for name in _TIMES)


def _aligned(start: int, size: int) -> int:
    """Vector instructions are faster on a long array if it begins a cache line."""
    return math.ceil(start / ir.CACHE_LINE) * ir.CACHE_LINE if size > 2 * ir.CACHE_LINE else start


class Struct:
    """A layout in memory: named integers, then named reals, then named lists of arrays."""

    def __init__(
        self, integers: Sequence[str], reals: Sequence[str], arrays: Mapping[str, Shapes]
    ) -> None:
        self.scalars = dict.fromkeys(integers, INDEX) | dict.fromkeys(reals, REAL)
        self.arrays, self.size = arrays, len(self.scalars)
        self._starts: dict[str, list[int]] = {name: [] for name in arrays}
        for name, shapes in arrays.items():
            for size in map(math.prod, shapes):
                self._starts[name].append(start := _aligned(self.size, size))
                self.size = start + size

    def _field(self, pointer: Value, name: str) -> Value:
        return ir.offset(pointer, list(self.scalars).index(name))

    def get(self, pointer: Value, name: str) -> Value:
        return ir.load(self._field(pointer, name), self.scalars[name])

    def blocks(self, pointer: Value, name: str) -> list[Block]:
        pairs = zip(self._starts[name], self.arrays[name], strict=True)
        return [Block.over(ir.offset(pointer, start), shape) for start, shape in pairs]

    def put(self, pointer: Value, **values: Any) -> None:
        for name, value in values.items():
            if name in self.scalars:
                convert = ir.index if self.scalars[name] == INDEX else ir.real
                ir.store(self._field(pointer, name), convert(value))
            else:
                for block, array in zip(self.blocks(pointer, name), value, strict=False):
                    if array is not None:
                        assign(block, array if block.shape == array.shape else resolved(array))


class TapeLayout:
    """Every record begins alike, with the state and the modes as they were before it.

    Attributes:
        record: Its `index` is a place in a queue. The step control adds `integers` and `reals`.
        crossing: Its `index` is the gap that closed. It also holds the new modes, the state that
            was `reached` before any reset, and the `approach`: what tells how fast that moved.
        size: That of each record, in doubles.
        max_coincident: How many crossings can happen at one instant; more fail the solve.
        reserve: How many records one pass of the loop can write.
    """

    def __init__(
        self, graphs: StepGraphs, integers: Sequence[str], reals: Sequence[str], approach: Shapes
    ) -> None:
        n_modes = graphs.equation.n_modes
        integers, reals = ("kind", "subject", "index", *integers), ("t", "h", *reals)
        integers += ("jump",) if graphs.program.held else ()
        before: dict[str, Shapes] = {"state": graphs.state_shapes, "modes": [(n_modes,)]}
        stages = [stage.type.shape for stage in graphs.stages]
        self.record = Struct(
            integers, reals, {**before, "stages": stages, "reading": graphs.reading_stages}
        )
        further = {"after": before["modes"], "reached": before["state"][:1], "approach": approach}
        self.crossing = Struct(
            integers, (*reals, "start", "is_first", "is_timed"), {**before, **further}
        )
        size = max(self.record.size, self.crossing.size if n_modes else 0)
        self.size = _aligned(size, graphs.program.n_states)
        self.max_coincident = max(_COINCIDENT_ROOM // self.size, _FEWEST_COINCIDENT)
        self.reserve = 4 + min(n_modes, self.max_coincident)
