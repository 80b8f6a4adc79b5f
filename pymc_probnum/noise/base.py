"""What a randomisation is, and what it sees of a solver's step."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pymc_probnum.coercion import as_array
from pymc_probnum.inputs import is_symbolic


@dataclass(frozen=True)
class Step:
    """One step, as a randomisation sees it. States are flattened.

    Attributes:
        t: The time at which the step starts.
        h: Its length. A dose, or an output between two nodes, cuts it short of `cell`.
        cell: The length of the grid cell in which it lies.
        state: The state before the step.
        error: The signed estimate of its local error: the exact result minus the method's.
        next_term: About `h J error`, for the Jacobian `J`: the direction of what `error` misses.
        order: The method's order.
    """

    t: TensorVariable
    h: TensorVariable
    cell: TensorVariable
    state: TensorVariable
    error: TensorVariable
    next_term: TensorVariable
    order: int


class Noise:
    """A randomisation. Subclass it and override `increment` or `length` to supply your own.

    Both receive `zeta`: the current values of `size` independent Ornstein-Uhlenbeck processes,
    each standard normal at any one time. They may use any PyMC variable.

    Attributes:
        correlation_time: How long `zeta` remembers its past. With 0 it is drawn afresh in each
            cell of the grid; None stands for a quarter of the span of the data.
        limit: If set, `zeta` is squashed smoothly to lie within this bound.
        centred: Whether the noise corrects the solution, so that its mean is not the method's.
        is_diffusion: Whether it stays as the step shrinks, and so makes the equation stochastic.
    """

    correlation_time: Any = 0
    limit: float | None = None
    centred: bool | None = False

    def size(self, n_states: int) -> int:
        """The length of `zeta`."""
        return 1

    def increment(self, step: Step, zeta: TensorVariable) -> TensorVariable:
        """What is added to the state after the step; it must vanish with `step.h`."""
        return pt.zeros(step.state.type.shape)

    def length(self, step: Step, zeta: TensorVariable) -> TensorVariable:
        """The length of the step that the method really takes."""
        return step.h

    @property
    def splitting(self) -> TensorVariable | None:
        """How fully a step is split if its error estimate cannot be trusted: 0 to 1, or None."""
        return None

    @property
    def is_diffusion(self) -> bool:
        return False

    @property
    def independent(self) -> bool:
        """Whether `zeta` is drawn afresh in each cell."""
        time = self.correlation_time
        return time is not None and not is_symbolic(time) and time == 0


def require_non_negative(**arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None and not is_symbolic(value):
            array = as_array(value, name)
            if not np.all((array >= 0) & np.isfinite(array)):
                raise ValueError(f"`{name}` is {value!r}, but must be finite and at least 0.")
