import json

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import special, stats

import pymc_probnum as pmp
from benchmarks.layered_diffusion import PRIORS, midpoint_pressure

UNIFORM, NORMAL = stats.uniform(-1, 2), stats.norm()
quietly = pytest.mark.filterwarnings("ignore:Not converged")
TIMES = np.linspace(0.2, 6, 10)


@pytest.fixture(scope="module")
def cases(shared_data):
    reference = json.loads((shared_data / "diffusion_1d" / "reference.json").read_text())
    return {(case["delta"], case["noise_sd"]): case for case in reference["section5"]["posterior"]}


def diffusion(sigma=1):
    return pmp.InverseProblem(midpoint_pressure, PRIORS, sigma=sigma)


def linear(matrix, **noise):
    return pmp.InverseProblem(
        lambda x: x @ matrix.T, [NORMAL] * matrix.shape[1], qoi=lambda x: x, **noise
    )


def assert_conjugate(result, matrix, cov, data):
    total = matrix @ matrix.T + cov
    assert result.converged
    np.testing.assert_allclose(result.value, matrix.T @ np.linalg.solve(total, data), rtol=1e-6)
    assert result.log_evidence == pytest.approx(
        stats.multivariate_normal(cov=total).logpdf(data), abs=1e-5
    )


@pytest.mark.parametrize(
    ("delta", "sd", "rtol"),
    [(delta, 1, 1e-10) for delta in (4, 6.25, 7, 10, 20, 50, -40)]
    + [(6.3, sd, 1e-6) for sd in (0.1, 0.03, 0.01)],
)
def test_reference_means_and_evidence(cases, delta, sd, rtol):
    result, case = diffusion(sd).posterior_mean(delta, rtol=rtol), cases[delta, sd]
    assert result.converged
    assert result.value == pytest.approx(case["mean_G"], rel=rtol)
    expected = case["logZ"] - np.log(sd * np.sqrt(2 * np.pi))
    assert result.log_evidence == pytest.approx(expected, abs=100 * rtol)


@quietly
@pytest.mark.parametrize(
    ("delta", "sd", "budget", "error"),
    [(7, 1, 250, 1e-6), (7, 1, 650, 1e-8), (6.3, 0.01, 500, 1e-6)],
)
def test_accuracy_on_a_fixed_budget(cases, delta, sd, budget, error):
    result = diffusion(sd).posterior_mean(delta, max_evaluations=budget)
    assert result.evaluations <= budget
    assert result.value == pytest.approx(cases[delta, sd]["mean_G"], rel=error)


@pytest.mark.parametrize(("rtol", "solves"), [(1e-6, 800), (1e-8, 3500)])
def test_solves_until_it_stops_by_itself(rtol, solves):
    result = diffusion().posterior_mean(7, rtol=rtol)
    assert result.converged
    assert result.evaluations <= solves


@pytest.mark.parametrize("count", [5, pytest.param(56, marks=pytest.mark.slow)])
def test_converged_can_be_trusted_over_the_data(count):
    problem = diffusion()
    for delta in np.linspace(1, 12, count):
        exact = problem.posterior_mean(delta, rtol=1e-10).value
        for rtol in (1e-2, 1e-4, 1e-6, 1e-8):
            result = problem.posterior_mean(delta, rtol=rtol)
            assert result.converged
            assert result.value == pytest.approx(exact, rel=rtol)


def test_evidence_of_a_narrow_gaussian():
    result = pmp.InverseProblem(lambda x: x, [NORMAL] * 2, sigma=0.05).posterior_mean([1, 1])
    assert result.log_evidence == pytest.approx(-2.83788, abs=1e-5)


@pytest.mark.parametrize(
    ("dim", "size", "scale"), [(1, 1, 5), (3, 2, 1), (5, 2, 0.01), (4, 6, 1e-3), (12, 5, 0.1)]
)
def test_linear_models_with_a_full_covariance(dim, size, scale):
    rng = np.random.default_rng(dim)
    matrix, root = rng.normal(size=(size, dim)), rng.normal(size=(size, 2 * size))
    cov, data = scale**2 * root @ root.T, matrix @ rng.normal(size=dim)
    assert_conjugate(linear(matrix, cov=cov).posterior_mean(data), matrix, cov, data)


