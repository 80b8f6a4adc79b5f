"""Labelled data (xarray, pandas, variables with dims) in the model's order, or an error."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from pytensor.graph import Variable
from pytensor.xtensor.type import XTensorVariable

from pymc_probnum.coercion import as_array

_SAME_LABEL = 1e-6  # numbers closer than this share of their range are one label, as in float32

type Coords = Mapping[str, Any]


class Labelling(NamedTuple):
    """How a model labels the outputs of a forward model."""

    model: pm.Model
    dims: Sequence[str]
    rows: str | None  # the dim that runs over the forward model's times or points
    times: np.ndarray | None


class _Axis(NamedTuple):
    name: Any
    labels: pd.Index | None

    @property
    def may_be_row_numbers(self) -> bool:
        """Whether the labels could be what sorting a table leaves of its default index."""
        if self.name is not None or self.labels is None or self.labels.dtype.kind not in "iu":
            return False
        return np.array_equal(np.sort(self.labels), np.arange(len(self.labels)))


def require_order(value: Any, name: str, coords: Coords) -> None:
    """Refuse labels that are among `coords` in another order. `value` is read by position."""
    for axis in _axes(value):
        if axis.labels is None or axis.may_be_row_numbers:
            continue
        matches = _matches(axis, coords)
        if matches and not any(map(_is_in_order, matches.values())):
            dim = next(iter(matches))
            raise _out_of_order(name, axis.labels, dim, coords[dim])


def aligned(value: Any, name: str, labelling: Labelling) -> Any:
    """`value` without its labels, in the order of the dims and their coords.

    A dim that it lacks gets a length of 1. Without labels, it is returned as it is.
    """
    model, dims, rows, times = labelling
    if isinstance(value, Variable):
        axes = [_Axis(dim, None) for dim in _variable_dims(value, model)]
        plain = value.values if isinstance(value, XTensorVariable) else value
    elif axes := _axes(value):
        plain = as_array(value, name)
    if not axes:
        return value
    own = _own_dims(axes, dims, model.coords)
    for position, (axis, dim) in enumerate(zip(axes, own, strict=True)):
        if axis.labels is None:
            continue
        if (wanted := model.coords.get(dim)) is None:
            require_order(axis.labels.to_series(), name, {**model.coords, "times": times})
        elif (order := _order(axis, name, dim, wanted)) is not None:
            if dim == rows:
                _require_known_rows(axis.labels, name, dim, wanted, times)
            plain = plain.take(order, axis=position)
    return plain if None in own else _arranged(plain, own, dims)


def _axes(value: Any) -> list[_Axis]:
    if isinstance(value, xr.DataArray):
        return [_Axis(dim, value.indexes.get(dim)) for dim in value.dims]
    if isinstance(value, pd.Series | pd.DataFrame):
        return [_Axis(index.name, None if _is_default(index) else index) for index in value.axes]
    return []


def _is_default(index: pd.Index) -> bool:
    return index.name is None and index.equals(pd.RangeIndex(len(index)))


def _variable_dims(var: Variable, model: pm.Model) -> Sequence[str | None]:
    if isinstance(var, XTensorVariable):
        return var.dims
    is_in_model = model.named_vars.get(var.name) is var
    return model.named_vars_to_dims.get(var.name, ()) if is_in_model else ()


def _own_dims(axes: list[_Axis], dims: Sequence[str], coords: Coords) -> list[Any]:
    """Each axis's dim: by its name, else by its labels, else by its place. None if unknown."""
    own = [axis.name if axis.name in dims else None for axis in axes]
    for position, axis in enumerate(axes):
        unused = {dim: coords.get(dim) for dim in dims if dim not in own}
        if own[position] is None and not axis.may_be_row_numbers:
            matches = [*_matches(axis, unused)]
            own[position] = matches[0] if len(matches) == 1 else None
    if len(axes) != len(dims):
        return own
    rest = [dim for dim in dims if dim not in own]
    return [rest.pop(0) if dim is None else dim for dim in own]


