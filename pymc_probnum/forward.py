"""What ODE and finite element models share, and all that their consumers know of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from importlib import import_module
from numbers import Integral
from typing import Any, Self

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pytensor.compile import optdb
from pytensor.gradient import disconnected_type
from pytensor.graph import Apply, Constant, FunctionGraph, Op, Variable
from pytensor.graph.replace import _vectorize_node
from pytensor.graph.rewriting.basic import graph_rewriter
from pytensor.graph.traversal import walk
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.op import RNGConsumerOp
from pytensor.xtensor.type import XTensorVariable

from pymc_probnum.callers import REFINER, reading_of_exact_fit
from pymc_probnum.noise import Noise

type Observe = Callable[[TensorVariable], Any]
type SigmaFunction = Callable[[TensorVariable], TensorVariable]  # from the data's mean
type Evaluate = Callable[[TensorVariable], np.ndarray]


class ForwardModel(ABC):
    """A differential equation, its discretisation, and where it is observed.

    Everything is computed in float64. A failed solve gives NaN.

    Attributes:
        look_ahead: How many members of the sequence of `finer` models to try, while they are cheap,
            although the first ones agree. Those may all step over the same narrow feature.
    """

    look_ahead: int = 6
    _given: "_Given"

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        object.__setattr__(self, "_given", _Given())
        return self

    def solve(self) -> TensorVariable:
        """The numerical solution, as a differentiable tensor."""
        return marked(self, self.solution())

    @abstractmethod
    def solution(self) -> TensorVariable:
        """The graph behind `solve`."""

    @abstractmethod
    def refined(self) -> "ForwardModel":
        """The same problem with a discretisation error several times smaller.

        It takes the cheapest way there, which may be another method or element.
        """

    def at_level(self, level: int) -> "ForwardModel":
        """One of a sequence of ever finer versions, which converges to the equation's solution.

        Level 0 is this model. The models here keep their method, and halve the step or the mesh
        from one level to the next.
        """
        return self if require_level(level) == 0 else self.refined().at_level(level - 1)

    def finer(self, evaluate: Evaluate) -> "ForwardModel":
        """The next member of a sequence that converges to the equation's own solution.

        It must converge even where this model's own error estimate is blind, and the error should
        at least halve from one member to the next. The last member returns itself.

        `evaluate` gives the value of any of this model's tensors at one point of the posterior,
        to which the result may be adapted. The result still reads the model's variables.
        """
        return self.at_level(1)

    def with_step(self, step: float) -> "ForwardModel":
        """The same problem and method, with this fixed step."""
        raise TypeError(
            f"`forward` is {self!r}, which has no step to vary. Pass an ODE with a fixed-step "
            "method, or a function from a step to a forward model."
        )

    def output_times(self) -> TensorVariable | None:
        """The time of each row of the solution, if the model evolves in time."""
        return None

    def failure(self, evaluate: Evaluate) -> str | None:
        """Why the solve fails, if it does and this model can tell.

        `evaluate` gives the value of any of this model's tensors at the point in question.
        """
        return None


class Randomisable(ForwardModel):
    """A forward model that takes solver noise: what `RandomSolution` and `InflatedNormal` need."""

    @abstractmethod
    def noise_shape(self, noise: Noise) -> tuple[int, ...]:
        """How many standard normal variables `perturbed` takes."""

    @abstractmethod
    def perturbed(self, noise: Noise, normals: TensorVariable) -> TensorVariable:
        """The randomised solution, as a differentiable function of standard normal variables."""

    @abstractmethod
    def marginal_logp(
        self, noise: Noise, data: TensorVariable, sigma: TensorVariable, observe: Observe | None
    ) -> TensorVariable:
        """The log-density of Gaussian observations, with the solver's noise integrated out.

        `sigma` and the result are shaped like `data`. Each term is the density of one entry given
        those before it, so the terms sum to the joint density. A missing entry (NaN) gives 0, and
        a failed solve gives -inf.
        """

    @abstractmethod
    def conditioned(
        self,
        noise: Noise,
        data: TensorVariable,
        sigma: TensorVariable,
        observe: Observe | None,
        times: Any = None,
    ) -> TensorVariable:
        """A random draw of the solution given `data`, under the model of `marginal_logp`.

        A model that evolves in time gives it at `times`, or by default at its own.
        """

    def linearised_logp(
        self, noise: Noise, data: TensorVariable, sigma: TensorVariable, observe: Observe | None
    ) -> TensorVariable:
        """`marginal_logp`, whose gradients in `data` and `sigma` hold the linearisation fixed."""
        return self.marginal_logp(noise, data, sigma, observe)

    def sigma_given(
        self, noise: Noise, data: TensorVariable, sigma: SigmaFunction, observe: Observe | None
    ) -> TensorVariable:
        """Each entry's standard deviation, where that depends on what is predicted for it."""
        centre = self.perturbed(noise, pt.zeros(self.noise_shape(noise), "float64"))
        return sigma(self.measured(centre, observe))

    def heteroscedastic_logp(
        self, noise: Noise, data: TensorVariable, sigma: SigmaFunction, observe: Observe | None
    ) -> TensorVariable:
        """`marginal_logp`, with the standard deviations of `sigma_given`."""
        fixed = self.sigma_given(noise, data, sigma, observe)
        return self.marginal_logp(noise, data, fixed, observe)

    def measured(self, solution: TensorVariable, observe: Observe | None) -> TensorVariable:
        """What is measured of a solution: the mean of the data."""
        return solution if observe is None else pt.as_tensor(observe(solution))

    def for_unknown_sigma(self) -> Self:
        """This model, with a noise that cannot be mistaken for that of the measurements."""
        return self

    def fitted_to(self, data: TensorVariable) -> Self:
        """This model, with any default that depends on which data exist fixed by `data`."""
        return self


