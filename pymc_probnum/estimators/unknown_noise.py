"""A noise level with a prior of its own, integrated out of the likelihood.

For n residuals whose squares sum to S, the likelihood becomes

    m(S) = E[sigma^-n exp(-S / (2 sigma^2))]

under sigma's prior. That is a function of one variable, so sigma costs no forward solves.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import chebyshev
from scipy.special import logsumexp

from .priors import Priors
from .stopping import TINY
from .tails import MAX_SCORE

DEPTH = 80.0  # in the log of the integrand, below its peak
SEARCH_POINTS, RULE_POINTS = 33, 193
DEGREE = 11
ACCURACY = 1e-10  # of log m(S)
LARGEST_LOG = 150.0  # of S and of sigma: beyond it their powers overflow


class ScalePosterior(NamedTuple):
    """What a sum of squares S says about sigma. The expectations are given S."""

    log_likelihood: np.ndarray  # log m(S)
    precision: np.ndarray  # E[sigma^-2], which is -2 d log m / dS
    score: np.ndarray  # the mean of the normal score of sigma's parameter
    score_sd: np.ndarray
    moments: np.ndarray  # the means of sigma and of the terms in the quantity; one more axis


class UnknownScale:
    """A factor sigma(theta) on the noise of some entries, for a parameter theta with a prior.

    Args:
        prior: That of theta.
        entries: A mask over the flattened measurement, or None for all of it.
        function: Maps n values of theta to n rows: sigma, then the terms that theta adds to the
            quantity of interest. By default sigma is theta.
        places: The entries of the flattened quantity that get those terms.
    """

    def __init__(
        self,
        prior: Any,
        entries: np.ndarray | None = None,
        function: Callable[[np.ndarray], np.ndarray] = np.copy,
        places: tuple[int, ...] = (),
    ) -> None:
        self.priors, self.entries = Priors([prior]), entries
        self.function, self.places = function, places
        self._tables: dict[int, ScaleTable] = {}

    @np.errstate(all="ignore")
    def at(self, z: np.ndarray) -> np.ndarray:
        """Sigma and the quantity's terms, along a new last axis, at theta's normal scores."""
        theta = self.priors.parameters(self.priors.from_normal(z.reshape(-1, 1)))
        return self.function(theta[:, 0]).reshape(*z.shape, -1)

    @property
    def low(self) -> float:
        """The 2.3% quantile of sigma's prior."""
        return float(np.nanmin(np.abs(self.at(np.array([-2.0, 2.0]))[:, 0])))

    def table(self, count: int) -> "ScaleTable":
        if count not in self._tables:
            self._tables[count] = ScaleTable(self, count)
        return self._tables[count]


@np.errstate(all="ignore")
def log_gaussian(squares: np.ndarray, count: int, sigma: np.ndarray) -> np.ndarray:
    """log(sigma^-n exp(-S / (2 sigma^2))); very low where sigma is not positive."""
    log_sigma = np.clip(np.log(np.fmax(sigma, 0)), -LARGEST_LOG, LARGEST_LOG)
    return -count * log_sigma - squares * np.exp(-2 * log_sigma) / 2


