"""Gaussian models of a solver's error at its outputs, shared by FEM and users' simulators."""

import copy
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.graph import vectorize_graph
from pytensor.tensor import TensorVariable

from pymc_probnum.forward import Observe, Randomisable
from pymc_probnum.inputs import as_tensor, current_shape, current_value

from . import AdditiveNoise, LocalErrorNoise, Noise
from .sequential_logp import log_terms

# The standard deviation of what an error estimate misses, as a share of the estimate's size.
REMAINDER = 0.2
MAX_COVARIANCE_ENTRIES = 50_000_000


@dataclass(frozen=True)
class LowRankGaussian:
    """`mean + sum(z[k] * loadings[k]) + spread * w`, with standard normal `z` and `w`.

    `spread` and each of `loadings` are shaped like `mean`. Their shapes are static.
    """

    mean: TensorVariable
    loadings: TensorVariable
    spread: TensorVariable

    @property
    def rank(self) -> int:
        return self.loadings.type.shape[0]

    @property
    def size(self) -> int:
        return int(np.prod(self.mean.type.shape))

    def at(self, normals: TensorVariable) -> TensorVariable:
        """The value for `rank + size` standard normal variables."""
        z = pt.shape_padright(normals[: self.rank], self.mean.ndim)
        w = normals[self.rank :].reshape(self.mean.type.shape)
        return self.mean + (z * self.loadings).sum(axis=0) + self.spread * w

    def row(self, index: int) -> "LowRankGaussian":
        return LowRankGaussian(self.mean[index], self.loadings[:, index], self.spread[index])

    def flattened(self) -> "LowRankGaussian":
        if self.mean.ndim == 1:
            return self
        loadings = self.loadings.reshape((self.rank, self.size))
        mean, spread = (x.reshape((self.size,)) for x in (self.mean, self.spread))
        return LowRankGaussian(mean, loadings, spread)

    def with_spread_as_loadings(self) -> "LowRankGaussian":
        require_room(self.size * (self.size + self.rank))
        units = np.eye(self.size).reshape(self.size, *self.mean.type.shape)
        loadings = pt.concatenate([self.loadings, units * self.spread])
        return LowRankGaussian(self.mean, loadings, pt.zeros_like(self.mean))


def smooth_root(variance: TensorVariable) -> TensorVariable:
    """A square root whose gradient is finite where an error is exactly zero."""
    return pt.sqrt(variance + 1e-100)


def require_room(entries: int) -> None:
    if entries > MAX_COVARIANCE_ENTRIES:
        raise ValueError(
            f"This error model needs a matrix of {entries:,} entries, but the limit is "
            f"{MAX_COVARIANCE_ENTRIES:,}. Observe fewer outputs, or use RandomSolution."
        )


def richardson(coarse: TensorVariable, fine: TensorVariable, order: float) -> TensorVariable:
    """The exact result minus `coarse`, estimated from a result with half the step."""
    return (fine - coarse) / (1 - 2.0**-order)


def local_error(
    solution: TensorVariable,
    error: TensorVariable,
    noise: LocalErrorNoise,
    share: Any = REMAINDER,
    extra_directions: Sequence[TensorVariable] = (),
    axis: int = 0,
) -> LowRankGaussian:
    """One random multiple of the estimated error, and a smaller, independent remainder.

    Args:
        solution: The outputs.
        error: Their estimated error.
        noise: The multiple's mean and standard deviation.
        share: The remainder's size, relative to the error's.
        extra_directions: Further directions in which the outputs may be wrong, to either side.
        axis: Along which the outputs are alike, so that their errors' sizes can be pooled.
    """
    scale = one_scale(noise)
    variance = pt.add(
        share**2 * pooled(error, axis), *(pooled(d, axis) / 4 for d in extra_directions)
    )
    mean = solution + error if noise.centred else solution
    return LowRankGaussian(
        mean, scale * pt.stack([error, *extra_directions]), scale * smooth_root(variance)
    )


def pooled(error: TensorVariable, axis: int) -> TensorVariable:
    """The squared size of an error, which does not vanish where the error changes sign."""
    squares = error**2
    return (squares + squares.mean(axis=axis, keepdims=True)) / 2 if error.ndim else squares


def one_scale(noise: LocalErrorNoise) -> TensorVariable:
    scale = as_tensor(noise.scale, "scale")
    if scale.ndim and current_shape(scale) != (1,):
        raise ValueError(f"`scale` has shape {current_shape(scale)}, but must be one number here.")
    return scale.sum()


def additive(
    solution: TensorVariable, noise: AdditiveNoise, width: float, order: float
) -> LowRankGaussian:
    """Noise of size `width**order`, added to the outputs."""
    shape, n = solution.type.shape, int(np.prod(solution.type.shape))
    size = width ** as_tensor(order if noise.exponent is None else noise.exponent, "exponent")
    if (given := current_shape(as_tensor(noise.scale, "scale").ravel())) not in ((1,), (n,), None):
        raise ValueError(
            f"`scale` has {given} entries, but needs one, or {n}: one for each output."
        )
    if noise.cov is None or as_tensor(noise.cov, "cov").ndim < 2:
        spread = size * noise.coloured(pt.constant(np.ones(n))).reshape(shape)
        return LowRankGaussian(solution, pt.constant(np.empty((0, *shape))), spread)
    normals = pt.tensor(dtype="float64", shape=(n,))
    loadings = vectorize_graph(noise.coloured(normals), {normals: pt.constant(np.eye(n))})
    return LowRankGaussian(solution, size * loadings.reshape((n, *shape)), pt.zeros_like(solution))


def with_static_shape(tensor: TensorVariable) -> TensorVariable:
    shape = current_shape(tensor)
    if shape is None:
        raise ValueError(
            "The outputs' shape depends on an input with no value, but the error model needs it. "
            "Declare it with pt.specify_shape."
        )
    return pt.specify_shape(tensor, shape)


