"""Solves and overhead for one posterior mean, against Tasmanian and scrambled Sobol points.

Run `python -m benchmarks.quadrature`. Tasmanian is optional: `pip install Tasmanian` builds it.
"""

import importlib.util
import time
import warnings

import numpy as np
from scipy.stats import qmc

import pymc_probnum as pmp

from .layered_diffusion import CELLS, DECAY, PRIORS, midpoint_pressure
from .timing import print_table

DATUM = 7.0
TARGETS = (1e-6, 1e-8)
HORIZON = 8000


class Clock:
    """The forward map, and the time spent outside it."""

    def __init__(self):
        self.inside, self.start = 0.0, time.perf_counter()

    def forward(self, y):
        start = time.perf_counter()
        result = midpoint_pressure(y)
        self.inside += time.perf_counter() - start
        return result

    def integrands(self, y):
        g = self.forward(y)
        likelihood = np.exp(-((g - DATUM) ** 2) / 2)
        return np.column_stack([likelihood, likelihood * g])

    def overhead(self):
        return time.perf_counter() - self.start - self.inside


# Each contestant yields (solves, estimate, seconds of overhead) as its effort grows.


def ours(decay=None):
    for budget in np.geomspace(20, HORIZON, 120).astype(int):
        clock = Clock()
        problem = pmp.InverseProblem(clock.forward, PRIORS, sigma=1, decay=decay)
        result = problem.posterior_mean(DATUM, rtol=1e-12, max_evaluations=budget)
        yield result.evaluations, result.value, clock.overhead()


def sobol(seed):
    clock, engine, sums = Clock(), qmc.Sobol(CELLS, rng=seed), 0.0
    for power in range(5, 19):
        sums += clock.integrands(2 * engine.random(2**power - engine.num_generated) - 1).sum(axis=0)
        yield 2**power, sums[1] / sums[0], clock.overhead()


def tasmanian(refinement):
    import Tasmanian

    clock, threshold = Clock(), 1e-2
    grid = Tasmanian.makeSequenceGrid(CELLS, 2, 1, "level", "leja")
    while grid.getNumLoaded() < HORIZON and clock.overhead() < 10:
        grid.loadNeededValues(clock.integrands(grid.getNeededPoints()))
        evidence, moment = grid.integrate()
        yield grid.getNumLoaded(), moment / evidence, clock.overhead()
        if refinement != "surplus":
            grid.setAnisotropicRefinement(refinement, grid.getNumLoaded() // 10, 1)
        while not grid.getNumNeeded():
            grid.setSurplusRefinement(threshold, -1)
            threshold /= 1 if grid.getNumNeeded() else 2


def tasmanian_with_weights():
    import Tasmanian

    # The log of the radius of each parameter's ellipse of analyticity.
    weights = np.rint(100 * np.arccosh(1 / (0.9 * DECAY))).astype(int)
    for depth in range(2, 200):
        clock = Clock()
        grid = Tasmanian.makeSequenceGrid(CELLS, 2, depth, "level", "leja", weights)
        grid.loadNeededValues(clock.integrands(grid.getNeededPoints()))
        evidence, moment = grid.integrate()
        yield grid.getNumLoaded(), moment / evidence, clock.overhead()
        if grid.getNumLoaded() > HORIZON:
            return


def summary(progress, exact):
    """For each target, the solves from which the error stays below it; and overhead per point."""
    solves, values, seconds = np.array(list(progress)).T
    worst_ahead = np.maximum.accumulate(np.abs(values / exact - 1)[::-1])[::-1]
    reached = [np.flatnonzero(worst_ahead < target) for target in TARGETS]
    at = reached[-1][0] if len(reached[-1]) else -1
    return [*(solves[r[0]] if len(r) else np.inf for r in reached), seconds[at] / solves[at] * 1e6]


def main():
    warnings.simplefilter("ignore", pmp.ConvergenceWarning)
    problem = pmp.InverseProblem(midpoint_pressure, PRIORS, sigma=1)
    exact = problem.posterior_mean(DATUM, rtol=1e-11).value
    rows = {
        "posterior_mean": summary(ours(), exact),
        "posterior_mean, decay known": summary(ours(DECAY), exact),
        "Sobol, median of 9": np.median([summary(sobol(seed), exact) for seed in range(9)], axis=0),
    }
    if importlib.util.find_spec("Tasmanian"):
        for refinement in ("surplus", "iptotal"):
            rows[f"Tasmanian, {refinement}"] = summary(tasmanian(refinement), exact)
        rows["Tasmanian, fixed grid, decay known"] = summary(tasmanian_with_weights(), exact)
    _, solves, overhead = rows["posterior_mean"]
    print_table(
        ["method", "solves to 1e-6", "solves to 1e-8", "over ours", "µs a point", "over ours"],
        (
            [name, f"{a:,.0f}", f"{b:,.0f}", f"{b / solves:.2f}", f"{c:.1f}", f"{c / overhead:.1f}"]
            for name, (a, b, c) in rows.items()
        ),
    )


if __name__ == "__main__":
    main()
