"""Most posteriors here are known in closed form, so their draws are made without a sampler."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import skfem
from scipy import stats

import pymc_probnum as pmp
from tests.support import decay

from .support import EXACT, TIMES, as_fit, conjugate, decay_model, euler, grid_draws, normal_fit


@pytest.mark.parametrize(
    ("step", "sigma", "reliable"),
    [(0.5, 0.001, False), (0.1, 0.02, False), (0.02, 0.02, False), (0.002, 0.03, True)],
)
def test_shift_and_sd_match_the_conjugate_posteriors(step, sigma, reliable):
    mean, sd = conjugate(euler(step), 2 * EXACT, sigma**2)
    true_mean, true_sd = conjugate(EXACT, 2 * EXACT, sigma**2)
    report = pmp.check_solver(normal_fit(mean, sd), decay_model(step, sigma))
    row = report.table.loc["x"]
    assert row["shift"] == pytest.approx((true_mean - mean) / sd, rel=0.08)
    assert row["sd_ratio"] == pytest.approx(sd / true_sd, rel=0.06)
    assert report.reliable is reliable
    assert report.verdict.startswith("Reliable" if reliable else "Not reliable")
    error = np.sqrt(np.mean((mean * (euler(step) - EXACT)) ** 2)) / sigma
    assert report.solver_error["y"] == pytest.approx(error, rel=0.1)
    corrected = report.corrected().posterior["x"]
    assert corrected.mean() == pytest.approx(true_mean, abs=0.2 * true_sd)
    assert corrected.std() == pytest.approx(true_sd, rel=0.15)


def test_a_wrong_sd_alone_is_flagged():
    data = np.zeros(4)  # both posteriors are centred on 0
    mean, sd = conjugate(np.array([0.5, 0.25, 0.125, 0.0625]) ** 2, data, 0.01)
    with pm.Model():
        ode = pmp.ODE(decay, pm.Normal("x", 0, 10), 2 * TIMES, args=(0.5,), method=pmp.Euler(1))
        pm.Normal("y", ode.solve(), 0.1, observed=data)
        report = pmp.check_solver(normal_fit(mean, sd))
    assert "changes the sd" in report.verdict and "moves the mean" not in report.verdict
    assert report.table.loc["x", "sd_ratio"] == pytest.approx(
        sd / conjugate(EXACT**2, data, 0.01)[1], rel=0.05
    )
    assert not report.reliable


@pytest.mark.parametrize("cells", [3, 49])
def test_a_finite_element_fit_is_judged_as_the_exact_solution_would(cells):
    points, sigma = np.array([0.2, 0.5, 0.9]), 0.002
    data = points * (1 - points)

    nodes = np.linspace(0, 1, cells + 1)  # linear elements interpolate the solution of -u'' = 1
    mean, sd = conjugate(np.interp(points, nodes, nodes * (1 - nodes) / 2), data, sigma**2)
    exact, _ = conjugate(data / 2, data, sigma**2)
    basis = skfem.Basis(skfem.MeshLine(nodes), skfem.ElementLineP1())
    with pm.Model():
        forward = pmp.Diffusion(basis, source=pm.Normal("x", 0, 10), points=points[None])
        pm.Normal("y", forward.solve(), sigma, observed=data)
        report = pmp.check_solver(normal_fit(mean, sd))
    assert report.table.loc["x", "shift"] == pytest.approx((exact - mean) / sd, rel=0.1)
    assert report.reliable is (cells == 49)


@pytest.mark.parametrize(
    ("n", "shift", "reliable"),
    [pytest.param(200, 0.09, True, marks=pytest.mark.slow), (30, 3, False)],
)
def test_many_subjects_are_judged_one_by_one(n, shift, reliable):
    """Two hundred harmless shifts ruin the weights together, but must not condemn the fit."""
    data = np.tile(2 * EXACT, (n, 1))
    gap = 2 - conjugate(euler(0.01), data[0], 1e-6)[0]
    sigma = abs(gap) / shift * np.linalg.norm(EXACT)
    with pm.Model():
        ode = pmp.ODE.batch(
            decay,
            pm.Normal("x", 0, 10, shape=n),
            np.tile(TIMES, n),
            subject=np.repeat(range(n), 4),
            shared=(0.5,),
            method=pmp.Euler(0.01),
        )
        pm.Normal("y", ode.solve(), sigma, observed=data.ravel())
        report = pmp.check_solver(normal_fit(*conjugate(euler(0.01), data, sigma**2)))
    assert report.table["shift"].mean() == pytest.approx(-shift, rel=0.15)
    assert report.reliable is reliable
    assert f"10 largest shifts of {n}" in str(report)


def additive_covariance(step, scale, sigma):
    """Of the data given x, for Euler's method with independent noise of size scale * h^1.5."""
    lags = np.round(TIMES / step)[:, None] - np.arange(1, round(4 / step) + 1)
    loadings = scale * step**1.5 * (1 - 0.5 * step) ** lags * (lags >= 0)
    return loadings, loadings @ loadings.T + sigma**2 * np.eye(4)


