"""A step under error control."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable
from pytensor.tensor import TensorVariable

from pymc_probnum.compiler.arrays import Array, is_small, snapshot
from pymc_probnum.compiler.functions import Function, like, pull_back, shaped
from pymc_probnum.compiler.memory import Block
from pymc_probnum.ode.methods.controls import ErrorControl
from pymc_probnum.ode.methods.formula import Attempt, EmbeddedFormula, stage_time
from pymc_probnum.ode.program import Program

from .graphs import StepGraphs
from .pushforward import pushforward
from .resolvent import ALWAYS_DENSE, sparse_system
from .tangent import Dual, TangentField

_TAPE_STAGES_UP_TO = {"explicit": 1000, "implicit": 12}  # states


def scatter(shape: tuple[int, ...], seed: int = 0) -> np.ndarray:
    """Fixed factors near 1 or -1, in no pattern, so that they do not cancel in any equation."""
    rng = np.random.default_rng(seed)
    return np.asarray(rng.uniform(0.5, 1.5, shape) * rng.choice([-1, 1], shape))


class Trial(NamedTuple):
    """What an attempt gives: as graphs, or as arrays in generated code.

    Attributes:
        result, slope, error: The new state, its slope, and the size of each entry's error.
        probe, probe_slope, probe_error: Likewise for the probe.
        rounding: The part of `error` that no step can avoid, if the tolerance allows for that.
        response: What an implicit step makes of a push on the `dormant` states, along that push.
        blur: If a steady state is sought, the share by which rounding can move each entry.
        inside: The dense output's control points between its ends.
        secant: The formula's, for the state and then for the probe, if stiffness is watched.
        stages: Those that the tape still needs.
    """

    result: Any
    slope: Any
    error: Any
    probe: Any
    probe_slope: Any
    probe_error: Any
    rounding: Any
    response: Any
    blur: Any
    inside: list[Any]
    secant: list[Any]
    stages: list[Any]


class AdaptiveStepGraphs(StepGraphs):
    """A step starts from `z` and its `slope`, which the step before has computed.

    It also carries the *probe*: the solution's sensitivity in one direction that mixes all. The
    gradient's error is as small as the probe's, even where the state is at rest and shows none.
    """

    def __init__(self, program: Program, shapes: Mapping[str, tuple[int, ...]]) -> None:
        super().__init__(program, shapes)
        assert isinstance(program.formula, EmbeddedFormula)
        assert isinstance(program.control, ErrorControl)
        self.formula, self.control = program.formula, program.control
        self.slope, self.probe, self.probe_slope, self.dormant = (like(self.z) for _ in range(4))
        self.peak = like(self.z)
        self.directions = [like(var) for var in self.own("equation")]
        self.tangent_field = TangentField(self.field, self.directions)
        self.inputs = [self.t, self.z, *self.field.parameters, self.h, self.slope]

    @property
    def longest_small(self) -> int:
        """Sparse solves take the state through memory, where whole vectors are the quicker."""
        system = self.formula.is_implicit and sparse_system(self.field.function, self.field.mass)
        return ALWAYS_DENSE if system and system.is_written_out else super().longest_small

    def _stages_of(self, attempt: Attempt) -> list[Variable]:
        limit = _TAPE_STAGES_UP_TO["implicit" if self.formula.is_implicit else "explicit"]
        stages = attempt.stages if self.program.n_states <= limit else []
        return [x.value if isinstance(x, Dual) else x for x in stages]

    def _trial(self, is_taped: bool) -> Trial:
        state, slope = Dual(self.z, self.probe), Dual(self.slope, self.probe_slope)
        attempt = self.formula.attempt(self.tangent_field, self.t, self.h, state, slope)
        rounding = response = pt.zeros(())
        if self.control.atol is None:
            # What a few units in the last place of the time and the state do to the slope.
            time = stage_time(self.t, self.h, 0)
            jiggled = time * (1 + 2.0**-50), self.z * (1 + 2.0**-46 * scatter(self.z.type.shape))
            rounding = abs(attempt.response(self.field(*jiggled) - self.field(time, self.z)))
            if self.formula.is_implicit and self.field.mass is None:
                response = attempt.response(self.dormant) * pt.sign(self.dormant)
        secant = attempt.secant if attempt.secant and self.program.stiff_formula else ()
        return Trial(
            result=attempt.path[-1].value,
            slope=attempt.slope.value,
            error=sum(abs(error.value) for error in attempt.errors),
            probe=attempt.path[-1].tangent,
            probe_slope=attempt.slope.tangent,
            probe_error=sum(abs(error.tangent) for error in attempt.errors),
            rounding=rounding,
            response=response,
            blur=self._blur(attempt, rounding) if self.program.settles else pt.zeros(()),
            inside=[point.value for point in attempt.path[1:-1]],
            secant=[*(x.value for x in secant), *(x.tangent for x in secant)],
            stages=self._stages_of(attempt) if is_taped else [],
        )

    def _blur(self, attempt: Attempt, sampled: TensorVariable) -> TensorVariable:
        """Rounding in the slope is damped, except along a conserved total, where it builds up.

        The `sampled` rounding may vanish by luck, so that of the fluxes' size is added.
        """
        shape, time = self.z.type.shape, stage_time(self.t, self.h, 0)
        shift = (self.peak + 1e-100) * scatter(shape)
        flux = pushforward(self.field.function, [1])(time, self.z, *self.field.parameters, shift)[1]
        rounding = sampled + abs(attempt.response(2.0**-52 * abs(flux * scatter(shape, seed=1))))
        share = rounding / (abs(shift) + abs(attempt.response(flux)))
        return pt.switch(share < np.inf, share, 0.0)

    @property
    def tapes_in_place(self) -> bool:
        """Whether the stages are computed straight into the tape, being too large to copy."""
        return len(self.stages) > 1 and not is_small(self.z.type.shape)

    def attempt(self, arguments: Sequence[Array], record: Sequence[Block]) -> Trial:
        """Write an attempt, from `inputs`, the probe, its slope, the directions, `dormant`, `peak`.

        `record` has a block for each of `stages`, or none if there is no tape.
        """
        graphs = self._trial(is_taped=bool(record))
        destinations = (
            dict(zip(graphs.stages, record[1:], strict=True)) if self.tapes_in_place else {}
        )
        outputs = [x for part in graphs for x in (part if isinstance(part, list) else [part])]
        probe = [self.probe, self.probe_slope, *self.directions]
        inputs = [*self.inputs, *probe, self.dormant, self.peak]
        results = iter(Function(inputs, outputs).inline(arguments, destinations=destinations))
        trial = Trial._make(
            [next(results) for _ in part] if isinstance(part, list) else next(results)
            for part in graphs
        )
        trial = trial._replace(stages=[] if self.tapes_in_place else trial.stages)
        # A large array is computed wherever it is read, so store those that are read often.
        trial = trial._replace(result=snapshot(trial.result), probe=snapshot(trial.probe))
        if self.control.atol is None:
            return trial._replace(error=snapshot(trial.error), rounding=snapshot(trial.rounding))
        return trial

    @cached_property
    def start_time(self) -> Function:
        """From `t` and `h`, to the time at which a first slope is taken."""
        return Function([self.t, self.h], [stage_time(self.t, self.h, 0)])

    # Reading inside a step, and the gradient, need no probe.

    @cached_property
    def _plain(self) -> Attempt:
        return self.formula.attempt(self.field, self.t, self.h, self.z, self.slope)

    def _refined(self, path: list[TensorVariable]) -> list[TensorVariable]:
        points = self.formula.refined_path(self.field, self.t, self.h, path)
        return [shaped(point, self.z.type.shape) for point in points]

    @cached_property
    def refine(self) -> Function:
        """From a point, `h` and an attempt's path, to the dense output's control points."""
        path = [like(self.z) for _ in self._plain.path[1:]]
        return Function([*self.inputs[:-1], *path], self._refined([self.z, *path]))

    @property
    def degree(self) -> int:
        """That of the dense output."""
        return len(self.refine.outputs) - 1

    @cached_property
    def stages(self) -> list[Variable]:
        return [self.slope, *self._stages_of(self._plain)]

    @cached_property
    def path(self) -> Function:
        """From a point, `h` and the stages, to the dense output's control points."""
        return Function([*self.inputs, *self.stages[1:]], self._refined(self._plain.path))

    def _vjp(self, points: Sequence[TensorVariable]) -> Function:
        results = [x.copy() for x in (*points, self._plain.slope)]
        cotangents = [like(self.z) for _ in results]
        gradients = pull_back(dict(zip(results, cotangents, strict=True)), self.inputs)
        return Function([*self.path.inputs, *cotangents], gradients)

    @cached_property
    def path_vjp(self) -> Function:
        """From what `path` takes, and cotangents for its points and the last slope, to those for
        `inputs`."""
        return self._vjp(self.path.outputs)

    @cached_property
    def step_vjp(self) -> Function:
        """Likewise, with a cotangent for the last point alone."""
        return self._vjp(self._plain.path[-1:])
