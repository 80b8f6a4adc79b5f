"""A checked initial value problem, and the Op that solves it."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.graph import Constant
from pytensor.tensor import TensorVariable

from pymc_probnum.forward import Observe
from pymc_probnum.inputs import current_shape, current_value, is_fixed
from pymc_probnum.ode.methods import Method, Rosenbrock
from pymc_probnum.ode.methods.controls import FixedGrid
from pymc_probnum.per_row import RowFunction

from . import simd  # noqa: F401 (registers a rewrite)
from .loop.build import graphs_for
from .mass import takes_mass
from .ops import Integrate
from .program import INPUTS, EquationGraph, Input, NoiseGraph, ObserveGraph, Program
from .queue import queue_of
from .schedule import Jumps, Schedule, as_subjects
from .status import STATUS, STEPS
from .steady import SteadyRows, settling_method
from .step.resolvent import MAX_DENSE_STATES, linear_system
from .tracing import in_float64

# By their kind in `INPUTS`. A kind that has several is a list.
type Inputs = Mapping[str, TensorVariable | list[TensorVariable]]

_OF_NOISE = ("knots", "span", "memory", "cell")

MAX_STATES, MAX_IMPLICIT_STATES = 1_000_000, 200_000

# In doubles. Pages that are never written cost nothing, and past the tape, checkpoints serve.
_LARGEST_TAPE = 4_000_000  # about the most that malloc reuses
_LARGE_SYSTEM_TAPE, _LARGE_BATCH_TAPE = 2**11, 2**16  # for each state
_LARGE_SYSTEM_MOST = 2**26
_TAPE_PER_STATE, _LONG_GRID = 2**19, 5_000


def require_finite_start(y0: TensorVariable) -> None:
    if isinstance(y0, Constant) and not np.isfinite(y0.data).all():
        raise ValueError(f"`y0` is {y0.data}, but every entry must be finite.")


def require_method(method: Any, n_states: int) -> None:
    if not isinstance(method, Method):
        raise TypeError(
            f"`method` is {method!r}, but a method object is needed, such as pmp.Tsit5(), "
            "pmp.Rosenbrock() or pmp.RK4(step=0.1)."
        )
    limit = MAX_IMPLICIT_STATES if method.formula.is_implicit else MAX_STATES
    if not 0 < n_states <= limit:
        message = f"`y0` has {n_states} states, but {method} takes 1 to {limit:,}."
        if limit < n_states <= MAX_STATES:
            message += " An explicit method, or pmp.Heat, takes more."
        raise ValueError(message)
    method.control.require_states(n_states)


@dataclass(frozen=True, eq=False)
class Definition:
    """The user's arguments as tensors and graphs. `Program` describes the fields they share.

    Attributes:
        per_subject: Those of `y0`, `t0` and the `parameters` that have an axis of subjects.
        schedule: Of the rows at finite times.
        per_jump: Those of the `parameters` that have an axis of jumps.
    """

    method: Method
    equation: EquationGraph
    parameters: list[TensorVariable]
    y0: TensorVariable
    state_shape: tuple[int, ...]
    per_subject: frozenset[str]
    schedule: Schedule
    jumps: Jumps | None
    accumulators: tuple[int, ...]
    steady: SteadyRows | None = None
    per_jump: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        if self.equation.has_mass and not takes_mass(self.method):
            raise ValueError(
                f"`mass` is {'singular' if self.equation.constraints else 'large'}, which "
                f"{self.method} cannot take. Use the default method, or pmp.Rosenbrock()."
            )

    @property
    def n_states(self) -> int:
        return math.prod(self.state_shape)

    @property
    def is_batch(self) -> bool:
        return "y0" in self.per_subject

    @property
    def n_subjects(self) -> int | None:
        """How many subjects a batch has today, if that is known."""
        return (current_shape(self.y0) or (None,))[0]

    def rows_at(self, times: TensorVariable, subject: Any) -> Schedule:
        """Other outputs of a batch."""
        subjects = as_subjects(subject, "subject", times, self.n_subjects)
        return replace(self.schedule, times=times, subjects=subjects)

    def measured(self, solution: TensorVariable, observe: Observe | None) -> TensorVariable:
        if observe is None:
            return solution
        return RowFunction.of(observe)(pt.specify_shape(solution, (None, *self.state_shape)))

    def solve(self, transient: list[TensorVariable] | None = None) -> list[TensorVariable]:
        """All the outputs and the report, from those at finite times."""
        if self.steady is None:
            return transient or self.integrate()
        steady, steady_report = settled = self.settle(self.steady)
        if self.steady.are_all and transient is None:
            return settled
        values, report = transient or self.integrate()
        has_failed = report[..., STATUS] > 0
        has_run = (steady_report[..., STATUS] > 0) | (steady_report[..., STEPS] > 0)
        report = pt.switch((has_run & ~has_failed)[..., None], steady_report, report)
        return [self.steady.merged(steady, values), report]

    def settle(self, rows: SteadyRows) -> list[TensorVariable]:
        """The outputs and the report of the solve that gives these rows."""
        problem = replace(self, method=settling_method(self.method))
        require_method(problem.method, self.n_states)
        return problem.integrate(rows.schedule, settles=True)

    def integrate(
        self,
        rows: Schedule | None = None,
        inputs: Inputs | None = None,
        noise: NoiseGraph | None = None,
        observe: ObserveGraph | None = None,
        smooth: bool = False,
        settles: bool = False,
    ) -> list[TensorVariable]:
        """The outputs and the report of one program, with further `inputs`."""
        rows = rows or self.schedule
        given = {"y0": self.y0, "t0": rows.t0, **_queued("row", rows)}
        if self.jumps is not None:
            given |= {**_queued("jump", self.jumps), "increments": self.jumps.increments}
        if self.accumulators:
            given |= _queued("restart", self.schedule.restarts_for(rows))
        described = dict(self._described({**given, "equation": self.parameters, **(inputs or {})}))
        method = Rosenbrock() if self.equation.has_mass else self.method
        program = Program(
            formula=method.plain_formula if noise is None else method.formula,
            stiff_formula=method.stiff_formula if self.n_states <= MAX_IMPLICIT_STATES else None,
            control=self.method.control,
            equation=self.equation,
            state_shape=self.state_shape,
            accumulators=self.accumulators,
            inputs=tuple(described),
            between=self._may_fall_between(rows),
            tape_size=self._tape_size(rows, is_filtered=observe is not None),
            noise=noise,
            observe=observe,
            smooth=smooth,
            settles=settles,
        )
        if program.formula.is_implicit and self.n_states > MAX_DENSE_STATES:
            _require_sparse(program, described.values())
        return Integrate(program)(*described.values())

    def _described(self, inputs: Inputs) -> Iterator[tuple[Input, TensorVariable]]:
        for kind, given in inputs.items():
            numbered = enumerate(given) if isinstance(given, list) else [(None, given)]
            for position, tensor in numbered:
                entry = replace(INPUTS[kind], position=position)
                # Each subject has its own noise process, unless a time scale is one number.
                is_own_noise = self.is_batch and kind in _OF_NOISE and tensor.ndim
                per_subject = entry.name in self.per_subject or bool(is_own_noise)
                per_jump = entry.name in self.per_jump
                yield replace(entry, per_subject=per_subject, per_jump=per_jump), tensor

    def _may_fall_between(self, rows: Schedule) -> bool:
        """Whether an output can ever lie between two nodes of a fixed grid."""
        if not isinstance(grid := self.method.control, FixedGrid):
            return False
        # JAX may round even a constant time to 32 bits.
        if rows.today is None or not rows.is_fixed or pytensor.config.floatX != "float64":
            return True
        starts, times = rows.today
        if rows.t0.ndim and not is_fixed(rows.subjects):  # a row may pass to any subject
            starts, times = np.unique(np.asarray(current_value(rows.t0))), np.unique(times)
            return not all(grid.are_nodes(start, times) for start in starts)
        return not grid.are_nodes(starts, times)

    def _tape_size(self, rows: Schedule, is_filtered: bool) -> int:
        """In doubles. A small solve asks less, as several of the largest would slow malloc."""
        is_long = isinstance(grid := self.method.control, FixedGrid) and (
            rows.today is None or not rows.is_fixed or grid.n_cells(*rows.today) > _LONG_GRID
        )
        entries = self.n_states**2 if is_filtered else self.n_states
        large = max(entries * _LARGE_SYSTEM_TAPE, self.is_batch * self.n_states * _LARGE_BATCH_TAPE)
        if large > 4 * _LARGEST_TAPE:  # worth the page faults that it costs at every call
            return min(large, _LARGE_SYSTEM_MOST)
        if self.is_batch or is_long:
            return _LARGEST_TAPE
        return min(_TAPE_PER_STATE * entries, _LARGEST_TAPE)


def _require_sparse(program: Program, inputs: Iterable[TensorVariable]) -> None:
    """Refuse now what compiling would refuse, if today's shapes are known."""
    shapes = [current_shape(tensor) for tensor in inputs]
    if None not in shapes:
        field = in_float64(graphs_for)(program, program.input_layouts(shapes)).field
        in_float64(linear_system)(field.function, field.mass)


def _queued(name: str, entries: Schedule | Jumps) -> dict[str, TensorVariable]:
    ranks = {} if entries.ranks is None else {f"{name}_ranks": entries.ranks}
    return {f"{name}_times": entries.times, f"{name}_queue": queue_of(entries), **ranks}
