"""Quantiles far in a prior's tail, from its log-density alone.

SciPy's quantiles take a probability, which underflows at 38 standard deviations, and for many
families loses all precision at 8. Data can put a posterior much farther out.
"""

from typing import Any

import numpy as np
from scipy.interpolate import make_interp_spline
from scipy.special import logsumexp, ndtr, ndtri_exp, roots_laguerre

from .stopping import TINY

TAIL_SCORE = 5.0  # the normal score at which a tail begins
MAX_SCORE = 1e6
KNOTS = 400
DEGREE = 5
AT_BOUND = 1e-10  # a distance from a bound, relative to the sizes of the bound and the median


class Tail:
    """The upper tail if `side` is 1, or the lower if -1, as a spline of v against log |z|.

    The coordinate v grows outwards: x = bound - side exp(-v) towards a finite bound, and otherwise
    x = median + side exp(v). Beyond the normal score `limit` the quantiles are unknown.
    """

    @np.errstate(all="ignore")
    def __init__(self, prior: Any, side: int) -> None:
        self.prior, self.side = prior, side
        bound = prior.support()[int(side > 0)]
        self.origin, self.sign = (bound, -1) if np.isfinite(bound) else (prior.median(), 1)
        quantile = prior.isf if side > 0 else prior.ppf
        start = self._coordinate(quantile(ndtr(-TAIL_SCORE)))
        v, log_z = self._tabulate(start + np.r_[0, np.geomspace(1e-4, 700, KNOTS)])
        if len(v) > DEGREE:
            evenly = np.linspace(log_z[0], log_z[-1], KNOTS)
            v, log_z = self._tabulate(np.interp(evenly, log_z, v))
        if len(v) <= DEGREE:
            v, log_z = np.full(1, start), np.log([TAIL_SCORE])
        degree = min(DEGREE, len(v) - 1)
        self._v, self._log_z = v, log_z
        self._v_of = make_interp_spline(log_z, v, degree)
        self._log_z_of = make_interp_spline(v, log_z, degree)
        at_bound = self.sign < 0 and np.exp(-v[-1]) < AT_BOUND * (abs(bound) + abs(prior.median()))
        self.limit = np.inf if at_bound else float(np.exp(log_z[-1]))

    def quantile(self, z: np.ndarray) -> np.ndarray:
        log_z = np.clip(np.log(np.abs(z)), self._log_z[0], self._log_z[-1])
        return self._parameter(self._v_of(log_z))

    def score(self, x: np.ndarray) -> np.ndarray:
        v = np.clip(self._coordinate(x), self._v[0], self._v[-1])
        return self.side * np.exp(self._log_z_of(v))

    def _parameter(self, v: np.ndarray) -> np.ndarray:
        return self.origin + self.side * self.sign * np.exp(self.sign * v)

    def _coordinate(self, x: np.ndarray) -> np.ndarray:
        distance = self.side * self.sign * (x - self.origin)
        return self.sign * np.log(np.clip(distance, TINY, 1 / TINY))

    def _log_density(self, v: np.ndarray) -> np.ndarray:
        logs = self.prior.logpdf(self._parameter(v)) + self.sign * v
        return np.where(np.isfinite(logs), logs, -np.inf)

    def _tabulate(self, v: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The leading entries of `v` whose scores can be computed, and the logs of those.

        With p the density of v and k its rate of decay at v, Gauss-Laguerre quadrature gives

            P(V > v) = 1/k int_0^inf [p(v + u/k) exp(u)] exp(-u) du.
        """
        u, weights = roots_laguerre(32)
        rounding = np.spacing(np.abs(self._parameter(v))) * np.exp(-self.sign * v)  # of v
        h = np.maximum(1e-4, 10 * rounding)
        rate = ((self._log_density(v - h) - self._log_density(v + h)) / (2 * h))[:, None]
        terms = self._log_density(v[:, None] + u / rate) + u + np.log(weights / rate)
        z = -ndtri_exp(logsumexp(terms, axis=1))
        valid = (z < MAX_SCORE) & (np.diff(z, prepend=0) > 0) & (rounding < 1e-3)
        valid = np.logical_and.accumulate(valid)
        return v[valid], np.log(z[valid])
