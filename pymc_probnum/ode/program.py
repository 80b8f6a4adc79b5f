"""A hashable description of one compiled solve. Ops hold it; kernels are built from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from math import prod
from typing import Any

from pytensor.graph.fg import FrozenFunctionGraph

from pymc_probnum.backends.kernel_op import Layout
from pymc_probnum.noise.process import Process
from pymc_probnum.ode.methods.base import Method


class Status(IntEnum):
    """How a subject's solve ended."""

    SOLVED = 0
    NOT_FINITE = 1
    TOO_MANY_STEPS = 2
    STEP_UNDERFLOW = 3
    BAD_TIME = 4


@dataclass(frozen=True)
class NoiseGraph:
    """A randomisation.

    Attributes:
        graph: From `t, h, cell, state, error, zeta` and parameters, to a length and an increment,
            and for noise that splits steps, how fully it does.
        limit: The bound on `zeta`, if any.
        process: How to read `zeta` from the input "knots"; None if nothing is sampled.
    """

    graph: FrozenFunctionGraph
    limit: float | None
    process: Process | None

    @property
    def size(self) -> int:
        return self.graph.inputs[5].type.shape[0]

    @property
    def splits(self) -> bool:
        return len(self.graph.outputs) > 2


@dataclass(frozen=True)
class Program:
    """What is solved, and what each input of its Op means.

    A *subject* is one subject of a batch, and a *row* is one output. The inputs are:

    - "y0" and "t0";
    - "times", and "rows", which lists (position, subject, time) in the order they are reached;
    - if there are jumps, "jump_times", "jumps" (like "rows") and "increments";
    - if noise is sampled, "knots";
    - for the filter, "data", "sigma" and "component", with one row for each measured number;
    - the parameters of `field`, `noise` and `observe`, then "span" and "memory" for the noise.

    Attributes:
        field: From `t`, a flat state and parameters, to the flat derivative.
        names: The inputs' names. A parameter's is its graph's name and its position.
        per_subject: The inputs that have a leading axis of subjects.
        between: Whether a row can lie between two nodes.
        observe: For the filter: from a flat state and parameters, to what is measured.
        smooth: Whether the filter has further rows that read the smoothed state.
        tape_size: How many doubles to set aside for the gradient.
        trusts_breakpoints: Whether the user's breakpoints vary, and so account for any switch.
    """

    method: Method
    field: FrozenFunctionGraph
    state_shape: tuple[int, ...]
    names: tuple[str, ...]
    per_subject: frozenset[str]
    between: bool
    tape_size: int
    trusts_breakpoints: bool
    noise: NoiseGraph | None = None
    observe: FrozenFunctionGraph | None = None
    smooth: bool = False

    @property
    def n_states(self) -> int:
        return prod(self.state_shape)

    @property
    def is_batch(self) -> bool:
        return "y0" in self.per_subject

    @cached_property
    def row_inputs(self) -> list[str]:
        return [name for name in self.names if name in ("data", "sigma", "component")]

    @cached_property
    def parameters(self) -> list[str]:
        prefixes = ("field", "noise", "observe", "span", "memory")
        return [name for name in self.names if name.startswith(prefixes)]

    def input_layouts(self, shapes: Sequence[Any]) -> list[Layout]:
        """The kernel is specialised to every length but those of subjects, rows and jumps."""
        fixed: dict[str, Layout] = {
            "y0": self.state_shape,
            "t0": (),
            "times": ("rows",),
            "rows": ("rows", 3),
            "jump_times": ("jumps",),
            "jumps": ("jumps", 3),
            "increments": ("jumps", self.n_states),
            **dict.fromkeys(self.row_inputs, ("rows",)),
        }
        layouts = []
        for name, shape in zip(self.names, shapes, strict=False):
            subjects = ("subjects",) * (name in self.per_subject)
            layouts.append((*subjects, *fixed.get(name, shape[len(subjects) :])))
        return layouts

    @property
    def output_layouts(self) -> list[Layout]:
        """The rows, and for each subject its status, the time it reached and its steps."""
        row = self.state_shape if self.observe is None else ()
        return [("rows", *row), (*("subjects",) * self.is_batch, 3)]
