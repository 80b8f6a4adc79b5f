"""The data of an equation: its coefficients, sources, and boundary and initial values."""

import inspect
import re
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Constant
from pytensor.tensor import TensorVariable

from pymc_probnum.inputs import as_tensor, current_shape

from .moving_jumps import next_serial, stairs
from .placement import ByNode

# Only its name tells what a function's argument is meant to be. A capital T is a temperature.
_TIME = re.compile(r"t[st]?([_\d].*)?|tau|.*[Tt]ime.*|(second|minute|hour|day|week|year)s?")
_SOLUTION = re.compile(r"[uU]([h\d]|_.*)?|T|temp(erature)?|conc(entration)?|head|state|sol(ution)?")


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
        self.name, self.positive, self._given = name, positive, value
        self.function: Callable | None = value if callable(value) else None
        self.requirement = "finite and positive" if positive else "finite"
        self.takes_time = self.function is not None and _takes_time(self.function, name)
        if self.function is None:
            is_nodal = isinstance(value, ByNode) and unit == "node"
            values = as_tensor(value.values if is_nodal else value, name)
            shape = current_shape(values) or (length,) * values.ndim
            if shape not in ((), (1,), (length,)):
                vector = f"one value for each of the {length} {unit}s, " if length > 1 else ""
                raise ValueError(
                    f"`{name}` has shape {shape}, but must be a scalar, {vector}"
                    "or a function of the coordinates."
                )
            self.values = self._checked(values, shape)

    @property
    def identity(self) -> Hashable:
        """Equal for two terms that are certainly the same."""
        if self.function is None and isinstance(self.values, Constant):
            return self.values.data.tobytes()
        return id(self._given)

    @property
    def zeros(self) -> np.ndarray:
        """Which of its values are known to be zero, whatever the parameters."""
        if self.function or not isinstance(self.values, Constant):
            return np.zeros(1, bool)
        return self.values.data[0] == 0

    @property
    def is_zero(self) -> bool:
        return bool(self.zeros.all())

    def at(self, x: Any, times: np.ndarray | None = None) -> TensorVariable:
        """The function at `x`, `(dim, n)`: one row or one for each time, of one value or `n`."""
        assert self.function is not None
        if self.takes_time and times is None:
            raise TypeError(
                f"`{self.name}` takes the time, but must take only `x`. A steady model and an "
                "initial field do not change in time, and a PDE's coefficients do so through p.t."
            )
        if times is not None and not self.takes_time and _has_default_time(self.function):
            raise TypeError(
                f"`{self.name}` has a default value for the time, which would hold at all times. "
                "Remove the default, or rename the argument if it is not the time."
            )
        n = x.shape[1] if isinstance(x, np.ndarray) else x.type.shape[1]
        x = x.copy() if isinstance(x, np.ndarray) else x
        clock = [times[:, None].copy()] if times is not None and self.takes_time else []
        since = next_serial()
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
        moved = stairs(f"`{self.name}`", [values], since, {n, *map(len, clock)}, x)
        return self._checked(sum((stair.zero() for stair in moved), values), shape)

    def _checked(self, values: TensorVariable, shape: tuple[int, ...]) -> TensorVariable:
        if isinstance(values, Constant):
            valid = np.isfinite(values.data) & (values.data > 0 if self.positive else True)
            if not valid.all():
                raise ValueError(
                    f"`{self.name}` must be {self.requirement} everywhere, "
                    f"but takes the value {values.data[~valid].flat[0]}."
                )
            return pt.constant(np.atleast_2d(values.data))
        values = pt.atleast_2d(pt.specify_shape(values, shape))
        return pt.switch(values > 0, values, np.nan) if self.positive else values


def functions(*terms: Coefficient) -> list[Coefficient]:
    """Those of `terms` that are functions, each once."""
    return list({term.identity: term for term in terms if term.function}.values())


def _positional(function: Callable) -> list[inspect.Parameter]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # some built-in functions have no signature
        return []
    return [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def _has_default_time(function: Callable) -> bool:
    return any(p.name in ("t", "time") for p in _positional(function)[1:2])


def _takes_time(function: Callable, name: str) -> bool:
    """Whether `function` takes `(x, t)` rather than `x`. Any other arguments are refused."""
    names = [p.name for p in _positional(function) if p.default is p.empty]
    given = f"`{name}` is a function of ({', '.join(names)}), but it is given"
    if any(_SOLUTION.fullmatch(argument) for argument in names):
        raise TypeError(
            f"{given} only `x`, or `(x, t)`: Diffusion and Heat are linear, so no term can depend "
            "on the solution. Put a term that is linear in u in `reaction`. A nonlinear equation "
            "goes in the `flux` and `source` of pmp.PDE."
        )
    is_time = [bool(_TIME.fullmatch(argument)) for argument in names]
    is_unused_time = len(names) == 2 and names[1].startswith("_")
    if is_time not in ([], [False], [False, True]) and not is_unused_time:
        raise TypeError(
            f"{given} only `x`, or `(x, t)`, and never the solution. The coordinates are x[0], "
            "x[1] and x[2]. If it depends on the time, write `lambda x, t: ...`, with that name."
        )
    return len(names) == 2
