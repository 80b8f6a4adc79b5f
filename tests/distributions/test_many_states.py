"""InflatedNormal on many states, which must agree with two states seen in a larger space."""

from dataclasses import dataclass

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import stats

import pymc_probnum as pmp
from tests.fits import fit_of
from tests.support import (
    ONE_SOLVE,
    PYTHON,
    assert_gradient_matches_differences,
    fitzhugh_nagumo,
    reference,
    value,
)

THETA, TIMES, SIGMA = np.array([0.2, 0.2, 3.0]), np.array([0.53, 1, 2, 2.25, 3]), 0.002
DATA = np.random.default_rng(0).normal(reference(fitzhugh_nagumo, [-1, 1], TIMES, THETA), SIGMA)
DATA[1, 0] = np.nan
DEFAULT = pmp.LocalErrorNoise()


def embedded(n, theta, method, times=TIMES, **options):
    """The oscillator on a plane in `n` dimensions, and what measures it.

    Lengths are kept, so steps are split alike. A third of the entries rest, for a sparse Jacobian.
    """
    plane, moves = np.zeros((n, 2)), np.arange(n) % 3 < 2
    plane[moves] = np.linalg.qr(np.random.default_rng(n).normal(size=(moves.sum(), 2))).Q

    def observe(z):
        return pt.dot(z, plane)

    def rhs(t, z, theta):
        return pt.dot(plane, pt.stack(fitzhugh_nagumo(t, observe(z), *theta)))

    ode = pmp.ODE(rhs, plane @ [-1, 1], times, args=(theta,), method=method, **options)
    return ode, observe


def logp_and_gradient(n, method, noise=DEFAULT, moves_time=False):
    x = pt.vector(shape=(4,), dtype="float64")
    ode, observe = embedded(n, x[:3], method, t0=x[3] if moves_time else 0)
    inflated = pmp.InflatedNormal.dist(ode, sigma=SIGMA, observe=observe, noise=noise)
    logp = pm.logp(inflated, DATA).sum()
    return np.hstack(pytensor.function([x], [logp, pt.grad(logp, x)], mode=ONE_SOLVE)([*THETA, 0]))


@pytest.mark.parametrize(
    ("n", "method", "noise", "moves_time"),
    [
        (13, pmp.Euler(0.02), DEFAULT, False),
        pytest.param(8, pmp.Heun(0.02), DEFAULT, True, marks=pytest.mark.slow),
        pytest.param(27, pmp.RK4(0.05), pmp.RandomSteps(30), False, marks=pytest.mark.slow),
        pytest.param(13, pmp.ImplicitEuler(0.02), DEFAULT, False, marks=pytest.mark.slow),
    ],
)
def test_the_filter_does_not_depend_on_the_space_around_the_states(n, method, noise, moves_time):
    found, expected = (logp_and_gradient(k, method, noise, moves_time) for k in (n, 2))
    np.testing.assert_allclose(found, expected, rtol=1e-7)


@dataclass(frozen=True, eq=False)
class ReadsTheState(pmp.LocalErrorNoise):
    def increment(self, step, zeta):
        return super().increment(step, zeta) + 1e-300 * step.h * step.state


@pytest.mark.slow
@pytest.mark.parametrize("method", [pmp.Euler(0.25), pmp.Tsit5(1e-2)], ids=["split", "adaptive"])
def test_slopes_that_are_formed_agree_with_those_that_are_applied(method):
    found, expected = (logp_and_gradient(9, method, x) for x in (DEFAULT, ReadsTheState()))
    np.testing.assert_allclose(found, expected, rtol=1e-7)


def test_secants_agree_with_the_filter():
    """In the log-density, beside the noise's whole effect on that."""

    def logp(n, noise=DEFAULT):
        ode, observe = embedded(n, THETA, pmp.Euler(0.02))
        inflated = pmp.InflatedNormal.dist(ode, sigma=SIGMA, observe=observe, noise=noise)
        return value(pm.logp(inflated, DATA).sum())

    effect = logp(2) - logp(2, pmp.LocalErrorNoise(0, centred=True))
    assert abs(logp(1000) - logp(2)) < 0.02 * abs(effect)


