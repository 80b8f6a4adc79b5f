"""The steady diffusion equation as a forward model."""

import copy
from typing import Any, Self

import skfem
from pytensor.tensor import TensorVariable

from pymc_probnum.error_model import (
    Gaussian,
    GaussianErrorModel,
    additive,
    local_error,
    richardson,
)
from pymc_probnum.fem.equation import Equation
from pymc_probnum.noise import AdditiveNoise, LocalErrorNoise, Noise


class Diffusion(GaussianErrorModel):
    """`-div(a grad u) + c u = f` on a scikit-fem basis, observed at points or by functionals.

    Each term of the equation is a scalar, one value for each element, or a function of the
    coordinates `x`, a NumPy array of shape `(dim, n)`. Boundary values are scalars or functions.
    All may depend on random variables. A coefficient that is not positive gives NaN, which a
    sampler rejects. The gradient costs one more solve with the same factorisation.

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

    def __init__(
        self,
        basis: skfem.CellBasis,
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
    ) -> None:
        equation = Equation.of(
            basis,
            coefficient=coefficient,
            source=source,
            reaction=reaction,
            point_sources=point_sources,
            points=points,
            functionals=functionals,
            dirichlet=dirichlet,
            neumann=neumann,
            robin=robin,
        )
        equation.require_unique_steady_state()
        self._discretise(equation)

    def _discretise(self, equation: Equation) -> None:
        self.equation = equation
        self._field = equation.steady_state()
        self._solution = equation.observed(self._field)[0]
        self._refined: Self | None = None

    def __repr__(self) -> str:
        basis = self.basis
        return (
            f"Diffusion({basis.nelems} x {type(basis.elem).__name__}, "
            f"{self._solution.type.shape[0]} outputs)"
        )

    @property
    def basis(self) -> skfem.CellBasis:
        return self.equation.space.basis

    def field(self) -> TensorVariable:
        """`u` at `basis.doflocs`. It shares its solve with `solve`."""
        return self._field[0]

    def solution(self) -> TensorVariable:
        return self._solution

    def refined(self) -> Self:
        if self._refined is None:
            self._refined = copy.copy(self)
            self._refined._discretise(self.equation.refined)
        return self._refined

    def randomised(self, noise: Noise) -> Gaussian:
        space = self.equation.space
        if isinstance(noise, LocalErrorNoise):
            error = richardson(self._solution, self.refined().solution(), space.degree + 1)
            return local_error(self._solution, error, noise)
        if isinstance(noise, AdditiveNoise):
            return additive(self._solution, noise, space.width, space.degree + 1)
        raise self.unsupported(noise, "LocalErrorNoise, AdditiveNoise or RandomMesh")
