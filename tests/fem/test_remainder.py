"""The default noise is measured where the data put the parameters, and follows `pm.set_data`."""

import cloudpickle
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import optimize, stats

import pymc_probnum as pmp
from pymc_probnum.remainder.prior import Prior
from tests.fem.helpers import PYTHON, function, unit_basis

X = np.linspace(0.05, 0.95, 15)


def rod(theta):
    """`-(a u')' = 1`, with `a = exp(theta[0] + theta[1] x)`."""
    terms = {"coefficient": lambda x: pt.exp(theta[0] + theta[1] * x[0]), "source": 1}
    return pmp.Diffusion(unit_basis("LineP1", 5), points=X, **terms)


def exact_rod(theta):
    level, slope = theta
    resistance = lambda x: -np.expm1(-slope * x) / slope  # noqa: E731
    moment = lambda x: (resistance(x) - x * np.exp(-slope * x)) / slope  # noqa: E731
    return np.exp(-level) * (moment(1) / resistance(1) * resistance(X) - moment(X))


def log_density(model):
    return model.compile_fn(model.logp(), mode=PYTHON, point_fn=False)


def deviance(logp, truth):
    """Twice the log-density's fall from its peak to the truth: near 0 for noise-free data."""
    peak = optimize.minimize(lambda x: -logp(x), truth, method="Nelder-Mead", tol=1e-5)
    return 2 * (-peak.fun - logp(truth))


def rod_model(truth, prior_sd=1.0):
    with pm.Model() as model:
        theta = pm.Normal("theta", 0, pm.Data("prior_sd", prior_sd), shape=2)
        data = exact_rod(truth)
        sigma = pm.Data("sigma", 1e-3 * data.std())
        pmp.InflatedNormal("y", rod(theta), sigma=sigma, observed=pm.Data("data", data))
    return model


@pytest.mark.parametrize(("truth", "prior_sd"), [([-2.0, 5.5], 1), ([0.4, -0.6], 10)])
def test_a_truth_in_the_tails_or_under_a_vague_prior_is_held(truth, prior_sd):
    logp = log_density(rod_model(truth, prior_sd))
    assert deviance(logp, truth) < 2
    assert logp(truth) - logp(np.add(truth, [0.01, 0])) > 3  # and sharply


@pytest.mark.parametrize("element", ["TetP1", "TetP2"])
def test_the_checks_own_error_does_not_bias_a_coarse_3d_mesh(element):
    points, truth = np.random.default_rng(25).uniform(0.05, 0.95, (3, 25)), np.array([2, -1.7, 2.7])
    data = np.exp(truth @ points)
    with pm.Model() as model:
        k = pm.Normal("k", [2, -1.5, 2.5], 0.4)
        terms = {"reaction": k @ k, "dirichlet": lambda x: pt.exp(k @ x), "points": points}
        forward = pmp.Diffusion(unit_basis(element, 3), **terms)
        pmp.InflatedNormal("y", forward, sigma=1e-4 * data.std(), observed=data)
    logp = log_density(model)
    assert deviance(logp, truth) < 3
    assert logp(truth) - logp(np.add(truth, [0.01, 0, 0])) > 3


def test_a_sampled_solution_holds_a_truth_that_lies_beyond_its_draws():
    """It has no data to say where the error should be measured."""
    theta, truth = pm.Normal.dist(shape=2), np.array([1.0, 5.0])
    outputs = rod(theta).randomised(pmp.LocalErrorNoise())
    mean, loadings, spread = function([theta], [*vars(outputs).values()])(truth)
    error, cov = exact_rod(truth) - mean, loadings.T @ loadings + np.diag(spread**2)
    assert error @ np.linalg.solve(cov, error) < stats.chi2.ppf(0.95, len(X))


