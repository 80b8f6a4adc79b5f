"""SBML's features against closed forms."""

import math

import libsbml
import numpy as np
import pytest
from numpy.testing import assert_allclose

import pymc_probnum as pmp
from benchmarks.petab_accuracy import gradient_error, log_likelihood

from .support import (
    fill,
    nominal,
    sbml,
    simulated,
    version1,
    version2,
)

T = np.array([0.0, 1.0, 2.5])


def assert_solves_to(document, expected, times=T, **options):
    found = simulated(version1(document, [*expected], times, **options))
    for (formula, values), own in zip(
        expected.items(), found.reshape(len(expected), -1), strict=True
    ):
        assert_allclose(own, values + 0 * own, rtol=2e-5, atol=1e-7, err_msg=formula)


def test_reactions_respect_units_volumes_boundaries_and_local_parameters():
    document = sbml(
        compartments={"cell": 2, "nucleus": 0.5, "growing": 1},
        species={
            "A": {"initialAmount": 6},
            "B": {"compartment": "nucleus", "initialConcentration": 0},
            "n": {"initialConcentration": 4, "hasOnlySubstanceUnits": True},
            "held": {"initialConcentration": 3, "boundaryCondition": True},
            "converted": {"initialConcentration": 0, "conversionFactor": "factor"},
            "diluted": {"compartment": "growing", "initialConcentration": 2},
            "fed": {"compartment": "growing", "initialConcentration": 0},
            "rising": {"compartment": "growing", "initialConcentration": 0},
            "counted": 0,
        },
        parameters={"k": 0.5, "factor": 10, "half": None, "slope": None},
        functions={"law": "lambda(k, x, twice(k) * x / 2)", "twice": "lambda(x, 2 * x)"},
        reactions={
            "A -> 2 B": "cell * law(k, A)",
            "n ->": "k * n",
            "held -> converted": "held",
            "-> fed": "1",
            "-> counted": "1",
        },
        rules={"growing": "1 + time", "slope": "rateOf(A)"},
        rates={"rising": "half"},
        initial={"half": "A / 6"},
    )
    model = document.getModel()
    fill(model.getReaction(1).getKineticLaw().createLocalParameter(), id="k", value=2)
    fill(model.getReaction(4).getProduct(0), id="count")
    fill(model.createInitialAssignment(), symbol="count", math="8 * k")
    a = 3 * np.exp(-T / 2)
    expected = {
        "A": a,
        "B": 8 * (3 - a),
        "n": 8 * np.exp(-2 * T),
        "held": 3,
        "converted": 15 * T,
        "diluted": 2 / (1 + T),
        "fed": T / (1 + T),
        "rising": T / 2,
        "counted": 2 * T,
        "reaction0": a,
        "slope": -a / 2,
    }
    assert_solves_to(document, expected, estimated={"k": 0.5})


MATHEMATICS = {
    "log(2, x) + log10(x) + ln(x)": math.log2(0.3) + math.log10(0.3) + math.log(0.3),
    "root(3, x) * sqrt(x) * exponentiale * pi": 0.3 ** (5 / 6) * math.e * math.pi,
    "sec(x) + csch(x) + arccot(x) + arctanh(x)": (
        1 / math.cos(0.3) + 1 / math.sinh(0.3) + math.atan(1 / 0.3) + math.atanh(0.3)
    ),
    "rem(-7, 10 * x) + quotient(-7, 10 * x) + floor(-x) + ceil(x) + abs(-x)": -2.7,
    "max(x, 1, 2) - min(x, 1, 2) + factorial(3)": 7.7,
    "piecewise(1, x > 1, 2, 0 < x <= 0.3, 3)": 2,
    "piecewise(1, xor(x > 0, x < 1), 2, implies(x > 0, x == 1), 3, !(x != 0.3) || false)": 3,
    "avogadro * 1.5e-23 * x": 6.02214179 * 1.5 * 0.3,
    " + ".join(["x"] * 1500): 450,
}


