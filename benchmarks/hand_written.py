"""What each hand-written piece of native code gains over the library that could do its job.

Run `python -m benchmarks.hand_written`. Name some to run only those: compiler, functions, algebra,
sort, jax_call.
"""

import sys
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from unittest.mock import patch

import jax
import numba
import numpy as np
import pytensor
import pytensor.tensor as pt
from pymc.sampling.jax import get_jaxified_graph
from pytensor import scalar as ps
from scipy.linalg import blas, lapack
from threadpoolctl import threadpool_limits

import pymc_probnum as pmp
from pymc_probnum.backends import runtime, xla
from pymc_probnum.backends.kernel_op import export
from pymc_probnum.backends.native_op import NativeOp
from pymc_probnum.compiler import arrays, fast_math, flow, ir, jit, scalar_rules, scalars
from pymc_probnum.compiler.products import product
from pymc_probnum.linalg import dense_lu
from pymc_probnum.ode.queue import Queue

from .problems import FITZHUGH_NAGUMO, HODGKIN_HUXLEY, NETWORK
from .timing import duration, print_table, race, ratio

HEADER = ("Case", "Ours", "Theirs", "Gain")
_variants = count(1)


def row(case: str, ours: float, theirs: float) -> tuple[str, ...]:
    return case, duration(ours), duration(theirs), ratio(theirs / ours)


def timed(function, *arguments):
    began = time.perf_counter()
    result = function(*arguments)
    return result, time.perf_counter() - began


def cold():
    """Nothing comes from a cache on disk."""
    stack = ExitStack()
    stack.enter_context(patch.object(jit, "cached_machine_code", jit.machine_code))
    stack.enter_context(pytensor.config.change_flags(numba__cache=False))
    return stack


def rk4(f, y, h):
    k1 = f(y)
    k2 = f(y + h / 2 * k1)
    k3 = f(y + h / 2 * k2)
    return y + h / 6 * (k1 + 2 * (k2 + k3) + f(y + h * k3))


class Name:
    """Arithmetic on it appends scalar statements to `lines`."""

    def __init__(self, source: str, lines: list[str]) -> None:
        self.name, self.lines = f"v{len(lines)}", lines
        lines.append(f"{self.name} = {source}")

    def __format__(self, _: str) -> str:
        return self.name

    def __add__(self, other):
        return Name(f"{self} + {other}", self.lines)

    def __mul__(self, other):
        return Name(f"{self} * {other}", self.lines)

    __radd__, __rmul__ = __add__, __mul__


Y0, THETA, END, STEPS = NETWORK.y0, NETWORK.theta, NETWORK.times[-1], 400


def unrolled_steps(y, p, n):
    """So many steps, on arrays of anything that can be added and multiplied."""
    for _ in range(n):
        y = rk4(lambda z: np.array(NETWORK.rhs(np, 0, z, p)), y, END / STEPS)
    return y


def as_numba_source(unrolled: int):
    lines: list[str] = []
    y = np.array([Name(f"y[{i}]", lines) for i in range(len(Y0))])
    p = np.array([Name(f"p[{i}]", lines) for i in range(len(THETA))])
    lines += [f"y[{i}] = {x}" for i, x in enumerate(unrolled_steps(y, p, unrolled))]
    loop = f"for _ in range({STEPS // unrolled}): {'; '.join(lines)}"
    exec(f"def f(y, p):\n y = y.copy()\n {loop}\n return y", scope := {})
    return numba.njit(scope["f"], fastmath=True)


