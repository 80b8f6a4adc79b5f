"""The time-stepping methods. Each writes its step once, as PyTensor mathematics."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import zip_longest
from typing import Any, ClassVar

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.tensor import TensorVariable

from pymc_probnum.inputs import as_array, is_symbolic
from pymc_probnum.ode.step.vector_field import VectorField

from . import tableaus

# Times closer than this, relative to their size, are the same time.
TIME_RESOLUTION = 2.0**-46
MAX_STEPS = 100_000_000


def stage_time(t: TensorVariable, h: TensorVariable, share: float) -> TensorVariable:
    """`t + share * h`, kept just inside the step so that a switch at either end is not felt."""
    margin = disconnected_grad(TIME_RESOLUTION * (abs(t) + abs(h)) + 1e-300)
    elapsed = h - margin if share == 1 else share * h
    return t + (margin if share == 0 else pt.switch(elapsed > margin, elapsed, margin))


def _combine(start: Any, h: Any, weights: Sequence[float], slopes: Sequence[Any]) -> Any:
    # Adding the newest slope last keeps the chain from one stage to the next short.
    terms = [(h * w) * slope for w, slope in zip(weights, slopes, strict=False) if w]
    return reduce(operator.add, terms, start)


def _slopes(
    tableau: tableaus.Tableau, f: VectorField, t: Any, h: Any, z: Any
) -> list[TensorVariable]:
    slopes: list[TensorVariable] = []
    for row, share in zip(tableau.a, tableau.c, strict=True):
        slopes.append(f(stage_time(t, h, share), _combine(z, h, row, slopes)))
    return slopes


def _positive(value: Any, name: str) -> np.ndarray:
    if is_symbolic(value):
        raise TypeError(f"`{name}` is a tensor, but must be a plain number.")
    array = as_array(value, name)
    if not np.all((array > 0) & np.isfinite(array)):
        raise ValueError(f"`{name}` is {value!r}, but must be positive and finite.")
    return array


class Method(ABC):
    order: ClassVar[int]
    is_implicit: ClassVar[bool] = False

    @abstractmethod
    def advance(
        self, f: VectorField, t: TensorVariable, h: Any, z: TensorVariable
    ) -> TensorVariable:
        """The state one step later."""

    @abstractmethod
    def refined(self) -> "Adaptive":
        """A method whose error is negligible beside this one's."""


@dataclass(frozen=True, repr=False)
class FixedStep(Method):
    """A method on a grid that is chosen in advance.

    Args:
        step: The spacing of a uniform grid that starts at `t0`.
        grid: Or the nodes themselves, which must cover `t0` and every output time.
    """

    step: Any = None
    grid: Any = None

    # Step times eigenvalue, past which `local_error` starts to fail; None if it never does.
    splits_from: ClassVar[float | None] = None

    def __post_init__(self) -> None:
        name = type(self).__name__
        if (self.step is None) == (self.grid is None):
            raise ValueError(
                f"Give a step or a grid, as in {name}(step=0.1) or {name}(grid=nodes)."
            )
        if self.grid is None:
            if (step := _positive(self.step, "step")).ndim:
                raise ValueError(f"`step` must be one number; for nodes, write {name}(grid=nodes).")
            object.__setattr__(self, "step", float(step))
            return
        nodes = np.unique(grid := as_array(self.grid, "grid"))
        if grid.ndim != 1 or len(nodes) < 2 or not np.isfinite(nodes).all():
            raise ValueError(
                f"`grid` is {grid}, but must be a vector of at least two finite times."
            )
        object.__setattr__(self, "grid", tuple(nodes.tolist()))

    def __repr__(self) -> str:
        spacing = f"step={self.step}" if self.grid is None else f"grid=<{len(self.grid)} nodes>"
        return f"{type(self).__name__}({spacing})"

    def local_error(self, f: VectorField, t: Any, h: Any, z: Any, result: Any) -> TensorVariable:
        """The exact step minus `result`, estimated by step doubling."""
        halved = self.advance(f, t + h / 2, h / 2, self.advance(f, t, h / 2, z))
        return (halved - result) / (1 - 0.5**self.order)

    def refined(self) -> "Adaptive":
        return (Rosenbrock if self.is_implicit else Tsit5)(rtol=1e-8, max_steps=1_000_000)


class _Explicit(FixedStep):
    tableau: ClassVar[tableaus.Tableau]
    better: ClassVar[tableaus.Tableau | None] = None

    def advance(
        self, f: VectorField, t: TensorVariable, h: Any, z: TensorVariable
    ) -> TensorVariable:
        return _combine(z, h, self.tableau.b, _slopes(self.tableau, f, t, h, z))

    def local_error(self, f: VectorField, t: Any, h: Any, z: Any, result: Any) -> TensorVariable:
        if self.better is None:
            return super().local_error(f, t, h, z, result)
        # A step of a higher order costs about as much as step doubling, and misses less.
        slopes = _slopes(self.better, f, t, h, z)
        if self.better.a[: len(self.tableau.a)] == self.tableau.a:
            weights = [a - b for a, b in zip_longest(self.better.b, self.tableau.b, fillvalue=0)]
            return _combine(0, h, weights, slopes)
        return _combine(z - result, h, self.better.b, slopes)


class Euler(_Explicit):
    """The explicit Euler method: order 1, one evaluation a step. Takes `step` or `grid`."""

    order, tableau, better, splits_from = 1, tableaus.EULER, tableaus.KUTTA3, 0.6


