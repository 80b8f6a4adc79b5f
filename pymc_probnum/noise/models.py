"""How each randomisation perturbs one step of a solver."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pymc_probnum.inputs import as_array, as_tensor, is_symbolic


@dataclass(frozen=True)
class Step:
    """One step of a fixed-step method, as a randomisation sees it. States are flattened.

    Attributes:
        t: The time at which the step starts.
        h: Its length. A dose, or an output between two nodes, cuts it short of `cell`.
        cell: The length of the grid cell in which it lies.
        state: The state before the step.
        error: The signed estimate of its local error: the exact result minus the method's.
        order: The method's order.
    """

    t: TensorVariable
    h: TensorVariable
    cell: TensorVariable
    state: TensorVariable
    error: TensorVariable
    order: int


class Noise:
    """A randomisation. Subclass it and override `increment` or `length` to supply your own.

    Both receive `zeta`: the current values of `size` independent Ornstein-Uhlenbeck processes,
    each standard normal at any one time. They may use any PyMC variable.

    Attributes:
        correlation_time: How long `zeta` remembers its past. With 0 it is drawn afresh in each
            cell of the grid; None stands for a quarter of the span of the data.
        limit: If set, `zeta` is squashed smoothly to lie within this bound.
    """

    correlation_time: Any = 0
    limit: float | None = None

    def size(self, n_states: int) -> int:
        """The length of `zeta`."""
        return 1

    def increment(self, step: Step, zeta: TensorVariable) -> TensorVariable:
        """What is added to the state after the step; it must vanish with `step.h`."""
        return pt.zeros_like(step.state)

    def length(self, step: Step, zeta: TensorVariable) -> TensorVariable:
        """The length of the step that the method really takes."""
        return step.h

    @property
    def splitting(self) -> TensorVariable | None:
        """How fully a step near its method's stability limit is split: 0 to 1, or None."""
        return None

    @property
    def independent(self) -> bool:
        time = self.correlation_time
        return time is not None and not is_symbolic(time) and time == 0


def _require_non_negative(**arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None and not is_symbolic(value):
            array = as_array(value, name)
            if not np.all((array >= 0) & np.isfinite(array)):
                raise ValueError(f"`{name}` is {value!r}, but must be finite and at least 0.")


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
        _require_non_negative(scale=self.scale, correlation_time=self.correlation_time)

    def increment(self, step: Step, zeta: TensorVariable) -> TensorVariable:
        return (float(self.centred) + as_tensor(self.scale, "scale").ravel() * zeta[0]) * step.error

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
        _require_non_negative(
            scale=self.scale, exponent=self.exponent, correlation_time=self.correlation_time
        )

    def size(self, n_states: int) -> int:
        return n_states

    def increment(self, step: Step, zeta: TensorVariable) -> TensorVariable:
        default = step.order + (0.5 if self.independent else 1.0)
        exponent = as_tensor(default if self.exponent is None else self.exponent, "exponent")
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
            _require_non_negative(cov=self.cov)
            return scale * pt.sqrt(cov) * normals
        root = pt.linalg.cholesky(cov) if is_symbolic(self.cov) else _square_root(cov.data)
        return scale * pt.dot(root, normals)


def _square_root(cov: np.ndarray) -> np.ndarray:
    variances, directions = np.linalg.eigh(cov)
    if not np.allclose(cov, cov.T) or variances[0] < -1e-10 * variances[-1]:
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
        _require_non_negative(scale=self.scale, exponent=self.exponent)

    def length(self, step: Step, zeta: TensorVariable) -> TensorVariable:
        exponent = step.order + 0.5 if self.exponent is None else self.exponent
        spread = as_tensor(self.scale, "scale") * step.cell ** (as_tensor(exponent, "exponent") - 1)
        return step.h * pt.exp(spread * zeta[0] - spread**2 / 2)
