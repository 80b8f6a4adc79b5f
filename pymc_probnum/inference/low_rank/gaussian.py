"""The whole approximation: hyperparameters, and the rest about a mode that follows them."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import xarray as xr

from .precision import LowRankPrecision


@dataclass(frozen=True)
class RidgeGaussian:
    """`centre + t @ tangents + t @ bends @ t / 2`, for standard normal `t`, plus Gaussian offsets.

    Attributes:
        centre: The mode, with a value for each unconstrained entry of the model.
        precision: That of the offsets, which leave the hyperparameters alone.
        tangents: For each of the hyperparameters' axes, how all entries move in one sd.
        bends: The second derivatives of that ridge. An amplitude and its weights lie on a curve.
    """

    centre: np.ndarray
    precision: LowRankPrecision
    tangents: np.ndarray
    bends: np.ndarray

    def draws(self, n: int, rng: np.random.Generator) -> np.ndarray:
        t = rng.standard_normal((n, len(self.tangents)))
        pairs = (t[:, :, None] * t[:, None]).reshape(n, len(self.tangents) ** 2)
        points = self.precision.offsets(rng.standard_normal((n, len(self.centre))))
        points += self.centre + t @ self.tangents
        return points + pairs @ self.bends.reshape(-1, len(self.centre)) / 2

    @property
    def sds(self) -> np.ndarray:
        ridge = (self.tangents**2).sum(axis=0) + (self.bends**2).sum(axis=(0, 1)) / 2
        return np.sqrt(self.precision.variances + ridge)

    def to_dataset(self) -> xr.Dataset:
        return xr.Dataset(
            {
                "mode": ("entry", self.centre),
                "sd": ("entry", self.sds),
                "prior_sd": ("entry", self.precision.scales),
                "eigenvalues": ("rank", self.precision.values),
                "eigenvectors": (("rank", "entry"), self.precision.vectors),
                "tangents": (("axis", "entry"), self.tangents),
                "bends": (("axis", "other_axis", "entry"), self.bends),
            }
        )

    @classmethod
    def from_dataset(cls, data: xr.Dataset) -> Self:
        names = "mode", "prior_sd", "eigenvectors", "eigenvalues", "tangents", "bends"
        centre, *precision, tangents, bends = (data[name].to_numpy() for name in names)
        return cls(centre, LowRankPrecision(*precision), tangents, bends)
