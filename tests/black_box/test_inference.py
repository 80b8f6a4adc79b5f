"""Black boxes through `find_start`, `check_solver` and `pmp.sample`, against quadrature."""

import os
from concurrent.futures import ThreadPoolExecutor

import arviz as az
import numpy as np
import pymc as pm
import pytest

import pymc_probnum as pmp
from pymc_probnum.sampling import search
from pymc_probnum.sampling.progress import Progress

from .support import DATA, SIGMA, STEPS, TIMES, Recorded, decay_model, euler, grid_posterior

QUIET = {"cores": 1, "progressbar": False}


def assert_exact(fit, grid):
    assert fit.attrs["reliable"], fit.attrs["verdict"]
    values, masses = grid
    for name, x in values.items():
        mean = masses @ x
        sd, draws = np.sqrt(masses @ (x - mean) ** 2), fit.posterior[name].values
        assert abs(draws.mean() - mean) < 0.2 * sd
        assert draws.std() == pytest.approx(sd, rel=0.2)


def test_find_start_reaches_the_solvers_own_mode_in_few_solves():
    start = pmp.find_start(decay_model(function := Recorded()))
    values, masses = grid_posterior(lambda *args: euler(STEPS, *args))
    for name, x in values.items():
        assert start["initvals"][name] == pytest.approx(x[masses.argmax()], rel=0.005)
    assert start.confirmed
    assert len(function.calls) < 600
    assert not function.finer_calls


@pytest.mark.parametrize(("steps", "is_reliable"), [(STEPS, False), (512, True)])
def test_check_solver_measures_the_shift(steps, is_reliable):
    values, masses = grid_posterior(lambda *args: euler(steps, *args))
    picked = np.random.default_rng(0).choice(len(masses), (2, 500), p=masses)
    fit = az.from_dict({"posterior": {name: x[picked] for name, x in values.items()}})
    function = Recorded()
    with ThreadPoolExecutor(2) as executor:
        check = pmp.check_solver(fit, decay_model(function, steps), executor=executor)
    assert check.reliable == is_reliable
    assert sum(call[0] != steps for call in function.calls) < 800
    row, exact = check.table.loc["rate"], grid_posterior()[1] @ values["rate"]
    assert abs(row["refined_mean"] - exact) < 0.2 * row["sd"]


@pytest.mark.slow
def test_an_interrupted_fit_resumes_and_is_the_equations_own():
    model = decay_model(function := Recorded(patience=40))
    with pytest.raises(KeyboardInterrupt):
        pmp.sample(model=model, random_seed=0, **QUIET)
    fit = pmp.sample(model=model, random_seed=0, **QUIET)
    assert_exact(fit, grid_posterior())
    first, *calls = function.calls  # the first is repeated, to see that it is not random
    assert first == calls[0] and len(set(calls)) == len(calls)
    assert len(function.finer_calls) <= 500
    rate, start, curve = (fit.posterior[x].values for x in ("rate", "start", "curve"))
    errors = curve - start[..., None] * np.exp(-rate[..., None] * TIMES)
    assert (
        errors.std(axis=(0, 1)) + abs(errors.mean(axis=(0, 1))) < 0.15 * curve.std((0, 1))
    ).all()


@pytest.mark.slow
def test_the_budget_cuts_the_check_short(monkeypatch):
    function, judge, counts = Recorded(), search.judge, []

    def judge_with_five_solves_left(*args, **keywords):
        counts.append(len(function.calls) + 5)
        left = property(lambda _: 1e4 * (len(function.calls) < counts[0]))
        monkeypatch.setattr(Progress, "seconds_left", left)
        return judge(*args, **keywords)

    monkeypatch.setattr(search, "judge", judge_with_five_solves_left)
    fit = pmp.sample(model=decay_model(function), max_seconds=1e4, random_seed=0, **QUIET)
    assert fit.attrs["reliable"] == 0 and "budget" in fit.attrs["verdict"]
    assert [len(function.calls)] == counts and fit.posterior.sizes["draw"] == 1000


