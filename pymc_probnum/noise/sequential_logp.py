"""A Gaussian log-density, entry by entry, for a covariance that is diagonal plus low-rank.

The kernels are a Kalman filter for a constant state, and its adjoint.
"""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from numba.extending import register_jitable
from pytensor.tensor import TensorVariable

from pymc_probnum.backends.numba_op import NUMBA_OPTIONS, NumbaOp

MAX_FILTERED_RANK = 40  # beyond it LAPACK is faster, unless there are far more data


def log_terms(
    data: TensorVariable, mean: TensorVariable, variances: TensorVariable, loadings: TensorVariable
) -> TensorVariable:
    """The log-density of each entry of `data` given those before it; 0 where it is NaN.

    The covariance is `loadings.T @ loadings + diag(variances)`. A NaN in it or `mean` gives -inf.
    """
    rank, size = loadings.type.shape
    if rank <= max(MAX_FILTERED_RANK, size // 8):
        vectors = (pt.specify_shape(x, size) for x in (data, mean, variances))
        return SequentialLogp()(*vectors, loadings)
    present = ~pt.isnan(data)
    loadings = pt.switch(present, loadings, 0)
    root = pt.linalg.cholesky(loadings.T @ loadings + pt.diag(pt.switch(present, variances, 1)))
    residuals = pt.switch(present, data - mean, 0)
    whitened = pt.linalg.solve_triangular(root, residuals, lower=True, check_finite=False)
    terms = -(whitened**2 + np.log(2 * np.pi)) / 2 - pt.log(pt.diag(root))
    return pt.switch(present, pt.switch(pt.isnan(terms), -np.inf, terms), 0)


@register_jitable(**NUMBA_OPTIONS)
def _forward(
    data: np.ndarray, mean: np.ndarray, variances: np.ndarray, loadings: np.ndarray
) -> Any:
    """Potter's square-root filter, whose variances rounding cannot make negative."""
    rank, size = loadings.shape
    steps = np.zeros((size, rank + 2))  # each entry's gain, innovation and its variance
    root = np.zeros((rank + 2, rank))  # two more rows: the state's mean, and room to work
    for a in range(rank):
        root[a, a] = 1.0
    for i in range(size):
        if data[i] != data[i]:
            continue
        innovation, variance = data[i] - mean[i], variances[i]
        for a in range(rank):
            total = 0.0
            for b in range(rank):
                total += root[b, a] * loadings[b, i]
            root[rank + 1, a] = total
            variance += total * total
            innovation -= loadings[a, i] * root[rank, a]
        shrink = 1 / (variance + np.sqrt(variance * variances[i]))
        for a in range(rank):
            for b in range(rank):
                steps[i, a] += root[a, b] * root[rank + 1, b]
            for b in range(rank):
                root[a, b] -= shrink * steps[i, a] * root[rank + 1, b]
            root[rank, a] += steps[i, a] * innovation / variance
        steps[i, rank], steps[i, rank + 1] = innovation, variance
    return steps, root


def _log_terms(
    data: np.ndarray, mean: np.ndarray, variances: np.ndarray, loadings: np.ndarray
) -> np.ndarray:
    steps, _ = _forward(data, mean, variances, loadings)
    terms = np.zeros(len(data))
    for i in range(len(data)):
        if data[i] == data[i]:
            term = -(steps[i, -2] * steps[i, -2] / steps[i, -1] + np.log(2 * np.pi * steps[i, -1]))
            terms[i] = term / 2 if term == term else -np.inf
    return terms


def _log_terms_vjp(
    data: np.ndarray,
    mean: np.ndarray,
    variances: np.ndarray,
    loadings: np.ndarray,
    cotangent: np.ndarray,
) -> np.ndarray:
    rank, size = loadings.shape
    steps, root = _forward(data, mean, variances, loadings)
    cov, cov_bar = np.zeros((rank, rank)), np.zeros((rank, rank))
    for a in range(rank):
        for b in range(rank):
            for c in range(rank):
                cov[a, b] += root[a, c] * root[b, c]
    result, state_bar, gain_bar = np.zeros((rank + 2, size)), np.zeros(rank), np.zeros(rank)
    for i in range(size - 1, -1, -1):
        if data[i] != data[i]:
            continue
        precision = 1 / steps[i, rank + 1]
        weight = steps[i, rank] * precision
        innovation_bar = -cotangent[i] * weight
        variance_bar = cotangent[i] * (weight * weight - precision) / 2
        for a in range(rank):
            pulled = 0.0
            for b in range(rank):
                pulled += cov_bar[a, b] * steps[i, b] * precision
                cov[a, b] += steps[i, a] * steps[i, b] * precision
            root[rank, a] -= steps[i, a] * weight
            gain_bar[a] = state_bar[a] * weight - 2 * pulled
            innovation_bar += state_bar[a] * steps[i, a] * precision
            variance_bar += (pulled - state_bar[a] * weight) * steps[i, a] * precision
        for a in range(rank):
            gain_bar[a] += variance_bar * loadings[a, i]
        for a in range(rank):
            total = variance_bar * steps[i, a] - innovation_bar * root[rank, a]
            for b in range(rank):
                total += cov[a, b] * gain_bar[b]
                cov_bar[a, b] += (gain_bar[a] * loadings[b, i] + gain_bar[b] * loadings[a, i]) / 2
            state_bar[a] -= innovation_bar * loadings[a, i]
            result[2 + a, i] = total
        result[0, i], result[1, i] = -innovation_bar, variance_bar
    return result


class SequentialLogp(NumbaOp):
    """`log_terms`, in time linear in the data."""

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
    n_differentiable = 5

    def output_shape(self, *shapes: Any) -> tuple[Any, ...]:
        return shapes[3][0] + 2, shapes[3][1]
