"""A Gaussian log-density, entry by entry, for a covariance that is diagonal plus low-rank.

The kernels are a Kalman filter for a constant state, and its adjoint.
"""

from typing import Any

import numpy as np
from numba.extending import register_jitable
from pytensor.tensor import TensorVariable

from pymc_probnum.backends.interrupts import new_watch, raise_if_interrupted
from pymc_probnum.backends.numba_op import NUMBA_OPTIONS, NumbaOp

from .sparse_ops import require_length


@register_jitable(**NUMBA_OPTIONS)
def _forward(
    data: np.ndarray, mean: np.ndarray, variances: np.ndarray, loadings: np.ndarray
) -> Any:
    """Potter's square-root filter, whose variances rounding cannot make negative.

    The state is `z` in `data = mean + z @ loadings + noise`, with covariance `root @ root.T`.
    """
    rank, size = loadings.shape
    for length in len(data), len(mean), len(variances):
        require_length(length, size)
    watch = new_watch()
    gains, innovations = np.zeros((size, rank)), np.zeros((size, 2))  # each with its variance
    root, state, projected = np.zeros((rank, rank)), np.zeros(rank), np.zeros(rank)
    for a in range(rank):
        root[a, a] = 1.0
    for i in range(size):
        raise_if_interrupted(watch, 6 * rank * rank)
        if np.isnan(data[i]):
            continue
        innovation, variance = data[i] - mean[i], variances[i]
        for a in range(rank):
            total = 0.0
            for b in range(rank):
                total += root[b, a] * loadings[b, i]
            projected[a] = total
            variance += total * total
            innovation -= loadings[a, i] * state[a]
        shrink = 1 / (variance + np.sqrt(variance * variances[i]))
        for a in range(rank):
            for b in range(rank):
                gains[i, a] += root[a, b] * projected[b]
            for b in range(rank):
                root[a, b] -= shrink * gains[i, a] * projected[b]
            state[a] += gains[i, a] * innovation / variance
        innovations[i, 0], innovations[i, 1] = innovation, variance
    return gains, innovations, state, root


def _log_terms(
    data: np.ndarray, mean: np.ndarray, variances: np.ndarray, loadings: np.ndarray
) -> np.ndarray:
    innovations = _forward(data, mean, variances, loadings)[1]
    terms = np.zeros(len(data))
    for i in range(len(data)):
        if not np.isnan(data[i]):
            innovation, variance = innovations[i, 0], innovations[i, 1]
            term = -(innovation * innovation / variance + np.log(2 * np.pi * variance)) / 2
            terms[i] = -np.inf if np.isnan(term) else term
    return terms


def _log_terms_vjp(
    data: np.ndarray,
    mean: np.ndarray,
    variances: np.ndarray,
    loadings: np.ndarray,
    cotangent: np.ndarray,
) -> np.ndarray:
    """Runs the filter backwards, undoing each update to recover the state before it."""
    rank, size = loadings.shape
    gains, innovations, state, root = _forward(data, mean, variances, loadings)
    require_length(len(cotangent), size)
    watch = new_watch()
    cov, cov_bar = np.zeros((rank, rank)), np.zeros((rank, rank))
    for a in range(rank):
        raise_if_interrupted(watch, 2 * rank * rank)
        for b in range(rank):
            for c in range(rank):
                cov[a, b] += root[a, c] * root[b, c]
    result, state_bar, gain_bar = np.zeros((rank + 2, size)), np.zeros(rank), np.zeros(rank)
    for i in range(size - 1, -1, -1):
        raise_if_interrupted(watch, 12 * rank * rank)
        if np.isnan(data[i]):
            continue
        precision = 1 / innovations[i, 1]
        weight = innovations[i, 0] * precision
        innovation_bar = -cotangent[i] * weight
        variance_bar = cotangent[i] * (weight * weight - precision) / 2
        for a in range(rank):
            pulled = 0.0
            for b in range(rank):
                pulled += cov_bar[a, b] * gains[i, b] * precision
                cov[a, b] += gains[i, a] * gains[i, b] * precision
            state[a] -= gains[i, a] * weight
            gain_bar[a] = state_bar[a] * weight - 2 * pulled
            innovation_bar += state_bar[a] * gains[i, a] * precision
            variance_bar += (pulled - state_bar[a] * weight) * gains[i, a] * precision
        for a in range(rank):
            gain_bar[a] += variance_bar * loadings[a, i]
        for a in range(rank):
            total = variance_bar * gains[i, a] - innovation_bar * state[a]
            for b in range(rank):
                total += cov[a, b] * gain_bar[b]
                cov_bar[a, b] += (gain_bar[a] * loadings[b, i] + gain_bar[b] * loadings[a, i]) / 2
            state_bar[a] -= innovation_bar * loadings[a, i]
            result[2 + a, i] = total
        result[0, i], result[1, i] = -innovation_bar, variance_bar
    return result


class SequentialLogp(NumbaOp):
    """The log-density of each entry of `data` given those before it, in time linear in the data.

    The inputs are `data`, `mean`, `variances` and `loadings`, and the covariance is
    `loadings.T @ loadings + diag(variances)`. A missing entry (NaN) gives 0.
    """

    gufunc_signature = "(n),(n),(n),(r,n)->(n)"
    kernel = _log_terms
    n_differentiable = 4

    def output_shape(self, *shapes: Any) -> tuple[Any, ...]:
        return tuple(shapes[0])

    def gradients(self, inputs: Any, output: Any, cotangent: Any) -> list[TensorVariable]:
        stacked = SequentialLogpVJP()(*inputs, cotangent)
        return [-stacked[0], stacked[0], stacked[1], stacked[2:]]


class SequentialLogpVJP(NumbaOp):
    """The cotangents of the mean, the variances and the loadings, stacked."""

    gufunc_signature = "(n),(n),(n),(r,n),(n)->(s,n)"
    kernel = _log_terms_vjp

    def output_shape(self, *shapes: Any) -> tuple[Any, ...]:
        return shapes[3][0] + 2, shapes[3][1]
