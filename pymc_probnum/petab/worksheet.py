"""All the arithmetic around the solves, as numbered cells that are filled from earlier cells.

A problem has thousands of small formulas for its initial values and observables. As PyTensor nodes
they would take minutes to compile. Here they are a table, which one small kernel runs through:
forwards for the values, and backwards for the gradient.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial, reduce
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType
from pytensor.graph import Variable
from pytensor.tensor import TensorVariable

from pymc_probnum.backends.kernel_op import KernelOp, Layout, export
from pymc_probnum.compiler import arrays, flow, ir, jit
from pymc_probnum.compiler.functions import Function, placeholder, pull_back, shaped
from pymc_probnum.compiler.memory import Block, table
from pymc_probnum.compiler.scalars import is_finite

from .formula import IDENTITIES, OPERATIONS, Evaluator, applied_to_tensors

type Cells = Any  # one cell's number, or an array of them

_NAMES = [*OPERATIONS]
_NUMBER, _INPUT = -2, -1  # in place of an operation's position, so that these cells sort first
_WIDTH = 3  # the most operands


class Worksheet:
    """Its methods take and give cells, and broadcast arrays of them."""

    def __init__(self) -> None:
        self._rows: list[Sequence[int]] = []  # for each cell, its operation and operands
        self._known: dict[tuple, int] = {}
        self._numbers: dict[int, float] = {}
        self._inputs: dict[TensorVariable, np.ndarray] = {}

    def _cell(self, *row: int) -> int:
        if (cell := self._known.setdefault(row, len(self._rows))) == len(self._rows):
            self._rows.append(row)
        return cell

    def _leaves(self, kind: int, n: int) -> np.ndarray:
        cells = np.arange(n) + len(self._rows)
        self._rows += [(kind, cell, cell, cell) for cell in cells.tolist()]
        return cells

    def number(self, value: float) -> int:
        if (value,) not in self._known:
            self._known[value,] = cell = int(self._leaves(_NUMBER, 1)[0])
            self._numbers[cell] = value
        return self._known[value,]

    def read(self, tensor: TensorVariable, shape: tuple[int, ...]) -> np.ndarray:
        """Cells that hold a tensor's entries."""
        self._inputs[tensor] = self._leaves(_INPUT, math.prod(shape)).reshape(shape)
        return self._inputs[tensor]

    def apply(self, operation: str, *operands: Cells) -> Cells:
        if operation in IDENTITIES and len(operands) != 2:
            return reduce(partial(self.apply, operation), operands)
        row = (_NAMES.index(operation), *operands, *[operands[0]] * (_WIDTH - len(operands)))
        if not any(isinstance(x, np.ndarray) for x in operands):
            return self._cell(*row)
        return np.array([*map(self._cell, *(x.tolist() for x in np.broadcast_arrays(*row)))])

    def evaluator(self, given: Any, definitions: Any = None) -> Evaluator:
        return Evaluator(given, definitions, self.apply, self.number)

    def tensors(self, *wanted: np.ndarray) -> list[TensorVariable]:
        """The values of these cells, by one Op that fills only the cells which they need."""
        if not all(cells.size for cells in wanted):
            rest = iter(self.tensors(*(cells for cells in wanted if cells.size)))
            return [next(rest) if cells.size else pt.zeros(cells.shape) for cells in wanted]
        outputs = np.concatenate([cells.ravel() for cells in wanted]).astype(int)
        needed = np.array(self._needed(outputs.tolist()), int)
        rows = np.array([self._rows[cell] for cell in needed], int).reshape(-1, 1 + _WIDTH)
        inputs = {x: cells for x, cells in self._inputs.items() if np.isin(cells, needed).any()}
        inputs = inputs or {pt.constant(0.0, dtype="float64"): self._leaves(_INPUT, 1).reshape(())}
        numbers, is_computed = needed[rows[:, 0] == _NUMBER], rows[:, 0] >= 0
        order = np.concatenate([*map(np.ravel, inputs.values()), numbers, needed[is_computed]])
        place = np.zeros(len(self._rows), int)
        place[order] = np.arange(len(order))
        steps = np.column_stack([rows[is_computed, 0], place[rows[is_computed, 1:]]])
        plan = SheetPlan(
            inputs=tuple(cells.shape for cells in inputs.values()),
            outputs=tuple(cells.shape for cells in wanted),
            numbers=np.array([self._numbers[cell] for cell in numbers], float).tobytes(),
            steps=steps.astype(float).tobytes(),
            results=place[outputs].astype(float).tobytes(),
        )
        return FillSheet(plan)(*inputs, return_list=True)

    def _needed(self, cells: list[int]) -> list[int]:
        found: set[int] = set()
        while cells:
            if (cell := cells.pop()) not in found:
                found.add(cell)
                cells += self._rows[cell][1:]
        return sorted(found)


@dataclass(frozen=True, repr=False)
class SheetPlan:
    """The cells hold the inputs, then the `numbers`, then what each of the `steps` gives.

    Attributes:
        steps: Rows of an operation's position and its operands' cells.
        results: The cell of each entry of the outputs.
    """

    inputs: tuple[Layout, ...]
    outputs: tuple[Layout, ...]
    numbers: bytes
    steps: bytes
    results: bytes


class _SheetOp(KernelOp):
    __props__ = ("plan",)

    def __init__(self, plan: SheetPlan) -> None:
        self.plan = plan

    def __str__(self) -> str:
        return type(self).__name__

    def kernel(self, inputs: tuple[Layout, ...]) -> int:
        return _kernel(self)


