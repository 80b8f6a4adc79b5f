"""Randomised quasi-Monte Carlo importance sampling around the posterior's modes.

It is less precise than a sparse grid, but any shape of posterior gives it a sensible value and an
honest error, so it guides the grids and checks them.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.special import log_ndtr, ndtri, ndtri_exp, softmax
from scipy.stats import qmc

from pymc_probnum.estimators.priors import Priors
from pymc_probnum.estimators.stopping import STANDARD_ERRORS, TINY
from pymc_probnum.modes import mass_shares

from .density import Posterior
from .gauss_newton import STEP, LinearisedMode

REPLICATES = 16
MIN_EFFECTIVE = 30
UNKNOWN_EVIDENCE = 1.0  # an error in the log evidence at which no mean's error is known either
PILOT_SIZE = 128  # points for each replicate and component, if there are few components
EFFICIENT = 0.4  # an effective sample size, over what a perfect component on each mode would give
MAX_PROPOSAL_MODES = 64
WIDTHS = (1.15, 4.0)  # of the proposals on each mode, in the Laplace approximation's
UNIFORM_PRECISION = 3.0  # one over the variance of the uniform distribution on [-1, 1]
NEGLIGIBLE = 69.0  # in log weight, below the largest
BITS = 30


class Pilot(NamedTuple):
    """A rough picture of the posterior: the log evidence and means, and weighted draws."""

    value: np.ndarray
    error: np.ndarray
    spread: np.ndarray
    residual: float  # root mean square length of the residuals times their weights
    residual_weights: np.ndarray  # one over their noise levels
    draws: np.ndarray  # in the priors' reference coordinates
    weights: np.ndarray
    effective_size: float
    is_efficient: bool = False  # so the proposal has the posterior's shape, and likely covers it


@lru_cache(maxsize=2)
def _sobol(dim: int, count: int) -> np.ndarray:
    engine = qmc.Sobol(dim, bits=BITS, rng=np.random.default_rng(0))
    return (engine.random_base2(int(count - 1).bit_length()) * 2**BITS).astype(np.int64)


def prior_draws(dim: int, count: int) -> np.ndarray:
    """Evenly spread normal scores."""
    return ndtri((_sobol(dim, count)[:count] + 0.5) / 2**BITS)


class LinearisedPosterior:
    """The posterior of the model linearised at a mode, with its noise scaled by `width`.

    Parameters are drawn one by one, best informed last, each from a normal distribution that is
    cut off at a uniform prior's bounds (Genz's separation of variables).
    """

    def __init__(self, priors: Priors, mode: LinearisedMode, width: float) -> None:
        flat = self.flat = priors.flat
        here, near = priors.from_normal(mode.x + np.array([[0], [STEP]]))
        stretch = np.where(flat, STEP / np.maximum(near - here, 1e-15), 1.0)
        jacobian = mode.jacobian * stretch[:, None]
        root = np.hstack([jacobian, mode.curvature * stretch[:, None]])
        information = root @ root.T / width**2
        pull = jacobian @ mode.residuals / np.where(flat, width, 1.0)
        # The Gaussian's precision times its mean.
        natural = information @ np.where(flat, here, mode.x) - pull
        strength = np.diag(information) + np.abs(natural) / 10
        order = self.order = np.argsort(strength)[(strength < 0.01).sum() :]
        precision = (information + np.diag(np.where(flat, UNIFORM_PRECISION, 1.0)))[
            np.ix_(order, order)
        ]
        precision *= 1 + 1e-13 * np.eye(len(order))
        self.mean = np.linalg.solve(precision, natural[order])
        self.factor = np.linalg.cholesky(precision[::-1, ::-1])[::-1, ::-1]

    def draw(self, uniform: np.ndarray) -> np.ndarray:
        s = from_uniform(uniform, self.flat)
        chosen = np.empty((len(self.order), len(s)))
        for i, j in enumerate(self.order):
            mean, sd = self._conditional(i, chosen)
            if self.flat[j]:
                low, high = _log_cdfs(mean, sd)
                u = np.where(mean < 0, 1 - uniform[:, j], uniform[:, j])
                score = ndtri_exp(high + np.log(u + (1 - u) * np.exp(low - high)))
                chosen[i] = np.clip(mean + np.where(mean < 0, -sd, sd) * score, -1, 1)
            else:
                chosen[i] = mean + sd * s[:, j]
        s[:, self.order] = chosen.T
        return s

    def log_ratio(self, s: np.ndarray) -> np.ndarray:
        """The log of this density over the prior's."""
        chosen, total = np.ascontiguousarray(s[:, self.order].T), np.zeros(len(s))
        for i, j in enumerate(self.order):
            mean, sd = self._conditional(i, chosen)
            total -= ((chosen[i] - mean) / sd) ** 2 / 2 + np.log(sd)
            if self.flat[j]:
                low, high = _log_cdfs(mean, sd)
                total -= high + np.log(-np.expm1(low - high) * np.sqrt(np.pi / 2))
            else:
                total += chosen[i] ** 2 / 2
        return total

    def _conditional(self, i: int, chosen: np.ndarray) -> tuple[np.ndarray, float]:
        column, diagonal = self.factor[:i, i], self.factor[i, i]
        mean = self.mean[i] - (column @ chosen[:i] - column @ self.mean[:i]) / diagonal
        # A Gaussian stood in for each uniform prior. For this parameter the bounds take over.
        precision = max(diagonal**2 - UNIFORM_PRECISION * self.flat[self.order[i]], 0.01)
        return mean * diagonal**2 / precision, precision**-0.5


