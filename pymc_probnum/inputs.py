"""What users pass, as tensors, and the values and shapes that those have today."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import xarray as xr
from pymc.data import MinibatchOp
from pymc.initial_point import make_initial_point_expression
from pymc.model.core import BlockModelAccess
from pytensor.compile.mode import Mode
from pytensor.graph import Constant, Variable, ancestors, graph_replace, vectorize_graph
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import explicit_graph_inputs
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.op import RNGConsumerOp
from pytensor.xtensor.shape import Transpose
from pytensor.xtensor.type import XTensorVariable, as_xtensor

from pymc_probnum.alignment import require_order
from pymc_probnum.coercion import as_array, holds_numbers

# For graphs that run too seldom to repay compiling. A solver's kernel is machine code in any case.
INTERPRETED = Mode("py", None)


def model_in_context() -> pm.Model | None:
    """The model being built. There is none inside a `CustomDist`'s function."""
    model = pm.Model.get_context(error_if_none=False, allow_block_model_access=True)
    return None if model is None or isinstance(model, BlockModelAccess) else model.root


def is_symbolic(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(is_symbolic(entry) for entry in value)
    return isinstance(value, Variable)


def as_tensor(value: Any, name: str) -> TensorVariable:
    """Return numbers, a tensor, or nested lists of both, as one float64 tensor."""
    if not is_symbolic(value):
        _require_model_order(value, name)
        return pt.constant(as_array(value, name), dtype="float64")
    if isinstance(value, XTensorVariable):
        value = value.values
    if isinstance(value, list | tuple):
        return pt.stack([as_tensor(entry, name) for entry in value])
    return pt.as_tensor(value).astype("float64")


def as_numbers(value: Any, name: str) -> np.ndarray | None:
    """`value` as an array, or None if it holds anything but numbers and gaps.

    Integers and booleans keep their type, so that they can index, unless a gap makes them floats.
    """
    if not holds_numbers(value):
        return None
    _require_model_order(value, name)
    floats, exact = as_array(value, name), np.asarray(value)
    return exact if exact.dtype.kind in "iub" and not np.isnan(floats).any() else floats


def _require_model_order(value: Any, name: str) -> None:
    if (model := model_in_context()) is not None:
        require_order(value, name, model.coords)


def is_fixed(tensor: Variable) -> bool:
    """Whether `tensor` depends on constants alone, so that neither sampling nor data move it."""
    return all(var.owner is not None or isinstance(var, Constant) for var in ancestors([tensor]))


def minibatches(tensor: Variable) -> dict[TensorVariable, TensorVariable]:
    """Each `pm.Minibatch` on which `tensor` depends, and the data that it is drawn from."""
    return {
        var: var.owner.inputs[var.index]
        for var in ancestors([tensor])
        if var.owner is not None and isinstance(var.owner.op, MinibatchOp)
    }


def with_whole_data(tensor: TensorVariable) -> TensorVariable:
    """`tensor`, computed from all rows in place of each minibatch of them."""
    whole = minibatches(tensor)
    # Unlike graph_replace, this lets the lengths change.
    return vectorize_graph(tensor, whole) if whole else tensor


def first_batch(tensor: TensorVariable) -> TensorVariable:
    """`tensor`, computed from the first rows in place of each random minibatch of them."""
    first_rows = {
        batch: whole[pt.arange(batch.type.shape[0]) % whole.shape[0]]
        for batch, whole in minibatches(tensor).items()
    }
    return replaced(tensor, first_rows)


def frozen(tensor: TensorVariable) -> TensorVariable:
    """`tensor` as a constant, from the whole of today's data; itself if it has no value."""
    known = current_value(with_whole_data(tensor))
    return tensor if known is None else pt.constant(known)


def current_value(
    tensor: TensorVariable, point: Mapping[str, Any] | None = None
) -> np.ndarray | None:
    """Evaluate `tensor` with today's data, at `point` or else where sampling starts.

    A minibatch holds the first rows of its data. Returns None for a tensor that depends on an
    input with no value.
    """
    if isinstance(tensor, Constant):
        return np.asarray(tensor.data)
    tensor = first_batch(_at_start(tensor) if point is None else _at_point(tensor, point))
    if list(explicit_graph_inputs([tensor])):
        return None
    return np.asarray(pytensor.function([], tensor, mode=INTERPRETED)())


def value_at(point: Mapping[str, Any] | None, tensor: TensorVariable) -> np.ndarray:
    """`current_value`, for a `point` that a user gave. An input with no value raises."""
    if (value := current_value(tensor, point)) is None:
        raise ValueError("The model reads an input that has no value; give it in `point`.")
    return value


def current_shape(tensor: TensorVariable) -> tuple[int, ...] | None:
    """The shape that `tensor` has with today's data and dims, if that can be known."""
    if None not in tensor.type.shape:
        return tuple(tensor.type.shape)
    # Inferring the shape first spares running the graph, which may hold a solve.
    shape = current_value(_with_inferred_shapes(tensor.shape))
    return None if shape is None else tuple(int(length) for length in shape)


def _with_inferred_shapes(tensor: TensorVariable) -> TensorVariable:
    with pytensor.config.change_flags(cxx=""):  # or folding a constant would compile C
        return rewrite_graph(tensor, ("lower_xtensor", "ShapeOpt", "canonicalize"), clone=True)


def _is_random(var: Variable) -> bool:
    if var.owner is None:
        return False
    if isinstance(var.owner.op, Transpose):  # pymc.dims names the draw with its dims in order
        return var.owner.inputs[0].name is None and _is_random(var.owner.inputs[0])
    return isinstance(var.owner.op, RNGConsumerOp) and hasattr(var.type, "shape")


def random_variables(tensor: Variable) -> list[Variable]:
    """Those above `tensor`, but for distributions within others, such as a mixture's parts."""
    random = [var for var in ancestors([tensor]) if _is_random(var)]
    parts = {x for var in random for x in var.owner.inputs if x.name is None}
    return [var for var in random if var not in parts]


def replaced(tensor: TensorVariable, replacements: Mapping[Variable, Variable]) -> TensorVariable:
    """Those of `replacements` that `tensor` does not read are passed over."""
    used = {var: replacements[var] for var in ancestors([tensor]) if var in replacements}
    return graph_replace(tensor, used, strict=False) if used else tensor


def with_observations(tensor: TensorVariable) -> TensorVariable:
    observed = [var for var in ancestors([tensor]) if hasattr(var.tag, "observations")]
    data = {var: var.tag.observations for var in observed}
    if (model := model_in_context()) is not None:  # only it knows a partly observed one's data
        data |= {rv: model.rvs_to_values[rv] for rv in model.observed_RVs}
    return replaced(tensor, data)


def _at_start(tensor: TensorVariable) -> TensorVariable:
    tensor = with_observations(tensor)
    if not (variables := random_variables(tensor)):
        return tensor
    model = model_in_context()
    starts = make_initial_point_expression(
        free_rvs=variables,
        rvs_to_transforms={},
        initval_strategies={} if model is None else model.rvs_to_initial_values,
    )
    tensor = replaced(tensor, dict(zip(variables, starts, strict=True)))
    if random_variables(tensor):
        # Some support points read the shape of a draw, and not every distribution can be drawn.
        tensor = _with_inferred_shapes(tensor)
    return tensor


def _at_point(tensor: TensorVariable, point: Mapping[Any, Any]) -> TensorVariable:
    if isinstance(point, xr.Dataset | xr.DataTree):
        point = point.data_vars  # a coord has the same name as its dim's length
    named = [var for var in ancestors([tensor]) if var.name is not None and var.name in point]
    given = [var for var in named if var.owner is None or _is_random(var)]
    # PyTensor names some results itself, such as "mean". So a computed tensor counts as a
    # Deterministic only if no variable has its name, and it stands in for some that have no value.
    names = {var.name for var in given}
    given += [
        var
        for var in named
        if var.name not in names and any(rv not in given for rv in random_variables(var))
    ]
    tensor = replaced(tensor, {var: _as_value_of(var, point[var.name]) for var in given})
    tensor = with_observations(tensor)
    if missing := sorted(rv.name for rv in random_variables(tensor) if rv.name):
        raise ValueError(
            f"`point` has no value for {', '.join(missing)}. Give each variable under its own "
            "name, on its own scale (not a transformed one such as `sigma_log__`)."
        )
    return tensor


def _as_value_of(var: Variable, value: Any) -> Variable:
    array = np.asarray(value, var.dtype)
    lengths = zip(var.type.shape, array.shape, strict=False)
    if array.ndim != var.ndim or any(needed not in (None, given) for needed, given in lengths):
        raise ValueError(
            f"`point` gives {var.name} the shape {array.shape}, but it has {var.type.shape}. Pass "
            "one value of each variable, such as idata.posterior.isel(chain=0, draw=0)."
        )
    constant = pt.constant(array)
    return as_xtensor(constant, var.dims) if isinstance(var, XTensorVariable) else constant
