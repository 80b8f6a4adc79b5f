"""The centred `LocalErrorNoise` of a simulator: Richardson's rule, checked on finer runs."""

from collections.abc import Callable
from typing import Any

import numpy as np
from pytensor.tensor import TensorVariable

from pymc_probnum.noise.low_rank import LowRankGaussian
from pymc_probnum.output_noise import richardson
from pymc_probnum.prior_draws import PriorDraws
from pymc_probnum.remainder import (
    SAFETY,
    Remainder,
    assumed,
    is_asymptotic,
    multiples,
    require_resolved,
    size,
)

MAX_HALVINGS = 5  # of the step, in the finest check; the likelihood's runs have one fewer
MIN_ORDER, MAX_ORDER = 0.5, 8
ORDER_TOLERANCE = 0.25
ROUNDING = 1e-10  # as a share of the outputs


def estimate(run: Callable[[int], TensorVariable], stated: float | None) -> LowRankGaussian:
    """The exact outputs. `run` gives the simulator's, with its step halved so many times."""
    if not (draws := PriorDraws.of(run(1))).points:
        return assumed(*_corrected(run(0), run(1), stated or 1), axis=0)
    values, order = [draws([run(level)])[0] for level in (0, 1)], stated or np.nan
    for finest in range(2, MAX_HALVINGS + 1):
        values += draws([run(finest)])
        # A run that fails rules out its level and the coarser ones, unless only a few draws do.
        is_finite = np.array([np.isfinite(x).reshape(len(x), -1).all(axis=1) for x in values])
        if not (kept := is_finite[-3:].all(axis=0)).any():
            return assumed(*_corrected(run(0), run(1), stated or 1), axis=0)
        runs, weights = [x[kept] for x in values], _weights(values[-1][kept])
        earlier, order = order, _observed_order(runs[-3:], weights, stated)
        check = _corrected(runs[-2], runs[-1], order)[0]
        for level in range(finest - 1):
            outputs, change = _corrected(runs[level], runs[level + 1], order)
            # The check has an error of its own, of a somewhat higher order.
            missed = (check - outputs) / (1 - 2 ** (-(order + 0.5) * (finest - 1 - level)))
            is_usable = is_finite[level : level + 2, kept].all()
            if is_good := is_usable and is_asymptotic(outputs, change, missed, weights):
                break
        if is_good and order == earlier:
            break
    require_resolved(outputs, missed, weights, "Check that `function` converges; start finer.")

    best, last = _corrected(run(level), run(level + 1), order)
    if not (level and is_finite[level - 1, kept].all()):
        return Remainder.measured(outputs, change, missed, weights).about(best, last)
    # A coarser run costs little, and shows the next term at the parameters in hand.
    term = outputs - _corrected(runs[level - 1], runs[level], order)[0]
    share = np.median(multiples(missed, term, weights))
    rest = Remainder.measured(outputs, change, missed - share * term, weights).about(best, last)
    return rest.with_loading(
        SAFETY * share * (best - _corrected(run(level - 1), run(level), order)[0])
    )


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
