"""A decay whose solver is plain Python, with a posterior that is known by quadrature."""

import numpy as np
import pymc as pm

import pymc_probnum as pmp

TIMES, SIGMA, STEPS = np.arange(1.0, 7), 0.02, 2
DATA = 2 * np.exp(-0.5 * TIMES) + np.random.default_rng(0).normal(0, SIGMA, len(TIMES))


def euler(steps, rate, start):
    return start * (1 - rate / steps) ** (steps * TIMES)


class Recorded:
    """A solver that lists its calls, and is interrupted once, after `patience` finer ones."""

    def __init__(self, function=euler, patience=None):
        self.function, self.patience, self.calls = function, patience, []

    @property
    def finer_calls(self):
        return [call for call in self.calls if call[0] != STEPS]

    def __call__(self, steps, *args):
        if steps != STEPS and len(self.finer_calls) == self.patience:
            self.patience = None
            raise KeyboardInterrupt
        self.calls.append((steps, *(np.asarray(x).tobytes() for x in args)))
        return self.function(steps, *args)


def decay_model(function=euler, resolution=STEPS):
    with pm.Model() as model:
        args = pm.LogNormal("rate", -0.5, 0.4), pm.LogNormal("start", 0.5, 0.4)
        solution = pmp.Simulator(function, args=args, resolution=resolution).solve()
        pm.Normal("y", pm.Deterministic("curve", solution), SIGMA, observed=DATA)
    return model


def grid_posterior(curve=lambda rate, start: start * np.exp(-rate * TIMES)):
    """The rates and starts of a fine grid, and their masses."""
    logs = np.meshgrid(np.linspace(-1, -0.5, 201), np.linspace(0.5, 0.9, 201))
    rate, start = np.exp(logs).reshape(2, -1)
    misfit = ((curve(rate[:, None], start[:, None]) - DATA) ** 2).sum(axis=1) / SIGMA**2
    prior = ((np.log(rate) + 0.5) ** 2 + (np.log(start) - 0.5) ** 2) / 0.4**2
    masses = np.exp(-(misfit + prior - misfit.min()) / 2)
    return {"rate": rate, "start": start}, masses / masses.sum()
