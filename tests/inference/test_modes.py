"""`find_start` says what it found, and finds all that holds mass."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import pymc as pm
import pytest
from scipy import stats
from scipy.special import logit, logsumexp, softmax

import pymc_probnum as pmp
from benchmarks import multimodal
from pymc_probnum.inference.start import Exploration, search_modes

TIMES = multimodal.SAMPLING_TIMES
DATA = np.random.default_rng(0).normal(multimodal.concentration(TIMES, 1, 0.2, 10), 0.2)
CENTRES = np.array([0, 0.7, 2.3])  # of the logs of ka, clearance and volume: the truth, nearly
SPREADS = np.array([0.8, 0.5, 0.8])


def curve(ka, clearance, volume):
    return multimodal.concentration(TIMES, ka, clearance / volume, volume)


def oral_dose(predict=curve):
    with pm.Model() as model:
        names = "ka", "clearance", "volume"
        pm.Normal("y", predict(*map(pm.LogNormal, names, CENTRES, SPREADS)), 0.2, observed=DATA)
    return model


def flipped_share():
    """The posterior probability that absorption is the slower, on a grid about each twin."""
    offsets = np.array(list(product(np.linspace(-0.45, 0.45, 45), repeat=3)))
    logs = []
    for centre in np.log([[1, 2, 10], [0.2, 2, 2]]):
        x = centre + offsets
        logp = stats.norm.logpdf(DATA, curve(*np.exp(x.T)[..., None]), 0.2).sum(axis=1)
        logs.append(logsumexp(logp + stats.norm.logpdf(x, CENTRES, SPREADS).sum(axis=1)))
    return np.exp(logs[1] - logsumexp(logs))


@pytest.mark.parametrize("seed", range(2))
def test_a_twin_that_the_prior_disfavours_is_found_weighed_and_told_of(seed):
    with pytest.warns(UserWarning, match="2 modes hold mass: about 98%, 2%"):
        start = pmp.find_start(oral_dose(), random_seed=seed)
    assert start.confirmed and list(start) == ["initvals"]
    assert start["initvals"] is start.modes[0].initvals
    np.testing.assert_allclose(start.table["ka"], [1, 0.2], rtol=0.05)
    assert start.modes[1].mass == pytest.approx(flipped_share(), rel=0.1)
    assert 0 < start.table["climbs"].sum() <= start.n_climbs
    assert pickle.loads(pickle.dumps(start)).table.equals(start.table)


@pytest.mark.slow
def test_a_black_box_gives_the_same_modes_and_widths():
    calls = []

    def solver(resolution, *parameters):
        calls.append(resolution)
        return curve(*parameters)

    model = oral_dose(lambda *args: pmp.Simulator(solver, args=args, resolution=4).solve())
    with ThreadPoolExecutor(2) as pool:
        assert len(search_modes(model, n_starts=30, executor=pool).modes) == 2 and len(calls) < 1000
        found, expected = search_modes(model, executor=pool), search_modes(oral_dose())
    # Beside two modes, ruling out a narrow third takes 150 climbs of about 15 solves.
    assert found.confirmed and set(calls) == {4} and len(calls) < 3000
    for ours, exact in zip(found.modes, expected.modes, strict=True):
        assert exact.distances(ours.x) < 0.2
        assert ours.mass == pytest.approx(exact.mass, rel=0.1)
        np.testing.assert_allclose(ours.widths, exact.widths, rtol=0.05)


def test_a_search_near_an_earlier_one_follows_its_modes():
    earlier = search_modes(oral_dose())
    later = Exploration(oral_dose(lambda *args: 1.1 * curve(*args)), 0).run(None, near=earlier)
    np.testing.assert_allclose(later.table["volume"] / earlier.table["volume"], 1.1, rtol=0.01)
    assert later.confirmed and later.n_evaluations < earlier.n_evaluations / 4


def test_every_combination_of_signs_is_found_with_its_mass():
    with pm.Model():
        pm.Normal("y", pm.Normal("x", 0.3, 1, shape=3) ** 2, 0.02, observed=np.ones(3))
        modes = search_modes().modes
    positive = 1 / (1 + np.exp(-0.6))
    assert len(modes) == 8
    for mode in modes:
        expected = np.where(mode.x > 0, positive, 1 - positive).prod()
        assert mode.mass == pytest.approx(expected, rel=0.01)


def spiked(broad):
    """12% of the mass is in a spike, to which a few percent of the prior's draws lead."""
    with pm.Model() as model:
        x, centres = pm.Normal("x", shape=2), np.array([[0.6, 0.6], *broad])
        sds = np.array([0.03] + [0.5] * len(broad))
        weights = np.array([0.12] + [0.88 / len(broad)] * len(broad))
        heights = np.log(weights / sds**2) - ((x - centres) ** 2).sum(axis=1) / (2 * sds**2)
        pm.Potential("modes", pm.math.logsumexp(heights) + (x**2).sum() / 2)
    return model


@pytest.mark.parametrize("broad", [[[-1.5, 0], [0, -2.5]], [[-1.5, -1.5]]])
def test_a_narrow_mode_that_few_starts_lead_to_is_found(broad):
    start = search_modes(spiked(broad))
    spike = start.modes[-1]
    np.testing.assert_allclose(spike.x, 0.6, atol=0.01)
    assert spike.mass == pytest.approx(0.12, abs=0.015) and spike.n_climbs < 0.1 * start.n_climbs
    assert start.confirmed and start.unseen <= 0.02 and "under 2% of starts" in start.summary


