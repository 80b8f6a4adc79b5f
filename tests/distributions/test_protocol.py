"""InflatedNormal and RandomSolution keep to PyMC's protocol for distributions."""

import arviz as az
import cloudpickle
import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from pymc import testing
from pymc.distributions.shape_utils import change_dist_size
from pymc.model.fgraph import clone_model
from pymc.model.transform.optimization import freeze_dims_and_data
from scipy import special, stats

import pymc_probnum as pmp
from pymc_probnum.forward import ForwardModel
from tests.support import PYTHON, assert_gradient_matches_differences, decay, value

STEP, TIMES = 0.25, np.arange(1.0, 6)
DATA = np.random.default_rng(0).normal(2 * np.exp(-0.5 * TIMES), 0.02)
ADDITIVE = pmp.AdditiveNoise(0.3, exponent=1)


@pytest.fixture(autouse=True)
def without_compilers():
    with pytensor.config.change_flags(mode=PYTHON, cxx=""):
        yield


def ode(k=0.5, times=TIMES, **options):
    return pmp.ODE(decay, 2.0, times, args=(k,), method=pmp.Euler(STEP), **options)


def inflated(k=0.5, sigma=0.02, **options):
    return pmp.InflatedNormal.dist(ode(k), sigma=sigma, noise=ADDITIVE, **options)


def exact(k=0.5, sigma=0.02):
    """Euler's method with independent additive noise is an autoregression."""
    steps, factor = np.round(TIMES / STEP)[:, None], 1 - k * STEP
    lags = steps - np.arange(1, steps.max() + 1)
    loadings = np.where(lags >= 0, 0.3 * STEP * factor ** np.abs(lags), 0)
    cov = loadings @ loadings.T + sigma**2 * np.eye(len(TIMES))
    return stats.multivariate_normal(2 * factor ** steps[:, 0], cov)


def logp(model, **point):
    return model.compile_logp(model.observed_RVs)(point)


class Sizes(testing.BaseTestDistributionRandom):
    sizes_to_check = (None, (), 1, (3, 2))
    sizes_expected = ((5,), (5,), (1, 5), (3, 2, 5))
    checks_to_run = ("check_rv_size", "check_moments")
    size = 4000

    def check_moments(self):
        draws = self.pymc_rv.eval()
        law = exact(sigma=self.pymc_dist_params.get("sigma", 0))
        np.testing.assert_allclose(draws.mean(0), law.mean, atol=0.01)
        np.testing.assert_allclose(np.cov(draws.T), law.cov, atol=0.08 * law.cov.max())


class TestInflatedNormal(Sizes):
    pymc_dist = pmp.InflatedNormal
    pymc_dist_params = {"forward": ode(), "sigma": 0.1, "noise": ADDITIVE}  # noqa: RUF012


class TestRandomSolution(Sizes):
    pymc_dist = pmp.RandomSolution
    pymc_dist_params = {"forward": ode(), "noise": ADDITIVE}  # noqa: RUF012


def test_the_density_is_the_closed_form_and_rejects_a_negative_sigma():
    class Decay:
        dist = staticmethod(inflated)

    testing.check_logp(
        Decay,
        testing.Domain([DATA, 2 * DATA], edges=(None, None)),
        {"k": testing.Domain([0.2, 1.5], edges=(None, None)), "sigma": testing.Rplusbig},
        lambda value, k, sigma: exact(k, sigma).logpdf(value),
    )


@pytest.mark.parametrize("size", [{}, {"size": 3}, {"shape": (3, 5)}, {"dims": ("run", "time")}])
def test_the_support_point_is_the_noise_free_solution(size):
    with pm.Model(coords={"run": range(3), "time": TIMES}) as model:
        pmp.InflatedNormal("x", ode(pm.Data("k", 0.5)), sigma=0.02, noise=ADDITIVE, **size)
    testing.assert_support_point_is_expected(model, np.tile(exact().mean, (3, 1) if size else 1))


