"""`converged` is true only of a right estimate, and otherwise `error` covers the true one."""

import numpy as np
import pytest
from scipy import stats

import pymc_probnum as pmp
from benchmarks import hard_posteriors as hard
from benchmarks import trust
from pymc_probnum.estimators.priors import Priors

pytestmark = pytest.mark.filterwarnings("ignore:Not converged")


def assert_solved(case, rtol=1e-6):
    verdict = trust.judge(case, rtol)
    assert verdict.converged
    assert verdict.excess <= 1


@pytest.mark.parametrize(
    ("prior", "datum", "mean"), [(stats.norm(), 50, 49.505), (stats.lognorm(0.1), 40, 39.91)]
)
def test_a_datum_far_in_the_tail(prior, datum, mean):
    case = hard.block(np.copy, [prior], datum, 0.1, [(1, 60)])
    assert case.mean == pytest.approx(mean, abs=0.005)
    assert_solved(case)


@pytest.mark.parametrize("name", hard.PRIORS)
def test_data_far_in_the_tail_of_every_kind_of_prior(name):
    assert_solved(hard.tail(np.random.default_rng(list(name.encode())), hard.PRIORS[name]))


@pytest.mark.parametrize("name", ["expon", "gamma", "gumbel_r", "laplace", "lognorm", "t"])
def test_far_quantiles_have_the_priors_density(name):
    prior, z, h = hard.PRIORS[name], np.array([[-30.0], [-5], [5], [9], [100]]), 1e-5
    priors = Priors([prior])
    below, x, above = (priors.parameters(priors.from_normal(z + shift)) for shift in (-h, 0, h))
    density = hard.logpdf(prior, x) + np.log((above - below) / (2 * h))
    np.testing.assert_allclose(density, stats.norm.logpdf(z), atol=1e-4)
    np.testing.assert_allclose(priors.to_normal(priors.reference(x)), z, rtol=1e-9)


def test_a_tail_whose_density_underflows_is_reported():
    result = pmp.InverseProblem(np.copy, [stats.hypsecant()], sigma=0.1).posterior_mean(2000)
    assert not result.converged
    assert "underflows" in result.message
    assert result.error == np.inf


def squares(dim):
    return hard.product([hard.block(np.square, [stats.norm(0.3, 1)], 1, 0.02, [(-2, 2)])] * dim)


@pytest.mark.parametrize("dim", [4, 5, 6])
def test_a_mode_for_each_choice_of_signs(dim):
    case = squares(dim)
    assert case.mean[0] == pytest.approx(0.291, abs=5e-4)
    assert_solved(case, rtol=1e-2)


@pytest.mark.slow
def test_more_modes_than_can_be_listed_leave_a_useful_error():
    case = squares(10)
    result = case.problem().posterior_mean(rtol=1e-2)
    assert "too many modes" in result.message
    assert (np.abs(result.value - case.mean) < result.error).all()
    assert (result.error < case.sd / 2).all()


@pytest.mark.parametrize(
    ("family", "seed"),
    [
        ("plateau", 0),
        ("plateau", 1),
        ("plateau", 2),
        ("beyond local modes", 0),
        ("beyond local modes", 3),
        ("flip flop", 2),
        ("merging modes", 0),
    ],
)
def test_modes_that_the_first_nodes_do_not_show(family, seed):
    assert_solved(hard.FAMILIES[family](np.random.default_rng(seed)), rtol=1e-4)


@pytest.mark.parametrize(
    ("trial", "seeds"),
    [
        ("smolyak", range(30)),
        ("surrogate", range(40)),
        ("monte_carlo_average", (1, 2, 3, 5)),
        ("posterior_mean, saturation", range(6)),
        ("posterior_mean, ring", (1,)),
        ("posterior_mean, small budget", range(20, 34)),
    ],
)
def test_a_seeded_sweep(trial, seeds):
    verdicts = {seed: trust.TRIALS[trial](seed) for seed in seeds}
    assert not {seed: each for seed, each in verdicts.items() if not each.excess <= 1}


@pytest.mark.slow
@pytest.mark.parametrize("family", hard.FAMILIES)
def test_every_family_of_hard_posteriors(family):
    for seed in (4, 5):
        assert trust.posterior_mean(hard.FAMILIES[family], seed).excess <= 1


def test_an_average_over_rows_that_share_only_one_mode():
    """Half the rows observe x, and half its square."""
    prior, data = stats.norm(0.3, 1), 1 + 0.02 * np.random.default_rng(0).normal(size=8)
    maps = [np.copy, np.square] * 4
    means = [
        hard.block(f, [prior], y, 0.02, [(-2, 2)]).mean for f, y in zip(maps, data, strict=True)
    ]
    problem = pmp.InverseProblem(lambda x: np.c_[x, x**2], [prior], sigma=0.02, qoi=np.copy)
    result = pmp.monte_carlo_average(problem, data, observe=[0, 1] * 4, scale=0.01)
    assert result.converged
    assert result.value == pytest.approx(np.mean(means), abs=result.levels["tolerance"][0])
