"""One call from a model with any discretisation to the posterior of its equations."""

import logging
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pymc as pm
import xarray as xr
from pymc.util import get_random_generator
from pytensor.graph import Variable

from pymc_probnum.forward import Solution
from pymc_probnum.inputs import INTERPRETED
from pymc_probnum.model_graph.labels import axes_of
from pymc_probnum.model_graph.posterior import at_posterior
from pymc_probnum.model_graph.stochastic import refuse_diffusion
from pymc_probnum.model_graph.swap import is_randomised, nodes_of
from pymc_probnum.provenance import signed
from pymc_probnum.workers import OutOfTimeError, solving_on, solving_until

from .outputs import correct_deterministics
from .predictions import remember_exact
from .preparation import learnt_marks, prepared, unrefinable
from .progress import Progress
from .search import JudgedFit, PosteriorSearch
from .space import PointLayout

_log = logging.getLogger("pymc.probnum")
# A call that did not finish leaves its seed, so that the next asks a black box for the same solves.
_unfinished: WeakKeyDictionary[pm.Model, int] = WeakKeyDictionary()


def sample(
    draws: int = 1000,
    *,
    model: pm.Model | None = None,
    max_seconds: float | None = None,
    executor: Executor | None = None,
    random_seed: Any = None,
    **keywords: Any,
) -> xr.DataTree:
    """Sample the posterior of the equation itself, whatever discretisation the model has.

    It finds the modes, and compares the model's solver with a converged one. If the error matters,
    an ODE gets a better solver. A mesh or a `Simulator` keeps its own, and the error is learnt
    from a few accurate solves; it is refined only if that is not enough. The draws are then
    checked as by `check_solver`, and all this is repeated until no mean is off by 0.2 sd, and no
    sd by 20%. Separate modes are sampled one by one, and weighted by their masses.

    The model is left as it is. Given the result, `pm.sample_posterior_predictive`,
    `pm.compute_log_likelihood` and `pm.compute_deterministics` use a converged solver.

    A model with `InflatedNormal` or `RandomSolution` is sampled as it is written, and then checked.
    So is one for which you pass a `step`, since that has the model's solver compiled into it.

    Args:
        draws: In each chain.
        model: By default the model in context.
        max_seconds: A budget. When it ends, the draws so far come back as not reliable. Compiling
            cannot be cut short, nor can a sampler that you choose instead of nutpie.
        executor: Where accurate solves run, such as Dask's `client.get_executor()`.
        random_seed: Fixes the result, unless the budget ends first.
        **keywords: As for `pm.sample`. `progressbar=False` also silences the lines of progress,
            and `initvals` are one more place from which to look for modes.

    Returns:
        What `pm.sample` would. Its `attrs` hold `reliable` (1 or 0), the `verdict`, and the
        `solver` that was used.
    """
    _require_arguments(draws, model := pm.modelcontext(model), keywords)
    refuse_diffusion(model, "pmp.sample")
    keywords = {name: x for name, x in keywords.items() if x is not None}
    is_shown = bool(keywords.get("progressbar", True)) and not keywords.get("quiet")
    progress = Progress(max_seconds, is_shown=is_shown)
    names, initvals = keywords.pop("var_names", None), keywords.pop("initvals", None)
    wanted = [x for x in model.deterministics if names is None or x.name in names]
    as_written = "step" in keywords or is_randomised(model)
    coarse = [] if as_written else unrefinable(model, wanted)
    space = PointLayout(
        prepared(model, [x for x in wanted if x not in coarse], initvals, as_written)
    )
    learnt = None if as_written else learnt_marks(space.model)
    if random_seed is None:
        random_seed = _unfinished.setdefault(model, int(np.random.default_rng().integers(2**63)))
    with solving_on(executor), solving_until(lambda: progress.is_over):
        search = PosteriorSearch(
            space, learnt, keywords, progress, get_random_generator(random_seed)
        )
        outcome = search.run(int(draws))
        solved = [
            x for x in space.model.deterministics if nodes_of(Solution, [x], space.model.basic_RVs)
        ]
        if solved and not as_written and outcome.cause != "budget":
            progress.say("Checking the Deterministics.")
            try:
                correct_deterministics(outcome.fit, space, search.reference, solved)
            except OutOfTimeError:
                outcome = replace(outcome, cause="budget")
    if outcome.cause != "budget":
        _unfinished.pop(model, None)
    _add_as_written(outcome.fit, model, coarse)
    remember_exact(model)
    free = [rv.name for rv in model.free_RVs]
    outcome.fit["posterior"] = signed(outcome.fit["posterior"].to_dataset(), free)
    return _recorded(outcome, progress, names)


def _require_arguments(draws: Any, model: Any, keywords: Mapping[str, Any]) -> None:
    if not isinstance(model, pm.Model):
        raise TypeError(f"`model` is a {type(model).__name__}, but must be a pm.Model.")
    if not isinstance(draws, int | np.integer) or draws < 1:
        raise ValueError(
            f"`draws` is {draws!r}, but must be a whole number from 1. Give a model as `model=`."
        )
    if not model.free_RVs:
        raise ValueError("The model has no free variable, so there is nothing to sample.")
    if keywords.get("return_inferencedata") is False:
        raise ValueError("The verdict needs a DataTree, so leave `return_inferencedata` out.")
    if unknown := {*(keywords.get("var_names") or ())} - {*model.named_vars}:
        raise ValueError(f"`var_names` has {sorted(unknown)}, but the model has no such variable.")


def _add_as_written(fit: xr.DataTree, model: pm.Model, variables: Sequence[Variable]) -> None:
    if not variables:
        return
    warnings.warn(
        f"{', '.join(x.name for x in variables)} did not come from solve(), and cannot be refined: "
        "the draws are those of the model's own solver, at the accurate parameters.",
        stacklevel=3,
    )
    drawn = at_posterior(model, variables, fit, mode=INTERPRETED)
    for var, values in zip(variables, drawn, strict=True):
        dims, coords = axes_of(model, var, var.ndim)
        array = xr.DataArray(values, coords, ("chain", "draw", *dims))
        fit["posterior"] = fit["posterior"].to_dataset().assign({var.name: array})


def _recorded(outcome: JudgedFit, progress: Progress, names: Any) -> xr.DataTree:
    fit, verdict = outcome.fit, outcome.verdict
    if outcome.cause == "budget":
        verdict = _out_of_time(progress, fit)
    if names is not None:
        unwanted = [name for name in fit["posterior"].data_vars if name not in names]
        fit["posterior"] = fit["posterior"].to_dataset().drop_vars(unwanted)
    solver = outcome.level.description + (", with its error learnt" if outcome.level.solves else "")
    record = {"reliable": int(outcome.cause is None), "verdict": verdict, "solver": solver}
    fit.attrs |= record
    fit["posterior"].attrs |= record  # which is often passed on alone
    if progress.is_shown:
        progress.say(verdict)
    elif outcome.cause:
        _log.warning(verdict)
    return fit


def _out_of_time(progress: Progress, fit: xr.DataTree) -> str:
    sizes = fit["posterior"].sizes
    cause = f"The budget of {progress.max_seconds:g} s ended"
    advice = "Raise `max_seconds`."
    if progress.was_interrupted:
        cause, advice = "The run was interrupted", "Run it again."
    return (
        f"Not reliable. {cause} before a fit had passed the check. These are the latest "
        f"{sizes['chain'] * sizes['draw']} draws, which may be far from the posterior. {advice}"
    )
