"""The spatial part of a diffusion problem, which steady and evolving problems share."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable
from scipy import sparse

from pymc_probnum.linalg.sparse_ops import product
from pymc_probnum.linalg.sparse_solve import System

from .assembly import Assembler
from .boundary import Condition
from .coefficient import Coefficient
from .geometry import pieces
from .sensors import Sensors
from .space import Space

type Sites = np.ndarray | TensorVariable  # of point sources, `(dim, n)`


@dataclass(frozen=True, eq=False)
class Equation:
    """`-div(a grad u) + c u = f`, its boundary conditions and its sensors, on one space.

    Fields are stacks of rows: one row, or one for each of `times`. With experiments, their axis
    comes between the rows and the degrees of freedom.

    Attributes:
        dense_source: Whether the source is integrated by a denser rule than the rest.
        experiments: Equations with the same matrix. Only their sources and conditions are read.
        compatible: For a pure Neumann problem, 1 if its data sum to zero, and otherwise NaN.
    """

    space: Space
    coefficient: Coefficient
    source: Coefficient
    reaction: Coefficient
    conditions: list[Condition]
    point_sources: tuple[Sites, Coefficient] | None
    sensors: Sensors
    dense_source: bool = False
    experiments: tuple["Equation", ...] = ()
    compatible: TensorVariable | None = None

    @property
    def batch(self) -> tuple[int, ...]:
        return (len(self.experiments),) if self.experiments else ()

    @cached_property
    def each(self) -> list["Equation"]:
        """An equation for each experiment, or just this one."""
        names = "source", "conditions", "point_sources"
        own = [{name: getattr(x, name) for name in names} for x in self.experiments]
        return [replace(self, experiments=(), **terms) for terms in own] or [self]

    @cached_property
    def enriched(self) -> "Equation":
        is_dense = any(x.source.function for x in self.each)
        return replace(self, space=self.space.enriched, dense_source=is_dense)

    def at_level(self, level: int) -> "Equation":
        """The equation on a mesh whose edges are halved `level` times."""
        space = self.space
        space.require_refinable(level)
        for _ in range(level):
            space = space.halved
        return replace(self, space=space)

    def _on_boundary(self, condition: Condition) -> Assembler:
        return Assembler(self.space, self.space.on_facets(condition.facets))

    @cached_property
    def free(self) -> np.ndarray:
        """Which degrees of freedom are unknown. Nodes that no element uses are not."""
        free = np.zeros(self.space.basis.N, bool)
        free[self.space.used] = True
        for condition in self.conditions:
            if condition.prescribed:
                free[self.space.boundary_dofs(condition.facets)] = False
        return free

    @cached_property
    def system(self) -> System:
        return self.space.system(self.free)

    @cached_property
    def readout(self) -> sparse.csr_array:
        return self.sensors.matrix(self.space)

    @property
    def computed(self) -> np.ndarray:
        """Which outputs depend on an unknown. The rest are prescribed, and have no error."""
        weights = abs(self.readout)
        return weights @ self.free > 1e-7 * weights.sum(axis=1)

    def observed(self, fields: TensorVariable) -> TensorVariable:
        if self.sensors.whole_field and self.space.basis is self.sensors.basis:
            return fields
        outputs = product(as_rows(fields), self.readout.T)
        if fields.ndim == 2:
            return outputs
        return outputs.reshape((*fields.type.shape[:-1], self.readout.shape[0]))

    def _anchors(self) -> np.ndarray:
        """Which of the user's elements have a term that fixes the level of `u`."""
        mesh = self.space.root.mesh
        is_anchor = ~np.broadcast_to(self.reaction.zeros, mesh.nelements)
        for condition in self.conditions:
            if condition.prescribed or not condition.transfer.is_zero:
                is_anchor[mesh.f2t[0, condition.facets]] = True
        return is_anchor

    @property
    def is_pure_neumann(self) -> bool:
        """Whether the mesh is one piece, and nothing fixes the level of a steady state."""
        return not self._anchors().any() and not pieces(self.space.root.mesh).any()

    def require_unique_steady_state(self) -> None:
        """Each piece of the user's mesh needs some term that fixes the level of `u`."""
        mesh, is_anchor = self.space.root.mesh, self._anchors()
        piece = pieces(mesh)
        if len(floating := np.flatnonzero(~np.isin(piece, piece[is_anchor]))):
            raise ValueError(
                "The problem has no unique solution: the piece of the mesh that holds element "
                f"{floating[0]} has no Dirichlet or Robin condition, so any constant can be added "
                "there. Give part of its boundary such a condition, or add a reaction term."
            )

    def operator(
        self, interior: Assembler | None = None, times: np.ndarray | None = None
    ) -> TensorVariable:
        """The left-hand side's entries, with a row for each of `times` only if they change.

        `interior` integrates the terms off the boundary.
        """
        interior = interior or Assembler(self.space)
        entries = interior.stiffness(self.coefficient, times)
        if not self.reaction.is_zero:
            entries += interior.mass(self.reaction, times)
        for condition in self.conditions:
            if not condition.transfer.is_zero:
                entries += self._on_boundary(condition).mass(condition.transfer, times)
        return entries

    def load(
        self, times: np.ndarray | None = None, interior: Assembler | None = None
    ) -> TensorVariable:
        """The right-hand side."""
        if self.experiments:
            return self._stacked(lambda x: x.load(times, interior))
        if interior is None:
            is_dense = self.dense_source and self.source.function
            interior = Assembler(self.space, self.space.with_dense_rule() if is_dense else None)
        load = interior.load(self.source, times)
        for condition in self.conditions:
            if not (condition.prescribed or condition.value.is_zero):
                load += self._on_boundary(condition).load(condition.value, times)
        if self.point_sources is not None:
            load += interior.point_load(self.point_sources[0], self.strengths(times))
        return load

    def strengths(self, times: np.ndarray | None = None) -> TensorVariable:
        """Those of the point sources."""
        assert self.point_sources is not None
        sites, rates = self.point_sources
        values = rates.at(sites, times) if rates.function else rates.values
        return values * np.ones(pt.as_tensor(sites).type.shape[1])

    def prescribed(self, times: np.ndarray | None = None) -> TensorVariable | None:
        """The field that has the Dirichlet values and is otherwise zero, if any is not zero."""
        if self.experiments:
            return self._stacked(lambda x: x.prescribed(times))
        identity = sparse.eye_array(self.space.basis.N, format="csr")
        taken, parts = np.empty(0, int), []
        for condition in reversed(self.conditions):  # where two parts meet, the later one holds
            if condition.prescribed:
                dofs = np.setdiff1d(self.space.boundary_dofs(condition.facets), taken)
                taken = np.r_[taken, dofs]
                if len(dofs) and not condition.value.is_zero:
                    values = self.space.at_nodes(condition.value, dofs, times)
                    parts.append(product(values, identity[dofs]))
        return reduce(pt.add, parts) if parts else None

    def _stacked(self, of: Callable[["Equation"], TensorVariable | None]) -> TensorVariable | None:
        """A field of each experiment, where None stands for zero."""
        fields = [of(x) for x in self.each]
        if not (rows := max(0 if x is None else x.type.shape[0] for x in fields)):
            return None
        shape = rows, int(self.space.basis.N)
        fields = [pt.broadcast_to(np.zeros(()) if x is None else x, shape) for x in fields]
        return pt.specify_shape(pt.stack(fields, axis=1), (rows, len(fields), shape[1]))

    def solve(
        self, entries: TensorVariable, loads: Any, interior: Assembler | None = None
    ) -> TensorVariable:
        """The field for each row of `loads`, zero where it is prescribed, or with mean zero."""
        if self.compatible is None:
            return self.system.solve(entries, loads)
        fields = self.space.system(self.unknown).solve(entries, self.balanced(loads, interior))
        return self.centred(fields, interior)

    @cached_property
    def unknown(self) -> np.ndarray:
        """The free degrees of freedom, less one that a pure Neumann problem holds at zero."""
        unknown = self.free.copy()
        unknown[self.space.used[0]] &= self.compatible is None
        return unknown

    def _shares(self, interior: Assembler | None) -> TensorVariable:
        """Each node's, of the domain's volume."""
        volumes = (interior or Assembler(self.space)).load(Coefficient("volume", 1.0))[0]
        return volumes / volumes.sum()

    def balanced(self, loads: Any, interior: Assembler | None = None) -> TensorVariable:
        """Less what the mesh's errors leave of their sums, so that the held node draws no flux."""
        return loads - pt.sum(loads, axis=-1, keepdims=True) * self._shares(interior)

    def centred(self, fields: TensorVariable, interior: Assembler | None = None) -> TensorVariable:
        return (fields - (fields * self._shares(interior)).sum(-1, keepdims=True)) * self.free

    def steady_state(self, interior: Assembler | None = None) -> TensorVariable:
        """With one row, or one for each experiment."""
        entries, load = self.operator(interior), self.load(interior=interior)
        prescribed = self.prescribed()
        if self.experiments:
            load, prescribed = load[0], None if prescribed is None else prescribed[0]
        if self.compatible is not None:
            load *= self.compatible
        if prescribed is None:
            return self.solve(entries, load, interior)
        load -= self.space.pattern.multiply(entries, prescribed)
        return prescribed + self.solve(entries, load)


def as_rows(fields: TensorVariable) -> TensorVariable:
    """With all axes but the last flattened."""
    *leading, size = fields.type.shape
    return fields.reshape((int(np.prod(leading)), size)) if len(leading) > 1 else fields
