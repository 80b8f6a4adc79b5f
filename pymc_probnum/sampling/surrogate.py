"""A differentiable stand-in for a black box: its sparse-grid interpolant over the posterior."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pymc_probnum.estimators.leja import Rule, normal_rule
from pymc_probnum.estimators.sparse_grid.criteria import InterpolationCriterion
from pymc_probnum.estimators.sparse_grid.grid import NEVER, SparseGrid
from pymc_probnum.estimators.sparse_grid.refinement import AdaptiveGrid
from pymc_probnum.estimators.sparse_grid.surrogate_graph import basis_table, factor_places
from pymc_probnum.inputs import current_shape

type Solve = Callable[[np.ndarray], np.ndarray]  # the outputs for each row of parameters

# A miss is the root mean square error, in units of each output's posterior sd. With d parameters
# it moves the log-density by about sqrt(d) times as much.
TOLERANCE = 0.01
_PROBES = 48
_MAX_NODES, _MAX_SURPLUSES = 3000, 2_000_000  # every gradient reads all the surpluses
_MAX_FACTORS = 7  # a basis function with more would take a grid of 3**8 nodes
_LEVELS = 6  # along each axis, so that the degree is at most 12
_REACH = 5.0  # in sds. Beyond it a polynomial would run wild, so the stand-in goes on straight.
_GROWTH = 0.6  # of the grid, from one comparison with the probes to the next
_PATIENCE, _GAIN = 4, 0.7  # give up once this many rounds leave more than this share of the miss


class Surrogate:
    """Outputs of this `shape`, as a polynomial in the vector `x`.

    Attributes:
        solution: The stand-in, a graph of `x` and the coefficients.
        coefficients: Shared data, whose names begin with `name`. A new fit compiles nothing.
        tolerance: The miss that a fit aims at.
    """

    def __init__(self, shape: tuple[int, ...], x: TensorVariable, name: str) -> None:
        self.tolerance = TOLERANCE
        self._fitted: _Interpolant | None = None
        (size,) = current_shape(x) or ()
        zero = _Polynomial.zero(size, math.prod(shape))
        self.coefficients = [
            pytensor.shared(array, f"{name}_{field}") for field, array in zero._asdict().items()
        ]
        outputs = _Polynomial(*self.coefficients).of(pt.specify_shape(x, (size,)))
        self.solution = outputs.reshape(shape)

    def fit(self, points: np.ndarray, solve: Solve) -> float:
        """Fit it where these draws of the posterior lie, unless it fits already. Gives its miss."""
        probes = points[np.linspace(0, len(points) - 1, min(_PROBES, len(points)), dtype=int)]
        values = solve(probes).reshape(len(probes), -1)
        if not (works := np.isfinite(values).all(axis=1)).any():
            return np.inf
        probes, values = probes[works], values[works]
        if self._fitted and (miss := self._fitted.miss(probes, values)) < self.tolerance:
            return miss
        self._fitted = _Refinement(points, solve, probes, values).best(self.tolerance)
        for shared, array in zip(self.coefficients, self._fitted.polynomial(), strict=True):
            shared.set_value(np.ascontiguousarray(array))
        return self._fitted.miss(probes, values)


class _Polynomial(NamedTuple):
    """An interpolant in `z = (x - centre) @ whitening`. The fields are all arrays, or all tensors.

    It gives the logit of the outputs where `link` is 2, their logarithm where it is 1, and else
    the outputs themselves. `places` names each basis function's factors.
    """

    centre: Any
    whitening: Any
    places: Any
    surpluses: Any
    slopes: Any
    link: Any

    @classmethod
    def zero(cls, d: int, n: int) -> "_Polynomial":
        places = np.zeros((min(d, _MAX_FACTORS), 1), np.int64)
        arrays = map(np.zeros, [(1, n), (d, n), n])
        return cls(np.zeros(d), np.zeros((d, d)), places, *arrays)

    def of(self, x: TensorVariable) -> TensorVariable:
        (d,) = x.type.shape
        z = pt.specify_shape((x - self.centre) @ self.whitening, (d,))
        inside = z.clip(-_REACH, _REACH)
        table, _ = basis_table(_axes_in_full(d), inside)
        basis = pt.mul(1.0, *(table[self.places[i]] for i in range(min(d, _MAX_FACTORS))))
        y = basis @ self.surpluses + (z - inside) @ self.slopes
        is_log = pt.eq(self.link, 1)
        unbounded = pt.switch(is_log, pt.exp(is_log * y), y)
        return pt.switch(pt.eq(self.link, 2), pt.sigmoid(y), unbounded)


class _Interpolant(NamedTuple):
    """The first rounds of `grid`, as many as `surpluses` cover, in `x = centre + z @ axes`."""

    centre: np.ndarray
    axes: np.ndarray
    grid: SparseGrid
    surpluses: np.ndarray
    link: np.ndarray

    def miss(self, points: np.ndarray, values: np.ndarray) -> float:
        z = (points - self.centre) @ np.linalg.inv(self.axes)
        linked = _linked(values, self.link)
        errors = (self.grid.interpolate(self.surpluses, z) - linked) / _units(linked, self.link)
        return float(np.nan_to_num(np.sqrt((errors**2).mean()), nan=np.inf))

    def polynomial(self) -> _Polynomial:
        d = len(self.centre)
        factors = factor_places(self.grid, _LEVELS)[:_MAX_FACTORS, : len(self.surpluses)]
        places = np.pad(factors, [(0, min(d, _MAX_FACTORS) - len(factors)), (0, 0)])
        ahead, behind = (self.grid.interpolate(self.surpluses, s * np.eye(d)) for s in (1.0, -1.0))
        whitening, slopes = np.linalg.inv(self.axes), (ahead - behind) / 2
        return _Polynomial(self.centre, whitening, places, self.surpluses, slopes, self.link)


class _Refinement:
    """A grid along the principal axes of `points`, judged by the `values` at `probes`."""

    def __init__(
        self, points: np.ndarray, solve: Solve, probes: np.ndarray, values: np.ndarray
    ) -> None:
        self._solve, self._probes, self._probed = solve, probes, values
        self._centre, self._axes = points.mean(axis=0), _principal_axes(points)
        self._run: AdaptiveGrid | None = None

    def best(self, tolerance: float) -> _Interpolant:
        """Refine until the probes are met, or more nodes are of no use."""
        d, n = len(self._centre), self._probed.shape[1]
        limit = max(min(_MAX_NODES, _MAX_SURPLUSES // n), 2 * d + 1)
        self._run = run = AdaptiveGrid(self._at_nodes, [_rule()] * d)
        criterion, allowance = InterpolationCriterion(self._columns), 2 * d
        fits, misses = [], []
        while allowance > 0:
            before = run.grid.size
            run.advance(criterion, allowance)
            fits.append(self._interpolant(run))
            misses.append(fits[-1].miss(self._probes, self._probed))
            earlier = min(misses[:-_PATIENCE], default=np.inf)
            if misses[-1] < tolerance or min(misses) > _GAIN * earlier or run.grid.size == before:
                break
            allowance = min(max(int(_GROWTH * run.grid.size), 6 * d), limit - run.grid.size)
        return fits[np.argmin(misses)]

    def _link(self, values: np.ndarray) -> np.ndarray:
        """Rates and probabilities must stay in range, and their logarithms are often straighter."""
        seen = np.vstack([values, self._probed])
        return (seen > 0).all(axis=0) * (1.0 + (seen < 1).all(axis=0))

    def _columns(self, values: np.ndarray) -> np.ndarray:
        """In units so small that the probes, not the grid's own estimate, end the refinement."""
        link = self._link(values)
        return _linked(values, link) / (TOLERANCE**4 * _units(_linked(self._probed, link), link))

    def _interpolant(self, run: AdaptiveGrid) -> _Interpolant:
        link = self._link(run.values)
        surpluses = run.grid.surpluses(_linked(run.values, link))
        return _Interpolant(self._centre, self._axes, run.grid, surpluses, link)

    def _at_nodes(self, z: np.ndarray) -> np.ndarray:
        """The outputs. A node where the solve fails takes the value that is expected there."""
        values = self._solve(self._centre + z @ self._axes).reshape(len(z), -1).copy()
        if (failed := ~np.isfinite(values).all(axis=1)).any():
            if self._run is None:
                return np.median(self._probed, axis=0, keepdims=True)
            fit = self._interpolant(self._run)
            values[failed] = _unlinked(fit.grid.interpolate(fit.surpluses, z[failed]), fit.link)
        return values


