"""Whole models as kernels, against PyMC's own density and nutpie's own compilation."""

import numpy as np
import nutpie
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from numba.core.compiler import CompilerBase

import pymc_probnum as pmp
from pymc_probnum.compiler import jit
from pymc_probnum.compiler.ir import Unsupported
from pymc_probnum.model_graph.coordinates import is_discrete
from pymc_probnum.model_graph.native import native_function
from pymc_probnum.sampling.nutpie_model import KernelModel, NumbaModel
from tests.model_graph.zoo import DATA, MODELS, SIGMA, TIMES
from tests.support import ONE_SOLVE, decay

METHOD = pmp.Euler(0.25)
QUIET = {"quiet": True, "random_seed": 0, "chains": 2}
LEFT_TO_NUMBA = ["correlated", "in_order", "imputed_jointly", "minibatch"]
LEFT_TO_NUMBA += ["vectorised", "vectorised_twice", "replicated", "replicated_noise"]
COUNTS = np.array([12, 7, 5, 0, 2])
LIKELIHOODS = {
    "StudentT": lambda mean, x: pm.StudentT("y", nu=4 * x, mu=mean, sigma=0.1, observed=DATA),
    "Gamma": lambda mean, x: pm.Gamma("y", mu=mean, sigma=0.1 * x, observed=DATA),
    "NegativeBinomial": lambda mean, x: pm.NegativeBinomial("y", 9 * mean, x, observed=COUNTS),
    "Binomial": lambda mean, x: pm.Binomial("y", 20, mean / (mean + x), observed=COUNTS),
    "Censored": lambda mean, x: pm.Censored(
        "y", pm.Normal.dist(mean, 0.01 * x), lower=0.5, upper=None, observed=DATA.clip(0.5)
    ),
    "InflatedNormal": None,
}


def solve(k, times=TIMES):
    return pmp.ODE(decay, 2, times, args=(k,), method=METHOD).solve()


def assert_same_density(model, density):
    point, rng = model.initial_point(), np.random.default_rng(0)
    point = {name: np.asarray(rng.normal(x, 0.05)) for name, x in point.items()}
    theirs = model.compile_fn([model.logp(), model.dlogp()], mode=ONE_SOLVE)(point)
    logp, gradient = density(np.hstack([*map(np.ravel, point.values())]))
    assert np.isfinite(logp) and logp == pytest.approx(theirs[0], rel=1e-9)
    np.testing.assert_allclose(gradient, theirs[1], rtol=1e-7, atol=1e-9 * abs(gradient).max())


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_a_likelihood_has_its_density_and_gradient(name):
    with pm.Model() as model:
        k, x = pm.LogNormal("k", -0.7, 0.3), pm.HalfNormal("x")
        if name == "InflatedNormal":
            ode = pmp.ODE(decay, 2, TIMES, args=(k,), method=METHOD)
            pmp.InflatedNormal("y", ode, sigma=x, observed=DATA)
        else:
            LIKELIHOODS[name](solve(k), x)
    assert_same_density(model, KernelModel(model).density())


@pytest.mark.slow
@pytest.mark.parametrize("name", [x for x in MODELS if x not in LEFT_TO_NUMBA])
def test_every_way_to_write_a_model_has_its_density(name):
    model = MODELS[name](METHOD)
    if any(map(is_discrete, model.free_RVs)):
        pytest.skip("NUTS does not take it")
    assert_same_density(model, KernelModel(model).density())


def hierarchy(n, seed=0):
    rng = np.random.default_rng(seed)
    subject, times = np.arange(5 * n) % n, rng.uniform(1, 5, 5 * n)
    with pm.Model(coords={"id": np.arange(n) + 10}) as model:
        model.add_coord("row", length=5 * n)
        k = pm.LogNormal("k", pm.Normal("centre", -0.7, 0.3), 0.2, dims="id")
        ode = pmp.ODE.batch(decay, np.full(n, 2), times, subject=subject, args=(k,), method=METHOD)
        level = pm.Deterministic("level", ode.solve(), dims="row")
        weights = pm.Data("weights", rng.uniform(1, 2, 5 * n))
        data = rng.normal(2 * np.exp(-times / 2), 0.1)
        pm.Normal("y", level, weights * pm.HalfNormal("sigma", shape=n)[subject], observed=data)
    return model


def test_a_population_has_its_density_and_gradient():
    assert_same_density(model := hierarchy(60), KernelModel(model).density())


@pytest.mark.slow
def test_the_fit_is_that_of_nutpies_own_compilation():
    model, fits = hierarchy(3), []
    for compiled in KernelModel(model), NumbaModel(model, ()):
        ready = compiled.starting_from(np.linspace(-1, -0.5, 7)[None])
        fits.append(nutpie.sample(ready, draws=3, tune=3, chains=2, seed=0, progress_bar=False))
    assert fits[0].groups == fits[1].groups
    for group in "posterior", "warmup_posterior", "sample_stats":
        xr.testing.assert_allclose(fits[0][group].dataset, fits[1][group].dataset, rtol=1e-6)


def test_a_failed_solve_has_no_density():
    with pm.Model() as model:
        ode = pmp.ODE(lambda t, y, k: k * y**2, 1, [2], args=(pm.Normal("k"),))
        pm.Normal("y", ode.solve(), observed=[1])
    density = KernelModel(model).density()
    assert density(np.ones(1))[0] == -np.inf
    assert density(np.zeros(1))[0] == pytest.approx(-np.log(2 * np.pi))


@pytest.mark.parametrize(
    "build",
    [
        lambda x: pt.sort(x),
        lambda x: x[x > 0],
        lambda x: x + pm.Normal.dist(),
        lambda x: pt.exp(pt.arange(5e6) * x[0]).reshape((-1, 2)).T[:, ::-1] * x[1],
    ],
    ids=["an unknown Op", "an unknown shape", "a random number", "too much memory"],
)
def test_a_graph_that_does_not_suit_is_refused(build):
    x = pt.vector(shape=(3,))
    with pytest.raises(Unsupported):
        native_function([x], [build(x)])


@pytest.fixture
def compilations(monkeypatch):
    """Whether each is Numba's or ours."""
    made, numba, ours = [], CompilerBase.compile_extra, jit.cached_machine_code
    monkeypatch.setattr(CompilerBase, "compile_extra", lambda *x: made.append("numba") or numba(*x))
    monkeypatch.setattr(jit, "cached_machine_code", lambda *x: made.append(x[0]) or ours(*x))
    return made


def test_other_values_of_the_data_have_the_same_code(compilations):
    for seed in range(2):
        KernelModel(hierarchy(3, seed))
    assert compilations[-2:] == compilations[-4:-2]


def test_starting_sampling_and_checking_share_the_solver_and_need_no_numba(compilations):
    with pm.Model():
        k = pm.LogNormal("k", -0.7, 0.3)
        ode = pmp.ODE(lambda t, y, k: -k * y + 1e-9 * t, 2, TIMES, args=(k,), method=pmp.Tsit5())
        pm.Normal("y", ode.solve(), SIGMA, observed=DATA)
        pmp.find_start()
        fit = pmp.sample(300, **QUIET)
        assert pmp.check_solver(fit).reliable
    assert fit.posterior["k"].mean() == pytest.approx(0.5, abs=0.003)
    assert "numba" not in compilations
    solvers = [source for source in compilations if "@solve(" in source]
    assert len(solvers) == len(set(solvers)) <= 4  # with and without a tape, for two methods
