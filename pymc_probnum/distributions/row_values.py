"""Reads the argument `per_row`, and hands its values to the functions that take them."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any, cast

import numpy as np
import pandas as pd
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph import Variable
from pytensor.tensor import TensorVariable

from pymc_probnum.alignment import Labelling, aligned
from pymc_probnum.forward import Randomisable, unlabelled
from pymc_probnum.inputs import as_numbers, as_tensor, current_shape, current_value, is_symbolic
from pymc_probnum.per_row import ADVICE, RowFunction

from .closed_over import row_by_row

type Key = int | str

_LABELLED = (pd.Series, pd.DataFrame, xr.DataArray)


def values_taken(per_row: Any, observe: Any, sigma: Any) -> dict[Key, Any]:
    """Those of the user's values that either function takes, by name or by position."""
    given = _keyed(per_row)
    taken = {*_keys_taken(observe, "observe", given), *_keys_taken(sigma, "sigma", given)}
    if given and not taken:
        raise TypeError(
            "`per_row` is given, but neither `observe` nor `sigma` takes its values. They are "
            "further arguments, as in observe=lambda z, v: z[1] / v."
        )
    return {key: value for key, value in given.items() if key in taken}


def takes_values(function: Any, given: Mapping[Key, Any]) -> bool:
    return bool(_keys_taken(function, "the function", given))


def _keyed(per_row: Any) -> dict[Key, Any]:
    if isinstance(per_row, Mapping | pd.DataFrame | xr.Dataset):
        return {key: per_row[key] for key in cast(Mapping, per_row)}
    if per_row is None:
        return {}
    is_several = isinstance(per_row, tuple) or (isinstance(per_row, list) and _has_axes(per_row))
    return dict(enumerate(per_row if is_several else [per_row]))


def _has_axes(entries: list[Any]) -> bool:
    return any(isinstance(x, list | tuple | range) or getattr(x, "ndim", 0) for x in entries)


