"""Gaussian models of a solver's error at its outputs, shared by FEM and users' simulators."""

import copy
from abc import abstractmethod
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, partial
from typing import Any, Self, TypeGuard

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import vectorize_graph
from pytensor.tensor import TensorVariable

from pymc_probnum.callers import warn
from pymc_probnum.forward import Observe, Randomisable, require_level
from pymc_probnum.inputs import as_tensor, current_shape, is_symbolic
from pymc_probnum.noise import AdditiveNoise, LocalErrorNoise, Noise
from pymc_probnum.noise.low_rank import LowRankGaussian
from pymc_probnum.remainder.estimate import CheckedSolve
from pymc_probnum.remainder.experiment import Experiment, ObservedData
from pymc_probnum.remainder.following import Following
from pymc_probnum.remainder.sizes import pooled, smooth_root

# The standard deviation of what an error estimate misses, as a share of the estimate's size.
REMAINDER = 0.2
EXTRA_REMAINDER = 0.5  # the same for each extra direction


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
        noise: The multiple's standard deviation.
        share: The remainder's size, relative to the error's.
        extra_directions: Further directions in which the outputs may be wrong, to either side.
        axis: Along which the outputs are alike, so that their errors' sizes can be pooled.
    """
    scale = one_scale(noise)
    extra = (EXTRA_REMAINDER**2 * pooled(direction, axis) for direction in extra_directions)
    variance = pt.add(share**2 * pooled(error, axis), *extra)
    return LowRankGaussian(
        solution, scale * pt.stack([error, *extra_directions]), scale * smooth_root(variance)
    )


def is_correction(noise: Noise) -> TypeGuard[LocalErrorNoise]:
    return type(noise) is LocalErrorNoise and bool(noise.centred)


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
        return LowRankGaussian.independent(solution, spread)
    normals = pt.tensor(dtype="float64", shape=(n,))
    loadings = vectorize_graph(noise.coloured(normals), {normals: pt.constant(np.eye(n))})
    return LowRankGaussian(solution, size * loadings.reshape((n, *shape)), pt.zeros_like(solution))


class GaussianErrorModel(Randomisable):
    """A forward model whose randomised outputs are jointly Gaussian, given its parameters."""

    @abstractmethod
    def _randomise(self, noise: Noise) -> LowRankGaussian:
        """The distribution of the outputs under `noise`."""

    @abstractmethod
    def _refined(self) -> Randomisable:
        """A new model that is at least as accurate as this one's error estimate."""

    @abstractmethod
    def _at_level(self, level: int) -> Randomisable:
        """A new model with the same method, whose step or mesh is halved `level` times."""

    @cached_property
    def _built(self) -> dict[Any, Any]:
        """What has been derived so far. Assembling it again would be slow."""
        return {}

    def _copy(self) -> Self:
        other = copy.copy(self)
        other._built = {}
        return other

    def _once[T](self, key: Hashable, build: Callable[[], T]) -> T:
        if key not in self._built:
            self._built[key] = build()
        return self._built[key]

    def refined(self) -> Randomisable:
        return self._once("refined", self._refined)

    def at_level(self, level: int) -> Randomisable:
        level = require_level(level)
        return self._once(("level", level), lambda: self._at_level(level)) if level else self

    @property
    def _name(self) -> str:
        """That of the class that a user knows it by."""
        return next(x.__name__ for x in type(self).__mro__ if not x.__name__.startswith("_"))

    def _adds_at_steps(self, noise: Noise) -> bool:
        """Whether this noise is a process in time, and not added at the outputs."""
        return False

    def _warn_of_unused_memory(self, noise: Noise) -> None:
        time, default = noise.correlation_time, type(noise).correlation_time
        if (is_symbolic(time) or time not in (None, default)) and not self._adds_at_steps(noise):
            warn(
                f"`correlation_time` has no effect here, as a {self._name} takes this noise at its "
                "outputs. Leave it out. It acts in an ODE, and in a Heat with uncentred noise."
            )

    def randomised(self, noise: Noise, data: TensorVariable | None = None) -> LowRankGaussian:
        """The distribution of the outputs, for a draw or for the density of `data`."""
        self._warn_of_unused_memory(noise)
        return self._once(noise, lambda: self._randomise(noise))

    def unsupported(self, noise: Noise, choices: str) -> TypeError:
        return TypeError(f"{type(noise).__name__} cannot randomise a {self._name}. Use {choices}.")

    def noise_shape(self, noise: Noise) -> tuple[int, ...]:
        outputs = self.randomised(noise)
        return (outputs.rank + outputs.size,)

    def perturbed(self, noise: Noise, normals: TensorVariable) -> TensorVariable:
        return self.randomised(noise).at(normals)

    def marginal_logp(
        self, noise: Noise, data: TensorVariable, sigma: TensorVariable, observe: Observe | None
    ) -> TensorVariable:
        outputs = self.randomised(noise, data)
        if observe is not None:
            outputs = outputs.mapped(lambda x: self.measured(x, observe))
        return outputs.log_terms(data, sigma)

    def conditioned(
        self,
        noise: Noise,
        data: TensorVariable,
        sigma: TensorVariable,
        observe: Observe | None,
        times: Any = None,
    ) -> TensorVariable:
        if times is not None:
            raise ValueError(f"A {self._name} has no `times`; leave that argument out.")
        outputs = self.randomised(noise, data)
        return outputs.draw_given(data, sigma, lambda x: self.measured(x, observe))


class MeasuredErrorModel(GaussianErrorModel):
    """One whose default noise is a corrected solve, plus what that is measured to miss."""

    _sigma_is_unknown = False
    _data: ObservedData | None = None

    @abstractmethod
    def _estimate(self, experiment: Experiment) -> CheckedSolve:
        """The exact outputs, for the centred `LocalErrorNoise`."""

    @property
    def has_data(self) -> bool:
        return self._data is not None

    def near(self, data: np.ndarray, sigma: np.ndarray, observe: Observe | None) -> Self:
        """This model, with its error measured at parameters that explain `data`.

        `sigma` broadcasts against those. If it is unknown, only the ratios of its entries count.
        """
        sigma = np.abs(np.broadcast_to(sigma, data.shape))
        usable = sigma[np.isfinite(sigma) & (sigma > 0)]
        # Proportional error would give all the weight to a datum near zero.
        sigma = np.fmax(sigma, np.median(usable) / 10 if usable.size else 1)
        other = self._copy()
        other._data = ObservedData(data, 1 / sigma, partial(self._predicted, observe))
        return other

    def _predicted(self, observe: Observe | None, outputs: TensorVariable) -> TensorVariable:
        return self.measured(outputs, observe)

    def for_unknown_sigma(self) -> Self:
        if self._sigma_is_unknown:
            return self
        other = self._once("unknown sigma", self._copy)
        other._sigma_is_unknown = True
        return other

    def _following(self) -> Following:
        experiment = Experiment(self.solution(), self._data, self._sigma_is_unknown)
        return Following(self._estimate, experiment)

    def randomised(self, noise: Noise, data: TensorVariable | None = None) -> LowRankGaussian:
        if not is_correction(noise):
            return super().randomised(noise)
        self._warn_of_unused_memory(noise)
        outputs, scale = self._once("corrected", self._following).gaussian(data), one_scale(noise)
        return LowRankGaussian(outputs.mean, scale * outputs.loadings, scale * outputs.spread)
