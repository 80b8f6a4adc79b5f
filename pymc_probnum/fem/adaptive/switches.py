"""Finds the times at which a source or a boundary value jumps."""

from functools import partial

import numpy as np
import pytensor.tensor as pt
import skfem
from pytensor.tensor import TensorVariable

from pymc_probnum.prior_draws import Sample

from ..coefficient import Coefficient
from ..equation import Equation
from ..geometry import corners, facet_middles
from ..time_grid import TimeGrid
from .jumps import Interfaces, Term
from .simplices import Simplices

MAX_PLACES = 256  # at which a source is watched
INTERVALS_PER_STEP = 2


def switches(equation: Equation, grid: TimeGrid, sample: Sample) -> tuple[float, ...]:
    mesh = equation.space.root.mesh
    centres = np.random.default_rng(0).permutation(corners(mesh).mean(axis=1), axis=1)
    places = [(equation.source, centres[:, :MAX_PLACES])]
    places += [(part.value, facet_middles(mesh, part.facets)) for part in equation.conditions]
    if equation.point_sources is not None:
        places.append(equation.point_sources[::-1])
    terms: list[Term] = [partial(_watched, f, x, grid.t0) for f, x in places if f.takes_time]
    if not terms:
        return ()
    # Irrational, so that no node of this scan lies where a user would put a switch.
    scan = grid.split(INTERVALS_PER_STEP)
    nodes = np.r_[grid.t0, scan.stages(np.pi - 3), grid.nodes[-1]] - grid.t0
    whole = Simplices.of(skfem.MeshLine(nodes))
    cut = Interfaces(terms, sample).followed(whole)[0]
    return tuple(np.sort(grid.t0 + cut.mesh.p[0, whole.n_vertices :]))


def _watched(term: Coefficient, x: np.ndarray, t0: float, elapsed: np.ndarray) -> TensorVariable:
    """One number for each time, which jumps if `term` does at any of the places `x`."""
    values = term.at(x, t0 + elapsed[0])
    return pt.dot(values, np.random.default_rng(0).uniform(1, 2, values.type.shape[1]))[None]
