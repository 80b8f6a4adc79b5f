"""A checked initial value problem, and the Op that solves it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from pytensor.graph.fg import FrozenFunctionGraph
from pytensor.tensor import TensorVariable

from pymc_probnum.inputs import current_shape
from pymc_probnum.ode.methods.base import Adaptive, FixedStep, Method

from . import simd  # noqa: F401 (registers a rewrite)
from .ops import Integrate
from .program import NoiseGraph, Program
from .queue import Queue
from .schedule import Jumps, Schedule

MAX_STATES, MAX_IMPLICIT_STATES = 1_000_000, 4_000
_LARGEST_TAPE = 4_000_000  # doubles: about the most that malloc reuses; past it, checkpoints serve


def require_fit(method: Any, n_states: int) -> None:
    if not isinstance(method, Method):
        raise TypeError(
            f"`method` is {method!r}, but a method object is needed, such as pmp.Tsit5(), "
            "pmp.Rosenbrock() or pmp.RK4(step=0.1)."
        )
    limit = MAX_IMPLICIT_STATES if method.is_implicit else MAX_STATES
    if not 0 < n_states <= limit:
        advice = " An explicit method, or pmp.Heat, takes more." * (n_states > limit < MAX_STATES)
        raise ValueError(f"`y0` has {n_states} states, but {method} takes 1 to {limit:,}.{advice}")
    for name in ("rtol", "atol") if isinstance(method, Adaptive) else ():
        if np.size(getattr(method, name)) not in (1, n_states):
            raise ValueError(f"`{name}` must be one number, or one for each of {n_states} states.")


@dataclass(frozen=True, eq=False)
class Definition:
    """The user's arguments as tensors and graphs. `Program` describes the fields they share."""

    method: Method
    field: FrozenFunctionGraph
    parameters: Mapping[str, TensorVariable]
    y0: TensorVariable
    state_shape: tuple[int, ...]
    per_subject: frozenset[str]
    schedule: Schedule
    jumps: Jumps | None
    trusts_breakpoints: bool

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

    def integrate(
        self,
        rows: Schedule | None = None,
        inputs: Mapping[str, TensorVariable] = {},
        noise: NoiseGraph | None = None,
        observe: FrozenFunctionGraph | None = None,
        smooth: bool = False,
    ) -> list[TensorVariable]:
        """The rows and the report of one program, with further `inputs` by name."""
        rows = rows or self.schedule
        given = {"y0": self.y0, "t0": rows.t0, "times": rows.times}
        given["rows"] = Queue()(rows.times, rows.subjects)
        if self.jumps is not None:
            given |= {"jump_times": self.jumps.times, "increments": self.jumps.increments}
            given["jumps"] = Queue()(self.jumps.times, self.jumps.subjects)
        given |= {**self.parameters, **inputs}
        own_noise = {
            name for name in ("knots", "span", "memory") if name in inputs and inputs[name].ndim
        }
        program = Program(
            method=self.method,
            field=self.field,
            state_shape=self.state_shape,
            names=tuple(given),
            per_subject=self.per_subject | own_noise if self.is_batch else self.per_subject,
            between=rows.may_fall_between(self.method),
            tape_size=self._tape_size(rows, noise.size if noise and observe else 0),
            trusts_breakpoints=self.trusts_breakpoints,
            noise=noise,
            observe=observe,
            smooth=smooth,
        )
        return Integrate(program)(*given.values())

    def _tape_size(self, rows: Schedule, filtered_noise: int) -> int:
        """Room for a generous guess at the records. Pages that are never written cost nothing."""
        n, m = self.n_states, filtered_noise
        record = 6 + n * (4 if n > 12 else 20 + 3 * n) + (m and (n + m) * (n + m + 1))
        n_records = _LARGEST_TAPE
        if isinstance(self.method, FixedStep) and rows.is_fixed and not self.is_batch:
            assert rows.today is not None
            n_records = 2 * (rows.n_cells(self.method) + len(rows.today[1])) + 1000
        elif isinstance(self.method, Adaptive) and not self.is_batch:
            n_records = self.method.max_steps // 4
        return max(min(n_records * record, _LARGEST_TAPE), 8 * record)
