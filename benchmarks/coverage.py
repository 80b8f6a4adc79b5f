"""Do 95% regions hold the truth when the solver is coarse?

Run `python -m benchmarks.coverage`, or name sections: table, beside, limits, nuts, dear.
"""

import sys
from functools import cache, partial

import numpy as np
import pymc as pm

import pymc_probnum as pmp
from benchmarks.calibration_problems import DEAR, HELD_OUT, PROBLEMS, STIFFER
from benchmarks.timing import print_table, race

DEFAULT, CENTRED = pmp.LocalErrorNoise(), pmp.LocalErrorNoise(centred=True)
STEPS_PER_OBSERVATION = (1, 2, 3, 4, 5, 6, 8, 10, 20, 40, 80, 160)
N_MAIN, N_BESIDE = 400, 50


def study(problem, model, n, **options):
    return pmp.coverage_study(
        model, problem.truth, n_datasets=n, random_seed=1, progressbar=False, **options
    )


def error(result):
    """The geometric mean, over the parameters, of their relative root-mean-square error."""
    return np.exp(np.log(result.table.error / result.fits.truth[0].to_series()).mean())


def width(result):
    """The largest ratio, over the parameters, of posterior sd to actual error."""
    return (result.table.sd / result.table.error).max()


def describe(result):
    return f"{result.joint_coverage:.0%}, {100 * error(result):.2g}%"


def name_of(method):
    setting = f"{method.step:.3g}" if hasattr(method, "step") else f"rtol {method.rtol:g}"
    return f"{type(method).__name__} {setting}"


def coarsest(problem, kind, share=0.1):
    """The longest step whose error is under `share` of the spread of what is measured."""
    methods = (kind(step=problem.times[0] / n) for n in STEPS_PER_OBSERVATION)
    return next(m for m in methods if problem.error(m) < share * problem.exact.std())


def gradient(problem, model):
    function = model.logp_dlogp_function(ravel_inputs=True, trust_input=True)._pytensor_function
    return partial(function, np.log(list(problem.truth.values())))


@cache
def rivals(problem, stiff):
    """Deterministic solvers that work here, the most accurate first, each with its gradient."""
    fixed, adaptive = (pmp.ImplicitEuler, pmp.Rosenbrock) if stiff else (pmp.RK4, pmp.Tsit5)
    methods = [fixed(step=problem.times[0] / n) for n in (1, 3, 10)]
    methods += [adaptive(rtol=rtol) for rtol in (1e-2, 1e-5)]
    errors = {method: problem.error(method) for method in methods}
    methods = sorted((m for m in methods if errors[m] < problem.exact.std()), key=errors.get)
    return {method: gradient(problem, problem.model(method, 1.0)) for method in methods}


@cache
def best_rival(problem, method, stiff=False):
    """The most accurate solver whose gradient costs no more, or else the cheapest; and its cost."""
    inflated = gradient(problem, problem.model(method, 1.0, DEFAULT))
    costs = race({**rivals(problem, stiff), None: inflated}, budget=0.001, rounds=30)
    budget = costs.pop(None)
    rival = next((m for m, cost in costs.items() if cost <= budget), min(costs, key=costs.get))
    return rival, costs[rival] / budget


def cells(kinds):
    for name, problem in (PROBLEMS | HELD_OUT).items():
        for kind in kinds:
            method = coarsest(problem, kind)
            for sigma in problem.error(method) / np.array([10, 100]):
                labels = name + "†" * (name in HELD_OUT), name_of(method), f"{sigma:.2g}"
                yield labels, problem, method, sigma


def table():
    found = []

    def rows():
        for labels, problem, method, sigma in cells((pmp.Euler, pmp.ImplicitEuler, pmp.Heun)):
            plain = study(problem, problem.model(method, sigma), N_BESIDE)
            own = study(problem, problem.model(method, sigma, DEFAULT), N_MAIN)
            found.append((own.joint_coverage, error(plain) / error(own), width(own)))
            yield *labels, describe(plain), describe(own), *(f"{x:.1f}" for x in found[-1][1:])

    header = ["problem", "method", "noise sd", "deterministic", "default", "error falls by"]
    print_table([*header, "sd / error"], rows())
    coverage, gains, widths = np.transpose(found)
    print(
        f"\nCoverage is {coverage.mean():.1%} pooled and {coverage.min():.1%} at worst. In the "
        f"median cell the error falls {np.median(gains):.1f}x, and sd / error is "
        f"{np.median(widths):.1f} (at most {widths.max():.1f})."
    )


