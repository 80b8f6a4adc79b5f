"""A user's equation on one space: its weak form, and the graph that solves that."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.tensor import TensorVariable
from scipy import sparse

from pymc_probnum.inputs import frozen
from pymc_probnum.linalg.block_system import BlockSystem
from pymc_probnum.linalg.sparse_ops import indices, product

from ..assembly import Assembler
from ..coefficient import Coefficient
from ..equation import Equation
from ..geometry import shape_functions
from ..moving_jumps import Stair
from ..time_grid import INSIDE, TimeGrid, require_storable
from .integrand import CHUNK, Integrand
from .marching import March, Marched
from .terms import Kind, Terms

_NEVER = np.full(2, np.nan)


@dataclass(frozen=True, eq=False)
class Marching:
    """A solve.

    Attributes:
        states: The fields, `(node, experiment, component, degree of freedom)`.
        record: `March`'s.
        nodes: Their times. A steady problem has the guess and the solution, at no time.
    """

    states: TensorVariable
    record: TensorVariable
    nodes: np.ndarray


@dataclass(frozen=True, eq=False, kw_only=True)
class WeakEquation(Equation):
    """As an `Equation` it is a Laplacian, by which refinement traces an error to where it arises.

    Attributes:
        parts: For each component, an equation that holds its boundary values and point sources.
    """

    terms: Terms
    parts: Sequence[Equation]

    @classmethod
    def of(cls, terms: Terms, parts: Sequence[Equation]) -> "WeakEquation":
        first, extent = parts[0], np.ptp(parts[0].space.basis.doflocs, axis=1).max()
        shared = {field.name: getattr(first, field.name) for field in fields(first)}
        shared["reaction"] = Coefficient("reaction", extent**-2)
        shared["conditions"] = [x for x in first.conditions if x.prescribed]
        shared["compatible"] = None
        return cls(**shared, terms=terms, parts=parts)

    @property
    def floats(self) -> bool:
        """Whether it is one steady equation, any solution of which is another plus a constant."""
        if len(self.parts) > 1 or self.terms.capacities or not self.parts[0].is_pure_neumann:
            return False
        (flux_reads_u, _), source_reads = self.integrand.reads
        return not (flux_reads_u or any(source_reads))

    @cached_property
    def _parts(self) -> list[Equation]:
        return [replace(x, space=self.space, dense_source=self.dense_source) for x in self.parts]

    @cached_property
    def _is_free(self) -> np.ndarray:
        return np.stack([part.unknown for part in self._parts], axis=1)

    @cached_property
    def _block_system(self) -> BlockSystem:
        return BlockSystem.of(self.space.pattern, self._is_free, self.space.basis.doflocs)

    @cached_property
    def _elements(self) -> np.ndarray:
        """`(chunk, element)`. The last chunk is filled up with copies, which get no weight."""
        n = self.space.basis.nelems
        return np.minimum(np.arange(n + -n % CHUNK), n - 1).reshape(-1, CHUNK)

    def _chunked(self, array: np.ndarray) -> np.ndarray:
        """From `(element, ...)` to `(chunk, ..., element)`."""
        return np.ascontiguousarray(np.moveaxis(array[self._elements], 1, -1))

    def _read(self, term: Coefficient, x: np.ndarray) -> TensorVariable:
        """At the points `x`, in the order `(chunk, point, element)`; or one value for all."""
        if term.function:
            return term.at(x)[0]
        values = Assembler(self.space).values(term)[0]
        n_elements, n_points = self.space.basis.dx.shape
        places = np.arange(n_elements)[:, None] + n_elements * np.arange(n_points)
        if (size := values.type.shape[0]) == 1:
            return values
        return product(values[None], _picking(self._chunked(places).ravel() % size, size))[0]

    @cached_property
    def _traced(self) -> tuple[Integrand, dict[Kind, list[TensorVariable]], list[Stair]]:
        x = self._chunked(np.asarray(self.space.basis.global_coordinates()).transpose(1, 2, 0))
        x = np.moveaxis(x, 2, 0).reshape(x.shape[2], -1)
        pointwise, values, stairs = self.terms.at(x, self._read)
        pairs = list(zip(pointwise.kinds, values, strict=True))
        by_kind = {kind: [v for k, v in pairs if k is kind] for kind in Kind}
        return Integrand(pointwise), by_kind, stairs

    @property
    def integrand(self) -> Integrand:
        return self._traced[0]

    @cached_property
    def _values(self) -> tuple[TensorVariable, TensorVariable, TensorVariable]:
        """The fixed, the varying and the shared ones, as a `Form` holds them."""
        basis, values = self.space.basis, self._traced[1]
        n_chunks, n_points = len(self._elements), basis.dx.shape[1]

        def by_chunk(rows: Any) -> Any:
            return rows.reshape((rows.shape[0], n_chunks, n_points, CHUNK)).transpose(1, 2, 0, 3)

        is_copy = np.arange(self._elements.size).reshape(n_chunks, 1, CHUNK) >= basis.nelems
        weights = np.where(is_copy, 0.0, self._chunked(self.space.measure()))
        inverses = basis.mapping.invDF(basis.X).reshape(-1, *basis.dx.shape).transpose(1, 2, 0)
        fixed = [weights[:, :, None], self._chunked(inverses)]
        fixed += [by_chunk(frozen(rows).data) for rows in values[Kind.FIXED]]
        varying = values[Kind.VARYING] or [pt.zeros((1, weights.size), "float64")]
        n_varying = sum(rows.type.shape[0] for rows in varying)
        return (
            pt.constant(np.concatenate(fixed, axis=2)),
            pt.specify_shape(
                by_chunk(pt.concatenate(varying)), (n_chunks, n_points, n_varying, CHUNK)
            ),
            pt.concatenate(values[Kind.SHARED] or [pt.zeros((1,), "float64")]),
        )

    @cached_property
    def _layout(self) -> list[TensorVariable]:
        """`March`'s inputs, up to the products."""
        basis, pattern = self.space.basis, self.space.pattern
        nodes, (i, j) = basis.element_dofs.T, np.tril_indices(basis.Nbfun)
        slots = np.empty((basis.nelems, basis.Nbfun, basis.Nbfun), "uint32")
        slots[:, i, j] = slots[:, j, i] = self.space.slots
        slots += np.uint32(len(pattern.rows)) * (nodes[:, :, None] < nodes[:, None])
        values, gradients = shape_functions(basis.elem, basis.X)
        table = np.concatenate([values[:, None], gradients], axis=1).transpose(2, 1, 0)
        products = np.einsum("qai,qbj->ijqab", table, table).reshape(basis.Nbfun**2, -1)
        numbers = self._chunked(nodes), self._chunked(slots.reshape(basis.nelems, -1))
        return [
            *map(indices, (*self._block_system.plan, *numbers, self._robin[0])),
            *(pt.constant(np.ascontiguousarray(x)) for x in (table, products)),
        ]

    @cached_property
    def _robin(self) -> tuple[np.ndarray, TensorVariable]:
        """A `Form`'s edge and transfer."""
        system, pattern, size = self._block_system, self.space.pattern, int(self.space.basis.N)
        is_on_edge, matrices = np.zeros(size, bool), []
        for part in self._parts:
            robin = [x for x in part.conditions if not x.transfer.is_zero]
            terms = [part._on_boundary(x).mass(x.transfer) for x in robin]
            matrices.append(sum(terms, pt.zeros((pattern.n_entries,), "float64")))
            for condition in robin:
                is_on_edge[self.space.boundary_dofs(condition.facets)] = True
        slots = np.flatnonzero(is_on_edge[system.rows] & is_on_edge[system.columns])
        edge = np.c_[slots, system.rows[slots], system.columns[slots]]
        if not len(slots):
            return edge, pt.constant(np.empty((0, len(matrices))))
        # A pattern holds the rows' sums, and each pair once.
        pairs = sparse.eye_array(len(pattern.rows), format="csr")
        ends = (_picking(pattern.rows, size) + _picking(pattern.columns, size)).T
        entries = sparse.block_array([[sparse.eye_array(size), None, None], [-ends, pairs, pairs]])
        return edge, product(pt.stack(matrices), sparse.csc_array(entries)[:, slots]).T

    def _interleaved(self, fields: Sequence[TensorVariable | None]) -> TensorVariable:
        """From each component's rows, to `(row, experiment, unknown)`."""
        size = int(self.space.basis.N)
        fields = [pt.zeros((1, size), "float64") if x is None else x for x in fields]
        fields = [x if x.ndim == 3 else x[:, None] for x in fields]
        shape = np.broadcast_shapes(*(x.type.shape for x in fields))
        stacked = pt.stack([pt.broadcast_to(x, shape) for x in fields], axis=-1)
        return stacked.reshape((*shape[:2], size * len(fields)))

    def _at_nodes(self, terms: Sequence[Coefficient]) -> TensorVariable:
        everywhere = np.arange(self.space.basis.N)
        return self._interleaved([self.space.at_nodes(term, everywhere) for term in terms])

    def steady(self, guess: Sequence[Coefficient]) -> Marching:
        loads = self._interleaved([part.load() for part in self._parts])
        prescribed = self._interleaved([part.prescribed() for part in self._parts])
        if guess:
            start = self._at_nodes(guess)
        elif self.integrand.is_linear:
            start = self._interleaved([None] * len(self.parts))
        else:
            start = self._interleaved([*map(_harmonic, self._parts)])
        if (first := self._parts[0]).compatible is not None:
            loads = first.balanced(loads) * first.compatible
        states, record = self._marched(np.zeros((2, 1)), 1.0, start, loads, prescribed)
        return Marching(
            states if first.compatible is None else first.centred(states), record, _NEVER
        )

    def evolved(self, initial: Sequence[Coefficient], theta: float, grid: TimeGrid) -> Marching:
        require_storable(grid.steps, self._is_free.size)
        # A switch is located only so closely, so a value is read a little before it.
        stages = grid.stages(min(theta, 1 - INSIDE) if grid.switches else theta)
        loads = self._interleaved([part.load(stages) for part in self._parts])
        # Under implicit Euler, a value that switches at a step's end holds only after it.
        ends = np.r_[grid.t0, stages] if theta == 1 else grid.nodes
        prescribed = self._interleaved([part.prescribed(ends) for part in self._parts])
        start = self._at_nodes(initial) * self._is_free.ravel() + prescribed[:1]
        if prescribed.type.shape[0] > 1:
            prescribed = theta * prescribed[1:] + (1 - theta) * prescribed[:-1]
        clock = np.array([stages, 1 / (theta * grid.lengths)])
        return Marching(*self._marched(clock, theta, start, loads, prescribed), grid.nodes)

    def _marched(
        self, clock: np.ndarray, theta: float, *fields: TensorVariable
    ) -> tuple[TensorVariable, TensorVariable]:
        """`clock` holds each step's time and speed. `fields` are the start, loads and values."""
        integrand, mesh, (size, m) = self.integrand, self.space.basis.mesh, self._is_free.shape
        is_simplex = len(mesh.t) == mesh.dim() + 1
        settings = np.array(np.broadcast_arrays(0.0, *clock, self.space.degree, is_simplex)).T
        options = np.array([theta, integrand.is_linear, integrand.has_constant_matrix], float)
        shape = max(x.type.shape[1] for x in fields), size * m
        fixed, varying, shared = self._values
        inputs = [
            *self._layout,
            fixed,
            *(pt.constant(np.array(x, order="C")) for x in (settings, options)),
            indices(self._is_free.ravel()),
            *(varying, shared, self._robin[1]),
            *(pt.broadcast_to(fields[0][0], shape), *fields[1:]),
        ]
        record = March(integrand)(*inputs)
        states = Marched(integrand)(*inputs, record).reshape((len(settings) + 1, shape[0], size, m))
        states = sum((stair.zero(states) for stair in self._traced[2]), states)
        return states.transpose(0, 1, 3, 2), record


def _picking(places: np.ndarray, size: int) -> sparse.csc_array:
    """The matrix by which a row is multiplied to take those of its entries."""
    starts = np.arange(len(places) + 1)
    return sparse.csc_array((np.ones(len(places)), places, starts), shape=(size, len(places)))


def _harmonic(part: Equation) -> TensorVariable | None:
    """A start for Newton's method that has no steep layer at the boundary."""
    if (prescribed := part.prescribed()) is None:
        return None
    entries, shape = Assembler(part.space).stiffness(part.coefficient), prescribed.type.shape
    rows = prescribed.reshape((int(np.prod(shape[:-1])), shape[-1]))
    lifted = rows - part.system.solve(entries, part.space.pattern.multiply(entries, rows))
    return disconnected_grad(lifted.reshape(shape))
