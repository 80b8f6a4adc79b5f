"""What a formula is: one step, written once as PyTensor mathematics.

Formulas only add states and scale them, so the same code steps a tensor or a state with a tangent.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.tensor import TensorVariable

type State = Any  # a TensorVariable, or a Dual
type RightHandSide = Any  # a VectorField, or a TangentField


def stage_time(t: TensorVariable, h: TensorVariable, share: float) -> TensorVariable:
    """`t + share * h`, kept just inside the step: `rhs` may be singular at an end, like 1 / t."""
    margin = disconnected_grad(2.0**-51 * abs(t) + 2.0**-46 * abs(h) + 1e-300)
    elapsed = h - margin if share == 1 else share * h
    return t + (margin if share == 0 else pt.switch(elapsed > margin, elapsed, margin))


def combine(start: State | None, h: Any, weights: Sequence[float], slopes: Sequence[Any]) -> State:
    """`start + h * sum(weights * slopes)`."""
    # Adding the newest slope last keeps the chain from one stage to the next short.
    for weight, slope in zip(weights, slopes, strict=False):
        if weight:
            term = slope * (h * weight)
            start = term if start is None else start + term
    return start


class LocalError(NamedTuple):
    """The exact step minus a formula's.

    Attributes:
        estimate: Its leading terms.
        next_term: About `h J estimate`, for the Jacobian `J`: the direction of what they miss.
        bend: The part of the estimate that comes from a change of `J` along the step, if known.
    """

    estimate: State
    next_term: State
    bend: State | None = None


class Formula(ABC):
    """How to take one step.

    Attributes:
        order: That of the global error.
        is_implicit: Whether a step solves linear systems.
        damps_stiffness: Whether `local_error` holds for stiff parts that have come to rest.
        splits_from: Step times eigenvalue, past which `local_error` starts to fail, if it does.
    """

    order: int
    is_implicit: bool = False
    damps_stiffness: bool = False
    splits_from: float | None = None

    @abstractmethod
    def advance(self, f: RightHandSide, t: Any, h: Any, z: State) -> State:
        """The state one step later."""

    def local_error(self, f: RightHandSide, t: Any, h: Any, z: State, result: State) -> LocalError:
        """That of `result`, by step doubling."""
        halved = self.advance(f, t + h / 2, h / 2, self.advance(f, t, h / 2, z))
        error, end = (halved - result) / (1 - 0.5**self.order), stage_time(t, h, 1)
        next_term = (f(end, result + error) - f(end, result)) * h
        if self.damps_stiffness:
            next_term = f.resolvent(end, result, h / 4)(next_term)
        return LocalError(error, next_term)


@dataclass(frozen=True)
class Attempt:
    """A step, with all that is needed to judge it and to read inside it.

    Attributes:
        path: The dense output, as the control points of a Bezier curve. The first is the old state
            and the last the new.
        slope: The right-hand side at the new state.
        errors: Estimates, all of which must meet the tolerance.
        stages: What the gradient would otherwise compute again.
        response: From a small change of the right-hand side, to that of the step's result.
        secant: A difference of two states at one time, and that of their slopes. Their ratio
            estimates the Jacobian's largest eigenvalue.
    """

    path: list[State]
    slope: State
    errors: list[State]
    stages: list[State]
    response: Callable[[TensorVariable], TensorVariable]
    secant: tuple[State, State] | None = None


class EmbeddedFormula(Formula):
    """A formula that estimates its own error, so that a tolerance can choose its steps."""

    @abstractmethod
    def attempt(self, f: RightHandSide, t: Any, h: Any, z: State, slope: State) -> Attempt:
        """One step from `z`, where the right-hand side is `slope`."""

    def refined_path(self, f: RightHandSide, t: Any, h: Any, path: list[State]) -> list[State]:
        """A better dense output, at a cost that only a step with something inside it pays."""
        return path

    def advance(self, f: RightHandSide, t: Any, h: Any, z: State) -> State:
        return self.attempt(f, t, h, z, f(stage_time(t, h, 0), z)).path[-1]
