"""Priors, noise models, and what is said of tables that cannot be right."""

import pickle
import sys

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from petab.v1.priors import Prior
from scipy import integrate, stats

import pymc_probnum as pmp
from tests.support import PYTHON, value

from .support import sbml, simulated, version1, version2

PRIORS = {
    "uniform": (0.5, 30),
    "normal": (2, 3),
    "laplace": (2, 3),
    "logNormal": (0.5, 1),
    "logLaplace": (0.5, 1),
    "parameterScaleUniform": (-0.5, 0.7),
    "parameterScaleNormal": (0.2, 0.4),
    "parameterScaleLaplace": (0.2, 0.4),
}


def constants(names, observables=("1",), times=(0,)):
    values = dict.fromkeys(names, 1.5)
    return version1(sbml(parameters=values), observables, times, values)


def with_priors(scale):
    problem = constants(PRIORS)
    problem.parameter_df = problem.parameter_df.assign(
        parameterScale=scale,
        lowerBound=0.1,
        upperBound=8.0,
        objectivePriorType=[*PRIORS],
        objectivePriorParameters=[f"{a};{b}" for a, b in PRIORS.values()],
    )
    return pmp.from_petab(problem)


@pytest.mark.slow
@pytest.mark.parametrize("scale", ["lin", "log", "log10"])
def test_a_prior_is_the_librarys_and_its_draws_follow_it(scale):
    model = with_priors(scale)
    draws = pm.draw(model.free_RVs, 300, random_seed=1, mode=PYTHON)
    for rv, own in zip(model.free_RVs, draws, strict=True):
        prior = rv.owner.op.prior
        grid = np.linspace(prior.lower, prior.upper, 2001)[1:-1]
        density = np.exp(value(pm.logp(rv, grid)))
        known = Prior(rv.name, PRIORS[rv.name], (0.1, 8.0), scale)
        assert_allclose(density, known.pdf(grid, x_scaled=True, rescale=True), rtol=1e-9)
        cdf = integrate.cumulative_trapezoid(density, grid, initial=0)
        assert cdf[-1] == pytest.approx(1, abs=0.01)
        assert stats.kstest(np.interp(own, grid, cdf), "uniform").pvalue > 1e-3
        x = pt.dscalar()
        slope = pt.grad(pm.logp(rv, x), x).eval({x: grid[700]}, mode=PYTHON)
        assert slope == pytest.approx(np.gradient(np.log(density), grid)[700], rel=1e-4, abs=1e-8)
        assert value(pm.logp(rv, prior.upper + 0.01)) == -np.inf


def test_the_transformed_density_and_its_gradient_are_those_of_pymcs_own_variables():
    ranges = {"a": (-1, 3), "b": (0, np.inf), "c": (-np.inf, 2), "d": (-np.inf, np.inf)}
    problem = constants(ranges, ["a * b + c * d"])
    problem.parameter_df[["lowerBound", "upperBound"]] = np.array([*ranges.values()])
    problem.parameter_df[["objectivePriorType", "objectivePriorParameters"]] = "normal", "1;2"
    with pm.Model() as plain:
        a, b, c = (
            pm.TruncatedNormal(x, 1, 2, lower=ranges[x][0], upper=ranges[x][1]) for x in "abc"
        )
        pm.Normal("measurement", a * b + c * pm.Normal("d", 1, 2), observed=[1.0])
    model = pickle.loads(pickle.dumps(pmp.from_petab(problem).logp()))
    inputs = {x.name: x for x in pm.pytensorf.inputvars(model)}
    ours = [inputs[x.name] for x in plain.value_vars]
    functions = [
        pm.compile(x, [logp, *pt.grad(logp, x)], mode=PYTHON)
        for x, logp in [(ours, model), (plain.value_vars, plain.logp())]
    ]
    for point in [np.zeros(4), *np.random.default_rng(0).normal(size=(3, 4))]:
        assert_allclose(*(function(*point) for function in functions), rtol=1e-6, atol=1e-7)


def test_the_graph_that_is_compiled_does_not_grow_with_the_parameters():
    def size(n):
        names = [f"k{i}" for i in range(n)]
        model = pmp.from_petab(constants(names, names))
        function = model.logp_dlogp_function(
            ravel_inputs=True, mode=PYTHON.clone(optimizer="fast_run")
        )
        return len(function._pytensor_function.maker.fgraph.apply_nodes)

    assert size(12) == size(3)


def test_sampling_starts_at_the_nominal_values_or_just_inside_their_bounds():
    problem = constants("abc")
    problem.parameter_df["nominalValue"] = [7.0, 100.0, np.nan]
    model = pmp.from_petab(problem)
    starts = [value(pm.distributions.distribution.support_point(rv)) for rv in model.free_RVs]
    assert_allclose(starts, [7, 99.8, 0], atol=1e-12)


