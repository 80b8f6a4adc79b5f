"""Graphs of a model's free variables, as NumPy functions of many draws."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.logprob.utils import local_check_parameter_to_ninf_switch
from pymc.pytensorf import rvs_in_graph
from pytensor.gradient import grad
from pytensor.graph import FunctionGraph, Variable, ancestors, rewrite_graph, vectorize_graph
from pytensor.graph.rewriting.basic import MergeOptimizer, in2out

from pymc_probnum.black_box import has_black_box
from pymc_probnum.forward import unlabelled
from pymc_probnum.inputs import INTERPRETED
from pymc_probnum.workers import PerThread, current_executor, require_time

from .rewrite import free_parents, lowered, with_inputs

type Draws = dict[Variable, np.ndarray]  # each with one row for each draw
type OfDraws = Callable[[Draws], list[np.ndarray]]

_BATCH = 64  # bounds the memory of a large mesh's intermediate results
_CACHED_ENTRIES = 400_000  # a batch whose arrays outgrow the processor's cache is slower
_REMOTE_BATCH = 4  # so that a few draws still keep several workers busy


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
    return _row_by_row(function, variables)


def _row_by_row(
    function: Callable[..., list[np.ndarray]], variables: Sequence[Variable]
) -> Callable[[Draws, int], list[np.ndarray]]:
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
    *,
    remote: bool = False,
) -> OfDraws:
    """A function of draws, of the free variables and `extras`, that is quick to make and to run.

    It suits a graph with no randomness, which NumPy evaluates for `batch_size` draws at a time.
    With `remote`, it hands them to the executor of any `solving_on` block in which it is called,
    and stops between batches at the end of any `solving_until` block.
    """
    variables = [*free_parents(model, outputs), *extras]
    inputs, graphs = _interpretable(model, variables, outputs)
    stacks = [pt.tensor(dtype=x.dtype, shape=(None, *x.type.shape)) for x in inputs]
    try:
        stacked = vectorize_graph(graphs, dict(zip(inputs, stacks, strict=True)))
    except NotImplementedError:  # as for a sparse matrix in a user's simulator
        each = one_by_one(model, outputs, extras)
        return lambda draws: each(draws, count(draws))
    function = pytensor.function(stacks, stacked, mode=INTERPRETED, on_unused_input="ignore")
    of_batch = PerThread(partial(_of_batch, function, [x.ndim for x in graphs]))
    largest = max(
        (math.prod(n or 1 for n in _static_shape(x)) for x in ancestors(graphs)), default=1
    )
    batch_size = min(batch_size, _CACHED_ENTRIES // max(largest, 1) + 1)
    remote = remote and not has_black_box(graphs)  # which sends its own solves, and remembers them

    def evaluate(draws: Draws) -> list[np.ndarray]:
        executor, n_draws = current_executor() if remote else None, count(draws)
        size = _REMOTE_BATCH if executor else batch_size
        columns, starts = [draws[x].astype(x.dtype) for x in variables], range(0, n_draws, size)
        parts = (executor.map if executor else map)(
            of_batch,
            [min(size, n_draws - start) for start in starts],
            *([column[start : start + size] for start in starts] for column in columns),
        )
        results = []
        for part in parts:
            results.append(part)
            if remote:
                require_time()
        return [np.concatenate(pieces) for pieces in zip(*results, strict=True)]

    return evaluate


def _static_shape(var: Variable) -> tuple[int | None, ...]:
    return getattr(var.type, "shape", ())


def _of_batch(function: Any, ndims: list[int], size: int, *columns: np.ndarray) -> list[np.ndarray]:
    with np.errstate(all="ignore"):
        results = zip(function(*columns), ndims, strict=True)
    # An output that depends on no input has no axis for the draws.
    return [np.broadcast_to(x, (size, *x.shape[x.ndim - ndim :])) for x, ndim in results]


def with_gradient(model: pm.Model, scalar: Variable, vector: Variable) -> OfDraws:
    """A function from draws, of `vector` and the free variables, to `scalar` and its gradient.

    It is interpreted, a draw at a time, and calls the same ODE kernels as a sampler does. Where the
    gradient is not finite it tries again after a sampler's rewrites, which cancel many a 0 / 0.
    """
    variables = [*free_parents(model, [scalar]), vector]
    inputs, (scalar,) = _interpretable(model, variables, [scalar])
    outputs = [scalar, grad(scalar, inputs[-1], disconnected_inputs="ignore")]
    outputs = rewrite_graph(outputs, include=("merge", "ode_gradients"), clone=True)
    function = pytensor.function(inputs, outputs, mode=INTERPRETED, on_unused_input="ignore")

    @cache
    def rewritten() -> Callable[..., list[np.ndarray]]:
        stable = rewrite_graph(scalar, include=("canonicalize", "stabilize"), clone=True)
        outputs = [stable, grad(stable, inputs[-1], disconnected_inputs="ignore")]
        mode = INTERPRETED.clone(optimizer="fast_run").excluding("fusion", "inplace")
        return pytensor.function(inputs, outputs, mode=mode, on_unused_input="ignore")

    def evaluate(*values: np.ndarray) -> list[np.ndarray]:
        value, gradient = function(*values)
        is_lost = np.isfinite(value) and not np.isfinite(gradient).all()
        return rewritten()(*values) if is_lost else [value, gradient]

    each = _row_by_row(evaluate, variables)
    return lambda draws: each(draws, count(draws))


def _interpretable(
    model: pm.Model, variables: Sequence[Variable], outputs: Sequence[Variable]
) -> tuple[list[Variable], list[Variable]]:
    """An input for each variable, and graphs of those that need no further rewriting."""
    inputs, graphs = with_inputs(model, variables, outputs)
    if strangers := rvs_in_graph(graphs):
        raise ValueError(
            f"The model reads random variables that are not its own: {list(strangers)}. Pass the "
            "whole model, and build any forward model of your own from its variables."
        )
    graph = FunctionGraph(outputs=lowered(graphs), clone=False)
    in2out(local_check_parameter_to_ninf_switch).rewrite(graph)
    MergeOptimizer().rewrite(graph)
    return inputs, graph.outputs
