"""Gaussian noise, and measurements as functions of the forward map's outputs."""

from collections.abc import Callable
from copy import copy
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from pymc_probnum.coercion import as_array

from .likelihood import Likelihood, ScaledResiduals
from .unknown_noise import UnknownScale

CHUNK = 2**20  # the most numbers in one temporary array


class MeasurementNoise:
    """Standard deviations `sigma`, or a covariance `cov` of the flattened measurement.

    Each of `scales` multiplies the noise of some entries by an unknown factor.
    """

    def __init__(self, sigma: Any, cov: ArrayLike | None) -> None:
        if (sigma is None) == (cov is None):
            raise ValueError("Give either sigma (standard deviations) or cov (a covariance).")
        self.scales: list[UnknownScale] = []
        if isinstance(getattr(sigma, "dist", None), stats.rv_continuous):
            if not sigma.support()[0] >= 0:
                raise ValueError(
                    f"sigma's prior has the support {tuple(map(float, sigma.support()))}, but a "
                    "standard deviation is positive. Use one such as stats.halfnorm(scale=1)."
                )
            self.scales, sigma = [UnknownScale(sigma)], 1.0
        self.cov = None if cov is None else np.atleast_2d(as_array(cov, "cov"))
        if self.cov is None:
            self.sigma = as_array(sigma, "sigma")
            if not (np.isfinite(self.sigma) & (self.sigma > 0)).all():
                raise ValueError(f"sigma must be positive and finite, got {self.sigma}.")
            return
        if self.cov.shape != (len(self.cov),) * 2:
            raise ValueError(
                f"cov must be a square matrix, got shape {self.cov.shape}. "
                "For independent errors pass their standard deviations as sigma."
            )
        with np.errstate(all="ignore"):
            self.sigma = np.sqrt(np.diag(self.cov))
            correlation = self.cov / np.outer(self.sigma, self.sigma)
        symmetric = np.isfinite(correlation).all() and np.allclose(correlation, correlation.T)
        if not symmetric or np.linalg.eigvalsh(correlation)[0] <= 1e-15:
            raise ValueError(f"cov must be symmetric and positive definite, got {self.cov}.")

    def deviations(self, shape: tuple[int, ...]) -> np.ndarray:
        """The standard deviation of each entry of a measurement of this shape, flattened."""
        size = int(np.prod(shape))
        if self.sigma.size == size and self.sigma.ndim <= 1:
            return self.sigma.ravel()
        tail = zip(self.sigma.shape[::-1], shape[::-1], strict=False)
        if self.cov is None and self.sigma.ndim <= len(shape) and all(a in (1, b) for a, b in tail):
            return np.broadcast_to(self.sigma, shape).ravel()
        name, given = ("sigma", self.sigma) if self.cov is None else ("cov", self.cov)
        raise ValueError(
            f"{name} has shape {given.shape}, but one measurement has shape {shape}. "
            f"It must describe all {size} entries."
        )

    def least_deviations(self, shape: tuple[int, ...]) -> np.ndarray:
        """`deviations`, with each unknown factor as low as its prior makes likely."""
        deviations = self.deviations(shape).copy()
        for scale in self.scales:
            deviations[slice(None) if scale.entries is None else scale.entries] *= scale.low
        return deviations