@pytest.mark.slow
def test_the_gradient_of_secants_matches_differences():
    def logp(x):
        ode, observe = embedded(201, x[:3], pmp.Heun(0.05))
        inflated = pmp.InflatedNormal.dist(
            ode,
            sigma=lambda mean: x[3] * pt.sqrt(1 + mean**2),
            observe=lambda z: x[4] * observe(z),
            noise=pmp.LocalErrorNoise(x[5], correlation_time=x[6]),
        )
        return pm.logp(inflated, DATA)

    assert_gradient_matches_differences(logp, [*THETA, 0.01, 1, 5, 1.2], rtol=1e-5)


class Drift(pmp.Noise):
    """With this, the solution of `y' = k` is `k t` plus the integral of `zeta`."""

    correlation_time = 1.0

    def increment(self, step, zeta):
        return step.h * zeta[0]


def integrated_covariance(times):
    """That of the integral of an Ornstein-Uhlenbeck process whose correlation time is 1."""
    s, t = np.meshgrid(times, times)
    return 2 * np.minimum(s, t) - 1 + np.exp(-s) + np.exp(-t) - np.exp(-abs(s - t))


@pytest.mark.slow
def test_a_large_batch_has_the_closed_form_density_held_out_terms_and_draws():
    times, subject = np.array([3.0, 1, 2, 4, 2, 4]), np.array([0, 0, 1, 1, 0, 0])
    data, rates, n = np.array([2.1, 0.2, 3.0, 5.1, 1.4, 2.2]), np.array([0.5, 1.0]), 400
    with pm.Model() as model:
        ode = pmp.ODE.batch(
            lambda t, y, k: k + 0 * y,
            np.zeros((2, 201)),
            times,
            subject=subject,
            args=(pm.Normal("k", shape=2),),
            method=pmp.Euler(1 / 16),
        )
        options = {"noise": Drift(), "observe": lambda y: y[7], "observed": data}
        y = pmp.InflatedNormal("y", ode, sigma=0.3, **options)

    every, owners = np.append(times, [2.5, 4.5]), np.append(subject, [0, 1])
    prior = integrated_covariance(every) * (owners[:, None] == owners)
    covariance, residuals = prior[:6, :6] + 0.3**2 * np.eye(6), data - rates[subject] * times
    logp = pm.logp(y, data).sum().eval({model["k"]: rates})
    expected = stats.multivariate_normal.logpdf(residuals, cov=covariance)
    assert logp == pytest.approx(expected, abs=0.02)

    precision = np.linalg.inv(covariance)
    sds = np.diag(precision) ** -0.5
    held_out = pmp.compute_log_likelihood(fit_of(k=[rates]), model).log_likelihood["y"][0, 0]
    expected = stats.norm.logpdf(sds**2 * (precision @ residuals), scale=sds)
    np.testing.assert_allclose(held_out, expected, atol=0.02)

    fit, asked = fit_of(k=[rates] * n), (every[6:], owners[6:])
    paths = pmp.sample_solution(fit, model, times=asked, random_seed=0).solution["y"][..., 0]
    gain = prior[6:, :6] @ precision
    given = pmp.Gaussian(rates * every[6:] + gain @ residuals, prior[6:, 6:] - gain @ prior[:6, 6:])
    assert pmp.kl_divergence(paths, given) < 8 / n  # sampling error alone gives 5 / (2 n)


@pytest.mark.slow
def test_secants_follow_new_times_and_stop_at_the_last_datum():
    def logp(times, data):
        ode = pmp.ODE(lambda t, y: y**2, np.full(201, 0.25), times, method=pmp.Euler(0.1))
        return pm.logp(pmp.InflatedNormal.dist(ode, sigma=0.01, observe=lambda y: y[0]), data).sum()

    times, data = pytensor.shared(np.array([1.0])), pytensor.shared(np.array([0.3]))
    following = pytensor.function([], logp(times, data), mode=PYTHON)
    times.set_value([2.0, 1, 9])  # the solution is infinite at 4
    data.set_value([0.5, 0.33, np.nan])
    assert following() == pytest.approx(value(logp([1, 2], np.array([0.33, 0.5]))), rel=1e-9)
