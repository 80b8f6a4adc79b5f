"""Finds peaks, pits and small inclusions that lie between the quadrature points.

No solve would notice those, so a dense scan does, and the mesh is halved until one would.
"""

import numpy as np
from scipy.stats import qmc

from pymc_probnum.remainder.draws import Sample

from .jumps import Term, sampled
from .lagrange import quadrature
from .simplices import Simplices

SCANNED_POINTS = 40_000
MOST_IN_A_SIMPLEX = 4096
MAX_PASSES = 30
NOTICEABLE = 0.02  # of a term's range


def refined_at_features(simplices: Simplices, terms: list[Term], sample: Sample) -> Simplices:
    """Refined until no term leaves by far the range that it has at the quadrature points nearby."""
    dim, which = len(simplices.X), np.arange(len(simplices))
    few = quadrature(dim, 1)[0]
    for _ in range(MAX_PASSES if terms else 0):
        n = min(SCANNED_POINTS // len(which), MOST_IN_A_SIMPLEX)
        if n < 4 * few.shape[1]:  # the check's own points are about as dense
            break
        # The gaps between sorted uniform numbers are uniform on a simplex.
        many = np.diff(np.sort(qmc.Halton(dim, seed=0).random(n)), prepend=0).T
        hides = np.zeros(len(which), bool)
        for term in terms:
            # The median, since a peak that one point happens to hit is lost on the next mesh.
            seen = np.median(_values(term, sample, simplices, few, slice(None)), axis=2)
            scanned = _values(term, sample, simplices, many, which)
            highest, lowest = (
                sign * _about_each(simplices, sign * seen)[..., which] for sign in (1, -1)
            )
            beyond = np.maximum(scanned.max(axis=2) - highest, lowest - scanned.min(axis=2))
            whole = np.ptp(seen, axis=(1, 2)) + np.ptp(scanned, axis=(1, 2, 3))
            least = NOTICEABLE * whole + 1e-9 * np.abs(seen).max(axis=(1, 2))
            is_beyond = beyond > np.maximum(2 * (highest - lowest), least[:, None, None])
            # A feature that moves with the parameters is left to the check.
            hides |= is_beyond.any(axis=1).mean(axis=0) > 1 / 2
        if not hides.any():
            break
        first_new = simplices.n_vertices
        simplices = simplices.bisected(simplices.edges_of[:, which[hides]].ravel())
        if not len(which := np.flatnonzero(simplices.t[-1] >= first_new)):
            break
    return simplices


def _values(
    term: Term, sample: Sample, simplices: Simplices, Y: np.ndarray, which: np.ndarray | slice
) -> np.ndarray:
    """At the reference points `Y` of some simplices, `(draw, time, point, simplex)`."""
    return sampled(term, sample, simplices.placed(simplices.in_frame(Y, which), which))


def _about_each(simplices: Simplices, values: np.ndarray) -> np.ndarray:
    """For each simplex, the largest value of those that touch it. They are on the last axis."""
    at_vertices = np.full((simplices.n_vertices, *values.T.shape[1:]), -np.inf)
    for vertices in simplices.t:
        np.maximum.at(at_vertices, vertices, values.T)
    return at_vertices[simplices.t].max(axis=0).T
