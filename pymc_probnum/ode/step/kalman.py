"""Integrates the solver's noise out of Gaussian data, by an extended Kalman filter."""

from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.graph import graph_replace, vectorize_graph
from pytensor.graph.traversal import toposort
from pytensor.tensor import TensorVariable

from pymc_probnum.compiler.functions import Function, like, pull_back, shaped
from pymc_probnum.compiler.lowering import read_by
from pymc_probnum.linalg.dense_lu import Factor

from .equation import stabilised
from .fixed import FixedStepGraphs
from .halving import Graphs
from .transition import Transition, n_nonzeros

# An update keeps this share of the variance it removes, to outweigh its own rounding errors.
_ROUNDING = 4e-15
_MATRIX_FREE_FROM, _SPARSE_UP_TO = 8, 0.6  # states; a share of nonzeros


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
        return [np.zeros(m), np.zeros((n, n)), np.zeros((m, n)), np.eye(m)]

    @property
    def restart_masks(self) -> list[np.ndarray]:
        (kept,), every = super().restart_masks, np.ones(self.zeta.type.shape)
        return [kept, every, np.outer(kept, kept), np.outer(every, kept), np.outer(every, every)]

    @property
    def reading_stages(self) -> list[tuple[int, ...]]:
        """The covariances with a datum. With those, the tape can often do without the matrices."""
        return [self.z.type.shape, self.zeta.type.shape]

    @cached_property
    def _noise(self) -> TensorVariable:
        """The noise at its mean. `self.zeta` is zero but for a draw from the posterior."""
        return shaped(self.bounded(self.zeta + self.state[1]), self.zeta.type.shape).copy()

    def _pulled(self, stepped: TensorVariable, cotangent: TensorVariable) -> Graphs:
        """`cotangent` times a step's slopes in `z` and the noise, but for the error estimate's."""
        # A Rosenbrock step's matrix hardly matters to its slopes, and would add a power of n.
        matrices = [node.outputs[0] for node in toposort([stepped]) if isinstance(node.op, Factor)]
        constants = [*(self.error or ())[:2], *matrices]
        return pull_back({stepped: cotangent}, [self.z, self._noise], consider_constant=constants)

    def _anchored(self, value: TensorVariable, *slopes: TensorVariable) -> Graphs:
        """A value and its slopes. To smooth, gradients see only that linear model."""
        if self.program.smooth:
            value, *slopes = map(disconnected_grad, (value, *slopes))  # type: ignore[assignment]
            for slope, mean in zip(slopes, self.state, strict=False):
                value += pt.dot(slope, mean - disconnected_grad(mean))
        return [value, *slopes]

    def motion(self) -> Graphs:
        stepped, cotangent = shaped(self.stepped(self._noise), self.z.type.shape), like(self.z)
        return [stepped, *_matrices(self._pulled(stepped, cotangent), cotangent)]

    def chained(self, first: Graphs, second: Graphs) -> Graphs:
        z, by_z, by_noise = second
        return [z, pt.dot(by_z, first[1]), pt.dot(by_z, first[2]) + by_noise]

    def advanced(self) -> list[TensorVariable]:
        directly = self._predicted_directly if self._is_matrix_free() else None
        return self.after_step(self._predicted, directly)

    def _is_matrix_free(self) -> bool:
        program, n = self.program, self.program.n_states
        assert program.noise is not None
        if program.smooth or program.formula.is_implicit or program.noise.reads_state:
            return False
        # With a full Jacobian, each stage would cost as much as a product of matrices.
        return n >= _MATRIX_FREE_FROM and n_nonzeros(self.field.function) <= _SPARSE_UP_TO * n**2

    def _predicted(self, motion: Graphs) -> Graphs:
        (z, by_z, by_noise), (_, _, zz, nz, nn) = self._anchored(*motion), self.state
        with_z = pt.dot(by_z, zz) + pt.dot(by_noise, nz)
        with_noise = pt.dot(nz, by_z.T) + pt.dot(nn, by_noise.T)
        zz = pt.dot(with_z, by_z.T) + pt.dot(by_noise, with_noise).T
        return self._with_noise_aged(z, zz, with_noise)

    def _predicted_directly(self, motion: Graphs) -> Graphs:
        """The same for one whole step, whose slope in `z` is never formed."""
        (z, *_), (_, _, zz, nz, nn) = motion, self.state
        transition = Transition(self.program.formula, self.field, self.t, self.length, self.z)
        # There are fewer noises than states, so their slopes are found in forward mode.
        cotangent, direction = like(z), like(self._noise)
        pushed = pull_back({self._pulled(z, cotangent)[1]: direction}, [cotangent])
        (loadings,) = _matrices(graph_replace(pushed, {cotangent: 0 * z}, strict=False), direction)
        moved = transition.of_rows(nz)
        with_noise = moved + pt.dot(nn, loadings)
        zz = transition.of_covariance(zz) + pt.dot((moved + with_noise).T, loadings)
        return self._with_noise_aged(z, zz, with_noise)

    def _with_noise_aged(self, z: TensorVariable, zz: TensorVariable, nz: TensorVariable) -> Graphs:
        _, mean, _, _, nn = self.state
        kept = pt.switch(self.completes_cell, self._memory, 1.0)
        nn = kept**2 * nn + (1 - kept**2) * np.eye(nn.type.shape[0])
        state = [z, kept * mean, _symmetric(zz, self.program.n_states), kept * nz, nn]
        return self._typed(state, self.state)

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
        _, mean, zz, nz, nn = self.state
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
        return self._typed([z, mean, zz, pt.dot(nz, saltation.T), nn], self.state)

    def read(self, between: bool) -> list[TensorVariable]:
        assert self.program.observe is not None
        (z, mean, zz, nz, nn), (datum, _, component, *_) = self.state, self.row
        (width,) = self.program.observe.graph.outputs[0].type.shape
        is_datum = component < width if self.program.smooth else pt.constant(True)

        def after_parts(motion: Graphs) -> Graphs:
            value, slope, sigma = self._measured(motion[0], is_datum)
            return [sigma, value, *(pt.dot(slope, part) for part in motion[1:])]

        def after_whole(motion: Graphs) -> Graphs:
            value, slope, sigma = self._measured(motion[0], is_datum)
            return [sigma, value, *self._pulled(motion[0], slope)]

        if between:
            sigma, *linearised = self.after_step(after_parts, after_whole)
        else:
            *linearised, sigma = self._measured(z, is_datum)
            linearised.append(pt.zeros(mean.type.shape))
        value, by_z, by_noise = self._anchored(*linearised)

        with_z = shaped(pt.dot(by_z, zz) + pt.dot(by_noise, nz), z.type.shape)
        with_noise = shaped(pt.dot(nz, by_z) + pt.dot(nn, by_noise), mean.type.shape)
        spread = (by_z * with_z).sum() + (by_noise * with_noise).sum()
        variance = pt.switch(spread < 0, 0.0, spread) + sigma**2
        residual = datum - value
        logp = -0.5 * (residual**2 / variance + pt.log(2 * np.pi * variance))

        shift = pt.switch(is_datum, residual / variance, datum)
        weight = pt.switch(is_datum, 1 / variance, 0.0)
        return [
            z + shift * with_z,
            mean + shift * with_noise,
            _unexplained(zz, with_z, weight),
            nz + _outer(-weight * with_noise, with_z),
            _unexplained(nn, with_noise, weight),
            sigma if self.program.observe.reads_sigma else pt.switch(is_datum, logp, value),
            with_z,
            with_noise,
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
        if read_by(observe.adjoint.outputs[:1], observe.adjoint.inputs).isdisjoint(inner):
            slope = disconnected_grad(slope)  # it is constant, which its call does not show
        if factors:
            sigma *= _entry(factors[0], component)
        return graph_replace([value, slope, sigma], {z: state}, strict=False)


def _entry(vector: TensorVariable, index: TensorVariable) -> TensorVariable:
    return pt.switch(pt.eq(np.arange(vector.type.shape[0]), index), vector, 0.0).sum()


def _matrices(linear: Graphs, vector: TensorVariable) -> Graphs:
    """Linear functions of `vector`, with a row for each unit vector."""
    rows = vectorize_graph(linear, {vector: pt.constant(np.eye(*vector.type.shape))})
    return [shaped(x, vector.type.shape + y.type.shape) for x, y in zip(rows, linear, strict=True)]


def _outer(a: TensorVariable, b: TensorVariable) -> TensorVariable:
    """As a product, whose gradient is quicker than that of broadcasting."""
    return pt.dot(a[:, None], b[None])


def _unexplained(matrix: TensorVariable, v: TensorVariable, weight: Any) -> TensorVariable:
    """`matrix - weight v v^T`, and a little more on the diagonal."""
    margin = disconnected_grad(_ROUNDING * weight * v**2) * np.eye(matrix.type.shape[0])
    return matrix + _outer(-weight * v, v) + margin


def _symmetric(matrix: TensorVariable, n: int) -> TensorVariable:
    """Asymmetry from rounding would grow with the dynamics."""
    if n >= _MATRIX_FREE_FROM:
        return (matrix + matrix.T) / 2
    rows, columns = np.indices((n, n))  # the lower triangle is then never computed
    return matrix[np.minimum(rows, columns), np.maximum(rows, columns)]
