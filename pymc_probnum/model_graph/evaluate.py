"""A model's density and transforms as NumPy functions of many draws at once.

A check must be quicker than the fit, and Numba's compile time alone would rule that out. The
solvers' kernels are machine code in any case, and NumPy does the rest for a batch at a time.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.logprob.utils import local_check_parameter_to_ninf_switch
from pytensor.compile.mode import Mode
from pytensor.graph import FunctionGraph, graph_replace, rewrite_graph, vectorize_graph
from pytensor.graph.rewriting.basic import MergeOptimizer, in2out
from pytensor.tensor import TensorVariable
from pytensor.xtensor.type import XTensorVariable, as_xtensor

from pymc_probnum.forward import solutions

from .swap import Swap, inflated_variables, log_densities, with_inputs

type Draws = dict[str, np.ndarray]  # by name, each with one row for each draw
type Batched = Callable[[Draws], list[np.ndarray]]

INTERPRETED = Mode("py", None)
_BATCH = 64  # bounds the memory of a large mesh's intermediate results


def unlabelled(x: TensorVariable | XTensorVariable) -> TensorVariable:
    """The tensor behind a variable of `pymc.dims`."""
    return x.values if isinstance(x, XTensorVariable) else x


def batched(inputs: Mapping[str, TensorVariable], outputs: Sequence[TensorVariable]) -> Batched:
    """Compile a graph of one draw into a function of many."""
    plain = {x: pt.tensor(dtype=x.dtype, shape=x.type.shape) for x in inputs.values()}
    labelled = {x: as_xtensor(plain[x], x.dims) for x in plain if isinstance(x, XTensorVariable)}
    outputs = graph_replace([*map(unlabelled, outputs)], plain | labelled, strict=False)
    graph = FunctionGraph(outputs=outputs, clone=True, copy_inputs=False)
    rewrite_graph(graph, include=("lower_xtensor",))
    in2out(local_check_parameter_to_ninf_switch).rewrite(graph)
    MergeOptimizer().rewrite(graph)
    stacks = [pt.tensor(dtype=x.dtype, shape=(None, *x.type.shape)) for x in inputs.values()]
    stacked = vectorize_graph(graph.outputs, dict(zip(plain.values(), stacks, strict=True)))
    function = pytensor.function(stacks, stacked, mode=INTERPRETED, on_unused_input="ignore")

    def evaluate(draws: Draws) -> list[np.ndarray]:
        columns = [draws[name].astype(x.dtype) for name, x in inputs.items()]
        n_draws, parts = len(next(iter(draws.values()))), []
        for start in range(0, n_draws, _BATCH):
            with np.errstate(all="ignore"):
                results = function(*(column[start : start + _BATCH] for column in columns))
            size = min(_BATCH, n_draws - start)
            parts.append(
                [
                    np.broadcast_to(result, (size, *result.shape[result.ndim - output.ndim :]))
                    for result, output in zip(results, outputs, strict=True)
                ]
            )
        return [np.concatenate(pieces) for pieces in zip(*parts, strict=True)]

    return evaluate


def rows(draws: Draws, which: np.ndarray) -> Draws:
    return {name: values[which] for name, values in draws.items()}


class BatchedDensity:
    """The log-posterior of the variables that the data depend on, on their own scales.

    With `swap`, solver noise is switched off and the forward models are swapped. The noise's own
    variables then drop out, like imputed values and forecasts.
    """

    def __init__(self, model: pm.Model, swap: Swap | None = None) -> None:
        terms = log_densities(model, swap)
        names = [var.name for var in model.observed_RVs + model.potentials]
        needed: set[str] = set()
        while fresh := set(with_inputs(model, [terms[name] for name in names])[0]) - needed:
            needed |= fresh
            names += [rv.name for rv in model.free_RVs if rv.name in fresh]
        self.variables = [rv for rv in model.free_RVs if rv.name in needed]
        totals = {name: unlabelled(terms[name]).sum() for name in names}
        logp = pt.stack(list(totals.values())).sum()
        solved = solutions([logp]) + [
            totals[rv.name] for rv in inflated_variables(model) if rv.name in totals
        ]
        broke = pt.any([~pt.isfinite(x).all() for x in solved]) if solved else pt.as_tensor(False)
        # Outside the prior's support a solve may well fail, but that is not what rejects the draw.
        for rv in self.variables:
            broke &= ~pt.isinf(totals[rv.name])
        self._evaluate = batched(*with_inputs(model, [logp, broke]))

    def __call__(self, draws: Draws) -> tuple[np.ndarray, np.ndarray]:
        """The log-density at each draw, and whether a failed solve rejects that draw."""
        logp, broke = self._evaluate(draws)
        return np.where(np.isfinite(logp), logp, -np.inf), broke & ~np.isfinite(logp)


class Coordinates:
    """Maps draws to rows of the unconstrained space in which NUTS moves, and back.

    Discrete variables have no place in that space, and keep the values they had.
    """

    def __init__(self, model: pm.Model, variables: list[TensorVariable], draws: Draws) -> None:
        self._discrete = {rv.name: draws[rv.name] for rv in variables if "float" not in rv.dtype}
        continuous = [rv for rv in variables if rv.name not in self._discrete]
        free, jacobian = [], pt.zeros(())
        for rv in continuous:
            if (transform := model.rvs_to_transforms[rv]) is None:
                free.append(rv)
            else:
                free.append(transform.forward(rv, *rv.owner.inputs))
                term = transform.log_jac_det(model.rvs_to_values[rv], *rv.owner.inputs)
                jacobian += unlabelled(term).sum()
        blocks = batched(*with_inputs(model, free))(draws)
        self._shapes = {rv.name: x.shape[1:] for rv, x in zip(continuous, blocks, strict=True)}
        n_draws = len(next(iter(draws.values())))
        self.points = np.hstack([np.empty((n_draws, 0)), *(x.reshape(n_draws, -1) for x in blocks)])
        self._backward = batched(
            {rv.name: model.rvs_to_values[rv] for rv in variables},
            model.replace_rvs_by_values([jacobian, *continuous]),
        )

    @property
    def has_discrete(self) -> bool:
        return bool(self._discrete)

    def draws(self, points: np.ndarray, origins: np.ndarray) -> tuple[Draws, np.ndarray]:
        """The draws at `points` and the log-Jacobians; `origins` index the discrete values."""
        values, start = rows(self._discrete, origins), 0
        for name, shape in self._shapes.items():
            stop = start + int(np.prod(shape))
            values[name], start = points[:, start:stop].reshape(len(points), *shape), stop
        jacobian, *natural = self._backward(values)
        return values | dict(zip(self._shapes, natural, strict=True)), jacobian