def _log_cdfs(mean: np.ndarray, sd: float) -> tuple[np.ndarray, np.ndarray]:
    """At the bounds -1 and 1, mirrored so that they lie in the lower tail, where logs are exact."""
    return log_ndtr((-1 - np.abs(mean)) / sd), log_ndtr((1 - np.abs(mean)) / sd)


def from_uniform(uniform: np.ndarray, flat: np.ndarray) -> np.ndarray:
    s = 2 * uniform - 1
    s[:, ~flat] = ndtri(uniform[:, ~flat])
    return s


class MixtureProposal:
    """The prior and a few widths of `LinearisedPosterior` on each mode, all drawn from equally."""

    def __init__(
        self, priors: Priors, modes: list[LinearisedMode], widths: tuple[float, ...] = WIDTHS
    ) -> None:
        self.priors = priors
        modes = modes[:MAX_PROPOSAL_MODES]
        self.pilot_count = PILOT_SIZE >> max(len(modes).bit_length() - 3, 0)
        self.parts = [
            LinearisedPosterior(priors, mode, width) for mode in modes for width in widths
        ]
        self.components = len(self.parts) + 1
        self.width = REPLICATES * self.components  # points for each index of the sequence
        shape = (REPLICATES, self.components, priors.dim)
        self.shifts = np.random.default_rng(0).integers(2**BITS, size=shape)

    def draw(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """Points and their log weights, ordered by index, then replicate, then component."""
        dim = self.priors.dim
        digits = _sobol(dim, 1 << (stop - 1).bit_length())[start:stop, None, None]
        s = (((digits ^ self.shifts) + 0.5) / 2**BITS).reshape(-1, self.components, dim)
        s[:, -1] = from_uniform(s[:, -1], self.priors.flat)
        for i, part in enumerate(self.parts):
            s[:, i] = part.draw(s[:, i])
        s = s.reshape(-1, dim)
        return self.priors.from_standard(s), self._log_weights(s)

    def log_weights_at(self, z: np.ndarray) -> np.ndarray:
        """The log of the prior's density over this one's, at normal scores."""
        return self._log_weights(np.where(self.priors.flat, self.priors.from_normal(z), z))

    def _log_weights(self, s: np.ndarray) -> np.ndarray:
        total = np.zeros(len(s))
        for part in self.parts:
            np.logaddexp(total, part.log_ratio(s), out=total)
        return np.log(self.components) - total


class WeightedSums:
    """Running weighted sums of 1 and the quantity, for each replicate and each measurement."""

    def __init__(self, measurements: int, quantities: int) -> None:
        self.offset = np.full(measurements, -1e300)
        self.sums = np.zeros((REPLICATES, measurements, 1 + quantities))
        self.squares = np.zeros(measurements)
        self.count = 0

    def add(self, logs: np.ndarray, quantity: np.ndarray, components: int) -> None:
        offset = np.maximum(self.offset, logs.max(axis=0))
        weights, fade = np.exp(logs - offset), np.exp(self.offset - offset)
        terms = np.column_stack([np.ones(len(quantity)), quantity])

        def by_replicate(rows: np.ndarray) -> np.ndarray:
            grouped = rows.reshape(-1, REPLICATES, components, rows.shape[1]).swapaxes(0, 1)
            return grouped.reshape(REPLICATES, -1, rows.shape[1])

        self.sums = self.sums * fade[:, None] + by_replicate(weights).mT @ by_replicate(terms)
        self.squares = self.squares * fade**2 + np.einsum("nb,nb->b", weights, weights)
        self.offset, self.count = offset, self.count + len(logs)

    def keep(self, which: np.ndarray) -> None:
        self.offset, self.squares = self.offset[which], self.squares[which]
        self.sums = self.sums[:, which]

    def effective_size(self) -> np.ndarray:
        return self.sums[..., 0].sum(axis=0) ** 2 / (self.squares + TINY)

    def estimate(self) -> tuple[np.ndarray, np.ndarray]:
        """The log evidence and the means, one row a measurement, and their errors."""
        value, changes = self.replicates()
        return value, _error(changes, self.effective_size() >= MIN_EFFECTIVE)

    def replicates(self) -> tuple[np.ndarray, np.ndarray]:
        """The estimate, and how each replicate alone would change it, to first order."""
        evidence = self.sums[..., :1].mean(axis=0) + TINY
        value = self.sums.mean(axis=0) / evidence
        changes = self.sums / evidence
        changes[..., 1:] -= value[:, 1:] * changes[..., :1]
        value[:, 0] = np.log(evidence[:, 0] * REPLICATES / self.count) + self.offset
        return value, changes


def _error(changes: np.ndarray, enough: np.ndarray) -> np.ndarray:
    error = STANDARD_ERRORS * changes.std(axis=0, ddof=1) / np.sqrt(REPLICATES)
    # A few heavy points agree with themselves, however wrong they are.
    return np.where(enough[:, None] & (error[:, :1] < UNKNOWN_EVIDENCE), error, np.inf)


def _batches(proposal: MixtureProposal, count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    step = 1 << int(np.log2(max(2**20 // (proposal.width * max(proposal.priors.dim, 64)), 1)))
    return (proposal.draw(start, min(start + step, count)) for start in range(0, count, step))


def pilot_run(posterior: Posterior, modes: list[LinearisedMode]) -> Pilot:
    proposal = MixtureProposal(posterior.priors, modes)
    pilot = sample(posterior, proposal, proposal.pilot_count)
    shares = mass_shares(modes)
    perfect = proposal.pilot_count * REPLICATES / (shares @ shares)
    covered = len(modes) <= MAX_PROPOSAL_MODES
    return pilot._replace(is_efficient=covered and pilot.effective_size > EFFICIENT * perfect)


def sample(posterior: Posterior, proposal: MixtureProposal, count: int) -> Pilot:
    """Estimate from the first `count` indices of the sequence, a power of 2."""
    for i, (t, logs) in enumerate(_batches(proposal, count)):
        residuals, quantity = posterior.evaluate(t)
        log_likelihood, quantity = posterior.likelihood.marginal(residuals, quantity)
        logs = logs + log_likelihood
        if i == 0:
            sums, origin = WeightedSums(1, quantity.shape[1]), quantity[logs.argmax()]
            used = logs >= logs.max() - NEGLIGIBLE
            first = t[used], softmax(logs[used]), residuals[used], quantity[used]
        sums.add(logs[:, None], quantity - origin, proposal.components)
    (value,), (error,) = sums.estimate()
    value[1:] += origin
    t, weights, residuals, quantity = first
    spread = np.r_[1.0, np.sqrt(weights @ (quantity - value[1:]) ** 2)]
    scaling = np.sqrt(weights @ posterior.likelihood.weights(residuals) ** 2)
    length = float(np.sqrt(weights @ residuals**2 @ scaling**2))
    return Pilot(value, error, spread, length, scaling, t, weights, sums.effective_size()[0])


def difference(
    posterior: Posterior,
    other: Posterior,
    proposal: MixtureProposal,
    count: int,
    origin: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """One posterior's log evidence and means less another's, at the same points, and its error."""
    both = WeightedSums(1, len(origin)), WeightedSums(1, len(origin))
    for t, logs in _batches(proposal, count):
        for sums, (log_likelihood, quantity) in zip(both, (posterior(t), other(t)), strict=True):
            total = logs + log_likelihood
            sums.add(total[:, None], quantity - origin, proposal.components)
    (value, changes), (less, its_changes) = (sums.replicates() for sums in both)
    enough = np.minimum(*(sums.effective_size() for sums in both)) >= MIN_EFFECTIVE
    # An interpolant errs most in the tails, so differences are far from normal: allow double.
    return (value - less)[0], 2 * _error(changes - its_changes, enough)[0]