def test_data_that_come_by_pm_observe_give_the_density_of_an_observed_model():
    truth = np.array([-2.0, 5.5])
    data = exact_rod(truth)
    with pm.Model() as model:
        theta = pm.Normal("theta", 0, pm.Data("prior_sd", 1.0), shape=2)
        pmp.InflatedNormal("y", rod(theta), sigma=1e-3 * data.std())
    logp = log_density(pm.observe(model, {"y": data}))
    assert deviance(logp, truth) < 2
    assert logp(truth) == pytest.approx(log_density(rod_model(truth))(truth))


def test_runs_that_all_but_overflow_in_a_vague_priors_tails_are_left_out():
    rate, times = pm.LogNormal.dist(0, 6), np.arange(1, 9)
    euler = pmp.Simulator(lambda n: (1 - rate / n) ** (n * times), resolution=4)
    outputs = euler.randomised(pmp.LocalErrorNoise())
    mean, loadings, spread = function([rate], [outputs.mean, outputs.loadings, outputs.spread])(0.5)
    sd = np.sqrt((loadings**2).sum(axis=0) + spread**2)
    assert (abs(mean - np.exp(-0.5 * times)) < 3 * sd).all() and sd.max() < 0.01


@pytest.mark.slow
def test_new_observations_are_followed_by_a_function_that_is_compiled_already():
    model, truth = rod_model([0.4, -0.6]), np.array([1.0, 2.5])
    logp = model.compile_fn(model.logp(), point_fn=False)
    before = logp(truth)
    data = exact_rod(truth)
    pm.set_data({"data": data, "sigma": 1e-3 * data.std()}, model)
    assert deviance(logp, truth) < 2
    assert log_density(cloudpickle.loads(cloudpickle.dumps(model)))(truth) == pytest.approx(
        logp(truth)
    )
    data = exact_rod([0.4, -0.6])
    pm.set_data({"data": data, "sigma": 1e-3 * data.std()}, model)
    assert logp(truth) == before


def wall(depth, contrast, flux=1.0):
    return flux * (np.minimum(X, depth) + (X - depth).clip(0) / contrast)


def wall_model(likelihood=True):
    with pm.Model() as model:
        depth, flux = pm.Data("depth", 0.37), pm.Data("flux", 1.0)
        k = pm.Normal("k", -3, 1, shape=1)
        forward = pmp.Diffusion(
            unit_basis("LineP1", 3),
            coefficient=lambda x: pt.where(x[0] < depth, 1, pt.exp(k[0])),
            neumann={"right": flux},
            points=X,
        )
        if likelihood:
            data = pm.Data("data", wall(0.37, 0.05))
            pmp.InflatedNormal("y", forward, sigma=0.005, observed=data)
        else:
            pmp.RandomSolution("z", forward)
    return model


def test_a_jump_that_data_move_off_its_cut_is_refused():
    model = wall_model()
    pm.set_data({"depth": 0.55, "data": wall(0.55, 0.05)}, model)
    with pytest.raises(ValueError, match=r"`depth`.* have changed.*Build the model again"):
        log_density(model)(np.log([0.05]))


def test_a_jump_that_data_move_a_little_widens_the_noise():
    model = wall_model()
    pm.set_data({"depth": 0.372, "data": wall(0.372, 0.05)}, model)
    assert deviance(log_density(model), np.log([0.05])) < 2


def test_sampled_noise_follows_harmless_data_and_refuses_a_moved_jump():
    model = wall_model(likelihood=False)
    solution = function([model["k"], model["z_noise"]], model["z"])
    point = np.log([0.05]), np.ones(model["z_noise"].type.shape)
    pm.set_data({"flux": 3.0}, model)
    np.testing.assert_allclose(solution(*point), wall(0.37, 0.05, 3), rtol=1e-5)
    pm.set_data({"depth": 0.55}, model)
    with pytest.raises(ValueError, match="Build the model again"):
        solution(*point)


