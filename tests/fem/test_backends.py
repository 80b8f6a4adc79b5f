import mmap
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cloudpickle
import numpy as np
import nutpie
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.graph import vectorize_graph

import pymc_probnum as pmp
from tests.fem.helpers import PYTHON, function, unit_basis, value

X = np.linspace(0.1, 0.9, 9)
DATA = 10 * X * (1 - X) / (2 * 1.5)  # the exact solution for a = 1.5


def rod(a):
    return pmp.Diffusion(unit_basis("LineP1", 4), coefficient=a, source=10, points=X)


def model_of(likelihood):
    with pm.Model() as model:
        likelihood(rod(pm.LogNormal("a", 0.3, 0.3)))
    return model


def plain(forward):
    pm.Normal("y", forward.solve(), 0.005, observed=DATA)


def inflated(forward):
    pmp.InflatedNormal("y", forward, sigma=0.005, observed=DATA)


def sampled(forward):
    pm.Normal("y", pmp.RandomSolution("u", forward), 0.005, observed=DATA)


def mean_and_sd(model, **options):
    settings = {"tune": 300, "chains": 2, "cores": 2, "random_seed": 0, "progressbar": False}
    a = pm.sample(500, model=model, compute_convergence_checks=False, **settings | options)
    return float(a.posterior.a.mean()), float(a.posterior.a.std())


@pytest.mark.slow
def test_threads_sample_the_same_posterior_with_the_noise_integrated_out_or_sampled():
    mean, sd = mean_and_sd(model_of(inflated), nuts_sampler="nutpie")
    assert abs(mean - 1.5) < sd < 0.02
    other_mean, other_sd = mean_and_sd(model_of(sampled), nuts_sampler="nutpie")
    assert other_mean == pytest.approx(mean, abs=0.3 * sd)
    assert other_sd == pytest.approx(sd, rel=0.2)


def least_squares():
    """The posterior of the plain model, in which 1 / a is a regression coefficient."""
    unit = value(rod(1).solve())
    a = unit @ unit / (unit @ DATA)
    return a, a**2 * 0.005 / np.linalg.norm(unit)


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads Linux's memory count")
def test_factors_are_freed_in_a_samplers_own_threads():
    def resident_bytes():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    with pm.Model() as model:
        a = pm.LogNormal("a")
        forward = pmp.Diffusion(unit_basis("Quad1", 80), coefficient=a, source=1, points=[0.5, 0.5])
        pm.Normal("y", forward.solve(), 1, observed=[0])
    compiled, before = nutpie.compile_pymc_model(model), resident_bytes()
    nutpie.sample(compiled, tune=10, draws=200, chains=1, maxdepth=1, progress_bar=False, seed=0)
    factor_bytes = 8 * forward.equation.system.tiling.length
    assert resident_bytes() - before < 30 * factor_bytes


@pytest.mark.parametrize("mode", ["FAST_COMPILE", pytest.param("NUMBA", marks=pytest.mark.slow)])
def test_data_of_another_length_raise_instead_of_being_read_past_their_end(mode):
    with pm.Model():
        a, initial = pm.Data("a", np.ones(4)), pm.Data("initial", np.ones(5))
        terms = {"coefficient": a, "source": lambda x: a[0] * x[0], "times": [1]}
        forward = pmp.Heat(
            unit_basis("LineP1", 4), initial=initial, method=pmp.ImplicitEuler(step=1), **terms
        )
        solve = pytensor.function([], forward.solve(), mode=mode)
        for lengths in (2, 5), (400, 5), (4, 2), (4, 500), (0, 5):
            pm.set_data({"a": np.ones(lengths[0]), "initial": np.ones(lengths[1])})
            with pytest.raises((AssertionError, ValueError, IndexError)):
                solve()