@pytest.mark.slow
def test_an_inflated_black_box_holds_the_equations_posterior():
    with pm.Model():
        args = pm.LogNormal("rate", -0.5, 0.4), pm.LogNormal("start", 0.5, 0.4)
        box = pmp.Simulator(euler, args=args, resolution=STEPS)
        pmp.InflatedNormal("y", box, sigma=SIGMA, observed=DATA)
        fit = pmp.sample(300, tune=200, random_seed=0, **QUIET)
    assert fit.attrs["reliable"] == 1 and "n_moves" in fit.sample_stats
    values, masses = grid_posterior()
    for name, x in values.items():
        mean, draws = masses @ x, fit.posterior[name].values
        assert abs(draws.mean() - mean) < draws.std() < 2 * np.sqrt(masses @ (x - mean) ** 2)


@pytest.mark.slow
def test_a_call_with_no_seed_takes_up_the_solves_of_an_interrupted_one():
    model = decay_model(function := Recorded())
    counts = []
    for _ in range(2):  # the second call is interrupted at its first new finer solve
        function.patience = 30
        with pytest.raises(KeyboardInterrupt):
            pmp.sample(model=model, **QUIET)
        counts.append(len(function.calls))
    assert counts[0] == counts[1]


@pytest.mark.slow
def test_dask_makes_the_finer_solves_and_an_interrupt_loses_none(tmp_path):
    distributed = pytest.importorskip("distributed")
    log, marker = tmp_path / "solves", tmp_path / "interrupted"

    def logged(steps, rate, start):
        if steps != STEPS:
            with log.open("a") as file:
                print(os.getpid(), steps, rate.hex(), start.hex(), sep=",", file=file)
        return euler(steps, rate, start)

    class Interrupted(distributed.cfexecutor.ClientExecutor):
        def submit(self, *args):
            if log.exists() and len(log.read_text().split()) > 40 and not marker.exists():
                marker.touch()
                raise KeyboardInterrupt
            return super().submit(*args)

    model = decay_model(logged)
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with (
        distributed.LocalCluster(n_workers=2, **options) as cluster,
        cluster.get_client() as client,
    ):
        with pytest.raises(KeyboardInterrupt):
            pmp.sample(model=model, executor=Interrupted(client), random_seed=0, **QUIET)
        fit = pmp.sample(model=model, executor=client.get_executor(), random_seed=0, **QUIET)
    assert_exact(fit, grid_posterior())
    processes, solves = zip(*(line.split(",", 1) for line in log.read_text().split()), strict=True)
    assert str(os.getpid()) not in processes
    assert len(set(solves)) == len(solves) <= 500


@pytest.mark.slow
def test_a_solver_that_no_polynomial_follows_is_sampled_without_a_gradient():
    def ripples(rate):
        return 0.01 * np.sign(np.sin(300 * rate + TIMES))

    model = decay_model(lambda steps, rate, start: euler(steps, rate, start) + ripples(rate))
    fit = pmp.sample(model=model, random_seed=0, **QUIET)
    assert "n_moves" in fit.sample_stats
    assert_exact(fit, grid_posterior(lambda r, start: start * np.exp(-r * TIMES) + ripples(r)))


@pytest.mark.slow
def test_a_discrete_argument():
    def delayed(steps, rate, delay):
        return 2 * (1 - rate / steps) ** (steps * (TIMES - delay / 50))

    with pm.Model() as model:
        args = pm.LogNormal("rate", -0.5, 0.4), pm.DiscreteUniform("delay", -3, 3)
        pm.Normal(
            "y", pmp.Simulator(delayed, args=args, resolution=2).solve(), SIGMA, observed=DATA
        )
    rate, delay = np.reshape(np.meshgrid(np.linspace(0.4, 0.6, 401), np.arange(-3, 4)), (2, -1, 1))
    misfit = ((2 * np.exp(-rate * (TIMES - delay / 50)) - DATA) ** 2).sum(axis=1) / SIGMA**2
    rate, delay = rate.ravel(), delay.ravel()
    masses = np.exp(-(misfit + (np.log(rate) + 0.5) ** 2 / 0.4**2) / 2) / rate
    fit = pmp.sample(model=model, random_seed=0, **QUIET)
    assert_exact(fit, ({"rate": rate, "delay": delay}, masses / masses.sum()))
