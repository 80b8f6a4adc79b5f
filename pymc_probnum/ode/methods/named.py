"""The methods that users name: each a formula under a step control."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np

from . import tableaus
from .controls import MAX_STEPS, ErrorControl, FixedGrid, StepControl
from .explicit import EmbeddedRungeKutta, RungeKutta
from .formula import EmbeddedFormula, Formula
from .implicit import BackwardEulerRule, MidpointRule
from .rosenbrock import Rodas5P

_RTOL = 1e-6
_HIGH_ORDER_FROM = 1e-9  # the rtol at which order 9 has overtaken order 5
_TIGHTEST_LEVEL = 1e-14  # of rtol; below it rounding outweighs the method's error
# The (rtol, min_steps) of the reference solvers. As their steps shorten whatever the error estimate
# says, they do not share its blind spots.
_REFERENCES = ((1e-8, 512), (1e-10, 4096), (1e-12, 32768), (1e-12, 262144))


class Method(ABC):
    """A way to solve an ODE.

    Attributes:
        formula: How a step is taken.
        stiff_formula: What takes over if the problem turns out to be stiff.
    """

    formula: ClassVar[Formula]
    stiff_formula: ClassVar[EmbeddedFormula | None] = None
    order: ClassVar[int]

    def __init_subclass__(cls) -> None:
        if hasattr(cls, "formula"):
            cls.order = cls.formula.order

    @property
    @abstractmethod
    def control(self) -> StepControl:
        """Where the steps end."""

    @abstractmethod
    def refined(self) -> "Adaptive":
        """A method whose error is negligible beside this one's."""

    @abstractmethod
    def halved(self) -> Self:
        """This method, with steps about half as long."""

    @property
    def plain_formula(self) -> Formula:
        """That of a solve without solver noise."""
        return self.formula

    def finer(self) -> "Method":
        """The first reference solver that is finer than this method, or else this method."""
        kind, control = Rosenbrock if self.formula.is_implicit else Auto, self.control
        own = control if isinstance(control, ErrorControl) else Auto().control
        for rtol, min_steps in _REFERENCES:
            if min_steps > own.min_steps:
                rtol = max(min(rtol, np.min(own.rtol) / 10), _TIGHTEST_LEVEL)
                max_steps = min(10 * own.max_steps + min_steps, MAX_STEPS)
                return kind(rtol=rtol, max_steps=max_steps, min_steps=min_steps)
        return self


@dataclass(frozen=True, repr=False)
class FixedStep(Method):
    """A method on a grid that is chosen in advance.

    Args:
        step: The spacing of a uniform grid that starts at `t0`.
        grid: Or the nodes themselves, which must cover `t0` and every output time.
    """

    step: Any = None
    grid: Any = None

    def __post_init__(self) -> None:
        control = FixedGrid.of(self.step, self.grid, type(self).__name__)
        object.__setattr__(self, "step", control.step)
        object.__setattr__(self, "grid", control.nodes)

    def __repr__(self) -> str:
        spacing = f"step={self.step}" if self.grid is None else f"grid=<{len(self.grid)} nodes>"
        return f"{type(self).__name__}({spacing})"

    @property
    def control(self) -> FixedGrid:
        return FixedGrid(self.step, self.grid)

    def refined(self) -> "Adaptive":
        return (Rosenbrock if self.formula.is_implicit else Auto)(rtol=1e-8, max_steps=1_000_000)

    def halved(self) -> Self:
        if self.grid is None:
            return replace(self, step=self.step / 2)
        nodes = np.array(self.grid)
        return replace(self, grid=np.append(nodes, (nodes[1:] + nodes[:-1]) / 2))


class Euler(FixedStep):
    """The explicit Euler method: order 1, one evaluation a step. Takes `step` or `grid`."""

    formula = RungeKutta(
        tableaus.EULER,
        order=1,
        splits_from=0.55,
        better=tableaus.KUTTA3,
        next_weights=(0.5, -1, 0.5),
    )


