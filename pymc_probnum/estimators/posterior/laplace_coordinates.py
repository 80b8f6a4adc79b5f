"""Coordinates and rules in which a concentrated posterior looks like a product measure."""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.special import logsumexp

from pymc_probnum.estimators.leja import Rule, normal_rule, weighted_rule
from pymc_probnum.estimators.priors import Priors
from pymc_probnum.estimators.sparse_grid.criteria import ArrayMap
from pymc_probnum.estimators.sparse_grid.refinement import AdaptiveGrid

from .density import Posterior
from .gauss_newton import LinearisedMode


class LaplaceFrame:
    """Coordinates u centred on a mode. Parameters the data leave alone keep their own.

        z[informed] = m(u[others]) + width L u[informed]

    Here m is their conditional mode and L L' their conditional covariance, by Laplace's method.
    m is linearised, unless `residuals` is given to follow it.
    """

    def __init__(
        self,
        priors: Priors,
        mode: LinearisedMode,
        informed: np.ndarray,
        width: float = 1.0,
        residuals: ArrayMap | None = None,
    ) -> None:
        self.priors, self.mode, self.informed, self.residuals = priors, mode, informed, residuals
        self.covariance = np.linalg.inv(mode.precision[np.ix_(informed, informed)])
        self.factor = width * np.linalg.cholesky(self.covariance)
        low, self.origin, high = priors.from_normal(mode.x + np.array([[-0.01], [0], [0.01]]))
        self.slope = -self.covariance @ mode.precision[informed] * 0.02 / (high - low + 1e-300)
        self.slope[:, informed] = 0
        self.centre = self.origin.copy()
        self.centre[informed] = 0
        self.rules = list(priors.rules)
        for j in informed:
            self.rules[j] = normal_rule()

    def to_prior(self, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The priors' reference coordinates, and the log density of the prior over the frame's."""
        own = u[:, self.informed]
        z = self._conditional_mode(u) + own @ self.factor.T
        logs = ((own**2).sum(axis=1) - (z**2).sum(axis=1)) / 2 + np.log(np.diag(self.factor)).sum()
        return self._with_scores(u, z), logs

    def from_prior(self, t: np.ndarray) -> np.ndarray:
        u = t.copy()
        for j in self.informed:
            u[:, j] = self.priors.marginals[j].to_normal(t[:, j])
        shifted = u[:, self.informed] - self._conditional_mode(t)
        u[:, self.informed] = shifted @ np.linalg.inv(self.factor).T
        return u

    def _conditional_mode(self, t: np.ndarray) -> np.ndarray:
        z = self.mode.x[self.informed] + (t - self.origin) @ self.slope.T
        if self.residuals is not None:
            # A fixed number of steps keeps the map smooth. Any shift leaves the integral exact.
            for _ in range(6):
                residuals = np.nan_to_num(self.residuals(self._with_scores(t, z)), posinf=0)
                step = (residuals @ self.mode.jacobian[self.informed].T + z) @ self.covariance
                z = z - np.clip(step, -3, 3)
        return z

    def _with_scores(self, t: np.ndarray, z: np.ndarray) -> np.ndarray:
        t = t.copy()
        for j, scores in zip(self.informed, z.T, strict=True):
            t[:, j] = self.priors.marginals[j].from_normal(scores)
        return t


def integrand(posterior: Posterior, frame: LaplaceFrame | None = None) -> ArrayMap:
    """Maps points to a log weight, followed by the quantity of interest."""

    def function(u: np.ndarray) -> np.ndarray:
        t, logs = (u, 0.0) if frame is None else frame.to_prior(u)
        log_likelihood, quantity = posterior(t)
        return np.column_stack([logs + log_likelihood, quantity])

    return function


def tilt(
    function: ArrayMap, rules: list[Rule], centre: np.ndarray, axes: np.ndarray, power: float
) -> AdaptiveGrid:
    """Move a power of the weight's slices through `centre` from the integrand into the rules.

    The new rules start at the centre, and put their nodes where the posterior is. What is left
    of the weight is constant if the posterior is a product and the power is 1.
    """
    rules, slices = list(rules), []
    for j in axes:
        rule = rules[j]
        line = np.tile(centre, (len(rule.mesh), 1))
        line[:, j] = rule.mesh
        logs = function(line)[:, 0]
        logs = power * np.maximum(logs - logs.max(), -1e4)
        logs -= logsumexp(rule.log_mass + logs) - logsumexp(rule.log_mass)
        first, levels = int(np.abs(rule.mesh - centre[j]).argmin()), 40 if power == 1 else 100
        mass, density = rule.log_mass + logs, rule.log_density + logs
        rules[j] = weighted_rule(rule.mesh, mass, density, first, levels)
        slices.append((j, rule.mesh, logs))

    def remainder(u: np.ndarray) -> np.ndarray:
        values = function(u)
        for j, mesh, logs in slices:
            # This is exact, since nodes and probes lie on the mesh.
            values[:, 0] -= np.interp(u[:, j], mesh, logs)
        return values

    run = AdaptiveGrid(remainder, rules)
    run.refine_axes(axes)
    return run


def fitted_grids(
    posterior: Posterior, modes: list[LinearisedMode]
) -> list[Callable[[], AdaptiveGrid]]:
    """Ways to put the posterior on a sparse grid, the likeliest to work first."""
    mode, priors = modes[0], posterior.priors
    axes = mode.informed()
    # A linear map of normal scores is normal, so these parameters can join the Laplace frame at no
    # loss. Under another prior, x(z) would make a weakly informed parameter's integrand harder.
    normal = [j for j, rule in enumerate(priors.rules) if rule is normal_rule() and j not in axes]

    def on_axes(power: float) -> AdaptiveGrid:
        centre = priors.from_normal(mode.x[None])[0]
        return tilt(integrand(posterior), priors.rules, centre, axes, power)

    def centred(extra: list[int], power: float, follow: bool = False) -> AdaptiveGrid:
        residuals = (lambda t: posterior.evaluate(t)[0]) if follow else None
        frame = LaplaceFrame(priors, mode, np.array([*extra, *axes], int), residuals=residuals)
        return tilt(integrand(posterior, frame), frame.rules, frame.centre, axes, power)

    if len(modes) > 1:
        # Only nodes spread over the whole prior see every mode.
        return [partial(on_axes, 0.0)]
    ways: list[Callable[[], AdaptiveGrid]] = [partial(centred, normal, 1.0)] if normal else []
    if len(axes):
        ways += [partial(centred, [], 1.0, len(axes) < priors.dim), partial(on_axes, 1.0)]
        ways += [partial(centred, normal, 0.4), partial(on_axes, 0.3)]
    return [*ways, partial(on_axes, 0.0)]