def test_mathml_has_its_usual_values():
    names = [f"y{i}" for i in range(len(MATHEMATICS))]
    parameters = {"x": 1} | dict.fromkeys(names)
    document = sbml(parameters=parameters, rules=zip(names, MATHEMATICS, strict=True))
    found = simulated(version1(document, names, [0], {"x": 0.3}))
    assert_allclose(found, [*MATHEMATICS.values()], rtol=1e-12)


def test_the_formulas_of_tables_have_their_usual_values():
    expected = {
        "log(x, 2) + log10(x) + ln(x)": math.log2(0.3) + math.log10(0.3) + math.log(0.3),
        "-x^2 + pow(2, x) + x**3 + sqrt(x)": -0.09 + 2**0.3 + 0.027 + 0.3**0.5,
        "piecewise(1, x > 1 || x < 0, 2, x >= 0.3 && time != 1, 3)": [2, 3, 2],
        "sign(-x) * min(x, time) + max(x, 1) * abs(-x)": [0.3, 0, 0],
        "arcsec(1 / x) + coth(x) + exp(1)": math.acos(0.3) + 1 / math.tanh(0.3) + math.e,
    }
    assert_solves_to(sbml(parameters={"x": 1}), expected, estimated={"x": 0.3})


def test_an_id_is_never_taken_for_code_or_for_a_function():
    names = ["lambda", "t", "exp", "E", "S", "gamma", "I", "N", "y", "None", "__import__", "row"]
    document = sbml(parameters=dict.fromkeys(["z", *names], 1), rates={"z": "1"})
    rule = document.getModel().getRule(0)
    total = libsbml.ASTNode(libsbml.AST_PLUS)
    for name in names:
        total.addChild(fill(libsbml.ASTNode(libsbml.AST_NAME), name=name))
    rule.setMath(total)
    values = {name: i + 1.0 for i, name in enumerate(names)}
    problem = version1(document, ["z + exp(exp) * lambda + E + S * gamma + t"], T, values)
    assert [rv.name for rv in pmp.from_petab(problem).free_RVs] == names
    assert_allclose(simulated(problem), 1 + 78 * T + math.exp(3) + 4 + 30 + 2, rtol=1e-9)


def test_a_sink_does_not_prevent_a_steady_state():
    document = sbml(
        species={"A": 0, "sink": 0},
        parameters={"supply": 1, "k": None, "rate": 2},
        reactions={"-> A": "supply", "A -> sink": "k * A"},
        initial={"k": "rate"},
    )
    # In version 1, what a condition leaves out goes back to the model's value.
    conditions = {"before": {"supply": 6, "rate": 1}, "after": {"supply": np.nan, "rate": 4}}
    times = np.array([0, 1, np.inf])
    expected = {"A": 0.25 + 5.75 * np.exp(-4 * times)}
    assert_solves_to(document, expected, times, conditions=conditions, before="before")


@pytest.mark.slow
def test_periods_dose_and_change_constants_which_then_stay():
    document = sbml(species={"A": 0}, parameters={"k": 1}, reactions={"A ->": "k * A"})
    doses = [(time, {"A": "A + 2 * dose"}) for time in range(1, 150)]
    periods = [(-1, {"k": 0.1, "A": "dose"}), *doses, (150, {"k": "3 * k"}), (151, {"A": "A / 2"})]
    problem = version2(document, ["A"], [0.5, 1, 149, 152], {"dose": 0.5}, periods)
    last = 0.5 * np.exp(-15) + np.exp(-0.1 * np.arange(149)).sum()
    expected = [0.5 * np.exp(-0.15), 0.5 * np.exp(-0.2) + 1, last, last * np.exp(-0.7) / 2]
    assert_allclose(simulated(problem), expected, rtol=1e-5)


