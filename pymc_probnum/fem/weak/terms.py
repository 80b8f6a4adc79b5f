"""Turns the user's `flux` and `source` into a graph at one point, and the values that it reads.

They are written for all the points at once. So they are called twice: with all, which gives the
values, and with one, which gives a graph that is the same on every mesh.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
import skfem
from pytensor.graph import Variable, ancestors, vectorize_graph
from pytensor.graph.fg import FrozenFunctionGraph
from pytensor.graph.traversal import toposort
from pytensor.tensor import TensorVariable
from pytensor.tensor.basic import Alloc
from pytensor.tensor.shape import Reshape, SpecifyShape

from pymc_probnum.compiler.functions import placeholder, shaped
from pymc_probnum.inputs import INTERPRETED, as_tensor, current_shape, frozen, is_fixed
from pymc_probnum.ode.rhs.graph import Substitution
from pymc_probnum.ode.tracing import in_float64

from ..coefficient import Coefficient
from ..domain_terms import at_points, over_domain
from ..geometry import corners
from ..moving_jumps import Stair, next_serial, stairs
from .components import component

_ADVICE = (
    "It is given symbolic p.u and p.grad, whose last axis runs over the points. Write it with "
    "operators and pytensor.tensor, and read values by element, node or region with p.value(...)."
)
_CHECKED_POINTS, _WATCHED_POINTS = 7, 64


@dataclass(frozen=True)
class Points:
    """What `flux` and `source` are given. The last axis of each array runs over the points.

    With `m` components, `u`, `grad` and `rate` have a first axis of `m`.

    Attributes:
        x: The coordinates, a NumPy array `(dim, n)`.
        u: The solution, `(n,)`.
        grad: Its gradient, `(dim, n)`.
        value: `p.value(a)` is `(n,)`, for any `a` that `Diffusion` takes as a coefficient.
    """

    x: np.ndarray
    u: TensorVariable
    grad: TensorVariable
    value: Callable[[Any], TensorVariable]
    _evolving: tuple[TensorVariable, TensorVariable] | None

    @property
    def t(self) -> TensorVariable:
        """The time, one number."""
        return self._in_time()[0]

    @property
    def rate(self) -> TensorVariable:
        """`du/dt`, for a capacity that depends on the solution."""
        return self._in_time()[1]

    def _in_time(self) -> tuple[TensorVariable, TensorVariable]:
        if self._evolving is None:
            raise TypeError("this PDE is steady; give it `initial`, `times` and `method`")
        return self._evolving


class _Unpackable(TensorVariable):
    """As NumPy's arrays are, so that `u, v = p.u` works. PyTensor unpacks only vectors."""

    @classmethod
    def of(cls, var: TensorVariable) -> TensorVariable:
        if var.ndim > 1:
            var.__class__ = cls
        return var

    def __iter__(self) -> Iterator[TensorVariable]:
        return (self.of(self[i]) for i in range(self.type.shape[0]))


class Kind(Enum):
    """Of a value that the graph reads."""

    FIXED = auto()  # a constant for each point
    VARYING = auto()  # a variable for each point
    SHARED = auto()  # a variable that is the same at all


@dataclass(frozen=True)
class Pointwise:
    """A graph from `t, u, grad, rate` and values of these `kinds`, to the flux and the source.

    It is written for one point, and always has an axis of components.
    """

    graph: FrozenFunctionGraph
    kinds: tuple[Kind, ...]


@dataclass(frozen=True)
class _Trace:
    """The terms at some points. The `leaves` are what they read that the `roots` do not move."""

    roots: list[TensorVariable]
    outputs: list[TensorVariable]
    leaves: list[TensorVariable]

    def with_leaves(self, values: Sequence[TensorVariable]) -> list[TensorVariable]:
        pairs = zip(self.leaves, values, strict=True)
        copy = Substitution({leaf: value.astype(leaf.dtype) for leaf, value in pairs})
        return [shaped(copy(x), x.type.shape) for x in self.outputs]


