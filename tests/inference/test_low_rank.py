"""The low-rank Laplace posterior and NUTS on it, against dense algebra and closed forms."""

import cloudpickle
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import skfem
import xarray as xr
from pytensor.compile.mode import Mode
from scipy import optimize, stats

import pymc_probnum as pmp
from pymc_probnum.inference.low_rank import lanczos
from pymc_probnum.inference.low_rank.precision import LowRankPrecision

PYTHON = Mode("py", "fast_compile")
QUIET = {"chains": 2, "cores": 1, "quiet": True, "compute_convergence_checks": False}
TIMES = np.linspace(0, 1, 60)


def fit(model, **keywords):
    return pmp.fit_laplace(model=model, random_seed=0, mode=PYTHON, **keywords)


def sines(n):
    return np.sin(np.outer(TIMES, np.arange(1, n + 1)) * 3 + 0.5) / np.arange(1, n + 1) ** 2


def smooth_data(n, noise):
    rng = np.random.default_rng(0)
    return sines(n) @ rng.normal(size=n) + noise * rng.normal(size=len(TIMES))


def dense_hessian(gradient, x, step=1e-5):
    return np.array([gradient(x - d) - gradient(x + d) for d in step * np.eye(len(x))]) / (2 * step)


@pytest.mark.parametrize("seed", range(6))
def test_any_spectrum_is_fitted_to_five_percent_in_every_direction(seed):
    rng = np.random.default_rng(seed)
    n, rank = rng.choice([3, 20, 300]), rng.integers(1, 60)
    values = np.r_[10 ** rng.uniform(-3, 7, rank), [5.0] * 12, -rng.uniform(0, 0.9, 4)]
    values = rng.permutation(values)[:n]
    vectors, scales = np.linalg.qr(rng.normal(size=(n, len(values))))[0], rng.lognormal(size=n)
    hessian = (np.eye(n) + vectors * values @ vectors.T) / np.outer(scales, scales)
    precision = LowRankPrecision.diagonal(scales)
    for _ in range(2):
        precision, _ = precision.fitted(lambda rows: rows @ hessian, 0.05, rng)
    root = precision.offsets(np.eye(n))
    np.testing.assert_allclose(np.linalg.eigvalsh(root @ hessian @ root.T), 1, atol=0.05)
    np.testing.assert_allclose(precision.variances, (root**2).sum(axis=0), rtol=1e-5)


def test_a_linear_problem_is_exact_and_its_cost_does_not_follow_its_size(tmp_path):
    costs = []
    for n in 4000, 400:
        matrix, data, prior = sines(n), smooth_data(400, 0.01), np.resize([1, 2.0], n)
        with pm.Model(coords={"time": TIMES}) as model:
            curve = pm.Deterministic("curve", matrix @ pm.Normal("w", 0, prior), dims="time")
            pm.Normal("y", curve, 0.01, observed=data, dims="time")
        costs.append((laplace := fit(model)).attrs["n_gradients"])
    covariance = np.linalg.inv(np.diag(prior**-2) + matrix.T @ matrix / 0.01**2)
    mean, sd = covariance @ matrix.T @ data / 0.01**2, np.sqrt(np.diag(covariance))
    assert laplace.attrs["converged"] and costs[0] < 1.25 * costs[1] < 250
    assert abs((laplace["laplace"]["mode"] - mean) / sd).max() < 0.02
    np.testing.assert_allclose(laplace["laplace"]["sd"], sd, rtol=0.02)
    curve_sd = np.sqrt(np.diag(matrix @ covariance @ matrix.T))
    np.testing.assert_allclose(laplace["posterior"]["curve"].std("draw")[0], curve_sd, rtol=0.1)
    assert laplace["observed_data"]["y"].dims == ("time",)
    pytest.importorskip("h5netcdf")
    laplace.to_netcdf(tmp_path / "fit.nc")
    with xr.open_datatree(tmp_path / "fit.nc") as stored:
        pmp.LaplaceNUTS(stored, model=model, compile_kwargs={"mode": PYTHON})