@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.parametrize(("scale", "reliable"), [(0.5, True), (0.005, False)])
def test_a_randomised_fit_is_reliable_if_it_holds_the_refined_mean(scale, reliable, sampled):
    step, sigma, data, noise = 0.25, 0.002, 2 * EXACT, pmp.AdditiveNoise(scale)
    loadings, cov = additive_covariance(step, scale, sigma)
    mean, sd = conjugate(euler(step), data, cov)
    if sampled:
        with pm.Model() as model:
            ode = pmp.ODE(decay, pm.Normal("x", 0, 10), TIMES, args=(0.5,), method=pmp.Euler(step))
            pm.Normal("y", pmp.RandomSolution("z", ode, noise=noise), sigma, observed=data)
        shape = ode.noise_shape(noise)
        design = np.zeros((4, 1 + shape[0]))
        design[:, :17] = np.column_stack([euler(step), loadings]) / sigma
        joint = np.linalg.inv(design.T @ design + np.diag([0.01] + [1] * shape[0]))
        rng = np.random.default_rng(0)
        draws = rng.multivariate_normal(joint @ design.T @ data / sigma, joint, 2000)
        fit = as_fit(x=draws[:, 0], z_noise=draws[:, 1:].reshape(-1, *shape))
    else:
        model, fit = decay_model(step, sigma, noise=noise), normal_fit(mean, sd)
    report = pmp.check_solver(fit, model)
    true_mean, true_sd = conjugate(EXACT, data, sigma**2)
    assert report.randomised
    assert list(report.table.index) == ["x"]
    assert report.table.loc["x", "refined_mean"] == pytest.approx(true_mean, abs=0.25 * true_sd)
    assert report.table.loc["x", "refined_sd"] == pytest.approx(true_sd, rel=0.15)
    assert report.distance == pytest.approx(abs(true_mean - mean) / (1.96 * sd), rel=0.1, abs=0.03)
    assert report.reliable is reliable


def test_bounded_parameters_and_counts_match_quadrature():
    counts, grid = np.round(2000 * EXACT), np.linspace(0.4, 0.6, 4001)
    coarse, exact = (
        stats.poisson.logpmf(counts, 2000 * rates).sum(axis=1) + stats.beta.logpdf(grid, 2, 2)
        for rates in ((1 - 0.25 * grid[:, None]) ** (4 * TIMES), np.exp(-grid[:, None] * TIMES))
    )
    draws = grid_draws(grid, coarse)
    with pm.Model():
        k = pm.Beta("k", 2, 2)
        pm.Deterministic("half_life", np.log(2) / k)
        ode = pmp.ODE(decay, 2000, TIMES, args=(k,), method=pmp.Euler(0.25))
        pm.Poisson("y", pm.Deterministic("z", ode.solve()), observed=counts)
        report = pmp.check_solver(as_fit(k=draws, half_life=np.log(2) / draws))
    mass = np.exp(exact - exact.max())
    expected = np.average([grid, np.log(2) / grid], axis=1, weights=mass)
    errors = (report.table["refined_mean"] - expected) / report.table["refined_sd"]
    assert list(errors.index) == ["k", "half_life"]
    assert errors.abs().max() < 0.15


