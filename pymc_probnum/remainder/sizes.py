"""The sizes of errors, and how large they may be.

Arrays have a first axis over the draws. `weights` put the outputs in like units, and are 0 for
those that do not count.
"""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

TINY_VARIANCE, HUGE = 1e-100, np.float64(1e100)
# An estimate is in its asymptotic range if it misses at most this share of its own last change...
SATURATION = 0.15
NEGLIGIBLE = 2e-4  # ...or this share of the signal.
# In any case it may miss only this share of the signal, or half the data's noise if that is more.
# The error of steps changes its shape more with the parameters than a mesh's.
LARGEST_IN_SPACE, LARGEST_IN_TIME = 0.01, 0.005
LARGEST_NEAR_DATA = 0.05  # in space, where its shape is measured about the posterior itself


def smooth_root(variance: TensorVariable) -> TensorVariable:
    """A square root whose gradient is finite where an error is exactly zero."""
    return pt.sqrt(variance + TINY_VARIANCE)


def pooled(error: Any, axis: int) -> Any:
    """The squared size of an error, which does not vanish where the error changes sign."""
    squares = error**2
    return (squares + squares.mean(axis=axis, keepdims=True)) / 2 if error.ndim else squares


def is_finite(values: np.ndarray) -> np.ndarray:
    """At each draw. A solve that has all but overflowed counts as failed."""
    return (np.abs(values) < HUGE).all(axis=tuple(range(1, values.ndim)))


def count(weights: np.ndarray) -> int:
    """The number of outputs that count, and at least 1."""
    return max(int(np.count_nonzero(weights)), 1)


def mean(x: Any, weights: np.ndarray) -> Any:
    """Over the outputs that count, of arrays or tensors that are zero at the others."""
    return x.sum(axis=tuple(range(x.ndim - weights.ndim, x.ndim))) / count(weights)


def size(x: Any, weights: np.ndarray) -> Any:
    """The root mean square of `x * weights`."""
    return (mean((x * weights) ** 2, weights) + TINY_VARIANCE) ** 0.5


def signal(outputs: Any, weights: np.ndarray) -> Any:
    """The outputs' standard deviation, and at least a hundredth of their mean."""
    level = mean(outputs * weights, weights)
    return (size(outputs, weights) ** 2 - (1 - 1e-4) * level**2) ** 0.5


def multiples(missed: np.ndarray, direction: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The multiple of `direction` that best explains `missed`, at each draw."""
    return mean(missed * direction * weights**2, weights) / size(direction, weights) ** 2


def allowed(
    outputs: np.ndarray, change: np.ndarray, weights: np.ndarray, largest: float
) -> np.ndarray:
    """The size of remainder that needs no further refinement."""
    spread = signal(outputs, weights)
    return np.clip(SATURATION * size(change, weights), NEGLIGIBLE * spread, largest * spread)
