"""The inverse problems on which calibration is measured."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.compile.mode import Mode

import pymc_probnum as pmp


@dataclass(frozen=True, eq=False)
class Problem:
    """`truth` holds the parameters; each has a log-normal prior of sd 0.5, centred 20% above it."""

    rhs: Callable
    y0: list
    times: np.ndarray
    truth: dict
    observe: Callable | None = None

    def ode(self, method, args=None):
        args = tuple(self.truth.values()) if args is None else args
        return pmp.ODE(self.rhs, self.y0, self.times, args=args, method=method)

    def parameters(self):
        return [pm.LogNormal(name, np.log(1.2 * value), 0.5) for name, value in self.truth.items()]

    def measured(self, method):
        ode = self.ode(method)
        return ode.measured(ode.solution(), self.observe).eval(mode=Mode("py", None))

    @cached_property
    def exact(self):
        return self.measured(pmp.Tsit5(rtol=1e-10, max_steps=10_000_000))

    def error(self, method):
        """The root-mean-square error of what is measured; infinite if the solve fails."""
        with np.errstate(over="ignore"):
            error = np.sqrt(np.mean((self.measured(method) - self.exact) ** 2))
        return np.nan_to_num(error, nan=np.inf, posinf=np.inf)

    def data(self, sigma):
        return np.random.default_rng(0).normal(self.exact, sigma)

    def model(self, method, sigma, noise=None):
        """With `noise` None, the model that ignores solver error."""
        data = self.data(sigma)
        with pm.Model() as model:
            ode = self.ode(method, self.parameters())
            # As data, these let cells share their compiled code.
            sigma, data = pm.Data("sigma", sigma), pm.Data("data", data, shape=data.shape)
            if noise is None:
                pm.Normal("y", ode.measured(ode.solve(), self.observe), sigma, observed=data)
            else:
                pmp.InflatedNormal(
                    "y", ode, sigma=sigma, noise=noise, observe=self.observe, observed=data
                )
        return model


def fitzhugh_nagumo(t, z, a, b, c):
    v, w = z
    return [c * (v - v**3 / 3 + w), -(v - a + b * w) / c]


def lotka_volterra(t, z, alpha, beta, gamma, delta):
    prey, predators = z
    return [(alpha - beta * predators) * prey, (delta * prey - gamma) * predators]


def sir(t, z, beta, gamma):
    susceptible, infected, _ = z
    new = beta * susceptible * infected
    return [-new, new - gamma * infected, gamma * infected]


def van_der_pol(t, z, mu, stiffness):
    x, v = z
    return [v, mu * (1 - x**2) * v - stiffness * x]


def saturable_elimination(t, z, absorption, vmax, km):
    gut, plasma = z
    return [-absorption * gut, absorption * gut - vmax * plasma / (km + plasma)]


def brusselator(t, z, a, b):
    x, y = z
    return [a + x**2 * y - (b + 1) * x, b * x - x**2 * y]


def pendulum(t, z, gravity, damping, drive):
    angle, speed = z
    return [speed, drive * pt.cos(2 * t) - gravity * pt.sin(angle) - damping * speed]


def seir(t, z, beta, onset, gamma):
    susceptible, exposed, infected = z
    new = beta * susceptible * infected
    return [-new, new - onset * exposed, onset * exposed - gamma * infected]


def forced_relaxation(t, z, rate, decay, drive):
    fast, slow = z
    return [-rate * (fast - drive * pt.cos(t)), fast - decay * slow]


def robertson(t, z, slow, medium):
    a, b, c = z
    return [medium * b * c - slow * a, slow * a - medium * b * c - 3e7 * b**2, 3e7 * b**2]


def impact(t, z, stiffness, wall, damping):
    x, v = z
    return [v, -stiffness * x - wall * pt.maximum(x, 0) - damping * v]


def reaction_diffusion(t, u, diffusivity, growth):
    padded = pt.concatenate([u[:1], u, u[-1:]])
    return diffusivity * (padded[2:] - 2 * u + padded[:-2]) + growth * u * (1 - u)


def _times(last, n=20):
    return np.linspace(0, last, n + 1)[1:]


PROBLEMS = {
    "FitzHugh-Nagumo": Problem(fitzhugh_nagumo, [-1, 1], _times(20), {"a": 0.2, "b": 0.2, "c": 3}),
    "Lotka-Volterra": Problem(
        lotka_volterra,
        [30, 4],
        _times(20),
        {"alpha": 0.55, "beta": 0.028, "gamma": 0.8, "delta": 0.024},
    ),
    "SIR": Problem(sir, [0.99, 0.01, 0], _times(20), {"beta": 1.5, "gamma": 0.3}, lambda z: z[1]),
    "Saturable elimination": Problem(
        saturable_elimination,
        [10, 0],
        _times(12, 12),
        {"absorption": 1.2, "vmax": 2, "km": 4},
        lambda z: z[1],
    ),
    "Driven pendulum": Problem(
        pendulum,
        [2, 0],
        _times(15, 30),
        {"gravity": 2, "damping": 0.2, "drive": 0.5},
        lambda z: z[0],
    ),
    "SEIR": Problem(
        seir,
        [0.99, 0, 0.01],
        _times(40),
        {"beta": 1.2, "onset": 0.5, "gamma": 0.25},
        lambda z: z[1:],
    ),
}

# These are run only at the stability limit.
STIFFER = {
    "Van der Pol": Problem(
        van_der_pol, [2, 0], _times(20), {"mu": 1, "stiffness": 1}, lambda z: z[0]
    ),
    "Brusselator": Problem(brusselator, [1.5, 3], _times(20), {"a": 1, "b": 3}),
    "Relaxation": Problem(
        forced_relaxation, [2, 0], _times(10, 10), {"rate": 19, "decay": 0.5, "drive": 1}
    ),
}

# Where an accurate solver is dear.
DEAR = {
    "stiff: Robertson": Problem(robertson, [1, 0, 0], _times(40), {"slow": 0.04, "medium": 1e4}),
    "non-smooth: impacts": Problem(
        impact, [-1, 0], _times(20), {"stiffness": 1, "wall": 8, "damping": 0.1}
    ),
    "long: FitzHugh-Nagumo to t = 200": replace(
        PROBLEMS["FitzHugh-Nagumo"], times=_times(200, 200)
    ),
    "large: a front on 24 cells": Problem(
        reaction_diffusion,
        np.exp(-np.arange(24.0)),
        _times(10, 10),
        {"diffusivity": 1, "growth": 1},
        lambda u: u[2::4],
    ),
}
