"""How a gradient's time, memory and compile time grow with subjects, states, steps and knots.

Run `python -m benchmarks.scaling`.
"""

import time
from collections.abc import Iterator
from dataclasses import replace
from tempfile import TemporaryDirectory

import numpy as np

import pymc_probnum as pmp

from . import contestants as c
from .populations import Trial
from .problems import FITZHUGH_NAGUMO, SEIR, Problem, lorenz96
from .processes import in_new_process, peak_megabytes
from .timing import duration, print_table, race, ratio

SERIES = {
    "subjects": (200, 2000),
    "states": (40, 400, 4000),
    "steps": (2000, 20_000, 200_000),
    "knots": (100, 1000, 10_000, 100_000),
}
DEFAULT_METHOD_PROBLEMS = {problem.name: problem for problem in (FITZHUGH_NAGUMO, SEIR)}


def tabulated(n_knots: int) -> Problem:
    """Lorenz-96, whose forcing is a table of unknown values."""
    plain, knots = lorenz96(40), np.linspace(0, 2, n_knots)

    def rhs(xp, t, x, table):
        return plain.rhs(xp, t, x, [xp.interp(t, knots, table)])

    return replace(plain, rhs=rhs, theta=np.full(n_knots, 8.0))


def model(kind: str, size: int):
    if kind == "subjects":
        return Trial(size).model(1e-6)
    if kind == "states":
        return c.model(lorenz96(size, per_state=True), pmp.Tsit5(1e-6, 1e-6))
    if kind == "knots":
        return c.model(tabulated(size), pmp.Auto())
    return c.model(lorenz96(40), pmp.RK4(step=2 / size))


def measure(kind: str, size: int) -> tuple[float, float, float]:
    built, start = model(kind, size), time.perf_counter()
    gradient = c.compiled(built)
    assert np.isfinite(gradient()[1]).all()
    first = time.perf_counter() - start
    seconds = race({"": gradient})[""]
    return seconds, first - seconds, peak_megabytes()


def rows() -> Iterator[tuple]:
    for kind, sizes in SERIES.items():
        before = None
        for size in sizes:
            with TemporaryDirectory() as cache:
                now = in_new_process(cache, measure, kind, size)
            cells = [duration(now[0]), duration(now[1]), f"{now[2]:.0f} MB"]
            if before:
                cells = [
                    f"{cell} ({ratio(a / b)})"
                    for cell, a, b in zip(cells, now, before, strict=True)
                ]
            yield f"{size:,} {kind}", *cells
            before = now


def cold_compile(name: str, method: type) -> float:
    built, start = c.model(DEFAULT_METHOD_PROBLEMS[name], method()), time.perf_counter()
    c.compiled(built)()
    return time.perf_counter() - start


def default_method_rows() -> Iterator[tuple]:
    """What being ready for stiffness adds to compile time: the fastest of three tries each."""
    for name in DEFAULT_METHOD_PROBLEMS:
        best = {pmp.Auto: np.inf, pmp.Tsit5: np.inf}
        for method in 3 * list(best):
            with TemporaryDirectory() as cache:
                best[method] = min(best[method], in_new_process(cache, cold_compile, name, method))
        auto, named = best.values()
        yield name, duration(auto), duration(named), f"{auto / named - 1:+.0%}"


if __name__ == "__main__":
    print_table(("Cold compile", "`Auto()`", "`Tsit5()`", "Difference"), default_method_rows())
    print_table(("Size", "Gradient", "Cold compile", "Peak memory of the process"), rows())
