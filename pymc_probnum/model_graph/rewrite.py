"""Substitution in a model's graph, and the variables on which a graph depends."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import pymc as pm
import pytensor.tensor as pt
from pytensor.compile.ops import ViewOp
from pytensor.graph import Apply, Variable, ancestors, rewrite_graph
from pytensor.graph.traversal import toposort, walk
from pytensor.tensor import TensorVariable
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.xtensor.type import XTensorVariable

from pymc_probnum.forward import unlabelled

type Rule = Callable[[Apply], Sequence[Variable] | None]


def substituted(
    outputs: Iterable[Variable], replacements: Mapping[Variable, Variable]
) -> list[Variable]:
    """`outputs` with all `replacements` made at once. What depends on none is not copied."""
    return rebuilt(outputs, lambda node: None, replacements)


def rebuilt(
    outputs: Iterable[Variable], rule: Rule, replacements: Mapping[Variable, Variable]
) -> list[Variable]:
    """As `substituted`, while `rule` may give new outputs for each node on the way.

    It sees the nodes between `replacements` and `outputs`, with their inputs already rebuilt.
    """
    outputs, new = list(outputs), dict(replacements)
    for node in toposort(outputs, blockers=replacements):
        inputs, current = [new.get(x, x) for x in node.inputs], node
        if any(x is not old for x, old in zip(inputs, node.inputs, strict=True)):
            current = node.clone_with_new_inputs(inputs)
        for old, x in zip(node.outputs, rule(current) or current.outputs, strict=True):
            new.setdefault(old, x)
    return [new.get(x, x) for x in outputs]


def lowered(outputs: Iterable[Variable]) -> list[TensorVariable]:
    """A copy of `outputs` in which plain tensors do the work of `pymc.dims`.

    Not for a random graph: PyMC would no longer advance its generators.
    """

    def drop_view(node: Apply) -> list[Variable] | None:
        is_labelled_view = type(node.op) is ViewOp and isinstance(node.inputs[0], XTensorVariable)
        return node.inputs if is_labelled_view else None  # as pymc.dims.Deterministic makes

    outputs = rebuilt(map(unlabelled, outputs), drop_view, {})
    return rewrite_graph(outputs, include=("lower_xtensor",), clone=True)


def free_parents(model: pm.Model, outputs: Iterable[Variable]) -> list[Variable]:
    """The free variables that `outputs` read directly, in the model's order."""
    reached = set(ancestors(outputs, blockers=model.basic_RVs))
    return [rv for rv in model.free_RVs if rv in reached]


def random_parents(model: pm.Model, outputs: Iterable[Variable]) -> list[Variable]:
    """The free and observed variables whose values, not just shapes, `outputs` read directly."""
    variables = set(model.basic_RVs)

    def parents(var: Variable) -> list[Variable] | None:
        if var.owner is None or var in variables or isinstance(var.owner.op, Shape | Shape_i):
            return None
        return var.owner.inputs

    return [var for var in walk(outputs, parents) if var in variables]


def with_inputs(
    model: pm.Model, inputs: Sequence[Variable], outputs: Iterable[Variable]
) -> tuple[list[TensorVariable], list[TensorVariable]]:
    """A plain tensor for each of `inputs`, and `outputs` in terms of those, ready to compile.

    An observed variable stands for its data.
    """
    tensors = [pt.tensor(x.name, dtype=x.dtype, shape=x.type.shape) for x in inputs]
    replacements = {rv: model.rvs_to_values[rv] for rv in model.observed_RVs}
    replacements |= {x: x.type.filter_variable(t) for x, t in zip(inputs, tensors, strict=True)}
    return tensors, [*map(unlabelled, substituted(outputs, replacements))]
