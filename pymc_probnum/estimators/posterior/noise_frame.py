"""Coordinates for a posterior whose noise levels are unknown.

With those integrated out, the tails are like Student's t, which polynomials follow badly. Given
them, the posterior is nearer to Gaussian, and exactly so for a linear map under normal priors.
"""

import numpy as np

from .density import Posterior
from .gauss_newton import LinearisedMode

# Of the typical level. Below it the likelihood is either negligible or, with fewer data than
# parameters, constant; and rounding would spoil the frame.
LEAST_NOISE = 1e-4


class NoiseFrame:
    """Maps points (u, a) to a log weight over N(0, I), followed by the quantity of interest.

    The noise levels' normal scores are their mean plus their standard deviation times a. Given the
    levels, the parameters' are those of the Laplace approximation:

        z = mode - P^-1 g + L'^-1 u
        P = L L' = P0 + sum c_k J_k J_k',    g = g0 + sum c_k J_k r_k

    where P0 and g0 hold at the mode, and level k's precision is 1 + c_k times what it is there.
    """

    def __init__(self, posterior: Posterior, mode: LinearisedMode) -> None:
        self.posterior, self.mode, self.groups = posterior, mode, posterior.likelihood.scaled
        self.scales = mode.noise_levels
        jacobians = [mode.jacobian[:, group.columns] for group in self.groups]
        self.hessians = np.array([jacobian @ jacobian.T for jacobian in jacobians])
        self.gradient = mode.x + mode.jacobian @ mode.residuals
        self.gradients = np.array(
            [
                mode.jacobian[:, group.columns] @ mode.residuals[group.columns]
                for group in self.groups
            ]
        )

    def __call__(self, points: np.ndarray) -> np.ndarray:
        step = max(2**20 // len(self.mode.x) ** 2, 1)  # each point can have a matrix of its own
        return np.vstack([self._at(points[i : i + step]) for i in range(0, len(points), step)])

    def _at(self, points: np.ndarray) -> np.ndarray:
        u, a = np.hsplit(points, [len(self.mode.x)])
        distinct, row = np.unique(a, axis=0, return_inverse=True)
        scores = distinct * [each.score_sd for each in self.scales]
        scores += [each.score for each in self.scales]
        moments = [group.table.scale.at(z) for group, z in zip(self.groups, scores.T, strict=True)]
        typical = np.array([each.precision for each in self.scales]) ** -0.5
        for values, sigma in zip(moments, typical, strict=True):
            values[:, 0] = np.fmax(values[:, 0], LEAST_NOISE * sigma)
        change = (typical / np.column_stack([values[:, 0] for values in moments])) ** 2 - 1

        precision = self.mode.precision + np.tensordot(change, self.hessians, 1)
        precision *= 1 + 1e-14 * np.eye(u.shape[1])
        root = np.linalg.inv(np.linalg.cholesky(precision)).mT
        shift = root @ root.mT @ (self.gradient + change @ self.gradients)[..., None]
        z = self.mode.x + (root[row] @ u[..., None] - shift[row])[..., 0]
        log_volume = np.log(np.diagonal(root, axis1=1, axis2=2)).sum(axis=1)
        log_volume += sum(np.log(each.score_sd) for each in self.scales)
        squares = (points**2).sum(axis=1) - (z**2).sum(axis=1) - (scores[row] ** 2).sum(axis=1)

        residuals, quantity = self.posterior.evaluate(self.posterior.priors.from_normal(z))
        log_likelihood, quantity = self.posterior.likelihood.conditional(
            residuals, quantity, [values[row] for values in moments]
        )
        return np.column_stack([log_likelihood + log_volume[row] + squares / 2, quantity])