class FillSheet(_SheetOp):
    """From a plan's inputs to its outputs."""

    def layouts(self, shapes: Sequence[Any]) -> tuple[list[Layout], list[Layout]]:
        return [*self.plan.inputs], [*self.plan.outputs]

    def pullback(self, inputs: list, outputs: list, cotangents: list) -> list[Variable]:
        given = [
            pt.zeros(shape) if isinstance(x.type, DisconnectedType) else x
            for x, shape in zip(cotangents, self.plan.outputs, strict=True)
        ]
        return SheetAdjoint(self.plan)(*inputs, *given, return_list=True)

    def write(self, *blocks: Block) -> None:
        n_inputs = len(self.plan.inputs)
        writer = _SheetWriter(self.plan, blocks[:n_inputs])
        for block, results in writer.with_results(blocks[n_inputs:]):
            for i in flow.count(block.shape[0]):
                block[i] = writer.cells.at(ir.index(results.at(i)))


class SheetAdjoint(_SheetOp):
    """From a plan's inputs and its outputs' cotangents, to the inputs' gradients."""

    def layouts(self, shapes: Sequence[Any]) -> tuple[list[Layout], list[Layout]]:
        return [*self.plan.inputs, *self.plan.outputs], [*self.plan.inputs]

    def pullback(self, inputs: list, outputs: list, cotangents: list) -> list[Variable]:
        raise NotImplementedError(
            "The second derivative of a PEtab model is not implemented. For a Hessian, take finite "
            "differences of the gradient."
        )

    def write(self, *blocks: Block) -> None:
        n_inputs = len(self.plan.inputs)
        writer = _SheetWriter(self.plan, blocks[:n_inputs])
        bars = arrays.copied(np.zeros(writer.cells.shape))
        for block, results in writer.with_results(blocks[n_inputs:-n_inputs]):
            for i in flow.count(block.shape[0]):
                cell = ir.index(results.at(i))
                bars[cell] = bars.at(cell) + block.at(i)
        writer.pull_back(bars)
        for block, part in _alongside(blocks[-n_inputs:], bars):
            arrays.assign(block, part)


@cache
def _kernel(op: FillSheet | SheetAdjoint) -> int:
    module = ir.Module()
    export(module, "sheet", *op.layouts(()), op.write)
    return jit.load(module)["sheet"]


def _alongside(blocks: Sequence[Block], memory: Block) -> list[tuple[Block, Block]]:
    """Each block as a vector, with its stretch of `memory` if they lay there end to end."""
    pairs, start = [], 0
    for block in blocks:
        if size := math.prod(block.shape):
            pairs.append(
                (Block.over(block.pointer, (size,)), Block.over(memory[start].pointer, (size,)))
            )
        start += size
    return pairs


@cache
def _function(name: str) -> Function:
    """Of three operands, of which it may read fewer: its value, and its slope in each."""
    operands = [placeholder() for _ in range(_WIDTH)]
    value = applied_to_tensors(name, *operands[: _arity(name)])
    slopes = pull_back({value: pt.constant(1.0, dtype="float64")}, operands)
    return Function(operands, [shaped(x, ()) for x in (value, *slopes)])


def _arity(name: str) -> int:
    return _WIDTH if name == "where" else getattr(np, name).nin


class _SheetWriter:
    """Writes the code that fills the cells."""

    def __init__(self, plan: SheetPlan, inputs: Sequence[Block]) -> None:
        numbers, steps = np.frombuffer(plan.numbers), np.frombuffer(plan.steps).reshape(-1, 4)
        self.plan, self.steps = plan, table(steps)
        self.operations = sorted(set(steps[:, 0].astype(int).tolist()))
        self.first = sum(math.prod(block.shape) for block in inputs) + len(numbers)
        self.cells = Block.new((self.first + len(steps),))
        for block, part in _alongside([*inputs, table(numbers)], self.cells):
            arrays.assign(part, block)
        for i in flow.count(len(steps)):
            for function, _, operands in self._cases(i):
                self.cells[self.first + i] = arrays.scalar(function.evaluate(*operands))

    def with_results(self, blocks: Sequence[Block]) -> list[tuple[Block, Block]]:
        return _alongside(blocks, table(np.frombuffer(self.plan.results)))

    def _cases(self, step: Any) -> Any:
        """Inside a branch for each operation: its function, and its operands' cells and values."""
        code, *places = (ir.index(self.steps.at(step, j)) for j in range(1 + _WIDTH))
        for operation in self.operations:
            with flow.when(ir.compare("eq", code, operation)):
                name = _NAMES[operation]
                yield _function(name), places[: _arity(name)], [self.cells[x] for x in places]

    def pull_back(self, bars: Block) -> None:
        """As in a right-hand side, an infinite slope counts as zero. So does a branch not taken."""
        n_steps = self.steps.shape[0]
        for j in flow.count(n_steps):
            bar = bars.at(self.first + (i := n_steps - 1 - j))
            with flow.when(~ir.compare("eq", bar, 0.0)):
                for function, places, operands in self._cases(i):
                    used = [False, *(k < len(places) for k in range(_WIDTH))]
                    for place, slope in zip(
                        places, function.lower(operands, used)[1:], strict=False
                    ):
                        slope = arrays.scalar(slope)
                        bars[place] = bars.at(place) + ir.select(is_finite(slope), slope, 0.0) * bar