class Measurements:
    """Rows of data. Row i is `observe[i]` applied to the outputs, plus noise; NaN is a gap."""

    def __init__(
        self,
        data: ArrayLike,
        observe: ArrayLike | None,
        noise: MeasurementNoise,
        shape: tuple[int, ...],
    ) -> None:
        rows = as_array(data, "measurements")
        if not rows.ndim or not rows.size:
            raise ValueError(f"measurements must have one row each, got shape {rows.shape}.")
        if np.isinf(rows).any():
            raise ValueError("The data hold an infinite value. Write NaN for a missing one.")
        self.outputs = int(np.prod(shape))
        self.data = rows.reshape(len(rows), -1)
        self.maps = None if observe is None else self._checked_maps(observe)
        if observe is None and not shapes_agree(rows.shape[1:], shape):
            raise ValueError(
                f"measurements has shape {rows.shape}, but forward gives shape {shape} for a point,"
                f" so it must be ({', '.join(map(str, ('M', *shape)))}): one row a measurement. "
                "If rows observe different outputs, say which with observe=."
            )
        self.sigma = noise.deviations(shape if observe is None else rows.shape[1:])
        self.cov, self.scales = noise.cov, noise.scales
        everything = np.ones(len(self.sigma), bool)
        self._masks = [everything if each.entries is None else each.entries for each in self.scales]
        self._known = everything & ~np.any(self._masks, axis=0)
        self.gaps = bool(np.isnan(self.data).any())
        if self.gaps:
            seen = ~np.isnan(self.data).all(axis=1)
            if not seen.any():
                raise ValueError("Every entry of the data is NaN; at least one must be observed.")
            self.data = self.data[seen]
            self.maps = None if self.maps is None else self.maps[seen]
            self.gaps = bool(np.isnan(self.data).any())
        if self.cov is not None:
            self._whitener = np.linalg.inv(np.linalg.cholesky(self.cov))

    def __len__(self) -> int:
        return len(self.data)

    def with_noise(self, rows: np.ndarray, standard: np.ndarray) -> "Measurements":
        """These rows, plus the noise that independent standard normal numbers stand for."""
        noise = (
            standard * self.sigma if self.cov is None else standard @ np.linalg.cholesky(self.cov).T
        )
        result = copy(self)
        result.data, result.maps = (
            self.data[rows] + noise,
            None if self.maps is None else self.maps[rows],
        )
        return result

    def representatives(self, rows: np.ndarray, most: int) -> np.ndarray:
        """A few of these rows that differ in what they observe."""
        rows = rows[:1024]
        patterns = np.isnan(self.data[rows])
        if self.maps is not None:
            patterns = np.hstack([patterns, self.maps[rows].reshape(len(rows), -1)])
        return rows[np.sort(np.unique(patterns, axis=0, return_index=True)[1])[:most]]

    def sensitivity(self) -> np.ndarray:
        """Roughly the most that a change of 1 in each output moves a whitened residual."""
        gain = 1 / self.sigma if self.cov is None else np.linalg.norm(self._whitener, axis=0)
        for scale, mask in zip(self.scales, self._masks, strict=True):
            gain = np.where(mask, gain / scale.low, gain)
        if self.maps is None:
            return gain
        return np.full(
            self.outputs, gain.max() * (1 if self.maps.ndim == 2 else np.abs(self.maps).max())
        )

    def log_likelihoods(self, outputs: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Less each row's Gaussian normaliser; of shape (points, rows)."""
        if self.maps is None and not self.gaps and not self.scales and self.outputs > 1:
            # One matrix product. Centring keeps its cancellation harmless.
            centre = np.median(self.data[rows[:64]], axis=0)
            predicted = self._whiten((outputs - centre)[:, None], rows)[:, 0]
            data = self._whiten((self.data[rows] - centre)[None], rows)[0]
            return (
                predicted @ data.T
                - ((predicted**2).sum(axis=1)[:, None] + (data**2).sum(axis=1)) / 2
            )
        result = np.empty((len(outputs), len(rows)))
        step = max(1, CHUNK // (max(len(outputs), self.data.shape[1]) * self.data.shape[1]))
        for i in range(0, len(rows), step):
            result[:, i : i + step] = self._log_likelihoods(outputs, rows[i : i + step])
        return result

    def _log_likelihoods(self, outputs: np.ndarray, rows: np.ndarray) -> np.ndarray:
        residuals = self._residuals(outputs, rows)
        known = residuals[..., self._known] if self.scales else residuals
        result = -0.5 * np.einsum("nbk,nbk->nb", known, known)
        for scale, mask in zip(self.scales, self._masks, strict=True):
            squares = (residuals[..., mask] ** 2).sum(axis=-1)
            counts = (~np.isnan(self.data[rows][:, mask])).sum(axis=1)
            for count in np.unique(counts).tolist():
                alike = counts == count
                result[:, alike] += scale.table(count).log_likelihood(squares[:, alike])
        return result

    def joint(self, rows: np.ndarray) -> Likelihood:
        """The likelihood of these rows together."""
        functions, constant, known, scaled = [], 0.0, 0, []
        if self._known.any():
            function, scatter, normaliser = self._only(self._known)._reduced(rows)
            functions, constant = [function], normaliser - scatter / 2
            known = function(np.zeros((1, self.outputs))).shape[1]
        if not self.scales:
            return Likelihood(functions[0], constant, known)
        stop = known
        for i, (scale, mask) in enumerate(zip(self.scales, self._masks, strict=True)):
            part = self._only(mask)
            function, scatter, normaliser = part._reduced(rows)
            start, stop = stop, stop + function(np.zeros((1, self.outputs))).shape[1]
            table = scale.table(int((~np.isnan(part.data[rows])).sum()))
            places = [i - len(self.scales), *scale.places]
            scaled.append(ScaledResiduals(slice(start, stop), scatter, table, places))
            functions, constant = [*functions, function], constant + normaliser
        return Likelihood(
            lambda g: np.hstack([each(g) for each in functions]), constant, known, tuple(scaled)
        )

    def _only(self, entries: np.ndarray) -> "Measurements":
        """With gaps in place of the other entries."""
        if entries.all():
            return self
        part = copy(self)
        part.data, part.gaps = np.where(entries, self.data, np.nan), True
        return part

    def _reduced(self, rows: np.ndarray) -> tuple[Callable, float, float]:
        """At most one residual an output, the squares that those leave out, and the normaliser."""
        if len(rows) == 1 and (self.cov is None or not self.gaps):
            seen = np.flatnonzero(~np.isnan(self.data[rows[0]])) if self.gaps else slice(None)
            return lambda g: self._residuals(g, rows)[:, 0, seen], 0.0, self._normaliser(rows)
        if self.maps is None and not self.gaps:
            data = self.data[rows]
            mean, root = data.mean(axis=0), np.sqrt(len(rows))
            return (
                lambda g: root * self._whiten((g - mean)[:, None], rows)[:, 0],
                (self._whiten((data - mean)[None], rows) ** 2).sum(),
                self._normaliser(rows),
            )
        size, constant = self.outputs, 0.0
        triangle, identity = np.zeros((size + 1, size + 1)), np.eye(size)
        step = max(1, CHUNK // (max(size, self.data.shape[1]) * self.data.shape[1]))
        for i in range(0, len(rows), step):
            part = rows[i : i + step]
            system = np.empty((size + 1, *self.data[part].shape))
            system[:-1], system[-1] = self._predict(identity, part), self.data[part]
            stacked = np.vstack([triangle, self._whiten(system, part).reshape(size + 1, -1).T])
            triangle = np.linalg.qr(stacked, mode="r")
            constant += self._normaliser(part)
        matrix, data = triangle[:-1, :-1], triangle[:-1, -1]
        return lambda g: g @ matrix.T - data, triangle[-1, -1] ** 2, constant

    def _residuals(self, outputs: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return self._whiten(self._predict(outputs, rows) - self.data[rows], rows)

    def _predict(self, outputs: np.ndarray, rows: np.ndarray) -> np.ndarray:
        if self.maps is None:
            return outputs[:, None]
        if self.maps.ndim == 2:
            return outputs[:, self.maps[rows]]
        return np.tensordot(outputs, self.maps[rows], axes=(1, 2))

    def _whiten(self, errors: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Errors of shape (points, rows, entries), made independent with variance 1."""
        if self.gaps:
            errors = np.where(np.isnan(self.data[rows]), 0.0, errors)
        if self.cov is None:
            return errors / self.sigma
        if self.gaps:
            whitened = np.linalg.solve(self._factors(rows), errors.transpose(1, 2, 0))
            return whitened.transpose(2, 0, 1)
        return np.tensordot(errors, self._whitener, axes=(2, 1))

    def _factors(self, rows: np.ndarray) -> np.ndarray:
        """Each row's Cholesky factor, with the identity in place of its gaps."""
        assert self.cov is not None
        seen = ~np.isnan(self.data[rows])
        both = seen[:, :, None] & seen[:, None, :]
        return np.linalg.cholesky(np.where(both, self.cov, np.eye(len(self.cov))))

    def _normaliser(self, rows: np.ndarray) -> float:
        counts = (~np.isnan(self.data[rows])).sum(axis=0)
        if self.cov is None:
            log_determinant = counts @ np.log(self.sigma)
        elif self.gaps:
            log_determinant = np.log(np.diagonal(self._factors(rows), axis1=1, axis2=2)).sum()
        else:
            log_determinant = -len(rows) * np.log(np.diag(self._whitener)).sum()
        return float(-log_determinant - counts.sum() * np.log(2 * np.pi) / 2)

    def _checked_maps(self, observe: ArrayLike) -> np.ndarray:
        maps, (count, width) = np.asarray(observe), self.data.shape
        if maps.shape[:1] == (count,) and maps.dtype.kind in "iu" and maps.size == self.data.size:
            if maps.min() < 0 or maps.max() >= self.outputs:
                raise ValueError(
                    f"observe holds indices from {maps.min()} to {maps.max()}, but forward has "
                    f"{self.outputs} outputs, numbered from 0."
                )
            return maps.reshape(count, width)
        if maps.shape[:1] == (count,) and shapes_agree(maps.shape[1:], (width, self.outputs)):
            maps = as_array(maps, "observe")
            if np.isfinite(maps).all():
                return maps.reshape(count, width, self.outputs)
        raise ValueError(
            f"observe must be integer indices of shape {(count, width)} or finite matrices of shape"
            f" {(count, width, self.outputs)}; got {maps.dtype} of shape {maps.shape}."
        )


def shapes_agree(given: tuple[int, ...], needed: tuple[int, ...]) -> bool:
    """Whether `given` is `needed` flattened, or the same but for axes of length 1."""
    core = [n for n in given if n != 1]
    return core in ([n for n in needed if n != 1], [int(np.prod(needed))])