def test_a_nonlinear_field_has_the_dense_approximations_sds():
    mesh, rng = skfem.MeshTri().refined(2), np.random.default_rng(1)
    basis, sensors = skfem.Basis(mesh, skfem.ElementTriP1()), rng.uniform(size=(2, 20))
    prior = pmp.MaternField(basis, 0.5)

    def heads(weights):
        conductivity = prior.log_gaussian(weights)
        return pmp.Diffusion(basis, coefficient=conductivity, source=10, points=sensors).solve()

    data = heads(rng.normal(size=prior.terms)).eval(mode=PYTHON) + 0.01 * rng.normal(size=20)
    with pm.Model() as model:
        pm.Normal("y", heads(pm.Normal("w", shape=prior.terms)), 0.01, observed=data)
    laplace, gradient = fit(model, draws=4000), model.compile_dlogp(mode=PYTHON)
    mode = laplace["laplace"]["mode"].to_numpy()
    covariance = np.linalg.inv(dense_hessian(lambda w: gradient({"w": w}), mode))
    assert gradient({"w": mode}) @ covariance @ gradient({"w": mode}) < 0.1**2
    values, vectors = np.linalg.eigh(covariance)
    whitened = laplace["posterior"]["w"].to_numpy()[0] @ vectors / np.sqrt(values)
    np.testing.assert_allclose(whitened.std(axis=0), 1, atol=0.07)


@pytest.fixture(scope="module")
def unknown_scales():
    """A linear model with more unknowns than data, and its scales' exact log-density."""
    matrix, data = sines(300), smooth_data(300, 0.02)
    with pm.Model() as model:
        amplitude, noise = pm.LogNormal("amplitude"), pm.HalfNormal("noise")
        pm.Normal("y", matrix @ (amplitude * pm.Normal("w", shape=300)), noise, observed=data)
    values, vectors = np.linalg.eigh(matrix @ matrix.T)

    def logp(logs):
        amplitude, noise = np.exp(logs)[..., None]
        likelihood = stats.norm.logpdf(data @ vectors, 0, np.hypot(amplitude * values**0.5, noise))
        return likelihood.sum(-1) - logs[0] ** 2 / 2 + logs[1] - np.exp(2 * logs[1]) / 2

    return model, fit(model), logp


def test_hyperparameters_are_fitted_with_the_field_integrated_out(unknown_scales):
    _, laplace, logp = unknown_scales
    mode = optimize.minimize(lambda x: -logp(x), [0, -3]).x
    hessian = dense_hessian(lambda x: optimize.approx_fprime(x, logp, 1e-5), mode, 1e-2)
    sd, found = np.sqrt(np.diag(np.linalg.inv(hessian))), laplace["laplace"].isel(entry=slice(2))
    assert laplace.attrs["converged"] and list(found["variable"]) == ["amplitude", "noise"]
    assert abs((found["mode"] - mode) / sd).max() < 0.15
    np.testing.assert_allclose(found["sd"], sd, rtol=0.1)


@pytest.mark.slow
def test_nuts_on_it_draws_the_exact_posterior(unknown_scales):
    model, laplace, logp = unknown_scales
    step = cloudpickle.loads(cloudpickle.dumps(pmp.LaplaceNUTS(laplace, model=model)))
    posterior = pm.sample(
        1500, model=model, step=pmp.LaplaceNUTS(laplace, model=model), random_seed=0, **QUIET
    )["posterior"]
    assert isinstance(step, pmp.LaplaceNUTS)
    grid = np.array(np.meshgrid(np.linspace(-2, 2, 200), np.linspace(-5, -3, 200)))
    weights = np.exp(logp(grid) - logp(grid).max())
    for name, values in zip(["amplitude", "noise"], grid, strict=True):
        mean = np.average(values, weights=weights)
        sd = np.sqrt(np.average((values - mean) ** 2, weights=weights))
        assert np.log(posterior[name]).mean() == pytest.approx(mean, abs=0.2 * sd)
        assert np.log(posterior[name]).std() == pytest.approx(sd, rel=0.15)