@dataclass(frozen=True, eq=False)
class Terms:
    """The user's equation, `capacity du/dt - div flux = source`.

    Attributes:
        components: None for a scalar basis.
        capacities: One for each component, if the equation evolves.
        basis: The user's, to which vectors of values refer.
    """

    flux: Any
    source: Any
    components: int | None
    capacities: list[Coefficient] | None
    basis: skfem.CellBasis

    @in_float64
    def at(
        self, x: np.ndarray, read: Callable
    ) -> tuple[Pointwise, list[TensorVariable], list[Stair]]:
        """The graph, its values, and the stairs in it that can move.

        A value has a row for each number that is read at a point, or is a vector. `read` gives a
        coefficient's values, from it and `x`.
        """
        since = next_serial()
        every, one = self._traced(x, read), self._traced(x[:, :1], lambda *_: placeholder(1))
        if len(every.leaves) != len(one.leaves):
            raise TypeError(f"`flux` and `source` must treat every point alike. {_ADVICE}")
        stand_ins, inputs, kinds, values = [], [], [], []
        for leaf, single in zip(every.leaves, one.leaves, strict=True):
            shape = _shape(single)
            axes = [i for i, (a, b) in enumerate(zip(_shape(leaf), shape, strict=True)) if a != b]
            if not axes and is_fixed(leaf):
                stand_ins.append(frozen(leaf))
                continue
            if axes and [_shape(leaf)[i] for i in axes] != [x.shape[1]]:
                raise TypeError(f"`flux` and `source` must keep one axis for the points. {_ADVICE}")
            stand_ins.append(placeholder(*shape))
            inputs.append(stand_ins[-1])
            value = leaf.astype("float64")
            if axes:
                kinds.append(Kind.FIXED if is_fixed(leaf) else Kind.VARYING)
                rows = int(np.prod(shape)), x.shape[1]
                values.append(pt.moveaxis(value, axes[0], -1).reshape(rows))
            else:
                kinds.append(Kind.SHARED)
                values.append(pt.specify_shape(value, shape).ravel())
        graph = FrozenFunctionGraph.from_io([*one.roots, *inputs], one.with_leaves(stand_ins))
        (t, *unknowns), name = every.roots, "`flux` or `source`"
        moved = stairs(name, every.outputs, since, {x.shape[1]}, t=t, unknowns=unknowns)
        return Pointwise(graph, tuple(kinds)), values, moved

    @in_float64
    def require_local(self) -> None:
        """The terms at one point must not change with the solution at the others."""
        n = _CHECKED_POINTS
        terms, (t, *first) = _generic(self._traced(self._some_points(n), lambda *_: placeholder(n)))
        second = [np.where(np.arange(n) == n // 2, x, 2 * x) for x in first]
        with np.errstate(all="ignore"):
            found = zip(("flux", "source"), terms(t, *first), terms(t, *second), strict=True)
        for name, a, b in found:
            if not np.allclose(a[..., n // 2], b[..., n // 2], 1e-10, 0, equal_nan=True):
                raise ValueError(
                    f"`{name}` at one point depends on the solution at others. The last axis runs "
                    "over the points, so name the axis of a sum, as in (p.grad**2).sum(axis=0)."
                )

    @in_float64
    def algebraic(self) -> list[int]:
        """The components whose rate does not enter the equation, at some place or at all."""
        terms, (*others, rate) = _generic(self._with_values(self._some_points(_WATCHED_POINTS)))

        def stacked(rate: np.ndarray) -> np.ndarray:
            return np.vstack([x.reshape(-1, _WATCHED_POINTS) for x in terms(*others, rate)])

        with np.errstate(all="ignore"):
            changed = [stacked(rate + 1e9 * unit[:, None]) for unit in np.eye(len(rate))]
            return [c for c, x in enumerate(changed) if (x == stacked(rate)).all(axis=0).any()]

    def source_at(self, x: np.ndarray) -> TensorVariable:
        """The first component's, for a source that does not read the solution."""
        trace = self._with_values(x)
        return Substitution({r: pt.zeros(r.type.shape) for r in trace.roots})(trace.outputs[1])[0]

    def functions_of_time(self, t0: float) -> list[Callable[[np.ndarray], TensorVariable]]:
        """Of the time since `t0`: one that jumps if the terms do, unless they do not read it."""
        trace = self._traced(self._some_points(_WATCHED_POINTS), _if_function)
        rng = np.random.default_rng(0)
        t, *unknowns = trace.roots
        total = pt.add(*((x * rng.uniform(1, 2, x.type.shape)).sum() for x in trace.outputs))
        generic = {x: pt.constant(rng.uniform(0.1, 0.5, x.type.shape)) for x in unknowns}

        def at(elapsed: np.ndarray) -> TensorVariable:
            return vectorize_graph(total, {**generic, t: pt.constant(t0 + elapsed[0])})[None]

        return [at] if t in ancestors([total]) else []

    def functions_of_x(self) -> list[Callable[[np.ndarray], TensorVariable]]:
        """One for each value that differs between points, so that its jumps can be found."""

        def leaves(x: np.ndarray) -> list[TensorVariable]:
            return self._traced(x, _if_function).leaves

        def values(i: int, axis: int, x: np.ndarray) -> TensorVariable:
            leaf = pt.moveaxis(leaves(x)[i].astype("float64"), axis, -1).reshape((-1, x.shape[1]))
            return pt.dot(pt.sqrt(2 + pt.arange(leaf.shape[0], dtype="float64")), leaf)[None]

        pairs = enumerate(zip(*(leaves(self._some_points(n)) for n in (2, 1)), strict=True))
        differences = {i: np.not_equal(_shape(a), _shape(b)) for i, (a, b) in pairs}
        return [partial(values, i, int(d.argmax())) for i, d in differences.items() if d.any()]

    def _with_values(self, x: np.ndarray) -> _Trace:
        return self._traced(x, lambda term, x: at_points(term, x, self.basis.mesh)[0])

    def _some_points(self, n: int) -> np.ndarray:
        centres = corners(self.basis.mesh).mean(axis=1)
        return centres[:, np.resize(np.random.default_rng(0).permutation(centres.shape[1]), n)]

    @in_float64
    def _traced(self, x: np.ndarray, read: Callable) -> _Trace:
        (dim, n), m = x.shape, self.components or 1
        roots = [placeholder(), placeholder(m, n), placeholder(m, dim, n), placeholder(m, n)]
        t, *fields = roots
        u, grad, rate = (_Unpackable.of(x if self.components else x[0]) for x in fields)

        def value(given: Any, name: str = "p.value") -> TensorVariable:
            return pt.broadcast_to(read(over_domain(name, given, self.basis), x), (n,))

        points = Points(x.copy(), u, grad, value, (t, rate) if self.capacities else None)
        flux, source = _called(self.flux, "flux", points, grad.type.shape), self.source
        if callable(source):
            source = _called(source, "source", points, u.type.shape)
        elif self.components:
            source = pt.stack(
                [value(component(source, "source", c, m), "source") for c in range(m)]
            )
        else:
            source = value(source, "source")
        if not self.components:
            flux, source = flux[None], source[None]
        if self.capacities:
            source -= pt.stack(
                [read(term, x) * roots[3][c] for c, term in enumerate(self.capacities)]
            )
        # These keep the outputs among the nodes that move.
        outputs = [pt.second(roots[2], flux), pt.second(roots[1], source)]
        return _Trace(roots, outputs, _leaves(roots, outputs))


def _generic(trace: _Trace) -> tuple[Callable, list[np.ndarray]]:
    """The terms as a function of the roots, and values for those. Parameters take any values."""
    rng = np.random.default_rng(0)

    def drawn(var: TensorVariable) -> np.ndarray:
        return rng.uniform(0.1, 0.5, _shape(var))

    outputs = trace.with_leaves([v if is_fixed(v) else pt.constant(drawn(v)) for v in trace.leaves])
    terms = pytensor.function(trace.roots, outputs, INTERPRETED, on_unused_input="ignore")
    return terms, [*map(drawn, trace.roots)]


def _if_function(term: Coefficient, x: np.ndarray) -> TensorVariable:
    """Values by element or by node jump only where the mesh does, so any will stand for them."""
    return term.at(x)[0] if term.function else pt.ones((1,), "float64")


def _shape(var: TensorVariable) -> tuple[int, ...]:
    if (shape := current_shape(var)) is None:
        raise ValueError(
            "`flux` or `source` reads a tensor whose shape is unknown. Declare it, as in "
            "pt.vector(shape=(2,))."
        )
    return shape


def _called(term: Any, name: str, points: Points, shape: tuple[int, ...]) -> TensorVariable:
    try:
        result = term(points)
    except Exception as error:
        raise TypeError(
            f"`{name}` failed, with {type(error).__name__}: {error}\n{_ADVICE}"
        ) from error
    if result is None:
        raise TypeError(f"`{name}` returned None; does it lack a `return`?")
    return _as_field(result, name, shape)


def _as_field(value: Any, name: str, shape: tuple[int, ...]) -> TensorVariable:
    """Nested lists are stacked, and what is the same at every point is repeated."""
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = value.tolist()
    if isinstance(value, list | tuple) and len(shape) > 1 and len(value) == shape[0]:
        return pt.stack([_as_field(entry, name, shape[1:]) for entry in value])
    tensor = as_tensor(value, name)
    given = tensor.type.shape
    if tensor.ndim and tensor.ndim == len(shape) - 1:
        if shape[-2] == 1:  # in one dimension, a flux needs no axis for its direction
            return _as_field(pt.expand_dims(tensor, -2), name, shape)
        if given == shape[:-1]:
            return _as_field(tensor[..., None], name, shape)
    fits = [a in (b, None) for a, b in zip(given, shape, strict=False)]
    if tensor.ndim and not (
        tensor.ndim == len(shape) and all(fits[:-1]) and (fits[-1] or given[-1] == 1)
    ):
        raise ValueError(
            f"`{name}` gave shape {given}, but {shape} is needed, with the points last. A flux is "
            "shaped like p.grad, and a source like p.u."
        )
    return shaped(pt.broadcast_to(tensor, shape), shape)


def _leaves(roots: list[TensorVariable], outputs: list[TensorVariable]) -> list[TensorVariable]:
    moving: set[Variable] = set(roots)
    leaves: dict[TensorVariable, None] = {}
    for node in toposort(outputs):
        if not moving.isdisjoint(node.inputs):
            moving.update(node.outputs)
            takes_lengths = isinstance(node.op, Alloc | Reshape | SpecifyShape)
            operands = node.inputs[:1] if takes_lengths else node.inputs
            leaves |= {
                x: None for x in operands if x not in moving and isinstance(x, TensorVariable)
            }
    return [*leaves]
