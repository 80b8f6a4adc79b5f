"""Densities and coordinates against PyMC's own, for every way of writing a model."""

import itertools

import cloudpickle
import numpy as np
import pymc as pm
import pytest
from pytensor.graph import Variable
from scipy import stats

import pymc_probnum as pmp
from pymc_probnum.model_graph.coordinates import Coordinates, is_discrete
from pymc_probnum.model_graph.evaluate import batched
from pymc_probnum.model_graph.log_density import compile_gradient, log_densities, total
from pymc_probnum.model_graph.swap import solver_noise
from tests.model_graph.zoo import DATA, MODELS, SIGMA, TIMES
from tests.support import PYTHON

COARSE, FINE = pmp.Euler(0.25), pmp.Euler(0.125)
RANDOMISED = ["nested", "chained", "replicated", "replicated_noise"]
RANDOMISED += [name for name in MODELS if "inflated" in name]


def refine(ode):
    return ode.with_method(FINE)


@pytest.mark.parametrize("name", [x for x in MODELS if x not in ("minibatch", *RANDOMISED)])
def test_a_swapped_model_has_the_density_of_one_that_was_built_so(name):
    model, built, rng = MODELS[name](COARSE), MODELS[name](FINE), np.random.default_rng(0)
    point = built.initial_point()
    for rv, key in zip(built.free_RVs, point, strict=True):
        if not is_discrete(rv):
            point[key] = np.asarray(rng.normal(point[key], 0.05))
    terms, coordinates = log_densities(model, refine), Coordinates(model, model.free_RVs)
    density = compile_gradient(coordinates, total(terms, list(terms)), [], PYTHON)
    logp, _ = density(np.hstack([*map(np.ravel, point.values())]).astype(float))
    assert logp == pytest.approx(built.compile_logp(mode=PYTHON)(point), rel=1e-9)


def likelihood(model, swap, **values):
    logp = total(log_densities(model, swap), model.observed_RVs)
    return batched(model, [logp])({model[x]: np.array([v]) for x, v in values.items()})[0][0]


def normal_logp(k, sigma=SIGMA):
    return stats.norm.logpdf(DATA, 2 * (1 - k / 8) ** (8 * TIMES), sigma).sum()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("minibatch", normal_logp(0.49)),
        ("intervened_and_inflated", normal_logp(0.49)),
        ("custom_inflated", normal_logp(0.49)),
        ("replicated", 2 * normal_logp(0.49)),
        ("replicated_noise", normal_logp(0.49)),
        ("chained", normal_logp((1 - 0.49 / 8) ** 8 / DATA[0])),
        (
            "inflated_mixture",
            np.log(0.7 * np.exp(normal_logp(0.49)) + 0.3 * np.exp(normal_logp(0.49, 10 * SIGMA))),
        ),
    ],
)
def test_a_swap_switches_noise_off_and_sees_all_the_data(name, expected):
    assert likelihood(MODELS[name](COARSE), refine, k=0.49) == pytest.approx(expected)


@pytest.mark.parametrize("name", ["plain", "intervened_and_inflated"])
def test_marks_survive_another_process_and_then_an_intervention(name, monkeypatch):
    pickled = cloudpickle.dumps(MODELS[name](COARSE))
    monkeypatch.setattr(Variable, "__count__", itertools.count())
    model = cloudpickle.loads(pickled)
    model = pm.do(model, {"rate": 0.49})
    assert likelihood(model, refine, k=2.0) == pytest.approx(normal_logp(0.49))


def test_solver_noise_is_known_by_its_mark_and_not_by_its_name():
    assert solver_noise(MODELS["namesakes"](COARSE)) == []
    model = MODELS["nested"](COARSE).copy()
    assert solver_noise(model) == [model["data::z_noise"]]


def test_a_forward_model_from_another_model_is_refused():
    with pm.Model():
        stranger = pmp.ODE(lambda t, y, k: -k * y, 2, TIMES, args=(pm.Normal("k"),))
    with pytest.raises(ValueError, match="not its own"):
        likelihood(MODELS["plain"](COARSE), lambda ode: stranger, k=0.49)
