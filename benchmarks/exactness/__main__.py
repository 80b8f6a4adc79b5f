"""Fits each case with `pmp.sample`, and compares it with an independent reference.

python -m benchmarks.exactness [--seed N] [words in the names of the cases to run]
"""

import argparse
from collections import Counter

import arviz as az
import numpy as np

import pymc_probnum as pmp
from benchmarks.timing import print_table

from . import meshes, odes, simulators
from .reference import Moments, reference

CASES = odes.CASES + meshes.CASES + simulators.CASES
MAX_SHIFT, MAX_SD_CHANGE = 0.2, 0.2
STANDARD_ERRORS = 2  # allowed for Monte Carlo error


def moments(draws) -> Moments:
    columns = np.moveaxis(draws, -1, 0)
    errors = (np.array([az.mcse(x, method=of) for x in columns]) for of in ("mean", "sd"))
    return Moments(draws.mean(axis=(0, 1)), draws.std(axis=(0, 1)), *errors)


def compared(fit: Moments, exact: Moments):
    """The largest shift of a mean and change of an sd, and whether all are within bounds."""
    shifts, changes = abs(fit.mean - exact.mean) / exact.sd, abs(fit.sd / exact.sd - 1)
    # Chains that mix badly earn no wider allowance than 100 effective draws would.
    shift_errors = (np.hypot(fit.mean_error, exact.mean_error) / exact.sd).clip(max=0.1)
    change_errors = (np.hypot(fit.sd_error, exact.sd_error) / exact.sd).clip(max=0.1)
    is_right = (shifts <= MAX_SHIFT + STANDARD_ERRORS * shift_errors).all() and (
        changes <= MAX_SD_CHANGE + STANDARD_ERRORS * change_errors
    ).all()
    return shifts.max(), changes.max(), is_right


def row(case, seed, outcomes, verdicts):
    data = case.data(seed)
    fit = pmp.sample(model=case.model(data), cores=1, random_seed=seed, progressbar=False)
    shift, change, is_right = compared(moments(case.draws(fit.posterior)), reference(case, data))
    outcome = "reliable" if is_right else "WRONGLY RELIABLE"
    if not fit.attrs["reliable"]:
        outcome = "not reliable"
        verdicts[case.name] = fit.attrs["verdict"]
    outcomes[outcome] += 1
    return case.name, outcome, f"{shift:.2f}", f"{change:.0%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    cases = [case for case in CASES if any(word in case.name for word in options.words)]
    outcomes, verdicts = Counter(), {}
    print_table(
        ["Case", "Outcome", "Worst shift, sd", "Worst change of sd"],
        (row(case, options.seed, outcomes, verdicts) for case in cases),
    )
    print(f"\nOf {len(cases)} fits:", ", ".join(f"{n} {what}" for what, n in outcomes.items()))
    for name, verdict in verdicts.items():
        print(f"\n{name}: {verdict}")


if __name__ == "__main__":
    main()
