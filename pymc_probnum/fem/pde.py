"""Any PDE that can be written as a flux and a source, as a forward model."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import pytensor.tensor as pt
import skfem
from pytensor.tensor import TensorVariable

from pymc_probnum.forward import Evaluate
from pymc_probnum.inputs import value_at
from pymc_probnum.noise import AdditiveNoise, LocalErrorNoise, Noise
from pymc_probnum.noise.low_rank import LowRankGaussian
from pymc_probnum.ode.methods import FixedStep, ImplicitMidpoint
from pymc_probnum.ode.status import SolveReport
from pymc_probnum.output_noise import additive, local_error
from pymc_probnum.remainder.draws import Sample

from .adaptive.jumps import Term
from .adaptive.level import STEADY, Problem
from .adaptive.switches import timed_terms
from .arguments import read_equation
from .coefficient import Coefficient
from .domain_terms import over_domain
from .equation import Equation, as_rows
from .evolving import EvolvingModel
from .geometry import edge_lengths
from .model import FiniteElementModel, stray_source
from .sensors import Sensors
from .space import Space
from .theta_method import ThetaMethod
from .time_grid import TimeGrid
from .weak.components import by_component, field_component, scalar_basis
from .weak.form import Marching, WeakEquation
from .weak.marching import FAILURE, STEP
from .weak.newton import Failure
from .weak.terms import Terms
from .zero_mean import Balance

_REASONS = {
    Failure.NOT_FINITE: (
        "The flux, the source, a boundary value or a derivative of those is not finite. If that is "
        "outside their domain, pass a `guess` or `initial` inside it."
    ),
    Failure.SINGULAR: (
        "The matrix is singular. Check that the boundary conditions fix every component, and rule "
        "out rigid motions, and that each component has a flux or a source that reads it."
    ),
    Failure.NO_CONVERGENCE: (
        "Newton's method did not converge: there may be no solution at these parameters. Pass a "
        "`guess`, or in time take a shorter step."
    ),
}


class PDE(FiniteElementModel):
    """`capacity du/dt - div flux = source` on a scikit-fem basis, steady or in time.

    `flux(p)` and `source(p)` give their values at all quadrature points at once, from `p.x`
    `(dim, n)`, `p.u` `(n,)`, `p.grad` `(dim, n)` and, in time, `p.t` and `p.rate` (`du/dt`).
    `p.value(a)` reads a coefficient that is given by element, node or region. With `m` components
    `p.u` is `(m, n)` and `p.grad` `(m, dim, n)`, values are lists of `m`, and the solution gains a
    last axis of `m`. The functions are called several times, so they must make no model variables.

    The equation may be nonlinear, non-symmetric or indefinite. Advection that the mesh does not
    resolve is stabilised. A solve that fails gives NaN, and `diagnose` says why.

    Args:
        basis: A continuous Lagrange basis, or one of an `ElementVector` of such elements.
        flux: Shaped like `p.grad`. For diffusion it is `a * p.grad`.
        source: Shaped like `p.u`, or as for `Diffusion` if it is not a function.
        points, functionals, dirichlet, robin, point_sources, axisymmetric: As for `Diffusion`. A
            Dirichlet value of None leaves that component free, as on a roller.
        neumann: Values of `flux . n`, for the outward normal `n`.
        initial, times, method, t0, capacity: As for `Heat`. The first three give it a time
            derivative; a steady PDE takes none of these. Under `ImplicitEuler` a component's
            capacity may be 0.
        guess: Where Newton's method starts on a steady problem, given as `initial` is. By default,
            at the harmonic function that has the Dirichlet values.
        experiments: A list of dicts, each with its own `point_sources` or boundary values. The
            solution gains an axis for them, before that of the outputs.
    """

    equation: WeakEquation
    _balance: Balance | None = None  # of a pure Neumann problem

    def __new__(cls, *args: Any, **given: Any) -> Self:
        evolves = any(given.get(name) is not None for name in ("initial", "times", "method"))
        kind: Any = cls if cls is not PDE else _EvolvingPDE if evolves else _SteadyPDE
        return super().__new__(kind)

    def __init__(
        self,
        basis: skfem.CellBasis,
        *,
        flux: Any,
        source: Any = 0.0,
        points: Any = None,
        functionals: Any = None,
        dirichlet: Any = None,
        neumann: Any = None,
        robin: Any = None,
        point_sources: Any = None,
        axisymmetric: bool = False,
        initial: Any = None,
        times: Any = None,
        method: FixedStep | None = None,
        t0: float | None = None,
        capacity: Any = None,
        guess: Any = None,
        experiments: Any = None,
    ) -> None:
        if not callable(flux):
            raise TypeError("`flux` must be a function, such as lambda p: a * p.grad.")
        basis, m = scalar_basis(basis)
        space, sensors = Space.of(basis, axisymmetric), Sensors(basis, points, functionals)

        def each(name: str, value: Any) -> list[Any]:
            return [field_component(value, name, c, m, basis.N) for c in range(m)] if m else [value]

        def by_node(name: str, value: Any) -> list[Coefficient]:
            return [Coefficient(name, part, basis.N, "node") for part in each(name, value)]

        capacities = None
        self._start = [] if guess is None else by_node("guess", guess)
        if isinstance(self, EvolvingModel):
            if initial is None or times is None or method is None or guess is not None:
                raise TypeError(
                    "A PDE in time needs all of `initial`, `times` and `method`, such as "
                    "method=pmp.ImplicitEuler(step=0.1), and takes no `guess`."
                )
            self._read_times(times, method, 0.0 if t0 is None else t0, randomise_mesh=True)
            self._start = by_node("initial", initial)
            given = each("capacity", 1.0 if capacity is None else capacity)
            capacities = [over_domain("capacity", x, basis) for x in given]
        elif capacity is not None or t0 is not None:
            raise TypeError(
                "A steady PDE takes no `capacity` or `t0`. Leave them out, or give it a time "
                "derivative by `initial`, `times` and `method`."
            )
        terms = Terms(flux, source, m, capacities, basis)
        terms.require_local()
        if isinstance(method, ImplicitMidpoint) and (algebraic := terms.algebraic()):
            raise ValueError(
                f"Component {algebraic[0]} has no time derivative, as its `capacity` is 0. Under "
                "ImplicitMidpoint it would swing about its value from step to step. Use "
                "ImplicitEuler."
            )
        edge = dict(dirichlet=dirichlet, neumann=neumann, robin=robin, point_sources=point_sources)
        split = by_component(edge, experiments, m)
        parts = [read_equation(space, sensors, **own) for own in split]
        self.equation = WeakEquation.of(terms, parts)
        if self.equation.floats:  # its source becomes a load, whose sum can be judged
            loaded = read_equation(space, sensors, source=terms.source_at, **split[0])
            self._balance = Balance.of(loaded)
            loaded = replace(loaded, compatible=self._balance.factor())
            self.equation = WeakEquation.of(replace(terms, source=0.0), [loaded])
        self._discretise()

    @abstractmethod
    def _marching(self) -> Marching:
        """The solve by this model's own method."""

    def _arranged(self, outputs: TensorVariable) -> TensorVariable:
        """From `(..., component, output)`."""
        return (
            pt.swapaxes(outputs, -1, -2) if self.equation.terms.components else outputs[..., 0, :]
        )

    def _of_experiments(self, states: TensorVariable) -> TensorVariable:
        """From `(node, experiment, ...)`, without that axis unless experiments were given."""
        return states if self.equation.batch else states[:, 0]

    def _terms(self) -> list[Term]:
        return self.equation.terms.functions_of_x()

    def _randomise(self, noise: Noise) -> LowRankGaussian:
        if isinstance(noise, LocalErrorNoise):
            return local_error(self._solution, self.refined().solution() - self._solution, noise)
        if isinstance(noise, AdditiveNoise):
            order = self.equation.space.degree + 1
            return additive(self._solution, noise, edge_lengths(self.basis.mesh).max(), order)
        raise self.unsupported(noise, "LocalErrorNoise or AdditiveNoise")

    def status(self) -> TensorVariable:
        """0 if the solve succeeds, and a positive code if not."""
        return self._marching().record[FAILURE].astype("int64")

    def diagnose(self, point: Mapping[str, Any] | None = None) -> SolveReport:
        """Solve once, and say whether that failed, at what time, and why.

        Args:
            point: A value for each variable that the PDE depends on, by name, such as one draw of
                a posterior. By default, the point from which sampling starts.
        """
        return self._report(partial(value_at, point))

    def _report(self, evaluate: Evaluate) -> SolveReport:
        marching = self._marching()
        failure, steps = evaluate(marching.record[: STEP + 1]).astype(int).tolist()
        reason = _REASONS.get(Failure(failure), "")
        if failure == Failure.NOT_FINITE:
            imbalance = self._balance and self._balance.fault(evaluate)
            reason = stray_source(self.equation, evaluate) or imbalance or reason
        return SolveReport(not failure, reason, float(marching.nodes[steps]), steps)

    def failure(self, evaluate: Evaluate) -> str | None:
        return None if (report := self._report(evaluate)).ok else str(report)


