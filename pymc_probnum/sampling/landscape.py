"""Whether a search with a coarse solver can have seen all the modes of the equation's posterior."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from pymc_probnum.diagnostics.solver_check.reference import NoFinerLevel

from .accurate import AccurateSolver

# A point's misfit is sqrt(2 (top - logp)): its distance from the best fit, in sds of the noise.
_DISTORTION = 0.25  # of a misfit; a solver that errs by less keeps the shape of the density
_HARMLESS = 1.0  # an error in a misfit
_MASSLESS = 6.0  # a misfit
_RETESTED, _MAX_CLIMB = 8, 3


class Doubts(NamedTuple):
    """Where a finer solver might have modes that the coarse one lacks.

    Attributes:
        member: The first of the reference's sequence that has the shape of the next.
        optima: Which optima, other than the highest, the solver's error might raise to matter.
        draws: At which of the prior's draws it distorts the density, the worst first.
    """

    member: int
    optima: np.ndarray
    draws: np.ndarray


@np.errstate(invalid="ignore")
def doubts(solver: AccurateSolver, member: int, optima: np.ndarray, prior: np.ndarray) -> Doubts:
    """About a search with that `member`. The error at one mode says nothing of that elsewhere."""
    points, n = np.vstack([optima, prior]), len(optima)
    logps = solver.logp(member, points), solver.logp(member + 1, points)
    top = np.max(logps)
    coarse, fine = _misfits(np.array(logps), top)
    typical = _median(fine[n:])
    distortions = _distortions(coarse[n:], fine[n:], typical)
    order = np.argsort(-distortions)
    draws = order[distortions[order] > _DISTORTION]

    errors = np.nan_to_num(abs(fine - coarse), posinf=0)
    error = max(errors[:n].max(), _median(errors[n:]))
    could_rise = coarse[1:n] - coarse[0] < _MASSLESS + 3 * error
    rivals = 1 + np.flatnonzero(could_rise & (error > _HARMLESS))

    suspects, last = n + draws[:_RETESTED], member + _MAX_CLIMB
    member, coarse = member + 1, fine[suspects]
    with suppress(NoFinerLevel):
        while len(suspects) and member < last:
            fine = _misfits(solver.logp(member + 1, points[suspects]), top)
            is_distorted = _distortions(coarse, fine, typical) > _DISTORTION
            suspects, coarse = suspects[is_distorted], fine[is_distorted]
            member += bool(len(suspects))
    return Doubts(member, rivals, draws)


def _misfits(logp: np.ndarray, top: float) -> np.ndarray:
    return np.sqrt(2 * (top - logp).clip(0))


def _distortions(coarse: np.ndarray, fine: np.ndarray, typical: float) -> np.ndarray:
    """Infinite where the coarse solver alone fails, and 0 where the finer one does."""
    scale = np.maximum(np.minimum(coarse, fine), max(typical, _MASSLESS))
    return np.where(np.isfinite(fine), abs(fine - coarse) / scale, 0)


def _median(values: np.ndarray) -> float:
    finite = values[np.isfinite(values)]
    return float(np.median(finite)) if len(finite) else 0.0
