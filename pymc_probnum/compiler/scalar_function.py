"""A `Function` that is held as terms, so that its cost to compile is linear in its length."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, reduce
from itertools import batched
from typing import Any

import numpy as np
from pytensor import scalar as ps
from pytensor.graph import Variable

from . import arrays, ir, terms
from .arrays import Array
from .fast_math import prepare_exponentials
from .functions import Body, Function, kept, placeholder, spread
from .ir import Routine, Unsupported, Value, active
from .memory import Block
from .scalarisation import objects, scalarised
from .terms import Entry, Term

_CHUNK = 400  # terms in one routine; LLVM's time grows faster than a routine's length
_MAX_INPUTS = 50_000
_MAX_TANGENTS = 16  # for each term; a Jacobian that takes more is found by a loop over its rows


def as_scalars(function: Function, room: int = 0) -> Function:
    """`function` as a `ScalarFunction`, unless it works on long arrays or has other Ops.

    Those arrays may hold `room` more terms than is usually worth while.
    """
    shapes = [var.type.shape for var in function.inputs]
    if isinstance(function, ScalarFunction) or sum(map(math.prod, shapes)) > _MAX_INPUTS:
        return function
    given = list(map(_inputs, shapes))
    try:
        inputs = dict(zip(function.inputs, given, strict=True))
        return ScalarFunction(given, scalarised(function.outputs, inputs, room))
    except Unsupported:
        return function


def _inputs(shape: tuple[int, ...]) -> np.ndarray:
    return objects((Term() for _ in range(math.prod(shape))), shape)


def _flat(parts: Sequence[np.ndarray]) -> list[Any]:
    return [entry for part in parts for entry in part.flat]


class ScalarFunction(Function):
    """From the arrays of terms `given`, to the arrays `results`. Its graph is a call of itself."""

    def __init__(self, given: Sequence[np.ndarray], results: Sequence[np.ndarray]) -> None:
        self.given, self.results = list(given), list(results)
        super().__init__(*([placeholder(*x.shape) for x in part] for part in (given, results)))
        self.outputs = self(*self.inputs, return_list=True)

    @cached_property
    def _terms(self) -> set[Term]:
        return set(terms.in_order(_flat(self.results)))

    def reads(self, position: int) -> bool:
        return not self._terms.isdisjoint(self.given[position].flat)

    def length(self, used: Sequence[bool] = ()) -> int:
        return len(self._terms)

    def only(self, position: int) -> Function:
        return ScalarFunction(self.given, [self.results[position]])

    def on_terms(self, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
        inputs = dict(zip(_flat(self.given), _flat(arguments), strict=True))
        found = iter(terms.substituted(_flat(self.results), inputs))
        return [objects(found, x.shape) for x in self.results]

    # Derivatives.

    @cached_property
    def adjoint(self) -> Function:
        seeds = [_inputs(x.shape) for x in self.results]
        found = terms.pull_back(_flat(self.results), _flat(seeds))
        cotangents = [objects((found.get(x, 0.0) for x in a.flat), a.shape) for a in self.given]
        adjoint = ScalarFunction([*self.given, *seeds], cotangents)
        adjoint.primal = self
        return adjoint

    def forward_mode(self, positions: Sequence[int]) -> Function:
        moving = [self.given[i] for i in positions]
        seeds = [_inputs(x.shape) for x in moving]
        pairs = zip(_flat(moving), _flat(seeds), strict=True)
        found = iter(terms.push_forward(_flat(self.results), {x: {0: v} for x, v in pairs}) or ())
        tangents = [
            objects((next(found).get(0, 0.0) for _ in x.flat), x.shape) for x in self.results
        ]
        return ScalarFunction([*self.given, *seeds], [*self.results, *tangents])

    def nonzero_derivatives(self, position: int) -> dict[tuple[int, int], Entry] | None:
        """The entries of `jacobian` by row and flat column, or None if it is too full."""
        seeds = {x: {column: 1.0} for column, x in enumerate(self.given[position].flat)}
        rows = terms.push_forward(_flat(self.results), seeds, _MAX_TANGENTS)
        if rows is None:
            return None
        return {(i, j): row[j] for i, row in enumerate(rows) for j in sorted(row)}

    def sparsity(self, position: int) -> np.ndarray:
        """True where an entry of the result can depend on one of this input."""
        moving = self.given[position]
        bits: dict[Entry, int] = {x: 1 << column for column, x in enumerate(moving.flat)}
        for term in terms.in_order(_flat(self.results)):
            if term.operation and term.operation.is_smooth:
                bits[term] = reduce(operator.or_, (bits.get(x, 0) for x in term.operands))
        rows = [
            bits.get(x, 0).to_bytes(moving.size // 8 + 1, "little") for x in _flat(self.results)
        ]
        packed = np.frombuffer(b"".join(rows), np.uint8).reshape(len(rows), -1)
        return np.unpackbits(packed, 1, moving.size, "little").astype(bool)

    def _jacobian(self, position: int) -> Function:
        if (found := self.nonzero_derivatives(position)) is None:
            return super()._jacobian(position)
        (result,), moving = self.results, self.given[position]
        matrix = np.full((result.size, moving.size), 0.0, object)
        for place, entry in found.items():
            matrix[place] = entry
        return ScalarFunction(self.given, [matrix.reshape(result.shape + moving.shape)])

    # Code.

    def _reader(self, arguments: Sequence[Array]) -> Callable[[Term], Any]:
        """An input is loaded where it is needed, which keeps few values alive at once."""
        places = {x: (i, at) for i, a in enumerate(self.given) for at, x in np.ndenumerate(a)}
        sources = [x if isinstance(x, Block) else arrays.unrolled(x) for x in arguments]

        def read(term: Term) -> Any:
            i, at = places[term]
            return source.at(*at) if isinstance(source := sources[i], Block) else source[at]

        return read

    def inline(
        self,
        arguments: Sequence[Array],
        used: Sequence[bool] | None = None,
        destinations: Mapping[Variable, Block] | None = None,
    ) -> list[Any]:
        used = used or [True] * len(self.results)
        results = kept(self.results, used)
        values = _written(_flat(results), self._reader([*map(arrays.resolved, arguments)]))
        found: list[Any] = [
            arrays.settled([values(x) for x in a.flat]).reshape(a.shape) for a in results
        ]
        for i, var in enumerate(kept(self.outputs, used)):
            if not arrays.is_small(found[i].shape):
                block = (destinations or {}).get(var) or Block.new(found[i].shape)
                arrays.assign(block, found[i])
                found[i] = block
        return spread(found, used)

    def _write(self, outputs: list, used: Sequence[bool], through_numba: bool) -> Body:
        results, n = kept(self.results, used), len(self.given)
        shapes = [x.shape for x in (*self.given, *results)]
        order = [term for term in terms.in_order(_flat(results)) if term.operation]
        with Routine(active().module, len(shapes)) as routine:
            blocks = list(map(Block.new, shapes, routine.arguments))
            if len(order) > 2 * _CHUNK:
                _in_chunks(order, results, blocks, lambda own: self._reader(own[:n]))
                return Body(routine, False, [None] * len(results))
            _store(results, blocks[n:], _written(_flat(results), self._reader(blocks[:n])))
        # A copy pays only where the results stay in registers.
        vector = next((x for x in results if x.ndim), np.zeros(()))
        return Body(routine, arrays.is_small(vector.shape), [None] * len(results))


def _store(results: Sequence[np.ndarray], blocks: Sequence[Block], values: Callable) -> None:
    for result, block in zip(results, blocks, strict=True):
        is_mostly_zero = not arrays.is_small(result.shape) and (result == 0).mean() > 0.5
        if is_mostly_zero:
            arrays.assign(block, np.zeros(()))
        for at, entry in np.ndenumerate(result):
            if not (is_mostly_zero and entry == 0) and (value := values(entry)) is not None:
                block[at] = value


class _Values:
    """Those of the terms that have been written. Others are asked of `read`."""

    def __init__(self, read: Callable[[Term], Any]) -> None:
        self.read = read
        self.known: dict[Term, Any] = {}

    def __call__(self, entry: Entry) -> Any:
        if not isinstance(entry, Term):
            return entry
        if entry not in self.known:
            self.known[entry] = self.read(entry)
        return self.known[entry]

    def write(self, term: Term) -> Any:
        if term.operation and term not in self.known:
            self.known[term] = term.operation.write(*map(self, term.operands))
        return self(term)


def _written(results: Sequence[Entry], read: Callable[[Term], Any]) -> _Values:
    """Exponentials that do not wait for one another go together, after all their arguments."""
    values, order = _Values(read), [x for x in terms.in_order(results) if x.operation]
    first, later = [], set[Term]()
    for term in order:
        if not later.isdisjoint(term.operands):
            later.add(term)
        elif isinstance(term.operation.op, ps.Exp | ps.Expm1 | ps.Sigmoid):
            first.append(term)
            later.add(term)
    for term in terms.in_order(x.operands[0] for x in first):
        values.write(term)
    signed = [(values(x.operands[0]), isinstance(x.operation.op, ps.Sigmoid)) for x in first]
    prepare_exponentials([-x if flips else x for x, flips in signed if isinstance(x, Value)])
    for term in order:
        values.write(term)
    return values


def _in_chunks(
    order: Sequence[Term],
    results: Sequence[np.ndarray],
    blocks: Sequence[Block],
    reader: Callable[[Sequence[Block]], Callable[[Term], Any]],
) -> None:
    """Write a routine for each stretch of `order`. `blocks` are the inputs, then the results."""
    chunk_of = {term: i // _CHUNK for i, term in enumerate(order)}
    shared = {x: None for t in order for x in t.operands if chunk_of.get(x, math.inf) < chunk_of[t]}  # type: ignore[arg-type]
    slots = {term: i for i, term in enumerate(shared)}
    targets: dict[Entry, list] = {}
    for i, result in enumerate(results, len(blocks) - len(results)):
        for at, entry in np.ndenumerate(result):
            targets.setdefault(entry, []).append((i, at))
    plain = _Values(reader(blocks))
    _store(results, blocks[-len(results) :], lambda x: None if x in chunk_of else plain(x))

    # The second row marks the zeros of a selection, which stay zero beside a NaN.
    blocks = [*blocks, Block.new((2, len(slots)))]
    masked: set[Term] = set()
    for chunk in batched(order, _CHUNK):
        with Routine(active().module, len(blocks), stays_apart=True) as routine:
            own = list(map(Block.new, (x.shape for x in blocks), routine.arguments))
            values = _Values(_with_memory(reader(own), own[-1], slots, masked))
            for term in chunk:
                value = values.write(term)
                for i, at in targets.get(term, ()):
                    own[i][at] = value
                if term in slots:
                    own[-1][0, slots[term]] = value
                    if ir.is_masked(value):
                        own[-1][1, slots[term]] = ir.may_be_nonzero(value)
                        masked.add(term)
        routine(*(block.pointer for block in blocks))


def _with_memory(
    read_input: Callable[[Term], Any], memory: Block, slots: Mapping[Any, int], masked: set[Term]
) -> Callable[[Term], Any]:
    def read(term: Term) -> Any:
        if term not in slots:
            return read_input(term)
        value = memory.at(0, slots[term])
        return ir.select(memory.at(1, slots[term]), value, 0.0) if term in masked else value

    return read
