"""The data of an equation: its coefficients, sources, and boundary and initial values."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Constant
from pytensor.tensor import TensorVariable

from pymc_probnum.inputs import as_tensor, current_shape


class Coefficient:
    """A term of the equation as the user gave it: a scalar, a vector, or a function.

    Args:
        name: The argument's name, for messages.
        value: What was passed.
        length: How many entries a vector must have, if one is allowed.
        unit: What each of those entries belongs to.
        positive: Whether the term must be positive. Where it is not, it becomes NaN.
    """

    def __init__(
        self, name: str, value: Any, length: int = 1, unit: str = "element", positive: bool = False
    ) -> None:
        self.name, self.positive = name, positive
        self.function: Callable | None = value if callable(value) else None
        if self.function is None:
            values = as_tensor(value, name)
            shape = current_shape(values) or (length,) * values.ndim
            if shape not in ((), (1,), (length,)):
                vector = f"one value for each of the {length} {unit}s, " if length > 1 else ""
                raise ValueError(
                    f"`{name}` has shape {shape}, but must be a scalar, {vector}"
                    "or a function of the coordinates."
                )
            self.values = self._checked(values, shape)

    @property
    def is_zero(self) -> bool:
        return (
            not self.function and isinstance(self.values, Constant) and not self.values.data.any()
        )

    @property
    def takes_time(self) -> bool:
        if self.function is None:
            return False
        parameters = inspect.signature(self.function).parameters.values()
        return sum(p.default is p.empty and p.kind < p.VAR_POSITIONAL for p in parameters) == 2

    def at(self, x: Any, times: np.ndarray | None = None) -> TensorVariable:
        """The function at `x`, `(dim, n)`: one row or one for each time, of one value or `n`."""
        assert self.function is not None
        if self.takes_time and times is None:
            raise TypeError(f"`{self.name}` takes two arguments, but must take only `x`.")
        n = x.shape[1] if isinstance(x, np.ndarray) else x.type.shape[1]
        x = x.copy() if isinstance(x, np.ndarray) else x
        clock = [times[:, None]] if times is not None and self.takes_time else []
        result = self.function(x, *clock)
        if result is None:
            raise TypeError(f"The function `{self.name}` returned None; it must return its values.")
        values = as_tensor(result, self.name)
        shape = current_shape(values) or (*values.type.shape[:-1], n)[: values.ndim]
        rows, columns = (1, 1, *shape)[-2:]
        if len(shape) > 2 or columns not in (1, n) or rows not in (1, *map(len, clock)):
            raise ValueError(
                f"The function `{self.name}` returned shape {shape}, but must return one value for "
                f"each of the {n} columns of `x`. The coordinates are x[0], x[1] and x[2]."
            )
        return self._checked(values, shape)

    def _checked(self, values: TensorVariable, shape: tuple[int, ...]) -> TensorVariable:
        if isinstance(values, Constant):
            valid = np.isfinite(values.data) & (values.data > 0 if self.positive else True)
            if not valid.all():
                raise ValueError(
                    f"`{self.name}` must be finite{' and positive' * self.positive} everywhere, "
                    f"but takes the value {values.data[~valid].flat[0]}."
                )
            return pt.constant(np.atleast_2d(values.data))
        values = pt.atleast_2d(pt.specify_shape(values, shape))
        return pt.switch(values > 0, values, np.nan) if self.positive else values
