import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytensor.tensor as pt
import pytest
import skfem
from pymc.distributions import transforms
from scipy import stats

import pymc_probnum as pmp
from pymc_probnum.estimators.from_model import families

from .oracles import linear_regression

TIMES = np.linspace(0.5, 6, 8)


def assert_same(problem, other, data, rtol=1e-6):
    result, expected = problem.posterior_mean(), other.posterior_mean(data)
    assert result.converged
    np.testing.assert_allclose(result.value, expected.value, rtol=rtol)
    assert result.log_evidence == pytest.approx(expected.log_evidence, abs=100 * rtol)


def test_an_ode_model_agrees_with_its_closed_form():
    data = 2 * np.exp(-0.5 * TIMES) + 0.05 * np.random.default_rng(0).standard_normal(8)
    with pm.Model():
        k, y0 = pm.LogNormal("k", 0, 0.7), pm.Normal("y0", 2, 1)
        ode = pmp.ODE(lambda t, y, k: -k * y, y0=y0, times=TIMES, args=(k,))
        pm.Normal("y", ode.solve(), 0.05, observed=data)
        problem = pmp.InverseProblem.from_model(qoi=["k", y0])
    closed = pmp.InverseProblem(
        lambda x: x[:, 1:] * np.exp(-x[:, :1] * TIMES),
        [stats.lognorm(0.7), stats.norm(2, 1)],
        sigma=0.05,
        qoi=lambda x: x,
    )
    assert_same(problem, closed, data, rtol=1e-5)
    copy = pickle.loads(pickle.dumps(problem.forward))
    np.testing.assert_allclose(copy(np.array([[0.5, 2]]))[0], 2 * np.exp(-0.5 * TIMES), rtol=1e-5)


def test_a_diffusion_model_agrees_with_its_closed_form():
    basis = skfem.Basis(skfem.MeshLine(np.linspace(0, 1, 9)), skfem.ElementLineP1())
    with pm.Model() as model:
        a = pm.Uniform("a", 0.5, 2)
        fem = pmp.Diffusion(basis, coefficient=a, source=1.0, points=np.array([[0.5]]))
        pm.Normal("u", fem.solve(), 0.01, observed=[0.11])
    closed = pmp.InverseProblem(lambda x: 1 / (8 * x), [stats.uniform(0.5, 1.5)], sigma=0.01)
    assert_same(pmp.InverseProblem.from_model(model), closed, 0.11)


@pytest.mark.filterwarnings("ignore:Data in")
def test_several_observations_with_gaps_and_data_containers():
    cov, design = np.array([[0.3, 0.1], [0.1, 0.2]]), np.array([[1.0, 2], [0, 1], [3, -1]])
    with pm.Model() as model:
        x = pm.Normal("x", [0, 1], [1, 2])
        pm.Normal("a", pm.Data("design", design) @ x, [0.5, 1, 2], observed=[1, np.nan, 2])
        pm.MvNormal("b", x, cov, observed=[[0.2, 0.4], [0.1, 0.9]])
        problem = pmp.InverseProblem.from_model(qoi=x)
    model.set_data("design", 0 * design)
    matrix = np.vstack([design[::2], np.eye(2), np.eye(2)])
    noise = np.diag([0.25, 4, 0, 0, 0, 0]) + np.kron(np.diag([0, 1, 1]), cov)
    priors = [stats.norm(0, 1), stats.norm(1, 2)]
    closed = pmp.InverseProblem(lambda x: x @ matrix.T, priors, cov=noise, qoi=lambda x: x)
    with ThreadPoolExecutor(4) as executor:
        problem.posterior_mean(executor=executor)
    assert problem.parameter_names == ["x[0]", "x[1]"]
    assert_same(problem, closed, [1, 2, 0.2, 0.4, 0.1, 0.9])


def test_every_translated_prior_has_pymcs_density():
    with pm.Model() as model:
        pm.Beta("a", 2, 3), pm.Cauchy("b", 1, 2), pm.Exponential("c", 3), pm.Gamma("d", 2, 3)
        pm.Gumbel("e", 1, 2), pm.HalfCauchy("f", 2), pm.HalfNormal("g", 2), pm.Laplace("h", 1, 2)
        pm.InverseGamma("i", 3, 2), pm.Logistic("j", 1, 2), pm.LogNormal("k", 1, 2)
        pm.Normal("l", 1, tau=2), pm.Pareto("m", 3, 0.2), pm.StudentT("n", 4, mu=1, sigma=2)
        pm.Triangular("o", lower=0, c=1, upper=3), pm.TruncatedNormal("p", 1, 2, lower=0)
        pm.Uniform("q", -1, 3), pm.Weibull("r", 2, 3), pm.AsymmetricLaplace("s", 2, 1, 3)
        pm.ExGaussian("t", 1, 2, nu=3), pm.HalfStudentT("u", 4, 2), pm.Moyal("v", 1, 2)
        (
            pm.Rice("w", nu=3, sigma=2),
            pm.SkewNormal("x", 3, 1, 2),
            pm.SkewStudentT("y", 3, 4, mu=1, sigma=2),
        )
        pm.Wald("z", 2, 3, alpha=0.1), pm.Truncated("cut", pm.Gamma.dist(2, 3), 0.1, 2)
        pm.Truncated("far", pm.Weibull.dist(2, 0.1), lower=0.35)
    assert {families.family(rv) for rv in model.free_RVs} == set(families.PRIORS)
    for rv in model.free_RVs:
        (prior,) = families.priors_of(model, rv)
        assert prior.ppf(prior.cdf(0.4)) == pytest.approx(0.4)
        assert prior.cdf(0.40001) - prior.cdf(0.39999) == pytest.approx(2e-5 * prior.pdf(0.4))
        assert prior.logpdf(0.4) == pytest.approx(pm.logp(rv, 0.4).eval(mode="FAST_COMPILE"))