def beside():
    """The table's Euler cells, under other noise and under a better solver."""

    def rows():
        for labels, problem, method, sigma in cells([pmp.Euler]):
            rival, _ = best_rival(problem, method)
            models = [(method, pmp.AdditiveNoise(1)), (method, CENTRED), (rival, None)]
            results = [study(problem, problem.model(m, sigma, x), N_BESIDE) for m, x in models]
            texts = [f"{describe(result)}, {width(result):.2g}" for result in results]
            yield *labels, *texts, name_of(rival)

    print_table(
        ["problem", "method", "noise sd", "additive", "centred", "equal cost", "by"], rows()
    )


def limits():
    """Steps at the stability limit, then steps whose solution is mostly error."""
    cases = [
        ("FitzHugh-Nagumo", pmp.RK4(step=1 / 3), 0.05),
        ("FitzHugh-Nagumo", pmp.Heun(step=1 / 4), 0.05),
        ("FitzHugh-Nagumo", pmp.ImplicitMidpoint(step=1 / 2), 0.05),
        ("Van der Pol", pmp.Heun(step=1 / 2), 0.05),
        ("Brusselator", pmp.RK4(step=1 / 2), 0.05),
        ("Relaxation", pmp.Euler(step=1 / 10), 0.02),
        ("Relaxation", pmp.Heun(step=1 / 10), 0.02),
        ("Relaxation", pmp.RK4(step=1 / 7), 0.02),
        ("FitzHugh-Nagumo", pmp.Euler(step=1 / 6), 0.05),
        ("FitzHugh-Nagumo", pmp.ImplicitEuler(step=1 / 5), 0.05),
        ("Saturable elimination", pmp.Euler(step=1 / 3), 0.05),
        ("Saturable elimination", pmp.ImplicitEuler(step=1), 0.05),
    ]

    def rows():
        for name, method, largest in cases:
            problem = (PROBLEMS | STIFFER)[name]
            results = [
                study(problem, problem.model(method, sigma, noise), 200 if noise else N_BESIDE)
                for sigma in (largest, largest / 10)
                for noise in (None, DEFAULT)
            ]
            share = f"{problem.error(method) / problem.exact.std():.0%}"
            yield name, name_of(method), share, largest, *map(describe, results)

    header = ["problem", "method", "solver error / signal", "noise sd", "deterministic", "default"]
    print_table([*header, "deterministic, sd / 10", "default, sd / 10"], rows())


def counts(method, randomised):
    """An epidemic in a town of 20,000, whose infected are counted each day."""
    problem, town = PROBLEMS["SIR"], 20_000
    with pm.Model() as model:
        ode = problem.ode(method, problem.parameters())
        solution = pmp.RandomSolution("z", ode) if randomised else ode.solve()
        pm.Poisson("y", town * solution[:, 1], observed=np.round(town * problem.exact))
    return model


def nuts():
    cases = [
        ("FitzHugh-Nagumo", pmp.ImplicitEuler(step=0.1), 0.05),
        ("FitzHugh-Nagumo", pmp.RK4(step=1 / 3), 0.01),
        ("Lotka-Volterra", pmp.Euler(step=0.05), 0.2),
        ("SIR", pmp.Euler(step=0.25), "Poisson"),
    ]

    def rows():
        for name, method, sigma in cases:
            problem = PROBLEMS[name]
            plain, default = (
                counts(method, noise) if sigma == "Poisson" else problem.model(method, sigma, noise)
                for noise in (None, DEFAULT)
            )
            sampled = study(problem, default, 100, draws=400)
            results = [study(problem, model, 100) for model in (plain, default)] + [sampled]
            yield name, name_of(method), sigma, *map(describe, results), f"{width(sampled):.1f}"

    header = ["problem", "method", "noise", "deterministic", "default, Laplace", "default, NUTS"]
    print_table([*header, "sd / error"], rows())


def dear():
    def rows():
        for name, problem in DEAR.items():
            stiff = name.startswith("stiff")
            method = coarsest(problem, pmp.ImplicitEuler if stiff else pmp.Heun)
            rival, cost = best_rival(problem, method, stiff)
            for sigma in problem.error(method) / np.array([10, 100]):
                own, other = (
                    describe(study(problem, problem.model(solver, sigma, noise), N_BESIDE))
                    for solver, noise in ((method, DEFAULT), (rival, None))
                )
                yield (
                    name,
                    f"{sigma:.2g}",
                    name_of(method),
                    own,
                    name_of(rival),
                    other,
                    f"{cost:.2f}",
                )

    header = ["problem", "noise sd", "inflated", "result", "deterministic", "result", "its cost"]
    print_table(header, rows())


SECTIONS = {section.__name__: section for section in (table, beside, limits, nuts, dear)}

if __name__ == "__main__":
    for name in sys.argv[1:] or SECTIONS:
        SECTIONS[name]()