@pytest.mark.parametrize("size", [{"size": 3}, {"shape": (3, 5)}, {"dims": ("run", "time")}])
def test_leading_axes_are_independent_replicates(size):
    data = DATA * np.c_[[0.9, 1, 1.2]]
    with pm.Model(coords={"run": range(3), "time": TIMES}) as model:
        pmp.InflatedNormal("y", ode(), sigma=0.02, noise=ADDITIVE, observed=data, **size)
        sampled = pm.draw(pmp.RandomSolution("z", ode(), **size), random_seed=0)
        seeded = value(pmp.RandomSolution("fixed", ode(), seed=0, **size))
    assert model.compile_logp(model["y"])(model.initial_point()) == pytest.approx(
        exact().logpdf(data).sum()
    )
    for paths in (sampled, seeded):
        assert paths.shape == (3, 5)
        assert len(set(paths[:, -1])) == 3


@pytest.mark.parametrize("dist", [inflated, lambda **size: pmp.RandomSolution.dist(ode(), **size)])
def test_sizes_change_and_shapes_are_checked(dist):
    n = pytensor.shared(2)
    assert pm.draw(change_dist_size(dist(size=3), n)).shape == (2, 5)
    assert pm.draw(change_dist_size(dist(size=3), n, expand=True)).shape == (2, 3, 5)
    assert dist(shape=(3, 5)).type.shape == (3, 5)
    for shape in [(3, 7), (), 3]:
        with pytest.raises(ValueError, match=r"must end in \(5,\)"):
            dist(shape=shape)
    with pytest.raises(ValueError, match="only one"):
        dist(size=3, shape=(3, 5))


def test_an_interpreted_draw_has_no_inner_graph_to_compile():
    nodes = pm.compile([], pmp.RandomSolution.dist(ode())).maker.fgraph.apply_nodes
    assert not any(isinstance(node.op, pm.SymbolicRandomVariable) for node in nodes)


def test_a_value_broadcasts_against_the_size_but_not_against_the_times():
    terms = value(pm.logp(inflated(size=2), DATA))
    np.testing.assert_allclose(terms.sum(-1), [exact().logpdf(DATA)] * 2)
    for wrong in (1.0, DATA[:4]):
        with pytest.raises(ValueError, match=r"must end in \(5,\)"):
            pm.logp(inflated(), wrong)


def test_a_resized_copy_reads_the_copy_of_its_parameters():
    with pm.Model() as model:
        pmp.InflatedNormal("y", ode(pm.HalfNormal("k")), sigma=1e-9, noise=pmp.LocalErrorNoise(0))
    resized = change_dist_size(pm.do(model, {"k": 1.0})["y"], 2)
    np.testing.assert_allclose(pm.draw(resized), [exact(1.0).mean] * 2, atol=1e-7)


def test_a_mixture_is_of_whole_series():
    data, weights = DATA * np.c_[[0.9, 1, 1.2]], np.array([0.3, 0.7])
    wide = stats.multivariate_normal(DATA, 0.1 * np.eye(5))
    parts = np.c_[exact(0.4).logpdf(data), wide.logpdf(data)]
    expected = special.logsumexp(parts, axis=1, b=weights)
    with pm.Model() as model:
        k = pm.Normal("k")
        components = [inflated(k), pm.MvNormal.dist(wide.mean, wide.cov)]
        pm.Mixture("y", weights, components, observed=data)
        fit = pm.compute_log_likelihood(posterior(k=[0.4]), progressbar=False)
    assert logp(model, k=0.4) == pytest.approx(expected.sum())
    np.testing.assert_allclose(fit.log_likelihood["y"][0, 0], expected)
    two = pm.Mixture.dist(weights, [inflated(0.1), inflated(2.0)], size=500)
    is_slow = pm.draw(two, random_seed=0)[:, :2] > 0.8
    assert (is_slow[:, 0] == is_slow[:, 1]).all()
    assert is_slow.mean() == pytest.approx(0.3, abs=0.06)
    one = pm.Mixture.dist(weights, inflated(size=2))
    assert value(pm.logp(one, DATA)) == pytest.approx(exact().logpdf(DATA))


