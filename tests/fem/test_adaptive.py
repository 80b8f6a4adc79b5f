"""The centred noise and `finer`, against exact solutions that a coarse mesh cannot follow."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import skfem
from scipy import stats

import pymc_probnum as pmp
from pymc_probnum.fem.adaptive.simplices import Simplices
from tests.fem.helpers import assert_gradient, function, unit_basis, value

POINTS = np.random.default_rng(0).uniform(0.05, 0.95, (3, 12))
CENTRE = np.array([[0.47], [0.54], [0.5]])
NOISE = pmp.LocalErrorNoise()


def given_on_the_boundary(basis, u, size, points, **terms):
    return pmp.Diffusion(basis, dirichlet=lambda x: size * u(x), points=points, **terms), u(points)


def well(size, element="TriP1", n=6, gap=0.005):
    basis = unit_basis(element, n)
    site = CENTRE[: basis.mesh.dim()]

    def u(x):
        r = np.linalg.norm(x - site, axis=0)
        return -np.log(r) / (2 * np.pi) if len(x) == 2 else 1 / (4 * np.pi * r)

    points = np.c_[POINTS[: len(site)], site + gap]
    return given_on_the_boundary(basis, u, size, points, point_sources=(site, size))


def disc(size, contrast=0.01, radius=0.27):
    def squared(x):
        return ((x - CENTRE[:2]) ** 2).sum(axis=0) / radius**2

    def u(x):
        return (x[0] - CENTRE[0]) * (1 + (1 - contrast) / (1 + contrast) / squared(x).clip(1))

    terms = {"coefficient": lambda x: np.where(squared(x) < 1, contrast, 1)}
    return given_on_the_boundary(unit_basis("Quad1", 6), u, size, POINTS[:2], **terms)


def chequerboard(size, centre=0.5, contrast=100):
    """Kellogg's solution."""
    power = 4 / np.pi * np.arctan(contrast**-0.5)

    def u(x):
        half, angle = np.divmod(np.arctan2(*(x - centre)[::-1]), np.pi)
        high = np.cos(power * (angle - np.pi / 4)) / np.cos(power * np.pi / 4)
        low = np.sin(power * (3 * np.pi / 4 - angle)) / np.sin(power * np.pi / 4)
        radial = np.linalg.norm(x - centre, axis=0) ** power
        return (-1) ** np.abs(half) * radial * np.where(angle < np.pi / 2, high, low)

    terms = {"coefficient": lambda x: np.where((x - centre).prod(axis=0) > 0, contrast, 1)}
    return given_on_the_boundary(unit_basis("TriP1", 4), u, size, POINTS[:2], **terms)


def corner(size):
    def u(x):
        angle = (np.arctan2(x[1], x[0]) - np.pi / 4) % (2 * np.pi) - np.pi / 4
        return np.linalg.norm(x, axis=0) ** (2 / 3) * np.sin(2 * angle / 3)

    basis = skfem.Basis(skfem.MeshTri.init_lshaped().refined(2), skfem.ElementTriP1())
    return given_on_the_boundary(basis, u, size, POINTS[:2] * [[-1], [1]])


def layer(size):
    points = np.geomspace(0.001, 0.1, 12)[None]
    u = lambda x: np.exp(-200 * x[0])  # noqa: E731
    return given_on_the_boundary(unit_basis("LineP1", 8), u, size, points, reaction=200**2)


def quenched(size):
    times, x, k = np.array([0.013, 0.04, 0.1]), POINTS[0, :4], np.pi * np.arange(1, 99, 2)
    method = pmp.ImplicitMidpoint(step=0.02)
    rod = pmp.Heat(unit_basis("LineP1", 6), initial=size, times=times, points=x, method=method)
    return rod, np.exp(-np.outer(times, k**2)) * 4 / k @ np.sin(np.outer(k, x))


def pulse(size):
    """It starts and ends within one step."""
    times = np.array([0.1, 0.2, 0.5])
    tank = pmp.Heat(
        unit_basis("LineP1", 2),
        initial=0,
        neumann=0,
        reaction=2,
        source=lambda x, t: size * ((t > 0.123) & (t < 0.131)),
        times=times,
        points=0.3,
        method=pmp.ImplicitEuler(step=0.1),
    )
    since = np.exp(-2 * (times[:, None] - [0.123, 0.131]).clip(0))
    return tank, np.diff(since) / 2


