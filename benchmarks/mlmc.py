"""Figure 1 of "Binned Multilevel Monte Carlo": error against work, for MC and binned MLMC.

Run `python -m benchmarks.mlmc [REPEATS]`. To draw the figure:

    from benchmarks.mlmc import error_against_work, slopes
    table = error_against_work(repeats=20)
"""

import sys
import time
import tracemalloc

import numpy as np
import pandas as pd

import pymc_probnum as pmp

from .layered_diffusion import CELLS, PRIORS, midpoint_pressure

SIZES = (16, 64, 256, 1024, 4096, 16384)
SCALE = 0.1
NOISE_FREE = midpoint_pressure(np.zeros((1, CELLS)))[0]


def error_against_work(repeats=200, sizes=SIZES, seed=0):
    """One row for each method and number of measurements M.

    `error` is the root mean square error over the repeats, `modelled` the sum of M_l / tau_l, and
    `counted` the mean number of solves if no measurement shared any.
    """
    problem = pmp.InverseProblem(midpoint_pressure, PRIORS, sigma=1, decay="ordered")
    reference = pmp.gauss_hermite_average(problem, NOISE_FREE, rtol=1e-7).value
    rng, rows = np.random.default_rng(seed), []
    for size in sizes:
        for _ in range(repeats):
            measurements = NOISE_FREE + rng.standard_normal(size)
            for method, estimator in (("MC", pmp.monte_carlo_average), ("MLMC", pmp.binned_mlmc)):
                result = estimator(problem, measurements, scale=SCALE)
                levels = result.levels
                modelled = (
                    levels["measurements"].to_numpy() / levels["tolerance"].to_numpy()
                ).sum()
                square = (result.value - reference) ** 2
                counted = result.unshared_evaluations
                rows.append((method, size, len(levels) - 1, square, modelled, counted))
    runs = pd.DataFrame(rows, columns=["method", "M", "L", "error", "modelled", "counted"])
    table = runs.groupby(["method", "M", "L"], as_index=False).mean()
    return table.assign(error=np.sqrt(table["error"]))


def slopes(table):
    """Of log error against log work. As in the paper, MLMC's runs with L = 0 are left out."""
    fitted = table[(table["method"] == "MC") | (table["L"] > 0)]
    return pd.DataFrame(
        {
            method: {
                work: np.polyfit(np.log(rows[work]), np.log(rows["error"]), 1)[0]
                for work in ("modelled", "counted")
            }
            for method, rows in fitted.groupby("method")
        }
    )


def saving(table):
    """The counted work MC needs to match MLMC's error at the largest M, over MLMC's work."""
    mc, mlmc = (table[table["method"] == method].iloc[-1] for method in ("MC", "MLMC"))
    matched = mc["counted"] * (mlmc["error"] / mc["error"]) ** (
        1 / slopes(table).loc["counted", "MC"]
    )
    return matched / mlmc["counted"]


def shared_run(size):
    problem = pmp.InverseProblem(midpoint_pressure, PRIORS, sigma=1)
    measurements = NOISE_FREE + np.random.default_rng(0).standard_normal(size)
    start = time.perf_counter()
    result = pmp.binned_mlmc(problem, measurements)
    seconds = time.perf_counter() - start
    tracemalloc.start()
    pmp.binned_mlmc(problem, measurements)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return result, seconds, peak


def main(repeats=200):
    table = error_against_work(repeats)
    print("| method | M | L | error | modelled work | counted work |\n|---|--:|--:|--:|--:|--:|")
    for row in table.itertuples():
        print(
            f"| {row.method} | {row.M:,} | {row.L} | {row.error:.2e} | {row.modelled:.2e} "
            f"| {row.counted:,.0f} |"
        )
    print("\n| slope against | MC | MLMC |\n|---|--:|--:|")
    for work, row in slopes(table).iterrows():
        print(f"| {work} work | {row['MC']:.3f} | {row['MLMC']:.3f} |")
    print(f"\nSaving in counted work at equal error, M = {SIZES[-1]:,}: {saving(table):.2f}x\n")
    print("| M | solves | value | standard error | seconds | peak MB |\n|--:|--:|--:|--:|--:|--:|")
    for size in (16_384, 1_000_000):
        result, seconds, peak = shared_run(size)
        print(
            f"| {size:,} | {result.evaluations} | {result.value:.5f} "
            f"| {result.standard_error:.1e} | {seconds:.2f} | {peak / 1e6:.0f} |"
        )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
