"""The tools on every way of writing a model. Euler's step puts the rate near 0.47, not 0.5."""

import numpy as np
import pymc as pm
import pytest
from pymc.initial_point import make_initial_point_fn

import pymc_probnum as pmp
from pymc_probnum.model_graph.coordinates import is_discrete
from tests.fits import fit_of
from tests.model_graph.zoo import MODELS
from tests.support import PYTHON, TIGHT

QUICK = ["discrete", "imputed_counts", "labelled", "minibatch"]
NAMES = [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in MODELS]
# The default noise corrects the solver. A narrow prior or correlated errors move the mode a little.
CORRECTED = [x for x in MODELS if "inflated" in x or "replicated" in x] + ["nested", "chained"]
MODES = dict.fromkeys(CORRECTED, 0.5) | {"discrete": 0.476, "imputed_jointly": 0.476}
CANNOT_SIMULATE = {
    "discrete": "discrete variables",
    "indexed": "discrete variables",
    "minibatch": "pm.Minibatch",
    "own_density": "only a log-density",
}


def starts(model, n):
    """A fit of the mode and then of chains' starts, which lie about where the posterior does."""
    initvals = pmp.find_start(model, n_starts=2, mode=PYTHON)["initvals"]
    assert list(initvals) == [rv.name for rv in model.free_RVs]
    continuous = {rv for rv in model.free_RVs if not is_discrete(rv)}
    draw = make_initial_point_fn(
        model=model, overrides=initvals, jitter_rvs=continuous, return_transformed=False
    )
    points = [initvals, *(draw(seed) for seed in range(n))]
    rate = pm.compile(model.free_RVs, model["rate"], mode=PYTHON, on_unused_input="ignore")
    draws = {name: np.array([point[name] for point in points]) for name in initvals}
    return fit_of(**draws, rate=[rate(*point.values()) for point in points])


@pytest.mark.parametrize("name", NAMES)
def test_chains_start_at_the_coarse_rate_and_the_check_finds_the_true_one(name):
    model = MODELS[name](pmp.Euler(0.25))
    fit = starts(model, 400)
    rate = fit.posterior["rate"]
    assert rate[0, 0] == pytest.approx(MODES.get(name, 0.47), abs=0.004)
    assert 0.001 < rate.std() < 0.025
    report = pmp.check_solver(fit, model, draws=100)
    row = report.table.loc["k" if name == "chained" else "rate"]  # that rate needs a solve
    assert row["refined_mean"] == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize("name", NAMES)
def test_a_coverage_study_recovers_its_truths_or_says_why_it_cannot(name):
    has_noise = name in ("nested", "chained") or "inflated" in name or "replicated" in name
    model = MODELS[name](pmp.RK4(0.25) if has_noise else TIGHT)
    options = {"n_datasets": 10, "progressbar": False, "random_seed": 0, "mode": PYTHON}
    if name in CANNOT_SIMULATE:
        with pytest.raises(ValueError, match=CANNOT_SIMULATE[name]):
            pmp.coverage_study(model, **options)
        return
    study = pmp.coverage_study(model, **options)
    assert study.failures == 0
    assert (study.fits["truth"].std("dataset") > 0).all()
    assert (study.table["error"] < 2 * study.table["sd"]).all()
