"""The average of posterior means over the noise itself: the limit of `binned_mlmc`."""

from concurrent.futures import Executor
from itertools import product

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import roots_hermitenorm

from pymc_probnum.coercion import as_array
from pymc_probnum.estimators.evaluations import Budget
from pymc_probnum.estimators.measurements import Measurements
from pymc_probnum.estimators.posterior.criteria import with_evidence
from pymc_probnum.estimators.posterior.strategy import posterior_mean
from pymc_probnum.estimators.problem import InverseProblem
from pymc_probnum.estimators.results import Estimate, shaped, warn_if_missed
from pymc_probnum.estimators.sparse_grid.smolyak import MAX_EVALUATIONS
from pymc_probnum.estimators.stopping import NEAR_ZERO, Tolerance

MAX_NODES = 2000


def gauss_hermite_average(
    problem: InverseProblem,
    noise_free: ArrayLike,
    *,
    points: int | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    max_evaluations: int = MAX_EVALUATIONS,
    executor: Executor | None = None,
    progressbar: bool = False,
) -> Estimate:
    """What `binned_mlmc` tends to if the measurements are `noise_free` plus the problem's noise.

    The expectation over the noise is a tensor Gauss-Hermite rule with `points` nodes for each
    entry of a measurement (by default 96, 24 or 10 for one, two or three entries). A rule about two
    thirds that size gives its error. `max_evaluations` limits each node's posterior mean, and the
    other arguments are as in `InverseProblem.posterior_mean`.
    """
    if problem.noise.scales:
        raise ValueError(
            "gauss_hermite_average integrates over the noise, so its level must be known. Give "
            "sigma as a number, or simulate measurements and use monte_carlo_average."
        )
    tolerance, total = Tolerance.of(atol, rtol), Budget(problem.solves, max_evaluations, executor)
    shapes = total.shapes()
    centre = Measurements(as_array(noise_free, "noise_free")[None], None, problem.noise, shapes[0])
    size = centre.outputs
    points = {1: 96, 2: 24}.get(size, 10) if points is None else points
    if points < 2 or points**size > MAX_NODES:
        raise ValueError(
            f"{points} points for each of {size} entries is not between 2 and {MAX_NODES} nodes in "
            "all. For larger measurements, simulate many and use monte_carlo_average."
        )
    sums = []
    with total.progress(progressbar):
        # Two even rules would agree on a jump near the centre, and both be wrong.
        for count in (points, points - 2 * (points // 6) - 1):
            nodes, weights = (np.array(list(product(a, repeat=size))) for a in _hermite(count))
            weights = weights.prod(axis=1)
            # A node of weight w gets the tolerance over 3 sqrt(w) sum(sqrt(w)): a third in all.
            shares = np.sqrt(weights) * np.sqrt(weights).sum() * 3
            data, parts = centre.with_noise(np.zeros(len(nodes), int), nodes), []
            for i in np.flatnonzero(weights > 1e-17):
                own_atol = None if atol is None else atol / shares[i]
                own = with_evidence(Tolerance(own_atol, min(tolerance.rtol / shares[i], 0.01)))
                total.left = int(max_evaluations)
                outcome = posterior_mean(total, data.joint(i[None]), own, problem.decay)[0]
                parts.append(weights[i] * np.array([*outcome[:2], np.abs(outcome.value)])[:, 1:])
            sums.append(np.sum(parts, axis=0))
    value, error, typical = sums[0]
    error = error + np.abs(value - sums[1][0])
    # Without `atol`, an average that cancels is judged against the mean size of its terms.
    converged = bool((error <= tolerance(value, typical / NEAR_ZERO)).all())
    message = "" if converged else "raise points, or max_evaluations for the posterior means"
    value, error = shaped(value, shapes[-1]), shaped(error, shapes[-1])
    result = Estimate(value, error, total.evaluations, converged, message)
    warn_if_missed(result)
    return result


def _hermite(count: int) -> tuple[np.ndarray, np.ndarray]:
    nodes, weights = roots_hermitenorm(count)
    return nodes, weights / weights.sum()
