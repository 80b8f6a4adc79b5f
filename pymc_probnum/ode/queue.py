"""Sorts rows or jumps into the order in which the time loop meets them.

Times can be parameters, so this may run at every gradient. PyTensor's Numba sort is not stable.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from pytensor.gradient import disconnected_type
from pytensor.graph import Apply, Variable
from pytensor.tensor import TensorVariable

from pymc_probnum.backends.kernel_op import KernelOp, Layout, export
from pymc_probnum.compiler import arrays, flow, ir, jit
from pymc_probnum.compiler.ir import compare
from pymc_probnum.compiler.memory import Block
from pymc_probnum.compiler.scalars import absolute
from pymc_probnum.ode.methods.controls import TIME_RESOLUTION

from .schedule import Jumps, Schedule

_OUTPUTS: list[Layout] = [("n", 3)]

# Each gap of the sort is this share of the last, until they are short.
_GAP_SHARE, _SHORT_GAP = 0.45, 5


def _precedes(a: np.ndarray, b: np.ndarray, ranks: Block | None) -> Any:
    """By subject, then by time with NaN first, then by rank, then by position."""
    (a_position, *a_keys), (b_position, *b_keys) = a, b
    earlier = a_position < b_position
    if ranks is not None:
        # Rounding in a sum such as `time + lag` must not outweigh a rank.
        a_time, b_time = a_keys[-1], b_keys[-1]
        is_tie = absolute(a_time - b_time) < TIME_RESOLUTION * absolute(a_time)
        b_keys[-1] = ir.select(is_tie, a_time, b_time)
        a_keys.append(ranks.at(ir.index(a_position)))
        b_keys.append(ranks.at(ir.index(b_position)))
    for keys in reversed(list(zip(a_keys, b_keys, strict=True))):  # the weightiest comes last
        x, y = (ir.select(compare("eq", key, key), key, -math.inf) for key in keys)
        earlier = (x < y) | (compare("eq", x, y) & earlier)
    return earlier


def _shell_sort(times: Block, subjects: Block, *others: Block) -> None:
    *given, queue = others
    ranks = given[0] if given else None
    n, gap = times.shape[0], flow.Variable(0)
    for i in flow.count(n):
        queue[i, 0], queue[i, 1], queue[i, 2] = i, subjects.at(i), times.at(i)
    for i in flow.count(n, 1):  # rows that are already in order leave the gap at zero
        with flow.when(_precedes(arrays.unrolled(queue[i]), arrays.unrolled(queue[i - 1]), ranks)):
            gap.value = n
    with flow.loop() as leave_if:
        leave_if(gap.value <= 1)
        gap.value = step = ir.index(ir.select(gap.value < _SHORT_GAP, 1.0, gap.value * _GAP_SHARE))
        for i in flow.count(n, step):
            entry, place = arrays.unrolled(queue[i]), flow.Variable(i)
            with flow.loop() as stop_if:
                stop_if(place.value < step)
                before = arrays.unrolled(queue[place.value - step])
                stop_if(~_precedes(entry, before, ranks))
                arrays.assign(queue[place.value], before)
                place.value -= step
            arrays.assign(queue[place.value], entry)


@cache
def _sorting_kernel(inputs: tuple[Layout, ...]) -> int:
    module = ir.Module()
    export(module, "sort", inputs, _OUTPUTS, _shell_sort)
    return jit.load(module)["sort"]


class Queue(KernelOp):
    """From times, subjects and any ranks, to sorted rows of (position, subject, time)."""

    __props__ = ()

    def layouts(self, shapes: Sequence[Any]) -> tuple[list[Layout], list[Layout]]:
        return [("n",)] * len(shapes), _OUTPUTS

    def kernel(self, inputs: tuple[Layout, ...]) -> int:
        return _sorting_kernel(inputs)

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[False] for _ in node.inputs]

    def pullback(self, inputs: list, outputs: list, cotangents: list) -> list[Variable]:
        return [disconnected_type() for _ in inputs]


def queue_of(entries: Schedule | Jumps) -> TensorVariable:
    ranks = [] if entries.ranks is None else [entries.ranks]
    return Queue()(entries.times, entries.subjects, *ranks)
