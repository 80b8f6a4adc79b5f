"""Reads an SBML model. Each part of it is either given its meaning or refused by name."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from pymc_probnum.petab.formula import (
    TIME,
    Formula,
    call,
    name_finder,
    negative,
    reciprocal,
    substitution,
)
from pymc_probnum.petab.network import Network, NetworkEvent, unsupported
from pymc_probnum.petab.problem import require_unique

from .mathematics import from_mathml, rate_of

_HARMLESS_PACKAGES = {"layout", "render", "groups", "l3v2extendedmath"}
_HARMLESS_ERROR = "attribute '(constant|reversible|fast)' is missing"
# SBML's rules for metaids, SBO terms, the ids of units, annotations and notes.
_RULES_OF_FORM = {10307, 10308, 10309, 10311, *range(10401, 10405), *range(10801, 10806)}


def read_sbml(model: Any, aliases: Mapping[str, str]) -> Network:
    """From a `libsbml.Model`. A local parameter is called `reaction.id`, or by its alias."""
    _refuse_unsupported(model)
    network = _SbmlReader(model, aliases).network()
    for name, alias in aliases.items():
        if alias not in network.initial:
            raise ValueError(f"The mapping table has {name}, which is no local parameter.")
    return network


def _refuse_unsupported(model: Any) -> None:
    document = model.getSBMLDocument()
    packages = [document.getPlugin(i).getPackageName() for i in range(document.getNumPlugins())]
    packages += map(document.getUnknownPackagePrefix, range(document.getNumUnknownPackages()))
    for name in sorted(set(packages) - _HARMLESS_PACKAGES):
        # Antimony declares `comp` whether or not it is used.
        is_unused = name == "comp" and not model.getPlugin(name).getNumSubmodels()
        if not is_unused:
            raise unsupported(
                f"The model uses the SBML package `{name}`", "Export it as core SBML."
            )
    for error in map(document.getError, range(document.getNumErrors())):
        message = " ".join(error.getMessage().split())
        is_harmless = error.getErrorId() in _RULES_OF_FORM or re.search(_HARMLESS_ERROR, message)
        if (error.isError() or error.isFatal()) and not is_harmless:
            raise ValueError(f"The SBML is not valid, at line {error.getLine()}: {message}")
    if model.getNumConstraints():
        raise unsupported("The model has a constraint", "Remove it; it changes no solution.")
    for rule in model.getListOfRules():
        if rule.isAlgebraic():
            raise unsupported("The model has an algebraic rule", "Write it as an assignment rule.")
    for reaction in model.getListOfReactions():
        if reaction.isSetFast() and reaction.getFast():
            raise unsupported(f"The reaction {reaction.getId()} is `fast`", "Give it a high rate.")
        if not reaction.isSetKineticLaw():
            raise ValueError(f"The reaction {reaction.getId()} has no kinetic law.")


class _SbmlReader:
    def __init__(self, model: Any, aliases: Mapping[str, str]) -> None:
        self.model, self.aliases = model, aliases
        self.initial: dict[str, Formula | None] = {}
        self.rules: dict[str, Formula] = {}
        self.derivatives: dict[str, Formula] = {}
        self.compartments: dict[str, str] = {}  # of each species that is a concentration
        self.amounts: dict[str, str] = {}  # the name for its amount, if that is what is kept

    def network(self) -> Network:
        self._read_variables()
        flows = self._read_reactions()
        self._read_rules()
        events = [
            (event, self._assignments(event))
            for event in self.model.getListOfEvents()
            if event.isSetTrigger() and event.getTrigger().isSetMath()
        ]
        assigned = dict.fromkeys(name for _, assignments in events for name in assignments)
        start_rules = self._keep_amounts({TIME, *flows, *self.derivatives, *assigned})
        self._add_flows(flows)
        for name in assigned:
            self.derivatives.setdefault(self.amounts.get(name, name), 0.0)
        rates = self._rates()
        self.rules |= rates
        read = [self._event(i, *event) for i, event in enumerate(events, 1)]
        species = {x.getId() for x in self.model.getListOfSpecies()}
        network = Network(
            initial=self.initial,
            rules=self.rules,
            start_rules=start_rules | rates,
            derivatives=self.derivatives,
            events=tuple(sorted(read, key=lambda event: -(event.priority or 0))),
            lasting=frozenset(species | self.derivatives.keys()),
        )
        _require_defined(network)
        return network

    def _declare(self, name: str, value: Formula | None) -> None:
        if name in self.initial:
            raise ValueError(f"The model uses the id {name} twice.")
        self.initial[name] = value

    def _read_variables(self) -> None:
        for x in self.model.getListOfCompartments():
            self._declare(x.getId(), x.getSize() if x.isSetSize() else None)
        for x in self.model.getListOfParameters():
            self._declare(x.getId(), x.getValue() if x.isSetValue() else None)
        for x in self.model.getListOfSpecies():
            name, size = x.getId(), x.getCompartment()
            if (compartment := self.model.getCompartment(size)) is None:
                raise ValueError(f"The species {name} lies in {size!r}, which is no compartment.")
            is_amount = (
                x.getHasOnlySubstanceUnits() or not compartment.getSpatialDimensionsAsDouble()
            )
            if not is_amount:
                self.compartments[name] = size
            if x.isSetInitialAmount():
                self._declare(
                    name, call("divide", x.getInitialAmount(), 1.0 if is_amount else size)
                )
            elif x.isSetInitialConcentration():
                value = call("multiply", x.getInitialConcentration(), size if is_amount else 1.0)
                self._declare(name, value)
            else:
                self._declare(name, None)

    def _read_reactions(self) -> dict[str, list[tuple[Formula, str]]]:
        """The stoichiometry and the name of each reaction that changes a species."""
        flows = defaultdict(list)
        for reaction in self.model.getListOfReactions():
            name, law = reaction.getId(), reaction.getKineticLaw()
            local: dict[str, Formula] = {}
            for x in map(law.getParameter, range(law.getNumParameters())):
                full_name = f"{name}.{x.getId()}"
                local[x.getId()] = alias = self.aliases.get(full_name, full_name)
                self._declare(alias, x.getValue() if x.isSetValue() else None)
            if name in self.rules or name in self.initial:
                raise ValueError(f"The model uses the id {name} twice.")
            self.rules[name] = from_mathml(law, f"The kinetic law of {name}", local)
            net = defaultdict(list)
            for x in reaction.getListOfReactants():
                net[x.getSpecies()].append(negative(self._stoichiometry(x, name)))
            for x in reaction.getListOfProducts():
                net[x.getSpecies()].append(self._stoichiometry(x, name))
            for species, parts in net.items():
                if (element := self.model.getSpecies(species)) is None:
                    raise ValueError(f"The reaction {name} has {species}, which is no species.")
                is_held = element.getBoundaryCondition() or element.getConstant()
                if not is_held and (stoichiometry := call("add", *parts)) != 0:
                    flows[species].append((stoichiometry, name))
        return flows

    def _stoichiometry(self, reference: Any, reaction: str) -> Formula:
        place = f"The stoichiometry of {reference.getSpecies()} in {reaction}"
        if reference.isSetStoichiometryMath():
            return from_mathml(reference.getStoichiometryMath(), place)
        value = reference.getStoichiometry() / reference.getDenominator()
        if reference.isSetId():
            self._declare(reference.getId(), value if value == value else None)
            return reference.getId()
        if value != value:
            raise ValueError(f"{place} has no value.")
        return value

    def _variable(self, name: str, place: str) -> str:
        if name not in self.initial:
            cause = "an assignment rule sets it" if name in self.rules else "the model lacks it"
            raise ValueError(f"{place} cannot change {name}: {cause}.")
        return name

    def _read_rules(self) -> None:
        rules, assignments = self.model.getListOfRules(), self.model.getListOfInitialAssignments()
        require_unique((x.getVariable() for x in rules), "The list of rules")
        require_unique((x.getSymbol() for x in assignments), "The list of initial assignments")
        for rule in rules:
            name = self._variable(rule.getVariable(), "A rule")
            formula = from_mathml(rule, f"The rule for {name}")
            if rule.isRate():
                self.derivatives[name] = formula
            else:
                self.rules[name] = formula
                del self.initial[name]
        for x in assignments:
            name = self._variable(x.getSymbol(), "An initial assignment")
            self.initial[name] = from_mathml(x, f"The initial assignment of {name}")

    def _assignments(self, event: Any) -> dict[str, Formula]:
        place, assignments = f"The event {event.getId()}", event.getListOfEventAssignments()
        require_unique((x.getVariable() for x in assignments), place)
        return {self._variable(x.getVariable(), place): from_mathml(x, place) for x in assignments}

    def _keep_amounts(self, changing: set[str]) -> dict[str, Formula]:
        """Puts amounts in place of concentrations that can be diluted. Gives the start rules."""
        start_rules, names_in = dict(self.rules), name_finder(dict(self.rules))
        for name, size in self.compartments.items():
            is_ruled = name not in self.initial or name in self.derivatives
            if not is_ruled and not changing.isdisjoint(names_in(size)):
                self.amounts[name] = amount = f"<amount of {name}>"
                start_rules[amount] = call("multiply", name, size)
                self.rules[name] = call("divide", amount, size)
        return start_rules

    def _add_flows(self, flows: dict[str, list[tuple[Formula, str]]]) -> None:
        for species in self.model.getListOfSpecies():
            if (name := species.getId()) not in flows:
                continue
            if name in self.derivatives or name not in self.initial:
                raise ValueError(
                    f"Both a rule and a reaction change {name}. Give it boundaryCondition=true."
                )
            gains, losses = [], []
            for stoichiometry, rate in flows[name]:
                if isinstance(stoichiometry, float) and stoichiometry < 0:
                    losses.append(call("multiply", -stoichiometry, rate))
                else:
                    gains.append(call("multiply", stoichiometry, rate))
            factor = species.getConversionFactor() or self.model.getConversionFactor() or 1.0
            size = 1.0 if name in self.amounts else self.compartments.get(name, 1.0)
            self.derivatives[self.amounts.get(name, name)] = call(
                "multiply",
                call("multiply", factor, reciprocal(size)),
                call("subtract", call("add", *gains), call("add", *losses)),
            )

    def _rates(self) -> dict[str, Formula]:
        """What `rateOf` gives, wherever that needs no chain rule."""
        plain = [name for name in self.initial if name not in self.amounts]
        return {rate_of(name): self.derivatives.get(name, 0.0) for name in plain}

    def _event(self, number: int, event: Any, assignments: dict[str, Formula]) -> NetworkEvent:
        name, trigger = event.getId() or f"number {number}", event.getTrigger()
        place = f"The event {name}"
        if event.isSetDelay() and from_mathml(event.getDelay(), place) != 0:
            raise unsupported(f"{place} has a delay", "Put the later time in its trigger.")
        priority = from_mathml(event.getPriority(), place) if event.isSetPriority() else None
        if not isinstance(priority, float | None):
            raise unsupported(f"{place} has a priority that is not a number")
        return NetworkEvent(
            name=name,
            trigger=from_mathml(trigger, place),
            assignments=self._on_states(assignments),
            starts_true=trigger.getInitialValue(),
            is_persistent=trigger.getPersistent(),
            reads_trigger_time=event.getUseValuesFromTriggerTime(),
            priority=priority,
        )

    def _on_states(self, assignments: dict[str, Formula]) -> dict[str, Formula]:
        """A new concentration holds in the old compartment. A new size then keeps the amounts."""
        new = {
            self.amounts.get(name, name): call("multiply", value, self.compartments[name])
            if name in self.amounts
            else value
            for name, value in assignments.items()
        }
        before, after = substitution({}, self.rules), substitution(dict(new), self.rules)
        for name, size in self.compartments.items():
            if name in self.derivatives and before(size) != after(size):
                new[name] = call("multiply", new.get(name, name), call("divide", size, after(size)))
        return new


def _require_defined(network: Network) -> None:
    formulas = [
        *network.rules.items(),
        *network.derivatives.items(),
        *((name, x) for name, x in network.initial.items() if x is not None),
        *((f"the event {x.name}", y) for x in network.events for y in x.assignments.values()),
        *((f"the event {x.name}", x.trigger) for x in network.events),
    ]
    known, names_in = {TIME, *network.initial, *network.rules, *network.start_rules}, name_finder()
    for owner, formula in formulas:
        for name in sorted(names_in(formula) - known):
            if name.startswith("rateOf("):
                raise unsupported(
                    f"The formula for {owner} uses {name}, of a quantity that a rule or a changing "
                    "compartment sets"
                )
            raise ValueError(
                f"The formula for {owner} uses {name}, which the model does not define."
            )
