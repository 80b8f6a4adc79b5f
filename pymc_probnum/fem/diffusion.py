"""The steady diffusion equation as a forward model."""

from typing import Self

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import vectorize_graph
from pytensor.tensor import TensorVariable

from pymc_probnum.linalg.sparse_ops import product
from pymc_probnum.noise import AdditiveNoise, LocalErrorNoise, Noise
from pymc_probnum.noise.low_rank import LowRankGaussian
from pymc_probnum.noise.mesh import RandomMesh
from pymc_probnum.output_noise import additive
from pymc_probnum.remainder.draws import Sample
from pymc_probnum.remainder.sizes import smooth_root

from .adaptive.jumps import Term
from .adaptive.level import Problem
from .equation import Equation
from .geometry import edge_lengths
from .mesh_error import mesh_error
from .model import FiniteElementModel
from .random_mesh import MovedAssembler, movable, random_vertices

MESHES = 32  # over which InflatedNormal takes the moments of RandomMesh


class Diffusion(FiniteElementModel):
    """`-div(a grad u) + c u = f` on a scikit-fem basis, observed at points or by functionals.

    Each term of the equation is a scalar, one value for each element, or a function of the
    coordinates `x`, a NumPy array of shape `(dim, n)`. Boundary values are scalars or functions.
    All may depend on random variables. A coefficient that is not positive gives NaN, which a
    sampler rejects; so does a contrast too high for float64. The gradient costs one more solve with
    the same factorisation. A mesh that is folded, degenerate or not conforming is refused.

    A boundary argument is a dict from parts of the boundary to values, or one value for all the
    boundary that no dict names. By default `u = 0` there. A part is one of the mesh's named
    boundaries, a side of its bounding box (`"left"`, `"right"`, `"bottom"`, `"top"`, `"front"`,
    `"back"`), a function that tests facets' midpoints, or a tuple of these.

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
        point_sources: A pair `(points, strengths)`, such as wells and their rates.
    """

    def _discretise(self) -> None:
        self.equation.require_unique_steady_state()
        self._field = self.equation.steady_state()
        self._solution = self.equation.observed(self._field)[0]

    def _matrix(self) -> TensorVariable:
        return self.equation.operator()

    def __repr__(self) -> str:
        basis = self.basis
        return (
            f"Diffusion({basis.nelems} x {type(basis.elem).__name__}, "
            f"{self._solution.type.shape[0]} outputs)"
        )

    def field(self) -> TensorVariable:
        """`u` at `basis.doflocs`. It shares its solve with `solve`."""
        return self._whole_field()

    def _problem(self, sample: Sample) -> Problem:
        equation = self.equation
        terms = equation.coefficient, equation.reaction, equation.source
        functions: list[Term] = [term.at for term in terms if term.function]
        return Problem(equation, _steady_fields, Equation.operator, functions)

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
        field = equation.steady_state(moved)[0]
        parts = [] if points is None else [moved.evaluated(field, points)]
        n_points = 0 if points is None else points.shape[1]
        functionals = equation.readout[n_points:]
        if functionals.shape[0]:  # these see the solution interpolated on the unmoved mesh
            needed = np.unique(functionals.indices)
            values = moved.evaluated(field, self.basis.doflocs[:, needed])
            parts.append(product(values[None], functionals[:, needed].T)[0])
        return pt.specify_shape(pt.concatenate(parts), self._solution.type.shape)

    def _randomise(self, noise: Noise) -> LowRankGaussian:
        if isinstance(noise, LocalErrorNoise):
            return mesh_error(self.equation, self._steady_state, noise).row(0)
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
        shrinkage = 1 / (1 + MESHES / mean.type.shape[0])
        spread = smooth_root(shrinkage * (deviations**2).sum(axis=0))
        return LowRankGaussian(mean, np.sqrt(1 - shrinkage) * deviations, spread)


def _steady_fields(equation: Equation, scheme: None) -> TensorVariable:
    return equation.steady_state()
