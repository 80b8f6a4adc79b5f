import warnings

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.graph import vectorize_graph
from scipy.linalg import expm
from skfem.models import laplace, mass

import pymc_probnum as pmp
from tests.fem.helpers import assert_gradient, draw, function, grid, slope, unit_basis, value

METHODS = [pmp.ImplicitEuler, pmp.ImplicitMidpoint]


@pytest.mark.parametrize("method", METHODS)
def test_order_in_time_with_moving_boundary_values_and_times_off_the_grid(method):
    # Quadratic in space, so that the elements add no error of their own.
    def exact(x, t):
        return np.cos(2 * t) * (1 + x[0] ** 2 + x[1])

    times, points = np.random.default_rng(0).uniform(1.3, 2, 40), grid([0.3, 0.9])
    steps, errors = [0.04, 0.02, 0.01, 0.005], []
    for h in steps:
        model = pmp.Heat(
            unit_basis("TriP2", 2),
            initial=lambda x: exact(x, 1),
            t0=1,
            capacity=3,
            coefficient=0.5,
            source=lambda x, t: -6 * np.sin(2 * t) * exact(x, 0) - np.cos(2 * t),
            dirichlet=exact,
            neumann={"right": lambda x, t: np.cos(2 * t)},
            times=times,
            points=points,
            method=method(step=h),
        )
        errors.append(np.linalg.norm(value(model.solve()) - exact(points, times[:, None])))
    assert slope(steps, errors) == pytest.approx(method.order, abs=0.15)


@pytest.mark.parametrize(
    ("method", "noise", "order"),
    [
        (pmp.ImplicitEuler, pmp.AdditiveNoise(1, exponent=0.5 + 0.5), 0.5),
        (pmp.ImplicitEuler, pmp.AdditiveNoise(1, exponent=1 + 0.5), 1),
        (pmp.ImplicitEuler, pmp.AdditiveNoise(1, exponent=2 + 0.5), 1),
        (pmp.ImplicitEuler, pmp.AdditiveNoise(1, exponent=0.5 + 1, correlation_time=0.2), 0.5),
        (pmp.ImplicitEuler, pmp.LocalErrorNoise(centred=False), 1),
        (pmp.ImplicitEuler, pmp.LocalErrorNoise(), 2),
        (pmp.ImplicitMidpoint, pmp.AdditiveNoise(1, exponent=1 + 0.5), 1),
        (pmp.ImplicitMidpoint, pmp.AdditiveNoise(1, exponent=2 + 1, correlation_time=0.2), 2),
        (pmp.ImplicitMidpoint, pmp.LocalErrorNoise(centred=False), 2),
        (pmp.ImplicitMidpoint, pmp.LocalErrorNoise(), 3),
    ],
)
def test_strong_order_is_the_smaller_of_the_noises_and_the_methods(method, noise, order):
    basis = unit_basis("LineP1", 6)
    free, initial = np.arange(1, 6), np.sin(np.pi * basis.doflocs[0])
    m, k = (form.assemble(basis).toarray()[free][:, free] for form in (mass, laplace))
    times = np.linspace(0.25, 1, 4)
    exact = [expm(-0.05 * t * np.linalg.solve(m, k)) @ initial[free] for t in times]
    steps, errors = [1 / 32, 1 / 64, 1 / 128], []
    for h in steps:
        model = pmp.Heat(
            basis,
            coefficient=0.05,
            initial=initial,
            times=times,
            method=method(step=h),
            randomise_mesh=False,
        )
        ensemble = pmp.RandomSolution.dist(model, noise=noise, size=100)
        paths = draw(ensemble)
        np.testing.assert_allclose(paths[..., [0, -1]], 0, atol=1e-30)
        worst = np.linalg.norm(paths[..., free] - exact, axis=-1).max(axis=-1)
        errors.append(np.sqrt(np.mean(worst**2)))
    assert slope(steps, errors) == pytest.approx(order, abs=0.12)


