"""The average of posterior means over measurements, each taken alone."""

from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pymc_probnum.estimators.evaluations import Budget
from pymc_probnum.estimators.measurements import CHUNK, Measurements
from pymc_probnum.estimators.posterior.qmc_importance import prior_draws
from pymc_probnum.estimators.problem import InverseProblem
from pymc_probnum.estimators.results import Estimate, shaped, show, warn_if_missed
from pymc_probnum.estimators.sparse_grid.probes import PROBES
from pymc_probnum.estimators.sparse_grid.smolyak import MAX_EVALUATIONS
from pymc_probnum.estimators.stopping import TINY, StopReason

from . import allocation
from .shared_rules import SharedRules


@dataclass(frozen=True, repr=False, eq=False)
class Average(Estimate):
    """An average of posterior means given one measurement each.

    `error` reads as one standard deviation: it joins the standard error and a third of the bound
    on the quadrature's error. `converged` says whether each level met its tolerance.

    Attributes:
        standard_error: The sampling error that comes from having finitely many measurements.
        unshared_evaluations: The solves needed if each measurement had made its own.
        levels: One row a level. For a quantity with several entries, each figure is the entry of
            largest size.
    """

    standard_error: Any
    unshared_evaluations: int
    levels: pd.DataFrame

    def _rows(self) -> dict[str, str]:
        return super()._rows() | {
            "standard error": show(self.standard_error, 2),
            "unshared evaluations": f"{self.unshared_evaluations:,}",
        }

    def __repr__(self) -> str:
        return f"{super().__repr__()}\n\n{self.levels.to_string(float_format='{:.4g}'.format)}"

    def _repr_html_(self) -> str:
        return super()._repr_html_() + self.levels.to_html(float_format="{:.4g}".format)


def binned_mlmc(
    problem: InverseProblem,
    measurements: ArrayLike,
    *,
    observe: ArrayLike | None = None,
    scale: float | None = None,
    s: float = 1.0,
    top_level: int | None = None,
    random_seed: int | np.random.Generator | None = 0,
    max_evaluations: int = MAX_EVALUATIONS,
    executor: Executor | None = None,
    progressbar: bool = False,
) -> Average:
    """Average the posterior means given each measurement alone, by binned multilevel Monte Carlo.

    This is **not** the posterior mean given all the data, and does not tend to the truth as
    measurements are added; `InverseProblem.joint_posterior_mean` is, and does.

    The measurements are shuffled into bins of falling size. The largest is solved coarsely, and
    each later one corrects that at a finer tolerance (Gantner, Schillings and Schwab). All
    measurements share the forward solves.

    Args:
        problem: The inverse problem. Its noise is that of one row.
        measurements: One row a measurement. NaN marks a missing entry.
        observe: What each row observes, if that differs: integer indices into the flattened
            outputs of `forward`, shaped like `measurements`; or one matrix a row to apply to them.
        scale: Multiplies all tolerances, in the units of the quantity of interest. The default is
            five or six times the spread of the posterior means.
        s: The work for one measurement is taken to grow as `tolerance ** -s`.
        top_level: The finest level L; by default the one with the least work for its error.
        random_seed: For the shuffle.
        max_evaluations: The most points to use, remembered ones included.
        executor: Any `concurrent.futures` executor, to solve in parallel.
        progressbar: Show the solves as they are made.
    """
    if not isinstance(problem, InverseProblem):
        raise TypeError(f"problem must be an InverseProblem, got a {type(problem).__name__}.")
    for name, given in (("s", s), ("scale", scale)):
        if given is not None and not 0 < given < np.inf:
            raise ValueError(f"{name} must be positive and finite, got {given}.")
    budget = Budget(problem.solves, max_evaluations, executor)
    shapes = budget.shapes()
    data = Measurements(measurements, observe, problem.noise, shapes[0])
    if problem.noise.scales and (len(data) == 1 or any(each.places for each in data.scales)):
        raise ValueError(
            "With an unknown noise level, an average needs two measurements or more, and a qoi "
            "that does not depend on that level. Use posterior_mean or joint_posterior_mean."
        )
    top = allocation.best_top_level(len(data), s) if top_level is None else top_level
    sizes = allocation.bin_sizes(len(data), top)
    order = np.random.default_rng(random_seed).permutation(len(data))
    bins = np.split(order, np.cumsum(sizes)[:-1])
    with budget.progress(progressbar):
        rules = SharedRules(budget, problem.decay, len(data))
        guess = np.ones(int(np.prod(shapes[-1])))
        if scale is None or len(data) == 1:
            guess = _spread_of_means(rules, data, order)
        unit = 4 * guess if scale is None else np.full(len(guess), scale)
        tolerances = allocation.tolerances(sizes, s)[:, None] * unit
        error_budget = tolerances[-1]
        # Finest first, so that the coarse bins find the shared points complete.
        terms = [
            _level(rules, data, bins[i], tolerances[max(i - 1, 0) : i + 1], error_budget)
            for i in range(top, -1, -1)
        ]
    mean, variance, error, missed_error, work = map(np.array, zip(*terms[::-1], strict=True))
    standard_error = np.sqrt((variance / sizes[:, None]).sum(axis=0)) if len(data) > 1 else guess
    # The default scale only aims to keep the quadrature's error from mattering.
    allowed = np.maximum(error_budget, 3 * standard_error) if scale is None else error_budget
    met = (missed_error <= allowed).all(axis=1)
    table = pd.DataFrame(
        {
            "measurements": sizes,
            "tolerance": _largest(tolerances),
            "mean": _largest(mean),
            "sd": _largest(np.sqrt(variance)),
            "unshared_evaluations": work,
            "converged": met,
        },
        index=pd.RangeIndex(top + 1, name="level"),
    )
    # What a coarse level lacks of its tolerance is not corrected by the next.
    bias = error[-1] + missed_error[:-1].sum(axis=0)
    result = Average(
        value=shaped(mean.sum(axis=0), shapes[-1]),
        error=shaped(np.hypot(standard_error, bias / 3), shapes[-1]),
        evaluations=budget.evaluations,
        converged=bool(met.all()),
        message="" if met.all() else _why(np.flatnonzero(~met)),
        standard_error=shaped(standard_error, shapes[-1]),
        unshared_evaluations=int(work.sum()),
        levels=table,
    )
    warn_if_missed(result)
    return result


