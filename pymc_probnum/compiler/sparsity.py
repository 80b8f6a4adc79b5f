"""Which entries of a graph's output depend on which entries of an input.

The answer may include too much, but never too little: an Op that has no rule here makes each of its
results depend on all that it reads.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pytensor import scalar as ps
from pytensor.compile.builders import OpFromGraph
from pytensor.graph import Apply, Op, Variable
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import ARange, Nonzero
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.extra_ops import Unique
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.signal.conv import Convolve1d
from scipy import sparse

from . import wiring
from .array_rules import as_input, perform
from .ir import Unsupported

MAX_NONZEROS = 20_000_000


class TooDense(Exception):
    """Some part of the graph has more than `MAX_NONZEROS` derivatives, or no fixed shape."""


@dataclass(frozen=True)
class _Traced:
    """An array in the graph.

    Attributes:
        example: Its value if it `is_constant`, and otherwise something of its shape.
        pattern: A row for each entry and a column for each of the input's; None if all are empty.
    """

    example: Any
    is_constant: bool = False
    pattern: sparse.csr_array | None = None

    @property
    def places(self) -> np.ndarray:
        return np.arange(math.prod(self.example.shape)).reshape(self.example.shape)


# Each link is an argument, flat positions in the result, and the argument's entry for each.
type Links = list[tuple[_Traced, Any, Any]]


def sparsity(inputs: Sequence[Variable], output: Variable, position: int) -> sparse.csr_array:
    """True where an entry of `output` can depend on one of that input, both taken flat."""
    given = {var: _Traced(np.broadcast_to(1.0, var.type.shape)) for var in inputs}
    example = given[inputs[position]].example
    identity = sparse.eye_array(example.size, dtype=bool, format="csr")
    given[inputs[position]] = _Traced(example, pattern=identity)
    (result,) = _traced([output], given)
    empty = sparse.csr_array((result.example.size, example.size), dtype=bool)
    return empty if result.pattern is None else result.pattern


def _traced(outputs: Sequence[Variable], given: dict[Variable, _Traced]) -> list[_Traced]:
    def of(var: Any) -> _Traced:
        if var in given:
            return given[var]
        return _Traced(np.asarray(var.data) if isinstance(var.data, np.generic) else var.data, True)

    for node in toposort(outputs, blockers=list(given)):
        given.update(zip(node.outputs, _through(node, [*map(of, node.inputs)]), strict=True))
    return [of(var) for var in outputs]


def _through(node: Apply, arguments: list[_Traced]) -> list[_Traced]:
    if isinstance(node.op, OpFromGraph):
        graph = node.op.fgraph.unfreeze()
        return _traced(graph.outputs, dict(zip(graph.inputs, arguments, strict=True)))
    is_constant = isinstance(node.op, Shape | Shape_i) or all(x.is_constant for x in arguments)
    examples = _examples(node, arguments, is_constant)
    if is_constant or all(x.pattern is None for x in arguments):
        return [_Traced(example, is_constant) for example in examples]
    try:
        patterns = [
            _joined(links, example.size)
            for links, example in zip(_links(node, arguments, examples), examples, strict=True)
        ]
    except Unsupported:
        read = _joined([(x, 0, x.places) for x in arguments if x.pattern is not None], 1)
        whole = _Traced(np.zeros(()), pattern=read)
        patterns = [_joined([(whole, np.arange(x.size), 0)], x.size) for x in examples]
    return [
        _Traced(example, pattern=pattern if var.dtype.startswith("float") else None)
        for var, example, pattern in zip(node.outputs, examples, patterns, strict=True)
    ]


def _examples(node: Apply, arguments: Sequence[_Traced], is_constant: bool) -> list[Any]:
    shapes: list[Any] = [getattr(var.type, "shape", (None,)) for var in node.outputs]
    if not is_constant and not any(None in shape for shape in shapes):
        return [np.broadcast_to(0.0, shape) for shape in shapes]
    pairs = list(zip(arguments, node.inputs, strict=True))
    if not is_constant and _shape_reads_values(node.op, [v for x, v in pairs if not x.is_constant]):
        raise TooDense
    try:
        return perform(node, [as_input(x.example.copy(), var) for x, var in pairs])
    except Exception as error:  # any Op may refuse made-up values, in any way
        raise TooDense from error


def _shape_reads_values(op: Op, unknown: Sequence[Variable]) -> bool:
    """As in `y[:k]` or `y[y > 0]`. Made-up values would then misplace all that follows."""
    if isinstance(op, Elemwise | DimShuffle | CAReduce):
        return False
    is_index = any(not getattr(var, "dtype", "").startswith("float") for var in unknown)
    return is_index or isinstance(op, ARange | Nonzero | Unique)


def _joined(links: Links, size: int) -> sparse.csr_array | None:
    total = None
    for argument, *ends in links:
        if argument.pattern is None:
            continue
        targets, sources = (x.ravel() for x in np.broadcast_arrays(*ends))
        if np.diff(argument.pattern.indptr)[sources].sum() > MAX_NONZEROS:
            raise TooDense
        shape = (size, argument.pattern.shape[0])
        part = sparse.csr_array((np.ones(len(sources), bool), (targets, sources)), shape)
        total = part @ argument.pattern if total is None else total + part @ argument.pattern
    return total


def _links(node: Apply, arguments: list[_Traced], examples: list[Any]) -> list[Links]:
    """For each output."""
    op, first, result = node.op, arguments[0], _Traced(examples[0])
    if isinstance(op, Elemwise):
        return [_of_elementwise(op.scalar_op, arguments, result.places)] * len(examples)
    if isinstance(op, CheckAndRaise):
        return [[(first, result.places, first.places)]]
    if isinstance(op, CAReduce):
        rows, _ = wiring.in_rows(first.places, op.axis)
        return [[(first, result.places.reshape(-1, 1), rows)]]
    if wiring.is_product(node):
        return [_of_product(first, arguments[1], result.places)]
    if isinstance(wiring.plain_op(node), Convolve1d):
        return [_of_convolution(first, arguments[1], result.places)]
    n = 2 if wiring.is_increment(node) else wiring.n_moved(node)
    if not n or not all(x.is_constant for x in arguments[n:]):
        raise Unsupported(str(op))
    settings = [x.example for x in arguments[n:]]
    if wiring.is_increment(node):
        added = wiring.incremented(node, first.example.shape, arguments[1].places, settings)
        return [[(first, result.places, first.places), (arguments[1], *added)]]
    return _of_move(node, arguments[:n], settings)


def _of_elementwise(op: ps.ScalarOp, arguments: list[_Traced], targets: np.ndarray) -> Links:
    is_read: list[Any] = [True] * len(arguments)
    if isinstance(op, ps.Second):
        is_read[0] = False
    elif isinstance(op, ps.Switch) and arguments[0].is_constant:
        is_read[1:] = arguments[0].example != 0, arguments[0].example == 0
    elif isinstance(op, ps.Mul):
        is_read = [math.prod(x.example != 0 for x in arguments if x.is_constant) > 0] * len(is_read)
    masks = [np.broadcast_to(mask, targets.shape) for mask in is_read]
    return [
        (x, targets[mask], np.broadcast_to(x.places, targets.shape)[mask])
        for x, mask in zip(arguments, masks, strict=True)
        if x.pattern is not None
    ]


def _of_product(a: _Traced, b: _Traced, targets: np.ndarray) -> Links:
    inner = b.example.shape[0]
    targets = targets.reshape(math.prod(a.example.shape[:-1]), -1)

    def nonzeros(x: _Traced, shape: tuple[int, int], n_uses: int) -> tuple[np.ndarray, np.ndarray]:
        if x.is_constant:
            return x.example.reshape(shape).nonzero()
        if math.prod(x.example.shape) * n_uses > MAX_NONZEROS:
            raise TooDense
        return np.ones(x.example.shape, bool).reshape(shape).nonzero()  # type: ignore[return-value]

    links: Links = []
    if b.pattern is not None:
        rows, k = nonzeros(a, (-1, inner), targets.shape[1])
        links.append((b, targets[rows], b.places.reshape(inner, -1)[k]))
    if a.pattern is not None:
        k, columns = nonzeros(b, (inner, -1), targets.shape[0])
        links.append((a, targets[:, columns], a.places.reshape(-1, inner)[:, k]))
    return links


def _of_convolution(a: _Traced, b: _Traced, targets: np.ndarray) -> Links:
    if a.example.size * b.example.size > MAX_NONZEROS:
        raise TooDense
    i, j = np.indices((a.example.size, b.example.size))
    at = i + j - (a.example.size + b.example.size - 1 - targets.size) // 2
    is_inside = (at >= 0) & (at < targets.size)
    return [(a, at[is_inside], i[is_inside]), (b, at[is_inside], j[is_inside])]


def _of_move(node: Apply, arguments: Sequence[_Traced], settings: Sequence[Any]) -> list[Links]:
    """Number the entries of all the arguments in one series, and see where each number goes."""
    starts = np.cumsum([0, *(x.example.size for x in arguments)])
    numbered = [np.asarray(x.places + start) for x, start in zip(arguments, starts, strict=False)]
    whole = [x.pattern for x in arguments]
    width = next(x.shape[1] for x in whole if x is not None)
    parts = [
        sparse.csr_array((size, width), dtype=bool) if pattern is None else pattern
        for pattern, size in zip(whole, np.diff(starts), strict=True)
    ]
    series = _Traced(None, pattern=sparse.vstack(parts, "csr"))
    results = wiring.moved(node, numbered, settings)
    return [[(series, np.arange(x.size), x.ravel())] for x in results]
