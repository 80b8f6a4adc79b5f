"""A precision matrix that is diagonal but for a few directions, and how to fit one to a Hessian."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from .lanczos import Product, lanczos, max_rank

NEGLIGIBLE = 0.02  # an eigenvalue that changes no sd by more than 1%
_BLOCK, _LEAST_BLOCKS = 8, 3
_FLATTEST = 1e-4  # the most that one correction may lower a precision by


@dataclass(frozen=True)
class LowRankPrecision:
    """`I + vectors.T @ diag(values) @ vectors`, for `x / scales`. Everything acts on rows.

    An entry whose scale is 0 is held where it is.
    """

    scales: np.ndarray
    vectors: np.ndarray
    values: np.ndarray

    @classmethod
    def diagonal(cls, scales: np.ndarray) -> Self:
        return cls(scales, np.empty((0, len(scales))), np.empty(0))

    def power(self, rows: np.ndarray, exponent: float) -> np.ndarray:
        """`rows` times a power of that matrix, with no scales."""
        return rows + (rows @ self.vectors.T * ((1 + self.values) ** exponent - 1)) @ self.vectors

    def offsets(self, normals: np.ndarray) -> np.ndarray:
        """From lengths in standard deviations to offsets in `x`."""
        return self.scales * self.power(normals, -0.5)

    def slopes(self, gradients: np.ndarray) -> np.ndarray:
        """The transpose of `offsets`: from gradients in `x` to slopes per standard deviation."""
        return self.power(self.scales * gradients, -0.5)

    @property
    def variances(self) -> np.ndarray:
        return self.scales**2 * (1 - self.values / (1 + self.values) @ self.vectors**2).clip(0)

    @property
    def log_volume(self) -> float:
        return float(np.log(self.scales[self.scales > 0]).sum() - np.log1p(self.values).sum() / 2)

    def whitened(self, hessian: Product) -> Product:
        """Products with a Hessian, in units in which this precision is the identity."""
        return lambda rows: self.slopes(hessian(self.offsets(rows)))

    def truncated(self, least: float) -> Self:
        """Without the directions whose precision is within a share `least` of the diagonal's."""
        kept = abs(np.log1p(self.values)) > np.log1p(least)
        return type(self)(self.scales, self.vectors[kept], self.values[kept])

    def fitted(
        self, hessian: Product, tolerance: float, rng: np.random.Generator
    ) -> tuple[Self, np.ndarray]:
        """This precision, corrected wherever it is further than `tolerance` from the Hessian.

        Also the ratios that were found, of the Hessian to this one. Only what differs has a cost.
        """
        whitened, is_free = self.whitened(hessian), self.scales > 0
        start = rng.standard_normal((_BLOCK, len(is_free))) * is_free
        spaces = lanczos(lambda rows: whitened(rows) - rows * is_free, start, rng)
        for basis, matrix, remainder in spaces:
            latest = np.linalg.norm(matrix[-_BLOCK:, -_BLOCK:], 2)
            # A spectrum that is spread over (-a, a) couples one block to the next by a / 2.
            coupling = 2 * np.sqrt(np.linalg.norm(remainder @ remainder.T, 2))
            if len(basis) >= _LEAST_BLOCKS * _BLOCK and max(latest, coupling) < tolerance:
                break
        changes, rotation = np.linalg.eigh(matrix)
        kept = abs(changes) > NEGLIGIBLE / 2
        factors = abs(1 + changes[kept]).clip(_FLATTEST)  # away from a mode, some are negative
        return self._scaled(rotation[:, kept].T @ basis, factors), 1 + changes

    def _scaled(self, directions: np.ndarray, factors: np.ndarray) -> Self:
        """With the whitened precision multiplied by `factors`, along orthonormal `directions`."""
        if not len(factors):
            return self
        known = directions @ self.vectors.T
        rest = directions - known @ self.vectors
        squares, mixtures = np.linalg.eigh(rest @ rest.T)
        is_new = squares > 1e-8
        new = (mixtures[:, is_new] / np.sqrt(squares[is_new])).T @ rest
        directions = np.hstack([known, rest @ new.T])
        # A root of the precision in the joint basis, whose singular values cannot turn negative.
        root = np.eye(directions.shape[1]) + directions.T * (np.sqrt(factors) - 1) @ directions
        root *= np.r_[np.sqrt(1 + self.values), np.ones(len(new))]
        _, singular, rotation = np.linalg.svd(root)
        strengths = abs(2 * np.log(singular))
        strongest = np.argsort(-strengths)[: max_rank(len(self.scales))]
        kept = np.sort(strongest[strengths[strongest] > NEGLIGIBLE])
        vectors = rotation[kept] @ np.vstack([self.vectors, new])
        return type(self)(self.scales, vectors, singular[kept] ** 2 - 1)
