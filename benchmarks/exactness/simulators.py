"""Users' own solvers, in PyTensor and as black boxes. The exact solutions are closed forms."""

import numpy as np
import pytensor.tensor as pt
from scipy.integrate import solve_ivp

import pymc_probnum as pmp

from .case import POISSON, Case
from .meshes import ALONG, cooled
from .odes import HOURS, TEN, bateman, decay, logistic, logistic_curve, oral

DEPTHS, DOSES = TEN / 5, np.array([0.5, 1.0, 2.0])


def borehole(speed, gradient):
    def midpoint_rule(cells):
        z = np.outer(DEPTHS, (np.arange(cells) + 0.5) / cells)
        return DEPTHS * (1 / (speed + gradient * z)).mean(axis=1)

    return pmp.Simulator(midpoint_rule, resolution=2, order=2).solve()


def vectorised(k, kill):
    """A coarse simulator for each dose, beside an accurate ODE for the controls."""

    def survival(rate):
        return pmp.Simulator(lambda n: (1 - rate * TEN / n) ** n, resolution=16, order=1).solve()

    treated = pt.vectorize(survival, "()->(n)")(k + kill * DOSES)
    return pt.concatenate([treated.ravel(), pmp.ODE(decay, 1, TEN, args=(k,)).solve()])


def colony(steps_a_day, rate, capacity):
    size, sizes = 10.0, []
    for _ in TEN:
        for _ in range(steps_a_day):
            size += logistic(0, size, rate, capacity) / steps_a_day
        sizes.append(size)
    return sizes


def absorbed(tolerance, ka, ke):
    """An adaptive solver's result jumps wherever its steps change."""
    options = {"args": (ka, ke), "rtol": tolerance, "atol": tolerance}
    return solve_ivp(oral, (0, HOURS[-1]), [10, 0], "RK23", HOURS, **options).y[1]


def explicit_heat(cells, k, amplitude):
    """Finite differences, which blow up if `k` is too large for the step."""
    x = np.linspace(0, 1, cells + 1)
    u, rows = amplitude * (np.sin(np.pi * x) + np.sin(3 * np.pi * x) / 2), []
    for _ in range(5):
        for _ in range(cells**2 // 16):
            u[1:-1] += 3.2 * k * np.diff(u, 2)
        rows.append(np.interp(ALONG, x, u))
    return np.array(rows[::2])


def reservoir(step, inflow, capacity):
    """It fills until it spills, so each output has a kink in the parameters."""
    level, levels = 0.0, []
    for _ in TEN:
        for _ in range(round(1 / step)):
            level = min(level + step * (inflow - 0.3 * level), capacity)
        levels.append(level)
    return levels


def black_box(function, **fineness):
    return lambda *args: pmp.Simulator(function, args=args, **fineness).solve()


CASES = [
    Case(
        "Travel times, midpoint rule",
        borehole,
        lambda speed, gradient: np.log1p(gradient * DEPTHS / speed) / gradient,
        {"speed": 1.5, "gradient": 3},
        0.001,
    ),
    Case(
        "Vectorised simulator beside an ODE",
        vectorised,
        lambda k, kill: np.hstack([np.exp(-(k + kill * dose) * TEN) for dose in [*DOSES, 0]]),
        {"k": 0.2, "kill": 0.2},
        0.001,
    ),
    Case(
        "Black box: Euler, Poisson",
        black_box(colony, resolution=1),
        lambda rate, capacity: logistic_curve(rate, capacity, 10),
        {"rate": 0.9, "capacity": 2000},
        1,
        POISSON,
    ),
    Case(
        "Black box: SciPy at a loose tolerance",
        black_box(absorbed, step=0.03),
        lambda ka, ke: 10 * bateman(HOURS, ka, ke),
        {"ka": 1.2, "ke": 0.2},
        0.05,
    ),
    Case(
        "Black box: explicit differences",
        black_box(explicit_heat, resolution=8, order=2),
        cooled,
        {"k": 0.1, "amplitude": 2},
        0.01,
    ),
    Case(
        "Black box: a kink",
        black_box(reservoir, step=1.0),
        lambda inflow, capacity: np.minimum(inflow / 0.3 * -np.expm1(-0.3 * TEN), capacity),
        {"inflow": 3, "capacity": 7.77},
        0.1,
    ),
]
