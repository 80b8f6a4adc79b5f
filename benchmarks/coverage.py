"""Do 95% regions hold the truth when the solver is coarse?

Run `python -m benchmarks.coverage`, or name sections: table, limits, sparse, adaptive, dear,
unknown_sigma, nuts, beside, cost.
"""

import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pymc as pm

import pymc_probnum as pmp
from benchmarks.calibration_problems import DEAR, PROBLEMS, STIFFER
from benchmarks.timing import duration, print_table, race

DEFAULT, ZERO_MEAN = pmp.LocalErrorNoise(), pmp.LocalErrorNoise(centred=False)
STEPS_PER_OBSERVATION = (1, 2, 3, 4, 5, 6, 8, 10, 20, 40, 80, 160)
N_MAIN, N_SAMPLED, N_BESIDE = 200, 100, 50
LOW_ORDER = (pmp.Euler, pmp.ImplicitEuler, pmp.Heun)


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


def noise_levels(problem, method):
    """A tenth and a hundredth of the solver's error, or of half the signal if that is less."""
    return min(problem.error(method), problem.exact.std() / 2) / np.array([10, 100])


def calibration(cases):
    """A row for each problem's name and method, at two noise levels, and then their summary."""
    found = []

    def rows():
        for name, method, *largest in cases:
            problem = (PROBLEMS | STIFFER | DEAR)[name]
            sigmas = [largest[0], largest[0] / 10] if largest else noise_levels(problem, method)
            results = [study(problem, problem.model(method, x, DEFAULT), N_MAIN) for x in sigmas]
            found.extend((result.joint_coverage, width(result)) for result in results)
            share = problem.error(method) / problem.exact.std()
            texts = [f"{describe(result)}, {width(result):.1f}" for result in results]
            yield (
                name,
                name_of(method),
                f"{100 * share:.2g}%" if share < 1 else "over 100%",
                f"{sigmas[0]:.2g}",
                *texts,
            )

    header = ["problem", "method", "solver error / signal", "noise sd", "result"]
    print_table([*header, "with a tenth of that noise"], rows())
    coverage, widths = np.transpose(found)
    print(
        f"\nCoverage is {coverage.mean():.1%} pooled and {coverage.min():.1%} at worst. Sd / error "
        f"is {np.median(widths):.1f} in the median cell, and at most {widths.max():.1f}."
    )


def table():
    calibration((name, coarsest(PROBLEMS[name], kind)) for name in PROBLEMS for kind in LOW_ORDER)


def limits():
    """Steps at the stability limit, then steps whose solution is mostly error."""
    calibration(
        [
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
    )


def sparse():
    """One, two and three steps from each observation to the next."""
    calibration(
        (name, kind(step=problem.times[0] / n))
        for name, problem in PROBLEMS.items()
        for kind in LOW_ORDER
        for n in (1, 2, 3)
    )


def adaptive():
    calibration((name, pmp.Tsit5(rtol=1e-2)) for name in PROBLEMS)


def dear():
    """Problems that are stiff, not smooth, long or large."""
    calibration(
        (name, coarsest(problem, pmp.ImplicitEuler if name.startswith("stiff") else pmp.Heun))
        for name, problem in DEAR.items()
    )


def beside():
    """The table's Euler cells with the smaller noise, under other treatments of the error."""

    def rows():
        for name, problem in PROBLEMS.items():
            method = coarsest(problem, pmp.Euler)
            sigma = noise_levels(problem, method)[1]
            models = [(method, x) for x in (None, pmp.AdditiveNoise(1), ZERO_MEAN, DEFAULT)]
            models.append((pmp.Auto(), None))
            results = [study(problem, problem.model(m, sigma, x), N_BESIDE) for m, x in models]
            yield name, *map(describe, results)

    print_table(["problem", "ignored", "additive", "zero mean", "default", "accurate"], rows())


def cost():
    """The time of a gradient, with the default noise and without."""

    def times(problem):
        for method in [*(coarsest(problem, kind) for kind in LOW_ORDER), pmp.Auto()]:
            calls = {x: gradient(problem, problem.model(method, 0.01, x)) for x in (DEFAULT, None)}
            yield ", ".join(map(duration, race(calls, budget=0.002, rounds=20).values()))

    header = ["problem", *(kind.__name__ for kind in LOW_ORDER), "Auto"]
    print_table(header, ((name, *times(PROBLEMS[name])) for name in ("FitzHugh-Nagumo", "SEIR")))


def counts(method):
    """An epidemic in a town of 20,000, whose infected are counted each day."""
    problem, town = PROBLEMS["SIR"], 20_000
    with pm.Model() as model:
        ode = problem.ode(method, problem.parameters())
        solution = pmp.RandomSolution("z", ode)
        pm.Poisson("y", town * solution[:, 1], observed=np.round(town * problem.exact))
    return model


def nuts():
    """The hardest cells again, without Laplace's approximation."""
    cases = [
        ("FitzHugh-Nagumo", pmp.ImplicitEuler(step=1 / 5), 0.005),
        ("FitzHugh-Nagumo", pmp.Euler(step=1 / 6), 0.005),
        ("Saturable elimination", pmp.ImplicitEuler(step=1), 0.005),
        ("SEIR", pmp.Heun(step=1), 2e-5),
        ("non-smooth: impacts", pmp.Heun(step=0.1), 0.0003),
        ("FitzHugh-Nagumo", pmp.Tsit5(rtol=1e-2), 0.00013),
        ("SIR", pmp.Euler(step=0.25), "Poisson"),
    ]

    def rows():
        for name, method, sigma in cases:
            problem = (PROBLEMS | DEAR)[name]
            model = counts(method) if sigma == "Poisson" else problem.model(method, sigma, DEFAULT)
            result = study(problem, model, N_SAMPLED, draws=200)
            yield name, name_of(method), sigma, f"{describe(result)}, {width(result):.1f}"

    print_table(["problem", "method", "noise", "result"], rows())


def finding_sigma(problem, method, **options):
    """The data's noise is a hundredth of the solver's error. How often is that sd covered?"""
    sigma = noise_levels(problem, method)[1]
    with pm.Model() as model:
        pmp.InflatedNormal(
            "y",
            problem.ode(method, problem.parameters()),
            sigma=pm.LogNormal("sigma", pm.Data("guess", np.log(2 * sigma)), 1),
            observe=problem.observe,
            observed=problem.data(sigma),
        )
    known = replace(problem, truth=problem.truth | {"sigma": sigma})
    return f"{study(known, model, N_MAIN, **options).table.coverage['sigma']:.0%}"


def unknown_sigma():
    loose = pmp.Tsit5(rtol=1e-2)
    rows = (
        (name, finding_sigma(problem, coarsest(problem, pmp.Euler)), finding_sigma(problem, loose))
        for name, problem in PROBLEMS.items()
    )
    print_table(["problem", "Euler", name_of(loose)], rows)
    # With twelve data, Laplace's method itself takes too small an sd.
    by_nuts = finding_sigma(PROBLEMS["Saturable elimination"], loose, draws=200)
    print(f"\nBy NUTS, saturable elimination under {name_of(loose)} has {by_nuts}.")


SECTIONS = {
    section.__name__: section
    for section in (table, limits, sparse, adaptive, dear, unknown_sigma, nuts, beside, cost)
}

if __name__ == "__main__":
    for name in sys.argv[1:] or SECTIONS:
        SECTIONS[name]()
