"""Descent to the posterior's modes, in normal scores z, where the prior is N(0, I)."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial.distance import cdist

from pymc_probnum.estimators.likelihood import Likelihood
from pymc_probnum.estimators.priors import Priors
from pymc_probnum.estimators.unknown_noise import ScalePosterior
from pymc_probnum.modes import Mode

from .density import NO_FIT, Posterior

STEP = 1e-4  # for differences: large enough to rise above an adaptive solver's jitter
LENGTHS = np.array([1.0, 0.4, 0.1, 0.01])  # of the line search
ACCELERATION = 3  # the most by which a step may exceed the last, and 1
MAX_ITERATIONS = 60
EM_ITERATIONS = 12
ALIKE = 2  # a distance between predictions, in noise levels
INFORMED = 3  # a posterior precision, where the prior's is 1


@dataclass(frozen=True, eq=False)
class LinearisedMode(Mode):
    """A mode `x` in normal scores, where the precision is I + J J' + C C'.

    `residuals` and their Jacobian J (one row a parameter) have been multiplied by `weights`.
    `curvature` is C, for the residuals' second derivatives; it seldom has any columns.
    """

    residuals: np.ndarray
    jacobian: np.ndarray
    weights: np.ndarray
    curvature: np.ndarray
    likelihood: Likelihood  # that the weights belong to

    @property
    def log_likelihood(self) -> float:
        return self.logp + self.x @ self.x / 2

    @property
    def fits_poorly(self) -> bool:
        return self.likelihood.fits_poorly(self.residuals / self.weights, self.x)

    @property
    def may_be_outdone(self) -> bool:
        """Whether to look farther for a better fit. An unknown noise level hides a poor one."""
        return bool(self.likelihood.scaled) or self.fits_poorly

    @property
    def noise_levels(self) -> list[ScalePosterior]:
        return [group.scale(self.residuals / self.weights) for group in self.likelihood.scaled]

    def predicts_like(self, other: "LinearisedMode") -> bool:
        """Whether the two modes' predictions differ by too little for the data to tell."""
        difference = self.residuals * (other.weights / self.weights) - other.residuals
        return bool(difference @ difference < ALIKE**2)

    def informed(self) -> np.ndarray:
        """Parameters that, once pinned down, leave the rest close to their priors."""
        precision = self.precision.copy()
        chosen: list[int] = []
        while True:
            information = np.diag(precision) + 4 * self.x**2  # narrowed, or moved
            information[chosen] = 0
            j = int(information.argmax())
            if information[j] < INFORMED:
                return np.array(sorted(chosen), np.int64)
            chosen.append(j)
            precision -= np.outer(precision[j], precision[j] / precision[j, j])

    def standard_deviations(self) -> np.ndarray:
        return np.sqrt(np.abs(np.diag(np.linalg.inv(self.precision))))


def iteration_cost(dim: int) -> int:
    """The most points that one step from one start evaluates."""
    return dim + 1 + 2 * len(LENGTHS)


def descend(
    posterior: Posterior, starts: np.ndarray, known: list[LinearisedMode], left: Callable[[], int]
) -> list[LinearisedMode]:
    """Gauss-Newton from all `starts` at once. Returns each one's end, `known` or new.

    A descent that runs out of steps, or of the points that are `left`, ends where it is.
    """
    z, dim, known = starts, posterior.priors.dim, list(known)
    logp, radius = np.full(len(z), -np.inf), np.ones(len(z))
    ends: list[LinearisedMode] = []
    for iteration in range(MAX_ITERATIONS):
        twins = _twins(z, logp, known)
        ends += [known[i] for i in twins[twins >= 0]]
        z, radius = z[twins < 0], radius[twins < 0]
        if not len(z):
            break
        around = posterior.residuals(z[:, None] + STEP * np.eye(dim + 1, dim, k=-1))
        before, weights = (
            posterior.logp(z, around[:, 0]),
            posterior.likelihood.weights(around[:, 0]),
        )
        around = around * weights[:, None]
        r, jacobian = around[:, 0], (around[:, 1:] - around[:, :1]) / STEP
        bending = _bending(posterior.priors, z)
        precision = jacobian @ jacobian.mT + np.eye(dim) * (1 + bending)[:, None]
        precision *= 1 + 1e-13 * np.eye(dim)  # stays definite however small the noise
        gradient = (jacobian @ r[..., None])[..., 0] + z
        step = -np.linalg.solve(precision, gradient[..., None])[..., 0]
        settled = -(step * gradient).sum(axis=1) < 1e-3
        step /= np.maximum(np.abs(step).max(axis=1) / radius, 1)[:, None]

        onward, logp, go = z.copy(), before.copy(), ~settled
        if go.any():
            onward[go], logp[go] = _line_search(
                posterior, z[go], step[go], r[go], jacobian[go], precision[go], weights[go]
            )
        failed = logp < before + 1e-4
        settled |= failed & (radius == 1)
        onward[failed], logp[failed] = z[failed], before[failed]
        if iteration == MAX_ITERATIONS - 1 or (~settled).sum() * iteration_cost(dim) > left():
            settled[:] = True
        for i in np.flatnonzero(settled)[np.argsort(-before[settled])]:
            mode = _without_spike(
                LinearisedMode(
                    x=z[i],
                    logp=before[i],
                    precision=precision[i].copy(),
                    residuals=r[i].copy(),
                    jacobian=jacobian[i].copy(),
                    weights=weights[i].copy(),
                    curvature=np.zeros((dim, 0)),
                    likelihood=posterior.likelihood,
                )
            )
            (twin,) = _twins(mode.x[None], np.array([mode.logp]), known)
            if twin < 0:
                if mode.fits_poorly and left() > 2 * dim + len(z) * iteration_cost(dim):
                    mode = _with_curvature(posterior, mode)
                known.append(mode)
            ends.append(known[twin])
        radius = np.maximum(ACCELERATION * np.abs(onward - z).max(axis=1), 1)
        z, logp, radius = onward[~settled], logp[~settled], radius[~settled]
    return ends


