"""A solver's learnt error as a Gaussian, in a model that any sampler can take."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Apply, Variable, ancestors
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.basic import NormalRV

from pymc_probnum.distributions import InflatedNormal
from pymc_probnum.forward import Evaluate, ForwardModel, marked
from pymc_probnum.model_graph.copies import rewritten
from pymc_probnum.model_graph.rewrite import substituted
from pymc_probnum.model_graph.swap import reconnected
from pymc_probnum.noise import LocalErrorNoise, Noise
from pymc_probnum.noise.low_rank import MAX_FILTERED_RANK, LowRankGaussian, with_static_shape
from pymc_probnum.output_noise import GaussianErrorModel, one_scale
from pymc_probnum.remainder.following import is_setting, is_unchanged

from .level import CorrectedSolve

_NOISE = LocalErrorNoise()


class _Placed(ForwardModel):
    """A forward model, reading the variables that `mark` reads. It may have been vectorised."""

    def __init__(self, forward: ForwardModel, mark: Apply) -> None:
        self._forward, self._mark, self._given = forward, mark, forward._given
        self.look_ahead = forward.look_ahead

    def __repr__(self) -> str:
        return repr(self._forward)

    def solution(self) -> TensorVariable:
        return reconnected([self._forward.solution()], self._mark)[0]

    def refined(self) -> ForwardModel:
        return _Placed(self._forward.refined(), self._mark)

    def at_level(self, level: int) -> ForwardModel:
        return _Placed(self._forward.at_level(level), self._mark)

    def finer(self, evaluate: Evaluate) -> ForwardModel:
        finer = self._forward.finer(self._of_first(evaluate))
        return self if finer is self._forward else _Placed(finer, self._mark)

    def failure(self, evaluate: Evaluate) -> str | None:
        return self._forward.failure(self._of_first(evaluate))

    def _of_first(self, evaluate: Evaluate) -> Evaluate:
        def first(x: TensorVariable) -> np.ndarray:
            value = evaluate(reconnected([x], self._mark)[0])
            return value[(0,) * (value.ndim - x.ndim)]

        return first


class LearnedError(GaussianErrorModel):
    """A solution plus the regression of its error. What that misses of new solves is its noise."""

    def __init__(
        self, model: pm.Model, mark: Apply, solve: CorrectedSolve, misses: np.ndarray
    ) -> None:
        self._coarse = coarse = _Placed(mark.op.forward, mark)
        self._given, self.look_ahead = coarse._given, coarse.look_ahead
        known = {x: pt.constant(x.get_value()) for x in solve.coefficients}
        (corrected,) = substituted([solve.solution], known)
        self._corrected = with_static_shape(_for_todays_data(model, corrected))
        self._misses = misses

    def solution(self) -> TensorVariable:
        return self._corrected

    def __repr__(self) -> str:
        return f"LearnedError({self._coarse!r})"

    def _refined(self) -> Any:
        return self._coarse.refined()

    def _at_level(self, level: int) -> Any:
        return self._coarse.at_level(level)

    def finer(self, evaluate: Evaluate) -> ForwardModel:
        return self._coarse.finer(evaluate)

    def failure(self, evaluate: Evaluate) -> str | None:
        return self._coarse.failure(evaluate)

    def _randomise(self, noise: Noise) -> LowRankGaussian:
        if not isinstance(noise, LocalErrorNoise):
            raise self.unsupported(noise, "LocalErrorNoise")
        shape, scale = self._corrected.type.shape, one_scale(noise)
        loadings, spread = _factors(self._misses)
        loadings = pt.constant(loadings.reshape(-1, *shape))
        return LowRankGaussian(self._corrected, scale * loadings, scale * spread.reshape(shape))


def _for_todays_data(model: pm.Model, corrected: TensorVariable) -> TensorVariable:
    """It raises once `pm.set_data` changes the solve, whose error is then another."""
    settings = [*filter(is_setting, ancestors([corrected], model.basic_RVs))]
    if not settings:
        return corrected
    names = ", ".join(sorted(f"`{x.name}`" for x in settings if x.name))
    checked = CheckAndRaise(
        ValueError,
        f"The data that the solve reads ({names}) have changed since its error was learnt. Set "
        "them in the original model, and call learn_error again; or predict from that model.",
    )
    is_same = is_unchanged(settings)
    # On the inputs, so that it comes before any complaint of a shape.
    return substituted([corrected], {x: checked(x, is_same) for x in settings})[0]


def _factors(misses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Loadings and a spread for the second moments of these rows, shrunk towards the diagonal."""
    n_solves, n_outputs = misses.shape
    sizes = np.sqrt((misses**2).mean(axis=0))
    _, singular, axes = np.linalg.svd(misses / np.where(sizes, sizes, 1), full_matrices=False)
    loadings = (singular[:, None] * axes * sizes)[:MAX_FILTERED_RANK] / np.sqrt(
        n_solves + n_outputs
    )
    return loadings, np.sqrt((sizes**2 - (loadings**2).sum(axis=0)).clip(0))


def inflated(
    model: pm.Model, solves: Mapping[Apply, tuple[CorrectedSolve, np.ndarray]]
) -> pm.Model:
    """A copy of `model`, with each of these solves corrected, and randomised by its misses.

    Where a solution is only the mean of some normal data, its noise is integrated out.
    """
    replacements: dict[Variable, Variable] = {}
    normals = []
    for mark, (solve, misses) in solves.items():
        old, forward = mark.outputs[0], LearnedError(model, mark, solve, misses)
        if (rv := _only_normal_reader(model, old, [x.outputs[0] for x in solves])) is not None:
            replacements[old] = forward.solve()
            replacements[rv] = _inflated_normal(model, rv, old, forward)
        else:
            normals.append(noise := pm.Normal.dist(size=forward.noise_shape(_NOISE)))
            replacements[old] = marked(forward, forward.perturbed(_NOISE, noise), noise)
    copy = rewritten(model, lambda graphs: substituted(graphs, replacements))
    for i, noise in enumerate(normals):
        copy.register_rv(noise, "learned_error_noise" + (f"_{i}" if i else ""))
    return copy


def _only_normal_reader(
    model: pm.Model, solution: Variable, solutions: list[Variable]
) -> Variable | None:
    def reads(graphs: list[Variable]) -> set[Variable]:
        return set(ancestors(graphs, blockers=model.basic_RVs + solutions)) & set(solutions)

    readers = [x for x in model.basic_RVs + model.potentials if solution in reads(x.owner.inputs)]
    if len(readers) != 1 or (rv := readers[0]) not in model.observed_RVs:
        return None
    if not isinstance(rv.owner.op, NormalRV):
        return None
    mean, sigma = rv.owner.op.dist_params(rv.owner)
    return rv if reads([mean]) == {solution} and not reads([sigma]) else None


def _inflated_normal(
    model: pm.Model, rv: Variable, solution: Variable, forward: LearnedError
) -> TensorVariable:
    mean, sigma = rv.owner.op.dist_params(rv.owner)
    data = model.rvs_to_values[rv]

    def observe(z: TensorVariable) -> Any:
        return pt.broadcast_arrays(substituted([mean], {solution: z})[0], data)[0]

    return InflatedNormal.dist(forward, sigma=sigma, noise=_NOISE, observe=observe)
