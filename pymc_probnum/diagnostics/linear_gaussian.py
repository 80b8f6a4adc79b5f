"""One step of a linear ODE with an unknown initial state: its posteriors in closed form."""

from typing import Any

import numpy as np
from scipy import linalg

from pymc_probnum.coercion import as_array

from .distances import Gaussian


class LinearGaussian:
    """`z' = -A z`, with `z(0) ~ N(prior_mean, prior_cov)` and data `N(z(step), sigma^2 obs_cov)`.

    Each posterior of `z(0)` is a `Gaussian`, and `sigma=0` gives its small-noise limit. A
    covariance is a matrix, its diagonal, or one number.

    Args:
        A: Any square matrix, or one number.
        step: The time of the data, which the solver reaches in one step.
        prior_mean: A vector, or one number for all.
        prior_cov: The prior's covariance.
        obs_cov: The noise's covariance when `sigma` is 1.

    Attributes:
        flow: The exact map from `z(0)` to `z(step)`.
        implicit_step: The implicit Euler method's.
    """

    def __init__(
        self, A: Any, step: float, *, prior_mean: Any = 0, prior_cov: Any = 1, obs_cov: Any = 1
    ) -> None:
        matrix = np.atleast_2d(as_array(A, "A"))
        if matrix.shape != (len(matrix),) * 2 or not np.isfinite(matrix).all():
            raise ValueError(f"`A` has shape {matrix.shape}, but must be square, and finite.")
        if not 0 < step < np.inf:
            raise ValueError(f"`step` is {step}, but must be positive and finite.")
        self.step = step
        self.flow = linalg.expm(-step * matrix)
        self.implicit_step = np.linalg.inv(np.eye(len(matrix)) + step * matrix)
        self.prior = Gaussian(
            self._vector(prior_mean, "prior_mean"), self._covariance(prior_cov, "prior_cov")
        )
        self.obs_cov = self._covariance(obs_cov, "obs_cov")

    def exact(self, data: Any, sigma: float) -> Gaussian:
        """The posterior under the exact flow. As `sigma` vanishes, it closes in on the truth."""
        return self._posterior(self.flow, data, sigma, 0)

    def implicit_euler(self, data: Any, sigma: float) -> Gaussian:
        """The posterior that ignores the solver's error. It closes in on a wrong value."""
        return self._posterior(self.implicit_step, data, sigma, 0)

    def inflated(
        self, data: Any, sigma: float, *, scale: float = 1, exponent: float = 2, cov: Any = 1
    ) -> Gaussian:
        """The marginal posterior under `AdditiveNoise(scale, exponent, cov)`. It keeps a width."""
        inflation = (scale * self.step**exponent) ** 2 * self._covariance(cov, "cov")
        return self._posterior(self.implicit_step, data, sigma, inflation)

    def _posterior(self, forward: np.ndarray, data: Any, sigma: float, inflation: Any) -> Gaussian:
        if not 0 <= sigma < np.inf:
            raise ValueError(f"`sigma` is {sigma}, but must be finite and at least 0.")
        prior, noise = self.prior, sigma**2 * self.obs_cov + inflation
        gain = np.linalg.solve(forward @ prior.cov @ forward.T + noise, forward @ prior.cov).T
        mean = prior.mean + gain @ (self._vector(data, "data") - forward @ prior.mean)
        # Joseph's form, a sum of two covariances, stays accurate as the noise vanishes.
        kept = np.eye(len(mean)) - gain @ forward
        return Gaussian(mean, kept @ prior.cov @ kept.T + gain @ noise @ gain.T)

    def _vector(self, value: Any, name: str) -> np.ndarray:
        vector, n = as_array(value, name).ravel(), len(self.flow)
        if len(vector) not in (1, n) or not np.isfinite(vector).all():
            raise ValueError(f"`{name}` is {vector}, but must be {n} finite numbers, or one.")
        return np.broadcast_to(vector, n)

    def _covariance(self, value: Any, name: str) -> np.ndarray:
        cov = as_array(value, name)
        cov = np.diag(self._vector(cov, name)) if cov.ndim < 2 else cov
        is_symmetric = cov.shape == self.flow.shape and np.allclose(cov, cov.T)
        if not is_symmetric or np.linalg.eigvalsh(cov)[0] < -1e-12 * abs(cov).max():
            raise ValueError(
                f"`{name}` must be symmetric, of shape {self.flow.shape}, with no negative "
                f"eigenvalue, but it is\n{cov}"
            )
        return cov
