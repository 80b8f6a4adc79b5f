"""A differentiable stand-in for a black box: its sparse-grid interpolant over the posterior."""

import math
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from functools import cache
from typing import NamedTuple

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pymc_probnum.black_box.polynomial import IDENTITY, LOG, LOGIT, TERM_WIDTH, Polynomial
from pymc_probnum.estimators.leja import Rule, normal_rule
from pymc_probnum.estimators.sparse_grid.criteria import InterpolationCriterion
from pymc_probnum.estimators.sparse_grid.grid import SparseGrid
from pymc_probnum.estimators.sparse_grid.refinement import AdaptiveGrid
from pymc_probnum.inputs import current_shape
from pymc_probnum.workers import OutOfTimeError, unhurried

type Solve = Callable[[np.ndarray], np.ndarray]  # the outputs for each row of parameters

# A miss is the root mean square error, in units of each output's posterior sd. With d parameters
# it moves the log-density by about sqrt(d) times as much.
TOLERANCE = 0.01
_PROBES, _FAR_OFF = 48, 5
_MAX_NODES, _MAX_SURPLUSES = 3000, 2_000_000  # every gradient reads all the surpluses
_LEVELS = 6  # along each axis, so that the degree is at most 12
_GROWTH = 0.6  # of the grid, from one comparison with the probes to the next
_PATIENCE, _GAIN = 4, 0.7  # give up once this many rounds leave more than this share of the miss


class BoxSurrogate:
    """Outputs of this `shape`, as a polynomial in the vector `x`.

    Attributes:
        solution: The stand-in, a graph of `x` and the coefficients.
        coefficients: Shared data, whose names begin with `name`. A new fit compiles nothing.
        miss: That at the draws which it was last given.
        tolerance: The miss that a fit aims at.
    """

    def __init__(self, shape: tuple[int, ...], x: TensorVariable, name: str) -> None:
        self.miss, self.tolerance = np.inf, TOLERANCE
        self._fitted: _Interpolant | None = None
        (d,) = current_shape(x) or ()
        n = math.prod(shape)
        shapes = {"frame": (d + 1, d), "terms": (1, TERM_WIDTH), "weights": (d + 2, n)}
        self.coefficients = [pytensor.shared(np.zeros(x), f"{name}_{i}") for i, x in shapes.items()]
        self.solution = pt.specify_shape(Polynomial()(*self.coefficients, x), n).reshape(shape)

    def fit(self, points: np.ndarray, solve: Solve) -> bool:
        """Fit it where these draws lie, unless it fits already. Says if it was far off there."""
        probes = points[np.linspace(0, len(points) - 1, min(_PROBES, len(points)), dtype=int)]
        with nullcontext() if self._fitted else unhurried():  # even a late run needs one fit
            values = solve(probes).reshape(len(probes), -1)
        if not (works := np.isfinite(values).all(axis=1)).any():
            return False
        probes, values = probes[works], values[works]
        before = self.miss = self._fitted.miss(probes, values) if self._fitted else np.inf
        if before < self.tolerance:
            return False
        self._fitted = _Refinement(points, solve, probes, values).best(self.tolerance)
        for shared, array in zip(self.coefficients, self._fitted.polynomial(), strict=True):
            shared.set_value(np.ascontiguousarray(array))
        self.miss = self._fitted.miss(probes, values)
        return before > _FAR_OFF * max(self.miss, TOLERANCE)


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

    def polynomial(self) -> list[np.ndarray]:
        """The `frame`, `terms` and `weights` of a `Polynomial`."""
        layout, unit = self.grid.layout[: len(self.surpluses)], np.eye(len(self.centre))
        nodes = layout[:, 3]
        ahead, behind = (self.grid.interpolate(self.surpluses, x) for x in (unit, -unit))
        return [
            np.vstack([np.linalg.inv(self.axes), self.centre]),
            np.column_stack([layout[:, :3], _rule().scale[nodes], _rule().roots[nodes]]),
            np.vstack([self.surpluses, (ahead - behind) / 2, self.link]),
        ]


class _Refinement:
    """A grid along the principal axes of `points`, judged by the `values` at `probes`."""

    def __init__(
        self, points: np.ndarray, solve: Solve, probes: np.ndarray, values: np.ndarray
    ) -> None:
        self._solve, self._probes, self._probed = solve, probes, values
        self._centre, self._axes = points.mean(axis=0), _principal_axes(points)
        self._run: AdaptiveGrid | None = None

    def best(self, tolerance: float) -> _Interpolant:
        """Refine until the probes are met, more nodes are of no use, or the time is up."""
        rounds = self._rounds()
        with unhurried():
            fits = [next(rounds)]
        misses = [fits[0].miss(self._probes, self._probed)]
        with suppress(OutOfTimeError, StopIteration):
            while tolerance <= min(misses) <= _GAIN * min(misses[:-_PATIENCE], default=np.inf):
                fits.append(next(rounds))
                misses.append(fits[-1].miss(self._probes, self._probed))
        return fits[np.argmin(misses)]

    def _rounds(self) -> Iterator[_Interpolant]:
        d, n = len(self._centre), self._probed.shape[1]
        limit = max(min(_MAX_NODES, _MAX_SURPLUSES // n), 2 * d + 1)
        self._run = run = AdaptiveGrid(self._at_nodes, [_rule()] * d)
        criterion, allowance, size = InterpolationCriterion(self._columns), 2 * d, 0
        while allowance > 0 and run.grid.size > size:
            size = run.grid.size
            run.advance(criterion, allowance)
            yield self._interpolant(run)
            allowance = min(max(int(_GROWTH * run.grid.size), 6 * d), limit - run.grid.size)

    def _link(self, values: np.ndarray) -> np.ndarray:
        """Rates and probabilities must stay in range, and their logarithms are often straighter."""
        seen = np.vstack([values, self._probed])
        bounded = np.where((seen < 1).all(axis=0), LOGIT, LOG)
        return np.where((seen > 0).all(axis=0), bounded, IDENTITY)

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
    return np.select([link == LOG, link == LOGIT], [logs, logs - np.log1p(-values)], values)


def _unlinked(linked: np.ndarray, link: np.ndarray) -> np.ndarray:
    odds = np.exp(linked.clip(-700, np.where(link == LOG, 700, 36)))
    return np.select([link == LOG, link == LOGIT], [odds, odds / (1 + odds)], linked)


def _units(linked: np.ndarray, link: np.ndarray) -> np.ndarray:
    """Each output's sd, but well above its rounding errors."""
    sizes = abs(linked).max(axis=0) + (link != IDENTITY)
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
