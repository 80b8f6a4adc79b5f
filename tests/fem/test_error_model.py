from functools import partial

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import skfem
from pytensor.graph import vectorize_graph
from scipy import stats
from skfem.models import laplace, unit_load

import pymc_probnum as pmp
from pymc_probnum.fem.random_mesh import random_vertices
from pymc_probnum.noise.low_rank import LowRankGaussian
from tests.fem.helpers import assert_gradient, draw, function, grid, slope, unit_basis, value

POINTS = grid([0.15, 0.45, 0.8])
ZERO_MEAN = partial(pmp.LocalErrorNoise, centred=False)


def plate(theta=(0.3, -0.5), n=4, element="TriP1", points=POINTS):
    return pmp.Diffusion(
        unit_basis(element, n),
        coefficient=lambda x: pt.exp(theta[0] + theta[1] * pt.sin(3 * x[0])),
        source=10,
        points=points,
    )


def decay(rate=0.5, **fineness):
    times = np.array([0.5, 1.0, 2.0])
    return pmp.Simulator(lambda n: 2 * (1 - rate * times / n) ** n, order=1, **fineness)


def rod(theta=(0.3, -0.5), **arguments):
    defaults = {"times": [0.1, 0.05, 0.3, 0.33], "method": pmp.ImplicitEuler(step=0.05)}
    return pmp.Heat(
        unit_basis("LineP1", 4),
        coefficient=pt.exp(theta[0] - 1),
        initial=lambda x: np.sin(np.pi * x[0]) * (2 + theta[1]),
        points=[0.2, 0.45, 0.6, 0.9],
        **defaults | arguments,
    )


def moments(forward, noise):
    """The mean and the loadings of a perturbed solution that is affine in its normals."""
    (n,) = forward.noise_shape(noise)
    normals = pt.dvector(shape=(n,))
    solutions = vectorize_graph(
        forward.perturbed(noise, normals), {normals: pt.constant(np.eye(n + 1, n))}
    )
    *shifted, mean = value(solutions)
    return mean, np.array(shifted) - mean


@pytest.mark.parametrize("rank", [0, 1, 4, 41])
def test_log_terms_are_the_conditional_densities(rank):
    at = np.random.default_rng(rank).normal(size=(rank + 3, 5))
    x = pt.dvector()
    rows = x.reshape(at.shape)
    terms = LowRankGaussian(rows[1], rows[3:], pt.exp(rows[2] / 2)).log_terms(rows[0], 0)
    cov = at[3:].T @ at[3:] + np.diag(np.exp(at[2]))
    joint = [
        stats.multivariate_normal(at[1, :n], cov[:n, :n]).logpdf(at[0, :n]) for n in range(1, 6)
    ]
    np.testing.assert_allclose(function([x], terms)(at.ravel()).cumsum(), joint)
    assert_gradient(terms, x, at.ravel())


CASES = {
    "diffusion": (plate, pmp.LocalErrorNoise(), None),
    "quadratic": (lambda: plate(element="Quad2"), pmp.LocalErrorNoise(2, centred=True), None),
    "zero-mean": (plate, ZERO_MEAN(), None),
    "picked": (plate, pmp.LocalErrorNoise(), lambda u: 3 * u[::2]),
    "differences": (plate, pmp.LocalErrorNoise(), pt.diff),
    "repeated": (plate, pmp.LocalErrorNoise(), lambda u: u[[0, 0, 1]]),
    "additive": (plate, pmp.AdditiveNoise(0.5), None),
    "correlated": (plate, pmp.AdditiveNoise(0.5, cov=np.eye(9) + 1), None),
    "simulator": (lambda: decay(resolution=4), pmp.LocalErrorNoise(), None),
    "heat": (rod, pmp.LocalErrorNoise(), None),
    "heat, zero-mean": (rod, ZERO_MEAN(), None),
    "heat, additive": (rod, pmp.AdditiveNoise(1), lambda u: u[1:]),
}