def as_ir(unrolled: int):
    def body(y, p, result):
        arrays.assign(result, y)
        for _ in flow.count(STEPS // unrolled):
            arrays.assign(result, unrolled_steps(*map(arrays.unrolled, (result, p)), unrolled))

    export(module := ir.Module(), "kernel", [Y0.shape, THETA.shape], [Y0.shape], body)
    kernel, result = jit.load(module)["kernel"], np.empty_like(Y0)
    return lambda *inputs: runtime.run(kernel, inputs, [result]) or result


def as_ode():
    y, p = pt.vector(shape=Y0.shape), pt.vector(shape=THETA.shape)
    ode = pmp.ODE(NETWORK.field(pt), y, [END], args=(p,), method=pmp.RK4(step=END / STEPS))
    return pytensor.function([y, p], ode.solve()[0], mode="NUMBA", trust_input=True)


def as_scan():
    y, p = pt.vector(shape=Y0.shape), pt.vector(shape=THETA.shape)
    step = partial(rk4, lambda z: pt.stack(NETWORK.rhs(pt, 0, z, p)), h=END / STEPS)
    path = pytensor.scan(step, outputs_info=y, n_steps=STEPS, return_updates=False)
    return pytensor.function([y, p], path[-1], mode="NUMBA", trust_input=True)


def compiler():
    """RK4 on the reaction network, with no gradient."""

    def first_result(build):
        f = build()
        np.testing.assert_allclose(f(Y0, THETA), NETWORK.exact[-1], rtol=1e-5)
        return partial(f, Y0, THETA)

    cases = {
        "IR against Numba source, one step in the loop": (
            partial(as_ir, 1),
            partial(as_numba_source, 1),
        ),
        "The same, eight steps in the loop": (partial(as_ir, 8), partial(as_numba_source, 8)),
        "`ODE` against `pytensor.scan`": (as_ode, as_scan),
    }
    with cold():
        gradient(FITZHUGH_NAGUMO.rhs, FITZHUGH_NAGUMO.y0, FITZHUGH_NAGUMO.theta, [1])  # imports
        for case, builds in cases.items():
            (ours, our_wait), (theirs, their_wait) = (timed(first_result, x) for x in builds)
            yield row(f"{case}: compile", our_wait, their_wait)
            yield row(f"{case}: solve", *race({"ours": ours, "theirs": theirs}).values())


@contextmanager
def replaced(**substitutes):
    """Use these in place of the functions of `fast_math`, wherever they were imported."""
    with ExitStack() as stack:
        for name, substitute in substitutes.items():
            original = getattr(fast_math, name)
            for path, module in list(sys.modules.items()):
                if path.startswith("pymc_probnum.") and vars(module).get(name) is original:
                    stack.enter_context(patch.object(module, name, substitute))
        yield


def gradient(rhs, y0, theta, times):
    """A call for value and gradient. Each has its own rounding, so that it is compiled afresh."""
    p, nudge = pt.vector(shape=np.shape(theta)), 1 + next(_variants) * 1e-15

    def field(t, y, p):
        return rhs(pt, t, y * nudge, p)

    cost = pmp.ODE(field, y0, times, args=(p,), method=pmp.Tsit5(rtol=1e-6)).solve().sum()
    f = pytensor.function([p], [cost, pt.grad(cost, p)], mode="NUMBA", trust_input=True)
    f(theta)
    return partial(f, theta)


def _gates(xp, t, y, p):
    """Rates of the form x / expm1(x), as in Goldman's equation."""
    x = p[0] * (2 + xp.sin(t) + y)
    return x / xp.expm1(x) - p[1] * y


def _arrhenius(xp, t, y, p):
    return xp.exp(-p[0] / (2 + y)) - p[1] * y + xp.roll(y, 1) / 2 + xp.sin(t)


def functions():
    """Whole gradients by Tsit5, with the C library's function in place of ours."""
    hodgkin_huxley, fitzhugh_nagumo = (
        (x.rhs, x.y0, x.theta, x.times) for x in (HODGKIN_HUXLEY, FITZHUGH_NAGUMO)
    )
    theta, times = np.array([1.0, 1.0]), np.arange(1.0, 101)
    cases = {
        "`exp` in a loop: 100 Arrhenius rates": (
            (_arrhenius, np.linspace(0, 1, 100), theta, times),
            replaced(vector_exp=partial(scalars.intrinsic, "exp")),
        ),
        "Several `exp` in one vector: Hodgkin-Huxley": (
            hodgkin_huxley,
            replaced(prepare_exponentials=lambda _: None),
        ),
        "`expm1`: 4 rates `x / expm1(x)`": (
            (_gates, np.linspace(0, 1, 4), theta, times),
            patch.dict(scalar_rules._RULES, {ps.Expm1: partial(scalars.c_library, "expm1")}),
        ),
        "Rough `log2` and `exp2` in step control: FitzHugh-Nagumo": (
            fitzhugh_nagumo,
            replaced(
                rough_log2=lambda x: scalars.intrinsic("log2", x + 1e-300),
                rough_exp2=partial(scalars.intrinsic, "exp2"),
            ),
        ),
    }
    for case, (problem, substitution) in cases.items():
        ours = gradient(*problem)
        with substitution, patch.object(jit, "load", wraps=jit.load) as load:
            theirs = gradient(*problem)
        assert load.called
        yield row(case, *race({"ours": ours, "theirs": theirs}).values())


def repeated(write, a, b, repeats):
    """A call that computes `write(a, b)`, which is shaped like `b`, so many times."""

    def body(a, b, result):
        for _ in flow.count(repeats):
            arrays.assign(result, write(a, b), accumulate=True)

    export(module := ir.Module(), "kernel", [a.shape, b.shape], [b.shape], body)
    return partial(runtime.run, jit.load(module)["kernel"], [a, b], [np.zeros_like(b)])


def algebra():
    """Against SciPy's OpenBLAS on one thread, less the time of a call from Python."""

    def solve(a, b):
        return dense_lu.solve(*dense_lu.factor(a), b)

    def lapack_solve(a, b):
        return lapack.dgesv(a.T, b)

    def blas_product(a, b):
        return blas.dgemm(1.0, b.T, a.T)

    def compare(case, write, theirs, a, b):
        repeats, tiny = max(1, 10**6 // len(a) ** 3), np.ones((1, 1))
        calls = {"ours": repeated(write, a, b, repeats), "theirs": partial(theirs, a, b)}
        with threadpool_limits(1):
            best = race(calls | {"call": partial(theirs, tiny, tiny)})
        return row(f"{case}, n = {len(a):,}", best["ours"] / repeats, best["theirs"] - best["call"])

    matrices = [np.random.default_rng(0).normal(size=(n, n)) for n in (20, 200, 1000)]
    for a in matrices:
        yield compare("Dense solve", solve, lapack_solve, a, a[0])
    for a in matrices[1:]:
        banded = np.triu(np.tril(a, 2), -2) + 9 * np.eye(len(a))
        yield compare("Banded solve", solve, lapack_solve, banded, a[0])
    for a in matrices:
        yield compare("Matrix product", product, blas_product, a, a)


class Lexsort(NativeOp):
    """`Queue` by NumPy, called back from the compiled graph. PyTensor's own sort is not stable."""

    def output_shapes(self, shapes):
        return [(shapes[0][0], 3)]

    def evaluate(self, arrays):
        times, subjects = arrays
        order = np.lexsort(arrays)
        return [np.column_stack([order, subjects[order], times[order]])]


def sort():
    """The order of a solve's rows, against NumPy's `lexsort`."""
    inputs, rng = pt.dvectors(2), np.random.default_rng(0)
    ours, theirs = (
        pytensor.function(inputs, op(*inputs), mode="NUMBA", trust_input=True)
        for op in (Queue(), Lexsort())
    )
    table = np.array([np.sort(rng.random((200, 10))).ravel(), np.repeat(np.arange(200), 10)])
    cases = {
        "10 rows in order": table[:, :10],
        "2,000 rows in order": table,
        "2,000 rows shuffled": rng.permutation(table, axis=1),
    }
    for case, rows in cases.items():
        rows = np.ascontiguousarray(rows)
        np.testing.assert_array_equal(ours(*rows), theirs(*rows))
        best = race({"ours": partial(ours, *rows), "theirs": partial(theirs, *rows)})
        yield row(case, *best.values())


def jax_call():
    """Value and gradient under JAX, against `jax.pure_callback` around the same kernels."""
    problem = FITZHUGH_NAGUMO
    p = pt.vector(shape=problem.theta.shape)
    cost = pmp.ODE(problem.field(pt), problem.y0, problem.times, args=(p,)).solve().sum()

    def build():
        f, theta = get_jaxified_graph([p], [cost]), jax.numpy.array(problem.theta)
        both = jax.jit(jax.value_and_grad(lambda x: f(x)[0])).lower(theta).compile()
        return lambda: jax.block_until_ready(both(theta))

    ours = build()
    with patch.object(xla, "_has_handler", return_value=False):
        theirs = build()
    yield row(problem.name, *race({"ours": ours, "theirs": theirs}).values())


if __name__ == "__main__":
    for part in (compiler, functions, algebra, sort, jax_call):
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            print(f"\n{part.__doc__}")
            print_table(HEADER, part())
