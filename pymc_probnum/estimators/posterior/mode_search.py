"""Where the descents to the modes start, and how many there are."""

from functools import partial

import numpy as np

from pymc_probnum.estimators.evaluations import Budget
from pymc_probnum.modes import heaviest

from .density import Posterior
from .gauss_newton import DEPTH, MAX_MODES, LinearisedMode, descend
from .qmc_importance import prior_draws

STARTS = 128


def search_surrogate(posterior: Posterior) -> list[LinearisedMode]:
    """The modes reached from the prior's centre and from the best of many prior draws."""
    dim = posterior.priors.dim
    z = prior_draws(dim, 1024)
    order = np.argsort(-posterior.logp(z))
    starts = np.vstack([np.zeros(dim), z[order[: np.clip(256 // dim, 1, 64)]]])
    return descend(posterior, starts, lambda _: True)


def search_exact(posterior: Posterior, budget: Budget) -> list[LinearisedMode]:
    """Search the forward map itself, from the best prior draws; harder if the fit is poor."""
    dim = posterior.priors.dim
    if budget.left < 2 * STARTS:
        return []
    z = np.vstack([np.zeros(dim), 0.8 * prior_draws(dim, STARTS - 1)])
    starts = z[np.argsort(-posterior.logp(z))]
    modes_from = partial(descend, posterior, affordable=lambda n: n <= budget.left)
    first = int(np.clip(64 // dim, 2, 12))
    modes = modes_from(starts[:first])
    freedom = posterior.split(budget.centre())[0].shape[1] + dim
    if not modes or -2 * modes[0].logp > freedom + 5 * np.sqrt(2 * freedom):
        modes = heaviest(modes + modes_from(starts[first : 4 * first]), DEPTH)[:MAX_MODES]
    return modes
