"""A corrected solve, what it is seen to miss at some draws, and a Gaussian that holds that."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pymc_probnum.noise.low_rank import LowRankGaussian

from .draws import Draws
from .sizes import TINY_VARIANCE, count, mean, signal, size

# An independent error of this share of the signal hardly moves the estimate of a `sigma` of 0.1%.
HARMLESS_SPREAD = 1.5e-4
MANY_OUTPUTS = 100  # with more, `sigma` is taken to be unknown
# What the other draws cannot predict of a draw's error may be this share of the signal...
UNPREDICTED = 3e-4
BESIDE_NOISE = 0.1  # ...or of the data's noise,
USUALLY = 0.9  # at this share of the draws.
UNRESOLVED = 0.25  # of the signal
SAFETY = 2.0  # on measured sizes, since the remainder has heavier tails than a Gaussian
FAR_SAFETY = 2.0  # the same again, if the posterior may lie between the draws or beyond them
MAX_RANK = 12
OUTLIER = 3  # a draw counts for at most this many times the median one
CHECK_ERROR = 0.02, 0.2  # bounds on the check's own error, as a share of what it measures
OF_CHECK_CHANGE = 0.4  # the same, as a share of its difference from a cruder check


@dataclass(frozen=True, eq=False)
class Remainder:
    """`growth * (sum(shares * z * changes) + size(changes) * (z @ shapes + spread * w))`.

    `changes` are the last corrections at the parameters in hand; `z` and `w` are standard normal.
    The remainder is of higher order than those, so `growth = (coarseness / usual) ** exponent`,
    where the coarseness is the changes' size beside the signal's. Each is an array or a tensor.
    """

    usual: Any
    exponent: Any
    shares: Any
    shapes: Any
    spread: Any

    @property
    def vector(self) -> np.ndarray:
        return np.concatenate([np.ravel(x) for x in vars(self).values()])

    def read_from(self, vector: TensorVariable) -> "Remainder":
        shapes = [np.shape(x) for x in vars(self).values()]
        return Remainder(*map(pt.specify_shape, pt.unpack(vector, shapes), shapes))


@dataclass(frozen=True, eq=False)
class CheckedSolve:
    """The exact outputs of a problem.

    Attributes:
        outputs: The best solve that the likelihood affords.
        changes: Its last corrections, such as in space and in time.
        weights: They put the outputs in like units, and are 0 for those that do not count.
        draws: Where it was checked.
        missed: What the check found there.
        sigma_is_unknown: Whether the data's noise is estimated too.
        unchecked: Directions in which the outputs may be wrong, though the check cannot see it.
        check_change: How far a cruder check was from this one, if there were two.
        check_error: The size of the check's own error at each draw, if more is known of it.
        rank: How many shapes the remainder has, if not as many as it needs.
    """

    outputs: TensorVariable
    changes: Sequence[TensorVariable]
    weights: np.ndarray
    draws: Draws
    missed: np.ndarray
    sigma_is_unknown: bool
    unchecked: Sequence[TensorVariable] = ()
    check_change: np.ndarray | None = None
    check_error: np.ndarray | None = None
    rank: int | None = None

    @cached_property
    def values(self) -> list[np.ndarray]:
        """The outputs and their changes at the draws."""
        return self.draws([self.outputs, *self.changes])

    def gaussian(self, remainder: Remainder) -> LowRankGaussian:
        scale, coarseness = _sizes(self.outputs, self.changes, self.weights)
        growth = (coarseness / remainder.usual) ** remainder.exponent
        own = [growth * remainder.shares[k] * x for k, x in enumerate(self.changes)]
        loadings = pt.concatenate(
            [pt.stack([*own, *self.unchecked]), growth * scale * remainder.shapes]
        )
        rank = len(own) + len(self.unchecked) + len(self.remainder.shapes)
        loadings = pt.specify_shape(loadings, (rank, *self.weights.shape))
        return LowRankGaussian(self.outputs, loadings, growth * scale * remainder.spread)

    @property
    def remainder(self) -> Remainder:
        return self._measured[0]

    @property
    def is_predictable(self) -> bool:
        """Whether the remainder can be trusted at other parameters, and cannot pass for noise."""
        remainder, unpredicted = self._measured
        unpredicted = np.quantile(unpredicted / signal(self.values[0], self.weights), USUALLY)
        if self.sigma_is_unknown or count(self.weights) > MANY_OUTPUTS:
            independent = remainder.usual * size(remainder.spread, self.weights)
            if independent > max(HARMLESS_SPREAD, BESIDE_NOISE * self.draws.noise):
                return False
        return bool(unpredicted <= max(UNPREDICTED, BESIDE_NOISE * self.draws.noise))

    @cached_property
    def _measured(self) -> tuple[Remainder, np.ndarray]:
        """The remainder, and the size of what the other draws leave unexplained at each."""
        (outputs, *changes), weights = self.values, self.weights
        sizes, coarseness = _sizes(outputs, changes, weights)
        usual = float(np.median(coarseness))
        x, y = np.log(coarseness / usual), np.log(size(self.missed, weights) / sizes)
        # The slope of y on x, by ridge regression towards 1/2, which a method of order 2 has.
        exponent = float(np.clip((x @ (y - np.median(y)) + 0.5) / (x @ x + 1), 0, 1))
        each = (-1, *[1] * weights.ndim)
        scales = sizes * np.exp(exponent * x)
        scaled = self.missed / scales.reshape(each)
        directions = np.array(changes) / sizes.reshape(each)
        shares = _shares(scaled, directions, weights)
        # The check's error over `missed` is taken to be `missed` over the changes: exp(y).
        check_error = np.clip(np.exp(np.median(y)), *CHECK_ERROR) * _spread(scaled, weights)
        rest = scaled - np.tensordot(shares, directions, 1)
        check_shapes = np.empty((0, *weights.shape))
        if self.check_change is not None and self.rank != 1:
            # At a corner every check misses the same part, and the two differ in its direction.
            change = self.check_change / scales.reshape(each)
            check_shapes = _principal_shapes(change, weights, 1, 0)[0]
            check_error = np.maximum(check_error, OF_CHECK_CHANGE * _spread(change, weights))
        rank = self.rank and self.rank - len(check_shapes)
        shapes, left = _principal_shapes(rest, weights, rank, size(check_error, weights))
        if self.check_error is not None:
            known = self.check_error / scales.reshape(each)
            check_error = np.maximum(check_error, _spread(known, weights))
        spread = _spread(left, weights)
        if not self.sigma_is_unknown:  # an unknown sigma grows to make up any shortfall
            # Neighbours share their errors, which average out less than independent ones would.
            spread *= np.clip(np.sqrt(count(weights) / 5), 2, 4)
        shapes, spread = np.r_[shapes, check_shapes], np.hypot(spread, check_error)
        wider = 1 if self.draws.are_near or len(scales) == 1 else FAR_SAFETY
        shares, shapes = wider * SAFETY * shares, wider * SAFETY * shapes
        remainder = Remainder(usual, exponent, shares, shapes, wider * spread)
        return remainder, scales * size(left, weights)

    @property
    def missed_share(self) -> float:
        """What is missed at most of the draws, as a share of the outputs' spread."""
        outputs, weights = self.values[0], self.weights
        spread = np.maximum(signal(outputs, weights), size(outputs, weights) / 4)
        return float(np.quantile(size(self.missed, weights) / (spread + 1e-40), 0.25))

    def resolved(self, advice: str) -> "CheckedSolve":
        if self.missed_share > UNRESOLVED:
            raise ValueError(
                "The solver's error cannot be estimated: after all the refinement that is "
                f"allowed, the outputs still change by {self.missed_share:.0%} of their spread at "
                f"most of the parameters that were tried. {advice}"
            )
        return self

    def judged_by(self, other: "CheckedSolve") -> "CheckedSolve":
        """This solve, with what it misses of the exact outputs that `other` found at its draws."""
        missed = other.values[0] + other.missed - other.draws([self.outputs])[0]
        checked = replace(other, outputs=self.outputs, changes=self.changes, weights=self.weights)
        rank = len(self.remainder.shapes)
        return replace(checked, missed=missed, unchecked=self.unchecked, rank=rank)


