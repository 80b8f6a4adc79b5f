"""The exact equation's posterior moments, by adaptive importance sampling in SciPy."""

from typing import NamedTuple

import numpy as np
from scipy import optimize, stats
from scipy.special import logsumexp, softmax

FREEDOM = 5  # tails heavier than any log-normal prior's keep the weights bounded
PILOT, DRAWS, MIN_EFFECTIVE = 500, 5000, 2000


class Moments(NamedTuple):
    """Of each parameter, with their Monte Carlo errors."""

    mean: np.ndarray
    sd: np.ndarray
    mean_error: np.ndarray
    sd_error: np.ndarray


def _effective(log_weights):
    return 1 / (softmax(log_weights) ** 2).sum()


def _proposal(log_density, centre, rng):
    """A Student distribution, moved by tempered weights until it covers the mode near `centre`."""
    covariance, settled = 0.03**2 * np.eye(len(centre)), 0
    for _ in range(60):
        proposal = stats.multivariate_t(centre, covariance, FREEDOM, seed=rng)
        if settled == 4:
            return proposal
        points = proposal.rvs(PILOT)
        ratios = log_density(points) - proposal.logpdf(points)

        def spare(power, ratios=ratios):
            return _effective(power * ratios) - PILOT / 5

        power = 1 if spare(1) > 0 else optimize.brentq(spare, 1e-30, 1, xtol=1e-30, maxiter=500)
        weights, settled = softmax(power * ratios), settled + (power == 1)
        centre, covariance = weights @ points, np.cov(points.T, aweights=weights)
    raise RuntimeError("The reference's proposal did not settle.")


def reference(case, data) -> Moments:
    rng = np.random.default_rng(0)
    starts = [case.true_logs, *np.log(case.other_modes)]
    proposals = [_proposal(lambda x: case.log_posterior(x, data), x, rng) for x in starts]
    logs, ratios = np.empty((0, len(case.truth))), np.empty(0)
    while not len(ratios) or _effective(ratios) < MIN_EFFECTIVE:
        if len(ratios) > 40 * DRAWS:
            raise RuntimeError("The reference's weights are too uneven.")
        points = np.vstack([proposal.rvs(DRAWS) for proposal in proposals])
        mixture = logsumexp([proposal.logpdf(points) for proposal in proposals], axis=0)
        logs = np.vstack([logs, points])
        ratios = np.append(ratios, case.log_posterior(points, data) - mixture)
    weights, draws = softmax(ratios), np.exp(logs)
    offsets = draws - weights @ draws
    sd = np.sqrt(weights @ offsets**2)
    sd_error = np.sqrt(weights**2 @ (offsets**2 - sd**2) ** 2) / (2 * sd)
    return Moments(weights @ draws, sd, np.sqrt(weights**2 @ offsets**2), sd_error)