def test_data_that_change_the_outputs_shape_are_refused():
    with pm.Model() as model:
        rate, times = pm.Normal("rate", 1, 0.2), pm.Data("times", X)
        euler = pmp.Simulator(lambda n: (1 - rate * times / n) ** n, resolution=8, order=1)
        pmp.InflatedNormal("y", euler, sigma=0.01, observed=pm.Data("data", np.exp(-X)))
        pm.set_data({"times": X[1:], "data": np.exp(-X[1:])})
    with pytest.raises(ValueError, match=r"outputs' shape.*Build the model again"):
        log_density(model)(1.0)


def test_a_jump_whose_place_is_a_parameter_is_held():
    with pm.Model() as model:
        depth = pm.Normal("depth", 0.5, 0.2, shape=1)
        forward = pmp.Diffusion(
            unit_basis("LineP1", 4),
            coefficient=lambda x: pt.where(x[0] < depth[0], 1, 0.05),
            neumann={"right": 1},
            points=X,
        )
        pmp.InflatedNormal("y", forward, sigma=0.005, observed=wall(0.43, 0.05))
    grid, logp = np.linspace(0.38, 0.48, 501), log_density(model)
    weights = np.exp([logp([x]) for x in grid])
    mean = np.average(grid, weights=weights)
    sd = np.sqrt(np.average((grid - mean) ** 2, weights=weights))
    assert abs(mean - 0.43) < 2 * sd < 0.02


@pytest.mark.slow
def test_the_remainder_of_a_large_mesh_is_measured():
    points = np.random.default_rng(0).uniform(size=(2, 12))
    u = lambda x: np.sin(40 * x[0]) * np.exp(40 * (x[1] - 1))  # noqa: E731
    points[1] = 1 - points[1] / 20
    forward = pmp.Diffusion(unit_basis("TriP1", 180), dirichlet=u, points=points)
    outputs = forward.randomised(pmp.LocalErrorNoise())
    mean, loadings, spread = function([], [outputs.mean, outputs.loadings, outputs.spread])()
    error, cov = u(points) - mean, loadings.T @ loadings + np.diag(spread**2)
    assert error @ np.linalg.solve(cov, error) < stats.chi2.ppf(0.95, 12)
    assert np.trace(cov) < 3**2 * error @ error


def test_draws_skip_failed_solves_and_need_no_proper_prior():
    a, flat = pm.Normal.dist(), pm.Flat.dist()
    (values,) = Prior(pt.log(a), {}).draws(24)([a])
    assert len(values) > 16 and (values > 0).all()
    assert Prior(flat, {}).draws(24)([flat])[0].std() > 0.3


def test_draws_with_no_data_also_lie_near_a_vague_priors_centre():
    a = pm.Normal.dist(0, 100, shape=4)
    (values,) = Prior(pt.exp(a / 10), {}).draws_all_over(24)([a])
    radii = np.linalg.norm(values, axis=1)
    assert (radii < 40).sum() >= 3 and (radii > 300).sum() >= 3


def test_draws_reach_the_tails_but_keep_within_a_priors_bounds():
    a, b, share = pm.Normal.dist(), pm.LogNormal.dist(), pm.Uniform.dist(2, 3)
    a, b, share = Prior(a + b + share, {}).draws(128)([a, b, share])
    assert a.std() > 1.25 and np.log(b).std() > 1.25
    assert np.abs(share - 2.5).max() < 0.5


def test_a_prior_in_which_every_solve_fails_needs_a_starting_point():
    def forward(**start):
        a = pm.Normal(f"a{len(start)}", -10, **start)
        return pmp.Diffusion(unit_basis("LineP1", 4), coefficient=a, source=2, points=X)

    with pm.Model() as model:
        mean = forward(initval=1.0).randomised(pmp.LocalErrorNoise()).mean
        with pytest.raises(ValueError, match="fails at every draw"):
            pmp.RandomSolution("z", forward())
    np.testing.assert_allclose(function([model["a1"]], mean)(1.0), X * (1 - X))