@pytest.mark.parametrize(("make", "noise", "observe"), CASES.values(), ids=CASES)
def test_inflated_normal_is_the_marginal_of_the_random_solution(make, noise, observe):
    forward = make()
    mean, loadings = moments(forward, noise)
    x = pt.tensor(shape=mean.shape)
    measure = function([x], forward.measured(x, observe))
    mean, loadings = measure(mean), np.array([measure(row).ravel() for row in loadings])
    data = mean + 0.02 * np.random.default_rng(0).normal(size=mean.shape)
    data.flat[1] = np.nan
    seen = ~np.isnan(data.ravel())
    cov = (loadings.T @ loadings + 0.01**2 * np.eye(mean.size))[seen][:, seen]
    expected = stats.multivariate_normal(mean.ravel()[seen], cov).logpdf(data.ravel()[seen])
    rv = pmp.InflatedNormal.dist(forward, sigma=0.01, noise=noise, observe=observe)
    terms = value(pm.logp(rv, data))
    assert terms.flat[1] == 0
    assert terms.sum() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("make", "noise"),
    [
        (plate, pmp.LocalErrorNoise),
        (plate, ZERO_MEAN),
        (plate, pmp.AdditiveNoise),
        (plate, pmp.RandomMesh),
        (lambda theta: decay(theta[0] - theta[1], resolution=4), pmp.LocalErrorNoise),
        (rod, pmp.LocalErrorNoise),
        (rod, ZERO_MEAN),
        (rod, pmp.AdditiveNoise),
    ],
)
def test_the_marginal_has_the_right_gradient_and_is_deterministic_at_scale_zero(make, noise):
    theta = pt.dvector()
    forward, at = make(theta), np.array([0.3, -0.5, 0.8, 0.02])
    is_centred = noise is pmp.LocalErrorNoise
    centre = forward.for_unknown_sigma().randomised(noise()).mean if is_centred else forward.solve()
    solution = function([theta], centre)(at)
    data = 1.05 * solution
    data.flat[0] = np.nan
    rv = pmp.InflatedNormal.dist(forward, sigma=theta[3], noise=noise(theta[2]), observe=pt.log)
    terms = pm.logp(rv, np.log(data))
    assert_gradient(terms, theta, at, rtol=1e-5)
    both = function([theta], [terms.sum(), pt.grad(terms.sum(), theta)])
    expected = np.nansum(stats.norm(np.log(solution), 0.02).logpdf(np.log(data)))
    assert both([0.3, -0.5, 0, 0.02])[0] == pytest.approx(expected)
    for scale, sigma in (0, 1e-12), (1e-12, 1e6), (1 if noise is pmp.RandomMesh else 1e3, 1e-4):
        assert np.isfinite(both([0.3, -0.5, scale, sigma])[1]).all()
    assert both([np.nan, -0.5, 1, 0.02])[0] == -np.inf


def test_an_error_of_exactly_zero_has_a_finite_gradient():
    a = pt.dscalar()
    forward = pmp.Diffusion(unit_basis("LineP1", 2), coefficient=lambda x: a, points=[0, 0.5])
    logp = pm.logp(pmp.InflatedNormal.dist(forward, sigma=0.1), np.ones(2)).sum()
    assert function([a], pt.grad(logp, a))(2.0) == 0


@pytest.mark.parametrize("element", ["TriP1", "Quad1", "TriP2"])
def test_the_estimated_error_is_close_to_the_true_one(element):
    points = np.random.default_rng(0).uniform(size=(2, 50))
    forward = plate(n=8, element=element, points=points)
    error = value(plate(n=48, element="Quad2", points=points).solve() - forward.solve())
    outputs = forward.randomised(ZERO_MEAN())
    missed = error - value(outputs.loadings[0])
    assert np.linalg.norm(missed) < 0.3 * np.linalg.norm(error)
    assert 0.3 < np.linalg.norm(missed) / np.linalg.norm(value(outputs.spread)) < 2


@pytest.mark.parametrize("term", ["coefficient", "source"])
def test_the_noise_holds_the_error_of_a_jump_wherever_it_lies_in_an_element(term):
    x, sigma = POINTS[1, :3], 1e-6
    for edge in np.arange(0.13, 0.87, 0.08).round(2):
        terms = {"source": 1, term: lambda x, edge=edge: np.where(x[0] < edge, 1, 4)}
        exact = pmp.Diffusion(unit_basis("LineP2", 100), points=x, **terms).solve()
        forward = pmp.Diffusion(unit_basis("LineP1", 8), points=x, **terms)
        mean, loadings = moments(forward, pmp.LocalErrorNoise())
        error, cov = value(exact) - mean, loadings.T @ loadings + sigma**2 * np.eye(3)
        assert error @ np.linalg.solve(cov, error) < stats.chi2.ppf(0.95, 3)
        assert np.trace(cov) < 25 * (error @ error + 3 * sigma**2)


@pytest.mark.parametrize(("make", "times"), [(plate, None), (rod, [0.3, 0.1])])
def test_conditioned_draws_have_the_conditional_moments(make, times):
    forward, noise = make(), pmp.LocalErrorNoise()
    mean, loadings = moments(forward, noise)
    data = mean + loadings[0] + loadings[-1]
    data.flat[0] = np.nan
    flat = loadings.reshape(len(loadings), -1)
    cov = flat.T @ flat
    gain = cov[:, 1:] @ np.linalg.inv(cov[1:, 1:] + 0.01**2 * np.eye(len(cov) - 1))
    centre = mean + (gain @ (data - mean).ravel()[1:]).reshape(mean.shape)
    sd = np.sqrt(np.diag(cov - gain @ cov[1:])).reshape(mean.shape)
    rows = [2, 0] if times else slice(None)
    given = forward.conditioned(noise, pt.constant(data), pt.constant(0.01), None, times)
    scores = (pm.draw(given, 300, random_seed=0, mode="FAST_COMPILE") - centre[rows]) / sd[rows]
    np.testing.assert_allclose(scores.mean(axis=0), 0, atol=0.2)
    np.testing.assert_allclose(scores.std(axis=0), 1, atol=0.15)