def _keys_taken(function: Any, role: str, given: Collection[Key]) -> list[Key]:
    """Which values a function takes after its first argument: those it names, or all, or none."""
    if not callable(function):
        return []
    try:
        first, *further = inspect.signature(function).parameters.values()
    except ValueError:  # it is built in, or takes nothing
        return []
    if first.kind is first.VAR_POSITIONAL:  # an Op, such as pt.log
        return []
    single = [x for x in further if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
    needed, takes_any = [x.name for x in single if x.default is x.empty], single != further
    if any(isinstance(key, str) for key in given):
        if set(needed) <= set(given):
            return [key for key in given if takes_any or key in {x.name for x in single}]
        held = f"only {[*given]}"
    else:
        if not (needed or takes_any):
            return []
        if len(needed) <= len(given) and (takes_any or len(given) <= len(single)):
            return [*given]
        held = f"{len(given)} values"
    raise TypeError(
        f"`{role}` takes {needed} after `{first.name}`, but `per_row` holds {held}. {ADVICE} "
        "From a dict or a DataFrame, each function gets just the values that it names."
    )


def without_labels(given: Mapping[Key, Any]) -> dict[Key, Any]:
    return {key: x.to_numpy() if isinstance(x, _LABELLED) else x for key, x in given.items()}


def in_row_order(given: Mapping[Key, Any], labelling: Labelling) -> dict[Key, Any]:
    """Each value without its labels, in the order of the model's rows."""
    labelling = labelling._replace(dims=() if labelling.rows is None else (labelling.rows,))
    ordered = {key: aligned(value, _name(key), labelling) for key, value in given.items()}
    for key, value in given.items():
        if isinstance(value, _LABELLED):  # aligning makes floats of integers
            ordered[key] = ordered[key].astype(np.asarray(value).dtype)
    return ordered


def _name(key: Key) -> str:
    return f"per_row[{key!r}]"


def _as_value(value: Any, name: str) -> TensorVariable:
    """Integers stay integers, so that they can index."""
    if is_symbolic(value):
        return unlabelled(value) if isinstance(value, Variable) else as_tensor(value, name)
    numbers = as_numbers(np.asarray(value) if np.isscalar(value) else value, name)
    if numbers is None:
        raise TypeError(
            f"`{name}` must hold numbers. Number any labels from 0, as pandas.factorize does."
        )
    if not np.isfinite(numbers).all():
        raise ValueError(
            f"`{name}` has a gap or an infinite value. Fill it in; for a row without data, any "
            "valid value will do."
        )
    return pt.constant(numbers, dtype="float64" if numbers.dtype.kind == "f" else "int64")


def _bound(function: Callable[..., Any], role: str, given: Mapping[Key, Any]) -> RowFunction:
    keys = _keys_taken(function, role, given)
    return RowFunction(function, {key: _as_value(given[key], _name(key)) for key in keys}, role)


def bound_observe(
    observe: Any, given: Mapping[Key, Any], forward: Randomisable, ndim: int | None = None
) -> Any:
    """`observe` as a function of a whole solution, if it needs any values; or else as it is.

    `ndim` is the data's. One row's result has no axis along the rows, unless by a closure.
    """
    solution = forward.solution()
    if _keys_taken(observe, "observe", given):
        return _tried(_bound(observe, "observe", given), solution)
    try:
        mean = forward.measured(solution, observe)
    except TypeError:
        if (function := row_by_row(observe, solution, "observe")) is None:
            raise
        return function
    if observe is None or ndim is None or ndim >= mean.ndim:
        return observe
    if not (shape := current_shape(mean)) or shape[0] not in set(shape[1:]) - {1}:
        return observe
    if (function := row_by_row(observe, solution, "observe")) is None:
        raise ValueError(
            f"The model measures {shape}, which has more axes than the data. Say what is measured "
            f"with `observe`. {ADVICE}"
        )
    return function


def bound_sigma(
    sigma: Callable[..., Any], given: Mapping[Key, Any], mean: TensorVariable
) -> RowFunction:
    """`sigma` as a function that gives each entry of the data a size, whatever its sign."""
    try:
        return _tried(_as_sizes(_bound(sigma, "sigma", given)), mean)
    except TypeError:
        if (function := row_by_row(sigma, mean, "sigma")) is None:
            raise
        return _tried(_as_sizes(function), mean)


def _as_sizes(sigma: RowFunction) -> RowFunction:
    def sizes(row: TensorVariable, /, *args: Any, **named: Any) -> TensorVariable:
        size = abs(as_tensor(sigma.function(row, *args, **named), "sigma"))
        if size.ndim > row.ndim:
            raise ValueError("its result has more axes than the row.")
        return size * pt.ones_like(row)

    return replace(sigma, function=sizes)


def rebound(function: Any, per_row: Any, rows: TensorVariable) -> Any:
    """A bound function with other values, for other `rows`. Anything else stays as it is."""
    if not (isinstance(function, RowFunction) and function.values):
        return function
    given = _keyed(per_row)
    if not set(function.values) <= set(given):
        raise ValueError(
            f"`per_row` holds {[*given]}, but `{function.role}` takes {[*function.values]}. Give "
            "it the form that it has in the model. What a function closes over cannot be replaced."
        )
    values = {key: _as_value(given[key], _name(key)) for key in function.values}
    return _tried(replace(function, values=values), rows)


def _tried(function: RowFunction, rows: TensorVariable) -> RowFunction:
    """`function`, once it has run on today's values, with ones in place of `rows`."""
    if (shape := current_shape(rows)) is None:
        return function
    for key, value in function.values.items():
        if value.ndim and (given := current_shape(value)) and given[:1] != shape[:1]:
            raise ValueError(
                f"`{_name(key)}` has shape {given}, but needs an entry for each row of {shape}. "
                "Index what differs by subject, as in volume[subject]."
            )
    result = function(pt.constant(np.ones(shape)))
    try:
        with np.errstate(all="ignore"):
            current_value(result)
    except (IndexError, ValueError, AssertionError) as error:
        raise ValueError(
            f"`{function.role}` failed on the rows' values: {str(error).splitlines()[0]}\n"
            f"An index counts from 0. {ADVICE}"
        ) from error
    return function
