"""With no method, each solve finds out for itself whether it is stiff."""

import jax
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest

import pymc_probnum as pmp
from benchmarks.problems import BOEHM, HODGKIN_HUXLEY, ROBER
from pymc_probnum.ode.loop.build import compile_kernels
from tests.support import last_and_gradient, value


@pytest.mark.parametrize("problem", [ROBER, BOEHM], ids=lambda p: p.name)
def test_a_stiff_problem_is_solved_at_a_tight_tolerance(problem):
    method = pmp.Auto(rtol=1e-10)
    ode = pmp.ODE(
        problem.field(pt), problem.y0, problem.times, args=(problem.theta,), method=method
    )
    assert problem.error(value(ode.solve())) < 1e-8


@pytest.mark.parametrize("problem", [ROBER, BOEHM], ids=lambda p: p.name)
def test_a_stiff_problem_is_solved(problem):
    ode = pmp.ODE(problem.field(pt), problem.y0, problem.times, args=(problem.theta,))
    assert problem.error(value(ode.solve())) < 1e-5
    assert ode.diagnose().steps < 1000


def test_a_dying_state_is_not_buried_in_the_rounding_of_one_that_it_feeds():
    """The nucleus is the smaller, so a cytoplasmic dimer's largest entry is off the diagonal."""
    theta = 10 ** np.array([3.3, -3.8, 0.3, -2.3, 4.8, -0.5])
    ode = pmp.ODE(BOEHM.field(pt), BOEHM.y0, BOEHM.times, args=(theta,))
    assert np.isfinite(value(ode.solve())).all()
    assert ode.diagnose().steps < 2000


@pytest.mark.parametrize("mode", ["NUMBA", "JAX"])
def test_the_choice_is_made_for_each_proposal(mode):
    k = pt.scalar()
    end = pmp.ODE(lambda t, y: k * (pt.cos(t) - y), 0, [10]).solve()[0]
    f = pytensor.function([k], [end, pt.grad(end, k)], mode=mode)

    def exact(k):
        return k * (k * np.cos(10) + np.sin(10) - k * np.exp(-10 * k)) / (1 + k * k)

    for rate in (0.5, 1e7, 2.0, 1e4):
        found, slope = jax.device_get(f(rate))
        assert found == pytest.approx(exact(rate), rel=1e-5)
        assert rate * slope == pytest.approx(exact(rate * (1 + 1e-20j)).imag * 1e20, abs=1e-5)


def test_stiffness_is_seen_at_rest():
    rhs = lambda t, y, b: [1e7 * (b - y[0]), y[0] - y[1]]  # noqa: E731
    np.testing.assert_allclose(last_and_gradient(rhs, [2, 2], [100], [2])[1], 1, rtol=1e-5)


def test_one_stiff_subject_does_not_fail_its_batch():
    rates = pt.vector(shape=(3,))
    ode = pmp.ODE.batch(
        lambda t, y, k: k * (1 - y), [0, 0, 0], [1, 1, 1], subject=range(3), args=(rates,)
    )
    outputs = [ode.solve(), pt.grad(ode.solve().sum(), rates)]
    k = np.array([0.5, 1e8, 2])
    found, gradient = pytensor.function([rates], outputs, mode="FAST_COMPILE")(k)
    np.testing.assert_allclose([found, gradient], [-np.expm1(-k), np.exp(-k)], atol=1e-5)


def test_a_model_that_is_never_stiff_compiles_one_kernel_and_takes_the_same_steps():
    problem, times = HODGKIN_HUXLEY, [2000]
    ode = pmp.ODE(problem.field(pt), problem.y0, times, args=(problem.theta,))
    before = compile_kernels.cache_info().misses
    steps = ode.diagnose().steps
    assert compile_kernels.cache_info().misses == before + 1
    assert steps == ode.with_method(pmp.Tsit5()).diagnose().steps


@pytest.mark.slow
def test_threads_that_meet_stiffness_share_the_kernel():
    with pm.Model():
        k, level = pm.LogNormal("k", 5, 4), pm.Normal("level", 1, 1)
        ode = pmp.ODE(lambda t, y: k * (level - y), level, [5, 10])
        pm.Normal("y", ode.solve(), 1, observed=[2, 3])
        posterior = pm.sample(1000, chains=2, cores=2, random_seed=1, quiet=True).posterior
    assert np.log(posterior["k"]).std() == pytest.approx(4, rel=0.1)
    assert posterior["level"].mean() == pytest.approx(2, abs=0.05)
