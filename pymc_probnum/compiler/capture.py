"""Separates a user's function from the model variables that it closes over."""

from collections.abc import Sequence
from dataclasses import dataclass

import pytensor.tensor as pt
from pytensor import scalar as ps
from pytensor.graph import Constant, Variable
from pytensor.graph.fg import FrozenFunctionGraph
from pytensor.graph.traversal import graph_inputs, toposort, walk
from pytensor.tensor import TensorVariable
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.subtensor import Subtensor
from pytensor.tensor.type import DenseTensorType

_ARITHMETIC = (ps.Add, ps.Sub, ps.Mul, ps.TrueDiv, ps.Neg, ps.Cast)


@dataclass(frozen=True)
class Captured:
    """A function as a hashable graph of its arguments, and then of the `parameters`."""

    graph: FrozenFunctionGraph
    parameters: list[TensorVariable]


def _is_cheap(var: Variable) -> bool:
    """Whether redoing `var` at every call costs less than passing it in."""
    if var.owner is None or var.name is not None:
        return False
    op = var.owner.op
    if isinstance(op, Elemwise):
        return isinstance(op.scalar_op, _ARITHMETIC) and all(var.type.broadcastable)
    if isinstance(op, Subtensor):
        return all(isinstance(index, Constant) for index in var.owner.inputs[1:])
    return isinstance(op, DimShuffle) or not isinstance(var.type, DenseTensorType)


def capture(arguments: Sequence[Variable], outputs: Sequence[Variable]) -> Captured:
    """Cut `outputs` loose. Work that does not depend on `arguments` stays outside, done once."""
    moving, variable = set(arguments), set()
    for node in toposort(outputs, blockers=arguments):
        if not moving.isdisjoint(node.inputs):
            moving.update(node.outputs)
        elif any(v in variable or not (v.owner or isinstance(v, Constant)) for v in node.inputs):
            variable.update(node.outputs)

    def is_parameter(var: Variable) -> bool:
        is_model_input = var.owner is None and not isinstance(var, Constant)
        return var not in moving and (is_model_input or var in variable) and not _is_cheap(var)

    reached = walk(outputs, lambda v: v.owner.inputs if v.owner and not is_parameter(v) else None)
    parameters = [var for var in reached if is_parameter(var)]
    for var in parameters:
        if not isinstance(var.type, DenseTensorType) or var.dtype.startswith("complex"):
            raise TypeError(
                f"The function uses {var}, of type {var.type}, but only real, dense tensors can "
                "vary. Make it a constant (a SciPy sparse matrix will do), or pass its entries."
            )
    # An expression that is written twice is one parameter.
    roots = [var for var in graph_inputs(parameters) if not isinstance(var, Constant)]
    forms = FrozenFunctionGraph.from_io(roots, parameters, dedup_nodes=True).outputs
    distinct = dict(zip(forms, parameters, strict=True))
    inner = {form: pt.tensor(dtype="float64", shape=form.type.shape) for form in distinct}
    whole = FrozenFunctionGraph.from_io([*arguments, *parameters], outputs)
    body = whole.bind([*arguments, *(inner[form].astype(form.type.dtype) for form in forms)])
    graph = FrozenFunctionGraph.from_io([*arguments, *inner.values()], body)
    return Captured(graph, [var.astype("float64") for var in distinct.values()])
