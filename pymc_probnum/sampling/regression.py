"""A solver's error as a function of the parameters, fitted to a few accurate solves."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import helmert

_MIN_SOLVES = 3
_MAX_CURVED = 20  # the directions in which the error may be curved
_MAX_CURVATURES = 50_000  # their coefficients, which every gradient reads
# Beyond this many deviations the squares stop growing, or they would make modes of their own.
_REACH = 6.0
# Leave-one-out chooses among these weights of the squares, and these ridge penalties.
_CURVINGS, _PENALTIES = (0.0, 0.01, 0.1), 10.0 ** np.arange(-10, 2)
# A relative error keeps a solution's sign, so it is kept unless its variance is this much more.
_RELATIVE_PREFERENCE = 2.0


class ErrorRegression(NamedTuple):
    """`accurate - cheap = (offset + z @ slopes + (z @ directions)**2 @ curvatures) * unit`.

    Here `z = x - centre`, for the unconstrained parameters `x`. The unit is the cheap solution
    where `relative` is 1, and 1 where it is 0. The fields are all arrays, or all tensors.
    """

    centre: Any
    offset: Any
    slopes: Any
    directions: Any
    curvatures: Any
    relative: Any

    @classmethod
    def zero(cls, n_parameters: int, n_outputs: int) -> "ErrorRegression":
        """The regression that changes nothing. Any fitted one has the same shapes."""
        d, n, q = n_parameters, n_outputs, _n_curved(n_parameters, n_outputs)
        m = q * (q + 1) // 2
        return cls(*(np.zeros(x) for x in [(d,), (n,), (d, n), (d, m), (m, n), (n,)]))

    def packed(self) -> np.ndarray:
        return np.concatenate([field.ravel() for field in self])

    def unpacked(self, vector: Any) -> "ErrorRegression":
        """The inverse of `packed`, for a regression with this one's shapes."""
        ends = np.cumsum([field.size for field in self]).tolist()
        fields = zip(self, ends, strict=True)
        return ErrorRegression(*(vector[end - x.size : end].reshape(x.shape) for x, end in fields))

    def corrected(self, x: Any, cheap: Any) -> Any:
        """The flat solution `cheap` at `x`, plus its error."""
        z = x - self.centre
        squares = _squares(z @ self.directions)
        error = self.offset + z @ self.slopes + squares @ self.curvatures
        return cheap + error * (self.relative * cheap + (1 - self.relative))


def regress(
    x: np.ndarray, cheap: np.ndarray, accurate: np.ndarray
) -> tuple[ErrorRegression, np.ndarray]:
    """The regression, and what it misses of each solve when it is fitted to the others.

    Each argument has a row for each solve. Those that failed are left out.
    """
    works = np.isfinite(accurate - cheap).all(axis=1)
    if works.sum() < _MIN_SOLVES:
        return ErrorRegression.zero(x.shape[1], cheap.shape[1]), np.zeros_like(cheap[:1])
    x, cheap, accurate = x[works], cheap[works], accurate[works]
    errors, centre = accurate - cheap, x.mean(axis=0)
    scale = _deviations(x)
    z = (x - centre) / scale
    directions = _curved_directions(z, errors)
    squares = _squares(z @ directions)
    # Each output is fitted twice: as it is, and relative to the solution if that has one sign.
    has_sign = (cheap > 0).all(axis=0) | (cheap < 0).all(axis=0)
    units = np.hstack([np.ones_like(cheap), np.where(has_sign, cheap, 1.0)])
    targets = np.tile(errors, 2) / units

    def fits() -> Iterator[tuple[float, _Ridge]]:
        for curving in _CURVINGS:
            for fit in _ridges(np.hstack([z, curving * squares]), targets):
                yield curving, fit

    curving, best = min(fits(), key=lambda pair: _loss(pair[1].residuals))
    plain_misses, relative_misses = np.hsplit(best.residuals * units, 2)
    relative = has_sign & (
        (relative_misses**2).sum(axis=0) <= _RELATIVE_PREFERENCE * (plain_misses**2).sum(axis=0)
    )
    chosen = np.arange(len(relative)) + relative * len(relative)
    slopes, curvatures = np.vsplit(best.weights[:, chosen], [len(centre)])
    regression = ErrorRegression(
        centre=centre,
        offset=targets.mean(axis=0)[chosen] - curving * squares.mean(axis=0) @ curvatures,
        slopes=slopes / scale[:, None],
        directions=directions / scale[:, None],
        curvatures=curving * curvatures,
        relative=relative.astype(float),
    )
    return regression, np.where(relative, relative_misses, plain_misses)


class _Ridge(NamedTuple):
    weights: np.ndarray
    residuals: np.ndarray  # leaving one out


def _ridges(features: np.ndarray, targets: np.ndarray) -> Iterator[_Ridge]:
    """The fit under each penalty, with an intercept that is not penalised."""
    contrasts = helmert(len(features))  # an orthonormal basis of the vectors that sum to zero
    left, singular, _ = np.linalg.svd(contrasts @ features)
    basis, power = contrasts.T @ left, np.pad(singular**2, (0, len(left) - len(singular)))
    projected = basis.T @ targets
    for penalty in len(features) * _PENALTIES:
        # With K = features @ features.T and G = inv(K + penalty), row i misses (G y)[i] / G[i, i].
        dual = basis @ (projected / (power + penalty)[:, None])
        diagonal = basis**2 @ (1 / (power + penalty))
        yield _Ridge((features - features.mean(axis=0)).T @ dual, dual / diagonal[:, None])


def _loss(residuals: np.ndarray) -> float:
    """Every output counts alike, whatever its unit."""
    variances = (residuals**2).mean(axis=0)
    return float(np.log(variances[variances > 0]).sum())


def _n_curved(n_parameters: int, n_outputs: int) -> int:
    affordable = int(np.sqrt(2 * _MAX_CURVATURES / (n_parameters + n_outputs)))
    return max(1, min(n_parameters, _MAX_CURVED, affordable))


def _curved_directions(z: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Directions whose squares span the quadratics along which the error changes most."""
    slopes = min(_ridges(z, errors), key=lambda fit: _loss(fit.residuals)).weights
    n_curved = _n_curved(*slopes.shape)
    axes = np.linalg.eigh(slopes @ slopes.T)[1][:, -n_curved:]
    axes = axes / _deviations(z @ axes)
    first, second = np.triu_indices(n_curved)
    sums = axes[:, first] + axes[:, second]
    return sums / _deviations(z @ sums)


def _squares(projections: Any) -> Any:
    return projections.clip(-_REACH, _REACH) ** 2


def _deviations(columns: np.ndarray) -> np.ndarray:
    """Each column's standard deviation, or 1 if only rounding moves it."""
    deviations = columns.std(axis=0)
    return np.where(deviations > 1e-12 * abs(columns).max(axis=0), deviations, 1.0)
