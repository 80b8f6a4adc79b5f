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
from benchmarks.calibration_problems import DEAR, HELD_OUT, PROBLEMS, STIFFER
from benchmarks.timing import duration, print_table, race, ratio

DEFAULT, ZERO_MEAN = pmp.LocalErrorNoise(), pmp.LocalErrorNoise(centred=False)
STEPS_PER_OBSERVATION = (1, 2, 3, 4, 5, 6, 8, 10, 20, 40, 80, 160)
N_MAIN, N_BESIDE = 200, 50
SIX = PROBLEMS | HELD_OUT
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


def best_rival(problem, method):
    """The most accurate solver whose gradient costs no more, or else the cheapest."""
    methods = [pmp.RK4(step=problem.times[0] / n) for n in (1, 3, 10)]
    errors = {m: problem.error(m) for m in [*methods, pmp.Tsit5(rtol=1e-2), pmp.Tsit5(rtol=1e-5)]}
    methods = sorted((m for m in errors if errors[m] < problem.exact.std()), key=errors.get)
    calls = {m: gradient(problem, problem.model(m, 1.0)) for m in methods}
    calls[None] = gradient(problem, problem.model(method, 1.0, DEFAULT))
    costs = race(calls, budget=0.001, rounds=30)
    budget = costs.pop(None)
    return next((m for m, cost in costs.items() if cost <= budget), min(costs, key=costs.get))


def noise_levels(problem, method):
    """A tenth and a hundredth of the solver's error, or of half the signal if that is less."""
    return min(problem.error(method), problem.exact.std() / 2) / np.array([10, 100])


def calibration(cases):
    """A row for each problem's name and method, at two noise levels, and then their summary."""
    found = []

    def rows():
        for name, method, *largest in cases:
            problem = (SIX | STIFFER | DEAR)[name]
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
    calibration((name, coarsest(SIX[name], kind)) for name in SIX for kind in LOW_ORDER)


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
        for name, problem in SIX.items()
        for kind in LOW_ORDER
        for n in (1, 2, 3)
    )


def adaptive():
    calibration((name, pmp.Tsit5(rtol=1e-2)) for name in SIX)


def dear():
    """Problems that are stiff, not smooth, long or large."""
    calibration(
        (name, coarsest(problem, pmp.ImplicitEuler if name.startswith("stiff") else pmp.Heun))
        for name, problem in DEAR.items()
    )


def beside():
    """The table's Euler cells with the smaller noise, under other treatments of the error."""

    def rows():
        for name, problem in SIX.items():
            method = coarsest(problem, pmp.Euler)
            sigma, rival = noise_levels(problem, method)[1], best_rival(problem, method)
            models = [(method, x) for x in (None, pmp.AdditiveNoise(1), ZERO_MEAN, DEFAULT)]
            models.append((rival, None))
            results = [study(problem, problem.model(m, sigma, x), N_BESIDE) for m, x in models]
            yield name, *map(describe, results), name_of(rival)

    header = ["problem", "ignored", "additive", "zero mean", "default", "equal cost", "by"]
    print_table(header, rows())


def cost():
    """A gradient under the default noise, over one that ignores solver error."""

    def ratios(problem):
        for method in [*(coarsest(problem, kind) for kind in LOW_ORDER), pmp.Auto()]:
            models = {x: problem.model(method, 0.01, x) for x in (None, DEFAULT)}
            times = race({x: gradient(problem, model) for x, model in models.items()}, 0.002, 20)
            yield f"{duration(times[DEFAULT])}, {ratio(times[DEFAULT] / times[None])}"

    header = ["problem", *(kind.__name__ for kind in LOW_ORDER), "Auto"]
    print_table(header, ((name, *ratios(problem)) for name, problem in SIX.items()))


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
            problem = (SIX | DEAR)[name]
            model = counts(method) if sigma == "Poisson" else problem.model(method, sigma, DEFAULT)
            result = study(problem, model, N_BESIDE if sigma == "Poisson" else N_MAIN, draws=200)
            yield name, name_of(method), sigma, f"{describe(result)}, {width(result):.1f}"

    print_table(["problem", "method", "noise", "result"], rows())


def unknown_sigma():
    """The data's noise is a hundredth of the solver's error, and the fit must find it."""

    def rows():
        for name, problem in SIX.items():
            texts = []
            for method in (coarsest(problem, pmp.Euler), pmp.Tsit5(rtol=1e-2)):
                sigma = noise_levels(problem, method)[1]
                with pm.Model() as model:
                    pmp.InflatedNormal(
                        "y",
                        problem.ode(method, problem.parameters()),
                        sigma=pm.LogNormal("sigma", pm.Data("guess", np.log(2 * sigma)), 1),
                        observe=problem.observe,
                        observed=problem.data(sigma),
                    )
                result = study(
                    replace(problem, truth=problem.truth | {"sigma": sigma}), model, N_MAIN
                )
                texts.append(f"{result.table.coverage['sigma']:.0%}, {result.joint_coverage:.0%}")
            yield name, *texts

    print_table(["problem", "Euler: sigma, joint", "Tsit5 rtol 0.01: sigma, joint"], rows())


SECTIONS = {
    section.__name__: section
    for section in (table, limits, sparse, adaptive, dear, unknown_sigma, nuts, beside, cost)
}

if __name__ == "__main__":
    for name in sys.argv[1:] or SECTIONS:
        SECTIONS[name]()
