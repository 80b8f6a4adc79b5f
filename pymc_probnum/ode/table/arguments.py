"""The arguments that go with a table: values for all subjects, for each, or for each row."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal

import numpy as np
import pandas as pd
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph import Variable, ancestors
from pytensor.tensor import TensorVariable
from pytensor.tensor.subtensor import AdvancedSubtensor

from pymc_probnum.coercion import holds_numbers
from pymc_probnum.inputs import as_tensor, current_shape, is_symbolic, model_in_context
from pymc_probnum.ode.tracing import as_argument

from .records import Records


@dataclass(frozen=True, eq=False)
class Varying:
    """Values with a leading axis of subjects or of rows, or with neither."""

    values: TensorVariable
    axis: Literal["subject", "row"] | None

    def at(self, records: Records, rows: np.ndarray) -> TensorVariable:
        """Those that hold in these rows of the table."""
        if self.axis is None:
            return self.values
        return _taken(self.values, rows if self.axis == "row" else records.subject[rows])


def _taken(values: TensorVariable, positions: np.ndarray) -> TensorVariable:
    is_whole = values.type.shape[0] == len(positions)
    return (
        values if is_whole and (positions == np.arange(len(positions))).all() else values[positions]
    )


def shape_today(tensor: TensorVariable) -> tuple[Any, ...]:
    return tensor.type.shape if (shape := current_shape(tensor)) is None else shape


def varying(value: Any, name: str, records: Records, takes_rows: bool = False) -> Varying:
    """One number, a value for each subject or, if it `takes_rows`, one for each row."""
    values = as_argument(_in_order_of(records, value, name))
    values = values if isinstance(values, TensorVariable) else as_tensor(values, name)
    if not (shape := shape_today(values)):
        return Varying(values, None)
    # With one row for each subject, the two are the same.
    if shape[0] in (len(records.ids), None):
        return Varying(pt.specify_shape(values, (len(records.ids), *shape[1:])), "subject")
    if takes_rows and shape[0] == len(records):
        return Varying(pt.specify_shape(values, shape), "row")
    rows = f", or of its {len(records)} rows" if takes_rows else ""
    raise ValueError(
        f"`{name}` has shape {shape}, but needs a leading axis of the table's {len(records.ids)} "
        f"subjects{rows}. Pass what all subjects have in common as `shared`, and what changes "
        "from row to row in `covariates`."
    )


def _in_order_of(records: Records, value: Any, name: str) -> Any:
    """`groupby` and `np.unique` sort the ids, but subjects are in order of first appearance."""
    if isinstance(value, xr.DataArray) and value.ndim in (1, 2):
        value = value.to_pandas()
    ids, rows = records.ids, records.cells.index
    if not isinstance(value, pd.Series | pd.DataFrame):
        _require_same_order(ids, value, name)
        return value
    labels = value.index
    is_by_id = labels.name is not None and labels.name == ids.name and labels.is_unique
    if is_by_id and (is_absent := ~ids.isin(labels)).any():
        raise ValueError(
            f"`{name}` has no entry for the id {ids[is_absent].tolist()[0]!r}. Its labels begin "
            f"{labels[:3].tolist()}, and must be the table's ids."
        )
    is_numbered = labels.name is None and _counts(labels)
    if is_by_id or (not is_numbered and _is_permutation(labels, ids)):
        return value.loc[ids].to_numpy()
    if _is_permutation(labels, rows) and not labels.equals(rows):
        raise ValueError(
            f"`{name}` has the labels of the table's rows, in another order. Pass it with "
            ".loc[table.index] to follow them, or with .to_numpy() if its order is right."
        )
    return value


def _require_same_order(ids: pd.Index, value: Any, name: str) -> None:
    """Of the variables with dims that `value` is made from, unless it reorders them."""
    if not (isinstance(value, Variable) and (model := model_in_context())):
        return
    picks = [x for x in ancestors([value]) if x.owner and isinstance(x.owner.op, AdvancedSubtensor)]
    for source in ancestors([value], blockers=picks):
        for dim in model.named_vars_to_dims.get(source.name) or ():
            labels = pd.Index(model.coords.get(dim) or [])
            # A range may only count the subjects, whatever their ids are.
            if _is_permutation(labels, ids) and not labels.equals(ids) and not _counts(labels):
                raise ValueError(
                    f"`{name}` runs along {dim!r}, which lists the table's ids in another order. "
                    "Subjects are in order of first appearance: make that coord "
                    "table['id'].unique()."
                )


def _is_permutation(labels: pd.Index, ids: pd.Index) -> bool:
    return len(labels) == len(ids) and labels.is_unique and bool(labels.isin(ids).all())


def _counts(labels: pd.Index) -> bool:
    return labels.equals(pd.RangeIndex(len(labels)))


def as_initial_state(y0: Any) -> TensorVariable:
    """A list may mix numbers with vectors, as in `[0, 0, baseline]`: a column for each entry."""
    if isinstance(y0, list | tuple) and (is_symbolic(y0) or not holds_numbers(y0)):
        entries = [as_tensor(entry, "y0") for entry in y0]
        if {entry.ndim for entry in entries} == {0, 1}:
            return pt.stack(pt.broadcast_arrays(*entries), axis=1)
    return as_tensor(y0, "y0")


def initial_states(y0: Any, records: Records) -> Varying:
    """Each subject's flat state."""
    state = as_initial_state(y0)
    if state.ndim > 2:
        raise ValueError(
            f"`y0` has shape {shape_today(state)}, but must be a vector of compartments, or a "
            "matrix with a row for each subject."
        )
    if state.ndim == 2 and shape_today(state)[0] != 1:
        is_labelled = isinstance(y0, pd.DataFrame | xr.DataArray)
        return varying(y0 if is_labelled else state, "y0", records)
    return Varying(pt.tile(state.reshape((1, -1)), (len(records.ids), 1)), "subject")


def as_compartment(number: Any, name: str, n_states: int) -> int:
    """Its position in the state."""
    is_whole = isinstance(number, Integral) or (isinstance(number, float) and number.is_integer())
    if not (is_whole and 1 <= number <= n_states):
        raise ValueError(
            f"`{name}` names the compartment {number!r}, but they are numbered from 1 to "
            f"{n_states}, as in the column `cmt`."
        )
    return int(number) - 1


def by_compartment(given: Any, name: str, records: Records, n_states: int) -> dict[int, Varying]:
    """A number for each dose, by its compartment's position. Text names a column."""
    if not isinstance(given, Mapping | None):
        raise TypeError(
            f"`{name}` is a {type(given).__name__}, but must map compartments to values, as in "
            f"{name}={{1: value}}."
        )
    found = {}
    for number, value in (given or {}).items():
        position, role = as_compartment(number, name, n_states), f"{name}[{number}]"
        if isinstance(value, str):
            value = records.carried(value, is_backward=False)
        found[position] = entry = varying(value, role, records, takes_rows=True)
        if entry.values.ndim > 1:
            raise ValueError(
                f"`{role}` has shape {shape_today(entry.values)}, but must be one number, or a "
                "vector with one for each subject or each row."
            )
    return found