def test_data_far_in_the_tail_of_the_prior():
    data = np.array([10.0, -7.0])
    result = linear(np.eye(2), sigma=0.05).posterior_mean(data)
    assert_conjugate(result, np.eye(2), 0.05**2 * np.eye(2), data)


@pytest.mark.parametrize(
    "data",
    [
        [1, np.nan, 2],
        pd.Series([1, pd.NA, 2], dtype="Int64"),
        xr.DataArray([1, np.nan, 2]),
        np.ma.array([1, 9, 2], mask=[0, 1, 0]),
    ],
)
def test_gaps_are_left_out(data):
    matrix, cov = np.array([[1.0, 0.5], [0.3, 1], [-1, 2]]), 0.1 * np.eye(3) + 0.05
    result = linear(matrix, cov=cov).posterior_mean(data)
    assert_conjugate(result, matrix[::2], cov[::2, ::2], [1, 2])


@pytest.mark.parametrize("kind", ["same", "indices", "matrices"])
def test_joint_posterior_is_one_problem_with_all_rows(kind):
    rng = np.random.default_rng(0)
    matrix, cov = rng.normal(size=(2 if kind == "same" else 5, 3)), np.array([[1, 0.3], [0.3, 0.5]])
    indices, data = rng.integers(5, size=(7, 2)), rng.normal(size=(7, 2))
    maps = {"same": np.eye(2)[[[0, 1]] * 7], "indices": np.eye(5)[indices]}.get(
        kind, rng.normal(size=(7, 2, 5))
    )
    observe = {"same": None, "indices": indices, "matrices": maps}[kind]
    result = linear(matrix, cov=cov).joint_posterior_mean(data, observe=observe)
    assert_conjugate(result, (maps @ matrix).reshape(14, 3), np.kron(np.eye(7), cov), data.ravel())


def decay(x):
    return x[:, :1] * np.exp(-x[:, 1:2] * TIMES)


def oscillation(x):
    return decay(x) * np.cos(x[:, 2:] * TIMES)


def unstable(x):
    return np.where(x[:, 1:] > 30, np.nan, decay(x))


def on_a_dense_grid(forward, priors, data, sigma, box, count):
    nodes, weights = special.roots_legendre(count)
    axes = [(a + b + (b - a) * nodes) / 2 for a, b in box]
    x = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, len(box))
    logs = [
        np.log(weights * (b - a) / 2) + prior.logpdf(axis)
        for (a, b), prior, axis in zip(box, priors, axes, strict=True)
    ]
    logs = sum(np.meshgrid(*logs, indexing="ij")).ravel()
    logs += stats.norm.logpdf(forward(x).reshape(len(x), -1), data, sigma).sum(axis=1)
    return special.softmax(logs) @ x, special.logsumexp(logs)


SQUARE, POSITIVE = [(-1, 1)] * 2, [stats.lognorm(1)] * 2
DECAYED = decay(np.array([[2, 0.5]]))[0]
SHAPES = {
    "two modes": (
        lambda x: np.c_[x[:, 0] ** 2 + 0.01 * x[:, 0], x[:, 0] - x[:, 1]],
        [UNIFORM] * 2,
        [0.25, 0],
        0.03,
        SQUARE,
    ),
    "cut ridge": (lambda x: x[:, 0] + 0.7 * x[:, 1], [UNIFORM] * 2, 0.5, 0.02, SQUARE),
    "ring": (lambda x: ((x - 0.1) ** 2).sum(axis=1), [NORMAL] * 2, 1, 0.1, [(-2, 2)] * 2),
    "flat axes": (lambda x: x[:, 0] * x[:, 1], [UNIFORM] * 2, 0.3, 0.05, SQUARE),
    "at a bound": (np.exp, [UNIFORM] * 2, [3, 1.2], 0.02, SQUARE),
    "narrow": (decay, POSITIVE, DECAYED, 1e-3, [(1.98, 2.02), (0.49, 0.51)]),
    "fails far away": (unstable, POSITIVE, DECAYED, 0.05, [(1.4, 2.7), (0.3, 0.8)]),
    "oscillation": (
        oscillation,
        [stats.lognorm(0.5), stats.halfnorm(), stats.gamma(4)],
        oscillation(np.array([[2, 0.3, 3]]))[0],
        0.02,
        [(1.7, 2.3), (0.22, 0.38), (2.92, 3.08)],
    ),
}


