"""Sequential Monte Carlo from the prior to the posterior, through powers of the likelihood.

It is imprecise, but needs no modes. So it shows what the methods that start from them have missed.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from .density import Posterior
from .qmc_importance import REPLICATES, MixtureProposal, WeightedSums

PARTICLES = 256  # in each replicate
MAX_STAGES = 60
EFFECTIVE_SHARE = 0.6  # of the particles, after each rise in the power
MOVES, SWEEPS = 10, 3  # at each stage: of all parameters together, and of each in turn
SINGLE_PARAMETERS = 16  # the most that are moved in turn
DEPENDENCE = 1.5  # widens the error, since the replicates lend each other their moves
ACCEPTANCE = 0.25
JUMPS = 0.1  # the share of moves that try to reach another mode
UNSEEN_BY_PARTICLES = 0.002  # the largest share of the mass that they are likely to miss
RARE = 0.02  # a draw with this share of all the weight comes too seldom to be counted on


class Particles(NamedTuple):
    """The log evidence and means with their errors, and weighted draws from the posterior."""

    value: np.ndarray
    error: np.ndarray
    z: np.ndarray
    log_weights: np.ndarray  # their mean weight is the evidence
    log_likelihood: np.ndarray
    quantity: np.ndarray

    def overlooked(self, proposal: MixtureProposal, draws: int, value: np.ndarray) -> np.ndarray:
        """Twice the effect on `value` of the particles that lie where `proposal` seldom draws."""
        importance = self.log_likelihood + proposal.log_weights_at(self.z) - value[0]
        is_rare = importance > np.log(RARE * draws)
        shares = np.exp(np.minimum(self.log_weights[is_rare] - value[0], 50)) / len(is_rare)
        return 2 * np.r_[shares.sum(), shares @ np.abs(self.quantity[is_rare] - value[1:])]


def temper(posterior: Posterior) -> Particles | None:
    """None if the posterior is too far from the prior to be reached."""
    rng = np.random.default_rng(0)
    z = rng.standard_normal((PARTICLES, REPLICATES, posterior.priors.dim))
    fit = posterior.likelihood.log(posterior.residuals(z))
    log_evidence, power = np.zeros(REPLICATES), 0.0
    # Moves of all parameters follow a ridge. Moves of one are likelier to land in another mode.
    masks = np.vstack([np.ones(z.shape[-1]), np.eye(z.shape[-1])[:SINGLE_PARAMETERS]])
    scales, turns = np.full(len(masks), 0.5), [0] * MOVES + [*range(1, len(masks))] * SWEEPS
    for _ in range(MAX_STAGES):
        rise = _largest_rise(fit, 1 - power)
        log_evidence += logsumexp(rise * fit, axis=0) - np.log(PARTICLES)
        chosen = _resample(softmax(rise * fit, axis=0), rng), np.arange(REPLICATES)
        z, fit, finished, power = z[chosen], fit[chosen], rise == 1 - power, power + rise
        for i in turns:
            accepted = _move(posterior, z, fit, power, scales[i] * masks[i], rng)
            scales[i] *= np.exp(accepted - ACCEPTANCE)
        if finished:
            z, logs = z.reshape(fit.size, -1), np.tile(log_evidence, PARTICLES)
            quantity = posterior(posterior.priors.from_normal(z))[1]
            sums = WeightedSums(1, quantity.shape[1])
            sums.add(logs[:, None], quantity - quantity[0], components=1)
            (value,), (error,) = sums.estimate()
            error *= DEPENDENCE
            return Particles(value + np.r_[0, quantity[0]], error, z, logs, fit.ravel(), quantity)
    return None


def _largest_rise(fit: np.ndarray, rise: float) -> float:
    while True:
        weights = softmax(rise * fit)
        if (weights**2).sum() * fit.size * EFFECTIVE_SHARE <= 1 or rise < 1e-100:
            return rise
        rise *= 0.8


def _resample(weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Systematic resampling of each column."""
    levels = (np.arange(PARTICLES) + rng.random()) / PARTICLES
    return np.column_stack([np.searchsorted(np.cumsum(each)[:-1], levels) for each in weights.T])


def _move(
    posterior: Posterior,
    z: np.ndarray,
    fit: np.ndarray,
    power: float,
    scale: np.ndarray,
    rng: np.random.Generator,
) -> float:
    """One Metropolis step along differences of particles, in place. Returns the share accepted."""
    everyone = z.reshape(fit.size, -1)
    first, second = everyone[rng.integers(fit.size, size=(2, *fit.shape))]
    shape = (*fit.shape, 1)
    factor = np.where(rng.random(shape) < JUMPS, scale > 0, scale * rng.lognormal(size=shape))
    proposed = z + factor * (first - second)
    proposed_fit = posterior.likelihood.log(posterior.residuals(proposed))
    log_ratio = power * (proposed_fit - fit) - (proposed**2 - z**2).sum(axis=-1) / 2
    accept = log_ratio > -rng.exponential(size=fit.shape)
    z[accept], fit[accept] = proposed[accept], proposed_fit[accept]
    return float(accept.mean())