@pytest.mark.parametrize("method", METHODS)
def test_gradients_for_the_initial_field_and_every_term(method):
    basis, theta = unit_basis("Quad1", 2), pt.dvector()
    model = pmp.Heat(
        basis,
        initial=pt.concatenate([np.zeros(3), theta[:6]]),
        coefficient=theta[6:10],
        capacity=theta[10],
        source=lambda x, t: theta[11] * x[0] * t,
        dirichlet={"left": theta[12]},
        robin=(theta[13], 1),
        times=[0.3, 0, 0.14, 0.3],
        method=method(step=0.1),
    )
    assert_gradient(model.solve(), theta, np.linspace(0.5, 1.5, 14))


def sine_wave(n=8, times=(0.1, 0.2), h=0.02):
    return pmp.Heat(
        unit_basis("LineP1", n),
        initial=lambda x: np.sin(np.pi * x[0]),
        times=times,
        points=[0.3, 0.55],
        method=pmp.ImplicitEuler(step=h),
    )


@pytest.mark.parametrize(("n", "h"), [(6, 0.0002), (64, 0.01)])
def test_refining_and_centring_remove_the_error_of_the_mesh_or_of_the_steps(n, h):
    model, noise = sine_wave(n, h=h), pmp.LocalErrorNoise(centred=True)
    exact = np.outer(np.exp(-(np.pi**2) * model.times), np.sin(np.pi * np.array([0.3, 0.55])))
    coarse, refined, centred = (
        np.linalg.norm(value(solution) - exact)
        for solution in (model.solve(), model.refined().solve(), model.randomised(noise).mean)
    )
    assert refined < coarse / 10
    assert centred < coarse / 10


def test_trailing_gaps_do_not_change_the_likelihood():
    data, logps = np.array([[0.3, 0.4], [0.1, 0.15], [np.nan, np.nan]]), []
    for rows in 2, 3:
        with pm.Model() as model:
            forward = sine_wave(times=[0.1, 0.2, 0.9][:rows])
            pmp.InflatedNormal("y", forward, sigma=0.01, observed=data[:rows])
        logps.append(value(model.logp()))
    assert logps[0] == pytest.approx(logps[1], rel=1e-9)


def test_an_insulated_body_keeps_its_heat_under_the_default_noise_in_time():
    model = pmp.Heat(
        unit_basis("TriP1", 4),
        initial=lambda x: x[0],
        neumann=0,
        functionals=[lambda x: 1],
        times=[0, 0.5],
        method=pmp.ImplicitEuler(step=0.1),
        randomise_mesh=False,
    )
    np.testing.assert_allclose(draw(pmp.RandomSolution.dist(model, size=3)), 0.5)


def test_the_time_may_go_by_its_usual_names():
    sources = lambda x, time: time, lambda p, t_days, k=1: k * t_days, lambda _, tau: tau
    for source in sources:
        model = pmp.Heat(
            unit_basis("LineP1", 2),
            initial=0,
            neumann=lambda x, _: 0,
            source=source,
            times=[2],
            method=pmp.ImplicitMidpoint(step=0.5),
        )
        np.testing.assert_allclose(value(model.solve()), 2)


class Telegraph(pmp.Noise):
    """Not affine in zeta, bounded, and perhaps proportional to the state."""

    limit = 1.5

    def __init__(self, scale=0.3, multiplies=False):
        self.scale, self.multiplies = scale, multiplies

    def increment(self, step, zeta):
        return (
            self.scale
            * step.h
            * pt.tanh(3 * zeta[0] + 0.1 * zeta[0] ** 2)
            * (step.state if self.multiplies else 1)
        )


def uniform_decay(times):
    """A Heat whose field stays uniform, and the ODE that it then obeys."""
    shared = {"times": times, "method": pmp.ImplicitEuler(step=0.125)}
    basis = unit_basis("LineP1", 2)
    heat = pmp.Heat(basis, initial=2, reaction=0.7, neumann=0, points=0.5, **shared)
    return heat, pmp.ODE(lambda t, y: -0.7 * y, [2.0], **shared)


