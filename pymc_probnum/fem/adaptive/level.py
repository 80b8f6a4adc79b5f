"""One discretisation on the way to a reference, and the measurement of its error."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from math import factorial
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pymc_probnum.linalg.sparse_ops import product
from pymc_probnum.remainder.draws import Sample
from pymc_probnum.remainder.sizes import is_finite

from ..equation import Equation
from .features import refined_at_features
from .jumps import PRECISION, Interfaces, Term
from .simplices import Simplices
from .split_space import prolongation, split_space

WELL_GRADING = 0.7  # the edges at a point source, as a share of the way to the nearest sensor
AT_A_WELL = 1e-7  # a sensor this close to a point source is on it, as a share of the domain
CHECK_SUBSTEPS = 3  # not 2, or both runs might step over a switch in the source alike
MAX_DEGREE = 4
DUALS = 6  # random combinations of the outputs, which stand for all of them
MAX_INDICATED_ROWS = 6


@dataclass(frozen=True, eq=False)
class Time:
    """How a model evolves. A steady one has one row and no steps.

    Attributes:
        has_data: Which of its rows count.
        steps: How many the user's model takes.
        scheme: The way to step that gains so many orders, with each step split into so many parts.
        substeps: The fewest such parts at which every pulse in the data is felt.
    """

    has_data: np.ndarray
    steps: int
    scheme: Callable[[int, int], Any]
    substeps: int = 1


STEADY = Time(np.ones(1, bool), 0, lambda gain, substeps: None)


@dataclass(frozen=True, eq=False)
class Problem:
    """What adaptive refinement knows of a steady or an evolving model.

    Attributes:
        equation: The user's.
        solve: From an equation and a scheme in time to the field, with a row for each time.
        operator: The matrix by which a local error spreads to the sensors.
        terms: The functions of `x` that may jump.
        time: See `Time`.
        refines_mesh: Whether the mesh's error counts, as well as the steps'.
        components: How many rows in turn belong to one field. The solution has their axis last.
    """

    equation: Equation
    solve: Callable[[Equation, Any], TensorVariable]
    operator: Callable[[Equation], TensorVariable]
    terms: list[Term]
    time: Time = STEADY
    refines_mesh: bool = True
    components: int = 1

    def arranged(self, shape: tuple[int, ...], rows: Any) -> Any:
        """An array or a tensor `(..., row, output)`, with those two axes as in the solution."""
        leading = rows.shape[:-2] if isinstance(rows, np.ndarray) else ()
        if self.components > 1:
            rows = rows.reshape((-1, self.components, shape[-2])).swapaxes(1, 2)
        return rows.reshape((*leading, *shape))

    def fields(self, equation: Equation, gain: int, substeps: int) -> TensorVariable:
        return self.solve(equation, self.time.scheme(gain, substeps))

    @property
    def dim(self) -> int:
        return self.equation.space.basis.mesh.dim()

    @cached_property
    def _wells_of_each(self) -> list[np.ndarray]:
        """For each experiment, the fixed point sources at which the solution is infinite."""
        found = []
        for experiment in self.equation.each:
            sites, space = (experiment.point_sources or [None])[0], experiment.space
            if not (isinstance(sites, np.ndarray) and self.refines_mesh):
                sites = np.empty((self.dim, 0))
            is_on_axis = space.axisymmetric & (sites[0] <= AT_A_WELL * space.basis.mesh.p.max())
            found.append(sites[:, is_on_axis | (self.dim > 1)])
        return found

    @cached_property
    def wells(self) -> np.ndarray:
        return np.hstack(self._wells_of_each)

    @cached_property
    def _distances(self) -> np.ndarray:
        """From each well to each output that is a value at a point; NaN where they coincide."""
        sensors, mesh = self.equation.sensors, self.equation.space.basis.mesh
        points = sensors.basis.doflocs if sensors.whole_field else sensors.points
        points = np.empty((self.dim, 0)) if points is None else points
        distances = np.linalg.norm(self.wells[:, :, None] - points[:, None], axis=0)
        return np.where(
            distances > AT_A_WELL * np.ptp(mesh.doflocs, axis=1).max(), distances, np.nan
        )

    @property
    def infinite_outputs(self) -> np.ndarray:
        """Which outputs lie on a well, `(row, output)`."""
        ends = np.cumsum([wells.shape[1] for wells in self._wells_of_each])
        found = np.zeros((len(ends), self.equation.readout.shape[0]), bool)
        for row, distances in zip(found, np.split(self._distances, ends[:-1]), strict=True):
            row[: distances.shape[1]] = np.isnan(distances).any(axis=0)
        return np.resize(found, (len(self.time.has_data), found.shape[1]))

    @cached_property
    def weights(self) -> np.ndarray:
        """Of each output, `(row, output)`. They turn a functional into an average of the field."""
        sizes = abs(self.equation.readout).sum(axis=1)
        weights = 1 / np.where(sizes > 0, sizes, np.inf)
        return np.outer(self.time.has_data, weights) * ~self.infinite_outputs

    def first_level(self, sample: Sample) -> "Discretisation":
        """The user's mesh, graded towards the wells and cut along the jumps that `sample` shows."""
        simplices = Simplices.of(self.equation.space.basis.mesh)
        nearest = np.fmin.reduce(self._distances, axis=1, initial=np.inf)
        simplices = simplices.graded_towards(self.wells, WELL_GRADING * nearest)
        jumps = Interfaces(self.terms if self.refines_mesh else [], sample)
        cut = jumps.followed(simplices)[0]
        cut = jumps.followed(refined_at_features(cut, jumps.terms, sample), cut.n_vertices)[0]
        shortest = max(PRECISION * (len(cut) > len(simplices)), cut.shortest)
        return Discretisation(self, jumps, cut, shortest, self.time.substeps)


