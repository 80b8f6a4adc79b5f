"""The rows of a solution whose time is infinite. They have a solve of their own."""

from dataclasses import dataclass, replace

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pymc_probnum.inputs import frozen, is_fixed
from pymc_probnum.ode.methods import Method, Rosenbrock
from pymc_probnum.ode.methods.named import Adaptive

from .schedule import NO_SUBJECT, Schedule

_FOREVER = 1e300  # in a queue, infinity marks the end


def settling_method(method: Method) -> Rosenbrock:
    """Only implicit steps can grow without end. Loose ones would damp a lasting oscillation."""
    default = Rosenbrock()
    if not isinstance(method, Adaptive):
        return default
    rtol = np.minimum(method.rtol, default.rtol)
    return Rosenbrock(rtol=rtol, atol=method.atol, max_steps=method.max_steps)


@dataclass(frozen=True)
class SteadyRows:
    """Those of a schedule.

    Attributes:
        mask: For each row, whether it is one of them.
        schedule: All the rows. The others belong to no subject.
        are_all: Whether there can be no others.
    """

    mask: TensorVariable
    schedule: Schedule
    are_all: bool

    def merged(self, steady: TensorVariable | float, others: TensorVariable) -> TensorVariable:
        """Row by row, one or the other."""
        return pt.switch(pt.shape_padright(self.mask, others.ndim - 1), steady, others)


def split_off_steady(rows: Schedule) -> tuple[Schedule, SteadyRows | None]:
    """The rows with those at infinity left to no subject, and those if there are any today."""
    if rows.today is None or not np.isposinf(rows.today[1]).any():
        return rows, None

    def folded(tensor: TensorVariable) -> TensorVariable:
        return frozen(tensor) if is_fixed(tensor) else tensor

    mask = folded(pt.eq(rows.times, np.inf))
    # As an index, NO_SUBJECT picks the last subject, whose start such a row is checked against.
    start = rows.t0[int(NO_SUBJECT)] if rows.t0.ndim else rows.t0
    finite = replace(
        rows,
        times=folded(pt.switch(mask, start, rows.times)),
        subjects=folded(pt.switch(mask, NO_SUBJECT, rows.subjects)),
    )
    infinite = replace(
        rows,
        times=folded(pt.full_like(mask, _FOREVER, "float64")),
        subjects=folded(pt.switch(mask, rows.subjects, NO_SUBJECT)),
    )
    are_all = is_fixed(rows.times) and bool(np.isposinf(rows.today[1]).all())
    return finite, SteadyRows(mask, infinite, are_all)
