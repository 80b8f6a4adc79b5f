"""The log-density of a model, as it stands or with its forward models or its data changed."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.logprob import conditional_logp
from pymc.pytensorf import rewrite_pregrad
from pytensor.graph import Variable
from pytensor.tensor import TensorVariable

from pymc_probnum.forward import Solution, unlabelled

from .coordinates import Coordinates
from .evaluate import Draws, batched
from .minibatch import has_minibatch, over_all_batches
from .rewrite import free_parents, lowered, substituted, with_inputs
from .swap import Swap, has_inflation, nodes_of, swapped, without_inflation

type Terms = dict[Variable, TensorVariable]


def log_densities(
    model: pm.Model, swap: Swap | None = None, data: Mapping[Variable, Variable] | None = None
) -> Terms:
    """The elementwise log-density of each random variable and potential, with no Jacobians.

    Args:
        model: Any model. Its minibatches give way to the whole data.
        swap: If given, solver noise is switched off and the forward models are swapped. An
            `InflatedNormal` then has one term for all its entries.
        data: New values for observed variables.
    """
    keys = model.basic_RVs + model.potentials
    graphs = dict(zip(keys, keys if swap is None else without_inflation(keys), strict=True))
    data = {rv: model.rvs_to_values[rv] for rv in model.observed_RVs} | dict(data or {})
    # PyMC copies whatever it derives a density of, so stand-ins hold the variables' places.
    stand_ins = {rv: data.get(rv, rv).type() for rv in model.basic_RVs}
    values = {graphs[rv]: x for rv, x in stand_ins.items()}
    logps = [
        *conditional_logp(values, warn_rvs=False).values(),
        *substituted([graphs[x] for x in model.potentials], values),
    ]
    originals = {x: data.get(rv, rv) for rv, x in stand_ins.items()}
    logps = substituted(map(unlabelled, logps), originals)
    if swap is not None:
        logps = swapped(logps, swap, model.basic_RVs)
    terms = dict(zip(keys, logps, strict=True))
    for key, term in terms.items():
        if has_minibatch([term]):
            is_by_row = key in data and term.ndim > 0 and has_minibatch([data[key]])
            terms[key] = over_all_batches(model, term, is_by_row)
    return terms


def informed_variables(model: pm.Model, terms: Terms) -> list[Variable]:
    """The free variables that the data depend on. Imputed values and forecasts integrate to 1."""
    found: set[Variable] = set()
    fresh = model.observed_RVs + model.potentials
    while fresh:
        fresh = [rv for rv in free_parents(model, [terms[x] for x in fresh]) if rv not in found]
        found.update(fresh)
    return [rv for rv in model.free_RVs if rv in found]


def total(terms: Terms, keys: Sequence[Variable]) -> TensorVariable:
    return pt.sum([terms[key].sum() for key in keys])


def gradient_graph(
    coordinates: Coordinates, logp: TensorVariable, extras: Sequence[Variable]
) -> tuple[list[TensorVariable], list[TensorVariable]]:
    """From the vector and `extras`, to the vector's log-density and its gradient.

    `logp` is that of the variables on their own scales.
    """
    logp = coordinates.of_vector([logp])[0] + coordinates.log_jacobian
    inputs, (logp,) = with_inputs(coordinates.model, [coordinates.vector, *extras], [logp])
    with pytensor.config.change_flags(cxx=""):  # or folding a constant would compile C
        logp = rewrite_pregrad(lowered([logp])[0])
    return inputs, [logp, pt.grad(logp, inputs[0])]


def compile_gradient(
    coordinates: Coordinates, logp: TensorVariable, extras: Sequence[Variable], mode: Any
) -> Any:
    """`gradient_graph` as a function, which checks no input."""
    return compile_unchecked(*gradient_graph(coordinates, logp, extras), mode)


def compile_unchecked(inputs: list, outputs: list, mode: Any) -> Any:
    return pm.compile(inputs, outputs, mode=mode, trust_input=True, on_unused_input="ignore")


class BatchedDensity:
    """The log-posterior of the variables that the data depend on, at many draws.

    With `swap`, as for `log_densities`: the solver noise's own variables then drop out.
    """

    def __init__(self, model: pm.Model, swap: Swap | None = None) -> None:
        self.model, self.terms = model, log_densities(model, swap)
        self.variables = informed_variables(model, self.terms)
        self.logp = total(self.terms, self.variables + model.observed_RVs + model.potentials)
        self.marks = nodes_of(Solution, [self.logp], model.free_RVs)
        solved = [node.outputs[0] for node in self.marks]
        inflated = [rv for rv in self.variables + model.observed_RVs if has_inflation(model, rv)]
        solved += [self.terms[rv] for rv in inflated]
        failed = pt.any([np.array(False), *(~pt.isfinite(x).all() for x in solved)])
        # Outside the prior's support a solve may well fail, but that is not what rejects the draw.
        for rv in self.variables:
            failed &= ~pt.isinf(self.terms[rv].sum())
        self._evaluate = batched(model, [self.logp, failed], remote=swap is not None)

    def __call__(self, draws: Draws) -> tuple[np.ndarray, np.ndarray]:
        """The log-density at each draw, and whether a failed solve rejects that draw."""
        logp, failed = self._evaluate(draws)
        return np.where(np.isfinite(logp), logp, -np.inf), failed & ~np.isfinite(logp)
