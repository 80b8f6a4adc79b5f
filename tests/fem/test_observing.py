"""Independent errors of the outputs stay independent only if `observe` keeps them apart."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

from pymc_probnum.inputs import current_value
from pymc_probnum.noise.low_rank import LowRankGaussian

SDS = np.array([3.0, 4.0, 5.0])


def observed(function):
    return LowRankGaussian.independent(pt.constant([7.5, 2, 1]), pt.constant(SDS)).mapped(function)


@pytest.mark.parametrize(
    ("function", "jacobian"),
    [
        (lambda y: pt.maximum(y[:1] - y[1], 1), [[1, -1, 0]]),
        (lambda y: pt.clip(y[:1] - y[1], 5, 6), [[1, -1, 0]]),
        (lambda y: y[:1] - pt.maximum(y[1], 1), [[1, -1, 0]]),
        (lambda y: pt.stack([pt.maximum(y[0], 1), y[0]]), [[1, 0, 0], [1, 0, 0]]),
    ],
)
def test_entries_that_meet_only_in_places_are_not_kept_apart(function, jacobian):
    outputs, root = observed(function), np.multiply(jacobian, SDS)
    loadings, spread = current_value(outputs.loadings), current_value(outputs.spread)
    np.testing.assert_allclose(loadings.T @ loadings + np.diag(spread**2), root @ root.T)


def test_a_weight_that_starts_at_zero_counts():
    with pm.Model():
        weight = pm.Normal("weight")
        assert observed(lambda y: y[:1] + weight * y[1]).rank == 3


@pytest.mark.parametrize(
    "function",
    [pt.log, pt.exp, lambda y: y[::-1] * [1, 0, 2], lambda y: pt.maximum(y[1:], 1) / (1 + y[1:])],
)
def test_single_entries_need_no_dense_covariance(function):
    assert observed(function).rank == 0
