"""Reads a PyTensor graph as arrays of terms."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from pytensor import scalar as ps
from pytensor.gradient import DisconnectedGrad, GradClip, GradScale, UndefinedGrad, ZeroGrad
from pytensor.graph import Apply, Variable
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.elemwise import CAReduce, Elemwise
from pytensor.tensor.shape import Shape, Shape_i
from pytensor.tensor.subtensor import AdvancedSubtensor
from scipy import sparse

from . import terms, wiring
from .array_rules import as_input, is_known, perform
from .arrays import is_small, require_shape
from .ir import Module, Unsupported

# Long arrays are better served by loops. They may hold this many terms for each node of the graph,
# and so many more in a network, whose entries are picked one by one and so do not vectorise.
_LONG_TERMS_PER_NODE, _LONG_TERMS_IN_NETWORK = 2, 12_000


def objects(entries: Any, shape: tuple[int, ...]) -> np.ndarray:
    return np.fromiter(entries, object, math.prod(shape)).reshape(shape)


def scalarised(
    outputs: Sequence[Variable], given: dict[Variable, np.ndarray], room: int = 0
) -> list[np.ndarray]:
    """The terms of `outputs`, from those `given` for the inputs, unless that is `Unsupported`."""
    nodes, values = list(toposort(outputs, blockers=given)), dict(given)
    is_network = any(isinstance(node.op, AdvancedSubtensor) for node in nodes)
    room += _LONG_TERMS_PER_NODE * len(nodes) + _LONG_TERMS_IN_NETWORK * is_network
    reader = _Reader(room)

    def value_of(var: Any) -> Any:
        if var in values:
            return values[var]
        return np.asarray(var.data) if isinstance(var.data, np.generic) else var.data

    try:
        for node in nodes:
            results = reader(node, [value_of(var) for var in node.inputs])
            for var, result in zip(node.outputs, results, strict=True):
                require_shape(result.shape, getattr(var.type, "shape", ()), var)
                values[var] = result
    except (ValueError, IndexError, AssertionError) as misfit:  # lowering explains these
        raise Unsupported("shapes that do not fit") from misfit
    return [_entries(value_of(var)) for var in outputs]


def _entries(array: np.ndarray) -> np.ndarray:
    return array if array.dtype == object else array.astype(float).astype(object)


class _Reader:
    """Applies a node to arrays of terms, or of numbers where they are all known."""

    def __init__(self, room: int) -> None:
        self.room = room

    def __call__(self, node: Apply, arguments: list[Any]) -> list[Any]:
        op, first = node.op, arguments[0] if arguments else np.zeros(())
        if isinstance(op, Shape | Shape_i):
            return [np.array(first.shape if isinstance(op, Shape) else first.shape[op.i], int)]
        if hasattr(op, "on_terms"):
            self.room += op.length()
            return op.on_terms([_entries(x) for x in arguments])
        if all(map(is_known, arguments)) and not hasattr(op, "fgraph"):
            return perform(node, list(map(as_input, arguments, node.inputs)))
        if isinstance(op, Elemwise) and len(node.outputs) == 1:
            dtypes = (var.dtype for var in node.inputs)
            return [self._each(terms.operation(op.scalar_op, *dtypes), *arguments)]
        if isinstance(op, DisconnectedGrad | ZeroGrad):
            return [objects(map(terms.HOLD, first.flat), first.shape)]
        if isinstance(op, CheckAndRaise):
            switch = terms.operation(ps.switch, *["float64"] * 3)
            for condition in arguments[1:]:
                first = self._each(switch, condition, first, np.array(math.nan))
            return [first]
        if (n := wiring.n_moved(node)) and not isinstance(op, GradClip | GradScale | UndefinedGrad):
            return wiring.moved(node, [_entries(x) for x in arguments[:n]], arguments[n:])
        if wiring.is_increment(node):
            return [self._incremented(node, *arguments)]
        if isinstance(op, CAReduce) and isinstance(op.scalar_op, ps.Add | ps.Mul):
            self._spend(first.shape)
            rows, shape = wiring.in_rows(first, op.axis)
            is_sum = isinstance(op.scalar_op, ps.Add)
            return [objects((terms.total(x) if is_sum else terms.product(*x) for x in rows), shape)]
        if wiring.is_product(node):
            return [self._product(*arguments)]
        raise Unsupported(str(op))

    def _spend(self, shape: tuple[int, ...], n_terms: int | None = None) -> None:
        if not is_small(shape, Module.longest_small):
            self.room -= math.prod(shape) if n_terms is None else n_terms
        if self.room < 0:
            raise Unsupported("long arrays")

    def _each(self, operation: terms.Operation, *arrays: np.ndarray) -> np.ndarray:
        if any(x.shape for x in arrays):
            arrays = np.broadcast_arrays(*arrays)
            self._spend(arrays[0].shape)
        return objects(map(operation, *(_entries(x).flat for x in arrays)), arrays[0].shape)

    def _incremented(self, node: Apply, array: Any, values: Any, *indices: Any) -> np.ndarray:
        targets, increments = wiring.incremented(node, array.shape, _entries(values), indices)
        self._spend(targets.shape)
        result = _entries(array).flatten()
        for target, increment in zip(targets, increments, strict=True):
            result[target] = terms.total([result[target], increment])
        return result.reshape(array.shape)

    def _product(self, a: Any, b: Any) -> np.ndarray:
        if is_known(b):
            return self._product(b.T, a.T).T
        if a.shape[-1] != b.shape[0]:
            raise ValueError
        left, right = a.reshape(-1, b.shape[0]), b.reshape(b.shape[0], -1)
        rows, inner = left.nonzero()
        self._spend(max(a.shape, b.shape, key=math.prod), len(rows) * right.shape[1])
        weights = _entries((sparse.csr_array(left) if sparse.issparse(a) else left)[rows, inner])
        parts: list[list] = [[] for _ in range(left.shape[0] * right.shape[1])]
        for row, weight, entries in zip(rows, weights, right[inner], strict=True):
            for place, x in enumerate(entries, row * right.shape[1]):
                parts[place].append(terms.product(weight, x))
        return objects(map(terms.total, parts), (*a.shape[:-1], *b.shape[1:]))
