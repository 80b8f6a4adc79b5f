"""What holds between jumps, from how each jump changes it.

The jumps' order can depend on parameters. A `cumsum` over all subjects would pass one subject's
rounding errors and NaNs on to the next.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from pytensor.gradient import disconnected_type
from pytensor.graph import Apply, Variable

from pymc_probnum.backends.kernel_op import KernelOp, Layout, export
from pymc_probnum.compiler import arrays, flow, ir, jit
from pymc_probnum.compiler.memory import Block
from pymc_probnum.ode.loop.subject import POSITION, SUBJECT


@cache
def _kernel(inputs: tuple[Layout, ...], backwards: bool) -> int:
    def body(queue: Block, changes: Block, totals: Block) -> None:
        n, subject = queue.shape[0], flow.Variable(np.nan)
        total = arrays.copied(np.zeros(changes.shape[1]))
        for i in flow.count(n):
            entry = queue[n - 1 - i if backwards else i]
            with flow.when(ir.compare("ne", entry.at(SUBJECT), subject.value)):
                arrays.assign(total, np.zeros(()))
                subject.value = entry.at(SUBJECT)
            position = ir.index(entry.at(POSITION))
            arrays.assign(totals[position], total)
            arrays.assign(total, changes[position], accumulate=True)

    export(module := ir.Module(), "sum", inputs, inputs[1:], body)
    return jit.load(module)["sum"]


class RunningTotal(KernelOp):
    """From a queue and each entry's row of changes, to the sum of its subject's earlier ones."""

    __props__ = ("backwards",)

    def __init__(self, backwards: bool = False) -> None:
        self.backwards = backwards

    def layouts(self, shapes: Sequence[Any]) -> tuple[list[Layout], list[Layout]]:
        changes = ("n", shapes[1][1])
        return [("n", 3), changes], [changes]

    def kernel(self, inputs: tuple[Layout, ...]) -> int:
        return _kernel(inputs, self.backwards)

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[False], [True]]

    def pullback(self, inputs: list, outputs: list, cotangents: list) -> list[Variable]:
        return [disconnected_type(), RunningTotal(not self.backwards)(inputs[0], cotangents[0])]