@pytest.mark.parametrize("element", ["LineP1", "TriP1", "TriP2", "Quad1", "TetP1"])
def test_a_random_mesh_gives_scikit_fems_solution_on_that_mesh(element):
    basis, noise, rng = unit_basis(element, 4), pmp.RandomMesh(), np.random.default_rng(0)
    points = np.c_[rng.uniform(size=(basis.mesh.dim(), 12)), basis.mesh.p[:, :4]]
    forward = pmp.Diffusion(basis, source=1, points=points)
    normals = pt.constant(3 * rng.normal(size=forward.noise_shape(noise)))
    vertices = value(random_vertices(basis.mesh, noise, normals))
    moved = skfem.Basis(type(basis.mesh)(vertices, basis.mesh.t), basis.elem)
    system = skfem.condense(laplace.assemble(moved), unit_load.assemble(moved), D=moved.get_dofs())
    expected = moved.probes(points) @ skfem.solve(*system)
    np.testing.assert_allclose(value(forward.perturbed(noise, normals)), expected, atol=1e-9)
    assert np.abs(expected - value(forward.solve())).max() > 1e-4


@pytest.mark.parametrize("element", ["TriP1", "Quad1"])
def test_a_random_mesh_is_differentiable_in_its_vertices_and_keeps_every_term(element):
    basis = unit_basis(element, 3)
    forward = pmp.Diffusion(
        basis,
        coefficient=lambda x: np.exp(x[0] * x[1]),
        source=np.arange(basis.nelems),
        reaction=2,
        dirichlet={"left": 1},
        robin=(1, 2),
        point_sources=([0.4, 0.5], 3),
        points=POINTS,
        functionals=[lambda x: x[1]],
    )
    normals = pt.dvector()
    solution = forward.perturbed(pmp.RandomMesh(), normals.reshape((2, 4)))
    assert_gradient(solution, normals, np.linspace(-1, 1, 8))
    np.testing.assert_allclose(function([normals], solution)(np.zeros(8)), value(forward.solve()))


@pytest.mark.parametrize("noise", [ZERO_MEAN(), pmp.AdditiveNoise(1), pmp.RandomMesh()])
def test_randomised_elements_keep_their_order(noise):
    x, sizes, errors = np.random.default_rng(0).uniform(size=200), [8, 16, 32, 64], []
    for n in sizes:
        forward = pmp.Diffusion(unit_basis("LineP1", n), source=lambda x: 6 * x[0], points=x)
        ensemble = pmp.RandomSolution.dist(forward, noise=noise, size=200)
        draws = draw(ensemble)
        errors.append(np.sqrt(np.mean((draws - (x - x**3)) ** 2)))
    assert -slope(sizes, errors) == pytest.approx(2, abs=0.15)


def test_a_simulator_is_corrected_by_richardsons_rule():
    exact = 2 * np.exp(-0.5 * np.array([0.5, 1.0, 2.0]))
    forward = decay(resolution=16)
    corrected, _ = moments(forward, pmp.LocalErrorNoise(centred=True))
    assert np.all(np.abs(corrected - exact) < 0.02 * np.abs(value(forward.solve()) - exact))
    np.testing.assert_allclose(value(forward.refined().solve()), corrected)
    parabola = pmp.Simulator(lambda h: 1 + h + h**2, order=1, step=0.5)
    assert value(parabola.refined().refined().solve()) == pytest.approx(1)


def test_a_simulators_quantities_keep_their_own_units():
    units = np.array([1, 1e6])
    forward = pmp.Simulator(lambda n: np.outer([1, 2, 3], units) / n, order=1, resolution=4)
    spread = value(forward.randomised(pmp.LocalErrorNoise()).spread)
    np.testing.assert_allclose(spread[:, 1], 1e6 * spread[:, 0])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: decay(), "either `resolution`"),
        (lambda: decay(resolution=0.1), "whole number"),
        (lambda: decay(step=-1), "positive"),
        (lambda: pmp.Simulator(pt.ones(3), order=1, step=1), "function itself"),
        (lambda: pmp.Simulator(pt.ones, order=1, resolution=3).refined(), "when refined"),
        (lambda: decay(resolution=2).noise_shape(pmp.RandomMesh()), "cannot randomise"),
        (lambda: plate().noise_shape(pmp.RandomSteps()), "cannot randomise"),
        (lambda: rod().noise_shape(pmp.RandomSteps()), "cannot randomise"),
        (lambda: plate().noise_shape(pmp.AdditiveNoise([1, 2])), "one for each output"),
        (lambda: plate().noise_shape(pmp.LocalErrorNoise([1, 2])), "one number"),
        (lambda: pmp.RandomMesh(exponent=0.5), "at least 1"),
    ],
)
def test_misuse_raises(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()
