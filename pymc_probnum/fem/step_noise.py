"""Noise that is added after each step of the heat equation, as it is for an ODE."""

from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.gradient import pushforward
from pytensor.graph import ancestors, vectorize_graph
from pytensor.tensor import TensorVariable

from pymc_probnum.compiler.capture import capture
from pymc_probnum.inputs import as_tensor, is_symbolic
from pymc_probnum.noise import LocalErrorNoise, Noise
from pymc_probnum.noise.process import DEFAULT_MEMORY, MAX_INTERVALS, Process, bounded
from pymc_probnum.ode.tracing import trace_noise

from .theta_method import Stepper
from .time_grid import TimeGrid

KNOTS_PER_MEMORY = 2  # each costs a solve, so there are fewer than for an ODE


class StepNoise:
    """How `noise` changes the field at the grid's nodes, given standard normal variables.

    Args:
        noise: The randomisation.
        stepper: The deterministic recurrence.
        errors: The estimated error of its states, with a row for each node.
        span: The time from the start to the last data, which sets the default correlation time.
    """

    def __init__(self, noise: Noise, stepper: Stepper, errors: TensorVariable, span: float) -> None:
        self.stepper, grid = stepper, stepper.grid
        self._process, self._extent, self._memory = _process(noise, grid, span)
        self._shape = self._process.n_knots, noise.size(stepper.size)
        self.n_normals = int(np.prod(self._shape))
        self._traced = trace_noise(noise, stepper.method.order, stepper.size)
        self._errors = stepper.local_errors(stepper.rows(errors))
        # The default's bound tames nonlinear equations. Without it, this linear one stays Gaussian.
        self._limit = None if type(noise) is LocalErrorNoise else noise.limit

    def response(self, normals: TensorVariable) -> TensorVariable:
        zetas = bounded(self._zetas(normals), self._limit)
        placeholders = _, _, state, _, _ = self._placeholders()
        kick = self._kick(*placeholders, *self._traced.parameters)
        if state in ancestors([kick]):
            return self._fed_back(zetas)
        return self._along_the_path(kick, placeholders, zetas)

    def linearised_response(self, normals: TensorVariable) -> TensorVariable:
        """`response` to first order in `zeta`, about zero, as in an ODE's filter."""
        *others, zeta = self._placeholders()
        zero = pt.zeros(zeta.type.shape, "float64").copy()
        kick = self._kick(*others, zero, *self._traced.parameters)
        kick += pushforward(kick, zero, zeta, disconnected_outputs="ignore")
        return self._along_the_path(kick, [*others, zeta], self._zetas(normals))

    def _placeholders(self) -> list[TensorVariable]:
        """For one step's time, length, state, local error and `zeta`."""
        shapes = (), (), (self.stepper.size,), (self.stepper.size,), self._shape[1:]
        return [pt.tensor(dtype="float64", shape=shape) for shape in shapes]

    def _kick(self, *arguments: TensorVariable) -> TensorVariable:
        """From the placeholders' values and the noise's parameters, to what one step adds."""
        t, h, state, error, *rest = arguments
        return self._traced.graph.bind([t, h, h, state, error, pt.zeros_like(error), *rest])[1]

    def _zetas(self, normals: TensorVariable) -> TensorVariable:
        """The process in the middle of each step."""
        grid = self.stepper.grid
        knots = self._process.at_knots(normals.reshape(self._shape), self._memory / self._extent)
        cells = np.arange(grid.steps, dtype=float)
        progress = (grid.stages(0.5) - grid.t0) / self._extent
        knot, left, right = self._process.locate(pt.constant(cells), pt.constant(progress))
        knot = knot.astype("int64")
        return left[:, None] * knots[knot] + right[:, None] * knots[knot + 1]

    def _sequences(self, zetas: TensorVariable) -> list[TensorVariable]:
        grid, states = self.stepper.grid, self.stepper.rows(self.stepper.states)
        times, lengths = pt.constant(grid.nodes[:-1]), pt.constant(grid.lengths)
        return [times, lengths, states[:-1], self._errors, zetas]

    def _along_the_path(
        self, kick: TensorVariable, placeholders: list[TensorVariable], zetas: TensorVariable
    ) -> TensorVariable:
        """With every kick evaluated at the deterministic state, one march carries them all."""
        kicks = vectorize_graph(kick, dict(zip(placeholders, self._sequences(zetas), strict=True)))
        shape = self.stepper.grid.steps, self.stepper.size
        return self.stepper.response(pt.broadcast_to(kicks, shape))

    def _fed_back(self, zetas: TensorVariable) -> TensorVariable:
        """A kick that reads the state must wait for the kicks before it."""
        stepper, start = self.stepper, pt.zeros((1, self.stepper.size), "float64")
        numbers = pt.constant(np.arange(stepper.grid.steps)[:, None])
        before, number = start.type(), pt.tensor(dtype=numbers.dtype, shape=(1,))
        carry = capture([before, number], [stepper.carried(before, number)])
        n = len(carry.parameters)

        def step(k: Any, t: Any, h: Any, state: Any, error: Any, zeta: Any, *rest: Any) -> Any:
            change, *parameters = rest
            kick = self._kick(t, h, state + change[0], error, zeta, *parameters[n:])
            return carry.graph.bind([change, k, *parameters[:n]])[0] + kick * stepper.free

        changes = pytensor.scan(
            step,
            sequences=[numbers, *self._sequences(zetas)],
            outputs_info=start,
            non_sequences=[*carry.parameters, *self._traced.parameters],
            return_updates=False,
        )
        changes = pt.specify_shape(changes[:, 0], (stepper.grid.steps, stepper.size))
        return stepper.as_states(pt.concatenate([start, changes]))


def _process(noise: Noise, grid: TimeGrid, span: float) -> tuple[Process, float, Any]:
    """The noise's process, the time that its knots cover, and its correlation time."""
    steps, h = grid.steps, grid.lengths.mean()
    if noise.independent:
        return Process(steps, independent=True, extended=False), steps * h, pt.constant(0.0)
    given, default = noise.correlation_time, DEFAULT_MEMORY * span
    memory = as_tensor(default if given is None else given, "correlation_time")
    if memory.ndim:
        raise ValueError("`correlation_time` must be one number.")
    resolved = default if is_symbolic(given) else min(float(memory.data), default)
    spacing = max(resolved / KNOTS_PER_MEMORY, h)
    intervals = int(np.ceil(steps * h / spacing - 1e-9))
    if intervals > MAX_INTERVALS:
        raise ValueError(
            f"The noise needs {intervals:,} knots, but the limit is {MAX_INTERVALS:,}. Pass a "
            "longer `correlation_time`, or 0 for independent noise."
        )
    return Process(intervals, independent=False, extended=False), intervals * spacing, memory
