"""Each tool, as a check on one kind of forward model in one use. `fit()` gives its draws."""

import arviz as az
import cloudpickle
import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pymc_probnum as pmp
from tests.support import PYTHON, value

from .models import ADAPTIVE, KINDS, TRUTH, build, exact_posterior, model_of, posterior

QUIET = {"random_seed": 0, "progressbar": False}


def thinned(fit):
    return fit().isel(draw=slice(None, None, 2)).copy()


def find_start(kind, use, fit):
    start = pmp.find_start(model_of(kind, use), n_starts=2, mode=PYTHON)["initvals"]
    expected = posterior(kind, use)
    assert float(start["k"]) == pytest.approx(expected.mean, abs=0.4 * expected.sd)


def check_solver(kind, use, fit):
    check, exact = pmp.check_solver(fit(), model_of(kind, use)), exact_posterior(kind)
    assert check.table["refined_mean"]["k"] == pytest.approx(exact.mean, abs=0.4 * exact.sd)
    assert check.randomised == (use != "solve")
    assert check.reliable == (use != "solve" or kind in ADAPTIVE)


def coverage_study(kind, use, fit):
    options = {"n_datasets": 30, "mode": PYTHON, **QUIET}
    study, expected = (
        pmp.coverage_study(model_of(kind, use), {"k": TRUTH}, **options),
        posterior(kind, use),
    )
    assert not study.failures
    assert list(study.table.index) == ["k"]
    assert study.table["bias"]["k"] == pytest.approx(expected.mean - TRUTH, abs=0.5 * expected.sd)
    assert study.table["sd"]["k"] == pytest.approx(expected.sd, rel=0.2)


def sample_solution(kind, use, fit):
    drawn = pmp.sample_solution(thinned(fit), model_of(kind, use), random_seed=0, mode=PYTHON)
    assert_near_the_data(kind, drawn.solution["y"])
    errors = drawn.predictions["y"] - drawn.solution["y"]
    assert float(errors.std()) == pytest.approx(KINDS[kind].sigma, rel=0.15)


def predictive(kind, use, fit):
    model = model_of(kind, use)
    drawn = pm.sample_posterior_predictive(fit(), model, **QUIET).posterior_predictive["y"]
    assert_near_the_data(kind, drawn)
    assert (drawn.std("draw") > 0.85 * KINDS[kind].sigma).all()


def assert_near_the_data(kind, draws):
    problem = KINDS[kind]
    np.testing.assert_allclose(draws.mean("draw")[0], problem.exact(TRUTH), 0, 0.6 * problem.sigma)


def pymc_log_likelihood(kind, use, fit):
    options = {"compile_kwargs": {"mode": PYTHON}, "progressbar": False}
    idata = pm.compute_log_likelihood(thinned(fit), model=model_of(kind, use), **options)
    assert_leaves_one_out(kind, use, idata)


def compute_log_likelihood(kind, use, fit):
    idata = pmp.compute_log_likelihood(thinned(fit), model_of(kind, use), mode=PYTHON)
    assert_leaves_one_out(kind, use, idata)


def assert_leaves_one_out(kind, use, idata):
    """By definition: the joint density, over that with the entry missing."""
    problem, draw = KINDS[kind], idata.posterior.isel(chain=0, draw=0)
    data, forward = problem.exact(TRUTH), problem.forward(float(draw["k"]))
    if use == "InflatedNormal":
        dist, gappy = pmp.InflatedNormal.dist(forward, sigma=problem.sigma), data.copy()
        gappy.flat[0] = np.nan
        expected = value(pm.logp(dist, data).sum() - pm.logp(dist, gappy).sum())
    else:
        mean = value(forward.solve()) if use == "solve" else draw["z"].values
        expected = stats.norm.logpdf(data, mean, problem.sigma).flat[0]
    assert idata.log_likelihood["y"].values.flat[0] == pytest.approx(expected, abs=0.01)
    assert az.loo(idata).n_data_points == data.size


def from_model(kind, use, fit):
    model, expected = model_of(kind, use), posterior(kind, use)
    estimate = pmp.InverseProblem.from_model(model, qoi="k").posterior_mean(atol=0.1 * expected.sd)
    assert estimate.value == pytest.approx(expected.mean, abs=0.1 * expected.sd)


def do(kind, use, fit):
    model = model_of(kind, use)
    changed = density(pm.do(model, {"k": 0.6}))
    assert changed == pytest.approx(density(model, given_k=0.6), rel=1e-9)
    # On a mesh or a simulator the noise is sized at the prior's draws, which a fresh build lacks.
    if use == "solve" or kind not in ("Diffusion", "Heat", "Simulator"):
        assert changed == pytest.approx(density(build(kind, use, k=0.6)), rel=1e-9)


def pickle(kind, use, fit):
    model = model_of(kind, use)
    assert density(cloudpickle.loads(cloudpickle.dumps(model))) == density(model)


def density(model, given_k=None):
    point = {var.name: np.full(var.type.shape, -0.4) for var in model.value_vars}
    if given_k is None:
        return model.compile_logp(mode=PYTHON)(point)
    others = [rv for rv in model.basic_RVs if rv.name != "k"]
    return model.compile_logp(others, mode=PYTHON)(point | {"k_log__": np.log(given_k)})


def calibrate_noise(kind):
    """The ensemble spreads as far as the error, to within a small factor."""
    forward = KINDS[kind].forward(TRUTH)
    noise = pmp.calibrate_noise(forward, pmp.AdditiveNoise(1), draws=50)
    paths = value(pmp.RandomSolution.dist(forward, noise=noise, size=200))
    error = value(forward.solve()) - KINDS[kind].exact(TRUTH)
    assert 0.5 < np.linalg.norm(paths.std(0)) / np.linalg.norm(error) < 2


def convergence_study(kind):
    forward, noise = KINDS[kind].forward(TRUTH), pmp.LocalErrorNoise(centred=False)
    study = pmp.convergence_study(forward, [1 / 2, 1 / 4], noise=noise, random_seed=0)
    assert study.rates["L2"] == pytest.approx(1, abs=0.25)


TOOLS = [
    find_start,
    check_solver,
    coverage_study,
    sample_solution,
    predictive,
    pymc_log_likelihood,
    compute_log_likelihood,
    from_model,
    do,
    pickle,
]
TOOLS = {tool.__name__: tool for tool in TOOLS}
FORWARD_TOOLS = {tool.__name__: tool for tool in (calibrate_noise, convergence_study)}
