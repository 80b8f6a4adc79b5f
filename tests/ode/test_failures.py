"""A failed solve is a value: it rejects a proposal, and can be explained."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest

import pymc_probnum as pmp
from tests.support import decay, sir, value, value_and_jacobian


def blow_up(t, y, theta):
    return theta * y**2


def blow_up_model():
    with pm.Model() as model:
        theta = pm.Normal("theta", 0.3, 0.2, initval=0.25)
        ode = pmp.ODE(blow_up, 1, [0.5, 2], args=(theta,))
        pm.Normal("y", 1 / ode.solve(), 0.5, observed=[0.9, 0.5])
    return model, ode


def test_a_blow_up_is_explained():
    model, ode = blow_up_model()
    assert ode.diagnose({"theta": 0.25}).ok
    report = ode.diagnose({"theta": 1})
    assert not report.ok
    assert report.time == pytest.approx(1, abs=1e-4)
    assert "blows up" in str(report)
    assert model.compile_logp()({"theta": 1.0}) == -np.inf
    with pytest.raises(ValueError, match="no value for theta"):
        ode.diagnose({"theta_log__": 0})


def test_rows_before_a_failure_keep_their_values_and_gradients():
    solution, jacobian = value_and_jacobian(
        lambda x: pmp.ODE(blow_up, 1, [2, 0.5], args=(x[0],)).solve(), [1]
    )
    np.testing.assert_allclose(solution, [np.nan, 2], rtol=1e-5)
    np.testing.assert_allclose(jacobian[:, 0], [np.nan, 2], rtol=1e-5)


@pytest.mark.parametrize("sampler", ["nutpie", "pymc", "slice", "smc"])
def test_samplers_go_on_past_failures(sampler):
    common = {
        "chains": 1,
        "progressbar": False,
        "random_seed": 1,
        "compute_convergence_checks": False,
    }
    with blow_up_model()[0]:
        if sampler == "smc":
            idata = pm.sample_smc(1000, cores=1, **common)
        else:
            choice = {"step": pm.Slice()} if sampler == "slice" else {"nuts_sampler": sampler}
            idata = pm.sample(1000, tune=300, **choice, **common)
    theta = np.linspace(-1, 0.5, 2001)
    density = np.exp(
        -((theta - 0.3) ** 2) / 0.08 - 2 * (0.1 - theta / 2) ** 2 - 2 * (0.5 - 2 * theta) ** 2
    )
    assert idata.posterior["theta"].max() < 0.5
    assert idata.posterior["theta"].mean() == pytest.approx(
        np.average(theta, weights=density), abs=0.03
    )


def test_a_trial_step_that_leaves_the_domain_shrinks():
    solution, jacobian = value_and_jacobian(
        lambda x: pmp.ODE(lambda t, y: -pt.sqrt(y), x[0], [1.9]).solve(), [1]
    )
    np.testing.assert_allclose([solution[0], jacobian[0, 0]], [0.0025, 0.05], rtol=1e-3)


@pytest.mark.parametrize(
    "method", [pmp.Tsit5(), pmp.Rosenbrock(), pmp.ImplicitEuler(0.01)], ids=repr
)
def test_a_solution_at_rest_keeps_its_sensitivities(method):
    def solve(x):
        return pmp.ODE(sir, [1, x[0], 0], [4], args=(1.0, 0.5), method=method).solve()[0]

    solution, jacobian = value_and_jacobian(solve, [0])
    np.testing.assert_array_equal(solution, [1, 0, 0])
    assert jacobian[1, 0] == pytest.approx(np.exp(2), rel=1e-2 if method.order == 1 else 1e-5)
    np.testing.assert_array_equal(
        value(pmp.ODE(lambda t, y: 0, 0, [1], method=method).solve()), [0]
    )


@pytest.mark.parametrize("method", [pmp.Tsit5(), pmp.RK4(step=0.1)], ids=repr)
def test_stiffness_suggests_the_stiff_method(method):
    ode = pmp.ODE(lambda t, y: -1e9 * (y - pt.cos(t)), 0, [10], method=method)
    assert "Rosenbrock" in ode.diagnose().reason
    assert ode.diagnose().steps <= 100_001
    np.testing.assert_allclose(value(ode.with_method(pmp.Rosenbrock()).solve()), np.cos(10), 1e-5)


def test_newton_never_returns_an_unconverged_value():
    ode = pmp.ODE(blow_up, 1, [0.5], args=(1.0,), method=pmp.ImplicitEuler(step=0.5))
    assert np.isnan(value(ode.solve()))
    assert "Newton" in ode.diagnose().reason
    assert value(ode.status()) > 0


def test_newton_returns_from_outside_the_domain():
    ode = pmp.ODE(lambda t, y: -pt.sqrt(y), 1, [5], method=pmp.ImplicitEuler(step=5))
    np.testing.assert_allclose(value(ode.solve()), [((np.sqrt(29) - 5) / 2) ** 2], rtol=1e-12)


@pytest.mark.parametrize(
    "method",
    [pmp.Tsit5(), pmp.Rosenbrock(), pmp.Heun(0.01), pmp.RK4(grid=np.arange(301) / 100)],
    ids=repr,
)
def test_bad_values_at_run_time_give_nan_or_the_right_answer(method):
    times, t0, k, dose_time = pt.vector(), pt.scalar(), pt.scalar(), pt.scalar()
    ode = pmp.ODE(decay, 2, times, t0=t0, args=(k,), jumps=([dose_time], [1]), method=method)
    inputs = [times, t0, k, dose_time]
    f = pytensor.function(inputs, [ode.solve(), *pt.grad(ode.solve().sum(), inputs)])
    rng, bad = np.random.default_rng(0), [np.nan, np.inf, -np.inf, -1, 1e300]
    n_solved = 0
    for _ in range(400):
        values = np.r_[0.1, 0.5, rng.uniform(0.1, 3, rng.integers(1, 8)).round(1)]
        is_spoilt = rng.random(len(values)) < 0.1
        values[is_spoilt] = rng.choice(bad, is_spoilt.sum())
        start, rate, dose, *at = values
        found, at = f(at, start, rate, dose)[0], np.array(at)
        with np.errstate(all="ignore"):
            exact = 2 * np.exp(-rate * (at - start)) + np.where(
                at >= dose, np.exp(-rate * (at - dose)), 0
            )
        is_checked = ~np.isnan(found) & (at != start) | (not is_spoilt.any())
        if rate < 1e100:
            np.testing.assert_allclose(found[is_checked], exact[is_checked], rtol=1e-3, atol=1e-9)
        assert np.isnan(found[~(at >= start) | np.isnan(dose)]).all()
        n_solved += is_checked.sum()
    assert n_solved > 500


def test_a_constant_right_hand_side_takes_doses_at_the_start():
    ode = pmp.ODE(lambda t, y: 0, 1, [0, 2], jumps=([0, 2], [1, 3]))
    np.testing.assert_array_equal(value(ode.solve()), [2, 5])