def speck(size, centre=0.437):
    """A smooth heater, a five-hundredth of an element wide."""
    x = POINTS[0]
    heater = lambda x: size * (1 + stats.norm.pdf(x[0], centre, 5e-4))  # noqa: E731
    exact = x * (1 - x) / 2 + np.minimum(x, centre) * (1 - np.maximum(x, centre))
    return pmp.Diffusion(unit_basis("LineP1", 4), source=heater, points=x), exact


def flash(size, width=1.5e-3):
    """A smooth pulse, between the ends of the steps and of their halves and thirds."""
    times = np.array([0.1, 0.2, 0.5])
    terms = {"initial": 0, "neumann": 0, "reaction": 2, "times": times, "points": 0.3}
    tank = pmp.Heat(
        unit_basis("LineP1", 2),
        source=lambda x, t: size * stats.norm.pdf(t, 0.108, width) + 0 * x[0],
        method=pmp.ImplicitEuler(step=0.1),
        **terms,
    )
    return tank, ((times > 0.108) * np.exp(2 * (0.108 - times + width**2)))[:, None]


def stepped_over():
    """The first four runs of the midpoint rule all miss the pulse."""

    def rule(n):
        x = (np.arange(n) + 0.5) / n
        return np.arange(1, 4) * (1 + stats.norm.pdf(x, 0.5, 0.003)).mean()

    return pmp.Simulator(rule, resolution=4, order=2)


def integral(size, power=0.0, rate=1.0, **options):
    """By the midpoint rule, which has order 1/2 if the power is -1/2, and 2 if it is 0."""
    ends = np.linspace(0.1, 1, 10)

    def rule(n):
        x = np.outer(ends, (np.arange(n) + 0.5) / n)
        return size * ends * (x**power if power else np.cos(rate * x)).mean(axis=1)

    exact = ends ** (power + 1) / (power + 1) if power else np.sin(rate * ends) / rate
    return pmp.Simulator(rule, **{"resolution": 4} | options), exact


MESHES = {
    "well": well,
    "well in 3-D": pytest.param(lambda size: well(size, "Hex1", 2, 0.05), marks=pytest.mark.slow),
    "disc": disc,
    "chequerboard": chequerboard,
    "cut chequerboard": pytest.param(lambda size: chequerboard(size, 0.43), marks=pytest.mark.slow),
    "corner": corner,
    "layer": layer,
    "quenched": quenched,
    "pulse": pulse,
    "speck": speck,
    "flash": pytest.param(flash, marks=pytest.mark.slow),
}
SIMULATORS = {
    "order overstated": lambda size: integral(size, -0.5, order=2),
    "order understated": lambda size: integral(size, rate=3, order=1),
    "order not stated": lambda size: integral(size, rate=3),
    "not yet asymptotic": lambda size: integral(size, rate=25, order=2, resolution=2),
}


@pytest.mark.parametrize("make", (MESHES | SIMULATORS).values(), ids=[*MESHES, *SIMULATORS])
def test_the_noise_holds_the_exact_solution_and_is_not_much_wider_than_its_error(make):
    forward, exact = make(1.0)
    outputs = forward.randomised(NOISE)
    mean, loadings, spread = function([], [outputs.mean, outputs.loadings, outputs.spread])()
    error, loadings = (exact - mean).ravel(), loadings.reshape(len(loadings), -1)
    sigma = 1e-3 * exact.std()
    cov = loadings.T @ loadings + np.diag(spread.ravel() ** 2 + sigma**2)
    assert error @ np.linalg.solve(cov, error) < stats.chi2.ppf(0.95, len(error))
    assert np.trace(cov) < 5**2 * (error @ error + len(error) * sigma**2)
    assert np.linalg.norm(error) < np.linalg.norm(exact - value(forward.solve())) / 5


@pytest.mark.slow
@pytest.mark.parametrize("make", MESHES.values(), ids=MESHES)
def test_each_finer_model_at_least_halves_the_error(make):
    forward, exact = make(1.0)
    errors = [np.linalg.norm(value(forward.solve()) - exact)]
    for _ in range(2):
        forward = forward.finer(value)
        errors.append(np.linalg.norm(value(forward.solve()) - exact))
    assert errors[2] < errors[1] / 2 < errors[0] / 4
    assert errors[2] < 0.01 * np.linalg.norm(exact)


