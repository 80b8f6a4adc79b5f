"""Chains that agree with one another may all have settled in a minor mode."""

import numpy as np
from pytensor.gradient import NullTypeGradError

from pymc_probnum.inference.found import PosteriorMode
from pymc_probnum.inference.start import BRIEF_SWEEP, search_modes
from pymc_probnum.inputs import INTERPRETED

from .cloud import OfPoints
from .fit import Fit

_MAX_DIMENSIONS = 100
_N_MODES, _N_DRAWS = 3, 50


@np.errstate(all="ignore")
def other_mass(fit: Fit, seconds: float) -> float | None:
    """A lower bound on the log of the mass of a mode that the draws miss, over that of theirs.

    Laplace's masses mislead at the tip of a funnel, so both are bounded instead: a log-mass is the
    mean log-density plus the entropy, which is at most that of a Gaussian. It is None if no
    search can be made.
    """
    points = fit.cloud.points
    if (
        fit.density is None
        or fit.nuisance
        or fit.cloud.discrete
        or len(fit.centre) > _MAX_DIMENSIONS
    ):
        return None
    try:
        seed = int(fit.rng.integers(2**31))
        start = search_modes(
            fit.model, max_seconds=seconds, random_seed=seed, mode=INTERPRETED, sweep=BRIEF_SWEEP
        )
    except (ValueError, NotImplementedError, NullTypeGradError):
        return None  # no gradient, or no density at the prior's draws
    logp, some = fit.cloud.logp(fit.density), fit.order[:_N_DRAWS]
    offsets = np.linalg.solve(fit.root.T, np.array([x.x - fit.centre for x in start.modes]).T)
    is_missed = np.linalg.norm(offsets, axis=0) > np.linalg.norm(fit.normals, axis=1).max()
    missed = [mode for mode, is_so in zip(start.modes, is_missed, strict=True) if is_so]
    if not missed:
        return -np.inf
    at_most = logp(points[some], some).mean() + np.linalg.slogdet(fit.root)[1]
    return max(_least_mass(mode, logp, fit.rng) for mode in missed[:_N_MODES]) - at_most


def _least_mass(mode: PosteriorMode, logp: OfPoints, rng: np.random.Generator) -> float:
    """The evidence lower bound, under Laplace's Gaussian or a narrower one if the mode curves."""
    steps, origins = mode.draws(_N_DRAWS, rng) - mode.x, np.zeros(_N_DRAWS, int)
    return max(
        logp(mode.x + scale * steps, origins).mean() + np.linalg.slogdet(scale * mode.axes)[1]
        for scale in (1, 0.5, 0.1)
    )
