"""One log-density and gradient through the compiled PyMC model, beside peers at equal accuracy.

Run `python -m benchmarks.gradients`, optionally naming some of its `SECTIONS`.
"""

import sys
import warnings
from collections.abc import Iterator

import diffrax
import optimistix
import pytensor.tensor as pt

import pymc_probnum as pmp

from . import contestants as c
from . import problems
from .problems import Problem
from .timing import duration, print_table, race, ratio

HEADER = ("Problem", "Method", "Ours", "Fastest setting of the peer", "Peer", "Ratio", "Errors")
STEP = 0.05
SMALL = (problems.FITZHUGH_NAGUMO, problems.LOTKA_VOLTERRA)


def row(
    problem: Problem, method, peer: str, calls: dict, error: float | None, use: str = "solve"
) -> tuple:
    times = race({"ours": c.compiled(c.model(problem, method, use)), **calls})
    ours = times.pop("ours")
    best = min(times, key=times.get)
    name = type(method).__name__ + ("" if use == "solve" else f", {use}")
    errors = "" if error is None else f"{c.our_error(problem, method):.0e} / {error:.0e}"
    peer = f"{peer} {best}".strip()
    return (
        problem.name,
        name,
        duration(ours),
        peer,
        duration(times[best]),
        ratio(times[best] / ours),
        errors,
    )


def against_tsit5(problem: Problem, rtol: float = 1e-6) -> tuple:
    calls, error = c.diffrax_modes(problem, diffrax.Tsit5(), rtol)
    return row(problem, c.matched(problem, pmp.Tsit5, error), "diffrax Tsit5,", calls, error)


def against_scan(problem: Problem, step: float) -> tuple:
    solve = c.lax_scan_rk4(problem, step)
    modes = {"reverse": False, "forward": True}
    calls = {k: c.jax_posterior(problem, c.gaussian(problem, solve), v) for k, v in modes.items()}
    return row(problem, pmp.RK4(step), "lax.scan,", calls, problem.error(solve(problem.theta)))


def against_pytensor(problem: Problem, peer: str, solve, method=None) -> tuple:
    error = problem.error(solve(pt.constant(problem.theta)).eval())
    calls = {"": c.compiled(c.model(problem, solve))}
    return row(problem, method or c.matched(problem, pmp.Tsit5, error), peer, calls, error)


def against_implicit_euler(problem: Problem, step: float) -> tuple:
    solver = diffrax.ImplicitEuler(root_finder=optimistix.Newton(rtol=1e-6, atol=1e-6))
    calls, error = c.diffrax_modes(problem, solver, None, step)
    return row(problem, pmp.ImplicitEuler(step), "diffrax ImplicitEuler,", calls, error)


def against_probdiffeq(problem: Problem, method, spaces=("isotropic", "dense")) -> tuple:
    calls = {
        f"{space}, {mode}": c.jax_posterior(
            problem,
            c.probdiffeq_likelihood(problem, method.step, space == "isotropic"),
            mode == "forward",
        )
        for space in spaces
        for mode in ("reverse", "forward")[: 1 + (len(problem.theta) < 5)]
    }
    return row(problem, method, "probdiffeq", calls, None, "InflatedNormal")


def small() -> Iterator[tuple]:
    for problem in SMALL:
        yield against_tsit5(problem)
        yield against_pytensor(problem, "pymc.ode", c.pymc_ode(problem))
        yield against_scan(problem, STEP)
        yield against_pytensor(
            problem, "pytensor.scan", c.pytensor_scan_rk4(problem, STEP), pmp.RK4(STEP)
        )
        yield against_implicit_euler(problem, STEP)


def inflated() -> Iterator[tuple]:
    for problem in SMALL:
        for method in (pmp.Euler(STEP), pmp.ImplicitEuler(STEP)):
            yield against_probdiffeq(problem, method)
            plain = {"": c.compiled(c.model(problem, method))}
            yield row(problem, method, "our own solve()", plain, None, "InflatedNormal")
    yield against_probdiffeq(problems.HODGKIN_HUXLEY, pmp.Euler(0.025))
    for problem, step in ((problems.NETWORK, 0.025), (problems.SEIR, 0.5)):
        for space in ("dense", "isotropic"):
            yield against_probdiffeq(problem, pmp.Euler(step), [space])
    yield against_probdiffeq(problems.lorenz96(1000, end=1), pmp.Euler(0.005), ["isotropic"])


def stiff() -> Iterator[tuple]:
    for problem in (problems.ROBER, problems.HIRES):
        for name, solver in c.STIFF_SOLVERS.items():
            calls, error = c.diffrax_modes(problem, solver, 1e-7)
            if error < 1:  # Newton's method does not get through ROBER
                method = c.matched(problem, pmp.Rosenbrock, error)
                yield row(problem, method, f"diffrax {name},", calls, error)


def automatic() -> Iterator[tuple]:
    """The default method, beside the one that a user who knew the problem would name."""
    for problem in (*SMALL, problems.HODGKIN_HUXLEY, problems.SEIR, problems.ROBER, problems.BOEHM):
        named = pmp.Rosenbrock() if problem.stiff else pmp.Tsit5()
        calls = {"": c.compiled(c.model(problem, named))}
        peer = f"our own {type(named).__name__}"
        yield row(problem, pmp.Auto(), peer, calls, c.our_error(problem, named))


def large() -> Iterator[tuple]:
    for problem in (problems.HODGKIN_HUXLEY, problems.NETWORK, problems.SEIR):
        yield against_tsit5(problem)
    for n in (40, 400, 4000):
        yield against_tsit5(problems.lorenz96(n))


SECTIONS = {section.__name__: section for section in (small, inflated, stiff, automatic, large)}

if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*DifferentialEquation")
    for name in sys.argv[1:] or SECTIONS:
        print_table(HEADER, SECTIONS[name]())