def test_a_custom_distribution_may_wrap_it():
    def log_normal(k, size):
        return pt.exp(inflated(k, size=size))

    with pm.Model() as model:
        k = pm.Normal("k", 0.5, 0.01)
        y = pm.CustomDist("y", k, dist=log_normal, signature="()->(n)", observed=np.exp(DATA))
    assert logp(model, k=0.4) == pytest.approx(exact(0.4).logpdf(DATA) - DATA.sum())
    np.testing.assert_allclose(
        np.log(pm.draw(y, 400, random_seed=0)).mean(0), exact().mean, 0, 0.03
    )


def test_what_needs_independent_entries_is_refused():
    with pytest.raises(NotImplementedError, match="multivariate"):
        pm.Censored.dist(inflated(), lower=0)
    with pytest.raises(NotImplementedError, match="multivariate"):
        pm.Truncated.dist(inflated(), lower=0)
    with pytest.raises(NotImplementedError, match="give a RandomSolution"):
        pm.logp(pt.clip(inflated(), 0, 1), DATA)
    with pytest.raises(NotImplementedError, match="no density of its own"):
        pm.logp(pmp.RandomSolution.dist(ode()), DATA)
    with pm.Model(), pytest.raises(ValueError, match="cannot take a minibatch"):
        times, data = pm.Minibatch(TIMES, DATA, batch_size=2)
        pmp.InflatedNormal("y", ode(times=times), sigma=0.1, observed=data, total_size=5)


def test_a_forward_model_without_solver_noise_is_refused():
    class Exact(ForwardModel):
        def solution(self):
            return pt.ones(5)

        def refined(self):
            return self

    with pm.Model(), pytest.raises(TypeError, match="Exact, which takes no solver noise"):
        pmp.RandomSolution("z", Exact())


def build(times=TIMES, data=DATA, t0=None, observed=True):
    with pm.Model() as model:
        k, start = pm.Normal("k"), pm.Normal("t0") if t0 is None else t0
        forward = ode(k, pm.Data("t", times), t0=start)
        sigma = pm.Deterministic("sigma", 0.02 + 0 * k)
        data = pm.Data("data", data) if observed else None
        pmp.InflatedNormal("y", forward, sigma=sigma, observed=data)
    return model


def test_copies_of_a_model_have_its_density():
    model, point = build(), {"k": 0.4, "t0": -0.3}
    expected = logp(model, **point)
    for copy in (
        clone_model(model),
        freeze_dims_and_data(model),
        cloudpickle.loads(cloudpickle.dumps(model)),
        pm.observe(build(observed=False), {"y": DATA}),
    ):
        assert logp(copy, **point) == pytest.approx(expected, rel=1e-12)
        assert pm.draw(copy["y"]).shape == (5,)
    assert logp(pm.do(model, {"t0": -0.3}), k=0.4) == pytest.approx(expected, rel=1e-12)
    assert logp(build(t0=-0.3), k=0.4) == pytest.approx(expected, rel=1e-12)
    wide = pm.logp(pmp.InflatedNormal.dist(ode(0.4, t0=-0.3), sigma=0.5), DATA).sum()
    assert logp(pm.do(model, {"sigma": 0.5}), **point) == pytest.approx(value(wide), rel=1e-12)


def test_the_gradient_follows_the_span():
    assert_gradient_matches_differences(
        lambda x: pm.logp(
            pmp.InflatedNormal.dist(ode(times=TIMES + x[0], t0=x[1]), sigma=0.02), DATA
        ),
        [0.07, -0.31],
    )


def test_new_data_give_the_density_of_a_fresh_build_and_forecasts_keep_the_span():
    model, later = build(t0=0.0), np.arange(1.0, 13)
    data = 2 * np.exp(-0.5 * later)
    at_fit = pm.do(model, {"k": 0.5, "sigma": 1e-12})
    before = pm.draw(at_fit["y"], random_seed=0)
    for changed in (model, at_fit):
        pm.set_data({"t": later, "data": data}, model=changed)
    assert logp(model, k=0.4) == pytest.approx(logp(build(later, data, 0.0), k=0.4), rel=1e-12)
    np.testing.assert_allclose(pm.draw(at_fit["y"], random_seed=0)[:5], before, atol=1e-10)


