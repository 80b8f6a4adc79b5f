"""Lines through a mode, followed as finely as the forward map winds along them.

The likelihood alone gives no sign of a sharp peak between two points. The predictions do: where
their path bends by as much as it misses the data, it may pass through the data in between.
"""

from typing import NamedTuple

import numpy as np

from pymc_probnum.estimators.sparse_grid.refinement import MAX_STORED
from pymc_probnum.estimators.stopping import TINY

from .density import Posterior
from .gauss_newton import LinearisedMode

MAX_LINES = 16
MAX_HALVINGS = 24
STRAY = 2.0  # how far the path may leave a chord, over how far its middle does
WINDING = 8  # bends at one spacing on one line. A smooth map has fewer.


class Scan(NamedTuple):
    peaks: np.ndarray  # of the density along the lines, highest first
    heights: np.ndarray
    is_winding: bool
    is_complete: bool


def scan_lines(posterior: Posterior, mode: LinearisedMode, shell: int, allowance: int) -> Scan:
    """Move each informed parameter alone, over the normal scores of size `shell` to `shell + 1`."""
    axes = mode.informed()
    axes = axes[np.argsort(mode.standard_deviations()[axes])[:MAX_LINES]]
    allowance = min(allowance, MAX_STORED // (8 * len(mode.residuals)))
    if not 0 < 6 * len(axes) <= allowance:
        return Scan(np.empty((0, len(mode.x))), np.empty(0), False, False)
    visited: list[np.ndarray] = []

    def points(lines: np.ndarray, scores: np.ndarray) -> np.ndarray:
        return np.where(np.arange(len(mode.x)) == lines[:, None], scores[:, None], mode.x)

    def residuals(lines: np.ndarray, scores: np.ndarray) -> np.ndarray:
        z = points(lines, scores)
        values = posterior.residuals(z)
        visited.append(np.array([lines, scores, posterior.logp(z, values)]))
        return values * mode.weights

    lines, starts, width = np.repeat(axes, 2), np.tile([-shell - 1.0, shell], len(axes)), 1.0
    first, last = residuals(lines, starts), residuals(lines, starts + width)
    is_winding, allowance = False, allowance - 2 * len(lines)
    for _ in range(MAX_HALVINGS):
        if not 0 < len(lines) <= allowance:
            break
        width, allowance = width / 2, allowance - len(lines)
        middle = residuals(lines, starts + width)
        bend = _distance_from_chord(middle, first, last)
        shortfall = np.linalg.norm(middle, axis=1) - np.linalg.norm(mode.residuals)
        halve = (bend > 1) & (STRAY * bend > shortfall)
        is_winding |= bool((np.bincount(lines[halve]) >= WINDING).any())
        lines, starts = np.tile(lines[halve], 2), np.r_[starts[halve], starts[halve] + width]
        first, last = np.r_[first[halve], middle[halve]], np.r_[middle[halve], last[halve]]

    is_complete = not len(lines)
    table = np.unique(np.hstack(visited), axis=1)  # line by line, in order of the score
    lines, scores, logp = table[:, _is_peak(*table)]
    order = np.argsort(-logp)
    return Scan(points(lines, scores)[order], logp[order], is_winding, is_complete)


def _distance_from_chord(points: np.ndarray, first: np.ndarray, last: np.ndarray) -> np.ndarray:
    chords, offsets = last - first, points - first
    along = np.vecdot(offsets, chords) / (np.vecdot(chords, chords) + TINY)
    return np.linalg.norm(offsets - np.clip(along, 0, 1)[:, None] * chords, axis=1)


def _is_peak(lines: np.ndarray, scores: np.ndarray, logp: np.ndarray) -> np.ndarray:
    """Whether each point is above its neighbours. The end of a stretch has only one."""
    is_gap = (np.diff(lines) != 0) | (np.diff(scores) > 0.5)
    rises = np.diff(logp)
    return np.r_[True, is_gap | (rises > 0)] & np.r_[is_gap | (rises <= 0), True]
