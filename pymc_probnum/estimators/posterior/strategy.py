"""One posterior mean: chooses between direct quadrature and interpolants of the forward map."""

from functools import partial

import numpy as np

from pymc_probnum.estimators.evaluations import Budget
from pymc_probnum.estimators.sparse_grid.criteria import Model, RatioCriterion, Tolerances
from pymc_probnum.estimators.sparse_grid.refinement import OUT_OF_BUDGET, AdaptiveGrid, Outcome

from .gauss_newton import Mode, energies, find_modes, heaviest
from .laplace_coordinates import LaplaceFrame
from .qmc_importance import prior_draws
from .via_surrogate import NEAR_ZERO, PosteriorSurrogate

MILD = 1.0  # the largest contrast of a likelihood that is integrated directly
STARTS = 128
DIRECT = "sparse grid on the prior"


def posterior_mean(
    budget: Budget, split: Model, tolerances: Tolerances, decay: np.ndarray | str | None
) -> tuple[Outcome, str]:
    """The log evidence, less the likelihood's constant, and the means; and the method used."""
    priors = budget.solves.priors
    run = AdaptiveGrid(budget, priors.rules, decay)

    def log_likelihood(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        residuals, quantity = split(values)
        return -(residuals**2).sum(axis=1, keepdims=True) / 2, quantity

    criterion = RatioCriterion(log_likelihood, tolerances)
    allowance = min(budget.left, 100 + 10 * priors.dim**2)
    outcome = run.advance(criterion, allowance, give_up=lambda: criterion.contrast > MILD)
    exhausted = budget.left < 8 * priors.dim and outcome.problem == OUT_OF_BUDGET
    if not outcome.problem or exhausted:
        return outcome, DIRECT

    best = _race(PosteriorSurrogate(run, priors, split, None), budget, tolerances)
    outcome = best.finish(tolerances)
    if outcome.problem == NEAR_ZERO:
        # The tolerance came from a rough mean. Now there is a precise one.
        best.refine(tolerances, budget.left)
        outcome = best.finish(tolerances)
    return outcome, best.method


def _race(whole: PosteriorSurrogate, budget: Budget, tolerances: Tolerances) -> PosteriorSurrogate:
    """Refine the interpolant over the prior and, if that is slow, one around the mode by turns."""

    def refine(candidate: PosteriorSurrogate) -> None:
        kept = budget.left // 3 if budget.left > 3000 else 0
        candidate.refine(tolerances, min(allowance, budget.left - kept))
        last = candidate.problem != OUT_OF_BUDGET or budget.left < allowance
        if candidate.problem and (last or not candidate.close):
            candidate.correct(
                exact, tolerances, budget.left if last else min(2 * allowance, budget.left)
            )

    def turn(candidate: PosteriorSurrogate) -> bool:
        if not candidate.resolved:
            candidate.resolve(min(allowance, budget.left // 2))
        if candidate.resolved:
            refine(candidate)
        return not candidate.problem

    def lag(candidate: PosteriorSurrogate) -> float:
        return candidate.error[0]

    dim = whole.priors.dim
    exact = _forgiving(budget, whole.split)
    allowance = 200 + 20 * dim + 2 * min(dim, 32) ** 2
    if turn(whole):
        return whole
    local = _local(whole, budget)
    everyone = [whole] if local is None else [local, whole]
    candidates, stalled = everyone, False
    while not stalled:
        before = budget.left
        for candidate in candidates:
            if candidate.problem == OUT_OF_BUDGET and turn(candidate):
                return candidate
            if candidate is local and local.resolved and not whole.resolved:
                break
        leader = min(map(lag, everyone))
        candidates = [candidate for candidate in candidates if lag(candidate) <= 100 * leader]
        stalled, allowance = budget.left == before, 3 * allowance

    best = min(everyone, key=lambda candidate: (lag(candidate), candidate.broken))
    if best.failure:
        raise best.failure
    if not best.resolved and not best.broken:
        reason = best.problem
        best.refine(tolerances, 0)
        best.problem = reason
        best.correct(exact, tolerances, budget.left)
    return best


def _local(whole: PosteriorSurrogate, budget: Budget) -> PosteriorSurrogate | None:
    """An interpolant around the mode, if there is only one and that promises to be cheaper."""
    priors, trusted = whole.priors, whole.resolved and not whole.broken
    modes = whole.modes if trusted else true_modes(budget, whole.split)
    # Along a ridge through many weak parameters, a local interpolant has no less to cover.
    enough = priors.dim / 4 if trusted else 1
    if len(modes) != 1 or len(modes[0].informed()) < enough or budget.left < 4 * priors.dim + 50:
        return None
    frame = LaplaceFrame(priors, modes[0], modes[0].informed(), width=1.3)
    run = AdaptiveGrid(lambda u: budget(frame.to_prior(u)[0]), frame.rules)
    return PosteriorSurrogate(run, priors, whole.split, frame)


def true_modes(budget: Budget, split: Model) -> list[Mode]:
    """Search the forward map itself, from the best prior draws; harder if the fit is poor."""
    priors = budget.solves.priors
    if budget.left < 2 * STARTS:
        return []
    model = _forgiving(budget, split)

    def residuals(t: np.ndarray) -> np.ndarray:
        return model(t)[0]

    z = np.vstack([np.zeros(priors.dim), 0.8 * prior_draws(priors.dim, STARTS - 1)])
    starts = z[np.argsort(energies(residuals(priors.from_normal(z)), z))]
    descend = partial(find_modes, residuals, priors, affordable=lambda n: n <= budget.left)
    first = int(np.clip(64 // priors.dim, 2, 12))
    modes = descend(starts[:first])
    freedom = split(budget.centre())[0].shape[1] + priors.dim
    if not modes or 2 * modes[0].energy > freedom + 5 * np.sqrt(2 * freedom):
        modes = heaviest(modes + descend(starts[first : 4 * first]))
    return modes


def _forgiving(budget: Budget, split: Model) -> Model:
    """The true model, for points that stray far: where it cannot be solved it has no likelihood."""

    def model(t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values = budget(t, strict=False)
        failed = ~np.isfinite(values).all(axis=1)
        residuals, quantity = split(np.where(failed[:, None], 0.0, values))
        return np.where(failed[:, None], 1e30, residuals), quantity

    return model
