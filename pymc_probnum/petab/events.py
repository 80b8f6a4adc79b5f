"""SBML's events, as formulas for the state after them. The solver locates each trigger."""

import math
from collections.abc import Callable, Mapping, Sequence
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
_LAST_TIME = "<time of the last timed event>"
_STEPS = {*COMPARISONS, *ROUNDINGS}


class EventSystem:
    """A network's events.

    Args:
        network: Any.
        instant: A time that is too short to matter, but that the solver can resolve.

    Attributes:
        memory: The derivatives, all 0, of the further states that the events need.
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
        timed = {x.trigger: self._fixed_time(x) for x in self.events if not self.reads_motion(x)}
        self.memory = {_LAST_TIME: 0.0} if len(timed) > 1 and None in timed.values() else {}

    def _locatable(self, trigger: Formula, name: str) -> Formula:
        """The solver sees no difference between `time > 5` and `time >= 5`, nor `time == 5` at all.

        So the first opens an instant late, and the last stays open for an instant.
        """
        earlier = _shifted(-self.instant)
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

        The first of those that coincide acts for them all, because each may need the values from
        before any of them. Where only the solve can tell which those are, a state notes the time.
        """
        event = self.events[position]
        together = [self._coincide(event, other) for other in self.events]
        if not self.memory or self.reads_motion(event):
            is_first = negation(any_of(*together[:position]))
            return self._after([all_of(x, is_first) for x in together])
        before, after = (_shifted(share * self.instant) for share in (-0.5, 0.5))
        for i, other in enumerate(self.events):
            if together[i] != 1 and not self.reads_motion(other):
                together[i] = all_of(after(other.trigger), negation(before(other.trigger)))
        is_first = call("less", _LAST_TIME, before(TIME))
        return self._after([all_of(x, is_first) for x in together]) | {_LAST_TIME: TIME}

    def at_start(self, were_true: Sequence[Formula]) -> Mapping[str, Formula]:
        """The states that change at a period's start, given what the triggers were before it."""
        pairs = zip(self.events, were_true, strict=True)
        changed = self._after([all_of(x.trigger, negation(was_true)) for x, was_true in pairs])
        return changed | dict.fromkeys(self.memory, _shifted(-self.instant)(TIME))

    def _after(self, due: Sequence[Formula]) -> dict[str, Formula]:
        """The states that change, if each event happens where it is `due`."""
        pending = [*due]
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


def _shifted(delay: float) -> Callable[[Formula], Formula]:
    return substitution({TIME: call("add", TIME, delay)})


def _any_step(operation: str, *operands: bool) -> bool:
    return operation in _STEPS or any(operands)


def _moves(operation: str, *operands: bool) -> bool:
    return operation not in _STEPS and any(operands)
