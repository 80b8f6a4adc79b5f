"""What a corrected solve still misses: measured at prior draws, and modelled as a Gaussian.

Arrays have a first axis over the draws. `weights` put the outputs in like units, and are 0 for
those that do not count.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pymc_probnum.noise.low_rank import LowRankGaussian

TINY_VARIANCE = 1e-100
# An estimate is in its asymptotic range if it misses at most this share of its own last change...
SATURATION = 0.15
NEGLIGIBLE = 2e-4  # ...or this share of the signal.
LARGEST = 0.005  # the share of the signal that steps may miss in any case
# An independent error of this share of the signal hardly moves the estimate of a `sigma` of 0.1%.
QUIET = 1.5e-4
MANY_OUTPUTS = 100  # with more, `sigma` is taken to be unknown
UNRESOLVED = 0.25  # of the signal
SAFETY = 2.0  # on measured sizes, since the remainder has heavier tails than a Gaussian
MAX_RANK = 12
OUTLIER = 3  # a draw counts for at most this many times the median one
UNSEEN = 0.02, 0.2  # bounds on the check's own error, as a share of what it measures
ASSUMED_SHARE, ASSUMED_SPREAD = 0.5, 0.2  # of the last change, where nothing can be measured


def smooth_root(variance: TensorVariable) -> TensorVariable:
    """A square root whose gradient is finite where an error is exactly zero."""
    return pt.sqrt(variance + TINY_VARIANCE)


def pooled(error: TensorVariable, axis: int) -> TensorVariable:
    """The squared size of an error, which does not vanish where the error changes sign."""
    squares = error**2
    return (squares + squares.mean(axis=axis, keepdims=True)) / 2 if error.ndim else squares


def _count(weights: np.ndarray) -> int:
    return max(int(np.count_nonzero(weights)), 1)


def _mean(x: Any, weights: np.ndarray) -> Any:
    """Over the outputs that count, of arrays or tensors that are zero at the others."""
    return x.sum(axis=tuple(range(x.ndim - weights.ndim, x.ndim))) / _count(weights)


def size(x: Any, weights: np.ndarray) -> Any:
    return (_mean((x * weights) ** 2, weights) + TINY_VARIANCE) ** 0.5


def signal(outputs: Any, weights: np.ndarray) -> Any:
    """The outputs' standard deviation, and at least a hundredth of their mean."""
    mean = _mean(outputs * weights, weights)
    return (size(outputs, weights) ** 2 - (1 - 1e-4) * mean**2) ** 0.5