def test_a_batch_may_get_other_subjects():
    def batch(subjects):
        subject, times = np.repeat(np.arange(subjects), 2), np.arange(1.0, 2 * subjects + 1)
        return {"y0": np.full(subjects, 2.0), "t": times, "subject": subject, "data": 1 / times}

    def model_of(data):
        with pm.Model() as model:
            y0, times, subject, observed = (pm.Data(*item) for item in data.items())
            options = {"subject": subject, "shared": (0.5,), "method": pmp.Euler(STEP)}
            forward = pmp.ODE.batch(decay, y0, times, **options)
            pmp.InflatedNormal("y", forward, sigma=0.1, observed=observed)
        return model

    model = model_of(batch(2))
    pm.set_data(batch(3), model=model)
    assert logp(model) == pytest.approx(logp(model_of(batch(3))), rel=1e-12)


def test_a_random_solution_is_the_same_path_in_every_minibatch():
    with pm.Model():
        times, rows = pm.Minibatch(TIMES, np.arange(5), batch_size=2)
        for i, noise in enumerate([pmp.LocalErrorNoise(), ADDITIVE]):
            some = pmp.RandomSolution(f"some{i}", ode(times=times), noise=noise, seed=0)
            every = pmp.RandomSolution(
                f"all{i}", ode(times=pm.Data(f"t{i}", TIMES)), noise=noise, seed=0
            )
            np.testing.assert_allclose(
                pm.draw(some - every[rows], 10, random_seed=0), 0, atol=1e-14
            )


def test_variables_of_pymc_dims_may_be_any_argument():
    with pm.Model(coords={"time": TIMES}) as model:
        k, sigma = pmd.Normal("k"), pmd.Normal("sigma", dims="time")
        times, data = pmd.Data("t", TIMES, dims="time"), pmd.Data("data", DATA, dims="time")
        forward = ode(pmd.Deterministic("rate", 2 * k), times)
        y = pmp.InflatedNormal(
            "y", forward, sigma=sigma, noise=ADDITIVE, observed=data, dims="time"
        )
    assert logp(model, k=0.2, sigma=np.full(5, 0.02)) == pytest.approx(exact(0.4).logpdf(DATA))
    first, second = pm.draw(pm.do(model, {"k": 0.2})[y.name], 2, random_seed=0)
    assert (first != second).all()


def posterior(**draws):
    columns = {name: (("chain", "draw"), [values]) for name, values in draws.items()}
    return xr.DataTree.from_dict({"posterior": xr.Dataset(columns)})


def test_the_ordinary_route_to_loo_leaves_one_out():
    rates = np.random.default_rng(0).normal(0.5, 0.02, 200)
    with pm.Model():
        pmp.InflatedNormal("y", ode(pm.LogNormal("k")), sigma=0.02, noise=ADDITIVE, observed=DATA)
        fit = pm.compute_log_likelihood(posterior(k=rates), progressbar=False)
        ours = pmp.compute_log_likelihood(posterior(k=rates))
    law = exact(rates[0])
    without = [law.marginal(np.delete(range(5), i)).logpdf(np.delete(DATA, i)) for i in range(5)]
    np.testing.assert_allclose(fit.log_likelihood["y"][0, 0], law.logpdf(DATA) - without)
    assert az.loo(fit).elpd == pytest.approx(az.loo(ours).elpd)


def test_the_ordinary_route_to_loo_is_refused_where_it_would_be_wrong():
    with pm.Model() as model:
        k = pm.LogNormal("k")
        pmp.InflatedNormal("gappy", ode(k), sigma=0.02, observed=DATA * [1, np.nan, 1, 1, 1])
        pm.CustomDist("nested", k, logp=lambda y, k: pm.logp(inflated(k), y), observed=DATA)
        pm.Normal("plain", k, observed=DATA)
    options = {"idata": posterior(k=[0.5]), "model": model, "progressbar": False}
    for name, advice in [("gappy", "Use pmp.compute_log_likelihood"), ("nested", "Observe the")]:
        with pytest.raises(ValueError, match=advice):
            pm.compute_log_likelihood(var_names=[name], **options)
    plain = pm.compute_log_likelihood(var_names=["plain"], **options).log_likelihood["plain"]
    np.testing.assert_allclose(plain[0, 0], stats.norm.logpdf(DATA, 0.5))
