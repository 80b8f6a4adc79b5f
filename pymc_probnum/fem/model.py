"""What the steady and the evolving finite element models share."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any, Self

import numpy as np
import skfem
from pytensor.tensor import TensorVariable

from pymc_probnum.forward import Evaluate
from pymc_probnum.linalg import sharing  # noqa: F401  (it registers its rewrites)
from pymc_probnum.output_noise import MeasuredErrorModel
from pymc_probnum.remainder.draws import Sample, at_one_point
from pymc_probnum.remainder.estimate import CheckedSolve
from pymc_probnum.remainder.experiment import Experiment

from .adaptive.estimate import estimate
from .adaptive.level import Discretisation, Problem
from .adaptive.sequence import Member
from .arguments import read_equation
from .assembly import Assembler
from .coefficient import Coefficient
from .equation import Equation
from .geometry import find
from .sensors import Sensors
from .space import Space


class FiniteElementModel(MeasuredErrorModel):
    """An `Equation`, read from the arguments that `Diffusion` documents, and its solution."""

    look_ahead = 2
    _solution: TensorVariable
    _member: Member | None = None  # where this model stands in the sequence of `finer`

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
        axisymmetric: bool = False,
        experiments: Any = None,
    ) -> None:
        self.equation = read_equation(
            Space.of(basis, axisymmetric),
            Sensors(basis, points, functionals),
            coefficient=coefficient,
            source=source,
            reaction=reaction,
            dirichlet=dirichlet,
            neumann=neumann,
            robin=robin,
            point_sources=point_sources,
            experiments=experiments,
        )
        self._discretise()

    @abstractmethod
    def _discretise(self) -> None:
        """Builds `_solution`, and whatever else follows from the other attributes."""

    @abstractmethod
    def _problem(self, sample: Sample) -> Problem:
        """This model, as adaptive refinement sees it."""

    def _on(self, level: Discretisation) -> dict[str, Any]:
        """The attributes of the model that solves as `level` does."""
        return {"equation": level.equation}

    def _coefficients(self) -> list[Coefficient]:
        """The terms over the domain of which that matrix is made."""
        return [self.equation.coefficient, self.equation.reaction]

    def _term_times(self) -> np.ndarray | None:
        """When those terms are read."""
        return None

    def _trial_solve(self) -> TensorVariable:
        """One that fails only if the matrix is at fault."""
        return self.equation.solve(self.equation.operator(), np.ones((1, self.basis.N)))

    def _with(self, **attributes: Any) -> Self:
        other = self._copy()
        vars(other).update({"_member": None} | attributes)
        other._discretise()
        return other

    @property
    def basis(self) -> skfem.CellBasis:
        return self.equation.space.basis

    def solution(self) -> TensorVariable:
        return self._solution

    def finer(self, evaluate: Evaluate) -> Self:
        """One degree higher, on a mesh that is adapted to the outputs at this point."""
        sample = at_one_point(evaluate)
        if self._member is None:
            member = Member.first(self._problem(sample), sample)
        elif (member := self._member.following(sample)) is self._member:
            return self
        return self._with(_member=member, **self._on(member.level))

    def _estimate(self, experiment: Experiment) -> CheckedSolve:
        return estimate(self._problem, experiment)

    def _whole_field(self) -> TensorVariable:
        """The marked solution of this model, observed at its own nodes."""
        equation = replace(self.equation, sensors=Sensors(self.basis, None, None))
        return self._once("field", lambda: self._with(equation=equation).solve())

    def failure(self, evaluate: Evaluate) -> str | None:
        def is_finite(tensor: TensorVariable) -> bool:
            return bool(np.isfinite(evaluate(tensor)).all())

        if is_finite(self._solution):
            return None
        if reason := stray_source(self.equation, evaluate):
            return reason
        for term in self._coefficients():
            if not is_finite(Assembler(self.equation.space).values(term, self._term_times())):
                return f"`{term.name}` is not {term.requirement} everywhere."
        if not is_finite(self._trial_solve()):
            return (
                "The matrix is not positive definite, or so nearly singular that rounding spoils "
                "the solve. Check that `reaction` and `robin` are not negative, and bound the "
                "contrast in `coefficient`."
            )
        return (
            "A source, boundary value or initial value is not finite, or the contrast in "
            "`coefficient` is so high that rounding spoils the solve."
        )


def stray_source(equation: Equation, evaluate: Evaluate) -> str | None:
    """What to say of a point source whose position has left the mesh, if one has."""
    for sites, _ in filter(None, (x.point_sources for x in equation.each)):
        if isinstance(sites, TensorVariable):
            points = np.asarray(evaluate(sites))
            is_outside = ~np.isfinite(points).all(axis=0)
            is_outside |= find(equation.space.basis.mesh, np.where(is_outside, 0, points))[0] < 0
            if is_outside.any():
                return (
                    f"Point {is_outside.argmax()} of `point_sources`, at "
                    f"{points[:, is_outside.argmax()].tolist()}, is outside the mesh. Give its "
                    "position a prior that keeps it inside."
                )
    return None
