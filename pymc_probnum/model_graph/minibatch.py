"""A log-density that reads `pm.Minibatch`, as a deterministic function of all the data."""

from collections.abc import Iterable

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Variable, vectorize_graph
from pytensor.tensor import TensorVariable

from pymc_probnum.inputs import current_shape, minibatches

from .rewrite import lowered, substituted


def has_minibatch(outputs: Iterable[Variable]) -> bool:
    return any(map(minibatches, outputs))


def observes_minibatch(model: pm.Model) -> bool:
    data = [model.rvs_to_values[rv] for rv in model.observed_RVs]
    return has_minibatch(model.observed_RVs + data)


def refuse_minibatch(model: pm.Model, purpose: str) -> None:
    if observes_minibatch(model):
        raise ValueError(
            f"The model sees random rows of its data, through pm.Minibatch, but {purpose} needs "
            "them all. Build the model again with the whole data, and pass that."
        )


def over_all_batches(model: pm.Model, term: TensorVariable, is_by_row: bool) -> TensorVariable:
    """What a log-density of random batches estimates, from batches that take the rows in turn.

    Args:
        model: Whose variables `term` reads.
        term: The log-density of one batch.
        is_by_row: Whether it has an entry for each row. The result then has one for each row of
            the data; otherwise it is the mean over the batches.
    """
    # Only plain tensors can be vectorised, and lowering would copy the variables.
    stand_ins = {rv: rv.type() for rv in model.free_RVs}
    (term,) = lowered(substituted([term], stand_ins))
    batches, rows = _in_turn(term)
    (terms,) = substituted([vectorize_graph(term, batches)], {x: rv for rv, x in stand_ins.items()})
    if not is_by_row:
        return terms.mean(axis=0)
    n_rows, batch_size = rows.max() + 1, rows.shape[1]
    return pt.join_dims(terms, 0, 2)[:n_rows] * (batch_size / n_rows)


def _in_turn(output: TensorVariable) -> tuple[dict[Variable, TensorVariable], np.ndarray]:
    """For each minibatch, a stack of batches, and their rows. The last batch wraps around."""
    whole = minibatches(output)
    sizes = {(_length(data), _length(batch)) for batch, data in whole.items()}
    if len(sizes) > 1:
        raise ValueError(
            f"One variable reads minibatches of different (rows, batch_size): {sorted(sizes)}. "
            "Make them in one call of pm.Minibatch, or pass the model with its whole data."
        )
    ((n_rows, batch_size),) = sizes
    n_batches = -(-n_rows // batch_size)
    rows = np.arange(n_batches * batch_size).reshape(n_batches, batch_size) % n_rows
    return {batch: data[rows] for batch, data in whole.items()}, rows


def _length(x: TensorVariable) -> int:
    return x.type.shape[0] or (current_shape(x) or (0,))[0]