def _sizes(outputs: Any, changes: Sequence[Any], weights: np.ndarray) -> tuple[Any, Any]:
    """The size of `changes`, kept above rounding, and their coarseness, between 0 and 1."""
    spread = signal(outputs, weights) ** 2
    squared = mean(sum((change * weights) ** 2 for change in changes), weights)
    squared = squared + 1e-14 * spread + TINY_VARIANCE
    return squared**0.5, (squared / (squared + spread)) ** 0.5


def _shares(errors: np.ndarray, directions: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The multiples of the directions that best explain the errors, at the median draw."""
    columns = (directions * weights).reshape(len(directions), len(errors), -1).transpose(1, 2, 0)
    targets = (errors * weights).reshape(len(errors), -1, 1)
    # The directions' sizes sum to 1. One that is far smaller may be mere rounding.
    gram = columns.mT @ columns + 1e-4 * count(weights) * np.eye(len(directions))
    return np.median(np.linalg.solve(gram, columns.mT @ targets), axis=0).ravel()


def _capped(errors: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Each draw's errors, scaled down to at most `OUTLIER` times the median size."""
    sizes = size(errors, weights)
    return (errors.T * np.minimum(1, OUTLIER * np.median(sizes) / sizes)).T


def _spread(errors: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Each output's root mean square over the draws, with outliers capped."""
    return np.sqrt(np.mean(_capped(errors, weights) ** 2, axis=0))


def _principal_shapes(
    errors: np.ndarray, weights: np.ndarray, rank: int | None, negligible: float
) -> tuple[np.ndarray, np.ndarray]:
    """A few loadings that span most of `errors`, and what is left of each draw.

    That is judged with loadings from the other draws. Only this part is independent between
    outputs, so only it could be mistaken for measurement noise.
    """
    n, capped = len(errors), _capped(errors, weights)
    weighted = (capped * weights).reshape(n, -1)
    gram, most = weighted @ weighted.T, rank or min(MAX_RANK, (count(weights) + 1) // 2)

    def mixtures(rows: np.ndarray) -> np.ndarray:
        """Those of the draws `rows` that are their principal components; then zeros."""
        sizes, vectors = np.linalg.eigh(gram * np.outer(rows, rows))
        vectors = (vectors * (sizes > 1e-12 * sizes.max(initial=0)))[:, ::-1][:, :most]
        return np.pad(vectors.T, [(0, most - len(vectors.T)), (0, 0)])

    # `leaves[r, k]` mixes the draws into what r + 1 components of the others leave of draw k.
    leaves = np.zeros((most, n, n))
    for k in range(n if n > 1 else 0):
        others = mixtures(np.arange(n) != k)
        fit = others @ gram[k] / (np.einsum("ri,ij,rj->r", others, gram, others) + 1e-300)
        leaves[:, k] = np.eye(n)[k] - np.cumsum(fit[:, None] * others, axis=0)
    if rank is None:  # a gradient's cost grows with its square
        variances = np.einsum("rki,ij,rkj->r", leaves, gram, leaves) / (n * count(weights))
        rank = 1 + int(np.argmax(variances <= 1.25 * abs(variances[-1]) + (negligible / 8) ** 2))
    shapes = np.tensordot(mixtures(np.ones(n, bool))[:rank], capped, 1) / np.sqrt(n)
    left = np.tensordot(leaves[rank - 1], capped, 1)
    return shapes, (left.T * size(errors, weights) / size(capped, weights)).T
