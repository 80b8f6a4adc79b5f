"""How a stiff gradient's time and memory grow with the number of states, under the default method.

Run `python -m benchmarks.method_of_lines`.
"""

import math
import time
from collections.abc import Iterator
from tempfile import TemporaryDirectory

import numpy as np
import pymc as pm
import pytensor.tensor as pt

import pymc_probnum as pmp

from .contestants import compiled
from .processes import in_new_process, peak_megabytes
from .timing import duration, print_table, race, ratio

SIZES, TIMES = (1000, 10_000), (0.5, 1, 2)


def curvature(u, axis: int = 0):
    return u.type.shape[axis] ** 2 * (pt.roll(u, 1, axis) - 2 * u + pt.roll(u, -1, axis))


def bump(n: int) -> np.ndarray:
    return np.exp(2 * np.cos(2 * np.pi * np.arange(n) / n) - 2)


def fisher_line(n: int):
    return (lambda t, u, p: 0.01 * p[0] * curvature(u) + 3 * p[1] * u * (1 - u)), 0.1 * bump(n)


def brusselator_line(n: int):
    def rhs(t, y, p):
        u, v = y[0], y[1]
        growth, spread = u * u * v - 3 * p[1] * u, 0.02 * p[0]
        return pt.stack([spread * curvature(u) + 1 - u + growth, spread * curvature(v) - growth])

    return rhs, np.stack([1 + bump(n // 2), np.full(n // 2, 3.0)])


def fisher_square(n: int):
    def rhs(t, u, p):
        return p[0] * (curvature(u) + curvature(u, axis=1)) + 3 * p[1] * u * (1 - u)

    side = round(math.sqrt(n))
    return rhs, 0.1 * np.outer(bump(side), bump(side))


PROBLEMS = {
    "Fisher-KPP, on a line": fisher_line,
    "Brusselator, on a line": brusselator_line,
    "Fisher-KPP, on a square": fisher_square,
}


def measure(name: str, size: int) -> tuple[float, float, float, float]:
    """A gradient's time, the compile time, the memory that both add, and the process's."""
    rhs, y0 = PROBLEMS[name](size)
    with pm.Model() as model:
        p = pm.LogNormal("p", 0, 0.1, shape=2, initval=[1, 1])
        solution = pmp.ODE(rhs, y0, TIMES, args=(p,)).solve()
        data = np.full((len(TIMES), 10), 0.5)
        pm.Normal("y", solution.reshape((len(TIMES), -1))[:, :1000:100], 0.1, observed=data)
    before, start = peak_megabytes(), time.perf_counter()
    gradient = compiled(model)
    assert np.isfinite(gradient()[1]).all()
    first = time.perf_counter() - start
    seconds = race({"": gradient}, rounds=2)[""]
    return seconds, first - seconds, peak_megabytes() - before, peak_megabytes()


def rows() -> Iterator[tuple]:
    for name in PROBLEMS:
        found = []
        for size in SIZES:
            with TemporaryDirectory() as cache:
                found.append(in_new_process(cache, measure, name, size))
        styles = (duration, duration, *["{:.0f} MB".format] * 2)
        columns = zip(styles, *found, strict=True)
        yield name, *(f"{show(a)}, {show(b)} ({ratio(b / a)})" for show, a, b in columns)


if __name__ == "__main__":
    header = ("Gradient", "Cold compile", "Memory added", "Peak memory of the process")
    print_table(("1,000 and 10,000 states", *header), rows())
