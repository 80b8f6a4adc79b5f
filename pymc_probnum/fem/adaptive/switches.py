"""Finds the times at which a term of the equation jumps, and pulses between the steps."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pytensor.tensor as pt
import skfem
from pytensor.tensor import TensorVariable

from pymc_probnum.remainder.draws import Sample

from ..coefficient import Coefficient, functions
from ..equation import Equation
from ..geometry import corners, facet_middles
from ..time_grid import TimeGrid
from .features import refined_at_features
from .jumps import Interfaces, Term
from .simplices import Simplices

MAX_PLACES = 256  # at which a source is watched
INTERVALS_PER_STEP = 2


def timed_terms(
    equation: Equation, t0: float, coefficients: Sequence[Coefficient] = ()
) -> list[Term]:
    """Functions of the time since `t0`, which jump where the data or the `coefficients` do."""
    mesh = equation.space.root.mesh
    centres = np.random.default_rng(0).permutation(corners(mesh).mean(axis=1), axis=1)
    sources = (x.source for x in equation.each)
    places = [(term, centres[:, :MAX_PLACES]) for term in functions(*coefficients, *sources)]
    for experiment in equation.each:
        for part in experiment.conditions:
            places += [(f, facet_middles(mesh, part.facets)) for f in (part.value, part.transfer)]
        if experiment.point_sources is not None:
            places.append(experiment.point_sources[::-1])
    return [partial(_watched, f, x, t0) for f, x in places if f.takes_time]


def switches(terms: list[Term], grid: TimeGrid, sample: Sample) -> tuple[tuple[float, ...], int]:
    """When they jump, and into how many parts a step must be split to feel every smooth pulse."""
    if not terms:
        return (), 1
    scan = grid.split(INTERVALS_PER_STEP)
    # An irrational share of each interval, so that no node lies where a user would put a switch.
    nodes = np.r_[grid.t0, scan.stages(np.pi - 3), grid.nodes[-1]] - grid.t0
    whole = Simplices.of(skfem.MeshLine(nodes))
    jumps = Interfaces(terms, sample)
    cut = jumps.followed(whole)[0]
    graded = refined_at_features(cut, terms, sample)
    later = jumps.followed(graded, cut.n_vertices)[0].mesh.p[0, graded.n_vertices :]
    times = np.r_[cut.mesh.p[0, whole.n_vertices :], later]
    # A pulse with sharp ends needs no shorter steps, since a step takes the mean over its parts.
    ends = graded.mesh.p[0, graded.edges[:, graded.edges[1] >= cut.n_vertices]]
    steps = grid.lengths[np.searchsorted(grid.nodes[1:-1], grid.t0 + ends.mean(axis=0))]
    is_smooth = (np.abs(ends[0, :, None] - times) > steps[:, None]).all(axis=1)
    parts = (steps / np.ptp(ends, axis=0))[is_smooth].max(initial=1)
    return tuple(np.sort(grid.t0 + times)), int(2 ** np.ceil(np.log2(parts)))


def _watched(term: Coefficient, x: np.ndarray, t0: float, elapsed: np.ndarray) -> TensorVariable:
    """One number for each time, which jumps if `term` does at any of the places `x`."""
    values = term.at(x, t0 + elapsed[0])
    return pt.dot(values, np.random.default_rng(0).uniform(1, 2, values.type.shape[1]))[None]
