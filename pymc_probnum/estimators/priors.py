"""Independent priors, and the reference coordinates t in which polynomials suit them."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
from scipy import stats
from scipy.special import erf, erfinv, ndtr, ndtri

from .leja import Rule, normal_rule, uniform_rule, weighted_rule
from .tails import TAIL_SCORE, Tail

MAX_DIMENSION = 4096
HALF_MESH = 4096  # points on each side of the median


class Marginal:
    """One prior. Its parameter is x, its reference coordinate t and its normal score z.

    On a bounded support, x = shift + width * t. So too for the normal and Laplace families (the
    latter's quantiles have a kink). Elsewhere t is the normal score, and `width` is None.
    """

    def __init__(self, prior: Any) -> None:
        self.prior, self.family = prior, prior.dist.name
        low, high = self.support = prior.support()
        self.shift, self.width = 0.0, None
        if np.isfinite(high - low):
            self.shift, self.width = (low + high) / 2, (high - low) / 2
        elif self.family in ("norm", "laplace", "laplace_asymmetric"):
            self.shift, self.width = prior.mean(), prior.std()

    @cached_property
    def rule(self) -> Rule:
        if self.family == "uniform":
            return uniform_rule()
        if self.family == "norm" or self.width is None:
            return normal_rule()
        bounded = np.isfinite(self.support).all()
        z = np.linspace(-1, 1, 2 * HALF_MESH + 1) * (8 if bounded else 20)
        with np.errstate(all="ignore"):
            x = self._quantile(z)
            log_density = self.prior.logpdf(x)
        keep = np.isfinite(x)
        # An infinite density at an end must not draw every node there.
        log_density = np.minimum(
            np.nan_to_num(log_density, nan=-np.inf), log_density[HALF_MESH] + 3
        )
        mesh = (x[keep] - self.shift) / self.width
        middle = int(keep[:HALF_MESH].sum())
        levels = 64 if bounded else 24
        return weighted_rule(mesh, -(z[keep] ** 2) / 2, log_density[keep], middle, levels)

    def parameter(self, t: np.ndarray) -> np.ndarray:
        if self.width is not None:
            return self.shift + self.width * t
        # Grid points repeat few values, and quantiles can be slow.
        scores, inverse = np.unique(t, return_inverse=True)
        return self._quantile(scores)[inverse].reshape(t.shape)

    def reference(self, x: np.ndarray) -> np.ndarray:
        return self._score(x) if self.width is None else (x - self.shift) / self.width

    def from_normal(self, z: np.ndarray) -> np.ndarray:
        if self.family == "uniform":
            return erf(z / np.sqrt(2))
        if self.family == "norm" or self.width is None:
            return z
        return self.reference(self._quantile(z))

    def to_normal(self, t: np.ndarray) -> np.ndarray:
        if self.family == "norm" or self.width is None:
            return t
        if self.family == "uniform":
            inside = np.nextafter(1, 0)
            return np.sqrt(2) * erfinv(np.clip(t, -inside, inside))
        return self._score(self.parameter(t))

    def covers(self, z: float) -> bool:
        """Whether the quantile at this normal score is known."""
        if self.family in ("norm", "uniform") or abs(z) <= TAIL_SCORE:
            return True
        return abs(z) < self._tails[int(z > 0)].limit

    @cached_property
    def _tails(self) -> tuple[Tail, Tail]:
        prior = self.prior
        if self.family == "laplace":  # the same density, with a logarithm that does not underflow
            prior = stats.laplace_asymmetric(1, *prior.args, **prior.kwds)
        return Tail(prior, -1), Tail(prior, 1)

    def _quantile(self, z: np.ndarray) -> np.ndarray:
        x, far = np.empty(z.shape), np.abs(z) > TAIL_SCORE
        lower, upper = (z <= 0) & ~far, (z > 0) & ~far
        x[lower], x[upper] = self.prior.ppf(ndtr(z[lower])), self.prior.isf(ndtr(-z[upper]))
        for tail in self._tails if far.any() else ():
            beyond = tail.side * z > TAIL_SCORE
            x[beyond] = tail.quantile(z[beyond])
        return x

    def _score(self, x: np.ndarray) -> np.ndarray:
        below = self.prior.cdf(x)
        z = np.where(below < 0.5, ndtri(below), -ndtri(self.prior.sf(x)))
        for tail in self._tails if (np.abs(z) > TAIL_SCORE).any() else ():
            beyond = tail.side * z > TAIL_SCORE
            z[beyond] = tail.score(x[beyond])
        return z


class Priors:
    """A product of priors. Its changes of coordinates map an `(n, dim)` array to another."""

    def __init__(self, priors: Iterable[Any]) -> None:
        if not isinstance(priors, Iterable):
            raise TypeError(
                f"priors must be a list with one distribution for each parameter, got a "
                f"{type(priors).__name__}. Write [prior] or [prior] * dim."
            )
        priors = list(priors)
        if not 0 < len(priors) <= MAX_DIMENSION:
            raise ValueError(f"priors must have 1 to {MAX_DIMENSION} entries, got {len(priors)}.")
        known: dict[Any, Marginal] = {}
        self.marginals = []
        self.columns: dict[Marginal, list[int]] = {}
        for j, prior in enumerate(priors):
            key = _identity(prior, j)
            if key not in known:
                if np.isnan(prior.support()).any():
                    raise ValueError(
                        f"priors[{j}] has invalid parameters: {prior.dist.name} with "
                        f"{prior.args or prior.kwds}. A scale must be positive."
                    )
                known[key] = Marginal(prior)
            self.marginals.append(known[key])
            self.columns.setdefault(known[key], []).append(j)
        self.dim = len(priors)
        self.rules = [marginal.rule for marginal in self.marginals]
        self.flat = np.array([marginal.family == "uniform" for marginal in self.marginals])
        self.shift = np.array([marginal.shift for marginal in self.marginals])
        self.width = np.array([marginal.width or 1.0 for marginal in self.marginals])
        self._low, self._high = np.array([marginal.support for marginal in self.marginals]).T

    def parameters(self, t: np.ndarray) -> np.ndarray:
        x = self.width * t
        x += self.shift
        for marginal, columns in self.columns.items():
            if marginal.width is None:
                x[:, columns] = marginal.parameter(t[:, columns])
        # Rounding must not push an end node out of the support.
        return np.minimum(np.maximum(x, self._low, out=x), self._high, out=x)

    def reference(self, x: np.ndarray) -> np.ndarray:
        return self._each(Marginal.reference, x)

    def from_normal(self, z: np.ndarray) -> np.ndarray:
        return self._each(Marginal.from_normal, z)

    def to_normal(self, t: np.ndarray) -> np.ndarray:
        return self._each(Marginal.to_normal, t)

    def contains(self, x: np.ndarray) -> np.ndarray:
        """Whether each row of parameters is strictly inside the support."""
        return ((self._low < x) & (x < self._high)).all(axis=1)

    def covers(self, z: np.ndarray) -> bool:
        """Whether the quantiles are known at one point's normal scores."""
        return all(map(Marginal.covers, self.marginals, z))

    def from_standard(self, s: np.ndarray) -> np.ndarray:
        """From coordinates that are t for a uniform prior and z for any other."""
        return self._each(lambda m, s: s if m.family == "uniform" else m.from_normal(s), s)

    def _each(self, method: Any, points: np.ndarray) -> np.ndarray:
        if len(self.columns) == 1:
            return method(self.marginals[0], points)
        result = np.empty(points.shape)
        for marginal, columns in self.columns.items():
            result[:, columns] = method(marginal, points[:, columns])
        return result


def _identity(prior: Any, j: int) -> Any:
    """Equal for equal priors, so that they share one rule."""
    distribution: Any = getattr(prior, "dist", None)
    if not isinstance(distribution, stats.rv_continuous):
        raise TypeError(
            f"priors[{j}] must be a frozen continuous scipy.stats distribution, such as "
            f"stats.uniform(-1, 2) or stats.norm(0, 1); got a {type(prior).__name__}. "
            "For a PyMC model use InverseProblem.from_model."
        )
    arguments = (*prior.args, *prior.kwds.values())
    if any(np.ndim(argument) for argument in arguments):
        raise ValueError(
            f"priors[{j}] has array parameters. List one scalar distribution for each parameter."
        )
    family: str = prior.dist.name
    if type(prior.dist) is not type(getattr(stats, family, None)):
        return id(prior)
    return family, tuple(prior.kwds), tuple(map(float, arguments))