@dataclass(frozen=True, eq=False)
class Errors:
    """A level's outputs and errors, each of shape `(point, row, output)`.

    Attributes:
        outputs: Those of the level.
        change: From one order lower.
        in_space: To one degree higher.
        in_time: To shorter steps.
        shares: The share of `in_space` that arises about each vertex, `(point, vertex)`.
        kept: Which of the sample's points these are: those at which no solve fails.
    """

    outputs: np.ndarray
    change: np.ndarray
    in_space: np.ndarray
    in_time: np.ndarray
    shares: np.ndarray
    kept: np.ndarray

    @property
    def missed(self) -> np.ndarray:
        return self.in_space + self.in_time


@dataclass(frozen=True, eq=False)
class Discretisation:
    """A mesh and a step, on which the problem is solved `gain` orders higher than the user's."""

    problem: Problem
    jumps: Interfaces
    simplices: Simplices
    shortest: float  # edges are not halved below this share of the domain
    substeps: int = 1
    gain: int = 1

    @property
    def degree(self) -> int:
        return self.problem.equation.space.degree + self.gain

    @property
    def can_be_checked(self) -> bool:
        """Tetrahedra of a still higher degree would take too much memory."""
        return self.problem.dim < 3 or self.degree < MAX_DEGREE

    def on(self, simplices: Simplices) -> "Discretisation":
        """This level on a refinement of its mesh, whose new edges may cross jumps."""
        return replace(self, simplices=self.jumps.followed(simplices, self.simplices.n_vertices)[0])

    @property
    def can_halve(self) -> np.ndarray:
        """Whether each vertex has an edge that is longer than `shortest`."""
        return self.simplices.at_vertices(self.simplices.lengths) > self.shortest

    def halved_at(self, vertices: np.ndarray, halvings: np.ndarray | int) -> "Discretisation":
        """With the edges at each of `vertices` halved so many times."""
        simplices, halvings = self.simplices, np.broadcast_to(halvings, len(vertices))
        for depth in range(halvings.max(initial=0)):
            simplices = simplices.halved_at(vertices[halvings > depth], self.shortest)
        return self.on(simplices)

    def unknowns(self, extra: int = 0) -> int:
        """About how many there are, if the degree is raised by `extra`."""
        space, dim = self.problem.equation.space, self.problem.dim
        if not self.problem.refines_mesh:
            return int(space.basis.N)
        return len(self.simplices) * (self.degree + extra) ** dim // factorial(dim)

    def _equation(self, simplices: Simplices, extra: int) -> Equation:
        equation = self.problem.equation
        if not self.problem.refines_mesh:
            return equation
        space = split_space(equation.space, simplices, self.degree + extra)
        return replace(equation, space=space, dense_source=False)

    @cached_property
    def equation(self) -> Equation:
        return self._equation(self.simplices, 0)

    @cached_property
    def _fields(self) -> TensorVariable:
        return self.problem.fields(self.equation, self.gain, self.substeps)

    @cached_property
    def outputs(self) -> TensorVariable:
        return self.equation.observed(self._fields)

    @cached_property
    def changes(self) -> list[TensorVariable]:
        """From one order lower, in space and in time. They are kept apart, as they may cancel."""
        problem, stages = self.problem, [self.outputs]
        equations = [self.equation] if problem.time.steps else []
        equations += [self._equation(self.simplices, -1)] if problem.refines_mesh else []
        stages += [x.observed(problem.fields(x, self.gain - 1, self.substeps)) for x in equations]
        return [better - worse for better, worse in pairwise(stages)]

    @cached_property
    def _check_mesh(self) -> tuple[Simplices, np.ndarray]:
        return self.jumps.followed_closely(self.simplices)

    @cached_property
    def followed_closely(self) -> "Discretisation":
        return replace(self, simplices=self._check_mesh[0])

    def _check(self, depth: int) -> tuple[Equation, TensorVariable]:
        """A solve that shares neither the degree, the quadrature points nor the chords."""
        equation = self._equation(self._check_mesh[0], depth)
        return equation, self.problem.fields(equation, self.gain, self.substeps)

    def errors(self, sample: Sample, locate: bool = False, depth: int = 1) -> Errors:
        """At the points of `sample`, by a check that is `depth` orders higher.

        To `locate` them in the mesh costs further solves.
        """
        problem, located = self.problem, []
        in_space = in_time = pt.zeros(problem.weights.shape)
        if problem.refines_mesh:
            check, better = self._check(depth)
            in_space = check.observed(better) - self.outputs
            located = [self._indicators(check, better)] if locate else []
        if problem.time.steps:
            scheme = self.gain + depth - 1, CHECK_SUBSTEPS * self.substeps
            in_time = self.equation.observed(problem.fields(self.equation, *scheme)) - self.outputs
        values = sample([self.outputs, pt.add(*self.changes), in_space, in_time, *located])
        kept = np.all([*map(is_finite, values)], axis=0)
        outputs, change, space, time, *sizes = (x[kept] for x in values)
        shares = sizes[0] if sizes else np.zeros((len(outputs), self.simplices.n_vertices))
        shares = shares / (shares.sum(axis=1, keepdims=True) + 1e-300)
        return Errors(outputs, change, space, time, shares, kept)

    def _indicators(self, check: Equation, better: TensorVariable) -> TensorVariable:
        """The size of the outputs' error that arises about each vertex.

        With the residual `r` in the check's space and an output's dual solution `z`, the error is
        `r(z)`. The hat functions sum to one, so `r(hat z)` divides it among the vertices.
        """
        problem = self.problem
        (simplices, parents), origin = self._check_mesh, problem.equation.space
        fine = check.space, simplices
        linear = split_space(origin, self.simplices, 1)
        hats = prolongation((linear, self.simplices), fine, parents)
        lifted = prolongation((self.equation.space, self.simplices), fine, parents)

        rows = np.flatnonzero(problem.time.has_data).reshape(-1, len(check.each))
        count = max(MAX_INDICATED_ROWS // len(check.each), 2)
        rows = rows[np.unique(np.linspace(0, len(rows) - 1, count).astype(int))].ravel()
        entries = problem.operator(check)
        error = better[rows] - product(self._fields[rows], lifted.T)
        residuals = check.space.pattern.multiply(entries, error)

        weights = problem.weights.max(axis=0)
        mixtures = np.random.default_rng(0).standard_normal((DUALS, len(weights)))
        mixtures = np.eye(len(weights)) if len(weights) <= DUALS else mixtures
        duals = check.solve(entries, pt.constant(mixtures * weights @ check.readout))
        terms = (residuals[:, None] * duals).reshape((-1, int(check.space.basis.N)))
        return pt.sqrt((product(terms, hats) ** 2).sum(axis=0))