class Heun(FixedStep):
    """The explicit trapezoidal rule: order 2, two evaluations a step. Takes `step` or `grid`."""

    formula = RungeKutta(
        tableaus.HEUN,
        order=2,
        splits_from=0.68,
        better=tableaus.RK4,
        next_weights=(0, 4 / 3, -4 / 3, 2 / 3, 0, -2 / 3),
    )


class RK4(FixedStep):
    """The classical Runge-Kutta method: order 4, four evaluations. Takes `step` or `grid`."""

    formula = RungeKutta(tableaus.RK4, order=4, splits_from=0.85)


class ImplicitEuler(FixedStep):
    """The backward Euler method: order 1 and L-stable. Takes `step` or `grid`."""

    formula, theta = BackwardEulerRule(), 1.0


class ImplicitMidpoint(FixedStep):
    """The implicit midpoint rule: order 2, A-stable and symplectic. Takes `step` or `grid`."""

    formula, theta = MidpointRule(), 0.5


@dataclass(frozen=True)
class Adaptive(Method):
    """A method that chooses its steps to keep each one's error below `atol + rtol * |y|`.

    Args:
        rtol: One number, or one for each state.
        atol: Likewise. By default each state gets its own, far below its size, in any units.
        max_steps: After this many attempts, not counting those that reach a dose, it fails.
        min_steps: No step is longer than the span divided by this, so that none passes over a
            pulse that cannot be read from the right-hand side's graph.
    """

    rtol: Any = _RTOL
    atol: Any = None
    max_steps: int = 100_000
    min_steps: int = field(default=16, repr=False)

    def __post_init__(self) -> None:
        control = ErrorControl.of(self.rtol, self.atol, self.max_steps, self.min_steps)
        for name, value in vars(control).items():
            object.__setattr__(self, name, value)

    @property
    def control(self) -> ErrorControl:
        return ErrorControl(self.rtol, self.atol, self.max_steps, self.min_steps)

    def refined(self) -> Self:
        return self.tightened(np.minimum(np.divide(self.rtol, 100), 1e-7), more_steps=10)

    def halved(self) -> Self:
        return self.tightened(np.divide(self.rtol, 2**self.order), more_steps=2)

    def split(self) -> Self:
        """This method, with steps short enough that their error can be estimated.

        That takes a loose tolerance half of the way, in decades, to the default one.
        """
        return self.tightened(np.minimum(self.rtol, np.sqrt(np.multiply(self.rtol, _RTOL))), 1)

    def tightened(self, rtol: np.ndarray, more_steps: int) -> Self:
        rtol = np.maximum(rtol, _TIGHTEST_LEVEL)
        atol = None if self.atol is None else np.multiply(self.atol, np.min(rtol / self.rtol))
        max_steps = min(more_steps * self.max_steps, MAX_STEPS)
        return replace(self, rtol=rtol, atol=atol, max_steps=max_steps)


class Tsit5(Adaptive):
    """Tsitouras's explicit pair of orders 5 and 4, for problems that are not stiff.

    Takes `rtol`, `atol`, `max_steps` and `min_steps`.
    """

    formula = EmbeddedRungeKutta(tableaus.TSIT5, order=5)


class Vern9(Adaptive):
    """Verner's explicit pair of orders 9 and 8, for smooth problems at an `rtol` of 1e-9 or less.

    Takes `rtol`, `atol`, `max_steps` and `min_steps`.
    """

    formula = EmbeddedRungeKutta(tableaus.VERN9, order=9)


class Rosenbrock(Adaptive):
    """Steinebach's Rodas5P, for stiff problems: order 5, L-stable, one factorisation a step.

    Takes `rtol`, `atol`, `max_steps` and `min_steps`.
    """

    formula = Rodas5P()


class Auto(Adaptive):
    """The default: `Tsit5`, and `Rosenbrock` for any solve that turns out to be stiff.

    The choice is made afresh for each set of parameters. At an `rtol` of 1e-9 or less, `Vern9`
    takes the place of `Tsit5`. Takes `rtol`, `atol`, `max_steps` and `min_steps`.
    """

    formula, stiff_formula = Tsit5.formula, Rodas5P()

    @property
    def plain_formula(self) -> Formula:
        return Vern9.formula if np.max(self.rtol) <= _HIGH_ORDER_FROM else self.formula