def test_each_noise_model_has_its_density_and_its_draws():
    problem = constants("x", ["x"] * 6, [0] * 400)
    problem.observable_df["observableTransformation"] = ["lin", "log", "log10"] * 2
    problem.observable_df["noiseDistribution"] = ["normal"] * 3 + ["laplace"] * 3
    problem.observable_df["noiseFormula"] = [f"0.2 * observable{i}" for i in range(6)]
    problem.measurement_df["measurement"] = 2.0
    model = pm.do(pmp.from_petab(problem), {"x": 1.5})
    (terms,) = model.compile_logp(sum=False, mode=PYTHON)({})
    draws = pm.draw(model["measurement"], random_seed=1, mode=PYTHON).reshape(6, -1)
    scales = [(lambda x: x, 1), (np.log, 1 / 2), (np.log10, 1 / (2 * np.log(10)))]
    kinds = [(family, *scale) for family in (stats.norm, stats.laplace) for scale in scales]
    for (family, scaled, slope), term, own in zip(kinds, terms[::400], draws, strict=True):
        known = family(scaled(1.5), 0.3)
        assert term == pytest.approx(np.log(known.pdf(scaled(2.0)) * slope))
        assert stats.kstest(scaled(own), known.cdf).pvalue > 1e-3


def test_rows_keep_the_tables_order_and_are_labelled():
    conditions = {"low": {"x": 1}, "high": {"x": "k"}}
    document = sbml(parameters={"x": 0})
    problem = version1(document, ["x + time"], [2, 0, 2], {"k": 5}, conditions)
    problem.measurement_df = problem.measurement_df.iloc[[3, 0, 1, 5]]
    assert_allclose(simulated(problem), [7, 3, 1, 7])
    model = pmp.from_petab(problem)
    assert model.named_vars_to_dims == {"simulation": ("row",), "measurement": ("row",)}
    labels = ["high, t=2", "low, t=2", "low, t=0", "high, t=2 (2)"]
    assert model.coords["row"] == tuple(f"observable0, {label}" for label in labels)


MISTAKES = [
    ("measurement", "observableId", "other", "Row 1 .* observable 'other'"),
    ("measurement", "simulationConditionId", "other", "Row 1 .* condition 'other'"),
    ("measurement", "measurement", np.nan, "Row 1 .* no measurement"),
    ("measurement", "measurement", "1,5", "Row 1 .* '1,5' as measurement"),
    ("measurement", "time", -1, "time -1.0, but its experiment starts at 0"),
    ("measurement", "noiseParameters", "1;2", "2 noiseParameters, but observable0 takes 0"),
    ("measurement", "noise parameter", "1", "Is that noiseParameters?"),
    ("observable", "observableFormula", "k + q", "uses q, which is in neither"),
    ("observable", "observableFormula", "__import__('os')", "no PEtab formula"),
    ("observable", "noiseFormula", np.nan, "noiseFormula is empty"),
    ("observable", "noiseFormula", 0, "noise of observable0 is 0"),
    ("observable", "noiseDistribution", "student", "one of normal, laplace"),
    ("parameter", "estimate", "yes", "'yes' as estimate"),
    ("parameter", "lowerBound", 100, "leave no room"),
    ("parameter", "objectivePriorType", "normal", "needs location;scale"),
    ("parameter", "objectivePriorParameters", "200;300", "no probability"),
    ("condition", "k", 1, "Both the parameter table and a condition set k"),
    ("condition", "typo", 1, "sets typo, but neither"),
    ("condition", "ruled", 1, "sets ruled, but so does a rule"),
]


@pytest.mark.parametrize(("table", "column", "cell", "message"), MISTAKES)
def test_a_mistake_in_a_table_is_named(table, column, cell, message):
    document = sbml(parameters={"k": 1, "ruled": None}, rules={"ruled": "k"})
    problem = version1(document, ["k"], [0], {"k": 1})
    getattr(problem, f"{table}_df")[column] = cell
    with pytest.raises(ValueError, match=message):
        pmp.from_petab(problem)


def test_a_parameter_that_a_fit_would_lose_is_refused():
    with pytest.raises(ValueError, match="parameter draw has the name of a dimension"):
        pmp.from_petab(constants(["draw"]))


def test_a_file_that_cannot_be_read_is_named(tmp_path):
    (tmp_path / "problem.yaml").write_text("format_version: 2.0.0\ncondition_files: [doses.tsv]")
    texts = {
        "conditionId,targetId\nlow,A": "doses.tsv has the columns .* lacks conditionId",
        "conditionId\ttargetId\nlow\tA\n\tB": "Row 2 of .*doses.tsv has no conditionId",
        "conditionId\ttargetId\nlow\tA\n\t": "Row 2 of .*doses.tsv has no conditionId",
        "": "doses.tsv is no table",
    }
    for text, message in texts.items():
        (tmp_path / "doses.tsv").write_text(text)
        with pytest.raises(ValueError, match=message):
            pmp.from_petab(tmp_path)


def test_what_is_no_problem_is_refused(tmp_path, monkeypatch):
    with pytest.raises(TypeError, match="path of a PEtab YAML file"):
        pmp.from_petab(3)
    with pytest.raises(FileNotFoundError):
        pmp.from_petab(tmp_path / "absent.yaml")
    (tmp_path / "problem.yaml").write_text("format_version: 2.0.0\nextensions: {sciml: {}}")
    with pytest.raises(NotImplementedError, match="extension `sciml`"):
        pmp.from_petab(tmp_path)
    problem = version2(sbml(), ["1"], [0])
    problem.models *= 2
    with pytest.raises(NotImplementedError, match="2 models"):
        pmp.from_petab(problem)
    monkeypatch.setitem(sys.modules, "petab", None)
    with pytest.raises(ImportError, match="`petab` extra"):
        pmp.from_petab(tmp_path)
