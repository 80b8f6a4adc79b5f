"""What ODE and finite element models share, and all that their consumers know of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from numbers import Integral
from typing import Any, Self

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pytensor.compile import optdb
from pytensor.compile.ops import TypeCastingOp
from pytensor.graph import Apply, FunctionGraph, Variable, ancestors
from pytensor.graph.replace import _vectorize_node
from pytensor.graph.rewriting.basic import graph_rewriter
from pytensor.tensor import TensorVariable

from pymc_probnum.noise import Noise

type Observe = Callable[[TensorVariable], Any]


class ForwardModel(ABC):
    """A differential equation, its discretisation, and where it is observed.

    Everything is computed in float64. A failed solve gives NaN.
    """

    def solve(self) -> TensorVariable:
        """The numerical solution, as a differentiable tensor."""
        return Solution(self)(self.solution())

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

    def measured(self, solution: TensorVariable, observe: Observe | None) -> TensorVariable:
        """What is measured of a solution: the mean of the data."""
        return solution if observe is None else pt.as_tensor(observe(solution))

    def fitted_to(self, data: TensorVariable) -> Self:
        """This model, with any default that depends on which data exist fixed by `data`."""
        return self


def require_level(level: Any) -> int:
    if not isinstance(level, Integral) or int(level) < 0:
        raise ValueError(f"`level` is {level!r}, but must be a whole number from 0.")
    return int(level)


class Solution(TypeCastingOp):
    """The identity, marking a tensor as a forward model's solution so that it can be found.

    `noise` is the randomisation, or None for the deterministic solution.
    """

    __props__ = ("forward", "noise")

    def __init__(self, forward: ForwardModel, noise: Noise | None = None) -> None:
        self.forward = forward
        self.noise = noise

    # Not a ViewOp, which PyMC removes while it derives the log-density.
    def make_node(self, solution: TensorVariable) -> Apply:
        return Apply(self, [solution], [solution.type()])

    def infer_shape(self, node: Apply, shapes: list[Any]) -> list[Any]:
        return shapes

    def pullback(self, inputs: Any, outputs: Any, cotangents: list[Variable]) -> list[Variable]:
        return cotangents

    def __str__(self) -> str:
        return f"Solution({type(self.forward).__name__})"


@_vectorize_node.register(Solution)
def _vectorize_solution(op: Solution, node: Apply, batched: TensorVariable) -> list[Variable]:
    return [batched]


def solutions(outputs: Iterable[Variable]) -> list[TensorVariable]:
    """The marked solutions on which `outputs` depend; each has its `.owner.op.forward`."""
    return [var for var in ancestors(outputs) if var.owner and isinstance(var.owner.op, Solution)]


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


optdb.register(
    "reject_failed_solves", _reject_failed_solves, "fast_run", "fast_compile", position=0.05
)