@pytest.mark.parametrize(("centre", "is_cut"), [(0.05, True), (0.5, False)])
def test_a_posterior_that_failures_cut_off_is_recognised(centre, is_cut):
    """The solve fails for k < 0, and the data say nothing, so the fit is a truncated prior."""
    draws = stats.truncnorm(-centre / 0.1, np.inf, centre, 0.1).rvs(2000, random_state=0)
    with pm.Model():
        k = pm.Normal("k", centre, 0.1)
        ode = pmp.ODE(lambda t, y, k: -pt.sqrt(k) * y, 1, TIMES, args=(k,))
        pm.Normal("y", ode.solve(), 100, observed=EXACT)
        report = pmp.check_solver(as_fit(k=draws))
    assert report.reliable is not is_cut
    if is_cut:
        assert report.failure_share > 0.05
        assert "Failed at t = 0" in report.verdict
        assert "not finite" in report.failure_reason
        with pytest.raises(ValueError, match="cannot correct"):
            report.corrected()
    else:
        assert (report.failure_share, report.failure_reason) == (0, None)


def test_a_bound_of_the_prior_is_no_failure():
    draws = stats.halfnorm(scale=0.1).rvs(2000, random_state=0)
    with pm.Model():
        k = pm.HalfNormal("k", 0.1, default_transform=None)
        ode = pmp.ODE(lambda t, y, k: -pt.sqrt(k) * y, 1, TIMES, args=(k,))
        pm.Normal("y", ode.solve(), 100, observed=EXACT)
        assert pmp.check_solver(as_fit(k=draws)).reliable


def test_a_blow_up_that_the_coarse_solver_steps_over_is_reported():
    with pm.Model():
        k = pm.Normal("x", 1, 0.01)
        ode = pmp.ODE(lambda t, y, k: k * y**2, 1, [2.0], args=(k,), method=pmp.Euler(1))
        pm.Normal("y", ode.solve(), 100, observed=[6.0])
        report = pmp.check_solver(normal_fit(1, 0.01), draws=50)
    assert not report.reliable
    assert "refined solver fails at 100%" in report.verdict
    assert "blows up" in report.verdict
    assert report.table["shift"].isna().all()


def test_a_distant_posterior_is_followed_without_jumping_to_another_mode():
    """The likelihood of a frequency has a side lobe every few dozen deviations."""
    times, grid = np.arange(1.0, 21), np.linspace(0.8, 1.2, 8001)
    data = np.cos(times)
    stepped = ((1 + 0.5j * grid[:, None] - 0.125 * grid[:, None] ** 2) ** (2 * times)).real
    draws = grid_draws(grid, stats.norm.logpdf(data, stepped, 0.05).sum(axis=1))
    with pm.Model():
        w = pm.Flat("w")
        ode = pmp.ODE(lambda t, z: [-w * z[1], w * z[0]], [1, 0], times, method=pmp.Heun(0.5))
        pm.Normal("y", ode.solve()[:, 0], 0.05, observed=data)
        row = pmp.check_solver(as_fit(w=draws)).table.loc["w"]
    assert row["shift"] > 20
    assert row["refined_mean"] == pytest.approx(1, abs=0.2 * row["refined_sd"])


def test_an_inflated_finite_element_fit_is_checked():
    basis = skfem.Basis(skfem.MeshLine().refined(2), skfem.ElementLineP1())
    with pm.Model():
        x = pm.Normal("x", 0, 0.1)
        forward = pmp.Diffusion(basis, coefficient=lambda z: pt.exp(x * z[0]), source=1)
        pmp.InflatedNormal("y", forward, sigma=100, observed=np.zeros(5))
        report = pmp.check_solver(normal_fit(0, 0.1), draws=50)
    assert report.randomised and report.reliable
    assert report.distance < 0.3
