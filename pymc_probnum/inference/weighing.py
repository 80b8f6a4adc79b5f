"""A mode's mass, where one Gaussian may not fit it.

Given a hierarchy's spreads, the rest is nearly Gaussian. So the spreads are integrated by
quadrature, with Laplace's method at each node. Importance sampling then tests that Gaussian.
"""

from typing import NamedTuple

import numpy as np
from scipy.integrate import trapezoid
from scipy.special import logsumexp

from .climb import Climber, Peak
from .lbfgs import Density

_DRAWS = 64
_MAX_SPREADS, _MAX_NODES = 12, 20  # the latter on each side of a spread's first node
_TAIL = 4.0  # the quadrature ends this far below its highest node
_COUPLING = 0.15  # the error of a log mass, for each spread, from taking them one at a time


class LogMass(NamedTuple):
    """A logarithm, on the scale of `Peak.log_mass`, and its standard error."""

    log: float
    error: float


def measured_mass(climber: Climber, peak: Peak) -> LogMass:
    entries = climber.entries
    if (is_spread := climber.is_spread | entries.is_scale).any():  # a noise level is one more
        is_spread |= entries.is_nuisance & entries.is_bounded & ~entries.is_lower
    if (n_spreads := is_spread.sum()) > _MAX_SPREADS:
        return LogMass(peak.log_mass, np.inf)
    best, log_width = climber.given(peak.x, is_spread) if n_spreads else peak, 0.0
    for i in np.flatnonzero(is_spread).tolist():
        nodes = [best]
        for step in peak.widths[i], -peak.widths[i]:
            nodes += _walk(climber, best, is_spread, i, step)
        nodes.sort(key=lambda node: node.x[i])
        best = max(nodes, key=lambda node: node.log_mass)
        heights = np.exp([node.log_mass - best.log_mass for node in nodes])
        log_width += np.log(trapezoid(heights, [node.x[i] for node in nodes]) / np.sqrt(2 * np.pi))
    misfit = _misfit(climber.surface.near(best.x), best, entries.rng)
    error = np.sqrt(misfit.error**2 + n_spreads * _COUPLING**2)
    return LogMass(best.log_mass + log_width + misfit.log, float(error))


def _walk(climber: Climber, start: Peak, is_held: np.ndarray, i: int, step: float) -> list[Peak]:
    """The Gaussians as entry `i` moves one way, with steps that change the log mass by about 1."""
    nodes, top = [start], start.log_mass
    while len(nodes) <= _MAX_NODES and nodes[-1].log_mass > top - _TAIL:
        x = nodes[-1].x.copy()
        x[i] += step
        node = climber.given(x, is_held, nodes[-1].axes)
        if not np.isfinite(change := abs(node.log_mass - nodes[-1].log_mass)):
            break
        nodes.append(node)
        top, step = max(top, node.log_mass), step * (1.5 if change < 0.5 else 1)
    return nodes[1:]


def _misfit(density: Density, peak: Peak, rng: np.random.Generator) -> LogMass:
    """The density's mass over that of the peak's Gaussian: 1, unless its draws say otherwise."""
    normals = rng.standard_normal((_DRAWS, peak.axes.shape[1]))
    logp = np.array([density(peak.x + peak.axes @ z)[0] for z in normals])
    log_weights = logp - peak.logp + (normals**2).sum(axis=1) / 2
    if len(finite := log_weights[np.isfinite(log_weights)]) < 2:
        return LogMass(0.0, np.inf)
    estimate = logsumexp(finite) - np.log(_DRAWS)
    seen = np.exp(finite - estimate) @ np.exp(finite - estimate) / _DRAWS**2 - 1 / _DRAWS
    # Uneven weights understate their own variance, so take that of log-normal ones with their tail.
    sd = np.diff(np.quantile(finite, [0.5, 0.93]))[0] / 1.5
    error = np.sqrt(max(seen, np.logaddexp(sd**2, np.log(_DRAWS - 1)) - np.log(_DRAWS), 0))
    return LogMass(estimate if abs(estimate) > 2 * error else 0.0, float(error))
