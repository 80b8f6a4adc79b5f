import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
from scipy import special, stats

import pymc_probnum as pmp
from benchmarks import genz
from benchmarks.layered_diffusion import DECAY, PRIORS, midpoint_pressure
from pymc_probnum.estimators.leja import uniform_rule

UNIFORM, NORMAL = stats.uniform(-1, 2), stats.norm()


@pytest.fixture(scope="module")
def reference(shared_data):
    return json.loads((shared_data / "diffusion_1d" / "reference.json").read_text())


def test_nodes_are_the_symmetrised_leja_points(reference):
    expected, nodes = reference["symmetrised_leja_nonnegative_nodes"], uniform_rule().nodes
    np.testing.assert_allclose(nodes[1 : 2 * len(expected) - 1 : 2], expected[1:], atol=1e-12)
    np.testing.assert_array_equal(nodes[1::2], -nodes[2::2])


def test_prior_mean_of_the_diffusion_model(reference):
    result = pmp.smolyak(midpoint_pressure, PRIORS, rtol=1e-10)
    assert result.converged
    assert result.value == pytest.approx(reference["section5"]["prior_mean"], rel=1e-10)


@pytest.mark.parametrize("seed", range(5))
def test_random_polynomials_are_integrated_exactly(seed):
    rng = np.random.default_rng(seed)
    priors = [stats.uniform(0.5, 1), stats.norm(1, 0.5), stats.beta(2, 3), stats.laplace(1, 0.2)]
    powers, weights = rng.integers(4, size=(6, 4)), rng.normal(size=6)
    exact = weights @ [np.prod([*map(lambda p, k: p.moment(k), priors, row)]) for row in powers]
    result = pmp.smolyak(lambda x: (x[:, None] ** powers).prod(axis=2) @ weights, priors, atol=1e-8)
    assert result.converged
    assert result.value == pytest.approx(exact, abs=1e-8)


@pytest.mark.parametrize(
    "prior",
    [
        stats.gamma(3),
        stats.expon(),
        stats.beta(0.5, 0.5),
        stats.beta(200, 100),
        stats.lognorm(0.5),
        stats.t(5),
        stats.logistic(),
        stats.halfnorm(),
        stats.triang(0.3),
        stats.truncnorm(-1, 3),
    ],
    ids=lambda prior: prior.dist.name,
)
def test_other_priors_give_their_moments(prior):
    result = pmp.smolyak(lambda x: x**2, [prior], rtol=1e-8)
    assert result.converged
    assert result.value == pytest.approx([prior.moment(2)], rel=1e-8)


@pytest.mark.parametrize(
    ("f", "priors", "exact"),
    [
        (lambda x: np.exp(x[:, 0] * x[:, 1]), [UNIFORM] * 2, special.shichi(1)[0]),
        (lambda x: (x[:, 0] * x[:, 1]) ** 2, [UNIFORM] * 2, 1 / 9),
        (lambda x: x.sum(axis=1) + (x[:, 0] * x[:, 1]) ** 2, [UNIFORM] * 2, 1 / 9),
        (lambda x: (x[:, 40] * x[:, 61]) ** 2, [UNIFORM] * 64, 1 / 9),
        (lambda x: np.sin(np.pi * x[:, 0]) ** 2, [UNIFORM], 1 / 2),
        (lambda x: np.sin(x[:, 0]), [UNIFORM] * 2, 0),
        (lambda x: np.zeros(len(x)), [UNIFORM], 0),
        (
            lambda x: np.exp(x[:, 0]) * np.cos(x[:, 1]) + x[:, 2] ** 4 - 3 * x[:, 2] ** 2,
            [NORMAL] * 3,
            1,
        ),
    ],
)
def test_symmetry_does_not_stop_a_run_early(f, priors, exact):
    result = pmp.smolyak(f, priors, rtol=1e-8)
    assert result.converged
    assert result.value == pytest.approx(exact, rel=1e-8, abs=1e-12)


@pytest.mark.parametrize("family", genz.SMOOTH)
def test_smooth_genz_families_converge_within_the_tolerance(family):
    runs = genz.sweep(family, repeats=2, dimensions=(1, 2, 3, 5), max_evaluations=100_000, seed=1)
    assert runs["converged"].all()
    assert (runs["miss"] <= 1).all()


@pytest.mark.parametrize("family", genz.ROUGH)
def test_rough_genz_families_are_right_or_within_a_useful_error(family):
    runs = genz.sweep(family, repeats=2, dimensions=(1, 2, 3, 5), max_evaluations=3000, seed=1)
    converged, others = runs[runs["converged"]], runs[~runs["converged"]]
    assert (converged["miss"] <= 1).all()
    assert len(others) >= 10
    assert (others["excess"] <= 1).all()
    assert others["excess"].median() > 1e-3


