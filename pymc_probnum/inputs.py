"""What users pass, turned into tensors, or into an error that names the argument."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pymc.distributions.distribution import support_point
from pymc.pytensorf import rvs_in_graph, toposort_replace
from pytensor.compile.mode import Mode
from pytensor.graph import Constant, FunctionGraph, Variable, ancestors
from pytensor.graph.replace import graph_replace
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import explicit_graph_inputs
from pytensor.tensor import TensorVariable
from pytensor.xtensor.type import XTensorVariable

from pymc_probnum.coercion import as_array


def is_symbolic(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(is_symbolic(entry) for entry in value)
    return isinstance(value, Variable)


def as_tensor(value: Any, name: str) -> TensorVariable:
    """Return numbers, a tensor, or nested lists of both, as one float64 tensor."""
    if not is_symbolic(value):
        return pt.constant(as_array(value, name), dtype="float64")
    if isinstance(value, XTensorVariable):
        value = value.values
    if isinstance(value, list | tuple):
        return pt.stack([as_tensor(entry, name) for entry in value])
    return pt.as_tensor(value).astype("float64")


def is_fixed(tensor: Variable) -> bool:
    """Whether `tensor` depends on constants alone, so that neither sampling nor data move it."""
    return all(var.owner is not None or isinstance(var, Constant) for var in ancestors([tensor]))


def _at_point(tensor: TensorVariable, point: Mapping[str, Any]) -> TensorVariable:
    named = [var for var in ancestors([tensor]) if var.name is not None and var.name in point]
    values = {var: pt.constant(np.asarray(point[var.name], var.dtype)) for var in named}
    tensor = graph_replace(tensor, values, strict=False) if values else tensor
    if missing := sorted(str(rv.name) for rv in rvs_in_graph(tensor) if rv.name):
        raise ValueError(
            f"`point` has no value for {', '.join(missing)}. Give each variable under its own "
            "name, on its own scale (not a transformed one such as `sigma_log__`)."
        )
    return tensor


def current_value(
    tensor: TensorVariable, point: Mapping[str, Any] | None = None
) -> np.ndarray | None:
    """Evaluate `tensor` with today's data, at `point` or else at the prior's support point.

    Returns None for a tensor that depends on an input with no value.
    """
    if point is not None:
        tensor = _at_point(tensor, point)
    if isinstance(tensor, Constant):
        return np.asarray(tensor.data)
    graph = FunctionGraph(outputs=[tensor], clone=True)
    while variables := rvs_in_graph(graph.outputs):
        centres = [(rv, rv.type.filter_variable(support_point(rv))) for rv in variables]
        toposort_replace(graph, centres, reverse=True)
    if list(explicit_graph_inputs(graph.outputs)):
        return None
    return np.asarray(pytensor.function([], graph.outputs[0], mode=Mode("py", None))())


def current_shape(tensor: TensorVariable) -> tuple[int, ...] | None:
    """The shape that `tensor` has with today's data and dims, if that can be known."""
    if None not in tensor.type.shape:
        return tuple(tensor.type.shape)
    # Inferring the shape first spares running the graph, which may hold a solve.
    shape = current_value(
        rewrite_graph(
            tensor.shape, include=("lower_xtensor", "ShapeOpt", "canonicalize"), clone=True
        )
    )
    return None if shape is None else tuple(int(length) for length in shape)
