"""One posterior mean: chooses between direct quadrature and interpolants of the forward map."""

import numpy as np

from pymc_probnum.estimators.evaluations import Budget
from pymc_probnum.estimators.likelihood import Likelihood
from pymc_probnum.estimators.sparse_grid.criteria import cancellation
from pymc_probnum.estimators.sparse_grid.refinement import AdaptiveGrid, Decay
from pymc_probnum.estimators.stopping import Approximation, StopReason

from .criteria import RatioCriterion, Tolerances
from .density import Posterior
from .mode_search import EXACT_POOL, HINTS, search_beyond, search_exact, unusable
from .patch import LocalPatch, Patch
from .qmc_importance import MAX_PROPOSAL_MODES, UNKNOWN_EVIDENCE, prior_draws
from .via_surrogate import PosteriorSurrogate

MILD = 1.0  # the largest coefficient of variation of a likelihood that is integrated directly
GROWTH = 3  # of an interpolant's allowance, from one turn to the next
DIRECT = "sparse grid on the prior"


def posterior_mean(
    budget: Budget, likelihood: Likelihood, tolerances: Tolerances, decay: Decay
) -> tuple[Approximation, str]:
    """The log evidence, less the likelihood's constant, and the means; and the method used."""
    exact = Posterior.exact(budget, likelihood)
    run = AdaptiveGrid(budget, exact.priors.rules, decay)
    outcome, method = _directly(run, exact, budget, tolerances), DIRECT
    if outcome is None:
        whole = PosteriorSurrogate(exact, [Patch(run, exact.split)])
        best = _interpolate(whole, budget, tolerances)
        outcome, method = best.integrate(tolerances), best.method
        if outcome.status is StopReason.MEAN_NEAR_ZERO:
            # The tolerance came from a rough mean. Now there is a precise one.
            best.refine(tolerances, budget.left)
            outcome = best.integrate(tolerances)
        if reason := unusable(exact, best.survey()[0].modes):
            outcome = outcome._replace(error=outcome.error + np.inf, status=reason)
    if not outcome.error[0] < UNKNOWN_EVIDENCE:
        outcome = outcome._replace(error=np.full(len(outcome.error), np.inf))
    return outcome, method