def require_level(level: Any) -> int:
    if not isinstance(level, Integral) or int(level) < 0:
        raise ValueError(f"`level` is {level!r}, but must be a whole number from 0.")
    return int(level)


class Solution(Op):
    """The identity on its first input, marking it as a solution so that it can be found.

    A forward model keeps the variables that it was built from, but `pm.do` copies a graph and
    `pt.vectorize` rebuilds it. So the further inputs follow those variables through such changes,
    and another solution can be connected to what they have become.

    Attributes:
        forward: The forward model.
        parameters: The variables that it reads, as it knows them; one for each further input.
        normals: The one among them that is solver noise, if any.
        ndim: That of one solution. A vectorised mark has further axes in front.
        noise: The randomisation, if the solution has one.
    """

    # Not a ViewOp, which PyMC removes while it derives the log-density.
    view_map = {0: [0]}  # noqa: RUF012

    def __init__(
        self,
        forward: ForwardModel,
        parameters: Sequence[Variable],
        normals: Variable | None,
        ndim: int,
        noise: Noise | None,
    ) -> None:
        self.noise = noise
        self.forward, self.parameters, self.normals, self.ndim = forward, parameters, normals, ndim

    def make_node(self, solution: TensorVariable, *parameters: Variable) -> Apply:
        return Apply(self, [solution, *parameters], [solution.type()])

    def perform(self, node: Apply, inputs: Sequence[Any], outputs: list[list[Any]]) -> None:
        outputs[0][0] = inputs[0]

    def do_constant_folding(self, fgraph: FunctionGraph, node: Apply) -> bool:
        return False  # a solution that reads no variable can still be too coarse

    def infer_shape(self, node: Apply, shapes: list[Any]) -> list[Any]:
        return shapes[:1]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[True], *([False] for _ in self.parameters)]

    def pullback(self, inputs: Any, outputs: Any, cotangents: list[Variable]) -> list[Variable]:
        return [*cotangents, *(disconnected_type() for _ in self.parameters)]

    def __str__(self) -> str:
        return f"Solution({type(self.forward).__name__})"


def marked(
    forward: ForwardModel,
    solution: TensorVariable,
    normals: Variable | None = None,
    noise: Noise | None = None,
) -> TensorVariable:
    """`solution`, under the mark of `forward`. It reads `noise`, driven by `normals`."""
    parameters = parameters_of(forward, [solution])
    mark = Solution(forward, parameters, normals, solution.ndim, noise)
    return mark(solution, *map(unlabelled, parameters))