def test_a_local_parameter_is_estimated_by_its_alias():
    document = sbml(parameters={"k": 1}, reactions={"->": "k"})
    fill(document.getModel().getReaction(0).getKineticLaw().createLocalParameter(), id="k", value=2)
    problem = version2(document, ["reaction0 + k"], [0], {"local_k": 5})
    problem.add_mapping("local_k", "reaction0.k")
    assert_allclose(simulated(problem), [6])


def counters(*names):
    return dict.fromkeys(names, 0)


@pytest.mark.slow
def test_triggers_fire_when_they_turn_true():
    events = {
        "at": ("time >= 1", {}),
        "after": ("time > 1", {}),
        "exactly": ("time == 1", {}),
        "window": ("x > 0.5 && time < 2", {}),
        "never": ("x > 2.2 && time < 2", {}),
        "at_start": ("time >= 0", {"initialValue": False}),
        "already": ("time >= 0", {}),
        "just_after": ("time > 0", {}),
        "from_rest": ("square > 0", {}),
        "cascade": ("at == 1", {}),
        "repeats": ("time >= 0.4 * (repeats + 1)", {}),
    }
    document = sbml(
        parameters=counters("x", "square", *events),
        rates={"x": "1", "square": "x"},
        events=[(x, {name: f"{name} + 1"}, options) for name, (x, options) in events.items()],
    )
    expected = dict.fromkeys(events, np.array([0, 1, 1]))
    expected |= {"after": [0, 0, 1], "never": 0, "at_start": 1, "already": 0, "repeats": [0, 2, 6]}
    assert_solves_to(document, expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gated", "second"), [("", "time >= when"), ("&& gate > 0", "time - when >= 0")]
)
def test_simultaneous_events_follow_their_flags_and_priorities(gated, second):
    document = sbml(
        compartments={"cell": 2},
        species={"kept": 3, "set": 1},
        parameters={"a": 1, "b": 2, "c": 1, "when": 1, "gate": 1, **counters("lost", "stays")},
        events=[
            ("time >= 1", {"a": "b"}, {"priority": "1"}),
            (second, {"b": "a"}, {"priority": "1"}),
            ("time >= 1", {"c": "c + 1"}, {"priority": "1", "early": False}),
            ("time >= 1", {"c": "c * 10"}, {"priority": "2", "early": False}),
            (f"time >= 2 {gated}", {"lost": "1"}, {"priority": "1", "persistent": False}),
            (f"time >= 2 {gated}", {"stays": "1"}, {"priority": "1"}),
            (f"time >= 2 {gated}", {"gate": "0"}, {"priority": "2"}),
            ("time >= 2", {"cell": "4", "set": "5"}, {"priority": "0"}),
        ],
    )
    expected = {
        "a": [1, 2, 2],
        "b": [2, 1, 1],
        "c": [1, 11, 11],
        "lost": [0, 0, 0 if gated else 1],
        "stays": [0, 0, 1],
    }
    expected |= {"kept": [3, 3, 1.5], "set": [1, 1, 2.5]}
    assert_solves_to(document, expected, estimated={"when": 1})


@pytest.mark.slow
def test_the_gradient_follows_events():
    document = sbml(
        parameters={"h": 1, "v": 0, "x": 0, "on": 1} | counters("bounce", "level", "when"),
        rates={"h": "v", "v": "-2", "x": "2 * on - x"},
        events=[
            ("h <= 0", {"v": "-bounce * v"}),
            ("x > level && on == 1", {"on": "0"}),
            ("x < 0.5 && on == 0", {"on": "1"}),
            ("time >= when", {"h": "h + 0.1"}),
        ],
    )
    estimated = {"bounce": 0.8, "level": 1, "when": 3.3}
    # The thermostat turns off, with x = 1, at log 2, log 6 and log 18.
    expected = {"h": [0.6, 1.28 * 0.3 - 0.3**2], "x": [6 / math.e**2, 18 / math.exp(2.9)]}
    assert_solves_to(document, expected, [2, 2.9], estimated=estimated)
    model = pmp.from_petab(
        version1(document, ["h", "x"], [2, 3.5], estimated), method=pmp.Auto(1e-10)
    )
    assert gradient_error(log_likelihood(model, with_gradient=True), nominal(model), 1e-5) < 1e-4