class GaussianErrorModel(Randomisable):
    """A forward model whose randomised outputs are jointly Gaussian, given its parameters."""

    @abstractmethod
    def _randomise(self, noise: Noise) -> LowRankGaussian:
        """The distribution of the outputs under `noise`."""

    @abstractmethod
    def _refined(self) -> Randomisable:
        """A new model that is at least as accurate as this one's error estimate."""

    @cached_property
    def _built(self) -> dict[Any, Any]:
        """What has been derived so far. Assembling it again would be slow."""
        return {}

    def _copy(self) -> Self:
        other = copy.copy(self)
        other._built = {}
        return other

    def refined(self) -> Randomisable:
        if "refined" not in self._built:
            self._built["refined"] = self._refined()
        return self._built["refined"]

    def randomised(self, noise: Noise) -> LowRankGaussian:
        if noise not in self._built:
            self._built[noise] = self._randomise(noise)
        return self._built[noise]

    def unsupported(self, noise: Noise, choices: str) -> TypeError:
        name = type(self).__name__
        return TypeError(f"{type(noise).__name__} cannot randomise a {name}. Use {choices}.")

    def noise_shape(self, noise: Noise) -> tuple[int, ...]:
        outputs = self.randomised(noise)
        return (outputs.rank + outputs.size,)

    def perturbed(self, noise: Noise, normals: TensorVariable) -> TensorVariable:
        return self.randomised(noise).at(normals)

    def marginal_logp(
        self, noise: Noise, data: TensorVariable, sigma: TensorVariable, observe: Observe | None
    ) -> TensorVariable:
        measured = self._linearised(self.randomised(noise), observe).flattened()
        require_room(min(measured.rank, measured.size) ** 2)
        variances = pt.switch(pt.isnan(data), 1, sigma).ravel() ** 2 + measured.spread**2
        terms = log_terms(data.ravel(), measured.mean, variances, measured.loadings)
        return terms if data.ndim == 1 else terms.reshape(data.shape)

    def conditioned(
        self,
        noise: Noise,
        data: TensorVariable,
        sigma: TensorVariable,
        observe: Observe | None,
        times: Any = None,
    ) -> TensorVariable:
        if times is not None:
            raise ValueError(f"A {type(self).__name__} has no `times`; leave that argument out.")
        outputs = self.randomised(noise)
        return self._given(outputs, lambda x: self.measured(x, observe), data, sigma)

    @staticmethod
    def _given(outputs: LowRankGaussian, measure: Observe, data: Any, sigma: Any) -> TensorVariable:
        """A draw given the data: an unconditional draw, corrected by kriging."""
        require_room(outputs.size**2)
        mean, push = _tangent(measure, outputs.mean)
        loadings = outputs.with_spread_as_loadings().loadings
        rank = outputs.rank + outputs.size
        present = ~pt.isnan(data.ravel())
        seen = pt.switch(present, push(loadings).reshape((rank, -1)), 0)
        sigma = pt.switch(present, pt.broadcast_to(sigma, data.shape).ravel(), 1)
        normals = pm.Normal.dist(size=rank).astype("float64")
        simulated = mean.ravel() + normals @ seen + sigma * pm.Normal.dist(size=sigma.shape)
        misfit = pt.switch(present, data.ravel() - simulated, 0)
        weights = pt.linalg.solve(seen.T @ seen + pt.diag(sigma**2), misfit, assume_a="pos")
        return outputs.at(normals + seen @ weights)

    def _linearised(self, outputs: LowRankGaussian, observe: Observe | None) -> LowRankGaussian:
        """The distribution of what is measured, to first order in the error."""
        if observe is None:
            return outputs
        mean, push = _tangent(lambda x: self.measured(x, observe), outputs.mean)
        if not _keeps_entries_apart(lambda x: self.measured(x, observe), outputs.mean.type.shape):
            outputs = outputs.with_spread_as_loadings()
        return LowRankGaussian(mean, push(outputs.loadings), push(outputs.spread[None])[0])


def _tangent(function: Observe, at: TensorVariable) -> tuple[TensorVariable, Any]:
    """The value of `function`, and the map of a stack of directions by its derivative."""
    at = at.copy()  # `function` may also use what `at` is made of, and that must not vary
    value = with_static_shape(function(at))
    # The pullback is linear in its seed, and its own pullback is the derivative.
    seed, direction = value.type(), at.type()
    pulled = pytensor.grad(None, at, known_grads={value: seed})
    slope = pytensor.grad(None, seed, known_grads={pulled: direction})

    def push(directions: TensorVariable) -> TensorVariable:
        slopes = vectorize_graph(slope, {seed: pt.zeros_like(value), direction: directions})
        return pt.specify_shape(slopes, (directions.type.shape[0], *value.type.shape))

    return value, push


def _keeps_entries_apart(function: Observe, shape: tuple[int, ...]) -> bool:
    """Whether `function` only picks and transforms single entries, each at most once.

    Independent errors then stay independent, and no dense covariance is needed.
    """
    at, weights = np.random.default_rng(0).uniform(0.25, 0.75, (2, *shape))
    _, push = _tangent(function, pt.constant(at))
    slopes = current_value(push(pt.constant(np.stack([weights**0, weights, weights**2]))))
    if slopes is None:
        return False
    # A row of the Jacobian averages `weights`. Their variance is zero if it has a single entry.
    total, first, second = slopes.reshape(3, -1)
    picked = np.sort(first[total != 0] / total[total != 0])
    single = np.allclose(first**2, total * second, rtol=1e-12, atol=0)
    return bool(single and np.all(np.diff(picked) > 1e-14))
