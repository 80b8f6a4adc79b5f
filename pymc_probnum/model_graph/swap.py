"""Finds and swaps a model's forward models, and evaluates its graphs at posterior draws.

Graphs here are functions of the model's free variables on their own scales. Those are matched by
name, because swapping a part of a graph clones everything downstream of it.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph import Variable, ancestors, graph_replace
from pytensor.graph.traversal import toposort, walk
from pytensor.tensor import TensorVariable

from pymc_probnum.distributions import InflatedNormalRV
from pymc_probnum.forward import ForwardModel, Solution, solutions

type Swap = Callable[[ForwardModel], ForwardModel]


def inflated_variables(model: pm.Model) -> list[TensorVariable]:
    """The model's `InflatedNormal` variables; each has its `.owner.op.observation`."""
    return [rv for rv in model.basic_RVs if isinstance(rv.owner.op, InflatedNormalRV)]


def forward_models(model: pm.Model) -> list[ForwardModel]:
    """The forward models on which the model's density depends, however they are used."""
    marked = [var.owner.op.forward for var in solutions(model.basic_RVs + model.potentials)]
    inflated = [rv.owner.op.observation.forward for rv in inflated_variables(model)]
    return list(dict.fromkeys(marked + inflated))


def reconnected(new: Any, old: TensorVariable) -> Any:
    """`new`, a tensor or a list of them, reading its named variables from `old`'s graph.

    A forward model keeps the variables it was built from, but `pm.do` and the like copy a model.
    """
    current = {var.name: var for var in ancestors(old.owner.inputs) if var.name is not None}
    outputs = new if isinstance(new, list) else [new]
    nearest = walk(outputs, lambda var: var.owner.inputs if var.owner and not var.name else None)
    stale = {var: current[var.name] for var in nearest if current.get(var.name, var) is not var}
    return graph_replace(new, stale) if stale else new


def swapped(outputs: Sequence[TensorVariable], swap: Swap) -> list[TensorVariable]:
    """`outputs`, with each forward model replaced by the noise-free solution of `swap(forward)`.

    An `InflatedNormal` becomes a plain normal variable of the same name.
    """
    replacements: dict[Variable, Variable] = {}
    for node in toposort(outputs):
        if isinstance(node.op, Solution):
            old, new = node.outputs[0], swap(node.op.forward).solve()
        elif isinstance(node.op, InflatedNormalRV):
            old, seen = node.default_output(), node.op.observation
            forward = swap(seen.forward)
            mean = forward.measured(forward.solve(), seen.observe)
            new = pm.Normal.dist(mean, seen.sigma)
        else:
            continue
        new = reconnected(new, old)
        # One forward model may take another's solution as an argument.
        new = graph_replace(new, replacements, strict=False) if replacements else new
        new.name = old.name
        replacements[old] = new
    return graph_replace(list(outputs), replacements, strict=False)


def log_densities(model: pm.Model, swap: Swap | None = None) -> dict[str, TensorVariable]:
    """The elementwise log-density of each random variable and potential, by name.

    With `swap`, solver noise is switched off and the forward models are swapped.
    """
    variables = model.basic_RVs + model.potentials
    current = variables if swap is None else swapped(variables, swap)
    terms, names = {}, {rv.name for rv in model.basic_RVs}
    for original, var in zip(variables, current, strict=True):
        if original in model.potentials:
            terms[original.name] = var
            continue
        is_observed = original in model.observed_RVs
        value = model.rvs_to_values[original] if is_observed else original
        stand_in = value.type()
        # Deriving a density may rewrite the variables above it, and lose their names.
        above = [x for x in ancestors(var.owner.inputs) if x.name in names]
        alone = graph_replace(var, {x: x.type(name=x.name) for x in above}, strict=False)
        term = pm.logp(alone, stand_in, warn_rvs=False)
        if is_observed and not isinstance(original.owner.op, type(var.owner.op)):
            gaps = pt.isnan(stand_in)
            term = graph_replace(term, {stand_in: pt.switch(gaps, 0.0, stand_in)})
            term = pt.switch(gaps, 0.0, term)
        terms[original.name] = graph_replace(term, {stand_in: value}, strict=False)
    return terms


def with_inputs(
    model: pm.Model, outputs: Sequence[TensorVariable]
) -> tuple[dict[str, TensorVariable], list[TensorVariable]]:
    """An input for each free variable that `outputs` read, and `outputs` in terms of those."""
    free = {rv.name: rv for rv in model.free_RVs}

    def parents(var: Variable) -> Any:
        return None if var.name in free or var.owner is None else var.owner.inputs

    reached = [var for var in walk(outputs, parents) if var.name in free]
    inputs = {var.name: free[var.name].type(name=var.name) for var in reached}
    replacements = {var: inputs[var.name] for var in reached}
    observed = {rv.name: model.rvs_to_values[rv] for rv in model.observed_RVs}
    for var in ancestors(outputs, blockers=reached):
        if var.name in observed and var is not observed[var.name]:
            replacements[var] = observed[var.name]
    # The copy lets an output be a free variable itself.
    return inputs, graph_replace([out.copy() for out in outputs], replacements, strict=False)


def posterior_of(idata: Any) -> xr.Dataset:
    """The draws in a fit's `posterior` group, or in a Dataset that is given itself."""
    if isinstance(idata, xr.Dataset):
        return idata
    if not isinstance(idata, xr.DataTree):
        raise TypeError(f"`idata` is a {type(idata).__name__}; pass what pm.sample returned.")
    if "posterior" in idata.children:
        return idata["posterior"].to_dataset()
    if {"chain", "draw"} <= set(idata.dims):
        return idata.to_dataset()
    raise ValueError(f"`idata` has no posterior group, only {list(idata.children)}.")


def at_draws(
    model: pm.Model,
    outputs: Mapping[str, TensorVariable],
    idata: Any,
    *,
    random_seed: Any = None,
    mode: Any = None,
) -> dict[str, np.ndarray]:
    """Each output at each posterior draw, with leading axes (chain, draw). Compiles once."""
    posterior = posterior_of(idata)
    inputs, graphs = with_inputs(model, list(outputs.values()))
    if missing := sorted(set(inputs) - set(posterior.data_vars)):
        raise ValueError(
            f"The posterior has no draws of {', '.join(missing)}. Pass the model that was "
            "sampled, and leave no free variable out of `var_names`."
        )
    seed = int(np.random.default_rng(random_seed).integers(2**31))
    function = pm.compile(list(inputs.values()), graphs, random_seed=seed, mode=mode)
    columns = [
        posterior[name].transpose("chain", "draw", ...).to_numpy().astype(var.dtype)
        for name, var in inputs.items()
    ]
    shape = (posterior.sizes["chain"], posterior.sizes["draw"])
    results: list[np.ndarray] = []
    for index in np.ndindex(shape):
        values = function(*(column[(*index, ...)] for column in columns))
        results = results or [np.empty(shape + value.shape, value.dtype) for value in values]
        for result, value in zip(results, values, strict=True):
            result[index] = value
    return dict(zip(outputs, results, strict=True))
