"""Wrong fits that one refined solve would pass, and right ones that its noise would condemn."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pytensor.compile.builders import OpFromGraph
from scipy import special, stats

import pymc_probnum as pmp
from pymc_probnum.diagnostics.solver_check import SAMPLED_LOGP, Reference, judge

from .support import as_fit, normal_fit


def measured(simulate, sigma=1.0, data=0.0, shape=(), **options):
    """`x` has a flat prior, and `simulate(n, x)` is measured."""
    with pm.Model() as model:
        x = pm.Flat("x", shape=shape)
        if options.pop("black_box", False):
            simulator = pmp.Simulator(simulate, args=(x,), resolution=1, **options)
        else:
            simulator = pmp.Simulator(lambda n: simulate(n, x), resolution=1, **options)
        pm.Normal("y", simulator.solve(), sigma, observed=data + np.zeros(shape or np.shape(sigma)))
    return model


def misdifferentiated(x, slope):
    """The identity, which claims to have this slope."""
    z = x.type()
    return OpFromGraph([z], [z + 0], pullback=lambda z, _, g: [slope(z[0]) * g[0]], inline=True)(x)


def season(t, y, k):
    return [1, k * (pt.sin(2 * np.pi * t / 365) > 0.9)]


def pulse(t, y, k, width=2):
    """It is set off by a state, where the right-hand side's graph does not show it."""
    return [1, k * (0.01 + pt.exp(-(((y[0] - 1351) / width) ** 2)) * 200 / width / np.sqrt(np.pi))]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rhs", "method", "total"),
    [
        (season, pmp.RK4(grid=np.linspace(0, 3650, 12)), 3650 * np.arccos(0.9) / np.pi),
        (pulse, pmp.Auto(), 236.5),
        (partial(pulse, width=0.02), pmp.Auto(), 236.5),
    ],
)
def test_a_solver_that_steps_over_something_is_caught(rhs, method, total):
    with pm.Model():
        ode = pmp.ODE(rhs, [0, 0], [3650], args=(pm.Flat("x", initval=1),), method=method)
        pm.Normal("y", ode.solve()[0, 1], 2, observed=total)
        seen = pmp.inputs.current_value(ode.solve())[0, 1]
        report = pmp.check_solver(normal_fit(total / seen, 2 / seen), draws=100)
    assert report.reliable is bool(abs(seen - total) < 0.1)
    assert report.table.loc["x", "refined_mean"] == pytest.approx(1, abs=0.4 / total)