class Heun(_Explicit):
    """The explicit trapezoidal rule: order 2, two evaluations a step. Takes `step` or `grid`."""

    order, tableau, better, splits_from = 2, tableaus.HEUN, tableaus.RK4, 0.7


class RK4(_Explicit):
    """The classical Runge-Kutta method: order 4, four evaluations. Takes `step` or `grid`."""

    order, tableau, splits_from = 4, tableaus.RK4, 1.0


class ImplicitEuler(FixedStep):
    """The backward Euler method: order 1 and L-stable. Takes `step` or `grid`."""

    order, is_implicit, theta = 1, True, 1.0

    def advance(
        self, f: VectorField, t: TensorVariable, h: Any, z: TensorVariable
    ) -> TensorVariable:
        return f.implicit(stage_time(t, h, 1), z, h)

    def local_error(self, f: VectorField, t: Any, h: Any, z: Any, result: Any) -> TensorVariable:
        # The defect of the straight line, by Radau's rule, whose node at the end has none. The
        # resolvents carry it to the end of the step, and damp its stiff part.
        node = (stage_time(t, h, 1 / 3), (2 * z + result) / 3)
        damped = f.resolvent(*node, h / 4)
        carried = damped(damped(h * f(*node) - (result - z)))
        return (carried + 2 * damped(carried)) / 4


class ImplicitMidpoint(FixedStep):
    """The implicit midpoint rule: order 2, A-stable and symplectic. Takes `step` or `grid`."""

    order, is_implicit, theta, splits_from = 2, True, 0.5, 0.8

    def advance(
        self, f: VectorField, t: TensorVariable, h: Any, z: TensorVariable
    ) -> TensorVariable:
        return 2 * f.implicit(stage_time(t, h, 1 / 2), z, h / 2) - z


@dataclass(frozen=True)
class Adaptive(Method):
    """A method that chooses its steps to keep each one's error below `atol + rtol * |y|`.

    Args:
        rtol: One number, or one for each state.
        atol: Likewise. By default a millionth of `rtol` times the largest size that any state
            has had so far, which suits any choice of units.
        max_steps: After this many attempts, not counting those that reach an output, it fails.
    """

    rtol: Any = 1e-6
    atol: Any = None
    max_steps: int = 100_000

    def __post_init__(self) -> None:
        for name in ("rtol", "atol")[: 1 if self.atol is None else 2]:
            values = _positive(getattr(self, name), name)
            object.__setattr__(self, name, tuple(values.flat) if values.ndim else float(values))
        if np.min(self.rtol) < 1e-15:
            raise ValueError(f"`rtol` is {self.rtol}, but float64 cannot do better than 1e-15.")
        if _positive(self.max_steps, "max_steps") > MAX_STEPS:
            raise ValueError(f"`max_steps` is {self.max_steps}, but the limit is {MAX_STEPS:,}.")
        object.__setattr__(self, "max_steps", int(self.max_steps))

    @abstractmethod
    def attempt(
        self, f: VectorField, t: Any, h: Any, z: Any
    ) -> tuple[TensorVariable, TensorVariable]:
        """The state one step later, and an estimate of its error."""

    def advance(
        self, f: VectorField, t: TensorVariable, h: Any, z: TensorVariable
    ) -> TensorVariable:
        return self.attempt(f, t, h, z)[0]

    def refined(self) -> "Adaptive":
        rtol = np.clip(np.divide(self.rtol, 100), 1e-14, 1e-7)
        atol = None if self.atol is None else np.multiply(self.atol, np.min(rtol / self.rtol))
        return replace(self, rtol=rtol, atol=atol, max_steps=min(10 * self.max_steps, MAX_STEPS))


class Tsit5(Adaptive):
    """Tsitouras's explicit pair of orders 5 and 4: the default, for problems that are not stiff.

    Takes `rtol`, `atol` and `max_steps`.
    """

    order = 5

    def attempt(
        self, f: VectorField, t: Any, h: Any, z: Any
    ) -> tuple[TensorVariable, TensorVariable]:
        slopes = _slopes(tableaus.TSIT5, f, t, h, z)
        return _combine(z, h, tableaus.TSIT5.b, slopes), _combine(
            0, h, tableaus.TSIT5.error, slopes
        )


class Rosenbrock(Adaptive):
    """Steinebach's Rodas5P, for stiff problems: order 5, L-stable, one factorisation a step.

    Takes `rtol`, `atol` and `max_steps`.
    """

    order, is_implicit = 5, True

    def attempt(
        self, f: VectorField, t: Any, h: Any, z: Any
    ) -> tuple[TensorVariable, TensorVariable]:
        gamma, start = tableaus.RODAS_GAMMA, stage_time(t, h, 0)
        resolvent, drift = f.resolvent(start, z, gamma * h), f.time_derivative(start, z)
        stages: list[TensorVariable] = []
        for a, coupling, c, d in zip(
            tableaus.RODAS_A,
            tableaus.RODAS_COUPLING,
            tableaus.RODAS_C,
            tableaus.RODAS_D,
            strict=True,
        ):
            point = _combine(z, 1, a, stages)
            earlier = _combine(gamma * d * h * h * drift, gamma, coupling, stages)
            stages.append(resolvent(earlier + (gamma * h) * f(stage_time(t, h, c), point)))
        return point + stages[-1], stages[-1]
