"""A user's function of NumPy arrays, bound to its arguments."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pytensor.compile import SharedVariable
from pytensor.graph import Variable, ancestors, graph_replace
from pytensor.graph.traversal import explicit_graph_inputs
from pytensor.tensor import TensorVariable

from pymc_probnum.forward import unlabelled
from pymc_probnum.inputs import (
    INTERPRETED,
    as_numbers,
    as_tensor,
    current_shape,
    current_value,
    is_symbolic,
)

from .op import BlackBoxOp
from .solves import Guarded, Solves, Values, failure_message

_TRIAL_DRAWS = 20  # of the prior, to learn the outputs' shape if the first solve fails
_GUESSES = (0.5, 1.0)  # tried in turn for inputs that have no value
_SCATTER = 1e-4  # between two solves, as a share of the outputs; threads or iterations leave less
_AFFORDABLE = 200  # solves at its own resolution, of which a fit makes a thousand or two


class BlackBox:
    """`function(fineness, *args)` as a function from a fineness to a tensor.

    Unless it is given, the outputs' `shape` is learnt from one solve, which is then repeated.
    """

    def __init__(self, function: Callable[..., Any], args: Any, fineness: Any, shape: Any) -> None:
        if not isinstance(args, tuple | list):
            raise TypeError(
                f"`args` is a {type(args).__name__}, but must be a tuple with one entry for each "
                "argument after the resolution. For a single one, write args=(x,)."
            )
        _require_signature(function, len(args))
        self.inputs = [_as_input(x) for x in args if is_symbolic(x)]
        constants = {i: _as_constant(x) for i, x in enumerate(args) if not is_symbolic(x)}
        self.solves = Solves(Guarded(function, constants), fineness)
        if shape is None:
            shape = [*map(self._following_data, self._measured_shape(fineness))]
        self._template = pt.zeros(shape, "int8")

    def __call__(self, fineness: Any) -> TensorVariable:
        return BlackBoxOp(self.solves, fineness)(self._template, *self.inputs)

    def affordable_level(self, finenesses: list[Any]) -> int | None:
        """The last level at which a solve is cheap beside a fit's, from the times of the first."""
        own, *finer = map(self.solves.least_seconds, finenesses)
        if not (own and all(finer)):
            return None
        *_, before, last = np.array(finer, float)
        growth = max(last / before, 2)
        return len(finer) + int(np.log(_AFFORDABLE * own / last) / np.log(growth))

    def _measured_shape(self, fineness: Any) -> tuple[int, ...]:
        values = [current_value(x) for x in self.inputs]
        if any(value is None for value in values):
            return self._guessed_shape(fineness)
        start = [np.asarray(value) for value in values]
        if (shape := self._shape_at(fineness, start)) is not None:
            return shape
        (first,) = self.solves.get(fineness, [start])
        for drawn in self._prior_draws():
            if (shape := self._shape_at(fineness, drawn)) is not None:
                return shape
        raise ValueError(
            f"{failure_message(fineness, start, first.failure)} That is where sampling starts, and "
            "it fails at draws of the prior too. Mend it, or give the variables an `initval` where "
            "it works."
        )

    def _guessed_shape(self, fineness: Any) -> tuple[int, ...]:
        """From a solve at made-up values, for inputs that have none, as inside `pt.vectorize`."""
        blanks = [*explicit_graph_inputs(self.inputs)]
        for guess in _GUESSES if all(None not in x.type.shape for x in blanks) else ():
            filled = {x: pt.constant(np.full(x.type.shape, guess, x.dtype)) for x in blanks}
            values = [np.asarray(current_value(x)) for x in graph_replace(self.inputs, filled)]
            if (shape := self._shape_at(fineness, values)) is not None:
                return shape
        raise ValueError(
            "`args` depend on an input that has no value, so `function` cannot be tried to learn "
            "the shape of its outputs. Pass `shape`."
        )

    def _shape_at(self, fineness: Any, values: Values) -> tuple[int, ...] | None:
        """None if the solve fails. It raises if a second one gives other outputs."""
        if (first := self.solves.get(fineness, [values])[0].outputs) is None:
            return None
        second = self.solves.afresh(fineness, values).outputs
        tolerance = _SCATTER * np.abs(first).max(initial=0)
        if second is not None and (
            second.shape != first.shape or not np.allclose(first, second, 0, tolerance)
        ):
            raise ValueError(
                f"{failure_message(fineness, values, 'gave other outputs when called again')} Its "
                "result must depend on its arguments alone: fix the seed of anything random "
                "inside it, and keep no state between calls."
            )
        return first.shape

    def _prior_draws(self) -> list[Values]:
        with suppress(NotImplementedError):  # an improper prior has none
            columns = pm.draw(self.inputs, _TRIAL_DRAWS, random_seed=0, mode=INTERPRETED)
            return [[*map(np.asarray, row)] for row in zip(*columns, strict=True)]
        return []

    def _following_data(self, length: int) -> Any:
        """An axis as long as a vector of `pm.Data` in `args`, such as times, changes with it."""
        for x in self.inputs:
            roots = [var for var in ancestors([x]) if isinstance(var, SharedVariable)]
            is_data = roots and all(isinstance(var, TensorVariable) for var in roots)
            if is_data and length > 1 and (current_shape(x) or ())[:1] == (length,):
                return x.shape[0]
        return length


def _require_signature(function: Callable[..., Any], n_args: int) -> None:
    with suppress(ValueError):  # compiled code may have no signature
        try:
            inspect.signature(function).bind(*range(1 + n_args))
        except TypeError as error:
            raise TypeError(
                f"`function` must take the resolution or step, and then the {n_args} entries of "
                f"`args`, but: {error}."
            ) from None


def _as_input(value: Any) -> TensorVariable:
    """A float64 tensor, or an int64 one if all of it is whole, so that it can count or index."""
    if isinstance(value, Variable):
        tensor = pt.as_tensor(unlabelled(value))
    elif all(isinstance(x, int) or getattr(x, "dtype", "") == "int64" for x in value):
        tensor = pt.stack([*map(unlabelled, value)])
    else:
        tensor = as_tensor(value, "args")
    return tensor.astype({"f": "float64", "b": "bool"}.get(np.dtype(tensor.dtype).kind, "int64"))


def _as_constant(value: Any) -> Any:
    """Lists, series and the like become arrays. The rest is passed on as it is."""
    if isinstance(value, dict) and is_symbolic([*value.values()]):
        raise TypeError(
            "An entry of `args` is a dict that holds PyMC variables, whose values would not reach "
            "`function`. Make each variable an entry of its own."
        )
    array = None if isinstance(value, pd.DataFrame | np.generic) else as_numbers(value, "args")
    return value if array is None else array
