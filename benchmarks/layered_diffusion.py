"""The model problem of Gantner, Schillings and Schwab's "Binned Multilevel Monte Carlo".

-(u p')' = 100 x on (0, 1) with p = 0 at both ends. On cell j of 64, u = 1 + 0.9 y_j / j^3, and the
y_j are uniform on [-1, 1]. The observation is p(0.5), which has a closed form.
"""

import numpy as np
from scipy import stats

CELLS = 64
PRIORS = [stats.uniform(-1, 2)] * CELLS
DECAY = np.arange(1, CELLS + 1) ** -3.0
_LOAD = 50 * np.diff(np.linspace(0, 1, CELLS + 1) ** 3) / 3


def midpoint_pressure(y):
    resistance = 1 / (1 + 0.9 * DECAY * y)
    a1, a2 = resistance.reshape(-1, 2, CELLS // 2).sum(axis=2).T / CELLS
    b1, b2 = (resistance * _LOAD).reshape(-1, 2, CELLS // 2).sum(axis=2).T
    return (a1 * b2 - a2 * b1) / (a1 + a2)
