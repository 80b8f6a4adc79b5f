"""Graphs that are called from other graphs, so that each is differentiated and compiled once."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType, NullType
from pytensor.graph import Apply, Variable
from pytensor.graph.replace import _vectorize_node
from pytensor.graph.traversal import ancestors, applys_between
from pytensor.tensor import TensorVariable

from . import arrays
from .arrays import Array
from .fallback import call_through_numba
from .flow import count
from .in_lanes import map_in_lanes
from .ir import Routine, Unsupported, active
from .lowering import GeneratedOp, lower
from .matrices import WIDTH
from .memory import Block
from .results import Carrier, n_terms, room_for

_INLINE_LINES = 300  # a longer routine is called rather than copied
_UNROLL_NODES = 40_000  # the most graph nodes that an unrolled Map may translate
_LOADED_UP_TO = 64  # a longer vector in registers would be stored again for each row's calls


def placeholder(*shape: int) -> TensorVariable:
    return pt.tensor(dtype="float64", shape=shape)


def like(var: Variable) -> TensorVariable:
    return placeholder(*var.type.shape)


def shaped(var: Any, shape: tuple[int, ...]) -> TensorVariable:
    """`var` as a float64 tensor whose type states this shape."""
    var = pt.as_tensor(var).astype("float64")
    return var if var.type.shape == shape else pt.specify_shape(var, shape)


def pull_back(
    cotangents: dict[Variable, Variable], inputs: Sequence[Variable], **options: Any
) -> list[TensorVariable]:
    """Gradients with static shapes: zero where disconnected, and NaN where undefined."""
    gradients = pytensor.grad(
        None,
        list(inputs),
        known_grads=cotangents,
        disconnected_inputs="ignore",
        return_disconnected="disconnected",
        null_gradients="return",
        **options,
    )
    fills = {DisconnectedType: 0.0, NullType: np.nan}
    return [
        shaped(
            pt.alloc(fills[type(g.type)], *x.type.shape) if type(g.type) in fills else g,
            x.type.shape,
        )
        for g, x in zip(gradients, inputs, strict=True)
    ]


def with_zeros(cotangents: Sequence[Variable], outputs: Sequence[Variable]) -> list[Variable]:
    """`cotangents`, with zeros in place of those that are disconnected."""
    return [
        pt.zeros(output.type.shape) if isinstance(cotangent.type, DisconnectedType) else cotangent
        for cotangent, output in zip(cotangents, outputs, strict=True)
    ]


class Body(NamedTuple):
    """A function as a routine of its own.

    Attributes:
        is_straight: Whether it is loop-free and was lowered.
        capacities: That of each `Carrier`.
    """

    routine: Routine
    is_straight: bool
    capacities: list[int | None]


class Function(GeneratedOp):
    """A graph over float64 tensors of static shape, usable as an Op inside generated code."""

    def __init__(self, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> None:
        self.inputs, self.outputs = list(inputs), list(outputs)
        self.primal: Function | None = None
        self._jacobians: dict[int, Function] = {}

    def make_node(self, *inputs: Any) -> Apply:
        typed = [shaped(x, var.type.shape) for x, var in zip(inputs, self.inputs, strict=True)]
        return Apply(self, typed, [like(var) for var in self.outputs])

    def reads(self, position: int) -> bool:
        return self.inputs[position] in ancestors(self.outputs)

    def length(self, used: Sequence[bool]) -> int:
        """How many operations the outputs that are `used` take."""
        return len(list(applys_between(self.inputs, kept(self.outputs, used))))

    def only(self, position: int) -> "Function":
        """With just this output."""
        return Function(self.inputs, [self.outputs[position]])

    @cached_property
    def adjoint(self) -> "Function":
        """Maps the inputs, then a cotangent for each output, to one for each input."""
        cotangents = [like(var) for var in self.outputs]
        # Copies keep outputs apart that are the same variable, or that feed one another.
        known = {var.copy(): c for var, c in zip(self.outputs, cotangents, strict=True)}
        adjoint = Function([*self.inputs, *cotangents], pull_back(known, self.inputs))
        adjoint.primal = self
        return adjoint

    def pullback(self, inputs: list, outputs: list, cotangents: list) -> list[Variable]:
        return self.adjoint(*inputs, *with_zeros(cotangents, outputs), return_list=True)

    def jacobian(self, position: int) -> "Function":
        """The derivative of the one output, a vector, with respect to one input."""
        if position not in self._jacobians:
            self._jacobians[position] = self._jacobian(position)
        return self._jacobians[position]

    def _jacobian(self, position: int) -> "Function":
        basis = np.eye(*self.outputs[0].type.shape)
        return Function(self.inputs, [self.adjoint.for_each(self.inputs, basis)[position]])

    def for_each(self, shared: Sequence[Variable], rows: np.ndarray) -> list[TensorVariable]:
        """The outputs, stacked, from the inputs `shared` and then each of `rows`."""
        calls = Map(self, [*[False] * len(shared), True], stacked=[True] * len(self.outputs))
        return calls(*shared, rows, return_list=True)

    def inline(
        self,
        arguments: Sequence[Array],
        used: Sequence[bool] | None = None,
        destinations: Mapping[Variable, Block] | None = None,
    ) -> list[Any]:
        """Write the body here and now."""
        used = used or [True] * len(self.outputs)
        given = dict(zip(self.inputs, map(arrays.snapshot, arguments), strict=True))
        return spread(lower(kept(self.outputs, used), given, destinations), used)

    def body(self, used: Sequence[bool]) -> Body:
        module, key = active().module, (self, tuple(used))
        if key not in module.memo:
            outputs = kept(self.outputs, used)
            try:
                module.memo[key] = self._write(outputs, used, through_numba=False)
            except Unsupported:
                if module.lanes > 1:
                    raise
                module.memo[key] = self._write(outputs, used, through_numba=True)
        return module.memo[key]

    def _write(self, outputs: list, used: Sequence[bool], through_numba: bool) -> Body:
        n = len(self.inputs)
        with Routine(active().module, n + len(outputs)) as routine:
            if through_numba:
                call_through_numba(self.inputs, outputs, routine.arguments)
                return Body(routine, False, [None] * len(outputs))
            pairs = zip(self.inputs, routine.arguments[:n], strict=True)
            blocks = [Block.new(var.type.shape, pointer) for var, pointer in pairs]
            results = kept(self.inline(blocks, used), used)
            is_straight, capacities = not routine.has_loops, []
            for var, pointer, result in zip(outputs, routine.arguments[n:], results, strict=True):
                is_straight &= not isinstance(result, arrays.Lazy | arrays.Pieces)
                capacities.append(room_for(var.type.shape, [n_terms(result)]))
                Carrier(var.type.shape, capacities[-1], pointer).assign(result)
        return Body(routine, is_straight, capacities)

    def lower(self, arguments: Sequence[Array], used: Sequence[bool]) -> list[Any]:
        routine, is_straight, capacities = self.body(used)
        if is_straight and len(routine.lines) <= _INLINE_LINES:
            return self.inline(arguments, used)
        results = [*map(Carrier, (x.type.shape for x in kept(self.outputs, used)), capacities)]
        blocks = [*map(arrays.packed, arguments), *(result.block for result in results)]
        routine(*(block.pointer for block in blocks))
        return spread([result.read() for result in results], used)

    def evaluate(self, *arguments: Array) -> Any:
        """Write a call for the first output."""
        return self.lower(arguments, [i == 0 for i in range(len(self.outputs))])[0]


def kept(items: Sequence[Any], used: Sequence[bool]) -> list[Any]:
    return [item for item, keep in zip(items, used, strict=True) if keep]


def spread(items: Sequence[Any], used: Sequence[bool]) -> list[Any]:
    remaining = iter(items)
    return [next(remaining) if keep else None for keep in used]


class Map(GeneratedOp):
    """Calls a function on each row of its `mapped` inputs; an output is `stacked`, or summed."""

    def __init__(self, function: Function, mapped: Sequence[bool], stacked: Sequence[bool]) -> None:
        self.function, self.mapped, self.stacked = function, tuple(mapped), tuple(stacked)

    def make_node(self, *inputs: Any) -> Apply:
        tensors = [pt.as_tensor(x) for x in inputs]
        rows = next(x.type.shape[0] for x in kept(tensors, self.mapped) if x.type.shape[0])
        outputs = [
            placeholder(*[rows] * is_stacked, *var.type.shape)
            for var, is_stacked in zip(self.function.outputs, self.stacked, strict=True)
        ]
        return Apply(self, tensors, outputs)

    def pullback(self, inputs: list, outputs: list, cotangents: list) -> list[Variable]:
        # Leaving out the unused outputs keeps their cotangents from ever being formed.
        used = [not isinstance(cotangent.type, DisconnectedType) for cotangent in cotangents]
        function = Function(self.function.inputs, kept(self.function.outputs, used))
        adjoint = Map(function.adjoint, [*self.mapped, *kept(self.stacked, used)], self.mapped)
        return adjoint(*inputs, *kept(cotangents, used), return_list=True)

    def lower(self, arguments: Sequence[Array], used: Sequence[bool]) -> list[Any]:
        given = [arrays.resolved(array) for array in arguments]
        n_rows = kept(given, self.mapped)[0].shape[0]
        body, rows = self.function.body(used), kept(given, self.mapped)
        unrolls = body.is_straight and n_rows * self.function.length(used) <= _UNROLL_NODES
        if unrolls and (n_rows < WIDTH or any(isinstance(x, np.ndarray) for x in rows)):
            return spread(self._unrolled(given, used, n_rows), used)
        is_dense = all(capacity is None for capacity in body.capacities)
        results = self._in_lanes(given, used) if is_dense else None
        return spread(results or self._looped(given, used, n_rows), used)

    def _in_lanes(self, arguments: list, used: Sequence[bool]) -> list[Array] | None:
        outputs = kept(self.function.outputs, used)

        def write(rows: list[Block], targets: list[Block | None]) -> list[Array]:
            picked = zip(arguments, spread(rows, self.mapped), strict=True)
            given = [shared if row is None else row for shared, row in picked]
            known = {var: x for var, x in zip(outputs, targets, strict=True) if x is not None}
            return kept(self.function.inline(given, used, known), used)

        shapes, stacked = [var.type.shape for var in outputs], kept(self.stacked, used)
        return map_in_lanes(write, kept(arguments, self.mapped), shapes, stacked)

    def _unrolled(self, arguments: list, used: Sequence[bool], n_rows: int) -> list[Array]:
        """Copies of the body fold the zeros of constant rows, so a sparse Jacobian is cheap."""
        shape = (n_rows,) if n_rows <= _LOADED_UP_TO else None
        loaded = [
            x if is_mapped or x.shape != shape else arrays.settled(arrays.unrolled(x))
            for x, is_mapped in zip(arguments, self.mapped, strict=True)
        ]
        calls = []
        for row in range(n_rows):
            picked = [
                arrays.rearranged(x, lambda at, row=row: at[row]) if is_mapped else x  # type: ignore[misc]
                for x, is_mapped in zip(loaded, self.mapped, strict=True)
            ]
            calls.append(kept(self.function.inline(picked, used), used))
        return [
            arrays.stacked([arrays.resolved(part) for part in parts])
            if is_stacked
            else arrays.add(*parts)
            for parts, is_stacked in zip(
                zip(*calls, strict=True), kept(self.stacked, used), strict=True
            )
        ]

    def _looped(self, arguments: list, used: Sequence[bool], n_rows: int) -> list[Array]:
        blocks = [
            arrays.in_memory(x) if is_mapped else arrays.packed(x)
            for x, is_mapped in zip(arguments, self.mapped, strict=True)
        ]
        stacked = kept(self.stacked, used)
        shapes = [var.type.shape for var in kept(self.function.outputs, used)]
        capacities, results = self.function.body(used).capacities, []
        for shape, each, is_stacked in zip(shapes, capacities, stacked, strict=True):
            if is_stacked:
                results.append(Carrier((n_rows, *shape), None))
            else:
                results.append(Carrier(shape, room_for(shape, [each and each * n_rows])))
                results[-1].assign(np.zeros(shape))
        for row in count(n_rows):
            picked = [x[row] if m else x for x, m in zip(blocks, self.mapped, strict=True)]
            parts = kept(self.function.lower(picked, used), used)
            for result, part, is_stacked in zip(results, parts, stacked, strict=True):
                if is_stacked:
                    arrays.assign(result.block[row], part)
                else:
                    result.assign(part, accumulate=True)
        return [result.read() for result in results]


@_vectorize_node.register(Function)
def _vectorize_call(op: Function, node: Apply, *inputs: TensorVariable) -> list[Variable]:
    mapped = [new.ndim > old.ndim for new, old in zip(inputs, node.inputs, strict=True)]
    if not any(mapped):
        return op(*inputs, return_list=True)
    if op.primal is not None and len(op.primal.outputs) == 1 and not any(mapped[:-1]):
        # Many cotangents of one call: a product with its Jacobian beats a call for each.
        *point, cotangents = inputs
        return [
            pt.tensordot(cotangents, op.primal.jacobian(i)(*point), 1)
            if x.ndim > 1
            else pt.dot(cotangents, op.primal.jacobian(i)(*point))
            for i, x in enumerate(point)
        ]
    return Map(op, mapped, [True] * len(op.outputs))(*inputs, return_list=True)