@pytest.mark.parametrize("make", [well, pytest.param(pulse, marks=pytest.mark.slow)])
def test_a_finer_model_and_the_corrected_mean_read_the_variables(make):
    size = pt.dvector(shape=(1,))
    forward, _ = make(size[0])
    finer = forward.finer(lambda x: function([size], x)([2.0]))
    assert_gradient(finer.solve() + forward.randomised(NOISE).mean, size, np.array([1.3]))


def circle():
    mesh = skfem.MeshTri2.init_circle(2)
    return skfem.Basis(mesh, skfem.ElementTriP1())


def ring():
    side = np.linspace(-0.6, 0.6, 5)
    return skfem.Basis(
        skfem.MeshQuad1DG.init_tensor(side, side, periodic=[0]), skfem.ElementQuad1()
    )


def skewed():
    mesh = skfem.MeshQuad.init_tensor(*[np.linspace(-0.6, 0.6, 5)] * 2)
    return skfem.Basis(
        skfem.MeshQuad(mesh.p * (1 + mesh.p[::-1] / 3), mesh.t), skfem.ElementQuad2()
    )


@pytest.mark.parametrize("basis", [circle, ring, skewed])
def test_curved_periodic_and_bilinear_meshes_have_the_same_limit_as_halving(basis):
    forward = pmp.Diffusion(
        basis(),
        source=lambda x: np.exp(x[0]),
        robin=(2, 0),
        points=(POINTS[:2] - 0.5) * 0.8,
        functionals=[lambda x: x[0]],
    )
    limit = value(forward.at_level(2).refined().solve())
    np.testing.assert_allclose(value(forward.finer(value).finer(value).solve()), limit, atol=3e-5)
    np.testing.assert_allclose(value(forward.randomised(NOISE).mean), limit, atol=1e-3)


@pytest.mark.parametrize("element", ["TriP1", "Quad1", "TetP1", "Hex1"])
def test_random_refinements_stay_conforming_and_fill_the_domain(element):
    rng, simplices = np.random.default_rng(0), Simplices.of(unit_basis(element, 2).mesh)
    for _ in range(3):
        simplices = simplices.halved_at(rng.integers(simplices.n_vertices, size=2))
        edges = rng.choice(len(simplices.lengths), 5, replace=False)
        simplices = simplices.split(edges, rng.uniform(0.1, 0.9, 5))[0]
    mesh = simplices.mesh
    assert skfem.Basis(mesh, mesh.elem()).dx.sum() == pytest.approx(1)
    middles = mesh.p[:, mesh.facets[:, mesh.boundary_facets()]].mean(axis=1)
    np.testing.assert_allclose(np.abs(middles - 0.5).max(axis=0), 0.5)


@pytest.mark.parametrize("n_sensors", [pytest.param(60, marks=pytest.mark.slow), 400])
def test_the_remainder_does_not_take_the_place_of_an_unknown_sigma(n_sensors):
    points = np.random.default_rng(0).uniform(size=(2, n_sensors))

    def plate(theta, element, n):
        terms = {"coefficient": lambda x: pt.exp(theta @ np.cos(3 * x)), "source": 10}
        return pmp.Diffusion(unit_basis(element, n), points=points, **terms)

    truth = np.array([0.4, -0.6])
    exact = value(plate(truth, "Quad2", 48).solve())
    data = exact + 1e-3 * exact.std() * stats.zscore(stats.norm.rvs(size=n_sensors, random_state=0))
    theta, sigma = pm.Normal.dist(shape=2), pm.HalfNormal.dist()
    rv = pmp.InflatedNormal.dist(plate(theta, "TriP1", 8), sigma=sigma)
    logp, shares = function([theta, sigma], pm.logp(rv, data).sum()), np.linspace(0.5, 1.5, 51)
    best = shares[np.argmax([logp(truth, share * 1e-3 * exact.std()) for share in shares])]
    assert best == pytest.approx(1, abs=1 / np.sqrt(2 * n_sensors))  # one posterior sd


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: flash(1.0, 2e-5)[0], "Make the step \\d+ times shorter"),
        (lambda: pmp.Diffusion(unit_basis("TetP1", 19), source=1, points=CENTRE), "coarser mesh"),
        (stepped_over, "start finer"),
        (lambda: well(1.0, gap=0)[0], "Output 12 lies on a point source"),
        (lambda: pmp.Simulator(lambda n: np.arange(3) * np.log(n), resolution=1), "converges"),
    ],
)
@pytest.mark.filterwarnings("ignore:divide by zero")
def test_an_error_that_has_no_size_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        pmp.InflatedNormal.dist(make(), sigma=0.1)
