"""PEtab's own test suite, and published problems, with no solver option given."""

import json

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import yaml

import pymc_probnum as pmp
from tests.support import value

from .support import assert_gradient_is_right, log_likelihood

SUITE = [
    *(("v1.0.0", f"{i:04}") for i in range(1, 21)),
    *(("v2.0.0", f"{i:04}") for i in range(1, 33) if i != 19),
]
# Priors, logarithmic noise and placeholders, on kernels that they share.
QUICK = {("v1.0.0", "0006"), ("v1.0.0", "0007"), ("v2.0.0", "0024"), ("v2.0.0", "0025")}
PUBLISHED = """
    Armistead_CellDeathDis2024 Bachmann_MSB2011 Boehm_JProteomeRes2014 Borghans_BiophysChem1997
    Brannmark_JBC2010 Chen_MSB2009 Fiedler_BMCSystBiol2016 Fujita_SciSignal2010 Giordano_Nature2020
    Isensee_JCB2018 Laske_PLOSComputBiol2019 Lucarelli_CellSystems2018 Perelson_Science1996
    Schwen_PONE2014 Weber_BMC2015 Zhao_QuantBiol2020 Zheng_PNAS2012
"""


def nominal_values(path):
    """Of the estimated parameters, on their scales."""
    config = yaml.safe_load(path.read_text())
    (file,) = np.atleast_1d(config.get("parameter_file") or config["parameter_files"])
    table = pd.read_csv(path.parent / file, sep="\t", index_col="parameterId")
    scales = {"lin": float, "log": np.log, "log10": np.log10}
    return {
        name: scales[row.get("parameterScale", "lin")](row["nominalValue"])
        for name, row in table.iterrows()
        if row["estimate"]
    }


@pytest.mark.parametrize(
    ("version", "case"),
    [pytest.param(*x, marks=[] if x in QUICK else pytest.mark.slow) for x in SUITE],
)
def test_a_case_of_the_suite_has_its_likelihood_and_priors(shared_data, version, case):
    folder = shared_data / "petab" / "test_suite" / version / case
    solution = yaml.safe_load((folder / f"_{case}_solution.yaml").read_text())
    model, nominal = pmp.from_petab(path := folder / f"_{case}.yaml"), nominal_values(path)
    assert [rv.name for rv in model.free_RVs] == [*nominal]
    found = log_likelihood(model)([*nominal.values()])
    assert found == pytest.approx(solution["llh"], abs=solution["tol_llh"], rel=0)
    for name, expected in solution.get("log_prior", {}).items():
        found = value(pm.logp(model[name], nominal[name]))
        assert found == pytest.approx(expected, abs=solution["tol_log_prior"], rel=0), name


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED.split())
def test_a_published_problem_has_its_likelihood_and_gradient(shared_data, name):
    folder = shared_data / "petab" / "problems"
    expected = json.loads((folder / "reference.json").read_text())[name]["log_likelihood"]
    model = pmp.from_petab(path := folder / name / f"{name}.yaml")
    function, point = log_likelihood(model, True), np.array([*nominal_values(path).values()])
    assert function(point)[0] == pytest.approx(expected, abs=1e-3, rel=1e-6)
    # The nominal values are an optimum, where the gradient would be lost in the solver's error.
    moved = point + 0.02 * np.random.default_rng(1).uniform(size=len(point))
    assert_gradient_is_right(function, moved, step=2e-4, rtol=2e-3)