@pytest.mark.parametrize("multiplies", [False, True])
def test_a_users_noise_gives_the_paths_of_the_same_ode(multiplies):
    x = pt.dvector()
    noise, (heat, ode) = Telegraph(x[9], multiplies), uniform_decay([0.5, 1])
    at = np.r_[np.random.default_rng(0).normal(size=9), 2]
    paths = [m.perturbed(noise, x[:9].reshape(m.noise_shape(noise))) for m in (heat, ode)]
    np.testing.assert_allclose(*function([x], paths)(at), rtol=1e-9)
    used = pt.dvector()
    assert_gradient(vectorize_graph(paths[0], {x: used[[*range(8), 0, 8]]}), used, at[1:])


@pytest.mark.parametrize("multiplies", [False, True])
@pytest.mark.parametrize("n_times", [1, 16])  # fewer outputs than normal variables, and more
def test_a_users_noise_is_linearised_as_for_the_same_ode(multiplies, n_times):
    noise, models = Telegraph(multiplies=multiplies), uniform_decay(np.ones(n_times))
    data = value(models[0].solve())
    logps = [pm.logp(pmp.InflatedNormal.dist(m, sigma=0.01, noise=noise), data) for m in models]
    np.testing.assert_allclose(*map(value, logps), rtol=1e-8)


@pytest.mark.parametrize(
    ("terms", "reason"),
    [
        ({"capacity": -1}, "`capacity` is not finite and positive"),
        ({"reaction": -1e3}, "not positive definite"),
        ({"initial": np.nan}, "initial value is not finite"),
        ({"source": 1}, None),
    ],
)
def test_a_failed_solve_names_its_cause(terms, reason):
    terms = {"initial": 1} | {name: pytensor.shared(float(x)) for name, x in terms.items()}
    model = pmp.Heat(
        unit_basis("LineP1", 4), times=[1], method=pmp.ImplicitEuler(step=0.1), **terms
    )
    assert model.failure(value) is None if reason is None else reason in model.failure(value)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": pmp.RK4(step=0.1)}, "stiff"),
        ({"method": pmp.ImplicitEuler(grid=[0, 0.3])}, "must cover t0 and all times"),
        ({"method": pmp.ImplicitEuler(step=1e-9)}, "longer step"),
        ({"times": [-1, 1]}, "before t0"),
        ({"times": [np.nan]}, "finite"),
        ({"initial": np.ones(4)}, "each of the 5 nodes"),
        ({"initial": lambda x, t: 1 + t}, "only `x`"),
        ({"source": lambda x, u: u * (1 - u)}, "no term can depend on the solution"),
        ({"source": lambda u: u * (1 - u)}, "no term can depend on the solution"),
        ({"source": lambda x, t, u: u * (1 - u)}, "no term can depend on the solution"),
        ({"neumann": lambda x, T: -(T**4)}, "no term can depend on the solution"),
        ({"source": lambda x, n: n * (1 - n)}, "never the solution"),
        ({"source": lambda t, x: t}, "lambda x, t"),
        ({"dirichlet": lambda t: np.sin(t)}, "lambda x, t"),
        ({"source": lambda x, t=0: t}, "Remove the default"),
    ],
)
def test_misuse_raises_when_the_model_is_built(arguments, message):
    valid = {"initial": 1, "times": [1], "method": pmp.ImplicitEuler(step=0.1)}
    with pytest.raises((TypeError, ValueError), match=message):
        pmp.Heat(unit_basis("LineP1", 4), **valid | arguments)


def test_a_correlation_time_that_has_no_effect_warns():
    heat = pmp.Heat(
        unit_basis("LineP1", 4), initial=1, times=[0.2], points=[0.5], method=pmp.ImplicitEuler(0.1)
    )
    with pytest.warns(UserWarning, match="`correlation_time` has no effect"):
        pmp.RandomSolution.dist(heat, noise=pmp.LocalErrorNoise(correlation_time=1))
    with warnings.catch_warnings(action="error", category=UserWarning):
        heat.randomised(pmp.LocalErrorNoise(correlation_time=1, centred=False))
