"""How a stiff gradient's time, its memory and its compiling grow with the number of states.

Run `python -m benchmarks.method_of_lines`.
"""

import math
import time
from collections.abc import Iterator
from tempfile import TemporaryDirectory

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.compile.mode import Mode

import pymc_probnum as pmp
from pymc_probnum.backends.kernel_op import KernelOp

from .contestants import compiled
from .processes import in_new_process, peak_megabytes
from .timing import duration, print_table, race, ratio

SIZES, TIMES = (1000, 10_000), (0.5, 1, 2)
ONE_SOLVE = Mode("py", "fast_compile").including("ode_gradients")
COMPILED_SIZES = 30, 100, 300, 1000, 4000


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


def sparse_arrays(n: int):
    return lambda t, y, p: p[0] * (pt.roll(y, 1) - 2 * y + pt.roll(y, -1)) - p[1] * y * y


def sparse_list(n: int):
    return lambda t, y, p: [
        p[0] * (y[i - 1] - 2 * y[i] + y[(i + 1) % n]) - p[1] * y[i] * y[i] for i in range(n)
    ]


def dense_arrays(n: int):
    matrix = np.random.default_rng(0).normal(size=(n, n)) / n
    return lambda t, y, p: p[0] * (matrix @ y) - p[1] * y * y


def dense_list(n: int):
    def rhs(t, y, p):
        inflow = p[0] * y.mean()
        return [inflow - p[1] * y[i] * y[i] for i in range(n)]

    return rhs


FORMS = {
    "Sparse, in arrays": sparse_arrays,
    "Sparse, as a list": sparse_list,
    "Dense, by a matrix": dense_arrays,
    "Dense, as a list": dense_list,
}


def compile_time(form: str, n: int) -> float:
    """Processor time from building the model to having its solver's kernels, which are not run."""
    rhs, start = FORMS[form](n), time.process_time()
    with pm.Model() as model:
        p = pm.LogNormal("p", 0, 0.1, shape=2)
        ode = pmp.ODE(rhs, 1 + bump(n), TIMES, args=(p,), method=pmp.Rosenbrock())
        pm.Normal("y", ode.solve()[:, 0], 0.1, observed=np.ones(len(TIMES)))
    gradient = model.compile_fn([model.logp(), model.dlogp()], mode=ONE_SOLVE)
    for node in gradient.f.maker.fgraph.apply_nodes:
        if isinstance(node.op, KernelOp):
            node.op.address([x.type.shape for x in node.inputs])
    return time.process_time() - start


def compile_rows() -> Iterator[tuple]:
    def cold(form: str, n: int) -> str:
        with TemporaryDirectory() as cache:
            return duration(in_new_process(cache, compile_time, form, n))

    for form in FORMS:
        yield form, *(cold(form, n) for n in COMPILED_SIZES)


if __name__ == "__main__":
    header = ("Gradient", "Cold compile", "Memory added", "Peak memory of the process")
    print_table(("1,000 and 10,000 states", *header), rows())
    print_table(("Right-hand side", *(f"{n:,} states" for n in COMPILED_SIZES)), compile_rows())