def test_a_long_tail_is_held_to_the_relative_tolerance():
    result = pmp.smolyak(lambda x: np.exp(5 * x[:, 0]), [NORMAL])
    assert result.converged
    assert result.value == pytest.approx(np.exp(12.5), rel=1e-6)


def test_order_of_parameters_does_not_matter_and_known_decay_saves_solves():
    plain = pmp.smolyak(midpoint_pressure, PRIORS)
    for decay in (None, DECAY[::-1]):
        flipped = pmp.smolyak(lambda y: midpoint_pressure(y[:, ::-1]), PRIORS, decay=decay)
        assert flipped.value == pytest.approx(plain.value, rel=1e-6)
    assert flipped.evaluations < 0.7 * plain.evaluations


def test_wrongly_claimed_order_is_caught():
    result = pmp.smolyak(lambda x: np.exp(x[:, -1]), [UNIFORM] * 8, decay="ordered")
    assert result.value == pytest.approx(np.sinh(1), rel=1e-6)


def test_outputs_keep_their_shape_and_each_meets_its_own_tolerance():
    scales = np.array([[1e-9, 1.0, 1e9], [2.0, 3.0, 4.0]])
    rates = np.array([[3.0], [0.1]])
    result = pmp.smolyak(lambda x: scales * np.exp(x[:, :1, None] * rates), [UNIFORM], rtol=1e-9)
    assert result.error.shape == (2, 3)
    np.testing.assert_allclose(result.value, scales * np.sinh(rates) / rates, rtol=1e-9)


def test_refining_solves_no_point_twice():
    points = []

    def f(y):
        points.extend(map(bytes, y))
        return midpoint_pressure(y)

    coarse = pmp.smolyak(f, PRIORS, rtol=1e-4)
    assert coarse.evaluations == len(points)
    fine = coarse.refine(rtol=1e-8)
    assert coarse.evaluations < fine.evaluations == len(points) == len(set(points))
    assert fine.value == pytest.approx(pmp.smolyak(f, PRIORS, rtol=1e-8).value, rel=1e-14)


@pytest.mark.parametrize("budget", [1, 10, 130, 300])
def test_a_small_budget_is_kept_and_reported(budget):
    with pytest.warns(pmp.ConvergenceWarning, match="max_evaluations"):
        result = pmp.smolyak(midpoint_pressure, PRIORS, rtol=1e-9, max_evaluations=budget)
    assert not result.converged
    assert result.evaluations <= budget
    assert abs(result.value - pmp.smolyak(midpoint_pressure, PRIORS).value) < result.error


def test_a_nan_names_its_node():
    with pytest.raises(ValueError, match=r"nan at the node \[0.0, -1.0\]"):
        pmp.smolyak(lambda x: np.where(x[:, 1] == -1, np.nan, 1.0), [UNIFORM] * 2)


@pytest.mark.parametrize(
    ("f", "priors", "options", "message"),
    [
        (np.sin, NORMAL, {}, "list"),
        (np.sin, [stats.norm], {}, "frozen"),
        (np.sin, [stats.poisson(2)], {}, "continuous"),
        (np.sin, [stats.norm([0, 1])], {}, "array parameters"),
        (np.sin, [stats.norm(0, -1)], {}, "invalid"),
        (np.sin, [], {}, "1 to 4096"),
        (np.sum, [NORMAL], {}, "one row a point"),
        (lambda x: 1j * x, [NORMAL], {}, "real"),
        (np.sin, [NORMAL], {"rtol": -1}, "rtol"),
        (np.sin, [NORMAL], {"max_evaluations": 0}, "max_evaluations"),
        (np.sin, [NORMAL], {"decay": [1, 2]}, "decay"),
        (np.sin, [NORMAL], {"executor": 4}, "Executor"),
    ],
)
def test_misuse_is_named(f, priors, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pmp.smolyak(f, priors, **options)


def test_results_print_and_pickle(capsys):
    result = pmp.smolyak(lambda x: x[:, 0] ** 2, [NORMAL], progressbar=True)
    assert f"{result.evaluations}/{result.evaluations}" in capsys.readouterr().out
    assert "converged    yes" in repr(result)
    assert "<table>" in result._repr_html_()
    assert pickle.loads(pickle.dumps(result)).value == result.value


def test_the_estimators_do_not_import_pymc():
    script = """
import sys, pymc_probnum as pmp
from scipy import stats
problem = pmp.InverseProblem(lambda x: x[:, 0], [stats.norm()], sigma=0.1)
pmp.smolyak(problem.forward, problem.priors), problem.posterior_mean(1), problem.surrogate()([1])
pmp.binned_mlmc(problem, [1, 2])
assert not {"pymc", "pytensor"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
