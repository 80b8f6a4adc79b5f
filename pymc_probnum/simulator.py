"""A user's own solver as a forward model."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
from pytensor.graph.traversal import toposort
from pytensor.tensor import TensorVariable

from pymc_probnum.black_box import BlackBox, BlackBoxOp
from pymc_probnum.forward import Evaluate, ForwardModel
from pymc_probnum.inputs import as_tensor, current_shape, value_at
from pymc_probnum.noise import AdditiveNoise, LocalErrorNoise, Noise
from pymc_probnum.noise.low_rank import LowRankGaussian, with_static_shape
from pymc_probnum.output_noise import MeasuredErrorModel, additive, local_error, richardson
from pymc_probnum.remainder.estimate import CheckedSolve
from pymc_probnum.remainder.experiment import Experiment
from pymc_probnum.simulator_error import estimate

_MIN_ORDER = 0.4  # any slower, and extrapolation would magnify what it misses too much
_MAX_MISFIT = 0.3  # of the second change, from a multiple of the first
_NEARLY_WHOLE = 0.25  # an order this close to a whole number is rounded to it
_MIN_LOOK_AHEAD = 3


class Simulator(MeasuredErrorModel):
    """Your own solver, as a forward model. Give either `resolution` or `step`.

    With `args` it is a black box: any Python function of NumPy arrays, with no gradient. If it
    raises, or returns NaN or another shape, the solve fails and `diagnose` says why. Its solves are
    remembered, so its result must depend on its arguments alone. Without `args` it is a PyTensor
    function, which may use any PyMC variable.

    `LocalErrorNoise` runs it a second time, twice as finely, and scales the difference by
    Richardson's rule; `refined()` is that extrapolation, and `at_level(l)` is the plain run,
    `2**l` times as fine.

    Args:
        function: Takes the resolution or the step, a Python number, and then the values of `args`.
            It returns the outputs, whose shape must not depend on the resolution. Put times or
            places along the first axis, and different quantities after it.
        args: PyMC variables, lists of them, and constants of any kind.
        order: The power of the step to which the outputs' error is proportional, if it is known.
        resolution: A count, such as of steps or cells. Refining doubles it.
        step: A length, such as a time step. Refining halves it.
        shape: That of a black box's outputs, which may read `pm.Data`. By default it is solved
            to find out, and once more to see that it is not random.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        args: Sequence[Any] = (),
        order: float | None = None,
        resolution: int | None = None,
        step: float | None = None,
        shape: Any = None,
    ) -> None:
        if not callable(function):
            raise TypeError(
                f"`function` is a {type(function).__name__}, but a function of the resolution is "
                "needed. Pass the function itself, not its result."
            )
        if (resolution is None) == (step is None):
            raise TypeError("Give either `resolution`, a count, or `step`, a length.")
        if order is not None:
            _require_positive("order", order)
        if step is not None:
            _require_positive("step", step)
        elif _require_positive("resolution", resolution) % 1:
            raise ValueError(
                f"`resolution` is {resolution}, but must be a whole number; a length is a `step`."
            )
        self.order, self.step = order, step
        self.resolution = None if resolution is None else int(resolution)
        if not isinstance(args, tuple | list) or args:
            function = BlackBox(function, args, self._fineness, shape)
        elif shape is not None:
            raise TypeError(
                "`shape` is that of a black box, but there are no `args`. Pass the variables that "
                "`function` reads as `args`; or, if it returns a tensor, leave `shape` out."
            )
        self.function = function
        self._solution = self._run(self._fineness)
        self._origin: tuple[Simulator, int] = self, 0  # in the sequence of `finer`, and the level

    def __repr__(self) -> str:
        fineness = f"step={self.step}" if self.step else f"resolution={self.resolution}"
        return f"Simulator({fineness}, order={self.order})"

    @property
    def look_ahead(self) -> int:  # type: ignore[override]
        """Fewer levels for a black box whose cost grows fast, as on a mesh."""
        level, most = None, super().look_ahead
        if isinstance(self.function, BlackBox):
            first = [self._finer(self._fineness, i) for i in range(3)]
            level = self.function.affordable_level(first)
        return most if level is None else int(np.clip(level, _MIN_LOOK_AHEAD, most))

    def diagnose(self, point: Mapping[str, Any] | None = None) -> str | None:
        """Solve once, and say why that fails. None if it does not.

        Args:
            point: A value for each variable that the simulator depends on, by name, such as one
                draw of a posterior. By default, the point from which sampling starts.
        """
        return self.failure(partial(value_at, point))

    def failure(self, evaluate: Evaluate) -> str | None:
        for node in toposort([self._solution]):
            is_call = isinstance(node.op, BlackBoxOp)
            if is_call and (reason := node.op.failure([*map(evaluate, node.inputs)])):
                return reason
        is_finite = np.isfinite(evaluate(self._solution)).all()
        return None if is_finite else f"At {self._fineness}, `function` gave NaN or infinity."

    def solution(self) -> TensorVariable:
        return self._solution

    @property
    def _fineness(self) -> Any:
        """What `function` takes."""
        return self.resolution if self.step is None else self.step

    def _finer(self, fineness: Any, halvings: int) -> Any:
        return fineness * 2**halvings if self.step is None else fineness / 2**halvings

    def _at(self, fineness: Any, order: float | None = None) -> "Simulator":
        kind = "resolution" if self.step is None else "step"
        other = Simulator(self.function, order=order or self.order, **{kind: fineness})
        _require_same_shape(self._solution, other._solution)
        return other

    def _at_level(self, level: int) -> "Simulator":
        return self._at(self._finer(self._fineness, level))

    def with_step(self, step: float) -> ForwardModel:
        return super().with_step(step) if self.step is None else self._at(step)

    def finer(self, evaluate: Evaluate) -> "Simulator":
        """The next level, extrapolated at the order that is seen there, whatever was stated."""
        origin, level = self._origin[0], self._origin[1] + 1
        levels = range(max(level - 2, 0), max(level, 2) + 1)
        outputs = {i: np.asarray(evaluate(origin.at_level(i).solution())) for i in levels}
        coarse, fine = outputs[level - 1], outputs[level]
        order = _observed_order(*outputs.values())
        if order and not _nears_bound(fine, coarse + richardson(coarse, fine, order)):
            member = origin._at(origin._finer(origin._fineness, level - 1), order)._refined()
        else:
            member = origin._at_level(level)
        member._origin = origin, level
        return member

    def _run(self, fineness: Any) -> TensorVariable:
        outputs = self.function(fineness)
        if outputs is None:
            raise TypeError("`function` returned None; it must return the outputs.")
        return as_tensor(outputs, "function")

    def _error(self, coarse: TensorVariable, fineness: Any) -> TensorVariable:
        fine = self._run(self._finer(fineness, 1))
        _require_same_shape(coarse, fine)
        return richardson(coarse, fine, self.order or 1)

    def _extrapolated(self, fineness: Any) -> TensorVariable:
        coarse = self._run(fineness)
        return coarse + self._error(coarse, fineness)

    def _refined(self) -> "Simulator":
        if self.order is None:
            return self._at_level(2)
        return Simulator(
            self._extrapolated, order=self.order + 1, resolution=self.resolution, step=self.step
        )

    def _estimate(self, experiment: Experiment) -> CheckedSolve:
        def run(level: int) -> TensorVariable:
            return with_static_shape(self.at_level(level).solution())

        return estimate(run, self.order, experiment)

    def _randomise(self, noise: Noise) -> LowRankGaussian:
        solution = with_static_shape(self._solution)
        if isinstance(noise, LocalErrorNoise):
            error = self._error(solution, self._fineness)
            return local_error(solution, with_static_shape(error), noise)
        if isinstance(noise, AdditiveNoise):
            width = self.step if self.step else 1 / self._fineness
            return additive(solution, noise, width, self.order or 1)
        raise self.unsupported(noise, "LocalErrorNoise or AdditiveNoise")