@pytest.mark.parametrize("name", SHAPES)
def test_awkward_posteriors_agree_with_a_dense_grid(name):
    forward, priors, data, sigma, box = SHAPES[name]
    mean, evidence = on_a_dense_grid(forward, priors, data, sigma, box, 50 if len(box) > 2 else 400)
    problem = pmp.InverseProblem(forward, priors, sigma=sigma, qoi=lambda x: x)
    result = problem.posterior_mean(data, atol=1e-6)
    assert result.converged
    np.testing.assert_allclose(result.value, mean, rtol=0, atol=1e-6)
    assert result.log_evidence == pytest.approx(evidence, abs=1e-4)


def test_a_field_whose_modes_are_global():
    cells, orders = (np.arange(32) + 0.5) / 32, np.arange(1, 13)
    modes = np.sin(np.pi * np.outer(orders, cells)) / orders[:, None] ** 2

    def forward(y):
        resistance = 1 / (1 + 0.5 * y @ modes)
        flux = (resistance @ cells / resistance.sum(axis=1))[:, None] - cells
        return np.cumsum(resistance * flux, axis=1)[:, [7, 15, 23]] / 4

    data, y = [0.7, 0.9, 0.66], 2 * stats.qmc.Sobol(12, rng=0).random_base2(17) - 1
    outputs = forward(y)
    expected = special.softmax(-(((outputs - data) / 0.1) ** 2).sum(axis=1) / 2) @ outputs
    result = pmp.InverseProblem(forward, [UNIFORM] * 12, sigma=0.1).posterior_mean(data, atol=1e-5)
    assert result.converged
    np.testing.assert_allclose(result.value, expected, rtol=0, atol=1e-5)


def test_a_jump_is_reported_with_an_honest_error():
    problem = pmp.InverseProblem(lambda x: x, [NORMAL], sigma=1, qoi=lambda x: x[:, 0] > 0.3)
    with pytest.warns(pmp.ConvergenceWarning):
        result = problem.posterior_mean(1, max_evaluations=3000)
    assert abs(result.value - stats.norm(0.5, 0.5**0.5).sf(0.3)) < result.error < 0.1


def test_remembered_solves_are_free_and_change_no_answer():
    calls = []
    problem = pmp.InverseProblem(
        lambda y: calls.append(len(y)) or midpoint_pressure(y), PRIORS, sigma=1
    )
    first = problem.posterior_mean(7)
    assert first.evaluations == sum(calls)
    second = problem.posterior_mean(6)
    assert first.evaluations + second.evaluations == sum(calls) < 1.5 * first.evaluations
    assert second.value == pytest.approx(diffusion().posterior_mean(6).value, rel=1e-14)
    assert "log evidence" in repr(second)


def test_surrogate_meets_its_tolerance():
    surrogate = diffusion().surrogate(atol=1e-4)
    y = np.random.default_rng(0).uniform(-1, 1, (2000, 64))
    assert surrogate.converged
    assert np.sqrt(np.mean((surrogate(y) - midpoint_pressure(y)) ** 2)) < 1e-4


@pytest.mark.parametrize(
    ("noise", "data", "message"),
    [
        ({}, [1, 1], "either sigma"),
        ({"sigma": 0}, [1, 1], "positive"),
        ({"sigma": [1, 1, 1]}, [1, 1], "sigma has shape"),
        ({"cov": [1, 1]}, [1, 1], "square"),
        ({"cov": [[1, 2], [2, 1]]}, [1, 1], "positive definite"),
        ({"sigma": 1}, [[1, 1]] * 3, "joint_posterior_mean"),
        ({"sigma": 1}, [1, np.inf], "infinite"),
        ({"sigma": 1}, [np.nan] * 2, "Every entry"),
        ({"sigma": 1}, ["a", "b"], "numbers"),
    ],
)
def test_misuse_is_named(noise, data, message):
    with pytest.raises((TypeError, ValueError), match=message):
        linear(np.eye(2), **noise).posterior_mean(data)
