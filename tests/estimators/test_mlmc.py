import json
import tracemalloc

import numpy as np
import pytest
from scipy import stats

import pymc_probnum as pmp
from benchmarks import mlmc as figure
from benchmarks.layered_diffusion import PRIORS, midpoint_pressure
from pymc_probnum.estimators.mlmc import allocation


@pytest.fixture(scope="module")
def reference(shared_data):
    return json.loads((shared_data / "diffusion_1d" / "reference.json").read_text())


def diffusion(sigma=1):
    return pmp.InverseProblem(midpoint_pressure, PRIORS, sigma=sigma)


def linear(matrix, **noise):
    priors = [stats.norm()] * matrix.shape[1]
    return pmp.InverseProblem(lambda x: x @ matrix.T, priors, qoi=lambda x: x, **noise)


def measured(count, seed=0):
    return 6.25 + np.random.default_rng(seed).standard_normal(count)


def test_theorem_2(reference):
    for case in reference["theorem2_with_all_C_l_1"]:
        sizes = case["b"] ** np.arange(case["L"] + 1, 0, -1)
        np.testing.assert_array_equal(allocation.bin_sizes(int(sizes.sum()), case["L"]), sizes)
        np.testing.assert_allclose(allocation.tolerances(sizes, case["s"]), case["tau"], rtol=1e-12)


def test_choice_of_the_top_level():
    assert [allocation.best_top_level(size, 1) for size in figure.SIZES] == [0, 1, 1, 1, 2, 2]


def test_bins_hold_every_measurement_once():
    for count in [*range(1, 70), 1000, 10**6 + 3]:
        for top in range(allocation.most_levels(count) + 1):
            sizes = allocation.bin_sizes(count, top)
            assert sizes.sum() == count
            assert (np.diff(sizes) < 0).all()
            assert sizes[-1] >= min(count, 2)


@pytest.mark.slow
def test_outer_expectation(reference):
    result = pmp.gauss_hermite_average(diffusion(), 6.25, rtol=1e-9)
    assert result.converged
    expected = reference["section5"]["outer"]["gauss_hermite_96"]
    assert result.value == pytest.approx(expected, rel=1e-10)


def test_gauss_hermite_with_correlated_noise():
    matrix, cov = np.array([[1.0], [2.0]]), np.array([[4, 1.5], [1.5, 3]])
    problem = pmp.InverseProblem(
        lambda x: x @ matrix.T, [stats.norm()], cov=cov, qoi=lambda x: x[:, 0] ** 2
    )
    gain = np.linalg.solve(matrix @ matrix.T + cov, matrix)[:, 0]
    exact = 1 - gain @ matrix[:, 0] + (gain @ [1, 2]) ** 2 + gain @ cov @ gain
    result = pmp.gauss_hermite_average(problem, [1, 2], points=3)
    assert result.value == pytest.approx(exact, rel=1e-6)


def test_a_budget_may_be_written_as_a_float():
    # The likelihood is flat where the prior lives, so the true map is searched within the budget.
    problem = pmp.InverseProblem(lambda x: np.exp(x - 8), [stats.norm()], sigma=0.01)
    result = pmp.gauss_hermite_average(problem, 1, points=2, rtol=1e-2, max_evaluations=1e4)
    assert result.value == pytest.approx(1, abs=0.01)


def test_sharing_and_the_standard_error(reference):
    outer = reference["section5"]["outer"]
    for seed in range(5):
        result = pmp.binned_mlmc(diffusion(), measured(16384, seed))
        assert result.converged
        assert result.evaluations <= 300 < 16384 < result.unshared_evaluations
        assert result.levels["measurements"].sum() == 16384
        assert result.error == pytest.approx(outer["sd_of_posterior_mean"] / 128, rel=0.1)
        assert abs(result.value - outer["gauss_hermite_96"]) < 3 * result.error
    assert "tolerance" in repr(result)
    assert "tolerance" in result._repr_html_()


def test_the_average_is_not_the_joint_posterior():
    problem, data = diffusion(), measured(2000)
    assert pmp.binned_mlmc(problem, data).value == pytest.approx(6.3247, abs=0.003)
    assert problem.joint_posterior_mean(data, rtol=1e-4).value == pytest.approx(
        data.mean(), abs=0.02
    )


