"""Inverse problems whose solvers are plain NumPy and SciPy, too coarse as they are written."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
import pymc as pm
from scipy.integrate import solve_ivp
from scipy.linalg import solveh_banded

import pymc_probnum as pmp

YEARS = np.arange(1.0, 17.0)
N_DAYS, POPULATION, LOCKDOWN = 70, 1e6, 35
WAVES = np.array([(0, 0), (0, 1), (1, 0), (1, 1), (0, 2), (2, 0), (1, 2), (2, 1), (0, 3), (3, 0)])


def predator_prey(step, parameters):
    """Lotka and Volterra's equations, by SciPy's third-order method held to a fixed step."""
    birth, predation, death, growth, *start = parameters

    def rhs(t, y):
        return [y[0] * (birth - predation * y[1]), y[1] * (growth * y[0] - death)]

    fixed = {"first_step": step, "max_step": step, "rtol": 1e9, "atol": 1e9}
    return solve_ivp(rhs, (0, YEARS[-1]), start, "RK23", YEARS, **fixed).y.T.ravel()


@cache
def _waves_on_faces(n):
    nodes, middles = np.arange(1, n) / n, (np.arange(n) + 0.5) / n
    across, along = (np.cos(np.pi * WAVES[..., None] * x) for x in (middles, nodes))
    return (
        across[:, 0, :, None] * along[:, 1, None, :],
        along[:, 0, :, None] * across[:, 1, None, :],
    )


def groundwater(n, parameters):
    """-div(k grad u) = 10 on the unit square by five-point differences, at 49 sensors."""
    kx, ky = (np.exp(np.tensordot(np.log(parameters), x, 1)) for x in _waves_on_faces(n))
    bands = np.zeros((n, n - 1, n - 1))
    bands[0] = kx[1:] + kx[:-1] + ky[:, 1:] + ky[:, :-1]
    bands[1, :, :-1], bands[-1, :-1] = -ky[:, 1:-1], -kx[1:-1]
    head = solveh_banded(bands.reshape(n, -1), np.full((n - 1) ** 2, 10 / n**2), lower=True)
    sensors = slice(n // 8 - 1, None, n // 8)
    return head.reshape(n - 1, n - 1)[sensors, sensors].ravel()


def epidemic(steps_a_day, parameters):
    """Daily reported cases of an SEIR outbreak with a lockdown, by Euler's method."""
    before, after, incubation, recovery, seeds, reported = parameters.tolist()
    s, e, i, h, cases = POPULATION, seeds, 0.0, 1 / steps_a_day, []
    for day in range(N_DAYS):
        contact, count = before if day < LOCKDOWN else after, 0.0
        for _ in range(steps_a_day):
            exposed, ill = h * contact * s * i / POPULATION, h * incubation * e
            s, e, i, count = s - exposed, e + exposed - ill, i + ill - h * recovery * i, count + ill
        cases.append(reported * count)
    return cases


@dataclass(frozen=True)
class BlackBoxProblem:
    """Log-normal priors, with these medians and sds of the logarithm, and simulated data.

    Attributes:
        solver: The keywords of its `Simulator`.
        likelihood: "normal", "lognormal" or "counts".
        noise: The sd, or for counts the dispersion, of the data.
        converged: The level at which the solver's error is negligible.
    """

    name: str
    function: Callable
    solver: dict[str, Any]
    medians: np.ndarray
    sds: np.ndarray
    likelihood: str
    noise: float
    converged: int
    seed: int = 0

    def fineness(self, level):
        if "step" in self.solver:
            return self.solver["step"] / 2**level
        return self.solver["resolution"] * 2**level

    def solve(self, level, logs):
        return np.asarray(self.function(self.fineness(level), np.exp(logs)))

    @cached_property
    def data(self):
        rng = np.random.default_rng(self.seed)
        truth = np.log(self.medians) + self.sds * rng.normal(0, 0.5, len(self.sds))
        mean = self.solve(self.converged, truth)
        if self.likelihood == "counts":
            return rng.negative_binomial(self.noise, self.noise / (self.noise + mean))
        errors = rng.normal(0, self.noise, mean.shape)
        return mean + errors if self.likelihood == "normal" else mean * np.exp(errors)

    def model(self, function=None):
        """The PyMC model. `function` stands in for the solver, as one that counts its calls."""
        with pm.Model() as model:
            args = (pm.LogNormal("parameters", np.log(self.medians), self.sds),)
            mean = pmp.Simulator(function or self.function, args=args, **self.solver).solve()
            if self.likelihood == "counts":
                pm.NegativeBinomial("y", mu=mean, alpha=self.noise, observed=self.data)
            elif self.likelihood == "normal":
                pm.Normal("y", mean, self.noise, observed=self.data)
            else:
                pm.LogNormal("y", pm.math.log(mean), self.noise, observed=self.data)
        return model


PROBLEMS = [
    BlackBoxProblem(
        "Predator and prey",
        predator_prey,
        {"step": 1.0, "order": 3},
        np.array([0.55, 0.028, 0.8, 0.024, 34, 6]),
        np.full(6, 0.3),
        likelihood="lognormal",
        noise=0.03,
        converged=4,
    ),
    BlackBoxProblem(
        "Groundwater",
        groundwater,
        {"resolution": 8, "order": 2},
        np.ones(len(WAVES)),
        0.6 / np.hypot(1, np.hypot(*WAVES.T)),
        likelihood="normal",
        noise=0.005,
        converged=4,
    ),
    BlackBoxProblem(
        "Epidemic",
        epidemic,
        {"resolution": 1, "order": 1},
        np.array([0.9, 0.12, 0.3, 0.25, 50, 0.3]),
        np.array([0.25, 0.4, 0.2, 0.2, 0.7, 0.3]),
        likelihood="counts",
        noise=100.0,
        converged=9,
    ),
]
