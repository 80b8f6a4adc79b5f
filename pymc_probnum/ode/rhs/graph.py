"""What the passes over a right-hand side share."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import pytensor.tensor as pt
from pytensor import scalar as ps
from pytensor.graph import Apply, Variable, graph_replace
from pytensor.graph.traversal import graph_inputs, toposort, walk
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import TensorVariable, basic, subtensor
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Sum
from pytensor.tensor.shape import Reshape, SpecifyShape

from pymc_probnum.inputs import current_shape

type Rule = Callable[[Apply, list[Any]], Any]

# These turn from one level to another where their argument passes zero.
SATURATING = (ps.Sigmoid, ps.Tanh, ps.ArcTan, ps.Erf, ps.Erfc)

# These only add, pick and move entries.
ADDITIVE = (
    ps.Add,
    ps.Identity,
    ps.Second,
    ps.Cast,
    ps.Switch,
    Sum,
    DimShuffle,
    Reshape,
    SpecifyShape,
    CheckAndRaise,
    basic.Alloc,
    basic.Join,
    basic.MakeVector,
    subtensor.Subtensor,
    subtensor.AdvancedSubtensor,
    subtensor.IncSubtensor,
    subtensor.AdvancedIncSubtensor,
)


def operation(node: Apply) -> Any:
    """The node's Op, out of the wrapper that repeats it over an array."""
    if isinstance(node.op, Elemwise):
        return node.op.scalar_op
    return getattr(node.op, "core_op", node.op)


def is_real(var: Variable) -> bool:
    return getattr(var.type, "dtype", "").startswith("float")


def shape_of(var: TensorVariable) -> tuple[int, ...]:
    """That of a variable whose graph has inputs of static shape."""
    if None not in var.type.shape:
        return var.type.shape
    inputs = [x for x in graph_inputs([var]) if not hasattr(x, "data")]
    example = graph_replace(var, {x: pt.ones(x.type.shape, x.dtype) for x in inputs})
    return current_shape(example) or ()


class Moving:
    """The real variables that depend on `roots`, and so can change within a step."""

    def __init__(self, *roots: Variable) -> None:
        self._known: dict[Variable, bool] = dict.fromkeys(roots, True)

    def __contains__(self, var: Variable) -> bool:
        pending = [var]
        while pending:
            parents = pending[-1].owner.inputs if pending[-1].owner else []
            if pending[-1] in self._known:
                pending.pop()
            elif unknown := [x for x in parents if x not in self._known]:
                pending += unknown
            else:
                last = pending.pop()
                self._known[last] = is_real(last) and any(self._known[x] for x in parents)
        return self._known[var]

    def among(self, variables: Sequence[Variable]) -> list[int]:
        """The positions of those that move."""
        return [i for i, var in enumerate(variables) if var in self]

    def nodes(self, *outputs: Variable) -> Iterator[Apply]:
        """Those through which motion reaches `outputs`."""
        reached = walk(outputs, lambda var: var.owner.inputs if var.owner and var in self else None)
        return (var.owner for var in reached if var.owner and var in self)


class Substitution:
    """Copies of variables with some replaced. The copies share what the originals share.

    A replacement may be added later, before anything that reads it has been copied.
    """

    def __init__(self, replacements: Mapping[Variable, Variable]) -> None:
        self.copies = dict(replacements)

    def __call__(self, var: Variable) -> TensorVariable:
        for node in toposort([var], blockers=self.copies):
            inputs = [self.copies.get(x, x) for x in node.inputs]
            new = (
                node if inputs == node.inputs else node.clone_with_new_inputs(inputs, strict=False)
            )
            self.copies.update(zip(node.outputs, new.outputs, strict=True))
        return self.copies.get(var, var)


def rebuilt(outputs: Sequence[Variable], rule: Rule) -> list[TensorVariable]:
    """A copy of the graph, with what `rule` gives for a node in place of that node's output.

    The rule sees the old node and its new inputs, and gives None to keep the node.
    """
    new: dict[Variable, Variable] = {}
    for node in toposort(outputs):
        inputs, old = [new.get(var, var) for var in node.inputs], node.outputs[0]
        if (replacement := rule(node, inputs)) is not None:
            new[old] = old.type.filter_variable(replacement.astype(old.dtype))
        elif inputs != node.inputs:
            new.update(zip(node.outputs, node.op.make_node(*inputs).outputs, strict=True))
    return [new.get(var, var) for var in outputs]
