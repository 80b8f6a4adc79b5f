"""SBML's events, as formulas for the state after them. The solver locates each trigger."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from .formula import (
    COMPARISONS,
    ROUNDINGS,
    TIME,
    Call,
    Evaluator,
    Formula,
    all_of,
    any_of,
    call,
    name_finder,
    negation,
    substitution,
)
from .network import Network, NetworkEvent, unsupported

_MAX_ROUNDS = 4  # of events that set off earlier ones at the same instant; then the solve fails
_STEPS = {*COMPARISONS, *ROUNDINGS}


class EventSystem:
    """A network's events.

    Args:
        network: Any.
        instant: A time that is too short to matter, but that the solver can resolve.
    """

    def __init__(self, network: Network, instant: float) -> None:
        self.instant, self.states = instant, network.derivatives.keys()
        self._names_in = name_finder()
        self._drifting = {name for name, rate in network.derivatives.items() if rate != 0}
        written_out = substitution({}, network.rules)
        self.events = [
            replace(
                event,
                trigger=self._locatable(written_out(event.trigger), event.name),
                assignments={name: written_out(x) for name, x in event.assignments.items()},
            )
            for event in network.events
        ]

    def _locatable(self, trigger: Formula, name: str) -> Formula:
        """The solver sees no difference between `time > 5` and `time >= 5`, nor `time == 5` at all.

        So the first opens an instant late, and the last stays open for an instant.
        """
        earlier = substitution({TIME: call("subtract", TIME, self.instant)})
        has_steps = Evaluator(lambda _: False, None, _any_step, lambda _: False)
        moves = Evaluator(lambda x: x == TIME or x in self._drifting, None, _moves, lambda _: False)

        def rewritten(operation: str, *operands: Formula) -> Formula:
            plain = call(operation, *operands)
            if operation not in COMPARISONS or not any(map(moves, operands)):
                return plain
            is_clock = self._drifting.isdisjoint(self._names_in(plain))
            if not is_clock or any(map(has_steps, operands)):
                if operation == "equal":
                    raise unsupported(
                        f"The trigger of the event {name} tests a changing quantity for equality",
                        "Use >= or <=.",
                    )
                return plain
            if operation == "equal":
                return all_of(*(rewritten("less_equal", *x) for x in (operands, operands[::-1])))
            return (all_of if operation == "less" else any_of)(plain, earlier(plain))

        match trigger:
            case Call(operation="less_equal", operands=(time, x)) if x == TIME and not moves(time):
                return trigger
            case Call(operation="less", operands=(time, x)) if x == TIME and not moves(time):
                return call("less_equal", call("add", time, self.instant), TIME)
        return Evaluator(apply=rewritten)(trigger)

    def _fixed_time(self, event: NetworkEvent) -> Formula | None:
        """The time at which the event happens, if that depends on no state."""
        match event.trigger:
            case Call(operation="less_equal", operands=(time, x)) if x == TIME:
                return time if self._names_in(time).isdisjoint([TIME, *self.states]) else None
        return None

    def _coincide(self, a: NetworkEvent, b: NetworkEvent) -> Formula:
        if a.trigger == b.trigger:
            return 1.0
        s, t = self._fixed_time(a), self._fixed_time(b)
        return 0.0 if s is None or t is None else call("equal", s, t)

    def reads_motion(self, event: NetworkEvent) -> bool:
        return not self._drifting.isdisjoint(self._names_in(event.trigger))

    def reset(self, position: int) -> Mapping[str, Formula]:
        """The states that change when this event is set off.

        The first of those that are known to coincide acts for them all, because each may need the
        values from before any of them.
        """
        together = [self._coincide(self.events[position], other) for other in self.events]
        is_first = negation(any_of(*together[:position]))
        return self.after([all_of(x, is_first) for x in together[position:]], position)

    def after(self, due: Sequence[Formula], first: int = 0) -> Mapping[str, Formula]:
        """The states that change, if each event from `first` on happens where it is `due`."""
        pending: list[Formula] = [*[0.0] * first, *due]
        values: dict[str, Formula] = {}
        at_trigger = [dict(event.assignments) for event in self.events]
        has_priorities = any(event.priority is not None for event in self.events)
        for i, event in [*enumerate(self.events)] * _MAX_ROUNDS:
            must_wait = any_of(*pending[:i]) if has_priorities else 0.0
            if (fires := all_of(pending[i], negation(must_wait))) == 0:
                continue
            pending[i] = all_of(pending[i], must_wait)
            before = substitution(values)
            values = values | {
                name: call(
                    "where",
                    fires,
                    at_trigger[i][name] if event.reads_trigger_time else before(formula),
                    before(name),
                )
                for name, formula in event.assignments.items()
            }
            now = substitution(values)
            for j, other in enumerate(self.events):
                if j == i or self._names_in(other.trigger).isdisjoint(event.assignments):
                    continue
                rises = all_of(now(other.trigger), negation(before(other.trigger)))
                stays = 1.0 if other.is_persistent else any_of(negation(fires), now(other.trigger))
                pending[j] = any_of(all_of(pending[j], stays), rises)
                at_trigger[j] = {
                    name: call("where", rises, now(formula), at_trigger[j][name])
                    for name, formula in other.assignments.items()
                }
        return {name: call("where", any_of(*pending), math.nan, x) for name, x in values.items()}


def _any_step(operation: str, *operands: bool) -> bool:
    return operation in _STEPS or any(operands)


def _moves(operation: str, *operands: bool) -> bool:
    return operation not in _STEPS and any(operands)
