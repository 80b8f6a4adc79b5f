"""Most posteriors here are known in closed form, so their draws are made without a sampler."""

import pickle

import arviz as az
import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytensor.tensor as pt
import pytest
import skfem
import xarray as xr
from pytensor.sparse import as_sparse, structured_dot
from scipy import sparse, stats

import pymc_probnum as pmp

TIMES = np.arange(1.0, 5)
EXACT = np.exp(-0.5 * TIMES)


def decay(t, y, k):
    return -k * y


def euler(step):
    return (1 - 0.5 * step) ** np.round(TIMES / step)


def as_fit(**draws):
    return az.from_dict(
        {"posterior": {n: x.reshape(2, -1, *x.shape[1:]) for n, x in draws.items()}}
    )


def conjugate(design, data, cov):
    """The mean and sd of x, for x ~ N(0, 10^2) and data ~ N(x * design, cov)."""
    weights = np.linalg.solve(cov * np.eye(len(design)) if np.isscalar(cov) else cov, design)
    precision = 0.01 + weights @ design
    return data @ weights / precision, precision**-0.5


def normal_fit(mean, sd, n=2000, seed=0):
    return as_fit(x=np.random.default_rng(seed).normal(mean, sd, (n, *np.shape(mean))))


def grid_draws(grid, logp, n=2000):
    mass = np.exp(logp - logp.max())
    return np.random.default_rng(0).choice(grid, n, p=mass / mass.sum())


def decay_model(step, sigma, data=2 * EXACT, noise=None):
    with pm.Model() as model:
        ode = pmp.ODE(decay, pm.Normal("x", 0, 10), TIMES, args=(0.5,), method=pmp.Euler(step))
        if noise is None:
            pm.Normal("y", ode.solve(), sigma, observed=data)
        else:
            pmp.InflatedNormal("y", ode, sigma=sigma, noise=noise, observed=data)
    return model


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


def test_discrete_variables_gaps_and_potentials_are_carried_along():
    mean, sd = conjugate(euler(0.1)[:3], 2 * EXACT[:3], 0.02**2)
    rng = np.random.default_rng(0)
    with pm.Model() as model:
        ode = pmp.ODE(decay, pm.Normal("x", 0, 10), TIMES, args=(0.5,), method=pmp.Euler(0.1))
        solution = ode.solve() + 0 * pm.Bernoulli("coin", 0.5)
        pm.Potential("first", pm.logp(pm.Normal.dist(solution[0], 0.02), 2 * EXACT[0]))
        with pytest.warns(pm.exceptions.ImputationWarning):
            pm.Normal("y", solution[1:], 0.02, observed=np.r_[2 * EXACT[1:3], np.nan])
    x = rng.normal(mean, sd, 2000)
    gap = rng.normal(x[:, None] * euler(0.1)[3], 0.02)
    report = pmp.check_solver(as_fit(x=x, coin=rng.integers(2, size=2000), y_unobserved=gap), model)
    expected = (conjugate(EXACT[:3], 2 * EXACT[:3], 0.02**2)[0] - mean) / sd
    assert report.table.loc["x", "shift"] == pytest.approx(expected, rel=0.1)
    assert abs(report.table.loc["coin", "shift"]) < 0.1


@pytest.mark.parametrize(
    "copied",
    [
        lambda model: model.copy(),
        lambda model: pm.do(model, {"unused": 1.0}),
        lambda model: pm.observe(model, {"y": 2 * EXACT}),
    ],
)
@pytest.mark.parametrize("noise", [None, pmp.AdditiveNoise(0.01)])
def test_a_copy_of_the_model_gives_the_same_report(copied, noise):
    model = decay_model(0.1, 0.02, noise=noise)
    with model:
        pm.Normal("unused")
    fit = normal_fit(*conjugate(euler(0.1), 2 * EXACT, 0.02**2))
    first, second = (pmp.check_solver(fit, m, draws=100).table for m in (model, copied(model)))
    np.testing.assert_allclose(first, second)


def test_a_sampled_fit_survives_netcdf_and_its_report_survives_pickling(tmp_path):
    data = np.r_[2 * EXACT[:3], np.nan]
    with pm.Model(coords={"time": TIMES, "site": ["north"]}):
        x = pm.LogNormal("x", dims="site")
        ode = pmp.ODE(decay, x[0], pm.Data("times", TIMES), args=(0.5,), method=pmp.Euler(0.1))
        pmp.InflatedNormal("y", ode, sigma=0.01, observed=data, dims="time")
        idata = pm.sample(300, chains=2, random_seed=0, quiet=True)
        idata.to_netcdf(tmp_path / "fit.nc")
        loaded = az.from_netcdf(tmp_path / "fit.nc").load()
        report = pmp.check_solver(loaded)
        assert str(report) == str(pmp.check_solver(idata))
    assert set(loaded.groups) == set(idata.groups)
    for group in ("posterior", "observed_data", "constant_data"):
        xr.testing.assert_equal(loaded[group].dataset, idata[group].dataset)
    assert set(loaded.sample_stats) == set(idata.sample_stats)
    assert report.reliable
    restored = pickle.loads(pickle.dumps(report))
    assert "<th>x[north]</th>" in restored._repr_html_()
    restored.corrected().to_netcdf(tmp_path / "corrected.nc")
    assert restored.corrected().posterior["x"].sizes == {"chain": 1, "draw": 400, "site": 1}