def test_threads_do_not_share_a_factor():
    a = pt.dscalar()
    solution = rod(a).solve()
    solves = [function([a], solution) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        scaled = list(pool.map(lambda f, a: [a * f(a) for _ in range(20)], solves, range(1, 5)))
    np.testing.assert_allclose(scaled, np.broadcast_to(solves[0](1), (4, 20, 9)))


def test_numpyro_samples_the_right_posterior():
    pytest.importorskip("numpyro")
    mean, sd = mean_and_sd(model_of(plain), nuts_sampler="numpyro", chains=1, cores=1)
    assert mean == pytest.approx(least_squares()[0], abs=0.3 * sd)
    assert sd == pytest.approx(least_squares()[1], rel=0.2)


def heat_logp(a, inflated):
    forward = pmp.Heat(
        unit_basis("LineP1", 4),
        coefficient=a,
        initial=1,
        times=np.linspace(0.1, 0.8, 8),
        points=[0.3, 0.6],
        method=pmp.ImplicitEuler(step=0.1),
    )
    if not inflated:
        return -(forward.solve() ** 2).sum()
    return pm.logp(pmp.InflatedNormal.dist(forward, sigma=0.1), np.zeros((8, 2))).sum()


@pytest.mark.parametrize(
    ("backend", "inflated"),
    [("NUMBA", False), ("JAX", True), pytest.param("NUMBA", True, marks=pytest.mark.slow)],
)
def test_the_heat_equation_has_one_value_and_gradient_on_every_backend(backend, inflated):
    a = pt.dscalar()
    logp = heat_logp(a, inflated)
    expected = function([a], [logp, pt.grad(logp, a)])(0.3)
    if backend == "JAX":
        jax = pytest.importorskip("jax")
        jaxified = pytensor.function([a], logp, mode="JAX").vm.jit_fn
        result = jax.value_and_grad(lambda a: jaxified(a)[0])(0.3)
    else:
        result = pytensor.function([a], [logp, pt.grad(logp, a)], mode=backend)(0.3)
    np.testing.assert_allclose(result, expected, rtol=1e-9)


def test_a_batch_is_solved_natively_and_one_failure_spares_the_rest():
    a, batch = pt.dscalar(), pt.dvector()
    solve = pytensor.function([batch], vectorize_graph(rod(a).solve(), {a: batch}))
    unit = value(rod(1).solve())
    np.testing.assert_allclose(solve([2, -1, 4]), [unit / 2, unit * np.nan, unit / 4])


def test_models_and_compiled_functions_survive_pickling():
    model, point = model_of(inflated), {"a_log__": 0.4}
    logp = model.compile_logp(mode=PYTHON)
    expected = logp(point)
    copy = cloudpickle.loads(cloudpickle.dumps(model))
    assert copy.compile_logp(mode=PYTHON)(point) == expected
    a = pt.dscalar()
    solve = pytensor.function([a], rod(a).solve(), mode="FAST_COMPILE")
    np.testing.assert_array_equal(solve(2), pickle.loads(pickle.dumps(solve))(2))


def test_predictive_draws_follow_new_data():
    with pm.Model(), pytensor.config.change_flags(mode="FAST_COMPILE"):
        a = pm.Data("a", 1.0)
        noise = pmp.LocalErrorNoise(centred=False)
        pmp.InflatedNormal("y", rod(a), sigma=1e-3, noise=noise, observed=DATA)
        pm.set_data({"a": 1.5})
        idata = pm.sample_prior_predictive(200, random_seed=0)
    draws = idata.prior_predictive.y[0]
    np.testing.assert_allclose(draws.mean("draw"), value(rod(1.5).solve()), atol=0.01)
    np.testing.assert_allclose(draws.std("draw"), DATA - value(rod(1.5).solve()), atol=0.01)


def test_float32_models_are_solved_in_float64():
    with pytensor.config.change_flags(floatX="float32"):
        model = model_of(inflated)
        gradient = model.compile_dlogp(mode=PYTHON)({"a_log__": np.float32(0.5)})
    expected = model_of(inflated).compile_dlogp(mode=PYTHON)({"a_log__": 0.5})
    np.testing.assert_allclose(gradient, expected, rtol=1e-4)