class _SteadyPDE(PDE):
    def _marching(self) -> Marching:
        return self.equation.steady(self._start)

    def _fields(self, equation: Any) -> TensorVariable:
        return self._of_experiments(equation.steady(self._start).states)[1]

    def _rows(self, equation: Equation, scheme: None) -> TensorVariable:
        return as_rows(self._fields(equation))

    def _discretise(self) -> None:
        self._solution = self._arranged(self.equation.observed(self._fields(self.equation)))

    def __repr__(self) -> str:
        return f"PDE({self.basis.nelems} x {type(self.basis.elem).__name__})"

    def field(self) -> TensorVariable:
        """`u` at each node. It shares its solve with `solve`."""
        return self._whole_field()

    def _problem(self, sample: Sample) -> Problem:
        m = len(self.equation.parts)
        rows = replace(STEADY, has_data=np.ones(m * len(self.equation.each), bool))
        terms = self._terms()
        return Problem(self.equation, self._rows, Equation.operator, terms, rows, components=m)

    def _refined(self) -> Self:
        return self._with(equation=self.equation.enriched)

    def _at_level(self, level: int) -> Self:
        return self._with(equation=self.equation.at_level(level))


class _EvolvingPDE(PDE, EvolvingModel):
    def _marching(self) -> Marching:
        return self.equation.evolved(self._start, self.method.theta, self.grid)

    def _states(
        self, equation: Any, method: ThetaMethod, grid: TimeGrid, projects: bool
    ) -> TensorVariable:
        # Nodal values serve even if it `projects`: a projection could leave the terms' domain.
        finer = grid.through_switches()
        states = self._of_experiments(equation.evolved(self._start, method.theta, finer).states)
        return states if finer is grid else states[np.searchsorted(finer.nodes, grid.nodes)]

    def _solved(self) -> TensorVariable:
        return self._arranged(super()._solved())

    def _spreading(self, equation: Equation) -> TensorVariable:
        return equation.operator()

    def _timed_terms(self) -> list[Term]:
        at_edge = [term for part in self.equation.parts for term in timed_terms(part, self.t0)]
        return [*at_edge, *self.equation.terms.functions_of_time(self.t0)]

    def _problem(self, sample: Sample) -> Problem:
        return replace(super()._problem(sample), components=len(self.equation.parts))
