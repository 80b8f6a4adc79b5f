"""Value and gradient beside heyoka's Taylor method and variational equations, at equal error.

Run `python -m benchmarks.high_accuracy`. Each side takes the loosest tolerance that meets the
error, in its faster setting. heyoka is called directly, with the likelihood's gradient in NumPy.
"""

from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace

import heyoka
import numpy as np

import pymc_probnum as pmp

from . import contestants as c
from . import problems
from .problems import Problem
from .timing import duration, print_table, race, ratio

ERRORS = (1e-4, 1e-6, 1e-8, 1e-10)
PROBLEMS = (
    problems.FITZHUGH_NAGUMO,
    problems.LOTKA_VOLTERRA,
    problems.HODGKIN_HUXLEY,
    problems.NETWORK,
    problems.SEIR,
)
SYMBOLIC = SimpleNamespace(exp=heyoka.exp, dot=np.dot, concatenate=np.concatenate)
MOST_UNROLLED = 100  # variational equations; past that, only the compact mode compiles in minutes


def taylor(problem: Problem, tolerance: float, compact: bool):
    """A function that gives the solution and the log-likelihood's gradient."""
    n, k = len(problem.y0), len(problem.theta)
    y = np.array(heyoka.make_vars(*(f"y{i}" for i in range(n))))
    theta = np.array([heyoka.par[i] for i in range(k)])
    equations = list(zip(y, problem.rhs(SYMBOLIC, heyoka.time, y, theta), strict=True))
    system = heyoka.var_ode_sys(equations, heyoka.var_args.params)
    solver = heyoka.taylor_adaptive(
        system, problem.y0, pars=problem.theta, tol=tolerance, compact_mode=compact, fast_math=True
    )
    state, start, grid = solver.state, solver.state.copy(), np.r_[0.0, problem.times]
    data, weights = problem.data, problem.sigma**-2

    def call():
        solver.time, state[:] = 0.0, start
        rows = solver.propagate_grid(grid)[-1][1:]
        solution = rows[:, :n]
        return solution, ((data - solution) * weights).ravel() @ rows[:, n:].reshape(-1, k)

    return call


def matched_taylor(problem: Problem, error: float) -> dict[str, c.Call]:
    """Its tolerance sets only its order, which goes up by one for each factor of e**2."""
    for tolerance in np.exp(-2.0 * np.arange(2, 18) + 0.5):
        if problem.error((compact := taylor(problem, tolerance, True))()[0]) <= error:
            is_small = len(problem.y0) * len(problem.theta) <= MOST_UNROLLED
            unrolled = {"unrolled": taylor(problem, tolerance, False)} if is_small else {}
            return {"compact": compact, **unrolled}
    raise RuntimeError(f"heyoka cannot reach an error of {error:.0e}.")


def rows() -> Iterator[tuple]:
    for problem in PROBLEMS:
        for error in ERRORS:
            methods = map(partial(c.matched, problem, error=error), (pmp.Tsit5, pmp.Vern9))
            ours = {type(x).__name__: c.compiled(c.model(problem, x)) for x in methods}
            times = race(ours | (peers := matched_taylor(problem, error)))
            best, peer = (min(times[name] for name in side) for side in (ours, peers))
            shown = [duration(x) for x in (*(times[name] for name in ours), peer)]
            yield problem.name, f"{error:.0e}", *shown, ratio(peer / best)


if __name__ == "__main__":
    print_table(("Problem", "Error", "Tsit5", "Vern9", "heyoka", "Ratio"), rows())