@np.errstate(all="ignore")
def _linked(values: np.ndarray, link: np.ndarray) -> np.ndarray:
    logs = np.log(values)
    return np.select([link == 1, link == 2], [logs, logs - np.log1p(-values)], values)


def _unlinked(linked: np.ndarray, link: np.ndarray) -> np.ndarray:
    odds = np.exp(linked.clip(-700, np.where(link == 1, 700, 36)))
    return np.select([link == 1, link == 2], [odds, odds / (1 + odds)], linked)


def _units(linked: np.ndarray, link: np.ndarray) -> np.ndarray:
    """Each output's sd, but well above its rounding errors."""
    sizes = abs(linked).max(axis=0) + (link > 0)
    return np.maximum(linked.std(axis=0), np.where(sizes > 0, 1e-9 * sizes, np.inf))


def _principal_axes(points: np.ndarray) -> np.ndarray:
    """Rows, each one sd long. They are those of the correlations, so units do not matter."""
    offsets = points - points.mean(axis=0)
    sds = np.maximum(offsets.std(axis=0), 1e-10 * abs(points).max(axis=0) + 1e-100)
    _, singular, directions = np.linalg.svd(offsets / sds, full_matrices=len(points) < len(sds))
    lengths = np.pad(singular, (0, len(sds) - len(singular))) / np.sqrt(len(points))
    # With few draws, some directions look narrow by chance.
    floor = 1e-6 if len(points) > 2 * len(sds) else 0.3
    return lengths.clip(floor)[:, None] * directions * sds


@cache
def _rule() -> Rule:
    whole = normal_rule()
    return Rule(whole.nodes[: 2 * _LEVELS + 1], whole.mesh, whole.log_mass, whole.log_density)


def _axes_in_full(d: int) -> SparseGrid:
    """A grid whose one-dimensional functions include those of any fit."""
    grid = SparseGrid([_rule()] * d)
    for axis in range(d):
        grid.open(axis, NEVER)
        grid.refine_axis(axis)
    grid.commit()
    return grid
