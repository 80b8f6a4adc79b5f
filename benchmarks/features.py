"""What each interface adds to the cost of a feature, small and large.

Run `python -m benchmarks.features`, optionally with words that pick rows. Each row has a process
of its own with empty caches, and goes through the interfaces in the order of the columns.
"""

import logging
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from tempfile import TemporaryDirectory

import numpy as np
import pymc as pm

from .contestants import compiled
from .feature_models import FEATURES, built
from .processes import in_new_process, peak_megabytes
from .timing import duration, print_table, race

SECONDS, DEPTH = 3, 3  # of each long run; of the sampler's trees
OPTIONS = {
    "nutpie": {"compile_kwargs": {"jitter_rvs": set()}, "nuts": {"max_treedepth": DEPTH}},
    "numpyro": {"nuts": {"jitter": False, "max_tree_depth": DEPTH}},
}

type Job = Callable[[int], int]  # from a number of draws, to how often it called the solver


def sampling(model: pm.Model, sampler: str) -> Job:
    options = {"tune": 20, "chains": 1, "random_seed": 1, "compute_convergence_checks": False}

    def job(draws: int) -> int:
        fit = pm.sample(
            draws, model=model, nuts_sampler=sampler, quiet=True, **options, **OPTIONS[sampler]
        )
        return int(fit.sample_stats["n_steps"].sum())

    return job


def predicting(model: pm.Model) -> Job:
    values = model.replace_rvs_by_values(model.free_RVs)
    start = model.compile_fn(values, inputs=model.value_vars, mode="FAST_COMPILE")
    point = dict(zip((x.name for x in model.free_RVs), start(model.initial_point()), strict=True))

    def job(draws: int) -> int:
        pm.sample_posterior_predictive([point] * draws, model, progressbar=False)
        return draws

    return job


def wait_and_pace(job: Job, draws: int) -> str:
    """The time to a first result, and then that of each call, from a short and a long run."""

    def timed(draws: int) -> tuple[float, int]:
        start, calls = time.perf_counter(), job(draws)
        return time.perf_counter() - start, calls

    first, short, long = timed(1), timed(1), timed(1 + draws)
    return f"{first[0]:.1f} s, {duration(max(long[0] - short[0], 0) / (long[1] - short[1]))}"


def measure(feature: str, size: int, is_whole: bool) -> list[str]:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    start = time.perf_counter()
    gradient = compiled(model := built(feature, size))
    assert np.isfinite(gradient()[1]).all()
    wait = f"{time.perf_counter() - start:.1f}"
    if not is_whole:
        return [wait]
    seconds, memory = race({"": gradient}, rounds=2)[""], peak_megabytes()
    calls = min(int(SECONDS / seconds), 40_000)
    samplers = [wait_and_pace(sampling(model, name), 2 + calls // 2**DEPTH) for name in OPTIONS]
    predictive = wait_and_pace(predicting(model), min(4 + calls, 10_000))
    return [wait, duration(seconds), f"{memory:.0f} MB", *samplers, predictive]


def rows(words: list[str]) -> Iterator[tuple]:
    for feature, (unit, sizes, _) in FEATURES.items():
        for size in sizes:
            name = f"{feature}, {size:,} {unit}"
            if any(word in name for word in words or [""]):
                with TemporaryDirectory() as cache:
                    cold, *cells = in_new_process(cache, measure, feature, size, True)
                    (warm,) = in_new_process(cache, measure, feature, size, False)
                yield name, f"{cold} / {warm} s", *cells


if __name__ == "__main__":
    header = ("Feature", "First gradient, cold / warm", "Gradient", "Peak memory")
    print_table((*header, "nutpie", "NumPyro", "Predictive"), rows(sys.argv[1:]))
