"""The centred `LocalErrorNoise` of a simulator: Richardson's rule, checked on finer runs."""

from collections.abc import Callable
from functools import cache
from time import perf_counter
from typing import Any

import numpy as np
from pytensor.tensor import TensorVariable

from pymc_probnum.output_noise import richardson
from pymc_probnum.remainder.draws import Draws
from pymc_probnum.remainder.estimate import CheckedSolve
from pymc_probnum.remainder.experiment import Experiment
from pymc_probnum.remainder.sizes import LARGEST_IN_TIME, allowed, is_finite, multiples, size

MAX_HALVINGS = 5  # of the step, in the finest check; the likelihood's runs have one fewer
MIN_ORDER, MAX_ORDER = 0.5, 8
ORDER_TOLERANCE = 0.25
CHEAP_SECONDS = 0.2  # for a run that only looks ahead
ROUNDING = 1e-10  # as a share of the outputs

type Run = Callable[[int], TensorVariable]  # the outputs, with the step halved so many times


def estimate(run: Run, stated: float | None, experiment: Experiment) -> CheckedSolve:
    run, unknown = cache(run), experiment.sigma_is_unknown
    found = _chosen(run, stated, experiment.draws(run(1)), unknown)
    if experiment.data is not None:  # a coarse run fits them with the wrong parameters
        found = _chosen(run, stated, experiment.draws(found.outputs), unknown)
    return found.resolved("Check that `function` converges; start finer.")


def _chosen(run: Run, stated: float | None, draws: Draws, sigma_is_unknown: bool) -> CheckedSolve:
    """The coarsest extrapolation that finer runs bear out, or else the finest that has a check."""
    values, order, found = [draws([run(level)])[0] for level in (0, 1)], stated, None
    largest = max(LARGEST_IN_TIME, draws.noise / 2)
    for finest in range(2, MAX_HALVINGS + 1):
        values += draws([run(finest)])
        if not (kept := np.all([*map(is_finite, values[-3:])], axis=0)).any():
            continue
        runs, weights = [x[kept] for x in values], _weights(values[-1][kept])
        earlier, order = order, _observed_order(runs[-3:], weights, stated)
        # A level at which a run fails is of no use, unless the finer ones fail there too.
        first = next(k for k in range(finest) if is_finite(np.array(runs[k:])).all())
        for level in range(first, finest - 1):
            outputs, change = _corrected(runs[level], runs[level + 1], order)
            # The check has an error of its own, of a somewhat higher order.
            seen = 1 - 2 ** (-(order + 0.5) * (finest - 1 - level))
            missed = (_corrected(runs[-2], runs[-1], order)[0] - outputs) / seen
            excess = size(missed, weights) / allowed(outputs, change, weights, largest)
            best, *changes = _extrapolated(run, level, order, level > first)
            found = CheckedSolve(
                best, changes, weights, draws.where(kept), missed, sigma_is_unknown
            )
            if np.median(excess) <= 1 and found.is_predictable:
                # What the check misses must be of no account either, so it is two levels finer.
                is_final = order == earlier and level < finest - 2
                if is_final and not _changes_later(run, finest, order, found):
                    return found
                break
    if found is None:
        raise ValueError(
            "The solver's error cannot be measured: `function` gives NaN or infinity when it is "
            "refined, at all the parameters that were tried. It must work at up to "
            f"{2**MAX_HALVINGS} times the resolution."
        )
    return found


def _changes_later(run: Run, finest: int, order: float, found: CheckedSolve) -> bool:
    """Whether still finer runs meet something, such as a pulse, that the others all step over.

    They are made at one draw, and only while they are cheap.
    """
    draw, weights = found.draws.first(1), found.weights
    outputs, change = (x[:1] for x in found.values[:2])
    limit = 2 * size(found.missed[:1], weights) + allowed(outputs, change, weights, LARGEST_IN_TIME)
    runs: list[np.ndarray] = []
    for level in range(finest, MAX_HALVINGS + 1):
        start = perf_counter()
        runs += draw([run(level)])
        if (
            len(runs) > 1
            and size(_corrected(runs[-2], runs[-1], order)[0] - outputs, weights) > limit
        ):
            return True
        if perf_counter() - start > CHEAP_SECONDS:
            break
    return False


def _extrapolated(run: Run, level: int, order: float, has_coarser: bool) -> list[TensorVariable]:
    """The outputs, then their changes. A coarser run costs little, and shows the next order's."""
    outputs, change = _corrected(run(level), run(level + 1), order)
    if not has_coarser:
        return [outputs, change]
    return [outputs, change, outputs - _corrected(run(level - 1), run(level), order)[0]]


def _corrected(coarse: Any, fine: Any, order: float) -> tuple[Any, Any]:
    """Richardson's extrapolation, and how far that is from `coarse`."""
    change = richardson(coarse, fine, order)
    return coarse + change, change


def _weights(outputs: np.ndarray) -> np.ndarray:
    """Each quantity has its own unit, which is the same along the first axis."""
    squares = outputs**2 if outputs.ndim == 1 else (outputs**2).mean(axis=1, keepdims=True)
    units = np.sqrt(np.median(squares, axis=0))
    return np.broadcast_to(1 / np.where(units > 0, units, 1), outputs.shape[1:])


def _observed_order(runs: list[np.ndarray], weights: np.ndarray, stated: float | None) -> float:
    """From three runs: the stated order if they bear it out, else the nearest multiple of 1/2."""
    first, second = np.diff(runs, axis=0)
    if np.median(size(second, weights) / size(runs[-1], weights)) < ROUNDING:
        return stated or MAX_ORDER
    ratio = np.median(multiples(second, first, weights))
    # A change that keeps no shape, as beside a jump, is judged by its size.
    shrinks = float(np.median(size(second, weights) / size(first, weights)))
    order = float(
        np.clip(-np.log2(ratio if ratio > shrinks / 2 else shrinks), MIN_ORDER, MAX_ORDER)
    )
    return stated if stated and abs(order - stated) < ORDER_TOLERANCE else round(2 * order) / 2
