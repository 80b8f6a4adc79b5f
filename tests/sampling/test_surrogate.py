"""The stand-in for a black box, against the function that it stands in for."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

from pymc_probnum.inputs import INTERPRETED
from pymc_probnum.sampling.surrogate import TOLERANCE, BoxSurrogate
from pymc_probnum.workers import require_time, solving_until

TIMES = np.linspace(0.1, 3, 12)


class StandIn:
    """A surrogate of `function`, with its value and the gradient of its sum as NumPy functions."""

    def __init__(self, function, d):
        self.function, self.n_solves = function, 0
        x = pt.tensor("x", shape=(d,))
        self.surrogate = BoxSurrogate(np.shape(function(np.zeros(d))), x, "box")
        solution = self.surrogate.solution
        self.value = pytensor.function([x], solution, mode=INTERPRETED)
        self.gradient = pytensor.function([x], pt.grad(solution.sum(), x), mode=INTERPRETED)

    def fit(self, points):
        self.surrogate.fit(points, self.solve)
        return self.surrogate.miss

    def solve(self, points):
        require_time()
        self.n_solves += len(points)
        return np.array([self.function(x) for x in points])

    def miss(self, points):
        exact = np.array([self.function(x) for x in points])
        errors = np.array([self.value(x) for x in points]) - exact
        return np.sqrt(((errors / exact.std(axis=0)) ** 2).mean())


def oscillator(x):
    decay = np.exp(x[0] - np.exp(x[1]) * TIMES)
    wave = np.sin((2 + x[2]) * TIMES + x[3:].sum())
    return np.column_stack([1e9 * decay, 1e-9 * wave, 1 / (1 + decay * (2 + wave))])


def cloud(d, n, seed, centre=0.0):
    mixing = np.random.default_rng(d).normal(size=(d, d)) * 0.1 / np.sqrt(d)
    return centre + np.random.default_rng(seed).normal(size=(n, d)) @ mixing


@pytest.mark.parametrize("d", [3, 8])
def test_it_follows_the_posterior_with_few_solves_and_no_new_graph(d):
    stand_in = StandIn(oscillator, d)
    for centre in (0.0, 0.7):
        stand_in.n_solves = 0
        assert stand_in.fit(cloud(d, 200, 0, centre)) < TOLERANCE
        assert stand_in.n_solves < 12 * d**2 + 50
        assert stand_in.miss(cloud(d, 50, 1, centre)) < 3 * TOLERANCE


def test_the_gradient_is_that_of_the_stand_in_both_near_and_far():
    stand_in = StandIn(lambda x: oscillator(x) * [1e-9, 1e9, 1], 4)
    stand_in.fit(3 * cloud(4, 200, 0))
    for x in cloud(4, 6, 2) * np.logspace(0, 1.5, 6)[:, None]:
        changes = [stand_in.value(x + h) - stand_in.value(x - h) for h in 1e-6 * np.eye(4)]
        slopes = np.sum(changes, axis=(1, 2)) / 2e-6
        np.testing.assert_allclose(stand_in.gradient(x), slopes, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("allowed", [0, 70])
def test_a_fit_that_the_budget_cuts_short_keeps_its_best_round(allowed):
    whole, cut = StandIn(oscillator, 8), StandIn(oscillator, 8)
    whole.fit(3 * cloud(8, 200, 0))
    with solving_until(lambda: cut.n_solves >= allowed):
        assert TOLERANCE < cut.fit(3 * cloud(8, 200, 0)) < 1
    assert cut.n_solves < whole.n_solves / 2


def test_a_fit_that_still_holds_is_kept():
    stand_in = StandIn(lambda x: np.array([x[0] - x[1] ** 2, np.exp(x[1]), 0.0, 7.0]), 2)
    stand_in.fit(cloud(2, 100, 0))
    before, stand_in.n_solves = stand_in.value([0.01, 0.02]), 0
    assert stand_in.fit(cloud(2, 30, 1)) < TOLERANCE
    assert stand_in.n_solves == 30
    np.testing.assert_array_equal(stand_in.value([0.01, 0.02]), before)
    np.testing.assert_allclose(before, [0.0096, np.exp(0.02), 0, 7], atol=1e-3)


def test_far_away_it_goes_on_straight_and_keeps_rates_and_probabilities_in_range():
    stand_in = StandIn(lambda x: np.array([np.sin(x[0]), 3 * np.exp(x[0]), 0.5 + x[0] / 9]), 1)
    stand_in.fit(np.random.default_rng(0).normal(0, 0.1, (100, 1)))
    for x in (-40.0, 40.0):
        wave, rate, probability = stand_in.value([x])
        assert wave == pytest.approx(x, rel=0.05)
        assert rate == pytest.approx(3 * np.exp(x))
        assert 0 < probability < 1


def test_solves_that_fail_in_the_tails_spoil_nothing():
    def fragile(x):
        return np.sin(x * [3, 2]) * np.cos(x[::-1]) if x[0] < 0.75 else np.full(2, np.nan)

    points = np.random.default_rng(0).normal(0, 0.3, (300, 2))
    stand_in, points = StandIn(fragile, 2), points[points[:, 0] < 0.75]
    stand_in.fit(points)
    assert stand_in.miss(points[:60]) < 0.1


def test_it_gives_up_on_a_rough_function_and_says_so():
    stand_in = StandIn(lambda x: np.array([np.sin(1e4 * x.sum())]), 3)
    assert stand_in.fit(cloud(3, 100, 0)) > 0.5
    assert stand_in.n_solves < 300
