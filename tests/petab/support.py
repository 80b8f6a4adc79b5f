"""Writes small PEtab problems, and evaluates models on the parameters' own scales."""

import re

import libsbml
import numpy as np
import pandas as pd
import petab.v1
import petab.v2
from petab.v1.models.sbml_model import SbmlModel

import pymc_probnum as pmp
from benchmarks.petab_accuracy import function_of_parameters


def fill(element, **attributes):
    """Sets attributes by their names in SBML. `math` is in libSBML's infix notation."""
    for name, value in attributes.items():
        if name == "math":
            value = libsbml.parseL3Formula(value)
        assert getattr(element, f"set{name[0].upper()}{name[1:]}")(value) == 0, name
    return element


def sbml(
    *, species=(), parameters=(), compartments=None, reactions=(), rules=(), rates=(), initial=(),
    functions=(), events=(), level=(3, 2),
):  # fmt: skip
    """A species is a concentration in the compartment `cell`, or a dict of its attributes."""
    document = libsbml.SBMLDocument(*level)
    model = fill(document.createModel(), id="model")
    for name, formula in dict(functions).items():
        fill(model.createFunctionDefinition(), id=name, math=formula)
    for name, size in (compartments or {"cell": 1}).items():
        fill(model.createCompartment(), id=name, size=size, constant=False)
    plain = dict.fromkeys(["hasOnlySubstanceUnits", "boundaryCondition", "constant"], False)
    for name, x in dict(species).items():
        own = x if isinstance(x, dict) else {"initialConcentration": x}
        fill(model.createSpecies(), **{"id": name, "compartment": "cell"} | plain | own)
    for name, value in dict(parameters).items():
        fill(
            model.createParameter(),
            id=name,
            constant=False,
            **({} if value is None else {"value": value}),
        )
    for i, (scheme, law) in enumerate(dict(reactions).items()):
        reaction = fill(model.createReaction(), id=f"reaction{i}", reversible=False)
        sides = zip(
            scheme.split("->"), [reaction.createReactant, reaction.createProduct], strict=True
        )
        for side, create in sides:
            for count, name in re.findall(r"(?:(\d+) )?(\w+)", side):
                reference = fill(create(), species=name, stoichiometry=float(count or 1))
                reference.setConstant(True)
        fill(reaction.createKineticLaw(), math=law)
    for create, given in [(model.createAssignmentRule, rules), (model.createRateRule, rates)]:
        for name, formula in dict(given).items():
            fill(create(), variable=name, math=formula)
    for name, formula in dict(initial).items():
        fill(model.createInitialAssignment(), symbol=name, math=formula)
    for i, given in enumerate(events):
        add_event(model, f"event{i}", *given)
    return document


def add_event(model, name, trigger, assignments, options=()):
    options = {"initialValue": True, "persistent": True, "early": True} | dict(options)
    event = fill(model.createEvent(), id=name, useValuesFromTriggerTime=options.pop("early"))
    for part in ("priority", "delay"):
        if part in options:
            fill(getattr(event, f"create{part.title()}")(), math=options.pop(part))
    fill(event.createTrigger(), math=trigger, **options)
    for variable, formula in assignments.items():
        fill(event.createEventAssignment(), variable=variable, math=formula)


def _model(document):
    return SbmlModel.from_string(libsbml.writeSBMLToString(document))


def version1(document, observables, times, estimated=(), conditions=None, before=None):
    """Each formula in `observables` is measured at all `times`, in each condition."""
    conditions = pd.DataFrame.from_dict(conditions or {"c": {"conditionName": ""}}, orient="index")
    names = [f"observable{i}" for i in range(len(observables))]
    rows = [
        (x, y, time) for x in conditions.index.drop(before or []) for y in names for time in times
    ]
    columns = ["simulationConditionId", "observableId", "time"]
    bounds = {"lowerBound": -100.0, "upperBound": 100.0, "parameterScale": "lin", "estimate": 1}
    return petab.v1.Problem(
        model=_model(document),
        condition_df=conditions.rename_axis("conditionId"),
        observable_df=pd.DataFrame(
            {"observableFormula": observables, "noiseFormula": 1.0},
            pd.Index(names, name="observableId"),
        ),
        measurement_df=pd.DataFrame(rows, columns=columns).assign(
            measurement=1.0, preequilibrationConditionId=before
        ),
        parameter_df=pd.DataFrame({"nominalValue": pd.Series(dict(estimated), dtype=float)})
        .assign(**bounds)
        .rename_axis("parameterId"),
    )


def version2(document, observables, times, estimated=(), periods=((0, {}),)):
    """One experiment, whose periods are pairs of a time and its changes."""
    problem, timeline = petab.v2.Problem(models=[_model(document)]), []
    for i, (start, changes) in enumerate(periods):
        if changes:
            problem.add_condition(f"condition{i}", **changes)
        timeline += [start, f"condition{i}" if changes else []]
    problem.add_experiment("experiment", *timeline)
    for i, formula in enumerate(observables):
        problem.add_observable(f"observable{i}", formula, noise_formula=1)
        for time in times:
            problem.add_measurement(
                f"observable{i}", experiment_id="experiment", time=time, measurement=1
            )
    for name, value in dict(estimated).items():
        problem.add_parameter(name, nominal_value=value, lb=-100, ub=100)
    return problem


def nominal(model):
    return np.array([rv.owner.op.prior.start for rv in model.free_RVs])


def simulated(problem):
    model = pmp.from_petab(problem)
    simulate = function_of_parameters(model, lambda _, replace: replace(model["simulation"]))
    return simulate(nominal(model))
