import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pymc_probnum as pmp
from pymc_probnum.model_graph.swap import inflated_variables
from pymc_probnum.sampling.learned_model import inflated
from pymc_probnum.sampling.level import CorrectedSolve
from pymc_probnum.sampling.space import PointLayout
from tests.fits import decay_model as randomised_decay_model
from tests.support import value

from .support import QUIET, assert_matches, decay_model, decay_posterior, rod_model, rod_posterior

SETTINGS = {"random_seed": 1, "progressbar": False}


@pytest.mark.slow
def test_a_normal_likelihood_is_inflated_for_plain_sampling():
    model = rod_model()
    learned = pmp.learn_error(model, **SETTINGS)
    assert [rv.name for rv in inflated_variables(learned)] == ["y"]
    assert not inflated_variables(model)
    fit = pm.sample(model=learned, **QUIET)
    assert_matches(fit, ["a", "c"], rod_posterior())
    assert pmp.check_solver(fit, learned).reliable
    assert np.isfinite(pmp.compute_log_likelihood(fit, learned).log_likelihood["y"]).all()


@pytest.mark.slow
def test_any_other_likelihood_samples_the_noise():
    fit = pm.sample(model=pmp.learn_error(rod_model(pm.StudentT, nu=4), **SETTINGS), **QUIET)
    assert "learned_error_noise" in fit.posterior
    assert_matches(fit, ["a", "c"], rod_posterior(stats.t(4)))


@pytest.mark.slow
def test_an_odes_error_can_be_learnt():
    fit = pm.sample(model=pmp.learn_error(decay_model(pmp.Euler(0.5)), **SETTINGS), **QUIET)
    assert_matches(fit, ["k"], decay_posterior())


def test_misuse_is_refused():
    with pytest.raises(ValueError, match="already stands for"):
        pmp.learn_error(randomised_decay_model("inflated"))
    with pytest.raises(ValueError, match="`max_solves` is 3"):
        pmp.learn_error(rod_model(), max_solves=3)


def test_data_that_the_solve_reads_must_not_change():
    with pm.Model() as model:
        times, k = pm.Data("times", [1.0, 2.0]), pm.Normal("k")
        solution = pmp.Simulator(lambda n: k * times, resolution=1).solve()
        pm.Normal("y", pm.Deterministic("z", solution), observed=pm.Data("data", [1.0, 2.0]))
    mark = solution.owner
    solve = CorrectedSolve(PointLayout(model), mark, mark.inputs[0], "error", False)
    learned = inflated(model, {mark: (solve, solve.misses)})

    def predicted():
        return value(pm.do(learned, {"k": 3.0})["z"])

    learned.set_data("data", [0.0, 0.0])
    np.testing.assert_allclose(predicted(), [3, 6])
    for new in [1.0, 5.0], [1.0, 2.0, 3.0], [1.0]:
        learned.set_data("times", new)
        with pytest.raises(ValueError, match=r"\(`times`\) have changed"):
            predicted()
