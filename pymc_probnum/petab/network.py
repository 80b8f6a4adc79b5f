"""What an SBML model says, as formulas."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Self

from .formula import Formula, name_finder


@dataclass(frozen=True)
class NetworkEvent:
    """When `trigger` turns true, the states in `assignments` take those values, all at once.

    The flags are SBML's `initialValue`, `persistent` and `useValuesFromTriggerTime`.
    """

    name: str
    trigger: Formula
    assignments: Mapping[str, Formula]
    starts_true: bool
    is_persistent: bool
    reads_trigger_time: bool
    priority: float | None


@dataclass(frozen=True)
class Network:
    """A model's *variables* can be set by a condition. All its other names follow from rules.

    A species means what it does in SBML's formulas: usually a concentration. But if its compartment
    can change size, what a solve keeps is its amount.

    Attributes:
        initial: Each variable's first value, or None if the model leaves it open.
        rules: What other names mean during a solve.
        start_rules: What they mean where the variables are set. Only the amounts differ.
        derivatives: That of each state. One that only events change has 0.
        events: In the order in which simultaneous ones happen.
        lasting: The species, and the other variables that are states.
    """

    initial: Mapping[str, Formula | None]
    rules: Mapping[str, Formula]
    start_rules: Mapping[str, Formula]
    derivatives: Mapping[str, Formula]
    events: tuple[NetworkEvent, ...]
    lasting: frozenset[str]

    def reduced_to(self, formulas: Iterable[Formula]) -> Self:
        """Without the states that have no bearing on `formulas`.

        Such a state is often a sink, which fills for ever and would prevent a steady state.
        """
        names_in, pending = name_finder(self.rules), [*formulas]
        needed: set[str] = set()
        for event in self.events:
            pending += [event.trigger, *event.assignments, *event.assignments.values()]
        while pending:
            fresh = (names_in(pending.pop()) & self.derivatives.keys()) - needed
            needed |= fresh
            pending += [self.derivatives[name] for name in fresh]
        return replace(self, derivatives={k: x for k, x in self.derivatives.items() if k in needed})


def unsupported(what: str, advice: str = "") -> NotImplementedError:
    return NotImplementedError(f"{what}, which is not supported. {advice}".strip())
