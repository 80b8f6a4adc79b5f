"""Functions of one row of a solution and of that row's own values, such as a subject's volume."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import pytensor.tensor as pt
from pytensor.graph import graph_replace, vectorize_graph
from pytensor.tensor import TensorVariable

from pymc_probnum.inputs import as_tensor, current_shape

# By position or by name. One that has no axis is the same in every row.
type RowValues = Mapping[int | str, TensorVariable]

ADVICE = (
    "It sees one row at a time. Pass whatever differs by row in `per_row`, as in "
    "observe=lambda z, v: z[1] / v, per_row=volume[subject]."
)


@dataclass(frozen=True, eq=False)
class RowFunction:
    """`function(row, *values)`, applied along a tensor's first axis.

    Attributes:
        role: What an error calls the function.
    """

    function: Callable[..., Any]
    values: RowValues = field(default_factory=dict)
    role: str = "observe"

    @classmethod
    def of(cls, observe: Callable[..., Any]) -> "RowFunction":
        return observe if isinstance(observe, RowFunction) else cls(observe)

    def __call__(self, rows: TensorVariable) -> TensorVariable:
        if rows.ndim == 0:
            return self.at(rows, {})
        row = one_row(rows)
        own = {value: one_row(value) for value in self.varying}
        one = self.at(row, own)
        result = vectorize_graph(one, {row: rows} | {x: value for value, x in own.items()})
        reads_row = result.ndim > one.ndim
        return result if reads_row else pt.broadcast_to(result, (rows.shape[0], *result.shape))

    @property
    def varying(self) -> list[TensorVariable]:
        """The values that have an entry for each row."""
        return [value for value in self.values.values() if value.ndim]

    def at(
        self, row: TensorVariable, own: Mapping[TensorVariable, TensorVariable]
    ) -> TensorVariable:
        """The result for one row, where `own` gives that row's entry of each of `varying`."""
        given = {key: _Comparable(own.get(x, x).type, None) for key, x in self.values.items()}
        by_position = [x for key, x in given.items() if isinstance(key, int)]
        by_name = {key: x for key, x in given.items() if isinstance(key, str)}
        try:
            result = as_tensor(self.function(row, *by_position, **by_name), self.role)
        except Exception as error:
            raise TypeError(
                f"`{self.role}` failed for a row of shape {row.type.shape}, with "
                f"{type(error).__name__}: {error}\nIt is called with symbolic tensors, so write "
                f"pt.switch(condition, a, b) for `if`, and pt.log for math.log. {ADVICE}"
            ) from error
        plain = {given[key]: own.get(x, x) for key, x in self.values.items()}
        result = graph_replace(result, plain, strict=False) if plain else result
        return _with_known_shape(result, [row, *own.values()])


class _Comparable(TensorVariable):
    """A stand-in for which `endpoint == 1` compares values. For a tensor it is silently False."""

    def __eq__(self, other: Any) -> Any:
        return pt.eq(self, other) if isinstance(other, Real) else self is other

    def __ne__(self, other: Any) -> Any:
        return pt.neq(self, other) if isinstance(other, Real) else self is not other

    __hash__ = TensorVariable.__hash__


def one_row(rows: TensorVariable) -> TensorVariable:
    """A stand-in for one entry along the first axis."""
    shape = rows.type.shape
    if None in shape[1:]:
        shape = current_shape(rows) or shape
    return pt.tensor(dtype=rows.dtype, shape=shape[1:])


def _with_known_shape(result: TensorVariable, stand_ins: list[TensorVariable]) -> TensorVariable:
    if None not in result.type.shape:
        return result
    examples = {x: pt.zeros(x.type.shape, x.dtype) for x in stand_ins if None not in x.type.shape}
    shape = current_shape(graph_replace(result, examples, strict=False))
    return result if shape is None else pt.specify_shape(result, shape)
