"""The three randomisations of a solver's step."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pymc_probnum.inputs import as_tensor, is_symbolic

from .base import Noise, Step, require_non_negative

_ROUNDING = 1e-10  # how far below zero an eigenvalue may lie, as a share of the largest


@dataclass(frozen=True, eq=False)
class LocalErrorNoise(Noise):
    """Each step's estimated error, times one slowly varying random factor. The default.

    Discretisation error is systematic, so this noise follows its direction and size instead of
    scattering the state. It needs no tuning, keeps the method's order, and preserves linear
    invariants such as a population's total. The estimate fails as a step nears the method's
    stability limit, so such a step is split, into as many as eight.

    Args:
        scale: The factor's standard deviation. May be a random variable; 0 turns the noise off.
        correlation_time: How slowly the factor varies; by default a quarter of the data's span.
        centred: Whether the factor has mean 1 rather than 0, which also corrects each step by
            its estimated error.
    """

    scale: Any = 1
    correlation_time: Any = None
    centred: bool = False

    # Far from the data an unbounded factor makes the likelihood rough, and chains get stuck.
    limit = 3.0

    def __post_init__(self) -> None:
        require_non_negative(scale=self.scale, correlation_time=self.correlation_time)

    def increment(self, step: Step, zeta: TensorVariable) -> TensorVariable:
        mean = 1.0 if self.centred else 0.0
        return (mean + as_tensor(self.scale, "scale").ravel() * zeta[0]) * step.error

    @property
    def splitting(self) -> TensorVariable | None:
        if not is_symbolic(self.scale) and not np.any(self.scale):
            return None
        # It fades out below a scale of 1/2, so that the noise-free method is the limit.
        return 1 - (1 - pt.minimum(2 * as_tensor(self.scale, "scale").max(), 1)) ** 2


@dataclass(frozen=True, eq=False)
class AdditiveNoise(Noise):
    """`scale * h**exponent * N(0, cov)` added after each step.

    Args:
        scale: One number, or one for each state. May be a random variable.
        exponent: By default the smallest that keeps the method's order: order + 1/2 for
            independent noise (Conrad et al.), order + 1 for correlated (Lie, Stahn and Sullivan).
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

    def size(self, n_states: int) -> int:
        return n_states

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
