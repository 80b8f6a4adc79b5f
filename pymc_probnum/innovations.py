"""A Gaussian density as a product of one-step predictions, for a diagonal plus low-rank matrix.

The kernels are a Kalman filter for a constant state, and its adjoint.
"""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from numba.extending import register_jitable
from pytensor.tensor import TensorVariable

from pymc_probnum.kernel_op import NUMBA_OPTIONS, KernelOp


def innovations(
    loadings: TensorVariable, variances: TensorVariable, residuals: TensorVariable
) -> tuple[TensorVariable, TensorVariable]:
    """Each residual less its prediction from those before it, and that difference's variance.

    The residuals' covariance is `loadings.T @ loadings + diag(variances)`.
    """
    rank, size = loadings.type.shape
    if rank <= 2:  # in closed form, which has derivatives of every order
        vectors = pt.concatenate([loadings, residuals[None]])
        for _ in range(rank):
            loading = vectors[0]
            terms = (vectors * loading / variances)[:, :-1]
            sums = pt.cumsum(pt.join(1, np.zeros((terms.type.shape[0], 1)), terms), axis=1)
            gain = loading / (1 + sums[0])
            vectors, variances = vectors[1:] - gain * sums[1:], variances + gain * loading
        return vectors[0], variances
    if rank >= size:
        covariance = loadings.T @ loadings + pt.diag(variances)
        root = pt.linalg.cholesky(covariance)
        whitened = pt.linalg.solve_triangular(root, residuals, lower=True, check_finite=False)
        return whitened * pt.diag(root), pt.diag(root) ** 2
    result = Filter()(loadings, variances, residuals)
    return result[0], result[1]


@register_jitable(**NUMBA_OPTIONS)
def _forward(loadings: np.ndarray, variances: np.ndarray, residuals: np.ndarray) -> Any:
    """Potter's square-root filter, whose variances rounding cannot make negative."""
    rank, size = loadings.shape
    out, gains = np.empty((2, size)), np.empty((size, rank))
    mean, root, projected = np.zeros(rank), np.zeros((rank, rank)), np.empty(rank)
    for a in range(rank):
        root[a, a] = 1.0
    for i in range(size):
        innovation, variance = residuals[i], variances[i]
        for a in range(rank):
            total = 0.0
            for b in range(rank):
                total += root[b, a] * loadings[b, i]
            projected[a] = total
            variance += total**2
            innovation -= loadings[a, i] * mean[a]
        shrink = 1 / (variance + np.sqrt(variance * variances[i]))
        for a in range(rank):
            gain = 0.0
            for b in range(rank):
                gain += root[a, b] * projected[b]
            for b in range(rank):
                root[a, b] -= shrink * gain * projected[b]
            mean[a] += gain * innovation / variance
            gains[i, a] = gain
        out[0, i], out[1, i] = innovation, variance
    return out, gains, mean, root


def _filter(loadings: np.ndarray, variances: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    return _forward(loadings, variances, residuals)[0]


def _filter_adjoint(
    loadings: np.ndarray, variances: np.ndarray, residuals: np.ndarray, cotangent: np.ndarray
) -> np.ndarray:
    rank, size = loadings.shape
    out, gains, mean, root = _forward(loadings, variances, residuals)
    cov, to_cov = np.zeros((rank, rank)), np.zeros((rank, rank))
    for a in range(rank):
        for b in range(rank):
            for c in range(rank):
                cov[a, b] += root[a, c] * root[b, c]
    result, to_mean, to_gain = np.empty((rank + 2, size)), np.zeros(rank), np.empty(rank)
    for i in range(size - 1, -1, -1):
        weight, precision = out[0, i] / out[1, i], 1 / out[1, i]
        to_innovation, to_variance = cotangent[0, i], cotangent[1, i]
        for a in range(rank):
            pulled = 0.0
            for b in range(rank):
                pulled += to_cov[a, b] * gains[i, b] * precision
                cov[a, b] += gains[i, a] * gains[i, b] * precision
            mean[a] -= gains[i, a] * weight
            to_gain[a] = to_mean[a] * weight - 2 * pulled
            to_innovation += to_mean[a] * gains[i, a] * precision
            to_variance += (pulled - to_mean[a] * weight) * gains[i, a] * precision
        for a in range(rank):
            to_gain[a] += to_variance * loadings[a, i]
        for a in range(rank):
            total = to_variance * gains[i, a] - to_innovation * mean[a]
            for b in range(rank):
                total += cov[a, b] * to_gain[b]
                to_cov[a, b] += (to_gain[a] * loadings[b, i] + to_gain[b] * loadings[a, i]) / 2
            to_mean[a] -= to_innovation * loadings[a, i]
            result[a, i] = total
        result[rank, i], result[rank + 1, i] = to_variance, to_innovation
    return result


class Filter(KernelOp):
    """The two results of `innovations`, stacked."""

    gufunc_signature = "(r,n),(n),(n)->(t,n)"
    kernel = _filter
    n_differentiable = 3

    def output_shape(self, *shapes: Any) -> tuple[Any, ...]:
        return 2, shapes[0][1]

    def gradients(self, inputs: Any, output: Any, cotangent: Any) -> list[TensorVariable]:
        stacked = FilterAdjoint()(*inputs, cotangent)
        return [stacked[:-2], stacked[-2], stacked[-1]]


class FilterAdjoint(KernelOp):
    """The three cotangents of `Filter`, stacked."""

    gufunc_signature = "(r,n),(n),(n),(t,n)->(s,n)"
    kernel = _filter_adjoint
    n_differentiable = 4

    def output_shape(self, *shapes: Any) -> tuple[Any, ...]:
        return shapes[0][0] + 2, shapes[0][1]
