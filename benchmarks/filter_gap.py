"""How far `InflatedNormal`'s posterior is from that of `RandomSolution`.

Run `python -m benchmarks.filter_gap`. Both densities are computed at the same quasi-random
parameters, so the distance has none of the noise of two runs of NUTS. At each, the sampled noise is
integrated out by importance sampling, about its most likely value.
"""

import math

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.compile.mode import Mode
from pytensor.graph import vectorize_graph
from scipy import optimize, special, stats

import pymc_probnum as pmp

from .calibration_problems import PROBLEMS
from .timing import print_table

PYTHON = Mode("py", "fast_compile")
POINTS, NOISE_DRAWS, WIDTH = 128, 64, 1.3
CASES = [
    ("FitzHugh-Nagumo", pmp.ImplicitEuler(0.05), 0.05),
    ("SIR", pmp.Euler(0.5), 0.002),
    ("Saturable elimination", pmp.ImplicitEuler(0.5), 0.02),
    ("FitzHugh-Nagumo", pmp.Euler(1 / 3), 0.005),
    ("FitzHugh-Nagumo", pmp.ImplicitEuler(0.2), 0.05),
    ("Lotka-Volterra", pmp.Euler(0.5), 0.1),
    ("Driven pendulum", pmp.Euler(0.125), 0.02),
    ("FitzHugh-Nagumo", pmp.Tsit5(rtol=1e-2), 0.005),
]


class Likelihoods:
    """Both, as functions of the parameters' logarithms."""

    def __init__(self, problem, method, sigma, noise):
        x, data = pt.vector(shape=(len(problem.truth),)), problem.data(sigma)
        ode = problem.ode(method, [*pt.exp(x)])
        inflated = pmp.InflatedNormal.dist(ode, sigma=sigma, noise=noise, observe=problem.observe)
        self.filtered = pytensor.function([x], pm.logp(inflated, data).sum(), mode=PYTHON)
        shape = ode.noise_shape(noise)
        one, many = pt.vector(shape=(math.prod(shape),)), pt.matrix(shape=(None, math.prod(shape)))
        mean = ode.measured(ode.perturbed(noise, one.reshape(shape)), problem.observe)
        residuals = vectorize_graph(((mean - data) / sigma).ravel(), {one: many})
        self.residuals, self.size = (
            pytensor.function([x, many], residuals, mode=PYTHON),
            one.type.shape[0],
        )

    def sampled(self, x):
        normals, steps = np.zeros(self.size), 1e-6 * np.eye(self.size + 1, self.size, k=-1)
        for _ in range(12):  # Gauss-Newton
            around = self.residuals(x, normals + steps)
            if not np.isfinite(around).all():
                return -np.inf
            jacobian = (around[1:] - around[0]) / 1e-6
            precision = np.eye(self.size) + jacobian @ jacobian.T
            step = -np.linalg.solve(precision, jacobian @ around[0] + normals)
            normals = normals + step / max(1, np.linalg.norm(step) / 3)
            if step @ precision @ step < 0.01:
                break
        root = np.linalg.cholesky(np.linalg.inv(precision))
        draws = np.random.default_rng(0).normal(size=(NOISE_DRAWS // 2, self.size))
        draws = np.r_[draws, -draws]
        normals = normals + draws @ root.T
        squares = (self.residuals(x, normals) ** 2).sum(1) + (normals**2 - draws**2).sum(1)
        return (
            special.logsumexp(np.nan_to_num(-squares / 2, nan=-np.inf))
            + np.log(root.diagonal()).sum()
        )


def distance(problem, method, sigma, noise):
    """The Hellinger distance, the largest shift of a mean in sds, and the worst ratio of sds."""
    both, truth = Likelihoods(problem, method, sigma, noise), np.log([*problem.truth.values()])
    prior = stats.multivariate_normal(truth + np.log(1.2), 0.25)

    def energy(x):
        return -both.filtered(x) - prior.logpdf(x)

    centre = optimize.minimize(energy, truth, method="Nelder-Mead", options={"xatol": 1e-6}).x
    steps = 1e-4 * np.eye(len(truth))
    hessian = [
        [
            sum(s * t * energy(centre + s * a + t * b) for s in (-1, 1) for t in (-1, 1))
            for a in steps
        ]
        for b in steps
    ]
    z = special.ndtri(stats.qmc.Sobol(len(truth), rng=0).random(POINTS))
    x = centre + WIDTH * z @ np.linalg.cholesky(4e-8 * np.linalg.inv(hessian)).T
    base = prior.logpdf(x) + (z**2).sum(axis=1) / 2
    p, q = (special.softmax(base + np.array([*map(f, x)])) for f in (both.filtered, both.sampled))
    sd_p, sd_q = (np.sqrt(w @ (x - w @ x) ** 2) for w in (p, q))
    ratio = max(sd_p / sd_q, key=lambda r: abs(np.log(r)))
    return np.sqrt(1 - np.sqrt(p * q).sum()), np.abs((p - q) @ x / sd_q).max(), ratio


def row(name, method, sigma, noise):
    found = distance(PROBLEMS[name], method, sigma, noise)
    return (
        name,
        method,
        sigma,
        "default" if noise.centred else "zero mean",
        *(f"{x:.2f}" for x in found),
    )


def main():
    header = ["problem", "method", "noise sd", "solver noise", "Hellinger", "shift", "sd ratio"]
    cases = [(*case, pmp.LocalErrorNoise()) for case in CASES]
    cases += [(*case, pmp.LocalErrorNoise(centred=False)) for case in CASES[:3]]
    print_table(header, (row(*case) for case in cases))


if __name__ == "__main__":
    main()