def monte_carlo_average(
    problem: InverseProblem, measurements: ArrayLike, **options: Any
) -> Average:
    """`binned_mlmc` with one level: every measurement is solved to the same tolerance."""
    return binned_mlmc(problem, measurements, top_level=0, **options)


def _level(
    rules: SharedRules,
    data: Measurements,
    rows: np.ndarray,
    tolerances: np.ndarray,
    error_budget: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, int]:
    """Over a bin: the term's mean and variance, the mean error, its part from misses, the work."""
    sums, work = np.zeros((4, tolerances.shape[1])), 0
    step = max(CHUNK // 16 // tolerances.shape[1], 1)
    for i in range(0, len(rows), step):
        means = rules.means(data, rows[i : i + step], tolerances, error_budget)
        terms = means.value[-1] - (means.value[0] if len(tolerances) > 1 else 0)
        if i == 0:
            origin = terms.mean(axis=0)
        missed = np.where(means.met[-1, :, None], 0.0, means.error[-1])
        sums += np.sum([terms - origin, (terms - origin) ** 2, means.error[-1], missed], axis=1)
        work += int(means.work.sum())
    shift, square, error, missed_error = sums / len(rows)
    variance = np.maximum(square - shift**2, 0) * len(rows) / max(len(rows) - 1, 1)
    return origin + shift, variance, error, missed_error, work


def _spread_of_means(rules: SharedRules, data: Measurements, order: np.ndarray) -> np.ndarray:
    """Roughly how far the posterior mean moves with the noise, from a few rows with more added."""
    rows, budget = np.resize(order, 24), rules.budget
    noise = prior_draws(1, 32)[np.random.default_rng(0).integers(32, size=data.data[rows].shape), 0]
    # Where the noise's level is unknown, the rows' own scatter must do.
    pilot, run = data if data.scales else data.with_noise(rows, noise), rules.grid.run
    rows = rows if data.scales else np.arange(len(rows))
    if budget.left >= PROBES:
        run.probe()
    quantity = budget.solves.unpack(np.vstack([run.values, run.probe_values]))[1]
    prior = quantity.std(axis=0) + 1e-9 * np.abs(quantity[0]) + TINY
    spread = prior
    for _ in range(6):
        tolerance = spread / 8
        means = rules.means(pilot, rows, tolerance[None], tolerance)
        found = means.value[0].std(axis=0)
        if not np.isfinite(found).all():
            break
        # An entry that the data do not move must not ask for endless precision.
        spread = np.maximum(found, prior * max(0.03 * (found / prior).max(), 1e-6))
        if (tolerance <= spread).all():
            break
    return spread


def _largest(rows: np.ndarray) -> np.ndarray:
    return rows[np.arange(len(rows)), np.abs(rows).argmax(axis=1)]


def _why(missed: np.ndarray) -> str:
    return (
        f"level {', '.join(map(str, missed))} missed its tolerance: either "
        f"{StopReason.OUT_OF_BUDGET.value}, or scale asks for more precision than these "
        "posteriors allow"
    )
