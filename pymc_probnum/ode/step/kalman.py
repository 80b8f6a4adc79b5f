"""Integrates the solver's noise out of Gaussian data, by an extended Kalman filter."""

from functools import cached_property

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.graph import graph_replace, vectorize_graph
from pytensor.graph.traversal import toposort
from pytensor.tensor import TensorVariable

from pymc_probnum.compiler.functions import Function, like, pull_back, shaped
from pymc_probnum.linalg.dense_lu import Factor

from .equation import stabilised
from .fixed import FixedStepGraphs
from .halving import Graphs

# An update keeps this share of the variance it removes, to outweigh its own rounding errors.
_ROUNDING = 4e-15


class KalmanFilter(FixedStepGraphs):
    """The state is the mean of `z` and of the noise, then the three blocks of their covariance.

    Each row is one measured number. It is read as its log-density given the rows before it, and
    the model is linearised afresh about the updated mean. A `sigma` that follows the prediction
    is taken at the mean before the update.

    To smooth, further rows read entry `i` of the filtered mean `m`, and then tilt it:

        m <- m + tilt * P[:, i], at tilt = 0
        smoothed m[i] = filtered m[i] + d log p(later data) / d tilt

    That is the Bryson-Frazier smoother, with the filter's adjoint as its backward pass.
    """

    @property
    def initial_extras(self) -> list[np.ndarray]:
        n, (m,) = self.program.n_states, self.zeta.type.shape
        return [np.zeros(m), np.zeros((n, n)), np.zeros((n, m)), np.eye(m)]

    @property
    def restart_masks(self) -> list[np.ndarray]:
        (kept,), every = super().restart_masks, np.ones(self.zeta.type.shape)
        return [kept, every, np.outer(kept, kept), np.outer(kept, every), np.outer(every, every)]

    def _noise(self) -> TensorVariable:
        """The noise at its mean. `self.zeta` is zero but for a draw from the posterior."""
        return shaped(self.bounded(self.zeta + self.state[1]), self.zeta.type.shape).copy()

    def _linearise(
        self, value: TensorVariable, noise: TensorVariable
    ) -> tuple[TensorVariable, TensorVariable, TensorVariable]:
        """`value` and its slopes in `z` and the noise, leaving out the error estimate's."""
        cotangent = like(value)
        # A Rosenbrock step's matrix hardly matters to its slopes, and would add a power of n.
        matrices = [node.outputs[0] for node in toposort([value]) if isinstance(node.op, Factor)]
        constants = [*(self.error or ())[:2], *matrices]
        slopes = pull_back({value: cotangent}, [self.z, noise], consider_constant=constants)
        basis = pt.constant(np.eye(*value.type.shape) if value.ndim else 1.0, dtype="float64")
        slopes = [
            shaped(slope, value.type.shape + var.type.shape)
            for slope, var in zip(
                vectorize_graph(slopes, {cotangent: basis}), (self.z, noise), strict=True
            )
        ]
        return value, slopes[0], slopes[1]

    def _anchored(self, value: TensorVariable, *slopes: TensorVariable) -> Graphs:
        """A value and its slopes. To smooth, gradients see only that linear model."""
        if self.program.smooth:
            value, *slopes = map(disconnected_grad, (value, *slopes))  # type: ignore[assignment]
            for slope, mean in zip(slopes, self.state, strict=False):
                value += pt.dot(slope, mean - disconnected_grad(mean))
        return [value, *slopes]

    def motion(self) -> Graphs:
        noise = self._noise()
        return [*self._linearise(shaped(self.stepped(noise), self.z.type.shape), noise)]

    def chained(self, first: Graphs, second: Graphs) -> Graphs:
        z, by_z, by_noise = second
        return [z, pt.dot(by_z, first[1]), pt.dot(by_z, first[2]) + by_noise]

    def advanced(self) -> list[TensorVariable]:
        return self.after_step(lambda motion: self._typed(self._predicted(*motion), self.state))

    def _predicted(
        self, z: TensorVariable, by_z: TensorVariable, by_noise: TensorVariable
    ) -> list[TensorVariable]:
        _, mean, zz, zn, nn = self.state
        z, by_z, by_noise = self._anchored(z, by_z, by_noise)
        with_z = pt.dot(by_z, zz) + pt.dot(by_noise, zn.T)
        with_noise = pt.dot(by_z, zn) + pt.dot(by_noise, nn)
        zz = _symmetric(pt.dot(with_z, by_z.T) + pt.dot(with_noise, by_noise.T), zz.type.shape[0])
        kept = pt.switch(self.completes_cell, self._memory, 1.0)
        nn = kept**2 * nn + (1 - kept**2) * np.eye(nn.type.shape[0])
        return [z, kept * mean, zz, kept * with_noise, nn]

    @cached_property
    def _memory(self) -> TensorVariable:
        """The correlation of the noise from one cell to the next."""
        if "memory" not in self.parameters:
            return pt.constant(0.0, dtype="float64")
        return pt.exp(-self.cell / (self.parameters["memory"] * self.parameters["span"]))

    def crossed(
        self, point: list[TensorVariable], after: TensorVariable, closed: TensorVariable
    ) -> list[TensorVariable] | None:
        """A nearby path crosses the gap `g` a little earlier or later. With the reset `R`,

            S = R_z + (f_after - R_z f_before - R_t) g_z / (g_t + g_z f_before)

        is the saltation matrix, which carries the covariance across.
        """
        equation, (t, _, _, *parameters) = self.equation, point
        if not (equation.has_resets or equation.watches_state):
            return None
        _, mean, zz, zn, nn = self.state
        z, slope, modes = equation.reset(*point, after), equation.field(*point), after
        by_t, by_z = (equation.reset.jacobian(i)(*point, after) for i in (0, 1))
        if equation.has_resets:
            has_reset = pt.full_like(after, equation.resetting(*point, after).max())
            modes = disconnected_grad(equation.settled(t, z, after, *parameters, has_reset))
        gap_t, gap_z, *_ = equation.gaps.adjoint(*point, closed)
        rate = gap_t + (gap_z * slope).sum()
        is_transversal = (abs(rate) > 0) & (abs(rate) < np.inf)
        normal = pt.switch(is_transversal, gap_z / pt.switch(is_transversal, rate, 1.0), 0.0)
        change = equation.field(t, z, modes, *parameters) - pt.dot(by_z, slope) - by_t
        z, saltation = self._anchored(z, by_z + change[:, None] * normal)
        zz = _symmetric(pt.dot(pt.dot(saltation, zz), saltation.T), zz.type.shape[0])
        return self._typed([z, mean, zz, pt.dot(saltation, zn), nn], self.state)

    def read(self, between: bool) -> list[TensorVariable]:
        assert self.program.observe is not None
        (z, mean, zz, zn, nn), (datum, _, component, *_) = self.state, self.row
        (width,) = self.program.observe.graph.outputs[0].type.shape
        is_datum = component < width if self.program.smooth else pt.constant(True)
        reached, *onward = self.after_step(list) if between else [z]
        value, slope, sigma = self._measured(reached, is_datum)
        slopes = [pt.dot(slope, part) for part in onward] or [slope, pt.zeros(mean.type.shape)]
        value, by_z, by_noise = self._anchored(value, *slopes)

        with_z = pt.dot(zz, by_z) + pt.dot(zn, by_noise)
        with_noise = pt.dot(by_z, zn) + pt.dot(nn, by_noise)
        spread = (by_z * with_z).sum() + (by_noise * with_noise).sum()
        variance = pt.switch(spread < 0, 0.0, spread) + sigma**2
        residual = datum - value
        logp = -0.5 * (residual**2 / variance + pt.log(2 * np.pi * variance))

        shift = pt.switch(is_datum, residual / variance, datum)
        weight = pt.switch(is_datum, 1 / variance, 0.0)
        return [
            z + shift * with_z,
            mean + shift * with_noise,
            zz - weight * _explained(with_z),
            zn - weight * with_z[:, None] * with_noise,
            nn - weight * _explained(with_noise),
            sigma if self.program.observe.reads_sigma else pt.switch(is_datum, logp, value),
        ]

    def _measured(self, state: TensorVariable, is_datum: TensorVariable) -> Graphs:
        """What this row reads of `state`, the slope of that, and the row's `sigma`."""
        assert self.program.observe is not None
        (_, sigma, component, *per_row), z = self.row, like(self.z)
        arguments = [*per_row, *self.own("observe")]
        inner = [like(var) for var in (z, *arguments)]
        observe = Function(inner, stabilised(self.program.observe.graph, inner))
        # A probe may lie where `observe` has no slope, as log has none at 0.
        seen = pt.switch(is_datum, z, 1.0) if self.program.smooth else z
        values, *factors = observe(seen, *arguments, return_list=True)
        if self.program.smooth:
            values = pt.concatenate([values, z])
        value = _entry(values, component)
        (slope,) = pull_back({value: pt.ones_like(value)}, [z])
        if factors:
            sigma *= _entry(factors[0], component)
        return graph_replace([value, slope, sigma], {z: state}, strict=False)


def _entry(vector: TensorVariable, index: TensorVariable) -> TensorVariable:
    return pt.switch(pt.eq(np.arange(vector.type.shape[0]), index), vector, 0.0).sum()


def _explained(covariance: TensorVariable) -> TensorVariable:
    (n,) = covariance.type.shape
    return covariance[:, None] * covariance * (1 - _ROUNDING * np.eye(n))


def _symmetric(matrix: TensorVariable, n: int) -> TensorVariable:
    """Mirrors the upper triangle: asymmetry from rounding would grow with the dynamics."""
    rows, columns = np.indices((n, n))
    return matrix[np.minimum(rows, columns), np.maximum(rows, columns)]