def test_a_model_written_with_pymc_dims_gives_the_same_table():
    with pm.Model(coords={"time": TIMES}) as model:
        ode = pmp.ODE(decay, pmd.Normal("x", 0, 10), TIMES, args=(0.5,), method=pmp.Euler(0.1))
        mean, data = (pmd.as_xtensor(x, dims=("time",)) for x in (ode.solve(), 2 * EXACT))
        pmd.Normal("y", mean, 0.02, observed=data)
    fit = normal_fit(*conjugate(euler(0.1), 2 * EXACT, 0.02**2))
    first, second = (pmp.check_solver(fit, m).table for m in (model, decay_model(0.1, 0.02)))
    np.testing.assert_allclose(first, second)


def two_legs(y0):
    def leg(y):
        return pmp.ODE(decay, y, [1], args=(1,)).solve()[0]

    return pytensor.scan(leg, outputs_info=[y0], n_steps=2, return_updates=False)


@pytest.mark.parametrize(
    "hidden", [two_legs, lambda y0: pmp.ODE(decay, y0, [1, 2], args=(1,)).solution()]
)
def test_a_solve_that_cannot_be_refined_is_not_passed_over(hidden):
    with decay_model(0.1, 0.1) as model:
        pm.Normal("more", hidden(model["x"]), observed=np.ones(2))
        with pytest.raises(ValueError, match="cannot be refined"):
            pmp.check_solver(normal_fit(2, 0.1))


@pytest.mark.parametrize("kind", ["simulator", "ode"])
def test_a_coarse_model_is_found_under_vectorisation_beside_an_accurate_one(kind):
    def solve(x):
        if kind == "ode":
            return pmp.ODE(decay, x, TIMES, args=(0.5,), method=pmp.Euler(0.1)).solve()
        return pmp.Simulator(lambda step: x * euler(step), step=0.1, order=1).solve()

    with pm.Model():
        x = pm.Normal("x", 0, 10, shape=2)
        pm.Normal("y", pt.vectorize(solve, "()->(n)")(x), 0.001, observed=[2 * EXACT, EXACT])
        pm.Normal("more", pmp.ODE(decay, x[0], TIMES, args=(0.5,)).solve(), 100, observed=EXACT)
        mean, sd = conjugate(euler(0.1), np.array([2 * EXACT, EXACT]), 0.001**2)
        report = pmp.check_solver(normal_fit(mean, sd))
    assert not report.reliable
    np.testing.assert_allclose(report.table["shift"], ([2, 1] - mean) / sd, rtol=0.05)


def test_a_simulator_that_cannot_be_vectorised_is_run_draw_by_draw():
    with pm.Model():
        matrix = as_sparse(sparse.csr_matrix(np.eye(4))) * pm.Normal("x", 0, 10)

        def simulate(step):
            return structured_dot(matrix, pt.as_tensor(euler(step)[:, None]))[:, 0]

        simulator = pmp.Simulator(simulate, step=0.1, order=1)
        pm.Normal("y", simulator.solve(), 0.02, observed=2 * EXACT)
        report = pmp.check_solver(normal_fit(*conjugate(euler(0.1), 2 * EXACT, 0.02**2)), draws=100)
    assert report.table.loc["x", "refined_mean"] == pytest.approx(2, abs=0.005)


def test_a_failure_is_explained_for_the_member_that_fails():
    draws = stats.truncnorm(-0.5, np.inf, 0.05, 0.1).rvs(2000, random_state=0)
    with pm.Model():
        k = pm.Normal("k", 0.05, 0.1)
        solve = pt.vectorize(
            lambda k: pmp.ODE(lambda t, y: -pt.sqrt(k) * y, 1, TIMES).solve(), "()->(n)"
        )
        pm.Normal("y", solve(k + np.array([1, 0])), 100, observed=[EXACT, EXACT])
        assert "Failed at t = 0" in pmp.check_solver(as_fit(k=draws), draws=100).verdict


def test_a_fit_whose_labels_were_sorted_is_read_by_them():
    with pm.Model(coords={"site": ["s", "n"]}):
        ode = pmp.ODE(decay, pm.Normal("x", 0, 10, dims="site"), TIMES, args=(0.5,))
        pm.Normal("y", ode.solve(), 0.02, observed=np.outer(EXACT, [2, 1]))
        draws = np.random.default_rng(0).normal([2, 1], 0.02, (1, 100, 2))
        fit = xr.Dataset({"x": (("chain", "draw", "site"), draws)}, {"site": ["s", "n"]})
        shuffled = fit.sortby("site").transpose("site", ...)
        assert str(pmp.check_solver(shuffled)) == str(pmp.check_solver(fit))


def test_misuse_is_named():
    model, fit = decay_model(0.1, 0.1), normal_fit(2, 0.1)
    with pm.Model() as plain:
        pm.Normal("y", pm.Normal("x"), observed=1)
    for arguments, keywords, message in [
        ((fit, plain), {}, "no solver to check"),
        ((as_fit(z=np.arange(100.0)), model), {}, "no draws of x"),
        ((normal_fit(2, 0.1, n=10), model), {}, "has 10 draws"),
        ((normal_fit(np.nan, 1), model), {}, "NaN or infinite"),
        ((fit, model), {"max_seconds": 0}, "`max_seconds` is 0"),
        ((normal_fit(np.ones(3), 0.1), model), {}, r"shape \(3,\)"),
        ((normal_fit(2, 0.1), decay_model(0.1, pt.as_tensor(-1.0))), {}, "not sampled from"),
        ((fit, model), {"draws": 5}, "`draws` is 5"),
    ]:
        with pytest.raises(ValueError, match=message):
            pmp.check_solver(*arguments, **keywords)
    with pytest.raises(TypeError, match=r"pm\.sample returned"):
        pmp.check_solver(model, model)
    with pytest.raises(TypeError, match=r"check_solver\(idata, model\)"):
        pmp.check_solver(model, fit)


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
