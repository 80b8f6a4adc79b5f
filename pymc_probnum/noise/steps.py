"""The three randomisations of a solver's step."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pymc_probnum.inputs import as_tensor, current_value, is_symbolic, random_variables

from .base import Noise, Step, require_non_negative

_ROUNDING = 1e-10  # how far below zero an eigenvalue may lie, as a share of the largest

# The sd of what a corrected step misses, as shares of its error estimate and of the next term.
_MISSED_ERROR, _MISSED_NEXT_TERM = 0.1, 0.2


@dataclass(frozen=True, eq=False)
class LocalErrorNoise(Noise):
    """Corrects the solver by its estimated error, and randomises what that misses. The default.

    Discretisation error is systematic, so this noise follows its direction and size, times slowly
    varying random factors, instead of scattering the state. It needs no tuning, and preserves
    linear invariants such as a population's total. A step that is too long for its estimate is
    split, into as many as sixteen; if that is not enough, the solve fails.

    Args:
        scale: Multiplies the noise's standard deviation. May be a random variable.
        correlation_time: How slowly the factors vary; by default a quarter of the data's span.
        centred: Whether to correct. If not, the noise has mean zero and is as large as the whole
            error. By default true, unless `scale` is 0, which then leaves the plain method.
    """

    scale: Any = 1
    correlation_time: Any = None
    centred: bool | None = None

    def __post_init__(self) -> None:
        require_non_negative(scale=self.scale, correlation_time=self.correlation_time)
        if self.centred is None:
            object.__setattr__(self, "centred", not self._is_off)
        # Far from the data an unbounded factor makes the likelihood rough, and chains get stuck.
        object.__setattr__(self, "limit", 1 / _MISSED_ERROR if self.centred else 3.0)

    @property
    def _is_off(self) -> bool:
        return not is_symbolic(self.scale) and not np.any(self.scale)

    def size(self, n_states: int) -> int:
        return 2 if self.centred else 1

    def increment(self, step: Step, zeta: TensorVariable) -> TensorVariable:
        scale = as_tensor(self.scale, "scale").ravel()
        if not self.centred:
            return scale * zeta[0] * step.error
        missed = _MISSED_ERROR * zeta[0] * step.error + _MISSED_NEXT_TERM * zeta[1] * step.next_term
        return step.error + scale * missed

    @property
    def splitting(self) -> TensorVariable | None:
        if self.centred:
            return pt.constant(1.0)
        if self._is_off:
            return None
        # It fades out below a scale of 1/2, so that the plain method is the limit.
        return 1 - (1 - pt.minimum(2 * as_tensor(self.scale, "scale").max(), 1)) ** 2


@dataclass(frozen=True, eq=False)
class AdditiveNoise(Noise):
    """`scale * h**exponent * N(0, cov)` added after each step.

    Args:
        scale: One number, or one for each state. May be a random variable.
        exponent: By default the smallest that keeps the method's order: order + 1/2 for
            independent noise (Conrad et al.), order + 1 for correlated (Lie, Stahn and Sullivan).
            With 1/2, or 1 if it is correlated, the noise is part of the equation.
        cov: A covariance matrix over the flattened state, or its diagonal. Fixed matrices may be
            singular. By default the identity.
        correlation_time: 0 for noise that is independent between steps.
    """

    scale: Any
    exponent: Any = None
    cov: Any = None
    correlation_time: Any = 0

    def __post_init__(self) -> None:
        require_non_negative(
            scale=self.scale, exponent=self.exponent, correlation_time=self.correlation_time
        )
        if not self.independent and self._least_exponent < 1:
            raise ValueError(
                f"`exponent` is {self._least_exponent:g}, but correlated noise needs at least 1, "
                "or it grows without bound as the step shrinks. Pass 1 for coloured noise in the "
                "equation, or correlation_time=0 for white noise."
            )

    def size(self, n_states: int) -> int:
        return n_states

    @property
    def _least_exponent(self) -> float:
        """Infinite for the default, and for one that is sampled."""
        if self.exponent is None or random_variables(
            tensor := as_tensor(self.exponent, "exponent")
        ):
            return np.inf
        known = current_value(tensor)
        return np.inf if known is None else float(known.min())

    @property
    def is_diffusion(self) -> bool:
        return self._least_exponent < 1 if self.independent else self._least_exponent <= 1

    def increment(self, step: Step, zeta: TensorVariable) -> TensorVariable:
        default = step.order + (0.5 if self.independent else 1.0)
        exponent = as_tensor(default if self.exponent is None else self.exponent, "exponent")
        # A step that is cut short gets its share, h / cell, of the cell's increment.
        return step.h * step.cell ** (exponent - 1) * self.coloured(zeta)

    def coloured(self, normals: TensorVariable) -> TensorVariable:
        """`scale * N(0, cov)`, from a vector of standard normal variables of known length."""
        scale = as_tensor(self.scale, "scale").ravel()
        if self.cov is None:
            return scale * normals
        cov = as_tensor(self.cov, "cov")
        (n,) = normals.type.shape
        if cov.ndim > 2 or any(length not in (n, None) for length in cov.type.shape):
            raise ValueError(f"`cov` has shape {cov.type.shape}, but ({n}, {n}) is needed.")
        if cov.ndim < 2:
            require_non_negative(cov=self.cov)
            return scale * pt.sqrt(cov) * normals
        root = pt.linalg.cholesky(cov) if is_symbolic(self.cov) else _square_root(cov.data)
        return scale * pt.dot(root, normals)


def _square_root(cov: np.ndarray) -> np.ndarray:
    """The symmetric root, which unlike Cholesky's factor exists for a singular matrix."""
    variances, directions = np.linalg.eigh(cov)
    if not np.allclose(cov, cov.T) or variances[0] < -_ROUNDING * variances[-1]:
        raise ValueError(
            f"`cov` must be symmetric with no negative eigenvalue, but it is\n{cov}\n"
            "Pass the covariance itself, not a factor of it."
        )
    return directions * np.sqrt(variances.clip(0)) @ directions.T


@dataclass(frozen=True, eq=False)
class RandomSteps(Noise):
    """Abdulle and Garegnani's randomisation: steps of independent, log-normal length.

    Each has mean `h` and a standard deviation of about `scale * h**exponent`. Every path is made
    of true steps of the method, so it keeps whatever invariants the method keeps.

    Args:
        scale: May be a random variable.
        exponent: By default order + 1/2, the smallest that keeps the method's order.
    """

    scale: Any = 1
    exponent: Any = None

    def __post_init__(self) -> None:
        require_non_negative(scale=self.scale, exponent=self.exponent)

    def length(self, step: Step, zeta: TensorVariable) -> TensorVariable:
        exponent = step.order + 0.5 if self.exponent is None else self.exponent
        spread = as_tensor(self.scale, "scale") * step.cell ** (as_tensor(exponent, "exponent") - 1)
        return step.h * pt.exp(spread * zeta[0] - spread**2 / 2)
