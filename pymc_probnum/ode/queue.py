"""Sorts rows or jumps into the order in which the time loop meets them."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from pytensor.gradient import disconnected_type
from pytensor.graph import Apply, Variable

from pymc_probnum.backends.kernel_op import KernelOp, Layout, export
from pymc_probnum.compiler import arrays, flow, ir, jit
from pymc_probnum.compiler.ir import compare
from pymc_probnum.compiler.memory import Block

_INPUTS: list[Layout] = [("n",), ("n",)]
_OUTPUTS: list[Layout] = [("n", 3)]


def _precedes(a: np.ndarray, b: np.ndarray) -> Any:
    """By member, then by time with NaN first, then by position."""
    earlier = a[0] < b[0]
    for x, y in ((a[2], b[2]), (a[1], b[1])):
        x, y = (ir.select(compare("eq", key, key), key, -float("inf")) for key in (x, y))
        earlier = (x < y) | (compare("eq", x, y) & earlier)
    return earlier


def _shell_sort(times: Block, members: Block, queue: Block) -> None:
    n, gap = times.shape[0], flow.Variable(0)
    for i in flow.count(n):
        queue[i, 0], queue[i, 1], queue[i, 2] = i, members.at(i), times.at(i)
    for i in flow.count(n, 1):
        with flow.when(_precedes(arrays.unrolled(queue[i]), arrays.unrolled(queue[i - 1]))):
            gap.value = n
    with flow.loop() as leave_if:
        leave_if(gap.value <= 1)
        gap.value = step = ir.index(ir.select(gap.value < 5, 1.0, gap.value * 0.45))
        for i in flow.count(n, step):
            entry, place = arrays.unrolled(queue[i]), flow.Variable(i)
            with flow.loop() as stop_if:
                stop_if(place.value < step)
                before = arrays.unrolled(queue[place.value - step])
                stop_if(~_precedes(entry, before))
                arrays.assign(queue[place.value], before)
                place.value -= step
            arrays.assign(queue[place.value], entry)


@cache
def _sorting_kernel() -> int:
    module = ir.Module()
    export(module, "sort", _INPUTS, _OUTPUTS, _shell_sort)
    return jit.load(module)["sort"]


class Queue(KernelOp):
    """From times and members, to sorted rows of (position, member, time)."""

    __props__ = ()

    def layouts(self, shapes: Sequence[Any]) -> tuple[list[Layout], list[Layout]]:
        return _INPUTS, _OUTPUTS

    def kernel(self, inputs: tuple[Layout, ...]) -> int:
        return _sorting_kernel()

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[False], [False]]

    def pullback(self, inputs: list, outputs: list, cotangents: list) -> list[Variable]:
        return [disconnected_type(), disconnected_type()]
