"""Pure Neumann problems. Their data must sum to zero, and so does the solution's integral."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pymc_probnum.inputs import current_value, is_fixed

from .assembly import Assembler
from .curved import bends
from .equation import Equation

TOLERANCE = 1e-6  # as a share of all that flows in and out; it passes data held in float32


@dataclass(frozen=True, eq=False)
class Balance:
    """The net inflow in each experiment, and how large the mesh's own errors may make it.

    It is judged once, on the user's mesh, so that every refinement agrees.
    """

    net: TensorVariable
    allowed: TensorVariable

    @classmethod
    def of(cls, equation: Equation) -> "Balance":
        # A polygon lacks this share of the area of a disc, and less of its perimeter.
        lack = bends(equation.space.basis.mesh)[0].max(initial=0) ** 2 / 6
        return cls(*map(pt.stack, zip(*(_sums(x, lack) for x in equation.each), strict=True)))

    def factor(self) -> TensorVariable:
        """1 if the data are compatible, and otherwise NaN. Fixed data that are not are refused."""
        if not (is_fixed(self.net) and is_fixed(self.allowed)):
            return pt.switch((abs(self.net) > self.allowed).any(), np.nan, np.float64(1))
        if fault := self.fault(current_value):
            raise ValueError(fault)
        return pt.constant(np.ones(()))

    def fault(self, evaluate: Callable[[TensorVariable], Any]) -> str | None:
        net, allowed = evaluate(pt.stack([self.net, self.allowed]))
        if not len(faulty := np.flatnonzero(np.abs(net) > allowed)):
            return None
        where = f" in experiment {faulty[0]}" if len(net) > 1 else ""
        return (
            "The data of this pure Neumann problem are incompatible, so it has no solution: "
            f"`source`, `point_sources` and `neumann` bring in {net[faulty[0]]:.4g}{where}, but "
            "must sum to zero. Balance them, as by rates [q, -q]; or give part of the "
            "boundary a Dirichlet or Robin condition, or add a reaction term."
        )


def _sums(equation: Equation, lack: float) -> tuple[TensorVariable, TensorVariable]:
    space, net, allowed = equation.space, pt.constant(np.zeros(())), pt.constant(np.zeros(()))
    parts = [(equation.source, None), *((x.value, x.facets) for x in equation.conditions)]
    for term, facets in parts:
        if term.is_zero:
            continue
        region = None if facets is None else space.on_facets(facets)
        load = Assembler(space, region).load(term)
        if term.function:  # a denser rule shows the error of quadrature
            dense = space.with_dense_rule() if facets is None else space.on_facets(facets, True)
            usual, load = load, Assembler(space, dense).load(term)
            allowed += 2 * abs(load - usual).sum()
        net += load.sum()
        allowed += (TOLERANCE + lack) * abs(load).sum()
    if equation.point_sources is not None:
        net += equation.strengths().sum()
        allowed += TOLERANCE * abs(equation.strengths()).sum()
    return net, allowed