@pytest.fixture
def interpreted():
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        yield


RNG = np.random.default_rng(0)
DESIGN = np.c_[np.ones(24), RNG.normal(size=24)]
DATA = DESIGN @ [1, -0.5] + 0.3 * RNG.normal(size=24)


def assert_regression(result, expected, sigma_terms):
    assert result.converged
    np.testing.assert_allclose(result.value, [*expected.mean, *sigma_terms], rtol=1e-6)
    assert result.log_evidence == pytest.approx(expected.log_evidence, abs=1e-4)


class RootOfPrecision:
    """The distribution of sigma if sigma^-2 has this one."""

    def __init__(self, precision):
        self.precision = precision

    def support(self):
        return 0, np.inf

    def logpdf(self, sigma):
        return self.precision.logpdf(sigma**-2) + np.log(2 / sigma**3)


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize(
    ("write", "prior"),
    [
        (lambda: pm.HalfNormal("s", 2), stats.halfnorm(scale=2)),
        (lambda: pm.Exponential("s", 2), stats.expon(scale=0.5)),
        (lambda: pt.exp(pm.Normal("s", 0, 2)), stats.lognorm(2)),
        (lambda: pm.HalfStudentT("s", 1, 3), stats.halfcauchy(scale=3)),
        (lambda: pm.Gamma("s", 1e-3, 1e-3) ** -0.5, RootOfPrecision(stats.gamma(1e-3, scale=1e3))),
    ],
    ids=["HalfNormal", "Exponential", "logarithm", "HalfStudentT", "vague precision"],
)
def test_an_ordinary_regression(write, prior):
    with pm.Model():
        a, b, sigma = pm.Normal("a"), pm.Normal("b"), write()
        pm.Normal("y", a + b * DESIGN[:, 1], sigma, observed=DATA)
        problem = pmp.InverseProblem.from_model(qoi=pt.stack([a, b, sigma, sigma**2 + b]))
    expected = linear_regression(DESIGN, DATA, [prior])
    terms = [*expected.sigma, *(expected.variance + expected.mean[1])]
    assert problem.parameter_names == ["a", "b"]
    assert_regression(problem.posterior_mean(), expected, terms)


@pytest.mark.usefixtures("interpreted")
def test_groups_with_levels_of_their_own_and_known_weights():
    groups, weights = np.arange(24) % 2, np.linspace(1, 2, 24)
    with pm.Model() as model:
        x, sigma = pm.Normal("x", shape=2), pm.HalfNormal("sigma", [1, 2])
        pm.Normal("y", DESIGN @ x, pm.Data("weights", weights) * sigma[groups], observed=DATA)
        problem = pmp.InverseProblem.from_model(qoi=[x, sigma])
    with pytest.raises(ValueError, match="not a product"):
        pmp.InverseProblem.from_model(model, qoi=x[0] / sigma[0])
    model.set_data("weights", 0 * weights)
    priors = [stats.halfnorm(), stats.halfnorm(scale=2)]
    expected = linear_regression(DESIGN, DATA, priors, groups, weights)
    with pytest.warns(UserWarning, match=r"changed \['weights'\]"):
        assert_regression(problem.posterior_mean(), expected, expected.sigma)


@pytest.mark.usefixtures("interpreted")
def test_an_unknown_level_beside_a_known_covariance():
    with pm.Model():
        x, sigma = pm.Normal("x", 0, 2**0.5, shape=2), pm.HalfNormal("sigma")
        pm.MvNormal("zeros", x, 2 * np.eye(2), observed=[0, 0])  # so that x is standard normal
        pm.Normal("y", DESIGN @ x, sigma, observed=DATA)
        result = pmp.InverseProblem.from_model(qoi=[x, sigma]).posterior_mean()
    expected = linear_regression(DESIGN, DATA, [stats.halfnorm()])
    evidence = expected.log_evidence + 2 * stats.norm.logpdf(0, 0, 2)
    assert_regression(result, expected._replace(log_evidence=evidence), expected.sigma)


