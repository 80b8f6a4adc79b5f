"""Sparse grids whose coordinates and rules are fitted to a posterior."""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.special import logsumexp

from pymc_probnum.estimators.leja import Rule, normal_rule, weighted_rule
from pymc_probnum.estimators.sparse_grid.criteria import ArrayMap
from pymc_probnum.estimators.sparse_grid.refinement import AdaptiveGrid

from .density import Posterior
from .gauss_newton import LinearisedMode
from .laplace_coordinates import LaplaceFrame
from .noise_frame import NoiseFrame

type GridBuilders = list[Callable[[], AdaptiveGrid]]

LEVELS = 40  # of a fitted rule


def fitted_grids(posterior: Posterior, mode: LinearisedMode) -> GridBuilders:
    """Ways to put a posterior with one mode on a sparse grid, the likeliest to work first."""
    ways = given_noise, rotated, along_ridge, along_axes
    return [builder for way in ways for builder in way(posterior, mode)]


def given_noise(posterior: Posterior, mode: LinearisedMode) -> GridBuilders:
    """With an axis for each unknown noise level."""
    if not posterior.likelihood.scaled:
        return []
    axes = np.arange(len(mode.x) + len(posterior.likelihood.scaled))
    rules, centre = [normal_rule()] * len(axes), np.zeros(len(axes))
    build = partial(_tilted, NoiseFrame(posterior, mode), rules, centre)
    return [partial(build, axes[len(mode.x) :]), partial(build, axes)]


def rotated(posterior: Posterior, mode: LinearisedMode) -> GridBuilders:
    """In a Laplace frame of the informed parameters, and of all others with a normal rule.

    A linear map of normal scores is normal again, so those join the frame at no loss. Under
    another prior, t(z) would make a weakly informed parameter's integrand harder.
    """
    axes, rules = mode.informed(), posterior.priors.rules
    weak = [j for j, rule in enumerate(rules) if rule is normal_rule() and j not in axes]
    if not weak and len(axes) < len(rules):
        return []
    frame = LaplaceFrame(posterior.priors, mode, np.array([*weak, *axes], int))
    return [partial(_tilted, _integrand(posterior, frame), frame.rules, frame.centre, axes)]


def along_ridge(posterior: Posterior, mode: LinearisedMode) -> GridBuilders:
    """In a frame that follows the informed parameters' mode as the others move."""

    def residuals(t: np.ndarray) -> np.ndarray:
        return posterior.evaluate(t)[0] * mode.weights

    axes = mode.informed()
    if not 0 < len(axes) < len(mode.x):
        return []
    frame = LaplaceFrame(posterior.priors, mode, axes, residuals=residuals)
    return [partial(_tilted, _integrand(posterior, frame), frame.rules, frame.centre, axes)]


def along_axes(posterior: Posterior, mode: LinearisedMode) -> GridBuilders:
    """In the priors' own coordinates, which suits data that press against their bounds."""
    priors = posterior.priors
    centre = priors.from_normal(mode.x[None])[0]
    return [partial(_tilted, _integrand(posterior), priors.rules, centre, mode.informed())]


def _integrand(posterior: Posterior, frame: LaplaceFrame | None = None) -> ArrayMap:
    """Maps points to a log weight, followed by the quantity of interest."""

    def function(u: np.ndarray) -> np.ndarray:
        t, logs = (u, 0.0) if frame is None else frame.to_prior(u)
        log_likelihood, quantity = posterior(t)
        return np.column_stack([logs + log_likelihood, quantity])

    return function


def _tilted(
    function: ArrayMap, rules: list[Rule], centre: np.ndarray, axes: np.ndarray
) -> AdaptiveGrid:
    """Move the weight's slices through `centre` along `axes` from the integrand into the rules.

    The new rules start at the centre, and put their nodes where the posterior is. What is left
    of the weight is constant if the posterior is a product.
    """
    rules, slices = list(rules), []
    for j in axes:
        rule = rules[j]
        line = np.tile(centre, (len(rule.mesh), 1))
        line[:, j] = rule.mesh
        logs = function(line)[:, 0]
        logs = np.maximum(logs - logs.max(), -1e4)
        logs -= logsumexp(rule.log_mass + logs) - logsumexp(rule.log_mass)
        first = int(np.abs(rule.mesh - centre[j]).argmin())
        mass, density = rule.log_mass + logs, rule.log_density + logs
        rules[j] = weighted_rule(rule.mesh, mass, density, first, LEVELS)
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
