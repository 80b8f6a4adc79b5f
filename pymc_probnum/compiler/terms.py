"""Expressions in single numbers, and their derivatives.

PyTensor takes hundreds of microseconds to differentiate a node, and a stiff step needs second
derivatives. A `Term` takes a few. Like a `Value`, it stands among plain numbers, which fold.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np
from pytensor import scalar as ps
from pytensor.graph import Variable
from pytensor.graph.traversal import toposort

from .array_rules import perform
from .scalar_rules import scalar_rule

type Entry = Term | float


class Term:
    """An `Operation` on entries, or with none, an input."""

    __slots__ = ("operands", "operation")

    def __init__(self, operation: Any = None, operands: Sequence[Entry] = ()) -> None:
        self.operation, self.operands = operation, operands


class Operation:
    """One of PyTensor's scalar Ops, for operands of these dtypes.

    Attributes:
        write: The same, on `Value`s.
        is_smooth: Whether derivatives pass through it.
    """

    def __init__(self, op: ps.ScalarOp, dtypes: Sequence[str]) -> None:
        self.op, self._node = op, op.make_node(*(ps.get_scalar_type(x)() for x in dtypes))
        self.write = scalar_rule(op, dtypes, self._node.out.dtype)
        self.is_smooth = self._node.out.dtype.startswith("float")

    def __call__(self, *operands: Entry) -> Entry:
        if isinstance(self.op, ps.Second):
            return operands[1]
        if isinstance(self.op, ps.Switch) and not isinstance(operands[0], Term):
            return operands[1] if operands[0] else operands[2]
        if self.is_smooth and isinstance(self.op, ps.Add):
            return total(operands)
        if self.is_smooth and isinstance(self.op, ps.Mul):
            return product(*operands)
        if any(isinstance(x, Term) for x in operands):
            return Term(self, operands)
        pairs = zip(operands, self._node.inputs, strict=True)
        return float(perform(self._node, [np.asarray(x).astype(v.dtype)[()] for x, v in pairs])[0])

    @cached_property
    def _pullback(self) -> tuple[Variable, list[Variable]]:
        seed = self._node.out.type()
        return seed, self.op.pullback(self._node.inputs, self._node.outputs, [seed])

    def scaled(self, term: Term, position: int, seed: Entry) -> Entry:
        """`seed` times the derivative of `term` in one operand."""
        if isinstance(self.op, ps.Add):
            return seed
        if isinstance(self.op, ps.Mul):
            return product(seed, term.operands[1 - position])
        placeholder, gradients = self._pullback
        if not isinstance(gradients[position].type, ps.ScalarType):  # it is undefined
            return math.nan
        known: dict[Variable, Entry] = dict(zip(self._node.inputs, term.operands, strict=True))
        known |= {self._node.out: term, placeholder: seed}

        def entry(var: Any) -> Entry:
            return known[var] if var in known else float(var.data)

        for node in toposort([gradients[position]], blockers=known):
            apply = operation(node.op, *(var.dtype for var in node.inputs))
            known[node.out] = apply(*map(entry, node.inputs))
        return entry(gradients[position])


@cache
def operation(op: ps.ScalarOp, *dtypes: str) -> Operation:
    return Operation(op, dtypes)


_ADD, _MULTIPLY = (Operation(op, ["float64"] * 2) for op in (ps.add, ps.mul))
HOLD = Operation(ps.identity, ["float64"])  # `disconnected_grad`
HOLD.is_smooth = False


def total(entries: Iterable[Entry]) -> Entry:
    terms: list[Entry] = []
    number = 0.0
    for x in entries:
        if isinstance(x, Term):
            terms.append(x)
        else:
            number += x
    if number or not terms:
        terms.append(number)
    return terms[0] if len(terms) == 1 else Term(_ADD, terms)


def product(*factors: Entry) -> Entry:
    result: Entry = math.prod(x for x in factors if not isinstance(x, Term)) * 1.0
    for x in factors:
        if isinstance(x, Term) and result != 0:
            result = x if result == 1 else Term(_MULTIPLY, (x, result))
    return result


def in_order(results: Iterable[Entry]) -> list[Term]:
    """The terms that `results` need, inputs included, each after its operands."""
    order, seen = [], set()
    pending: list[tuple[Any, Any]] = [(None, iter(results))]
    while pending:
        for x in pending[-1][1]:
            if isinstance(x, Term) and x not in seen:
                seen.add(x)
                pending.append((x, iter(x.operands)))
                break
        else:
            order.append(pending.pop()[0])
    return order[:-1]


def substituted(results: Sequence[Entry], inputs: Mapping[Entry, Entry]) -> list[Entry]:
    new = dict(inputs)
    for term in in_order(results):
        if term.operation:
            new[term] = term.operation(*(new.get(x, x) for x in term.operands))
    return [new.get(x, x) for x in results]


def _smooth(terms: Iterable[Term]) -> Iterable[Term]:
    return (term for term in terms if term.operation and term.operation.is_smooth)


def push_forward(
    results: Sequence[Entry], seeds: Mapping[Term, Mapping[int, Entry]], limit: float = math.inf
) -> list[Mapping[int, Entry]] | None:
    """Each result's tangents in several directions, by their numbers, without those that are zero.

    None if that takes more than `limit` tangents for each term on the way.
    """
    tangents, order = dict(seeds), in_order(results)
    room = limit * (len(order) + 1)
    for term in _smooth(order):
        parts = defaultdict(list)
        for position, operand in enumerate(term.operands):
            for direction, seed in tangents.get(operand, {}).items():  # type: ignore[arg-type]
                parts[direction].append(term.operation.scaled(term, position, seed))
        tangents[term] = {i: x for i, own in parts.items() if (x := total(own)) != 0}
        if (room := room - len(parts)) < 0:
            return None
    return [tangents.get(x, {}) for x in results]  # type: ignore[arg-type]


def pull_back(results: Sequence[Entry], seeds: Sequence[Entry]) -> dict[Entry, Entry]:
    """The cotangent of each term that has one."""
    parts = defaultdict(list)
    for result, seed in zip(results, seeds, strict=True):
        parts[result].append(seed)
    for term in _smooth(reversed(in_order(results))):
        if (seed := total(parts.pop(term, ()))) != 0:
            for position, operand in enumerate(term.operands):
                if isinstance(operand, Term):
                    parts[operand].append(term.operation.scaled(term, position, seed))
    return {term: total(own) for term, own in parts.items()}
