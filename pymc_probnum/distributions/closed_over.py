"""Reads a function that closes over the rows' values, as in `lambda y: y[..., 1] / v[subject]`."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Apply, Variable, graph_replace
from pytensor.graph.traversal import toposort
from pytensor.tensor import TensorVariable
from pytensor.tensor.subtensor import AdvancedSubtensor

from pymc_probnum.inputs import as_tensor, current_shape, current_value
from pymc_probnum.per_row import RowFunction


def row_by_row(
    function: Callable[[TensorVariable], Any], rows: TensorVariable, role: str
) -> RowFunction | None:
    """`function` for one row, if its result has an entry for each row, made of that row alone.

    It may be written for one row, as `z[endpoint]`, or for all, as `y[np.arange(n), endpoint]`.
    """
    if (shape := current_shape(rows)) is None or not shape:
        return None
    for argument in (pt.tensor(dtype="float64", shape=s) for s in (shape[1:], shape)):
        try:
            result = as_tensor(function(argument), role)
            lifted = _lifted(argument, result, shape, role)
            if _agrees(lifted, argument, result, shape):
                return lifted
        except Exception:  # the caller reports what goes wrong in the documented reading
            continue
    return None


def _lifted(
    argument: TensorVariable, result: TensorVariable, shape: tuple[int, ...], role: str
) -> RowFunction:
    """The same graph for a table of one row. Whatever is as long as the table is cut with it."""
    is_whole, nodes = argument.ndim == len(shape), _downstream(argument, result)
    inner = {argument, *(x for node in nodes for x in node.outputs)}
    read = [result, *(x for node in nodes for x in node.inputs)]
    outer = [x for x in dict.fromkeys(read) if x not in inner and _has_rows(x, shape[0])]
    numbering = _row_numbers(nodes, outer) if is_whole else []
    values = {f"closed_over_{i}": x for i, x in enumerate(outer) if x not in numbering}

    def for_one_row(row: TensorVariable, **own: TensorVariable) -> TensorVariable:
        new: dict[Variable, Any] = {values[name]: x[None] for name, x in own.items()}
        new |= dict.fromkeys(numbering, pt.constant([0]))
        new[argument] = row[None] if is_whole else row
        for node in nodes:
            remade = node.op.make_node(*(new.get(x, x) for x in node.inputs))
            new |= zip(node.outputs, remade.outputs, strict=True)
        return new[result][0]

    return RowFunction(for_one_row, dict(values.items()), role)


def _downstream(argument: Variable, result: Variable) -> list[Apply]:
    """The nodes between the two, in order."""
    reached, nodes = {argument}, []
    for node in toposort([result]):
        if not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
            nodes.append(node)
    return nodes


def _has_rows(var: Variable, n_rows: int) -> bool:
    return isinstance(var, TensorVariable) and (current_shape(var) or ())[:1] == (n_rows,)


def _row_numbers(nodes: list[Apply], outer: list[TensorVariable]) -> list[TensorVariable]:
    """Those of `outer` that pick each row in its turn."""
    indices = {node.inputs[1] for node in nodes if isinstance(node.op, AdvancedSubtensor)}
    picks = {x: current_value(x) for x in outer if x in indices}
    return [x for x, i in picks.items() if i is not None and np.array_equal(i, np.arange(len(i)))]


def _agrees(
    lifted: RowFunction, argument: TensorVariable, result: TensorVariable, shape: tuple[int, ...]
) -> bool:
    """Whether both give the same for some rows of a made-up solution. A `cumsum` would not."""
    if not _has_rows(result, shape[0]):
        return False
    table = np.random.default_rng(0).uniform(1, 2, shape)
    chosen = sorted({0, shape[0] // 2, shape[0] - 1})
    given = (pt.constant(table if argument.ndim == table.ndim else table[i]) for i in chosen)
    results = (graph_replace(result, {argument: x}, strict=False) for x in given)
    expected = pt.stack([x[i] for x, i in zip(results, chosen, strict=True)])
    with np.errstate(all="ignore"):
        both = current_value(pt.stack([expected, lifted(pt.constant(table))[chosen]]))
    return both is not None and np.allclose(both[0], both[1], rtol=1e-10, atol=0, equal_nan=True)
