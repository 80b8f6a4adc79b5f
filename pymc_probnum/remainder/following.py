"""Measures the remainder again when `pm.set_data` changes what it was measured with.

The refined mesh and steps are part of the graph, and stay. If they no longer serve, that raises.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt
from numba.extending import register_jitable
from pytensor.compile import SharedVariable
from pytensor.gradient import disconnected_grad
from pytensor.graph import Apply, Variable, ancestors
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_and_cache_key
from pytensor.tensor import TensorVariable

from pymc_probnum.backends.native_op import NativeOp
from pymc_probnum.backends.numba_dispatch import call_kernel
from pymc_probnum.inputs import current_shape, current_value, replaced, with_observations
from pymc_probnum.noise.low_rank import LowRankGaussian

from .draws import packed, unpacked
from .estimate import CheckedSolve
from .experiment import Experiment, ObservedData

GAP = 1.2345e100  # stands for NaN, so that it equals itself
ANY_CHANGE = 1e150  # the weight of an input whose least change calls for a new measurement
STALE = 0.02  # the share of the outputs' spread that may be missed, if a new build would miss less
_MEASURING = threading.RLock()  # a sampler's threads all meet the new data at once


class Following:
    """An estimate of the exact outputs, whose remainder follows the data."""

    def __init__(
        self, estimate: Callable[[Experiment], CheckedSolve], experiment: Experiment
    ) -> None:
        self._estimate, self._built = estimate, estimate(experiment)
        self._experiment = replace(experiment)  # without its compiled functions
        data, solution = experiment.data, experiment.solution
        read = ancestors([with_observations(solution if data is None else data.predict(solution))])
        self._settings = [x for x in read if is_setting(x)]
        self._shape = current_shape(solution)
        self._built_settings = current_value(_without_nan(self._settings))

    def gaussian(self, data: TensorVariable | None = None) -> LowRankGaussian:
        """The outputs, for the density of `data`, or else for a draw."""
        remainder = self._built.remainder
        if data is not None and self._experiment.data is not None:
            remainder = remainder.read_from(self._for_data.of(self._settings, data))
        elif self._settings:
            remainder = remainder.read_from(self._for_draws.of(self._settings))
        return self._built.gaussian(remainder)

    @cached_property
    def _for_data(self) -> "Remeasure":
        return Remeasure(
            self._measured, self._memo(self._built_settings, self._experiment, self._built)
        )

    @cached_property
    def _for_draws(self) -> "Remeasure":
        experiment = replace(self._experiment, data=None)
        return Remeasure(self._measured, self._memo(self._built_settings, experiment, self._built))

    def _memo(self, settings: Any, experiment: Experiment, estimate: CheckedSolve) -> "Memo":
        inputs, weights = [settings], [np.full(len(settings), ANY_CHANGE)]
        if (data := experiment.data) is not None:
            inputs.append(np.nan_to_num(data.values, nan=GAP).ravel())
            # A gap that is filled counts, and so does any change to data that are all zero.
            known = data.weights / (experiment.reach * np.sqrt(data.weights.size))
            weights.append(np.where(known > 0, known, ANY_CHANGE).ravel())
        return Memo(np.concatenate(inputs), np.concatenate(weights), estimate.remainder.vector)

    def _measured(self, inputs: np.ndarray) -> "Memo":
        given = np.where(inputs == GAP, np.nan, inputs)
        values = unpacked(given, self._settings)
        n = sum(x.ndim + x.size for x in values)
        settings = {x: x.type.make_constant(v) for x, v in zip(self._settings, values, strict=True)}
        if (shape := current_shape(replaced(self._experiment.solution, settings))) != self._shape:
            raise self._outdated(f"its outputs' shape has gone from {self._shape} to {shape}")
        data: ObservedData | None = None
        if len(inputs) > n and (seen := self._experiment.data):
            if (count := len(inputs) - n) != seen.values.size:
                raise self._outdated(f"it has {count} observations, not {seen.values.size}")
            data = replace(seen, values=given[n:].reshape(seen.values.shape))
        experiment = replace(self._experiment, data=data, settings=settings, fits=[])
        fresh = self._estimate(experiment)
        stale = self._built.judged_by(fresh)
        if not stale.missed_share <= max(STALE, 2 * self._built.missed_share):
            raise self._outdated(
                "the mesh or the steps that its solver noise chose then now miss "
                f"{stale.missed_share:.0%} of the outputs' spread"
            )
        return self._memo(inputs[:n], experiment, stale)

    def _outdated(self, reason: str) -> ValueError:
        names = ", ".join(sorted(f"`{x.name}`" for x in self._settings if x.name))
        return ValueError(
            f"The data ({names or 'the observed ones'}) have changed since this model was built, "
            f"and {reason}. Build the model again, with the new data."
        )


def is_setting(var: Variable) -> bool:
    """Whether it is an array that `pm.set_data` can change."""
    return isinstance(var, SharedVariable) and isinstance(var.get_value(borrow=True), np.ndarray)


def _without_nan(settings: Sequence[Variable], *data: TensorVariable) -> TensorVariable:
    vector = pt.concatenate([packed(settings), *(x.ravel() for x in data)])
    return pt.nan_to_num(vector, nan=GAP)


def is_unchanged(settings: Sequence[Variable]) -> TensorVariable:
    """Whether these still have the shapes and the values that they have today."""
    now = _without_nan(settings)
    then = np.asarray(current_value(now))
    # The shapes come first, so a vector of another length differs within this one's.
    return pt.eq(pt.concatenate([now, then])[: len(then)], then).all()


@dataclass(frozen=True, eq=False)
class Memo:
    """A remainder, which serves for any inputs whose weighted distance from these is at most 1."""

    inputs: np.ndarray
    weights: np.ndarray
    remainder: np.ndarray


@register_jitable
def _serves(now: np.ndarray, then: np.ndarray, weights: np.ndarray) -> bool:
    return len(now) == len(then) and np.sum(((now - then) * weights) ** 2) <= 1


class Remeasure(NativeOp):
    """The remainder's vector for today's data. It calls Python only if those have changed."""

    gufunc_signature = "(n),(m),(m),(r)->(r)"

    def __init__(self, measure: Callable[[np.ndarray], Memo], built: Memo) -> None:
        self._measure, self._memos = measure, [built]

    def of(self, settings: Sequence[Variable], *data: TensorVariable) -> TensorVariable:
        now = disconnected_grad(_without_nan(settings, *data))
        return self(now, *vars(self._memos[0]).values())

    def output_shapes(self, shapes: Sequence[Any]) -> list[tuple[Any, ...]]:
        return [tuple(shapes[3])]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[False] for _ in node.inputs]

    def evaluate(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        with _MEASURING, np.errstate(over="ignore"):
            found = (x for x in self._memos if _serves(arrays[0], x.inputs, x.weights))
            if (memo := next(found, None)) is None:
                self._memos.append(memo := self._measure(arrays[0].copy()))
        return [memo.remainder.copy()]


@register_funcify_and_cache_key(Remeasure)
def _funcify(op: Remeasure, node: Apply, **_: Any) -> tuple[Callable, str]:
    call_python, key = call_kernel(op, node)

    @numba_njit
    def remainder(now: Any, then: Any, weights: Any, built: Any) -> np.ndarray:
        if _serves(now, then, weights):
            return built.copy()
        return call_python(now, then, weights, built)

    return remainder, f"{key}_unless_unchanged"
