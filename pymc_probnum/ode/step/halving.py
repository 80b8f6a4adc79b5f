"""Splits a randomised step that nears its method's stability limit.

There the error estimate is no longer valid: it changes as fast with the state as the step does,
and the likelihood built on it is confidently wrong. Such a step is blended into two half steps,
each with its own noise, which may be split in turn.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import pytensor.tensor as pt
from pytensor.gradient import disconnected_type
from pytensor.graph import Apply, Variable
from pytensor.tensor import TensorVariable

from pymc_probnum.compiler import arrays, flow, ir
from pymc_probnum.compiler.arrays import Array
from pymc_probnum.compiler.functions import Function, like, shaped, with_zeros
from pymc_probnum.compiler.lowering import GeneratedOp
from pymc_probnum.compiler.memory import Block

from .vector_field import VectorField

DEPTH = 3  # a step is halved at most this often
_BLEND = 1.6  # the split is complete at this multiple of the stiffness at which it begins
_JACOBIAN_UP_TO = 16  # states

type Graphs = list[TensorVariable]


def stiffness(
    f: VectorField, t: Any, h: Any, z: TensorVariable, probe: TensorVariable
) -> TensorVariable:
    """About the fourth power of `h` times the Jacobian's largest eigenvalue.

    For a small system it does not depend on the states' units. For a large one, whose Jacobian
    would be dear, it is measured along `probe`.
    """
    if z.type.shape[0] <= _JACOBIAN_UP_TO:
        jacobian = f.function.jacobian(1)(t, z, *f.parameters)
        return h**4 * ((jacobian * jacobian.T) ** 2).sum()
    response = f.function.adjoint(t, z, *f.parameters, probe, return_list=True)[1]
    return h**4 * ((response**2).sum() / ((probe**2).sum() + 1e-150)) ** 2


def share_split(excess: TensorVariable) -> TensorVariable:
    """Rises smoothly from 0 to 1 as `stiffness`, relative to where splitting begins, passes 1."""
    x = pt.clip((pt.sqrt(pt.sqrt(excess)) - 1) / (_BLEND - 1), 0, 1)
    return x**3 * (10 + x * (6 * x - 15))


def either(inputs: Graphs, excess: TensorVariable, above: Graphs, below: Graphs) -> Graphs:
    """`above` if `excess` passes 1, else `below`; only the one is computed. All read `inputs`."""
    above = [shaped(x, model.type.shape) for x, model in zip(above, below, strict=True)]
    branch = Branch(Outlined(inputs, above), Function(inputs, below))
    return branch(excess, *inputs, return_list=True)


def split(
    inputs: Graphs,
    whole: Graphs,
    excess: TensorVariable,
    strength: TensorVariable,
    chained: Callable[[Graphs, Graphs], Graphs],
) -> Graphs:
    """What replaces the step `whole` where `excess` passes 1.

    Args:
        inputs: `t, h, z`, then whatever else the step reads.
        whole: The new state, then any slopes.
        excess: The step's `stiffness`, relative to where splitting begins.
        strength: From 0, which leaves the step whole, to 1.
        chained: From two steps, to the one that they make together.
    """
    (t, h, z, *rest), share = inputs, strength * share_split(excess)
    step = plain = Outlined(inputs, whole)
    measures = Outlined(inputs, [excess, share])
    excess, share = measures(*inputs)
    for _ in range(DEPTH):
        first = step(t, h / 2, z, *rest, return_list=True)
        halves = chained(first, step(t + h / 2, h / 2, first[0], *rest, return_list=True))
        # Far past the limit a whole step may not be finite, so it shrinks once it has no weight.
        unsplit = plain(t, pt.switch(share < 1, h, h / 2**DEPTH), z, *rest, return_list=True)
        blend = [(1 - share) * a + share * b for a, b in zip(unsplit, halves, strict=True)]
        step = Outlined(inputs, either(inputs, excess, blend, plain(*inputs, return_list=True)))
    return blend


class Outlined(Function):
    """A function that is always called, never copied: it runs too seldom to repay compiling."""

    def routine(self, used: Sequence[bool]) -> tuple[ir.Routine, bool]:
        return super().routine(used)[0], False

    @cached_property
    def adjoint(self) -> Function:
        plain = Function(self.inputs, self.outputs).adjoint
        return Outlined(plain.inputs, plain.outputs)


class Branch(GeneratedOp):
    """Calls `above` if its first input exceeds 1, and otherwise `below`, on the other inputs."""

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
        is_above = ir.compare("gt", arrays.scalar(level), 1.0)
        results = {i: Block.new(x.type.shape) for i, x in enumerate(self.below.outputs) if used[i]}
        with flow.when(ir.in_any_lane(ir.negate(is_above))):
            parts = self.below.inline(given, used)
            for i, result in results.items():
                arrays.assign(result, parts[i])
        with flow.when(flow.rarely(ir.in_any_lane(is_above))):
            parts = self.above.lower(given, used)
            for i, result in results.items():
                if ir.is_wide(is_above):
                    parts[i] = arrays.resolved(
                        arrays.elementwise(lambda a, b: ir.select(is_above, a, b), parts[i], result)
                    )
                arrays.assign(result, parts[i])
        return [arrays.snapshot(results[i]) if keep else None for i, keep in enumerate(used)]
