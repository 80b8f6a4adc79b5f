"""A NumPy function as a forward model: what it is given, what it may return, and what is kept."""

import os
import pickle
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import stats

import pymc_probnum as pmp
from pymc_probnum.black_box import solves
from pymc_probnum.inputs import INTERPRETED, current_value
from pymc_probnum.workers import solving_on

from .support import DATA, SIGMA, STEPS, TIMES, Recorded, decay_model, euler

RATES = np.linspace(0.1, 0.9, 12)


def at_rates(function):
    """A function that solves for many rates, one level finer than the simulator's own."""
    rate, rates = pt.as_tensor(0.5).copy(), pt.vector()
    finer = pmp.Simulator(function, args=(rate, 2.0), resolution=STEPS).at_level(1).solve()
    graph = pytensor.graph.vectorize_graph(finer, {rate: rates})
    return pytensor.function([rates], graph, mode=INTERPRETED)


@pytest.mark.parametrize("mode", [INTERPRETED, None])
def test_the_density_is_that_of_the_function_and_a_failure_has_none(mode):
    def fragile(steps, rate, start):
        if rate > 1:
            raise RuntimeError("unstable")
        return euler(steps, rate, start)

    model = decay_model(fragile)
    logp = model.compile_logp([model["y"]], mode=mode)
    expected = stats.norm(euler(STEPS, 0.4, 2), SIGMA).logpdf(DATA).sum()
    assert logp({"rate_log__": np.log(0.4), "start_log__": np.log(2)}) == pytest.approx(expected)
    assert logp({"rate_log__": 0.1, "start_log__": 0.0}) == -np.inf


def test_arguments_arrive_as_users_wrote_them_and_cannot_be_spoilt():
    received = []

    def function(step, scalar, vector, count, times, name, table):
        received.append((step, scalar, vector.copy(), count, times.copy(), name, table["a"].sum()))
        vector[:], times[:], table["a"] = 0, 0, 0
        return pd.Series([scalar, count])

    with pm.Model():
        a, n = pm.Normal("a", 3), pm.Poisson("n", 4)
        args = a, [a, 1], n, pd.Series([1, 2]), "fast", pd.DataFrame({"a": [2, 3]})
        simulator = pmp.Simulator(function, args=args, step=0.5)
        assert current_value(simulator.at_level(1).solve()).tolist() == [3, 4]
    for step, call in zip([0.5, 0.5, 0.25], received, strict=True):
        np.testing.assert_equal(call, (step, 3, [3, 1], 4, [1, 2], "fast", 5))
        assert isinstance(call[1], float)
        assert range(call[3]) == range(4)


@pytest.mark.parametrize(
    ("result", "reason"),
    [
        (lambda: 1 / 0, "raised ZeroDivisionError"),
        (lambda: None, "returned None"),
        (lambda: [1.0, np.nan], "NaN or infinity in 1 of 2"),
        (lambda: [1.0], r"shape \(1,\), not \(2,\)"),
        (lambda: {"y": 1.0}, "returned a dict"),
        (lambda: np.array([1j, 1]), "not one array of real numbers"),
    ],
)
def test_a_failed_solve_is_nan_and_says_why(result, reason):
    with pm.Model():
        simulator = pmp.Simulator(
            lambda n, x: result() if x > 1 else [x, x], args=(pm.Normal("x"),), resolution=1
        )
        assert np.isnan(current_value(simulator.solve(), {"x": 2})).all()
        assert simulator.diagnose() is None
        assert pd.Series([simulator.diagnose({"x": 2})]).str.contains(reason).all()


@pytest.mark.parametrize(
    ("function", "args", "message"),
    [
        (euler, lambda x: x, r"write args=\(x,\)"),
        (euler, lambda x: (x,), "the 1 entries of `args`"),
        (euler, lambda x: ({"rate": x}, 1), "an entry of its own"),
        (lambda n, x: x.missing, lambda x: (x,), "AttributeError.*fails at draws of the prior too"),
    ],
)
def test_misuse_is_refused_when_the_model_is_built(function, args, message):
    with pm.Model(), pytest.raises((TypeError, ValueError), match=message):
        pmp.Simulator(function, args=args(pm.Normal("x")), resolution=1)


