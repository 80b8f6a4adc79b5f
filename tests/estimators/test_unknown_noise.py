import numpy as np
import pytest
from scipy import special, stats

import pymc_probnum as pmp
from benchmarks import sharp_modes
from pymc_probnum.estimators.unknown_noise import UnknownScale

from .oracles import linear_regression

NORMAL = stats.norm()
TIMES = np.linspace(0.2, 6, 10)


@pytest.mark.parametrize("count", [1, 7, 300, 100_000])
def test_an_inverse_gamma_variance_integrates_out_in_closed_form(count):
    a, b, squares = 3.0, 2.0, count * np.geomspace(1e-6, 1e8, 15)
    found = UnknownScale(stats.invgamma(a, scale=b), function=np.sqrt).table(count)(squares)
    shape, scale = a + count / 2, b + squares / 2
    expected = a * np.log(b) + special.gammaln(shape) - special.gammaln(a) - shape * np.log(scale)
    np.testing.assert_allclose(found.log_likelihood, expected, rtol=1e-11, atol=1e-8)
    np.testing.assert_allclose(found.precision, shape / scale, rtol=1e-8)
    np.testing.assert_allclose(found.moments[:, 0], scale**0.5 * special.poch(shape, -0.5), 1e-8)


@pytest.mark.parametrize(
    ("prior", "count", "dim", "sigma"),
    [
        (stats.halfnorm(), 30, 2, 0.3),
        (stats.expon(), 6, 2, 1),
        (stats.lognorm(1), 40, 8, 0.5),
        (stats.halfcauchy(scale=5), 500, 3, 1e-3),
        (stats.uniform(0, 2), 20, 4, 3),
        (stats.halfnorm(), 50, 2, 1000),
    ],
    ids=[
        "ordinary",
        "few data",
        "many slopes",
        "precise",
        "at a bound",
        "in the tail",
    ],
)
def test_regression_agrees_with_quadrature_over_sigma(prior, count, dim, sigma):
    rng = np.random.default_rng(0)
    design = 3 * rng.normal(size=(count, dim))
    data = design @ rng.normal(size=dim) + sigma * rng.normal(size=count)
    problem = pmp.InverseProblem(lambda x: x @ design.T, [NORMAL] * dim, sigma=prior, qoi=np.copy)
    result, expected = problem.posterior_mean(data), linear_regression(design, data, [prior])
    assert result.converged
    np.testing.assert_allclose(result.value, expected.mean, rtol=1e-6)
    assert result.sigma == pytest.approx(expected.sigma[0], rel=1e-6)
    assert result.log_evidence == pytest.approx(expected.log_evidence, rel=1e-6, abs=1e-4)
    assert "sigma" in repr(result)


def decay(x):
    return x[:, :1] * np.exp(-x[:, 1:] * TIMES)


def test_a_nonlinear_map_needs_no_more_solves_than_with_known_noise():
    priors, noise = [stats.norm(2, 1), stats.lognorm(0.7)], stats.halfnorm(scale=0.5)
    data = decay(np.array([[2, 0.5]]))[0] + 0.05 * np.random.default_rng(0).normal(size=10)
    result = pmp.InverseProblem(decay, priors, sigma=noise, qoi=np.copy).posterior_mean(data)
    known = pmp.InverseProblem(decay, priors, sigma=result.sigma, qoi=np.copy).posterior_mean(data)

    a, log_k = np.meshgrid(np.linspace(-1, 6, 350), np.linspace(-4, 3, 350))
    x, sigma = np.c_[a.ravel(), np.exp(log_k).ravel()], np.geomspace(5e-3, 4, 60)
    squares = ((decay(x) - data) ** 2).sum(axis=1)[:, None]
    logs = priors[0].logpdf(x[:, :1]) + stats.norm.logpdf(np.log(x[:, 1:]), 0, 0.7)
    mass = special.softmax(logs + noise.logpdf(sigma) - 9 * np.log(sigma) - squares / sigma**2 / 2)
    assert result.converged
    np.testing.assert_allclose(result.value, mass.sum(axis=1) @ x, rtol=1e-6)
    assert result.sigma == pytest.approx(mass.sum(axis=0) @ sigma, rel=1e-6)
    assert result.evaluations < 2 * known.evaluations


@pytest.mark.parametrize("centre", [6.6, 6.75, 6.9])
def test_an_unknown_level_does_not_hide_a_better_fit_in_the_tail(centre):
    grid = np.linspace(-12, 12, 241)

    def peak_and_satellite(x):
        return np.exp(-(((grid - x) / 0.4) ** 2)) + np.exp(-(((grid - x + 6) / 0.4) ** 2)) / 2

    data = np.random.default_rng(4).normal(peak_and_satellite(centre), 0.05)
    problem = pmp.InverseProblem(peak_and_satellite, [NORMAL], sigma=stats.halfnorm(), qoi=np.copy)
    result = problem.posterior_mean(data, rtol=1e-3)
    assert result.converged
    assert result.value == pytest.approx([centre], abs=0.05)


