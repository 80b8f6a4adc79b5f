"""What an SBML model says, as formulas."""

from collections.abc import Mapping
from dataclasses import dataclass

from .formula import Formula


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