def _arranged(plain: Any, own: list[str], dims: Sequence[str]) -> Any:
    """Transposed and padded to broadcast against `dims`."""
    order = sorted(range(len(own)), key=lambda position: dims.index(own[position]))
    spanned = dims[dims.index(own[order[0]]) :]
    if list(spanned) == own:
        return plain
    return plain.transpose(order)[tuple(slice(None) if dim in own else None for dim in spanned)]


def _order(axis: _Axis, name: str, dim: str, wanted: Any) -> np.ndarray | None:
    """Where each of `wanted` lies along `axis`, or None if its labels are of another kind."""
    assert axis.labels is not None
    order = _permutation(axis.labels, wanted)
    if order is None:
        is_same_kind = axis.labels.dtype.kind not in "iu" and axis.labels.isin(wanted).any()
        if axis.name == dim or is_same_kind:
            raise ValueError(
                f"`{name}` has the labels {_some(axis.labels)} along {dim!r}, but the model has "
                f"{_some(wanted)}. Reindex it by the model's, which leaves NaN for those it lacks, "
                "or pass .to_numpy() if its order is right as it is."
            )
    elif not _is_in_order(order) and (axis.may_be_row_numbers or not axis.labels.is_unique):
        raise _out_of_order(name, axis.labels, dim, wanted)
    return order


def _require_known_rows(
    labels: pd.Index, name: str, dim: str, wanted: Any, times: np.ndarray | None
) -> None:
    """Rows follow the forward model's times or points, which may have come from the same table."""
    to_times = None if times is None else _permutation(pd.Index(wanted), times)
    if to_times is None and not _is_in_order(_permutation(labels, wanted)):
        raise _out_of_order(name, labels, dim, wanted)
    if to_times is not None and not _is_in_order(to_times):
        raise ValueError(
            f"The model's {dim!r} runs {_some(wanted)}, but the forward model's times run "
            f"{_some(times)}. Put both in one order, so that `{name}` can be aligned with them."
        )


def _matches(axis: _Axis, coords: Coords) -> dict[str, np.ndarray]:
    """The dims that have the labels of `axis`, each with their order. Its own name comes first."""
    if axis.labels is None:
        return {}
    orders = {dim: _permutation(axis.labels, x) for dim, x in coords.items() if x is not None}
    matches = {dim: order for dim, order in orders.items() if order is not None}
    return {axis.name: matches[axis.name]} if axis.name in matches else matches


def _permutation(labels: pd.Index, wanted: Any) -> np.ndarray | None:
    """The positions at which `labels` hold `wanted`, if they hold just those."""
    if len(labels) != len(wanted) or not len(wanted):
        return None
    wanted = pd.Index(wanted)
    are_numbers = labels.dtype.kind in "iuf" and wanted.dtype.kind in "iuf"
    have, want = (
        x.to_numpy(float) if are_numbers else np.array([*map(str, x)]) for x in (labels, wanted)
    )
    order = np.empty(len(want), int)
    order[np.argsort(want, kind="stable")] = np.argsort(have, kind="stable")
    if are_numbers:
        finite = want[np.isfinite(want)]  # a steady state's time is infinite
        tolerance = _SAME_LABEL * np.ptp(finite) if len(finite) else 0
        return order if np.allclose(have[order], want, 0, tolerance) else None
    return order if np.array_equal(have[order], want) else None


def _is_in_order(order: np.ndarray | None) -> bool:
    return order is not None and np.array_equal(order, np.arange(len(order)))


def _out_of_order(name: str, labels: pd.Index, dim: str, wanted: Any) -> ValueError:
    return ValueError(
        f"`{name}` is labelled {_some(labels)}, but the model's {dim!r} runs {_some(wanted)}. Put "
        "it in that order with .sel or .loc, or pass .to_numpy() if its order is right as it is."
    )


def _some(labels: Any) -> str:
    return f"[{', '.join(map(str, labels[:4]))}{', ...' if len(labels) > 4 else ''}]"
