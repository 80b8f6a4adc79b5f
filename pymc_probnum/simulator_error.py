"""The centred `LocalErrorNoise` of a simulator: Richardson's rule, checked on finer runs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from pytensor.tensor import TensorVariable

from pymc_probnum.noise.low_rank import LowRankGaussian
from pymc_probnum.output_noise import richardson
from pymc_probnum.prior_draws import PriorDraws
from pymc_probnum.remainder import (
    SAFETY,
    Remainder,
    allowed_of_steps,
    assumed,
    multiples,
    require_resolved,
    size,
)

MAX_HALVINGS = 5  # of the step, in the finest check; the likelihood's runs have one fewer
MIN_ORDER, MAX_ORDER = 0.5, 8
ORDER_TOLERANCE = 0.25
ROUNDING = 1e-10  # as a share of the outputs


def estimate(
    run: Callable[[int], TensorVariable], stated: float | None, sigma_is_unknown: bool
) -> LowRankGaussian:
    """The exact outputs. `run` gives the simulator's, with its step halved so many times."""
    draws, order, fit = PriorDraws.of(run(1)), stated or np.nan, None
    values = [draws([run(level)])[0] for level in (0, 1)]
    while draws.points and len(values) <= MAX_HALVINGS:
        values += draws([run(len(values))])
        if not (kept := np.all([_is_finite(x) for x in values[-3:]], axis=0)).any():
            break
        runs, weights = [x[kept] for x in values], _weights(values[-1][kept])
        earlier, order = order, _observed_order(runs[-3:], weights, stated)
        # A level at which a run fails is of no use, unless the finer ones fail there too.
        levels = [k for k in range(len(runs) - 2) if all(_is_finite(x).all() for x in runs[k:])]
        for fit in (_Candidate(runs, weights, order, level, sigma_is_unknown) for level in levels):
            if is_good := fit.is_good:
                break
        if is_good and order == earlier:
            break
    if fit is None:
        return assumed(*_corrected(run(0), run(1), stated or 1), axis=0)
    outputs, _, missed = fit.summary
    require_resolved(outputs, missed, fit.weights, "Check that `function` converges; start finer.")
    return fit.about(run)


@dataclass(frozen=True, eq=False)
class _Candidate:
    """The extrapolation of the runs `level` and `level + 1`, judged by that of the last two."""

    runs: list[np.ndarray]
    weights: np.ndarray
    order: float
    level: int
    sigma_is_unknown: bool

    @cached_property
    def summary(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The outputs, their last change, and what they still miss."""
        runs, level = self.runs, self.level
        outputs, change = _corrected(runs[level], runs[level + 1], self.order)
        # The check has an error of its own, of a somewhat higher order.
        seen = 1 - 2 ** (-(self.order + 0.5) * (len(runs) - 2 - level))
        return outputs, change, (_corrected(runs[-2], runs[-1], self.order)[0] - outputs) / seen

    def _next_term(self, run: Callable[[int], Any]) -> Any:
        """A coarser run costs little, and shows the next order's error at the point in hand."""
        coarse, middle, fine = (run(self.level + k) for k in (-1, 0, 1))
        return _corrected(middle, fine, self.order)[0] - _corrected(coarse, middle, self.order)[0]

    @cached_property
    def _remainder(self) -> tuple[float, Remainder]:
        """The multiple of the next term that is missed, and the rest."""
        (outputs, change, missed), share = self.summary, 0.0
        if self.level and _is_finite(self.runs[self.level - 1]).all():
            term = self._next_term(self.runs.__getitem__)
            share = float(np.median(multiples(missed, term, self.weights)))
            missed = missed - share * term
        return share, Remainder.measured(
            outputs, change, missed, self.weights, self.sigma_is_unknown
        )

    @property
    def is_good(self) -> bool:
        outputs, change, missed = self.summary
        excess = size(missed, self.weights) / allowed_of_steps(outputs, change, self.weights)
        return bool(np.median(excess) <= 1) and not self._remainder[1].is_loud

    def about(self, run: Callable[[int], TensorVariable]) -> LowRankGaussian:
        share, rest = self._remainder
        outputs = rest.about(*_corrected(run(self.level), run(self.level + 1), self.order))
        return outputs.with_loading(SAFETY * share * self._next_term(run)) if share else outputs


def _is_finite(outputs: np.ndarray) -> np.ndarray:
    return np.isfinite(outputs).reshape(len(outputs), -1).all(axis=1)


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