def _line_search(
    posterior: Posterior,
    z: np.ndarray,
    step: np.ndarray,
    r: np.ndarray,
    jacobian: np.ndarray,
    precision: np.ndarray,
    weights: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The best point along each step, and its log-density."""
    moves = LENGTHS[:, None] * step[:, None]
    trials = z[:, None] + moves
    residuals = posterior.residuals(trials)
    logp = posterior.logp(trials, residuals)
    short = logp.argmax(axis=1) > 0
    if short.any():
        # A straight step leaves a curved ridge. Return to it by -P^-1 J e, where e is the part of
        # the residuals that the linearisation did not predict.
        errors = (residuals * weights[:, None] - r[:, None] - moves @ jacobian)[short]
        back = -np.linalg.solve(precision[short], jacobian[short] @ errors.mT).mT
        bent = trials[short] + np.clip(back, -1, 1)
        bent_logp = posterior.logp(bent)
        trials[short] = np.where((bent_logp > logp[short])[..., None], bent, trials[short])
        logp[short] = np.maximum(logp[short], bent_logp)
    return trials[np.arange(len(z)), logp.argmax(axis=1)], logp.max(axis=1)


def _without_spike(mode: LinearisedMode) -> LinearisedMode:
    """Where the parameters can fit a group of data exactly, take a typical noise level instead.

    The density then has a spike at zero noise, which holds little mass. The level is found by EM,
    in which the sum of squares is its mean over the Laplace approximation: S + tr(J' P^-1 J).
    """
    groups = mode.likelihood.scaled
    few = np.array([group.table.count <= len(mode.x) for group in groups])
    if not few.any():
        return mode
    r, jacobian = mode.residuals / mode.weights, mode.jacobian / mode.weights
    covariance = np.eye(len(mode.x))
    for _ in range(EM_ITERATIONS):
        variances = (jacobian * (covariance @ jacobian)).sum(axis=0)
        likelihood = mode.likelihood.widened(few * [variances[g.columns].sum() for g in groups])
        weights = likelihood.weights(r)
        precision = (jacobian * weights**2) @ jacobian.T + np.eye(len(mode.x))
        covariance = np.linalg.inv(precision)
    logp = float(likelihood.log(r)) - mode.x @ mode.x / 2
    return LinearisedMode(
        mode.x,
        logp,
        precision,
        r * weights,
        jacobian * weights,
        weights,
        mode.curvature,
        likelihood,
    )


def _with_curvature(posterior: Posterior, mode: LinearisedMode) -> LinearisedMode:
    """Measure the curvature along each principal axis, and add it where it is much greater.

    Gauss-Newton drops r . r'', which is all there is if the map's extreme falls short of the data.
    """
    precisions, axes = np.linalg.eigh(mode.precision)
    h = 0.05  # in standard deviations
    offsets = h * axes.T / np.sqrt(np.maximum(precisions, 1))[:, None]
    falls = mode.logp - posterior.logp(mode.x + np.array([offsets, -offsets]))
    ratios = falls.sum(axis=0) / h**2
    greater = (ratios > 2) & (falls.max(axis=0) < NO_FIT)
    curvature = axes[:, greater] * np.sqrt((ratios - 1)[greater] * precisions[greater])
    return replace(mode, precision=mode.precision + curvature @ curvature.T, curvature=curvature)


def _twins(z: np.ndarray, logp: np.ndarray, modes: list[LinearisedMode]) -> np.ndarray:
    """For each point, a mode within one standard deviation and not much lower; -1 for none."""
    twins = np.full(len(z), -1)
    if modes and len(z):
        # No posterior standard deviation exceeds the prior's, which rules out most pairs.
        near = cdist(z, [mode.x for mode in modes]) < 1
        for i in np.flatnonzero(near.any(axis=0)):
            twins[(modes[i].distances(z) < 1) & (logp <= modes[i].logp + 0.5)] = i
    return twins


def _bending(priors: Priors, z: np.ndarray) -> np.ndarray:
    """-z t''(z) / t'(z): the curvature that Gauss-Newton misses when data push against a bound."""
    h = 0.01
    low, middle, high = (priors.from_normal(z + shift) for shift in (-h, 0.0, h))
    return np.maximum(-z * (2 / h) * (high - 2 * middle + low) / np.maximum(high - low, 1e-14), 0)
