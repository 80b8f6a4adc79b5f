"""A network's right-hand side and events, in the form that `ODE.batch` takes."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

from pytensor.tensor import TensorVariable

from pymc_probnum.ode.event import Event

from .events import EventSystem
from .formula import IDENTITIES, TIME, Evaluator, Formula, all_of, call, tensor_evaluator
from .network import Network


def armed_from(position: int) -> str:
    """The name of the time from which an event's trigger counts."""
    return f"<event {position} is armed>"


class NetworkEquation:
    """Functions of `(t, y, constants)`. What stays the same throughout a period is worked out once.

    Args:
        network: Any.
        events: The network's.
        numbers: The names that have the same known value in every period.

    Attributes:
        constants: The formula for each entry of that vector.
    """

    def __init__(self, network: Network, events: EventSystem, numbers: Mapping[str, float]) -> None:
        derivatives = {**network.derivatives, **events.memory}
        self.states = [*derivatives]
        self._moving: set[Formula] = {TIME, *self.states}
        self._names: dict[Formula, str] = {}
        split = Evaluator(lambda name: numbers.get(name, name), network.rules, self._split)

        def prepared(formulas: Sequence[Formula]) -> Callable[..., list[TensorVariable]]:
            formulas = [self._named(split(x)) for x in formulas]
            return lambda t, y, *constants: [*map(self._in_tensors(t, y, *constants), formulas)]

        self._in_tensors = cache(self._evaluator)
        self.rhs = prepared([*derivatives.values()])
        self.events = []
        for i, event in enumerate(events.events):
            # The solver would miss a trigger that starts on its threshold and turns true at once.
            is_armed = (
                call("less_equal", armed_from(i), TIME) if events.reads_motion(event) else 1.0
            )
            if changed := events.reset(i):
                condition = prepared([call("subtract", all_of(event.trigger, is_armed), 0.5)])
                reset = prepared([changed.get(name, name) for name in self.states])
                self.events.append(Event(condition, reset, direction=1))
        self.constants = [*self._names]

    def _named(self, x: Formula) -> Formula:
        if isinstance(x, float) or x in self._moving:
            return x
        return self._names.setdefault(x, f"<constant {len(self._names)}>")

    def _split(self, operation: str, *operands: Formula) -> Formula:
        moving = [x for x in operands if x in self._moving]
        if moving and operation in IDENTITIES:
            operands = (call(operation, *(x for x in operands if x not in self._moving)), *moving)
        if (operation == "where" and isinstance(operands[0], float)) or not moving:
            return call(operation, *operands)
        result = call(operation, *map(self._named, operands))
        if not isinstance(result, float):
            self._moving.add(result)
        return result

    def _evaluator(self, t: Any, y: Any, constants: Any = None) -> Callable[[Formula], Any]:
        places = {name: (y, i) for i, name in enumerate(self.states)}
        places |= {name: (constants, i) for i, name in enumerate(self._names.values())}
        return tensor_evaluator(
            lambda name: t if name == TIME else places[name][0][places[name][1]]
        )