def test_several_modes_are_not_confirmed_by_a_few_climbs_that_agree():
    start = search_modes(spiked([[-1.5, 0], [0, -2.5]]), n_starts=30)
    assert start.modes[0].n_climbs > 3 and not start.confirmed and start.unseen > 0.1


def lopsided_hierarchy(data, centred, slope=0.2):
    """The members are seen as they are if positive, and faintly if negative."""
    with pm.Model() as model:
        centre, spread = pm.Normal("centre", -10, 15), pm.LogNormal("spread", -0.5, 0.7)
        if centred:
            own = pm.Normal("own", centre, spread, shape=len(data))
        else:
            own = centre + spread * pm.Normal("effects", shape=len(data))
        pm.Normal("y", pm.math.maximum(own, -slope * own), 0.5, observed=data)
    centres, logs = np.linspace(-40, 15, 2201)[:, None], np.linspace(-4, 3, 141)
    gains = np.where(centres > 0, 1, -slope)
    sds = np.hypot(gains * np.exp(logs), 0.5)
    logp = stats.norm.logpdf(data[:, None, None], gains * centres, sds).sum(axis=0)
    masses = softmax(
        logp + stats.norm.logpdf(centres, -10, 15) + stats.norm.logpdf(logs, -0.5, 0.7)
    )
    return model, masses[centres[:, 0] > 0].sum()


@pytest.mark.parametrize(
    ("n", "sd", "centred"),
    [(40, 1.0, True), *(pytest.param(16, 0.4, x, marks=pytest.mark.slow) for x in (True, False))],
)
def test_a_hierarchys_masses_are_measured(n, sd, centred):
    """Laplace's method alone has the odds of the first wrong by a factor of over 10,000."""
    model, positive = lopsided_hierarchy(np.random.default_rng(0).normal(5, sd, n), centred)
    start = search_modes(model, n_starts=14)
    (mode,) = (x for x in start.major if x.initvals["centre"] > 0)
    assert len(start.major) == 2
    assert logit(mode.mass) == pytest.approx(logit(positive), abs=0.3)


def test_a_curved_ridge_is_one_mode():
    with pm.Model():
        pm.Normal("y", pm.Uniform("a", 0, 10) * pm.Uniform("b", 0, 10), 0.003, observed=6.0)
        start = search_modes()
    assert start.confirmed and len(start.modes) == 1


def test_a_parent_that_only_bounds_its_child_makes_no_second_mode():
    with pm.Model():
        rate = pm.Uniform("rate", 0.1, pm.Uniform("top", 1, 2))
        pm.Normal("y", rate, 0.007, observed=0.47)
        start = search_modes()
    assert start.confirmed and len(start.modes) == 1


def test_the_noise_does_not_collapse_where_the_data_can_be_fitted_exactly():
    rng = np.random.default_rng(0)
    with pm.Model():
        step, origin = pm.HalfNormal("step"), pm.Normal.dist()
        path = pm.GaussianRandomWalk("path", sigma=step, init_dist=origin, steps=39)
        data = rng.normal(np.cumsum(rng.normal(0, 0.3, 40)), 0.5)
        pm.Normal("y", path, pm.HalfNormal("noise"), observed=data)
        start = search_modes()
    assert start.confirmed and 0.2 < start["initvals"]["noise"] < 0.8


def test_a_mode_is_confirmed_where_nearly_all_of_the_prior_has_no_density():
    with pm.Model():
        x = pm.Normal("x", 0, 100, shape=3)
        pm.Normal("y", pm.math.log((2 + x) / (2 - x)), 0.01, observed=np.full(3, 1.0))
        start = search_modes()
    assert start.confirmed
    np.testing.assert_allclose(start["initvals"]["x"], 2 * np.tanh(0.5), atol=0.01)


def test_the_end_of_the_budget_is_told():
    with pytest.warns(UserWarning, match="budget ended"):
        start = pmp.find_start(oral_dose(), max_seconds=1e-6)
    assert not start.confirmed and start.n_climbs == 1
    assert search_modes(oral_dose(), n_starts=17).n_climbs == 17


@pytest.mark.parametrize("budget", [{"n_starts": 0}, {"n_starts": 2.5}, {"max_seconds": -1}])
def test_a_senseless_budget_is_named(budget):
    with pytest.raises(ValueError, match=next(iter(budget))):
        pmp.find_start(oral_dose(), **budget)


def test_a_solver_that_always_fails_says_why():
    def solver(resolution, x):
        raise FloatingPointError("the licence has run out")

    with pm.Model(), pytest.raises(ValueError, match="the licence has run out"):
        box = pmp.Simulator(solver, args=(pm.Normal("x"),), resolution=1, shape=(2,))
        pm.Normal("y", box.solve(), observed=[0, 1])
        pmp.find_start()


@pytest.mark.slow
@pytest.mark.parametrize("centred", [False, True])
def test_a_whole_population_flips(centred):
    model = multimodal.flip_flop_population(centred)
    typical = [mode.initvals["typical"] for mode in search_modes(model).major]
    expected = [[1, 0.2, 10], [0.2, 1, 2]]
    np.testing.assert_allclose(typical[:2], np.log(expected), atol=0.2)


@pytest.mark.slow
def test_boehms_best_mode_is_found(shared_data):
    model = multimodal.boehm(shared_data)
    start = pmp.find_start(model)
    assert start.confirmed
    assert multimodal.minus_log_likelihood(model, start["initvals"]) == pytest.approx(138.2, abs=1)
