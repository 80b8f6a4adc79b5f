"""The spatial part of a diffusion problem, which steady and evolving problems share."""

from dataclasses import dataclass, replace
from functools import cached_property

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


@dataclass(frozen=True, eq=False)
class Equation:
    """`-div(a grad u) + c u = f`, its boundary conditions and its sensors, on one space.

    Fields are stacks of rows: one row, or one for each of `times`.
    """

    space: Space
    coefficient: Coefficient
    source: Coefficient
    reaction: Coefficient
    conditions: list[Condition]
    point_sources: tuple[np.ndarray, Coefficient] | None
    sensors: Sensors
    dense_source: bool = False  # whether the source is integrated by a denser rule than the rest

    @cached_property
    def enriched(self) -> "Equation":
        return replace(self, space=self.space.enriched, dense_source=bool(self.source.function))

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
        if fields.ndim == 2:
            return product(fields, self.readout.T)
        *leading, size = fields.type.shape
        outputs = product(fields.reshape((int(np.prod(leading)), size)), self.readout.T)
        return outputs.reshape((*leading, self.readout.shape[0]))

    def require_unique_steady_state(self) -> None:
        """Each piece of the user's mesh needs some term that fixes the level of `u`."""
        mesh = self.space.root.mesh
        is_anchor = ~np.broadcast_to(self.reaction.zeros, mesh.nelements)
        for condition in self.conditions:
            if condition.prescribed or not condition.transfer.is_zero:
                is_anchor[mesh.f2t[0, condition.facets]] = True
        piece = pieces(mesh)
        if len(floating := np.flatnonzero(~np.isin(piece, piece[is_anchor]))):
            raise ValueError(
                "The problem has no unique solution: the piece of the mesh that holds element "
                f"{floating[0]} has no Dirichlet or Robin condition, so any constant can be added "
                "there. Give part of its boundary such a condition, or add a reaction term."
            )

    def operator(self, interior: Assembler | None = None) -> TensorVariable:
        """The left-hand side's entries. `interior` integrates the terms off the boundary."""
        interior = interior or Assembler(self.space)
        entries = interior.stiffness(self.coefficient)
        if not self.reaction.is_zero:
            entries += interior.mass(self.reaction)
        for condition in self.conditions:
            if not condition.transfer.is_zero:
                entries += self._on_boundary(condition).mass(condition.transfer)
        return entries

    def load(
        self, times: np.ndarray | None = None, interior: Assembler | None = None
    ) -> TensorVariable:
        """The right-hand side."""
        if interior is None:
            interior = Assembler(
                self.space, self.space.with_dense_rule() if self.dense_source else None
            )
        load = interior.load(self.source, times)
        for condition in self.conditions:
            if not (condition.prescribed or condition.value.is_zero):
                load += self._on_boundary(condition).load(condition.value, times)
        if self.point_sources is not None:
            sites, rates = self.point_sources
            strengths = rates.at(sites, times) if rates.function else rates.values
            load += interior.point_load(sites, strengths * np.ones(sites.shape[1]))
        return load

    def prescribed(self, times: np.ndarray | None = None) -> TensorVariable | None:
        """The field that has the Dirichlet values and is otherwise zero, if any is not zero."""
        identity = sparse.eye_array(self.space.basis.N, format="csr")
        taken, parts = np.empty(0, int), []
        for condition in reversed(self.conditions):  # where two parts meet, the later one holds
            if condition.prescribed:
                dofs = np.setdiff1d(self.space.boundary_dofs(condition.facets), taken)
                taken = np.r_[taken, dofs]
                if len(dofs) and not condition.value.is_zero:
                    values = self.space.at_nodes(condition.value, dofs, times)
                    parts.append(product(values, identity[dofs]))
        return pt.add(*parts) if parts else None

    def steady_state(self, interior: Assembler | None = None) -> TensorVariable:
        entries, load = self.operator(interior), self.load(interior=interior)
        if (prescribed := self.prescribed()) is None:
            return self.system.solve(entries, load)
        load -= self.space.pattern.multiply(entries, prescribed)
        return prescribed + self.system.solve(entries, load)
