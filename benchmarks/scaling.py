"""How a gradient's time, memory and compile time grow with subjects, states and steps.

Run `python -m benchmarks.scaling`.
"""

import time
from collections.abc import Iterator
from tempfile import TemporaryDirectory

import numpy as np

import pymc_probnum as pmp

from . import contestants as c
from .populations import Trial
from .problems import lorenz96
from .processes import in_new_process, peak_megabytes
from .timing import duration, print_table, race, ratio

SERIES = {"subjects": (200, 2000), "states": (40, 400, 4000), "steps": (2000, 20_000, 200_000)}


def model(kind: str, size: int):
    if kind == "subjects":
        return Trial(size).model(1e-6)
    if kind == "states":
        return c.model(lorenz96(size, per_state=True), pmp.Tsit5(1e-6, 1e-6))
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


if __name__ == "__main__":
    print_table(("Size", "Gradient", "Cold compile", "Peak memory of the process"), rows())