def parameters_of(forward: ForwardModel, outputs: Sequence[Variable]) -> list[Variable]:
    """The variables through which the rest of a graph enters `outputs`, which `forward` made."""

    def parents(var: Variable) -> list[Variable] | None:
        if var in forward._given or var.owner is None or isinstance(var.owner.op, RNGConsumerOp):
            return None
        return var.owner.inputs

    def is_parameter(var: Variable) -> bool:
        if isinstance(var, Constant):  # one of the user's may yet be replaced
            return isinstance(var, TensorVariable) and var in forward._given
        return parents(var) is None

    return [*filter(is_parameter, walk(outputs, parents))]


class _Given:
    """The variables that a forward model was given, as opposed to those that it made.

    A user's function may close over any variable, so these are known only by being older than the
    model. PyTensor numbers variables as it makes them, but afresh in each process, so a pickled
    copy knows just those that have been asked about.
    """

    def __init__(self) -> None:
        self._limit = serial_number(pt.scalar())
        self._known: set[Variable] = set()

    def __contains__(self, var: Variable) -> bool:
        if serial_number(var) < self._limit:
            self._known.add(var)
        return var in self._known

    def __getstate__(self) -> dict[str, Any]:
        return {"_limit": 0, "_known": self._known}


def serial_number(var: Variable) -> int:
    return int(var.auto_name.removeprefix("auto_"))


def unlabelled(x: Variable) -> TensorVariable:
    """The tensor behind a variable of `pymc.dims`."""
    return x.values if isinstance(x, XTensorVariable) else x


@_vectorize_node.register(Solution)
def _vectorize_solution(op: Solution, node: Apply, solution: Any, *inputs: Any) -> list[Variable]:
    # If the mark was vectorised before, the new axes must stay in front of all the earlier ones.
    n_earlier, aligned = node.outputs[0].ndim - op.ndim, []
    for core, old, new in zip(op.parameters, node.inputs[1:], inputs, strict=True):
        if new is not old and (n_new := new.ndim - old.ndim):
            n_lacking = n_earlier - (old.ndim - core.ndim)
            new = pt.expand_dims(new, tuple(range(n_new, n_new + n_lacking)))
        aligned.append(new)
    return [op(solution, *aligned)]


@graph_rewriter
def _refine_for_exact_fit(fgraph: FunctionGraph) -> None:
    """What PyMC computes from the draws of `pmp.sample` must not come from a coarse solver."""
    forwards = [node.op.forward for node in fgraph.apply_nodes if isinstance(node.op, Solution)]
    if forwards and (reading := reading_of_exact_fit(forwards)):
        # A fit may have been read from a file, so nothing need have loaded that module yet.
        import_module(REFINER).refine_solutions(fgraph, reading)


@graph_rewriter
def _reject_failed_solves(fgraph: FunctionGraph) -> None:
    """Turn the NaN that a failed solve leaves in a log-density into -inf, and drop the marks.

    NUTS rejects either value, but slice sampling accepts NaN and SMC cannot weight it.
    """
    if not any(isinstance(node.op, Solution) for node in fgraph.apply_nodes):
        return
    affected: set[Variable] = set()
    for node in fgraph.toposort():
        if isinstance(node.op, Solution):
            affected.add(node.inputs[0])
            fgraph.replace(node.outputs[0], node.inputs[0], reason="drop solution mark")
        elif not affected.isdisjoint(node.inputs):
            affected.update(node.outputs)
            if isinstance(node.op, CheckParameterValue):
                logp = node.inputs[0]
                rejected = pt.switch(pt.isnan(logp), np.array(-np.inf, logp.dtype), logp)
                fgraph.change_node_input(node, 0, rejected, reason="reject failed solve")


# In every mode, since no backend has code for a mark.
_MODES = "fast_run", "fast_compile", "minimum_compile"
optdb.register("refine_for_exact_fit", _refine_for_exact_fit, *_MODES, position=0.04)
optdb.register("reject_failed_solves", _reject_failed_solves, *_MODES, position=0.05)