@pytest.mark.parametrize("black_box", [False, True])
def test_levels_that_agree_on_missing_a_pulse_are_not_believed(black_box):
    def midpoint_rule(n, x):
        t = (np.arange(10 * n) + 0.5) / (10 * n)
        return x * (1 + stats.norm.pdf(t, 0.4, 0.002).mean())

    model = measured(midpoint_rule, 0.1, 2.0, order=2, black_box=black_box)
    report = pmp.check_solver(normal_fit(2, 0.1), model, draws=100)
    assert report.cause == "solver"
    assert report.table.loc["x", "refined_mean"] == pytest.approx(1, abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("follows", [False, True])
def test_a_coarse_solver_inside_a_simulator_is_refined_too(follows):
    def simulate(n, x):
        method = pmp.Euler(0.25 / n if follows else 0.25)
        return pmp.ODE(lambda t, y: -y, x, [1], method=method).solve()[0]

    model = measured(simulate, 0.01, np.exp(-1), order=1)
    fit = normal_fit(np.exp(-1) / 0.75**4, 0.01 / 0.75**4)
    row = pmp.check_solver(fit, model, draws=50).table.loc["x"]
    assert row["refined_mean"] == pytest.approx(1, abs=0.003)


@pytest.mark.parametrize(
    ("centre", "cause", "remark"),
    [(-1, "chains", "minor mode"), (0, None, "another mode"), (1, None, None)],
)
def test_chains_that_agree_on_a_minor_mode_are_caught(centre, cause, remark):
    with pm.Model():
        x = pm.Normal("x", centre, 1)
        pm.Normal("y", pmp.Simulator(lambda n: x**2, resolution=1).solve(), 0.1, observed=4)
        fit = normal_fit(2, 0.025)
        fit.posterior.attrs["sampling_time"] = 40
        report = pmp.check_solver(fit, draws=50)
    assert report.cause == cause
    assert remark in report.verdict if remark else "mode" not in report.verdict


def test_a_verdict_says_if_no_other_mode_was_looked_for():
    report = pmp.check_solver(normal_fit(0, 1), measured(lambda n, x: x), draws=50)
    assert report.reliable and report.verdict.endswith("Other modes were not looked for.")


def test_a_solver_that_converges_slower_than_it_claims_is_caught():
    """Doubling the resolution moves the mean by 0.15 sd, but the limit is 0.5 sd away."""
    model = measured(lambda n, x: x + 0.5 / np.sqrt(n), order=4)
    report = pmp.check_solver(normal_fit(-0.5, 1), model)
    assert report.cause == "solver"
    assert report.table.loc["x", "shift"] == pytest.approx(0.5, abs=0.06)


@pytest.mark.parametrize(
    ("simulate", "obstacle"),
    [
        (lambda n, x: x + 0.012 * np.log2(n), "levels were not enough"),
        (lambda n, x: x + 0.1 / n if n < 4 else 1 / 0, "ZeroDivisionError"),
    ],
)
def test_without_a_converged_reference_nothing_is_passed(simulate, obstacle):
    report = pmp.check_solver(normal_fit(0, 1), measured(simulate, black_box=True))
    assert report.cause == "reference"
    assert "not converged" in report.verdict and obstacle in report.verdict
    with pytest.raises(ValueError, match="cannot correct"):
        report.corrected()


@pytest.mark.slow
def test_a_solver_with_a_little_noise_of_its_own_has_converged():
    model = measured(lambda n, x: x + 0.01 * np.sin(1e4 * x * n + n), black_box=True)
    assert pmp.check_solver(normal_fit(0, 1), model, draws=50).reliable


@pytest.mark.slow
def test_a_case_that_hinges_on_the_reference_gets_a_better_one():
    """Its second output tends to 0 from above, which keeps the levels from being extrapolated."""
    model = measured(lambda n, x: [x + 0.22 / n, 1 / n], sigma=[1, 1e9], black_box=True)
    report = pmp.check_solver(normal_fit(-0.22, 1, n=4000), model)
    assert report.cause == "solver" and report.reference_error < 0.01


def test_an_error_at_a_few_draws_is_not_smoothed_away():
    def simulate(n, x):  # the data are met only in a window that the coarse solver misses
        return 5 + 0.01 * x - 5 * (n > 1) * (pt.abs(x - 1) < 0.01)

    with pm.Model():
        x = pm.Normal("x")
        pm.Normal("y", pmp.Simulator(lambda n: simulate(n, x), resolution=1).solve(), observed=0)
        report = pmp.check_solver(normal_fit(-0.05, 1), draws=400)
    assert not report.reliable


@pytest.mark.parametrize(("factor", "cause"), [(1, None), (0, "gradient"), (6e20, "gradient")])
def test_a_wrong_gradient_is_caught_though_the_values_are_right(factor, cause):
    model = measured(lambda n, x: misdifferentiated(x, lambda x: factor))
    report = pmp.check_solver(normal_fit(0, 1), model, draws=50)
    assert report.cause == cause
    assert report.table["shift"].abs().max() < 1e-9
    if cause:
        frozen = pmp.check_solver(normal_fit(100, 0), model)
        assert "frozen" in frozen.verdict and "gradient is wrong" in frozen.verdict


@pytest.mark.parametrize(("statistic", "cause"), [("diverging", "failures"), ("accepted", None)])
def test_a_gradient_that_is_nan_beyond_a_wall_cuts_off_only_nuts(statistic, cause):
    model = measured(lambda n, x: misdifferentiated(x, lambda x: pt.where(x > -0.5, 1, np.nan)))
    x = stats.truncnorm(-0.5, np.inf).rvs((2, 500), random_state=0)
    stat = {statistic: x > 2.5}
    report = pmp.check_solver(az.from_dict({"posterior": {"x": x}, "sample_stats": stat}), model)
    assert report.cause == cause
    assert ("gradient is not finite" in report.verdict) is bool(cause)


def test_a_gradient_that_only_lacks_the_samplers_rewrites_is_not_blamed():
    """As written, that of a count with a tiny mean is 0 / 0."""
    with pm.Model():
        x = pm.Normal("x")
        mean = pmp.Simulator(lambda n: pt.exp(x - 35), resolution=1).solve()
        pm.NegativeBinomial("y", mu=mean, alpha=10, observed=0)
        assert pmp.check_solver(normal_fit(0, 1), draws=50).reliable


@pytest.mark.slow
@pytest.mark.parametrize(("worst", "reliable"), [(0.19, True), (0.26, False)])
def test_512_unknowns_are_measured_without_the_noise_of_their_number(worst, reliable):
    size, rng = 512, np.random.default_rng(0)
    mixing = np.eye(size) + rng.normal(size=(size, size)) / np.sqrt(size) / 2
    root = np.linalg.inv(mixing)  # of the fit's covariance
    shifts = np.r_[worst, 0.19 * rng.choice([-1, 1], size - 1)]
    mean = shifts * np.linalg.norm(root, axis=0)

    def simulate(n, x):
        return x @ mixing if n == 1 else 1.02 * (x - mean) @ mixing

    fit = as_fit(x=rng.normal(size=(2000, size)) @ root)
    report = pmp.check_solver(fit, measured(simulate, shape=(size,)))
    assert report.reliable is reliable
    np.testing.assert_allclose(report.table["shift"], shifts, atol=0.025)
    np.testing.assert_allclose(report.table["sd_ratio"], 1.02, atol=0.015)


@pytest.mark.slow
@pytest.mark.parametrize(("size", "move"), [(1, False), (10, False), (150, False), (20, True)])
def test_the_monte_carlo_errors_are_those_of_repeated_checks(size, move):
    """Each `exp(x)` is gamma, so no affine map matches the two posteriors."""
    with pm.Model() as model:
        x = pm.Flat("x", shape=size)
        power = pmp.Simulator(lambda n: (2 if n == 1 else 2.25) * x, resolution=1).solve()
        pm.Potential("y", power - pt.exp(x))
    reference, scores = Reference(model), []
    exact = np.diff(special.digamma([2, 2.25])) / np.sqrt(special.polygamma(1, 2))
    for seed in range(max(12 // size, 2)):
        fit = as_fit(x=np.log(np.random.default_rng(seed).gamma(2, size=(1000, size))))
        table = judge(fit, reference, draws=200, max_draws=200, move=move, random_seed=seed).table
        scores += [*((table["shift"] - exact) / table["shift_mcse"])]
    # In one dimension, choosing the draws by their radii removes most of the error.
    assert 0.5 * (size > 1) < np.sqrt(np.mean(np.square(scores))) < 1.5


@pytest.mark.parametrize(
    ("shift", "cause", "is_close"),
    [(0.02, None, False), (0.17, None, True), (0.25, "solver", True), (1, "solver", False)],
)
def test_a_close_case_takes_more_draws(shift, cause, is_close):
    model = measured(lambda n, x: x + shift * (n == 1), black_box=True)
    report = judge(normal_fit(-shift, 1), Reference(model), draws=50, move=False)
    assert report.cause == cause
    assert (report.n_draws > 50) is is_close


@pytest.mark.slow
def test_too_few_draws_to_tell_is_no_pass():
    model = measured(lambda n, x: x + 0.15 * (n == 1), shape=(300,), black_box=True)
    fit = normal_fit(np.full(300, -0.15), 1, n=200)
    assert judge(fit, Reference(model), move=False).cause == "undecided"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("offset", "scale", "reliable"), [(1.5, 0.3, False), (0.3, 0.3, True), (30, 25, True)]
)
def test_a_randomised_fit_must_be_wide_enough_for_its_shift(offset, scale, reliable):
    with pm.Model():
        x = pm.Flat("x", shape=1)
        simulator = pmp.Simulator(lambda n: x + offset / n, resolution=1, order=1)
        pmp.InflatedNormal("y", simulator, sigma=1, noise=pmp.AdditiveNoise(scale), observed=[0])
        report = pmp.check_solver(normal_fit([-offset], np.hypot(1, scale)), draws=100)
    assert report.reliable is reliable


def test_draws_of_another_model_are_not_passed():
    x = np.random.default_rng(0).normal(1, 1, (2, 500))
    recorded = {"diverging": x > 9, "logp": stats.norm.logpdf(x, 1)}
    fit = az.from_dict({"posterior": {"x": x}, "sample_stats": recorded})
    assert pmp.check_solver(fit, measured(lambda n, x: x)).cause == "model"
    assert pmp.check_solver(fit, measured(lambda n, x: x - 1)).reliable


@pytest.mark.slow
@pytest.mark.parametrize(("mean", "reliable"), [(0.05, True), (0.5, False)])
def test_a_fit_of_another_density_is_judged_by_that_density(mean, reliable):
    model, x = (
        measured(lambda n, x: x - 9 / n**2),
        np.random.default_rng(0).normal(mean, 1, (2, 500)),
    )
    recorded = {SAMPLED_LOGP: stats.norm.logpdf(x, mean)}
    fit = az.from_dict({"posterior": {"x": x}, "sample_stats": recorded})
    sampled = measured(lambda n, x: x - mean)
    for report in pmp.check_solver(fit, model), judge(fit, Reference(model), sampled=sampled):
        assert report.reliable is reliable
        assert report.table.loc["x", "shift"] == pytest.approx(-mean, rel=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("black_box", [False, True])
def test_an_executor_makes_the_refined_solves_and_changes_nothing(black_box):
    class Counting(ThreadPoolExecutor):
        n_tasks = 0

        def submit(self, *args):
            self.n_tasks += 1
            return super().submit(*args)

    def check(**options):
        model = measured(lambda n, x: x + 0.5 / n, order=1, black_box=black_box)
        return pmp.check_solver(normal_fit(-0.5, 1), model, draws=100, **options).table

    with Counting(2) as executor:
        np.testing.assert_allclose(check(executor=executor), check())
    assert executor.n_tasks >= 25