def test_a_vectorised_simulator_learns_its_shape_or_asks_for_it():
    def solve(rate, function=euler):
        return pmp.Simulator(function, args=(rate, 2.0), resolution=STEPS).solve()

    curves = current_value(pt.vectorize(solve, "()->(n)")(pt.as_tensor(RATES)))
    np.testing.assert_allclose(curves, euler(STEPS, RATES[:, None], 2))
    with pytest.raises(ValueError, match="Pass `shape`"):
        solve(pt.scalar(), lambda *args: None)


def test_a_shape_without_args_is_refused():
    with pytest.raises(TypeError, match="no `args`"):
        pmp.Simulator(lambda n: np.ones(3), resolution=1, shape=(3,))


def test_a_gradient_is_refused_with_advice():
    with pytest.raises(NotImplementedError, match=r"pmp\.sample"):
        decay_model().dlogp()


def test_the_outputs_follow_times_that_are_data():
    with pm.Model():
        times = pm.Data("times", TIMES)
        args = pm.Normal("slope", 2), times
        solution = pmp.Simulator(lambda n, a, t: np.outer(t, [a, 1]), args=args, step=1).solve()
        pm.set_data({"times": [1.0, 3.0]})
        assert current_value(solution).tolist() == [[2, 1], [6, 3]]


@pytest.mark.parametrize("stated", [None, 3])
def test_finer_models_converge_faster_than_the_solver_whatever_order_is_stated(stated):
    member = pmp.Simulator(euler, args=(0.5, 2.0), resolution=8, order=stated)
    errors = []
    for _ in range(4):
        member = member.finer(current_value)
        errors.append(abs(current_value(member.solve()) - 2 * np.exp(-0.5 * TIMES)).max())
    np.testing.assert_allclose(np.diff(np.log2(errors)), -2, atol=0.1)


def test_each_solve_is_made_once_until_memory_runs_short(monkeypatch):
    solve = at_rates(function := Recorded())
    np.testing.assert_allclose(solve(np.repeat(RATES, 2))[::2], euler(4, RATES[:, None], 2))
    solve(RATES[::-1])
    assert len(function.finer_calls) == len(RATES)
    monkeypatch.setattr(solves, "MAX_BYTES", 2000)
    np.testing.assert_allclose(solve(RATES), solve(RATES))
    assert len(RATES) < len(function.finer_calls) < 2 * len(RATES)


@pytest.mark.parametrize("threads", [0, 3])
def test_an_interrupt_loses_no_solve(threads):
    def slow(*args):
        time.sleep(0.005)
        return euler(*args)

    solve = at_rates(function := Recorded(slow, patience=5))
    with ThreadPoolExecutor(threads or 1) as pool, solving_on(pool if threads else None):
        with pytest.raises(KeyboardInterrupt):
            solve(RATES)
        np.testing.assert_allclose(solve(RATES), euler(4, RATES[:, None], 2))
    assert len(function.finer_calls) == len(RATES)


def test_only_finer_solves_of_a_quick_function_go_to_the_executor():
    with ThreadPoolExecutor(1) as pool, solving_on(pool):
        simulator = pmp.Simulator(lambda n, x: threading.get_ident(), args=(0,), resolution=1)
        assert current_value(simulator.solve()) == threading.get_ident()
        assert current_value(simulator.at_level(1).solve()) != threading.get_ident()


def test_a_model_survives_pickling():
    simulator = pickle.loads(pickle.dumps(pmp.Simulator(euler, args=(0.5, 2.0), resolution=3)))
    np.testing.assert_allclose(current_value(simulator.at_level(1).solve()), euler(6, 0.5, 2))


@pytest.mark.slow
def test_a_closure_runs_in_a_pool_of_fresh_processes():
    solve = at_rates(lambda n, rate, start: [rate, os.getpid()])
    with ProcessPoolExecutor(1, get_context("spawn")) as pool, solving_on(pool):
        rates, processes = solve(RATES).T
    np.testing.assert_array_equal(rates, RATES)
    assert os.getpid() not in processes


def test_a_random_function_is_refused_but_rounding_is_not():
    rng = np.random.default_rng(0)

    def build(scatter):
        args = (pt.constant(1.0),)
        return pmp.Simulator(lambda n, k: rng.normal(k, scatter, 2), args=args, resolution=1)

    assert build(1e-9).diagnose() is None
    with pytest.raises(ValueError, match="other outputs when called again"):
        build(0.01)
