"""The example problem, from its files to a checked and plotted fit."""

from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from numpy.testing import assert_allclose

import pymc_probnum as pmp

from .support import sbml, version1

EXAMPLE = Path(__file__).parents[2] / "case_studies" / "signalling"
TRUTH = {"k_on": 0.08, "k_phos": 0.9, "k_turnover": 0.04, "scale": 40, "sd_phosphatase": 0.02}


def panels(plots):
    return {axes.get_title(): axes for axes in plots.viz["plot"].to_numpy()}


def test_the_plot_shows_curves_steady_states_and_dose_responses():
    conditions = {"low": {"dose": 1}, "high": {"dose": 3}}
    formulas = ["k * dose / (1 + exp(-time))", "k * dose"]
    problem = version1(sbml(parameters={"dose": 0}), formulas, [0, 4, np.inf], {"k": 1}, conditions)
    problem.measurement_df = problem.measurement_df.query(
        "observableId == 'observable0' or time == 4"
    )
    fit = az.from_dict({"posterior": {"k": np.linspace(1, 3, 51)[None]}})
    course, response = panels(pmp.plot_petab(problem, fit, prob=0.5)).values()
    curve, steady, data = course.lines[:3]
    assert_allclose(curve.get_ydata(), 2 / (1 + np.exp(-curve.get_xdata())))
    assert_allclose(course.collections[0].get_datalim(course.transData).y1, 2.5 / (1 + np.exp(-4)))
    assert (steady.get_ydata(), course.get_xticklabels()[-1].get_text()) == ([2], "∞")
    assert_allclose(data.get_xydata(), [[0, 1], [4, 1], [*steady.get_xdata(), 1]])
    assert [x.get_text() for x in response.get_xticklabels()] == ["low", "high"]
    assert_allclose(response.lines[2].get_xydata(), [[1, 6]])
    chosen = panels(
        pmp.plot_petab(problem, {"k": 5}, observables="observable1", experiments="high")
    )
    assert_allclose(chosen.pop("observable1").lines[0].get_ydata(), 15)
    with pytest.raises(ValueError, match="`experiments` has 'none'"):
        pmp.plot_petab(problem, experiments=["none"])


def test_a_selection_may_leave_parameters_unused():
    formulas = ["observableParameter1_observable0 * time", "k * time"]
    problem = version1(sbml(), formulas, [1, 2], {"gain": 3, "k": 2})
    problem.measurement_df["observableParameters"] = ["gain", "gain", None, None]
    (axes,) = panels(pmp.plot_petab(problem, observables="observable1")).values()
    assert_allclose(axes.lines[0].get_ydata(), 2 * axes.lines[0].get_xdata())


@pytest.mark.slow
def test_a_failed_solve_is_rejected_and_names_its_experiment():
    document = sbml(parameters={"x": 1, "k": 1, "sign": 1}, rates={"x": "sign * (1 + k^2) * x^2"})
    problem = version1(document, ["x"], [2], {"k": 1}, {"calm": {"sign": -1}, "wild": {"sign": 1}})
    model = pmp.from_petab(problem)
    assert model.point_logps()["measurement"] == -np.inf
    with pytest.raises(ValueError, match=r"experiment 'wild'.*blows up"):
        pmp.find_start(model=model, random_seed=1)


@pytest.mark.slow
def test_the_example_is_sampled_saved_and_predicted_from(tmp_path):
    with pmp.from_petab(EXAMPLE / "problem.yaml"):
        fit = pm.sample(200, tune=200, chains=1, random_seed=1, quiet=True)
        pm.compute_log_likelihood(fit, progressbar=False)
    fit.to_netcdf(tmp_path / "fit.nc")
    fit = az.from_netcdf(tmp_path / "fit.nc")
    for name, truth in TRUTH.items():
        assert abs(fit.posterior[name].mean() - np.log10(truth)) < 3 * fit.posterior[name].std()
    table = pd.read_csv(EXAMPLE / "measurements.tsv", sep="\t")
    assert_allclose(fit.observed_data["measurement"], table["measurement"])
    assert fit.log_likelihood["measurement"].sizes == {"chain": 1, "draw": 200, "row": len(table)}
    pulse = pmp.from_petab(EXAMPLE / "pulse.yaml")
    predicted = pm.sample_posterior_predictive(fit, pulse, random_seed=1, progressbar=False)
    draws = predicted.posterior_predictive["measurement"]
    errors = (draws - predicted.observed_data["measurement"]).mean("draw") / draws.std("draw")
    assert 0.5 < errors.std() < 1.5
