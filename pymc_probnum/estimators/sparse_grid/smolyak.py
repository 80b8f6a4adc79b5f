"""Expectations under a product of priors, by dimension-adaptive Smolyak quadrature."""

from collections.abc import Iterable
from concurrent.futures import Executor
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pymc_probnum.estimators.evaluations import BatchFunction, Budget, SolveCache
from pymc_probnum.estimators.priors import Priors
from pymc_probnum.estimators.results import Integral, shaped, warn_if_missed
from pymc_probnum.estimators.stopping import Tolerance

from .criteria import IntegralCriterion
from .probes import PROBES
from .refinement import AdaptiveGrid, Decay, checked_decay

MAX_EVALUATIONS = 100_000


def smolyak(
    f: BatchFunction,
    priors: Iterable[Any],
    *,
    atol: float | None = None,
    rtol: float | None = None,
    max_evaluations: int = MAX_EVALUATIONS,
    decay: ArrayLike | str | None = None,
    executor: Executor | None = None,
    progressbar: bool = False,
) -> Integral:
    """Compute E[f(x)] for independent random parameters, on an adaptive sparse grid.

    For a smooth `f` whose parameters differ in influence, the error falls at a rate that does not
    depend on their number. A run takes at least `2 * dim + 17` evaluations unless `decay` is given.
    If `f` raises or the run is interrupted, the exception's `resume()` goes on from the values
    found so far.

    Args:
        f: Maps points of shape `(n, dim)` to values of shape `(n, ...)`.
        priors: One frozen continuous `scipy.stats` distribution for each parameter.
        atol: Absolute tolerance. Each output must meet `max(atol, rtol * abs(value))`.
        rtol: Relative tolerance; 1e-6 if neither is given. Without `atol`, a value that
            cancels to below a thousandth of the spread of `f` is judged as if it were that large.
        max_evaluations: The most points to evaluate.
        decay: The relative influence of each parameter, if known, or `"ordered"` if only known
            to fall. Dimensions are then opened one at a time, as needed.
        executor: Any `concurrent.futures` executor, to evaluate points in parallel.
        progressbar: Show the evaluations as they are made.

    Returns:
        The result. Its `refine(rtol=...)` continues the run.
    """
    solves = SolveCache({"f": f}, Priors(priors))
    return _integrate(
        solves,
        checked_decay(decay, solves.priors.dim),
        atol=atol,
        rtol=rtol,
        max_evaluations=max_evaluations,
        executor=executor,
        progressbar=progressbar,
    )


def _integrate(
    solves: SolveCache,
    decay: Decay,
    *,
    atol: float | None = None,
    rtol: float | None = None,
    max_evaluations: int = MAX_EVALUATIONS,
    executor: Executor | None,
    progressbar: bool,
) -> Integral:
    criterion, budget = (
        IntegralCriterion(Tolerance.of(atol, rtol)),
        Budget(solves, max_evaluations, executor),
    )
    again = partial(_integrate, solves, decay, executor=executor, progressbar=progressbar)
    try:
        with budget.progress(progressbar):
            run = AdaptiveGrid(budget, solves.priors.rules, decay)
            if budget.left > 4 * PROBES:
                run.probe()  # first, so that they also check a run that the budget stops
            outcome = run.advance(criterion, budget.left)
    except BaseException as error:
        vars(error)["resume"] = partial(
            again, atol=atol, rtol=rtol, max_evaluations=max_evaluations
        )
        if solves.count:
            error.add_note("The values found so far are kept: this exception's resume() goes on.")
        raise

    def refine(**changes: Any) -> Integral:
        same: dict[str, Any] = {"max_evaluations": max(max_evaluations, MAX_EVALUATIONS)}
        if "atol" not in changes and "rtol" not in changes:
            same |= {"atol": atol, "rtol": rtol}
        return again(**same | changes)

    # Until such a run converges, most of the integral may lie beyond its nodes.
    errors = np.where(criterion.is_long_tailed & (not outcome.converged), np.inf, outcome.error)
    result = Integral(
        value=shaped(outcome.value, solves.shapes[0]),
        error=shaped(errors, solves.shapes[0]),
        evaluations=solves.count,
        converged=outcome.converged,
        message=outcome.status.value,
        refine=refine,
    )
    warn_if_missed(result, stacklevel=4)
    return result
