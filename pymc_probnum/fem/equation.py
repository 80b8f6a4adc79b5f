"""The spatial part of a diffusion problem, which steady and evolving problems share."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt
import skfem
from pytensor.tensor import TensorVariable
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from pymc_probnum.linalg.sparse_ops import product
from pymc_probnum.linalg.sparse_solve import System

from .boundary import Condition, conditions
from .coefficient import Coefficient
from .sensors import Sensors, as_points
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
    source_region: skfem.CellBasis | None = None  # the basis with a denser rule, for the source

    @classmethod
    def of(
        cls,
        basis: Any,
        *,
        coefficient: Any = 1.0,
        source: Any = 0.0,
        points: Any = None,
        functionals: Any = None,
        reaction: Any = 0.0,
        dirichlet: Any = None,
        neumann: Any = None,
        robin: Any = None,
        point_sources: Any = None,
    ) -> "Equation":
        space = Space.of(basis)
        if point_sources is not None:
            if not (isinstance(point_sources, tuple | list) and len(point_sources) == 2):
                raise TypeError("`point_sources` must be a pair: (points, strengths).")
            sites = as_points(point_sources[0], "point_sources", basis.mesh.dim())
            point_sources = (
                sites,
                Coefficient("point_sources", point_sources[1], sites.shape[1], "point"),
            )
        return cls(
            space,
            Coefficient("coefficient", coefficient, basis.nelems, positive=True),
            Coefficient("source", source, basis.nelems),
            Coefficient("reaction", reaction, basis.nelems),
            conditions(basis.mesh, dirichlet=dirichlet, neumann=neumann, robin=robin),
            point_sources,
            Sensors(basis, points, functionals),
        )

    @cached_property
    def enriched(self) -> "Equation":
        space = self.space.enriched
        dense = space.with_dense_rule() if self.source.function else None
        return replace(self, space=space, source_region=dense)

    def _dofs(self, condition: Condition) -> np.ndarray:
        return self.space.basis.get_dofs(self.space.boundary(condition.facets)).all()

    @cached_property
    def free(self) -> np.ndarray:
        """Which degrees of freedom are unknown. Nodes that no element uses are not."""
        free = np.zeros(self.space.basis.N, bool)
        free[self.space.used] = True
        for condition in self.conditions:
            if condition.prescribed:
                free[self._dofs(condition)] = False
        return free

    @cached_property
    def system(self) -> System:
        free, locations = np.flatnonzero(self.free), self.space.basis.doflocs
        unsigned = self.reaction, *(condition.transfer for condition in self.conditions)
        return System(self.space.pattern, free, locations, all(f.is_zero for f in unsigned))

    @cached_property
    def readout(self) -> sparse.csr_array:
        return self.sensors.matrix(self.space)

    @property
    def computed(self) -> np.ndarray:
        """Which outputs depend on an unknown. The rest are prescribed, and have no error."""
        weights = abs(self.readout)
        return weights @ self.free > 1e-7 * weights.sum(axis=1)

    def observed(self, fields: TensorVariable) -> TensorVariable:
        if self.sensors.whole_field and self.space.basis is self.space.root:
            return fields
        return product(fields, self.readout.T)

    def require_unique_steady_state(self) -> None:
        if not self.reaction.is_zero:
            return
        anchored = ~self.free
        for condition in self.conditions:
            if not condition.transfer.is_zero:
                anchored[self._dofs(condition)] = True
        _, piece = connected_components(self.space.pattern.graph(), directed=False)
        if not np.isin(piece, piece[anchored]).all():
            raise ValueError(
                "The problem has no unique solution: with only Neumann conditions on the mesh, or "
                "on a separate piece of it, any constant can be added. Give part of that boundary "
                "a Dirichlet or Robin condition, or add a reaction term."
            )

    def operator(self, interior: Any = None) -> TensorVariable:
        """The left-hand side's entries. `interior` stands in for the space, off the boundary."""
        interior = interior or self.space
        entries = interior.stiffness(self.coefficient)
        if not self.reaction.is_zero:
            entries += interior.mass(self.reaction)
        for condition in self.conditions:
            if not condition.transfer.is_zero:
                entries += self.space.mass(
                    condition.transfer, self.space.on_facets(condition.facets)
                )
        return entries

    def load(self, times: np.ndarray | None = None, interior: Any = None) -> TensorVariable:
        """The right-hand side."""
        interior = interior or self.space
        load = interior.load(self.source, self.source_region, times)
        for condition in self.conditions:
            if not (condition.prescribed or condition.value.is_zero):
                region = self.space.on_facets(condition.facets)
                load += self.space.load(condition.value, region, times)
        if self.point_sources is not None:
            sites, field = self.point_sources
            strengths = field.at(sites, times) if field.function else field.values
            load += interior.point_load(sites, strengths * np.ones(sites.shape[1]))
        return load

    def prescribed(self, times: np.ndarray | None = None) -> TensorVariable | None:
        """The field that has the Dirichlet values and is otherwise zero, if any is not zero."""
        identity = sparse.eye_array(self.space.basis.N, format="csr")
        taken, parts = np.empty(0, int), []
        for condition in reversed(self.conditions):  # where two parts meet, the later one holds
            if condition.prescribed:
                dofs = np.setdiff1d(self._dofs(condition), taken)
                taken = np.r_[taken, dofs]
                if len(dofs) and not condition.value.is_zero:
                    values = self.space.interpolated(condition.value, dofs, times)
                    parts.append(product(values, identity[dofs]))
        return pt.add(*parts) if parts else None

    def steady_state(self, interior: Any = None) -> TensorVariable:
        entries, load = self.operator(interior), self.load(interior=interior)
        if (prescribed := self.prescribed()) is None:
            return self.system.solve(entries, load)
        load -= self.space.pattern.multiply(entries, prescribed)
        return prescribed + self.system.solve(entries, load)
