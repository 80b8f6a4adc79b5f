"""Graphs of a model's free variables, as NumPy functions of many draws."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.logprob.utils import local_check_parameter_to_ninf_switch
from pymc.pytensorf import rvs_in_graph
from pytensor.graph import FunctionGraph, Variable, vectorize_graph
from pytensor.graph.rewriting.basic import MergeOptimizer, in2out

from pymc_probnum.forward import unlabelled
from pymc_probnum.inputs import INTERPRETED

from .rewrite import free_parents, lowered, with_inputs

type Draws = dict[Variable, np.ndarray]  # each with one row for each draw
type OfDraws = Callable[[Draws], list[np.ndarray]]

_BATCH = 64  # bounds the memory of a large mesh's intermediate results


def rows(draws: Draws, which: Any) -> Draws:
    return {var: values[which] for var, values in draws.items()}


def count(draws: Draws) -> int:
    return len(next(iter(draws.values())))


def sampler(
    outputs: Sequence[Variable], rng: np.random.Generator
) -> Callable[[], list[np.ndarray]]:
    """A function that draws `outputs`, and every random variable above them."""
    seed = int(rng.integers(2**31))
    return pm.compile([], [*map(unlabelled, outputs)], random_seed=seed, mode=INTERPRETED)


def one_by_one(
    model: pm.Model,
    outputs: Sequence[Variable],
    extras: Sequence[Variable] = (),
    *,
    random_seed: Any = 0,
    mode: Any = INTERPRETED,
) -> Callable[[Draws, int], list[np.ndarray]]:
    """A function of draws, of the free variables and `extras`, and of their number.

    It suits any graph. Random variables that are not the model's are drawn anew each time.
    """
    variables = [*free_parents(model, outputs), *extras]
    inputs, graphs = with_inputs(model, variables, outputs)
    seed = int(np.random.default_rng(random_seed).integers(2**31))
    function = pm.compile(inputs, graphs, random_seed=seed, mode=mode, on_unused_input="ignore")

    def evaluate(draws: Draws, n_draws: int) -> list[np.ndarray]:
        columns = [draws[x].astype(x.dtype) for x in variables]
        results: list[np.ndarray] = []
        for i in range(n_draws):
            with np.errstate(all="ignore"):
                values = function(*(column[i, ...] for column in columns))
            results = results or [np.empty((n_draws, *x.shape), x.dtype) for x in values]
            for result, value in zip(results, values, strict=True):
                result[i] = value
        return results

    return evaluate


def batched(
    model: pm.Model,
    outputs: Sequence[Variable],
    extras: Sequence[Variable] = (),
    batch_size: int = _BATCH,
) -> OfDraws:
    """A function of draws, of the free variables and `extras`, that is quick to make and to run.

    It suits a graph with no randomness, which NumPy evaluates for `batch_size` draws at a time.
    """
    variables = [*free_parents(model, outputs), *extras]
    inputs, graphs = with_inputs(model, variables, outputs)
    if strangers := rvs_in_graph(graphs):
        raise ValueError(
            f"The model reads random variables that are not its own: {list(strangers)}. Pass the "
            "whole model, and build any forward model of your own from its variables."
        )
    graph = FunctionGraph(outputs=lowered(graphs), clone=False)
    in2out(local_check_parameter_to_ninf_switch).rewrite(graph)
    MergeOptimizer().rewrite(graph)
    stacks = [pt.tensor(dtype=x.dtype, shape=(None, *x.type.shape)) for x in inputs]
    try:
        stacked = vectorize_graph(graph.outputs, dict(zip(inputs, stacks, strict=True)))
    except NotImplementedError:  # as for a sparse matrix in a user's simulator
        each = one_by_one(model, outputs, extras)
        return lambda draws: each(draws, count(draws))
    function = pytensor.function(stacks, stacked, mode=INTERPRETED, on_unused_input="ignore")
    ndims = [x.ndim for x in graphs]

    def evaluate(draws: Draws) -> list[np.ndarray]:
        columns, parts = [draws[x].astype(x.dtype) for x in variables], []
        for start in range(0, count(draws), batch_size):
            with np.errstate(all="ignore"):
                results = function(*(column[start : start + batch_size] for column in columns))
            size = min(batch_size, count(draws) - start)
            # An output that depends on no input has no axis for the draws.
            shapes = [x.shape[x.ndim - ndim :] for x, ndim in zip(results, ndims, strict=True)]
            pairs = zip(results, shapes, strict=True)
            parts.append([np.broadcast_to(x, (size, *shape)) for x, shape in pairs])
        return [np.concatenate(pieces) for pieces in zip(*parts, strict=True)]

    return evaluate