@pytest.mark.usefixtures("interpreted")
def test_a_model_of_pymc_dims_before_and_after_an_intervention():
    with pm.Model(coords={"term": ["one", "slope"], "row": range(12), "run": range(2)}) as model:
        design = pmd.Data("design", DESIGN.reshape(12, 2, 2), dims=("row", "run", "term"))
        x, sigma = pmd.Normal("x", dims="term"), pmd.HalfNormal("sigma")
        data = pmd.as_xtensor(DATA.reshape(12, 2).T, dims=("run", "row"))
        pmd.Normal("y", design.dot(x), sigma, observed=data, dims=("run", "row"))
    problem = pmp.InverseProblem.from_model(model, qoi=[x, "sigma"])
    expected = linear_regression(DESIGN, DATA, [stats.halfnorm()])
    assert problem.parameter_names == ["x[one]", "x[slope]"]
    assert_regression(problem.posterior_mean(), expected, expected.sigma)

    fixed = pmp.InverseProblem.from_model(pm.do(model, {"sigma": 0.3}), qoi="x").posterior_mean()
    exact = np.linalg.solve(DESIGN.T @ DESIGN + 0.09 * np.eye(2), DESIGN.T @ DATA)
    np.testing.assert_allclose(fixed.value, exact, rtol=1e-6)


@pytest.mark.usefixtures("interpreted")
def test_variables_that_nothing_reads_are_left_out():
    with pm.Model() as model:
        x, dose = pm.Normal("x"), pm.Poisson("dose", 3)
        observe(x * pm.Deterministic("effect", dose / 2))
    problem = pmp.InverseProblem.from_model(pm.do(model, {"effect": 1.0}), qoi="x")
    assert problem.parameter_names == ["x"]
    assert problem.posterior_mean().value == pytest.approx(1)


def observe(mean, sigma=1):
    return pm.Normal("y", mean, sigma, observed=[1.0, 2.0])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: None, "no observed"),
        (lambda x: (observe(x), pm.Potential("p", -x)), "potential 'p'"),
        (lambda x: observe(x, pt.exp(x)), r"mean and the noise depend on \['x'\]"),
        (lambda x: observe(0, pt.exp(x)), "nothing to integrate"),
        (lambda x: observe(x, abs(pm.Normal("s"))), "rises and falls"),
        (lambda x: observe(x, pm.Normal("s", -5)), "not positive"),
        (lambda x: observe(x, pm.HalfNormal("s", shape=2).sum()), "common factor"),
        (lambda x: observe(x, pm.HalfNormal("s") + np.array([1, 2])), "common factor"),
        (lambda x: observe(pm.Flat("z")), "'z' is flat"),
        (lambda x: observe(pm.ZeroSumNormal("z", shape=2)[0]), "independent"),
        (lambda x: observe(pm.Normal("z", shape=2, transform=transforms.ordered)), "'ordered'"),
        (lambda x: observe(pm.Normal("z", transform=transforms.log)), "pm.Truncated"),
        (lambda x: observe(x * pm.Minibatch(np.ones(9), batch_size=2)), "Minibatch"),
        (lambda x: observe(pm.Normal("z", x)), "non-centred"),
        (lambda x: observe(pm.Poisson("n", 3)), "'n' is poisson"),
        (lambda x: observe(x + pm.Normal.dist()), "random numbers"),
        (lambda x: pm.Poisson("y", pt.exp(x), observed=1), "'y' is poisson"),
    ],
)
def test_a_model_it_cannot_handle_is_told_why(build, message):
    with pm.Model() as model:
        build(pm.Normal("x"))
    with pytest.raises(ValueError, match=message):
        pmp.InverseProblem.from_model(model)


def test_the_surrogate_is_a_differentiable_part_of_a_model():
    def forward(x):
        return np.c_[np.exp(x[:, 0]) * np.log(x[:, 1]), np.sin(x[:, 0] * x[:, 2])]

    priors = [stats.uniform(-1, 2), stats.gamma(3), stats.norm(0, 0.5)]
    surrogate = pmp.InverseProblem(forward, priors, sigma=1).surrogate(atol=1e-7)
    with pm.Model() as model:
        x = pm.Flat("x", shape=3)
        pm.Normal("y", surrogate(x), 1, observed=[1, 0])
    # At the centre most basis functions are zero, which is where a product's gradient can fail.
    gradient = model.compile_dlogp(mode="FAST_COMPILE")
    for point in np.array([[0.3, 2.0, -0.4], [0.0, priors[1].median(), 0.0]]):
        up, down = (
            stats.norm.logpdf(forward(point + step * np.eye(3)), [1, 0]).sum(axis=1)
            for step in (1e-5, -1e-5)
        )
        np.testing.assert_allclose(gradient({"x": point}), (up - down) / 2e-5, atol=1e-5)
    batch = np.array([[0.3, 2.0, -0.4], [-0.5, 4.0, 0.2]])
    values = surrogate(pt.as_tensor(batch)).eval(mode="FAST_COMPILE")
    np.testing.assert_allclose(values, forward(batch), atol=1e-6)
