"""PEtab's own test suite, and published problems, with no solver option given."""

import pymc as pm
import pytest
import yaml

import pymc_probnum as pmp
from benchmarks.petab_accuracy import log_likelihood, nominal_values, published
from tests.support import value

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
    expected, found, gradient_error = published(shared_data / "petab" / "problems", name)
    assert found == pytest.approx(expected, abs=1e-3, rel=1e-6)
    assert gradient_error < 2e-3