@pytest.mark.parametrize(
    ("name", "seed"),
    [
        ("A frequency in the prior's tail", 5),
        pytest.param("A narrow line in a spectrum", 0, marks=pytest.mark.slow),
        pytest.param("Two frequencies", 0, marks=pytest.mark.slow),
        pytest.param("Frequency, amplitude and phase", 0, marks=pytest.mark.slow),
    ],
)
def test_an_unknown_level_does_not_hide_a_sharp_mode_among_chance_fits(name, seed):
    converged, excess, _ = sharp_modes.trial(sharp_modes.CASES[name], False, seed)
    assert converged
    assert excess < 1


def test_chance_fits_alone_are_never_called_converged():
    data = np.random.default_rng(5).normal(np.sin(17.27 * sharp_modes.TIMES), 0.2)
    forward, priors, *_ = sharp_modes.CASES["A frequency in the prior's tail"]
    problem = pmp.InverseProblem(forward, priors, sigma=stats.halfnorm(), qoi=np.copy)
    with pytest.warns(pmp.ConvergenceWarning):
        result = problem.posterior_mean(data, rtol=1e-3, max_evaluations=2000)
    assert abs(result.value - 17.27) <= result.error


@pytest.mark.parametrize("gaps", [False, True])
def test_repeated_measurements_share_one_level(gaps):
    rng, prior = np.random.default_rng(1), stats.expon()
    design = rng.normal(size=(3, 2))
    data = design @ [0.5, -1] + 0.2 * rng.normal(size=(40, 3))
    data[::3, 1] = np.nan if gaps else data[::3, 1]
    problem = pmp.InverseProblem(lambda x: x @ design.T, [NORMAL] * 2, sigma=prior, qoi=np.copy)
    result, seen = problem.joint_posterior_mean(data), ~np.isnan(data.ravel())
    expected = linear_regression(np.tile(design, (40, 1))[seen], data.ravel()[seen], [prior])
    assert result.converged
    np.testing.assert_allclose(
        [*result.value, result.sigma], [*expected.mean, *expected.sigma], 1e-6
    )
    assert result.log_evidence == pytest.approx(expected.log_evidence, abs=1e-4)


@pytest.mark.parametrize("scale", [0.1, 3])
def test_in_an_average_each_measurement_has_a_level_of_its_own(scale):
    rng, prior = np.random.default_rng(2), stats.lognorm(0.5, scale=scale)
    design = rng.normal(size=(5, 2))
    data = design @ [0.5, -1] + scale * rng.normal(size=(30, 5))
    problem = pmp.InverseProblem(lambda x: x @ design.T, [NORMAL] * 2, sigma=prior, qoi=np.copy)
    result = pmp.monte_carlo_average(problem, data)
    expected = np.mean([linear_regression(design, row, [prior]).mean for row in data], axis=0)
    assert result.converged
    assert (np.abs(result.value - expected) < result.standard_error).all()


def test_fewer_data_than_parameters():
    design, data, prior = np.array([[1.0, 2, 0], [0, 1, -1]]), np.array([1.5, -0.5]), stats.expon()
    problem = pmp.InverseProblem(lambda x: x @ design.T, [NORMAL] * 3, sigma=prior, qoi=np.copy)
    result, expected = (
        problem.posterior_mean(data, rtol=1e-2),
        linear_regression(design, data, [prior]),
    )
    assert result.converged
    np.testing.assert_allclose(
        [*result.value, result.sigma], [*expected.mean, *expected.sigma], 1e-2
    )


def test_data_without_noise_are_reported():
    design = np.random.default_rng(0).normal(size=(10, 2))
    problem = pmp.InverseProblem(lambda x: x @ design.T, [NORMAL] * 2, sigma=stats.halfnorm())
    with pytest.warns(pmp.ConvergenceWarning, match="fits the data exactly"):
        assert not problem.posterior_mean(design @ [0.5, 1]).converged


def test_misuse_is_named():
    with pytest.raises(ValueError, match="positive"):
        pmp.InverseProblem(np.copy, [NORMAL], sigma=NORMAL)
    problem = pmp.InverseProblem(np.copy, [NORMAL], sigma=stats.expon())
    with pytest.raises(ValueError, match="level must be known"):
        pmp.gauss_hermite_average(problem, 0)
    with pytest.raises(ValueError, match="two measurements"):
        pmp.binned_mlmc(problem, [1.0])
