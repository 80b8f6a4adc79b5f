"""A model whose solutions come from one level of solver, plus what has been learnt of its error."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph import Apply, Variable
from pytensor.tensor import TensorVariable

from pymc_probnum.black_box import has_black_box
from pymc_probnum.diagnostics.solver_check.fit import SAMPLED_LOGP
from pymc_probnum.forward import Solution
from pymc_probnum.inputs import current_shape
from pymc_probnum.model_graph.coordinates import Coordinates, is_discrete
from pymc_probnum.model_graph.copies import rewritten
from pymc_probnum.model_graph.log_density import BatchedDensity
from pymc_probnum.model_graph.rewrite import free_parents
from pymc_probnum.model_graph.swap import (
    Swap,
    marks,
    nodes_of,
    solution_by,
    unchanged,
    with_solutions,
)

from .regression import ErrorRegression, regress
from .space import OfPoints, PointLayout
from .surrogate import BoxSurrogate

_MAX_PARAMETERS, _MAX_SLOPES = 500, 1_000_000  # beyond these, learning costs more than it saves
_CLOSER = 10  # times, for a surrogate that stalls the learning
LIMITS = (
    f"A solve must read no other, and from 1 to {_MAX_PARAMETERS} parameters, whose number times "
    f"that of its outputs is at most {_MAX_SLOPES:,}."
)


def parameters_of_solve(model: pm.Model, mark: Apply) -> Coordinates:
    return Coordinates(model, free_parents(model, mark.outputs))


def is_learnable(model: pm.Model, mark: Apply) -> bool:
    """Whether the error of this solve is a function of few enough parameters, and of no solve."""
    n_parameters = parameters_of_solve(model, mark).size
    n_outputs = math.prod(current_shape(mark.outputs[0]) or ())
    is_small = n_parameters <= _MAX_PARAMETERS and n_parameters * n_outputs <= _MAX_SLOPES
    return n_parameters > 0 and is_small and not nodes_of(Solution, mark.inputs[1:])


class CorrectedSolve:
    """A cheap solution plus a regression of its error, whose coefficients are shared data.

    Attributes:
        x: The unconstrained parameters that the solve reads.
        solution: What stands in for the accurate solution.
        coefficients: All that learning changes, so that it compiles nothing.
        misses: What is left of each accurate solve's error, when it is predicted from the others.
    """

    def __init__(
        self, space: PointLayout, mark: Apply, cheap: TensorVariable, name: str, interpolates: bool
    ) -> None:
        parameters, shape = parameters_of_solve(space.model, mark), current_shape(cheap) or ()
        self.x = pt.specify_shape(parameters.of_variables(), parameters.size)
        self._space, self._solved, self.surrogate = space, cheap, None
        self._lessons: tuple[np.ndarray, np.ndarray] | None = None
        is_smooth = not any(map(is_discrete, parameters.variables))
        if interpolates and is_smooth and has_black_box([cheap]):
            self.surrogate = BoxSurrogate(shape, self.x, f"{name}_surrogate")
            cheap = self.surrogate.solution
        self._parameters, self._cheap = parameters, cheap.ravel()
        zero = ErrorRegression.zero(parameters.size, math.prod(shape))
        self.misses = np.zeros((1, math.prod(shape)))
        # One array, since nutpie compiles code for each on every call.
        self._packed = pytensor.shared(zero.packed(), name)
        corrected = zero.unpacked(self._packed).corrected(self.x, self._cheap)
        self.solution = pt.specify_shape(corrected.reshape(shape), mark.outputs[0].type.shape)
        self.coefficients = [self._packed, *getattr(self.surrogate, "coefficients", ())]

    @cached_property
    def _evaluate(self) -> OfPoints:
        return self._space.function([self.x, self._cheap])

    @cached_property
    def _solve(self) -> OfPoints:
        return self._space.function([self._solved.ravel()], self._parameters)

    def follow(self, points: np.ndarray, closer: bool) -> bool:
        """Fit a black box's surrogate where these draws of the posterior lie."""
        if self.surrogate is None:
            return False
        self.surrogate.tolerance /= _CLOSER if closer and self.is_held_back() else 1
        return self.surrogate.fit(self.parameters_at(points), lambda x: self._solve(x)[0])

    def is_held_back(self) -> bool:
        """Whether the black box would miss the accurate solves far less than its surrogate."""
        if self.surrogate is None or self._lessons is None:
            return False
        x, accurate = self._lessons
        (cheap,) = self._solve(x)
        if not np.isfinite(cheap).all():
            return False
        units = np.where(accurate.std(axis=0) > 0, accurate.std(axis=0), np.inf)
        own = np.linalg.norm(regress(x, cheap, accurate)[1] / units)
        return bool(2 * own < np.linalg.norm(self.misses / units))

    def parameters_at(self, points: np.ndarray) -> np.ndarray:
        return self._evaluate(points)[0]

    def learn(self, points: np.ndarray, accurate: np.ndarray) -> None:
        x, cheap = self._evaluate(points)
        regression, self.misses = regress(x, cheap, accurate)
        self._packed.set_value(regression.packed())
        self._lessons = x, accurate