class ScaleTable:
    """Maps S to a `ScalePosterior`, by Chebyshev series on panels of log S, made as needed."""

    def __init__(self, scale: UnknownScale, count: int) -> None:
        self.scale, self.count = scale, count
        self._covered: set[float] = set()  # the odd integers at the centres of the first panels
        self._centres, self._radii = np.empty(0), np.empty(0)
        self._series = np.empty((DEGREE + 1, 5 + len(scale.places), 0))

    def __call__(self, squares: np.ndarray) -> ScalePosterior:
        x, panels = self._locate(squares)
        columns = chebyshev.chebval(x, self._series[:, :, panels], tensor=False)
        log_likelihood, log_precision, score, log_sd = columns[:4]
        moments = np.moveaxis(columns[4:], 0, -1)
        return ScalePosterior(log_likelihood, np.exp(log_precision), score, np.exp(log_sd), moments)

    def log_likelihood(self, squares: np.ndarray) -> np.ndarray:
        x, panels = self._locate(squares)
        return chebyshev.chebval(x, self._series[:, 0, panels], tensor=False)

    def _locate(self, squares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The place of each S within its panel, from -1 to 1, and that panel's number."""
        logs = np.clip(np.log(squares + TINY), -LARGEST_LOG, LARGEST_LOG)
        if needed := set(np.unique(2 * np.floor(logs / 2) + 1).tolist()) - self._covered:
            self._tabulate(np.array(sorted(needed)))
            self._covered |= needed
        panels = np.searchsorted(self._centres - self._radii, logs, side="right") - 1
        return (logs - self._centres[panels]) / self._radii[panels], panels

    def _tabulate(self, centres: np.ndarray) -> None:
        """Add panels of radius 1, each halved until its series for log m has converged."""
        nodes, radius = chebyshev.chebpts1(DEGREE + 1), 1.0
        to_series = np.linalg.inv(chebyshev.chebvander(nodes, DEGREE))
        panels = [(self._centres, self._radii, self._series)]
        while len(centres):
            values = self._integrate(np.exp(centres + radius * nodes[:, None]).ravel())
            series = np.einsum(
                "kn,npc->kcp", to_series, values.reshape(DEGREE + 1, len(centres), -1)
            )
            rounding = 1e-13 * np.abs(series[0, 0])
            done = np.abs(series[-2:, 0]).sum(axis=0) < ACCURACY + rounding
            # m is smooth on the scale of log S's own sampling error, which is sqrt(2 / n).
            done |= radius**2 * self.count < 0.01
            panels.append((centres[done], np.full(done.sum(), radius), series[..., done]))
            radius /= 2
            centres = np.r_[centres[~done] - radius, centres[~done] + radius]
        joined = [np.concatenate(parts, axis=-1) for parts in zip(*panels, strict=True)]
        order = np.argsort(joined[0])
        self._centres, self._radii, self._series = (array[..., order] for array in joined)

    @np.errstate(all="ignore")
    def _integrate(self, squares: np.ndarray) -> np.ndarray:
        """One row for each S, by the trapezoidal rule in y = asinh(z) around the peak."""
        y = np.linspace(*self._window(squares), RULE_POINTS, axis=1)
        logs, moments = self._integrand(squares, y)
        total = logsumexp(logs, axis=1)
        weights = np.exp(logs - logs.max(axis=1, keepdims=True))
        weights /= weights.sum(axis=1, keepdims=True)

        def mean(values: np.ndarray) -> np.ndarray:
            return np.einsum("sn,sn...->s...", weights, np.nan_to_num(values, posinf=0, neginf=0))

        z = np.sinh(y)
        score = mean(z)
        return np.column_stack(
            [
                total + np.log(y[:, 1] - y[:, 0]),
                np.log(mean(moments[..., 0] ** -2.0) + TINY),
                score,
                np.log(mean((z - score[:, None]) ** 2) + TINY) / 2,
                mean(moments),
            ]
        )

    def _window(self, squares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Zoom in on the range of y in which the integrand is within `DEPTH` of its peak."""
        low, high = (np.full(len(squares), side * np.arcsinh(MAX_SCORE)) for side in (-1, 1))
        rows = np.arange(len(squares))
        while len(rows):
            y = np.linspace(low[rows], high[rows], SEARCH_POINTS, axis=1)
            logs = self._integrand(squares[rows], y)[0]
            inside, step = logs >= logs.max(axis=1, keepdims=True) - DEPTH, y[:, 1] - y[:, 0]
            low[rows] = np.where(inside, y, np.inf).min(axis=1) - step
            high[rows] = np.where(inside, y, -np.inf).max(axis=1) + step
            rows = rows[(high[rows] - low[rows] < SEARCH_POINTS / 2 * step) & (step > 1e-9)]
        return low, high

    def _integrand(self, squares: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        z = np.sinh(y)
        moments = self.scale.at(z)
        log_prior = np.log(np.cosh(y)) - (z**2 + np.log(2 * np.pi)) / 2
        return log_prior + log_gaussian(squares[:, None], self.count, moments[..., 0]), moments