def _observed_order(coarse: np.ndarray, middle: np.ndarray, fine: np.ndarray) -> float | None:
    """From the outputs at three levels. None unless the error keeps its shape as it shrinks."""
    first, second = (middle - coarse).ravel(), (fine - middle).ravel()
    with np.errstate(all="ignore"):
        ratio = first @ second / (first @ first)
        misfit = np.linalg.norm(second - ratio * first) / np.linalg.norm(second)
        order = float(-np.log2(ratio))
    if not (misfit < _MAX_MISFIT and order > _MIN_ORDER):
        return None
    return float(round(order)) if abs(order - round(order)) < _NEARLY_WHOLE else order


def _nears_bound(fine: np.ndarray, extrapolated: np.ndarray) -> bool:
    """Whether rates or probabilities, which a likelihood needs in range, might be carried out."""
    pairs = (fine, extrapolated), (1 - fine, 1 - extrapolated)
    return any((room >= 0).all() and (left < room / 2).any() for room, left in pairs)


def _require_same_shape(coarse: TensorVariable, fine: TensorVariable) -> None:
    if (shape := current_shape(coarse)) != current_shape(fine):
        raise ValueError(
            f"`function` returns shape {shape}, but {current_shape(fine)} when refined. Return "
            "the outputs at the same times or places, whatever the resolution."
        )


def _require_positive(name: str, value: Any) -> float:
    if not (isinstance(value, Real) and 0 < float(value) < np.inf):
        raise ValueError(f"`{name}` is {value!r}, but must be a positive number.")
    return float(value)
