"""The steady diffusion equation as a forward model."""

from dataclasses import replace
from typing import Self

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import vectorize_graph
from pytensor.tensor import TensorVariable

from pymc_probnum.forward import Evaluate
from pymc_probnum.linalg.sparse_ops import product
from pymc_probnum.noise import AdditiveNoise, LocalErrorNoise, Noise
from pymc_probnum.noise.low_rank import LowRankGaussian
from pymc_probnum.noise.mesh import RandomMesh
from pymc_probnum.output_noise import additive
from pymc_probnum.remainder.draws import Sample
from pymc_probnum.remainder.sizes import smooth_root

from .adaptive.jumps import Term
from .adaptive.level import STEADY, Problem
from .coefficient import functions
from .equation import Equation
from .geometry import edge_lengths
from .mesh_error import mesh_error
from .model import FiniteElementModel
from .random_mesh import MovedAssembler, movable, random_vertices
from .zero_mean import Balance

MESHES = 32  # over which InflatedNormal takes the moments of RandomMesh


class Diffusion(FiniteElementModel):
    """`-div(a grad u) + c u = f` on a scikit-fem basis, observed at points or by functionals.

    Each term of the equation is a scalar, one value for each element or for each node, a dict from
    the mesh's named regions to values, or a function of the coordinates `x`, a NumPy array of shape
    `(dim, n)`. Boundary values are scalars or functions. All may depend on random variables. A
    coefficient that is not positive gives NaN, which a sampler rejects; so does a contrast too high
    for float64. The gradient costs one more solve with the same factorisation. A mesh that is
    folded, degenerate or not conforming is refused.

    A boundary argument is a dict from parts of the boundary to values, or one value for all the
    boundary that no dict names. By default `u = 0` there. A part is one of the mesh's named
    boundaries, a side of its bounding box (`"left"`, `"right"`, `"bottom"`, `"top"`, `"front"`,
    `"back"`), a function that tests facets' midpoints, a tuple of these, or `...` for the rest.
    If only fluxes are given, they must balance the sources, and `u` has mean zero.

    Args:
        basis: A continuous scalar Lagrange basis in one, two or three dimensions.
        coefficient: The diffusion coefficient `a`.
        source: The source `f`.
        points: Where `u` is observed, of shape `(dim, n)`.
        functionals: Further observations: a list of weight functions `w(x)`, each giving the
            integral of `w u`, or of `LinearForm`s; or a matrix that acts on the degrees of
            freedom. With neither `points` nor `functionals`, the whole field is observed.
        reaction: The reaction rate `c`.
        dirichlet: Values of `u`.
        neumann: Values of the inward flux `a du/dn`.
        robin: Pairs `(alpha, g)`, for `a du/dn + alpha u = g`.
        point_sources: A pair `(points, strengths)`, such as wells and their rates. The points
            may be random too.
        axisymmetric: Whether `x[0]` is the distance from an axis, about which the mesh is turned.
        experiments: A list of dicts, each with its own `source`, `point_sources` or boundary
            values. All share one factorisation, and the solution has a row for each.
    """

    _balance: Balance | None = None  # of a pure Neumann problem

    def _discretise(self) -> None:
        if not self.equation.is_pure_neumann:
            self.equation.require_unique_steady_state()
        elif self._balance is None:
            self._balance = Balance.of(self.equation)
            self.equation = replace(self.equation, compatible=self._balance.factor())
        self._field = self.equation.steady_state()
        self._solution = self._shaped(self.equation.observed(self._field))

    def _shaped(self, rows: TensorVariable) -> TensorVariable:
        return rows if self.equation.batch else rows[0]

    def failure(self, evaluate: Evaluate) -> str | None:
        return (self._balance and self._balance.fault(evaluate)) or super().failure(evaluate)

    def __repr__(self) -> str:
        basis = self.basis
        return (
            f"Diffusion({basis.nelems} x {type(basis.elem).__name__}, "
            f"{self._solution.type.shape[-1]} outputs)"
        )

    def field(self) -> TensorVariable:
        """`u` at `basis.doflocs`. It shares its solve with `solve`."""
        return self._whole_field()

    def _problem(self, sample: Sample) -> Problem:
        equation = self.equation
        sources = (x.source for x in equation.each)
        terms: list[Term] = [x.at for x in functions(*self._coefficients(), *sources)]
        rows = replace(STEADY, has_data=np.ones(len(equation.each), bool))
        return Problem(equation, _steady_fields, Equation.operator, terms, rows)

    def _refined(self) -> Self:
        return self._with(equation=self.equation.enriched)

    def _at_level(self, level: int) -> Self:
        return self._with(equation=self.equation.at_level(level))

    def noise_shape(self, noise: Noise) -> tuple[int, ...]:
        if isinstance(noise, RandomMesh):
            return self.basis.mesh.dim(), len(movable(self.basis.mesh))
        return super().noise_shape(noise)

    def perturbed(self, noise: Noise, normals: TensorVariable) -> TensorVariable:
        if not isinstance(noise, RandomMesh):
            return super().perturbed(noise, normals)
        equation, points = self.equation, self.equation.sensors.points
        moved = MovedAssembler(equation.space, random_vertices(self.basis.mesh, noise, normals))
        fields = equation.steady_state(moved)
        parts = [] if points is None else [moved.probes(points).evaluated(fields)]
        n_points = 0 if points is None else points.shape[1]
        functionals = equation.readout[n_points:]
        if functionals.shape[0]:  # these see the solution interpolated on the unmoved mesh
            needed = np.unique(functionals.indices)
            values = moved.probes(self.basis.doflocs[:, needed]).evaluated(fields)
            parts.append(product(values, functionals[:, needed].T))
        outputs = self._shaped(pt.concatenate(parts, axis=1))
        return pt.specify_shape(outputs, self._solution.type.shape)

    def _randomise(self, noise: Noise) -> LowRankGaussian:
        if isinstance(noise, LocalErrorNoise):
            outputs = mesh_error(self.equation, self._steady_state, noise)
            return outputs if self.equation.batch else outputs.row(0)
        if isinstance(noise, AdditiveNoise):
            order = self.equation.space.degree + 1
            return additive(self._solution, noise, edge_lengths(self.basis.mesh).max(), order)
        if isinstance(noise, RandomMesh):
            return self._moments(noise)
        raise self.unsupported(noise, "LocalErrorNoise, AdditiveNoise or RandomMesh")

    def _steady_state(self, equation: Equation) -> TensorVariable:
        return self._field if equation is self.equation else equation.steady_state()

    def _moments(self, noise: RandomMesh) -> LowRankGaussian:
        """The mean and covariance over a fixed sample of meshes, shrunk towards its diagonal."""
        shape = self.noise_shape(noise)
        normals = pt.tensor(dtype="float64", shape=shape)
        sample = pt.constant(np.random.default_rng(0).standard_normal((MESHES, *shape)))
        outputs = vectorize_graph(self.perturbed(noise, normals), {normals: sample})
        outputs = pt.specify_shape(outputs, (MESHES, *self._solution.type.shape))
        mean = outputs.mean(axis=0)
        deviations = (outputs - mean) / np.sqrt(MESHES - 1)
        shrinkage = 1 / (1 + MESHES / mean.type.shape[-1])
        spread = smooth_root(shrinkage * (deviations**2).sum(axis=0))
        return LowRankGaussian(mean, np.sqrt(1 - shrinkage) * deviations, spread)


def _steady_fields(equation: Equation, scheme: None) -> TensorVariable:
    return equation.steady_state()
