"""Mathematics from a file, as trees that are walked and never run as source.

A formula is a number, a name, or an operation on formulas. True and false are 1 and 0.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial, reduce
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

type Formula = float | str | Call

# No id in a file can hold a bracket, so the names that are made here clash with none.
TIME = "<time>"

COMPARISONS = ("less", "less_equal", "equal")
ROUNDINGS = ("floor", "ceil", "trunc", "sign")
_TRIGONOMETRIC = ("sin", "cos", "tan", "sinh", "cosh", "tanh")
_ELEMENTARY = ("exp", "log", "log1p", "abs", *_TRIGONOMETRIC)

# Each operation has NumPy's name. `add` and `multiply` take any number of operands.
OPERATIONS: dict[str, Callable[..., TensorVariable]] = {
    "add": pt.add,
    "multiply": pt.mul,
    "subtract": pt.sub,
    "divide": pt.true_div,
    "power": pt.pow,
    "where": pt.switch,
    "maximum": pt.maximum,
    "minimum": pt.minimum,
    **{
        name: getattr(pt, name)
        for name in (*COMPARISONS, *ROUNDINGS, *_ELEMENTARY, *(f"arc{x}" for x in _TRIGONOMETRIC))
    },
}
IDENTITIES = {"add": 0.0, "multiply": 1.0}


class Call:
    """An operation and its operands. Equal calls are one object, so shared work is done once."""

    _made: ClassVar[WeakValueDictionary[tuple, "Call"]] = WeakValueDictionary()
    operation: str
    operands: tuple[Formula, ...]

    def __new__(cls, operation: str, operands: tuple[Formula, ...]) -> "Call":
        if (self := cls._made.get((operation, operands))) is None:
            self = cls._made[operation, operands] = super().__new__(cls)
            self.operation, self.operands = operation, operands
        return self

    def __reduce__(self) -> tuple:
        return Call, (self.operation, self.operands)


def call(operation: str, *operands: Formula) -> Formula:
    """The formula for an operation, with its numbers worked out."""
    numbers = [x for x in operands if isinstance(x, float)]
    if operation in IDENTITIES:
        number = sum(numbers, 0.0) if operation == "add" else math.prod(numbers, start=1.0)
        others = [x for x in operands if not isinstance(x, float)]
        if not others or (operation == "multiply" and number == 0):
            return number
        operands = (*others,) if number == IDENTITIES[operation] else (number, *others)
        return operands[0] if len(operands) == 1 else Call(operation, operands)
    if len(numbers) == len(operands):
        with np.errstate(all="ignore"):
            return float(getattr(np, operation)(*numbers))
    match operation, operands:
        case "where", (condition, a, b) if isinstance(condition, float) or a == b:
            return a if condition else b
        case ("divide" | "power", (a, 1.0)) | ("subtract", (a, 0.0)):
            return a
    return Call(operation, operands)


def negative(x: Formula) -> Formula:
    return call("multiply", -1.0, x)


def reciprocal(x: Formula) -> Formula:
    return call("divide", 1.0, x)


def negation(x: Formula) -> Formula:
    return call("equal", x, 0.0)


def truth(x: Formula) -> Formula:
    """1 for anything but 0."""
    return x if isinstance(x, Call) and x.operation in COMPARISONS else negation(negation(x))


def all_of(*conditions: Formula) -> Formula:
    return truth(call("multiply", *map(truth, conditions)))


def any_of(*conditions: Formula) -> Formula:
    return call("less", 0.0, call("add", *map(truth, conditions)))


def piecewise(pieces: Iterable[tuple[Formula, Formula]], otherwise: Formula) -> Formula:
    """The value of the first `(value, condition)` whose condition holds."""
    return reduce(lambda rest, x: call("where", x[1], x[0], rest), [*pieces][::-1], otherwise)


class Evaluator:
    """Computes formulas in some kind of value, each part once.

    Args:
        given: The value of a name that has no definition.
        definitions: Names that stand for formulas.
        apply: `apply(operation, *values)`. By default the values are formulas, so this substitutes.
        number: The value of a number.
    """

    def __init__(
        self,
        given: Callable[[str], Any] = str,
        definitions: Mapping[str, Formula] | None = None,
        apply: Callable[..., Any] = call,
        number: Callable[[float], Any] = float,
    ) -> None:
        self._given, self._apply, self._number = given, apply, number
        self._definitions = {} if definitions is None else definitions
        self._known: dict[Formula, Any] = {}

    def __call__(self, formula: Formula) -> Any:
        # A loop, since chains of rules and of events can be deeper than Python's stack.
        known, pending, begun = self._known, [formula], set()
        while pending:
            if (x := pending[-1]) in known:
                pending.pop()
            elif unknown := [part for part in self._parts(x) if part not in known]:
                if x in begun:
                    circle = [
                        y for y in dict.fromkeys(pending) if y in begun and isinstance(y, str)
                    ]
                    raise ValueError(
                        f"The definitions of {', '.join(circle)} go round in a circle."
                    )
                begun.add(x)
                pending += unknown
            else:
                known[x] = self._value(x)
        return known[formula]

    def _parts(self, x: Formula) -> tuple[Formula, ...]:
        if isinstance(x, Call):
            return x.operands
        return (self._definitions[x],) if isinstance(x, str) and x in self._definitions else ()

    def _value(self, x: Formula) -> Any:
        parts = [self._known[part] for part in self._parts(x)]
        if isinstance(x, Call):
            return self._apply(x.operation, *parts)
        if isinstance(x, str):
            return parts[0] if parts else self._given(x)
        return self._number(x)


def substitution(values: Mapping[str, Formula], rules: Mapping[str, Formula] | None = None) -> Any:
    """A function that writes `rules` out in a formula, and then puts `values` for names."""
    return Evaluator(lambda name: values.get(name, name), rules)


def name_finder(rules: Mapping[str, Formula] | None = None) -> Callable[[Formula], set[str]]:
    """A function that gives the names which a formula reads, once `rules` are written out."""
    return Evaluator(lambda x: {x}, rules, lambda _, *sets: set().union(*sets), lambda _: set())


def tensor_evaluator(given: Callable[[str], Any]) -> Callable[[Formula], TensorVariable]:
    return Evaluator(given, None, applied_to_tensors, lambda x: pt.constant(x, dtype="float64"))


def applied_to_tensors(operation: str, *operands: TensorVariable) -> TensorVariable:
    return OPERATIONS[operation](*operands).astype("float64")


def derivative(formula: Formula) -> Formula:
    """Of a formula that has one name, and only the operations that priors are made of."""

    def chain(operation: str, *pairs: tuple[Formula, Formula]) -> tuple[Formula, Formula]:
        x, dx = zip(*pairs, strict=True)
        value = call(operation, *x)
        if operation in ("add", "subtract"):
            return value, call(operation, *dx)
        if operation == "where":
            return value, call("where", x[0], *dx[1:])
        slopes = _SLOPES[operation](value, *x)
        return value, call("add", *map(partial(call, "multiply"), slopes, dx))

    return Evaluator(lambda x: (x, 1.0), None, chain, lambda x: (x, 0.0))(formula)[1]


# From the result and the operands, to the slope in each operand.
_SLOPES: dict[str, Callable[..., list[Formula]]] = {
    "multiply": lambda _, *x: [call("multiply", *x[:i], *x[i + 1 :]) for i in range(len(x))],
    "divide": lambda y, _, b: [reciprocal(b), negative(call("divide", y, b))],
    "power": lambda y, a, b: [
        call("divide", call("multiply", b, y), a),
        call("multiply", y, call("log", a)),
    ],
    "exp": lambda y, _: [y],
    "log": lambda _, x: [reciprocal(x)],
    "log1p": lambda _, x: [reciprocal(call("add", 1.0, x))],
    "abs": lambda _, x: [call("sign", x)],
    **dict.fromkeys((*COMPARISONS, "sign"), lambda *_: []),
}
