"""Gives PyMC's own functions a converged solver when they compute from an exact posterior.

Those draws are right for the equation, so with the model's coarse solver they would predict worse
than the coarse solver's own. `forward.py` calls this while PyMC compiles such a function.
"""

import math
import warnings

import numpy as np
import pymc as pm
from pytensor.graph import FunctionGraph

from pymc_probnum.callers import Reading, exactly_fitted
from pymc_probnum.diagnostics.solver_check import Reference
from pymc_probnum.forward import Solution, unlabelled
from pymc_probnum.inputs import current_shape
from pymc_probnum.model_graph.evaluate import Draws, sampler
from pymc_probnum.model_graph.labels import in_order
from pymc_probnum.model_graph.rewrite import substituted
from pymc_probnum.model_graph.swap import is_randomised, nodes_of, solution_by

from .outputs import converged_swap
from .preparation import outermost_marks, unrefinable

_DRAWS = 12


def remember_exact(model: pm.Model) -> None:
    """From now on, draws of this model that do not say where they are from count as exact."""
    variables = model.basic_RVs + model.potentials + model.deterministics
    exactly_fitted.update(node.op.forward for node in nodes_of(Solution, variables))


def refine_solutions(graph: FunctionGraph, reading: Reading) -> None:
    model = reading.model
    if is_randomised(model):  # its noise already stands for the solver's error
        return
    nodes = [node for node in graph.toposort() if isinstance(node.op, Solution)]
    variables = model.basic_RVs + model.potentials + model.deterministics
    skipped = unrefinable(model, model.deterministics)
    marks = outermost_marks([var for var in variables if var not in skipped])
    marks = [mark for mark in marks if any(mark.op is node.op for node in nodes)]
    if not marks:
        return
    remember_exact(model)
    if reading.is_guess:
        warnings.warn(
            "These draws do not say which sampler made them. The model was fitted by pmp.sample, "
            "so a converged solver is used. For the model's own, pass what pm.sample returned.",
            stacklevel=2,
        )
    solutions = [mark.outputs[0] for mark in marks]
    swap = converged_swap(model, Reference(model), solutions, _some_draws(reading))
    for node in nodes:
        is_outermost = any(node.op is mark.op for mark in marks)
        if is_outermost and swap(node.op.forward) is not node.op.forward:
            graph.replace(node.outputs[0], solution_by(swap, node), reason="converged solver")


def _some_draws(reading: Reading) -> Draws:
    """A few of the fit's. A variable that it lacks, such as a new subject's, is drawn anew."""
    model, dims = reading.model, reading.sample_dims
    posterior = in_order(reading.posterior, model.coords)
    n_draws = math.prod(posterior.sizes[dim] for dim in dims)
    picked, draws = np.linspace(0, n_draws - 1, _DRAWS).astype(int), {}
    for rv in model.free_RVs:
        if rv.name in posterior:
            values = posterior[rv.name].transpose(*dims, ...).to_numpy()
            if values.shape[len(dims) :] == current_shape(unlabelled(rv)):
                draws[rv] = values.reshape(n_draws, *values.shape[len(dims) :])[picked]
    return draws | _drawn_given(model, draws)


def _drawn_given(model: pm.Model, draws: Draws) -> Draws:
    if not (missing := [rv for rv in model.free_RVs if rv not in draws]):
        return {}
    first = {rv: rv.type.filter_variable(x[0].astype(rv.dtype)) for rv, x in draws.items()}
    draw = sampler(substituted(missing, first), np.random.default_rng(0))
    return dict(
        zip(missing, map(np.array, zip(*(draw() for _ in range(_DRAWS)), strict=True)), strict=True)
    )
