"""One posterior mean: chooses between direct quadrature and interpolants of the forward map."""

import numpy as np

from pymc_probnum.estimators.evaluations import Budget
from pymc_probnum.estimators.measurements import Likelihood
from pymc_probnum.estimators.sparse_grid.refinement import AdaptiveGrid, Decay
from pymc_probnum.estimators.stopping import Outcome, StopReason

from .criteria import RatioCriterion, Tolerances
from .density import Posterior
from .laplace_coordinates import LaplaceFrame
from .mode_search import search_exact
from .via_surrogate import PosteriorSurrogate

MILD = 1.0  # the largest coefficient of variation of a likelihood that is integrated directly
GROWTH = 3  # of each candidate's allowance, from one turn to the next
HOPELESS = 100  # a candidate's error over the best one's
LOCAL_WIDTH = 1.3  # in the Laplace approximation's standard deviations
DIRECT = "sparse grid on the prior"


def posterior_mean(
    budget: Budget, likelihood: Likelihood, tolerances: Tolerances, decay: Decay
) -> tuple[Outcome, str]:
    """The log evidence, less the likelihood's constant, and the means; and the method used."""
    exact, priors = Posterior.exact(budget, likelihood), budget.solves.priors
    run = AdaptiveGrid(budget, priors.rules, decay)

    def integrands(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        residuals, quantity = exact.split(values)
        return exact.log_likelihood(residuals)[:, None], quantity

    criterion = RatioCriterion(integrands, tolerances)
    allowance = min(budget.left, 100 + 10 * priors.dim**2)
    outcome = run.advance(criterion, allowance, give_up=lambda: criterion.cvs[0] > MILD)
    exhausted = budget.left < 8 * priors.dim and outcome.status is StopReason.OUT_OF_BUDGET
    if outcome.converged or exhausted:
        return outcome, DIRECT

    best = _race(PosteriorSurrogate(run, exact, None), budget, tolerances)
    outcome = best.integrate(tolerances)
    if outcome.status is StopReason.MEAN_NEAR_ZERO:
        # The tolerance came from a rough mean. Now there is a precise one.
        best.refine(tolerances, budget.left)
        outcome = best.integrate(tolerances)
    return outcome, best.method


def _race(whole: PosteriorSurrogate, budget: Budget, tolerances: Tolerances) -> PosteriorSurrogate:
    """Refine the interpolant over the prior and, if that is slow, one around the mode by turns."""
    dim = whole.exact.priors.dim
    allowance = 200 + 20 * dim + 2 * min(dim, 32) ** 2
    _take_turn(whole, budget, tolerances, allowance)
    if whole.converged:
        return whole
    local = _local(whole, budget)
    everyone = [whole] if local is None else [local, whole]
    candidates, stalled = everyone, False
    while not stalled:
        before = budget.left
        for candidate in candidates:
            if candidate.status is StopReason.OUT_OF_BUDGET:
                _take_turn(candidate, budget, tolerances, allowance)
                if candidate.converged:
                    return candidate
            if candidate is local and local.resolved and not whole.resolved:
                break
        least = min(candidate.error[0] for candidate in everyone)
        candidates = [each for each in candidates if each.error[0] <= HOPELESS * least]
        stalled, allowance = budget.left == before, GROWTH * allowance

    best = min(everyone, key=lambda candidate: (candidate.error[0], candidate.blown_up))
    if best.failure:
        raise best.failure
    if not best.resolved and not best.blown_up:
        status = best.status
        best.refine(tolerances, 0)
        best.status = status
        best.correct(tolerances, budget.left)
    return best


def _take_turn(
    candidate: PosteriorSurrogate, budget: Budget, tolerances: Tolerances, allowance: int
) -> None:
    if not candidate.resolved:
        candidate.resolve(min(allowance, budget.left // 2))
    if not candidate.resolved:
        return
    for_correction = budget.left // 3 if budget.left > 3000 else 0
    candidate.refine(tolerances, min(allowance, budget.left - for_correction))
    if candidate.converged:
        return
    if candidate.status is not StopReason.OUT_OF_BUDGET or budget.left < allowance:
        candidate.correct(tolerances, budget.left)
    elif not candidate.close:
        candidate.correct(tolerances, min(2 * allowance, budget.left))


def _local(whole: PosteriorSurrogate, budget: Budget) -> PosteriorSurrogate | None:
    """An interpolant around the mode, if there is only one and that promises to be cheaper."""
    priors, trusted = whole.exact.priors, whole.resolved and not whole.blown_up
    modes = whole.modes if trusted else search_exact(whole.exact, budget)
    # Along a ridge through many weak parameters, a local interpolant has no less to cover.
    enough = priors.dim / 4 if trusted else 1
    if len(modes) != 1 or len(modes[0].informed()) < enough or budget.left < 4 * priors.dim + 50:
        return None
    frame = LaplaceFrame(priors, modes[0], modes[0].informed(), LOCAL_WIDTH)
    run = AdaptiveGrid(lambda u: budget(frame.to_prior(u)[0]), frame.rules)
    return PosteriorSurrogate(run, whole.exact, frame)