def test_nuts_on_it_takes_short_trajectories_however_sharp_the_data():
    matrix, data = sines(300), smooth_data(300, 1e-4)
    with pm.Model() as model:
        pm.Normal("y", matrix @ pm.Normal("w", shape=300), 1e-4, observed=data)
        step = pmp.LaplaceNUTS(fit(model), compile_kwargs={"mode": PYTHON})
        idata = pm.sample(150, tune=50, step=step, random_seed=0, **QUIET)
    precision = np.eye(300) + matrix.T @ matrix / 1e-8
    offsets = idata["posterior"]["w"].to_numpy() - np.linalg.solve(
        precision, matrix.T @ data / 1e-8
    )
    whitened = offsets @ np.linalg.cholesky(precision)
    assert whitened.std() == pytest.approx(1, abs=0.02)
    assert idata["sample_stats"]["n_steps"].mean() < 20


@pytest.mark.slow
@pytest.mark.parametrize("rtol", [1e-6, 1e-3])
def test_an_adaptive_ode_with_a_vague_prior_matches_its_closed_form(rtol):
    data = 3 * np.exp(-2 * TIMES) + 0.01 * np.random.default_rng(0).normal(size=60)
    fits = []
    for is_solved in True, False:
        with pm.Model() as model:
            k, y0 = pm.LogNormal("k"), pm.Normal("y0", 0, 1e6)
            method = pmp.Tsit5(rtol=rtol)
            ode = pmp.ODE(lambda t, y, k: -k * y, y0=[y0], times=TIMES, args=(k,), method=method)
            mean = ode.solve()[:, 0] if is_solved else y0 * pt.exp(-k * TIMES)
            pm.Normal("y", mean, pm.HalfNormal("noise"), observed=data)
        fits.append(fit(model))
    found, mode = fits[0]["laplace"], fits[1]["laplace"]["mode"].to_numpy()
    gradient = model.logp_dlogp_function(ravel_inputs=True, mode=PYTHON)
    gradient.set_extra_values({})
    sd = np.sqrt(np.diag(np.linalg.inv(dense_hessian(lambda x: gradient(x)[1], mode))))
    assert fits[0].attrs["converged"] and abs((found["mode"] - mode) / sd).max() < 0.2
    np.testing.assert_allclose(found["sd"], sd, rtol=0.05)


def test_it_says_when_it_has_not_converged(monkeypatch):
    with pm.Model() as saddle:
        pm.Normal("y", pm.Normal("w", shape=60)[0] ** 2, 0.1, observed=4)
    with pytest.warns(UserWarning, match="saddle"):
        assert fit(saddle).attrs["converged"] == 0
    assert fit(saddle, initvals={"w": np.ones(60)}).attrs["converged"] == 1

    monkeypatch.setattr(lanczos, "MAX_RANK", 40)
    with pm.Model() as crowded:
        pm.Normal("y", pm.Normal("w", shape=300), np.linspace(0.1, 1, 300), observed=np.ones(300))
    with pytest.warns(UserWarning, match="which is the limit"):
        assert fit(crowded).attrs["converged"] == 0


def test_misuse_is_named(unknown_scales):
    with pm.Model() as model:
        pm.Normal("y", pm.Poisson("count", 3), observed=1)
    with pytest.raises(ValueError, match="discrete"):
        fit(model)
    with pytest.raises(ValueError, match="model="):
        pmp.fit_laplace(model)
    with pm.Model() as model:
        pm.Normal("y", pt.log(pm.Normal("w", shape=60)), observed=np.ones(60))
    with pytest.raises(ValueError, match="initvals"):
        fit(model)
    with pytest.raises(ValueError, match="but the model has"):
        pmp.LaplaceNUTS(unknown_scales[1], model=model)
    with pytest.raises(TypeError, match="fit_laplace"):
        pmp.LaplaceNUTS(unknown_scales[1]["posterior"], model=model)