def _directly(
    run: AdaptiveGrid, exact: Posterior, budget: Budget, tolerances: Tolerances
) -> Approximation | None:
    """Integrate the likelihood on the prior's grid; None if it needs more than that."""

    cancelling = np.full(1 + exact.quantities, np.inf)

    def own_tolerances(value: np.ndarray, spread: np.ndarray) -> np.ndarray:
        return tolerances(value, np.minimum(spread, cancelling))

    def integrands(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        log_likelihood, quantity = exact.likelihood.marginal(*exact.split(values))
        cancelling[1:] = cancellation(quantity)
        return log_likelihood[:, None], quantity

    criterion, dim = RatioCriterion(integrands, own_tolerances), exact.priors.dim
    allowance = min(budget.left, 100 + 10 * dim**2)
    outcome = run.advance(criterion, allowance, give_up=lambda: criterion.cvs[0] > MILD)
    exhausted = budget.left < 8 * dim and outcome.status is StopReason.OUT_OF_BUDGET
    if not outcome.converged and not exhausted:
        return None
    if _may_fit_better(run, exact, budget):
        return outcome._replace(error=outcome.error + np.inf) if exhausted else None
    return outcome


def _may_fit_better(run: AdaptiveGrid, exact: Posterior, budget: Budget) -> bool:
    """A likelihood can be flat at all the nodes, and far higher in a tail or on a small spot."""
    residuals, priors = exact.split(run.values)[0], exact.priors
    if exact.likelihood.scaled:
        return True  # an unknown noise level hides a poor fit
    if not exact.likelihood.fits_poorly(residuals[0], np.zeros(priors.dim)):
        return False
    if not priors.flat.all() or budget.left < EXACT_POOL:
        return True
    at_draws = exact.likelihood.log(exact.residuals(prior_draws(priors.dim, EXACT_POOL)))
    return bool(at_draws.max() > exact.likelihood.log(residuals).max() + 1)


def _interpolate(
    whole: PosteriorSurrogate, budget: Budget, tolerances: Tolerances
) -> PosteriorSurrogate:
    """Give the interpolant over the prior one turn, then try local ones, then return to it."""
    dim = whole.exact.priors.dim
    allowance = 200 + 20 * dim + 2 * min(dim, 32) ** 2
    _refine(whole, budget, tolerances, allowance)
    _check_modes(whole, budget)
    if whole.true_modes is None:
        _correct(whole, budget, tolerances, allowance)
    if whole.converged:
        return whole

    candidates = _candidates(whole, budget)
    for candidate in candidates:
        turn, stalled = allowance * len(candidate.patches), False
        while candidate.status is StopReason.OUT_OF_BUDGET and not stalled:
            before = budget.left
            _refine(candidate, budget, tolerances, turn)
            _correct(candidate, budget, tolerances, turn)
            # A local interpolant must also stay ahead of the one over the prior.
            stalled = budget.left == before or candidate.error[0] > whole.error[0]
            turn *= GROWTH
        if candidate.converged and candidate.true_modes is None:
            _check_modes(whole, budget)  # they have moved since the first turn
            if not whole.converged:
                return _interpolate(whole, budget, tolerances)
        if candidate.converged:
            return candidate

    best = min(candidates, key=lambda each: (each.error[0], each.status is StopReason.BLOWN_UP))
    for patch in best.patches:
        if patch.failure:
            raise patch.failure
    if best.status is not StopReason.BLOWN_UP:
        best.correct(tolerances, budget.left)
    return best


def _check_modes(whole: PosteriorSurrogate, budget: Budget) -> None:
    """Seek the forward map's own modes, unless the interpolant's can be taken for them."""
    found, exact = whole.survey()[0], whole.exact
    is_credible = whole.error[0] < UNKNOWN_EVIDENCE and not found.modes[0].may_be_outdone
    if is_credible or whole.true_modes is not None:
        return
    if not whole.converged:
        whole.check_against(search_exact(exact, budget.left // 2, found.modes[:HINTS]))
        return
    beyond = search_beyond(exact, budget.left // 2, found)
    if beyond.unseen > found.unseen or not set(beyond.modes) <= set(found.modes):
        whole.status = StopReason.OUT_OF_BUDGET
        whole.check_against(beyond)


def _refine(
    candidate: PosteriorSurrogate, budget: Budget, tolerances: Tolerances, allowance: int
) -> None:
    if not candidate.resolved:
        candidate.resolve(min(allowance, budget.left // 2))
    if candidate.resolved:
        for_correction = budget.left // 3 if budget.left > 3000 else 0
        candidate.refine(tolerances, min(allowance, budget.left - for_correction))


def _correct(
    candidate: PosteriorSurrogate, budget: Budget, tolerances: Tolerances, allowance: int
) -> None:
    """Sample the interpolant's error, unless one more turn of refining should be enough."""
    if candidate.converged or not candidate.resolved:
        return
    if candidate.status is not StopReason.OUT_OF_BUDGET or budget.left < allowance:
        candidate.correct(tolerances, budget.left)
    elif not candidate.close:
        candidate.correct(tolerances, min(2 * allowance, budget.left))


def _candidates(whole: PosteriorSurrogate, budget: Budget) -> list[PosteriorSurrogate]:
    """An interpolant around each mode goes first, if the modes are few and narrow enough."""
    exact, dim = whole.exact, whole.exact.priors.dim
    # Along a ridge through many weak parameters, a local interpolant has no less to cover.
    found, least_informed = whole.survey()[0], dim / 4
    if whole.true_modes is not None:
        found, least_informed = whole.true_modes, 1
    if not 0 < len(found.modes) <= min(MAX_PROPOSAL_MODES, budget.left // (4 * dim + 50)):
        return [whole]
    if min(len(mode.informed()) for mode in found.modes) < least_informed:
        return [whole]
    patches = [LocalPatch(budget, exact, mode) for mode in found.modes]
    return [PosteriorSurrogate(exact, patches, found), whole]
