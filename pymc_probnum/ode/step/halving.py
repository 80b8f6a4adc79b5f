"""Splits a randomised step that is too long for its error estimate.

There the estimate changes as fast with the state as the step does, and the likelihood built on it
is confidently wrong. Such a step is blended into two half steps, each with its own noise, which
may be split in turn.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad, disconnected_type
from pytensor.graph import Apply, Variable
from pytensor.tensor import TensorVariable

from pymc_probnum.compiler import arrays, flow, ir
from pymc_probnum.compiler.arrays import Array
from pymc_probnum.compiler.functions import Body, Function, kept, like, shaped, spread, with_zeros
from pymc_probnum.compiler.lowering import GeneratedOp
from pymc_probnum.compiler.results import Carrier, room_for

from .difficulty import POWER, Difficulty

DEPTH = 4  # a step is halved at most this often
_BLEND = 1.6  # the split is complete at this multiple of the step at which it begins

type Graphs = list[TensorVariable]


def share_split(excess: TensorVariable) -> TensorVariable:
    """Rises smoothly from 0 to 1 once a step's `excess` passes 1."""
    x = pt.clip((excess ** (1 / POWER) - 1) / (_BLEND - 1), 0, 1)
    return x**3 * (10 + x * (6 * x - 15))


def either(
    inputs: Graphs, level: TensorVariable, above: Graphs, below: Graphs, known: Sequence[Any] = ()
) -> Graphs:
    """`below` if `level` is at most 1, else `above`; only the one is computed from `inputs`.

    `known` are parts of `below` that `level` has computed already. They are read again, but are
    differentiated only inside the branch, as they need not be finite if it is not taken.
    """
    above = [shaped(x, model.type.shape) for x, model in zip(above, below, strict=True)]
    branch = Branch(Outlined([*inputs, *known], above), Function([*inputs, *known], below))
    return branch(level, *inputs, *map(disconnected_grad, known), return_list=True)


def split(
    inputs: Graphs,
    whole: Graphs,
    difficulty: Difficulty,
    strength: TensorVariable,
    chained: Callable[[Graphs, Graphs], Graphs],
) -> Graphs:
    """What replaces the step `whole` where its excess passes 1.

    Args:
        inputs: `t, h, z`, then whatever else the step reads.
        whole: The new state, then any slopes.
        difficulty: The step's.
        strength: From 0, which leaves the step whole, to 1.
        chained: From two steps, to the one that they make together.
    """
    (t, h, z, *rest), halves = inputs, [*map(like, whole)]
    plain = Outlined(inputs, whole)(*inputs, return_list=True)
    excess, hopelessness = Outlined(inputs, [*difficulty])(*inputs)
    share = strength * share_split(excess)
    blend = [(1 - share) * a + share * b for a, b in zip(plain, halves, strict=True)]
    # Once it has no weight the whole step is left out, as it may not even be finite.
    joined = Branch(Function([*inputs, *halves], halves), Outlined([*inputs, *halves], blend))
    completion = disconnected_grad(pt.switch(strength < 1, 0.0, excess / _BLEND**POWER))

    fails = pt.switch((hopelessness > 1) & (strength >= 1), np.nan, 0.0)
    step = Outlined(inputs, [plain[0] + fails, *plain[1:]])
    for _ in range(DEPTH):
        first = step(t, h / 2, z, *rest, return_list=True)
        both = chained(first, step(t + h / 2, h / 2, first[0], *rest, return_list=True))
        parts = joined(completion, *inputs, *both, return_list=True)
        step = Outlined(inputs, either(inputs, excess, parts, plain))
    return parts


class Outlined(Function):
    """A function that is always called, never copied: it runs too seldom to repay compiling."""

    def body(self, used: Sequence[bool]) -> Body:
        return super().body(used)._replace(is_straight=False)

    @cached_property
    def adjoint(self) -> Function:
        plain = Function(self.inputs, self.outputs).adjoint
        return Outlined(plain.inputs, plain.outputs)


class Branch(GeneratedOp):
    """Calls `below` on the other inputs if the first is at most 1, and `above` if not, or NaN."""

    def __init__(self, above: Function, below: Function) -> None:
        self.above, self.below = above, below

    def make_node(self, level: Any, *inputs: Any) -> Apply:
        typed = [shaped(x, v.type.shape) for x, v in zip(inputs, self.below.inputs, strict=True)]
        return Apply(self, [shaped(level, ()), *typed], [*map(like, self.below.outputs)])

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[i > 0] * len(node.outputs) for i in range(len(node.inputs))]

    def pullback(self, inputs: list, outputs: list, cotangents: list) -> list[Variable]:
        dense = with_zeros(cotangents, outputs)
        adjoint = Branch(self.above.adjoint, self.below.adjoint)
        return [disconnected_type(), *adjoint(*inputs, *dense, return_list=True)]

    def lower(self, arguments: Sequence[Array], used: Sequence[bool]) -> list[Any]:
        level, *given = map(arrays.snapshot, arguments)
        is_above = ir.negate(ir.compare("le", arrays.scalar(level), 1.0))
        results = self._results(used)
        with flow.when(ir.in_any_lane(ir.negate(is_above))):
            for result, part in zip(
                results, kept(self.below.inline(given, used), used), strict=True
            ):
                result.assign(part)
        with flow.when(flow.rarely(ir.in_any_lane(is_above))):
            for result, part in zip(
                results, kept(self.above.lower(given, used), used), strict=True
            ):
                if ir.is_wide(is_above):
                    mixed = arrays.elementwise(partial(ir.select, is_above), part, result.block)
                    part = arrays.resolved(mixed)
                result.assign(part)
        return spread([result.read() for result in results], used)

    def _results(self, used: Sequence[bool]) -> list[Carrier]:
        shapes = [x.type.shape for x in kept(self.below.outputs, used)]
        capacities = self.above.body(used).capacities
        if any(n is not None for n in capacities):
            both = zip(capacities, self.below.body(used).capacities, strict=True)
            capacities = [*map(room_for, shapes, both)]
        return [*map(Carrier, shapes, capacities)]