def decay(**changes):
    parts = {"species": {"A": 1}, "parameters": {"k": 1}, "reactions": {"A ->": "k * A"}}
    return sbml(**parts | changes)


def edited(edit, **changes):
    document = decay(**changes)
    edit(document.getModel())
    return document


def with_package(model):
    document = model.getSBMLDocument()
    document.enablePackage(libsbml.QualExtension.getXmlnsL3V1V1(), "qual", True)
    document.setPackageRequired("qual", True)


def with_random_function(model):
    annotation = '<distribution xmlns="http://sbml.org/annotations/distribution"/>'
    fill(model.getFunctionDefinition(0), annotation=annotation)


def test_faults_in_notes_and_annotations_are_let_pass():
    text = libsbml.writeSBMLToString(decay()).replace(
        "<listOfCompartments>",
        "<notes><p>No XHTML</p></notes><annotation><mine/></annotation><listOfCompartments>",
    )
    problem = version1(decay(), ["k"], [0])
    problem.model = type(problem.model).from_string(text)
    assert problem.model.sbml_document.getNumErrors(libsbml.LIBSBML_SEV_ERROR) > 0
    assert_allclose(simulated(problem), 1)


UNSUPPORTED = {
    "calls f, .* random draw": lambda: edited(
        with_random_function, functions={"f": "lambda(x, x)"}, reactions={"A ->": "f(A)"}
    ),
    "algebraic rule": lambda: edited(lambda x: fill(x.createAlgebraicRule(), math="k - 1")),
    "constraint": lambda: edited(lambda x: fill(x.createConstraint(), math="A > 0")),
    "reaction0 is `fast`": lambda: edited(lambda x: x.getReaction(0).setFast(True), level=(2, 4)),
    "package `qual`": lambda: edited(with_package),
    "reaction0 uses `delay": lambda: decay(reactions={"A ->": "delay(A, 1)"}),
    "uses `factorial": lambda: decay(reactions={"A ->": "factorial(A)"}),
    "event0 has a delay": lambda: decay(events=[("time > 1", {"A": "1"}, {"delay": "1"})]),
    "event0 has a priority": lambda: decay(events=[("time > 1", {"A": "1"}, {"priority": "A"})]),
    "event0 tests .* equality": lambda: decay(events=[("A == 0.5", {"A": "1"})]),
    r"rateOf\(k\)": lambda: decay(rules={"k": "time"}, reactions={"A ->": "rateOf(k)"}),
    "f is recursive": lambda: decay(functions={"f": "lambda(x, f(x))"}, reactions={"A ->": "f(A)"}),
}
MISTAKES = {
    "uses q, which the model does not define": lambda: decay(reactions={"A ->": "q * A"}),
    "calls f with 1": lambda: decay(reactions={"A ->": "f(A)"}),
    "k has no value": lambda: decay(parameters={"k": None}),
    "rules has k 2 times": lambda: decay(rules={"k": "1"}, rates={"k": "1"}),
    "circle": lambda: decay(initial={"k": "A", "A": "k"}),
    "Both a rule and a reaction change A": lambda: decay(rates={"A": "1"}),
    "B, which is no species": lambda: decay(reactions={"A -> B": "A"}),
    "no kinetic law": lambda: edited(lambda x: x.getReaction(0).unsetKineticLaw()),
}


@pytest.mark.parametrize("message", [*UNSUPPORTED, *MISTAKES])
def test_what_cannot_be_solved_is_refused_by_name(message):
    error = NotImplementedError if message in UNSUPPORTED else ValueError
    with pytest.raises(error, match=message):
        pmp.from_petab(version1((UNSUPPORTED | MISTAKES)[message](), ["A"], T))