@pytest.mark.slow
def test_a_million_measurements_need_little_memory():
    data = measured(1_000_000)
    tracemalloc.start()
    result = pmp.binned_mlmc(diffusion(), data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.converged
    assert result.error < 5e-5
    assert peak < 10 * data.nbytes


def test_sorted_measurements_are_shuffled():
    data = measured(2000)
    result, plain = (
        f(diffusion(), np.sort(data)) for f in (pmp.binned_mlmc, pmp.monte_carlo_average)
    )
    assert abs(result.value - plain.value) < result.standard_error


@pytest.mark.parametrize(("sigma", "data"), [(1, [7]), (1, [6, 50, 5, -40]), (0.01, [6.29, 6.31])])
def test_plain_average_equals_that_of_single_posterior_means(sigma, data):
    problem = diffusion(sigma)
    result = pmp.monte_carlo_average(problem, data, scale=1e-3)
    singles = [problem.posterior_mean(datum, atol=1e-5).value for datum in data]
    assert result.converged
    assert result.value == pytest.approx(np.mean(singles), abs=result.levels["tolerance"][0])


@pytest.mark.parametrize("sigma", [2, 0.05])
@pytest.mark.parametrize("as_matrices", [False, True])
def test_each_measurement_may_observe_something_else(sigma, as_matrices):
    rng = np.random.default_rng(0)
    matrix, which = rng.normal(size=(6, 2)), rng.integers(6, size=200)
    data = matrix[which] @ [0.5, -1] + sigma * rng.standard_normal(200)
    singles = matrix[which] * (data / ((matrix[which] ** 2).sum(axis=1) + sigma**2))[:, None]
    observe = np.eye(6)[which] if as_matrices else which
    result = pmp.binned_mlmc(linear(matrix, sigma=sigma), data, observe=observe)
    assert result.converged
    assert (np.abs(result.value - singles.mean(axis=0)) < result.standard_error).all()


@pytest.mark.parametrize("gaps", [False, True])
def test_rows_with_correlated_noise(gaps):
    rng = np.random.default_rng(0)
    matrix, cov = rng.normal(size=(3, 2)), 0.02 * np.eye(3) + 0.01
    data = rng.multivariate_normal(matrix @ [0.5, -1], cov, size=60)
    data[::3, 1] = np.nan if gaps else 0.0
    singles = []
    for row, seen in zip(data, ~np.isnan(data), strict=True):
        total = (matrix @ matrix.T + cov)[np.ix_(seen, seen)]
        singles.append(matrix[seen].T @ np.linalg.solve(total, row[seen]))
    result = pmp.monte_carlo_average(linear(matrix, cov=cov), data, scale=0.02)
    assert result.converged
    np.testing.assert_allclose(result.value, np.mean(singles, axis=0), atol=0.02 / 60**0.5)


def test_too_few_solves_are_reported():
    with pytest.warns(pmp.ConvergenceWarning, match="level"):
        result = pmp.binned_mlmc(diffusion(), measured(1000), max_evaluations=100)
    assert not result.converged
    assert result.evaluations <= 100


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([], {}, "one row each"),
        ([[1, 2]] * 3, {}, "observe="),
        ([1, 2], {"observe": [0, 1]}, "1 outputs"),
        ([1, 2], {"observe": [0]}, "observe must be"),
        ([1, 2], {"top_level": 3}, "top level"),
        ([1, 2], {"scale": 0}, "scale"),
    ],
)
def test_misuse_is_named(data, options, message):
    with pytest.raises(ValueError, match=message):
        pmp.binned_mlmc(diffusion(), data, **options)


@pytest.mark.slow
def test_figure_1():
    table = figure.error_against_work(200)
    slopes = figure.slopes(table)
    assert slopes.loc["modelled", "MC"] == pytest.approx(-1 / 3, abs=0.04)
    assert slopes.loc["modelled", "MLMC"] <= -0.41
    assert figure.saving(table) >= 1.8