class Level:
    """The model of `space`, with `swap` applied and the solves of the marks `learnt` corrected.

    Each solution stays under its mark, so a check finds the forward models that the user wrote.
    With no `swap` this is the model as it is written, solver noise and all. Unless `interpolates`
    is off, a black box gives way to a surrogate, which has a gradient.
    """

    def __init__(
        self,
        space: PointLayout,
        swap: Swap | None,
        learnt: Sequence[Apply],
        interpolates: bool = True,
    ) -> None:
        self.space, self._swap = space, swap or unchanged
        self.is_own = swap is None
        self.solves = {
            mark: CorrectedSolve(
                space, mark, solution_by(self._swap, mark), f"learnt_error_{i}", interpolates
            )
            for i, mark in enumerate(learnt)
        }
        self.has_surrogate = any(solve.surrogate for solve in self.solves.values())
        self.coefficients = [x for solve in self.solves.values() for x in solve.coefficients]
        self.model = self._with(self.solves) if swap else space.model
        self.uncorrected = self._with({}) if learnt else self.model

    def _with(self, corrected: dict[Apply, CorrectedSolve]) -> pm.Model:
        def solution(mark: Apply) -> Variable:
            if mark in corrected:
                new = corrected[mark].solution
            elif self._swap(mark.op.forward) is mark.op.forward:
                return mark.outputs[0]
            else:
                new = solution_by(self._swap, mark)
            return mark.op(mark.outputs[0].type.filter_variable(new), *mark.inputs[1:])

        return rewritten(self.space.model, lambda graphs: with_solutions(graphs, solution))

    @cached_property
    def description(self) -> str:
        forwards = dict.fromkeys(mark.op.forward for mark in marks(self.space.model))
        return ", ".join(dict.fromkeys(repr(self._swap(forward)) for forward in forwards))

    def follow(self, points: np.ndarray, closer: bool = False) -> bool:
        """Says whether any surrogate was far off."""
        return sum(solve.follow(points, closer) for solve in self.solves.values()) > 0

    def is_held_back(self) -> bool:
        return any(solve.is_held_back() for solve in self.solves.values())

    def learnt_so_far(self) -> list[np.ndarray]:
        return [x.get_value() for x in self.coefficients]

    def restore(self, learnt: Sequence[np.ndarray]) -> None:
        for shared, value in zip(self.coefficients, learnt, strict=True):
            shared.set_value(value)

    def record_density(self, fit: xr.DataTree, offset: float = 0.0) -> None:
        """So that a later check weights from this level, and not from the user's solver."""
        logp = self.logp(self.space.points(fit)).reshape(fit["posterior"].sizes["chain"], -1)
        fit["sample_stats"][SAMPLED_LOGP] = xr.DataArray(logp + offset, dims=("chain", "draw"))

    @cached_property
    def _density(self) -> BatchedDensity:
        return BatchedDensity(self.model)

    def logp(self, points: np.ndarray) -> np.ndarray:
        """With today's coefficients, and as `BatchedDensity` defines it."""
        draws = self.space.draws(points)
        return self._density({self.model[rv.name]: x for rv, x in draws.items()})[0]
