"""Answers that do not use the estimators."""

from typing import NamedTuple

import numpy as np
from scipy import special


class Regression(NamedTuple):
    mean: np.ndarray
    sigma: np.ndarray
    variance: np.ndarray  # the mean of each sigma squared
    log_evidence: float


def linear_regression(design, data, priors, groups=0, weights=1.0):
    """data ~ N(design @ x, weights * sigma[groups]) for standard normal x and sigmas with `priors`.

    Given the sigmas the posterior is Gaussian. They are integrated on a grid in their logarithms,
    which zooms in on the mass.
    """
    design, data = design / np.reshape(weights, (-1, 1)), data / weights
    member = np.broadcast_to(groups, data.shape) == np.arange(len(priors))[:, None]
    grams = np.array([design[rows].T @ design[rows] for rows in member])
    nodes, rule = special.roots_legendre(200 if len(priors) == 1 else 60)
    box = np.log([np.clip(prior.support(), 1e-7, 1e6) for prior in priors])
    for _ in range(4):
        axes = box.mean(axis=1)[:, None] + np.diff(box) / 2 * nodes
        sigma = np.exp(np.stack(np.meshgrid(*axes), axis=-1)).reshape(-1, len(priors))
        precision = np.tensordot(sigma**-2, grams, 1) + np.eye(design.shape[1])
        means = np.linalg.solve(precision, (sigma**-2 @ (member * data) @ design)[..., None])[
            ..., 0
        ]
        squares = ((means @ design.T - data) ** 2 @ member.T / sigma**2).sum(axis=1)
        logs = -(squares + (means**2).sum(axis=1) + np.linalg.slogdet(precision)[1]) / 2
        logs += np.log(sigma) @ (1 - member.sum(axis=1))
        logs += sum(prior.logpdf(column) for prior, column in zip(priors, sigma.T, strict=True))
        logs += sum(np.meshgrid(*np.log(np.diff(box) / 2 * rule))).ravel()
        kept, margin = np.log(sigma[logs > logs.max() - 30]), np.diff(box)[:, 0] * 1.6 / len(nodes)
        box = np.c_[kept.min(axis=0) - margin, kept.max(axis=0) + margin].clip(
            box[:, :1], box[:, 1:]
        )
    mass = special.softmax(logs)
    constant = np.log(np.broadcast_to(weights, data.shape) * (2 * np.pi) ** 0.5).sum()
    return Regression(
        mass @ means, mass @ sigma, mass @ sigma**2, special.logsumexp(logs) - constant
    )
