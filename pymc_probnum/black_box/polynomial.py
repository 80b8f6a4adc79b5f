"""A black box's stand-in as an Op. Its coefficients are inputs, so one kernel serves every fit.

With `z = (x - centre) @ whitening`, and `inside` as `z` clipped to `REACH`,

    link(outputs) = basis(inside) @ surpluses + (z - inside) @ slopes

`frame` holds the rows of `whitening` and then the centre. `weights` holds those of `surpluses`,
those of `slopes`, and then each output's link. A row of `terms` makes a basis function from
earlier ones: `(left, right)` for their product, or `(left, -1, axis, scale, root, root)` for a
multiple of `left`, where a root of NaN is no factor. The first basis function is 1.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numba.extending import register_jitable
from pytensor.tensor import TensorVariable

from pymc_probnum.backends.numba_op import NumbaOp

REACH = 5.0  # in sds. Beyond it a polynomial would run wild, so the stand-in goes on straight.
IDENTITY, LOG, LOGIT = 0, 1, 2
TERM_WIDTH = 6


@register_jitable
def _whitened(frame: np.ndarray, x: np.ndarray) -> np.ndarray:
    if len(x) != frame.shape[1]:
        raise ValueError("The number of parameters has changed. Sample the model again.")
    z = np.zeros(len(x))
    for i in range(len(x)):
        for j in range(len(x)):
            z[j] += (x[i] - frame[-1, i]) * frame[i, j]
    return z


@register_jitable
def _factor(terms: np.ndarray, p: int, z: np.ndarray) -> tuple[float, float]:
    """What term `p` multiplies `left` by, and its slope in `z`."""
    free = z[int(terms[p, 2])]
    inside, scale = min(max(free, -REACH), REACH), terms[p, 3]
    first, second = inside - terms[p, 4], inside - terms[p, 5]
    if np.isnan(terms[p, 5]):
        return scale * first, scale * (inside == free)
    return scale * first * second, scale * (first + second) * (inside == free)


@register_jitable
def _features(terms: np.ndarray, z: np.ndarray) -> np.ndarray:
    """The basis functions, and then `z - inside`."""
    features = np.ones(len(terms) + len(z))
    for p in range(1, len(terms)):
        left, right = int(terms[p, 0]), int(terms[p, 1])
        features[p] = features[left] * (_factor(terms, p, z)[0] if right < 0 else features[right])
    for j in range(len(z)):
        features[len(terms) + j] = z[j] - min(max(z[j], -REACH), REACH)
    return features


def _outputs(
    frame: np.ndarray, terms: np.ndarray, weights: np.ndarray, x: np.ndarray
) -> np.ndarray:
    features, outputs = _features(terms, _whitened(frame, x)), np.zeros(weights.shape[1])
    for p in range(len(features)):
        for i in range(len(outputs)):
            outputs[i] += features[p] * weights[p, i]
    for i in range(len(outputs)):
        if weights[-1, i] == LOG:
            outputs[i] = np.exp(outputs[i])
        elif weights[-1, i] == LOGIT:
            outputs[i] = 1 / (1 + np.exp(-outputs[i]))
    return outputs


def _pullback(
    frame: np.ndarray,
    terms: np.ndarray,
    weights: np.ndarray,
    x: np.ndarray,
    outputs: np.ndarray,
    outputs_bar: np.ndarray,
) -> np.ndarray:
    z, linked_bar = _whitened(frame, x), np.empty(len(outputs))
    for i in range(len(outputs)):
        slope = 1.0 if weights[-1, i] == IDENTITY else outputs[i]
        linked_bar[i] = outputs_bar[i] * slope * (1 - outputs[i] if weights[-1, i] == LOGIT else 1)
    features = _features(terms, z)
    bar, z_bar, x_bar = np.zeros(len(features)), np.zeros(len(z)), np.zeros(len(z))
    for p in range(len(features)):
        for i in range(len(outputs)):
            bar[p] += weights[p, i] * linked_bar[i]
    for j in range(len(z)):
        z_bar[j] = bar[len(terms) + j] * (abs(z[j]) > REACH)
    for p in range(len(terms) - 1, 0, -1):
        left, right = int(terms[p, 0]), int(terms[p, 1])
        if right < 0:
            factor, slope = _factor(terms, p, z)
            bar[left] += bar[p] * factor
            z_bar[int(terms[p, 2])] += bar[p] * features[left] * slope
        else:
            bar[left] += bar[p] * features[right]
            bar[right] += bar[p] * features[left]
    for i in range(len(z)):
        for j in range(len(z)):
            x_bar[i] += frame[i, j] * z_bar[j]
    return x_bar


class Polynomial(NumbaOp):
    """The outputs, from `frame`, `terms`, `weights` and `x`."""

    gufunc_signature = "(a,d),(b,c),(e,n),(d)->(n)"
    kernel, n_differentiable = _outputs, 1

    def output_shape(self, *shapes: Any) -> tuple[Any, ...]:
        return (shapes[2][1],)

    def gradients(
        self, inputs: Sequence[TensorVariable], output: TensorVariable, cotangent: TensorVariable
    ) -> list[TensorVariable]:
        return [_PolynomialPullback()(*inputs, output, cotangent)]


class _PolynomialPullback(NumbaOp):
    gufunc_signature = "(a,d),(b,c),(e,n),(d),(n),(n)->(d)"
    kernel = _pullback

    def output_shape(self, *shapes: Any) -> tuple[Any, ...]:
        return tuple(shapes[3])
