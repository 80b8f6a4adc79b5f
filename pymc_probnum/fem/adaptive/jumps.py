"""Finds where a function of `x` jumps inside elements, and cuts the mesh there.

A jump inside an element leaves an error of first order in any polynomial space. Only jumps that
stay in place as the parameters vary are followed.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pymc_probnum.remainder.draws import Sample

from .simplices import Segments, Simplices

SEARCHED_DRAWS = 3
PASSES = 3  # a thin layer crosses an edge twice, and each cut makes new edges
INTERVALS = 32  # into which an edge is divided
ZOOMS = (6, *[32] * 6)  # the same for the interval that holds the jump; the first discards most
PRECISION = 1e-10  # edges this short, as a share of the domain, still follow a located jump
MAX_POINTS = 30_000  # a large mesh has fewer intervals, but at least the next number
MIN_INTERVALS = 3
JUNCTION_WIDTHS = 0.25 ** np.arange(18)
MARGIN = 1e-3  # a jump this close to the end of a segment is at that end
# An edge is scanned just off it, in case it runs along a jump, and zoomed in on inside the mesh.
SCAN_OFFSET, ZOOM_OFFSET = 1e-5, 1e-12
SHORTEST_EDGE = 1e-6  # that is scanned, as a share of the domain

# From points `(dim, n)` to values, with a row for each time.
type Term = Callable[[np.ndarray], TensorVariable]


@dataclass(frozen=True, eq=False)
class Interfaces:
    """Those of some terms of an equation, at the parameter points of `sample`.

    Both methods return the cut simplices, and the parent of each.
    """

    terms: list[Term]
    sample: Sample

    def followed(self, simplices: Simplices, first_new: int = 0) -> tuple[Simplices, np.ndarray]:
        """Cuts each edge at its jumps, if it has a vertex numbered `first_new` or higher."""
        parents = np.arange(len(simplices))
        for _ in range(PASSES):
            is_open = (simplices.edges[1] >= first_new) & _is_scanned(simplices)
            edges = np.flatnonzero(is_open)
            intervals = int(np.clip(MAX_POINTS // max(len(edges), 1), MIN_INTERVALS, INTERVALS))
            found, shares = self._crossings(simplices.segments(edges), intervals)
            if not len(found):
                break
            crossed = edges[found]
            beside = simplices.edges_of[:, np.isin(simplices.edges_of, crossed).any(axis=0)]
            beside = np.setdiff1d(np.intersect1d(beside, edges), crossed)
            touched, places = self._junctions(simplices.segments(beside))
            first_new = simplices.n_vertices
            simplices, step = simplices.split(
                np.r_[crossed, beside[touched]], np.r_[shares, places]
            )
            parents = parents[step]
        return simplices, parents

    def followed_closely(self, simplices: Simplices) -> tuple[Simplices, np.ndarray]:
        """Halves each edge that is a chord of a curved jump and cuts again, to show what it missed.

        Such a jump passes between the edge's middle and the centre of a simplex.
        """
        found, _ = self._crossings(simplices.medians(), MIN_INTERVALS)
        chords = np.unique(simplices.edges_of.ravel()[found])
        halved, parents = simplices.split(chords[_is_scanned(simplices)[chords]], 0.5)
        again, step = self.followed(halved, simplices.n_vertices)
        return again, parents[step]

    def _crossings(self, segments: Segments, intervals: int) -> tuple[np.ndarray, np.ndarray]:
        """Those of `segments` on which a term jumps, and how far along each."""
        shares = np.full(len(segments), np.nan)
        for term in self.terms if len(segments) else ():
            found, places = self._search(term, segments, intervals)
            shares[found] = places
        found = np.flatnonzero(~np.isnan(shares))
        return found, shares[found]

    def _junctions(self, segments: Segments) -> tuple[np.ndarray, np.ndarray]:
        """Where jumps meet on a segment of one value throughout, as on a chequerboard's diagonal.

        A jump beside the segment is tracked as the scan narrows and closes in on it.
        """
        shares = np.full(len(segments), np.nan)
        for term in self.terms:
            which, centre = np.arange(len(segments)), np.full(len(segments), 0.5)
            size, offsets = np.zeros(len(which)), np.linspace(-0.5, 0.5, INTERVALS + 1)[:, None]
            for width in JUNCTION_WIDTHS:
                if not len(which):
                    break
                scan = (centre + width * offsets).clip(MARGIN, 1 - MARGIN)
                changes = self._changes(term, segments.points(which, scan, width / 10))
                is_jump = changes.max(axis=0) > size / 2
                centre = scan[changes.argmax(axis=0), np.arange(len(which))][is_jump]
                which, size = which[is_jump], changes.max(axis=0)[is_jump]
            shares[which] = centre
        found = np.flatnonzero(~np.isnan(shares))
        return found, shares[found]

    def _search(
        self, term: Term, segments: Segments, intervals: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Zooms in on each segment's largest change. Only a jump keeps its size meanwhile."""
        which = np.arange(len(segments))
        start, width, size = np.full(len(which), MARGIN), 1 - 2 * MARGIN, np.zeros(len(which))
        for zoom, n in enumerate((intervals, *ZOOMS)):
            shares = start + np.linspace(0, width, n + 1)[:, None]
            x = segments.points(which, shares, ZOOM_OFFSET if zoom else SCAN_OFFSET)
            changes = self._changes(term, x)
            largest = changes.max(axis=0)
            is_jump = largest > np.maximum(size / 2, 2 * np.median(changes, axis=0))
            start = shares[changes.argmax(axis=0), np.arange(len(which))][is_jump]
            which, size, width = which[is_jump], largest[is_jump], width / n
            if not len(which):
                break
        return which, start + width / 2

    def _changes(self, term: Term, x: np.ndarray) -> np.ndarray:
        """How much `term` changes between the points `x`, `(dim, point, segment)`.

        A change counts if most parameter points have it, at more than one time.
        """
        values = sampled(term, self.sample, x)
        changes = np.abs(np.diff(values, axis=2))
        # Neither rounding nor the underflow of a narrow peak's tail is a jump.
        sizes = np.abs(values)
        changes[changes < 1e-9 * sizes[:, :, 1:] + 1e-15 * sizes.max((1, 2, 3), keepdims=True)] = 0
        median = np.sort(changes, axis=0)[(len(changes) - 1) // 2]
        return np.sort(median, axis=0)[-2:][0]  # the second largest, unless there is only one time


def sampled(term: Term, sample: Sample, x: np.ndarray) -> np.ndarray:
    """Its values `(draw, time, ...)` at the points `x`, `(dim, ...)`; 0 for those not finite."""
    values = term(x.reshape(len(x), -1))
    (values,) = sample([pt.broadcast_to(values, (values.shape[0], x[0].size))])
    return np.nan_to_num(values, posinf=0, neginf=0).reshape(*values.shape[:2], *x.shape[1:])


def _is_scanned(simplices: Simplices) -> np.ndarray:
    """Which edges are so long that rounding does not undo the offset of their scan."""
    return simplices.lengths > max(SHORTEST_EDGE, 1000 * simplices.shortest)