def allowed(outputs: np.ndarray, change: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The size of remainder that needs no further refinement."""
    return np.maximum(SATURATION * size(change, weights), NEGLIGIBLE * signal(outputs, weights))


def allowed_of_steps(outputs: np.ndarray, change: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The same for steps, whose error changes its shape more with the parameters than a mesh's."""
    return np.minimum(allowed(outputs, change, weights), LARGEST * signal(outputs, weights))


def require_resolved(
    outputs: np.ndarray, missed: np.ndarray, weights: np.ndarray, advice: str
) -> None:
    spread = np.maximum(signal(outputs, weights), size(outputs, weights) / 4)
    if (share := np.quantile(size(missed, weights) / (spread + 1e-40), 0.25)) > UNRESOLVED:
        raise ValueError(
            f"The solver's error cannot be estimated: after all the refinement that is allowed, "
            f"the outputs still change by {share:.0%} of their spread at most draws from the "
            f"prior. {advice}"
        )


def assumed(outputs: TensorVariable, change: TensorVariable, axis: int) -> LowRankGaussian:
    """A cautious remainder, for a problem that is too large to check or has no draws."""
    spread = ASSUMED_SPREAD * smooth_root(pooled(change, axis))
    return LowRankGaussian(outputs, ASSUMED_SHARE * change[None], spread)


@dataclass(frozen=True, eq=False)
class Remainder:
    """`growth * (share * z * change + size(change) * (z @ shapes + spread * w))`.

    `change` is the last correction at the parameters in hand, and `z` and `w` are standard normal.
    The remainder is of higher order than that, so `growth = (coarseness / usual) ** exponent`,
    where the coarseness is the change's size beside the signal's.
    """

    weights: np.ndarray
    usual: float
    exponent: float
    share: float
    shapes: np.ndarray
    spread: np.ndarray
    is_loud: bool  # whether its independent part could take the place of measurement noise

    @classmethod
    def measured(
        cls,
        outputs: np.ndarray,
        change: np.ndarray,
        missed: np.ndarray,
        weights: np.ndarray,
        sigma_is_unknown: bool,
    ) -> "Remainder":
        sizes, coarseness = _sizes(outputs, change, weights)
        usual = float(np.median(coarseness))
        x, y = np.log(coarseness / usual), np.log(size(missed, weights) / sizes)
        # Draws that differ little leave the exponent at 1/2, as for a method of order 2.
        exponent = float(np.clip((x @ (y - np.median(y)) + 0.5) / (x @ x + 1), 0, 1))
        growth = np.exp(exponent * x).reshape(-1, *[1] * weights.ndim)
        share = float(np.median(multiples(missed, growth * change, weights)))
        scaled, direction = (x / sizes.reshape(growth.shape) for x in (missed / growth, change))
        shapes, spread = _principal_shapes(scaled - share * direction, weights)
        # The check gains about as much on the level as that does on the one before.
        gain = np.clip(np.exp(np.median(y)), *UNSEEN)
        unseen = gain * np.sqrt(np.mean(scaled**2, axis=0))
        if not sigma_is_unknown:  # or else that takes up what this part lacks
            # Neighbours share their errors, which average out less than independent ones would.
            spread *= np.clip(np.sqrt(_count(weights) / 5), 2, 4)
        spread = np.hypot(spread, unseen)
        matters = sigma_is_unknown or _count(weights) > MANY_OUTPUTS
        is_loud = matters and bool(usual * size(spread, weights) > QUIET)
        return cls(weights, usual, exponent, SAFETY * share, SAFETY * shapes, spread, is_loud)

    def about(self, outputs: TensorVariable, change: TensorVariable) -> LowRankGaussian:
        scale, coarseness = _sizes(outputs, change, self.weights)
        growth = (coarseness / self.usual) ** self.exponent
        loadings = pt.concatenate([self.share * change[None], scale * self.shapes])
        loadings = pt.specify_shape(growth * loadings, (1 + len(self.shapes), *self.weights.shape))
        return LowRankGaussian(outputs, loadings, growth * scale * self.spread)


def multiples(missed: np.ndarray, direction: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The multiple of `direction` that best explains `missed`, at each draw."""
    return _mean(missed * direction * weights**2, weights) / size(direction, weights) ** 2


def _sizes(outputs: Any, change: Any, weights: np.ndarray) -> tuple[Any, Any]:
    """The size of `change`, kept above rounding, and its coarseness, between 0 and 1."""
    squared, spread = size(change, weights) ** 2, signal(outputs, weights) ** 2
    squared = squared + 1e-14 * spread
    return squared**0.5, (squared / (squared + spread)) ** 0.5


def _principal_shapes(errors: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A few loadings that span most of `errors`, and each output's sd for what they leave.

    That is judged on each draw with loadings from the others. Only this part is independent
    between outputs, so only it could be mistaken for measurement noise.
    """
    n, sizes = len(errors), size(errors, weights)
    flat = errors.reshape(n, -1) * np.minimum(1, OUTLIER * np.median(sizes) / sizes)[:, None]
    weighted = flat * weights.ravel()
    rank = min(MAX_RANK, n, (_count(weights) + 1) // 2)

    def loadings(rows: np.ndarray) -> np.ndarray:
        _, mixtures = np.linalg.eigh(weighted[rows] @ weighted[rows].T)
        return mixtures[:, ::-1][:, :rank].T @ flat[rows] / np.sqrt(rows.sum())

    left = np.zeros(flat.shape)
    for k in range(n if n > 1 else 0):
        others = loadings(np.arange(n) != k)
        fit = np.linalg.lstsq((others * weights.ravel()).T, weighted[k], rcond=1e-6)[0]
        left[k] = flat[k] - fit @ others
    norms = size(left.reshape(errors.shape), weights)
    spread = np.sqrt(np.mean(left**2, axis=0)) * np.median(norms) / np.sqrt(np.mean(norms**2))
    return loadings(np.ones(n, bool)).reshape(rank, *weights.shape), spread.reshape(weights.shape)
