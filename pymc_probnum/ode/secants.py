"""Integrates the solver's noise out of Gaussian data, for a state too large for the filter.

The sampled noise has only `r` standard normal variables `w`, however many states there are. So
`r + 1` solves give a linear model of the predictions `g`,

    g(w) = g(0) + sum_j w_j (g(e_j) - g(0)),

under which the data are Gaussian. Its cost is linear in the states and in the data.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import vectorize_graph
from pytensor.tensor import TensorVariable

from pymc_probnum.compiler.functions import placeholder
from pymc_probnum.forward import Observe, SigmaFunction
from pymc_probnum.linalg.sequential_logp import SequentialLogp
from pymc_probnum.per_row import RowFunction

from .definition import Definition
from .schedule import NO_SUBJECT, Schedule
from .tracing import in_float64

MAX_RANK = 1_000


@dataclass(frozen=True)
class Secants:
    """
    Attributes:
        solve: From each subject's standard normal variables and some rows, to the states there.
        shape: That of one subject's variables.
    """

    problem: Definition
    solve: Callable[[TensorVariable, Schedule], TensorVariable]
    shape: tuple[int, int]

    @property
    def rank(self) -> int:
        return math.prod(self.shape)

    @property
    def _subjects(self) -> tuple[TensorVariable, ...]:
        """The shape of a batch."""
        return (self.problem.y0.shape[0],) if self.problem.is_batch else ()

    @in_float64
    def _linearised(self, data: TensorVariable, observe: Observe | None) -> list[TensorVariable]:
        """The predictions without noise, and their flat changes along each variable.

        Subjects do not affect one another, so one solve finds a change for each of them.
        """
        schedule, normals = self.problem.schedule, placeholder(*self.shape)
        is_read = ~pt.isnan(data).all(range(1, data.ndim)) & pt.neq(schedule.subjects, NO_SUBJECT)
        rows = replace(schedule, subjects=pt.switch(is_read, schedule.subjects, NO_SUBJECT))
        states = self.solve(pt.broadcast_to(normals, (*self._subjects, *self.shape)), rows)
        # The other rows are NaN, which would reach the gradient through `observe`.
        states = pt.switch(pt.shape_padright(is_read, states.ndim - 1), states, 1.0)
        units = pt.constant(np.eye(self.rank + 1, self.rank).reshape(-1, *self.shape))
        found = vectorize_graph(self.problem.measured(states, observe), {normals: units})
        return [found[-1], (found[:-1] - found[-1]).reshape((self.rank, data.size))]

    def _by_subject(self, data: TensorVariable) -> TensorVariable:
        """The flat data, or for a batch a copy for each subject, with NaN for all others'."""
        subjects = pt.shape_padright(self.problem.schedule.subjects, data.ndim - 1)
        owners = pt.broadcast_to(subjects, data.shape).ravel()
        own = pt.arange(*self._subjects)[:, None] if self.problem.is_batch else 0
        return pt.switch(pt.eq(owners, own), data.ravel(), np.nan)

    @in_float64
    def sigma_given(
        self, data: TensorVariable, sigma: SigmaFunction, observe: Observe | None
    ) -> TensorVariable:
        return RowFunction.of(sigma)(self._linearised(data, observe)[0]).reshape(data.shape)

    @in_float64
    def log_terms(
        self, data: TensorVariable, sigma: TensorVariable | SigmaFunction, observe: Observe | None
    ) -> TensorVariable:
        """Each entry's log-density, given those in the rows above it."""
        mean, changes = self._linearised(data, observe)
        sd = RowFunction.of(sigma)(mean) if callable(sigma) else sigma
        variances = pt.switch(pt.isnan(data.ravel()), 1.0, sd.ravel()) ** 2
        given = self._by_subject(data), mean.ravel(), variances, changes
        if not self.problem.is_batch:
            return SequentialLogp()(*given)
        return pt.vectorize(SequentialLogp(), SequentialLogp.gufunc_signature)(*given).sum(axis=0)

    @in_float64
    def conditioned(
        self, data: TensorVariable, sigma: TensorVariable, observe: Observe | None, asked: Schedule
    ) -> TensorVariable:
        """A solve with a draw of `w` given the data. With the changes `G` in units of `sigma`,

        w = inv(I + G G^T) (G (residual + e) + u),   for standard normal `e` and `u`.
        """
        mean, changes = self._linearised(data, observe)
        own = self._by_subject(data)
        weights = pt.switch(pt.isnan(own), 0.0, 1 / sigma.ravel())
        rng, e = pt.random.shared_rng(seed=None).normal(size=own.shape, dtype="float64")
        _, u = rng.normal(size=(*self._subjects, self.rank), dtype="float64")
        G = changes * weights[..., None, :]
        residual = pt.switch(pt.isnan(own), 0.0, (own - mean.ravel()) * weights)
        precision = np.eye(self.rank) + G @ G.mT
        w = pt.linalg.solve(precision, pt.matvec(G, residual + e) + u, assume_a="pos", b_ndim=1)
        return self.solve(w.reshape((*self._subjects, *self.shape)), asked)
